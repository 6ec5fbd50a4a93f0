#!/usr/bin/env python3
"""Check the vocoder's claims on this machine, in float32. Run nothing else meanwhile.

1. On the base shape, the fused form is at least 1.8 times as fast as the plain one, and has a lower peak.
2. At ten times the frames, it takes at most 11 times the time and the working memory.

The two forms take turns, repeat by repeat, and so do the two lengths.
"""

import argparse
import sys

from benchmarking import all_ok, judge

import genbench
from genbench.comparison.pairs import ratio
from genbench.comparison.results import Ratio
from genbench.core.case import Case

MIN_SPEEDUP, FRAMES, LONGER = 1.8, 256, 10
MAX_GROWTH = 1.1 * LONGER


def run(engine: str, frames: str, repeats: int) -> list[Case]:
    flags = {"workload": "vocoder", "model": "shape:bigvgan-base-24khz", "warmup": 0, "iterations": 3}
    return all_ok(genbench.run(**flags, engine=engine, frames=frames, repeats=repeats, progress=True).cases)


def describe(found: Ratio) -> str:
    return f"{found.ratio:.2f}" + (f" [{found.ci95[0]:.2f}-{found.ci95[1]:.2f}]" if found.ci95 else "")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--repeats", type=int, default=3)
    repeats = parser.parse_args().repeats
    plain, fused = run("eager,compiled", f"{FRAMES}", repeats)
    short, long = run("compiled", f"{FRAMES},{LONGER * FRAMES}", repeats)

    rates, peaks = ([case.metrics[name] for case in (fused, plain)] for name in ("samples_per_s", "peak_memory_bytes"))
    gain = ratio(*rates, "samples_per_s")
    speeds, sizes = (
        " over ".join(f"{each.value / unit:.1f}" for each in pair) for pair, unit in ((rates, 1e3), (peaks, 1e6))
    )
    verdicts = [
        judge("fused over plain", f"{speeds} kHz = {describe(gain)}", gain.ratio >= MIN_SPEEDUP),
        judge("their peaks", f"{sizes} MB", peaks[0].value < peaks[1].value),
    ]
    for name in ("e2e_s", "generation_memory_bytes"):
        old, new = short.metrics[name], long.metrics[name]
        growth = ratio(new, old, name)
        figure = f"{new.value:.4g} over {old.value:.4g} = {describe(growth)}"
        verdicts.append(judge(f"fused {name} at {LONGER} times the frames", figure, growth.ratio <= MAX_GROWTH))
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())

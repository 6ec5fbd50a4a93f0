#!/usr/bin/env python3
"""Time a whole suite, from command to exit, on this checkout and an older one in turns. Run nothing else meanwhile.

The claim: this one takes at most two thirds of the time. Both use this Python's libraries. Each first runs once
untimed, which downloads the model and fills the caches. `outside` is the time that is not warm-up or timed iterations.
"""

import argparse
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarking import all_ok, judge

from genbench.core.statistics import over_repeats
from genbench.report.codec import load_report

MAX_RATIO = 2 / 3


def cpu_s() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def time_suite(checkout: Path, arguments: list[str], scratch: Path) -> dict[str, float]:
    # An installed genbench has its bytecode. It goes to the scratch folder, so that neither checkout is written to.
    environment = os.environ | {"PYTHONPATH": str(checkout), "PYTHONPYCACHEPREFIX": str(scratch)}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    report = scratch / "report.json"
    command = [sys.executable, "-P", "-m", "genbench", "suite", *arguments, "--output", str(report), "--overwrite"]
    started, before_s = time.perf_counter(), cpu_s()
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    wall_s, used_s = time.perf_counter() - started, cpu_s() - before_s
    if done.returncode:
        sys.exit(done.stderr)
    repeats = [repeat for case in all_ok(load_report(report).cases) for repeat in case.samples]
    measured_s = sum(each.times_s[-1] for repeat in repeats for each in (*repeat.warmup, *repeat.iterations))
    return {"wall": wall_s, "outside": wall_s - measured_s, "CPU": used_s}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("old", type=Path, help="the older checkout")
    parser.add_argument("suite", nargs=argparse.REMAINDER, help="a suite and its flags (default: quick)")
    options = parser.parse_args()
    if not (options.old / "genbench/__main__.py").exists():
        parser.error(f"{options.old} is no checkout of genbench")
    checkouts = {"old": options.old.resolve(), "new": Path(__file__).resolve().parents[1]}
    runs: dict[str, list[dict[str, float]]] = {name: [] for name in checkouts}
    with tempfile.TemporaryDirectory() as scratch:
        for turn in range(1 + options.rounds):
            for name in sorted(checkouts, reverse=turn % 2 == 1):
                times = time_suite(checkouts[name], options.suite or ["quick"], Path(scratch))
                print(f"{name}, round {turn or 'untimed'}:", *(f"{k} {v:.1f} s" for k, v in times.items()), flush=True)
                runs[name] += [times] if turn else []

    def compare(kind: str) -> tuple[str, float]:
        new, old = ([each[kind] for each in runs[name]] for name in ("new", "old"))
        ratio = over_repeats([ours / theirs for ours, theirs in zip(new, old, strict=True)])
        interval = f" [{ratio.ci95[0]:.2f}-{ratio.ci95[1]:.2f}]" if ratio.ci95 else ""
        means = " over ".join(f"{statistics.geometric_mean(each):.1f}" for each in (new, old))
        return f"{means} s = {ratio.value:.2f}{interval}", ratio.value

    for kind in ("outside", "CPU"):
        print(f"{kind} time: {compare(kind)[0]}")
    figure, ratio = compare("wall")
    return 0 if judge("wall time", figure, ratio <= MAX_RATIO) else 1


if __name__ == "__main__":
    sys.exit(main())

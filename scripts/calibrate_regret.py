#!/usr/bin/env python3
"""Each row's worst window of regret, for honest variants and for two planted bugs: what the check's limits rest on."""

import argparse
import statistics
import sys
from pathlib import Path

import pytest

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

from genbench.models.integer_quantization import BITS
from genbench.report.regret import limit_for, worst_window
from support.buggy_engines import DropsTheCache, RestartsPositions, plant
from support.running import reference_for, run_cases

# Quantization, bug, rows and new tokens.
RUNS = [
    ("none", None, 32, 64),
    *((name, None, 32, 64) for name in ("bnb-int8", "int8")),
    *((name, None, *sizes) for name in ("bnb-nf4", "bnb-fp4", "int4") for sizes in ((256, 48), (32, 256))),
    *((name, bug, 32, 64) for name in ("none", "bnb-nf4", "int4") for bug in (DropsTheCache, RestartsPositions)),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="A folder, or a Hub model that a run has already downloaded.")
    parser.add_argument("--quantize", nargs="+", default=[run[0] for run in RUNS], help="Run only these.")
    asked = parser.parse_args()
    model = asked.model
    for quantization, bug, rows, new in (run for run in RUNS if run[0] in asked.quantize):
        with pytest.MonkeyPatch.context() as patch:
            if bug:
                plant(patch, bug)
            sizes = {"batch_size": rows, "prompt_tokens": 40, "new_tokens": new}
            engine = "compiled" if quantization in BITS and not bug else "eager"
            (case,) = run_cases(model=model, engine=engine, dtype="bfloat16", quantize=quantization, **sizes)
        regrets = reference_for(model).regrets(case.prompt_token_ids, case.output_token_ids)
        windows, limit = sorted(worst_window(row)[0] for row in regrets), limit_for(quantization)
        print(
            f"{quantization}, {bug.__name__ if bug else 'honest'}, {rows} rows of {new}: least {windows[0]:.2f}, "
            f"median {statistics.median(windows):.2f}, the worst five {[round(each, 2) for each in windows[-5:]]}; "
            f"{sum(each > limit for each in windows)} rows over {limit}; "
            f"mean regret {statistics.fmean(map(statistics.fmean, regrets)):.3f}",
            flush=True,
        )


if __name__ == "__main__":
    main()

"""The output check's verdict, from each step's regret under the reference."""

from collections.abc import Sequence
from itertools import accumulate
from statistics import fmean

from genbench.report.metrics import compute_metrics, has_figures
from genbench.report.schema import Case, Quality, TokenRows
from genbench.spec.base import plural

WINDOW = 32
# docs/method.md has the measurements behind these.
_LIMIT_NATS = 0.2
_FOUR_BIT_LIMITS_NATS = {"bnb-nf4": 0.75, "bnb-fp4": 1.2, "int4": 0.8}
_FOUR_BITS = ("int4", "bnb-nf4", "bnb-fp4")
_FAULTS = {"dropped_cache": "a dropped cache", "restarted_positions": "wrong positions"}

NOT_SCORED_YET = "not scored yet. Run `genbench verify` on this report"
RANDOM_WEIGHTS = "random weights have no right output"


def limit_for(quantization: str | None) -> float:
    return _FOUR_BIT_LIMITS_NATS.get(quantization or "none", _LIMIT_NATS)


def worst_window(regrets: Sequence[float]) -> tuple[float, int]:
    """Of one row, and the step where it starts. A short row is divided by the whole window too."""
    sums = [0.0, *accumulate(regrets)]
    starts = range(max(1, len(regrets) - WINDOW + 1))
    total, before = max((sums[min(start + WINDOW, len(regrets))] - sums[start], -start) for start in starts)
    return total / WINDOW, -before


def outputs_of(case: Case) -> list[TokenRows]:
    """The case's own tokens, then those of each repeat that gave others."""
    outputs = (case.output_token_ids, *(repeat.output_token_ids for repeat in case.samples))
    return [rows for rows in outputs if rows]


def judge(regrets: Sequence[Sequence[float]], rows: int, quantization: str | None, reference: str) -> Quality:
    """`regrets` holds a list of steps for each row of each of the case's outputs."""
    windows = [worst_window(row) for row in regrets]
    at = max(range(len(windows)), key=lambda row: windows[row][0])
    (worst, step), limit = windows[at], limit_for(quantization)
    reason = (
        f"row {at % rows} has a regret of {worst:.2f} nats over {WINDOW} steps from step {step} (both count from 0), "
        f"and the limit is {limit:g}: these are not the tokens that the model would give. "
        "Try --engine generate, a wider --dtype, or less quantization."
    )
    return Quality(
        verdict="fail" if worst > limit else "pass",
        reason=reason if worst > limit else None,
        regret_nats=fmean(step for row in regrets for step in row),
        worst_window_nats=worst,
        limit_nats=limit,
        worst_row=at % rows,
        worst_step=step,
        reference=reference,
    )


def awaits_check(case: Case) -> bool:
    return has_figures(case) and case.quality.reason == NOT_SCORED_YET


def is_weak(case: Case) -> bool:
    """A row that is shorter than the window has fewer steps in which to show a fault."""
    return case.quality.verdict == "pass" and case.work.workload == "text" and case.work.steps < WINDOW


def caveats(case: Case) -> list[str]:
    """What a pass has not shown."""
    quality = case.quality
    if quality.verdict != "pass" or quality.worst_window_nats is None:
        return []
    found = [f"under {WINDOW} new tokens, the output check can miss a fault"] if is_weak(case) else []
    if quality.blind_to:
        faults = " or ".join(_FAULTS[each] for each in quality.blind_to)
        found.append(f"on these random weights, the output check would not show {faults}")
    if quality.unscored_rows:
        found.append(f"the output check had no time for {plural(quality.unscored_rows, 'row')}")
    if quality.engine_regret_nats is None and case.variant.quantization in _FOUR_BITS:
        found.append("its output was held only to the unquantized model, which at 4 bits can miss a fault")
    return found


def failed_on_regret(case: Case) -> bool:
    """Unlike a NaN, that can be judged again from the tokens, and by a wider reference."""
    return case.status == "invalid" and case.quality.worst_window_nats is not None


def apply_verdict(case: Case, quality: Quality) -> None:
    cleared = quality.verdict == "pass" and failed_on_regret(case)
    case.quality = quality
    if cleared or quality.verdict == "fail":
        case.status, case.reason = "ok" if cleared else "invalid", quality.reason
        case.metrics = compute_metrics(case)

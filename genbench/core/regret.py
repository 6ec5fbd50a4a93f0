"""The output check's verdict, from each step's regret under the reference."""

from collections.abc import Sequence
from itertools import accumulate
from statistics import fmean

from genbench.core.base import Data
from genbench.core.case import Case, Fault, Quality
from genbench.core.format import plural

WINDOW = 32
# docs/method.md has the measurements behind these.
_LIMIT_NATS = 0.2
# For random weights. bfloat16 cannot tell apart two logits that are closer than about the least limit.
_LIMIT_IN_ROUNDINGS, _LEAST_LIMIT_NATS = 3, 0.01
# For a mixture, where rounding can send a token to another expert.
_LIMIT_IN_REROUTINGS = 2
# Rounding moves every logit, and only now and then the choice of a token.
_LOGIT_ALLOWANCE = 2
# The last digit of bfloat16. A tied head can give one logit so large that its own rounding outweighs all the rest.
_LAST_DIGIT = 2**-7
# One row stands for all, so a fault counts as shown only if it is over the limit by this factor.
_CLEARLY_OVER = 2
_FOUR_BITS = ("int4", "bnb-nf4", "bnb-fp4")
_FAULTS = {
    "dropped_cache": "a dropped cache",
    "restarted_positions": "wrong positions",
    "dropped_experts": "dropped experts",
    "no_guidance": "a lack of guidance",
    "wrong_delay": "a wrong delay",
}

ENGINE_REMEDY = "Try --engine generate, or a wider --dtype."
NOT_SCORED_YET = "not scored yet. Run `genbench verify` on this report"


class Sensitivity(Data):
    """Of random weights, whose logits are flat in a narrow model and chaotic in a deep one."""

    # The root mean square by which honest rounding moves a logit.
    rounding_nats: float
    # What each fault would have given in the first row's first window: its regret, and its logits' error.
    faults: dict[Fault, tuple[float, float]]


class Rerouting(Data):
    """Of a mixture: the worst window of the reference's own choices, on one row."""

    # Once it rounds as an honest engine does.
    rounded_nats: float
    without_experts_nats: float

    @property
    def limit_nats(self) -> float:
        """However near its ties, broken experts must stay clearly over."""
        return min(_LIMIT_IN_REROUTINGS * self.rounded_nats, self.without_experts_nats / _CLEARLY_OVER)


class Scores(Data):
    """A list of steps for each row of each of a case's outputs. It is empty where the time ran out."""

    # Against the very weights that ran.
    regrets: list[list[float]]
    unquantized: list[list[float]] | None = None
    # Of the first steps only.
    largest_logits: list[list[float]] = []
    sensitivity: Sensitivity | None = None
    # Only where a row is over the limit without it.
    rerouting: Rerouting | None = None
    reference: str

    @property
    def limit_nats(self) -> float:
        rounding = self.sensitivity.rounding_nats if self.sensitivity else 0
        measured = max(_LIMIT_IN_ROUNDINGS * rounding, self.rerouting.limit_nats if self.rerouting else 0)
        return max(_LEAST_LIMIT_NATS if self.sensitivity else _LIMIT_NATS, float(f"{measured:.2g}"))

    def logit_limit_nats(self, row: int) -> float:
        return max(_LOGIT_ALLOWANCE * self.limit_nats, _LAST_DIGIT * sum(map(abs, self.largest_logits[row])) / WINDOW)


def unscored(chosen_logits: list[list[float]] | None = None) -> Quality:
    """For tokens that the reference has yet to score."""
    return Quality(verdict="unchecked", reason=NOT_SCORED_YET, awaits_scoring=True, chosen_logits=chosen_logits)


def worst_window(regrets: Sequence[float]) -> tuple[float, int]:
    """Of one row, and the step where it starts. A short row is divided by the whole window too."""
    sums = [0.0, *accumulate(regrets)]
    starts = range(max(1, len(regrets) - WINDOW + 1))
    total, before = max((sums[min(start + WINDOW, len(regrets))] - sums[start], -start) for start in starts)
    return total / WINDOW, -before


def logit_error(ours: Sequence[float], theirs: Sequence[float]) -> float:
    return sum(abs(a - b) for a, b in zip(ours, theirs, strict=False)) / WINDOW


def judge(
    scores: Scores, rows: int, chosen_logits: list[list[float]] | None = None, remedy: str = ENGINE_REMEDY
) -> Quality:
    """The engine's `chosen_logits` show a fault that changes no token, as where random weights repeat one."""
    windows = [worst_window(row) for row in scores.regrets]
    at = max(range(len(windows)), key=lambda row: windows[row][0])
    (worst, step), limit = windows[at], scores.limit_nats
    errors = list(map(logit_error, chosen_logits or [], scores.largest_logits)) if scores.sensitivity else []
    stray = next((row for row, error in enumerate(errors) if error > scores.logit_limit_nats(row)), None)
    fault = None
    if worst > limit:
        fault = (
            f"row {at % rows} has a regret of {worst:.3g} nats over {WINDOW} steps from step {step} (both count "
            f"from 0), and the limit is {limit:g}: these are not the tokens that its weights give"
        )
    elif stray is not None:
        fault = (
            f"the logits of row {stray} (counted from 0) are {errors[stray]:.3g} nats from those that its weights "
            f"give, and the limit is {scores.logit_limit_nats(stray):.2g}"
        )
    hidden = [
        name
        for name, (regret, distance) in (scores.sensitivity.faults.items() if scores.sensitivity else ())
        if max(regret / limit, distance / scores.logit_limit_nats(0) if errors else 0) <= _CLEARLY_OVER
    ]
    return Quality(
        verdict="fail" if fault else "pass",
        reason=fault and f"{fault}. {remedy}",
        regret_nats=_mean(scores.unquantized) if scores.unquantized else None,
        engine_regret_nats=_mean(scores.regrets),
        worst_window_nats=worst,
        limit_nats=limit,
        worst_row=at % rows,
        worst_step=step,
        reference=scores.reference,
        logit_error_nats=max(errors, default=None),
        blind_to=[] if fault else hidden,
        unscored_rows=len({row % rows for row, regrets in enumerate(scores.regrets) if not regrets}),
    )


def _mean(regrets: Sequence[Sequence[float]]) -> float:
    return fmean(step for row in regrets for step in row)


def awaits_check(case: Case) -> bool:
    return case.has_figures and case.quality.awaits_scoring


def caveats(case: Case) -> list[str]:
    """What a pass has not shown."""
    quality = case.quality
    if quality.verdict != "pass" or quality.worst_window_nats is None:
        return []
    # A row that is shorter than the window has fewer steps in which to show a fault.
    is_short = case.work.output_steps < WINDOW
    found = [f"under {WINDOW} new tokens, the output check can miss a fault"] if is_short else []
    if quality.blind_to:
        faults = " or ".join(_FAULTS[each] for each in quality.blind_to)
        weights = "random weights" if case.model.random_weights else "weights"
        found.append(f"on these {weights}, the output check would not show {faults}")
    # Only the measured limit of random weights is usual above that.
    if quality.worst_window_nats > _LIMIT_NATS and quality.engine_regret_nats and not case.model.random_weights:
        found.append(f"rounding alone changes its tokens so much that the limit rose to {quality.limit_nats:g} nats")
    if quality.unscored_rows:
        found.append(f"the output check had no time for {plural(quality.unscored_rows, 'row')}")
    if quality.engine_regret_nats is None and case.variant.quantization in _FOUR_BITS:
        found.append("its output was held only to the unquantized model, which at 4 bits can miss a fault")
    return found


def why_no_regret(case: Case) -> str | None:
    """None unless the case is quantized, and what that cost is unknown."""
    if not case.variant.is_quantized or case.quality.regret_nats is not None:
        return None
    if case.model.random_weights:
        return "its weights are random"
    return "its output is unchecked" if case.quality.verdict == "unchecked" else "the unquantized model was not scored"


def failed_on_regret(case: Case) -> bool:
    """Unlike a NaN, that can be judged again from the tokens."""
    return case.status == "invalid" and case.quality.worst_window_nats is not None

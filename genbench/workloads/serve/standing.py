"""Whether a measured load holds latency limits, which may be others than it ran with."""

from typing import TYPE_CHECKING, Literal

from genbench.core.format import format_figure, plural
from genbench.core.statistics import Measured
from genbench.core.workload import Figures
from genbench.workloads.serve import search

if TYPE_CHECKING:
    from genbench.workloads.serve.spec import ServeWork


def judge_limits(
    work: "ServeWork", figures: Figures, asked: "ServeWork"
) -> tuple[Literal["held", "unproven", "missed"], str | None]:
    """From the metrics alone. Of limits that it did not run with, they tell only through its percentiles."""
    missed, held, allowed = figures.get("missed_share"), figures.get("held_requests_per_s"), work.limits.allowed_share
    if not isinstance(missed, Measured):
        return "unproven", "its report does not say how many requests met the limits"
    pairs = list(zip(("ttft", "tpot"), work.limits, asked.limits, strict=False))
    tighter = {name: new for name, own, new in pairs if new < own}
    for name, limit in tighter.items():
        for percent in (50, 99):
            found = figures.get(f"{name}_p{percent}_s")
            if percent <= work.percentile and isinstance(found, Measured) and found.value > limit:
                return (
                    "missed",
                    f"its p{percent} {name.upper()} is {format_figure(1e3 * found.value)} ms, over the limit",
                )
    other_limits = f"it was measured against other limits ({work.describe_limits()})"
    if not isinstance(held, Measured):
        if missed.value > allowed and any(new > own for _, own, new in pairs):
            return "unproven", f"{other_limits}, and missed those"
        if missed.value > allowed:
            return "missed", f"{format_figure(100 * missed.value)}% of its requests missed the limits"
        if missed.n < search.least_requests(work.limits):
            return (
                "unproven",
                f"{plural(missed.n, 'request')} cannot show that it holds the limits at p{work.percentile:g}",
            )
        if work.rate:
            return "missed", f"it does not hold the limits: {held.reason.rstrip('.') if held else 'no reason is given'}"
    # Up to 1 request in 100 is over each p99, and they may all be different requests.
    at_most = 0.01 * len(tighter) + (missed.value if len(tighter) < len(pairs) else 0)
    tails = ((figures.get(f"{name}_p99_s"), limit) for name, limit in tighter.items())
    is_shown = round(at_most, 12) <= allowed and all(
        isinstance(p99, Measured) and p99.value <= top for p99, top in tails
    )
    return ("held", None) if is_shown or not tighter else ("unproven", other_limits)

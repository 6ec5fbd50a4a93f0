"""--fail-on-regression: whether a later report is surely worse than the first."""

from collections.abc import Iterator, Sequence

from genbench.analysis.entries import Contender
from genbench.analysis.pairing import Pair
from genbench.analysis.results import Gate, Regression
from genbench.report.metrics import measured
from genbench.report.statistics import ratio_interval
from genbench.spec.base import grouped

# The rates are these turned over. Counting them too would only widen every interval.
_TIMES = ("ttft_s", "tpot_s", "decode_step_s", "e2e_s", "step_s", "step_with_data_s", "forward_s")


def gate(contenders: Sequence[Contender], pairs: Sequence[Pair], names: Sequence[str], percent: float) -> Gate:
    """Every case that was `ok` in the first report is accounted for in each later one."""
    by_report = {group[0].index: group for group in grouped(contenders, lambda each: each.index)}
    baseline = [each for each in by_report.get(0, []) if each.is_valid]
    best = {
        (pair.candidate.index, pair.baseline.work_key, pair.baseline.is_quantized): pair
        for pair in pairs
        if pair.pairing == "best of each" and pair.baseline.index == 0
    }
    judged: dict[Pair, None] = {}
    regressions, unmatched = [], []
    for index in range(1, len(names)):
        for old, new in _counterparts(baseline, by_report.get(index, [])):
            represented = best.get((index, old.work_key, old.is_quantized))
            if new and (reason := _loss(old, new, percent)):
                regressions.append(_regression(old, new, reason))
            elif new and new.work_key == old.work_key and _on_one_target(old, new):
                judged[Pair(old, new, "same request")] = None
            elif represented:
                judged[represented] = None
            elif not (new and _only_the_batch_differs(old, new)):
                unmatched.append(f"{old.title}, on {old.label}: {names[index]} has no case of this work and variant")

    timed = [
        (pair, metric, after, before)
        for pair in judged
        for metric in _TIMES
        if (before := measured(pair.baseline.case, metric)) and (after := measured(pair.candidate.case, metric))
    ]
    rows = sum(bool(after.ci95 and before.ci95) for _, _, after, before in timed)
    # Bonferroni's rule: else one row in 40 of an unchanged run would fail a limit of 0.
    confidence, undecided = 1 - 0.05 / max(1, rows), 0
    for pair, metric, after, before in timed:
        if interval := ratio_interval(after, before, confidence):
            least, most = (100 * (end - 1) for end in interval)
            undecided += least <= percent < most
            if least > percent:
                reason = f"{metric} is {after.value / before.value - 1:.1%} worse, and at least {least:.1f}%"
                regressions.append(_regression(pair.baseline, pair.candidate, reason))
    return Gate(
        percent=percent,
        rows=rows,
        rows_without_interval=len(timed) - rows,
        rows_undecided=undecided,
        regressions=regressions,
        unmatched=unmatched,
    )


def _counterparts(baseline: list[Contender], later: list[Contender]) -> Iterator[tuple[Contender, Contender | None]]:
    # By id first: a case that failed early knows neither its work nor the engine that `auto` would have been.
    by_request = {each.case.id: each for each in later}
    by_variant = {(each.work_key, each.variant_key): each for each in sorted(later, key=lambda each: each.is_valid)}
    for old in baseline:
        yield old, by_request.get(old.case.id) or by_variant.get((old.work_key, old.variant_key))


def _loss(old: Contender, new: Contender, percent: float) -> str | None:
    if not new.is_valid:
        return f"was ok, and is {new.case.status}: {new.case.reason}"
    before, after = old.case.work.batch_size or 0, new.case.work.batch_size or 0
    if _only_the_batch_differs(old, new) and after < before * (1 - percent / 100):
        return f"the largest batch that fits fell to {after}"
    return None


def _only_the_batch_differs(old: Contender, new: Contender) -> bool:
    """As between two searches for the largest."""
    changed = {name for name, value in old.case.work if value != getattr(new.case.work, name, None)}
    return changed == {"batch_size", "input_hash"}


def _on_one_target(old: Contender, new: Contender) -> bool:
    return old.report.environment.target == new.report.environment.target


def _regression(old: Contender, new: Contender, reason: str) -> Regression:
    return Regression(title=old.title, baseline=old.side, candidate=new.side, reason=reason)

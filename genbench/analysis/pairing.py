"""Which case is set against which, among the cases of one piece of work."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from genbench.analysis.entries import Contender, pair_caveats, ratio
from genbench.analysis.results import Pairing, Row
from genbench.report.formulas import formulas_of
from genbench.report.metrics import measured
from genbench.report.schema import Sourced
from genbench.report.yardsticks import yardstick_of
from genbench.spec.base import grouped


class Pair(NamedTuple):
    baseline: Contender
    candidate: Contender
    pairing: Pairing


def fastest(contenders: Sequence[Contender]) -> Contender:
    return min(contenders, key=lambda each: each.time.value)


def pairs_within(contenders: Sequence[Contender]) -> list[Pair]:
    """Each variant against the plainest: the stock engine, unquantized, where that ran."""
    valid = [each for each in contenders if each.is_valid]
    plainest = sorted(valid, key=lambda each: (each.is_quantized, not each.is_stock))
    return [Pair(plainest[0], each, "within one report") for each in valid if each is not plainest[0]]


def pairs_between(contenders: Sequence[Contender]) -> list[Pair]:
    """Each later report against the first that has a valid case of this kind."""
    pairs: list[Pair] = []
    for kind in grouped((each for each in contenders if each.is_valid), lambda each: each.is_quantized):
        baseline, *candidates = grouped(kind, lambda each: each.index)
        for candidate in candidates:
            pairs += _pair_two(baseline, candidate)
    return pairs


def rows_of(pair: Pair) -> Iterator[Row]:
    baseline, candidate = pair.baseline, pair.candidate
    caveats = pair_caveats(baseline, candidate)
    yardstick = yardstick_of(baseline.case.work)
    for metric in (*formulas_of(baseline.case.work), yardstick.cost, yardstick.energy):
        old, new = measured(baseline.case, metric), measured(candidate.case, metric)
        if old is None or new is None:
            continue
        scopes = {each.source for each in (old, new) if metric == yardstick.energy and isinstance(each, Sourced)}
        stock = None
        if pair.pairing == "best of each" and baseline.stock and candidate.stock:
            old_stock, new_stock = measured(baseline.stock.case, metric), measured(candidate.stock.case, metric)
            if old_stock and new_stock and (baseline.stock, candidate.stock) != (baseline, candidate):
                stock = ratio(new_stock, old_stock, metric)
        yield Row(
            **dict(ratio(new, old, metric)),
            work=baseline.case.work,
            baseline=baseline.side,
            candidate=candidate.side,
            metric=metric,
            baseline_value=old.value,
            candidate_value=new.value,
            pairing=pair.pairing,
            stock=stock,
            caveats=[*caveats, "the two energy counters cover different parts"] if len(scopes) > 1 else caveats,
        )


def _pair_two(baseline: list[Contender], candidate: list[Contender]) -> list[Pair]:
    same_target = baseline[0].report.environment.target == candidate[0].report.environment.target
    by_variant = {each.variant_key: each for each in reversed(baseline)}
    if not (same_target and {*map(_apart_from_scheme, baseline)} & {*map(_apart_from_scheme, candidate)}):
        return [Pair(fastest(baseline), fastest(candidate), "best of each")]
    # Where `auto` fell back on one side alone, the variants differ, and that is the very change to see.
    by_request = {each.case.id: each for each in baseline}
    pairs = []
    for each in candidate:
        requested = by_request.get(each.case.id)
        if requested and requested.variant_key != each.variant_key:
            pairs.append(Pair(requested, each, "same request"))
        elif same := requested or by_variant.get(each.variant_key):
            pairs.append(Pair(same, each, "same variant"))
    return pairs


def _apart_from_scheme(contender: Contender) -> str:
    """The machine chooses the scheme, so int8 still meets int8 where the two differ in it."""
    return contender.case.variant.model_dump_json(exclude={"quantization_scheme"})

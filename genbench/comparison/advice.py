"""The one answer: for each model and size of request, what to choose, how sure that is, and where it changes."""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import groupby, islice
from typing import NamedTuple

from genbench.comparison.demand import HOURS_A_MONTH
from genbench.comparison.pairs import SLOW_BUILD, ComparedCase, over_limits, ratio, shortfalls
from genbench.comparison.results import (
    Among,
    Basis,
    Change,
    Contender,
    Demand,
    Quantizing,
    Ratio,
    Recommendation,
    Tradeoff,
    describe_time,
)
from genbench.core.base import grouped
from genbench.core.format import format_figure, listed
from genbench.core.metrics import measured
from genbench.core.observed import WarningCode
from genbench.core.workload import LatencyLimits, Load
from genbench.report.labels import variant_label

Cases = Sequence[ComparedCase]

# What may have held the runner-up back.
_HANDICAPS = {
    WarningCode.BUSY_HOST: "was measured while other programs ran",
    WarningCode.CPU_THROTTLED: "was throttled",
    WarningCode.THROTTLED: "was throttled",
    WarningCode.SHARED_DEVICE: "shared its device with another program",
    WarningCode.IDLE_DEVICES: "left idle a part of what its price pays for",
    WarningCode.UNPACKED_WEIGHTS: "ran the quantized checkpoint unpacked, as plain weights",
}
# Unlike a failure, these show that the machine cannot do the work.
_CANNOT_RUN = ("oom", "unsupported")


class _Rival(NamedTuple):
    """A machine or, where there is but one, a report or a variant."""

    name: str
    reports: list[int]
    cases: list[ComparedCase]


class Adviser:
    def __init__(self, cases: Cases, machines: list[list[int]], names: Sequence[str], limits: LatencyLimits) -> None:
        self._cases, self._names, self._limits = cases, names, limits
        self._machines = machines if len(machines) > 1 else [[at] for at in range(len(names))]
        self._among: Among = "machines" if len(names) > 1 else "variants"
        self._by_side = {(each.report_index, each.case.id): each for each in cases}

    def recommendations(self, demands: Sequence[Demand]) -> list[Recommendation]:
        """`demands` take the place of the served cases' own answers."""
        cases = (each for each in self._cases if not (demands and each.spec.runs_server))
        groups = grouped(cases, lambda each: each.spec.traffic(each.case.work, self._limits))
        own = (self._for_traffic(group) for group in groups if any(each.is_valid for each in group))
        return [*map(self._for_demand, demands), *own]

    def _begun(self, case: ComparedCase, basis: Basis, contenders: list[Contender], among: Among) -> Recommendation:
        return Recommendation(
            model_name=case.model_name,
            traffic=case.spec.describe_plainly(case.case.work, self._limits),
            work=case.case.work,
            basis=basis,
            among=among,
            contenders=contenders,
        )

    def _rivals(self, cases: Cases) -> Iterator[_Rival]:
        # A case that failed early does not know its work, but has the id of the request.
        ids, known = dict.fromkeys(each.case.id for each in cases), set(cases)
        if self._among == "variants":
            for own in grouped(cases, lambda each: each.variant_key):
                yield _Rival(variant_label(own[0].case.variant), [0], own)
            return
        for places in self._machines:
            asked = (self._by_side.get((at, case_id)) for at in places for case_id in ids)
            lost = [each for each in asked if each and each not in known and not each.is_valid]
            if own := [each for each in cases if each.report_index in places] + lost:
                yield _Rival(own[0].report_name, places, own)

    def _why_out(self, case: ComparedCase) -> str | None:
        return over_limits(case.case.work, case.case.metrics, self._limits)

    def _for_traffic(self, cases: Cases) -> Recommendation:
        first = next(each for each in cases if each.is_valid)
        spec, rivals = first.spec, list(self._rivals(cases))
        eligible = {each for each in cases if each.is_ranked and not self._why_out(each)}
        unpriced = {each.report_index for each in eligible if not measured(each.case, spec.cost.name)}
        metric = spec.rate.name if unpriced else spec.cost.name

        def score(case: ComparedCase) -> float:
            return case.figure(metric).value * (-1 if unpriced else 1)

        def order(keep: Callable[[ComparedCase], bool]) -> list[tuple[_Rival, ComparedCase]]:
            """Each rival's best of those cases, the best first."""
            pools = ((rival, [each for each in rival.cases if each in eligible and keep(each)]) for rival in rivals)
            return sorted(
                ((rival, min(own, key=score)) for rival, own in pools if own), key=lambda pair: score(pair[1])
            )

        def over(case: ComparedCase, other: ComparedCase) -> Ratio:
            return ratio(case.figure(metric), other.figure(metric), metric, case.case.work, other.case.work)

        def contender(rival: _Rival, case: ComparedCase) -> Contender:
            value, work = case.figure(metric).value, case.case.work
            name = case.report_name if self._among == "machines" else rival.name
            return Contender(name=name, reports=rival.reports, case=case.side, work=work, value=value)

        ordered = order(lambda each: True)
        out = [rival for rival in rivals if eligible.isdisjoint(rival.cases)]
        contenders = [contender(*each) for each in ordered] + [self._without_case(each) for each in out]
        found = self._begun(first, "speed" if unpriced else "cost", contenders, self._among)
        if not ordered:
            return found
        (winner, best), *rest = ordered
        found.choice, found.confidence = contenders[0], "unopposed"
        for name in sorted(self._limits.keys() - spec.limited):
            found.caveats.append(f"The limit of {describe_time(name, self._limits[name])} does not apply to this work.")
        if unpriced and rest and self._among == "machines":
            found.unpriced = [self._names[at] for at in sorted(unpriced)]
            whose = listed(found.unpriced)
            found.caveats.append(f"This is by speed, not cost: there is no price for {whose}. Add --price-per-hour.")
        found.caveats += self._doubts_of_winner(best, best.report_name, is_whole=bool(unpriced))
        doubts = list(self._unproven(best, contenders[0].name))
        own = (each for each in winner.cases if each in eligible and each.variant_key == best.variant_key)
        if best.entry.standing and all(each.case.work.has_independent_repeats for each in own):
            remedy = spec.run_to_make(best.case.work, self._limits)
            found.caveats.append(f"This is at {_load(best).words}, and it may hold more. {remedy}.")
        if rest:
            found.runner_up, found.over_runner_up = contenders[1], (margin := over(best, rest[0][1]))
            # A lead holds only if it holds over every rival's every case, and a noisy one may be the closest.
            unbeaten = (
                contender(rival, case)
                for rival, case in rest
                if any(over(best, each).verdict != "better" for each in rival.cases if each in eligible)
            )
            found.challenger = next(unbeaten, None)
            found.confidence = "sure" if not found.challenger else "close" if margin.ci95 else "unknown"
            for rival, case in rest:
                doubts += _untried(rival, case, best)
            doubts += self._handicaps(rest[0][1], contenders[1].name, best)
        for rival in (each for each in rivals if each is not winner):
            excluded = (each for each in rival.cases if each.is_ranked and each not in eligible)
            threats = (
                each for each in excluded if not measured(each.case, metric) or over(best, each).verdict != "better"
            )
            doubts += islice(filter(None, (self._may_qualify(rival, each) for each in threats)), 1)
        if self._among == "machines":
            found.caveats += [
                f"{each.name} is left out: {_why_unranked(each.cases)}." for each in out if _is_lost(each)
            ]
            doubts += [
                f"{each.name} has no usable result" for each in out if _is_lost(each) and not _cannot_run(each.cases)
            ]
        _cast_doubt(found, doubts)

        def upset(load: Load) -> tuple[_Rival, ComparedCase] | None:
            """Who beats the winner at this load, which the winner tried."""
            there = order(lambda each: _load(each) == load)
            own = next((case for rival, case in there if rival is winner), None)
            is_beaten = there and there[0][0] is not winner and (not own or over(there[0][1], own).verdict == "better")
            return there[0] if is_beaten else None

        tried = (each for each in winner.cases if each.is_ranked or each.case.status == "oom")
        loads = sorted({load for load in map(_load, tried) if load.level})
        for same_kind in grouped(loads, lambda load: load.kind):
            for when, (rival, case) in _runs(same_kind, [upset(load) for load in same_kind]):
                found.changes.append(Change(cause="load", when=when, choice=contender(rival, case)))
        if best.is_quantized and (plain := order(lambda each: not each.is_quantized)):
            found.changes.append(Change(cause="quantizing", when="without quantizing", choice=contender(*plain[0])))
        return found

    def _without_case(self, rival: _Rival) -> Contender:
        if _is_lost(rival):
            return Contender(name=rival.name, reports=rival.reports, reason=_why_unranked(rival.cases))
        gentlest = min((each for each in rival.cases if each.is_ranked), key=lambda each: _load(each).level or math.inf)
        remedy = gentlest.spec.run_to_make(gentlest.case.work, self._limits)
        # Of its variants at that load, the quickest.
        nearest = min(
            (each for each in rival.cases if each.is_ranked and each.work_key == gentlest.work_key),
            key=lambda each: each.place,
        )
        reason = ". ".join(filter(None, [f"at {_load(nearest).words}, {self._why_out(nearest)}", remedy]))
        return Contender(name=rival.name, reports=rival.reports, reason=reason)

    def _doubts_of_winner(self, case: ComparedCase, name: str, *, is_whole: bool) -> Iterator[str]:
        """`is_whole` unless its figure is for the accelerators that it used."""
        for each in shortfalls(case.standing(self._limits)):
            yield f"{name}: {each}."
        if case.case.quality.verdict == "unchecked" and not case.spec.unchecked_is_reference:
            yield f"{name}: its output was not checked."
        if case.case.variant.dtype is None:
            yield f"{name} is an endpoint: its hardware is unknown, and its model may be quantized."
        if case.has_baseline_engine and case.spec.baseline_caveat:
            yield f"This is {case.spec.baseline_caveat}."
        if (billed := case.entry.billed) and not is_whole and (price := case.report.environment.price):
            busy = f"{billed.copies} copies" if billed.of % billed.used else f"all {billed.of} of its {billed.unit}s"
            yield f"{name} costs this only if {busy} are kept busy: the machine is ${price.usd_per_hour:,.2f} an hour."

    def _unproven(self, case: ComparedCase, name: str) -> Iterator[str]:
        """Why the winner may not be within the limits."""
        if (standing := case.standing(self._limits)) and standing.verdict == "unproven":
            yield f"{name} is not shown to hold the limits"
        for metric, limit in self._limits.items():
            if (figure := measured(case.case, metric)) and figure.ci95 and figure.ci95[1] > limit:
                yield f"{name} may take {describe_time(metric, figure.ci95[1])}, which is past the limit"

    def _may_qualify(self, rival: _Rival, case: ComparedCase) -> str | None:
        """For a case that the limits exclude."""
        load = _load(case).words
        if standing := case.standing(self._limits):
            if standing.verdict == "unproven":
                return f"{rival.name} may hold the limits at {load}"
            is_open = case.contest.goodput and not _was_searched(rival, case)
            return f"{rival.name} may hold the limits below {load}" if is_open else None
        times = ((name, figure) for name in self._limits if (figure := measured(case.case, name)))
        least = {
            name: figure.ci95[0] if figure.ci95 else figure.value
            for name, figure in times
            if figure.value > self._limits[name]
        }
        if any(time > self._limits[name] for name, time in least.items()):
            return None
        reach = " and ".join(describe_time(name, time) for name, time in least.items())
        return f"{rival.name} may be within the limits: at {load} it may take as little as {reach}"

    def _handicaps(self, case: ComparedCase, name: str, winner: ComparedCase) -> Iterator[str]:
        """Of the runner-up. One that the winner bore too is unlikely to change the answer."""
        codes, shared = ({each.code for each in side.case.warnings} for side in (case, winner))
        found = list(dict.fromkeys(words for code, words in _HANDICAPS.items() if code in codes - shared))
        if self._among == "machines" and case.has_baseline_engine and case.spec.baseline_caveat:
            found.append(f"ran {case.spec.baseline_caveat}")
        if self._among == "machines" and case.case.fallbacks:
            found.append("could not run its tuned engine")
        if case.case.observations.padded_prompt_tokens not in (None, case.case.work.prompt_length):
            found.append(f"had its prompts padded to {case.case.observations.padded_prompt_tokens} tokens")
        if found:
            yield f"{name} may do better: it {', and '.join(found)}"

    def _for_demand(self, demand: Demand) -> Recommendation:
        is_priced = any(each.usd_per_month for each in demand.fleets)
        every = [
            Contender(
                name=fleet.name,
                reports=fleet.reports,
                case=fleet.entry and self._by_side[fleet.report, fleet.entry.case].side,
                work=fleet.work,
                value=fleet.usd_per_month if is_priced else fleet.instances,
                fleet=fleet,
                reason=fleet.reason,
            )
            for fleet in demand.fleets
        ]
        contenders = [own[0] for own in grouped(every, lambda each: each.reports[0])]
        example = next(each for each in self._cases if each.case.work == demand.work)
        found = self._begun(example, "month" if is_priced else "machines", contenders, "machines")
        if not (ordered := [each for each in contenders if each.value]):
            return found
        winner, *rest = ordered

        def case_of(each: Contender) -> ComparedCase:
            assert each.case
            return self._by_side[each.case.report, each.case.case]

        def span(each: Contender) -> tuple[float, float]:
            assert each.fleet and each.fleet.instances_range
            return each.fleet.usd_per_month_range or each.fleet.instances_range

        found.choice, found.confidence = winner, "unopposed"
        if not is_priced:
            found.caveats.append("There is no price, so the cost is unknown. Add --price-per-hour.")
        found.caveats += self._doubts_of_winner(case_of(winner), winner.name, is_whole=True)
        doubts: list[str] = []
        if rest:
            found.challenger = next((each for each in rest if span(each)[0] <= span(winner)[1]), None)
            found.runner_up, found.confidence = rest[0], "close" if found.challenger else "sure"
            doubts += self._handicaps(case_of(rest[0]), rest[0].name, case_of(winner))
        for each in (winner, found.challenger):
            if each and each.fleet and each.fleet.is_lower_bound and each.work and span(each)[0] < span(each)[1]:
                remedy = example.spec.run_to_make(each.work, self._limits)
                found.caveats.append(f"{each.name} may hold more than was shown, so fewer may do. {remedy}.")
        for each in contenders:
            if not each.value and each.fleet and each.fleet.has_traffic:
                found.caveats.append(f"{each.name} is left out: {each.reason}.")
                if each.fleet.instances:
                    doubts.append(f"{each.name} has no price")
                elif not self._is_ruled_out(each, example):
                    doubts.append(f"what {each.name} can hold is not known")
        _cast_doubt(found, doubts)
        found.changes += _for_less_demand(winner, rest, demand.requests_per_s)
        plain = (each for each in every if each.value and each.case and not each.case.variant.is_quantized)
        if case_of(winner).is_quantized and (other := next(plain, None)):
            found.changes.append(Change(cause="quantizing", when="without quantizing", choice=other))
        return found

    def _is_ruled_out(self, machine: Contender, example: ComparedCase) -> bool:
        """Whether it cannot run this traffic, or a search found no rate that it holds."""
        spec, traffic = example.spec, example.spec.traffic(example.case.work, self._limits)
        alike = [
            each for each in self._cases if each.spec is spec and spec.traffic(each.case.work, self._limits) == traffic
        ]
        own = [each for rival in self._rivals(alike) for each in rival.cases if each.report_index in machine.reports]
        searches = (each for each in own if each.is_ranked and not each.case.work.has_independent_repeats)
        return _cannot_run(own) or any(each.misses_limits for each in searches)


def _cast_doubt(answer: Recommendation, doubts: list[str]) -> None:
    answer.doubts = doubts
    if doubts and not answer.challenger:
        answer.confidence = "doubtful"


def _cannot_run(cases: Cases) -> bool:
    return all(each.case.status in _CANNOT_RUN for each in cases)


def _was_searched(rival: _Rival, case: ComparedCase) -> bool:
    """Whether the highest rate of that case's variant was looked for."""
    own = (each for each in rival.cases if each.is_ranked and each.variant_key == case.variant_key)
    return not all(each.case.work.has_independent_repeats for each in own)


def _load(case: ComparedCase) -> Load:
    return case.spec.load_of(case.case.work)


def _is_lost(rival: _Rival) -> bool:
    return not any(each.is_ranked for each in rival.cases)


def _why_unranked(cases: Cases) -> str:
    return SLOW_BUILD if any(each.is_set_aside for each in cases) else f"its run's status is {cases[0].case.status}"


def _untried(rival: _Rival, best: ComparedCase, winner: ComparedCase) -> Iterator[str]:
    """Where a rival's best is at a set rate, or at the heaviest load that it was given and the winner had more."""
    own, theirs = _load(best), _load(winner)
    if best.contest.goodput:
        # Whatever keeps up has the same output, so only the prices differ.
        if not _was_searched(rival, best):
            yield f"{rival.name} may do better: it may hold more than {own.words}"
        return
    if not own.level or best.case.observations.batch_size_too_large:
        return
    tried = (load.level for load in map(_load, rival.cases) if load.kind == own.kind)
    is_heavier = theirs.kind != own.kind or (theirs.level or math.inf) > own.level
    if is_heavier and all(level and level <= own.level for level in tried):
        yield f"{rival.name} may do better: it was not run past {own.words}"


def _runs(
    loads: list[Load], upsets: list[tuple[_Rival, ComparedCase] | None]
) -> Iterator[tuple[str, tuple[_Rival, ComparedCase]]]:
    """Each stretch of rising loads that one other rival wins, in words."""

    def who(at: int) -> Hashable:
        return (upset := upsets[at]) and id(upset[0])

    for _, run in groupby(range(len(loads)), who):
        first, *others = run
        last = max([first, *others])
        if not (upset := upsets[first]):
            continue
        if first == 0 and last + 1 < len(loads):
            yield f"below {loads[last + 1].words}", upset
        else:
            yield f"from {loads[first].words} to {loads[last].words}" if others else f"at {loads[first].words}", upset


def _for_less_demand(winner: Contender, others: Sequence[Contender], demand: float) -> Iterator[Change]:
    """A smaller machine costs less for as long as those that it takes cost less than one of the winner."""

    def hourly(each: Contender) -> float:
        assert each.fleet and each.fleet.instances
        return (each.fleet.usd_per_month or 0) / each.fleet.instances / HOURS_A_MONTH

    def reach(each: Contender) -> float:
        assert each.fleet and each.fleet.held_requests_per_s and each.fleet.copies
        count = math.ceil(round(hourly(winner) / hourly(each), 9)) - 1
        return count * each.fleet.copies * each.fleet.held_requests_per_s

    if hourly(winner) and (best := max(others, key=reach, default=None)) and 0 < reach(best) < demand:
        yield Change(cause="load", when=f"up to {format_figure(reach(best))} requests a second", choice=best)


def quantizing(cases: Cases) -> Quantizing | None:
    """For the cases of one piece of work on one machine. None unless it ran both ways."""
    ranked = sorted((each for each in cases if each.is_ranked), key=lambda each: each.place)
    base = next((each for each in ranked if not each.is_quantized), None)
    if base is None or not any(each.is_quantized for each in ranked):
        return None
    metric = base.contest.latency or base.spec.rate.name

    def setup(case: ComparedCase) -> dict[str, object]:
        return case.case.variant.model_dump(exclude={"quantization", "quantization_scheme"})

    def tradeoff(case: ComparedCase) -> Tradeoff:
        own, plain = measured(case.case, metric), measured(base.case, metric)
        speed = None
        if own and plain and case is not base:
            # A time is turned over, to be a speed.
            speed = ratio(
                *((plain, own) if base.contest.latency else (own, plain)), base.spec.rate.name, case.case.work
            )
        return Tradeoff(case=case.side, speed=speed, sample=case.spec.sample(case.case))

    # Like with like, where that ran.
    forms = grouped((each for each in ranked if each.is_quantized), lambda each: each.case.variant.quantization_label)
    chosen = [min(form, key=lambda each: setup(each) != setup(base)) for form in forms]
    work = base.case.work
    title = f"{base.model_name}, {base.spec.describe_plainly(work, {})}, at {_load(base).words}"
    return Quantizing(title=title, work=work, variants=[tradeoff(each) for each in (base, *chosen)])

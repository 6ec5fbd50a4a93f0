"""The cases of the reports being compared, each with its caveats, and which is set against which."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from genbench.comparison.results import Entry, Pairing, Ratio, Row, Side, Verdict, describe_time
from genbench.core import regret
from genbench.core.base import grouped
from genbench.core.case import Case, Work
from genbench.core.format import format_figure, short_digest
from genbench.core.metrics import Better, figure_of, measured
from genbench.core.observed import WarningCode
from genbench.core.report import Report
from genbench.core.statistics import Interval, Measured, Sourced, ratio_interval
from genbench.core.workload import Contest, Figures, LatencyLimits, Standing, WorkloadSpec, by_size
from genbench.report.labels import machine_facts, variant_label
from genbench.report.metrics import billing, device_use
from genbench.workloads import METRICS, spec_of

# A warning as a caveat beside a figure. Any other appears under its code.
_CAVEATS: dict[str, str | None] = {
    WarningCode.HOST_SAMPLING: "tokens chosen on the host",
    WarningCode.DRIFT: "drift within the run",
    WarningCode.CPU_THROTTLED: "throttled",
    WarningCode.ABOVE_CEILING: "above the ceiling",
    WarningCode.REPACKED_WEIGHTS: "not the format's own kernels",
    # Padding is given with its figures instead, and the others have no bearing on one.
    WarningCode.PADDED_LENGTH: None,
    WarningCode.PADDED_BATCH: None,
    WarningCode.UNUSED_OPTION: None,
    WarningCode.HUB_UNREACHABLE: None,
    WarningCode.UNPROVEN_GAIN: None,
    WarningCode.KEY_WITHHELD: None,
}
UNKNOWN_PRECISION = "an endpoint that may be quantized"
SLOW_BUILD = "its server's build lacks this CPU's vector instructions, so it is not set against other machines"
# Reports that agree in these are of one kind of machine.
_HARDWARE = ("target", "device", "devices", "device memory", "device model", "instance type", "usable cores")


@dataclass(eq=False)
class ComparedCase:
    """A case, with the report that it is from."""

    case: Case
    report: Report
    report_index: int
    report_name: str
    model_name: str
    title: str
    hardware: tuple[object, ...]
    # Whether a slow build of its server keeps it out of the rankings and ratios.
    is_set_aside: bool = False
    # The same variant's valid case on the baseline engine, which may be this one.
    on_baseline_engine: "ComparedCase | None" = None

    @property
    def spec(self) -> WorkloadSpec:
        return spec_of(self.case.work)

    @property
    def target(self) -> str:
        return self.report.environment.target

    @property
    def is_valid(self) -> bool:
        return self.case.status == "ok" and self.case.quality.verdict != "fail"

    @property
    def is_ranked(self) -> bool:
        return self.is_valid and not self.is_set_aside

    @property
    def has_slow_build(self) -> bool:
        return any(warning.code == WarningCode.SLOW_SERVER_BUILD for warning in self.case.warnings)

    @cached_property
    def contest(self) -> Contest:
        return self.spec.contest(self.case.work)

    @property
    def misses_limits(self) -> bool:
        return bool(self.entry.standing and self.entry.standing.verdict == "missed")

    @property
    def is_quantized(self) -> bool:
        return self.case.variant.is_quantized

    @property
    def has_baseline_engine(self) -> bool:
        return self.case.variant.engine in self.spec.baseline_engines

    @cached_property
    def work_key(self) -> str:
        return self.case.work.model_dump_json()

    @cached_property
    def variant_key(self) -> str:
        return self.case.variant.model_dump_json()

    @property
    def apart_from_engine(self) -> tuple[object, ...]:
        return self.report_index, self.work_key, self.case.variant.model_dump_json(exclude={"engine"})

    @cached_property
    def side(self) -> Side:
        return Side(report=self.report_index, name=self.report_name, case=self.case.id, variant=self.case.variant)

    @cached_property
    def entry(self) -> Entry:
        return Entry(
            **dict(self.side),
            metrics=self.case.metrics,
            quality=self.case.quality,
            devices=device_use(self.case, self.report.environment),
            billed=billing(self.case, self.report.environment),
            check_gaps=regret.caveats(self.case),
            no_regret=regret.why_no_regret(self.case),
            stock=self.on_baseline_engine.case.id if self.on_baseline_engine else None,
            caveats=list(dict.fromkeys(self._caveats())),
            standing=self.standing({}),
        )

    @property
    def place(self) -> tuple[float, float]:
        """Among the cases of its work, the least is the fastest."""
        if self.entry.standing is None:
            return 0, self.figure(self.spec.time.name).value
        if not (self.contest.latency and self.contest.goodput):
            return 0, -self.figure(self.spec.rate.name).value
        if not self.misses_limits and (latency := measured(self.case, self.contest.latency)):
            return 0, latency.value
        goodput = measured(self.case, self.contest.goodput)
        return 1, -goodput.value if goodput else 0

    def standing(self, limits: LatencyLimits) -> Standing | None:
        return self.spec.standing(self.case.work, self.case.metrics, limits)

    def figure(self, metric: str) -> Measured:
        return figure_of(self.case, metric)

    def _caveats(self) -> Iterator[str]:
        case, observations = self.case, self.case.observations
        yield from shortfalls(self.standing({}))
        if self.has_baseline_engine and self.spec.baseline_caveat:
            yield self.spec.baseline_caveat
        if case.variant.dtype is None:
            yield UNKNOWN_PRECISION
        if case.quality.verdict == "unchecked" and not self.spec.unchecked_is_reference:
            yield "unchecked output"
        if regret.caveats(case):
            yield "weak output check"
        if self.report.resumed_at:
            yield "a resumed run"
        if observations.padded_prompt_tokens not in (None, case.work.prompt_length):
            yield f"prompt padded to {observations.padded_prompt_tokens}"
        if observations.padded_batch_size not in (None, case.work.batch_size):
            yield f"batch padded to {observations.padded_batch_size}"
        if self.figure(self.spec.rate.name).ci95 is None:
            yield "one repeat"
        yield from (f"{fallback.engine} could not run" for fallback in case.fallbacks)
        for warning in case.warnings:
            if warning.code == WarningCode.IDLE_DEVICES:
                yield f"uses {device_use(case, self.report.environment)}"
            elif caveat := _CAVEATS.get(warning.code, warning.code.replace("_", " ")):
                yield caveat


class Pair(NamedTuple):
    baseline: ComparedCase
    candidate: ComparedCase
    pairing: Pairing


def shortfalls(standing: Standing | None) -> list[str]:
    """What no figure of a case under load may be shown without."""
    if standing is None:
        return []
    failed = standing.failed_share and f"{format_figure(100 * standing.failed_share)}% of its requests failed"
    return [each for each in (standing.reason, failed) if each]


def over_limits(work: Work, figures: Figures, limits: LatencyLimits) -> str | None:
    """Why a case is not one to choose. Limits that the user gives must be shown to hold."""
    if standing := spec_of(work).standing(work, figures, limits):
        return standing.reason if limits or standing.verdict == "missed" else None
    times = ((name, figures.get(name)) for name in limits)
    over = [
        describe_time(name, found.value)
        for name, found in times
        if isinstance(found, Measured) and found.value > limits[name]
    ]
    return f"it takes {' and '.join(over)}, which is over the limit" if over else None


def hardware_of(report: Report) -> tuple[object, ...]:
    """Only its address tells one endpoint from another."""
    return *map(machine_facts(report.environment).get, _HARDWARE), report.plan.settings.url


def compared_cases(reports: Sequence[Report], names: Sequence[str]) -> list[ComparedCase]:
    """Equal work has one title, whatever each report calls its model, and different work never shares one."""
    models: dict[str | None, str] = {}
    inputs: dict[tuple[object, ...], set[str]] = {}

    def sizes(case: Case) -> tuple[object, ...]:
        return *case.work.apart_from_batch(), case.work.batch_size

    for case in (case for report in reports for case in report.cases if case.work.model):
        models.setdefault(case.work.model, case.model.name)
        if case.work.input_hash:
            inputs.setdefault(sizes(case), set()).add(case.work.input_hash)
    uses = Counter(models.values())
    found, hardware = [], list(map(hardware_of, reports))
    for index, report in enumerate(reports):
        for case in report.cases:
            work = case.work
            model = models.get(work.model, case.model.name)
            if work.model and uses[model] > 1:
                model += f" {short_digest(work.model)}"
            title = work.with_batch(by_size(model, work))
            if work.input_hash and len(inputs.get(sizes(case), ())) > 1:
                title += f", input {short_digest(work.input_hash)}"
            found.append(ComparedCase(case, report, index, names[index], model, title, hardware[index]))
    baselines = {each.apart_from_engine: each for each in found if each.is_valid and each.has_baseline_engine}
    several_machines = len(set(hardware)) > 1
    for each in found:
        each.is_set_aside = several_machines and each.is_valid and each.has_slow_build
        each.on_baseline_engine = baselines.get(each.apart_from_engine)
    return found


def pairs_within(cases: Sequence[ComparedCase]) -> list[Pair]:
    """Each variant against the plainest: the baseline engine, unquantized, where that ran."""
    valid = [each for each in cases if each.is_valid]
    plainest = sorted(valid, key=lambda each: (each.is_quantized, not each.has_baseline_engine))
    return [Pair(plainest[0], each, "within one report") for each in valid if each is not plainest[0]]


def pairs_between(cases: Sequence[ComparedCase]) -> list[Pair]:
    """Each later report against the first that has a valid case of this kind."""
    pairs: list[Pair] = []
    for kind in grouped((each for each in cases if each.is_ranked), lambda each: each.is_quantized):
        baseline, *candidates = grouped(kind, lambda each: each.report_index)
        for candidate in candidates:
            pairs += _pair_two(baseline, candidate)
    return pairs


def _pair_two(baseline: list[ComparedCase], candidate: list[ComparedCase]) -> Iterator[Pair]:
    def variants(cases: list[ComparedCase]) -> set[str]:
        # The machine chooses the scheme, so int8 still meets int8 where the two differ in it.
        return {each.case.variant.model_dump_json(exclude={"quantization_scheme"}) for each in cases}

    def fastest(cases: list[ComparedCase]) -> ComparedCase:
        return min(cases, key=lambda each: each.place)

    if baseline[0].target != candidate[0].target or variants(baseline).isdisjoint(variants(candidate)):
        yield Pair(fastest(baseline), fastest(candidate), "best of each")
        return
    by_variant = {each.variant_key: each for each in reversed(baseline)}
    # Where `auto` fell back on one side alone, the variants differ, and that is the very change to see.
    by_request = {each.case.id: each for each in baseline}
    for each in candidate:
        if match := by_request.get(each.case.id) or by_variant.get(each.variant_key):
            yield Pair(match, each, "same variant" if match.variant_key == each.variant_key else "same request")


def interval_of(
    candidate: Measured, baseline: Measured, work: Work | None, confidence: float = 0.95
) -> Interval | None:
    """Of their ratio. A search's bracket is no spread of repeats, so two of those give all that they allow."""
    if not (candidate.ci95 and baseline.ci95) or min(*candidate.ci95, *baseline.ci95) <= 0:
        return None
    if work is None or work.has_independent_repeats:
        return ratio_interval(candidate, baseline, confidence)
    return candidate.ci95[0] / baseline.ci95[1], candidate.ci95[1] / baseline.ci95[0]


def ratio(candidate: Measured, baseline: Measured, metric: str, *works: Work) -> Ratio:
    """`works` are those that the figures are of."""
    searched = next((work for work in works if not work.has_independent_repeats), None)
    interval = interval_of(candidate, baseline, searched)
    verdict: Verdict = "inconclusive"
    if interval and not interval[0] <= 1 <= interval[1]:
        verdict = "better" if (interval[0] > 1) == (METRICS[metric].better is Better.HIGHER) else "worse"
    return Ratio(ratio=candidate.value / baseline.value, ci95=interval, verdict=verdict)


def pair_caveats(baseline: ComparedCase, candidate: ComparedCase) -> list[str]:
    """What differs apart from the hardware, then what colours either side."""
    old, new, caveats = baseline.case.variant, candidate.case.variant, []
    # An endpoint has a caveat of its own.
    if new.dtype and old.dtype and new.dtype != old.dtype:
        caveats.append(f"dtype {new.dtype} against {old.dtype}")
    if new.dtype and old.dtype and new.quantization_label != old.quantization_label:
        caveats.append(f"quantization {new.quantization_label} against {old.quantization_label}")
    if shared := [caveat for caveat in baseline.entry.caveats if caveat in candidate.entry.caveats]:
        caveats.append(f"both: {', '.join(shared)}")
    one_report = baseline.report_index == candidate.report_index
    for each in (candidate, baseline):
        if own := [caveat for caveat in each.entry.caveats if caveat not in shared]:
            caveats.append(f"{variant_label(each.case.variant) if one_report else each.report_name}: {', '.join(own)}")
    return caveats


def rows_of(pair: Pair) -> Iterator[Row]:
    baseline, candidate, spec = pair.baseline, pair.candidate, pair.baseline.spec
    caveats = pair_caveats(baseline, candidate)
    for metric in (*baseline.contest.compared, spec.cost.name, spec.energy.name):
        old, new = measured(baseline.case, metric), measured(candidate.case, metric)
        if old is None or new is None or old.value <= 0:
            continue
        counters = {each.source for each in (old, new) if metric == spec.energy.name and isinstance(each, Sourced)}
        yield Row(
            **dict(ratio(new, old, metric, baseline.case.work)),
            work=baseline.case.work,
            baseline=baseline.side,
            candidate=candidate.side,
            metric=metric,
            baseline_value=old.value,
            candidate_value=new.value,
            pairing=pair.pairing,
            stock=_ratio_on_baseline_engines(pair, metric) if pair.pairing == "best of each" else None,
            caveats=[*caveats, "the two energy counters cover different parts"] if len(counters) > 1 else caveats,
        )


def _ratio_on_baseline_engines(pair: Pair, metric: str) -> Ratio | None:
    baseline, candidate = pair.baseline.on_baseline_engine, pair.candidate.on_baseline_engine
    if not (baseline and candidate) or (baseline, candidate) == (pair.baseline, pair.candidate):
        return None
    old, new = measured(baseline.case, metric), measured(candidate.case, metric)
    return ratio(new, old, metric, baseline.case.work) if old and new and old.value > 0 else None

"""Reports made ready to compare: on one kind of ceiling, at the prices asked for, and each case with its caveats."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from genbench.analysis.names import Titles, side_label, variant_label
from genbench.analysis.results import Entry, Ratio, Side, Verdict
from genbench.report import regret
from genbench.report.context import put_in_context
from genbench.report.cost import billing, device_use, find_price, with_accelerators
from genbench.report.metrics import figure_of
from genbench.report.schema import Case, CeilingKind, Measured, Report
from genbench.report.statistics import ratio_interval
from genbench.report.yardsticks import yardstick_of
from genbench.spec.plan import PriceSource

# Warnings that colour a figure, in few words. Any other appears under its code.
_SHORT_WARNINGS = {
    "host_sampling": "tokens chosen on the host",
    "high_spread": "high spread",
    "drift": "drift within the run",
    "busy_host": "busy host",
    "cpu_throttled": "throttled",
    "shared_device": "shared device",
    "above_ceiling": "above the ceiling",
}
# These are put with their figures instead.
_SPELLED_OUT = ("padded_length", "padded_batch")
_OF_NO_BEARING = ("unused_option", "hub_unreachable", "unproven_gain")


@dataclass(eq=False)
class Contender:
    """One case of one report."""

    case: Case
    report: Report
    index: int
    name: str
    model_name: str
    title: str
    stock: "Contender | None" = None

    @property
    def label(self) -> str:
        return side_label(self.side)

    @property
    def is_valid(self) -> bool:
        return self.case.status == "ok" and self.case.quality.verdict != "fail"

    @property
    def is_stock(self) -> bool:
        return self.case.variant.engine in yardstick_of(self.case.work).stock_engines

    @property
    def is_quantized(self) -> bool:
        return self.side.is_quantized

    @cached_property
    def work_key(self) -> str:
        return self.case.work.model_dump_json()

    @cached_property
    def variant_key(self) -> str:
        return self.case.variant.model_dump_json()

    @cached_property
    def side(self) -> Side:
        return Side(report=self.index, name=self.name, case=self.case.id, variant=self.case.variant)

    @cached_property
    def entry(self) -> Entry:
        return Entry(
            **dict(self.side),
            metrics=self.case.metrics,
            quality=self.case.quality,
            devices=device_use(self.case, self.report.environment),
            billed=billing(self.case, self.report.environment.price),
            check_gaps=regret.caveats(self.case),
            no_regret=why_no_regret(self.case),
            stock=self.stock.case.id if self.stock else None,
            caveats=list(dict.fromkeys(self._caveats())),
        )

    @property
    def time(self) -> Measured:
        return self.figure(yardstick_of(self.case.work).time)

    def figure(self, metric: str) -> Measured:
        return figure_of(self.case, metric)

    def _caveats(self) -> Iterator[str]:
        case, observed = self.case, self.case.observed
        # An unchecked vocoder is the very form that the others are held to.
        if case.quality.verdict == "unchecked" and case.work.workload != "vocoder":
            yield "unchecked output"
        if regret.caveats(case):
            yield "weak output check"
        if self.report.resumed_at:
            yield "a resumed run"
        if (length := observed.get("padded_prompt_tokens")) not in (None, vars(case.work).get("prompt_tokens")):
            yield f"prompt padded to {length}"
        if (rows := observed.get("padded_batch_size", case.work.batch_size)) != case.work.batch_size:
            yield f"batch padded to {rows}"
        if self.time.ci95 is None:
            yield "one repeat"
        yield from (f"{fallback.engine} could not run" for fallback in case.fallbacks)
        for warning in case.warnings:
            if warning.code == "idle_devices":
                yield f"uses {device_use(case, self.report.environment)}"
            elif warning.code not in (*_SPELLED_OUT, *_OF_NO_BEARING):
                yield _SHORT_WARNINGS.get(warning.code, warning.code.replace("_", " "))


def why_no_regret(case: Case) -> str | None:
    """None unless the case is quantized, and what that cost is unknown."""
    if case.variant.quantization in ("none", None) or case.quality.regret_nats is not None:
        return None
    if case.model.random_weights:
        return "its weights are random"
    return "its output is unchecked" if case.quality.verdict == "unchecked" else "the unquantized model was not scored"


def common_ceiling(reports: Sequence[Report]) -> CeilingKind:
    """The kind that most reports have; the measured one if that is a draw."""
    counts = Counter(kind for report in reports for kind in {each.kind for each in report.environment.ceilings})
    return "datasheet" if counts["datasheet"] > counts["measured"] else "measured"


def restated(report: Report, price_per_hour: float | None, source: PriceSource, ceiling: CeilingKind) -> Report:
    """A copy. A report keeps the price of its day, unless one is given."""
    environment, price = report.environment.model_copy(), report.environment.price
    if price_per_hour or not price:
        price = find_price(price_per_hour, environment.instance_type, source)
    environment.price = with_accelerators(price, environment)
    copy = report.model_copy(update={"environment": environment, "cases": [each.model_copy() for each in report.cases]})
    put_in_context(copy, ceiling)
    return copy


def contenders(reports: Sequence[Report], names: Sequence[str]) -> list[Contender]:
    titles = Titles(reports)
    found = [
        Contender(case, report, index, names[index], titles.model(case), titles.of(case))
        for index, report in enumerate(reports)
        for case in report.cases
    ]

    def setup(each: Contender) -> tuple[object, ...]:
        return each.index, each.work_key, each.case.variant.model_dump_json(exclude={"engine"})

    stock = {setup(each): each for each in found if each.is_valid and each.is_stock}
    for each in found:
        each.stock = stock.get(setup(each))
    return found


def ratio(candidate: Measured, baseline: Measured, metric: str) -> Ratio:
    interval = ratio_interval(candidate, baseline)
    verdict: Verdict = "inconclusive"
    if interval and not interval[0] <= 1 <= interval[1]:
        verdict = "better" if (interval[0] > 1) == more_is_better(metric) else "worse"
    return Ratio(ratio=candidate.value / baseline.value, ci95=interval, verdict=verdict)


def more_is_better(metric: str) -> bool:
    return metric.endswith("_per_s") or metric == "rtfx"


def pair_caveats(baseline: Contender, candidate: Contender) -> list[str]:
    """What differs apart from the hardware, then what colours either side."""
    old, new = baseline.case.variant, candidate.case.variant
    caveats = [
        f"{name.removesuffix('_label')} {getattr(new, name)} against {getattr(old, name)}"
        for name in ("dtype", "quantization_label")
        if getattr(old, name) != getattr(new, name)
    ]
    shared = [caveat for caveat in baseline.entry.caveats if caveat in candidate.entry.caveats]
    caveats += [f"both: {', '.join(shared)}"] if shared else []
    for each in (candidate, baseline):
        if own := [caveat for caveat in each.entry.caveats if caveat not in shared]:
            label = each.name if baseline.index != candidate.index else variant_label(each.case.variant)
            caveats.append(f"{label}: {', '.join(own)}")
    return caveats

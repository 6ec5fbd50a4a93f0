"""Computing a case's metrics: first from its samples alone, then against its machine's ceilings and price."""

from collections.abc import Iterator

from genbench.core.base import Data, grouped
from genbench.core.case import Case, Notice, Quality, Variant
from genbench.core.metrics import Share, measured
from genbench.core.observed import WarningCode
from genbench.core.plan import PriceSource, Settings
from genbench.core.regret import failed_on_regret
from genbench.core.report import Environment, Price, Report
from genbench.core.statistics import CeilingKind, MeasuredShare, MetricValue, Sourced, Unknown, scaled
from genbench.report.stability import precision_warnings
from genbench.targets import AWS_INSTANCES, PRICE_SOURCE, TARGET_SPECS
from genbench.targets.spec import DeviceUse
from genbench.workloads import spec_of

NO_PRICE = "no price is known for this machine. Give one with --price-per-hour"

_PRICE_SOURCES: dict[PriceSource, str] = {
    "flag": "given with --price-per-hour",
    "suite": "set in the suite",
    "genbench.run": "passed to genbench.run",
    "genbench.compare": "passed to genbench.compare",
}
# Unless their scheme is dynamic, these restore each weight to the dtype before they multiply by it.
_IN_THE_DTYPE = ("none", "int8", "int4", "bnb-nf4", "bnb-fp4")
_DERIVED_WARNINGS = (WarningCode.ABOVE_CEILING, WarningCode.IDLE_DEVICES, WarningCode.PRECISION_NOT_REACHED)


class Billing(Data):
    """The accelerators that a case uses. The copies of it that fit the machine share the price."""

    used: int
    of: int
    unit: str

    @property
    def copies(self) -> int:
        return self.of // self.used

    @property
    def share(self) -> float:
        return 1 / self.copies

    def __str__(self) -> str:
        part = f"1/{self.copies}" if self.of % self.used else self.used
        return f"{part} of {self.of} {self.unit}s"


def compute_metrics(case: Case) -> dict[str, MetricValue]:
    found: dict[str, MetricValue] = {}
    so_far = case.model_copy(update={"metrics": found})
    for name, metric in spec_of(case.work).metrics.items():
        if metric.formula:
            found[name] = metric.compute(so_far)
    return found


def apply_verdict(case: Case, quality: Quality) -> None:
    cleared = quality.verdict == "pass" and failed_on_regret(case)
    # `verify` needs the engine's logits again.
    case.quality = quality.model_copy(update={"chosen_logits": case.quality.chosen_logits})
    if cleared or quality.verdict == "fail":
        case.status, case.reason = "ok" if cleared else "invalid", quality.reason
        case.metrics = compute_metrics(case)


def put_in_context(report: Report, ceiling_kind: CeilingKind | None = None) -> None:
    """Add the metrics and warnings that take the machine or other cases too.

    It reads no samples, and gives each case a new dict and list, so copies of a case may share the old ones.
    """
    environment = report.environment
    kind = ceiling_kind or preferred_kind(environment)
    for case in report.cases:
        spec, arithmetic = spec_of(case.work), arithmetic_that_ran(case, kind)
        shares = {share.name: utilization(case, share, environment, kind, arithmetic) for share in spec.shares}
        case.metrics = case.metrics | shares | {spec.cost.name: output_cost(case, environment)}
        own = [warning for warning in case.warnings if warning.code not in _DERIVED_WARNINGS]
        case.warnings = [*own, *_ceiling_warnings(case), *_idle_warnings(case, environment)]
    for cases in grouped(report.cases, lambda case: case.work.workload):
        spec_of(cases[0].work).relate(cases)
    for case in report.cases:
        case.warnings += precision_warnings(case)


def preferred_kind(environment: Environment) -> CeilingKind:
    kinds = {ceiling.kind for ceiling in environment.ceilings}
    return "datasheet" if kinds == {"datasheet"} else "measured"


def arithmetic_of(variant: Variant) -> str | None:
    """The type that its linear layers multiply in. None where a library chooses it, or mixes several."""
    if variant.quantization_scheme == "dynamic":
        return "int8"
    if variant.quantization_scheme == "row-wise":
        return "fp8"
    return variant.dtype if variant.quantization_scheme or variant.quantization in _IN_THE_DTYPE else None


def arithmetic_that_ran(case: Case, kind: CeilingKind) -> str | None:
    observations = case.observations
    arithmetic = observations.kernel_dtype or arithmetic_of(case.variant)
    # A measured ceiling ran under the same setting.
    if arithmetic == "float32" and kind == "datasheet" and observations.tf32_matmul:
        return "TF32"
    return arithmetic


def utilization(
    case: Case, share: Share, environment: Environment, kind: CeilingKind, arithmetic: str | None
) -> MetricValue:
    rate, variant = case.metrics.get(share.of) or Unknown(reason=f"the report has no {share.of}"), case.variant
    if isinstance(rate, Unknown):
        return rate
    for ceiling in environment.ceilings:
        if (ceiling.kind, ceiling.quantity) == (kind, share.quantity) and ceiling.applies_to(variant, arithmetic):
            devices = variant.tensor_parallel if TARGET_SPECS[environment.target].rank_per_device else 1
            source = ceiling.source + (f", times {devices} devices" if devices > 1 else "")
            return MeasuredShare(**scaled(rate, 1 / (devices * ceiling.value)), ceiling=kind, source=source)
    missing = arithmetic or f"the arithmetic of {variant.quantization}'s kernels"
    why = environment.unknown.get(f"{kind}_ceilings", f"none is known for {missing}")
    return Unknown(reason=f"there is no {kind} ceiling: {why}")


def _ceiling_warnings(case: Case) -> Iterator[Notice]:
    if any((found := measured(case, share.name)) and found.value > 1 for share in spec_of(case.work).shares):
        yield Notice(
            code=WarningCode.ABOVE_CEILING,
            message="it ran above the device's ceiling: "
            "the model fits in a cache, or the host was busy when that was measured",
            remedy="Do not scale this result to a larger model.",
        )


def find_price(given: float | None, instance_type: str | None, source: PriceSource = "flag") -> Price | None:
    if given:
        return Price(usd_per_hour=given, source=_PRICE_SOURCES[source])
    if instance := AWS_INSTANCES.get(instance_type or ""):
        return Price(usd_per_hour=instance.usd_per_hour, source=f"{instance_type}: {PRICE_SOURCE}")
    return None


def with_accelerators(price: Price | None, environment: Environment) -> Price | None:
    """The count stays with the price, so that a later table of instances changes no saved cost."""
    if price is None or price.accelerators:
        return price
    return price.model_copy(update={"accelerators": TARGET_SPECS[environment.target].devices_paid_for(environment)})


def planned_price(settings: Settings, environment: Environment) -> Price | None:
    source = _price_source(settings, environment)
    return with_accelerators(find_price(settings.price_per_hour, environment.instance_type, source), environment)


def suite_price(report: Report) -> float | None:
    """The dollars an hour that its suite set, if its price came from there."""
    settings = report.plan.on_target(report.environment.target).settings
    return settings.price_per_hour if _price_source(settings, report.environment) == "suite" else None


def _price_source(settings: Settings, environment: Environment) -> PriceSource:
    is_the_targets = (environment.target, settings.price_per_hour) in settings.target_prices.items()
    return "suite" if is_the_targets else settings.price_source


def device_use(case: Case, environment: Environment) -> DeviceUse:
    return TARGET_SPECS[environment.target].device_use(case.variant, environment)


def billing(case: Case, environment: Environment) -> Billing | None:
    """None where there is no price, or no second copy fits to share it."""
    target, price = TARGET_SPECS[environment.target], environment.price
    if price and price.accelerators and price.accelerators // (used := target.devices_used(case.variant)) > 1:
        return Billing(used=used, of=price.accelerators, unit=target.billing_unit)
    return None


def output_cost(case: Case, environment: Environment) -> MetricValue:
    spec, price = spec_of(case.work), environment.price
    rate = case.metrics.get(spec.rate.name) or Unknown(reason="the report has no output rate")
    if isinstance(rate, Unknown):
        return rate
    if price is None:
        return Unknown(reason=NO_PRICE)
    hourly, source = price.usd_per_hour, f"${price.usd_per_hour:g}/h, {price.source}"
    if billed := billing(case, environment):
        hourly, source = hourly * billed.share, f"{billed} at {source}"
    return Sourced(**scaled(rate, hourly / 3600 * spec.cost.per, inverted=True), source=source)


def _idle_warnings(case: Case, environment: Environment) -> Iterator[Notice]:
    if not measured(case, spec_of(case.work).cost.name):
        return
    use, billed = device_use(case, environment), billing(case, environment)
    if use.also_idle or use.used * (billed.copies if billed else 1) < use.paid_for:
        message = f"it used {use}, and bears {f'the price of {billed}' if billed else 'the whole price'}"
        remedy = "Unless the price is for that part alone, a smaller machine or a copy on each part costs less."
        yield Notice(code=WarningCode.IDLE_DEVICES, message=message, remedy=remedy)

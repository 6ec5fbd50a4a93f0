"""What a case costs: dollars, the share of the machine that it leaves idle, and the time spent compiling."""

from collections.abc import Sequence

from genbench.report.metrics import measured
from genbench.report.schema import (
    Case,
    Environment,
    Measured,
    MeasuredCompile,
    MeasuredPayback,
    Metric,
    Notice,
    Price,
    Sourced,
    Unknown,
)
from genbench.report.statistics import ratio_interval, scaled
from genbench.report.yardsticks import yardstick_of
from genbench.spec.base import Data
from genbench.spec.instances import CORES_PER_CHIP
from genbench.spec.prices import AWS_INSTANCES, PRICE_SOURCE

PAYBACK = "compile_payback_tokens"
NO_PRICE = "no price is known for this machine. Give one with --price-per-hour"


class DeviceUse(Data):
    used: int
    paid_for: int
    unit: str
    # What else the price covers that the case never touched.
    also_idle: str | None = None

    @property
    def is_partial(self) -> bool:
        return self.used < self.paid_for or self.also_idle is not None

    def __str__(self) -> str:
        return f"{self.used} of {self.paid_for} {self.unit}" + (f", not {self.also_idle}" if self.also_idle else "")


def find_price(given: float | None, instance_type: str | None) -> Price | None:
    if given:
        return Price(usd_per_hour=given, source="given with --price-per-hour")
    if instance := AWS_INSTANCES.get(instance_type or ""):
        return Price(usd_per_hour=instance.usd_per_hour, source=f"{instance_type}: {PRICE_SOURCE}")
    return None


def output_cost(case: Case, price: Price | None) -> Metric:
    yardstick = yardstick_of(case.work)
    rate = case.metrics.get(yardstick.rate) or Unknown(reason="the report has no output rate")
    if isinstance(rate, Unknown):
        return rate
    if price is None:
        return Unknown(reason=NO_PRICE)
    factor = price.usd_per_hour / 3600 * yardstick.cost_per
    return Sourced(**scaled(rate, factor, inverted=True), source=f"${price.usd_per_hour:g}/h, {price.source}")


def device_use(case: Case, environment: Environment) -> DeviceUse:
    """A price is for the whole instance where its type is known, and else for all that the machine shows."""
    instance, devices = AWS_INSTANCES.get(environment.instance_type or ""), environment.devices
    if environment.target == "neuron":
        paid_for = instance.neuron_cores if instance else CORES_PER_CHIP * len(devices)
        return DeviceUse(used=case.variant.cores or 0, paid_for=paid_for, unit="Neuron cores")
    if environment.target == "cuda":
        details = devices[0].details if devices else {}
        shown = details.get("cards")
        paid_for = instance.gpus if instance else shown if isinstance(shown, int) else 1
        rest = "the card's other MIG slices" if details.get("mig_slice") else None
        return DeviceUse(used=1, paid_for=max(1, paid_for), unit="GPUs", also_idle=rest)
    host = environment.host
    # The mask shows how many threads a core has.
    cores = max(1, round(host.logical_cpus * host.allowed_cores / max(1, host.allowed_cpus)))
    used = min(case.variant.threads, host.allowed_cores, max(1, int(host.cpu_limit or cores)))
    rest = "the instance's accelerators" if instance and (instance.gpus or instance.neuron_cores) else None
    return DeviceUse(used=used, paid_for=cores, unit="CPU cores", also_idle=rest)


def cost_warnings(case: Case, environment: Environment) -> list[Notice]:
    if not (measured(case, yardstick_of(case.work).cost) and (use := device_use(case, environment)).is_partial):
        return []
    remedy = (
        "Unless the price is for that part alone, a smaller machine, or a copy of the model on each part, costs less."
    )
    return [Notice(code="idle_devices", message=f"it used {use}, and bears the whole price", remedy=remedy)]


def paybacks(cases: Sequence[Case]) -> list[tuple[Metric, list[Notice]]]:
    """For each text case, the output tokens after which it has made up for compiling, and any doubt that it will."""
    uncompiled: dict[str, list[Case]] = {}
    for case in cases:
        if case.status == "ok" and not case.observed.get("compiled_phases"):
            uncompiled.setdefault(_apart_from_engine(case), []).append(case)
    compiles: dict[tuple[object, ...], MeasuredCompile] = {}
    found = []
    for case in cases:
        # A case that compiled nothing ran on the code of the last one that did.
        rows = None if case.observed.get("compiled_for_any_batch") else case.work.batch_size
        code = (case.work.model, rows, case.variant.model_dump_json())
        if isinstance(own := case.metrics.get("compile_s"), MeasuredCompile):
            compiles[code] = own
        rival = min(uncompiled.get(_apart_from_engine(case), []), key=lambda each: -_rate(each).value, default=None)
        payback = _payback(case, compiles.get(code), rival)
        found.append((payback, _doubts(case, rival) if rival and isinstance(payback, Measured) else []))
    return found


def _doubts(case: Case, rival: Case) -> list[Notice]:
    if (gain := ratio_interval(_rate(case), _rate(rival))) is None or gain[0] > 1:
        return []
    message = f"its gain over {rival.variant.engine} is within the noise, so compiling may never pay back"
    return [Notice(code="unproven_gain", message=message, remedy="Raise --repeats.")]


def _payback(case: Case, compiling: MeasuredCompile | None, rival: Case | None) -> Metric:
    if case.status != "ok":
        return Unknown(reason=f"the case's status is {case.status}")
    if not case.observed.get("compiled_phases"):
        return Unknown(reason="this engine compiles nothing")
    if compiling is None:
        return Unknown(reason="no case of this batch size has a compile time")
    if rival is None:
        return Unknown(reason="no uncompiled engine ran the same work")
    if (saved_s := 1 / _rate(rival).value - 1 / _rate(case).value) <= 0:
        return Unknown(reason=f"never: it is no faster than {rival.variant.engine}")
    return MeasuredPayback(
        value=compiling.value / saved_s, ci95=None, n=compiling.n, cache=compiling.cache, against=rival.variant.engine
    )


def _rate(case: Case) -> Measured:
    rate = measured(case, "output_tokens_per_s")
    assert rate is not None
    return rate


def _apart_from_engine(case: Case) -> str:
    return case.work.model_dump_json() + case.variant.model_dump_json(exclude={"engine"})

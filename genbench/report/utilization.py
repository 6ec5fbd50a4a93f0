"""How near a case came to its device's ceilings."""

from genbench.report.schema import (
    Case,
    Ceiling,
    CeilingKind,
    Environment,
    Measured,
    MeasuredShare,
    Metric,
    Notice,
    Unknown,
)
from genbench.report.statistics import scaled
from genbench.report.yardsticks import yardstick_of

# The ceiling that each share is over.
SHARES = {"bandwidth_utilization": "bytes_per_s", "flops_utilization": "flops_per_s"}


def preferred_kind(environment: Environment) -> CeilingKind:
    kinds = {ceiling.kind for ceiling in environment.ceilings}
    return "datasheet" if kinds == {"datasheet"} else "measured"


def utilizations(case: Case, environment: Environment, kind: CeilingKind) -> dict[str, Metric]:
    shares = yardstick_of(case.work).shares
    return {name: _share(case, environment, kind, rate, SHARES[name]) for name, rate in shares.items()}


def utilization_warnings(case: Case) -> list[Notice]:
    if not any(isinstance(share := case.metrics.get(name), Measured) and share.value > 1 for name in SHARES):
        return []
    message = (
        "it ran above the device's ceiling: the model fits in a cache, its kernels use a narrower type than the "
        "ceiling's, or the host was busy when that was measured"
    )
    return [Notice(code="above_ceiling", message=message, remedy="Do not scale this result to a larger model.")]


def _share(case: Case, environment: Environment, kind: CeilingKind, rate_name: str, quantity: str) -> Metric:
    rate = case.metrics.get(rate_name) or Unknown(reason=f"the report has no {rate_name}")
    if isinstance(rate, Unknown):
        return rate
    for ceiling in environment.ceilings:
        if (ceiling.kind, ceiling.quantity) == (kind, quantity) and _applies(ceiling, case):
            return MeasuredShare(**scaled(rate, 1 / ceiling.value), ceiling=kind, source=ceiling.source)
    why = environment.unknown.get(f"{kind}_ceilings", f"none is known for {case.variant.dtype}")
    return Unknown(reason=f"there is no {kind} ceiling: {why}")


def _applies(ceiling: Ceiling, case: Case) -> bool:
    return all(getattr(ceiling, name) in (None, getattr(case.variant, name)) for name in ("dtype", "threads", "cores"))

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
from genbench.spec.case import Variant

# The ceiling that each share is over.
SHARES = {"bandwidth_utilization": "bytes_per_s", "flops_utilization": "flops_per_s"}
_FLOPS = "flops_utilization"
# Unless their scheme is dynamic, these restore each weight to the dtype before they multiply by it.
_IN_THE_DTYPE = ("none", "int8", "int4", "bnb-nf4", "bnb-fp4")


def preferred_kind(environment: Environment) -> CeilingKind:
    kinds = {ceiling.kind for ceiling in environment.ceilings}
    return "datasheet" if kinds == {"datasheet"} else "measured"


def utilizations(case: Case, environment: Environment, kind: CeilingKind) -> dict[str, Metric]:
    shares, arithmetic = yardstick_of(case.work).shares, _arithmetic(case, kind)
    return {name: _share(case, environment, kind, rate, SHARES[name], arithmetic) for name, rate in shares.items()}


def utilization_warnings(case: Case) -> list[Notice]:
    if not any(isinstance(share := case.metrics.get(name), Measured) and share.value > 1 for name in SHARES):
        return []
    message = (
        "it ran above the device's ceiling: the model fits in a cache, or the host was busy when that was measured"
    )
    return [Notice(code="above_ceiling", message=message, remedy="Do not scale this result to a larger model.")]


def arithmetic_of(variant: Variant) -> str | None:
    """The type that its linear layers multiply in. None where a library chooses it, or mixes several."""
    if variant.quantization_scheme == "dynamic":
        return "int8"
    return variant.dtype if variant.quantization in _IN_THE_DTYPE else None


def share_of_dtype(stored: Case, fresh: Case, environment: Environment) -> dict[str, Metric]:
    """Release 5949f78 set every case against its dtype's FLOP/s. Such a share, again from `fresh`; else nothing."""
    share, rate = stored.metrics.get(_FLOPS), yardstick_of(stored.work).shares.get(_FLOPS)
    if not (rate and isinstance(share, MeasuredShare)) or _arithmetic(stored, share.ceiling) == stored.variant.dtype:
        return {}
    again = _share(fresh, environment, share.ceiling, rate, SHARES[_FLOPS], stored.variant.dtype)
    return {_FLOPS: again} if isinstance(again, MeasuredShare) and again.source == share.source else {}


def _arithmetic(case: Case, kind: CeilingKind) -> str | None:
    if "computes in bfloat16" in str(case.observed.get("quantization_kernel")):
        return "bfloat16"
    arithmetic = arithmetic_of(case.variant)
    # A measured ceiling ran under the same setting.
    return (
        "TF32" if arithmetic == "float32" and kind == "datasheet" and case.observed.get("tf32_matmul") else arithmetic
    )


def _share(
    case: Case, environment: Environment, kind: CeilingKind, rate_name: str, quantity: str, arithmetic: str | None
) -> Metric:
    rate = case.metrics.get(rate_name) or Unknown(reason=f"the report has no {rate_name}")
    if isinstance(rate, Unknown):
        return rate
    for ceiling in environment.ceilings:
        if (ceiling.kind, ceiling.quantity) == (kind, quantity) and _applies(ceiling, case.variant, arithmetic):
            return MeasuredShare(**scaled(rate, 1 / ceiling.value), ceiling=kind, source=ceiling.source)
    missing = arithmetic or f"the arithmetic of {case.variant.quantization}'s kernels"
    why = environment.unknown.get(f"{kind}_ceilings", f"none is known for {missing}")
    return Unknown(reason=f"there is no {kind} ceiling: {why}")


def _applies(ceiling: Ceiling, variant: Variant, arithmetic: str | None) -> bool:
    same_width = ceiling.threads in (None, variant.threads) and ceiling.cores in (None, variant.cores)
    return same_width and ceiling.dtype in (None, arithmetic)

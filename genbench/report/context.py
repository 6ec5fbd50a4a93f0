"""The metrics and warnings of a case that depend on its machine, its price, or the other cases."""

from genbench.report.cost import cost_warnings, output_cost
from genbench.report.payback import PAYBACK, paybacks
from genbench.report.precision import NOT_REACHED, precision_warnings
from genbench.report.schema import CeilingKind, Report
from genbench.report.utilization import preferred_kind, utilization_warnings, utilizations
from genbench.report.yardsticks import yardstick_of

_CODES = ("above_ceiling", "idle_devices", "unproven_gain", NOT_REACHED)


def put_in_context(report: Report, ceiling_kind: CeilingKind | None = None) -> None:
    """Derived from the cases' own metrics alone. It gives each case a new dict and list, so copies may share them."""
    environment = report.environment
    kind = ceiling_kind or preferred_kind(environment)
    texts = [case for case in report.cases if case.work.workload == "text"]
    paid_back = dict(zip(map(id, texts), paybacks(texts), strict=True))
    for case in report.cases:
        payback, doubts = paid_back.get(id(case), (None, []))
        priced = {yardstick_of(case.work).cost: output_cost(case, environment.price)}
        shares = utilizations(case, environment, kind)
        case.metrics = case.metrics | shares | priced | ({PAYBACK: payback} if payback else {})
        own = [warning for warning in case.warnings if warning.code not in _CODES]
        case.warnings = own + utilization_warnings(case) + cost_warnings(case, environment) + doubts
        case.warnings += precision_warnings(case)

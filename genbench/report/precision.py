"""--precision: how many more repeats a case needs, and the warning where it did not get them."""

from genbench.report.formulas import formulas_of
from genbench.report.metrics import measured
from genbench.report.schema import Case, Measured, Notice
from genbench.report.statistics import MOST_REPEATS, half_width, repeats_to_narrow
from genbench.spec.base import plural
from genbench.spec.plan import Settings

NOT_REACHED = "precision_not_reached"
# Two repeats agree by luck too often to stop on.
FEWEST_REPEATS = 3


def repeats_left(case: Case, settings: Settings) -> int:
    """The planned ones, and after those an estimate of the ones that its precision needs."""
    if case.status not in ("pending", "ok"):
        return 0
    if (planned := settings.repeats - len(case.samples)) > 0:
        return planned
    if not (case.precision and case.samples) or is_enough(widest := _widest(case)[1], case.precision):
        return 0
    if widest.n < FEWEST_REPEATS:
        return FEWEST_REPEATS - widest.n
    return (repeats_to_narrow(widest, case.precision) or MOST_REPEATS) - widest.n


def is_enough(metric: Measured, precision: float) -> bool:
    """The stopping rule."""
    return _is_reached(metric, precision) or metric.n >= MOST_REPEATS


def precision_warnings(case: Case) -> list[Notice]:
    if not (case.precision and case.status == "ok"):
        return []
    name, widest = _widest(case)
    if _is_reached(widest, case.precision):
        return []
    message = f"the precision of {100 * case.precision:g}% was not reached in {plural(widest.n, 'repeat')}"
    remedy = "`genbench resume` adds more."
    if widest.n >= FEWEST_REPEATS:
        message += f": {name} is within {100 * half_width(widest):.3g}%"
        if needed := repeats_to_narrow(widest, case.precision):
            remedy = f"`genbench resume` adds more; it may take about {needed} in all."
        else:
            remedy = f"That takes over {MOST_REPEATS:,}: ask for less, raise --iterations, or use a quieter host."
    return [Notice(code=NOT_REACHED, message=message, remedy=remedy)]


def _is_reached(widest: Measured, precision: float) -> bool:
    return widest.n >= FEWEST_REPEATS and half_width(widest) <= precision


def _widest(case: Case) -> tuple[str, Measured]:
    """Of its times and rates."""
    timed = [(name, metric) for name in formulas_of(case.work) if (metric := measured(case, name))]
    # A rate's interval is its time's but for rounding, and the time comes first.
    return max(timed, key=lambda each: round(half_width(each[1]), 12))

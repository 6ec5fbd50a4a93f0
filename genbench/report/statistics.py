"""From one value a repeat to a metric with its interval, and from two metrics to their ratio."""

import math
import statistics
from collections.abc import Sequence
from typing import Any

from genbench.report.schema import Measured

Interval = tuple[float, float]


def over_repeats(values: Sequence[float]) -> Measured:
    """The geometric mean, with Student's t interval on the logs."""
    count = len(values)
    if count == 1:
        return Measured(value=values[0], ci95=None, n=1)
    if len(set(values)) == 1:
        # Through the logs, an exact byte count would come back inexact.
        return Measured(value=values[0], ci95=(values[0], values[0]), n=count)
    mean = statistics.fmean(map(math.log, values))
    margin = _margin_of_mean(log_deviation(values), count)
    return Measured(value=math.exp(mean), ci95=_around(math.exp(mean), margin), n=count)


def mean_over_repeats(values: Sequence[float]) -> Measured:
    """For a figure that may be zero or below: the arithmetic mean, with Student's t interval."""
    count, mean = len(values), statistics.fmean(values)
    if count == 1:
        return Measured(value=mean, ci95=None, n=1)
    margin = _margin_of_mean(statistics.stdev(values), count)
    return Measured(value=mean, ci95=(mean - margin, mean + margin), n=count)


def ratio_interval(candidate: Measured, baseline: Measured, confidence: float = 0.95) -> Interval | None:
    """Welch's interval on the logs, for candidate over baseline. None unless both have an interval."""
    if candidate.ci95 is None or baseline.ci95 is None:
        return None
    sides = [
        (_squared_error(ends, n), n - 1) for ends, n in ((candidate.ci95, candidate.n), (baseline.ci95, baseline.n))
    ]
    ratio, total = candidate.value / baseline.value, sum(error for error, _ in sides)
    if total == 0:
        return ratio, ratio
    # The cap binds only where the repeats differ. Without it, 2 against 10 name a false winner 1 time in 10.
    freedom = min(1 / sum((error / total) ** 2 / own for error, own in sides), 2 * min(own for _, own in sides))
    return _around(ratio, _student_t(freedom, confidence) * math.sqrt(total))


def scaled(metric: Measured, factor: float, *, inverted: bool = False) -> dict[str, Any]:
    """The fields of factor * metric, or of factor / metric."""

    def convert(value: float) -> float:
        return factor / value if inverted else factor * value

    interval = tuple(sorted(map(convert, metric.ci95))) if metric.ci95 else None
    return {"value": convert(metric.value), "ci95": interval, "n": metric.n}


def log_deviation(values: Sequence[float]) -> float:
    """The standard deviation of the logs: near enough, the spread as a share of the value."""
    logs = [math.log(value) for value in values]
    mean = statistics.fmean(logs)
    return math.sqrt(math.fsum((each - mean) ** 2 for each in logs) / (len(logs) - 1))


def percentile(values: Sequence[float], percent: int) -> float:
    """Interpolated between the two nearest ranks."""
    if len(values) == 1:
        return values[0]
    return statistics.quantiles(values, n=100, method="inclusive")[percent - 1]


def _margin_of_mean(deviation: float, count: int) -> float:
    return _student_t(count - 1, 0.95) * deviation / math.sqrt(count)


def _squared_error(interval: Interval, count: int) -> float:
    """That of the mean log, read back from its interval."""
    return (math.log(interval[1] / interval[0]) / 2 / _student_t(count - 1, 0.95)) ** 2


def _around(value: float, log_margin: float) -> Interval:
    # Two repeats and thousands of rows give a margin that no float can hold.
    factor = math.exp(min(log_margin, 200))
    return value / factor, value * factor


def _student_t(freedom: float, confidence: float) -> float:
    from scipy.special import stdtrit  # Slow to import, and showing a report never needs it.

    return float(stdtrit(freedom, (1 + confidence) / 2))

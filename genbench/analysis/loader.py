"""Whether the data loader holds training back, in words."""

from collections.abc import Iterator

from genbench.analysis.labels import case_names
from genbench.analysis.layout import format_figure, format_interval
from genbench.report.loader_overhead import COLD, HOST_S, OVERHEAD_SHARE, WHY_CACHED
from genbench.report.metrics import measured
from genbench.report.schema import Report
from genbench.spec.base import plural
from genbench.spec.case import TrainWork

# Of a step. Less than this is within what differs between hosts of one kind.
_MATTERS = 0.05


def loader_lines(report: Report) -> Iterator[str]:
    """A step's noise often hides a quick loader, whose own time then decides. A device may hide a slow one's."""
    quick: dict[str, float] = {}
    cached: dict[str, list[str]] = {}

    def line(words: str, name: str) -> str:
        return f"The loader {words}." + f" [{name}]" * (len(report.cases) > 1)

    for case, name in zip(report.cases, case_names(report), strict=True):
        share, host, step = (measured(case, each) for each in (OVERHEAD_SHARE, HOST_S, "step_s"))
        if not (share and host and step and isinstance(case.work, TrainWork)):
            continue
        own = host.value * case.work.grad_accum / step.value
        interval = f" {format_interval(*(100 * end for end in share.ci95))}" if share.ci95 else ""
        figures = f"it adds {_percent(share.value)}{interval} to a step, and its own calls take {_percent(own)}"
        if share.ci95 and share.ci95[0] > _MATTERS:
            yield line(f"holds training back: {figures}", name)
        elif not case.observed.get(COLD):
            why = case.observed.get(WHY_CACHED, "its files were not taken out of the page cache")
            cached.setdefault(str(why), []).append(name)
        elif own < _MATTERS and not (share.ci95 and share.ci95[0] > 0):
            quick[name] = own
        elif share.ci95 and share.ci95[1] < _MATTERS:
            hidden = ", since the device works meanwhile" * (own >= _MATTERS)
            yield line(f"does not matter{hidden}: {figures}", name)
        else:
            yield line(f"may matter: {figures}. Raise --repeats or --iterations to tell", name)
    if quick:
        most = "at most " * (len(quick) > 1) + _percent(max(quick.values()))
        words = f"does not matter: its own calls take {most} of a step, and nothing more stands out from the noise"
        yield line(words, _in_short(list(quick)))
    for why, names in cached.items():
        remedy = "To judge it, run with --data on the disk that you train from, while nothing else reads it"
        yield line(f"is not judged, since it was not timed on a disk: {why}. {remedy}", _in_short(names))


def _in_short(names: list[str]) -> str:
    return names[0] if len(names) == 1 else plural(len(names), "case")


def _percent(share: float) -> str:
    return f"{format_figure(100 * share)}%"

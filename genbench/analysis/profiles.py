"""A report's profiles as text."""

from collections.abc import Iterator

from genbench.analysis.labels import case_names
from genbench.analysis.layout import format_figure, grid
from genbench.report.schema import OperatorTable, Report

# A CUDA kernel's name can fill several lines. The report and the full table have it whole.
_LONGEST_NAME = 64


def profile_lines(report: Report) -> list[str]:
    lines = []
    for case, name in zip(report.cases, case_names(report), strict=True):
        if profile := case.profile:
            lines += ["", f"Profile of {name}. {profile.note}"]
            lines += [line for table in profile.tables for line in ("", *_table(table))]
            lines += ["", f"Files: {', '.join(profile.files)}"] if profile.files else []
    return lines[1:]


def _table(table: OperatorTable) -> Iterator[str]:
    def shortened(name: str) -> str:
        return name if len(name) <= _LONGEST_NAME else f"{name[: _LONGEST_NAME - 3]}..."

    def milliseconds(seconds: float | None) -> str:
        return format_figure(seconds * 1e3) if seconds else "-"

    phases = ", ".join(f"{name} {milliseconds(seconds)} ms" for name, seconds in table.phases_s.items())
    yield phases if [table.name] == list(table.phases_s) else f"{table.name}: {phases}"
    on_device = any(each.device_s is not None for each in table.operators)
    rows = [
        [
            shortened(each.name),
            f"{each.calls:,}",
            milliseconds(each.host_s),
            *[milliseconds(each.device_s)] * on_device,
            f"{100 * each.share:.1f}",
        ]
        for each in table.operators
    ]
    times = ["device ms", "% of device"] if on_device else ["% of host"]
    yield from grid(["operator", "calls", "host ms", *times], rows, 1)

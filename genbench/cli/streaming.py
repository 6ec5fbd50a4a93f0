"""The destination of a run on one of a fleet's machines: its log."""

import re
import secrets
import sys
from collections.abc import Callable
from contextlib import suppress

import click

from genbench.analysis.tables import report_text
from genbench.cli.destination import Destination
from genbench.report.codec import dump_report
from genbench.report.schema import Report
from genbench.report.stream import Attachment, Encoder, JournalLine, ReportText


class StreamedDestination(Destination):
    def __init__(self, label: str, stem: str | None, warn: Callable[[str], None]) -> None:
        super().__init__("-", warn)
        self._label, self._stem = label, stem or ""
        self._encoder = Encoder(_write_line)

    def save(self, report: Report) -> None:
        if not self._stem:
            # Named here, since the report names the files beside it. No folder is at hand to see what is taken.
            words = (report.plan.settings.name, self._label)
            name = "-".join(re.sub(r"[^A-Za-z0-9_.]+", "-", word).strip("-.")[:60] or "run" for word in words)
            self._stem = f"{name}-{report.started_at:%Y%m%dT%H%M%SZ}-{secrets.token_hex(2)}"
        self._encoder.send_report(ReportText(self._stem, dump_report(report), is_last=report.status != "running"))

    def append(self, line: str) -> None:
        self._encoder.send_journal_line(JournalLine(line))

    @property
    def attach(self) -> Callable[[str, bytes], str]:
        def send(ending: str, content: bytes) -> str:
            self._encoder.send_attachment(Attachment(self._stem, ending, content))
            return f"{self._stem}-{ending}"

        return send

    def present(self, report: Report) -> None:
        click.echo(report_text(report, None), err=True)


def _write_line(line: str) -> None:
    """Beside the progress: a log joins its two streams in any order."""
    with suppress(OSError):  # As for progress, a lost log must not cost the run.
        sys.stderr.write(f"{line}\n")
        sys.stderr.flush()

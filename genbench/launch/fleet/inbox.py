"""Saving the report that a log carries, each time that it grows."""

import re
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from genbench.report.codec import load_report
from genbench.report.output import Guard, write_document
from genbench.report.schema import Report
from genbench.report.stream import Attachment, Decoder, ReportText
from genbench.spec.errors import BadInput


class Inbox:
    def __init__(
        self, folder: Path, warn: Callable[[str], None], resumed: Path | None = None, guard: Guard | None = None
    ) -> None:
        self._folder, self._warn, self._resumed = folder, warn, resumed
        self._guard = guard or Guard()
        self._decoder = Decoder()
        self._unsaved: dict[Path, str | bytes] = {}
        self._warned = False
        # How far the file had got, if it was here before.
        self._progress_here: tuple[int, bool, int] | None = None
        self.path: Path | None = None
        self.has_last = False
        # Why nothing of this run may be written, if something else has its name.
        self.refusal: str | None = None

    def read(self, line: str) -> None:
        message = self._decoder.read(line)
        if message is None:
            return
        path = self._resumed or self._folder / f"{_file_name(message.stem)}.json"
        if isinstance(message, Attachment):
            self._unsaved[path.with_name(f"{path.stem}-{_file_name(message.ending)}")] = message.content
        else:
            self._keep(path, message)
        self.save()

    def save(self) -> bool:
        """Whether all that has come is on disk."""
        # Until a report has come, it is not known whose the files of that name are.
        for path in list(self._unsaved) if self.path and not self.refusal else ():
            try:
                write_document(path, self._unsaved[path], Guard(self._guard.inputs, overwrite=path == self.path))
                del self._unsaved[path]
            except BadInput as error:
                if not self._warned:
                    self._warn(f"{error} The run goes on, and saving is tried again.")
                self._warned = True
        return not self._unsaved

    def rescue(self) -> None:
        """At the end, for what its folder would not take."""
        if not self.save():
            with suppress(OSError, BadInput):
                folder = Path(tempfile.mkdtemp(prefix="genbench-results-"))
                for path, content in self._unsaved.items():
                    write_document(folder / path.name, content, Guard())
                self._warn(f"what could not be saved is in {folder}. Move it somewhere that lasts.")

    def _keep(self, path: Path, report: ReportText) -> None:
        if self.path is None:
            self._claim(path, report.text)
        self.path, self.has_last = path, report.is_last
        # A log that is read again starts from the beginning, and must not set the file back.
        if self._progress_here:
            with suppress(ValueError):
                if _progress(Report.model_validate_json(report.text)) > self._progress_here:
                    self._progress_here = None
        if not self._progress_here:
            self._unsaved[path] = report.text

    def _claim(self, path: Path, text: str) -> None:
        """The file may hold an earlier or a later state of this run, and nothing else that is worth keeping."""
        with suppress(BadInput, ValueError):
            here, coming = load_report(path), Report.model_validate_json(text)
            starts = [[each.started_at, *each.resumed_at] for each in (here, coming)]
            if all(first == second for first, second in zip(*starts, strict=False)):
                self._progress_here = _progress(here)
                return
        try:
            with suppress(OSError):  # Saving meets it too, and tries again.
                self._guard.check(path)
        except BadInput as error:
            self.refusal = str(error)


def _progress(report: Report) -> tuple[int, bool, int]:
    return len(report.resumed_at), report.status != "running", sum(len(case.samples) for case in report.cases)


def _file_name(text: str) -> str:
    """A log may be a stranger's, and has no say in the folder."""
    return re.sub(r"[^\w.+-]", "_", text).lstrip(".")[:160] or "run"

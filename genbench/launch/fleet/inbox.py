"""Saving the report that a log carries, each time that it grows."""

import re
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from genbench.report.codec import dump_report, load_report
from genbench.report.context import put_in_context
from genbench.report.journal import Journal, apply_entries
from genbench.report.output import Guard, write_document
from genbench.report.schema import Report
from genbench.report.stream import Attachment, Decoder, JournalLine, ReportText
from genbench.spec.errors import BadInput


class Inbox:
    def __init__(
        self, folder: Path, warn: Callable[[str], None], resumed: Path | None = None, guard: Guard | None = None
    ) -> None:
        self._folder, self._warn, self._resumed = folder, warn, resumed
        self._guard = guard or Guard()
        self._decoder = Decoder()
        self._unsaved: dict[Path, str | bytes] = {}
        self._journal: Journal | None = None
        self._unsaved_lines: list[str] = []
        self._warned = False
        # How far the file had got, if it was here before.
        self._progress_here: tuple[int, bool, int] | None = None
        # The log's own report, for as long as it is no further than that.
        self._behind: Report | None = None
        self.path: Path | None = None
        self.has_last = False
        # Why nothing of this run may be written, if something else has its name.
        self.refusal: str | None = None

    def read(self, line: str) -> None:
        message = self._decoder.read(line)
        if message is None:
            return
        if isinstance(message, JournalLine):
            self._keep_line(message.text)
        else:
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
                if path == self.path:
                    self._journal = Journal(path)
            except BadInput as error:
                self._warn_once(str(error))
        try:
            while self._journal and self._unsaved_lines:
                self._journal.append(self._unsaved_lines[0])
                del self._unsaved_lines[0]
        except OSError as error:
            self._warn_once(f"cannot update {self.path}: {error.strerror}.")
        return not (self._unsaved or self._unsaved_lines)

    def rescue(self) -> None:
        """At the end, for what its folder would not take."""
        if not self.save():
            with suppress(OSError, BadInput, ValueError):
                if self.path and self._unsaved_lines:
                    text = self._unsaved.get(self.path)
                    report = Report.model_validate_json(text) if text else load_report(self.path)
                    apply_entries(report, self._unsaved_lines)
                    self._replace(self.path, _text_of(report))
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
                self._behind = Report.model_validate_json(report.text)
                if _progress(self._behind) > self._progress_here:
                    self._progress_here = self._behind = None
        if not self._progress_here:
            self._replace(path, report.text)

    def _keep_line(self, line: str) -> None:
        if not self._progress_here:
            self._unsaved_lines.append(line)
        elif self._behind and self.path:
            apply_entries(self._behind, [line])
            if _progress(self._behind) > self._progress_here:
                self._replace(self.path, _text_of(self._behind))
                self._progress_here = self._behind = None

    def _replace(self, path: Path, text: str) -> None:
        self._unsaved[path], self._journal, self._unsaved_lines = text, None, []

    def _warn_once(self, message: str) -> None:
        if not self._warned:
            self._warn(f"{message} The run goes on, and saving is tried again.")
        self._warned = True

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


def _text_of(report: Report) -> str:
    """Of one that journal lines have changed."""
    put_in_context(report)
    return dump_report(report)


def _progress(report: Report) -> tuple[int, bool, int]:
    return len(report.resumed_at), report.status != "running", sum(len(case.samples) for case in report.cases)


def _file_name(text: str) -> str:
    """A log may be a stranger's, and has no say in the folder."""
    return re.sub(r"[^\w.+-]", "_", text).lstrip(".")[:160] or "run"

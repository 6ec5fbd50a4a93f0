"""What a run has finished since its report was last written whole: a file beside it, with a line for each change.

The first line is the digest of the report's bytes, so a journal is void once anything rewrites its report.
"""

import hashlib
import json
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from genbench.report.output import draft
from genbench.report.schema import Report
from genbench.spec.base import Data
from genbench.spec.errors import BadInput


class _Entry(Data):
    # Only the cases that changed, each without as many of its first samples as `saved` gives.
    part: Report
    saved: dict[str, int]


def entry_line(part: str, saved: Mapping[str, int]) -> str:
    """`part` is the JSON of a report that holds only the changes."""
    return '{"saved":' + json.dumps(saved) + ',"part":' + part.replace("\n", "") + "}"


class Journal:
    """Of a report that has just been written whole. Its file is made when the first line comes."""

    def __init__(self, report: Path) -> None:
        self._report = report.resolve()
        self._path = _journal_of(self._report)
        self._is_begun = False
        with suppress(OSError):
            self._path.unlink()

    def append(self, line: str) -> None:
        """Raises OSError."""
        if not self._is_begun:
            with draft(self._path.parent, _digest_of(self._report), like=self._report) as temporary:
                temporary.replace(self._path)
            self._is_begun = True
        with self._path.open("ab") as file:
            # The newline comes first, so that a line that a full disk cut short spoils no other.
            file.write(f"\n{line}".encode())
            file.flush()
            os.fsync(file.fileno())


def catch_up(report: Report, path: Path) -> bool:
    """Add what the journal holds to the report that was read from `path`. Whether it had one."""
    if report.status != "running" or not path.is_file():
        return False
    journal = _journal_of(path.resolve())
    try:
        with journal.open("rb") as file:
            if file.readline().strip() == _digest_of(path):
                apply_entries(report, file)
                return True
    except OSError as error:
        if os.path.lexists(journal):
            remedy = "Make it readable, or delete it and lose those."
            raise BadInput(f"cannot read {journal}, which has the latest cases: {error.strerror}. {remedy}") from None
    return False


def apply_entries(report: Report, lines: Iterable[str | bytes]) -> None:
    """A line that is cut short is passed over, and so is a case whose earlier samples were on such a line."""
    places = {case.id: at for at, case in enumerate(report.cases)}
    for line in lines:
        with suppress(ValueError, KeyError):
            entry = _Entry.model_validate_json(line)
            report.environment, report.recordings = entry.part.environment, entry.part.recordings
            for case in entry.part.cases:
                earlier = report.cases[places[case.id]].samples
                if len(earlier) >= entry.saved[case.id]:
                    case.samples = earlier[: entry.saved[case.id]] + case.samples
                    report.cases[places[case.id]] = case


def _journal_of(report: Path) -> Path:
    return report.with_name(f"{report.name}.journal")


def _digest_of(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest().encode()

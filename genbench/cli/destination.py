"""Where a run's report goes, and what is printed at its end."""

import os
import shlex
import sys
from collections.abc import Callable
from pathlib import Path

import click

from genbench.analysis.layout import terminal_width
from genbench.analysis.tables import report_text
from genbench.report.codec import dump_report
from genbench.report.output import Guard, how_to_mend, is_standard_output, output_path
from genbench.report.schema import Report
from genbench.report.store import ReportStore
from genbench.targets.cgroup import read_system_file


class Destination:
    def __init__(
        self, output: str | None, warn: Callable[[str], None], guard: Guard | None = None, *, is_file: bool = False
    ) -> None:
        self._warn = warn
        self._saved_once = False
        self._failure: OSError | None = None
        place = output_path(output or os.environ.get("GENBENCH_RESULTS") or "results")
        self._store = None if output == "-" else ReportStore(place, guard, is_file=is_file)
        if self._store and is_standard_output(place):
            self._store.close()
            self._store = None
        self._vanishes = False
        if (
            self._store
            and not self._store.is_stream
            and "GENBENCH_IMAGE" in os.environ
            and not _is_mounted(self._store.folder)
        ):
            self._vanishes = True
            warn(
                f"{self._store.folder} is not a mount, so the report will go when the container does. It will be "
                f'printed at the end; to keep the file, add -v "$PWD/results:{self._store.folder.absolute()}".'
            )

    @property
    def save_failed(self) -> bool:
        """Whether the file lags behind the run."""
        return self._failure is not None

    @property
    def prints_json(self) -> bool:
        return self._store is None or self._store.path is None or self._vanishes or self.save_failed

    def save(self, report: Report) -> None:
        if self._store is None:
            return
        try:
            self._store.save(report)
        except OSError as error:
            if not self._saved_once:
                raise self._store.refusal(error) from None
            self._note_failure(self._store, error)
        else:
            if self.save_failed:
                self._warn(f"{self._store.path} could be saved again, and has caught up.")
            self._saved_once, self._failure = True, None

    def append(self, line: str) -> None:
        """To the report's journal."""
        if self._store:
            try:
                self._store.append(line)
            except OSError as error:
                self._note_failure(self._store, error)

    @property
    def attach(self) -> Callable[[str, bytes], str] | None:
        return self._store.attach if self._store and not self._store.is_stream else None

    def present(self, report: Report) -> None:
        """Standard output gets the JSON where no file will hold it, and else the table."""
        path, print_json = self._store.path if self._store else None, self.prints_json
        click.echo(file=sys.stderr)
        stream = sys.stderr if print_json else sys.stdout
        click.echo(report_text(report, terminal_width(stream)), file=stream)
        if print_json:
            click.echo(dump_report(report), nl=False)
        else:
            click.echo(f"\nReport: {path}")
        if self._store and self._store.real and path and self._failure:
            self._warn(
                f"{path} could not be updated ({self._failure.strerror}), so the last good report stays there. "
                f"The whole one is on standard output. {how_to_mend(self._failure, path.parent)}, and either save "
                f"that, or run `genbench resume {shlex.quote(str(path))}`, which measures again what the file lacks."
            )

    def _note_failure(self, store: ReportStore, error: OSError) -> None:
        if store.is_stream:
            self._warn(f"cannot write to {store.path} ({error.strerror}), so the report is on standard output.")
        elif not self.save_failed:
            self._warn(
                f"cannot update {store.path} ({error.strerror}). The last good report stays there, and the "
                f"run goes on. {how_to_mend(error, store.folder)}, and the next save catches up; "
                "otherwise the whole report is printed at the end."
            )
        self._failure = error


def _is_mounted(folder: Path) -> bool:
    lines = read_system_file(Path("/proc/self/mountinfo")).splitlines()
    points = {Path(line.split()[4].replace("\\040", " ")) for line in lines} - {Path("/")}
    return any(folder.resolve().is_relative_to(point) for point in points)

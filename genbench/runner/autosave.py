"""When to save a growing report, so that saving takes under 2% of a run and a kill loses seconds of it at most.

Writing the whole report takes longer the larger it is, so that is done only as often as the run's time pays for.
In between, the cases that changed go to its journal.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass

from genbench.report.codec import dump_report
from genbench.report.context import put_in_context
from genbench.report.journal import entry_line
from genbench.report.privacy import without_prompts
from genbench.report.schema import Case, Report
from genbench.spec.plan import PlannedCase

# Of the run's time so far. The rest of the 2% is for a report that has grown, and a disk that stalls.
_WHOLE_SHARE, _JOURNAL_SHARE = 0.01, 0.0025
# Repeats too quick to pay for a line each share one, up to this much work.
_MOST_UNSAVED_S = 3.0


@dataclass
class _Budget:
    share: float
    spent_s: float = 0.0
    last_s: float = 0.0

    def covers_another(self, elapsed_s: float) -> bool:
        """And the run's last save too."""
        return self.spent_s + 2 * self.last_s <= self.share * elapsed_s

    def charge(self, seconds: float) -> None:
        self.spent_s, self.last_s = self.spent_s + seconds, seconds


class Autosave:
    def __init__(
        self,
        write: Callable[[Report], None],
        append: Callable[[str], None] | None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._write, self._append, self._clock = write, append, clock
        self._started = self._saved_at = clock()
        self._whole, self._journal = _Budget(_WHOLE_SHARE), _Budget(_JOURNAL_SHARE)
        self._changed: dict[str, Case] = {}
        self._samples_saved: dict[str, int] = {}
        self._planned: dict[str, PlannedCase] = {}

    def save_whole(self, report: Report) -> None:
        began = self._clock()
        put_in_context(report)
        self._write(report)
        self._samples_saved = {case.id: len(case.samples) for case in report.cases}
        self._planned = {planned.id: planned for planned in report.plan.cases}
        self._note_saved(self._whole, began)

    def save(self, report: Report, *changed: Case) -> None:
        """After a change to these cases, to the environment or to the recordings."""
        self._changed |= {case.id: case for case in changed}
        now = self._clock()
        if self._whole.covers_another(now - self._started):
            self.save_whole(report)
        elif self._append and (
            self._journal.covers_another(now - self._started) or now - self._saved_at >= _MOST_UNSAVED_S
        ):
            self._append(self._entry(report))
            self._samples_saved |= {key: len(case.samples) for key, case in self._changed.items()}
            self._note_saved(self._journal, now)

    def _entry(self, report: Report) -> str:
        saved = {key: self._samples_saved[key] for key in self._changed}
        plan = report.plan.model_copy(update={"cases": [self._planned[key] for key in saved]})
        # Sealing tokens takes the prompts and all of a case's samples, so it comes before those are left out.
        part = without_prompts(report.model_copy(update={"cases": list(self._changed.values()), "plan": plan}))
        part.cases = [case.model_copy(update={"samples": case.samples[saved[case.id] :]}) for case in part.cases]
        part.plan.prompts, part.merged_cases = {}, None
        return entry_line(dump_report(part), saved)

    def _note_saved(self, budget: _Budget, began: float) -> None:
        self._changed, self._saved_at = {}, self._clock()
        budget.charge(self._saved_at - began)

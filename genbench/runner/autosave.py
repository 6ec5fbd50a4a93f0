"""When to save a growing report, so that saving takes under 2% of a run and a kill loses seconds of it at most.

Writing the whole report takes longer the larger it is, so that is done only as often as the run's time pays for.
In between, the cases that changed go to its journal.
"""

import time
from collections.abc import Callable

from genbench.report.codec import dump_report
from genbench.report.context import put_in_context
from genbench.report.journal import entry_line
from genbench.report.privacy import without_prompts
from genbench.report.schema import Case, Report
from genbench.spec.plan import PlannedCase

# Of the run's time so far. The rest of the 2% is for a host that is busy, and a disk that stalls.
_SHARE = 0.01
# A repeat gets a line of its own while lines stay within this share. Quicker ones share a line, up to this much work.
_JOURNAL_SHARE, _MOST_UNSAVED_S = 0.0025, 3.0


class Autosave:
    def __init__(
        self,
        write: Callable[[Report], None],
        append: Callable[[str], None] | None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._write, self._append, self._clock = write, append, clock
        self._started = self._saved_at = clock()
        self._saving_s = self._journaling_s = 0.0
        # What a whole save would take now, and what each repeat adds to that.
        self._whole_s = self._growth_s = 0.0
        self._changed: dict[str, Case] = {}
        self._samples_saved: dict[str, int] = {}
        self._planned: dict[str, PlannedCase] = {}

    def save_whole(self, report: Report) -> None:
        began = self._clock()
        put_in_context(report)
        self._write(report)
        self._samples_saved = {case.id: len(case.samples) for case in report.cases}
        self._planned = {planned.id: planned for planned in report.plan.cases}
        self._whole_s = self._note_saved(began)
        self._growth_s = self._whole_s / max(1, len(report.cases), sum(self._samples_saved.values()))

    def save(self, report: Report, *changed: Case) -> None:
        """After a change to these cases, to the environment or to the recordings."""
        self._changed |= {case.id: case for case in changed}
        self._whole_s += self._growth_s
        now = self._clock()
        elapsed_s, is_due = now - self._started, now - self._saved_at >= _MOST_UNSAVED_S
        # There must be room for this one, and for the run's last.
        if self._saving_s + 2 * self._whole_s <= _SHARE * elapsed_s:
            self.save_whole(report)
        elif self._append and (is_due or self._journaling_s <= _JOURNAL_SHARE * elapsed_s):
            self._append(self._entry(report))
            self._samples_saved |= {key: len(case.samples) for key, case in self._changed.items()}
            self._journaling_s += self._note_saved(now)

    def _entry(self, report: Report) -> str:
        saved = {key: self._samples_saved[key] for key in self._changed}
        plan = report.plan.model_copy(update={"cases": [self._planned[key] for key in saved]})
        # Sealing tokens takes the prompts and all of a case's samples, so it comes before those are left out.
        part = without_prompts(report.model_copy(update={"cases": list(self._changed.values()), "plan": plan}))
        part.cases = [case.model_copy(update={"samples": case.samples[saved[case.id] :]}) for case in part.cases]
        part.plan.prompts, part.merged_cases = {}, None
        return entry_line(dump_report(part), saved)

    def _note_saved(self, began: float) -> float:
        """Returns how long it took."""
        self._changed, self._saved_at = {}, self._clock()
        self._saving_s += self._saved_at - began
        return self._saved_at - began

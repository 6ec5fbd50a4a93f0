"""A rough estimate of the time left, from the steps so far."""

from dataclasses import dataclass

from genbench.report.schema import Case

# Roughly, on any device: a decode step costs as much as this many prompt tokens, and doubles at this many rows.
_PROMPT_TOKENS_PER_STEP = 24
_ROWS_TO_DOUBLE = 8
# A vocoder of the same size makes this many samples in that time.
_SAMPLES_PER_STEP = 100


def effort(case: Case) -> float:
    """Proportional to one repeat's running time."""
    rows, work = case.work.batch_size or 1, case.work
    if work.workload == "vocoder":
        return rows * work.samples * (case.model.parameters or 1) / _SAMPLES_PER_STEP
    if work.workload == "train":
        # Two steps and a forward pass; a backward pass costs twice a forward one.
        tokens = 6 * work.tokens + rows * work.block_size
        return tokens * (case.model.parameters or 1) / _PROMPT_TOKENS_PER_STEP
    rows *= work.guidance if work.workload == "audio" else 1
    steps = rows * (work.prompt_tokens or 0) / _PROMPT_TOKENS_PER_STEP + work.steps * (1 + rows / _ROWS_TO_DOUBLE)
    return steps * (case.model.parameters or 1)


@dataclass
class Estimator:
    _effort: float = 0.0
    _running_s: float = 0.0
    _overhead_s: float = 0.0
    _steps: int = 0

    def record(self, case: Case, running_s: float, overhead_s: float) -> None:
        self._effort += effort(case)
        self._running_s += running_s
        self._overhead_s += overhead_s
        self._steps += 1

    def left_s(self, repeats_left: list[tuple[Case, int]]) -> float | None:
        if not self._steps:
            return None
        pace, overhead = self._running_s / self._effort, self._overhead_s / self._steps
        return sum(count * (effort(case) * pace + overhead) for case, count in repeats_left)

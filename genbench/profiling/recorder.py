"""Running a pass under torch's profiler."""

import json
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, record_function

from genbench.profiling import operators, trace
from genbench.profiling.labels import Mark, unmarked
from genbench.report.schema import Profile
from genbench.targets.base import Target

_IN_THE_REPORT = 10


def profile(run: Callable[[Mark], str], target: Target) -> tuple[Profile, dict[str, bytes]]:
    """With the content of its files, by the end of their names."""
    run(unmarked)
    covered, phases, recorded = _record(run, target)
    tables = operators.tables(recorded["traceEvents"], phases)
    packed, left_out = trace.packed(recorded)
    notes = [f"It covers {covered}."]
    if not target.runs_torch:
        notes.append("It covers the host only: the device's work shows as waiting.")
    elif target.profiler_activities and all(each.device_s is None for table in tables for each in table.operators):
        notes.append("It covers the host only, since the profiler saw no kernel. Allow CUPTI, and end other profilers.")
    if left_out:
        notes.append(f"The trace leaves out its {left_out:,} shortest events; the tables count them.")
    costliest = [table.model_copy(update={"operators": table.operators[:_IN_THE_REPORT]}) for table in tables]
    files = {"trace.json.gz": packed, "operators.csv": operators.as_csv(tables).encode()}
    return Profile(tables=costliest, note=" ".join(notes)), files


def _record(run: Callable[[Mark], str], target: Target) -> tuple[str, set[str], trace.Trace]:
    phases: set[str] = set()
    current = ExitStack()

    def mark(phase: str | None) -> None:
        # So that the device's work falls within the phase that asked for it.
        target.synchronize()
        current.close()
        if phase:
            phases.add(phase)
            current.enter_context(record_function(phase))

    target.synchronize()
    with torch.profiler.profile(activities=[ProfilerActivity.CPU, *target.profiler_activities]) as profiler, current:
        covered = run(mark)
        mark(None)
    with tempfile.TemporaryDirectory() as folder:
        profiler.export_chrome_trace(str(path := Path(folder, "trace.json")))
        return covered, phases, json.loads(path.read_text(errors="replace"), strict=False)

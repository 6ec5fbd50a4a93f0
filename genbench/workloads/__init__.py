"""The registry of workloads. Each is a folder here, with a torch-free `spec.py` and a `run.py` for the workers."""

from collections.abc import Sequence
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from genbench.core.case import Work
from genbench.core.metrics import Metric
from genbench.core.plan import Request
from genbench.core.workload import WorkloadSpec

if TYPE_CHECKING:
    from genbench.workloads.base import Workload

# The first is the default.
_FOLDERS = (
    "text",
    "audio",
    "music",
    "vocoder",
    "train",
    "serve",
)

WORKLOADS: dict[str, WorkloadSpec] = {name: resolve_name(f"{__name__}.{name}.spec:SPEC") for name in _FOLDERS}
DEFAULT_WORKLOAD = _FOLDERS[0]
# Workloads that share a metric's name agree on its unit and on which way is better.
METRICS: dict[str, Metric] = {}
for _spec in WORKLOADS.values():
    METRICS |= {name: metric for name, metric in _spec.metrics.items() if name not in METRICS}
# What a suite's `columns` may name.
COLUMNS = (*METRICS, "context_length")


def spec_of(work: Work | Request) -> WorkloadSpec:
    return WORKLOADS[work.workload]


def workload_class(name: str) -> type["Workload[Any, Any]"]:
    """For workers only: this imports torch."""
    workload: type[Workload[Any, Any]] = resolve_name(f"{__name__}.{name}.run:WORKLOAD")
    return workload


def interleaved(lists: Sequence[Sequence[str]]) -> list[str]:
    """The names in several workloads' lists, once each, in an order that keeps each list's own."""
    merged: list[str] = []
    for names in lists:
        at = len(merged)
        for name in reversed(names):
            if name in merged:
                at = merged.index(name)
            else:
                merged.insert(at, name)
    return merged

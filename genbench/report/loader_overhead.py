"""What loading fresh batches adds to a training step. A difference, so it may be zero or below.

These are means, since a median would hide a loader that stalls now and then.
"""

from functools import partial
from statistics import fmean, median

from genbench.report.formulas import times_of
from genbench.report.schema import Metric, Repeat
from genbench.report.statistics import mean_over_repeats
from genbench.spec.base import grouped

OVERHEADS = OVERHEAD_S, OVERHEAD_SHARE, HOST_S = "loader_overhead_s", "loader_overhead_share", "loader_host_s"
# Keys of `observed`. The first is true only if the token files were seen to leave the page cache in every repeat.
COLD, WHY_CACHED = "loader_cold", "loader_cached_because"


def loader_overheads(samples: list[Repeat], micro_steps: int, *, sequential: bool) -> dict[str, Metric]:
    added = [_added_to_a_step(repeat) for repeat in samples]
    steps = [median(times_of(each)[0] for each in repeat.iterations) for repeat in samples]
    on_the_host = [fmean(each.loading_s or 0 for each in repeat.iterations) for repeat in samples]
    summary = partial(mean_over_repeats, sequential=sequential)
    return {
        OVERHEAD_S: summary([each / micro_steps for each in added]),
        OVERHEAD_SHARE: summary([each / step for each, step in zip(added, steps, strict=True)]),
        HOST_S: summary([each / micro_steps for each in on_the_host]),
    }


def _added_to_a_step(repeat: Repeat) -> float:
    """Drift adds to the difference in one order as much as it takes from it in the other, so the two weigh the same."""
    orders = grouped(repeat.iterations, lambda each: tuple(each.passes or ()))
    return fmean(fmean(loaded - resident for resident, loaded, _ in map(times_of, order)) for order in orders)

"""Metrics, as pure functions of a case's work and samples, so that anyone can recompute them."""

from functools import partial
from itertools import pairwise
from statistics import median

from genbench.report.formulas import formulas_of, times_of
from genbench.report.loader_overhead import OVERHEADS, loader_overheads
from genbench.report.schema import Case, Energy, Measured, MeasuredCompile, Metric, Repeat, Sourced, Unknown
from genbench.report.statistics import over_repeats, percentile, scaled
from genbench.report.yardsticks import yardstick_of
from genbench.spec.case import TextWork, TrainWork, Work

MIN_GAPS_FOR_P99 = 100
_ONE_TOKEN = "one new token has no decode step"
_STEP_BYTES, _PREFILL_FLOPS = ("step_weight_bytes", "step_kv_bytes"), ("prefill_flops",)
# Each is the sum of these counts in `observed`, over that time.
_TRAFFIC: dict[str, dict[str, tuple[tuple[str, ...], str]]] = {
    "text": {"decode_bytes_per_s": (_STEP_BYTES, "tpot_s"), "prefill_flops_per_s": (_PREFILL_FLOPS, "ttft_s")},
    "audio": {
        "decode_bytes_per_s": (_STEP_BYTES, "decode_step_s"),
        "prefill_flops_per_s": (_PREFILL_FLOPS, "prefill_s"),
    },
    "vocoder": {},
    "train": {"train_flops_per_s": (("step_flops",), "step_s")},
}
_SETUP_AND_MEMORY = (
    "download_s",
    "load_s",
    "compile_s",
    "weights_bytes",
    "loaded_memory_bytes",
    "peak_memory_bytes",
    "generation_memory_bytes",
    "device_memory_bytes",
)


def has_figures(case: Case) -> bool:
    # Running out of time casts no doubt on the repeats that finished, as a crash or a wrong output does.
    return bool(case.samples) and case.status in ("ok", "timeout")


def metric_names(work: Work) -> list[str]:
    overheads = OVERHEADS if isinstance(work, TrainWork) else ()
    gaps = ("itl_p50_s", "itl_p99_s") if isinstance(work, TextWork) else ()
    return [
        *formulas_of(work),
        *overheads,
        *_TRAFFIC[work.workload],
        yardstick_of(work).energy,
        *gaps,
        *_SETUP_AND_MEMORY,
    ]


def compute_metrics(case: Case) -> dict[str, Metric]:
    work = case.work
    if not has_figures(case):
        return {name: Unknown(reason=f"the case's status is {case.status}") for name in metric_names(work)}
    found = _timed(case)
    if isinstance(work, TrainWork):
        found |= loader_overheads(case.samples, work.grad_accum, sequential=bool(case.precision))
    for name, (counts, time) in _TRAFFIC[work.workload].items():
        found[name] = _count_over(case, counts, found[time])
    found[yardstick_of(work).energy] = _energy(case)
    gaps = _token_gaps(case.samples) if isinstance(work, TextWork) else {}
    return found | gaps | _setup_times(case) | _memory(case.samples)


def measured(case: Case, name: str) -> Measured | None:
    metric = case.metrics.get(name)
    return metric if isinstance(metric, Measured) else None


def figure_of(case: Case, name: str) -> Measured:
    """For a metric that every `ok` case of its workload has."""
    found = measured(case, name)
    assert found is not None
    return found


def _timed(case: Case) -> dict[str, Metric]:
    assert case.work.batch_size is not None
    repeats = [list(map(times_of, repeat.iterations)) for repeat in case.samples]
    summary = partial(over_repeats, sequential=bool(case.precision))
    return {
        name: summary([median(map(formula, runs)) for runs in repeats]) if formula else Unknown(reason=_ONE_TOKEN)
        for name, formula in formulas_of(case.work).items()
    }


def _count_over(case: Case, names: tuple[str, ...], time: Metric) -> Metric:
    counts = [count for name in names if isinstance(count := case.observed.get(name), int)]
    if isinstance(time, Unknown):
        return time
    if len(counts) < len(names):
        return Unknown(reason=str(case.observed.get("uncounted", "its bytes and FLOPs were not counted")))
    return Measured(**scaled(time, sum(counts), inverted=True))


def _energy(case: Case) -> Metric:
    windows = [(repeat.energy, repeat) for repeat in case.samples if isinstance(repeat.energy, Energy)]
    if not windows:
        return next(repeat.energy for repeat in case.samples if isinstance(repeat.energy, Unknown))
    per_unit = [window.energy_j / window.iterations / _output(case.work, repeat) for window, repeat in windows]
    return Sourced(**dict(over_repeats(per_unit, sequential=bool(case.precision))), source=windows[0][0].source)


def _output(work: Work, repeat: Repeat) -> float:
    """What an iteration's energy buys."""
    if isinstance(work, TrainWork):
        # The counter cannot part an iteration's passes, so the resident step bears its share of their time.
        return work.tokens * median(sum(spans) / spans[0] for spans in map(times_of, repeat.iterations))
    return (work.batch_size or 1) * (work.new_tokens if isinstance(work, TextWork) else work.audio_s)


def _token_gaps(samples: list[Repeat]) -> dict[str, Metric]:
    gaps = [
        later - earlier
        for repeat in samples
        for iteration in repeat.iterations
        for earlier, later in pairwise(iteration.times_s)
    ]

    def pooled(percent: int, least: int) -> Metric:
        if not gaps:
            return Unknown(reason=_ONE_TOKEN)
        if len(gaps) < least:
            return Unknown(reason=f"needs {least} gaps between tokens, and there are {len(gaps)}")
        return Measured(value=percentile(gaps, percent), ci95=None, n=len(gaps))

    return {"itl_p50_s": pooled(50, 1), "itl_p99_s": pooled(99, MIN_GAPS_FOR_P99)}


def _setup_times(case: Case) -> dict[str, Metric]:
    downloads = [repeat.download_s for repeat in case.samples if repeat.download_s]
    return {
        "download_s": over_repeats(downloads) if downloads else Unknown(reason="no weights were downloaded"),
        "load_s": over_repeats([repeat.load_s for repeat in case.samples]),
        "compile_s": _compile_time(case),
    }


def _compile_time(case: Case) -> Metric:
    compilations = [repeat.compilation for repeat in case.samples if repeat.compilation]
    # The first repeat fills the cache for the others, and a mean of the two kinds would be neither.
    for cache in ("cold", "cached"):
        if times := [compilation.time_s for compilation in compilations if compilation.cache == cache]:
            return MeasuredCompile(**dict(over_repeats(times)), cache=cache)
    if case.observed.get("compiled_phases"):
        return Unknown(reason="it reused the code compiled for an earlier case")
    return Unknown(reason="this engine compiles nothing")


def _memory(samples: list[Repeat]) -> dict[str, Metric]:
    source = samples[0].memory_source
    loaded = [each.loaded_memory_bytes for each in samples if each.loaded_memory_bytes is not None]
    no_figure = "this system cannot reset a process's peak memory" if loaded else "the driver gives no count"

    def counted(values: list[int], source: str) -> Metric:
        if not values:
            return Unknown(reason=no_figure)
        if min(values) <= 0:
            return Unknown(reason="too small to tell from the memory in use when idle")
        return Sourced(**dict(over_repeats(values)), source=source)

    peaks = [(each.peak_memory_bytes, each.idle_memory_bytes) for each in samples if each.peak_memory_bytes]
    return {
        "weights_bytes": counted([each.weights_bytes for each in samples], "tensor sizes"),
        "loaded_memory_bytes": counted(loaded, source),
        "peak_memory_bytes": counted([peak for peak, _ in peaks], source),
        "generation_memory_bytes": counted([peak - idle for peak, idle in peaks if idle is not None], source),
        "device_memory_bytes": _device_memory(samples),
    }


def _device_memory(samples: list[Repeat]) -> Metric:
    name, most = "device_memory_bytes", []
    for repeat in samples:
        if used := [value for each in repeat.readings if isinstance(value := each.values.get(name), int) and value]:
            most.append(max(used))
    if most:
        return Sourced(**dict(over_repeats(most)), source="NVML, for the whole card and every process on it")
    reasons = (reading.unknown.get(name, "NVML counts none") for repeat in samples for reading in repeat.readings)
    return Unknown(reason=next(reasons, "only a GPU has this figure"))

"""The one timing loop, for every workload, engine and target."""

import time
from collections.abc import Callable
from typing import NamedTuple

from genbench.report.schema import Energy, HostLoad, Iteration, Reading, Unknown
from genbench.targets.base import Target
from genbench.targets.energy import EnergyMeter
from genbench.targets.load import LoadWatch
from genbench.workloads.base import Trial

_MAX_LATE_COMPILES = 3
# NVML's counter moves about every 100 ms, so this keeps its error under 5%.
_ENERGY_WINDOW_S = 2.0
# Of that window, the share that must be iterations and not the pauses between them.
_ENERGY_DUTY = 0.95


class Timings(NamedTuple):
    warmup: list[Iteration]
    iterations: list[Iteration]
    readings: list[Reading]
    peak_memory_bytes: int | None
    host_load: HostLoad | Unknown
    energy: Energy | Unknown


class _EnergyWindow:
    def __init__(self, meter: EnergyMeter, clock: Callable[[], float]) -> None:
        self._meter, self._clock = meter, clock
        self._first_j = self._last_j = meter.read()
        self._started, self.seconds = clock(), 0.0
        self._times: list[float] = []

    def add(self, iteration: Iteration, *, read: bool = True) -> None:
        self._times.append(iteration.times_s[-1])
        self.seconds = self._clock() - self._started
        if read:
            self._last_j = self._meter.read()

    @property
    def is_sound(self) -> bool:
        return self.seconds >= _ENERGY_WINDOW_S and sum(self._times) >= _ENERGY_DUTY * self.seconds

    def close(self, *, read: bool = False) -> Energy | Unknown:
        if (joules := (self._meter.read() if read else self._last_j) - self._first_j) <= 0:
            return Unknown(reason=f"the counter did not rise in {self.seconds:.1f} s ({self._meter.source})")
        return Energy(energy_j=joules, window_s=self.seconds, iterations=len(self._times), source=self._meter.source)


def measure(
    trial: Trial,
    target: Target,
    warmup: int,
    iterations: int,
    announce: Callable[[str], None],
    clock: Callable[[], float] = time.perf_counter,
) -> Timings:
    discarded: list[Iteration] = []
    timed: list[Iteration] = []
    readings: list[Reading] = []
    meter, window, load = target.energy_meter(), None, None
    trial.prime()
    target.reset_peak_memory()
    late_compiles = 0
    while len(timed) < iterations:
        warming = len(discarded) < warmup
        announce("warming up" if warming else f"iteration {len(timed) + 1} of {iterations}")
        if not warming and load is None:
            load = LoadWatch()
            window = _EnergyWindow(meter, clock) if isinstance(meter, EnergyMeter) else None
        graphs = trial.graphs_compiled()
        iteration = _time_one(trial, target, clock)
        # At once, while the device is still in the state that the work put it in.
        reading = target.read()
        compiled = trial.graphs_compiled() > graphs
        # An iteration that had to compile is no sample, whenever it came.
        (discarded if warming or compiled else timed).append(iteration)
        if reading and not (warming or compiled):
            readings.append(reading)
        if window:
            window.add(iteration)
        if compiled:
            target.reset_peak_memory()
            load = None
            late_compiles += 1
            if late_compiles > _MAX_LATE_COMPILES:
                raise RuntimeError("the engine compiles again in every iteration, so none can be timed")
    assert load is not None
    timings = discarded, timed, readings, target.peak_memory(), load.result()
    if isinstance(meter, Unknown):
        return Timings(*timings, meter)
    if window and window.is_sound:
        return Timings(*timings, window.close())
    announce("measuring energy")
    return Timings(*timings, _energy_of_a_long_run(trial, target, meter, clock))


def _energy_of_a_long_run(
    trial: Trial, target: Target, meter: EnergyMeter, clock: Callable[[], float]
) -> Energy | Unknown:
    """Further iterations, back to back. Their times are no samples."""
    window = _EnergyWindow(meter, clock)
    while window.seconds < _ENERGY_WINDOW_S:
        window.add(_time_one(trial, target, clock), read=False)
    return window.close(read=True)


def _time_one(trial: Trial, target: Target, clock: Callable[[], float]) -> Iteration:
    stamps: list[float] = []

    def stamp() -> None:
        if not trial.reads_results:
            target.synchronize()
        stamps.append(clock())

    target.synchronize()
    started = clock()
    trial.run(stamp)
    return Iteration(times_s=[each - started for each in stamps], passes=trial.passes, loading_s=trial.loading_s)

"""In a worker: one loaded model, and the cases that run on it."""

import time
from base64 import b64encode
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch

from genbench.report.redaction import redacted_values
from genbench.report.schema import Fallback, Repeat
from genbench.runner import collecting
from genbench.runner.measure import measure
from genbench.runner.protocol import CaseJob, EngineRefused, Event, Fitted, Phase, Profiled, Sampled
from genbench.spec.errors import Unsupported
from genbench.targets import open_target
from genbench.workloads import workload_class
from genbench.workloads.base import Trial, Workload


class _Loaded(NamedTuple):
    workload: Workload
    load_s: float
    memory_bytes: int | None


class Session:
    def __init__(self, target: str, threads: int, tell: Callable[[Event], None]) -> None:
        torch.set_num_threads(threads)
        self.target = open_target(target)
        self._tell = tell
        self._loaded: _Loaded | None = None

    def run(self, job: CaseJob) -> Sampled | Fitted:
        self._loaded = self._loaded or self._load(job)
        for engine in job.engines[:-1]:
            try:
                return self._run_on(engine, job, self._loaded)
            except Unsupported as refusal:
                self._tell(EngineRefused(fallback=Fallback(engine=engine, reason=str(refusal))))
        return self._run_on(job.engines[-1], job, self._loaded)

    def profile(self, job: CaseJob) -> Profiled:
        """The profiler stays attached to a process and slows it, so no case is timed here afterwards."""
        from genbench.profiling.recorder import profile

        self._loaded = self._loaded or self._load(job)
        with self._trial_on(job.engines[0], job, self._loaded) as trial:
            trial.prepare()
            self._announce("profiling")
            trial.prime()
            found, files = profile(trial.profile, self.target)
        return Profiled(profile=found, files={ending: b64encode(each).decode() for ending, each in files.items()})

    def _load(self, job: CaseJob) -> _Loaded:
        workload_type = workload_class(job.assignment.request.workload)
        workload_type.import_libraries(job.assignment, job.engines[0], self.target)
        collecting.settle()
        self._tell(Phase(name="loading"))
        started = time.perf_counter()
        workload = workload_type(job.assignment, job.engines[0], self.target)
        return _Loaded(workload, time.perf_counter() - started, self.target.memory_in_use())

    def _run_on(self, engine: str, job: CaseJob, loaded: _Loaded) -> Sampled | Fitted:
        with self._trial_on(engine, job, loaded) as trial:
            if job.probe:
                with self.target.memory_guard():
                    return Fitted(compilation=trial.probe())
            return self._sample(trial, job, loaded)

    @contextmanager
    def _trial_on(self, engine: str, job: CaseJob, loaded: _Loaded) -> Iterator[Trial]:
        self._announce("preparing")
        trial = loaded.workload.trial(job.assignment, engine)
        try:
            if not job.probe and loaded.workload.engine_class(engine, self.target).compiles:
                self._tell(Phase(name="compiling"))
            yield trial
        finally:
            trial.release()

    def _sample(self, trial: Trial, job: CaseJob, loaded: _Loaded) -> Sampled:
        compilation = trial.prepare()
        self._announce("priming")
        timings = measure(trial, self.target, job.warmup, job.iterations, self._announce)
        outcome = trial.outcome()
        # Here, and not as it is saved, since a resumed run compares its repeats with the saved ones.
        outcome.observed = redacted_values(outcome.observed | self.target.observed())
        outcome.warnings += self.target.warnings(timings.readings)
        trial.release()
        repeat = Repeat(
            warmup=timings.warmup,
            iterations=timings.iterations,
            load_s=loaded.load_s,
            compilation=compilation,
            weights_bytes=loaded.workload.weights_bytes,
            loaded_memory_bytes=loaded.memory_bytes,
            peak_memory_bytes=timings.peak_memory_bytes,
            idle_memory_bytes=self.target.idle_memory(),
            memory_source=self.target.memory_source,
            readings=timings.readings,
            energy=timings.energy,
            host_load=timings.host_load,
        )
        return Sampled(repeat=repeat, outcome=outcome)

    def _announce(self, detail: str) -> None:
        self._tell(Phase(name="running", detail=detail))

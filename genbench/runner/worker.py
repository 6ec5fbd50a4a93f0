"""A worker process: runs the supervisor's jobs until it is stopped.

Each handler imports what it needs as it runs. A download has no use for torch, and a target must set its variables
before transformers is imported.
"""

import ctypes
import gc
import os
import signal
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TYPE_CHECKING, Any

from genbench.core.base import Data
from genbench.core.errors import BadInput, DeviceLost, ModelUnavailable, ServerFailed, TimedOut, Unsupported, summarize
from genbench.core.format import format_bytes
from genbench.core.redact import redacted_values
from genbench.runner import protocol
from genbench.runner.protocol import Failed, Job
from genbench.targets import TARGET_SPECS, choose_target, open_target
from genbench.targets.cache import clear_half_written_code
from genbench.targets.host import disk_fault
from genbench.workloads import workload_class

if TYPE_CHECKING:
    from genbench.runner.session import Session
    from genbench.targets.base import Target
    from genbench.workloads.base import ServerWorkload
    from genbench.workloads.reference import Reference

_PR_SET_PDEATHSIG = 1
_USUAL_GC_THRESHOLDS = gc.get_threshold()
_DISK_REMEDY = "Free some disk, or point GENBENCH_CACHE (in a container, /cache) and TMPDIR at other folders."


class Worker:
    """What outlasts a job: the device, and the model that is loaded on it."""

    def __init__(self, tell: Callable[[protocol.Event], None]) -> None:
        self._tell = tell
        self._target: Target | None = None
        self._session: Session | None = None
        self._served: ServerWorkload[Any, Any] | None = None
        # One at most, by the weights that it holds.
        self._references: dict[object, Reference] = {}

    def run(self, job: Job[Any]) -> Data:
        try:
            return HANDLERS[type(job)](self, job)
        except Exception as error:
            with suppress(OSError):  # The log's disk may be the one that is full.
                traceback.print_exc()
            return self._failure(error)

    def open_target(self, name: str) -> "Target":
        TARGET_SPECS[name].prepare_imports()
        if self._target is None:
            self._target = open_target(name)
            self._target.ranks.join(self._target.collective_backend)
        return self._target

    def session(self, case: protocol.CaseSetup) -> "Session":
        if self._session is None:
            target, config = self.open_target(case.target), case.case_config
            from genbench.runner.session import Session

            workload_class(config.request.workload).import_libraries(config, case.engines[0], target)
            # What was imported lives for good, and would stall a timed step. From here on it collects as for a user.
            gc.collect()
            gc.freeze()
            gc.set_threshold(*_USUAL_GC_THRESHOLDS)
            self._session = Session(case, target, self._tell)
        return self._session

    def _detect(self, job: protocol.DetectJob) -> protocol.Detected:
        TARGET_SPECS[choose_target(job.target)[0]].prepare_imports()
        from genbench.runner.resolve import detect

        return detect(job.target)[1]

    def _resolve(self, job: protocol.ResolveJob) -> protocol.Resolved:
        TARGET_SPECS[choose_target(job.plan.settings.measured_target)[0]].prepare_imports()
        from genbench.runner.resolve import Resolver

        return Resolver(job.plan, job.trust_remote_code, self._tell, job.planned_instance).run()

    def _inspect(self, job: protocol.InspectJob) -> Data:
        TARGET_SPECS["cpu"].prepare_imports()
        self._announce("checking", job.request.model.name)
        return workload_class(job.request.workload).inspect(job.request, trust_remote_code=job.trust_remote_code)

    def _measure_ceilings(self, job: protocol.CeilingJob) -> protocol.Ceilings:
        target = self.open_target(job.target)
        from genbench.runner.ceilings import measure_ceilings

        self._announce("running", "measuring bandwidth and FLOP/s")
        return protocol.Ceilings(ceilings=measure_ceilings(target, job.dtypes, job.threads))

    def _download(self, job: protocol.DownloadJob) -> protocol.Elapsed | Failed:
        from genbench.models.hub import fetch_weights

        def announce(done: int, total: int) -> None:
            self._announce("downloading", f"{done * 20 // total * 5}% of {format_bytes(total)}")

        try:
            return protocol.Elapsed(seconds=fetch_weights(job.source, announce))
        except ModelUnavailable as error:
            # The resolver had found the model, so the network or the disk has failed since.
            return Failed(status="bad_input", reason=str(error), host_fault=True)

    def _compile(self, job: protocol.CompileJob) -> protocol.Elapsed:
        announce = partial(self._announce, "compiling")
        return protocol.Elapsed(seconds=TARGET_SPECS[job.target].compile(job.case_config, Path(job.scratch), announce))

    def _serve(self, job: protocol.ServeJob) -> protocol.Sampled:
        target, config = self.open_target(job.target), job.case.case_config
        if self._served is None:
            from genbench.workloads.base import ServerWorkload

            workload = workload_class(config.request.workload)(config, job.case.variant.engine, target)
            assert isinstance(workload, ServerWorkload)
            self._served = workload
        repeat, outcome = self._served.serve(job.case, self._announce)
        outcome.observed = redacted_values(outcome.observed)
        return protocol.Sampled(repeat=repeat, outcome=outcome)

    def _score(self, job: protocol.ScoreJob) -> Data:
        target, workload = self.open_target(job.target), workload_class(job.work.workload)
        reference = workload.reference_class()
        weights = reference, job.variant.dtype, job.variant.quantization, job.variant.quantization_scheme
        if weights not in self._references:
            self._references.clear()
            gc.collect()
            self._announce("loading", "the reference")
            trust = job.trust_remote_code
            self._references[weights] = reference(job.model, job.variant, target, trust_remote_code=trust)
        self._announce("running", "scoring the output")
        score = workload.scorer(self._references[weights], job.work)
        return score(job.prompts, job.outputs, job.budget_s, from_text=job.from_text)

    def _render(self, job: protocol.RenderJob) -> protocol.Rendered:
        target, workload = self.open_target(job.target), workload_class(job.case_config.request.workload)
        self._announce("running", "making the WAV files")
        files, note = workload.render(job.case_config, target, job.wav, with_fused=job.with_fused)
        return protocol.Rendered(files=files, note=note)

    def _announce(self, phase: protocol.PhaseName, detail: str) -> None:
        self._tell(protocol.Phase(name=phase, detail=detail))

    def _failure(self, error: Exception) -> Failed:
        if isinstance(error, DeviceLost):
            return Failed(status="bad_input", reason=str(error), host_fault=True)
        if self._target and (lost := self._target.why_lost()):
            return Failed(status="error", reason=lost, host_fault=True)
        fault, summary = disk_fault(str(error)), summarize(error)
        if isinstance(error, BadInput):
            return Failed(status="bad_input", reason=str(error), host_fault=bool(fault))
        if fault:
            # A compiler's message may hold the cause far beyond its summary.
            summary = summary if fault in summary else f"{fault} ({summarize(error, 200)})"
            return Failed(status="error", reason=f"{summary}.", remedy=_DISK_REMEDY, host_fault=True)
        if isinstance(error, Unsupported):
            return Failed(status="unsupported", reason=str(error))
        if isinstance(error, ServerFailed | TimedOut):
            return Failed(status="timeout" if isinstance(error, TimedOut) else "error", reason=str(error))
        if self._target and self._target.is_out_of_memory(error):
            return Failed(status="oom", reason=f"{summary}.", remedy=protocol.OOM_REMEDY)
        return Failed(status="error", reason=f"{summary}.", remedy=protocol.ERROR_REMEDY)


HANDLERS: dict[type[Job[Any]], Callable[[Worker, Any], Data]] = {
    protocol.DetectJob: Worker._detect,
    protocol.ResolveJob: Worker._resolve,
    protocol.InspectJob: Worker._inspect,
    protocol.CeilingJob: Worker._measure_ceilings,
    protocol.DownloadJob: Worker._download,
    protocol.CompileJob: Worker._compile,
    protocol.RepeatJob: lambda worker, job: worker.session(job.case).repeat(job),
    protocol.ServeJob: Worker._serve,
    protocol.ProbeJob: lambda worker, job: worker.session(job.case).probe(job.case),
    protocol.ProfileJob: lambda worker, job: worker.session(job.case).profile(job.case),
    protocol.ScoreJob: Worker._score,
    protocol.RenderJob: Worker._render,
}


def tie_to_parent() -> None:
    """If memory runs out, the kernel should pick this process and not the supervisor. If that dies, so should this."""
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    with suppress(AttributeError):  # Linux alone has prctl.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def collect_seldom() -> None:
    """The libraries make a million objects as they import. Sweeping them as they come takes a quarter of the start."""
    gc.set_threshold(500_000)


def work(channel: int) -> None:
    if compiled := os.environ.get("TORCHINDUCTOR_CACHE_DIR"):
        clear_half_written_code(Path(compiled))
    supervisor = Connection(channel)
    os.set_inheritable(supervisor.fileno(), False)

    def tell(event: protocol.Event) -> None:
        try:
            protocol.send(supervisor, event)
            protocol.receive(supervisor)
        except (EOFError, ConnectionError):
            sys.exit("the supervisor has gone")  # No handler or library may take this for a fault of its own.

    worker = Worker(tell)
    with suppress(EOFError, ConnectionError):  # The supervisor has gone.
        while True:
            protocol.send(supervisor, worker.run(protocol.receive(supervisor)))


if __name__ == "__main__":
    tie_to_parent()
    collect_seldom()
    work(int(sys.argv[1]))

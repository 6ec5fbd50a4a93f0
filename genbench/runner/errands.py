"""The jobs before measuring, each in a short worker of its own: detecting, surveying, downloading, compiling."""

import math
from dataclasses import dataclass

from genbench.runner import artifacts, worker_environment
from genbench.runner.exchange import Progress, Stopwatch, exchange
from genbench.runner.process import WorkerProcess
from genbench.runner.protocol import (
    OOM_REMEDY,
    CeilingJob,
    Ceilings,
    Compiled,
    Detected,
    DetectJob,
    Failed,
    Fetched,
    FetchJob,
    Inspected,
    InspectJob,
    Job,
    Rendered,
    RenderJob,
    Result,
    Surveyed,
    SurveyJob,
)
from genbench.spec.errors import BadInput, CannotStart
from genbench.spec.model import Assignment, ModelInfo, ModelSource
from genbench.spec.plan import ModelRef

_CEILING_LIMIT_S = 300


@dataclass
class Errands:
    progress: Progress
    verbose: bool = False
    deadline: float = math.inf

    def detect(self, target: str) -> Detected:
        result = self._ask(DetectJob(target=target))
        if not isinstance(result, Detected):
            raise _refusal(result)
        return result

    def survey(self, job: SurveyJob) -> Surveyed:
        result = self._ask(job)
        if not isinstance(result, Surveyed):
            raise _refusal(result)
        return result

    def inspect(
        self, ref: ModelRef, seed: int = 0, *, trust_remote_code: bool, is_vocoder: bool = False, streams: int = 0
    ) -> ModelInfo:
        result = self._ask(
            InspectJob(ref=ref, seed=seed, is_vocoder=is_vocoder, streams=streams, trust_remote_code=trust_remote_code)
        )
        if not isinstance(result, Inspected):
            raise _refusal(result)
        return result.model

    def ceilings(self, job: CeilingJob) -> Ceilings | Failed:
        variables = worker_environment.thread_variables(job.threads) if job.threads else {}
        result = self._ask(job, _CEILING_LIMIT_S, **variables)
        assert isinstance(result, Ceilings | Failed)
        return result

    def download(self, source: ModelSource) -> Fetched | Failed:
        result = self._ask(FetchJob(source=source))
        assert isinstance(result, Fetched | Failed)
        return result

    def compile(self, assignment: Assignment) -> Compiled | Failed:
        # Offline, or the library would look for compiled code on the Hub, and a download would pass for a compile.
        return artifacts.compile_artifact(assignment, lambda job: self._ask(job, HF_HUB_OFFLINE="1"))

    def render(self, job: RenderJob, limit_s: float, environment: dict[str, str]) -> Rendered | Failed:
        result = self._ask(job, limit_s, **environment)
        assert isinstance(result, Rendered | Failed)
        return result

    def _ask(self, job: Job, limit_s: float = math.inf, /, **variables: str) -> Result:
        with WorkerProcess(worker_environment.base_environment() | variables, verbose=self.verbose) as worker:
            return exchange(worker, job, self.progress, run_deadline=self.deadline, stopwatch=Stopwatch(limit_s))


def _refusal(result: Result) -> Exception:
    assert isinstance(result, Failed)
    if result.status == "oom":
        remedy = "No case had begun, so a smaller one will not help. Allow more memory (in a container, --memory)."
        return CannotStart(result.reason.replace(OOM_REMEDY, remedy))
    return BadInput(result.reason) if result.status == "bad_input" else CannotStart(result.reason)

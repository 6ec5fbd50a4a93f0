"""The output check: scoring saved cases in a worker of its own. Never imports torch."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from genbench.report.regret import judge, outputs_of
from genbench.report.schema import Case, Quality
from genbench.runner import worker_environment
from genbench.runner.errands import Errands
from genbench.runner.exchange import Stopwatch, exchange
from genbench.runner.process import WorkerProcess
from genbench.runner.protocol import OOM_REMEDY, Failed, Scored, ScoreJob
from genbench.spec.model import ModelInfo
from genbench.targets.host import default_threads, describe_host

_ELSEWHERE = "Run `genbench verify` on this report, on a machine with"


class Checked(NamedTuple):
    case: Case
    quality: Quality
    # The reference should have run, and did not.
    broke: bool = False


@dataclass
class Checker:
    errands: Errands
    target: str
    timeout_s: float
    trust_remote_code: bool

    def check(self, cases: Sequence[Case], model: ModelInfo) -> Generator[Checked, None, None]:
        """`model` is the checkpoint that all these cases ran."""
        if model.checkpoint_quantization:
            yield from (Checked(case, unchecked("the checkpoint exists only quantized")) for case in cases)
            return
        fetched = self.errands.download(model.source) if model.source.missing_weights() else None
        if isinstance(fetched, Failed):
            yield from (_not_scored(case, fetched) for case in cases)
            return
        waiting = list(cases)
        while waiting:
            with WorkerProcess(self._environment(model), verbose=self.errands.verbose) as worker:
                result = None
                while waiting and not isinstance(result, Failed):
                    case = waiting.pop(0)
                    self.errands.progress.checking(case)
                    result = self._score(worker, case, model)
                    yield _not_scored(case, result) if isinstance(result, Failed) else _judged(case, result)
                if isinstance(result, Failed) and result.status in ("unsupported", "bad_input"):
                    yield from (_not_scored(case, result) for case in waiting)  # The same would stop them all.
                    return

    def _score(self, worker: WorkerProcess, case: Case, model: ModelInfo) -> Scored | Failed:
        outputs = outputs_of(case)
        job = ScoreJob(
            target=self.target,
            model=model,
            trust_remote_code=self.trust_remote_code,
            prompts=(case.prompt_token_ids or []) * len(outputs),
            outputs=[row for rows in outputs for row in rows],
        )
        stopwatch = Stopwatch(limit_s=self.timeout_s)
        result = exchange(worker, job, self.errands.progress, run_deadline=self.errands.deadline, stopwatch=stopwatch)
        assert isinstance(result, Scored | Failed)
        return result

    def _environment(self, model: ModelInfo) -> dict[str, str]:
        # Off the Hub, where a config could name a kernel for transformers to fetch and run.
        return worker_environment.measuring_environment(
            default_threads(describe_host()), [], compiles=False, needs_hub=model.fetches_code(self.trust_remote_code)
        )


def unchecked(reason: str) -> Quality:
    return Quality(verdict="unchecked", reason=reason)


def _judged(case: Case, scored: Scored) -> Checked:
    rows = len(case.prompt_token_ids or [])
    return Checked(case, judge(scored.regrets, rows, case.variant.quantization, scored.reference))


def _not_scored(case: Case, failure: Failed) -> Checked:
    if failure.status == "timeout":
        return Checked(case, unchecked(f"scoring passed its timeout. {_ELSEWHERE} more time or speed"), broke=True)
    cause = failure.reason.replace(OOM_REMEDY, "").strip().rstrip(".")
    if failure.status in ("oom", "unsupported"):
        return Checked(case, unchecked(f"{cause}. {_ELSEWHERE} more memory"))
    return Checked(case, unchecked(f"the reference failed: {cause}"), broke=True)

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
from genbench.spec.base import grouped
from genbench.spec.model import ModelInfo
from genbench.targets.host import default_threads, describe_host

_ELSEWHERE = "Run `genbench verify` on this report, on a machine with"
# Of the timeout. On a slow host, some rows checked are worth more than a timeout with none.
_BUDGET_SHARE = 0.25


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
        """`model` is the one that all these cases ran."""
        lacking = "the report does not hold its prompts"
        yield from (Checked(case, unchecked(lacking)) for case in cases if not case.prompt_token_ids)
        # Cases that ran on the same weights share a reference.
        sharing = grouped((case for case in cases if case.prompt_token_ids), _weights_of)
        waiting = [case for group in sharing for case in group]
        fetched = self.errands.download(model.source) if waiting and model.source.missing_weights() else None
        if isinstance(fetched, Failed):
            yield from (_not_scored(case, fetched) for case in waiting)
            return
        while waiting:
            with WorkerProcess(self._environment(model), verbose=self.errands.verbose) as worker:
                result = None
                while waiting and not isinstance(result, Failed):
                    case = waiting.pop(0)
                    self.errands.progress.checking(case)
                    result = self._score(worker, case, model)
                    yield _not_scored(case, result) if isinstance(result, Failed) else _judged(case, result)
                if isinstance(result, Failed) and result.status in ("unsupported", "bad_input"):
                    # The same would stop the others on these weights.
                    yield from (_not_scored(each, result) for each in waiting if _weights_of(each) == _weights_of(case))
                    waiting = [each for each in waiting if _weights_of(each) != _weights_of(case)]

    def _score(self, worker: WorkerProcess, case: Case, model: ModelInfo) -> Scored | Failed:
        outputs = outputs_of(case)[::-1]  # The chosen logits are those of the latest.
        job = ScoreJob(
            target=self.target,
            model=model,
            variant=case.variant,
            trust_remote_code=self.trust_remote_code,
            prompts=(case.prompt_token_ids or []) * len(outputs),
            outputs=[row for rows in outputs for row in rows],
            budget_s=_BUDGET_SHARE * self.timeout_s,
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


def _weights_of(case: Case) -> tuple[str, str | None]:
    return case.variant.dtype, case.variant.quantization


def _judged(case: Case, scored: Scored) -> Checked:
    return Checked(case, judge(scored.scores, len(case.prompt_token_ids or []), case.quality.chosen_logits))


def _not_scored(case: Case, failure: Failed) -> Checked:
    if failure.status == "timeout":
        return Checked(case, unchecked(f"scoring passed its timeout. {_ELSEWHERE} more time or speed"), broke=True)
    cause = failure.reason.replace(OOM_REMEDY, "").strip().rstrip(".")
    if failure.status == "unsupported":
        return Checked(case, unchecked(cause))
    if failure.status == "oom":
        return Checked(case, unchecked(f"{cause}. {_ELSEWHERE} more memory"))
    return Checked(case, unchecked(f"the reference failed: {cause}"), broke=True)

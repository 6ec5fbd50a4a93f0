"""The output check: scoring saved tokens in a worker of its own, after a run or on another machine."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from genbench.core.base import grouped
from genbench.core.case import Case, Quality
from genbench.core.errors import BadInput, CannotStart
from genbench.core.format import format_bytes
from genbench.core.plan import ModelRef, Request
from genbench.core.regret import ENGINE_REMEDY, failed_on_regret, judge
from genbench.core.report import Report
from genbench.models.info import CaseConfig, ModelInfo
from genbench.plan.replay import source_checkpoint
from genbench.report.audit import malformations
from genbench.runner.process import Dispatcher, Stopwatch, measuring_environment
from genbench.runner.protocol import DownloadJob, Failed, InspectJob, ScoreJob
from genbench.targets.host import available_host_memory, default_threads, describe_host
from genbench.workloads import spec_of

_ELSEWHERE = "Run `genbench verify` on this report, on a machine with"
# Of the timeout. On a slow host, some rows checked are worth more than a timeout with none.
_BUDGET_SHARE = 0.25


class Checked(NamedTuple):
    case: Case
    quality: Quality
    # The reference should have run, and did not.
    broke: bool = False


def check_outputs(
    cases: Sequence[Case], model: ModelInfo, target: str, timeout_s: float, dispatcher: Dispatcher
) -> Iterator[Checked]:
    """`model` is the one that all these cases ran, and `target` is where its reference runs."""
    lacking = "the report does not hold its prompts"
    yield from (Checked(case, unchecked(lacking)) for case in cases if not case.prompt_token_ids)
    cases = [case for case in cases if case.prompt_token_ids]
    needs_weights = cases and model.source.missing_weights()
    if needs_weights and isinstance(fetched := dispatcher.run(DownloadJob(source=model.source)), Failed):
        yield from (_not_scored(case, fetched) for case in cases)
        return
    trust = dispatcher.trust_remote_code
    # Off the Hub, where a config could name a kernel for transformers to fetch and run.
    needs_hub = model.fetches_code(trust)
    environment = measuring_environment(default_threads(describe_host()), [], compiles=False, needs_hub=needs_hub)
    # Cases that ran on the same weights share a reference.
    for sharing in grouped(cases, lambda case: (case.variant.dtype, case.variant.quantization)):
        for at, case in enumerate(sharing):
            dispatcher.progress.checking(case)
            prompts = case.prompt_token_ids or []
            outputs = case.outputs[::-1]  # The chosen logits are those of the latest.
            job = ScoreJob(
                target=target,
                work=case.work,
                model=model,
                variant=case.variant,
                trust_remote_code=trust,
                prompts=prompts * len(outputs),
                outputs=[row for rows in outputs for row in rows],
                from_text=case.observations.output_from_text,
                budget_s=_BUDGET_SHARE * timeout_s,
            )
            result = dispatcher.ask(job, Stopwatch(timeout_s), environment, target=target)
            if not isinstance(result, Failed):
                yield Checked(case, judge(result, len(prompts), case.quality.chosen_logits, _remedy(case)))
            elif result.status in ("unsupported", "bad_input"):
                # The same would stop the others on these weights.
                dispatcher.stop_worker()
                yield from (_not_scored(each, result) for each in sharing[at:])
                break
            else:
                yield _not_scored(case, result)
    dispatcher.stop_worker()


def checkpoint_of(case_config: CaseConfig, case: Case, dispatcher: Dispatcher) -> ModelInfo:
    """The reference for a case of this run, which a compiled folder does not hold. Raises BadInput or CannotStart."""
    if case_config.model.compiled is None:
        return case_config.model
    source = _inspect(dispatcher, case_config.request, source_checkpoint(case_config.request.model, case))
    if source.identity != case_config.model.identity:
        raise BadInput(f"{source.facts.name} is not the model that ran. Run `genbench verify --model` with that.")
    return source


def _inspect(dispatcher: Dispatcher, request: Request, ref: ModelRef) -> ModelInfo:
    """The model that `request` would run on, if it named `ref`."""
    asked = request.model_copy(update={"model": ref})
    return dispatcher.require(InspectJob(request=asked, trust_remote_code=dispatcher.trust_remote_code))


def _remedy(case: Case) -> str:
    if not spec_of(case.work).runs_server:
        return ENGINE_REMEDY
    if case.variant.dtype:
        return "Try another --server, fewer --server-arg, or a wider --dtype."
    return "If the endpoint is quantized, name its own GGUF file or checkpoint with --model, or use --no-check."


def refuse_large_download(model: ModelInfo) -> None:
    """For an endpoint's client, which may be a laptop."""
    size = sum(file.size_bytes for file in model.source.missing_weights())
    if size > available_host_memory():
        raise CannotStart(f"its {format_bytes(size)} of weights were not downloaded. {_ELSEWHERE} more memory")


def unchecked(reason: str) -> Quality:
    return Quality(verdict="unchecked", reason=reason)


def _not_scored(case: Case, failure: Failed) -> Checked:
    if failure.status == "timeout":
        return Checked(case, unchecked(f"scoring passed its timeout. {_ELSEWHERE} more time or speed"), broke=True)
    cause = failure.describe_outside_a_case().strip().rstrip(".")
    if failure.status == "unsupported":
        return Checked(case, unchecked(cause))
    if failure.status == "oom":
        return Checked(case, unchecked(f"{cause}. {_ELSEWHERE} more memory"))
    return Checked(case, unchecked(f"the reference failed: {cause}"), broke=True)


# For a saved report, whose models may have moved and whose ids may be a stranger's.


def can_be_scored(case: Case) -> bool:
    return bool(case.outputs) and (case.has_figures or failed_on_regret(case)) and not any(malformations(case))


def identify(refs: Sequence[ModelRef], report: Report, dispatcher: Dispatcher) -> dict[str, ModelInfo]:
    """The models given with --model, by identity. Raises BadInput for one that the report did not run."""
    requests = {planned.id: planned.work for planned in report.plan.cases}
    works = [requests[case.id] for case in report.cases if case.id in requests and case.work.model]
    # The seed is part of random weights' identity.
    forms = {
        (work.workload, work.seed if work.model.random_weights else None): work
        for work in works
        if work.model.kind != "shape"
    }
    names = {case.work.model: case.model.name for case in report.cases if case.work.model}
    found: dict[str, ModelInfo] = {}
    for ref in refs:
        versions, refusals = [], []
        for work in forms.values():
            asked = ref.model_copy(update={"random_weights": work.model.random_weights})
            try:
                versions.append(_inspect(dispatcher, work, asked))
            except BadInput as refusal:
                refusals.append(refusal)
        if refusals and not versions:
            raise refusals[0]
        if not (matches := {each.identity: each for each in versions if each.identity in names}):
            raise BadInput(
                f"--model {ref.name} has other weights or another config than the report's "
                f"{' and '.join(names.values()) or 'models'}. Name a copy of the checkpoint that ran."
            )
        found |= matches
    return found


def find_references(
    cases: Sequence[Case], report: Report, given: Mapping[str, ModelInfo], dispatcher: Dispatcher
) -> list[tuple[list[Case], ModelInfo]]:
    """The cases of each model, with its checkpoint. Raises BadInput before anything is scored."""
    requests = {planned.id: planned.work for planned in report.plan.cases}
    found = []
    for group in grouped(cases, lambda case: case.work.model):
        case = group[0]
        if (model := given.get(case.work.model or "")) is None:
            if case.id not in requests:
                raise BadInput(f"case {case.id} is not in the report's plan. Name its checkpoint with --model.")
            request = requests[case.id]
            model = _inspect(dispatcher, request, source_checkpoint(request.model, case))
        if model.identity != case.work.model or model.compiled:
            raise BadInput(
                f"{model.source.ref.path or model.facts.name} is not the plain checkpoint that the report ran as "
                f"{case.model.name}. Name a copy of that with --model."
            )
        found.append((group, model))
    return found


def check_ids(case: Case, model: ModelInfo) -> Checked | None:
    """A failure, if it holds an id that the model does not have."""
    ids = (each for rows in (case.prompt_token_ids or [], *case.outputs) for row in rows for each in row)
    if (stray := next((each for each in ids if not 0 <= each < model.vocabulary), None)) is None:
        return None
    return Checked(case, Quality(verdict="fail", reason=f"it holds the id {stray}, which is no token."))

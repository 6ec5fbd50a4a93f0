"""Scoring a saved report's tokens, on whichever machine this is."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing

from genbench.plan.recorded import source_checkpoint
from genbench.report.audit import malformations
from genbench.report.metrics import has_figures
from genbench.report.regret import failed_on_regret, outputs_of
from genbench.report.schema import Case, Quality, Report
from genbench.runner.checking import Checked, Checker
from genbench.runner.errands import Errands
from genbench.spec.base import grouped
from genbench.spec.case import AudioWork
from genbench.spec.errors import BadInput
from genbench.spec.model import ModelInfo
from genbench.spec.plan import ModelRef


def can_be_scored(case: Case) -> bool:
    return bool(outputs_of(case)) and (has_figures(case) or failed_on_regret(case)) and not any(malformations(case))


def identify(
    refs: Sequence[ModelRef], report: Report, errands: Errands, *, trust_remote_code: bool
) -> dict[str, ModelInfo]:
    """The models given with --model, by identity. Raises BadInput for one that the report did not run."""
    requests = {planned.id: planned.work for planned in report.plan.cases}
    works = [requests[case.id] for case in report.cases if case.id in requests and case.work.model]
    # The seed is part of random weights' identity.
    forms = {
        (work.seed if work.model.random_weights else None, work.workload == "vocoder")
        for work in works
        if work.model.kind != "shape"
    }
    names = {case.work.model: case.model.name for case in report.cases if case.work.model}
    found: dict[str, ModelInfo] = {}
    for ref in refs:
        versions, refusals = [], []
        for seed, is_vocoder in forms:
            asked = ref.model_copy(update={"random_weights": seed is not None})
            try:
                versions.append(
                    errands.inspect(asked, seed or 0, trust_remote_code=trust_remote_code, is_vocoder=is_vocoder)
                )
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
    cases: Sequence[Case], report: Report, given: Mapping[str, ModelInfo], errands: Errands, *, trust_remote_code: bool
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
            streams = case.work.codebooks + bool(case.work.semantic_lead) if isinstance(case.work, AudioWork) else 0
            ref = source_checkpoint(request.model, case)
            model = errands.inspect(ref, request.seed, streams=streams, trust_remote_code=trust_remote_code)
        if model.identity != case.work.model or model.compiled:
            raise BadInput(
                f"{model.source.ref.path or model.facts.name} is not the plain checkpoint that the report ran as "
                f"{case.model.name}. Name a copy of that with --model."
            )
        found.append((group, model))
    return found


def rescore(cases: Sequence[Case], model: ModelInfo, checker: Checker) -> Iterator[Checked]:
    sound = []
    for case in cases:
        ids = (each for rows in (case.prompt_token_ids or [], *outputs_of(case)) for row in rows for each in row)
        if (stray := next((each for each in ids if not 0 <= each < model.vocabulary), None)) is None:
            sound.append(case)
        else:
            yield Checked(case, Quality(verdict="fail", reason=f"it holds the id {stray}, which is no token."))
    with closing(checker.check(sound, model)) as results:
        yield from results

"""Finding again the user's own prompts, of which a report holds only the hashes."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from genbench.plan.prompt_files import prompt_contents
from genbench.report.codec import load_report
from genbench.report.output import holds_report, real_path
from genbench.report.privacy import private_prompts, unseal_tokens
from genbench.report.redaction import make_redactor, restored_paths
from genbench.report.schema import Report
from genbench.spec.base import digest
from genbench.spec.errors import BadInput
from genbench.spec.plan import Plan, Prompt, PromptKind, prompt_of

_FLAGS = {"chat": "--chat", "file": "--prompt-file"}


class PromptSource(NamedTuple):
    """A file that a user says holds prompts of a report. A report that keeps its prompts will do too."""

    kind: PromptKind
    path: Path


def restore_prompts(report: Report, place: Path, given: Sequence[PromptSource], sent: Plan | None = None) -> None:
    """Put into the report at `place` each text that can be found, with its ids, and note where it was found.

    `sent` is a plan that came with it from another machine. Raises BadInput for a given file that holds none of them.
    """
    plan = report.plan
    wanted = {prompt.key for prompt in private_prompts(plan).values()}
    paths: dict[str, str | None] = {}

    def take(contents: Mapping[str, str], path: Path) -> None:
        for key in wanted & contents.keys() - plan.prompts.keys():
            plan.prompts[key], paths[key] = contents[key], _lasting(path)

    for source in given:
        contents = _contents(source)
        if wanted.isdisjoint(contents):
            raise BadInput(
                f"{_FLAGS[source.kind]} {source.path} holds no prompt of this report: its hash differs. "
                "Name the file as it was when it ran, with the same flag."
            )
        take(contents, source.path)
    if sent:
        plan.prompts |= sent.prompts
        paths |= {prompt.key: prompt.path for prompt in private_prompts(sent).values()}
    # The prompts of one file are looked for once.
    for prompt in {(each.kind, each.path): each for each in missing_prompts(plan)}.values():
        for path in _places(prompt, place):
            with suppress(BadInput):
                take(_contents(PromptSource(prompt.kind, path)), path)
    _move(plan, paths)
    unseal_tokens(report)


def prompt_paths(report: Report, place: Path) -> list[Path]:
    """The files here that may hold the text that the report at `place` lacks, and so the key to its tokens."""
    prompts = {each.path: each for each in missing_prompts(report.plan)}
    return [path for prompt in prompts.values() for path in _places(prompt, place)]


def missing_prompts(plan: Plan) -> list[Prompt]:
    return [prompt for prompt in private_prompts(plan).values() if prompt.key not in plan.prompts]


def require_prompts(plan: Plan) -> None:
    for prompt in missing_prompts(plan)[:1]:
        if prompt.path is None:
            why = "the report does not say where its file is"
        else:
            why = f"{prompt.path} " + ("has changed since the run" if restored_paths(prompt.path) else "is not here")
        raise BadInput(
            f"the report holds only the hash of the prompt {prompt.name}, and {why}. "
            f"Name the file that ran with {_FLAGS[prompt.kind]}."
        )


def point_at_report(plan: Plan, place: Path) -> None:
    """A replay keeps no text of its own, so the report that does is where to find it."""
    _move(plan, dict.fromkeys(plan.prompts, _lasting(place)))


def for_another_machine(plan: Plan) -> Plan:
    """That machine writes the report, and would not know this one's names for what they are."""
    redact, copy = make_redactor(), plan.model_copy()
    _move(copy, {each.key: each.path and redact(each.path) for each in private_prompts(plan).values()})
    return copy


def _places(prompt: Prompt, report: Path) -> Iterator[Path]:
    """Where it was, and beside the report, with which it may have been copied. Its hash has the last word."""
    if prompt.path:
        for path in (*restored_paths(prompt.path), report.parent / Path(prompt.path).name):
            # A pipe or a device that a stranger's report names must not be opened.
            with suppress(OSError):
                if path.is_file():
                    yield path


def _contents(source: PromptSource) -> dict[str, str]:
    with suppress(OSError, BadInput):
        if holds_report(source.path):
            return {digest(text): text for text in load_report(source.path).plan.prompts.values()}
    return prompt_contents(source.kind, source.path)


def _lasting(path: Path) -> str | None:
    place = str(real_path(path))
    return place if path.is_file() and place.isprintable() else None


def _move(plan: Plan, paths: Mapping[str, str | None]) -> None:
    cases = []
    for case in plan.cases:
        prompt, work = prompt_of(case.work), case.work
        if prompt and not prompt.builtin and (path := paths.get(prompt.key)):
            work = work.model_copy(update={"prompt": prompt.model_copy(update={"path": path})})
        cases.append(case.model_copy(update={"work": work}))
    plan.cases = cases

"""`genbench verify`: from a saved report to an exit code."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from genbench.analysis.labels import case_names
from genbench.analysis.layout import joined
from genbench.analysis.tables import describe_quality
from genbench.cli.progress import open_progress
from genbench.cli.prompt_flags import find_prompts, prompt_sources
from genbench.plan.options import Values
from genbench.plan.recorded import input_paths
from genbench.plan.recorded_prompts import require_prompts
from genbench.report.audit import departures_from_plan, mismatches
from genbench.report.codec import load_report
from genbench.report.context import put_in_context
from genbench.report.metrics import has_figures
from genbench.report.output import Guard, is_same_file, output_path
from genbench.report.regret import apply_verdict
from genbench.report.schema import Report
from genbench.report.store import ReportStore
from genbench.runner.checking import Checked, Checker
from genbench.runner.errands import Errands
from genbench.runner.signals import interruptible
from genbench.runner.verifying import can_be_scored, find_references, identify, rescore
from genbench.runner.worker_environment import hand_cache_to_its_owner
from genbench.spec.base import plural
from genbench.spec.errors import BadInput
from genbench.spec.plan import Settings


def verify_report(path: Path, given: Values, flags: dict[str, Any]) -> int:
    report, verbose, trust_remote_code = load_report(path), flags["verbose"], flags["trust_remote_code"]
    find_prompts(report, path, flags)
    store = _open_store(report, path, given, flags) if flags["output"] else None
    names = dict(zip((case.id for case in report.cases), case_names(report), strict=True))
    faults = list(departures_from_plan(report))
    faults += [f"{names[case_id]}: {fault}" for case_id, found in mismatches(report).items() for fault in found]
    lines = [f"mismatch: {fault}" for fault in faults]
    recomputed = f"The metrics of {plural(len(report.cases), 'case')} follow from their samples."
    # Now, since the model may prove to be missing.
    click.echo(joined(lines or [recomputed]))

    cases = [] if flags["no_check"] else [case for case in report.cases if can_be_scored(case)]
    progress = open_progress(verbose=verbose)
    progress.follow(report)
    errands, checked = Errands(progress, verbose), list[Checked]()
    # Never the report's own: that is a stranger's, and was for another machine.
    timeout_s = given.get("timeout", Settings.model_fields["timeout_s"].default)
    try:
        if not flags["no_check"] and any(case.sealed_tokens for case in report.cases):
            require_prompts(report.plan)
        with interruptible(), progress:
            moved = identify(given.get("model", []), report, errands, trust_remote_code=trust_remote_code)
            references = find_references(cases, report, moved, errands, trust_remote_code=trust_remote_code)
            for group, model in references:
                checked += rescore(group, model, Checker(errands, flags["device"], timeout_s, trust_remote_code))
    except BadInput as error:
        if not faults:
            raise
        progress.warn(str(error))  # A mismatch is the graver finding, and has its own exit code.
    finally:
        hand_cache_to_its_owner()

    click.echo(joined(_verdicts(report, checked, names)))
    for case, quality, _ in checked:
        if quality.verdict != "unchecked" or case.quality.verdict == "unchecked":
            apply_verdict(case, quality)
    if store:
        _save(store, report)
    invalid = any(case.status == "invalid" for case in report.cases)
    return 1 if faults or invalid or any(each.broke for each in checked) else 0


def _open_store(report: Report, path: Path, given: Values, flags: dict[str, Any]) -> ReportStore:
    output = output_path(flags["output"])
    inputs = [*input_paths(report.plan), *(source.path for source in prompt_sources(flags))]
    inputs += [Path(model.path) for model in given.get("model", []) if model.path]
    return ReportStore(output, Guard(inputs, flags["overwrite"] or is_same_file(output, path)), is_file=True)


def _verdicts(report: Report, checked: list[Checked], names: dict[str, str]) -> Iterator[str]:
    scored = {each.case.id: each.quality for each in checked}
    for case in report.cases:
        if case.id in scored:
            yield f"{names[case.id]}: {describe_quality(scored[case.id])}"
        elif not has_figures(case):
            yield f"{names[case.id]}: {case.status}: {case.reason}"
        else:
            yield f"{names[case.id]}: not scored here: the report says {case.quality.verdict}"
    if any(each.quality.verdict not in ("unchecked", each.case.quality.verdict) for each in checked):
        yield "These verdicts are not those in the file. --output saves them, for `compare` to use."


def _save(store: ReportStore, report: Report) -> None:
    put_in_context(report)
    try:
        store.save(report, is_last=True)
    except OSError as error:
        raise store.refusal(error) from None
    click.echo(f"Report: {store.path}")

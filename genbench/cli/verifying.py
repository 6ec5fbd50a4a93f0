"""`genbench verify`: from a saved report to an exit code."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import click

from genbench.analysis.labels import case_names
from genbench.analysis.layout import joined
from genbench.analysis.tables import describe_quality
from genbench.cli.progress import open_progress
from genbench.report.audit import malformations, mismatches
from genbench.report.codec import load_report
from genbench.report.context import put_in_context
from genbench.report.metrics import has_figures
from genbench.report.regret import apply_verdict, failed_on_regret
from genbench.report.schema import Case, Report
from genbench.report.store import ReportStore
from genbench.runner.checking import Checked, Checker
from genbench.runner.errands import Errands
from genbench.runner.signals import interruptible
from genbench.runner.verifying import find_references, identify, rescore
from genbench.runner.worker_environment import hand_cache_to_its_owner
from genbench.spec.base import plural
from genbench.spec.errors import BadInput
from genbench.spec.plan import ModelRef


def verify_report(
    path: Path,
    models: Sequence[ModelRef],
    output: Path | None,
    *,
    target: str,
    timeout_s: float,
    no_check: bool,
    trust_remote_code: bool,
    verbose: bool,
) -> int:
    report = load_report(path)
    store = ReportStore(output.resolve(), is_file=not output.is_dir()) if output else None
    names = dict(zip((case.id for case in report.cases), case_names(report), strict=True))
    faults = mismatches(report)
    lines = [f"mismatch: {names[case_id]}: {fault}" for case_id, found in faults.items() for fault in found]
    recomputed = f"The metrics of {plural(len(report.cases), 'case')} follow from their samples."
    # Now, since the model may prove to be missing.
    click.echo(joined(lines or [recomputed]))

    cases = [] if no_check else [case for case in report.cases if _can_be_scored(case)]
    progress = open_progress(verbose=verbose)
    progress.follow(report)
    errands, checked = Errands(progress, verbose), list[Checked]()
    try:
        with interruptible(), progress:
            given = identify(models, report, errands, trust_remote_code=trust_remote_code)
            references = find_references(cases, report, given, errands, trust_remote_code=trust_remote_code)
            for group, model in references:
                checked += rescore(group, model, Checker(errands, target, timeout_s, trust_remote_code))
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


def _can_be_scored(case: Case) -> bool:
    has_tokens = case.work.workload == "text" and (has_figures(case) or failed_on_regret(case))
    return has_tokens and not case.model.random_weights and not any(malformations(case))


def _verdicts(report: Report, checked: list[Checked], names: dict[str, str]) -> Iterator[str]:
    scored = {each.case.id: each.quality for each in checked}
    for case in report.cases:
        if case.id in scored:
            yield f"{names[case.id]}: {describe_quality(scored[case.id])}"
        elif not has_figures(case):
            yield f"{names[case.id]}: {case.status}: {case.reason}"
        else:
            why = case.quality.reason if case.model.random_weights else None
            why = why or f"the report says {case.quality.verdict}"
            yield f"{names[case.id]}: not scored here: {why}"
    if any(each.quality.verdict not in ("unchecked", each.case.quality.verdict) for each in checked):
        yield "These verdicts are not those in the file. --output saves them, for `compare` to use."


def _save(store: ReportStore, report: Report) -> None:
    put_in_context(report)
    try:
        store.save(report)
    except OSError as error:
        raise store.refusal(error) from None
    click.echo(f"Report: {store.path}")

"""`genbench replay` and `genbench resume`: from a saved report to a run."""

import os
import sys
from pathlib import Path
from typing import Any

import click

from genbench.analysis.comparison import compare_reports
from genbench.analysis.comparison_text import comparison_text, difference_lines
from genbench.analysis.differences import differences, differing_work
from genbench.analysis.layout import joined, terminal_width
from genbench.analysis.tables import plan_text, report_text
from genbench.cli.progress import open_progress
from genbench.cli.prompt_flags import find_prompts
from genbench.cli.running import open_destination, run_to
from genbench.plan.options import Values
from genbench.plan.recorded import find_again, input_paths, recorded_plan
from genbench.plan.recorded_prompts import point_at_report, require_prompts
from genbench.report.audit import malformations, missing_cases
from genbench.report.codec import load_report
from genbench.report.output import Guard, real_path
from genbench.report.schema import Report
from genbench.runner.errands import Errands
from genbench.runner.resuming import is_finished
from genbench.runner.signals import interruptible
from genbench.runner.verifying import identify
from genbench.spec.base import plural
from genbench.spec.errors import BadInput
from genbench.spec.plan import Plan, Settings

# These were about the machine that the report came from, the time that it had, and who would read it.
_NOT_REPLAYED: Values = {
    name: Settings.model_fields[name].get_default()
    for name in (
        *("target", "price_per_hour", "price_source", "target_prices", "max_time_s"),
        *("keep_prompts", "no_check", "no_ceilings", "wav", "profile"),
    )
}
_SIDES = ["recorded", "replayed"]


def replay_report(path: Path, given: Values, settings: Values, flags: dict[str, Any]) -> int:
    recorded, trust, verbose = load_report(path), flags["trust_remote_code"], flags["verbose"]
    point_at_report(recorded.plan, path)
    find_prompts(recorded, path, flags)
    plan = _plan_here(recorded, given, flags)
    plan.settings = plan.settings.model_copy(update=_NOT_REPLAYED | settings)
    if flags["dry_run"]:
        click.echo(plan_text(plan))
        return 0
    progress = open_progress(verbose=verbose)
    guard = Guard([path, *input_paths(plan)], flags["overwrite"])
    destination = open_destination(flags["output"], progress.warn, guard)
    code, replayed = run_to(destination, plan, progress, trust_remote_code=trust, verbose=verbose, like=recorded)
    if replayed and code < 128:
        stream = sys.stderr if destination.prints_json else sys.stdout
        click.echo(f"\n{_what_differs(recorded, replayed, terminal_width(stream))}", file=stream)
    return code


def resume_report(path: Path, given: Values, flags: dict[str, Any]) -> int:
    progress, earlier = open_progress(verbose=flags["verbose"]), load_report(path)
    if is_finished(earlier):
        progress.say(f"{path} is complete, so there is nothing to resume")
        click.echo(report_text(earlier, terminal_width(sys.stdout)))
        return 0 if earlier.succeeded else 1
    if not path.is_file():
        raise BadInput(f"resume finishes a report in its own file, and {path} is none. Save it, and name the file.")
    destination = open_destination(str(real_path(path)), progress.warn, Guard(overwrite=True), is_file=True)
    earlier = load_report(path)  # Again, now that no other run can be writing it.
    find_prompts(earlier, path, flags)
    for case in earlier.cases:
        if fault := next(malformations(case), None):
            raise BadInput(f"case {case.id} of {path} is damaged: {fault}. Start afresh with `genbench replay`.")
    plan = _plan_here(earlier, given, flags)
    if missing := missing_cases(earlier):
        progress.warn(f"{path} lacks {plural(len(missing), 'case')} of its plan, which will run now")
    plan.settings.max_time_s = given.get("max_time")
    if wav := earlier.plan.settings.wav:
        # What renders it reads the report's own settings.
        earlier.plan.settings.wav = given.get("wav") or find_again(wav, os.path.isfile, "the sound", "--wav")
    elif "wav" in given:
        raise BadInput("--wav says where the report's sound is now, and this report has none. Drop it.")
    if plan.settings.target != "auto":
        plan.settings.target = earlier.environment.target
    options = {name: flags[name] for name in ("trust_remote_code", "verbose")}
    return run_to(destination, plan, progress, resumed=earlier, **options)[0]


def _plan_here(report: Report, given: Values, flags: dict[str, Any]) -> Plan:
    require_prompts(report.plan)
    with interruptible(), open_progress(verbose=flags["verbose"]) as progress:
        errands = Errands(progress, flags["verbose"])
        moved = identify(given.get("model", []), report, errands, trust_remote_code=flags["trust_remote_code"])
    return recorded_plan(report, {identity: model.source.ref for identity, model in moved.items()}, given.get("data"))


def _what_differs(recorded: Report, replayed: Report, width: int | None) -> str:
    reports = [recorded, replayed]
    try:
        text = comparison_text(compare_reports(reports, names=_SIDES), width)
    except BadInput:
        table = difference_lines(differences(reports), _SIDES, width)
        return joined([f"The two runs have no work in common. {differing_work(reports)}.", "", *table])
    before = {case.id: case for case in recorded.cases}
    pairs = [(before[case.id], case) for case in replayed.cases if case.id in before]
    both = [(old, new) for old, new in pairs if old.work == new.work and old.output_token_ids and new.output_token_ids]
    same = sum(old.output_token_ids == new.output_token_ids for old, new in both)
    return text + (f"\nThe tokens are the same in {same} of {len(both)} that ran both times." if both else "")

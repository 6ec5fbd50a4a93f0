"""What the fleet's commands share: their ending, and the commands at either end of a log."""

import os
import sys
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from io import BufferedReader
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from genbench.cli.flags import overwrite_flag, read_flags, some_flags
from genbench.spec.base import printable
from genbench.spec.errors import BadInput

if TYPE_CHECKING:
    from genbench.launch.fleet.members import Member

output_flag = click.option(
    "--output", "--results", metavar="FOLDER", default="results", show_default=True, help="Where the reports go."
)


def say(message: str) -> None:
    with suppress(OSError):  # A lost terminal must not keep a container from being stopped.
        click.echo(printable(message), err=True)


def warn(message: str) -> None:
    say(f"warning: {message}")


def results_folder(text: str) -> Path:
    """Made and proven writable before anything runs."""
    from genbench.report.output import output_path, refusing
    from genbench.report.store import ReportStore

    folder = output_path(text)
    with refusing(folder):
        is_file = not folder.is_dir() and (folder.exists() or folder.suffix.lower() == ".json")
    if text == "-" or is_file:
        raise BadInput(f"each machine gives a report, and {text} is not a folder for them. Name one with --results.")
    return ReportStore(folder).folder


def run_members(members: Sequence["Member"], on_signal: str) -> None:
    from genbench.launch.fleet.members import run_all

    code = run_all(members, say, on_signal)
    paths = [member.inbox.path for member in members if member.inbox.path and member.inbox.path.exists()]
    _present(paths)
    for member in members:
        if member.outcome.cause:
            kept = f" Its finished cases are in {member.inbox.path}." if member.inbox.path in paths else ""
            say(f"{'Error: ' if code < 128 else ''}{member.name}: {member.outcome.cause}{kept}")
    click.get_current_context().exit(code)


@click.command()
@click.argument("logs", metavar="LOG...", nargs=-1, required=True, type=click.File("rb"))
@output_flag
@overwrite_flag
def collect(logs: tuple[BufferedReader, ...], output: str, overwrite: bool) -> None:
    """Take the reports out of the logs of a fleet's Jobs or containers. - is standard input."""
    from genbench.launch.fleet.inbox import Inbox
    from genbench.launch.fleet.logs import saved_lines
    from genbench.report.output import Guard
    from genbench.report.stream import run_of

    folder, code = results_folder(output), 0
    paths: dict[Path, None] = {}
    names = [str(getattr(log, "name", "standard input")) for log in logs]
    for log, name in zip(logs, names, strict=True):
        # What this command has just collected is no more to be replaced than its logs are.
        inboxes = defaultdict[str, Inbox](
            lambda: Inbox(folder, warn, guard=Guard([*map(Path, names), *paths], overwrite))
        )
        for line in saved_lines(log):
            if run := run_of(line):
                inboxes[run].read(line)
        if not inboxes or not all(inbox.path for inbox in inboxes.values()):
            say(f"Error: {name} holds no whole report of a run. Give all of its log, with both streams.")
            code = max(code, 1)
        for inbox in inboxes.values():
            if inbox.refusal:
                say(f"Error: {name}: {inbox.refusal}")
                code = 2
                continue
            if inbox.path and not inbox.has_last:
                warn(f"{name} ends before its run did, so {inbox.path} holds the cases up to then.")
            if inbox.path and inbox.save():
                paths[inbox.path] = None
            else:
                code = max(code, 1)
    _present(list(paths))
    click.get_current_context().exit(code if paths else 2)


@click.command("run-packed", hidden=True)
@some_flags("target", "price_per_hour", "trust", "dry_run", "verbose")
def run_packed(**flags: Any) -> None:
    """Run the plan that `genbench kube` or `genbench docker run --host` put in the environment."""
    from genbench.analysis.tables import plan_text
    from genbench.cli.running import run_plan
    from genbench.launch.fleet.shipment import take_packed

    plan = take_packed(os.environ)
    plan.settings = plan.settings.model_copy(update=read_flags(flags))
    if flags["dry_run"]:
        click.echo(plan_text(plan))
        return
    click.get_current_context().exit(run_plan(plan, flags))


def _present(paths: Sequence[Path]) -> None:
    from genbench.analysis.comparison import compare_reports
    from genbench.analysis.comparison_text import comparison_text
    from genbench.analysis.layout import terminal_width
    from genbench.analysis.tables import reports_text
    from genbench.report.codec import load_report
    from genbench.report.cost import SUITE_PRICE

    reports = {}
    for path in paths:
        try:
            reports[path] = load_report(path)
        except BadInput as error:
            warn(str(error))
    # A suite that lies on the machines was not checked here.
    prices = (report.environment.price for report in reports.values())
    from_suite = [price.usd_per_hour for price in prices if price and price.source == SUITE_PRICE]
    if len(set(from_suite)) < len(from_suite):
        warn("one price from the suite went to several machines. Give each its own with `compare --price-per-hour`.")
    text, width = None, terminal_width(sys.stdout)
    if len(reports) > 1:
        try:
            text = comparison_text(compare_reports(list(reports.values()), list(reports)), width)
        except BadInput as error:
            warn(f"there is no comparison: {error}")
    with suppress(OSError):
        if reports:
            say("")
            click.echo(f"{text or reports_text(list(reports.values()), width)}\n")
        for path in paths:
            click.echo(f"Report: {path}")

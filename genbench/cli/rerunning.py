"""The commands that take a saved report back to a device: replay, resume and verify."""

from pathlib import Path
from typing import Any

import click

from genbench.cli.flags import read_flags, some_flags
from genbench.cli.reading import spare_reports
from genbench.plan.options import OPTIONS, Values
from genbench.spec.errors import BadInput
from genbench.spec.plan import Settings

_report_argument = click.argument("report", type=Path)
_model_flag = click.option(
    "--model", metavar="FOLDER", multiple=True, help="Where a model of the report is now. Its content must be the same."
)
_OWN_SETTINGS = ("target", "timeout", "max_time", "name", "price_per_hour", "no_check", "no_ceilings", "wav", "profile")


@click.command()
@_report_argument
@_model_flag
@click.option("--data", metavar="DIR", multiple=True, help="Where the report's training data is now.")
@some_flags(*_OWN_SETTINGS, "output", "trust", "dry_run", "verbose")
def replay(report: Path, **flags: Any) -> None:
    """Run a report's plan again on this machine, at its model revisions, and say what differs."""
    from genbench.cli.replaying import replay_report

    given = read_flags(flags)
    code = replay_report(report, given.get("model", []), given.get("data"), _settings(given), flags)
    click.get_current_context().exit(code)


@click.command()
@_report_argument
@some_flags("max_time", "trust", "verbose")
def resume(report: Path, **flags: Any) -> None:
    """Finish an interrupted or killed run, in its own file."""
    from genbench.cli.replaying import resume_report

    code = resume_report(report, read_flags(flags).get("max_time"), flags)
    click.get_current_context().exit(code)


@click.command()
@_report_argument
@_model_flag
@click.option(
    "--target",
    "device",
    type=click.Choice(["cpu", "cuda"], case_sensitive=False),
    default="cpu",
    show_default=True,
    help="Where the reference runs.",
)
@click.option("--output", type=Path, metavar="FILE", help="Save the report with its new verdicts; it may be REPORT.")
@click.option("--no-check", is_flag=True, help="Only recompute the metrics, which needs no model.")
@some_flags("timeout", "trust", "verbose")
def verify(report: Path, device: str, output: Path | None, **flags: Any) -> None:
    """Recompute a report's metrics and score its tokens. Exits 1 on a mismatch or a failure."""
    from genbench.cli.verifying import verify_report

    if str(output) == "-":
        raise BadInput("--output takes a file here, since standard output holds the findings. Name one.")
    if output and output.resolve() != report.resolve():
        spare_reports(output, "--output")
    given = read_flags(flags)
    # Never the report's own: that is a stranger's, and was for another machine.
    timeout_s = given.get("timeout", Settings.model_fields["timeout_s"].default)
    switches = {name: flags[name] for name in ("no_check", "trust_remote_code", "verbose")}
    code = verify_report(report, given.get("model", []), output, target=device, timeout_s=timeout_s, **switches)
    click.get_current_context().exit(code)


def _settings(given: Values) -> Values:
    return {OPTIONS[name].setting or name: given[name] for name in _OWN_SETTINGS if name in given}

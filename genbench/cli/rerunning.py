"""The commands that take a saved report back to a device: replay, resume and verify."""

from pathlib import Path
from typing import Any

import click

from genbench.cli.flags import overwrite_flag, read_flags, some_flags
from genbench.plan.options import OPTIONS, Values
from genbench.report.output import expanded
from genbench.spec.errors import BadInput

_report_argument = click.argument("report", type=expanded)
_model_flag = click.option(
    "--model", metavar="FOLDER", multiple=True, help="Where a model of the report is now. Its content must be the same."
)
_data_flag = click.option("--data", metavar="DIR", multiple=True, help="Where the report's training data is now.")
# Not named as the plan's options are, since the report has planned with them already.
_chat_flag = click.option("--chat", "chats", metavar="FILE", multiple=True, help="Where a chat of the report is now.")
_prompt_file_flag = click.option(
    "--prompt-file", "prompt_files", metavar="FILE", multiple=True, help="The same for a prompt file."
)
_OWN_SETTINGS = (
    *("target", "precision", "timeout", "max_time", "name", "keep_prompts", "price_per_hour"),
    *("no_check", "no_ceilings", "wav", "profile"),
)


@click.command()
@_report_argument
@_model_flag
@_data_flag
@_chat_flag
@_prompt_file_flag
@some_flags(*_OWN_SETTINGS, "output", "trust", "dry_run", "verbose")
def replay(report: Path, **flags: Any) -> None:
    """Run a report's plan again on this machine, at its model revisions, and say what differs."""
    from genbench.cli.replaying import replay_report

    given = read_flags(flags)
    click.get_current_context().exit(replay_report(report, given, _settings(given), flags))


@click.command()
@_report_argument
@_model_flag
@_data_flag
@_chat_flag
@_prompt_file_flag
@click.option("--wav", metavar="FILE", multiple=True, help="Where the sound that its vocoder renders is now.")
@some_flags("max_time", "trust", "verbose")
def resume(report: Path, **flags: Any) -> None:
    """Finish an interrupted or killed run, in its own file."""
    from genbench.cli.replaying import resume_report

    click.get_current_context().exit(resume_report(report, read_flags(flags), flags))


@click.command()
@_report_argument
@_model_flag
@_chat_flag
@_prompt_file_flag
@click.option(
    "--target",
    "device",
    type=click.Choice(["cpu", "cuda"], case_sensitive=False),
    default="cpu",
    show_default=True,
    help="Where the reference runs.",
)
@click.option("--output", metavar="FILE", help="Save the report with its new verdicts; it may be REPORT.")
@overwrite_flag
@click.option("--no-check", is_flag=True, help="Only recompute the metrics, which needs no model and no prompt.")
@some_flags("timeout", "trust", "verbose")
def verify(report: Path, **flags: Any) -> None:
    """Recompute a report's metrics and score its tokens. Exits 1 on a mismatch or a failure."""
    from genbench.cli.verifying import verify_report

    if flags["output"] == "-":
        raise BadInput("--output takes a file here, since standard output holds the findings. Name one.")
    click.get_current_context().exit(verify_report(report, read_flags(flags), flags))


def _settings(given: Values) -> Values:
    return {OPTIONS[name].setting or name: given[name] for name in _OWN_SETTINGS if name in given}

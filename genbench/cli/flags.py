"""The plan's options as click flags."""

from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, TypeVar

import click

from genbench.cli.completion import Completer, complete_choice, complete_folder, complete_model
from genbench.plan.options import OPTIONS, Option, Values, options_of
from genbench.spec.errors import BadInput
from genbench.spec.plan import DTYPES, ENGINES, QUANTIZATIONS, TARGETS

Command = TypeVar("Command", bound=Callable[..., Any])

_CHOICES = {"target": TARGETS, "engine": ENGINES, "dtype": DTYPES, "quantize": QUANTIZATIONS, "batch_size": ("max",)}
overwrite_flag = click.option("--overwrite", is_flag=True, help="Replace a report that is in the output's place.")
_output_flag = click.option(
    "--output", metavar="PLACE", help="A .json file, a folder, or - for standard output.  [default: results]"
)
_RUN_FLAGS: dict[str, Callable[[Any], Any]] = {
    "output": lambda command: _output_flag(overwrite_flag(command)),
    "trust": click.option("--trust-remote-code", is_flag=True, help="Let a model run Python code of its own."),
    "dry_run": click.option("--dry-run", is_flag=True, help="Print the plan, and run nothing."),
    "verbose": click.option("--verbose", is_flag=True, help="Show what the workers and their libraries print."),
}


def run_flags(workload: str | None = None, *, without: Collection[str] = ()) -> Callable[[Command], Command]:
    """One workload's flags with their defaults, or else those of them all."""
    options = options_of(workload) if workload else OPTIONS
    flags = {name: _flag(option, workload) for name, option in options.items() if name != "workload"} | _RUN_FLAGS

    def decorate(command: Command) -> Command:
        for name, flag in reversed(flags.items()):
            command = command if name in without else flag(command)
        return command

    return decorate


def some_flags(*names: str) -> Callable[[Command], Command]:
    return run_flags(without={*OPTIONS, *_RUN_FLAGS} - set(names))


def read_flags(given: dict[str, Any]) -> Values:
    """The values of those plan options that were on the command line."""
    values: Values = {}
    for name, option in OPTIONS.items():
        if given.get(name):
            try:
                values[name] = True if option.form == "switch" else option.read(given[name], Path())
            except BadInput as error:
                raise BadInput(f"{option.flag}: {error}") from None
    return values


def _flag(option: Option, workload: str | None) -> Callable[[Any], Any]:
    if option.form == "switch":
        return click.option(option.flag, is_flag=True, help=option.help)
    # click is given no default: a flag that is absent must not override a suite.
    default = f"  [default: {option.default}]" if workload and option.default is not None else ""
    return click.option(
        option.flag,
        multiple=True,
        metavar=option.metavar,
        help=option.help + default,
        shell_complete=_completer(option, workload),
    )


def _completer(option: Option, workload: str | None) -> Completer | None:
    """None leaves it to the shell, which offers files."""
    if option.name in _CHOICES:
        return complete_choice(_CHOICES[option.name], many=option.many)
    if option.name == "model":
        return complete_model(workload)
    return complete_folder if option.metavar == "DIR" else None

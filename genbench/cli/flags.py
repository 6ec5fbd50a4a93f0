"""The declared options as click flags, and their values as given."""

from collections.abc import Callable, Collection, Iterable
from typing import Any, TypeVar

import click
from click.shell_completion import CompletionItem

from genbench.cli.completion import Completer, complete_folder, complete_words
from genbench.core.options import BATCH_SIZE, MODEL, Option
from genbench.core.shapes import PREFIX
from genbench.plan.sweep import OPTIONS, command_options
from genbench.workloads import WORKLOADS

Command = TypeVar("Command", bound=Callable[..., Any])

overwrite_flag = click.option("--overwrite", is_flag=True, help="Replace a report that is in the output's place.")
_output_flag = click.option(
    "--output", metavar="PLACE", help="A .json file, a folder, or - for standard output.  [default: results]"
)
# Those that are no part of a plan.
_COMMAND_FLAGS: dict[str, Callable[[Any], Any]] = {
    "output": lambda command: _output_flag(overwrite_flag(command)),
    "trust": click.option("--trust-remote-code", is_flag=True, help="Let a model run Python code of its own."),
    "dry_run": click.option("--dry-run", is_flag=True, help="Print the plan, and run nothing."),
    "verbose": click.option("--verbose", is_flag=True, help="Show what the workers and their libraries print."),
}


def run_flags(workload: str | None = None, *, without: Collection[str] = ()) -> Callable[[Command], Command]:
    """One workload's flags with their defaults, or else those of them all."""
    options = command_options(workload) if workload else OPTIONS
    flags = {name: _flag(option, workload) for name, option in options.items() if name != "workload"} | _COMMAND_FLAGS

    def decorate(command: Command) -> Command:
        for name, flag in reversed(flags.items()):
            command = command if name in without else flag(command)
        return command

    return decorate


def some_flags(*names: str) -> Callable[[Command], Command]:
    return run_flags(without={*OPTIONS, *_COMMAND_FLAGS} - set(names))


def option_flags(options: Iterable[Option], workload: str) -> Callable[[Command], Command]:
    """For a command that makes no plan. A model is completed as it is for that workload."""

    def decorate(command: Command) -> Command:
        for option in reversed(list(options)):
            command = _flag(option, workload)(command)
        return command

    return decorate


def complete_suite(ctx: click.Context, param: click.Parameter, typed: str) -> list[CompletionItem]:
    from genbench.plan.suites import builtin_names

    return complete_words(builtin_names(), or_path=True)(ctx, param, typed)


def _flag(option: Option, workload: str | None) -> Callable[[Any], Any]:
    if option.form == "switch":
        return click.option(option.flag, is_flag=True, help=option.help)
    # click is given no default: a flag that is absent must not override a suite.
    default = f"  [default: {option.default}]" if workload and option.default is not None else ""
    complete = _completer(option, workload)
    return click.option(
        option.flag, multiple=True, metavar=option.metavar, help=option.help + default, shell_complete=complete
    )


def _completer(option: Option, workload: str | None) -> Completer | None:
    if option.name == MODEL.name:
        specs = [WORKLOADS[workload]] if workload else WORKLOADS.values()
        return complete_words(sorted({PREFIX + name for spec in specs for name in spec.shapes}), or_path=True)
    if words := ("max",) if option.name == BATCH_SIZE.name else option.choices:
        return complete_words(words, listed=option.many)
    return complete_folder if option.metavar == "DIR" else None

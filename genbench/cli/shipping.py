"""From genbench's arguments to what a fleet's machines are sent. Bad input is refused before any is rented."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from genbench.cli.flags import read_flags
from genbench.cli.prompt_flags import prompt_sources
from genbench.launch.fleet.shipment import PACKED_COMMAND, Shipment, pack, refuse_local_folders
from genbench.plan.files import is_mounted_elsewhere, mounted_elsewhere
from genbench.plan.options import OPTIONS, flag_of
from genbench.plan.recorded_prompts import for_another_machine, missing_prompts, require_prompts, restore_prompts
from genbench.plan.suites import builtin_names, load_suite
from genbench.plan.sweep import build_plan
from genbench.report.codec import load_report
from genbench.report.output import expanded
from genbench.report.schema import Report
from genbench.runner.resuming import is_finished
from genbench.spec.errors import BadInput
from genbench.spec.plan import WORKLOADS, Plan

_FILE_FLAGS = ("prompt_file", "chat")
_SWITCHES = ("trust_remote_code", "verbose", "dry_run")
_ONE_PRICE = (
    "a price per hour is one machine's, and this one could go to several. Leave it out, and give each report its own "
    "with `genbench compare --price-per-hour`."
)


def ship_plan(command: str, suite: str | None, flags: dict[str, Any], mounts: Sequence[str], remedy: str) -> Shipment:
    """For `suite` or a workload's command. `mounts` are the container's, and `remedy` is for a folder outside them."""
    switches = [f"--{name.replace('_', '-')}" for name in _SWITCHES if flags.get(name)]
    words = [word for name, option in OPTIONS.items() for word in _words(option.flag, flags.get(name))]
    as_typed = Shipment(
        (command, *([suite] if suite else []), *words, *switches), expects_report=not flags.get("dry_run")
    )
    files = [file for name in _FILE_FLAGS for file in flags.get(name) or ()]
    files += [suite] if suite and suite.lower() not in builtin_names() else []
    with mounted_elsewhere(mounts):
        if any(map(is_mounted_elsewhere, files)):
            if local := [file for file in files if not is_mounted_elsewhere(file)]:
                raise BadInput(f"{local[0]} is here, and another input is on the machines. Keep them in one place.")
            return as_typed
        given = read_flags(flags)
        plan = load_suite(suite).plan(given) if suite else build_plan(command, [given | {"workload": command}])
        refuse_local_folders(plan, remedy)
    if not files:
        return replace(as_typed, plan=plan)
    return replace(
        as_typed, arguments=(PACKED_COMMAND, *switches), variables=pack(for_another_machine(plan)), plan=plan
    )


def ship_arguments(arguments: Sequence[str], mounts: Sequence[str], hosts: int) -> Shipment:
    """For `genbench docker run --host`."""
    name, *rest = arguments or ("suite", "quick")
    root = click.get_current_context().find_root()
    assert isinstance(root.command, click.Group)
    if name not in ("suite", "resume", "replay", *WORKLOADS) or {"-h", "--help", "--list"} & {*rest}:
        return Shipment(tuple(arguments), expects_report=False)
    flags = root.command.commands[name].make_context(name, list(rest), parent=root).params
    if flags.get("output"):
        raise BadInput("--output would be a place in the container. Put --results FOLDER before genbench's arguments.")
    if hosts > 1 and flags.get("price_per_hour"):
        raise BadInput(_ONE_PRICE)
    if name in ("resume", "replay"):
        return _ship_report(name, rest, flags, mounts, hosts)
    if name == "suite" and not flags["name_or_file"]:
        raise BadInput(f"no suite was named. Give a suite file, or one of: {', '.join(builtin_names())}.")
    remedy = "Copy it to each host, mount it with -v /PATH/THERE:/inside, and name /inside."
    return ship_plan(name, flags.get("name_or_file"), flags, mounts, remedy)


def refuse_shared_price(plan: Plan | None, targets: Sequence[str | None]) -> None:
    """`targets` are those of the machines with no price of their own. None is one that is not known yet."""
    if plan and len(targets) > 1:
        sharing = [sum(target in (None, priced) for target in targets) for priced in plan.settings.target_prices]
        if plan.settings.price_per_hour or max(sharing, default=0) > 1:
            raise BadInput(_ONE_PRICE)


def _ship_report(name: str, rest: list[str], flags: dict[str, Any], mounts: Sequence[str], hosts: int) -> Shipment:
    path: Path = flags["report"]
    if name == "resume" and hosts > 1:
        raise BadInput("resume finishes one machine's report. Give --host once, for the machine that it began on.")
    shipment = Shipment((name, *rest), expects_report=not flags.get("dry_run"))
    with mounted_elsewhere(mounts):
        if is_mounted_elsewhere(str(path)):
            return shipment
    report = load_report(path)
    finished = is_finished(report) and name == "resume"
    words = [Shipment.place_of(path) if expanded(word) == path else word for word in rest]
    with mounted_elsewhere(mounts):
        variables = {} if finished else _packed_prompts(report, path, flags)
        words = _without_local_prompts(words)
    return Shipment((name, *words), variables, expects_report=shipment.expects_report and not finished, report=path)


def _packed_prompts(report: Report, path: Path, flags: dict[str, Any]) -> dict[str, str]:
    """The text that the report lacks, unless the container has its files."""
    lacked, sources = missing_prompts(report.plan), prompt_sources(flags)
    here = [each for each in sources if not is_mounted_elsewhere(str(each.path))]
    restore_prompts(report, path, here)
    missing = missing_prompts(report.plan)
    if not lacked or (missing and (here != sources or all(is_mounted_elsewhere(each.path or "") for each in missing))):
        return {}
    require_prompts(report.plan)
    return pack(for_another_machine(report.plan))


def _without_local_prompts(words: list[str]) -> list[str]:
    kept, rest = [], iter(words)
    for word in rest:
        flag, equals, value = word.partition("=")
        if flag not in map(flag_of, _FILE_FLAGS):
            kept.append(word)
        elif is_mounted_elsewhere(file := value if equals else next(rest, "")):
            kept += [flag, file]
    return kept


def _words(flag: str, given: bool | Sequence[str] | None) -> list[str]:
    return [flag] if given is True else [word for text in given or () for word in (flag, text)]

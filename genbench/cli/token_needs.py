"""From the arguments of `genbench docker run` to whether the run needs the Hub token."""

import click

from genbench.cli.flags import read_flags
from genbench.cli.fleet import warn
from genbench.launch import mounts
from genbench.launch.engine import find_endpoint
from genbench.launch.hub_token import FindHere, Need, need_of
from genbench.launch.request import Request, mounts_of, token_names, with_token
from genbench.plan.files import mounted_elsewhere
from genbench.plan.suites import builtin_names, load_suite
from genbench.plan.sweep import build_plan
from genbench.report.codec import load_report
from genbench.spec.errors import BadInput
from genbench.spec.plan import WORKLOADS, Plan

_READ_A_REPORT = ("resume", "replay", "verify")
_OPEN_NO_MODEL = ("show", "compare", "export", "schema", "collect", "detect", "completion")


def with_local_token(request: Request) -> Request:
    if not token_names(request):
        return request
    endpoint = find_endpoint()
    mounted = mounts_of(request, remote=not endpoint.is_socket)
    here = mounted if endpoint.is_socket else ()
    need = token_need(request, None, [each.inside for each in mounted], lambda path: mounts.on_host(path, here))
    return with_token(request, need, endpoint, warn)


def token_need(request: Request, plan: Plan | None, inside: list[str], find_here: FindHere) -> Need:
    """`inside` are the container's mounts, and `plan` is that of the arguments, if it is at hand."""
    runs_nothing = {"-h", "--help", "--version", "--list", "--dry-run"} & {*request.arguments}
    audits = request.command == "verify" and "--no-check" in request.arguments
    if runs_nothing or audits or request.command in _OPEN_NO_MODEL or not token_names(request):
        return Need.NO
    with mounted_elsewhere(inside):
        return need_of(plan or _plan_of_models(request.arguments, find_here), find_here)


def _plan_of_models(arguments: tuple[str, ...], find_here: FindHere) -> Plan | None:
    """One with the run's models, or None if that cannot be told from here. The container refuses what is wrong."""
    name, *rest = arguments or ("suite", "quick")
    root = click.get_current_context().find_root()
    assert isinstance(root.command, click.Group)
    if name not in ("suite", "neuron-compile", *WORKLOADS, *_READ_A_REPORT):
        return None
    try:
        flags = root.command.commands[name].make_context(name, rest, parent=root).params
        if name in _READ_A_REPORT:
            return load_report(path).plan if (path := find_here(str(flags["report"]))) else None
        given = read_flags({each: flags.get(each) for each in ("model", "source_model")})
        if not (suite := flags.get("name_or_file") or flags.get("suite_name")):
            workload = name if name in WORKLOADS else "text"
            return build_plan(workload, [given | {"workload": workload}])
        found = suite if suite.lower() in builtin_names() else find_here(suite)
        return load_suite(str(found)).plan(given) if found else None
    except (BadInput, click.ClickException):
        return None

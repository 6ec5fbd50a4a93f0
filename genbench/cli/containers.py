"""`genbench docker`: building and running the images."""

import math
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from genbench.cli.fleet import results_folder, run_members, say, warn
from genbench.plan.files import is_mounted_elsewhere
from genbench.spec.errors import BadInput
from genbench.spec.plan import TARGETS

if TYPE_CHECKING:
    from genbench.launch.request import Request

_target_flag = click.option(
    "--target",
    type=click.Choice(TARGETS, case_sensitive=False),
    default="auto",
    show_default=True,
    help="The image. auto goes by this host's devices.",
)
_image_flag = click.option("--image", metavar="NAME", help="Another name for the image.  [default: genbench:TARGET]")


@click.group()
def docker() -> None:
    """Build or run the image that suits this host."""


@docker.command()
@_target_flag
@_image_flag
@click.option("--source", type=click.Path(path_type=Path), help="A checkout.  [default: this one, or the current one]")
@click.option("--engine", metavar="COMMAND", help="docker, podman or a path.  [default: the one whose API answers]")
def build(target: str, image: str | None, source: Path | None, engine: str | None) -> None:
    """Build an image from a checkout, as `make image-TARGET` does, and print its id."""
    from genbench.launch import building

    click.echo(building.build(target, image, source, engine, say))


@docker.command(
    context_settings={"allow_interspersed_args": False},
    epilog="Example: genbench docker run -v ./models:/models:ro text --model /models/llama",
)
@_target_flag
@_image_flag
@click.option(
    "--host",
    "hosts",
    metavar="[TARGET=]URL",
    multiple=True,
    help="An engine: ssh://USER@HOST or unix:///SOCKET. Repeat it to run on several at once; the reports come here.",
)
@click.option("--devices", metavar="LIST", help="The GPUs or Neuron chips to pass, such as 0,1.  [default: all]")
@click.option("--results", metavar="FOLDER", help="Where the reports go.  [default: results]")
@click.option("--cache", metavar="PLACE", default="genbench-cache", show_default=True, help="A volume or a ./folder.")
@click.option("-v", "--volume", "volumes", metavar="PATH:INSIDE[:ro]", multiple=True, help="Mount a file or folder.")
@click.option("-e", "--env", "variables", metavar="NAME[=VALUE]", multiple=True, help="Set or forward a variable.")
@click.option("--cpus", type=click.FloatRange(0.01, 100_000), metavar="N", help="A limit on CPU time, in cores.")
@click.option("--cpuset-cpus", metavar="LIST", help="The cores to run on, such as 0-7.")
@click.option("--memory", metavar="SIZE", help="A limit on host memory, such as 16g, with no swap.")
@click.option("--network", metavar="NAME", help="Such as host or none.")
@click.option("--user", metavar="UID[:GID]", help="The user inside.  [default: root]")
@click.option("--dry-run", is_flag=True, help="Print the equal `docker run` line, and run nothing.")
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def run(hosts: tuple[str, ...], dry_run: bool, memory: str | None, **flags: Any) -> None:
    """Run genbench in an image, with this host's devices, and exit with its exit code.

    These options come first. ARGUMENTS are genbench's own, and the default is `suite quick`.

    An exported HF_TOKEN goes to a run that names a Hub model, and never over plain tcp://.
    """
    from genbench.cli.token_needs import with_local_token
    from genbench.launch import running
    from genbench.launch.container import Limits
    from genbench.launch.engine import NoEngine, connect
    from genbench.launch.request import Request, describe, read_memory, refuse

    if flags["cpus"] is not None and math.isnan(flags["cpus"]):  # It passes every range.
        raise BadInput("--cpus takes a number of cores, such as 4 or 0.5.")
    limits = {name: flags.pop(name) for name in ("cpus", "cpuset_cpus", "network", "user")}
    request = Request(**flags, limits=Limits(**limits, memory_bytes=None if memory is None else read_memory(memory)))
    if hosts:
        _run_on_hosts(hosts, request, dry_run=dry_run)
        return
    request = with_local_token(request)
    if dry_run:
        found = None
        try:
            found = connect()
        except NoEngine as error:
            warn(str(error))
        click.echo(describe(request, found, say, warn).command_line())
        return
    engine = connect()
    code = running.run(engine, describe(request, engine, say, refuse), say)
    click.get_current_context().exit(code)


def _run_on_hosts(texts: tuple[str, ...], request: "Request", *, dry_run: bool) -> None:
    from genbench.cli.shipping import refuse_shared_price, ship_arguments
    from genbench.cli.token_needs import token_need
    from genbench.launch import mounts
    from genbench.launch.engine import find_endpoint
    from genbench.launch.fleet.host_member import HostMember
    from genbench.launch.fleet.hosts import dry_run_line, named_target, read_hosts
    from genbench.launch.request import with_token

    hosts = read_hosts(texts)
    inside = [mounts.CACHE, *(mounts.user_mount(text, remote=True).inside for text in request.volumes)]
    shipment = ship_arguments(request.arguments, inside, len(hosts))
    targets = [named_target(host, request, shipment) for host in hosts]
    refuse_shared_price(shipment.plan, targets)
    if request.devices is not None and set(targets) == {"cpu"}:
        raise BadInput("--devices has no use with the CPU image. Drop it.")
    # For every host, before any is contacted.
    need = token_need(request, shipment.plan, inside, lambda path: None if is_mounted_elsewhere(path) else Path(path))
    requests = {host: with_token(request, need, find_endpoint(host.url), warn) for host in hosts}
    if dry_run:
        click.echo("\n".join([dry_run_line(host, requests[host], shipment, say, warn) for host in hosts]))
        return
    writes_there = shipment.expects_report and request.command != "resume"
    folder = results_folder(request.results or "results") if writes_there else Path()
    engines: dict[str, str] = {}
    members = [HostMember(host, requests[host], shipment, folder, say, engines) for host in hosts]
    run_members(members, "Stopping the containers. They save the cases that have finished.")

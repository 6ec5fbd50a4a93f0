"""From the options of `genbench docker run` to a container."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NoReturn

from docker.errors import DockerException
from docker.utils import parse_bytes

from genbench.launch import hardware, mounts
from genbench.launch.container import Container, Limits
from genbench.launch.engine import Endpoint, Engine
from genbench.launch.hardware import ACCELERATORS, Devices
from genbench.launch.hub_token import TOKEN, TOKEN_VARIABLES, Need, mirror_exposure
from genbench.spec.errors import BadInput
from genbench.spec.plan import TARGETS

_IMAGE_ID = "GENBENCH_IMAGE_ID"
# Commands that open no device, and the image that each must have.
_DEVICELESS = {"neuron-compile": "neuron", **dict.fromkeys(("show", "compare", "export", "schema", "collect"))}


@dataclass(frozen=True)
class Request:
    cache: str
    arguments: tuple[str, ...] = ()
    target: str = "auto"
    image: str | None = None
    devices: str | None = None
    results: str | None = None
    volumes: tuple[str, ...] = ()
    variables: tuple[str, ...] = ()
    limits: Limits = field(default_factory=Limits)
    # The report leaves through the log, and no folder is mounted for it.
    streams: bool = False
    # `with_token` decides.
    gets_token: bool = False

    @property
    def command(self) -> str:
        return self.arguments[0] if self.arguments else ""

    @property
    def needed_target(self) -> str | None:
        return _DEVICELESS.get(self.command)

    @property
    def measured_target(self) -> str:
        """The --target among genbench's own arguments. The container refuses a misspelt one."""
        named = "auto"
        for word, following in zip(self.arguments, (*self.arguments[1:], ""), strict=False):
            flag, equals, value = word.partition("=")
            if flag == "--target":
                named = (value if equals else following).lower()
        return named if named in TARGETS else "auto"


def describe(
    request: Request, engine: Engine | None, say: Callable[[str], None], obstacle: Callable[[str], None]
) -> Container:
    """`obstacle` hears what keeps a sound request from running on this host. It may raise; a dry run goes on."""
    remote = request.streams or bool(engine and engine.remote)
    target, reason = _target(request, remote=remote)
    name = request.image or f"genbench:{target}"
    mounted = mounts_of(request, remote=remote)
    variables = {name: value for name, value in _variables(request.variables).items() if name not in TOKEN_VARIABLES}
    if request.gets_token:
        variables = dict.fromkeys(token_names(request)) | variables
    say(f"Image: {name}, because {reason}.")

    devices = _devices(request, target, obstacle, remote=remote)
    if devices != Devices() and not request.devices and not remote:
        # With every device passed, the numbers mean the same inside.
        variables = {each: None for each in ACCELERATORS[target].selectors if each in os.environ} | variables
    image_id = _image_id(engine, name, target, obstacle) if engine else None
    if image_id:
        variables[_IMAGE_ID] = image_id
    program = engine.program if engine else "docker"
    return Container(
        program, name, image_id, request.arguments, devices, mounted, variables, request.limits, request.streams
    )


def mounts_of(request: Request, *, remote: bool) -> tuple[mounts.Mount, ...]:
    return (
        *(() if request.streams else (mounts.results_mount(request.results, remote=remote),)),
        mounts.cache_mount(request.cache, remote=remote),
        *(mounts.user_mount(text, remote=remote) for text in request.volumes),
    )


def token_names(request: Request) -> list[str]:
    """The exported variables that hold a token to forward. `-e HF_TOKEN=` keeps it here."""
    variables = {TOKEN: None} | _variables(request.variables)
    return [name for name in TOKEN_VARIABLES if variables.get(name, "") is None and os.environ.get(name)]


def with_token(request: Request, need: Need, endpoint: Endpoint, warn: Callable[[str], None]) -> Request:
    """Where it cannot travel safely, the run goes without, unless the user asked for it by name."""
    variables, names = _variables(request.variables), token_names(request)
    is_asked_for = any(name in variables for name in names)
    if not names or need < (Need.UNKNOWN if is_asked_for else Need.YES):
        return request
    mirror = "HF_ENDPOINT" in variables and (variables["HF_ENDPOINT"] or os.environ.get("HF_ENDPOINT"))
    if exposure := endpoint.exposure() or mirror_exposure(mirror or None):
        if is_asked_for:
            raise BadInput(f"{names[0]} cannot be sent: {exposure}, or drop -e {names[0]}.")
        warn(f"{TOKEN} is not sent, so gated and private models will be refused: {exposure}.")
        return request
    return replace(request, gets_token=True)


def refuse(message: str) -> NoReturn:
    raise BadInput(message)


def read_memory(text: str) -> int:
    try:
        size = int(parse_bytes(text.lower()))
    except (DockerException, ValueError, OverflowError):
        size = 0
    if size <= 0:
        raise BadInput(f"--memory: cannot read '{text}'. Give a size such as 16g or 512m.")
    return size


def _target(request: Request, *, remote: bool) -> tuple[str, str]:
    if request.target == "auto" and (needed := request.needed_target):
        return needed, f"{request.command} needs it"
    return hardware.choose_image(request.measured_target if request.target == "auto" else request.target, remote=remote)


def _devices(request: Request, target: str, obstacle: Callable[[str], None], *, remote: bool) -> Devices:
    accelerator = ACCELERATORS.get(target)
    if request.devices is not None:
        if accelerator is None:
            raise BadInput("--devices has no use with the CPU image. Name the accelerator with --target.")
        return accelerator.select(list(dict.fromkeys(name.strip() for name in request.devices.split(","))))
    if accelerator is None or request.measured_target == "cpu":
        return Devices()
    if request.command in _DEVICELESS or "--help" in request.arguments:
        # A compile takes its default number of cores from the chips, where there are some.
        useful = request.needed_target == target and not remote and accelerator.driven()
        return accelerator.select([]) if useful else Devices()
    devices = accelerator.select([])
    if remote and devices.nodes:
        obstacle("the engine is reached over a network. Name its host's chips with --devices, such as 0.")
    if not remote and (why := hardware.why_unusable(accelerator)):
        obstacle(why)
    return devices


def _variables(texts: tuple[str, ...]) -> dict[str, str | None]:
    variables: dict[str, str | None] = {}
    for text in texts:
        name, equals, value = text.partition("=")
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
            raise BadInput("--env takes NAME or NAME=VALUE, where NAME has letters, digits and underscores.")
        if name in TOKEN_VARIABLES and value:
            raise BadInput(f"--env: others can read a command line. Export {name}, and write -e {name}.")
        if name == _IMAGE_ID:
            raise BadInput(f"--env: {_IMAGE_ID} comes from the engine. Leave it out.")
        # As with `docker run -e`, a name that is not set here is not set there.
        if equals or name in os.environ:
            variables[name] = value if equals else None
    return variables


def _image_id(engine: Engine, name: str, target: str, obstacle: Callable[[str], None]) -> str | None:
    image = engine.image(name)
    if image is None:
        own = name == f"genbench:{target}"
        remedy = f"Build it with `genbench docker build --target {target}`" if own else "Pull it, or check its name"
        obstacle(f"the engine has no image {name}. {remedy}.")
        return None
    if image.target is None:
        raise BadInput(f"{name} is not a genbench image: it sets no GENBENCH_TARGET. Check --image.")
    if image.target != target:
        raise BadInput(f"{name} is a {image.target} image, not a {target} one. To run it, add --target {image.target}.")
    return image.id

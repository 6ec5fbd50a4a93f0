"""What the runner, the loaders and the engines may ask of a device, and what a report says of it."""

# Most of these do nothing unless a device needs them to.
# ruff: noqa: B027

import gc
import json
import os
import platform
import subprocess
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cached_property
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import torch
from torch.profiler import ProfilerActivity

import genbench
from genbench.core.case import Compilation, Notice, Reading, Variant
from genbench.core.observed import Observed
from genbench.core.plan import MeasuredTarget, PlannedCase
from genbench.core.report import Ceiling, Device, Environment
from genbench.core.statistics import Unknown
from genbench.targets import host
from genbench.targets.host import EnergyMeter, InstructionSet
from genbench.targets.ranks import Ranks

if TYPE_CHECKING:
    from genbench.models.info import CaseConfig

Output = TypeVar("Output")

_PACKAGES = ("torch", "transformers", "tokenizers", "accelerate", "bitsandbytes", "huggingface_hub")
_WHY_UNKNOWN = {
    "instance_type": "the firmware names no EC2 instance type",
    "image": "not run from a genbench image",
    "image_id": "not started by `genbench docker run`",
    "git_revision": "installed or built without its git revision",
}
_HOST_ALLOCATION_FAILURES = ("can't allocate memory", "Cannot allocate memory", "not enough memory", "bad_alloc")


class Traced(NamedTuple):
    call: Callable[[torch.Tensor], torch.Tensor]
    compilation: Compilation
    # The library call that made it.
    tracer: str
    # Those that steered the compiler.
    compiler_variables: dict[str, str]


class Target(ABC):
    name: MeasuredTarget
    device: torch.device
    # The engines that run here, best first: `auto` tries them in this order.
    engines: tuple[str, ...]
    # What the memory figures count.
    memory_source: str
    # What its libraries say when its memory runs out.
    allocation_failures: tuple[str, ...] = ()
    # Whether it has `capture`.
    replays_graphs = False
    # Whether torch has several attention kernels for it, so that the report must name the one that ran.
    chooses_attention_kernel = False
    # Whether torch computes on it. If not, no ceiling is measured, and the output's reference runs on the host.
    runs_torch = True
    # Whether it is in the machine that genbench runs on.
    is_local = True
    # Whether its ceilings depend on --threads.
    computes_on_threads = False
    # What torch's profiler can record of it, beside the host.
    profiler_activities: tuple[ProfilerActivity, ...] = ()
    # torch.distributed's, for tensor parallelism.
    collective_backend = "gloo"

    @cached_property
    def ranks(self) -> Ranks:
        return Ranks.of_this_process()

    def device_count(self) -> int:
        """How many like this one a case can be sharded over, where each rank takes its own."""
        return 1

    def sharding_warnings(self) -> list[Notice]:
        """What may break a tensor-parallel case, as far as is known before it runs."""
        return []

    def engines_for(self, requested: str) -> list[str]:
        return list(self.engines) if requested == "auto" else [requested]

    @abstractmethod
    def describe(self) -> list[Device]: ...

    def versions(self) -> dict[str, str]:
        """Those of its driver and libraries."""
        return {}

    def observed(self) -> Observed:
        """The settings in force that bear on speed or precision."""
        return {}

    def read(self) -> Reading | None:
        """Its clocks, temperature and memory now, where it reports them."""
        return None

    def warnings(self, readings: Sequence[Reading]) -> list[Notice]:
        return []

    def energy_meter(self) -> EnergyMeter | Unknown:
        return Unknown(reason="this device has no energy counter")

    def joint_energy_meter(self, devices: int) -> EnergyMeter | Unknown:
        """For a server that takes this many like it."""
        return self.energy_meter()

    def cache_bytes(self) -> int:
        """The buffer that measures its bandwidth must be much larger than this."""
        return 0

    def datasheet_ceilings(self, variants: Sequence[Variant]) -> list[Ceiling]:
        return []

    @abstractmethod
    def default_dtype(self) -> str: ...

    @abstractmethod
    def check_compiler(self) -> str:
        """The version of the compiler that torch.compile will call. Raises BadInput if it cannot work."""

    def synchronize(self) -> None:
        """Return once all submitted work is done, where operators return before that."""

    def upload(self, batch: torch.Tensor) -> torch.Tensor:
        """From the host's memory, without waiting for the work that the device has queued."""
        return batch.to(self.device)

    def download(self, result: torch.Tensor) -> Callable[[], torch.Tensor]:
        """Queue a copy to the host. The function waits for that copy, and not for work queued after it."""
        copy = result.to("cpu", copy=True)
        return lambda: copy

    @abstractmethod
    def available_memory(self) -> int:
        """The bytes that this process could still allocate."""

    def release_freed_memory(self) -> None:
        """Make the allocator give back what it holds but no tensor uses."""

    @abstractmethod
    def memory_in_use(self) -> int | None: ...

    def reset_peak_memory(self) -> None:
        """Start counting the peak anew, where the device counts one."""

    @abstractmethod
    def peak_memory(self) -> int | None:
        """The most in use since the last reset, or None if resetting is not possible."""

    def idle_memory(self) -> int | None:
        """What to subtract from the last peak, once the case has freed its own memory."""
        return self.memory_in_use()

    def collect_garbage(self) -> None:
        gc.collect()
        self.release_freed_memory()

    def is_out_of_memory(self, error: BaseException) -> bool:
        signs = (*_HOST_ALLOCATION_FAILURES, *self.allocation_failures)
        return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(sign in str(error) for sign in signs)

    def why_lost(self) -> str | None:
        """If the host has taken the device away, a message with the remedy."""
        return None

    def memory_guard(self) -> AbstractContextManager[None]:
        """Within it, running out of memory raises an exception and harms no other process."""
        return nullcontext()

    def prefers_multiply_and_sum(self, dtype: torch.dtype, rows: int) -> bool:
        """Whether compiled multiply-and-sum loops beat the matrix library for this many rows."""
        return False

    def kernel_instructions(self) -> InstructionSet | None:
        """What genbench's own kernels are built for, if they run here."""
        return None

    def kernel_multiprocessors(self) -> int | None:
        """How many processors genbench's Triton kernels must fill, if they run here."""
        return None

    def why_no_fp8(self) -> str | None:
        """None if it has matrix units for fp8."""
        return "fp8 runs only on an NVIDIA GPU of compute capability 8.9 or later, such as an L4 or an H100"

    def capture(self, step: Callable[[], Output]) -> Callable[[], Output]:
        """Record the step's kernels. Each call of the result runs them again, on the same addresses."""
        raise NotImplementedError

    def share_compiles(self, cases: Sequence[tuple[PlannedCase, "CaseConfig"]]) -> None:
        """Give one artifact to all those of the cases that it can serve."""

    def trace(self, module: torch.nn.Module, example: torch.Tensor, case_config: "CaseConfig", kind: str) -> Traced:
        """Where torch does not run: the case's module, compiled for this input's shape or taken from the cache.

        `kind` names its folder there. Raises Unsupported if it cannot be traced.
        """
        raise NotImplementedError

    def make_resident(self, tensors: list[torch.Tensor]) -> None:
        """Finish any loading that was put off, so that it counts as loading."""


def describe_environment(target: Target, reason: str) -> Environment:
    versions = {"genbench": genbench.__version__, "python": platform.python_version()}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    environment = Environment(
        target=target.name,
        target_reason=reason,
        devices=target.describe(),
        host=host.describe_host() if target.is_local else None,
        instance_type=host.instance_type() if target.is_local else None,
        versions=versions | target.versions(),
        image=os.environ.get("GENBENCH_IMAGE") or None,
        image_id=os.environ.get("GENBENCH_IMAGE_ID") or None,
        git_revision=os.environ.get("GENBENCH_REVISION") or _checkout_revision() or _installed_revision(),
    )
    environment.unknown = {name: why for name, why in _WHY_UNKNOWN.items() if dict(environment)[name] is None}
    if not target.is_local:
        environment.unknown |= dict.fromkeys(("devices", "host", "instance_type"), "an endpoint does not say")
    return environment


def _checkout_revision() -> str | None:
    root = Path(genbench.__file__).parent.parent
    if (root / ".git").exists():
        command = ["git", "-C", str(root), "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
        with suppress(OSError, subprocess.CalledProcessError):
            return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    return None


def _installed_revision() -> str | None:
    """pip records the commit when it installs from a git URL."""
    with suppress(metadata.PackageNotFoundError, KeyError):
        origin = json.loads(metadata.distribution("genbench").read_text("direct_url.json") or "{}")
        return str(origin["vcs_info"]["commit_id"])
    return None

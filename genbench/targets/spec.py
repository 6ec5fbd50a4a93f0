"""What is known of a target with no torch and no device: how it is found, billed and given to a container."""

# ruff: noqa: B027

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from genbench.core.base import Data
from genbench.core.case import Variant
from genbench.core.errors import BadInput
from genbench.core.report import Ceiling, Environment
from genbench.targets import host

if TYPE_CHECKING:
    from genbench.models.info import CaseConfig

Say = Callable[[str], None]

# For a worker of a tensor-parallel case: its rank, the number of ranks, and the file at which they meet.
RANK_VARIABLE = "GENBENCH_RANK"
# After a target's name, in the tag of its serving image.
SERVING_SUFFIX = "-serve"
# By default, a model takes the fewest devices of whose free memory its weights fill no more than this: on genbench's
# engines, and behind a server.
WEIGHTS_SHARE, SERVED_WEIGHTS_SHARE = 0.9, 0.8


class Datasheet(NamedTuple):
    """The peak rates that a device's maker states."""

    bytes_per_s: float
    # By dtype. A dtype that the device has no hardware for is absent.
    flops_per_s: dict[str, float]
    source: str

    def ceilings(self, share: float = 1.0, cores: int | None = None) -> list[Ceiling]:
        ceiling = partial(Ceiling, kind="datasheet", source=self.source, cores=cores)
        return [ceiling(quantity="bytes_per_s", value=share * self.bytes_per_s)] + [
            ceiling(quantity="flops_per_s", value=share * rate, dtype=dtype) for dtype, rate in self.flops_per_s.items()
        ]


def flops(float32: float, half: float) -> dict[str, float]:
    return {"float32": float32, "bfloat16": half, "float16": half}


class Processor(NamedTuple):
    """One GPU, one Neuron chip, or all the CPU cores of a machine."""

    name: str
    memory_bytes: int
    # None where only measuring can tell.
    datasheet: Datasheet | None
    # What --dtype auto is there.
    dtype: str = "bfloat16"
    has_fp8: bool = False
    has_fp4: bool = False
    # Whether bitsandbytes repacks its 4-bit layers there, with scales of half the size.
    repacks_bnb: bool = False


class Instance(NamedTuple):
    """An AWS instance type. `PRICE_SOURCE` says where the figures are from."""

    # For the whole instance, however many of its devices a run uses.
    usd_per_hour: float
    vcpus: int
    memory_gib: int
    processor: Processor
    target: str = "cpu"
    # Whole GPUs or chips.
    accelerators: int = 0


class DeviceUse(Data):
    """How much a case used of what its machine's price covers."""

    used: int
    paid_for: int
    unit: str
    # What else the price covers that the case never touched.
    also_idle: str | None = None

    def __str__(self) -> str:
        return f"{self.used} of {self.paid_for} {self.unit}" + (f", not {self.also_idle}" if self.also_idle else "")


@dataclass(frozen=True)
class Devices:
    """What a container is given."""

    nodes: tuple[str, ...] = ()
    # ("all",), or numbers and UUIDs.
    gpus: tuple[str, ...] = ()


class TargetSpec(ABC):
    # Its `Target`, as "module:class". That imports torch.
    implementation: str
    # The first is the one to compile for on a machine with no device.
    instances: dict[str, Instance]
    # What a machine's price is divided by.
    billing_unit = "accelerator"
    # An allowance for its unpacked image, compiled code and temporary files.
    image_bytes: int
    # Whether a model is compiled before the run for one static shape, and saved again with its weights. Only then do
    # --cores and --sequence-length mean anything.
    compiles_ahead = False
    # What to do if the host has too little memory for that.
    compile_remedy = ""
    # Whether each rank of a tensor-parallel case has a device to itself. If not, it has a share of the one device.
    rank_per_device = False
    # Whether a worker may be a fork of a process that has imported the libraries.
    forks_workers = True
    # What its container's /dev/shm must hold, if Docker's 64 MB will not do.
    shared_memory_bytes: int | None = None
    # The option that shards a model over its devices, and how many shards a device takes.
    shard_option: str | None = None
    shards_per_device = 1
    # Of a device's memory, the most that weights and KV cache can have.
    usable_memory_share = 1.0
    # Its rate in 8-bit arithmetic over that in 16, where that follows from its design.
    eight_bit_speedup: int | None = None
    # The same two for its serving image, which is genbench on top of a server's own.
    serving_image_bytes = 5 * 2**30
    serving_shared_memory_bytes: int | None = None

    @property
    def serving_image_has_engines(self) -> bool:
        """Whether the other workloads run there too. Two releases of a vendor's compiler cannot share an image."""
        return not self.compiles_ahead

    @property
    def server_copies_weights(self) -> bool:
        """Whether they are saved again in a form of the server's own, such as GGUF."""
        return True

    def prepare_imports(self) -> None:
        """Call before importing transformers or accelerate, which load torch_xla wherever it is installed."""
        os.environ["USE_TORCH_XLA"] = "0"

    @abstractmethod
    def device_use(self, variant: Variant, environment: Environment) -> DeviceUse: ...

    def devices_used(self, variant: Variant) -> int:
        """In whole billing units."""
        return 1

    def devices_paid_for(self, environment: Environment) -> int | None:
        """The billing units that the machine's price covers, or None if a case bears all of it."""
        return environment.price.accelerators if environment.price else None

    def default_devices(self, instance_type: str | None) -> int:
        """How many a pod asks for."""
        return 0

    def processors_of(self, environment: Environment) -> list[Processor]:
        """Those of a report's machine."""
        return []

    def local_processors(self) -> list[Processor]:
        """Those of this machine, as far as they show with no torch. Raises BadInput if that cannot be told."""
        return []

    def shard_counts(self, config: dict[str, Any], processor: Processor, devices: int) -> list[int]:
        """The numbers of shards, rising, that so many devices can split a model into."""
        return [1]

    def default_shards(self, config: dict[str, Any], counts: list[int], devices_needed: float) -> int:
        """The one of those that a run takes, given how many devices' memory it is to have."""
        return next((count for count in counts if devices_needed <= count), counts[-1])

    def why_unable(self, config: dict[str, Any], quantization: str, length: int) -> str | None:
        """If genbench's own engines there cannot run such a model, for rows of that many tokens."""
        return None

    def compile_memory(self, weights_bytes: int) -> int:
        """The least host memory that compiling ahead is likely to take."""
        return 0

    def announce_compiles(self, case_configs: Iterable["CaseConfig"], say: Say, warn: Say) -> None:
        """Say what compiling ahead will take. Raises BadInput if the cache cannot hold it."""

    def compile(self, case_config: "CaseConfig", scratch: Path, say: Say) -> float:
        """In a worker, which needs no device: build the case's artifact, and return the seconds that compiling took."""
        raise NotImplementedError


class AcceleratorSpec(TargetSpec):
    noun: str
    # Its nodes in /dev are this and a number.
    node_prefix: str
    # The PCI vendor, a file of the device's in sysfs, and how that file may begin.
    pci_id: tuple[str, str, tuple[str, ...]]
    driver_remedy: str
    # The variables with which a user picks among all the host's devices.
    selectors: tuple[str, ...]
    # What --devices takes: a pattern, and the same in words.
    device_names: tuple[str, str]
    # Its device plugin's name for both its resource and its nodes' taint.
    kube_resource: str
    # Where its nodes are passed one by one: a folder that lists the host's, even in a container that was given none.
    sysfs_folder: str | None = None
    # Importing a library may start the driver, which a fork cannot use.
    forks_workers = False
    # Both run vLLM, whose images take 20 to 30 GB, and whose processes talk through shared memory.
    serving_image_bytes = 40 * 2**30
    serving_shared_memory_bytes = 8 * 2**30

    @property
    def server_copies_weights(self) -> bool:
        return self.compiles_ahead

    @abstractmethod
    def detect(self) -> tuple[bool, str]:
        """Whether the device shows and its software is installed, and what was seen. It may import torch."""

    def nodes(self) -> list[Path]:
        """One for each device. In a container, only those that were passed in."""
        nodes = (host.ROOT / "dev").glob(f"{self.node_prefix}*")
        numbered = (node for node in nodes if re.fullmatch(rf"{self.node_prefix}[0-9]+", node.name))
        return sorted(numbered, key=node_number)

    def is_present(self) -> bool:
        """True with no driver too, and in a container that was given no device."""
        vendor, file, prefixes = self.pci_id
        return bool(self.nodes()) or any(
            host.read_system_file(device / "vendor") == vendor
            and host.read_system_file(device / file).startswith(prefixes)
            for device in (host.ROOT / "sys/bus/pci/devices").glob("*")
        )

    def has_driver(self) -> bool:
        return bool(self.nodes())

    def select(self, names: list[str]) -> Devices:
        """Those that --devices named, or all for none."""
        pattern, wanted = self.device_names
        for name in names:
            if not re.fullmatch(pattern, name):
                raise BadInput(f"--devices: '{name}' names no device. Give {wanted}.")
        return self._devices(names)

    @abstractmethod
    def _devices(self, names: list[str]) -> Devices: ...

    def devices_listed(self, listing: str) -> str:
        """A value for --devices, from an `ls` of `sysfs_folder`. Raises BadInput if it shows none."""
        raise NotImplementedError

    def default_devices(self, instance_type: str | None) -> int:
        return 1

    def instance_to_compile_for(self, requested: str | None) -> str | None:
        """None for this machine's own devices."""
        return requested or (None if self.nodes() else next(iter(self.instances)))

    def devices_in(self, instance_type: str | None) -> int | None:
        """How many an instance of that type has, if it is one of this target's."""
        return self.instances[instance_type].accelerators if instance_type in self.instances else None


def heads_of(config: dict[str, Any]) -> tuple[int, int]:
    """A model's query heads and KV heads."""
    heads = config.get("num_attention_heads") or 1
    return heads, config.get("num_key_value_heads") or heads


def splits_evenly(config: dict[str, Any], shards: int) -> bool:
    """Whether each shard gets as many query heads as the next, and whole KV heads."""
    heads, kv_heads = heads_of(config)
    return heads % shards == 0 and (kv_heads % shards == 0 or shards % kv_heads == 0)


def node_number(node: Path) -> int:
    return int(re.sub(r"\D", "", node.name))

"""The host's CPU as the device under test."""

import ctypes
import os
import resource
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import torch

from genbench.core.observed import Observed
from genbench.core.report import Device
from genbench.core.statistics import Unknown
from genbench.targets import host
from genbench.targets.base import Target
from genbench.targets.cpu.spec import NATIVE_BFLOAT16
from genbench.targets.host import EnergyMeter, InstructionSet, read_system_file

# The kernel and the allocator need some of what looks free.
_GUARDED_SHARE = 0.9
# All that oneDNN says when a limit refuses it the memory for its generated code.
_NO_PRIMITIVE = "could not create a primitive"


class CpuTarget(Target):
    name = "cpu"
    device = torch.device("cpu")
    engines = ("compiled", "eager", "generate")
    memory_source = "resident set of the worker process"
    computes_on_threads = True

    def __init__(self) -> None:
        self._peak_was_reset = False
        self._mapped_bytes = 0

    def describe(self) -> list[Device]:
        machine = host.describe_host()
        # A hypervisor often gives several generations one name.
        family, model = host.read_proc_field("cpuinfo", "cpu family"), host.read_proc_field("cpuinfo", "model")
        return [
            Device(
                name=machine.cpu,
                memory_bytes=min(machine.memory_bytes, machine.memory_limit_bytes or machine.memory_bytes),
                details={
                    **({"model": f"family {family}, model {model}"} if family and model else {}),
                    "instruction_set": torch.backends.cpu.get_cpu_capability(),
                    "native_bfloat16": self.default_dtype() == "bfloat16",
                },
            )
        ]

    def observed(self) -> Observed:
        if self.ranks.size == 1:
            return {}
        cpus = "CPUs " + ",".join(map(str, sorted(host.allowed_cpus())))
        return {"interconnect": "gloo over loopback", "rank_devices": [*self.ranks.exchange(cpus)]}

    def energy_meter(self) -> EnergyMeter | Unknown:
        # AMD's counters have this name too. The cores' zones are inside the packages', and `psys` is around them.
        folders = sorted((host.ROOT / "sys/class/powercap").glob("intel-rapl:*"))
        kinds = {folder: read_system_file(folder / "name").partition("-")[0] for folder in folders}
        if "package" not in kinds.values():
            return Unknown(reason="this machine shows no RAPL counter, as is usual in a virtual machine or a container")
        try:
            zones = [_RaplZone(folder) for folder, kind in kinds.items() if kind in ("package", "dram")]
        except (OSError, ValueError):
            return Unknown(reason="RAPL's counters are not readable. Run as root, outside a container")
        parts = "CPU packages and their memory" if "dram" in kinds.values() else "CPU packages"
        return EnergyMeter(f"RAPL, for the whole {parts}", lambda: sum(zone.joules() for zone in zones))

    def cache_bytes(self) -> int:
        """All the caches that the allowed CPUs reach, each counted once; 0 where the kernel lists none."""
        sizes = {}
        for cpu in host.allowed_cpus():
            for folder in Path(f"/sys/devices/system/cpu/cpu{cpu}/cache").glob("index*"):
                if (size := read_system_file(folder / "size").removesuffix("K")).isdigit():
                    sizes[folder.name, read_system_file(folder / "shared_cpu_list")] = int(size) * 1024
        return sum(sizes.values())

    def default_dtype(self) -> str:
        return "bfloat16" if host.cpu_features() & NATIVE_BFLOAT16 else "float32"

    def check_compiler(self) -> str:
        return host.check_cxx_compiler()

    def release_freed_memory(self) -> None:
        with suppress(AttributeError):  # Only glibc has it, and only glibc holds on to so much.
            ctypes.CDLL(None).malloc_trim(0)

    def available_memory(self) -> int:
        self.collect_garbage()
        return host.available_host_memory() // self.ranks.size

    def memory_in_use(self) -> int:
        self.collect_garbage()
        return self._less_shared(self._resident())

    def reset_peak_memory(self) -> None:
        self.collect_garbage()
        self._peak_was_reset = False
        self._mapped_bytes = _status_bytes("RssFile") or 0
        with suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")
            self._peak_was_reset = True

    def peak_memory(self) -> int | None:
        peak = _status_bytes("VmHWM") if self._peak_was_reset else None
        return peak and self._less_shared(max(peak, self._resident()))

    def idle_memory(self) -> int:
        # Checking the output maps library code that the peak did not hold.
        self.collect_garbage()
        return self._less_shared(_unmapped_bytes() + self._mapped_bytes)

    def is_out_of_memory(self, error: BaseException) -> bool:
        limits = {resource.getrlimit(each)[0] for each in (resource.RLIMIT_DATA, resource.RLIMIT_AS)}
        return super().is_out_of_memory(error) or (str(error) == _NO_PRIMITIVE and limits != {resource.RLIM_INFINITY})

    @contextmanager
    def memory_guard(self) -> Iterator[None]:
        # Linux promises more memory than it has, and then swaps or kills. A data limit makes it refuse instead.
        room = int(self.available_memory() * _GUARDED_SHARE)
        soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
        if (in_use := _status_bytes("VmData")) is not None:
            limit = in_use + room if soft == resource.RLIM_INFINITY else min(soft, in_use + room)
            resource.setrlimit(resource.RLIMIT_DATA, (limit, hard))
        try:
            yield
        except RuntimeError as error:
            if self.is_out_of_memory(error) and str(error) == _NO_PRIMITIVE:
                raise MemoryError(_NO_PRIMITIVE) from error
            raise
        finally:
            resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))

    def prefers_multiply_and_sum(self, dtype: torch.dtype, rows: int) -> bool:
        # The library's matrix-vector multiplication can fall far short of the memory's speed.
        return dtype in (torch.float32, torch.bfloat16) and rows == 1

    def kernel_instructions(self) -> InstructionSet | None:
        # On Arm, torch's lowest level is also that of any CPU without SVE, so only the variable shows the wish.
        if os.environ.get("ATEN_CPU_CAPABILITY") == "default":
            return None
        return host.best_instruction_set(torch.backends.cpu.get_cpu_capability(), host.cpu_features())

    def make_resident(self, tensors: list[torch.Tensor]) -> None:
        # Weights may be mapped from their file, and are then read only when first used.
        for tensor in tensors:
            pages = torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
            pages[:: resource.getpagesize()].sum()

    def _less_shared(self, resident: int) -> int:
        """All ranks map the same libraries, and their figures are summed, so only the first counts those."""
        return resident - (self._mapped_bytes if self.ranks.rank else 0)

    def _resident(self) -> int:
        """Pages mapped from files stay counted once the kernel evicts them, or that would pass for memory freed."""
        self._mapped_bytes = max(self._mapped_bytes, _status_bytes("RssFile") or 0)
        return _unmapped_bytes() + self._mapped_bytes


def _unmapped_bytes() -> int:
    return psutil.Process().memory_info().rss - (_status_bytes("RssFile") or 0)


def _status_bytes(field: str) -> int | None:
    kilobytes = host.read_proc_field("self/status", field).removesuffix("kB")
    return int(kilobytes) * 1024 if kilobytes else None


class _RaplZone:
    """One of RAPL's counters. It wraps, but far more slowly than it is read."""

    def __init__(self, folder: Path) -> None:
        self._file = folder / "energy_uj"
        self._range = int((folder / "max_energy_range_uj").read_text()) + 1
        self._last, self._total = int(self._file.read_text()), 0

    def joules(self) -> float:
        now = int(self._file.read_text())
        self._last, self._total = now, self._total + (now - self._last) % self._range
        return self._total / 1e6

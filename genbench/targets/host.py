"""The machine around the device: its CPU, memory, limits, load and compilers. Works without torch.

Reading a report imports this through the specs, so the slower imports stand where they are used.
"""

import os
import platform
import sys
import sysconfig
import tempfile
import time
from collections.abc import Callable, Collection, Iterator
from functools import partial
from itertools import count
from pathlib import Path
from typing import NamedTuple

from genbench.core.base import grouped
from genbench.core.case import HostLoad
from genbench.core.errors import BadInput
from genbench.core.report import Host
from genbench.core.statistics import Unknown

# Tests put a made-up machine here.
ROOT = Path("/")
CPU_INSTEAD = "To measure the CPU instead, add --target cpu."
WITHOUT_COMPILING = "or run without compiling: --engine generate,eager."
_DISK_FAULTS = ("No space left on device", "Disk quota exceeded", "Read-only file system")
_HOST_FAULTS = (
    *_DISK_FAULTS,
    "Permission denied",
    "Killed signal",
    "[Errno ",
    "out of memory",
    "virtual memory exhausted",
)
# The kernel counts in steps of 10 ms.
_SHORTEST_WINDOW_S = 1.0
# cgroup v1 writes "no limit" as a number near 2**63.
_UNLIMITED_BYTES = 2**60


def read_system_file(path: Path) -> str:
    """The file's text, or nothing where this system lacks it."""
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def read_proc_field(file: str, *keys: str) -> str:
    """From a file of "key: value" lines in /proc, the first value that has one of these keys."""
    for line in read_system_file(Path("/proc", file)).splitlines():
        key, _, value = line.partition(":")
        if key.strip() in keys:
            return value.strip()
    return ""


_cpuinfo = partial(read_proc_field, "cpuinfo")


def _counters(path: Path) -> dict[str, int]:
    pairs = (line.split() for line in read_system_file(path).splitlines())
    return {pair[0]: int(pair[1]) for pair in pairs if len(pair) == 2}


class Cgroup:
    """This process's control group, in v1 or v2."""

    def cpu_limit(self) -> float | None:
        quotas = []
        for folder in self._folders("cpu"):
            quota, _, period = read_system_file(folder / "cpu.max").partition(" ")
            quota = quota or read_system_file(folder / "cpu.cfs_quota_us")
            period = period or read_system_file(folder / "cpu.cfs_period_us")
            if quota.isdigit() and period.isdigit():
                quotas.append(int(quota) / int(period))
        return min(quotas, default=None)

    def periods(self) -> tuple[int, int] | None:
        """How many of the CPU quota's periods have passed, and in how many it ran out."""
        for folder in self._folders("cpu"):
            stat = _counters(folder / "cpu.stat")
            if stat.get("nr_periods"):
                return stat["nr_periods"], stat.get("nr_throttled", 0)
        return None

    def memory_limit(self) -> int | None:
        return min((limit for _, limit in self._memory_limits()), default=None)

    def memory_headroom(self) -> int | None:
        """What is left under the tightest limit. File cache counts as free unless a process maps it."""
        headrooms = []
        for folder, limit in self._memory_limits():
            used = read_system_file(folder / "memory.current") or read_system_file(folder / "memory.usage_in_bytes")
            stat = _counters(folder / "memory.stat")
            cache = sum(stat.get(f"total_{name}", stat.get(name, 0)) for name in ("active_file", "inactive_file"))
            mapped = stat.get("total_mapped_file", stat.get("file_mapped", 0))
            headrooms.append(max(0, limit - int(used or 0) + max(0, cache - mapped)))
        return min(headrooms, default=None)

    def oom_kills(self) -> int | None:
        """How many of this group's processes the kernel has killed for memory."""
        for folder in self._folders("memory"):
            for name in ("memory.events", "memory.oom_control"):
                if (kills := _counters(folder / name).get("oom_kill")) is not None:
                    return kills
        return None

    def _memory_limits(self) -> Iterator[tuple[Path, int]]:
        for folder in self._folders("memory"):
            limit = read_system_file(folder / "memory.max") or read_system_file(folder / "memory.limit_in_bytes")
            if limit.isdigit() and int(limit) < _UNLIMITED_BYTES:
                yield folder, int(limit)

    def _folders(self, controller: str) -> list[Path]:
        """The group's folder, then its ancestors, whose limits bind too."""
        groups: dict[str, str] = {}
        for line in read_system_file(ROOT / "proc/self/cgroup").splitlines():
            _, controllers, path = line.split(":", 2)
            groups |= dict.fromkeys(controllers.split(","), path)
        in_v1 = controller in groups
        mount = ROOT / "sys/fs/cgroup" / (controller if in_v1 else "")
        group = Path(groups.get(controller if in_v1 else "", "/").lstrip("/"))
        # A container may see its own group at the mount's root, under the host's name for it.
        return [mount / path for path in (group, *group.parents) if (mount / path).is_dir()]


def cpu_name() -> str:
    if part := _cpuinfo("CPU part"):  # Arm lists codes, not a name.
        return f"{platform.machine()} (implementer {_cpuinfo('CPU implementer')}, part {part})"
    return _cpuinfo("model name") or platform.processor() or platform.machine()


def cpu_features() -> set[str]:
    return set(_cpuinfo("flags", "Features").split())


def allowed_cpus() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def _cores(cpus: Collection[int]) -> list[list[int]]:
    """The hyperthreads of each physical core, with the cores of one NUMA node together."""
    by_node = sorted(cpus, key=lambda cpu: (_node(cpu), cpu))
    return grouped(by_node, lambda cpu: read_system_file(_cpu_folder(cpu) / "topology/thread_siblings_list") or cpu)


def _cpu_folder(cpu: int) -> Path:
    return ROOT / f"sys/devices/system/cpu/cpu{cpu}"


def _node(cpu: int) -> str:
    return "".join(each.name for each in _cpu_folder(cpu).glob("node[0-9]*"))


def numa_nodes() -> int:
    """Those that the allowed CPUs are on."""
    return len(set(map(_node, allowed_cpus())))


def cpu_shares(count: int) -> list[set[int]]:
    """The allowed CPUs in that many parts of whole cores. Memory is placed near the core that first writes it.

    With too few cores, every part has them all.
    """
    allowed = allowed_cpus()
    if len(cores := _cores(allowed)) < count:
        return [allowed] * count
    parts = (cores[len(cores) * at // count : len(cores) * (at + 1) // count] for at in range(count))
    return [{cpu for core in part for cpu in core} for part in parts]


def describe_host() -> Host:
    import psutil

    cgroup, allowed = Cgroup(), allowed_cpus()
    return Host(
        cpu=cpu_name(),
        architecture=platform.machine(),
        system=f"{platform.system()} {platform.release()}",
        logical_cpus=os.cpu_count() or 1,
        allowed_cpus=len(allowed),
        allowed_cores=len(_cores(allowed)),
        cpu_limit=cgroup.cpu_limit(),
        memory_bytes=psutil.virtual_memory().total,
        memory_limit_bytes=cgroup.memory_limit(),
    )


def default_threads(host: Host) -> int:
    """One for each physical core, within the quota. Rounding the quota up would get the threads throttled."""
    return max(1, min(host.allowed_cores, int(host.cpu_limit or host.allowed_cores)))


def available_host_memory() -> int:
    import psutil

    available = psutil.virtual_memory().available
    headroom = Cgroup().memory_headroom()
    return available if headroom is None else min(available, headroom)


def instance_type() -> str | None:
    """From the firmware's tables, never from a metadata service."""
    dmi = ROOT / "sys/devices/virtual/dmi/id"
    if read_system_file(dmi / "sys_vendor") == "Amazon EC2":
        return read_system_file(dmi / "product_name") or None
    return None


class _Counts(NamedTuple):
    now_s: float
    own_s: float
    busy_s: float
    stolen_s: float
    periods: tuple[int, int] | None
    thermal: int | None


class LoadWatch:
    """Measures what other processes took of the allowed CPUs, from its creation until `result`."""

    def __init__(
        self,
        clock: Callable[[], float] = time.perf_counter,
        own_clock: Callable[[], float] = time.process_time,
        cpus: Collection[int] = (),
    ) -> None:
        self._clocks = clock, own_clock
        self._cpus = cpus or allowed_cpus()
        self._start = self._count()

    def result(self) -> HostLoad | Unknown:
        start, end = self._start, self._count()
        if start is None or end is None:
            return Unknown(reason="this system has no /proc/stat")
        if (window := end.now_s - start.now_s) < _SHORTEST_WINDOW_S:
            return Unknown(reason=f"the timed iterations took under {_SHORTEST_WINDOW_S:g} s in all")
        share = None
        if start.periods and end.periods:
            share = (end.periods[1] - start.periods[1]) / max(1, end.periods[0] - start.periods[0])
        return HostLoad(
            window_s=window,
            allowed_cpus=len(self._cpus),
            other_cpus=max(0, (end.busy_s - start.busy_s) - (end.own_s - start.own_s)) / window,
            stolen_cpus=max(0, end.stolen_s - start.stolen_s) / window,
            quota_throttled_share=share,
            thermal_throttles=None if start.thermal is None or end.thermal is None else end.thermal - start.thermal,
        )

    def _count(self) -> _Counts | None:
        import psutil

        if not (ROOT / "proc/stat").exists():
            return None
        cpus = ROOT / "sys/devices/system/cpu"
        # psutil lists those that are online, without their numbers.
        online = (cpu for cpu in count() if read_system_file(cpus / f"cpu{cpu}/online") != "0")
        times = [each for each, cpu in zip(psutil.cpu_times(percpu=True), online, strict=False) if cpu in self._cpus]
        if not times:
            return None
        now, own = (clock() for clock in self._clocks)
        # A guest's time is in `user` already.
        busy = sum(each.user + each.nice + each.system + each.irq + each.softirq for each in times)
        files = (file for cpu in self._cpus for file in cpus.glob(f"cpu{cpu}/thermal_throttle/*_throttle_count"))
        events = [read_system_file(file) for file in files]
        thermal = sum(int(each) for each in events if each.isdigit()) if events else None
        return _Counts(now, own, busy, sum(each.steal for each in times), Cgroup().periods(), thermal)


class EnergyMeter(NamedTuple):
    source: str
    # Joules since some fixed moment.
    read: Callable[[], float]


class InstructionSet(NamedTuple):
    name: str
    # 32-bit values in a vector.
    lanes: int
    # As /proc/cpuinfo names them.
    features: tuple[str, ...]
    # For Arm, whose compilers take one flag for all.
    march: str | None = None

    @property
    def compiler_flags(self) -> list[str]:
        if self.march:
            return [f"-march={self.march}"]
        return [f"-m{feature.replace('_', '')}" for feature in self.features]


AVX2 = InstructionSet("AVX2", 8, ("avx2", "fma", "f16c"))
VNNI = InstructionSet(
    "AVX-512 VNNI", 16, (*AVX2.features, "avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512_vnni")
)
BF16 = InstructionSet("AVX-512 VNNI BF16", 16, (*VNNI.features, "avx512_bf16"))
NEON = InstructionSet("NEON dot product", 4, ("asimd", "asimddp"), "armv8.2-a+dotprod")
I8MM = InstructionSet("NEON i8mm", 4, (*NEON.features, "i8mm"), "armv8.2-a+dotprod+i8mm")
# The best is first.
INSTRUCTION_SETS = (BF16, VNNI, AVX2, I8MM, NEON)
# By torch's own level, which ATEN_CPU_CAPABILITY can lower. On Arm every level has NEON.
_ALLOWED = {"AVX512": (BF16, VNNI, AVX2), "AVX2": (AVX2,)}


def best_instruction_set(torch_capability: str, features: Collection[str]) -> InstructionSet | None:
    allowed = _ALLOWED.get(torch_capability, (I8MM, NEON))
    return next((each for each in allowed if all(feature in features for feature in each.features)), None)


def is_host_fault(message: str) -> bool:
    """Such a failure says nothing of whether the code can compile, so it must not lead to a slower path."""
    return any(sign in message for sign in _HOST_FAULTS)


def disk_fault(message: str) -> str | None:
    """The system's words for a disk that takes no more, if the message holds them. A compiler has no errno."""
    return next((sign for sign in _DISK_FAULTS if sign in message), None)


def cxx_compiler() -> str:
    return os.environ.get("CXX", "clang++" if sys.platform == "darwin" else "g++")


def check_cxx_compiler() -> str:
    """Its version. Raises BadInput if it cannot work."""
    import subprocess

    compiler = cxx_compiler()
    try:
        with tempfile.TemporaryDirectory() as folder:
            command = [compiler, "-x", "c++", "-c", "-", "-o", f"{folder}/probe.o"]
            subprocess.run(command, input=b"int main() {}", capture_output=True, check=True)
            Path(folder, "probe.o").stat()
        version = subprocess.run([compiler, "--version"], capture_output=True, text=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError) as error:
        if fault := disk_fault(f"{error} {getattr(error, 'stderr', '')}"):
            raise BadInput(
                f"{compiler} cannot write its temporary files ({fault}). "
                f"Free some disk, or point TMPDIR at another folder, {WITHOUT_COMPILING}"
            ) from None
        raise BadInput(
            f"the compiled engine needs a C++ compiler, and {compiler} does not work. "
            f"Install g++, or set CXX to a compiler, {WITHOUT_COMPILING}"
        ) from None
    if not (Path(sysconfig.get_path("include")) / "Python.h").exists():
        raise BadInput(f"the compiled engine needs Python's headers. Install python3-dev, {WITHOUT_COMPILING}")
    return version.partition("\n")[0]

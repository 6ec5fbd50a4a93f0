"""What NVIDIA's management library says of one card. Any query may be refused: that gives null, with the reason."""

import errno
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import pynvml

from genbench.report.schema import Notice, Reading, Unknown
from genbench.spec.base import format_bytes
from genbench.targets import presence
from genbench.targets.energy import EnergyMeter

LOST_ACCESS = (
    'access to the GPU is lost ("Failed to initialize NVML: Unknown Error"), as happens to a container when its host '
    "runs `systemctl daemon-reload`. Start a new container, and `genbench resume` any report there. To prevent it, "
    "pass the GPU through CDI (`--device nvidia.com/gpu=all`), or give Docker the cgroupfs cgroup driver; on "
    "Kubernetes, set compatWithCPUManager=true in NVIDIA's device plugin."
)
# The bits of nvmlClocksEventReasons that hold a busy card back. Idling and fixed clocks are not throttling.
_THROTTLES = {
    0x04: "power cap",
    0x08: "hardware slowdown",
    0x10: "sync boost",
    0x20: "thermal slowdown",
    0x40: "hardware thermal slowdown",
    0x80: "power brake",
}
# A desktop or the driver itself takes less than this.
_FOREIGN_BYTES = 2**30
# A generous allowance for what CUDA holds outside torch's allocator.
_CONTEXT_BYTES = 2 * 2**30


class _Unavailable(Exception):
    pass


def card_count() -> int:
    try:
        pynvml.nvmlInit()
        return int(pynvml.nvmlDeviceGetCount())
    except pynvml.NVMLError:
        return 0


def driver_version() -> str | None:
    try:
        pynvml.nvmlInit()
        return str(pynvml.nvmlSystemGetDriverVersion())
    except pynvml.NVMLError:
        return None


def has_lost_access() -> bool:
    """NVML fails to start with "Unknown Error". Where it has started already, only the kernel's refusal shows."""
    try:
        pynvml.nvmlInit()
        os.close(os.open(presence.ROOT / "dev/nvidiactl", os.O_RDONLY))
    except pynvml.NVMLError as error:
        return bool(error.value == pynvml.NVML_ERROR_UNKNOWN)
    except OSError as error:
        # The device cgroup's answer. A file mode's is EACCES.
        return error.errno == errno.EPERM
    return False


class Card:
    """Found by UUID, never by index: NVML numbers all cards, and CUDA only the visible ones, in another order."""

    def __init__(self, uuid: str) -> None:
        self._problem = ""
        # A MIG slice has its own memory and processes, and its whole card's clocks and power.
        self._slice: Any = None
        self._whole: Any = None
        try:
            pynvml.nvmlInit()
            self._slice = self._whole = _handle(uuid)
            with suppress(pynvml.NVMLError):  # Cards and drivers with no MIG refuse the question.
                if pynvml.nvmlDeviceIsMigDeviceHandle(self._slice):
                    self._whole = pynvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(self._slice)
        except pynvml.NVMLError as error:
            self._problem = f"NVML does not find the card ({error})"

    def describe(self) -> Reading:
        card = self._whole
        return self._ask(
            driver=pynvml.nvmlSystemGetDriverVersion,
            cards=pynvml.nvmlDeviceGetCount,
            mig_slice=lambda: self._slice is not card,
            max_sm_clock_hz=lambda: pynvml.nvmlDeviceGetMaxClockInfo(card, pynvml.NVML_CLOCK_SM) * 10**6,
            max_memory_clock_hz=lambda: pynvml.nvmlDeviceGetMaxClockInfo(card, pynvml.NVML_CLOCK_MEM) * 10**6,
            power_limit_w=lambda: pynvml.nvmlDeviceGetEnforcedPowerLimit(card) / 1000,
            default_power_limit_w=lambda: pynvml.nvmlDeviceGetPowerManagementDefaultLimit(card) / 1000,
        )

    def read(self) -> Reading:
        card = self._whole
        return self._ask(
            # The first version of this query counts what the driver reserves as used.
            device_memory_bytes=lambda: pynvml.nvmlDeviceGetMemoryInfo(self._slice, pynvml.nvmlMemory_v2).used,
            process_memory_bytes=self._own_memory,
            other_processes=lambda: len(self._processes()) - 1,
            sm_clock_hz=lambda: pynvml.nvmlDeviceGetClockInfo(card, pynvml.NVML_CLOCK_SM) * 10**6,
            memory_clock_hz=lambda: pynvml.nvmlDeviceGetClockInfo(card, pynvml.NVML_CLOCK_MEM) * 10**6,
            temperature_c=lambda: pynvml.nvmlDeviceGetTemperature(card, pynvml.NVML_TEMPERATURE_GPU),
            throttled_by=self._throttles,
        )

    def energy_meter(self) -> EnergyMeter | Unknown:
        def joules() -> float:
            return float(pynvml.nvmlDeviceGetTotalEnergyConsumption(self._whole)) / 1000

        if self._slice is not self._whole:
            return Unknown(reason="NVML counts the whole card's energy, and this is a MIG slice of it")
        refusal = self._ask(energy=joules).unknown.get("energy")
        return Unknown(reason=refusal) if refusal else EnergyMeter("NVML, for the card without its host", joules)

    def _ask(self, **queries: Callable[[], Any]) -> Reading:
        reading = Reading(values=dict.fromkeys(queries), unknown={})
        for name, query in queries.items():
            try:
                if self._problem:
                    raise _Unavailable(self._problem)
                reading.values[name] = query()
            except pynvml.NVMLError as error:
                reading.unknown[name] = f"NVML answers: {error}"
            except _Unavailable as reason:
                reading.unknown[name] = str(reason)
        return reading

    def _processes(self) -> dict[int, int | None]:
        """This process holds a context on the card, so it is one of them, if under another number."""
        listed = pynvml.nvmlDeviceGetComputeRunningProcesses(self._slice)
        if not listed:
            raise _Unavailable("NVML lists no process, not even this one")
        return {process.pid: process.usedGpuMemory for process in listed}

    def _own_memory(self) -> int:
        processes = self._processes()
        if os.getpid() not in processes:
            raise _Unavailable("NVML lists processes by the host's numbers, which differ from the container's")
        if (used := processes[os.getpid()]) is None:
            raise _Unavailable("this driver counts no memory by process")
        return used

    def _throttles(self) -> list[str]:
        # The older name of the query, which every driver has.
        bits = pynvml.nvmlDeviceGetCurrentClocksThrottleReasons(self._whole)
        return [name for bit, name in _THROTTLES.items() if bits & bit]


def warnings_from(readings: Sequence[Reading]) -> list[Notice]:
    values: list[dict[str, Any]] = [reading.values for reading in readings]
    warnings = []
    if causes := sorted({cause for each in values for cause in each["throttled_by"] or ()}):
        remedy = "That is normal at full load on some cards. If not on yours, check its cooling and power limit."
        warnings.append(Notice(code="throttled", message=f"the card was throttled: {', '.join(causes)}", remedy=remedy))
    if any(each["other_processes"] or _foreign_bytes(each) > _FOREIGN_BYTES for each in values):
        message = f"another process computes on the card, or holds over {format_bytes(_FOREIGN_BYTES)} of it"
        remedy = "Stop it, or pick a free card with CUDA_VISIBLE_DEVICES."
        warnings.append(Notice(code="shared_device", message=message, remedy=remedy))
    return warnings


def _foreign_bytes(values: dict[str, Any]) -> int:
    """A driver may hide the processes of other containers, but not their memory."""
    own = values["process_memory_bytes"] or values["allocator_reserved_bytes"] + _CONTEXT_BYTES
    return int((values["device_memory_bytes"] or 0) - own)


def _handle(uuid: str) -> Any:
    """CUDA gives the bare UUID, and for a MIG slice some releases give that of its whole card."""
    first_visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").partition(",")[0].strip()
    for name in (first_visible, f"MIG-{uuid}"):
        if name.startswith("MIG-"):
            with suppress(pynvml.NVMLError):
                return pynvml.nvmlDeviceGetHandleByUUID(name)
    return pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}")

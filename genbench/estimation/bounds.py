"""The roofline: what some work needs of a model, over what some devices can deliver.

Each time is the larger of bytes over bandwidth and FLOPs over the peak rate. Communication, launches and all else
take no time here, so that no engine can do better.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from genbench.estimation.configs import Model
from genbench.estimation.machines import Machine
from genbench.models.architecture import Storage
from genbench.models.info import QUANTIZATIONS, Library, library_of
from genbench.targets.spec import heads_of

# bitsandbytes' scale for a block: float32, a byte and a share of a float32 if it is quantized too, or repacked.
_SCALE_BYTES, _DOUBLE_QUANTIZED_SCALE_BYTES, _REPACKED_SCALE_BYTES = 4, 1 + 4 / 256, 2


class Needs(NamedTuple):
    """Of one model in one storage, for rows of one length."""

    weights_bytes: int
    kv_bytes_per_token: int
    # A row's cache, at its last token and on average over its steps.
    kv_bytes: int
    mean_kv_bytes: float
    # What a pass reads whatever its rows, and what each row adds to a decode step. All rows may choose the same
    # experts, so only one token's are certain.
    pass_bytes: int
    row_step_bytes: float
    # Of one row.
    prefill_flops: int
    step_flops: float
    steps: int

    @classmethod
    def of(cls, model: Model, storage: Storage, prompt: int, new: int) -> "Needs":
        architecture, steps = model.architecture, new - 1
        traffic = architecture.traffic(storage)
        mean_kv_bytes = traffic.decode_kv_bytes(prompt, new) / max(1, steps)
        return cls(
            weights_bytes=architecture.weights_bytes(storage),
            kv_bytes_per_token=architecture.kv_bytes_per_token(storage),
            kv_bytes=traffic.kv_bytes(prompt + new),
            mean_kv_bytes=mean_kv_bytes,
            pass_bytes=traffic.weight_bytes,
            row_step_bytes=traffic.lookup_bytes + mean_kv_bytes,
            prefill_flops=traffic.prefill_flops(prompt),
            step_flops=traffic.decode_flops(prompt, new) / max(1, steps),
            steps=steps,
        )


def storage_on(machine: Machine, model: Model, dtype: str, quantization: str, *, is_served: bool = False) -> Storage:
    processor = machine.processor
    scale_bytes = _DOUBLE_QUANTIZED_SCALE_BYTES if model.is_double_quantized else _SCALE_BYTES
    scale_bytes = _REPACKED_SCALE_BYTES if processor.repacks_bnb else scale_bytes
    dtype = processor.dtype if dtype == "auto" else dtype
    held_as = "none"
    if model.format and not is_served:
        held_as = model.format.held_as(processor.has_fp8 and dtype == "bfloat16", model.architecture.has_experts)
    return Storage(dtype, quantization, scale_bytes, is_served, model.format, held_as)


def why_unable(machine: Machine, model: Model, storage: Storage, length: int, *, is_served: bool) -> str | None:
    """If the run would call such a case unsupported there. A server has architectures of its own."""
    why = machine.spec.why_unable(model.architecture.config, storage.quantization, length)
    if why and not (is_served and storage.quantization == "none"):
        return why
    is_bnb = library_of(storage.quantization) is Library.BITSANDBYTES
    if is_bnb and model.architecture.family == "falcon" and model.has_weights and not model.stored:
        return "bitsandbytes takes none of a Falcon checkpoint's layers"
    if storage.quantization == "fp8" and not machine.processor.has_fp8:
        return "fp8 needs an NVIDIA GPU from Ada on"
    if storage.quantization == "fp8" and storage.dtype != "bfloat16":
        return "fp8 runs only with bfloat16"
    return None


def shard_counts(machine: Machine, model: Model, quantization: str, *, is_served: bool) -> list[int]:
    """A server shards any architecture, and genbench's own engines only some."""
    is_own = machine.spec.rank_per_device and not is_served
    is_sharded = model.architecture.is_sharded and library_of(quantization) is not Library.BITSANDBYTES
    if is_own and (model.format or not is_sharded):
        return [1]
    return machine.spec.shard_counts(model.architecture.config, machine.processor, machine.devices)


def peak_flops(machine: Machine, storage: Storage) -> float | None:
    """Of one device, in the fastest arithmetic that the storage may use. None if that rate is not known."""
    if not (sheet := machine.processor.datasheet):
        return None
    rates, kind = sheet.flops_per_s, QUANTIZATIONS.get(storage.layout)
    if storage.stored and storage.is_served:
        eight_bit = peak_flops(machine, Storage(storage.dtype, "fp8" if machine.processor.has_fp8 else "int8"))
        return eight_bit and eight_bit * (2 if "fp4" in storage.quantization and machine.processor.has_fp4 else 1)
    if kind is None:
        return rates.get(storage.dtype)
    if kind.library is Library.BITSANDBYTES and kind.bits == 4:
        # They are restored first, and to bfloat16 where they are repacked.
        restored = "bfloat16" if machine.processor.repacks_bnb else storage.dtype
        return max(rates[restored], rates.get(storage.dtype, 0)) if restored in rates else None
    half = max(rates.get("bfloat16", 0), rates.get("float16", 0))
    stated = rates.get("fp8" if storage.layout == "fp8" else "int8")
    found = stated or half * (machine.spec.eight_bit_speedup or 0)
    return max(found, rates.get(storage.dtype, 0)) if found else None


@dataclass(frozen=True)
class Placement:
    """One copy of a model, in so many shards."""

    machine: Machine
    storage: Storage
    needs: Needs
    shards: int

    @property
    def devices(self) -> int:
        return math.ceil(self._share)

    @property
    def copies(self) -> int:
        """Whole ones, on all that the machine's price pays for."""
        return self.machine.paid_devices * self.machine.spec.shards_per_device // self.shards

    @property
    def memory_bytes(self) -> int:
        return int(self._share * self.machine.processor.memory_bytes * self.machine.spec.usable_memory_share)

    @property
    def max_rows(self) -> int:
        return max(0, self.memory_bytes - self.needs.weights_bytes) // self.needs.kv_bytes

    @property
    def knows_arithmetic(self) -> bool:
        return peak_flops(self.machine, self.storage) is not None

    def allocated_kv_bytes(self, model: Model, length: int) -> int:
        """Of a row in genbench's engines, which keep what has slid from a window. Shards that share a head hold it."""
        sharing = max(1, self.shards // heads_of(model.architecture.config)[1])
        return sharing * self.needs.kv_bytes_per_token * length

    def prefill_s(self, rows: int = 1) -> float:
        return self._seconds(self.needs.pass_bytes, rows * self.needs.prefill_flops)

    def step_s(self, rows: float = 1) -> float:
        return self._seconds(self.needs.pass_bytes + rows * self.needs.row_step_bytes, rows * self.needs.step_flops)

    def batch_s(self, rows: int) -> float:
        """For rows that start and end together."""
        return self.prefill_s(rows) + self.needs.steps * self.step_s(rows)

    def most_rows_at_once(self, max_tpot_s: float | None) -> float:
        """On average. A server's rows are of all ages, so it holds more than a fixed batch does."""
        needs = self.needs
        rows = (self.memory_bytes - needs.weights_bytes) / (needs.mean_kv_bytes or needs.kv_bytes)
        if max_tpot_s is None or not needs.steps:
            return rows
        by_bytes = (max_tpot_s * self._bytes_per_s - needs.pass_bytes) / needs.row_step_bytes
        return min(rows, by_bytes, max_tpot_s * self._flops_per_s / needs.step_flops)

    def tokens_per_s(self, max_tpot_s: float | None) -> float:
        """Output tokens. A server can prefill while it decodes, so only the totals of bytes and FLOPs bind it."""
        needs, rows = self.needs, self.most_rows_at_once(max_tpot_s)
        read = needs.steps * (needs.pass_bytes / rows + needs.row_step_bytes)
        return (needs.steps + 1) / self._seconds(read, needs.prefill_flops + needs.steps * needs.step_flops)

    def _seconds(self, read: float, flops: float) -> float:
        return max(read / self._bytes_per_s, flops / self._flops_per_s)

    @property
    def _share(self) -> float:
        return self.shards / self.machine.spec.shards_per_device

    @property
    def _bytes_per_s(self) -> float:
        assert self.machine.processor.datasheet
        return self._share * self.machine.processor.datasheet.bytes_per_s

    @property
    def _flops_per_s(self) -> float:
        """Where it is not known, arithmetic takes no time, and the times are bounds still."""
        return self._share * (peak_flops(self.machine, self.storage) or math.inf)

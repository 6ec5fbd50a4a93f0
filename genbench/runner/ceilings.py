"""Measuring the most that a device's memory and matrix units can do, in a few seconds."""

import math
import time
from collections.abc import Callable, Collection
from functools import partial
from subprocess import CalledProcessError

import torch
from torch.nn.functional import linear

from genbench.core.errors import BadInput, Unsupported
from genbench.core.format import format_bytes
from genbench.core.report import Ceiling
from genbench.kernels.gpu_fp8 import round_to_fp8, scaled_matmul
from genbench.kernels.peaks import Kernels, Peaks
from genbench.targets.base import Target

_LEAST_BYTES = 2**30
_TIMES_THE_CACHES = 8
_LEAST_TIMES_THE_CACHES = 4
_ROW = 4096
_SIDES = (256, 512, 1024, 2048, 4096, 8192)
# Long beside the time that a GPU takes to launch and to answer.
_PASS_S = 0.02
_KERNEL_S = 0.25
_PASSES_TO_JUDGE = 3
_LONGEST_MATMUL_S = 0.05

Clock = Callable[[], float]
# Given a square matrix, it gives a call that multiplies two of that size.
Matmul = Callable[[torch.Tensor], Callable[[], object]]


def measure_ceilings(
    target: Target, dtypes: Collection[str], threads: int | None, clock: Clock = time.perf_counter
) -> list[Ceiling]:
    """Each is the best pass of the best kernel: anything that disturbs a pass can only slow it."""
    peaks, caveat = None, ""
    if instructions := target.kernel_instructions():
        try:
            peaks = Peaks(instructions)
        except (OSError, CalledProcessError, BadInput, Unsupported):
            caveat = " (genbench's kernels, which may reach more, could not be built)"
    found = [_bandwidth(target, peaks, clock)]
    found += [_fp8_rate(target, clock) if each == "fp8" else _arithmetic(target, each, peaks, clock) for each in dtypes]
    return [each.model_copy(update={"threads": threads, "source": each.source + caveat}) for each in found]


def buffer_bytes(caches: int, available: int) -> int:
    size = min(max(_LEAST_BYTES, _TIMES_THE_CACHES * caches), available // 2)
    if size < max(_LEAST_TIMES_THE_CACHES * caches, _LEAST_BYTES // 8):
        raise Unsupported(
            f"{format_bytes(available)} of free memory cannot hold data well past {format_bytes(caches)} of caches"
        )
    return size


def _bandwidth(target: Target, peaks: Peaks | None, clock: Clock) -> Ceiling:
    rows = buffer_bytes(target.cache_bytes(), target.available_memory()) // (4 * _ROW) // 2 * 2
    size = 4 * _ROW * rows
    rate, name = _best_of(peaks.readers(size) if peaks else _torch_readers(rows, target), target, clock)
    source = f"measured: {name} over {format_bytes(size)}"
    return Ceiling(quantity="bytes_per_s", value=rate, kind="measured", source=source)


def _torch_readers(rows: int, target: Target) -> Kernels:
    matrix, vector = torch.ones(rows, _ROW, device=target.device), torch.ones(_ROW, device=target.device)
    halves = matrix.view(2, -1)

    def read(kernel: Callable[[], object]) -> int:
        kernel()
        return matrix.nbytes

    # They only read, as decoding does. Which is quickest differs from device to device.
    return {
        "a sum": partial(read, matrix.sum),
        "a sum of each row": partial(read, lambda: matrix.sum(-1)),
        "a dot product": partial(read, lambda: halves[0] @ halves[1]),
        "a matrix-vector product": partial(read, lambda: matrix @ vector),
    }


def _arithmetic(target: Target, dtype: str, peaks: Peaks | None, clock: Clock) -> Ceiling:
    """On a CPU, torch's matmul may fall far short of the vector units, or may reach matrix units such as AMX."""

    def matmul(matrix: torch.Tensor) -> Callable[[], object]:
        if dtype != "int8":
            return partial(linear, matrix, matrix.clone())
        codes = torch.randint_like(matrix, -127, 128, dtype=torch.int8)
        return partial(torch._int_mm, codes, codes.clone().T)

    peak = _best_of(peaks.multipliers(dtype), target, clock) if peaks else (0.0, "")
    rate, side = _best_rate(matmul, target, "float32" if dtype == "int8" else dtype, clock, rival=peak[0])
    rate, name = max(peak, (rate, f"a product of two {side} x {side} {dtype} matrices"))
    return Ceiling(quantity="flops_per_s", value=rate, kind="measured", source=f"measured: {name}", dtype=dtype)


def _fp8_rate(target: Target, clock: Clock) -> Ceiling:
    """The better of two kernels: with one scale for each matrix, cuBLAS may beat that for row-wise scales."""

    def by_row(matrix: torch.Tensor) -> Callable[[], object]:
        return partial(scaled_matmul, *round_to_fp8(matrix), *round_to_fp8(matrix), None)

    def by_matrix(matrix: torch.Tensor) -> Callable[[], object]:
        codes, one = round_to_fp8(matrix)[0], torch.ones((), device=matrix.device)
        return partial(torch._scaled_mm, codes, codes.clone().T, one, one, out_dtype=matrix.dtype, use_fast_accum=True)

    matmuls: dict[str, Matmul] = {"row": by_row, "matrix": by_matrix}
    (rate, side), unit = max((_best_rate(matmul, target, "bfloat16", clock), unit) for unit, matmul in matmuls.items())
    source = f"measured: a product of two {side} x {side} fp8 matrices, with a scale for each {unit}"
    return Ceiling(quantity="flops_per_s", value=rate, kind="measured", source=source, dtype="fp8")


def _best_of(kernels: Kernels, target: Target, clock: Clock) -> tuple[float, str]:
    """Bytes or operations a second, and the kernel that gave them."""
    return max((kernel() / _best_time(kernel, target, clock), name) for name, kernel in kernels.items())


def _best_rate(matmul: Matmul, target: Target, dtype: str, clock: Clock, rival: float = 0) -> tuple[float, int]:
    """Operations a second, and the side of the matrices that gave them. Little is spent on one that `rival` outruns."""
    rates = []
    for side in _SIDES:
        # Random values, since a GPU draws less power on zeros and so runs faster.
        matrix = torch.randn(side, side, device=target.device).to(getattr(torch, dtype))
        operations = 2 * side**3
        rivals_s = operations / rival if rival else math.inf
        seconds = _best_time(matmul(matrix), target, clock, give_up_s=rivals_s)
        rates.append((operations / seconds, side))
        longest_s = _PASS_S if seconds > rivals_s else _LONGEST_MATMUL_S
        if seconds > longest_s or 32 * matrix.nbytes > target.available_memory():
            break
    return max(rates)


def _best_time(kernel: Callable[[], object], target: Target, clock: Clock, give_up_s: float = math.inf) -> float:
    def one_pass(calls: int) -> float:
        target.synchronize()
        started = clock()
        for _ in range(calls):
            kernel()
        target.synchronize()
        return (clock() - started) / calls

    one_pass(1)  # The library sets itself up.
    times, deadline = [one_pass(1)], clock() + _KERNEL_S
    while clock() < deadline and (len(times) < _PASSES_TO_JUDGE or min(times) < give_up_s):
        times.append(one_pass(max(1, round(_PASS_S / min(times)))))
    return min(times)

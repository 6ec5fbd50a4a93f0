"""Building the C++ kernels for this CPU, once, and calling them."""

import ctypes
import mmap
import os
import subprocess
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from ctypes import POINTER, c_int, c_int64, c_void_p
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn
from torch.autograd import profiler

from genbench.core.base import digest, grouped
from genbench.core.case import Compilation
from genbench.core.errors import Unsupported
from genbench.targets import host
from genbench.targets.cache import own_folder, scratch_folder, writable_folder
from genbench.targets.host import InstructionSet, cxx_compiler, disk_fault, is_host_fault

_SOURCES = Path(__file__).parent
# No -ffast-math: a NaN must reach the output.
_FLAGS = ("-std=c++17", "-O2", "-shared", "-fPIC", "-fopenmp", "-ffp-contract=fast", "-fno-math-errno")
# A custom operator's arguments can hold a name, but no InstructionSet.
_BY_NAME = {each.name: each for each in host.INSTRUCTION_SETS}
_CACHE_LINE = 64
# glibc's cpu_set_t.
_CpuSet = ctypes.c_uint8 * 128
# Below this for each NUMA node, the huge pages that two nodes' shares meet in would hold much of a matrix.
_LEAST_HUGE_SHARE = 8 * 2**20


class Library(NamedTuple):
    functions: ctypes.CDLL
    compilation: Compilation


class Matrix(ctypes.Structure):
    """As in formats.h. It holds addresses, so its tensors must outlive it."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("weights", "scales", "bias")),
        *((name, ctypes.c_int64) for name in ("outputs", "inputs")),
    )


class Threads(ctypes.Structure):
    """As in team.h."""

    _fields_ = (("count", c_int64), ("cpus", POINTER(_CpuSet)))


def pinned_threads() -> Threads:
    """torch's threads, each with its own share of the cores. Neighbours are on the same NUMA node."""
    count = torch.get_num_threads()
    shares, size = host.cpu_shares(count), ctypes.sizeof(_CpuSet)
    masks = [sum(1 << cpu for cpu in share) for share in shares]
    if count == 1 or max(masks).bit_length() > 8 * size:
        return Threads(count, None)
    return Threads(count, (_CpuSet * count).from_buffer_copy(b"".join(each.to_bytes(size, "little") for each in masks)))


def address(tensor: torch.Tensor | None) -> int | None:
    assert tensor is None or tensor.is_contiguous()
    return None if tensor is None else tensor.data_ptr()


@cache
def build(source: str | Path, instructions: InstructionSet, dtype: torch.dtype, **defines: object) -> Library:
    """A file of this folder, or of any other by its full path. Raises Unsupported if the compiler refuses it."""
    started = time.perf_counter()
    defines["DTYPE"] = str(dtype).removeprefix("torch.")
    command = [cxx_compiler(), *_FLAGS, *instructions.compiler_flags, *(f"-D{k}={v}" for k, v in defines.items())]
    version = subprocess.run([command[0], "--version"], capture_output=True, text=True, check=True).stdout
    texts = [each.read_text() for each in (_SOURCES / source, *sorted(_SOURCES.glob("*.h")))]
    path = own_folder("kernels") / f"{Path(source).stem}-{digest([command, version, texts])[-16:]}.so"
    if not (cached := path.exists()):
        _compile([*command, f"-I{_SOURCES}", str(_SOURCES / source)], path)
    try:
        functions = ctypes.CDLL(str(path))
    except OSError as error:
        raise OSError(
            f"cannot load a kernel ({error}). Delete that file, or point GENBENCH_CACHE at a folder that allows code"
        ) from None
    return Library(functions, Compilation(time_s=time.perf_counter() - started, cache="cached" if cached else "cold"))


def _compile(command: list[str], path: Path) -> None:
    # Renamed once it is whole, since runs may share the cache.
    with scratch_folder(writable_folder(path.parent)) as scratch:
        draft = scratch / path.name
        done = subprocess.run([*command, "-o", str(draft)], capture_output=True, text=True, errors="replace")
        if done.returncode == 0:
            with draft.open("rb") as written:
                os.fsync(written.fileno())
            draft.replace(path)
            return
    complaint = next((line for line in done.stderr.splitlines() if "error" in line), done.stderr.strip())[-200:]
    if done.returncode < 0 or is_host_fault(done.stderr):
        raise OSError(f"{command[0]} was stopped while it built a kernel ({disk_fault(done.stderr) or complaint})")
    raise Unsupported(f"{command[0]} cannot build genbench's kernels ({complaint}). Set CXX to g++ 10 or later.")


@cache
def linear_library(instructions: str, dtype: torch.dtype) -> Library:
    library = build("linear.cpp", _BY_NAME[instructions], dtype)
    library.functions.scratch_bytes.argtypes = (c_int64, c_int64, c_int)
    library.functions.scratch_bytes.restype = c_int64
    library.functions.linear.argtypes = (POINTER(Matrix), c_int, c_void_p, c_int64, c_void_p, c_void_p, c_int)
    library.functions.grouped_linear.argtypes = (
        POINTER(Matrix),
        c_int64,
        c_void_p,
        *library.functions.linear.argtypes[1:],
    )
    library.functions.grouped_linear.restype = ctypes.c_bool
    return library


def integer_linear(
    x: torch.Tensor,
    packed: torch.Tensor,
    scales: torch.Tensor | None,
    bias: torch.Tensor | None,
    outputs: int,
    bits: int,
    instructions: str,
) -> torch.Tensor:
    """The quantized matmul in linear.cpp. A compiled graph calls it as `integer_linear_operator`."""
    x, functions = x.contiguous(), linear_library(instructions, x.dtype).functions
    bias = None if bias is None else bias.to(x.dtype)
    rows, out = x.shape[:-1].numel(), x.new_empty(*x.shape[:-1], outputs)
    threads = torch.get_num_threads()
    scratch = torch.empty(functions.scratch_bytes(rows, x.shape[-1], threads), dtype=torch.uint8)
    matrix = Matrix(packed.data_ptr(), address(scales), address(bias), outputs, x.shape[-1])
    with as_operator("integer_linear"):
        functions.linear(matrix, bits, x.data_ptr(), rows, out.data_ptr(), scratch.data_ptr(), threads)
    return out


integer_linear_operator = torch.library.custom_op("genbench::integer_linear", integer_linear, mutates_args=())
integer_linear_operator.register_fake(lambda x, packed, scales, bias, outputs, *_: x.new_empty(*x.shape[:-1], outputs))


def grouped_integer_linear(
    x: torch.Tensor,
    experts: torch.Tensor,
    packed: torch.Tensor,
    scales: torch.Tensor | None,
    outputs: int,
    bits: int,
    instructions: str,
) -> torch.Tensor:
    """The same for a stack of matrices, of which each row takes its own expert's."""
    x, experts, functions = x.contiguous(), experts.long().contiguous(), linear_library(instructions, x.dtype).functions
    (rows, inputs), threads = x.shape, torch.get_num_threads()
    out = x.new_empty(rows, outputs)
    scratch = torch.empty(functions.scratch_bytes(rows, inputs, threads), dtype=torch.uint8)
    stack = (Matrix(address(packed), address(scales), None, outputs, inputs), len(packed), experts.data_ptr())
    with as_operator("grouped_integer_linear"):
        if not functions.grouped_linear(*stack, bits, x.data_ptr(), rows, out.data_ptr(), scratch.data_ptr(), threads):
            raise IndexError(f"a token was routed to none of the {len(packed)} experts")
    return out


grouped_integer_linear_operator = torch.library.custom_op(
    "genbench::grouped_integer_linear", grouped_integer_linear, mutates_args=()
)
grouped_integer_linear_operator.register_fake(
    lambda x, experts, packed, scales, outputs, *_: x.new_empty(len(x), outputs)
)


def gather_weights(model: nn.Module, instructions: InstructionSet, release_freed_memory: Callable[[], None]) -> None:
    """Move them into huge pages, each on a cache line. A tensor mapped from a checkpoint may have neither.

    That spares a decode step most of its address translation. With several NUMA nodes, each thread's share of a tensor
    goes to its own.
    """
    nodes = host.numa_nodes()
    copy = _copy_by_thread(instructions) if nodes > 1 else torch.Tensor.copy_
    least = nodes * _LEAST_HUGE_SHARE if nodes > 1 else 0
    for parameters in grouped(model.parameters(), lambda each: each.nbytes >= least):
        sizes = [each.nbytes + -each.nbytes % _CACHE_LINE for each in parameters]
        block = fresh_pages(sum(sizes), huge=parameters[0].nbytes >= least)
        for parameter, place in zip(parameters, block.split(sizes), strict=True):
            moved = place[: parameter.nbytes].view(parameter.dtype).view(parameter.shape)
            copy(moved, parameter)
            parameter.data = moved
            release_freed_memory()


def fresh_pages(size: int, *, huge: bool = True) -> torch.Tensor:
    """Bytes that take no memory, and belong to no NUMA node, until they are written."""
    block = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):  # Not every system has huge pages.
        block.madvise(mmap.MADV_HUGEPAGE if huge else mmap.MADV_NOHUGEPAGE)
    return torch.frombuffer(block, dtype=torch.uint8)


def _copy_by_thread(instructions: InstructionSet) -> Callable[[torch.Tensor, torch.Tensor], object]:
    place, threads = build("place.cpp", instructions, torch.uint8).functions.place, pinned_threads()
    place.argtypes = (c_void_p, c_void_p, c_int64, POINTER(Threads))
    return lambda to, source: place(address(to), address(source), source.nbytes, threads)


def as_operator(name: str) -> AbstractContextManager[object]:
    """Names a call into our kernels to the profiler, which would not see it. With none, it costs next to nothing."""
    return profiler.record_function(f"genbench::{name}") if profiler._is_profiler_enabled else nullcontext()

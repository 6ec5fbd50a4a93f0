"""Calling peaks.cpp. Each kernel comes under its description, and returns the bytes or operations that it did."""

from collections.abc import Callable
from ctypes import POINTER, c_int64, c_void_p
from functools import partial

import torch

from genbench.kernels.cpu import Threads, build, fresh_pages, pinned_threads
from genbench.targets.host import InstructionSet

Kernels = dict[str, Callable[[], int]]

_STREAMS = (1, 4, 8)
# A few milliseconds' worth.
_PIECES_A_THREAD = 64
_CACHE_LINE = 64


class Peaks:
    def __init__(self, instructions: InstructionSet) -> None:
        self._instructions, self._functions = instructions, build("peaks.cpp", instructions, torch.float32).functions
        self._threads = pinned_threads()
        self._taken = fresh_pages(self._threads.count * _CACHE_LINE, huge=False)

    def readers(self, size: int) -> Kernels:
        """Of one buffer, which lies in memory as the tuned engine's weights do."""
        buffer = fresh_pages(size)
        self._call("fill", buffer, size)
        return {f"{n}-stream reads": partial(self._call, "read_all", buffer, size, n) for n in _STREAMS}

    def multipliers(self, dtype: str) -> Kernels:
        """A kernel may widen 16-bit values to float32, so that rate bounds them too."""
        kinds = {"int8": ["int8"], "bfloat16": ["bfloat16", "float32"]}.get(dtype, ["float32"])
        pieces = _PIECES_A_THREAD * self._threads.count
        return {
            f"{kind} multiply-adds in registers ({self._instructions.name})": partial(self._call, name, pieces)
            for kind in kinds
            if hasattr(self._functions, name := f"multiply_{kind}")
        }

    def _call(self, name: str, *arguments: torch.Tensor | int) -> int:
        function, values = getattr(self._functions, name), (self._taken, *arguments)
        function.argtypes = (POINTER(Threads), *(c_int64 if isinstance(each, int) else c_void_p for each in values))
        function.restype = c_int64
        return int(function(self._threads, *(each if isinstance(each, int) else each.data_ptr() for each in values)))

"""Calling the vocoder's activation in snake.cpp."""

from ctypes import c_int64, c_void_p

import torch

from genbench.kernels.library import address, build
from genbench.profiling.labels import as_operator
from genbench.targets.instructions import InstructionSet


class SnakeKernel:
    def __init__(self, instructions: InstructionSet, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._functions, self.compilation = build("snake.cpp", instructions, dtype)
        self._functions.snake.argtypes = (*[c_void_p] * 6, *[c_int64] * 4)

    def __call__(self, x: torch.Tensor, *constants: torch.Tensor) -> torch.Tensor:
        """As `fused_vocoder.activate`."""
        sizes = [(each.dtype, len(each)) for each in constants]
        assert x.dtype == self._dtype and sizes == [(torch.float32, n) for n in (x.shape[2], x.shape[2], 12, 12)]
        out = torch.empty_like(x)
        with as_operator("snake"):
            self._functions.snake(*map(address, (x, *constants, out)), *x.shape, torch.get_num_threads())
        return out

"""Calling the quantized product in linear.cpp, directly or from a compiled graph."""

from ctypes import POINTER, c_int, c_int64, c_void_p
from functools import cache

import torch

from genbench.kernels.library import Library, Matrix, address, build
from genbench.profiling.labels import as_operator
from genbench.targets import instructions as sets

_BY_NAME = {each.name: each for each in (sets.AVX2, sets.VNNI, sets.BF16)}


@cache
def linear_library(instructions: str, dtype: torch.dtype) -> Library:
    library = build("linear.cpp", _BY_NAME[instructions], dtype)
    library.functions.scratch_bytes.argtypes = (c_int64, c_int64, c_int)
    library.functions.scratch_bytes.restype = c_int64
    library.functions.linear.argtypes = (POINTER(Matrix), c_int, c_void_p, c_int64, c_void_p, c_void_p, c_int)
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

"""Launching Triton kernels so that each starts while the one before it ends, on cards that can."""

from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

_OVERLAP_SINCE = 9


@triton.jit
def await_inputs(overlap: tl.constexpr) -> None:
    """A kernel must call this before it touches anything that another kernel writes."""
    if overlap:
        gdc_wait()
        gdc_launch_dependents()


def launch(kernel: Any, grid: tuple[int, ...], first: torch.Tensor, *arguments: Any, **options: Any) -> None:
    overlap = _overlaps(first.device)
    kernel[grid](first, *arguments, overlap=overlap, launch_pdl=overlap, **options)


@cache
def _overlaps(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= _OVERLAP_SINCE

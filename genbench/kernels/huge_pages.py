"""Moving a model's weights into huge pages, which spares a decode step most of its address translation."""

import mmap
from collections.abc import Callable
from contextlib import suppress

import torch
from torch import nn

_CACHE_LINE = 64


def gather_weights(model: nn.Module, release_freed_memory: Callable[[], None]) -> None:
    """Into one block, each on a cache line. A tensor mapped from a checkpoint may have neither."""
    parameters = list(model.parameters())
    sizes = [each.nbytes + -each.nbytes % _CACHE_LINE for each in parameters]
    block = mmap.mmap(-1, sum(sizes), flags=mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):  # Not every system has them.
        block.madvise(mmap.MADV_HUGEPAGE)
    for parameter, place in zip(parameters, torch.frombuffer(block, dtype=torch.uint8).split(sizes), strict=True):
        parameter.data = place[: parameter.nbytes].view(parameter.dtype).view(parameter.shape).copy_(parameter)
        release_freed_memory()

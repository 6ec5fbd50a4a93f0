"""Choosing which of genbench's own kernels run, if any, and the arithmetic that they must match."""

from contextlib import contextmanager

import pytest
import torch
from torch.nn.functional import pad

from genbench.models.integer import round_to_int4, round_to_int8
from genbench.targets.cpu.target import CpuTarget
from genbench.targets.host import AVX2, BF16, VNNI, cpu_features

needs_kernels = pytest.mark.skipif(CpuTarget().kernel_instructions() is None, reason="needs AVX2 or NEON")

_WIDE = VNNI if set(BF16.features) - cpu_features() else BF16
BOTH_WIDTHS = [
    pytest.param(each, id=each.name, marks=pytest.mark.skipif(bool(missing), reason=f"the CPU lacks {missing}"))
    for each in (AVX2, _WIDE)
    for missing in [set(each.features) - cpu_features()]
]


def use_instructions(monkeypatch, instruction_set):
    """None stands for a CPU that has no such kernels, as one without AVX2."""
    monkeypatch.setattr(CpuTarget, "kernel_instructions", lambda _: instruction_set)


def restored(weight, bits):
    """What the codes stand for."""
    if bits == 8:
        codes, scales = round_to_int8(weight)
        return codes * scales.double()[:, None]
    codes, scales = round_to_int4(weight)
    values = torch.cat([codes % 16, codes // 16], -1) * scales.double()[..., :1] + scales.double()[..., 1:]
    return values.flatten(1)[:, : weight.shape[1]]


def rounded_in_groups(x):
    groups = pad(x.float(), (0, -x.shape[-1] % 32)).unflatten(-1, (-1, 32))
    largest = groups.abs().amax(-1, keepdim=True)
    # Not `127 / largest`, which torch computes as a reciprocal, with other ties.
    codes = (groups * torch.tensor(127.0).div(largest)).round()
    return (codes.double() * largest / 127).flatten(-2)[..., : x.shape[-1]]


@contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)

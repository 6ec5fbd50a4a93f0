"""Rounding a matrix to int8 or int4, and the tiled layouts that kernels/formats.h reads."""

from typing import NamedTuple

import torch
from torch.nn.functional import pad

GROUP = 32
# Inputs of one output that share a lane.
_QUAD = 4


class Rounded(NamedTuple):
    """int8: codes [outputs, inputs], and a float32 scale for each output.

    int4: codes [outputs, groups, 16], each with an input of its group's first half in the low bits and the one 16
    later in the high bits. `scales` is [outputs, groups, 2] in float16: a weight is code * the first + the second.
    """

    codes: torch.Tensor
    scales: torch.Tensor


def round_to_int8(weight: torch.Tensor) -> Rounded:
    scales = weight.abs().amax(1).float() / 127
    codes = (weight / scales.clamp_min(torch.finfo().tiny)[:, None]).round_()
    return Rounded(codes.to(torch.int8), scales)


def round_to_int4(weight: torch.Tensor) -> Rounded:
    # Padding with the last value leaves that group's range as it is.
    groups = pad(weight.float()[None], (0, -weight.shape[1] % GROUP), mode="replicate")[0].unflatten(1, (-1, GROUP))
    least, most = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
    scales, offsets = ((most - least) / 15).half(), least.half()
    codes = (groups - offsets).div_(scales.float().clamp_min(torch.finfo().tiny)).round_().clamp_(0, 15)
    low, high = codes.to(torch.uint8).chunk(2, -1)
    return Rounded(low | high << 4, torch.cat([scales, offsets], -1))


def restore_int8(rounded: Rounded) -> torch.Tensor:
    return rounded.codes * rounded.scales[:, None]


def restore_int4(rounded: Rounded) -> torch.Tensor:
    """In float32, with the last group's padding."""
    scales, offsets = rounded.scales.float().chunk(2, -1)
    return torch.addcmul(offsets, torch.cat([rounded.codes & 15, rounded.codes >> 4], -1).float(), scales).flatten(1)


# By the bits.
ROUNDERS = {8: round_to_int8, 4: round_to_int4}
RESTORERS = {8: restore_int8, 4: restore_int4}


def tile_int8(rounded: Rounded, tile: int) -> Rounded:
    codes, scales = rounded
    codes = pad(codes, (0, -codes.shape[1] % GROUP, 0, -len(codes) % tile))
    tiled = codes.view(len(codes) // tile, tile, -1, _QUAD).transpose(1, 2)
    return Rounded(tiled.contiguous(), pad(scales, (0, -len(scales) % tile)))


def tile_int4(rounded: Rounded, tile: int) -> torch.Tensor:
    """The scales lie among the codes."""
    codes, scales = (pad(each, (0, 0, 0, 0, 0, -len(each) % tile)).unflatten(0, (-1, tile)) for each in rounded)
    codes = codes.unflatten(-1, (-1, _QUAD)).permute(0, 2, 3, 1, 4).flatten(2)
    return torch.cat([codes, scales.permute(0, 2, 3, 1).contiguous().flatten(2).view(torch.uint8)], -1)

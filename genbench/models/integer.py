"""`--quantize int8` and `int4`: rounding and packing the weights, and the layers that multiply by them."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import nn
from torch.nn.functional import pad

from genbench.core.case import Notice
from genbench.core.errors import Unsupported
from genbench.core.observed import WarningCode
from genbench.kernels.cpu import integer_linear, integer_linear_operator
from genbench.targets.base import Target
from genbench.targets.host import InstructionSet

GROUP = 32
ALL = slice(None)
# Inputs of one output that share a lane.
_QUAD = 4
# Rounding takes several float32 copies of this many values, at a time.
_BLOCK = 2**20
_KERNEL_ROWS = 256
RESTORED_WEIGHTS = Notice(
    code=WarningCode.RESTORED_WEIGHTS,
    message="each step restored the quantized weights to the dtype, which saves memory but costs time",
    remedy="Only --engine compiled reads them as they are: at batch 1, or at up to 256 on a GPU from Ampere on.",
)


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


# By the bits.
ROUNDERS = {8: round_to_int8, 4: round_to_int4}


def round_columns(weight: torch.Tensor, bits: int, columns: slice) -> Rounded:
    """Those inputs of a matrix, with the codes that they have in the whole of it."""
    if bits == 8:
        codes, scales = round_to_int8(weight)
        return Rounded(codes[:, columns], scales)
    if (columns.start or 0) % GROUP:
        raise Unsupported(f"a shard would split int4's groups of {GROUP} weights. Use fewer ranks, or int8.")
    return round_to_int4(weight[:, columns])


def restore(codes: torch.Tensor, scales: torch.Tensor, bits: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """The weights that were rounded. In int4, with the last group's padding."""
    if bits == 8:
        return codes * scales[:, None].to(dtype)
    return torch.cat(_halves(codes, scales, dtype), -1).flatten(1)


def times_codes(row: torch.Tensor, codes: torch.Tensor, scales: torch.Tensor, bits: int) -> torch.Tensor:
    """A matrix times a row, or each of a stack times its own, as one loop for Inductor to write."""
    if bits == 8:
        return torch.sum(codes * row[..., None, :], -1) * scales
    first, second = pad(row, (0, -row.shape[-1] % GROUP)).unflatten(-1, (1, -1, GROUP)).chunk(2, -1)
    low, high = _halves(codes, scales, torch.float32)
    return torch.sum(low * first + high * second, (-2, -1))


def _halves(codes: torch.Tensor, scales: torch.Tensor, dtype: torch.dtype) -> list[torch.Tensor]:
    """The weights of each int4 group's first half, and of its second."""
    scales, offsets = scales.to(dtype).chunk(2, -1)
    return [torch.addcmul(offsets, half.to(dtype), scales) for half in (codes & 15, codes >> 4)]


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


class IntegerLinear(nn.Module):
    codes: torch.Tensor
    scales: torch.Tensor | None
    weight: torch.Tensor

    def __init__(self, shape: torch.Size, bias: nn.Parameter | None, bits: int, like: torch.Tensor) -> None:
        super().__init__()
        self.out_features, self.in_features = shape
        self.bits, self.bias = bits, bias
        # Models ask it for the dtype and the device. It is empty, so that one which multiplies by it fails.
        self.register_buffer("weight", like.new_empty(0, self.in_features), persistent=False)

    def look_up(self, ids: torch.Tensor) -> torch.Tensor:
        """Those rows of an int8 matrix, in float32."""
        raise NotImplementedError

    def hold(self, rounded: Rounded) -> None:
        """Take codes that were rounded elsewhere, such as a checkpoint's."""
        self._register(each.to(self.weight.device, copy=True) for each in self._laid_out(rounded))

    def _laid_out(self, rounded: Rounded) -> Sequence[torch.Tensor]:
        return rounded

    def _keep(self, weight: torch.Tensor, rows: int, convert: Callable[[torch.Tensor], Sequence[torch.Tensor]]) -> None:
        """Convert it in blocks that are multiples of `rows`."""
        if weight.is_meta:
            return  # Its codes come later, from `hold`.
        blocks = weight.split(rows * max(1, _BLOCK // (rows * self.in_features)))
        parts = zip(*(convert(block.to(self.weight.device)) for block in blocks), strict=True)
        self._register(map(torch.cat, parts))

    def _register(self, parts: Iterable[torch.Tensor]) -> None:
        self.codes, *scales = (nn.Parameter(each, requires_grad=False) for each in parts)
        self.scales = scales[0] if scales else None


class DynamicLinear(IntegerLinear):
    """Its kernel rounds the inputs to int8 too, in groups of 32."""

    def __init__(
        self,
        weight: torch.Tensor,
        bias: nn.Parameter | None,
        bits: int,
        like: torch.Tensor,
        instructions: InstructionSet,
        columns: slice = ALL,
    ) -> None:
        super().__init__(weight[:, columns].shape, bias, bits, like)
        self.instructions, self._tile = instructions.name, instructions.lanes
        self._keep(weight, self._tile, partial(self._tiled, columns))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        # The kernel would read past the weights.
        if x.shape[-1] != self.in_features:
            raise ValueError(f"a layer of {self.in_features} inputs was given {x.shape[-1]}")
        linear = integer_linear_operator if torch.compiler.is_compiling() else integer_linear
        out: torch.Tensor = linear(
            x, self.codes, self.scales, self.bias, self.out_features, self.bits, self.instructions
        )
        return out

    def look_up(self, ids: torch.Tensor) -> torch.Tensor:
        assert self.scales is not None
        rows = self.codes[ids // self._tile, :, ids % self._tile].flatten(-2)
        return rows[..., : self.in_features] * self.scales[ids, None]

    def _tiled(self, columns: slice, block: torch.Tensor) -> Sequence[torch.Tensor]:
        return self._laid_out(round_columns(block, self.bits, columns))

    def _laid_out(self, rounded: Rounded) -> Sequence[torch.Tensor]:
        return tile_int8(rounded, self._tile) if self.bits == 8 else [tile_int4(rounded, self._tile)]


class WeightOnlyLinear(IntegerLinear):
    """Compiled for a few rows, it multiplies by the codes. Otherwise it restores the matrix for each call."""

    scales: torch.Tensor

    def __init__(
        self,
        weight: torch.Tensor,
        bias: nn.Parameter | None,
        bits: int,
        like: torch.Tensor,
        multiprocessors: int | None = None,
        columns: slice = ALL,
    ) -> None:
        super().__init__(weight[:, columns].shape, bias, bits, like)
        self._keep(weight, 1, partial(round_columns, bits=bits, columns=columns))
        # Set where genbench's Triton kernel takes this layer.
        self.splits = None
        if multiprocessors and self.in_features % GROUP == 0:
            from genbench.kernels.gpu_matmul import untuned_splits

            self.splits = untuned_splits(self.out_features, self.in_features, multiprocessors)

    def reads_codes(self, rows: int) -> bool:
        """When it is compiled."""
        return rows <= (_KERNEL_ROWS if self.splits else 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        rows = x.reshape(-1, self.in_features)
        if not (torch.compiler.is_compiling() and self.reads_codes(len(rows))):
            weight = restore(self.codes, self.scales, self.bits, x.dtype)
            return nn.functional.linear(x, weight[:, : self.in_features] if self.bits == 4 else weight, self.bias)
        out: torch.Tensor
        if self.splits:
            out = torch.ops.genbench.weight_only_matmul(rows, self.codes, self.scales, self.bits, self.splits).sum(0)
        else:
            out = times_codes(rows[0].float(), self.codes, self.scales, self.bits)
        out = out.view(*x.shape[:-1], -1)
        return (out if self.bias is None else out + self.bias).to(x.dtype)

    def look_up(self, ids: torch.Tensor) -> torch.Tensor:
        return self.codes[ids] * self.scales[ids, None]


class TiedEmbedding(nn.Embedding):
    """Reads the int8 head that it was tied to, so that the table is not kept a second time."""

    def __init__(self, head: IntegerLinear, scale: float) -> None:
        super().__init__(0, head.in_features, _weight=head.weight, _freeze=True)
        self.num_embeddings, self.head, self.scale = head.out_features, head, scale

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return (self.head.look_up(ids) * self.scale).to(self.weight.dtype)


def integer_layer(
    weight: torch.Tensor, bias: nn.Parameter | None, bits: int, dtype: torch.dtype, target: Target, columns: slice = ALL
) -> IntegerLinear:
    """`columns` are the inputs that a tensor-parallel rank keeps."""
    like = torch.empty(0, dtype=dtype, device=target.device)
    if instructions := target.kernel_instructions():
        return DynamicLinear(weight, bias, bits, like, instructions, columns)
    return WeightOnlyLinear(weight, bias, bits, like, target.kernel_multiprocessors(), columns)

"""The matrices of a quantized checkpoint, as codes and scales. compressed-tensors and transformers unpack the bits."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from math import ceil
from typing import NamedTuple

import torch

from genbench.models.integer import GROUP, Rounded
from genbench.models.stored_format import StoredFormat

Parts = dict[str, torch.Tensor]
# By the name of an expert's layer.
EXPERT_ROLES = {"gate_proj": "gate", "up_proj": "up", "down_proj": "down", "w1": "gate", "w3": "up", "w2": "down"}
_EXPERT = re.compile(r"(.+\.experts)\.([0-9]+)\.(\w+)\.weight")
# Where AWQ puts each of eight outputs in a word.
_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]


class Coded(NamedTuple):
    """A weight is (code - zero) * scale. Matrices are outputs by inputs, and may be stacked."""

    codes: torch.Tensor
    # These two are in float32, with a row for each output and a column for each group of inputs.
    scales: torch.Tensor
    zeros: torch.Tensor
    # The group of each input.
    groups: torch.Tensor

    def restore(self) -> torch.Tensor:
        weight = self.codes.to(torch.float32, copy=True)
        if self.zeros.any():
            weight -= self.zeros[..., self.groups]
        return weight.mul_(self.scales[..., self.groups])

    def order(self) -> torch.Tensor | None:
        """Where activation order has scattered the groups: the order of the inputs that brings each together."""
        return self.groups.argsort(stable=True) if (self.groups.diff() < 0).any() else None

    def rounded(self, bits: int) -> Rounded:
        """The same codes in genbench's layout, for inputs in that order."""
        if bits == 8:
            if self.scales.shape[1] > 1 or self.zeros.any():
                raise ValueError("it has groups or zero points")
            return Rounded(self.codes.contiguous(), self.scales[:, 0].contiguous())
        inputs = slice(None) if (order := self.order()) is None else order
        groups, codes = self.groups[inputs].view(-1, GROUP), self.codes[:, inputs]
        if (groups != groups[:, :1]).any() or codes.min() < -8 or codes.max() > 7:
            raise ValueError(f"it is not in 4 bits, with groups that are multiples of {GROUP}")
        scales, zeros = self.scales[:, groups[:, 0]], self.zeros[:, groups[:, 0]]
        low, high = (codes + 8).to(torch.uint8).unflatten(1, (-1, GROUP)).chunk(2, -1)
        return Rounded((low | high << 4).contiguous(), torch.stack([scales, -(zeros + 8) * scales], -1).half())


@dataclass
class StoredMatrix:
    """Outputs by inputs, or a stack of such. It stays in its file until it is used."""

    parts: Parts
    format: StoredFormat

    @property
    def shape(self) -> tuple[int, ...]:
        parts = self.parts
        if "qweight" in parts:
            return parts["scales"].shape[1], _inputs(parts, self.format)
        if "shape" in parts:
            return tuple(parts["shape"].tolist())
        if "blocks" in parts:
            return *parts["scales"].shape[:2], 2 * parts["blocks"][0, 0].numel()
        return (len(parts["packed"]), 2 * parts["packed"].shape[1]) if "packed" in parts else parts["codes"].shape

    def coded(self, device: torch.device) -> Coded:
        decode = {"awq": _awq, "gptq": _gptq}.get(self.format.method, _compressed)
        return decode({key: each.to(device) for key, each in self.parts.items()}, self.format)

    def restore(self, device: torch.device, dtype: torch.dtype) -> torch.Tensor:
        if "blocks" not in self.parts:
            return self.coded(device).restore().to(dtype)
        from transformers.integrations.mxfp4 import convert_moe_packed_tensors

        blocks, scales = (self.parts[key].to(device) for key in ("blocks", "scales"))
        transposed: torch.Tensor = convert_moe_packed_tensors(blocks, scales, dtype=dtype)
        return transposed.mT


@dataclass
class StoredExperts:
    """Experts that were saved one by one, as the stack that transformers holds them in."""

    # For each expert, the matrices whose outputs it has one after the other.
    experts: list[list[StoredMatrix]]

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.experts), sum(each.shape[0] for each in self.experts[0]), self.experts[0][0].shape[1]

    def restore(self, device: torch.device, dtype: torch.dtype) -> torch.Tensor:
        stack = torch.empty(self.shape, dtype=dtype, device=device)
        for place, matrices in zip(stack, self.experts, strict=True):
            place.copy_(torch.cat([each.restore(device, dtype) for each in matrices]))
        return stack

    def rounded(self, bits: int, device: torch.device) -> Iterator[Rounded]:
        for matrices in self.experts:
            coded = [each.coded(device) for each in matrices]
            if any(each.order() is not None for each in coded):
                raise ValueError("its groups are in activation order")
            yield Rounded(*map(torch.cat, zip(*(each.rounded(bits) for each in coded), strict=True)))


Stored = StoredMatrix | StoredExperts


def read_checkpoint(tensors: Parts, stored: StoredFormat) -> tuple[dict[str, StoredMatrix], Parts]:
    """The quantized matrices and the other tensors, each by the name that a plain checkpoint would give it."""
    rest, matrices = dict(tensors), {}

    def take(name: str, **keys: str) -> None:
        matrices[name] = StoredMatrix({part: rest.pop(key) for part, key in keys.items() if key in rest}, stored)

    for key, tensor in tensors.items():
        if key.endswith(".qweight"):
            layer = key.removesuffix("qweight")
            take(f"{layer}weight", **{part: layer + part for part in ("qweight", "qzeros", "scales", "g_idx")})
        elif key.endswith("_packed"):
            name = key.removesuffix("_packed")
            parts = ("packed", "scale", "zero_point", "g_idx", "shape", "global_scale")
            take(name, **{part: f"{name}_{part}" for part in parts})
        elif key.endswith("_blocks") and stored.method == "mxfp4":
            name = key.removesuffix("_blocks")
            take(name, blocks=key, scales=f"{name}_scales")
        elif _is_bytewise(key, tensor):
            layer = key.removesuffix("weight")
            spellings = (f"{key}_scale", f"{key}_scale_inv", f"{layer}scale", f"{layer}qscale_weight")
            scale = next((each for each in spellings if each in rest), "")
            take(key, codes=key, scale=scale, zero_point=f"{key}_zero_point", g_idx=f"{key}_g_idx")
    return matrices, rest


def stack_experts(matrices: dict[str, StoredMatrix]) -> dict[str, Stored]:
    """The same, but for those of experts, which are gathered under the name of their stack."""
    others: dict[str, Stored] = {}
    layers: dict[str, dict[tuple[int, str], StoredMatrix]] = defaultdict(dict)
    for name, matrix in matrices.items():
        if (found := _EXPERT.fullmatch(name)) and found[3] in EXPERT_ROLES:
            layers[found[1]][int(found[2]), EXPERT_ROLES[found[3]]] = matrix
        else:
            others[name] = matrix
    for path, parts in layers.items():
        count = 1 + max(expert for expert, _ in parts)
        for roles in (("gate", "up") if (0, "gate") in parts else ("up",), ("down",)):
            experts = [[parts[expert, role] for role in roles] for expert in range(count)]
            others[f"{path}.{'_'.join(roles)}_proj"] = StoredExperts(experts)
    return others


def _is_bytewise(key: str, tensor: torch.Tensor) -> bool:
    """A matrix of int8 or fp8 codes. Scales and zero points may have those types too."""
    is_weight = key.endswith((".weight", "_proj")) and tensor.ndim > 1
    return is_weight and tensor.itemsize == 1 and tensor.dtype.is_signed


def _compressed(parts: Parts, stored: StoredFormat) -> Coded:
    """compressed-tensors' formats. Those in a byte for each weight are transformers' fp8 too."""
    scales, zeros = parts["scale"], parts.get("zero_point")
    # A byte is a power of two.
    scales = (scales.float() - 127).exp2() if scales.dtype == torch.uint8 else scales.float()
    if (packed := parts.get("packed")) is None:
        codes = parts["codes"]
    elif packed.dtype == torch.uint8:
        from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8

        codes = unpack_fp4_from_uint8(packed, len(packed), 2 * packed.shape[1])
        scales = scales / parts.get("global_scale", 1)
    else:
        outputs, inputs = parts["shape"].tolist()
        bits = 32 * packed.shape[1] // inputs
        codes = _unpacked(packed, bits, inputs)
        if zeros is not None and zeros.dtype == torch.int32:
            zeros = _unpacked(zeros.T, bits, outputs).T
    return _coded(codes, scales, zeros, parts.get("g_idx"), stored)


def _awq(parts: Parts, stored: StoredFormat) -> Coded:
    scales = parts["scales"]
    codes, zeros = (
        _unpacked(parts[key], 4, scales.shape[1]).unflatten(1, (-1, 8))[..., _AWQ_ORDER].flatten(1).T
        for key in ("qweight", "qzeros")
    )
    return _coded(codes, scales.T, zeros, None, stored)


def _gptq(parts: Parts, stored: StoredFormat) -> Coded:
    scales, words, inputs = parts["scales"], parts["qzeros"], _inputs(parts, stored)
    bits = 32 * len(parts["qweight"]) // inputs
    codes, zeros = _unpacked(parts["qweight"].T, bits, inputs), _unpacked(words, bits, scales.shape[1])
    if zeros.min() == zeros.max():
        # Symmetric. Marlin never reads these, so some files, such as Qwen3.5's, do not lower them as their config says.
        zeros = torch.zeros_like(zeros)
    elif stored.lowers_zeros:
        # To the whole word, as GPTQModel does, since a zero point of 0 has borrowed from the next.
        zeros = _unpacked(words + sum(1 << shift for shift in range(0, 32, bits)), bits, scales.shape[1])
    return _coded(codes, scales.T, zeros.T, parts.get("g_idx"), stored)


def _inputs(parts: Parts, stored: StoredFormat) -> int:
    if stored.method == "awq":
        return len(parts["qweight"])
    # The earliest GPTQ files have no g_idx.
    in_a_word = parts["scales"].shape[1] // parts["qzeros"].shape[1]
    return len(parts["g_idx"]) if "g_idx" in parts else len(parts["qweight"]) * in_a_word


def _unpacked(words: torch.Tensor, bits: int, columns: int) -> torch.Tensor:
    """The fields of each row's int32 words, the lowest first, less half their range."""
    from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32

    fields: torch.Tensor = unpack_from_int32(words, bits, torch.Size([len(words), columns]))
    return fields


def _coded(
    codes: torch.Tensor,
    scales: torch.Tensor,
    zeros: torch.Tensor | None,
    groups: torch.Tensor | None,
    stored: StoredFormat,
) -> Coded:
    """From scales for the whole matrix, for each output, for groups or for blocks."""
    grid = (*scales.shape, *[1] * (codes.ndim - scales.ndim))
    rows = _spread(codes.shape[-2], grid[-2], stored).to(codes.device)
    # compressed-tensors has written -1 throughout where there is no activation order.
    if groups is None or groups.min() < 0:
        groups = _spread(codes.shape[-1], grid[-1], stored).to(codes.device)
    scales, zeros = (
        each.float().reshape(grid)[..., rows, :]
        for each in (scales, torch.zeros_like(scales) if zeros is None else zeros)
    )
    return Coded(codes, scales, zeros, groups.long())


def _spread(length: int, count: int, stored: StoredFormat) -> torch.Tensor:
    """Which of `count` scales each place along a side has. The last may have fewer places than the others."""
    span = next((each for each in (*stored.spans, length // count) if each and ceil(length / each) == count), None)
    if span is None:
        raise ValueError(f"{length} weights cannot share {count} scales")
    return torch.arange(length) // span

"""Triton kernels for what lies between a decoder layer's matmuls, attention apart. Each sums a matmul's splits."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

_GATE_TILE = 1024


class Norm(NamedTuple):
    """An RMS norm, or none if it has no weight."""

    weight: torch.Tensor | None = None
    epsilon: float = 0.0
    # Added to the weight.
    offset: float = 0.0


_NO_NORM = Norm()


@triton.jit
def _summed(first: tl.tensor, inside: tl.tensor, stride: tl.int64, splits: tl.constexpr) -> tl.tensor:
    total = tl.load(first, inside, 0.0).to(tl.float32)
    for split in tl.static_range(1, splits):
        total += tl.load(first + split * stride, inside, 0.0)
    return total


@triton.jit
def _inverse_rms(x: tl.tensor, width: tl.constexpr, epsilon: float) -> tl.tensor:
    return tl.rsqrt(tl.sum(x * x) / width + epsilon)


@triton.jit
def _add_and_norm(
    state: tl.tensor,
    change: tl.tensor,
    out: tl.tensor,
    weight: tl.tensor,
    epsilon: float,
    offset: float,
    change_weight: tl.tensor,
    change_epsilon: float,
    change_offset: float,
    change_scale: float,
    stride: tl.int64,
    width: tl.constexpr,
    tile: tl.constexpr,
    splits: tl.constexpr,
) -> None:
    column = tl.arange(0, tile)
    place, inside = tl.program_id(0).to(tl.int64) * width + column, column < width
    if weight is not None:
        gain = tl.load(weight + column, inside, 0.0)
    x = tl.load(state + place, inside, 0.0).to(tl.float32)
    if change is not None:
        added = _summed(change + place, inside, stride, splits)
        if change_weight is not None:
            change_gain = tl.load(change_weight + column, inside, 0.0).to(tl.float32) + change_offset
            added *= _inverse_rms(added, width, change_epsilon) * change_gain
        x += added * change_scale
        tl.store(state + place, x, inside)
    if weight is not None:
        tl.store(out + place, x * _inverse_rms(x, width, epsilon) * (gain.to(tl.float32) + offset), inside)


@triton.jit
def _gate(
    both: tl.tensor,
    out: tl.tensor,
    stride: tl.int64,
    width: int,
    activation: tl.constexpr,
    tile: tl.constexpr,
    splits: tl.constexpr,
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * tile + tl.arange(0, tile)
    first, inside = both + row * 2 * width + column, column < width
    gate, up = _summed(first, inside, stride, splits), _summed(first + width, inside, stride, splits)
    if activation == "silu":
        share = tl.sigmoid(gate)
    elif activation == "gelu_tanh":
        # (1 + tanh(y)) / 2 is the sigmoid of 2y.
        share = tl.sigmoid(gate * (1.59576912 + 0.0713548163 * gate * gate))
    else:
        tl.static_assert(activation == "gelu")
        share = 0.5 + 0.5 * tl.erf(gate * 0.707106781)
    tl.store(out + row * width + column, gate * share * up, inside)


@triton.jit
def _measure_heads(
    merged: tl.tensor,
    out: tl.tensor,
    stride: tl.int64,
    epsilon: float,
    query_width: tl.constexpr,
    key_width: tl.constexpr,
    tile: tl.constexpr,
    splits: tl.constexpr,
) -> None:
    """The inverse RMS of all of a token's queries, and then of all its keys."""
    token, column = tl.program_id(0).to(tl.int64), tl.arange(0, tile)
    first = merged + token * (query_width + 2 * key_width) + column
    queries = _summed(first, column < query_width, stride, splits)
    keys = _summed(first + query_width, column < key_width, stride, splits)
    tl.store(out + 2 * token, _inverse_rms(queries, query_width, epsilon))
    tl.store(out + 2 * token + 1, _inverse_rms(keys, key_width, epsilon))


@triton.jit(do_not_specialize=["tokens", "capacity"])
def _rotate(
    merged: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    rotations: tl.tensor,
    query_scales: tl.tensor,
    start: tl.tensor,
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    inverse_rms: tl.tensor,
    stride: tl.int64,
    tokens: int,
    capacity: int,
    epsilon: float,
    offset: float,
    kv_heads: tl.constexpr,
    group: tl.constexpr,
    width: tl.constexpr,
    pairs: tl.constexpr,
    tile_heads: tl.constexpr,
    tile_half: tl.constexpr,
    splits: tl.constexpr,
) -> None:
    """One program takes a KV head of one token: its group of queries, then its key, then its value."""
    token, kv_head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    position = tl.load(start) + token % tokens
    slot, pair = tl.arange(0, tile_heads)[:, None], tl.arange(0, tile_half)[None, :]
    half: tl.constexpr = width // 2
    # The columns of each pair. Those that do not turn are paired too, and turned by nothing.
    left, right = pair, pair + half
    if pairs > 0 and pairs < half:
        left, right = tl.where(pair < pairs, pair, pair + pairs), tl.where(pair < pairs, pair + pairs, right)
    is_query, is_key, is_value, inside = slot < group, slot == group, slot == group + 1, pair < half
    head = tl.where(is_query, kv_head * group + slot, slot * kv_heads + kv_head)
    source = merged + (token * (group + 2) * kv_heads + head) * width
    first = _summed(source + left, inside & (slot < group + 2), stride, splits)
    second = _summed(source + right, inside & (slot < group + 2), stride, splits)
    cached = ((token // tokens * kv_heads + kv_head) * capacity + position) * width + 0 * slot
    tl.store(values + cached + left, first, is_value & inside)
    tl.store(values + cached + right, second, is_value & inside)
    if query_norm is not None:
        if inverse_rms is None:
            scale = tl.rsqrt(tl.sum(first * first + second * second, 1) / width + epsilon)[:, None]
        else:
            scale = tl.load(inverse_rms + 2 * token + tl.where(is_query, 0, 1))
            query_norm += tl.where(is_query, head, 0) * width
            key_norm += kv_head * width
        gain = tl.where(is_query, tl.load(query_norm + left, inside), tl.load(key_norm + left, inside))
        first *= scale * (gain.to(tl.float32) + offset)
        gain = tl.where(is_query, tl.load(query_norm + right, inside), tl.load(key_norm + right, inside))
        second *= scale * (gain.to(tl.float32) + offset)
    if rotations is not None:
        cos = tl.load(rotations + position * 2 * pairs + pair, pair < pairs, 1.0)
        sin = tl.load(rotations + position * 2 * pairs + pairs + pair, pair < pairs, 0.0)
        first, second = first * cos - second * sin, second * cos + first * sin
    tl.store(keys + cached + left, first, is_key & inside)
    tl.store(keys + cached + right, second, is_key & inside)
    if query_scales is not None:
        growth = tl.load(query_scales + position)
        first, second = first * growth, second * growth
    query = queries + (token * group * kv_heads + head) * width
    tl.store(query + left, first, is_query & inside)
    tl.store(query + right, second, is_query & inside)


def add_and_norm(
    state: torch.Tensor,
    change: torch.Tensor | None,
    norm: Norm,
    change_norm: Norm = _NO_NORM,
    change_scale: float = 1.0,
) -> torch.Tensor:
    """Adds a matmul's result, normed and then scaled, to the residual stream in place. Returns that under `norm`."""
    out, (rows, width) = state if norm.weight is None else torch.empty_like(state), state.shape
    if change is not None or norm.weight is not None:
        tile, splits = triton.next_power_of_2(width), 0 if change is None else len(change)
        arguments = state, change, out, *norm, *change_norm, change_scale, state.numel(), width, tile, splits
        _add_and_norm[(rows,)](*arguments, num_warps=_warps_for(tile))
    return out


def gate(both: torch.Tensor, dtype: torch.dtype, activation: str) -> torch.Tensor:
    """The activation of the first half of a matmul's result, times its second."""
    splits, rows, width = len(both), both.shape[1], both.shape[2] // 2
    out = both.new_empty(rows, width, dtype=dtype)
    _gate[rows, triton.cdiv(width, _GATE_TILE)](both, out, 2 * out.numel(), width, activation, _GATE_TILE, splits)
    return out


def rotate_and_cache(
    merged: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    start: torch.Tensor,
    rotations: torch.Tensor | None,
    query_scales: torch.Tensor | None,
    norms: tuple[Norm, Norm],
) -> torch.Tensor:
    """Writes a QKV matmul's keys and values from position `start`, and returns [rows, tokens, heads, width].

    `norms` are the query's and the key's, alike but for their weights. Weights wider than a head span all heads.
    """
    rows, kv_heads, capacity, width = keys.shape
    splits, count, merged_width = merged.shape
    group, stride = merged_width // (kv_heads * width) - 2, count * merged_width
    queries = keys.new_empty(rows, count // rows, group * kv_heads, width)
    (query_norm, epsilon, offset), key_norm, inverse_rms = norms[0], norms[1].weight, None
    if query_norm is not None and len(query_norm) > width:
        inverse_rms, tile = merged.new_empty(count, 2, dtype=torch.float32), triton.next_power_of_2(len(query_norm))
        arguments = merged, inverse_rms, stride, epsilon, len(query_norm), kv_heads * width, tile, splits
        _measure_heads[(count,)](*arguments, num_warps=_warps_for(tile))
    _rotate[count, kv_heads](
        *(merged, queries, keys, values, rotations, query_scales, start, query_norm, key_norm, inverse_rms, stride),
        *(count // rows, capacity, epsilon, offset, kv_heads, group, width),
        0 if rotations is None else rotations.shape[1] // 2,
        *(triton.next_power_of_2(group + 2), triton.next_power_of_2(width // 2), splits),
        num_warps=2,
    )
    return queries


def _warps_for(tile: int) -> int:
    return min(max(tile // 256, 1), 16)

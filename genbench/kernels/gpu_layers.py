"""Triton kernels for what lies between a decoder layer's products. Each sums the splits of the product before it."""

import torch
import triton
import triton.language as tl

_GATE_TILE = 1024


@triton.jit
def _summed(first: tl.tensor, inside: tl.tensor, stride: tl.int64, splits: tl.constexpr) -> tl.tensor:
    total = tl.load(first, inside, 0.0).to(tl.float32)
    for split in tl.static_range(1, splits):
        total += tl.load(first + split * stride, inside, 0.0)
    return total


@triton.jit
def _add_and_norm(
    state: tl.tensor,
    change: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    stride: tl.int64,
    epsilon: float,
    width: tl.constexpr,
    tile: tl.constexpr,
    splits: tl.constexpr,
) -> None:
    column = tl.arange(0, tile)
    place, inside = tl.program_id(0).to(tl.int64) * width + column, column < width
    gain = tl.load(weight + column, inside)
    x = tl.load(state + place, inside, 0.0).to(tl.float32)
    if change is not None:
        x += _summed(change + place, inside, stride, splits)
        tl.store(state + place, x, inside)
    tl.store(out + place, x * tl.rsqrt(tl.sum(x * x) / width + epsilon) * gain, inside)


@triton.jit
def _gate(
    both: tl.tensor,
    out: tl.tensor,
    stride: tl.int64,
    width: int,
    tile: tl.constexpr,
    splits: tl.constexpr,
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * tile + tl.arange(0, tile)
    first, inside = both + row * 2 * width + column, column < width
    gate, up = _summed(first, inside, stride, splits), _summed(first + width, inside, stride, splits)
    tl.store(out + row * width + column, gate * tl.sigmoid(gate) * up, inside)


@triton.jit(do_not_specialize=["tokens", "capacity"])
def _rotate(
    merged: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    rotations: tl.tensor,
    start: tl.tensor,
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    stride: tl.int64,
    tokens: int,
    capacity: int,
    epsilon: float,
    kv_heads: tl.constexpr,
    group: tl.constexpr,
    width: tl.constexpr,
    tile_heads: tl.constexpr,
    tile_half: tl.constexpr,
    splits: tl.constexpr,
) -> None:
    """One program takes a KV head of one token: its group of queries, then its key, then its value."""
    token, kv_head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    position = tl.load(start) + token % tokens
    member, column = tl.arange(0, tile_heads)[:, None], tl.arange(0, tile_half)[None, :]
    half: tl.constexpr = width // 2
    is_query, is_key, is_value, inside = member < group, member == group, member == group + 1, column < half
    head = tl.where(is_query, kv_head * group + member, member * kv_heads + kv_head)
    source = merged + (token * (group + 2) * kv_heads + head) * width + column
    first = _summed(source, inside & (member < group + 2), stride, splits)
    second = _summed(source + half, inside & (member < group + 2), stride, splits)
    cached = ((token // tokens * kv_heads + kv_head) * capacity + position) * width + column + 0 * member
    tl.store(values + cached, first, is_value & inside)
    tl.store(values + cached + half, second, is_value & inside)
    if query_norm is not None:
        scale = tl.rsqrt(tl.sum(first * first + second * second, 1) / width + epsilon)[:, None]
        first *= scale * tl.where(is_query, tl.load(query_norm + column, inside), tl.load(key_norm + column, inside))
        later = half + column
        second *= scale * tl.where(is_query, tl.load(query_norm + later, inside), tl.load(key_norm + later, inside))
    cos = tl.load(rotations + position * width + column, inside)
    sin = tl.load(rotations + position * width + half + column, inside)
    first, second = first * cos - second * sin, second * cos + first * sin
    tl.store(keys + cached, first, is_key & inside)
    tl.store(keys + cached + half, second, is_key & inside)
    query = queries + (token * group * kv_heads + head) * width + column
    tl.store(query, first, is_query & inside)
    tl.store(query + half, second, is_query & inside)


def add_and_norm(
    state: torch.Tensor, change: torch.Tensor | None, weight: torch.Tensor, epsilon: float
) -> torch.Tensor:
    """Adds a product to the residual stream in place, and returns the stream under an RMS norm."""
    out, (rows, width) = torch.empty_like(state), state.shape
    tile, splits = triton.next_power_of_2(width), 0 if change is None else len(change)
    arguments = state, change, weight, out, state.numel(), epsilon, width, tile, splits
    _add_and_norm[(rows,)](*arguments, num_warps=min(max(tile // 256, 1), 16))
    return out


def gate(both: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """SiLU of a product's first half, times its second."""
    splits, rows, width = len(both), both.shape[1], both.shape[2] // 2
    out = both.new_empty(rows, width, dtype=dtype)
    _gate[rows, triton.cdiv(width, _GATE_TILE)](both, out, 2 * out.numel(), width, _GATE_TILE, splits)
    return out


def rotate_and_cache(
    merged: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    rotations: torch.Tensor,
    start: torch.Tensor,
    norms: tuple[torch.Tensor | None, torch.Tensor | None],
    epsilon: float,
) -> torch.Tensor:
    """Writes a QKV product's keys and values from position `start`, and returns [rows, tokens, heads, width]."""
    rows, kv_heads, capacity, width = keys.shape
    splits, count, merged_width = merged.shape
    group = merged_width // (kv_heads * width) - 2
    queries = keys.new_empty(rows, count // rows, group * kv_heads, width)
    _rotate[count, kv_heads](
        *(merged, queries, keys, values, rotations, start, *norms, count * merged_width, count // rows, capacity),
        *(epsilon, kv_heads, group, width, triton.next_power_of_2(group + 2), triton.next_power_of_2(width // 2)),
        splits,
        num_warps=2,
    )
    return queries

"""Triton kernels for a decode step's attention. They read the length on the device, so one graph serves every step."""

from collections.abc import Callable
from functools import partial

import torch
import triton
import triton.language as tl
from torch.nn.functional import scaled_dot_product_attention

# Of queries, keys, values, the position, the window and the scale.
Attention = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor, int, float], torch.Tensor]

_MOST_SPLITS = 64
# Below any score, yet finite: a split with no positions must weigh nothing, and not give NaN.
_NO_SCORE = tl.constexpr(-1e30)
_LOG2_E = 1.4426950408889634


@triton.jit(do_not_specialize=["capacity", "window"])
def _attend(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    position: tl.tensor,
    out: tl.tensor,
    log_sums: tl.tensor,
    capacity: int,
    window: int,
    scale: float,
    group: tl.constexpr,
    width: tl.constexpr,
    tile_group: tl.constexpr,
    tile_width: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    """One program takes a share of the positions of one KV head, for all the queries that read it."""
    kv_head, split, splits = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    length = tl.load(position).to(tl.int32) + 1
    oldest = tl.maximum(length - window, 0)
    span = tl.cdiv(tl.cdiv(length - oldest, tile), splits) * tile
    first = oldest + split * span
    end = tl.minimum(first + span, length)
    member, column = tl.arange(0, tile_group), tl.arange(0, tile_width)[None, :]
    head, is_output = kv_head * group + member, (member[:, None] < group) & (column < width)
    query = tl.load(queries + head[:, None] * width + column, is_output, 0.0)
    largest, total = tl.full((tile_group,), _NO_SCORE, tl.float32), tl.zeros((tile_group,), tl.float32)
    mixed = tl.zeros((tile_group, tile_width), tl.float32)
    for start in range(first, end, tile):
        seen = start + tl.arange(0, tile)
        place, inside = (kv_head * capacity + seen[:, None]) * width + column, (seen[:, None] < end) & (column < width)
        key, value = tl.load(keys + place, inside, 0.0), tl.load(values + place, inside, 0.0)
        scores = tl.where(seen[None, :] < end, tl.dot(query, tl.trans(key), input_precision="ieee") * scale, _NO_SCORE)
        raised = tl.maximum(largest, tl.max(scores, 1))
        weights, kept = tl.exp2(scores - raised[:, None]), tl.exp2(largest - raised)
        mixed = tl.dot(weights.to(value.dtype), value, mixed * kept[:, None], input_precision="ieee")
        largest, total = raised, total * kept + tl.sum(weights, 1)
    total = tl.where(first < end, total, 1.0)
    tl.store(out + (head[:, None] * splits + split) * width + column, mixed / total[:, None], is_output)
    if log_sums is not None:
        tl.store(log_sums + head * splits + split, largest + tl.log2(total), member < group)


@triton.jit
def _merge(
    parts: tl.tensor,
    log_sums: tl.tensor,
    out: tl.tensor,
    width: tl.constexpr,
    tile_width: tl.constexpr,
    splits: tl.constexpr,
) -> None:
    head, column = tl.program_id(0).to(tl.int64), tl.arange(0, tile_width)
    part = head * splits + tl.arange(0, splits)
    logs, mixed = tl.load(log_sums + part), tl.load(parts + part[:, None] * width + column, column[None, :] < width)
    weights = tl.exp2(logs - tl.max(logs))
    tl.store(out + head * width + column, tl.sum(mixed * weights[:, None], 0) / tl.sum(weights), column < width)


def split_attention(
    queries: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    position: torch.Tensor,
    window: int,
    scale: float,
    splits: int,
    tile: int = 64,
) -> torch.Tensor:
    """Over the last `window` positions up to `position`. It reads no others. `splits` is a power of two."""
    rows, kv_heads, capacity, width = keys.shape
    heads, tile_width = queries.shape[2], triton.next_power_of_2(width)
    out = parts = torch.empty_like(queries)
    log_sums = None
    if splits > 1:
        parts = queries.new_empty(rows * heads, splits, width, dtype=torch.float32)
        log_sums = parts.new_empty(rows * heads, splits)
    _attend[rows * kv_heads, splits](
        *(queries, keys, values, position, parts, log_sums, capacity, window, scale * _LOG2_E, heads // kv_heads),
        *(width, max(triton.next_power_of_2(heads // kv_heads), 16), tile_width, tile),
        num_stages=3,
    )
    if splits > 1:
        _merge[(rows * heads,)](parts, log_sums, out, width, tile_width, splits)
    return out


def plain_attention(
    queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, position: torch.Tensor, window: int, scale: float
) -> torch.Tensor:
    """torch's own, over the whole cache under a mask. The heads of a group pass for several queries of one head."""
    age = position - torch.arange(keys.shape[2], device=keys.device)
    grouped = queries.view(*keys.shape[:2], -1, keys.shape[3])
    mixed = scaled_dot_product_attention(grouped, keys, values, ((age >= 0) & (age < window))[None], scale=scale)
    return mixed.reshape(queries.shape)


def attention_kernels(kv_heads: int, length: int, multiprocessors: int) -> dict[str, Attention]:
    """Those worth racing, for this many KV heads over all rows."""
    kernels: dict[str, Attention] = {"torch, masked": plain_attention}
    for tile in (32, 64, 128):
        most = min(triton.next_power_of_2(triton.cdiv(length, tile)), _MOST_SPLITS)
        filling = triton.next_power_of_2(triton.cdiv(multiprocessors, kv_heads))
        for splits in sorted({1, *(min(each, most) for each in (max(filling // 2, 1), filling, 2 * filling))}):
            kernels[f"Triton, tiles of {tile} in {splits}"] = partial(split_attention, splits=splits, tile=tile)
    return kernels

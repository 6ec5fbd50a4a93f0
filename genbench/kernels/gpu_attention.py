"""Triton kernels for attention. A step's read the length on the device, so one graph serves every step."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch.nn.functional import scaled_dot_product_attention


class Scores(NamedTuple):
    """How a layer scores its keys."""

    # The positions that a query sees, its own among them.
    window: int
    scale: float
    cap: float | None = None

    def are_plain(self, tokens: int) -> bool:
        """Whether torch's flash attention takes a prompt of this length. It has no window and no cap."""
        return not self.cap and self.window >= tokens


# Of queries, keys, values and the position.
Attention = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor, Scores], torch.Tensor]

_MOST_SPLITS = 64
# The values in a tile of keys. More would not fit in the 99 KiB of shared memory that some cards have.
_LARGEST_TILE = 128 * 128
# Below any score, yet finite: a split with no positions must weigh nothing, and not give NaN.
_NO_SCORE = tl.constexpr(-1e30)
_LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def _scores(query: tl.tensor, key: tl.tensor, scale: float, cap: float) -> tl.tensor:
    """In powers of two."""
    products = tl.dot(query, tl.trans(key), input_precision="ieee")
    if cap is None:
        scores = products * (scale * _LOG2_E)
    else:
        # tanh(x) is twice the sigmoid of 2x, less 1.
        scores = (2 * tl.sigmoid(products * (2 * scale / cap)) - 1) * (cap * _LOG2_E)
    return scores


@triton.jit
def _mix(
    scores: tl.tensor, value: tl.tensor, mixed: tl.tensor, largest: tl.tensor, total: tl.tensor
) -> tuple[tl.tensor, ...]:
    """Adds a tile of positions to a softmax that is not yet divided by its total."""
    raised = tl.maximum(largest, tl.max(scores, 1))
    weights, kept = tl.exp2(scores - raised[:, None]), tl.exp2(largest - raised)
    mixed = tl.dot(weights.to(value.dtype), value, mixed * kept[:, None], input_precision="ieee")
    return mixed, raised, total * kept + tl.sum(weights, 1)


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
    cap: float,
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
    slot, column = tl.arange(0, tile_group), tl.arange(0, tile_width)[None, :]
    head, is_output = kv_head * group + slot, (slot[:, None] < group) & (column < width)
    query = tl.load(queries + head[:, None] * width + column, is_output, 0.0)
    largest, total = tl.full((tile_group,), _NO_SCORE, tl.float32), tl.zeros((tile_group,), tl.float32)
    mixed = tl.zeros((tile_group, tile_width), tl.float32)
    for start in range(first, end, tile):
        seen = start + tl.arange(0, tile)
        place, inside = (kv_head * capacity + seen[:, None]) * width + column, (seen[:, None] < end) & (column < width)
        key, value = tl.load(keys + place, inside, 0.0), tl.load(values + place, inside, 0.0)
        scores = tl.where(seen[None, :] < end, _scores(query, key, scale, cap), _NO_SCORE)
        mixed, largest, total = _mix(scores, value, mixed, largest, total)
    total = tl.where(first < end, total, 1.0)
    tl.store(out + (head[:, None] * splits + split) * width + column, mixed / total[:, None], is_output)
    if log_sums is not None:
        tl.store(log_sums + head * splits + split, largest + tl.log2(total), slot < group)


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
    scores: Scores,
    splits: int,
    tile: int = 64,
) -> torch.Tensor:
    """Over the window that ends at `position`. It reads no other positions. `splits` is a power of two."""
    rows, kv_heads, capacity, width = keys.shape
    heads, tile_width = queries.shape[2], triton.next_power_of_2(width)
    out = parts = torch.empty_like(queries)
    log_sums = None
    if splits > 1:
        parts = queries.new_empty(rows * heads, splits, width, dtype=torch.float32)
        log_sums = parts.new_empty(rows * heads, splits)
    _attend[rows * kv_heads, splits](
        *(queries, keys, values, position, parts, log_sums, capacity, *scores, heads // kv_heads),
        *(width, max(triton.next_power_of_2(heads // kv_heads), 16), tile_width, tile),
        # Three stages of the largest tile would not fit.
        num_stages=3 if tile * tile_width < _LARGEST_TILE else 2,
        # Given no limit, ptxas spills on sm_90 to save a few registers. Shared memory limits the occupancy anyway.
        maxnreg=255,
    )
    if splits > 1:
        _merge[(rows * heads,)](parts, log_sums, out, width, tile_width, splits)
    return out


def plain_attention(
    queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, position: torch.Tensor, scores: Scores
) -> torch.Tensor:
    """torch's own, over the whole cache under a mask. The heads of a group pass for several queries of one head."""
    age = position - torch.arange(keys.shape[2], device=keys.device)
    grouped = queries.view(*keys.shape[:2], -1, keys.shape[3])
    is_seen = ((age >= 0) & (age < scores.window))[None]
    if scores.cap:
        capped = ((grouped @ keys.mT).float() * (scores.scale / scores.cap)).tanh() * scores.cap
        mixed = capped.where(is_seen, -torch.inf).softmax(-1).to(values.dtype) @ values
    else:
        mixed = scaled_dot_product_attention(grouped, keys, values, is_seen, scale=scores.scale)
    return mixed.reshape(queries.shape)


def attention_kernels(kv_heads: int, width: int, length: int, multiprocessors: int) -> dict[str, Attention]:
    """The candidates for the autotuner, for this many KV heads over all rows."""
    kernels: dict[str, Attention] = {"torch, masked": plain_attention}
    for tile in (each for each in (32, 64, 128) if each * triton.next_power_of_2(width) <= _LARGEST_TILE):
        most = min(triton.next_power_of_2(triton.cdiv(length, tile)), _MOST_SPLITS)
        filling = triton.next_power_of_2(triton.cdiv(multiprocessors, kv_heads))
        for splits in sorted({1, *(min(each, most) for each in (max(filling // 2, 1), filling, 2 * filling))}):
            kernels[f"Triton, tiles of {tile} in {splits}"] = partial(split_attention, splits=splits, tile=tile)
    return kernels


@triton.jit(do_not_specialize=["tokens", "capacity", "window"])
def _attend_prompt(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    out: tl.tensor,
    tokens: int,
    capacity: int,
    window: int,
    scale: float,
    cap: float,
    heads: tl.constexpr,
    group: tl.constexpr,
    width: tl.constexpr,
    tile_tokens: tl.constexpr,
    tile_width: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    """One program takes a tile of one head's queries, and reads only the keys that some of them see."""
    head, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * tile_tokens
    token, column = first + tl.arange(0, tile_tokens)[:, None], tl.arange(0, tile_width)[None, :]
    own = head // heads * tokens * heads * width + head % heads * width + token.to(tl.int64) * heads * width + column
    is_output, end = (token < tokens) & (column < width), tl.minimum(first + tile_tokens, tokens)
    query, cached = tl.load(queries + own, is_output, 0.0), head // group * capacity * width
    largest, total = tl.full((tile_tokens,), _NO_SCORE, tl.float32), tl.zeros((tile_tokens,), tl.float32)
    mixed = tl.zeros((tile_tokens, tile_width), tl.float32)
    for start in range(tl.maximum(first + 1 - window, 0), end, tile):
        seen = start + tl.arange(0, tile)
        place, inside = seen[:, None] * width + column, (seen[:, None] < end) & (column < width)
        key, value = tl.load(keys + cached + place, inside, 0.0), tl.load(values + cached + place, inside, 0.0)
        # What a query gathers before its window begins weighs nothing once it meets a real score.
        age = token - seen[None, :]
        scores = tl.where((age >= 0) & (age < window), _scores(query, key, scale, cap), _NO_SCORE)
        mixed, largest, total = _mix(scores, value, mixed, largest, total)
    tl.store(out + own, mixed / total[:, None], is_output)


def prompt_attention(queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, scores: Scores) -> torch.Tensor:
    """For whole prompts, whose keys and values begin the cache."""
    rows, tokens, heads, width = queries.shape
    kv_heads, capacity = keys.shape[1:3]
    if scores.are_plain(tokens):
        return _causal_attention(queries, keys[:, :, :tokens], values[:, :, :tokens], scores.scale)
    out, tile_width = torch.empty_like(queries), triton.next_power_of_2(width)
    # Fewer for wide heads and for float32, to fit the registers and the shared memory.
    tile_tokens = min(128, max(16, 2 * _LARGEST_TILE // (tile_width * queries.element_size())))
    tile = 32 if tile_tokens >= 64 else 16
    _attend_prompt[rows * heads, triton.cdiv(tokens, tile_tokens)](
        *(queries, keys, values, out, tokens, capacity, *scores, heads, heads // kv_heads, width),
        *(tile_tokens, tile_width, tile),
        num_warps=8,
        num_stages=2,
        maxnreg=255,
    )
    return out


def _causal_attention(queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, scale: float) -> torch.Tensor:
    queries = queries.transpose(1, 2)
    # Of the fused kernels only flash attention shares KV heads, and it has no float32.
    if queries.dtype == torch.float32:
        keys, values = (each.repeat_interleave(queries.shape[1] // each.shape[1], 1) for each in (keys, values))
    shared = keys.shape[1] != queries.shape[1]
    mixed = scaled_dot_product_attention(queries, keys, values, is_causal=True, scale=scale, enable_gqa=shared)
    return mixed.transpose(1, 2)

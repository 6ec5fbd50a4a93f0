"""A KV cache that is allocated once, and a transformers model's forward pass over it."""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention
from transformers.cache_utils import Cache, DynamicCache, DynamicLayer, DynamicSlidingWindowLayer
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from genbench.core.errors import Unsupported
from genbench.core.format import format_bytes
from genbench.models.codebooks import streams_of
from genbench.models.rotary import LengthDependentRotary
from genbench.targets.base import Target

# Keys and values of layer 0, then of layer 1, and so on: each [rows, heads, capacity, head width].
KVCache = list[torch.Tensor]
# A step's outcome: each row's largest logit, and its token. For a codebook model: all logits, and a token a stream.
Choice = tuple[torch.Tensor, torch.Tensor]

# transformers renamed the argument within version 5.
_CACHE_NAMES = ("cache", "past_key_values")
# Arguments that change attention's scores, and that only transformers' own function handles.
_SCORE_OPTIONS = ("position_bias", "softcap", "s_aux", "head_mask")


@dataclass(frozen=True)
class CacheLayout:
    """The shape of each buffer, read off the cache that transformers itself built for the model."""

    samples: Sequence[torch.Tensor]
    # For each layer, how far back it attends, if not to the start.
    windows: Sequence[int | None]

    @classmethod
    def of(cls, output: Any) -> "CacheLayout":
        cache: Any = next((output[name] for name in _CACHE_NAMES if name in output), None)
        plain = (DynamicLayer, DynamicSlidingWindowLayer)
        held = list(getattr(cache, "layers", ()))
        # Gemma 3n's and 4's last layers read the keys and values of earlier ones, and hold none.
        while held and type(held[-1]).__name__ == "DummyLayer":
            held.pop()
        if type(cache) is not DynamicCache or any(type(layer) not in plain for layer in held):
            raise Unsupported("the model keeps a state other than plain keys and values. Use --engine generate.")
        layers = [layer for layer in held if layer.is_initialized]
        return cls(
            samples=[tensor for layer in layers for tensor in (layer.keys, layer.values)],
            windows=[layer.sliding_window if layer.is_sliding else None for layer in layers],
        )

    def bytes_per_token(self) -> int:
        return sum(each.shape[1] * each.shape[3] * each.element_size() for each in self.samples)

    def allocate(self, rows: int, capacity: int) -> KVCache:
        return [each.new_empty(rows, each.shape[1], capacity, each.shape[3]) for each in self.samples]


class _Layer(DynamicLayer):  # type: ignore[misc]
    """Writes in place, and hands back only the filled part that is within the layer's window.

    To the model it looks like transformers' growing cache, which is what all architectures are tested with.
    """

    def __init__(
        self, keys: torch.Tensor, values: torch.Tensor, window: int | None, filled: int, positions: torch.Tensor
    ) -> None:
        super().__init__()
        self.keys, self.values, self.filled, self.positions = keys, values, filled, positions
        self.first = 0 if window is None or filled + 1 < window else filled + 1 - window
        self.is_sliding = window is not None
        self.is_initialized = True

    def update(self, keys: torch.Tensor, values: torch.Tensor, *_: Any, **__: Any) -> tuple[torch.Tensor, ...]:
        self.keys.index_copy_(2, self.positions, keys)
        self.values.index_copy_(2, self.positions, values)
        self.filled = self.filled + keys.shape[2]
        return self.keys[:, :, self.first : self.filled], self.values[:, :, self.first : self.filled]

    def get_seq_length(self) -> int:
        return self.filled

    def get_mask_sizes(self, *_: Any) -> tuple[int, int]:
        return self.filled + self.positions.shape[0] - self.first, self.first


class _WholeLayer(DynamicLayer):  # type: ignore[misc]
    """Hands back the whole buffer, so that no size depends on the position. The model's mask hides the rest."""

    # transformers then builds that mask, even for a single query.
    is_compileable = True

    def __init__(self, keys: torch.Tensor, values: torch.Tensor, window: int | None, positions: torch.Tensor) -> None:
        super().__init__()
        self.keys, self.values, self.positions = keys, values, positions
        self.is_sliding = window is not None
        self.is_initialized = True

    def update(self, keys: torch.Tensor, values: torch.Tensor, *_: Any, **__: Any) -> tuple[torch.Tensor, ...]:
        return self.keys.index_copy_(2, self.positions, keys), self.values.index_copy_(2, self.positions, values)

    def get_seq_length(self) -> torch.Tensor:
        return self.positions[0]

    def get_mask_sizes(self, *_: Any) -> tuple[int, int]:
        return self.keys.shape[2], 0


class CachedModel:
    """A transformers model over our cache. Its forward passes return the logits of the last position."""

    def __init__(self, module: Any, target: Target, sample: Any, capacity_multiple: int) -> None:
        self.module, self.target = module, target
        # A short output of `generate`. Its cache shows the layout, and its logits are what a step is checked against.
        self.sample, self.layout = sample, CacheLayout.of(sample)
        # 0 for a language model.
        self.streams = streams_of(module)
        self.rotary = LengthDependentRotary(module)
        self._capacity_multiple = capacity_multiple
        self._windows = tuple(self.layout.windows)
        self._accepts = frozenset(inspect.signature(module.forward).parameters)
        self._cache_name = next((name for name in _CACHE_NAMES if name in self._accepts), _CACHE_NAMES[-1])
        self.computes_all_logits = "logits_to_keep" not in self._accepts

    def check_cache_serves(self, prompt: torch.Tensor, new_tokens: int) -> None:
        """Raises Unsupported if the cache would go stale on the way, and MemoryError if it cannot fit."""
        rows, first = prompt.shape
        if self.rotary.changes(first, first + new_tokens - 1):
            raise Unsupported(
                f"the model changes its position encoding at token {self.rotary.switch}, which voids the cache. "
                "Use --engine generate."
            )
        needed = rows * self._capacity(prompt, new_tokens) * self.layout.bytes_per_token()
        if needed > (available := self.target.available_memory()):
            raise MemoryError(f"the KV cache needs {format_bytes(needed)}, and {format_bytes(available)} is free")

    def allocate(self, prompt: torch.Tensor, new_tokens: int) -> KVCache:
        """Left unwritten. A host hands out memory only as it is written, so until then a compiler can use it."""
        self.check_cache_serves(prompt, new_tokens)
        return self.layout.allocate(len(prompt), self._capacity(prompt, new_tokens))

    def first_inputs(self, prompt: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Tokens in the shape that a decode step takes, and the position of the first step."""
        rows, first = prompt.shape
        tokens = prompt.new_zeros((rows, self.streams) if self.streams else (rows,))
        return tokens, torch.full((1,), first, device=prompt.device)

    def extend(self, ids: torch.Tensor, start: int, cache: KVCache) -> torch.Tensor:
        """For ids that follow the `start` positions which the cache holds."""
        return self.forward(ids, torch.arange(start, start + ids.shape[1], device=ids.device), start, cache)

    def step(self, cache: KVCache, tokens: torch.Tensor, position: int) -> Choice:
        return self.choose(self.extend(tokens[:, None], position, cache))

    def masked_step(self, ids: torch.Tensor, position: int, cache: KVCache) -> torch.Tensor:
        """A decode step by the route that a CUDA graph takes, on which no size depends on the position."""
        with grouped_decode_attention():
            return self.forward(ids, torch.full((1,), position, device=ids.device), None, cache)

    def forward(self, ids: torch.Tensor, positions: torch.Tensor, filled: int | None, cache: KVCache) -> torch.Tensor:
        """With `filled` None, it attends over the whole cache, whose unfilled part must be finite."""
        layers = [
            _WholeLayer(keys, values, window, positions)
            if filled is None
            else _Layer(keys, values, window, filled, positions)
            for keys, values, window in zip(cache[::2], cache[1::2], self._windows, strict=True)
        ]
        optional = {"position_ids": positions.expand(len(ids), -1), "cache_position": positions, "logits_to_keep": 1}
        arguments = {name: value for name, value in optional.items() if name in self._accepts}
        arguments[self._cache_name] = Cache(layers=layers)
        logits: torch.Tensor = self.module(input_ids=ids, use_cache=True, return_dict=True, **arguments).logits
        return logits[:, -1]

    def choose(self, logits: torch.Tensor) -> Choice:
        if self.streams:
            return logits, logits.unflatten(-1, (self.streams, -1)).argmax(-1)
        largest, tokens = logits.max(-1)
        return largest, tokens

    def _capacity(self, prompt: torch.Tensor, new_tokens: int) -> int:
        length = prompt.shape[1] + new_tokens
        return length + -length % self._capacity_multiple


def zeroed(cache: KVCache) -> KVCache:
    for buffer in cache:
        buffer.zero_()
    return cache


def rows_of(cache: KVCache, rows: slice) -> KVCache:
    return [buffer[rows] for buffer in cache]


@contextmanager
def grouped_decode_attention() -> Iterator[None]:
    """Given a mask, transformers copies each KV head once for every query head that shares it, at every step."""
    ALL_ATTENTION_FUNCTIONS["sdpa"] = _attend_by_group
    try:
        yield
    finally:
        del ALL_ATTENTION_FUNCTIONS["sdpa"]


def _attend_by_group(
    module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, attention_mask: Any, **options: Any
) -> Any:
    rows, heads, queries, width = query.shape
    plain = queries == 1 and attention_mask is not None and attention_mask.shape[1] == 1
    if not plain or any(options.get(name) is not None for name in _SCORE_OPTIONS):
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    # The heads of a group pass for several queries of one head.
    grouped = query.reshape(rows, key.shape[1], -1, width)
    output = scaled_dot_product_attention(grouped, key, value, attention_mask, scale=options.get("scaling"))
    return output.reshape(rows, 1, heads, -1), None

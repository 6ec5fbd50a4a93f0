"""What the decode loop is made of: a KV cache, a prefill and a step, built for each case."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from transformers.pytorch_utils import Conv1D

from genbench.core.case import Compilation, Notice
from genbench.engines.base import EngineObserved
from genbench.engines.cache import CachedModel, Choice, KVCache, rows_of, zeroed
from genbench.engines.check import Forward, require_row
from genbench.targets.base import Target

# Takes the prompt, and fills the cache.
Prefill = Callable[[torch.Tensor], Choice]
# Takes each row's token, and their position.
Step = Callable[[torch.Tensor, int], Choice]
# From tokens and their position, both on the device, to all logits and what was chosen from them.
# No size in it may depend on the position.
StaticStep = Callable[[torch.Tensor, torch.Tensor], tuple[torch.Tensor, Choice]]

# The estimate of a prefill's memory is rough, and on a CPU running out is fatal, so half of what is free is kept back.
_USABLE_SHARE = 0.5


class Chunk(NamedTuple):
    rows: int
    tokens: int

    def halved(self) -> "Chunk | None":
        """Rows first: splitting a row's tokens costs its attention the fast causal path."""
        if self.rows > 1:
            return Chunk(-(-self.rows // 2), self.tokens)
        return Chunk(1, -(-self.tokens // 2)) if self.tokens > 1 else None


class ChunkPlan:
    """How much of a batch to prefill at once, going by the memory that is free once the cache is written."""

    def __init__(self, model: CachedModel, prompt: torch.Tensor, *, splits: bool = True) -> None:
        """It does not split for a prefill whose working memory is small at any size."""
        self._model = model
        self.whole = self.chunk = Chunk(*prompt.shape)
        if not splits:
            return
        per_token = activation_bytes_per_token(model.module, self.whole.tokens, all_logits=model.computes_all_logits)
        own = largest_chunk(self.whole, per_token, model.target.available_memory())
        # Ranks prefill in step.
        self.chunk = min(model.target.ranks.exchange(own))

    def prefill(self, forward: Forward, cache: KVCache, prompt: torch.Tensor) -> Choice:
        choices, chunk, length = [], self.chunk, prompt.shape[1]
        # A first chunk that ended before longrope's switch would be rotated as a short sequence is.
        switch = self._model.rotary.switch or length
        first_end = max(chunk.tokens, switch + 1) if switch < length else chunk.tokens
        edges = [0, *range(first_end, length, chunk.tokens), length]
        for first_row in range(0, len(prompt), chunk.rows):
            rows = slice(first_row, first_row + chunk.rows)
            own_cache = rows_of(cache, rows)
            for start, end in pairwise(edges):
                logits = forward(prompt[rows, start:end], start, own_cache)
            choices.append(self._model.choose(logits))
        return torch.cat([logits for logits, _ in choices]), torch.cat([tokens for _, tokens in choices])

    def shrink_to_fit(self, run: Callable[[], object]) -> None:
        """Call something that prefills, and halve the chunk for as long as it runs out of memory."""
        while True:
            try:
                run()
                return
            except Exception as error:
                smaller, target = self.chunk.halved(), self._model.target
                # One rank cannot start again while the others wait for its part of a sum.
                if smaller is None or target.ranks.size > 1 or not target.is_out_of_memory(error):
                    raise
                self.chunk = smaller

    def observed(self) -> EngineObserved:
        chunk, whole = self.chunk, self.whole
        return {
            "prefill_chunks": -(-whole.rows // chunk.rows) * -(-whole.tokens // chunk.tokens),
            "prefill_chunk_rows": chunk.rows,
            "prefill_chunk_tokens": chunk.tokens,
        }


@dataclass
class Parts:
    """For one batch size and length. Dropping it frees all that the case allocated."""

    cache: KVCache
    chunks: ChunkPlan
    prefill: Prefill
    step: Step
    compilation: Compilation | None = None
    observed: EngineObserved = field(default_factory=EngineObserved)
    warnings: list[Notice] = field(default_factory=list)
    # Whether the step multiplies by weight-only codes as they are.
    reads_codes: bool = False

    @classmethod
    def with_eager_prefill(cls, model: CachedModel, cache: KVCache, prompt: torch.Tensor, step: Step) -> "Parts":
        """A prefill is a few large matmuls, which gain little from compiling."""
        zeroed(cache)
        chunks = ChunkPlan(model, prompt)
        return cls(cache, chunks, partial(chunks.prefill, model.extend, cache), step)


class GraphedStep:
    """Any step, recorded once as a CUDA graph. Zero the cache first: a mask hides its unfilled part, but not a NaN.

    A graph holds fixed addresses, so its inputs are overwritten in place, and its outputs by the next replay. It does
    not keep alive what it reads. The function that was recorded does, so that is kept too.
    """

    def __init__(self, step: StaticStep, tokens: torch.Tensor, positions: torch.Tensor, target: Target) -> None:
        self.tokens, self._positions = tokens, positions
        self._recorded = partial(step, tokens, positions)
        self._replay = target.capture(self._recorded)

    def __call__(self, tokens: torch.Tensor, position: int) -> Choice:
        logits, tokens = self.replay(tokens, position)[1]
        # The tokens are used at once, but the logits are read only after the last step.
        return logits.clone(), tokens

    def replay(self, tokens: torch.Tensor, position: int) -> tuple[torch.Tensor, Choice]:
        self.tokens.copy_(tokens)
        self._positions.fill_(position)
        return self._replay()


class GraphedPrefill:
    """The same for a prefill."""

    def __init__(self, prefill: Prefill, prompt: torch.Tensor, target: Target) -> None:
        self._prompt = prompt.clone()
        self._recorded = partial(prefill, self._prompt)
        self._replay = target.capture(self._recorded)

    def __call__(self, prompt: torch.Tensor) -> Choice:
        self._prompt.copy_(prompt)
        logits, tokens = self._replay()
        return logits.clone(), tokens


def check_replay(model: CachedModel, parts: Parts, prompt: torch.Tensor, new_tokens: int) -> None:
    """Raises Unsupported unless the graph that will be timed gives the model's own logits, after this very prompt."""
    assert isinstance(parts.step, GraphedStep)
    parts.chunks.shrink_to_fit(partial(parts.prefill, prompt))
    rows, first = prompt.shape
    tokens = torch.arange(1, parts.step.tokens.numel() + 1, device=prompt.device).view_as(parts.step.tokens)
    # A second position shows a graph that kept the first.
    for position in range(first, first + min(new_tokens - 1, 2)):
        tokens = tokens * 7 % min(model.module.config.get_text_config(decoder=True).vocab_size, 101)
        logits = parts.step.replay(tokens, position)[0]
        for row in {0, rows - 1}:
            one = slice(row, row + 1)
            require_row(model, logits[one], tokens[one, None], position, rows_of(parts.cache, one))


def largest_chunk(whole: Chunk, bytes_per_token: int, available_bytes: int) -> Chunk:
    chunk = whole
    while chunk.rows * chunk.tokens * bytes_per_token > available_bytes * _USABLE_SHARE:
        if (smaller := chunk.halved()) is None:
            break
        chunk = smaller
    return chunk


def activation_bytes_per_token(model: Any, prompt_tokens: int, *, all_logits: bool) -> int:
    """An upper estimate of what one layer holds at once, at four bytes a value."""
    config = model.config.get_text_config(decoder=True)
    head = model.get_output_embeddings()
    widths = [
        module.nf if isinstance(module, Conv1D) else getattr(module, "out_features", 0)
        for module in model.modules()
        if module is not head
    ]
    inner = getattr(config, "intermediate_size", None) or 0
    widest = max(*widths, *(inner if isinstance(inner, list) else [inner]))
    values = 4 * widest + 8 * model.get_input_embeddings().weight.shape[-1]
    # Plain attention holds its scores for every head; a fused one holds at most a mask.
    score_copies = 3 * config.num_attention_heads if config._attn_implementation == "eager" else 2
    return 4 * int(values + score_copies * prompt_tokens + (2 * config.vocab_size if all_logits else 0))

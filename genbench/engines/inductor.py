"""Any model's decode step under torch.compile, and the helpers that every user of torch.compile needs."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch._dynamo.utils import counters
from torch.overrides import TorchFunctionMode

from genbench.core.case import Compilation
from genbench.core.errors import Unsupported, summarize
from genbench.engines.base import AttentionWatch
from genbench.engines.cache import CachedModel, Choice, KVCache, grouped_decode_attention, zeroed
from genbench.engines.parts import GraphedStep, Parts, Step, check_replay
from genbench.models import experts
from genbench.models.integer import WeightOnlyLinear
from genbench.targets.base import Target
from genbench.targets.host import is_host_fault

REMEDY = "Use --engine eager."
# Every batch size is a graph of its own. Past torch's default of 8 it would stop compiling.
_MAX_GRAPHS = 100_000


class GraphCounts(NamedTuple):
    """The graphs that this process has compiled, and how often it did and did not find their code on disk."""

    compiled: int
    hits: int
    misses: int


def allow_compiling() -> None:
    """Raises Unsupported if it is switched off."""
    if torch._dynamo.config.disable or os.environ.get("TORCHDYNAMO_DISABLE") == "1":
        raise Unsupported("torch.compile is switched off. Unset TORCH_COMPILE_DISABLE and TORCHDYNAMO_DISABLE.")
    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = _MAX_GRAPHS


def graph_counts() -> GraphCounts:
    disk = counters["inductor"]
    return GraphCounts(counters["stats"]["unique_graphs"], disk["fxgraph_cache_hit"], disk["fxgraph_cache_miss"])


def compilation_since(before: GraphCounts, elapsed_s: float) -> Compilation | None:
    graphs, hits, misses = (now - then for now, then in zip(graph_counts(), before, strict=True))
    if not graphs:
        return None
    # A graph with a backward pass looks twice.
    return Compilation(time_s=elapsed_s, cache="cached" if hits >= graphs and not misses else "cold")


def is_resource_error(error: Exception, target: Target) -> bool:
    """Such an error says nothing of whether the code can run, so it is no reason to try a slower path."""
    return target.is_out_of_memory(error) or is_host_fault(str(error))


def refusal_of(error: Exception, target: Target) -> str:
    """Why compiling failed. It raises the error again if that says nothing of whether the code can compile."""
    if is_resource_error(error, target):
        raise error
    return str(error) if isinstance(error, Unsupported) else f"torch.compile failed ({summarize(error, 200)}). {REMEDY}"


class _MultiplyAndSum(TorchFunctionMode):
    """Turns each linear layer into multiply-and-sum, so that Inductor writes the loop itself."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.nn.functional.linear and not kwargs:
            inputs, weight = args[:2]
            bias = args[2] if len(args) > 2 else None
            outputs = (inputs.unsqueeze(-2) * weight).sum(-1)
            return outputs if bias is None else outputs + bias
        return func(*args, **(kwargs or {}))


class InductorBackend:
    """Builds the parts for any model. One compiled graph serves every length of a batch size."""

    def __init__(self, model: CachedModel) -> None:
        self._model = model
        self._multiply_and_sum = False
        # A failure can take minutes, so each batch size fails only once.
        self._failures: dict[int, str] = {}

    def build(self, prompt: torch.Tensor, new_tokens: int, attention: AttentionWatch) -> Parts:
        model, target, rows = self._model, self._model.target, len(prompt)
        if rows in self._failures:
            raise Unsupported(self._failures[rows])
        cache, before = model.allocate(prompt, new_tokens), graph_counts()
        self._multiply_and_sum = target.prefers_multiply_and_sum(model.module.dtype, rows)
        experts_kernel = self._choose_experts(rows)
        try:
            if target.replays_graphs:
                step, elapsed_s = self._graphed_step(cache, prompt, attention)
            else:
                step, elapsed_s = self._dynamic_step(cache, prompt, new_tokens)
        except Exception as error:
            self._failures[rows] = refusal_of(error, target)
            raise Unsupported(self._failures[rows]) from error
        parts = Parts.with_eager_prefill(model, cache, prompt, step)
        parts.compilation = compilation_since(before, elapsed_s)
        weight_only = [each for each in model.module.modules() if isinstance(each, WeightOnlyLinear)]
        parts.reads_codes = all(each.reads_codes(rows) for each in weight_only)
        if experts_kernel:
            parts.observed["decode_experts_kernel"] = experts_kernel
        if self._multiply_and_sum:
            # Quantized layers and GPT-2's Conv1D keep their library's matmul.
            linears = sum(type(each) is torch.nn.Linear for each in model.module.modules())
            parts.observed["multiply_and_sum_layers"] = linears
        if target.replays_graphs:
            with _with_remedy():
                check_replay(model, parts, prompt, new_tokens)
            parts.observed |= {"cuda_graph": True, "decode_attention_length": cache[0].shape[2]}
            if parts.reads_codes and any(each.splits for each in weight_only):
                parts.observed["quantization_kernel"] = "genbench's, in Triton, for decoding"
        return parts

    def _choose_experts(self, rows: int) -> str | None:
        """For plain experts. Returns what the step will run them by, if that is not what the prefill does."""
        module, target = self._model.module, self._model.target
        # Inductor's loop for a CPU would stride through transposed experts, more slowly than the library.
        sums_faster = self._multiply_and_sum and not any(map(experts.is_transposed, module.modules()))
        # Without a kernel for it, torch's grouped product waits for the host, which a CUDA graph cannot.
        gathers = sums_faster or target.replays_graphs
        has_kernel = module.device.type == "cuda" and torch.cuda.get_device_capability(module.device)[0] in (9, 10)
        keeps_transformers = has_kernel and module.dtype == torch.bfloat16 and rows > 1
        if not experts.compile_plain(module, gathers=gathers, keeps_transformers=keeps_transformers):
            return None
        return "multiply-and-sum over each token's experts" if gathers else "a product for each expert with a token"

    def _dynamic_step(self, cache: KVCache, prompt: torch.Tensor, new_tokens: int) -> tuple[Step, float]:
        """A step over the filled part of the cache, and the seconds that compiling it took."""

        def step(tokens: torch.Tensor, position: int) -> Choice:
            # The length travels as the size of an empty tensor, which torch.compile can be told will vary.
            span = torch.empty(position + 1, 0)
            torch._dynamo.mark_dynamic(span, 0)
            return self._run(tokens, torch.full((1,), position, device=tokens.device), cache, span)[1]

        for buffer in cache:
            torch._dynamo.maybe_mark_dynamic(buffer, 2)
        (tokens, _), first, elapsed_s = self._model.first_inputs(prompt), prompt.shape[1], 0.0
        # The last step too: a sliding window that fills on the way needs a second graph.
        for position in (first, first + new_tokens - 2):
            before, started = graph_counts(), time.perf_counter()
            step(tokens, position)
            if graph_counts().compiled > before.compiled:
                elapsed_s += time.perf_counter() - started
        return step, elapsed_s

    def _graphed_step(self, cache: KVCache, prompt: torch.Tensor, attention: AttentionWatch) -> tuple[Step, float]:
        """The same in a CUDA graph, for which it attends over the whole cache under a mask."""

        def step(tokens: torch.Tensor, positions: torch.Tensor) -> tuple[torch.Tensor, Choice]:
            with grouped_decode_attention():
                return self._run(tokens, positions, cache)

        zeroed(cache)
        tokens, positions = self._model.first_inputs(prompt)
        # Now, since the graph will hide its attention calls.
        attention.phase = "decode"
        with attention:
            self._model.masked_step(tokens[:, None], prompt.shape[1], cache)
        attention.phase = None
        started = time.perf_counter()
        step(tokens, positions)
        with _with_remedy():
            graphed = GraphedStep(step, tokens, positions, self._model.target)
        self._model.target.synchronize()
        return graphed, time.perf_counter() - started

    def _run(self, *arguments: Any) -> tuple[torch.Tensor, Choice]:
        """All logits, and what was chosen from them."""
        logits, choice, was_compiled = self._compiled(*arguments)
        if not was_compiled:
            raise Unsupported(f"torch.compile ran the step without compiling it. {REMEDY}")
        return logits, choice

    @cached_property
    def _compiled(self) -> Callable[..., tuple[torch.Tensor, Choice, bool]]:
        # Only the lengths are marked as varying, so a case gets the same code whatever ran before it.
        return torch.compile(self._traced, fullgraph=True, dynamic=False)

    def _traced(
        self, tokens: torch.Tensor, positions: torch.Tensor, cache: KVCache, span: torch.Tensor | None = None
    ) -> tuple[torch.Tensor, Choice, bool]:
        with _MultiplyAndSum() if self._multiply_and_sum else nullcontext():
            logits = self._model.forward(tokens[:, None], positions, None if span is None else span.shape[0] - 1, cache)
        choice = self._model.choose(logits) if self._model.streams else (logits.amax(-1), logits.argmax(-1))
        return logits, choice, torch.compiler.is_compiling()


@contextmanager
def _with_remedy() -> Iterator[None]:
    try:
        yield
    except Unsupported as refusal:
        raise Unsupported(f"{refusal} {REMEDY}") from refusal

"""A Decoder's prefill and decode step on Triton kernels, each autotuned, and replayed as CUDA graphs."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any, Literal, NamedTuple, cast

import torch

from genbench.core.case import Compilation
from genbench.core.errors import Unsupported, summarize
from genbench.engines.base import AttentionWatch, Phase
from genbench.engines.cache import CachedModel, Choice, KVCache, rows_of, zeroed
from genbench.engines.check import Forward, require_row
from genbench.engines.decoder import Decoder, Layer, Linear
from genbench.engines.families import describe_decoder, why_not_fused
from genbench.engines.inductor import REMEDY, is_resource_error
from genbench.engines.parts import ChunkPlan, GraphedPrefill, GraphedStep, Parts, check_replay
from genbench.engines.races import Ranking, SavedRace
from genbench.kernels.gpu_attention import Attention, Scores, attention_kernels, plain_attention, prompt_attention
from genbench.kernels.gpu_fp8 import restore_fp8, round_to_fp8
from genbench.kernels.gpu_layers import Norm, add_and_norm, gate, rotate_and_cache
from genbench.kernels.gpu_matmul import Matmul, Matrix, matmul_kernels
from genbench.models import integer
from genbench.targets.base import Target

# Q, K and V are one matrix, as are the gate and the up projection.
Projection = Literal["qkv", "output", "gate_up", "down", "head"]
# The kernels that were chosen for one number of rows.
Matmuls = dict[Projection, Matmul]
# Does the work of the layer with this number.
Candidate = Callable[[int], torch.Tensor]

# Up to here the host may launch a prefill's kernels more slowly than the card runs them.
_GRAPHED_PREFILL_TOKENS = 4096
# Outputs that the reference restores at a time, in float32.
_REFERENCE_BLOCK = 4096
# Of a candidate's result.
_TOLERANCE = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 2e-2}
_ROUNDS, _ROUND_S = 3, 0.002


class PositionTables(NamedTuple):
    """As a Decoder gives them for one case."""

    rotations: list[torch.Tensor | None]
    query_scales: torch.Tensor | None


class Autotuner:
    """Chooses the fastest kernel on the device at hand, of those that build and agree with the reference."""

    def __init__(self, target: Target, dtype: torch.dtype) -> None:
        self._target, self._dtype = target, dtype
        # By operation.
        self.rankings: dict[str, Ranking] = {}
        self.all_cached = True

    def choose(self, operation: str, candidates: Mapping[str, Candidate], layers: int, expected: torch.Tensor) -> str:
        """`expected` is the first layer's result. Timing goes through all `layers`, so that no cache holds them."""
        saved = SavedRace(self._target, candidates, operation, layers, str(self._dtype))
        ranking = saved.read()
        if ranking is None or self._fault(candidates[next(iter(ranking))], expected):
            ranking, self.all_cached = self._rank(operation, candidates, layers, expected), False
            saved.write(ranking)
        self.rankings[operation] = ranking
        return next(iter(ranking))

    def _rank(
        self, operation: str, candidates: Mapping[str, Candidate], layers: int, expected: torch.Tensor
    ) -> Ranking:
        faults = {name: fault for name, each in candidates.items() if (fault := self._fault(each, expected))}
        times = {name: self._time(each, layers) for name, each in candidates.items() if name not in faults}
        if not times:
            raise Unsupported(f"no kernel takes {operation} ({next(iter(faults.values()))})")
        return {**{name: round(times[name] * 1e6, 2) for name in sorted(times, key=times.__getitem__)}, **faults}

    def _fault(self, candidate: Candidate, expected: torch.Tensor) -> str | None:
        try:
            # A matmul's result may come in splits.
            result = candidate(0).float().reshape(-1, *expected.shape).sum(0)
        except Exception as error:
            if is_resource_error(error, self._target):
                raise
            return f"failed: {summarize(error, 120)}"
        gap = (result - expected).norm() / expected.norm()
        # Weights that are not finite, or all zero, are left to the output check.
        can_tell = expected.isfinite().all() and expected.any()
        return f"{gap:.1%} off the reference" if can_tell and not gap <= _TOLERANCE[self._dtype] else None

    def _time(self, candidate: Candidate, layers: int) -> float:
        def every_layer() -> tuple[()]:
            for layer in range(layers):
                candidate(layer)
            return ()

        replay = self._target.capture(every_layer)

        def seconds(replays: int) -> float:
            self._target.synchronize()
            started = time.perf_counter()
            for _ in range(replays):
                replay()
            self._target.synchronize()
            return (time.perf_counter() - started) / replays

        replays = 1 + int(_ROUND_S / seconds(1))
        return min(seconds(replays) for _ in range(_ROUNDS)) / layers


class TritonDecoder:
    """The forward pass, and the tuning of its kernels. Merged matrices replace their parts, so none is kept twice."""

    def __init__(self, weights: Decoder, multiprocessors: int) -> None:
        self.weights, self._multiprocessors = weights, multiprocessors
        self._matrices: dict[Projection, list[Matrix]] = {
            "qkv": [_merged(*each.qkv) for each in weights.layers],
            "output": [_merged(each.output) for each in weights.layers],
            "gate_up": [_merged(*each.gate_up) for each in weights.layers],
            "down": [_merged(each.down) for each in weights.layers],
            "head": [_merged(weights.head)],
        }

    def logits(
        self,
        ids: torch.Tensor,
        start: torch.Tensor,
        cache: KVCache,
        tables: PositionTables,
        matmuls: Matmuls,
        attend: Attention | None,
    ) -> torch.Tensor:
        """Of the last position. With no `attend`, `ids` are whole prompts."""

        def project(name: Projection, x: torch.Tensor, number: int) -> torch.Tensor:
            splits = matmuls[name](x, self._matrices[name][number])
            if sharded and name in ("output", "down"):
                # In the model's dtype, which halves what the cards send each other.
                whole = splits if len(splits) == 1 else splits.sum(0, keepdim=True)
                return sharded.ranks.all_reduce(whole.to(x.dtype))
            return splits

        def add(change: torch.Tensor | None, its_norm: torch.Tensor | None, norm: torch.Tensor | None) -> torch.Tensor:
            return add_and_norm(state, change, self._norm(norm), self._norm(its_norm), float(weights.residual_scale))

        (rows, tokens), weights, sharded = ids.shape[:2], self.weights, self.weights.sharded
        state, change, change_norm = weights.embed(ids).flatten(0, 1), None, None
        for number, (layer, rotations) in enumerate(zip(weights.layers, tables.rotations, strict=True)):
            keys, values = cache[2 * number : 2 * number + 2]
            qkv = project("qkv", add(change, change_norm, layer.attention_norm), number)
            norms, scores = (self._norm(layer.query_norm), self._norm(layer.key_norm)), self.scores(layer, cache)
            queries = rotate_and_cache(qkv, keys, values, start, rotations, tables.query_scales, norms)
            if attend:
                mixed = attend(queries, keys, values, start, scores)
            else:
                mixed = prompt_attention(queries, keys, values, scores)
            change = project("output", mixed.reshape(rows * tokens, -1), number)
            both = project("gate_up", add(change, layer.attention_output_norm, layer.mlp_norm), number)
            change, change_norm = (
                project("down", gate(both, state.dtype, weights.activation), number),
                layer.mlp_output_norm,
            )
        assert change is not None
        last = slice(tokens - 1, None, tokens)
        state, change = state[last].contiguous(), change[:, last].contiguous()
        logits = project("head", add(change, change_norm, weights.norm), 0)
        logits = logits[0] if len(logits) == 1 else logits.sum(0)
        if sharded:
            # Each rank chose its own kernel, and theirs may give float32.
            logits = sharded.gather_logits(logits.to(state.dtype))
        if cap := weights.logit_cap:
            return (logits.float() * (weights.logit_scale / cap)).tanh() * cap
        return logits if weights.logit_scale == 1 else logits * weights.logit_scale

    def position_tables(self, capacity: int, prompt_tokens: int) -> PositionTables:
        return PositionTables(self.weights.rotations(capacity, prompt_tokens), self.weights.query_scales(capacity))

    def scores(self, layer: Layer, cache: KVCache) -> Scores:
        cap = self.weights.attention_cap
        return Scores(layer.window or cache[0].shape[2], float(self.weights.attention_scale), cap and float(cap))

    def tune_matmuls(self, tuner: Autotuner, rows: int, tokens: int) -> Matmuls:
        return {name: self._tune(tuner, name, rows if name == "head" else rows * tokens) for name in self._matrices}

    def tune_attention(self, tuner: Autotuner, cache: KVCache, position: int) -> tuple[str, Attention]:
        """The best kernel at this position, with its name. It overwrites the cache."""
        rows, kv_heads, _, width = cache[0].shape
        heads, scores = self.weights.heads, [self.scores(layer, cache) for layer in self.weights.layers]
        queries, at = self._random(rows, 1, heads, width), torch.full((1,), position, device=cache[0].device)
        for buffer in cache:
            buffer.normal_()
        longest = min(position + 1, max(each.window for each in scores))
        kernels = attention_kernels(rows * kv_heads, width, longest, self._multiprocessors)

        def attend(kernel: Attention, layer: int) -> torch.Tensor:
            keys, values = cache[2 * layer : 2 * layer + 2]
            return kernel(queries, keys, values, at, scores[layer])

        expected = torch.cat(
            [
                plain_attention(query.float(), keys.float(), values.float(), at, scores[0])
                for query, keys, values in zip(*(each.split(8) for each in (queries, *cache[:2])), strict=True)
            ]
        )
        operation = f"attention, {rows} x {heads} heads of {width} over {kv_heads} x {position + 1} keys"
        candidates = {name: partial(attend, kernel) for name, kernel in kernels.items()}
        best = tuner.choose(operation, candidates, len(self.weights.layers), expected)
        return best, kernels[best]

    def _tune(self, tuner: Autotuner, name: Projection, rows: int) -> Matmul:
        matrices = self._matrices[name]
        outputs, inputs, bits = len(matrices[0].values), matrices[0].inputs, matrices[0].bits
        kernels = matmul_kernels(rows, outputs, inputs, bits, self._multiprocessors)
        if len(kernels) == 1:
            return next(iter(kernels.values()))
        x, state = self._random(rows, inputs), self._random(rows, len(self.weights.norm))

        def multiply(kernel: Matmul, layer: int) -> torch.Tensor:
            result = kernel(x, matrices[layer])
            # More splits are more work for the kernel that reads them. The gate stands in for the rotation.
            if name in ("output", "down"):
                add_and_norm(state, result, self._norm(self.weights.norm))
            elif name != "head":
                gate(result, x.dtype, self.weights.activation)
            return result

        codes = " in fp8" if matrices[0].is_fp8 else f" in int{bits}" if bits else ""
        operation = f"{name}, {rows} x {inputs} to {outputs}{codes}"
        candidates = {label: partial(multiply, kernel) for label, kernel in kernels.items()}
        return kernels[tuner.choose(operation, candidates, len(matrices), _reference_matmul(x, matrices[0]))]

    def _norm(self, weight: torch.Tensor | None) -> Norm:
        return Norm(weight, self.weights.norm_epsilon, float(self.weights.norm_offset))

    def _random(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, dtype=self.weights.norm.dtype, device=self.weights.norm.device)


class TritonBackend:
    """Builds the parts, as CppBackend does on a CPU."""

    title = "genbench's tuned step"

    def __init__(self, model: CachedModel, multiprocessors: int) -> None:
        self._model, self._multiprocessors = model, multiprocessors

    def why_not(self, rows: int) -> str | None:
        return why_not_fused(self._model.module)

    def build(self, prompt: torch.Tensor, new_tokens: int, attention: AttentionWatch) -> Parts:
        with self._failure_as_refusal():
            return self._build(prompt, new_tokens, attention)

    @contextmanager
    def _failure_as_refusal(self) -> Iterator[None]:
        try:
            yield
        except Unsupported:
            raise
        except Exception as error:
            # On a card that it has never met, Triton may fail in any way.
            if is_resource_error(error, self._model.target):
                raise
            raise Unsupported(summarize(error, 300)) from error

    @cached_property
    def _decoder(self) -> TritonDecoder:
        return TritonDecoder(describe_decoder(self._model.module, self._model.layout.windows), self._multiprocessors)

    def _build(self, prompt: torch.Tensor, new_tokens: int, attention: AttentionWatch) -> Parts:
        model, target, (rows, first), started = self._model, self._model.target, prompt.shape, time.perf_counter()
        decodes, attend = new_tokens > 1, None
        # Before the cache takes the memory that merging matrices and autotuning need.
        with target.ranks.together(), self._failure_as_refusal():
            decoder, tuner = self._decoder, Autotuner(target, model.module.dtype)
            matmuls = decoder.tune_matmuls(tuner, rows, 1) if decodes else {}
            cache = model.allocate(prompt, new_tokens)
            tables = decoder.position_tables(cache[0].shape[2], first)
            if decodes:
                attention_name, attend = decoder.tune_attention(tuner, cache, first + (new_tokens - 2) // 2)

        def step(tokens: torch.Tensor, positions: torch.Tensor) -> tuple[torch.Tensor, Choice]:
            logits = decoder.logits(tokens[:, None], positions, cache, tables, matmuls, attend)
            return logits, model.choose(logits)

        zeroed(cache)
        graphed = GraphedStep(step, *model.first_inputs(prompt), target) if decodes else partial(model.step, cache)
        chunks = ChunkPlan(model, prompt)
        with target.ranks.together(), self._failure_as_refusal():
            forward = self._prefill_forward(tuner, chunks, tables)
        parts = Parts(cache, chunks, partial(chunks.prefill, forward or model.extend, cache), graphed, reads_codes=True)
        if forward:
            # This compiles the kernels that ran in no race.
            chunks.shrink_to_fit(partial(parts.prefill, prompt))
        is_compiled: dict[Phase, bool] = {"prefill": chunks.chunk.tokens == first, "decode": decodes}
        if not any(is_compiled.values()):
            raise Unsupported(f"the prompt fits only in pieces, which the tuned prefill cannot take. {REMEDY}")
        if forward and chunks.chunk == chunks.whole and prompt.numel() <= _GRAPHED_PREFILL_TOKENS:
            # Now, since the graph will hide its attention calls.
            with attention:
                parts.prefill(prompt)
            parts.prefill = GraphedPrefill(parts.prefill, prompt, target)
        target.synchronize()
        elapsed_s = time.perf_counter() - started
        parts.compilation = Compilation(time_s=elapsed_s, cache="cached" if tuner.all_cached else "cold")

        if decodes:
            check_replay(model, parts, prompt, new_tokens)
            parts.observed |= {"cuda_graph": True, "decode_attention_kernel": attention_name}
        if forward:
            ids = prompt[: chunks.chunk.rows, : chunks.chunk.tokens]
            logits = forward(ids, 0, rows_of(cache, slice(len(ids))))
            require_row(model, logits[:1], ids[:1], 0, rows_of(cache, slice(1)))

        if decoder.weights.bits:
            parts.observed["quantization_kernel"] = "the winners in kernel_races_us"
        are_plain = [decoder.scores(layer, cache).are_plain(first) for layer in decoder.weights.layers]
        if forward and not all(are_plain):
            rest = ", and torch's in the layers with no window" if any(are_plain) else ""
            parts.observed["prefill_attention_kernel"] = f"Triton{rest}"
        parts.observed |= {
            "compiled_phases": [phase for phase in is_compiled if is_compiled[phase]],
            "decode_kernel": f"{self.title}, in Triton",
            "prefill_cuda_graph": isinstance(parts.prefill, GraphedPrefill),
            "kernel_races_us": tuner.rankings,
        }
        return parts

    def _prefill_forward(self, tuner: Autotuner, chunks: ChunkPlan, tables: PositionTables) -> Forward | None:
        """None for a prompt that is cut in pieces. That needs the model's own mask."""
        model, decoder, tokens = self._model, self._decoder, chunks.whole.tokens
        if chunks.chunk.tokens < tokens:
            return None
        matmuls = decoder.tune_matmuls(tuner, chunks.chunk.rows, tokens)
        zero = torch.zeros(1, dtype=torch.long, device=model.target.device)

        def forward(ids: torch.Tensor, start: int, cache: KVCache) -> torch.Tensor:
            # A prefill that ran out of memory may have been cut in pieces since.
            if start:
                return model.extend(ids, start, cache)
            return decoder.logits(ids, zero, cache, tables, matmuls, None)

        return forward


def _reference_matmul(x: torch.Tensor, matrix: Matrix) -> torch.Tensor:
    """By torch alone, in float32."""
    values = matrix.values.split(_REFERENCE_BLOCK)
    if matrix.scales is None:
        blocks = map(torch.Tensor.float, values)
    elif matrix.is_fp8:
        x, blocks = restore_fp8(*round_to_fp8(x)), map(restore_fp8, values, matrix.scales.split(_REFERENCE_BLOCK))
    else:
        blocks = map(partial(integer.restore, bits=matrix.bits), values, matrix.scales.split(_REFERENCE_BLOCK))
    result = torch.cat([x.float() @ block.T for block in blocks], -1)
    return result if matrix.bias is None else result + matrix.bias


def _merged(*linears: Linear) -> Matrix:
    return Matrix(
        _joined([each.values for each in linears]),
        None if linears[0].scales is None else _joined([each.scales for each in linears]),
        None if linears[0].bias is None else _joined([each.bias for each in linears]),
        linears[0].bits,
    )


def _joined(parameters: Sequence[Any]) -> torch.Tensor:
    """One tensor, of which the model's parameters become views."""
    if len(parameters) == 1:
        return cast(torch.Tensor, parameters[0])
    whole = torch.cat(list(parameters))
    for parameter, view in zip(parameters, whole.split([len(each) for each in parameters]), strict=True):
        parameter.data = view
    return whole

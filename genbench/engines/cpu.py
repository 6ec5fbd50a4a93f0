"""The C++ kernels as a backend: which cases they take, how they multiply on this CPU, and their check."""

import time
from collections.abc import Callable, Mapping
from functools import cached_property

import torch

from genbench.core.errors import Unsupported
from genbench.core.observed import TORCH_PRODUCTS
from genbench.engines.base import AttentionWatch
from genbench.engines.cache import CachedModel, Choice, KVCache, zeroed
from genbench.engines.check import passes_on_sample
from genbench.engines.cpu_step import CppStep, Method, StepKernel, largest_pass
from genbench.engines.families import describe_decoder, why_not_fused
from genbench.engines.parts import Chunk, ChunkPlan, Parts
from genbench.engines.races import Ranking, SavedRace
from genbench.targets.host import InstructionSet

_NAMES = {
    Method.STREAMED: "genbench's, streamed",
    Method.BLOCKED: "genbench's, blocked",
    Method.LIBRARY: TORCH_PRODUCTS,
}
# Past this, streaming only loses time in the race.
_MOST_STREAMED_ROWS = 64
# A race runs the first layers that have this many weights.
_RACED_WEIGHTS = 2**25
_TURNS = 5
_HOPELESS_S = 0.25


class CppBackend:
    """Builds the parts. It keeps what a worker's cases share: one build serves every batch size and length."""

    title = "genbench's fused step"

    def __init__(self, model: CachedModel, instructions: InstructionSet) -> None:
        self._model, self._instructions = model, instructions
        self._has_reported_build = False
        # By the race's name.
        self._rankings: dict[str, Ranking] = {}
        # By the methods of the prefill and of the step.
        self._is_right: dict[tuple[Method, ...], bool] = {}

    def why_not(self, rows: int) -> str | None:
        """Why it is not meant for this model. That is no failure, and gets no warning."""
        return why_not_fused(self._model.module)

    def build(self, prompt: torch.Tensor, new_tokens: int, attention: AttentionWatch) -> Parts:
        kernel = self._kernel
        if isinstance(kernel, str):
            raise Unsupported(kernel)
        model, whole = self._model, Chunk(*prompt.shape)
        cache = zeroed(model.allocate(prompt, new_tokens))
        step, started = CppStep(kernel, cache, whole.tokens), time.perf_counter()
        races: dict[str, Ranking] = {}
        step.prefill_method = self._fastest(step, kernel, "prefill", largest_pass(whole), races)
        if new_tokens > 1:
            step.decode_method = self._fastest(step, kernel, "decode", Chunk(whole.rows, 1), races)
        # Or the one repeat that raced would count the losers' memory in its peak.
        step.drop_scratch()
        racing_s = time.perf_counter() - started
        self._require_right(kernel, step.prefill_method, step.decode_method)

        def choosing(run: Callable[..., Choice]) -> Callable[..., Choice]:
            def for_streams(*given: object) -> Choice:
                run(*given)
                return model.choose(step.logits)

            return for_streams if model.streams else run

        parts = Parts(cache, ChunkPlan(model, prompt, splits=False), choosing(step.prefill), choosing(step))
        parts.observed |= {
            "compiled_phases": ["prefill", "decode"] if new_tokens > 1 else ["prefill"],
            "decode_kernel": f"{self.title}, for {self._instructions.name}",
            "compiled_for_any_batch": True,
            "prefill_products": _NAMES[step.prefill_method],
            "kernel_races_us": races,
        }
        if new_tokens > 1:
            parts.observed["decode_products"] = _NAMES[step.decode_method]
        if kernel.decoder.bits and Method.LIBRARY in (step.prefill_method, step.decode_method):
            parts.observed["quantization_kernel"] = "genbench's or, where its products won, torch's in bfloat16"
            if step.prefill_method is Method.LIBRARY:
                # The share of FLOP/s is the prefill's.
                parts.observed["kernel_dtype"] = "bfloat16"
        if not self._has_reported_build:
            built, self._has_reported_build = kernel.compilation, True
            parts.compilation = built.model_copy(update={"time_s": built.time_s + racing_s})
        return parts

    @cached_property
    def _kernel(self) -> StepKernel | str:
        """Built once. Where that fails, the reason."""
        try:
            with self._model.target.ranks.together():
                return StepKernel(describe_decoder(self._model.module, self._model.layout.windows), self._instructions)
        except Unsupported as refusal:
            return str(refusal)

    def _fastest(
        self, step: CppStep, kernel: StepKernel, phase: str, chunk: Chunk, races: dict[str, Ranking]
    ) -> Method:
        """By a race on this machine, since torch's products may have matrix units, or may be far slower."""
        decoder, rows = kernel.decoder, chunk.rows * chunk.tokens
        entrants = {_NAMES[each]: each for each in _entrants(rows, is_quantized=bool(decoder.bits))}
        if len(entrants) == 1:
            return next(iter(entrants.values()))
        name = f"{phase}, {rows} rows"
        sizes = [(each.outputs, each.inputs) for each in decoder.matrices(decoder.layers[0])]
        saved = SavedRace(self._model.target, entrants, kernel.functions._name, sizes, name, torch.get_num_threads())
        if not (ranking := self._rankings.get(name) or saved.read()):
            layers = min(len(decoder.layers), -(-_RACED_WEIGHTS // sum(outputs * inputs for outputs, inputs in sizes)))
            times = _best_times({each: step.trial(chunk, layers, method) for each, method in entrants.items()})
            ranking = {each: round(times[each] / layers * 1e6, 2) for each in sorted(times, key=times.__getitem__)}
            saved.write(ranking)
        # The report names the first rank's winner, so every rank runs that.
        self._rankings[name] = races[name] = self._model.target.ranks.exchange(ranking)[0]
        return entrants[next(iter(races[name]))]

    def _require_right(self, kernel: StepKernel, *methods: Method) -> None:
        def logits(ids: torch.Tensor, position: int, cache: KVCache) -> torch.Tensor:
            step = CppStep(kernel, zeroed(cache), position)
            step.prefill_method, step.decode_method = methods
            step.prefill(self._model.sample.sequences[:, :position])
            step(ids[:, 0], position)
            return sharded.gather_logits(step.logits) if (sharded := kernel.decoder.sharded) else step.logits

        if methods not in self._is_right:
            is_float32 = not kernel.decoder.bits and self._model.module.dtype == torch.float32
            self._is_right[methods] = passes_on_sample(self._model, logits, is_float32=is_float32)
        if not self._is_right[methods]:
            raise Unsupported("It gave other logits than transformers. Try --dtype float32 without --quantize.")


def _entrants(rows: int, *, is_quantized: bool) -> list[Method]:
    enters = {
        Method.STREAMED: rows <= _MOST_STREAMED_ROWS,
        Method.BLOCKED: rows > 1,
        # Codes are restored to bfloat16 for it. Without oneDNN that product is a plain loop, and a turn takes minutes.
        Method.LIBRARY: rows > 1 and (not is_quantized or _has_onednn_bfloat16()),
    }
    return [method for method in Method if enters[method]]


def _has_onednn_bfloat16() -> bool:
    return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())


def _best_times(calls: Mapping[str, Callable[[], object]]) -> dict[str, float]:
    """They take turns, and each one's best counts: whatever disturbs a turn can only slow it."""
    best = dict.fromkeys(calls, float("inf"))
    for turn in range(_TURNS):
        for name, call in calls.items():
            # The first turn also sets each up.
            if turn < 2 or best[name] < min(best.values()) + _HOPELESS_S:
                started = time.perf_counter()
                call()
                best[name] = min(best[name], time.perf_counter() - started)
    return best

"""The C++ kernels as a backend: which cases they take, how they multiply on this CPU, and their check."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import torch

from genbench.core.case import Compilation
from genbench.core.errors import Unsupported
from genbench.engines.base import AttentionWatch
from genbench.engines.cache import CachedModel, Choice, KVCache, zeroed
from genbench.engines.check import passes_on_sample
from genbench.engines.cpu_step import CppStep, Method, StepKernel, largest_pass
from genbench.engines.families import describe_decoder, why_not_fused
from genbench.engines.parts import Chunk, ChunkPlan, Parts
from genbench.engines.races import Ranking, SavedRace
from genbench.targets.host import InstructionSet

_NAMES = {Method.STREAMED: "genbench's, streamed", Method.BLOCKED: "genbench's, blocked", Method.LIBRARY: "torch's"}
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
        step, races, started = CppStep(kernel, cache, whole.tokens), _Races(), time.perf_counter()
        step.prefill_method = self._fastest(step, kernel, "prefill", largest_pass(whole), races)
        if new_tokens > 1:
            step.decode_method = self._fastest(step, kernel, "decode", Chunk(whole.rows, 1), races)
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
            "kernel_races_us": races.rankings,
        }
        if new_tokens > 1:
            parts.observed["decode_products"] = _NAMES[step.decode_method]
        if not self._has_reported_build:
            built, self._has_reported_build = kernel.compilation, True
            parts.compilation = Compilation(time_s=built.time_s + racing_s, cache="cold" if races.ran else built.cache)
        return parts

    @cached_property
    def _kernel(self) -> StepKernel | str:
        """Built once. Where that fails, the reason."""
        try:
            with self._model.target.ranks.together():
                return StepKernel(describe_decoder(self._model.module, self._model.layout.windows), self._instructions)
        except Unsupported as refusal:
            return str(refusal)

    def _fastest(self, step: CppStep, kernel: StepKernel, phase: str, chunk: Chunk, races: "_Races") -> Method:
        """By a race on this machine, since torch's products may have matrix units, or may be far slower than ours."""
        if (rows := chunk.rows * chunk.tokens) == 1:
            return Method.STREAMED
        decoder, name = kernel.decoder, f"{phase}, {rows} rows"
        sizes = [(each.outputs, each.inputs) for each in decoder.matrices(decoder.layers[0])]
        saved = SavedRace(self._model.target, kernel.functions._name, sizes, name, torch.get_num_threads())
        if not (ranking := self._rankings.get(name) or saved.read()):
            layers = min(len(decoder.layers), -(-_RACED_WEIGHTS // sum(outputs * inputs for outputs, inputs in sizes)))
            methods = [each for each in Method if each is not Method.STREAMED or rows <= _MOST_STREAMED_ROWS]
            times = _best_times({_NAMES[each]: step.trial(chunk, layers, each) for each in methods})
            ranking = {each: round(times[each] / layers * 1e6, 2) for each in sorted(times, key=times.__getitem__)}
            saved.write(ranking)
            races.ran = True
        self._rankings[name] = races.rankings[name] = ranking
        return next(method for method, its_name in _NAMES.items() if its_name == next(iter(ranking)))

    def _require_right(self, kernel: StepKernel, *methods: Method) -> None:
        def logits(ids: torch.Tensor, position: int, cache: KVCache) -> torch.Tensor:
            step = CppStep(kernel, zeroed(cache), position)
            step.prefill_method, step.decode_method = methods
            step.prefill(self._model.sample.sequences[:, :position])
            step(ids[:, 0], position)
            return sharded.gather_logits(step.logits) if (sharded := kernel.decoder.sharded) else step.logits

        # Ranks check in step, though each has had its own races.
        if any(self._model.target.ranks.exchange(methods not in self._is_right)):
            is_float32 = not kernel.decoder.bits and self._model.module.dtype == torch.float32
            self._is_right[methods] = passes_on_sample(self._model, logits, is_float32=is_float32)
        if not self._is_right[methods]:
            raise Unsupported("It gave other logits than transformers. Try --dtype float32 without --quantize.")


@dataclass
class _Races:
    """Those of one case."""

    rankings: dict[str, Ranking] = field(default_factory=dict)
    ran: bool = False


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

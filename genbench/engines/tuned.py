"""`compiled` on a GPU that genbench has kernels for: a Llama's prefill and decode step run on them, as CUDA graphs.

Any other model takes the general path, under torch.compile.
"""

import time
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import torch

from genbench.engines.attention import KernelWatch
from genbench.engines.compiling import REMEDY
from genbench.engines.eager import Choice
from genbench.engines.fused_step import why_no_step
from genbench.engines.graphed import GraphedEngine
from genbench.engines.race import Races
from genbench.engines.static_cache import Buffers
from genbench.engines.tuned_step import Kernels, TunedStep
from genbench.models.integer_layers import WeightOnlyLinear
from genbench.report.schema import Compilation, Notice, Observed
from genbench.spec.errors import summarize
from genbench.targets.base import Target
from genbench.targets.compiler import is_host_fault

# Up to here the host may launch a prefill's kernels more slowly than the card runs them.
_GRAPHED_PREFILL_TOKENS = 4096


class TunedEngine(GraphedEngine):
    # Set while a case runs on the tuned step.
    _races: Races | None = None
    _prefill_kernels: Kernels | None = None

    def __init__(self, model: Any, target: Target) -> None:
        super().__init__(model, target)
        self._why_general = why_no_step(model)
        self._fault: str | None = None
        self._replay_prefill: Callable[[], Choice] | None = None
        self._prompt = self._rotations = self._start = torch.empty(0)

    @torch.no_grad()
    def prepare(self, prompt: torch.Tensor, new_tokens: int) -> Compilation | None:
        self._fault = None
        if not self._why_general and new_tokens > 1:
            try:
                return self._prepare_tuned(prompt, new_tokens)
            except Exception as error:
                if self.target.is_out_of_memory(error) or is_host_fault(str(error)):
                    raise
                self._fault = summarize(error, 300).removesuffix(f" {REMEDY}")
        return super().prepare(prompt, new_tokens)

    def release(self) -> None:
        self._races = self._prefill_kernels = self._replay_prefill = None
        self._prompt = self._rotations = torch.empty(0)
        super().release()

    def observed(self) -> Observed:
        if self._races is None:
            return super().observed() | {"no_fused_step": self._why_general or self._fault}
        found = super().observed()
        del found["decode_attention_length"]
        results = self._races.results
        if isinstance(self.model.lm_head, WeightOnlyLinear):
            found["quantization_kernel"] = "the winners in kernel_races_us"
        return found | {
            "compiled_phases": ["prefill", "decode"] if self._prefill_kernels else ["decode"],
            "decode_kernel": "genbench's tuned step, in Triton",
            "decode_attention_kernel": next(next(iter(results[each])) for each in results if "attention" in each),
            "prefill_cuda_graph": self._replay_prefill is not None,
            "kernel_races_us": dict(results),
        }

    def warnings(self) -> list[Notice]:
        if self._fault is None:
            return super().warnings()
        message = "genbench's tuned step should take this model, but the slower general path ran"
        return [*super().warnings(), Notice(code="no_fused_step", message=message, remedy=self._fault)]

    def reads_codes(self) -> bool:
        return self._races is not None or super().reads_codes()

    @cached_property
    def _tuned(self) -> TunedStep:
        multiprocessors = self.target.kernel_multiprocessors()
        assert multiprocessors
        return TunedStep(self.model, self._layout.windows, multiprocessors)

    def _prepare_tuned(self, prompt: torch.Tensor, new_tokens: int) -> Compilation:
        (rows, first), started = prompt.shape, time.perf_counter()
        self.release()
        # Before the cache takes the memory that merging matrices and racing need.
        tuned, races = self._tuned, Races(self.target, self.model.dtype)
        kernels = tuned.race_products(races, rows, 1)
        self._kernels = KernelWatch()
        self._allocate(prompt, new_tokens)
        self._races, self._graphs_before, self._write_out = races, self.graphs_compiled(), False
        self._rotations, self._start = tuned.rotations(self._buffers[0].shape[2]), prompt.new_zeros(1)
        attention = tuned.race_attention(races, self._buffers, first + (new_tokens - 2) // 2)
        self._hold_inputs(prompt.new_zeros((rows, self._streams) if self._streams else (rows,)), first)

        def step() -> tuple[torch.Tensor, Choice]:
            ids = self._tokens[:, None]
            logits = tuned.logits(ids, self._positions, self._buffers, self._rotations, kernels, attention)
            return logits, self._choose(logits)

        self._replay = self.target.capture(step)
        self._plan_chunks(prompt)
        self._prepare_prefill(prompt, races)
        self.target.synchronize()
        compilation = Compilation(time_s=time.perf_counter() - started, cache="cached" if races.all_cached else "cold")
        self._check_replay(prompt, new_tokens)
        if self._prefill_kernels:
            ids = prompt[: self._chunk.rows, : self._chunk.tokens]
            logits = self._extend(ids, 0, [each[: len(ids)] for each in self._buffers])
            self._compare(logits[:1], ids[:1], 0, [each[:1] for each in self._buffers])
        return compilation

    def _prepare_prefill(self, prompt: torch.Tensor, races: Races) -> None:
        """A prompt that is cut in pieces, or longer than a window, needs a mask: the model's own prefill has it."""
        tokens = prompt.shape[1]
        if self._chunk.tokens < tokens or any(window and window < tokens for window in self._tuned.windows):
            return
        self._prefill_kernels = self._tuned.race_products(races, self._chunk.rows, tokens)
        if self._chunk == self._whole and prompt.numel() <= _GRAPHED_PREFILL_TOKENS:
            self._prompt = prompt.clone()
            prefill = partial(super()._prefill, self._prompt)
            with self._kernels:
                prefill()
            self._replay_prefill = self.target.capture(prefill)

    def _prefill(self, prompt: torch.Tensor) -> Choice:
        if self._replay_prefill is None:
            return super()._prefill(prompt)
        self._prompt.copy_(prompt)
        logits, tokens = self._replay_prefill()
        return logits.clone(), tokens

    def _extend(self, ids: torch.Tensor, start: int, buffers: Buffers) -> torch.Tensor:
        if self._prefill_kernels is None or start:
            return super()._extend(ids, start, buffers)
        return self._tuned.logits(ids, self._start, buffers, self._rotations, self._prefill_kernels, None)

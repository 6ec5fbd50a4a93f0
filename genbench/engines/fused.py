"""`compiled` on a CPU that genbench has kernels for: a Llama's whole decode step is one call into C++.

Any other model takes the general path, under torch.compile.
"""

from functools import cached_property
from typing import Any

import torch

from genbench.engines.compiled import CompiledEngine
from genbench.engines.eager import Choice
from genbench.engines.fused_step import Decoder, StepKernel, why_no_step
from genbench.kernels.huge_pages import gather_weights
from genbench.models.loading import LoadedModel
from genbench.report.schema import Compilation, Notice, Observed
from genbench.spec.errors import Unsupported
from genbench.spec.model import Assignment
from genbench.targets.base import Target

# Of the logits' norm. The two sides round at different places, so only float32 weights agree closely.
_EXACT_TOLERANCE = 1e-3


class FusedEngine(CompiledEngine):
    def __init__(self, model: Any, target: Target) -> None:
        super().__init__(model, target)
        instructions = target.kernel_instructions()
        assert instructions
        self._instructions = instructions
        self._decoder: Decoder | None = None
        self._why_general = why_no_step(model)
        self._has_reported_compiling = False

    @classmethod
    def load(cls, assignment: Assignment, target: Target) -> LoadedModel:
        loaded = super().load(assignment, target)
        if why_no_step(loaded.module) is None:
            gather_weights(loaded.module, target.release_freed_memory)
        return loaded

    def release(self) -> None:
        self._decoder = None
        super().release()

    def observed(self) -> Observed:
        if self._decoder:
            kernel = f"genbench's fused step, for {self._instructions.name}"
            return super().observed() | {"decode_kernel": kernel, "compiled_for_any_batch": True}
        return super().observed() | {"no_fused_step": self._reason_against(self._whole.rows) or str(self._kernel)}

    def warnings(self) -> list[Notice]:
        if self._decoder or self._reason_against(self._whole.rows):
            return super().warnings()
        message = "genbench's fused step should take this model, but the slower general path ran"
        return [*super().warnings(), Notice(code="no_fused_step", message=message, remedy=str(self._kernel))]

    def _reason_against(self, rows: int) -> str | None:
        if not self._why_general and self._is_plain and self.target.outruns_own_kernels(self.model.dtype, rows):
            return "torch's products use this CPU's matrix units at this batch size"
        return self._why_general

    @property
    def _is_plain(self) -> bool:
        return type(self.model.lm_head) is torch.nn.Linear

    @cached_property
    def _kernel(self) -> StepKernel | Unsupported:
        try:
            kernel = StepKernel(self.model, self._layout.windows, self._instructions)
        except Unsupported as refusal:
            return refusal

        def decode(ids: torch.Tensor, position: int, buffers: list[torch.Tensor]) -> torch.Tensor:
            decoder = Decoder(kernel, buffers)
            decoder.step(ids[:, 0], position)
            return decoder.logits

        exact = self._is_plain and self.model.dtype == torch.float32
        if self._strays(decode, _EXACT_TOLERANCE if exact else self._rounding_tolerance()):
            return Unsupported("It gave other logits than transformers. Try --dtype float32 without --quantize.")
        return kernel

    def _compile_decoding(self, prompt: torch.Tensor, new_tokens: int) -> Compilation | None:
        if self._reason_against(len(prompt)) or isinstance(self._kernel, Unsupported):
            return super()._compile_decoding(prompt, new_tokens)
        self._decoder, self._write_out = Decoder(self._kernel, self._buffers), False
        self._graphs_before = self.graphs_compiled()
        # One build serves every batch size and length.
        reported, self._has_reported_compiling = self._has_reported_compiling, True
        return None if reported else self._kernel.compilation

    def _decode(self, tokens: torch.Tensor, position: int) -> Choice:
        if self._decoder is None:
            return super()._decode(tokens, position)
        if not self._streams:
            return self._decoder.step(tokens, position)
        embeddings = self.model.get_input_embeddings()(tokens[:, None])
        return self._choose(self._decoder.step_from(embeddings[:, 0], position))

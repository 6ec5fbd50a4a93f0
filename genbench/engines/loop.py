"""Our own decode loop, and the two engines that run it. They differ in the parts that they hand it."""

from abc import abstractmethod
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from genbench.core.case import Compilation, Notice
from genbench.core.errors import Unsupported
from genbench.core.observed import Observed, WarningCode
from genbench.engines import check, inductor
from genbench.engines.base import AttentionWatch, Emit, Engine, EngineObserved
from genbench.engines.cache import CachedModel, zeroed
from genbench.engines.cpu import CppBackend
from genbench.engines.families import why_not_fused
from genbench.engines.parts import Parts
from genbench.kernels.cpu import gather_weights
from genbench.models import experts
from genbench.models.info import CaseConfig
from genbench.models.loader import LoadedModel
from genbench.targets.base import Target

if TYPE_CHECKING:
    from genbench.engines.gpu import TritonBackend

# Attention kernels want aligned masks, and cases of about one length then share their compiled code.
_GRAPH_CAPACITY_MULTIPLE = 64


class DecodeLoop(Engine):
    @torch.no_grad()
    def __init__(self, model: Any, target: Target) -> None:
        super().__init__(model, target)
        experts.skip_idle(model)
        graphs = self.compiles and target.replays_graphs
        # One kernel for both sides: a GPU's fused ones round differently, and a deep model magnifies that.
        with sdpa_kernel(SDPBackend.MATH):
            sample = check.generate_sample(model, target.device)
            self.cached = cached = CachedModel(model, target, sample, _GRAPH_CAPACITY_MULTIPLE if graphs else 1)
            check.require_static_cache(cached, cached.masked_step if graphs else cached.extend)
        # A codebook model's next step waits for the codes that `emit` samples.
        self.runs_ahead = graphs and not cached.streams
        self._parts: Parts | None = None

    @abstractmethod
    def build(self, prompt: torch.Tensor, new_tokens: int) -> Parts:
        """Raises Unsupported if it cannot."""

    @property
    def parts(self) -> Parts:
        assert self._parts is not None, "no case is prepared"
        return self._parts

    @torch.no_grad()
    def prepare(self, prompt: torch.Tensor, new_tokens: int) -> Compilation | None:
        self.release()
        super().prepare(prompt, new_tokens)
        self._parts = self.build(prompt, new_tokens)
        return self._parts.compilation

    def prime(self, prompt: torch.Tensor, new_tokens: int) -> None:
        self.parts.chunks.shrink_to_fit(partial(super().prime, prompt, new_tokens))

    @torch.no_grad()
    def generate(self, prompt: torch.Tensor, new_tokens: int, emit: Emit) -> None:
        step, positions = self.parts.step, range(prompt.shape[1], prompt.shape[1] + new_tokens - 1)
        logits, tokens = self.parts.prefill(prompt)
        if self.runs_ahead:
            emit(self.target.download(tokens)(), logits)
            self._run_ahead(tokens, positions, emit)
            return
        for position in positions:
            fed = emit(tokens, logits)
            logits, tokens = step(tokens if fed is None else fed, position)
        emit(tokens, logits)

    def _run_ahead(self, tokens: torch.Tensor, positions: range, emit: Emit) -> None:
        """Each step is queued before the token of the last is read, so the card never waits for the host."""
        step, unread = self.parts.step, None
        for position in positions:
            logits, tokens = step(tokens, position)
            due, unread = unread, (self.target.download(tokens), logits)
            if due:
                emit(due[0](), due[1])
        if unread:
            emit(unread[0](), unread[1])

    @torch.no_grad()
    def probe(self, prompt: torch.Tensor, new_tokens: int) -> None:
        # Prefill shrinks to fit, so the cache and the longest decode step are what limit the batch.
        self.release()
        cache = zeroed(self.cached.allocate(prompt, new_tokens))
        self.cached.extend(prompt[:, -1:], prompt.shape[1] + new_tokens - 2, cache)

    def release(self) -> None:
        self._parts = None

    def reads_codes(self) -> bool:
        return self.parts.reads_codes

    def observed(self) -> Observed:
        return super().observed() | experts.observe(self.model)

    def warnings(self) -> list[Notice]:
        return super().warnings() + self.parts.warnings

    def _observed(self) -> EngineObserved:
        parts = self.parts
        return {"kv_cache_bytes": sum(buffer.nbytes for buffer in parts.cache), **parts.chunks.observed()}


class EagerEngine(DecodeLoop):
    def build(self, prompt: torch.Tensor, new_tokens: int) -> Parts:
        model, cache = self.cached, self.cached.allocate(prompt, new_tokens)
        return Parts.with_eager_prefill(model, cache, prompt, partial(model.step, cache))


class CompiledEngine(DecodeLoop):
    """genbench's own kernels where they take the case, and otherwise torch.compile."""

    compiles = True

    def __init__(self, model: Any, target: Target) -> None:
        inductor.allow_compiling()
        super().__init__(model, target)
        self._fused, self._general = _fused_backend(self.cached), inductor.InductorBackend(self.cached)
        self._graphs_before = 0

    @classmethod
    def load(cls, case_config: CaseConfig, target: Target) -> LoadedModel:
        loaded = super().load(case_config, target)
        if (instructions := target.kernel_instructions()) and why_not_fused(loaded.module) is None:
            gather_weights(loaded.module, instructions, target.release_freed_memory)
        return loaded

    def build(self, prompt: torch.Tensor, new_tokens: int) -> Parts:
        # First, so that no backend is blamed for it.
        self.cached.check_cache_serves(prompt, new_tokens)
        self._graphs_before = self.graphs_compiled()
        if new_tokens == 1:
            if self._fused is None or self._fused.why_not(len(prompt)):
                raise Unsupported(f"one new token has no decode step, so no compiled code would run. {inductor.REMEDY}")
            return self._fused.build(prompt, new_tokens, self._attention)
        if self._fused is None:
            return self._general.build(prompt, new_tokens, self._attention)
        reason, warnings = self._fused.why_not(len(prompt)), []
        if reason is None:
            try:
                return self._fused.build(prompt, new_tokens, self._attention)
            except Unsupported as failure:
                reason = str(failure)
            message = f"{self._fused.title} should take this model, but the slower general path ran"
            warnings.append(Notice(code=WarningCode.NO_FUSED_STEP, message=message, remedy=reason))
            self._attention = AttentionWatch()
        parts = self._general.build(prompt, new_tokens, self._attention)
        parts.observed["no_fused_step"], parts.warnings = reason, warnings
        return parts

    def graphs_compiled(self) -> int:
        return inductor.graph_counts().compiled

    def _observed(self) -> EngineObserved:
        return {
            **super()._observed(),
            "compiled_phases": ["decode"],
            "decode_kernel": "torch.compile",
            "graphs_compiled": self.graphs_compiled() - self._graphs_before,
            "multiply_and_sum_layers": 0,
            # The parts say where they differ from that.
            **self.parts.observed,
        }


def _fused_backend(model: CachedModel) -> "CppBackend | TritonBackend | None":
    """The backend of genbench's own kernels, if this target has one."""
    if not model.target.replays_graphs:
        instructions = model.target.kernel_instructions()
        return CppBackend(model, instructions) if instructions else None
    if multiprocessors := model.target.kernel_multiprocessors():
        # Only the GPU's image has Triton.
        from genbench.engines.gpu import TritonBackend

        return TritonBackend(model, multiprocessors)
    return None

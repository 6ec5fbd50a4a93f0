"""What every engine offers and reports of itself, and the baseline engine: transformers' own `generate`."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, Literal, TypedDict, cast

import torch
from torch.nn.attention import SDPBackend
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode
from transformers import LogitsProcessorList, StoppingCriteriaList

from genbench.core.case import Compilation, Notice, Work
from genbench.core.errors import DoesNotFit, Unsupported
from genbench.core.format import format_bytes
from genbench.core.observed import Observed, WarningCode
from genbench.core.plan import VariantRequest
from genbench.engines.counts import Traffic, count_traffic
from genbench.models.info import CaseConfig
from genbench.models.loader import LoadedModel, import_model_code, load_model
from genbench.models.rotary import LengthDependentRotary
from genbench.targets.base import Target

# Called once a step with each row's token and that token's logit, which shows a NaN anywhere in the row.
# An engine that is given only ids by its device passes None for the logits.
# For a codebook model, it is given a token for each stream and all the logits, and may return other tokens to feed.
Emit = Callable[[torch.Tensor, torch.Tensor | None], torch.Tensor | None]
Phase = Literal["prefill", "decode"]
# For the profiler: ends the phase so far, and starts the one named, if any.
Mark = Callable[[str | None], None]

# Enough to reach the prefill, the first decode step and a later one.
PRIMING_TOKENS = 3


class EngineObserved(TypedDict, total=False):
    """The keys that decoding engines write into a case's `observed`."""

    # Where the device has several.
    prefill_attention_kernel: str
    decode_attention_kernel: str
    # Of our own loop.
    kv_cache_bytes: int
    prefill_chunks: int
    prefill_chunk_rows: int
    prefill_chunk_tokens: int
    # Of compiled code.
    compiled_phases: list[Phase]
    decode_kernel: str
    graphs_compiled: int
    multiply_and_sum_layers: int
    decode_experts_kernel: str
    compiled_for_any_batch: bool
    # On a CPU, what multiplied by the weights in each.
    prefill_products: str
    decode_products: str
    kernel_dtype: str
    # Why genbench's own kernels did not run.
    no_fused_step: str
    # Set where every step attends over this many positions, however few are filled.
    decode_attention_length: int
    # On a GPU.
    cuda_graph: bool
    prefill_cuda_graph: bool
    quantization_kernel: str
    # On a CPU too. By operation and then kernel: microseconds a layer, fastest first, or why the kernel was ruled out.
    kernel_races_us: dict[str, dict[str, float | str]]
    # Of a model compiled for one shape.
    padded_prompt_tokens: int
    padded_batch_size: int
    prefill_device_calls: int
    token_choice: Literal["on the device", "on the host"]


class AttentionWatch(TorchFunctionMode):
    """Asks torch, for each attention call within it, which kernel it picks. For untimed passes only."""

    def __init__(self) -> None:
        super().__init__()
        # Set where the number of queries does not tell.
        self.phase: Phase | None = None
        self._kernels: dict[Phase, set[str]] = defaultdict(set)

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is scaled_dot_product_attention:
            queries = (args[0] if args else kwargs["query"]).shape[-2]
            kernel = SDPBackend(torch._fused_sdp_choice(*args, **kwargs)).name.lower()
            self._kernels[self.phase or ("prefill" if queries > 1 else "decode")].add(kernel)
        return func(*args, **kwargs)

    def observed(self) -> EngineObserved:
        found = {f"{phase}_attention_kernel": ", ".join(sorted(names)) for phase, names in self._kernels.items()}
        return cast(EngineObserved, found)

    def warnings(self) -> list[Notice]:
        if not (phases := [phase for phase, names in self._kernels.items() if "math" in names]):
            return []
        message = (
            f"no fused attention kernel takes this model's {' and '.join(sorted(phases))}, so torch's plain one ran"
        )
        remedy = "It is slower and takes more memory. Fused ones mostly need half precision, and Ampere or later."
        return [Notice(code=WarningCode.UNFUSED_ATTENTION, message=message, remedy=remedy)]


class BaseEngine:
    """What is asked of any workload's engine. The resolver calls its class methods before a model is loaded."""

    compiles = False

    @classmethod
    def settle(cls, case_config: CaseConfig, asked: VariantRequest, work: Work, target: Target) -> CaseConfig:
        """The case, with whatever this engine decides before a run. Raises Unsupported."""
        if compiled := case_config.model.compiled:
            raise Unsupported(
                f"{case_config.model.facts.name} is compiled for Neuron. Use --target neuron, "
                f"or name its source, {compiled.source_name}, as --model."
            )
        return case_config

    @classmethod
    def check_fits(cls, case_config: CaseConfig, available_bytes: int) -> None:
        needed = case_config.model.weights_bytes(case_config.dtype, case_config.quantization)
        if needed > available_bytes:
            raise DoesNotFit(
                f"the weights need {format_bytes(needed)}, and {format_bytes(available_bytes)} of memory "
                "is free. Use --quantize, a narrower --dtype, or more memory or GPUs."
            )

    @classmethod
    def sharing_key(cls, case_config: CaseConfig) -> str:
        """Cases of one model and variant share a worker if this is equal."""
        return ""

    def graphs_compiled(self) -> int:
        """A count that rises whenever this process compiles."""
        return 0


class Engine(BaseEngine, ABC):
    """Greedy decoding of a fixed number of tokens, with EOS ignored. Raises Unsupported where it cannot."""

    # Whether it queues a step before it emits the token of the last, which is then on the host.
    runs_ahead = False

    def __init__(self, model: Any, target: Target) -> None:
        self.model = model
        self.target = target
        self._attention = AttentionWatch()
        # cuDNN plans anew for each key length, which decoding would time, and only some releases of torch prefer it.
        torch.backends.cuda.enable_cudnn_sdp(False)

    @classmethod
    def import_libraries(cls, case_config: CaseConfig, target: Target) -> None:
        import_model_code(case_config, target)

    @classmethod
    def load(cls, case_config: CaseConfig, target: Target) -> LoadedModel:
        """The model in the form that this engine runs. The engines that it can fall back to share it."""
        return load_model(case_config, target)

    def traffic(self, case_config: CaseConfig) -> Traffic | str:
        """The model's bytes and FLOPs, or why they cannot be counted."""
        return count_traffic(self.model)

    def prepare(self, prompt: torch.Tensor, new_tokens: int) -> Compilation | None:
        """Allocate and compile for this shape. Returns what compiling took, if anything was compiled."""
        self._attention = AttentionWatch()
        return None

    def prime(self, prompt: torch.Tensor, new_tokens: int) -> None:
        """A short untimed pass, so that libraries set up their kernels before the warm-up."""
        with self._attention if self.target.chooses_attention_kernel else nullcontext():
            self.generate(prompt, min(new_tokens, PRIMING_TOKENS), _discard)

    @abstractmethod
    def generate(self, prompt: torch.Tensor, new_tokens: int, emit: Emit) -> None: ...

    def probe(self, prompt: torch.Tensor, new_tokens: int) -> None:
        """Take as much memory as this shape needs, as quickly as the engine knows how."""
        self.generate(prompt, new_tokens, _discard)

    def release(self) -> None:
        """Free what `prepare` or `probe` allocated."""

    def observed(self) -> Observed:
        return cast(Observed, self._attention.observed() | self._observed())

    def warnings(self) -> list[Notice]:
        return self._attention.warnings()

    def reads_codes(self) -> bool:
        """Whether its decode step multiplies by weight-only codes as they are."""
        return False

    def _observed(self) -> EngineObserved:
        return {}


class GenerateEngine(Engine):
    def __init__(self, model: Any, target: Target) -> None:
        super().__init__(model, target)
        self._rotary = LengthDependentRotary(model)

    def generate(self, prompt: torch.Tensor, new_tokens: int, emit: Emit) -> None:
        self._rotary.rewind()
        generate_and_emit(self.model, prompt, new_tokens, emit)


def greedy_generate(model: Any, prompt: torch.Tensor, new_tokens: int, **options: Any) -> Any:
    return model.generate(
        prompt,
        # Rows are never padded. Without a mask, generate would guess one from the pad token.
        attention_mask=torch.ones_like(prompt),
        max_new_tokens=new_tokens,
        do_sample=False,
        num_beams=1,
        eos_token_id=None,
        use_cache=True,
        disable_compile=True,
        **options,
    )


def generate_and_emit(model: Any, prompt: torch.Tensor, new_tokens: int, emit: Emit) -> None:
    chosen_logits = []
    never = torch.zeros(len(prompt), dtype=torch.bool, device=prompt.device)

    def watch_logits(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        chosen_logits.append(scores.amax(-1))
        return scores

    # A stopping criterion is called once a token, the first included, as soon as it is chosen.
    def watch_tokens(ids: torch.Tensor, scores: Any, **_: Any) -> torch.Tensor:
        # Neuron calls no logits processor where its device chooses the token.
        emit(ids[:, -1], chosen_logits.pop() if chosen_logits else None)
        return never

    greedy_generate(
        model,
        prompt,
        new_tokens,
        logits_processor=LogitsProcessorList([watch_logits]),
        stopping_criteria=StoppingCriteriaList([watch_tokens]),
    )


def _discard(tokens: torch.Tensor, logits: torch.Tensor | None) -> None:
    pass


def unmarked(phase: str | None) -> None:
    """The Mark where nothing is profiled."""

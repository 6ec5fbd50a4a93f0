"""From a prompt's ids to a waveform: transformers' own `generate`, and our loop over a cache that is allocated once."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch.nn.functional import scaled_dot_product_attention
from transformers import LogitsProcessorList, StoppingCriteriaList

from genbench.core.case import Compilation
from genbench.core.errors import Unsupported
from genbench.core.format import format_bytes
from genbench.core.observed import Observed
from genbench.engines import inductor
from genbench.engines.base import BaseEngine
from genbench.models.musicgen import condition, decode_waveforms
from genbench.targets.base import Target
from genbench.workloads.audio.run import apply_delays, remove_delays
from genbench.workloads.base import Stamp
from genbench.workloads.music.spec import MusicWork

# Attention kernels want aligned masks.
_GRAPH_CAPACITY_MULTIPLE = 64
# From the codes that each clip was fed, and their position, to its guided logits.
Step = Callable[[torch.Tensor, int], torch.Tensor]


class Clips(NamedTuple):
    # [rows, channels, samples], on the host.
    waveforms: torch.Tensor
    # What the codec was given, as [frames, rows, codebooks].
    codes: torch.Tensor
    # For each step: every codebook's largest guided logit and its code, as [rows, codebooks].
    likeliest: Sequence[tuple[torch.Tensor, torch.Tensor]]


class MusicEngine(BaseEngine, ABC):
    """Samples with torch's own generator, so that one seed gives one clip on every engine of a device."""

    def __init__(self, model: Any, target: Target) -> None:
        self.model, self.target = model, target
        # cuDNN plans anew for each key length, which decoding would time.
        torch.backends.cuda.enable_cudnn_sdp(False)

    def prepare(self, prompts: torch.Tensor, work: MusicWork) -> Compilation | None:
        return None

    @abstractmethod
    def generate(self, prompts: torch.Tensor, work: MusicWork, stamp: Stamp) -> Clips:
        """Stamps the end of each part. `work` may be shorter than what was prepared."""

    def release(self) -> None:
        """Free what `prepare` allocated."""

    def observed(self) -> Observed:
        return {}


class _EndingWith(LogitsProcessorList):  # type: ignore[misc]
    """`generate` appends guidance to the list that it is given, and our processor must come after that."""

    def append(self, processor: Any) -> None:
        self.insert(-1, processor)


class GenerateEngine(MusicEngine):
    def generate(self, prompts: torch.Tensor, work: MusicWork, stamp: Stamp) -> Clips:
        likeliest, drawn = [], []
        never = torch.zeros(work.rows * len(work.delays), dtype=torch.bool, device=prompts.device)

        def watch_logits(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            likeliest.append(scores.unflatten(0, (work.rows, -1)).max(-1))
            # A NaN is reported afterwards. In torch's sampler it would be a fault of the device.
            return scores.nan_to_num_(0, 0, 0)

        def watch_codes(ids: torch.Tensor, scores: Any, **_: Any) -> torch.Tensor:
            if len(likeliest) == work.output_steps:
                stamp()
                drawn.append(ids[:, 1:].T.unflatten(1, (work.rows, -1)))
            return never

        with self.model.text_encoder.register_forward_hook(lambda *_: stamp()):
            waveforms = self.model.generate(
                prompts,
                attention_mask=torch.ones_like(prompts),
                max_new_tokens=work.output_steps,
                guidance_scale=work.guidance_scale,
                **({"do_sample": True, "top_k": work.top_k} if work.top_k > 1 else {"do_sample": False}),
                use_cache=True,
                disable_compile=True,
                logits_processor=_EndingWith([watch_logits]),
                stopping_criteria=StoppingCriteriaList([watch_codes]),
            ).cpu()
        stamp()
        return Clips(waveforms, remove_delays(drawn[0], work.delays), likeliest)


class Cache(NamedTuple):
    """For each layer, its keys and its values, each [rows with guidance, heads, positions, head width]."""

    own: list[torch.Tensor]
    # The unconditional rows stay zero, which is what MusicGen is trained to read as no prompt.
    prompt: list[torch.Tensor]


class EagerEngine(MusicEngine):
    _prepared: tuple[Cache, Step] | None = None

    @torch.no_grad()
    def prepare(self, prompts: torch.Tensor, work: MusicWork) -> Compilation | None:
        self.release()
        config, like = self.model.config.decoder, self.model.decoder.model.decoder.layer_norm.weight
        graphs = self.compiles and self.target.replays_graphs
        capacity = work.output_steps + -work.output_steps % (_GRAPH_CAPACITY_MULTIPLE if graphs else 1)
        lengths, buffers, heads = (capacity, prompts.shape[1]), 2 * config.num_hidden_layers, config.num_attention_heads
        needed = buffers * work.rows_with_guidance * sum(lengths) * like.nbytes
        if needed > (available := self.target.available_memory()):
            raise MemoryError(f"the KV cache needs {format_bytes(needed)}, and {format_bytes(available)} is free")
        shapes = [(work.rows_with_guidance, heads, length, len(like) // heads) for length in lengths]
        cache = Cache(*([like.new_zeros(shape) for _ in range(buffers)] for shape in shapes))
        step, compilation = self._build(cache, work)
        self._prepared = cache, step
        return compilation

    @torch.no_grad()
    def generate(self, prompts: torch.Tensor, work: MusicWork, stamp: Stamp) -> Clips:
        assert self._prepared, "no case is prepared"
        (cache, step), decoder, device = self._prepared, self.model.decoder.model.decoder, prompts.device
        no_code = self.model.config.decoder.vocab_size
        delayed = apply_delays(torch.zeros(work.frames, 1, len(work.delays)), work.delays) != 0
        silent, likeliest, drawn = delayed.to(device), [], []
        text = condition(self.model, prompts)
        stamp()
        projections = (
            each for layer in decoder.layers for each in (layer.encoder_attn.k_proj, layer.encoder_attn.v_proj)
        )
        for buffer, projection in zip(cache.prompt, projections, strict=True):
            buffer[: work.rows] = _by_head(projection(text), buffer)
        codes = prompts.new_full((work.rows, len(work.delays)), no_code)
        # Nothing in this loop waits for the device.
        for position in range(work.output_steps):
            logits = step(codes, position)
            likeliest.append(logits.max(-1))
            chosen = sample_top_k(logits, work.top_k) if work.top_k > 1 else likeliest[-1][1]
            drawn.append(codes := chosen.masked_fill(silent[position], no_code))
        stamp()
        frames = remove_delays(torch.stack(drawn), work.delays)
        waveforms = decode_waveforms(self.model, frames).cpu()
        stamp()
        return Clips(waveforms, frames, likeliest)

    def release(self) -> None:
        self._prepared = None

    def observed(self) -> Observed:
        assert self._prepared
        return {"kv_cache_bytes": sum(buffer.nbytes for buffers in self._prepared[0] for buffer in buffers)}

    def _build(self, cache: Cache, work: MusicWork) -> tuple[Step, Compilation | None]:
        positions = torch.arange(work.output_steps, device=self.target.device)[:, None]

        def step(codes: torch.Tensor, position: int) -> torch.Tensor:
            logits = decode_step(self.model.decoder, codes, positions[position], position + 1, cache)
            return guide(logits, work.guidance_scale) if work.is_guided else logits

        return step, None


class CompiledEngine(EagerEngine):
    """The decode step under torch.compile, and on a GPU in a CUDA graph."""

    compiles = True

    def __init__(self, model: Any, target: Target) -> None:
        inductor.allow_compiling()
        super().__init__(model, target)

    def graphs_compiled(self) -> int:
        return inductor.graph_counts().compiled

    def observed(self) -> Observed:
        assert self._prepared
        observed: Observed = super().observed() | {"compiled_phases": ["decode"], "decode_kernel": "torch.compile"}
        if self.target.replays_graphs:
            observed |= {"cuda_graph": True, "decode_attention_length": self._prepared[0].own[0].shape[2]}
        return observed

    def _build(self, cache: Cache, work: MusicWork) -> tuple[Step, Compilation | None]:
        # A graph holds fixed addresses, so its inputs are overwritten in place.
        fed = torch.zeros(work.rows, len(work.delays), dtype=torch.long, device=self.target.device)
        at, scale = fed.new_zeros(1), torch.tensor(work.guidance_scale, device=fed.device)
        traced = partial(self._compiled, fed, at, cache, scale)
        before, started = inductor.graph_counts(), time.perf_counter()
        try:
            replay = None
            if self.target.replays_graphs:
                traced(None)
                replay = self.target.capture(partial(traced, None))
            else:
                for buffer in (*cache.own, *cache.prompt):
                    torch._dynamo.maybe_mark_dynamic(buffer, 2)

            def step(codes: torch.Tensor, position: int) -> torch.Tensor:
                fed.copy_(codes)
                at.fill_(position)
                # The first step's length of 1 would be a graph of its own, so it too attends under a mask.
                return replay() if replay else traced(_span(max(2, position + 1)))

            step(fed, 0)
            self.target.synchronize()
        except Exception as error:
            raise Unsupported(inductor.refusal_of(error, self.target)) from error
        return step, inductor.compilation_since(before, time.perf_counter() - started)

    @cached_property
    def _compiled(self) -> Callable[..., torch.Tensor]:
        def traced(
            codes: torch.Tensor, at: torch.Tensor, cache: Cache, scale: torch.Tensor, span: torch.Tensor | None
        ) -> torch.Tensor:
            length = cache.own[0].shape[2] if span is None else span.shape[0]
            filled = (torch.arange(length, device=at.device) <= at)[None]
            logits = decode_step(self.model.decoder, codes, at, length, cache, filled)
            return guide(logits, scale) if len(logits) > len(codes) else logits

        return torch.compile(traced, fullgraph=True, dynamic=False)


ENGINES: dict[str, type[MusicEngine]] = {"generate": GenerateEngine, "eager": EagerEngine, "compiled": CompiledEngine}


def decode_step(
    model: Any, codes: torch.Tensor, at: torch.Tensor, length: int, cache: Cache, mask: torch.Tensor | None = None
) -> torch.Tensor:
    """The logits after the codes at that position, as [rows with guidance, codebooks, entries], in float32."""
    decoder = model.model.decoder
    x = sum(table(codes[:, k, None]) for k, table in enumerate(decoder.embed_tokens))
    x = (x + decoder.embed_positions.weights[at]).repeat(len(cache.own[0]) // len(codes), 1, 1)
    for index, layer in enumerate(decoder.layers):
        (keys, values), prompt = (each[2 * index : 2 * index + 2] for each in cache)
        normed = layer.self_attn_layer_norm(x)
        keys.index_copy_(2, at, _by_head(layer.self_attn.k_proj(normed), keys))
        values.index_copy_(2, at, _by_head(layer.self_attn.v_proj(normed), values))
        x = x + _attend(layer.self_attn, normed, keys[:, :, :length], values[:, :, :length], mask)
        x = x + _attend(layer.encoder_attn, layer.encoder_attn_layer_norm(x), prompt[0], prompt[1], None)
        x = x + layer.fc2(layer.activation_fn(layer.fc1(layer.final_layer_norm(x))))
    x = decoder.layer_norm(x)
    return torch.cat([head(x) for head in model.lm_heads], 1).float()


def guide(logits: torch.Tensor, scale: float | torch.Tensor) -> torch.Tensor:
    """Classifier-free guidance, from the conditional rows and then the unconditional."""
    conditional, unconditional = logits[: len(logits) // 2], logits[len(logits) // 2 :]
    return unconditional + (conditional - unconditional) * scale


def sample_top_k(logits: torch.Tensor, top_k: int) -> torch.Tensor:
    """The draw that torch.multinomial makes, without its checks of the input."""
    least = logits.topk(min(top_k, logits.shape[-1]), sorted=False).values.amin(-1, keepdim=True)
    chances = logits.masked_fill(logits < least, -torch.inf).softmax(-1)
    return chances.div_(torch.empty_like(chances).exponential_()).argmax(-1)


def _attend(
    attention: Any, x: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, mask: torch.Tensor | None
) -> torch.Tensor:
    attended = scaled_dot_product_attention(_by_head(attention.q_proj(x), keys), keys, values, mask)
    output: torch.Tensor = attention.out_proj(attended.reshape(x.shape))
    return output


def _by_head(x: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    by_head: torch.Tensor = x.unflatten(-1, (like.shape[1], -1)).transpose(1, 2)
    return by_head


def _span(length: int) -> torch.Tensor:
    """A length travels as the size of an empty tensor, which torch.compile can be told will vary."""
    span = torch.empty(length, 0)
    torch._dynamo.mark_dynamic(span, 0)
    return span

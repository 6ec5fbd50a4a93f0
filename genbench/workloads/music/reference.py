"""The output check for MusicGen: transformers' own forward pass, delay pattern and guidance, in float32, with no cache.

A row of output holds each step's likeliest codes, and then the frames that the codec was given. The reference delays
those frames itself, so an engine that delays them otherwise, or undoes that wrongly, fails.
"""

import math
import time
from functools import cached_property
from typing import Any, NamedTuple

import torch
from transformers import ClassifierFreeGuidanceLogitsProcessor

from genbench.core.case import Fault, TokenRows, Variant
from genbench.core.errors import Unsupported
from genbench.core.regret import WINDOW, Scores, Sensitivity, logit_error
from genbench.models.info import ModelInfo
from genbench.models.musicgen import restore_musicgen
from genbench.targets.base import Target
from genbench.workloads.music.spec import MusicWork
from genbench.workloads.reference import rounding

# float16, and TF32 where a GPU uses it for float32, keep three bits more than bfloat16.
_FINER_THAN_BFLOAT16 = 2**-3


class _Row(NamedTuple):
    prompt: torch.Tensor
    # Each of these is [codebooks, steps]. A codebook draws no code before its first frame or after its last.
    fed: torch.Tensor
    drawn: torch.Tensor
    likeliest: torch.Tensor


class MusicReference:
    def __init__(self, info: ModelInfo, variant: Variant, target: Target, *, trust_remote_code: bool) -> None:
        self._info, self._variant, self._target = info, variant, target
        self._model = restore_musicgen(info, variant.dtype or "float32", variant.quantization or "none", target)

    @torch.no_grad()
    def score(
        self,
        work: MusicWork,
        prompts: TokenRows,
        outputs: TokenRows,
        budget_s: float = math.inf,
        *,
        from_text: bool = False,
    ) -> Scores:
        """Scores rows from both ends of the batch inward, until the time budget is spent."""
        deadline, count = time.monotonic() + budget_s, len(outputs)
        regrets, unquantized, largest = ([list[float]() for _ in outputs] for _ in range(3))
        has_original = self._variant.is_quantized and not self._info.facts.random_weights
        sensitivity = self._sensitivity(work, self._row(work, prompts[0], outputs[0]))
        for at in sorted(range(count), key=lambda at: min(at, count - 1 - at)):
            row = self._row(work, prompts[at], outputs[at])
            logits = _logits(self._model, row.prompt, row.fed, work.guidance_scale)
            regrets[at], largest[at] = _regrets(logits, row, work.top_k), _largest(logits)
            if has_original:
                original = _logits(self._unquantized, row.prompt, row.fed, work.guidance_scale)
                unquantized[at] = _regrets(original, row, work.top_k)
            if time.monotonic() > deadline:
                break
        return Scores(
            regrets=regrets,
            unquantized=unquantized if has_original else None,
            largest_logits=largest,
            sensitivity=sensitivity,
            reference=f"float32 on {self._target.name}",
        )

    @cached_property
    def _unquantized(self) -> Any:
        return restore_musicgen(self._info, "float32", "none", self._target)

    def _row(self, work: MusicWork, prompt: list[int], output: list[int]) -> _Row:
        decoder, device, steps = self._model.decoder, self._target.device, work.checked_steps
        no_code, codebooks = decoder.config.vocab_size, decoder.config.num_codebooks
        likeliest, frames = torch.tensor(output, device=device).view(-1, codebooks).T.tensor_split([steps], 1)
        start = frames.new_full((codebooks, 1), no_code)
        _, pattern = decoder.build_delay_pattern_mask(start, no_code, 1 + work.output_steps)
        # Each codebook's frames fill its open places in turn, as far as the report holds them.
        is_open = pattern == -1
        turn = (is_open.cumsum(1) - 1).clamp(0, frames.shape[1] - 1)
        ids = torch.where(is_open, frames.gather(1, turn), pattern)
        return _Row(torch.tensor([prompt], device=device), ids[:, :steps], ids[:, 1 : steps + 1], likeliest)

    def _sensitivity(self, work: MusicWork, row: _Row) -> Sensitivity:
        """Guidance magnifies rounding, so no one limit suits every case, even on real weights."""
        model, variant, scale, fed = self._model, self._variant, work.guidance_scale, row.fed[:, :WINDOW]
        right = _logits(model, row.prompt, fed, scale)
        with rounding(model.decoder, variant):
            noise = float((_logits(model, row.prompt, fed, scale) - right).square().mean().sqrt())
        if variant.dtype != "bfloat16" and variant.quantization_scheme != "dynamic":
            noise *= _FINER_THAN_BFLOAT16
        # Each step is a clip of its own.
        alone = _logits(model, row.prompt, fed.T.reshape(-1, 1), scale)
        wrong: dict[Fault, torch.Tensor] = {"dropped_cache": alone.view(-1, len(fed), alone.shape[-1]).transpose(0, 1)}
        if work.is_guided:
            wrong["no_guidance"] = _logits(model, row.prompt, fed, 1)
        if any(work.delays):
            undelayed = torch.stack([codes.roll(-delay) for codes, delay in zip(fed, work.delays, strict=True)])
            wrong["wrong_delay"] = _logits(model, row.prompt, undelayed, scale)
        faults = {
            name: (
                float(_shortfall(right, logits.argmax(-1)).mean(0).sum()) / WINDOW,
                logit_error(_largest(logits), _largest(right)),
            )
            for name, logits in wrong.items()
        }
        return Sensitivity(rounding_nats=noise, faults=faults)


def _logits(model: Any, prompt: torch.Tensor, fed: torch.Tensor, scale: float) -> torch.Tensor:
    """The guided logits of clips of one prompt, as [clips x codebooks, steps, entries]."""
    mask, ids = torch.ones_like(prompt).repeat(len(fed) // model.decoder.num_codebooks, 1), fed
    if scale > 1:
        # The model zeroes whatever is masked.
        mask, ids = torch.cat([mask, torch.zeros_like(mask)]), fed.repeat(2, 1)
    text = model.text_encoder(input_ids=prompt).last_hidden_state.expand(len(mask), -1, -1)
    inputs = {"encoder_outputs": (text,), "attention_mask": mask, "decoder_input_ids": ids}
    logits: torch.Tensor = model(**inputs, use_cache=False).logits
    if not logits.isfinite().all():
        raise Unsupported("the reference's own logits are not finite in float32")
    return ClassifierFreeGuidanceLogitsProcessor(scale)(fed, logits) if scale > 1 else logits


def _regrets(logits: torch.Tensor, row: _Row, top_k: int) -> list[float]:
    """For each step, over the codebooks: how far the likeliest code is from the best, or the drawn from the top k."""
    entries = logits.shape[-1]
    least = logits.topk(min(top_k, entries)).values[..., -1]
    outside = least - logits.gather(-1, row.drawn.clamp(max=entries - 1)[..., None])[..., 0]
    found = torch.maximum(_shortfall(logits, row.likeliest), outside.where(row.drawn < entries, 0))
    regrets: list[float] = found.mean(0).tolist()
    return regrets


def _shortfall(logits: torch.Tensor, chosen: torch.Tensor) -> torch.Tensor:
    return logits.amax(-1) - logits.gather(-1, chosen[..., None])[..., 0]


def _largest(logits: torch.Tensor) -> list[float]:
    found: list[float] = logits[0, :WINDOW].amax(-1).tolist()
    return found

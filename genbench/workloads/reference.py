"""The output check's reference: transformers' own forward pass, in float32, on the very weights that a case ran on.

`Reference` scores an engine's tokens by teacher forcing, with no KV cache.
"""

import inspect
import math
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map_only
from transformers.pytorch_utils import Conv1D

from genbench.core.base import grouped
from genbench.core.case import Fault, TokenRows, Variant
from genbench.core.errors import Unsupported
from genbench.core.regret import WINDOW, Rerouting, Scores, Sensitivity, logit_error, worst_window
from genbench.kernels.gpu_fp8 import restore_fp8, round_to_fp8
from genbench.models.codebooks import streams_of
from genbench.models.info import ModelInfo
from genbench.models.integer import GROUP
from genbench.models.restore import restore_model
from genbench.models.rotary import LengthDependentRotary
from genbench.targets.base import Target

# A prompt, and its output.
Row = tuple[tuple[int, ...], tuple[int, ...]]

_TOKENS_AT_ONCE = 2048
# Moving each embedding by a last digit of bfloat16 makes all later rounding fall differently.
_NUDGE = 2**-7


class Reference:
    """For the cases of one model in one dtype and quantization. Raises Unsupported where it cannot run."""

    # Tokens that it is no fault to pass over.
    _optional: tuple[int, ...] = ()

    def __init__(self, info: ModelInfo, variant: Variant, target: Target, *, trust_remote_code: bool) -> None:
        self._info, self._target, self._trust_remote_code = info, target, trust_remote_code
        # An endpoint says neither, and is held to the checkpoint as it is.
        quantization = variant.quantization or info.checkpoint_quantization or "none"
        dtype = getattr(torch, variant.dtype or "float32")
        restored = restore_model(info, dtype, quantization, target, trust_remote_code=trust_remote_code)
        self._as_run, self._is_unrounded = _Scorer(restored.model, target, self._optional), restored.is_unrounded
        self._variant = variant

    def score(
        self, prompts: TokenRows, outputs: TokenRows, budget_s: float = math.inf, *, from_text: bool = False
    ) -> Scores:
        """Scores rows from both ends of the batch inward, until the time budget is spent."""
        deadline = time.monotonic() + budget_s
        rows = [(tuple(prompt), tuple(output)) for prompt, output in zip(prompts, outputs, strict=True)]
        random = self._info.facts.random_weights
        sensitivity = self._as_run.sensitivity(rows[0], self._variant) if random else None
        unquantized = None if random or self._info.checkpoint_quantization else self._unquantized
        ordered = list(dict.fromkeys(row for pair in zip(rows, reversed(rows), strict=True) for row in pair))
        at_once = max(1, _TOKENS_AT_ONCE // max(len(prompt) + len(output) for prompt, output in rows))
        scored: dict[Row, Row] = {}
        for start in range(0, len(ordered), at_once):
            self._as_run.score(batch := ordered[start : start + at_once])
            scored |= {row: self._recovered(row) if from_text else row for row in batch}
            if unquantized:
                unquantized.score([scored[row] for row in batch])
            if time.monotonic() > deadline:
                break
        rows = [scored.get(row, row) for row in rows]
        scores = Scores(
            regrets=[self._as_run.regrets.get(row, []) for row in rows],
            unquantized=[unquantized.regrets.get(row, []) for row in rows] if unquantized else None,
            largest_logits=[self._as_run.largest_logits.get(row, []) for row in rows],
            sensitivity=sensitivity,
            reference=f"float32 on {self._target.name}",
        )
        worst, row = max((worst_window(regrets)[0], row) for regrets, row in zip(scores.regrets, rows, strict=True))
        if worst > scores.limit_nats:
            scores.rerouting = self._as_run.rerouting(row, self._variant)
        return scores

    def _recovered(self, row: Row) -> Row:
        """For a scored row whose output was tokenized from text: a scored row with the ids that made that text."""
        return row

    @cached_property
    def _unquantized(self) -> "_Scorer":
        if self._is_unrounded:
            return self._as_run
        trust = self._trust_remote_code
        restored = restore_model(self._info, torch.float32, "none", self._target, trust_remote_code=trust)
        return _Scorer(restored.model, self._target, self._optional)


class _Scorer:
    def __init__(self, model: Any, target: Target, optional: Sequence[int]) -> None:
        self._model, self._device, self._optional = model, target.device, list(optional)
        self._streams = streams_of(model)
        self._rotary = LengthDependentRotary(model)
        layers = [each for name, each in model.named_modules() if name.endswith(".experts")]
        self._experts = [each for layer in layers for each in (layer if isinstance(layer, nn.ModuleList) else [layer])]
        self._arguments = inspect.signature(model.forward).parameters
        # Cached by row: engines mostly agree, and a batch's first rows are those of a smaller one.
        self.regrets: dict[Row, list[float]] = {}
        self.largest_logits: dict[Row, list[float]] = {}
        self._sensitivities: dict[tuple[tuple[int, ...], int], Sensitivity] = {}

    def score(self, rows: Sequence[Row]) -> None:
        for alike in grouped((row for row in rows if row not in self.regrets), lambda row: tuple(map(len, row))):
            self._scored_logits(alike)

    def likelier_tokens(self, row: Row, most: int, margin: float) -> list[list[int]]:
        """For each step, those that lead the row's own by over the margin, the likeliest first."""
        logits = self._logits(*self._tensors([row])[:2])[0, :, 0]
        values, tokens = logits.topk(most)
        leads = values > logits.gather(1, torch.tensor(row[1], device=self._device)[:, None]) + margin
        return [each[kept].tolist() for each, kept in zip(tokens.cpu(), leads.cpu(), strict=True)]

    def _scored_logits(self, rows: Sequence[Row]) -> torch.Tensor:
        prompts, inputs, chosen = self._tensors(rows)
        logits = self._logits(prompts, inputs)
        self.regrets |= zip(rows, _regrets(logits, chosen, self._optional), strict=True)
        self.largest_logits |= zip(rows, _largest(logits), strict=True)
        return logits

    def sensitivity(self, row: Row, variant: Variant) -> Sensitivity:
        """How far rounding, and each of a few faults, move the logits of this row's first steps."""
        if (key := (row[0], len(row[1]))) in self._sensitivities:
            return self._sensitivities[key]
        prompt, inputs, _ = self._tensors([row])
        right, inputs = self._scored_logits([row])[:, :WINDOW].clone(), inputs[:, : WINDOW - 1]
        with rounding(self._model, variant):
            noise = float((self._logits(prompt, inputs) - right).square().mean().sqrt())
        # Neither fault touches the first token, which the prefill gives.
        wrong: dict[Fault, torch.Tensor] = {"dropped_cache": right.clone()}
        if inputs.shape[1]:
            # Each token is a row of its own, with no prompt.
            alone = self._forward(prompt[:, :0].expand(len(inputs[0]), 0), inputs[0, :, None], 1)
            wrong["dropped_cache"][0, 1:] = alone[:, 0]
        if "position_ids" in self._arguments:
            positions = torch.cat([torch.arange(each.shape[1], device=self._device) for each in (prompt, inputs)])
            wrong["restarted_positions"] = self._forward(prompt, inputs, right.shape[1], position_ids=positions[None])
        if self._experts:
            wrong["dropped_experts"] = self._without_experts(prompt, inputs)
        faults = {
            name: (sum(_regrets(right, each.argmax(-1))[0]) / WINDOW, logit_error(*_largest(torch.cat([each, right]))))
            for name, each in wrong.items()
        }
        return self._sensitivities.setdefault(key, Sensitivity(rounding_nats=noise, faults=faults))

    def rerouting(self, row: Row, variant: Variant) -> Rerouting | None:
        """Near a tie, rounding sends a token to another expert, which moves its logits far more than rounding does."""
        # Plain float32 rounds nothing.
        if not self._experts or (variant.dtype == "float32" and not variant.is_quantized):
            return None
        prompt, inputs, _ = self._tensors([row])
        right, generator = self._logits(prompt, inputs), torch.Generator().manual_seed(0)

        def nudge(_: nn.Module, __: Any, embeddings: torch.Tensor) -> torch.Tensor:
            return embeddings * (1 + _NUDGE * torch.randn(embeddings.shape, generator=generator).to(self._device))

        def worst(logits: torch.Tensor) -> float:
            return max(worst_window(each)[0] for each in _regrets(right.expand_as(logits), logits.argmax(-1)))

        copies = [row] * max(2, _TOKENS_AT_ONCE // sum(map(len, row)))
        with self._model.get_input_embeddings().register_forward_hook(nudge), rounding(self._model, variant):
            rounded = worst(self._logits(*self._tensors(copies)[:2]))
        return Rerouting(rounded_nats=rounded, without_experts_nats=worst(self._without_experts(prompt, inputs)))

    def _without_experts(self, prompts: torch.Tensor, inputs: torch.Tensor) -> torch.Tensor:
        with ExitStack() as hooks:
            for each in self._experts:
                hooks.enter_context(each.register_forward_hook(lambda _, __, output: output * 0))
            return self._logits(prompts, inputs)

    def _tensors(self, rows: Sequence[Row]) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """The prompts, the decode steps' inputs, and the engine's choices. The last two have a token per stream."""
        prompts, outputs = (torch.tensor(each, device=self._device) for each in zip(*rows, strict=True))
        if not self._streams:
            return prompts, outputs[:, :-1, None], outputs[..., None]
        chosen, inputs = outputs.unflatten(1, (-1, 2, self._streams)).unbind(2)
        return prompts, inputs[:, :-1], chosen

    def _logits(self, prompts: torch.Tensor, inputs: torch.Tensor) -> torch.Tensor:
        """The logits of each step, as [rows, steps, streams, vocabulary]."""
        rotary, known, steps = self._rotary, prompts.shape[1], inputs.shape[1] + 1
        if not rotary.changes(known, known + inputs.shape[1]):
            return self._forward(prompts, inputs, steps)
        if not rotary.prefills_again:
            with rotary.as_decoded(known):
                return self._forward(prompts, inputs, steps)
        assert rotary.switch is not None
        early = rotary.switch - known + 1
        parts = self._forward(prompts, inputs[:, : early - 1], early), self._forward(prompts, inputs, steps - early)
        return torch.cat(parts, 1)

    @torch.no_grad()
    def _forward(self, prompts: torch.Tensor, inputs: torch.Tensor, steps: int, **options: Any) -> torch.Tensor:
        ids = torch.cat([prompts, inputs[..., 0]], 1)
        if self._streams:
            options["inputs_embeds"] = self._model.get_input_embeddings().joined(prompts, inputs)
        else:
            options["input_ids"] = ids
        if "logits_to_keep" in self._arguments:
            options["logits_to_keep"] = steps
        self._rotary.rewind()
        logits: torch.Tensor = self._model(attention_mask=torch.ones_like(ids), use_cache=False, **options).logits
        return logits[:, -steps:].reshape(len(ids), steps, self._streams or 1, -1)


def _regrets(logits: torch.Tensor, chosen: torch.Tensor, optional: Sequence[int] = ()) -> list[list[float]]:
    """For each row and step: max log p - log p(the token chosen), averaged over the streams."""
    rivals = logits.index_fill(-1, chosen.new_tensor(optional), -math.inf) if optional else logits
    largest = rivals.amax(-1)
    if not largest.isfinite().all():
        raise Unsupported("the reference's own logits are not finite in float32")
    # The softmax's denominator cancels. A token that the model rules out has an infinite regret, which JSON lacks.
    regrets = (largest - logits.gather(-1, chosen[..., None])[..., 0]).clamp(0, 1e4)
    found: list[list[float]] = regrets.mean(-1).tolist()
    return found


def _largest(logits: torch.Tensor) -> list[list[float]]:
    found: list[list[float]] = logits[:, :WINDOW, 0].amax(-1).tolist()
    return found


@contextmanager
def rounding(model: Any, variant: Variant) -> Iterator[None]:
    """Round as a correct engine may: outputs to bfloat16, and linear layers' inputs as the variant does."""
    in_groups = variant.quantization_scheme == "dynamic"
    to_int8 = in_groups or variant.quantization == "bnb-int8"

    def to_bfloat16(x: torch.Tensor) -> torch.Tensor:
        return x.bfloat16().float() if x.is_floating_point() else x

    def round_output(_: nn.Module, __: Any, output: Any) -> Any:
        return tree_map_only(torch.Tensor, to_bfloat16, output) if isinstance(output, torch.Tensor | tuple) else None

    def round_input(_: nn.Module, inputs: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
        width = inputs[0].shape[-1]
        groups = inputs[0].unflatten(-1, (-1, GROUP if in_groups and width % GROUP == 0 else width))
        step = groups.abs().amax(-1, keepdim=True).clamp_min(torch.finfo().tiny) / 127
        return (groups / step).round_().mul_(step).flatten(-2), *inputs[1:]

    def round_input_to_fp8(_: nn.Module, inputs: tuple[torch.Tensor]) -> torch.Tensor:
        return restore_fp8(*round_to_fp8(inputs[0].flatten(0, -2))).view(inputs[0].shape)

    to_fp8, head = variant.quantization_scheme == "row-wise", model.get_output_embeddings()
    with ExitStack() as hooks:
        for name, module in model.named_modules():
            if "parametrizations" not in name:
                hooks.enter_context(module.register_forward_hook(round_output))
            if (to_int8 and isinstance(module, nn.Linear | Conv1D)) or (in_groups and name.endswith(".experts")):
                hooks.enter_context(module.register_forward_pre_hook(round_input))
            if to_fp8 and isinstance(module, nn.Linear | Conv1D) and module is not head:
                hooks.enter_context(module.register_forward_pre_hook(round_input_to_fp8))
        yield

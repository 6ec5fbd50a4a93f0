"""BigVGAN's fused form: each activation is one pass, and channels lie last, as the convolution libraries like them.

Upsampling by two is two filters of six taps, one for the odd samples and one for the even. Both read the same six
inputs, so no signal at twice the rate need ever be stored.
"""

import math
from collections.abc import Callable
from itertools import product
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from genbench.models.vocoder import TAPS, Activation, Generator, block_reach

# x as [rows, samples, channels]; then frequency, gain and the two filters, in float32.
Activate = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]

_PAIRS = TAPS // 2
# The overlap then adds a twentieth to the work, at most.
_LEAST_PIECE_IN_REACHES = 40
# Of sin(pi r) / r, in powers of r squared.
_SINE_SERIES = [(-1) ** n * math.pi ** (2 * n + 1) / math.factorial(2 * n + 1) for n in range(6)]


def activate(
    x: torch.Tensor, frequency: torch.Tensor, gain: torch.Tensor, up: torch.Tensor, down: torch.Tensor
) -> torch.Tensor:
    """For torch.compile, which makes one kernel of it: every term is element by element."""
    length = x.shape[1]
    at, turns = torch.arange(length, device=x.device), frequency / math.pi

    def snake(inputs: list[torch.Tensor], even: int) -> torch.Tensor:
        y: Any = 2 * sum(each * up[TAPS - 2 + even - 2 * tap] for tap, each in enumerate(inputs))
        bent: torch.Tensor = y + gain * _sine_squared(y * turns)
        return bent

    def read(places: torch.Tensor, shifts: range) -> list[torch.Tensor]:
        return [x[:, (places + shift).clamp(0, length - 1)].float() for shift in shifts]

    # Past either end, the doubled signal repeats its last sample.
    first, last = snake(read(at[:1], range(-3, 3)), 1), snake(read(at[-1:], range(-2, 4)), 0)
    near, total = read(at, range(1 - _PAIRS, _PAIRS)), torch.zeros_like(first)
    for tap in range(TAPS):
        place = (2 * at + tap + 1 - _PAIRS)[:, None]
        value = snake(near[tap // 2 : tap // 2 + _PAIRS], tap % 2)
        total = total + down[tap] * torch.where(place < 0, first, torch.where(place >= 2 * length, last, value))
    return total.to(x.dtype)


def _sine_squared(half_turns: torch.Tensor) -> torch.Tensor:
    """A series, since each output needs twelve, and a library's sine takes several times as long."""
    square = (half_turns - half_turns.round()) ** 2
    series: Any = 0.0
    for coefficient in reversed(_SINE_SERIES):
        series = series * square + coefficient
    result: torch.Tensor = square * series * series
    return result


class FusedGenerator:
    """It lays the model's weights out afresh, in place. A stage's blocks take about `piece_values` at a time."""

    def __init__(self, model: Generator, kernel: Activate, piece_values: int | None) -> None:
        self._model, self._kernel, self._piece_values = model, kernel, piece_values
        self._reach = block_reach(model.config)
        self._constants: dict[nn.Module, list[torch.Tensor]] = {}
        for module in model.modules():
            if isinstance(module, Activation):
                filters = (each.flatten().float() for each in (module.up, module.down))
                self._constants[module] = [*module.frequency_and_gain(torch.float32), *filters]
            elif isinstance(module, nn.Conv1d | nn.ConvTranspose1d):
                module.weight.data = module.weight.data.mT.contiguous().mT

    def __call__(self, mel: torch.Tensor) -> torch.Tensor:
        model: Any = self._model
        x = _convolve(model.first, mel.mT.contiguous())
        for stage in model.stages:
            x = _convolve(stage.upsample, x)
            x = self._in_pieces(stage.blocks, x)
        return self._model.bounded(_convolve(model.last, self._activate(model.activation, x)).flatten(1))

    def _in_pieces(self, blocks: Any, x: torch.Tensor) -> torch.Tensor:
        """The pieces overlap by the blocks' reach, so that the result is that of the whole."""
        rows, length, channels = x.shape
        if self._piece_values is None or x.numel() <= self._piece_values:
            return self._mean(blocks, x)
        longest = max(self._piece_values // channels, _LEAST_PIECE_IN_REACHES * self._reach)
        size, together = math.ceil(length / math.ceil(length / longest)), max(1, longest // length)
        out = torch.empty_like(x)
        for row, start in product(range(0, rows, together), range(0, length, size)):
            some, before = slice(row, row + together), min(start, self._reach)
            piece = self._mean(blocks, x[some, start - before : start + size + self._reach])
            out[some, start : start + size] = piece[:, before : before + size]
        return out

    def _mean(self, blocks: Any, x: torch.Tensor) -> torch.Tensor:
        total = self._block(blocks[0], x)
        for block in blocks[1:]:
            total += self._block(block, x)
        return total.div_(len(blocks))

    def _activate(self, activation: nn.Module, x: torch.Tensor) -> torch.Tensor:
        return self._kernel(x, *self._constants[activation])

    def _block(self, block: Any, x: torch.Tensor) -> torch.Tensor:
        for branch in block:
            y = x
            for layer in branch:
                y = self._activate(layer, y) if isinstance(layer, Activation) else _convolve(layer, y)
            x = y.add_(x)
        return x


def _convolve(layer: Any, x: torch.Tensor) -> torch.Tensor:
    """As an image one row high, since torch has a channels-last layout for images alone."""
    convolve: Any = functional.conv_transpose2d if layer.transposed else functional.conv2d
    sizes = {"stride": (1, *layer.stride), "padding": (0, *layer.padding), "dilation": (1, *layer.dilation)}
    image, weight = x[:, None].permute(0, 3, 1, 2), layer.weight.mT[:, None].permute(0, 3, 1, 2)
    out: torch.Tensor = convolve(image, weight, layer.bias, **sizes)
    return out[:, :, 0].mT.contiguous()

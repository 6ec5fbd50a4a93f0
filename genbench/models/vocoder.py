"""BigVGAN's generator, in its plain form (Lee et al., 2022, arXiv 2206.04658)."""

import math

import torch
from torch import nn
from torch.nn import functional

from genbench.spec.vocoders import VocoderConfig

TAPS = 12
_OUTER_KERNEL = 7


def low_pass() -> torch.Tensor:
    """A sinc under a Kaiser window, at twice the signal's rate: it cuts at a quarter of that, give or take 0.3."""
    attenuation_db = 2.285 * (TAPS // 2 - 1) * math.pi * 4 * 0.3 + 7.95
    window = torch.kaiser_window(TAPS, periodic=False, beta=0.1102 * (attenuation_db - 8.7), device="cpu")
    taps = window * torch.sinc((torch.arange(TAPS, device="cpu") - (TAPS - 1) / 2) / 2)
    return (taps / taps.sum()).view(1, 1, TAPS)


class Activation(nn.Module):
    """x + sin²(alpha x) / beta, at twice the rate so that its overtones can be filtered out. Snake has one for both."""

    up: torch.Tensor
    down: torch.Tensor

    def __init__(self, channels: int, config: VocoderConfig) -> None:
        super().__init__()
        self.in_logs = config.snake_logscale
        self.alpha = nn.Parameter(torch.empty(channels))
        self.beta = nn.Parameter(torch.empty(channels)) if config.activation == "snakebeta" else None
        self.register_buffer("up", low_pass())
        self.register_buffer("down", low_pass())

    def frequency_and_gain(self, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
        alpha, beta = self.alpha.to(dtype), (self.alpha if self.beta is None else self.beta).to(dtype)
        alpha, beta = (alpha.exp(), beta.exp()) if self.in_logs else (alpha, beta)
        return alpha, 1 / (beta + 1e-9)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        channels, reach = x.shape[1], TAPS // 2 - 1
        frequency, gain = self.frequency_and_gain(x.dtype)
        x = functional.pad(x, (reach, reach), "replicate")
        x = functional.conv_transpose1d(x, 2 * self.up.expand(channels, 1, TAPS), stride=2, groups=channels)
        x = x[..., 3 * reach : -3 * reach]
        x = x + gain[:, None] * torch.sin(frequency[:, None] * x) ** 2
        x = functional.pad(x, (reach, reach + 1), "replicate")
        return functional.conv1d(x, self.down.expand(channels, 1, TAPS), stride=2, groups=channels)


class Block(nn.ModuleList):
    """Residual branches in a row. In the first block type, each ends with a second, undilated convolution."""

    def __init__(self, channels: int, kernel: int, dilations: list[int], config: VocoderConfig) -> None:
        def layers(dilation: int) -> list[nn.Module]:
            conv = nn.Conv1d(channels, channels, kernel, dilation=dilation, padding=dilation * (kernel // 2))
            return [Activation(channels, config), conv]

        super().__init__(
            nn.Sequential(*layers(each), *(layers(1) if config.resblock == "1" else ())) for each in dilations
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for branch in self:
            x = x + branch(x)
        return x


class Stage(nn.Module):
    def __init__(self, inputs: int, rate: int, kernel: int, config: VocoderConfig) -> None:
        super().__init__()
        self.upsample = nn.ConvTranspose1d(inputs, inputs // 2, kernel, rate, padding=(kernel - rate) // 2)
        sizes = zip(config.resblock_kernel_sizes, config.resblock_dilation_sizes, strict=True)
        self.blocks = nn.ModuleList(Block(inputs // 2, *each, config) for each in sizes)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.upsample(x)
        total: torch.Tensor = self.blocks[0](x)
        for block in self.blocks[1:]:
            total += block(x)
        return total / len(self.blocks)


class Generator(nn.Module):
    """From mels [rows, bands, frames] to waveforms [rows, samples]."""

    def __init__(self, config: VocoderConfig) -> None:
        super().__init__()
        self.config, widest = config, config.upsample_initial_channel
        steps = enumerate(zip(config.upsample_rates, config.upsample_kernel_sizes, strict=True))
        narrowest, outer = widest >> len(config.upsample_rates), _OUTER_KERNEL
        self.first = nn.Conv1d(config.num_mels, widest, outer, padding=outer // 2)
        self.stages = nn.Sequential(*(Stage(widest >> at, *sizes, config) for at, sizes in steps))
        self.activation = Activation(narrowest, config)
        self.last = nn.Conv1d(narrowest, 1, outer, padding=outer // 2, bias=config.use_bias_at_final)

    def forward(self, mel: torch.Tensor) -> torch.Tensor:
        return self.bounded(self.last(self.activation(self.stages(self.first(mel)))).flatten(1))

    def bounded(self, x: torch.Tensor) -> torch.Tensor:
        return x.tanh() if self.config.use_tanh_at_final else x.clamp(-1, 1)


def block_reach(config: VocoderConfig) -> int:
    """No output of a block depends on an input that is further away than this many samples."""
    blocks = zip(config.resblock_kernel_sizes, config.resblock_dilation_sizes, strict=True)
    return max(sum((each + 1) * (kernel // 2) + TAPS for each in dilations) for kernel, dilations in blocks)


def reach_in_frames(config: VocoderConfig) -> int:
    """The same for the whole generator."""
    frames, rate = float(_OUTER_KERNEL // 2), 1
    for step, kernel in zip(config.upsample_rates, config.upsample_kernel_sizes, strict=True):
        rate *= step
        frames += (kernel + block_reach(config)) / rate
    return math.ceil(frames + (TAPS // 2 + _OUTER_KERNEL // 2) / rate)

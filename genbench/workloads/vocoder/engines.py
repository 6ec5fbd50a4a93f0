"""The engines that turn mels into waveforms: plain, fused around an activation kernel, or traced for one shape."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from ctypes import c_int64, c_void_p
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn import functional

from genbench.core.case import Compilation, Notice, Work
from genbench.core.errors import Unsupported
from genbench.core.observed import Observed, WarningCode
from genbench.core.plan import VariantRequest
from genbench.engines import inductor
from genbench.engines.base import BaseEngine
from genbench.kernels.cpu import address, as_operator, build
from genbench.models.info import CaseConfig
from genbench.targets.base import Target, Traced
from genbench.targets.host import InstructionSet
from genbench.workloads.vocoder.model import TAPS, Activation, Generator

_SNAKE_SOURCE = Path(__file__).with_name("snake.cpp")
# A pass this short still runs every activation.
_FRAMES_TO_COMPILE = 8
# In elements. On a CPU a chunk stays in cache and its memory is reused, while a large tensor is mapped anew each time.
_CHUNK_PER_THREAD, _LARGEST_CHUNK = 2**18, 2**22
_LARGEST_HEAP_BLOCK = 31 * 2**20
# The overlap then adds a twentieth to the work, at most.
_MIN_CHUNK_IN_OVERLAPS = 40
_PAIRS = TAPS // 2
# The Taylor series of sin(pi r) / r, in powers of r squared.
_SINE_SERIES = [(-1) ** n * math.pi ** (2 * n + 1) / math.factorial(2 * n + 1) for n in range(6)]


class VocoderEngine(BaseEngine, ABC):
    # Whether it takes only the input shape that it was prepared for.
    is_static = False
    is_chunked = False
    # The generator in this engine's form.
    _forward: Callable[[torch.Tensor], torch.Tensor]

    def __init__(self, model: Generator, case_config: CaseConfig, target: Target) -> None:
        self._model, self._case_config, self._target = model, case_config, target
        self.dtype = model.first.weight.dtype

    def prepare(self, mel: torch.Tensor) -> Compilation | None:
        """Raises Unsupported if it cannot take mels of this shape."""
        return None

    @torch.no_grad()
    def __call__(self, mel: torch.Tensor) -> torch.Tensor:
        """The input and the output are in host memory."""
        return self._forward(mel.to(self._target.device, self.dtype)).cpu()

    def release(self) -> None:
        """Free what `prepare` allocated."""

    @abstractmethod
    def observed(self) -> Observed: ...

    def warnings(self) -> list[Notice]:
        return []


class PlainVocoder(VocoderEngine):
    def __init__(self, model: Generator, case_config: CaseConfig, target: Target) -> None:
        super().__init__(model, case_config, target)
        # If the fused engine came first, it has left the weights channels-last.
        for parameter in model.parameters():
            parameter.data = parameter.data.contiguous()
        self._forward = model

    def observed(self) -> Observed:
        return {"activation_kernel": "torch's operators, one by one"}


class FusedVocoder(VocoderEngine):
    """Each activation is one kernel, and tensors are channels-last, which the convolution libraries prefer."""

    compiles = True

    def __init__(self, model: Generator, case_config: CaseConfig, target: Target) -> None:
        super().__init__(model, case_config, target)
        instructions = target.kernel_instructions()
        self._kernel = CppKernel(instructions, self.dtype) if instructions else InductorKernel(target)
        self.is_chunked = target.computes_on_threads
        chunk_values = min(_CHUNK_PER_THREAD * torch.get_num_threads(), _LARGEST_CHUNK)
        self._forward = FusedGenerator(model, self._kernel, chunk_values if self.is_chunked else None)

    def prepare(self, mel: torch.Tensor) -> Compilation | None:
        return self._kernel.compile(lambda: self(mel[..., :_FRAMES_TO_COMPILE]))

    def graphs_compiled(self) -> int:
        return inductor.graph_counts().compiled

    def observed(self) -> Observed:
        return {"activation_kernel": self._kernel.name, "compiled_phases": ["activation"]}


class TracedVocoder(VocoderEngine):
    """For a target where torch does not run: the plain form, which it compiles for one batch size and frame count."""

    compiles = is_static = True
    _traced: Traced | None = None

    @classmethod
    def settle(cls, case_config: CaseConfig, asked: VariantRequest, work: Work, target: Target) -> CaseConfig:
        if work.batch_size is None:
            where = target.name.capitalize()
            raise Unsupported(
                f"each batch size is a trace of its own on {where}, so max is not searched. List the sizes."
            )
        return case_config

    def prepare(self, mel: torch.Tensor) -> Compilation | None:
        try:
            self._traced = self._target.trace(self._model, mel.to(self.dtype), self._case_config, "vocoders")
        except Unsupported as error:
            raise Unsupported(f"{error} Try fewer --frames.") from error
        self._forward = self._traced.call
        return self._traced.compilation

    def release(self) -> None:
        self._forward, self._traced = self._model, None

    def observed(self) -> Observed:
        assert self._traced is not None
        return {
            "activation_kernel": self._traced.tracer,
            "compiled_phases": ["vocoder"],
            "compiler_variables": dict(self._traced.compiler_variables),
        }

    def warnings(self) -> list[Notice]:
        message = f"genbench's vocoder path for {self._target.name.capitalize()} has never run on real hardware"
        remedy = "Check its parity figures with care."
        return [Notice(code=WarningCode.UNTRIED_ON_HARDWARE, message=message, remedy=remedy)]


ENGINES: dict[str, type[VocoderEngine]] = {"eager": PlainVocoder, "compiled": FusedVocoder, "neuron": TracedVocoder}


class _Layer(NamedTuple):
    """A part of the generator, from and to [rows, samples, channels]."""

    run: Callable[[torch.Tensor], torch.Tensor]
    # Input samples for each frame, and the values of its largest tensor for each of those.
    rate: int
    width: int
    # Its receptive field on each side, in input samples.
    overlap: int


class FusedGenerator:
    """Makes the model's weights channels-last, in place. Each layer runs on about `chunk_values` at a time."""

    def __init__(self, model: Generator, kernel: Callable[..., torch.Tensor], chunk_values: int | None) -> None:
        self._model, self._kernel, self._chunk_values = model, kernel, chunk_values
        self._layers = list(self._chain(model))
        # glibc keeps twice the largest block that was ever freed. With less, each chunk would fault its pages in anew.
        torch.empty(_LARGEST_HEAP_BLOCK, dtype=torch.uint8)
        self._constants: dict[nn.Module, list[torch.Tensor]] = {}
        for module in model.modules():
            if isinstance(module, Activation):
                filters = (each.flatten().float() for each in (module.up, module.down))
                self._constants[module] = [*module.frequency_and_gain(torch.float32), *filters]
            elif isinstance(module, nn.Conv1d | nn.ConvTranspose1d):
                module.weight.data = module.weight.data.mT.contiguous().mT

    def __call__(self, mel: torch.Tensor) -> torch.Tensor:
        rows, _, frames = mel.shape
        # Short rows go together, as far as any layer has room.
        rows_at_once = max(self._chunk_of(layer, rows, frames * layer.rate)[0] for layer in self._layers)
        return _join([self._vocode(some.mT.contiguous()) for some in mel.split(rows_at_once)], dim=0)

    def _vocode(self, x: torch.Tensor) -> torch.Tensor:
        """Each layer takes its input from the one before as it needs it, so no long signal is ever stored."""
        pieces, (rows, frames, _) = iter([x]), x.shape
        for layer in self._layers:
            length = frames * layer.rate
            pieces = _in_chunks(layer, pieces, length, *self._chunk_of(layer, rows, length))
        return self._model.bounded(_join(list(pieces), dim=1).flatten(1))

    def _chunk_of(self, layer: _Layer, rows: int, length: int) -> tuple[int, int]:
        """Its rows and its samples."""
        if self._chunk_values is None:
            return rows, length
        longest = max(self._chunk_values // layer.width, _MIN_CHUNK_IN_OVERLAPS * layer.overlap)
        return max(1, longest // length), math.ceil(length / math.ceil(length / longest))

    def _chain(self, model: Any) -> Iterator[_Layer]:
        def convolution(layer: Any, rate: int) -> _Layer:
            (stride,), (kernel,) = layer.stride, layer.kernel_size
            width = max(layer.in_channels, stride * layer.out_channels)
            return _Layer(partial(_convolve, layer), rate, width, math.ceil(kernel / stride / 2))

        def finish(x: torch.Tensor) -> torch.Tensor:
            return _convolve(model.last, self._activate(model.activation, x))

        rate, overlap = 1, model.config.block_receptive_samples
        yield convolution(model.first, rate)
        for stage in model.stages:
            yield convolution(stage.upsample, rate)
            rate *= stage.upsample.stride[0]
            yield _Layer(partial(self._average_blocks, stage.blocks), rate, stage.upsample.out_channels, overlap)
        yield _Layer(finish, rate, model.last.in_channels, _PAIRS + model.last.padding[0])

    def _average_blocks(self, blocks: Any, x: torch.Tensor) -> torch.Tensor:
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


def _in_chunks(
    layer: _Layer, pieces: Iterator[torch.Tensor], length: int, rows: int, size: int
) -> Iterator[torch.Tensor]:
    """Its output for each `size` samples of an input that comes in pieces. The overlap makes it that of the whole."""
    held: list[torch.Tensor] = []

    def chunk(start: int) -> torch.Tensor:
        before = min(start, layer.overlap)
        needed = before + min(size + layer.overlap, length - start)
        while sum(each.shape[1] for each in held) < needed:
            held.append(next(pieces))
        x = _join(held, dim=1)
        # A copy, so that the rest can be freed.
        held[:] = [x[:, max(0, before + size - layer.overlap) :].clone()]
        out = _join([layer.run(some.contiguous()) for some in x[:, :needed].split(rows)], dim=0)
        stride = out.shape[1] // needed
        return out[:, before * stride : (before + size) * stride]

    return map(chunk, range(0, length, size))


def _join(tensors: list[torch.Tensor], dim: int) -> torch.Tensor:
    return torch.cat(tensors, dim) if len(tensors) > 1 else tensors[0]


def _convolve(layer: Any, x: torch.Tensor) -> torch.Tensor:
    """A 1-D convolution run as a 2-D one of height 1, since torch has no channels-last layout for 1-D."""
    convolve: Any = functional.conv_transpose2d if layer.transposed else functional.conv2d
    sizes = {"stride": (1, *layer.stride), "padding": (0, *layer.padding), "dilation": (1, *layer.dilation)}
    image, weight = x[:, None].permute(0, 3, 1, 2), layer.weight.mT[:, None].permute(0, 3, 1, 2)
    out: torch.Tensor = convolve(image, weight, layer.bias, **sizes)
    return out[:, :, 0].mT.contiguous()


class CppKernel:
    """`activate`, written in C++ for x86 and Arm."""

    def __init__(self, instructions: InstructionSet, dtype: torch.dtype) -> None:
        self.name, self._dtype = f"genbench's, for {instructions.name}", dtype
        self._functions, compilation = build(_SNAKE_SOURCE, instructions, dtype)
        self._functions.snake.argtypes = (*[c_void_p] * 6, *[c_int64] * 4)
        self._unreported: Compilation | None = compilation

    def compile(self, short_pass: Callable[[], object]) -> Compilation | None:
        """The library is already built. Only the first case reports that time."""
        compilation, self._unreported = self._unreported, None
        return compilation

    def __call__(self, x: torch.Tensor, *constants: torch.Tensor) -> torch.Tensor:
        sizes = [(each.dtype, len(each)) for each in constants]
        assert x.dtype == self._dtype and sizes == [(torch.float32, n) for n in (x.shape[2], x.shape[2], TAPS, TAPS)]
        out = torch.empty_like(x)
        with as_operator("snake"):
            self._functions.snake(*map(address, (x, *constants, out)), *x.shape, torch.get_num_threads())
        return out


class InductorKernel:
    """`activate` under torch.compile, for any other device."""

    name = "torch.compile"

    def __init__(self, target: Target) -> None:
        def traced(*arguments: torch.Tensor) -> tuple[torch.Tensor, bool]:
            return activate(*arguments), torch.compiler.is_compiling()

        inductor.allow_compiling()
        self._target, self._compiled = target, torch.compile(traced, fullgraph=True, dynamic=False)

    def compile(self, short_pass: Callable[[], object]) -> Compilation | None:
        before, started = inductor.graph_counts(), time.perf_counter()
        try:
            short_pass()
        except Exception as error:
            raise Unsupported(inductor.refusal_of(error, self._target)) from error
        return inductor.compilation_since(before, time.perf_counter() - started)

    def __call__(self, x: torch.Tensor, *constants: torch.Tensor) -> torch.Tensor:
        # One graph for each stage's channels serves every length and batch.
        x = x.detach()
        torch._dynamo.maybe_mark_dynamic(x, (0, 1))
        out, was_compiled = self._compiled(x, *constants)
        if not was_compiled:
            raise Unsupported(f"torch.compile ran the activation without compiling it. {inductor.REMEDY}")
        return out


def activate(
    x: torch.Tensor, frequency: torch.Tensor, gain: torch.Tensor, up: torch.Tensor, down: torch.Tensor
) -> torch.Tensor:
    """The activation of x [rows, samples, channels], element by element, so that torch.compile makes one kernel of it.

    Upsampling by two is two filters of six taps, one for the odd samples and one for the even. Both read the same six
    inputs, so no signal at twice the rate need ever be stored. snake.cpp has the same method.
    """
    length = x.shape[1]
    at, turns = torch.arange(length, device=x.device), frequency / math.pi

    def snake(inputs: list[torch.Tensor], even: int) -> torch.Tensor:
        y: Any = 2 * sum(each * up[TAPS - 2 + even - 2 * tap] for tap, each in enumerate(inputs))
        activated: torch.Tensor = y + gain * _sine_squared(y * turns)
        return activated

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

"""Vocoding: a batch of mel spectrograms in, and their waveforms out."""

from collections.abc import Callable
from functools import cached_property

import numpy as np
import torch

from genbench.engines.vocoding import VOCODERS, PlainVocoder
from genbench.models.vocoder_loading import config_of, inspect_vocoder, load_generator
from genbench.profiling.labels import Mark
from genbench.report.schema import Compilation, Outcome, Quality
from genbench.spec.base import digest, format_bytes, plural
from genbench.spec.case import VocoderWork, Work
from genbench.spec.errors import Unsupported
from genbench.spec.model import Assignment, ModelInfo
from genbench.spec.plan import Request, VocoderRequest
from genbench.targets.base import Target
from genbench.targets.host import available_host_memory
from genbench.workloads import parity
from genbench.workloads.base import Trial, Workload, without_generate

# About those of speech's log-mels.
_MEL_MEAN, _MEL_DEVIATION = -5.0, 2.0
_PROFILED_ROWS, _PROFILED_FRAMES = 2, 512


class VocoderWorkload(Workload):
    # Eight bits of precision cannot hold a 16-bit waveform.
    default_dtype = "float32"

    def __init__(self, assignment: Assignment, engine: str, target: Target) -> None:
        torch.backends.cudnn.benchmark = True
        self._target = target
        self._model = load_generator(assignment, getattr(torch, assignment.dtype), target.device)
        self.weights_bytes = sum(each.nbytes for each in self._model.parameters())
        self._engines: dict[str, PlainVocoder] = {}
        target.synchronize()

    @staticmethod
    def inspect(request: Request, *, trust_remote_code: bool) -> ModelInfo:
        return inspect_vocoder(request.model, request.seed)

    @staticmethod
    def engines_for(requested: str, target: Target) -> list[str]:
        # Where torch does not compute, the trace is the plain form too.
        return without_generate("auto" if requested == "eager" and not target.runs_torch else requested, target)

    @staticmethod
    def engine_class(name: str, target: Target) -> type[PlainVocoder]:
        return VOCODERS[name]

    @staticmethod
    def describe(assignment: Assignment) -> VocoderWork:
        request, config = assignment.request, config_of(assignment)
        assert isinstance(request, VocoderRequest)
        work = request.unresolved()
        work.model, work.samples_per_frame = assignment.model.identity, config.hop_size
        work.sample_rate = config.sampling_rate
        if work.batch_size:
            work.input_hash = digest({"seed": request.seed, "mels": [work.batch_size, config.num_mels, work.frames]})
        return work

    @staticmethod
    def check_supported(assignment: Assignment, work: Work) -> None:
        if assignment.quantization != "none":
            raise Unsupported("a vocoder is not quantized. Drop --quantize.")

    @classmethod
    def import_libraries(cls, assignment: Assignment, engine: str, target: Target) -> None:
        """Importing this module has."""

    def trial(self, assignment: Assignment, engine: str) -> Trial:
        if engine not in self._engines:
            # Each lays the weights out in its own way, so only one is ever alive.
            self._engines = {engine: VOCODERS[engine](self._model, assignment, self._target)}
        return VocoderTrial(assignment, self._engines[engine])


class VocoderTrial(Trial):
    def __init__(self, assignment: Assignment, engine: PlainVocoder) -> None:
        self._assignment, self._engine, self._work = assignment, engine, VocoderWorkload.describe(assignment)
        self._is_reference = type(engine) is PlainVocoder and engine.dtype == torch.float32
        self._windows: list[parity.Window] = []
        self._checked: list[parity.Pair] = []
        self._timed: list[parity.Pair] = []
        self._is_finite = True

    def prepare(self) -> Compilation | None:
        compilation = self._engine.prepare(self._mel)
        if not self._is_reference:
            self._check_parity()
        return compilation

    def prime(self) -> None:
        # A whole pass: libraries choose their kernels for each shape.
        with self._engine.target.memory_guard():
            self._engine(self._mel)

    def probe(self) -> Compilation | None:
        compilation = self._engine.prepare(self._mel)
        self._engine(self._mel)
        return compilation

    def run(self, stamp: Callable[[], None]) -> None:
        waveforms = self._engine(self._mel)
        stamp()
        if waveforms.shape != (len(self._mel), self._work.samples):
            raise RuntimeError(f"the engine gave {list(waveforms.shape)} samples, not {self._work.samples} a row")
        self._is_finite &= bool(waveforms.amax().isfinite())
        self._timed += [each.paired(waveforms) for each in self._windows]

    def profile(self, mark: Mark) -> str:
        # Only where it goes through the signal in pieces does a longer one take more operators.
        mel = self._mel[:_PROFILED_ROWS, :, :_PROFILED_FRAMES] if self._engine.works_in_pieces else self._mel
        mark("vocode")
        self._engine(mel)
        if mel.shape == self._mel.shape:
            return "one pass"
        return f"one pass over only {plural(len(mel), 'row')} of {mel.shape[2]:,} frames"

    def graphs_compiled(self) -> int:
        return self._engine.graphs_compiled()

    def outcome(self) -> Outcome:
        if not self._is_finite:
            reason = "the waveform holds NaN or infinite samples. Check the weights, or try --dtype float32."
            quality = Quality(verdict="fail", reason=reason)
        elif self._is_reference:
            quality = Quality(verdict="unchecked", reason="the others are held to this form; its output was finite")
        else:
            groups = [self._checked, *([each] for each in self._timed)]
            where = self._engine.target.device.type
            quality = parity.judge(groups, self._engine.dtype, f"the plain form in float32, on {where}")
        return Outcome(
            work=self._work, observed=self._engine.observed(), quality=quality, warnings=self._engine.warnings()
        )

    def release(self) -> None:
        self._engine.release()

    @cached_property
    def _mel(self) -> torch.Tensor:
        return self._random_mels(0, self._assignment.rows, self._work.frames)

    def _check_parity(self) -> None:
        """On short mels of its own. Windows of the timed output follow, in case size brings a fault."""
        reference = load_generator(self._assignment, torch.float32, self._engine.target.device)
        rows, frames = len(self._mel), self._work.frames if self._engine.is_static else parity.FRAMES
        for number in range(1, parity.MELS + 1):
            # As many rows as it was compiled for, where that can matter.
            mel = self._random_mels(number, rows if self._engine.is_static else min(rows, 2), frames)
            self._checked.append(parity.window(reference, mel, slice(-2, None), 1).paired(self._engine(mel)))
        self._windows = parity.spread_windows(reference, self._mel)

    def _random_mels(self, number: int, rows: int, frames: int) -> torch.Tensor:
        shape = rows, self._engine.model.config.num_mels, frames
        # They are drawn in float64.
        if (needed := 12 * rows * shape[1] * frames) > available_host_memory():
            raise MemoryError(f"the mels alone need {format_bytes(needed)} of the host's memory")
        # RandomState's sequence is one that numpy promises never to change.
        draw = np.random.RandomState([self._assignment.request.seed, number])
        return torch.from_numpy(draw.normal(_MEL_MEAN, _MEL_DEVIATION, shape)).float()

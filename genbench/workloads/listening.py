"""Something to listen to: a sound, through a vocoder's own mel front end and back."""

from pathlib import Path

import numpy as np
import torch
from scipy.signal import chirp
from transformers.audio_utils import mel_filter_bank

from genbench.engines.vocoding import FusedVocoder, PlainVocoder
from genbench.models.vocoder_loading import config_of, load_generator
from genbench.plan.files import locate
from genbench.plan.wav import LONGEST_S, Samples, Sound, encode_wav, read_wav
from genbench.spec.model import Assignment
from genbench.spec.vocoders import VocoderConfig
from genbench.targets.base import Target

_SWEEP_S, _SWEEP_HZ, _SWEEP_LEVEL = 5, (220, 1760), 0.5


def render(
    assignment: Assignment, target: Target, wav: str | None, *, with_fused: bool
) -> tuple[dict[str, bytes], str]:
    """The WAV files by name, and a note on them."""
    config = config_of(assignment)
    rate = config.sampling_rate
    sound = read_wav(locate(wav, Path())).at_rate(rate) if wav else sweep(rate)
    source = sound.samples.clip(-1, 1)
    mel = log_mel(source, config)[None]
    sounds = {"source": source}
    forms = {"plain": (PlainVocoder, "float32")} | ({"fused": (FusedVocoder, assignment.dtype)} if with_fused else {})
    for name, (form, dtype) in forms.items():
        model = load_generator(assignment, getattr(torch, dtype), target.device)
        waveform = form(model, assignment.model_copy(update={"dtype": dtype}), target)(mel)
        sounds[name] = waveform[0, : len(source)].float().numpy()
    note = f"The source is {Path(wav).name}" if wav else "The source is a sweep from 220 to 1,760 Hz"
    note += f", cut to its first {LONGEST_S} s." if sound.was_cut else "."
    note += "" if with_fused else " No fused form ran."
    note += " Random weights give noise." if assignment.model.facts.random_weights else ""
    return {name: encode_wav(each, rate) for name, each in sounds.items()}, note


def sweep(rate: int) -> Sound:
    times = np.arange(_SWEEP_S * rate) / rate
    wave = chirp(times, _SWEEP_HZ[0], _SWEEP_S, _SWEEP_HZ[1], method="logarithmic", phi=-90)
    return Sound((_SWEEP_LEVEL * wave).astype(np.float32), rate)


def log_mel(samples: Samples, config: VocoderConfig) -> torch.Tensor:
    """[bands, frames], as BigVGAN was trained on. Silence fills the last frame, and makes up a very short sound."""
    hop, size = config.hop_size, config.n_fft
    length = max(len(samples), size)
    filled = np.pad(samples, (0, length + -length % hop - len(samples)))
    padded = torch.from_numpy(np.pad(filled, (size - hop) // 2, "reflect")).float()
    window = torch.hann_window(config.win_size)
    spectrum = torch.stft(padded, size, hop, config.win_size, window, center=False, return_complex=True)
    bank = mel_filter_bank(
        size // 2 + 1, config.num_mels, config.fmin, config.highest_hz, config.sampling_rate, "slaney", "slaney"
    )
    return (torch.from_numpy(bank).float().T @ (spectrum.abs() ** 2 + 1e-9).sqrt()).clamp(min=1e-5).log()

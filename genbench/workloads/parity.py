"""Holding a vocoder's output to that of the plain form in float32."""

from collections.abc import Sequence

import torch

from genbench.models.vocoder import Generator, reach_in_frames
from genbench.report.schema import Parity, Quality

MELS = 10
# Of each mel, the output of so many frames is compared.
FRAMES = 16
_ABSOLUTE_LIMIT = 2e-3
# docs/audio.md has the measurements behind these.
_RELATIVE_LIMITS = {torch.float32: 0.01, torch.float16: 0.01, torch.bfloat16: 0.05}

# What an engine gave, and what it should have.
Pair = tuple[torch.Tensor, torch.Tensor]


@torch.no_grad()
def expected_ending(reference: Generator, mel: torch.Tensor) -> torch.Tensor:
    """The last samples that these mels should give. However long they are, only their ends bear on those."""
    config = reference.config
    ends = mel[..., -(FRAMES + reach_in_frames(config)) :].to(reference.first.weight.device)
    waveforms: torch.Tensor = reference(ends)
    return waveforms[:, -FRAMES * config.hop_size :].cpu()


def paired(output: torch.Tensor, expected: torch.Tensor) -> Pair:
    """With the last rows and samples of the output."""
    return output[-len(expected) :, -expected.shape[1] :].to(torch.float32, copy=True), expected


def judge(groups: Sequence[Sequence[Pair]], dtype: torch.dtype, reference: str) -> Quality:
    """Each group is averaged, and the worst decides."""
    errors, shares = [], []
    for pairs in groups:
        found, expected = (torch.cat(side) for side in zip(*pairs, strict=True))
        errors.append(float((found - expected).abs().mean()))
        # An offset is no signal.
        level = float((expected - expected.mean(-1, keepdim=True)).abs().mean())
        if not (level > 0 and errors[-1] < float("inf")):
            cause = "the plain form's output is silent" if level == 0 else "the waveform holds NaN or infinite samples"
            return Quality(verdict="fail", reason=f"{cause}. Check the weights, or try --dtype float32.")
        shares.append(errors[-1] / level)
    parity = Parity(
        mean_absolute_error=max(errors),
        relative_error=max(shares),
        absolute_limit=_ABSOLUTE_LIMIT,
        relative_limit=_RELATIVE_LIMITS[dtype],
    )
    reason = (
        f"its waveform is {parity.mean_absolute_error:.1e} from the plain form's in float32 (the limit is "
        f"{parity.absolute_limit:g}), which is {parity.relative_error:.1%} of the signal (the limit is "
        f"{parity.relative_limit:.0%}). Use --dtype float32, or --engine eager."
    )
    if parity.holds:
        return Quality(verdict="pass", parity=parity, reference=reference)
    return Quality(verdict="fail", reason=reason, parity=parity, reference=reference)

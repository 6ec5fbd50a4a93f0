"""Holding a vocoder's output to that of the plain form in float32."""

from collections.abc import Sequence
from typing import NamedTuple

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


class Window(NamedTuple):
    """What some rows' output should be, from one sample on."""

    rows: slice
    start: int
    expected: torch.Tensor

    def paired(self, output: torch.Tensor) -> Pair:
        found = output[self.rows, self.start : self.start + self.expected.shape[1]]
        return found.to(torch.float32, copy=True), self.expected


@torch.no_grad()
def window(reference: Generator, mel: torch.Tensor, rows: slice, share: float) -> Window:
    """That share of the way along. However long the mels are, only the frames around it bear on it."""
    reach, hop = reach_in_frames(reference.config), reference.config.hop_size
    first = int(share * max(0, mel.shape[2] - FRAMES))
    before = min(first, reach)
    around = mel[rows, :, first - before : first + FRAMES + reach].to(reference.first.weight.device)
    return Window(rows, first * hop, reference(around)[:, before * hop : (before + FRAMES) * hop].cpu())


def spread_windows(reference: Generator, mel: torch.Tensor) -> list[Window]:
    """The first row's start, the middle row's middle, and the last row's end."""
    rows = {share: int(share * (len(mel) - 1)) for share in (0, 0.5, 1)}
    return [window(reference, mel, slice(row, row + 1), share) for share, row in rows.items()]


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

"""From a codebook GPT's logits to its next codes: guidance, sampling, and the delay pattern."""

import torch

from genbench.models.codebooks import NO_CODE
from genbench.spec.case import AudioWork

# Stand-ins, which change the codes but not the time.
GUIDANCE_SCALE, NEGATIVE_SCALE = 3.0, 1.0


def delays_of(work: AudioWork) -> list[int]:
    """By how many steps each stream trails the first, which is the semantic one if there is one."""
    codebooks = [work.semantic_lead + k * work.codebook_lag for k in range(work.codebooks)]
    return [0, *codebooks] if work.semantic_lead else codebooks


def delayed(frames: torch.Tensor, delays: list[int]) -> torch.Tensor:
    """From [frames, rows, streams] to [steps, rows, streams]."""
    steps = frames.new_full((len(frames) + max(delays), *frames.shape[1:]), NO_CODE)
    for stream, delay in enumerate(delays):
        steps[delay : delay + len(frames), :, stream] = frames[..., stream]
    return steps


def aligned(steps: torch.Tensor, delays: list[int]) -> torch.Tensor:
    """The reverse of `delayed`."""
    count = len(steps) - max(delays)
    return torch.stack([steps[delay : delay + count, :, stream] for stream, delay in enumerate(delays)], -1)


def guided(logits: torch.Tensor) -> torch.Tensor:
    """The first dimension holds the conditional rows, then any unconditional ones, then any negative."""
    if len(logits) == 1:
        return logits[0]
    combined = torch.lerp(logits[1], logits[0], GUIDANCE_SCALE)
    return combined if len(logits) == 2 else combined.sub_(logits[2] - logits[1], alpha=NEGATIVE_SCALE)


def sampled(logits: torch.Tensor, chances: torch.Tensor) -> torch.Tensor:
    """Each code is drawn by one number from 0 to 1, so that every device can be given the same."""
    totals = logits.softmax(-1).cumsum(-1)
    return torch.searchsorted(totals, chances[..., None])[..., 0].clamp_(max=logits.shape[-1] - 1)

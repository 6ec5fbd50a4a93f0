"""Each workload's timed metrics, from the times of one iteration."""

from collections.abc import Callable
from itertools import pairwise

from genbench.report.schema import Iteration
from genbench.spec.case import TRAINING_PASSES, AudioWork, TextWork, TrainWork, VocoderWork, Work

# None where the work has no decode step to time.
Formulas = dict[str, Callable[[list[float]], float] | None]


def formulas_of(work: Work) -> Formulas:
    rows = work.batch_size or 1
    if isinstance(work, TextWork):
        return _text(rows, work.prompt_tokens or 0, work.new_tokens)
    if isinstance(work, TrainWork):
        return _train(work)
    own = _audio(rows, work) if isinstance(work, AudioWork) else _vocoder(rows, work)
    return own | {
        "rtfx": lambda times: work.audio_s / times[-1],
        "audio_s_per_s": lambda times: rows * work.audio_s / times[-1],
        "e2e_s": lambda times: times[-1],
    }


def times_of(iteration: Iteration) -> list[float]:
    """What the formulas take. Training's passes change places, so there it is the length of each, in a fixed order."""
    if iteration.passes is None:
        return iteration.times_s
    spans = (end - start for start, end in pairwise([0.0, *iteration.times_s]))
    by_name = dict(zip(iteration.passes, spans, strict=True))
    return [by_name[name] for name in TRAINING_PASSES]


def _train(work: TrainWork) -> Formulas:
    return {
        "step_s": lambda spans: spans[0],
        "step_with_data_s": lambda spans: spans[1],
        "forward_s": lambda spans: spans[2],
        "train_tokens_per_s": lambda spans: work.tokens / spans[0],
    }


def _later_step(steps: int) -> Callable[[list[float]], float] | None:
    return (lambda times: (times[-1] - times[0]) / (steps - 1)) if steps > 1 else None


def _text(rows: int, prompt: int, new: int) -> Formulas:
    return {
        "ttft_s": lambda times: times[0],
        "tpot_s": _later_step(new),
        "prefill_tokens_per_s": lambda times: rows * prompt / times[0],
        "decode_tokens_per_s": (lambda times: rows * (new - 1) / (times[-1] - times[0])) if new > 1 else None,
        "output_tokens_per_s": lambda times: rows * new / times[-1],
        "e2e_s": lambda times: times[-1],
    }


def _audio(streams: int, work: AudioWork) -> Formulas:
    return {
        # A frame is whole once its last codebook has come.
        "ttft_s": lambda times: times[work.longest_delay],
        "prefill_s": lambda times: times[0],
        "decode_step_s": _later_step(work.steps),
        "steps_per_s": lambda times: work.steps / times[-1],
        "frames_per_s": lambda times: streams * work.frames / times[-1],
    }


def _vocoder(rows: int, work: VocoderWork) -> Formulas:
    return {"samples_per_s": lambda times: rows * work.samples / times[-1]}

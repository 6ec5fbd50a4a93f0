"""Audio-token generation: a text prefix in, and a fixed number of frames of codes out."""

import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Literal

from pydantic import Field

from genbench.core import values
from genbench.core.case import Amount, Case, Count, Labels, Steps, Work, decoding_effort
from genbench.core.errors import BadInput
from genbench.core.format import format_figure
from genbench.core.metrics import (
    BANDWIDTH_SHARE,
    E2E,
    FLOPS_SHARE,
    Better,
    Cost,
    Latency,
    Metric,
    Rate,
    decode_traffic,
    energy,
    figure_of,
    per_iteration,
    step_time,
)
from genbench.core.options import BATCH_SIZE, MODEL, PROMPT_TOKENS, Option, changed
from genbench.core.plan import ModelRef, Request
from genbench.core.shapes import PREFIX, Shape, sized_shape
from genbench.core.statistics import CeilingKind
from genbench.core.workload import (
    BANDWIDTH_CAPTION,
    BATCH_AXIS,
    ChartSpec,
    PerUser,
    SizeAxis,
    WorkloadSpec,
    by_all_but,
    differing_only_in,
)

_AUDIO_SHAPES = {"audio-3b": "36x20x2560", "audio-7b": "32x32x4096"}


def parse_audio_shape(reference: str) -> Shape:
    """The body of a codebook GPT. Its vocabulary is that of the text prefix."""
    sizes = _AUDIO_SHAPES.get(reference.lower().removeprefix(PREFIX), reference)
    return replace(sized_shape(sizes, _AUDIO_SHAPES), positions=2**16)


def frames_in(duration_s: float, frame_rate: float) -> int:
    """Rounded up. Without the `round`, float error would make 0.28 s at 25 Hz come to 8 frames."""
    return max(1, math.ceil(round(duration_s * frame_rate, 6)))


class AudioWork(Work):
    """Audio tokens from a codebook GPT. A row of the batch is one stream of audio, whatever its guidance."""

    workload: Literal["audio"] = "audio"
    prompt_tokens: Count
    duration_s: Amount
    frame_rate: Amount
    codebooks: Count
    codebook_lag: Steps
    semantic_lead: Steps
    guidance: Count = Field(description="The rows that run for each stream.")
    input_hash: str | None = Field(description="The SHA-256 of the prefixes' ids, as compact JSON.")

    @property
    def frames(self) -> int:
        return frames_in(self.duration_s, self.frame_rate)

    @property
    def audio_s(self) -> float:
        return self.frames / self.frame_rate

    @property
    def longest_delay(self) -> int:
        return self.semantic_lead + (self.codebooks - 1) * self.codebook_lag

    @property
    def steps(self) -> int:
        return self.frames + self.longest_delay

    def describe_size(self) -> str:
        lead = f", semantic lead {self.semantic_lead}" if self.semantic_lead else ""
        return (
            f"{self.prompt_tokens} tokens + {self.duration_s:g} s at {self.frame_rate:g} Hz, "
            f"{self.codebooks} codebooks, lag {self.codebook_lag}{lead}, guidance {self.guidance}"
        )

    def labels(self) -> Labels:
        return {
            "prompt": str(self.prompt_tokens),
            "seconds": f"{self.duration_s:g}",
            "frame rate": f"{self.frame_rate:g}",
            "codebooks": str(self.codebooks),
            "lag": str(self.codebook_lag),
            "semantic lead": str(self.semantic_lead),
            "guidance": str(self.guidance),
        }

    @property
    def prompt_length(self) -> int:
        return self.prompt_tokens

    @property
    def ids_per_row(self) -> int:
        return self.prompt_tokens * self.guidance

    def effort(self) -> float:
        return decoding_effort(self.rows * self.guidance, self.prompt_tokens, self.steps)

    def memory_sizes(self) -> tuple[float | None, ...]:
        delays = self.codebook_lag, self.semantic_lead
        return self.batch_size, self.prompt_tokens, self.duration_s, self.frame_rate, self.guidance, *delays


class AudioRequest(Request):
    option_names = {"duration_s": "duration"}

    workload: Literal["audio"] = "audio"
    prompt_tokens: Count
    duration_s: Amount
    frame_rate: Amount
    codebooks: Count
    codebook_lag: Steps
    semantic_lead: Steps
    guidance: Count

    def unresolved(self) -> AudioWork:
        return AudioWork(**self._known())

    @property
    def streams(self) -> int:
        return self.codebooks + bool(self.semantic_lead)

    def model_key(self) -> Hashable:
        return super().model_key(), self.streams


# The music and vocoder workloads share these.
AUDIO_RATE = Rate(
    name="audio_s_per_s",
    unit="s/s",
    heading="audio\ns/s",
    description="Batch size x `rtfx`.",
    formula=per_iteration(lambda work, times: work.rows * work.audio_s / times[-1]),
    label="s of audio a second",
    short_label="audio s/s",
)
RTFX = Metric(
    name="rtfx",
    unit="ratio",
    heading="times\nreal time",
    description="Real-time factor: seconds of audio in one stream / `e2e_s`. At 1 it is made as fast as it plays.",
    better=Better.HIGHER,
    formula=per_iteration(lambda work, times: work.audio_s / times[-1]),
    compared=True,
    show_interval=True,
)
AUDIO_ENERGY = energy("energy_j_per_audio_s", "audio s", lambda work, repeat: work.rows * work.audio_s)
AUDIO_COST = Cost(
    name="usd_per_audio_hour",
    heading="$ per\naudio hour",
    description="Cost of an hour of audio.",
    axis="$ per hour of audio",
    per=3600,
    label="per hour of audio",
    short_label="per audio hour",
)
PER_STREAM = PerUser("rtfx", "times real time", "times real time, for each stream")


class AudioSpec(WorkloadSpec):
    name = "audio"
    help = """Measure a MusicGen checkpoint, or a codebook GPT's audio tokens.

    A checkpoint runs from text to waveform, with the flags and defaults of `genbench music`. The shapes, and the 2,048
    entries of their codebooks, are genbench's own stand-ins for real models.
    """
    request, work = AudioRequest, AudioWork

    work_options = (
        replace(
            MODEL,
            help="A MusicGen's Hub id or folder; or shape:audio-3b, shape:audio-7b or shape:LAYERSxHEADSxWIDTH, on "
            "random weights. Repeatable.",
        ),
        replace(PROMPT_TOKENS, help="Tokens in each text prefix of a shape."),
        Option("duration", "LIST", "Seconds of audio in each stream.", values.durations, "sweep", 4),
        replace(BATCH_SIZE, help="Streams at once; max finds the most that fit."),
        Option("frame_rate", "N", "Audio frames a second, for a shape.", values.amount, default=25),
        Option("codebooks", "N", "Tokens in a shape's frame.", partial(values.whole_number, most=256), default=12),
        Option("codebook_lag", "N", "Codebook k runs k times this many steps late.", values.zero_or_more, default=1),
        Option(
            "semantic_lead",
            "N",
            "Add a semantic stream this many steps ahead; 0 for none.",
            values.zero_or_more,
            default=0,
        ),
        Option(
            "guidance",
            "N",
            "Rows for each stream of a shape: 1 is conditional, 2 adds an unconditional, and 3 a negative one.",
            partial(values.whole_number, most=3),
            default=3,
        ),
    )
    without = ("tensor_parallel", "cores", "sequence_length")
    overrides = (
        changed("engine", help="auto is the target's tuned one. Of: auto, eager, compiled; for MusicGen, generate."),
    )
    model_examples = "a MusicGen checkpoint, or a shape such as shape:12x12x768 or shape:audio-3b"
    shapes = tuple(_AUDIO_SHAPES)
    checkpoints_go_to = "music"

    rate, time, energy, cost = AUDIO_RATE, E2E, AUDIO_ENERGY, AUDIO_COST
    own_metrics = (
        Latency(
            name="ttft_s",
            heading="first\nframe ms",
            description="Time until the first frame has all its codebooks.",
            formula=per_iteration(lambda work, times: times[work.longest_delay]),
            compared=True,
            gated=True,
        ),
        Latency(
            name="prefill_s",
            heading="prefill\nms",
            description="Until the first step's codes reach the host.",
            formula=per_iteration(lambda work, times: times[0]),
            compared=True,
        ),
        Latency(
            name="decode_step_s",
            heading="per step\nms",
            description="The mean time of the steps after the first.",
            formula=per_iteration(step_time),
            needs_decode=True,
            compared=True,
            gated=True,
        ),
        Metric(
            name="steps_per_s",
            unit="1/s",
            heading="steps/s",
            description="Decode steps, including those of the codebook delay, divided by `e2e_s`.",
            better=Better.HIGHER,
            formula=per_iteration(lambda work, times: work.steps / times[-1]),
            compared=True,
        ),
        Metric(
            name="frames_per_s",
            unit="1/s",
            heading="frames/s",
            description="Batch size x frames / `e2e_s`.",
            better=Better.HIGHER,
            formula=per_iteration(lambda work, times: work.rows * work.frames / times[-1]),
            compared=True,
        ),
        RTFX,
        rate,
        time,
        *decode_traffic("prefill_s", "decode_step_s"),
        energy,
    )
    shares = (BANDWIDTH_SHARE, FLOPS_SHARE)
    per_user = PER_STREAM

    columns = ("ttft_s", "steps_per_s", "frames_per_s", "rtfx", "audio_s_per_s", "e2e_s", "peak_memory_bytes")
    comparison_columns = ("ttft_s", "steps_per_s", "rtfx", "bandwidth_utilization", "flops_utilization")
    ratios = {"ttft_s": "first-frame time", "audio_s_per_s": "audio rate"}
    markdown_sizes = ("duration_s", "frame_rate", "codebooks", "codebook_lag", "semantic_lead", "guidance")
    markdown_figures = ("ttft_s", "steps_per_s", "rtfx", "audio_s_per_s", "e2e_s")

    def check_model(self, model: ModelRef) -> None:
        if model.kind != "shape":
            raise BadInput(f"{model.name} is not a shape, and does other work than one. Give it a run of its own.")
        super().check_model(model)

    def findings(self, cases: Sequence[Case], labels: Sequence[Labels]) -> Iterator[str]:
        for group, name in differing_only_in("batch", cases, labels):
            if valid := [case for case in group if case.status == "ok"]:
                yield _largest_in_real_time(valid, group) + name

    def describe_latency(self, figure: Callable[[str], str]) -> str:
        return f"frame {figure('ttft_s')} ms, at {figure('rtfx')} times real time"

    def model_columns(self, case: Case) -> Mapping[str, object]:
        with suppress(BadInput):
            shape = parse_audio_shape(case.model.name)
            return {"layers": shape.layers, "heads": shape.heads, "width": shape.width}
        return {}

    def charts(self, limits: Sequence[str], ceiling: CeilingKind) -> Iterator[ChartSpec]:
        return charts_of(self.name, ceiling, "10,30,60")


def charts_of(workload: str, ceiling: CeilingKind, durations: str) -> Iterator[ChartSpec]:
    name, caption = workload.capitalize(), "Higher is better. From 1, each stream is made as fast as it plays."
    title = f"{name}: speed against batch size"
    yield ChartSpec(f"{workload}-batch", title, caption, BATCH_AXIS, "rtfx", wants_a_curve=True)
    title = f"{name}: speed against duration"
    duration = SizeAxis("duration_s", "seconds of audio", f"--duration {durations}")
    yield ChartSpec(f"{workload}-duration", title, caption, duration, "rtfx", by_all_but("seconds"), wants_a_curve=True)
    title = f"{name}: share of the {ceiling} bandwidth"
    yield ChartSpec(f"{workload}-bandwidth", title, BANDWIDTH_CAPTION, BATCH_AXIS, "bandwidth_utilization")


def _largest_in_real_time(valid: list[Case], group: list[Case]) -> str:
    """For a group of cases that differ only in batch size, of which the `valid` ones have figures."""
    if not (fast := [case for case in valid if figure_of(case, "rtfx").value >= 1]):
        best = max(valid, key=lambda case: figure_of(case, "rtfx").value)
        reached = format_figure(figure_of(best, "rtfx").value)
        return f"No batch that ran is in real time: the nearest, {best.work.rows}, reaches {reached} times."
    largest = max(fast, key=lambda case: case.work.rows)
    rows, rtfx = largest.work.rows, figure_of(largest, "rtfx")
    beyond = "no larger ran in this variant"
    if larger := [case for case in group if case.work.rows > rows]:
        after = min(larger, key=lambda case: case.work.rows)
        beyond = f"{after.work.rows} is {'too slow' if after.status == 'ok' else after.status}"
    doubt = ", though its interval reaches below 1" if rtfx.ci95 and rtfx.ci95[0] < 1 else ""
    return f"Largest batch in real time: {rows}, at {format_figure(rtfx.value)} times{doubt}; {beyond}."


SPEC = AudioSpec()

"""Music: a text prompt in, and a waveform out, through MusicGen's text encoder, decoder and codec."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Literal

from pydantic import Field

from genbench.core import values
from genbench.core.base import digest
from genbench.core.case import Amount, Case, Count, Labels, Work, decoding_effort
from genbench.core.errors import BadInput
from genbench.core.files import PromptFile
from genbench.core.metrics import BANDWIDTH_SHARE, E2E, Latency, Metric, decode_traffic, per_iteration
from genbench.core.options import MODEL, RANDOM_WEIGHTS, Option, Values, changed, combinations
from genbench.core.plan import ModelRef, Prompt, PromptedRequest
from genbench.core.regret import WINDOW
from genbench.core.statistics import CeilingKind
from genbench.core.workload import ChartSpec, WorkloadSpec
from genbench.workloads.audio import spec as audio
from genbench.workloads.text.spec import SPEC as TEXT

DEFAULT_PROMPT = "80s pop track with bassy drums and synth"
PARTS = ("text encoder", "tokens", "codec")
# A report keeps a whole batch's codes for the output check up to about this many.
_CHECKED_CODES = 2**15
_LONGEST_NAME = 32


class MusicWork(Work):
    """Waveforms from one prompt. A row of the batch is one clip, whatever its guidance and its channels."""

    workload: Literal["music"] = "music"
    prompt_tokens: Count | None = None
    duration_s: Amount
    frame_rate: Amount | None
    codebooks: Count | None = Field(description="Of all channels together.")
    channels: Count | None = None
    sample_rate: Count | None = None
    guidance_scale: Amount = Field(description="Above 1, an unconditional row runs beside each clip's own.")
    top_k: Count
    input_hash: str | None = Field(description="A digest of the prompt's ids and the seed.")

    @property
    def frames(self) -> int:
        return audio.frames_in(self.duration_s, self.frame_rate or 1)

    @property
    def audio_s(self) -> float:
        return self.frames / (self.frame_rate or 1)

    @property
    def delays(self) -> list[int]:
        """By how many steps each codebook trails the first. The channels' codebooks alternate."""
        return [codebook // (self.channels or 1) for codebook in range(self.codebooks or 1)]

    @property
    def steps(self) -> int:
        return len(PARTS)

    @property
    def output_steps(self) -> int:
        return self.frames + max(self.delays)

    @property
    def checked_steps(self) -> int:
        return min(self.output_steps, max(WINDOW, _CHECKED_CODES // (self.rows * len(self.delays))))

    @property
    def is_guided(self) -> bool:
        return self.guidance_scale > 1

    @property
    def rows_with_guidance(self) -> int:
        return self.rows * (2 if self.is_guided else 1)

    @property
    def prompt_length(self) -> int | None:
        return self.prompt_tokens

    def describe_size(self) -> str:
        sound = f"{self.duration_s:g} s of {'stereo' if self.channels == 2 else 'music'}"
        return f"{self.prompt_tokens or '?'} tokens + {sound}, guidance scale {self.guidance_scale:g}, top {self.top_k}"

    def labels(self) -> Labels:
        return {
            "prompt": str(self.prompt_tokens or "?"),
            "seconds": f"{self.duration_s:g}",
            "guidance scale": f"{self.guidance_scale:g}",
            "top k": str(self.top_k),
        }

    def effort(self) -> float:
        return decoding_effort(self.rows_with_guidance, self.prompt_tokens or 0, self.output_steps)

    def memory_sizes(self) -> tuple[float | None, ...]:
        return self.batch_size, self.duration_s, self.is_guided, self.prompt_tokens

    def apart_from_batch(self) -> tuple[object, ...]:
        # Every row has the same prompt, so its hash does not follow the batch.
        return *super().apart_from_batch(), self.input_hash


class MusicRequest(PromptedRequest):
    option_names = {"duration_s": "duration"}

    workload: Literal["music"] = "music"
    duration_s: Amount
    frame_rate: Amount | None = Field(description="Null for the checkpoint's own, with which any other must agree.")
    codebooks: Count | None = Field(description="The same.")
    guidance_scale: Amount
    top_k: Count
    prompt: Prompt | None = Field(description="Null for the built-in one.")

    def unresolved(self) -> MusicWork:
        return MusicWork(**self._known())

    def labels(self) -> Labels:
        sizes = {name: value for name, value in super().labels().items() if name != "prompt"}
        return {"input": self.prompt_name, **sizes}


def _typed_prompt(text: str) -> PromptFile:
    """A report keeps it, since there is no file in which to find it again."""
    if not (text := text.strip()):
        raise BadInput("it is empty. Describe the music, or drop this for the built-in prompt.")
    words = " ".join(text[: 4 * _LONGEST_NAME].split())
    name = words if len(words) <= _LONGEST_NAME else f"{words[: _LONGEST_NAME - 3]}..."
    prompt = Prompt(kind="file", name=name, key=digest(text), builtin=True)
    return PromptFile(name, [prompt], {prompt.key: text}, is_plain_text=True, nodes=0)


def _guidance_scale(text: str) -> float:
    if not 1 <= (scale := values.amount(text)) <= 100:
        raise BadInput(f"{text!r} will not do. Use a number from 1, which turns guidance off, to 100.")
    return scale


def _part(name: str, heading: str, description: str, at: int) -> Metric:
    return Latency(
        name=name,
        heading=f"{heading}\nms",
        description=description,
        formula=per_iteration(lambda work, times: times[at] - (times[at - 1] if at else 0)),
        compared=True,
    )


_SHAPES = audio.SPEC.options


class MusicSpec(WorkloadSpec):
    name = "music"
    help = """Measure a MusicGen checkpoint, from text to waveform.

    `genbench audio` does the same when it is given one. A WAV file to listen to goes beside the report.
    """
    request, work = MusicRequest, MusicWork

    work_options = (
        replace(MODEL, help="A MusicGen checkpoint's Hub id (@revision optional) or folder. Repeatable."),
        RANDOM_WEIGHTS,
        _SHAPES["duration"],
        _SHAPES["batch_size"],
        replace(_SHAPES["frame_rate"], help="Refuse a checkpoint of any other frame rate.", default=None),
        replace(_SHAPES["codebooks"], help="Refuse one with any other count, over all its channels.", default=None),
        Option("prompt", "TEXT", "What MusicGen is to play. The report keeps this text.", _typed_prompt),
        replace(
            TEXT.options["prompt_file"],
            help="A prompt in a text file, or a JSONL with a case for each. The report keeps only a hash.",
        ),
        Option("guidance_scale", "LIST", "Of MusicGen's guidance; 1 turns it off.", _guidance_scale, "sweep", 3),
        Option(
            "top_k",
            "N",
            "MusicGen samples from this many likeliest codes; 1 is greedy.",
            values.whole_number,
            default=250,
        ),
    )
    without = ("tensor_parallel", "cores", "sequence_length")
    overrides = (
        changed("engine", help="auto is the target's tuned one. Of: auto, generate, eager, compiled."),
        changed("quantize", help="For the decoder. Of: none, int8, int4."),
    )
    model_examples = "a Hub id such as facebook/musicgen-small, or a folder"

    rate, time, energy, cost = audio.AUDIO_RATE, E2E, audio.AUDIO_ENERGY, audio.AUDIO_COST
    own_metrics = (
        _part("text_encoder_s", "text encoder", "Encoding the prompt.", 0),
        _part("tokens_s", "tokens", "Every decode step, with the codebooks' delay, guidance and sampling.", 1),
        _part("codec_s", "codec", "From the last step's codes until the waveform is on the host.", 2),
        Latency(
            name="decode_step_s",
            heading="per step\nms",
            description="`tokens_s` / the decode steps.",
            formula=per_iteration(lambda work, times: (times[1] - times[0]) / work.output_steps),
            compared=True,
            gated=True,
        ),
        audio.RTFX,
        rate,
        time,
        decode_traffic("text_encoder_s", "decode_step_s")[0],
        energy,
    )
    shares = (BANDWIDTH_SHARE,)
    per_user = audio.PER_STREAM

    columns = ("text_encoder_s", "tokens_s", "codec_s", "rtfx", "audio_s_per_s", "e2e_s", "peak_memory_bytes")
    comparison_columns = ("tokens_s", "codec_s", "rtfx", "bandwidth_utilization")
    ratios = {"audio_s_per_s": "audio rate"}
    markdown_sizes = ("duration_s", "guidance_scale", "top_k")
    markdown_figures = ("text_encoder_s", "tokens_s", "codec_s", "rtfx", "audio_s_per_s", "e2e_s")
    baseline_engines = ("generate",)
    renders_sound = True

    def sizes(self, given: Values) -> list[Values]:
        if "prompt" in given and "prompt_file" in given:
            raise BadInput("--prompt and --prompt-file both give the prompt. Drop one of them.")
        file = given.get("prompt") or given.get("prompt_file")
        if file and any(prompt.kind != "file" for prompt in file.prompts):
            raise BadInput(f"{file.name} holds a chat, and MusicGen takes plain text. Give each record a `prompt`.")
        return combinations(
            prompt=file.prompts if file else [None],
            guidance_scale=self.value(given, "guidance_scale"),
            duration_s=self.value(given, "duration"),
            **{name: [self.value(given, name)] for name in ("frame_rate", "codebooks", "top_k")},
        )

    def displaced_by(self, given: Values) -> set[str]:
        sources = {"prompt", "prompt_file"}
        return sources if any(map(given.get, sources)) else set()

    def check_model(self, model: ModelRef) -> None:
        if model.kind == "shape":
            raise BadInput(f"{model.name} is no MusicGen checkpoint. Use `genbench audio` for a shape.")
        super().check_model(model)

    def malformations(self, case: Case) -> Iterator[str]:
        work = case.work
        assert isinstance(work, MusicWork)
        if not (work.batch_size and work.frame_rate and work.codebooks and work.channels):
            yield "its work does not say how much it made"
        elif not case.sealed_tokens:
            if [len(row) for row in case.prompt_token_ids or ()] != [work.prompt_tokens] * work.rows:
                yield "its prompts are not those that its work names"
            length = (work.checked_steps + min(work.checked_steps, work.frames)) * work.codebooks
            if not case.output_token_ids or any([*map(len, rows)] != [length] * work.rows for rows in case.outputs):
                yield f"its output is not {work.rows} rows of {length:,} codes"

    def findings(self, cases: Sequence[Case], labels: Sequence[Labels]) -> Iterator[str]:
        return audio.SPEC.findings(cases, labels)

    def charts(self, limits: Sequence[str], ceiling: CeilingKind) -> Iterator[ChartSpec]:
        return audio.charts_of(self.name, ceiling, "5,10,30")


SPEC = MusicSpec()

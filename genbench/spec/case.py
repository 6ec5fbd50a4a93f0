"""A case once it is resolved: its work, its variant and its model."""

import math
from typing import Annotated, Literal

from pydantic import Field

from genbench.spec.base import Data

Scheme = Literal["weight-only", "dynamic"]
Labels = dict[str, str]
_IDENTITY = "A digest of the model's content, not of its name or path."
Count = Annotated[int, Field(ge=1, lt=2**31)]
Steps = Annotated[int, Field(ge=0, lt=2**31)]
Amount = Annotated[float, Field(gt=0, lt=2**31)]
# What one iteration of training times: a step on the resident batch, a step on fresh ones, and a forward pass.
TRAINING_PASSES = RESIDENT, LOADED, FORWARD = "resident", "loaded", "forward"


class TextWork(Data):
    """What was asked. Two cases compare only if this is equal. A null is explained by the case's reason."""

    workload: Literal["text"] = "text"
    model: str | None = Field(description=_IDENTITY)
    batch_size: int | None
    prompt_tokens: int | None
    new_tokens: int
    input_hash: str | None = Field(description="The SHA-256 of prompt_token_ids, as compact JSON.")

    @property
    def steps(self) -> int:
        """How many times an iteration is stamped."""
        return self.new_tokens

    @property
    def size_words(self) -> str:
        return f"{self.prompt_tokens or '?'} + {self.new_tokens} tokens"

    def labels(self) -> Labels:
        return {"prompt": str(self.prompt_tokens or "?"), "new": str(self.new_tokens)}


class AudioWork(Data):
    """Audio tokens from a codebook GPT. A row of the batch is one stream of audio, whatever its guidance."""

    workload: Literal["audio"] = "audio"
    model: str | None = Field(description=_IDENTITY)
    batch_size: int | None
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
        """Whole ones. Rounding first keeps 0.28 s at 25 a second from being 8."""
        return max(1, math.ceil(round(self.duration_s * self.frame_rate, 6)))

    @property
    def audio_s(self) -> float:
        return self.frames / self.frame_rate

    @property
    def longest_delay(self) -> int:
        return self.semantic_lead + (self.codebooks - 1) * self.codebook_lag

    @property
    def steps(self) -> int:
        return self.frames + self.longest_delay

    @property
    def size_words(self) -> str:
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


class VocoderWork(Data):
    """Waveforms from mel spectrograms."""

    workload: Literal["vocoder"] = "vocoder"
    model: str | None = Field(description=_IDENTITY)
    batch_size: int | None
    frames: Count
    samples_per_frame: Count | None = None
    sample_rate: Count | None = None
    input_hash: str | None = Field(description="A digest of the seed and the sizes that the mels are drawn from.")

    @property
    def samples(self) -> int:
        return self.frames * (self.samples_per_frame or 0)

    @property
    def audio_s(self) -> float:
        return self.samples / self.sample_rate if self.sample_rate else 0

    @property
    def steps(self) -> int:
        return 1

    @property
    def size_words(self) -> str:
        return f"{self.frames:,} mel frames"

    def labels(self) -> Labels:
        return {"frames": str(self.frames)}


class TrainWork(Data):
    """Optimizer steps. The batch size counts the rows of one micro-batch."""

    workload: Literal["train"] = "train"
    model: str | None = Field(description=_IDENTITY)
    batch_size: int | None
    block_size: Count
    grad_accum: Count
    grad_clip: Amount | None = Field(description="Null where gradients are not clipped.")
    input_hash: str | None = Field(description="A digest of the data's fingerprint, the seed and the sizes.")

    @property
    def tokens(self) -> int:
        """In one optimizer step."""
        return (self.batch_size or 1) * self.block_size * self.grad_accum

    @property
    def steps(self) -> int:
        return len(TRAINING_PASSES)

    @property
    def size_words(self) -> str:
        accumulated = f", accumulated {self.grad_accum} times" if self.grad_accum > 1 else ""
        clipped = f", clipped at {self.grad_clip:g}" if self.grad_clip else ""
        return f"training on blocks of {self.block_size}{accumulated}{clipped}"

    def labels(self) -> Labels:
        clip = f"{self.grad_clip:g}" if self.grad_clip else "off"
        return {"block": str(self.block_size), "accum": str(self.grad_accum), "clip": clip}


Work = Annotated[TextWork | AudioWork | VocoderWork | TrainWork, Field(discriminator="workload")]


def apart_from_batch(work: Work) -> tuple[object, ...]:
    return tuple(value for name, value in vars(work).items() if name not in ("batch_size", "input_hash"))


class Variant(Data):
    """How the work was set to run."""

    engine: str
    dtype: str
    quantization: str | None = Field(description="'none' if none. Null only if the model was unreadable.")
    quantization_scheme: Scheme | None = Field(
        default=None, description="For int8 and int4: 'dynamic' if activations are rounded to int8 too. Else null."
    )
    threads: int
    cores: int | None = Field(default=None, description="Neuron cores; null on other targets.")
    sequence_length: int | None = Field(default=None, description="The length compiled for, on Neuron; else null.")

    @property
    def quantization_label(self) -> str:
        return " ".join(filter(None, (self.quantization or "?", self.quantization_scheme)))


class ModelFacts(Data):
    name: str
    random_weights: bool
    revision: str | None = None
    architecture: str | None = None
    parameters: int | None = None
    context_length: int | None = None
    unknown: dict[str, str] = Field(default={}, description="Why each null field is null.")

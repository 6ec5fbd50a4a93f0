"""A case once it is resolved: its work, its variant and its model."""

from typing import Literal

from pydantic import Field

from genbench.spec.base import Data

Scheme = Literal["weight-only", "dynamic"]


class TextWork(Data):
    """What was asked. Two cases compare only if this is equal. A null is explained by the case's reason."""

    workload: Literal["text"] = "text"
    model: str | None = Field(description="A digest of the model's content, not of its name or path.")
    batch_size: int | None
    prompt_tokens: int | None
    new_tokens: int
    input_hash: str | None = Field(description="The SHA-256 of prompt_token_ids, as compact JSON.")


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

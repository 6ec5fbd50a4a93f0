"""What is known of a model before its weights are loaded. It passes between workers, never into a report."""

from collections.abc import Iterable
from enum import Enum, auto
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from genbench.core.base import Data
from genbench.core.case import ModelFacts, Variant
from genbench.core.plan import AnyRequest, ModelRef, Request
from genbench.core.stage import Stage
from genbench.targets.neuron.artifact import Artifact, CompiledFolder, StaticShape

Asked = TypeVar("Asked", bound=Request)

DTYPE_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2}
_VOCABULARY_FILES = ("tokenizer.json", "vocab.*", "*.model", "*.tiktoken", "tekken.json")


class Library(Enum):
    # Plain weights, or a format of the checkpoint's own.
    TRANSFORMERS = auto()
    BITSANDBYTES = auto()
    GENBENCH = auto()
    GGUF = auto()


class Quantization(NamedTuple):
    library: Library
    bits: int
    # What its scales add to each weight.
    scale_bytes: float = 0.0
    # What the head becomes, unless it stays as it is.
    head: str | None = None
    # Whether it takes a mixture's experts where transformers packs them.
    experts: bool = False

    @property
    def bytes_per_weight(self) -> float:
        return self.bits / 8 + self.scale_bytes


# The head chooses the token, so its errors cost the most.
HEAD_QUANTIZATION = "int8"
# Each takes every linear layer but the head.
QUANTIZATIONS = {
    "bnb-int8": Quantization(Library.BITSANDBYTES, 8),
    # A float32 scale for every 64 values.
    "bnb-nf4": Quantization(Library.BITSANDBYTES, 4, 4 / 64),
    "bnb-fp4": Quantization(Library.BITSANDBYTES, 4, 4 / 64),
    "int8": Quantization(Library.GENBENCH, 8, head=HEAD_QUANTIZATION, experts=True),
    # A float16 scale and offset for every 32.
    "int4": Quantization(Library.GENBENCH, 4, 4 / 32, head=HEAD_QUANTIZATION, experts=True),
    "fp8": Quantization(Library.GENBENCH, 8),
}
# Those, and what int8 and int4 become for llama.cpp: a float16 scale for every 32 values.
FORMATS = QUANTIZATIONS | {
    "gguf-q8_0": Quantization(Library.GGUF, 8, 2 / 32, head="gguf-q8_0"),
    "gguf-q4_0": Quantization(Library.GGUF, 4, 2 / 32, head="gguf-q8_0"),
}


def library_of(quantization: str) -> Library:
    return FORMATS[quantization].library if quantization in FORMATS else Library.TRANSFORMERS


def has_vocabulary(folder: str) -> bool:
    return any(any(Path(folder).glob(pattern)) for pattern in _VOCABULARY_FILES)


class WeightFile(Data):
    name: str
    size_bytes: int
    sha256: str


class Adapter(Data):
    """A LoRA adapter, which is merged into its base before either is loaded."""

    folder: str
    config: dict[str, Any]
    # None on random weights.
    weights: WeightFile | None
    # Where it came alone: the model that the source's folder, commit and weights are from, and its own commit.
    base: ModelRef | None = None
    commit: str | None = None
    # From a look at the base: what must change in its config, its weights that are stored as inputs by outputs, and
    # the names of its tied table and head, if the adapter changes either.
    config_changes: dict[str, Any] = {}
    transposed: list[str] = []
    tied: tuple[str, str] | None = None

    @property
    def unties(self) -> bool:
        return "tie_word_embeddings" in self.config_changes


class ModelSource(Data):
    """Where a model's files are. For a Hub model, the weights may still be missing from the folder."""

    ref: ModelRef
    config: dict[str, Any]
    folder: str | None = None
    commit: str | None = None
    weights: list[WeightFile] = []
    # Set where the Hub did not answer and the cached copy stands in for it.
    hub_error: str | None = None
    adapter: Adapter | None = None
    # For a GGUF file: the folder in the cache that its config and tokenizer were saved to.
    extracted: str | None = None

    @property
    def gguf_file(self) -> Path | None:
        return Path(self.folder or "", self.weights[0].name) if self.extracted else None

    @property
    def revision(self) -> str | None:
        """The commit of the model that the user named."""
        return self.adapter.commit if self.adapter and self.adapter.base else self.commit

    @property
    def merged_config(self) -> dict[str, Any]:
        return self.config | (self.adapter.config_changes if self.adapter else {})

    @property
    def tokenizer_folder(self) -> str | None:
        """An adapter's own comes first, since a fine-tune may add tokens or a chat template."""
        if self.adapter and has_vocabulary(self.adapter.folder):
            return self.adapter.folder
        return self.extracted or self.folder

    def missing_weights(self) -> list[WeightFile]:
        return [file for file in self.weights if not Path(self.folder or "", file.name).exists()]


class ModelInfo(Data):
    source: ModelSource
    facts: ModelFacts
    identity: str
    # Of random weights.
    seed: int = 0
    vocabulary: int
    quantizable_parameters: int
    # Those of packed experts, which are no linear layers.
    expert_parameters: int = 0
    head_parameters: int = 0
    # An int8 head then comes on top of the table that it was tied to.
    keeps_tied_table: bool = False
    checkpoint_quantization: str | None
    # For a stored format on genbench's engines: the quantization whose layers take its codes, or "none" to unpack them.
    held_as: str | None = None
    compiled: CompiledFolder | None = None
    # The values of --tensor-parallel that it takes.
    rank_counts: list[int] = [1]

    def fetches_code(self, trust_remote_code: bool) -> bool:
        """A model's own code may live in another repository, which transformers fetches as it loads."""
        return trust_remote_code and "auto_map" in self.source.config

    def weights_bytes(self, dtype: str, quantization: str) -> int:
        """The memory that the weights will take, worked out without loading them."""
        parameters = self.facts.parameters or 0
        if "none" in (quantization, self.held_as):
            return parameters * DTYPE_BYTES[dtype]
        on_disk = sum(file.size_bytes for file in self.source.weights)
        if self.held_as:
            packed = self.quantizable_parameters + self.expert_parameters
            saved = packed * (DTYPE_BYTES[dtype] - FORMATS[self.held_as].bytes_per_weight)
            # The files are the larger where many layers were left plain.
            return max(on_disk, parameters * DTYPE_BYTES[dtype] - int(saved))
        if quantization not in FORMATS or self.source.gguf_file:
            return on_disk
        kind = FORMATS[quantization]
        head = self.head_parameters if kind.head else 0
        quantized = self.quantizable_parameters + (self.expert_parameters if kind.experts else 0)
        replaced = quantized + (0 if self.keeps_tied_table else head)
        plain = (parameters - replaced) * DTYPE_BYTES[dtype]
        head_bytes = int(head * FORMATS[kind.head].bytes_per_weight) if kind.head else 0
        return plain + head_bytes + int(quantized * kind.bytes_per_weight)


class CaseConfig(Data):
    """All that a worker needs to know of one case."""

    request: AnyRequest
    prompt_content: str | None
    model: ModelInfo
    dtype: str
    quantization: str
    trust_remote_code: bool
    # What genbench compiles for it beforehand.
    artifact: Artifact | None = None
    # Differs for each case and repeat, so that a loader does not find its reads cached by the one before.
    turn: str = ""

    def request_as(self, kind: type[Asked]) -> Asked:
        assert isinstance(self.request, kind)
        return self.request

    @property
    def rows(self) -> int:
        """One, until the search for the largest batch has its say."""
        return 1 if self.request.batch_size == "max" else self.request.batch_size

    @property
    def unbuilt_artifact(self) -> Artifact | None:
        """What must be compiled before it can run."""
        return self.artifact if self.artifact and not self.artifact.is_built else None

    @property
    def compiled_folder(self) -> Path | None:
        if self.artifact:
            return self.artifact.folder
        return Path(self.model.compiled.path) if self.model.compiled else None

    @property
    def static_shape(self) -> StaticShape | None:
        if self.artifact:
            return StaticShape(self.artifact.batch_size, self.artifact.sequence_length, self.artifact.cores)
        return self.model.compiled.shape if self.model.compiled else None

    def missing_weights(self) -> list[WeightFile]:
        """Those that must be downloaded before it can run."""
        return [] if self.artifact and self.artifact.has_weights else self.model.source.missing_weights()

    def with_batch_size(self, batch_size: int) -> "CaseConfig":
        return self.model_copy(update={"request": self.request.model_copy(update={"batch_size": batch_size})})


class ServedCase(Data):
    """The same for one repeat of a case that a server runs."""

    case_config: CaseConfig
    variant: Variant
    url: str | None
    served_model: str | None
    # Counted from 0.
    repeat: int
    earlier_stages: list[Stage]


def by_artifact(case_configs: Iterable[CaseConfig]) -> dict[Artifact, CaseConfig]:
    """One case for each compiled folder. Two names for one model share theirs."""
    found = {each.artifact.folder: (each.artifact, each) for each in case_configs if each.artifact}
    return dict(found.values())

"""What the user asked for, before any target or model has had its say."""

from abc import abstractmethod
from collections.abc import Hashable
from operator import not_
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, get_args

from pydantic import Field

from genbench.core.base import Data, FrozenData, OfAnyWorkload, Sensitive
from genbench.core.case import Labels, Work

TargetName = Literal["cpu", "cuda", "neuron"]
TARGET_NAMES: tuple[TargetName, ...] = get_args(TargetName)
TARGETS = ("auto", *TARGET_NAMES)
# What a report is of: one of those, or the unknown machine behind --url.
MeasuredTarget = Literal[TargetName, "endpoint"]
# Where a user gave a price.
PriceSource = Literal["flag", "suite", "genbench.run", "genbench.compare"]
PromptKind = Literal["file", "chat", "requests"]
ENGINES = ("auto", "generate", "eager", "compiled", "neuron")
DTYPES = ("auto", "float32", "bfloat16", "float16")
QUANTIZATIONS = ("none", "bnb-int8", "bnb-nf4", "bnb-fp4", "int8", "int4", "fp8")

MAX_CASES = 10_000
# Every prompt id goes into the report, so a case's batch size times prompt length is bounded.
MAX_PROMPT_IDS = 2**24


class ModelRef(FrozenData):
    kind: Literal["hub", "folder", "file", "shape"]
    name: str = Field(description="For display: the Hub id, the path's last part, or shape:NAME.")
    path: Sensitive | None = None
    revision: str | None = None
    random_weights: bool = False
    source_model: "ModelRef | None" = Field(default=None, description="What a compiled folder is said to be made from.")


class Prompt(FrozenData):
    """A user's own prompt."""

    kind: PromptKind
    name: str
    key: str = Field(description="Its content's key in the plan's `prompts`.")
    path: Sensitive | None = Field(default=None, description="Its file; null for a pipe. It is no part of a case's id.")
    builtin: bool = Field(default=False, description="Whether it is no secret: it is built in, or from --prompt.")


class Request(FrozenData):
    """The work as it was asked for, before the model has been read."""

    # For a field that is not named as its option is.
    option_names: ClassVar[dict[str, str]] = {}

    model: ModelRef
    batch_size: int | Literal["max"]
    seed: int
    workload: str

    @property
    def own_prompt(self) -> Prompt | None:
        return None

    @property
    def prompt_name(self) -> str | None:
        return None

    @property
    def data_folder(self) -> str | None:
        """A workload that takes the user's data has its folder in a field named `data`."""
        return None

    @property
    def data_name(self) -> str | None:
        return None

    def model_key(self) -> Hashable:
        """Requests share a model if this is equal."""
        return self.workload, self.model, self.seed

    @abstractmethod
    def unresolved(self) -> Work:
        """Its work, with null for what only the model can tell."""

    def labels(self) -> Labels:
        return self.unresolved().labels()

    def option_values(self) -> dict[str, object]:
        """By option, the values that would have made it, but for those that name files."""
        fields = self.model_dump(exclude={"model", "prompt", "data"})
        return {self.option_names.get(name, name): value for name, value in fields.items()}

    def lacks_prompt(self) -> bool:
        """Whether its fields fail to give one, as they may in a stranger's report."""
        return False

    def _known(self) -> dict[str, Any]:
        """The fields of its work that need no look at the model."""
        asked = self.model_dump(exclude={"seed", "prompt", "data"})
        return asked | {"model": None, "input_hash": None} | ({"batch_size": None} if self.batch_size == "max" else {})


class PromptedRequest(Request):
    """Of a workload that takes the user's prompts. Each declares the field itself, with its own description."""

    if TYPE_CHECKING:
        prompt: Prompt | None

    @property
    def own_prompt(self) -> Prompt | None:
        return self.prompt

    @property
    def prompt_name(self) -> str:
        return self.prompt.name if self.prompt else "built-in"


AnyRequest = Annotated[Request, OfAnyWorkload()]


class VariantRequest(FrozenData):
    engine: str
    dtype: str
    quantization: str | None = Field(description="Null for whatever the checkpoint holds.")
    threads: int | None = Field(description="Null for all that the host and its limits allow.")
    tensor_parallel: int | None = Field(default=None, description="Null for the fewest devices that hold the model.")
    cores: int | None = Field(default=None, description="On Neuron; null for the most that the model splits over.")
    sequence_length: int | None = Field(default=None, description="On Neuron; null for about the case's own.")
    server_args: tuple[Sensitive, ...] = Field(default=(), exclude_if=not_, description="Present if there are any.")


class PlannedCase(FrozenData):
    id: str
    work: AnyRequest
    variant: VariantRequest
    targets: tuple[TargetName, ...] | None = Field(
        default=None, min_length=1, description="Those that run it, where a suite varies by target; null for all."
    )
    max_length: int | None = Field(default=None, description="Of its --inc-length sweep, which Neuron compiles once.")


class Settings(Data):
    """What holds for a whole run."""

    name: str
    target: str = "auto"
    warmup: int = 1
    iterations: int = 3
    repeats: int = 3
    precision: float | None = Field(
        default=None, description="Repeats are added until the 95% interval is within this fraction of the figure."
    )
    timeout_s: float = 30 * 60
    max_time_s: float | None = None
    keep_going: bool = False
    keep_prompts: bool = Field(default=False, description="Whether the report holds the user's own text and its ids.")
    price_per_hour: float | None = Field(default=None, description="In US dollars.")
    price_source: PriceSource = Field(default="flag", description="Where that was given, unless target_prices has it.")
    target_prices: dict[TargetName, float] = Field(default={}, description="Each target's own, where that is null.")
    no_check: bool = False
    no_ceilings: bool = False
    profile: bool = False
    wav: Sensitive | None = Field(default=None, description="What a vocoder renders to listen to; null for a sweep.")
    url: Sensitive | None = Field(default=None, exclude_if=not_, description="Present if an endpoint was measured.")
    served_model: str | None = Field(default=None, exclude_if=not_, description="Present if its model was named.")

    @property
    def measured_target(self) -> str:
        return "endpoint" if self.url else self.target


class Plan(Data):
    settings: Settings
    columns: list[str] | None = Field(default=None, description="The table's columns, if not the usual.")
    cases: list[PlannedCase]
    prompts: dict[str, str] = Field(default={}, description="The content of prompt and chat files.")

    def on_target(self, target: str) -> "Plan":
        """The part that this target runs. A report keeps the whole, so that any other can replay it."""
        cases = [case for case in self.cases if case.targets is None or target in case.targets]
        own_price = next((price for name, price in self.settings.target_prices.items() if name == target), None)
        settings = self.settings.model_copy(update={"price_per_hour": self.settings.price_per_hour or own_price})
        return self.model_copy(update={"cases": cases, "settings": settings})

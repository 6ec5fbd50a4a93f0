"""A case: its work, its variant, and what was measured of it."""

from abc import abstractmethod
from operator import not_
from typing import TYPE_CHECKING, Annotated, ClassVar, Literal

from pydantic import Field

from genbench.core.base import Data, OfAnyWorkload, Sensitive
from genbench.core.observed import CheckedObserved, Observations, Observed
from genbench.core.stage import Stage
from genbench.core.statistics import CompileCache, MetricValue, Unknown

Scheme = Literal["weight-only", "dynamic", "row-wise", "unpacked"]
Labels = dict[str, str]
Count = Annotated[int, Field(ge=1, lt=2**31)]
Steps = Annotated[int, Field(ge=0, lt=2**31)]
Amount = Annotated[float, Field(gt=0, lt=2**31)]
# Roughly, on any device: a decode step costs as much as this many prompt tokens, and doubles at this many rows.
PROMPT_TOKENS_PER_STEP, _ROWS_TO_DOUBLE = 24, 8


def decoding_effort(rows: int, prompt_tokens: int, steps: int) -> float:
    return rows * prompt_tokens / PROMPT_TOKENS_PER_STEP + steps * (1 + rows / _ROWS_TO_DOUBLE)


class Work(Data):
    """What was asked, which is the same on every machine. Two cases compare only if this is equal."""

    has_batch: ClassVar[bool] = True

    workload: str
    model: str | None = Field(description="A digest of the model's content, not of its name or path.")
    batch_size: int | None
    if TYPE_CHECKING:
        # Each workload declares it last, and says what it is a digest of.
        input_hash: str | None

    @property
    def rows(self) -> int:
        return self.batch_size or 1

    @property
    def steps(self) -> int:
        """How many times an iteration is stamped."""
        return 1

    @property
    def output_steps(self) -> int:
        """How many times a row chooses its tokens."""
        return self.steps

    @property
    def prompt_length(self) -> int | None:
        return None

    @property
    def ids_per_row(self) -> int:
        """The input ids that each row of the batch takes, which bounds the search for the largest."""
        return self.prompt_length or 1

    @property
    def planned_s(self) -> float:
        """The time that a repeat is told to take, which --timeout does not count."""
        return 0

    @property
    def has_independent_repeats(self) -> bool:
        """False where each goes on with the search of the one before."""
        return True

    def with_batch(self, title: str) -> str:
        return f"{title}, batch {self.batch_size or 'max'}" if self.has_batch else title

    @abstractmethod
    def labels(self) -> Labels:
        """Its sizes, as a table's columns."""

    def field_values(self) -> dict[str, object]:
        """By name, for a message that says how two pieces of work differ. None reads as unknown."""
        return dict(self)

    def describe_size(self) -> str:
        return ", ".join(f"{name} {value}" for name, value in self.labels().items())

    def effort(self) -> float:
        """Roughly how many decode steps of one row an iteration is worth, for the time left."""
        return self.rows * self.steps

    def memory_sizes(self) -> tuple[float | None, ...]:
        """A case is skipped if none of these is smaller than in one that ran out of memory. With none, it is tried."""
        return ()

    def times_of(self, iteration: "Iteration") -> list[float]:
        """What its formulas take."""
        return iteration.times_s

    def apart_from_batch(self) -> tuple[object, ...]:
        return tuple(value for name, value in self if name not in ("batch_size", "input_hash"))


AnyWork = Annotated[Work, OfAnyWorkload()]


class Variant(Data):
    """How the work was set to run."""

    engine: str
    dtype: str | None = Field(description="Null for an endpoint, which does not say.")
    quantization: str | None = Field(description="'none' if none. Null for an endpoint, or an unreadable model.")
    quantization_scheme: Scheme | None = Field(
        default=None,
        description="For int8 and int4, 'dynamic' if activations are rounded to int8 too. For fp8, 'row-wise': they "
        "are rounded to fp8, with a scale for each token. A quantized checkpoint has the scheme of the layers that "
        "took its codes, or 'unpacked' if it ran as plain weights. Null for other formats.",
    )
    threads: int | None = Field(description="Those of all its ranks together. Null for an endpoint.")
    tensor_parallel: Count = Field(default=1, description="The GPUs, or CPU processes, that shared the model.")
    cores: int | None = Field(default=None, description="Neuron cores; null on other targets.")
    sequence_length: int | None = Field(default=None, description="The length compiled for, on Neuron; else null.")
    server_args: tuple[Sensitive, ...] = Field(default=(), exclude_if=not_, description="Present if there were any.")

    @property
    def is_quantized(self) -> bool:
        return self.quantization not in ("none", None)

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
    wrapper: str = Field(
        default="",
        exclude_if=not_,
        description="Present for a multimodal model: its type. The other facts are those of its text model alone.",
    )
    unknown: dict[str, str] = Field(default={}, description="Why each null field is null.")


Status = Literal["pending", "ok", "oom", "unsupported", "invalid", "timeout", "error", "skipped"]
Fault = Literal["dropped_cache", "restarted_positions", "dropped_experts", "no_guidance", "wrong_delay"]
TokenRows = list[list[int]]
RetryOnResume = Annotated[
    bool, Field(exclude_if=not_, description="Present, and true, if a fault of the host cost it its files.")
]


class Iteration(Data):
    times_s: list[float] = Field(
        description="From submitting the input until each step's output reached the host. A vocoder has one step."
    )
    passes: list[str] | None = Field(
        default=None, description="In training, what each time ends: `resident`, `loaded` or `forward`. Else null."
    )
    loading_s: float | None = Field(default=None, description="In training, the host's time in the loader. Else null.")


class Compilation(Data):
    time_s: float
    cache: CompileCache


class Reading(Data):
    """What a device says of itself."""

    values: Observed
    unknown: dict[str, Sensitive] = Field(description="Why each null value is null.")


class Energy(Data):
    """A counter's rise over whole iterations, run back to back."""

    energy_j: float
    window_s: float
    iterations: int
    source: str


class HostLoad(Data):
    """What else went on in the host during the timed iterations."""

    window_s: float
    allowed_cpus: int
    other_cpus: float = Field(description="Of the allowed CPUs, how many other processes kept busy, on average.")
    stolen_cpus: float = Field(description="The same for time that the hypervisor gave to other machines.")
    quota_throttled_share: float | None = Field(description="Of the cgroup's periods; null without a quota.")
    thermal_throttles: int | None = Field(description="Null where the kernel does not count them.")


class Repeat(Data):
    """What one fresh worker measured for one case."""

    warmup: list[Iteration]
    iterations: list[Iteration]
    stages: list[Stage] = Field(default=[], exclude_if=not_, description="A server has these, and no iterations.")
    download_s: float | None = None
    load_s: float | None = Field(description="Null for an endpoint.")
    compilation: Compilation | None = None
    weights_bytes: int | None = Field(description="Null for a server.")
    loaded_memory_bytes: int | None = Field(description="Null where the driver gives no count.")
    peak_memory_bytes: int | None = Field(description="Null where the system cannot reset its peak.")
    idle_memory_bytes: int | None = Field(description="In use after the case, once its cache is freed.")
    memory_source: str
    readings: list[Reading] = Field(default=[], description="A GPU's state after each timed iteration.")
    energy: Energy | Unknown = Field(default_factory=lambda: Unknown(reason="no energy counter was read"))
    host_load: HostLoad | Unknown = Field(default_factory=lambda: Unknown(reason="the host's load was not read"))
    output_token_ids: TokenRows | None = Field(
        default=None, description="Null if the case or an earlier repeat has the same."
    )


class Parity(Data):
    """A vocoder's output against that of the plain form in float32."""

    mean_absolute_error: float = Field(description="Where full scale is 1.")
    relative_error: float = Field(description="That error over the signal's mean distance from its own mean.")
    absolute_limit: float
    relative_limit: float

    @property
    def holds(self) -> bool:
        return self.mean_absolute_error <= self.absolute_limit and self.relative_error <= self.relative_limit


class Loss(Data):
    """Training loss on the batch that stays on the device, in nats per token."""

    first: float = Field(description="Before any step.")
    lowest: float = Field(description="After any step.")
    last: float
    eager_difference: float | None = Field(
        description="A token's mean distance from eager's loss, in compiled's first step. Null for eager itself."
    )
    eager_limit: float | None
    steps: int = Field(description="Optimizer steps, on any batch, timed or not.")
    skipped_steps: int = Field(description="Those of them that float16's gradient scaler skipped.")

    @property
    def falls(self) -> bool:
        return self.lowest < self.first

    @property
    def matches_eager(self) -> bool:
        return (self.eager_difference or 0) <= (self.eager_limit or 0)


class Quality(Data):
    """The result of the output check. If the output was not scored, the figures are null and `reason` says why."""

    verdict: Literal["pass", "fail", "unchecked"]
    reason: Sensitive | None = None
    awaits_scoring: bool = Field(
        default=False, exclude_if=not_, description="Present, and true, until the reference has scored the tokens."
    )
    regret_nats: float | None = Field(
        default=None,
        description="What quantization cost: the mean regret against the unquantized checkpoint. "
        "Null for random weights, and for a checkpoint that exists only quantized.",
    )
    engine_regret_nats: float | None = Field(default=None, description="The mean regret against the weights that ran.")
    worst_window_nats: float | None = Field(
        default=None,
        description="The highest mean regret over 32 steps of one row: the engine's, "
        "or if that is null, against the unquantized checkpoint.",
    )
    limit_nats: float | None = Field(default=None, description="A worst window above this fails.")
    worst_row: int | None = None
    worst_step: int | None = Field(default=None, description="Where that window starts. Both count from 0.")
    reference: str | None = Field(default=None, description="The dtype and target that the reference ran in.")
    chosen_logits: list[list[float]] | None = Field(
        default=None,
        description="For random weights: the engine's, in the first 32 steps of each row of the latest output.",
    )
    logit_error_nats: float | None = Field(
        default=None, description="The worst row's mean distance between those logits and the reference's."
    )
    blind_to: list[Fault] = Field(
        default=[], description="Faults that would have passed too, since these random weights hardly show them."
    )
    unscored_rows: int = Field(default=0, ge=0, description="Rows that the reference had no time for.")
    parity: Parity | None = None
    loss: Loss | None = None


class Notice(Data):
    code: str
    message: Sensitive
    remedy: Sensitive


class Fallback(Data):
    """An engine that `auto` preferred, and why it did not run."""

    engine: str
    reason: Sensitive


class Outcome(Data):
    """What a case's iterations produced, apart from their times. Its fields go into the case."""

    work: AnyWork
    observed: CheckedObserved
    quality: Quality
    warnings: list[Notice]
    # Why its times cannot be trusted, whatever its output is.
    invalid: str | None = None
    # Why it has no figures, where its samples show that and are worth keeping.
    unsupported: str | None = None
    prompt_token_ids: TokenRows | None = None
    output_token_ids: TokenRows | None = None


class Operator(Data):
    """Its times leave out the operators that it calls."""

    name: str
    calls: int
    host_s: float
    device_s: float | None = Field(description="That of the kernels that it launched; null if none were recorded.")
    share: float = Field(description="Of the table's time, on the device if that was recorded and else on the host.")


class OperatorTable(Data):
    name: str
    phases_s: dict[str, float] = Field(description="The time in each labelled phase, which the profiler lengthens.")
    operators: list[Operator] = Field(description="The costliest first.")


class Profile(Data):
    """An extra pass under torch's profiler, which is not part of the samples."""

    tables: list[OperatorTable] = Field(default=[], description="Each holds its ten costliest operators.")
    files: list[str] = Field(default=[], description="Beside the report: the trace, and the full tables.")
    note: Sensitive = Field(description="What it covers, or why there is none.")
    retry_on_resume: RetryOnResume = False


class Case(Data):
    id: str = Field(description="A hash of the request, before `auto` is resolved.")
    model: ModelFacts
    work: AnyWork = Field(description="What was asked for. Cases compare only if this is equal.")
    variant: Variant
    fallbacks: list[Fallback] = []
    observed: CheckedObserved = Field(
        default={},
        description="What the engine saw as it ran: kernels, quantized layers, compiled phases, padding, "
        "and byte and FLOP counts.",
    )
    status: Status = "pending"
    reason: Sensitive | None = Field(default="not run yet", description="Null only when the status is ok.")
    metrics: dict[str, MetricValue] = Field(default={}, description="By name.")
    quality: Quality = Field(default_factory=lambda: Quality(verdict="unchecked", reason="there is no output"))
    warnings: list[Notice] = []
    profile: Profile | None = Field(default=None, description="Null unless --profile was given and the case is ok.")
    samples: list[Repeat] = Field(default=[], description="The raw measurements of each repeat.")
    precision: float | None = Field(
        default=None,
        gt=0,
        description="The relative half-width that --precision asked for. The intervals allow for its stopping rule.",
    )
    prompt_token_ids: TokenRows | None = Field(
        default=None,
        description="One list per row, or per request of a server's sample. Null for the user's own prompts.",
    )
    output_token_ids: TokenRows | None = Field(
        default=None,
        description="For audio, the first 32 steps: for each, every stream's likeliest code, then those fed on.",
    )
    sealed_tokens: str | None = Field(
        default=None,
        description="For the user's own prompts: all token ids, encrypted with a key derived from the text.",
    )

    @property
    def observations(self) -> Observations:
        return Observations.model_validate(self.observed)

    @property
    def has_figures(self) -> bool:
        # Running out of time casts no doubt on the repeats that finished, as a crash or a wrong output does.
        return bool(self.samples) and self.status in ("ok", "timeout")

    @property
    def outputs(self) -> list[TokenRows]:
        """Its own tokens, then those of each repeat that gave others."""
        outputs = (self.output_token_ids, *(repeat.output_token_ids for repeat in self.samples))
        return [rows for rows in outputs if rows]

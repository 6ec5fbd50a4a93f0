"""The report. These models are the one source of its JSON Schema."""

from datetime import datetime
from typing import Literal

from pydantic import Field, JsonValue

from genbench.spec.base import Data, Sensitive
from genbench.spec.case import Count, ModelFacts, Variant, Work
from genbench.spec.plan import Plan

SCHEMA_VERSION = 1

Status = Literal["pending", "ok", "oom", "unsupported", "invalid", "timeout", "error", "skipped"]
CompileCache = Literal["cold", "cached"]
CeilingKind = Literal["measured", "datasheet"]
Fault = Literal["dropped_cache", "restarted_positions"]
Observed = dict[str, JsonValue]
TokenRows = list[list[int]]
# The value of `observed.chat_template` where the messages went through it as they were.
OWN_CHAT_TEMPLATE = "the model's own"


class Measured(Data):
    value: float
    ci95: tuple[float, float] | None = Field(
        description="Over repeats, and null with one. It leaves out drift between hosts and days."
    )
    n: int = Field(description="Repeats; for itl_p50_s and itl_p99_s, the gaps pooled.")


class Sourced(Measured):
    source: str


class MeasuredShare(Sourced):
    ceiling: CeilingKind


class MeasuredCompile(Measured):
    cache: CompileCache


class MeasuredPayback(MeasuredCompile):
    against: str = Field(description="The uncompiled engine that it catches up with.")


class Unknown(Data):
    value: None = None
    reason: str


Metric = MeasuredShare | Sourced | MeasuredPayback | MeasuredCompile | Measured | Unknown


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
    download_s: float | None = None
    load_s: float
    compilation: Compilation | None = None
    weights_bytes: int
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
    relative_error: float = Field(description="That, over the signal's mean distance from its own mean.")
    absolute_limit: float
    relative_limit: float

    @property
    def holds(self) -> bool:
        return self.mean_absolute_error <= self.absolute_limit and self.relative_error <= self.relative_limit


class Loss(Data):
    """Of training, on the resident batch, in nats a token."""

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
    """The figures are null unless the output was scored, and `reason` then says why."""

    verdict: Literal["pass", "fail", "unchecked"]
    reason: Sensitive | None = None
    regret_nats: float | None = Field(
        default=None,
        description="What quantizing cost: the mean over all rows and steps, against the unquantized checkpoint. "
        "Null for random weights, and for a checkpoint that exists only quantized.",
    )
    engine_regret_nats: float | None = Field(
        default=None, description="Whether the engine is right: that mean, against the very weights that it ran on."
    )
    worst_window_nats: float | None = Field(
        default=None,
        description="The largest sum over 32 steps of a row, / 32. It is of the engine's regret, "
        "or where that is null, of the regret against the unquantized checkpoint.",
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
        default=None, description="The worst row's summed distance of those from the reference's, / 32."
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

    work: Work
    observed: Observed
    quality: Quality
    warnings: list[Notice]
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
    """An extra pass, in a worker of its own. Its times are no samples."""

    tables: list[OperatorTable] = Field(default=[], description="Each holds its ten costliest operators.")
    files: list[str] = Field(default=[], description="Beside the report: the trace, and the full tables.")
    note: Sensitive = Field(description="What it covers, or why there is none.")


class Case(Data):
    id: str
    model: ModelFacts
    work: Work
    variant: Variant
    fallbacks: list[Fallback] = []
    observed: Observed = {}
    status: Status = "pending"
    reason: Sensitive | None = Field(default="not run yet", description="Null only when the status is ok.")
    metrics: dict[str, Metric] = {}
    quality: Quality = Field(default_factory=lambda: Quality(verdict="unchecked", reason="there is no output"))
    warnings: list[Notice] = []
    profile: Profile | None = Field(default=None, description="Null unless --profile was given and the case is ok.")
    samples: list[Repeat] = []
    precision: float | None = Field(
        default=None,
        gt=0,
        description="The half-width that --precision added repeats toward, as a share. Its intervals allow for that.",
    )
    prompt_token_ids: TokenRows | None = None
    output_token_ids: TokenRows | None = Field(
        default=None,
        description="For audio, the first 32 steps: for each, every stream's likeliest code, then those fed on.",
    )
    sealed_tokens: str | None = Field(
        default=None,
        description="In place of every list of ids, where the prompt is the user's own: they, encrypted with its text.",
    )


class Device(Data):
    name: str
    memory_bytes: int
    details: Observed = {}
    unknown: dict[str, Sensitive] = Field(default={}, description="Why each null detail is null.")


class Host(Data):
    cpu: str
    architecture: str
    system: str
    logical_cpus: int
    allowed_cpus: int = Field(description="Logical CPUs in the affinity mask.")
    allowed_cores: int = Field(description="Physical cores in the affinity mask.")
    cpu_limit: float | None = Field(description="The cgroup's quota in CPUs; null if there is none.")
    memory_bytes: int
    memory_limit_bytes: int | None = Field(description="The cgroup's limit; null if there is none.")


class Ceiling(Data):
    """The most that the device can do, for cases whose variant agrees with its non-null fields."""

    quantity: Literal["bytes_per_s", "flops_per_s"]
    value: float = Field(gt=0)
    kind: CeilingKind
    source: str
    dtype: str | None = Field(
        default=None, description="Of the arithmetic: int8, where that ran, is no variant's dtype."
    )
    threads: int | None = None
    cores: int | None = None


class Price(Data):
    usd_per_hour: float = Field(gt=0)
    source: str
    accelerators: Count | None = Field(
        default=None,
        description="The GPUs or Neuron chips that it covers; a case bears the share of those that it uses. "
        "Null where a case bears all of it.",
    )


class Environment(Data):
    target: Literal["cpu", "cuda", "neuron"]
    target_reason: Sensitive
    devices: list[Device]
    host: Host
    instance_type: str | None
    versions: dict[str, str]
    image: str | None
    image_id: str | None = Field(default=None, description="Known where `genbench docker run` started the image.")
    git_revision: str | None
    ceilings: list[Ceiling] = []
    price: Price | None = Field(default=None, description="Of the whole machine.")
    unknown: dict[str, Sensitive] = Field(default={}, description="Why each null or missing figure is so.")


class Recording(Data):
    """What a vocoder made of a sound, to listen to."""

    model: str = Field(description="Its identity.")
    name: str
    files: list[str] = Field(description="Beside the report.")
    note: Sensitive = Field(description="What they hold, or why there are none.")


class Report(Data):
    schema_version: Literal[1] = 1
    status: Literal["running", "complete", "interrupted"]
    started_at: datetime
    resumed_at: list[datetime] = []
    finished_at: datetime | None = None
    environment: Environment
    cases: list[Case]
    merged_cases: list[str] | None = Field(
        default=None, description="Planned cases that came to the same as an earlier one, and ran as that. By id."
    )
    recordings: list[Recording] = []
    plan: Plan

    @property
    def succeeded(self) -> bool:
        statuses = {case.status for case in self.cases}
        return "ok" in statuses and not statuses & {"invalid", "timeout", "error"}

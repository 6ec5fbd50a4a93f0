"""What a workload declares in its `spec.py`: all that genbench knows of it without torch."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pydantic import Field

from genbench.core.base import Data, grouped
from genbench.core.case import Case, Labels, Variant, Work
from genbench.core.errors import BadInput
from genbench.core.format import plural, varying
from genbench.core.metrics import SETUP_AND_MEMORY, Cost, Metric, Rate, Share
from genbench.core.observed import Observed
from genbench.core.options import BATCH_SIZE, RUN_OPTIONS, VARIANT_OPTIONS, Option, Values, combinations
from genbench.core.plan import ModelRef, Prompt, PromptKind, Request
from genbench.core.shapes import sized_shape
from genbench.core.statistics import CeilingKind, Interval, Measured, MetricValue, Unknown, scaled

Figures = Mapping[str, MetricValue]
# In seconds, by `ttft_s` and `tpot_s`.
LatencyLimits = Mapping[str, float]

NEEDS_A_PRICE = "Both a run and genbench compare take a price."
COST_CAPTION = "Cost is for the whole accelerators in use, or for all of a CPU machine."
BANDWIDTH_CAPTION = "The bytes that decoding must read each second, over what the device's memory can deliver."


class SizeAxis(NamedTuple):
    """A field of the work, as a chart's x axis."""

    field: str
    label: str
    # A flag that sweeps it.
    example: str


BATCH_AXIS = SizeAxis("batch_size", "batch size", "--batch-size 1,4,16")


class Load(NamedTuple):
    """How hard a case drives its machine. That is the user's to choose, where the rest of the work is given."""

    # Only levels of one kind compare.
    kind: str
    # None where the case found its own.
    level: float | None
    words: str


class Standing(Data):
    """How a case under load stands to limits on its latency."""

    verdict: Literal["held", "unproven", "missed"]
    reason: str | None = Field(default=None, description="Null if it held them.")
    failed_share: float = Field(description="Of its requests. A few may fail within the limits' percentile.")


class Capacity(NamedTuple):
    """The requests a second that one copy of a case has held within limits."""

    rate: float
    # Where its true capacity lies. None if that may be anything above the rate.
    bracket: Interval | None


class Contest(NamedTuple):
    """By which metrics the cases of one piece of work are set against each other."""

    compared: Sequence[str]
    gated: Sequence[str]
    # Where the work sets the pace, all that keep up have one rate. Then they rank by this time, and the rest by
    # their goodput.
    latency: str | None = None
    goodput: str | None = None
    # What to know in reading their table.
    note: str | None = None


class PerUser(NamedTuple):
    """The speed that one user sees, which a larger batch or a heavier load gives up for a lower cost."""

    metric: str
    unit: str
    axis: str
    # If the metric is the time for each unit of output, the limit of `compare` on that.
    limit: str | None = None

    def of(self, figures: Figures) -> Measured | None:
        if not isinstance(found := figures.get(self.metric), Measured) or found.value <= 0:
            return None
        if found.ci95 and found.ci95[0] <= 0:
            found = found.model_copy(update={"ci95": None})
        return Measured(**scaled(found, 1, inverted=True)) if self.limit else found


class Sample(Data):
    """The end of a built-in prompt, and the start of what a case made of it."""

    prompt: str
    output: str


class Table(Data):
    title: str
    headings: list[str]
    rows: list[list[str]]
    first_figure: int = Field(description="The columns before this one are labels.")


def by_size(model: str, work: Work) -> str:
    return f"{model}, {work.describe_size()}"


def by_batch(model: str, work: Work) -> str:
    return f"{model}, batch {work.batch_size}"


def by_all_but(label: str) -> Callable[[str, Work], str]:
    def title(model: str, work: Work) -> str:
        sizes = (f"{name} {value}" for name, value in work.labels().items() if name != label)
        return ", ".join([by_batch(model, work), *sizes])

    return title


def differing_only_in(label: str, cases: Sequence[Case], labels: Sequence[Labels]) -> Iterator[tuple[list[Case], str]]:
    """For `findings`: groups of cases that differ in that label alone, each with a tag that tells it from the rest."""

    def rest(labelled: tuple[Case, Labels]) -> tuple[object, ...]:
        work, variant = labelled[0].work, labelled[0].variant.model_dump_json(exclude={label})
        return *work.apart_from_batch(), variant, None if label == "batch" else work.batch_size

    shown = [name for name in varying(labels) if name != label]
    for group in grouped(zip(cases, labels, strict=True), rest):
        tag = ", ".join(f"{name} {group[0][1][name]}" for name in shown)
        yield [case for case, _ in group], f" [{tag}]" if tag else ""


@dataclass(frozen=True)
class ChartSpec:
    key: str
    title: str
    caption: str
    # The names of metrics. `regret_nats` counts as one.
    x: SizeAxis | str
    y: str
    # From the model's name and the work. Cases with the same title share a panel.
    panel_title: Callable[[str, Work], str] = by_size
    # What to do if no case has the figures.
    remedy: str = ""
    wants_a_curve: bool = False
    # Whether a line joins a variant's cases in the order of their load, though x is a measurement.
    follows_load: bool = False
    # The limit to draw across y, if it does not have y's name.
    y_limit: str | None = None


class WorkloadSpec:
    """The attributes without a value are all that a workload must give."""

    # Its command, and that command's help.
    name: str
    help: str
    request: type[Request]
    work: type[Work]

    # Those that say what work to do, in the order of its help.
    work_options: tuple[Option, ...]
    # Options of how a case runs that it does not take, and those whose help or default it changes.
    without: tuple[str, ...] = ("quantize", "tensor_parallel", "cores", "sequence_length")
    overrides: tuple[Option, ...] = ()
    takes_remote_code = False
    # Whether a server holds the model. Its `Workload` is then a `ServerWorkload`.
    runs_server = False
    # The option that names its variant's engine.
    engine_option = "engine"
    # What --model takes, in words, and the names that it takes after `shape:`.
    model_examples: str
    shapes: tuple[str, ...] = ()
    # If it runs only shapes: the workload that a sweep of checkpoints becomes. Its command takes that one's flags too.
    checkpoints_go_to: str | None = None

    # In the order of the report. Those of setup and memory follow, and then the shares and the cost.
    own_metrics: tuple[Metric, ...]
    setup_metrics: tuple[Metric, ...] = SETUP_AND_MEMORY
    shares: tuple[Share, ...] = ()
    # Computed by `relate`.
    relative_metrics: tuple[Metric, ...] = ()
    rate: Rate
    # The time that the rate is over.
    time: Metric
    energy: Metric
    cost: Cost

    # With it, the page's main chart is cost against this.
    per_user: PerUser | None = None

    # The metrics that `show` always has, that `compare` has beside the rate, and whose ratios it prints.
    columns: tuple[str, ...]
    comparison_columns: tuple[str, ...] = ()
    ratios: dict[str, str]
    # Those that `show` puts first, where a case has them.
    optional_columns: tuple[str, ...] = ()
    # The fields of its work, and its figures, in a Markdown export.
    markdown_sizes: tuple[str, ...] = ()
    markdown_figures: tuple[str, ...]

    # The library's own engines, which the others are set against. optimum-neuron's is both that and the tuned one.
    baseline_engines: tuple[str, ...] = ("eager", "neuron")
    # What stands beside each of their figures, if they are not what people run.
    baseline_caveat: str | None = None
    # What each stamp of an iteration ends, in any order, if they are not steps of one pass.
    passes: tuple[str, ...] = ()
    # For --profile: the table of each phase that shares one. Any other phase has a table to itself.
    profile_tables: dict[str, str] = {}
    # Whether an unchecked case is the very form that the others are held to.
    unchecked_is_reference = False
    # Whether its `Workload.render` makes sound files to go beside the report.
    renders_sound = False
    # Keys of `observed` that may differ between repeats without a warning.
    volatile_observed: tuple[str, ...] = ()

    @cached_property
    def options(self) -> dict[str, Option]:
        every = (*self.work_options, *VARIANT_OPTIONS, *RUN_OPTIONS, *self.overrides)
        return {option.name: option for option in every if option.name not in self.without}

    @cached_property
    def metrics(self) -> dict[str, Metric]:
        every = (*self.own_metrics, *self.setup_metrics, *self.shares, self.cost, *self.relative_metrics)
        return {metric.name: metric for metric in every}

    @cached_property
    def compared(self) -> list[str]:
        return [metric.name for metric in self.own_metrics if metric.compared]

    @cached_property
    def limited(self) -> set[str]:
        """The limits of `compare` that its cases can be held to."""
        return {"ttft_s", "tpot_s"} & {*self.compared}

    def heading(self, metric: str) -> str:
        return self.metrics[metric].heading

    def value(self, given: Values, name: str) -> Any:
        """An option's value or its default. For a sweep that is a list, which may be [None]."""
        if name in given:
            return given[name]
        option = self.options.get(name) or next(each for each in (*VARIANT_OPTIONS, BATCH_SIZE) if each.name == name)
        return option.default_value

    def sizes(self, given: Values) -> list[Values]:
        """For each size asked for, its request's own fields, from the options of the same names. Raises BadInput."""
        lists = {}
        for field in self.request.model_fields:
            if field not in Request.model_fields:
                option = self.options[self.request.option_names.get(field, field)]
                lists[field] = self.value(given, option.name) if option.many else [self.value(given, option.name)]
        return combinations(**lists)

    def displaced_by(self, given: Values) -> set[str]:
        """The options of a suite's earlier layers that would clash with these."""
        return set()

    def models(self, given: Values, models: list[ModelRef]) -> list[ModelRef]:
        """The models named, as its other options qualify them."""
        return models

    def check_model(self, model: ModelRef) -> None:
        """Raises BadInput for a kind of model that it cannot run. The names in `shapes` have passed."""
        if model.kind == "shape":
            sized_shape(model.name, self.shapes)
        elif model.kind == "file" and model.name.lower().endswith(".gguf"):
            raise BadInput(f"genbench does not run GGUF. Name the transformers checkpoint behind {model.path}.")
        elif model.kind == "file":
            raise BadInput(f"{model.path} is a file. Give the folder that holds config.json and the weights.")

    def prompt_contents(self, kind: PromptKind, path: Path) -> dict[str, str]:
        """The prompts in a user's file, by their keys in a plan. Raises BadInput."""
        return {}

    def check_prompt(self, prompt: Prompt, content: str) -> None:
        """Raises BadInput if a report's copy of a prompt is not one that a file could have given."""

    def merge_observed(self, kept: Observed, latest: Observed) -> Observed:
        """A case's `observed` after one more repeat."""
        return kept

    def relate(self, cases: Sequence[Case]) -> None:
        """Give a report's cases their `relative_metrics` and any warnings about those, as new dicts and lists."""

    def malformations(self, case: Case) -> Iterable[str]:
        """For `verify`: where a case that has samples is not one of the work that it claims."""
        return () if case.work.batch_size else ["its work does not say how much it made"]

    def describe_repeats(self, counts: str, iterations: int, cases: Sequence[Case]) -> str:
        """The line below its table. `counts` says how many repeats its cases had."""
        has_interval = any(len(case.samples) > 1 for case in cases)
        interval = "Brackets hold the 95% interval over repeats" if has_interval else "One repeat gives no interval"
        return f"{counts} of {plural(iterations, 'iteration')}. {interval}."

    def notes(self, case: Case) -> Iterable[str]:
        """What to say of one case below the table."""
        return ()

    def findings(self, cases: Sequence[Case], labels: Sequence[Labels]) -> Iterable[str]:
        """What its cases in one report show together."""
        return ()

    def joint_findings(
        self,
        machines: Sequence[tuple[str, Sequence[Case]]],
        label: Callable[[list[Case]], list[Labels]],
        width: int | None,
    ) -> list[str]:
        """What they show with other workloads' cases. `machines` has each one's name and its `ok` cases."""
        return []

    def joint_tables(
        self,
        machines: Sequence[tuple[str, Sequence[Case]]],
        label: Callable[[list[Case]], list[Labels]],
        describe: Callable[[Variant], str],
    ) -> list[tuple[str, Table]]:
        """The figures of those findings, each with its machine's name."""
        return []

    def sample(self, case: Case) -> Sample | None:
        return None

    def contest(self, work: Work) -> Contest:
        return Contest(self.compared, [name for name, metric in self.metrics.items() if metric.gated])

    def load_of(self, work: Work) -> Load:
        return Load("batch", work.batch_size, f"batch {work.batch_size}")

    def traffic(self, work: Work, limits: LatencyLimits) -> tuple[object, ...]:
        """Equal for cases that could serve the same requests, whatever their load."""
        return work.apart_from_batch()

    def describe_traffic(self, work: Work, limits: LatencyLimits) -> str:
        return work.describe_size()

    def describe_plainly(self, work: Work, limits: LatencyLimits) -> str:
        """The same, for a reader who has not seen the manual."""
        return self.describe_traffic(work, limits)

    def own_limits(self, work: Work) -> LatencyLimits:
        """Those that it was run with."""
        return {}

    def standing(self, work: Work, figures: Figures, limits: LatencyLimits) -> Standing | None:
        """None unless its work has limits of its own. Any in `limits` take their place."""
        return None

    def capacity(self, work: Work, figures: Figures, limits: LatencyLimits) -> Capacity | Unknown:
        """For --demand."""
        return Unknown(reason="it serves no requests")

    def run_to_make(self, work: Work, limits: LatencyLimits) -> str:
        """A sentence that names the run which would find its capacity within these limits."""
        return ""

    def describe_latency(self, figure: Callable[[str], str]) -> str:
        """For a case chosen within limits on latency. `figure` formats a metric by its name."""
        return f"output {figure('ttft_s')} ms"

    def export_formats(self) -> Mapping[str, Callable[[Sequence[Case]], Iterable[str]]]:
        """Its own formats for `export`, by name. Each makes JSON documents of a report's cases."""
        return {}

    def model_columns(self, case: Case) -> Mapping[str, object]:
        """What an export says of the model beside its name."""
        return {}

    def charts(self, limits: Sequence[str], ceiling: CeilingKind) -> Iterable[ChartSpec]:
        """Those of the page. `limits` are the metrics that the comparison has a limit on."""
        title = f"{self.name.capitalize()}: rate against batch size"
        return [
            ChartSpec(f"{self.name}-rate", title, "Higher is better.", BATCH_AXIS, self.rate.name, wants_a_curve=True)
        ]

"""A server under load: requests that arrive at a rate or in a closed loop, and limits on their latency."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat

from genbench.core import files, values
from genbench.core.case import Amount, Case, Count, Labels, Work
from genbench.core.errors import BadInput
from genbench.core.format import format_figure, plural, short_digest
from genbench.core.metrics import DOWNLOAD_TIME, measured
from genbench.core.observed import Observed
from genbench.core.options import MODEL, PROMPT_TOKENS, Option, Values, changed, combinations, flag_of, lengths_option
from genbench.core.plan import ModelRef, Prompt, PromptedRequest, PromptKind
from genbench.core.stage import Limits
from genbench.core.statistics import CeilingKind, Measured, Unknown
from genbench.core.workload import (
    Capacity,
    ChartSpec,
    Contest,
    Figures,
    LatencyLimits,
    Load,
    PerUser,
    Standing,
    WorkloadSpec,
)
from genbench.workloads.serve import metrics
from genbench.workloads.serve.standing import judge_limits

# In the order that `auto` looks for them.
SERVERS = ("vllm", "llama.cpp", "transformers")
# MLPerf Inference's for Llama-3.1-8B, in its server scenario.
MLPERF = Limits(ttft_s=2.0, tpot_s=0.1, percentile=99)
# A search plans to take this many times --duration in each repeat.
SEARCH_DURATIONS = 5
_WIDE_BRACKET = 1.15
MAX_CONCURRENCY = 20_000
# Of one stage.
MAX_REQUESTS = 1_000_000

_LATENCIES = ("ttft_p50_s", "tpot_p50_s", "e2e_p50_s")
_GOODPUT = "goodput_requests_per_s"
_OF_OWN_SERVER = ("server", "server_arg", "quantize", "dtype", "threads", "tensor_parallel", "cores")
# Pairs of options that decide the same thing, and what that is.
_CONFLICTS = {
    ("rate", "concurrency"): "the load",
    ("url", "target"): "the machine",
    ("requests", "prompt_tokens"): "the prompts",
    ("requests", "shared_prefix"): "the prompts",
    **{("url", name): "the server" for name in _OF_OWN_SERVER},
}


class ServeWork(Work):
    """Requests to a server. With neither a rate nor a concurrency, they come at a trace's own times."""

    has_batch: ClassVar[bool] = False

    workload: Literal["serve"] = "serve"
    batch_size: None = Field(default=None, description="The server makes its own batches.")
    prompt_tokens: Count | None = Field(description="Null where --requests gives the lengths.")
    new_tokens: Count | None = Field(description="The same.")
    shared_prefix: NonNegativeInt = Field(description="The tokens that all prompts begin with.")
    rate: Amount | Literal["max"] | None = Field(description="Poisson arrivals, in requests a second.")
    concurrency: Count | None = Field(description="The streams of a closed loop.")
    duration_s: Amount
    max_ttft_s: PositiveFloat
    max_tpot_s: PositiveFloat
    percentile: float = Field(ge=50, lt=100, description="Of the requests that must meet both limits.")
    input_hash: str | None = Field(description="A digest of the seed, and of the requests' lengths and any times.")

    @property
    def limits(self) -> Limits:
        return Limits(self.max_ttft_s, self.max_tpot_s, self.percentile)

    @property
    def steps(self) -> int:
        return self.new_tokens or 2**31

    @property
    def planned_s(self) -> float:
        return self.duration_s * (SEARCH_DURATIONS if self.rate == "max" else 1)

    @property
    def has_independent_repeats(self) -> bool:
        return self.rate != "max"

    @property
    def load(self) -> str:
        if self.concurrency:
            return plural(self.concurrency, "stream")
        return "as traced" if self.rate is None else "highest rate" if self.rate == "max" else f"{self.rate:g} req/s"

    def describe_lengths(self) -> str:
        if self.prompt_tokens is None:
            return "the file's requests" + (f", {self.new_tokens} new tokens" if self.new_tokens else "")
        shared = f" ({self.shared_prefix} shared)" if self.shared_prefix else ""
        return f"{self.prompt_tokens}{shared} + {self.new_tokens} tokens"

    def describe_limits(self) -> str:
        return f"{1e3 * self.max_ttft_s:g} and {1e3 * self.max_tpot_s:g} ms at p{self.percentile:g}"

    def describe_size(self) -> str:
        return f"{self.describe_lengths()}, {self.load} for {self.duration_s:g} s, limits {self.describe_limits()}"

    def labels(self) -> Labels:
        return {
            "prompt": str(self.prompt_tokens or "from the file"),
            "shared prefix": str(self.shared_prefix),
            "new": str(self.new_tokens or "from the file"),
            "load": self.load,
            "duration": f"{self.duration_s:g} s",
            "limits": self.describe_limits(),
        }

    def effort(self) -> float:
        return self.planned_s


class ServeRequest(PromptedRequest):
    option_names = {"duration_s": "duration", "max_ttft_s": "max_ttft", "max_tpot_s": "max_tpot"}

    workload: Literal["serve"] = "serve"
    batch_size: Literal[1] = Field(default=1, description="A request is one prompt.")
    prompt_tokens: int | None
    new_tokens: int | None
    shared_prefix: int
    rate: float | Literal["max"] | None
    concurrency: int | None
    duration_s: float
    max_ttft_s: float
    max_tpot_s: float
    percentile: float
    prompt: Prompt | None = Field(description="Null for stretches of the built-in prose.")

    def unresolved(self) -> ServeWork:
        return ServeWork.model_validate(self._known() | {"batch_size": None})

    def labels(self) -> Labels:
        return {"input": self.prompt_name, **super().labels()}

    def lacks_prompt(self) -> bool:
        if self.prompt:
            return self.prompt.kind != "requests"
        return None in (self.prompt_tokens, self.new_tokens) or not (self.rate or self.concurrency)


def _read_requests(path: Path) -> files.PromptFile:
    from genbench.workloads.serve.request_files import read_requests  # It would slow --help.

    return read_requests(path)


def _percentile(text: str) -> float:
    try:
        number = values.percent(text.strip().lower().removeprefix("p"))
    except BadInput:
        number = 0
    if not 50 <= number <= 99.99:
        raise BadInput(f"{text!r} will not do. Use a percentile from 50 to 99.99, such as 99.")
    return number


class ServeSpec(WorkloadSpec):
    name = "serve"
    help = "Measure a server under load: one that genbench starts, or the one at --url."
    request, work = ServeRequest, ServeWork

    work_options = (
        replace(MODEL, help="A Hub id (@revision optional), a folder, or for llama.cpp a GGUF file. Repeatable."),
        PROMPT_TOKENS,
        lengths_option("new_tokens", "Tokens to generate for each request.", 64),
        Option("shared_prefix", "N", "Of each prompt's tokens, how many all share.", values.zero_or_more, default=0),
        Option(
            "requests",
            "FILE",
            "Take the requests from ShareGPT, OpenAI-style JSONL, or a Mooncake or Azure trace.",
            lambda text, base: _read_requests(files.locate(text, base)),
            takes_base=True,
        ),
        Option(
            "rate",
            "LIST",
            "Requests a second, at random times. max, the default, finds the highest that holds the limits.",
            values.rates,
            "sweep",
        ),
        Option(
            "concurrency", "LIST", "Keep this many requests going, in place of a rate.", values.number_or_range, "sweep"
        ),
        Option(
            "duration", "LIST", "The measured time at each load; a trace runs whole.", values.durations, "sweep", "60s"
        ),
        Option("max_ttft", "TIME", "The limit on the time to the first token.", values.seconds, default="2s"),
        Option("max_tpot", "TIME", "The limit on the time for each later token.", values.seconds, default="100ms"),
        Option("percentile", "N", "Of the requests that must meet both limits.", _percentile, default=99),
        Option(
            "server",
            "LIST",
            f"auto is the first that is installed of: {', '.join(SERVERS)}.",
            values.one_of(("auto", *SERVERS)),
            "sweep",
            "auto",
            choices=("auto", *SERVERS),
        ),
        Option(
            "server_arg",
            "TEXT",
            "More of the server's own flags, split as a shell would. Repeatable.",
            values.words,
            "repeat",
        ),
        Option(
            "url",
            "URL",
            "Measure this OpenAI-compatible endpoint, and start no server.",
            values.base_url,
            setting="url",
        ),
        Option(
            "served_model",
            "NAME",
            "That endpoint's name for the model, if it serves several.",
            str.strip,
            setting="served_model",
        ),
    )
    without = ("engine", "sequence_length", "warmup", "iterations", "no_ceilings", "profile")
    overrides = (
        changed("seed", help="Seeds the arrivals, and the order of a file's requests."),
        changed("repeats", help="Fresh servers for each case; two or more give an interval."),
        changed("timeout", help="For one case, beyond downloading and its own --duration: seconds, or 30m, 2h."),
        changed("tensor_parallel", help="GPUs to shard the model over; by default the fewest that hold it."),
        changed("keep_prompts", help="Put the text of --requests into the report."),
        changed("no_check", help="Do not score the output; `genbench verify` can later."),
    )
    takes_remote_code = True
    model_examples = "a Hub id or a folder"
    runs_server = True
    engine_option = "server"

    own_metrics = metrics.METRICS
    setup_metrics = (DOWNLOAD_TIME, metrics.LOAD_TIME)
    rate, energy, cost = metrics.RATE, metrics.ENERGY, metrics.COST
    time = next(each for each in own_metrics if each.name == "e2e_p50_s")

    columns = (
        *("requests_per_s", "goodput_requests_per_s", rate.name, "failed_share"),
        *("ttft_p50_s", "ttft_p99_s", "tpot_p50_s", "tpot_p99_s"),
    )
    optional_columns = ("max_requests_per_s",)
    comparison_columns = (
        *("max_requests_per_s", _GOODPUT, "failed_share"),
        *("ttft_p50_s", "ttft_p99_s", "tpot_p50_s", "tpot_p99_s"),
    )
    ratios = {
        "max_requests_per_s": "highest rate",
        _GOODPUT: "goodput",
        "ttft_p50_s": "first-token time",
        "tpot_p50_s": "time a token",
        rate.name: "output rate",
    }
    per_user = PerUser("tpot_p50_s", "tokens/s", "median tokens/s a user", "tpot_s")
    limited = {"ttft_s", "tpot_s"}
    markdown_sizes = (
        *("prompt_tokens", "shared_prefix", "new_tokens", "rate", "concurrency"),
        *("max_ttft_s", "max_tpot_s", "percentile"),
    )
    markdown_figures = ("max_requests_per_s", *columns, "missed_share")
    baseline_engines = ("transformers",)
    baseline_caveat = "the baseline server, not what people deploy"
    # Its port differs each time.
    volatile_observed = ("server_command", "output_from_text", "lone_request_s")

    def sizes(self, given: Values) -> list[Values]:
        for (first, second), what in _CONFLICTS.items():
            if first in given and second in given:
                raise BadInput(f"{flag_of(first)} and {flag_of(second)} both decide {what}. Drop one of them.")
        if "served_model" in given and "url" not in given:
            raise BadInput("--served-model names a model of the endpoint at --url. Add that, or drop it.")
        if "url" in given and len(given["model"]) > 1 and "served_model" in given:
            raise BadInput("--served-model names one model, and --model names several. Run them one at a time.")
        names = "shared_prefix", "max_ttft_s", "max_tpot_s", "percentile"
        fixed = {name: self.value(given, ServeRequest.option_names.get(name, name)) for name in names}
        durations = self.value(given, "duration")
        file, span_s = given.get("requests"), None
        if file and not {"rate", "concurrency"} & given.keys():
            from genbench.workloads.serve import request_files

            if span_s := request_files.span_s(*file.contents.values()):
                durations = [min(span_s, each) for each in given.get("duration", [span_s])]
        chosen = combinations(
            prompt=file.prompts if file else [None],
            prompt_tokens=[None] if file else self.value(given, "prompt_tokens"),
            new_tokens=given.get("new_tokens", [None]) if file else self.value(given, "new_tokens"),
            rate=given.get("rate", [None if span_s or "concurrency" in given else "max"]),
            concurrency=given.get("concurrency", [None]),
            duration_s=durations,
        )
        return [_checked(each | fixed) for each in chosen]

    def displaced_by(self, given: Values) -> set[str]:
        named = {name for name, value in given.items() if value is not None}
        return {other for pair in _CONFLICTS for name, other in (pair, pair[::-1]) if name in named}

    def check_model(self, model: ModelRef) -> None:
        if model.kind == "shape" or model.random_weights:
            raise BadInput(f"a server needs weights and a tokenizer, and {model.name} has none. Name a checkpoint.")
        if not (model.kind == "file" and model.name.lower().endswith(".gguf")):
            super().check_model(model)

    def prompt_contents(self, kind: PromptKind, path: Path) -> dict[str, str]:
        return _read_requests(path).contents if kind == "requests" else {}

    def check_prompt(self, prompt: Prompt, content: str) -> None:
        from genbench.workloads.serve.request_files import is_canonical

        if not is_canonical(content):
            raise BadInput(f"its copy of {prompt.name} is no list of requests.")

    def merge_observed(self, kept: Observed, latest: Observed) -> Observed:
        return kept | {"output_from_text": bool(kept.get("output_from_text") or latest.get("output_from_text"))}

    def malformations(self, case: Case) -> Iterator[str]:
        work = case.work
        assert isinstance(work, ServeWork)
        for number, repeat in enumerate(case.samples, 1):
            if work.rate != "max" and [(each.rate, each.concurrency, each.duration_s) for each in repeat.stages] != [
                (work.rate, work.concurrency, work.duration_s)
            ]:
                yield f"repeat {number} is not one stage of the load that its work names"
            for stage in repeat.stages:
                for name in ("prompt_tokens", "new_tokens"):
                    if (length := getattr(work, name)) and {*getattr(stage, name)} - {length}:
                        yield f"repeat {number} has requests of other lengths than its work names"
                columns = stage.failure, stage.first_s, stage.last_s, stage.output_tokens, stage.new_tokens
                rows = zip(*columns, strict=True)
                if not all(failed or (0 < first <= last and got == asked) for failed, first, last, got, asked in rows):
                    yield f"repeat {number} counts a request as served that lacks its tokens or their times"
        if len(case.prompt_token_ids or ()) != len(case.output_token_ids or ()):
            yield "its sample does not have an output for each prompt"

    def describe_repeats(self, counts: str, iterations: int, cases: Sequence[Case]) -> str:
        found = []
        if any(case.work.has_independent_repeats and len(case.samples) > 1 for case in cases):
            found.append("the 95% interval over repeats")
        if any(not case.work.has_independent_repeats for case in cases):
            found.append("the range that a search has narrowed the highest rate to")
        return f"{counts}. " + (f"Brackets hold {', or '.join(found)}." if found else "One repeat gives no interval.")

    def notes(self, case: Case) -> Iterator[str]:
        work, observed = case.work, case.observed
        assert isinstance(work, ServeWork)
        if version := observed.get("server_version"):
            baseline = ", the baseline: it comes with genbench, and is not what people deploy"
            yield f"server: {case.variant.engine} {version}{baseline * (case.variant.engine in self.baseline_engines)}."
        if not case.has_figures:
            return
        stages = metrics.reported_stages(case)
        usual = [
            f"{1e3 * limit:g} ms {what}"
            for what, limit, default in zip(("to the first token", "a token"), work.limits, MLPERF, strict=False)
            if limit == default
        ]
        if usual:
            yield f"note: {' and '.join(usual)} {'are' if len(usual) > 1 else 'is'} MLPerf's for Llama-3.1-8B."
        if (found := measured(case, "max_requests_per_s")) and found.ci95:
            low, high = map(format_figure, found.ci95)
            yield (
                f"It holds {work.describe_limits()} at {format_figure(found.value)} requests a second, over "
                f"{sum(len(each.measured) for each in stages):,} requests. Its capacity is between {low} and {high}."
            )
            if found.ci95[1] > _WIDE_BRACKET * found.ci95[0]:
                yield "note: that range is wide, and the cost is as uncertain. Raise --duration, or lower --percentile."
        elif work.rate and isinstance(held := case.metrics.get("held_requests_per_s"), Unknown):
            yield f"note: it is not shown to hold the limits: {held.reason.rstrip('.')}."
        for failure in dict.fromkeys(each.message for stage in stages for each in stage.failures[:3]):
            yield f"failed requests: {failure.rstrip('.')}."
        yield from _file_notes(observed)
        if case.quality.verdict == "pass" and case.prompt_token_ids:
            sent = sum(len(each.measured) for each in metrics.all_stages(case))
            yield f"check: a sample of {len(case.prompt_token_ids):,} of the {sent:,} requests was scored."
        if hits := sum(stage.cached_tokens or 0 for stage in stages):
            sent = sum(
                n for stage in stages for n, due in zip(stage.prompt_tokens, stage.due_s, strict=True) if due >= 0
            )
            yield f"note: the server took {hits / max(1, sent):.0%} of the prompts' tokens from its prefix cache."

    def contest(self, work: Work) -> Contest:
        assert isinstance(work, ServeWork)
        rate = self.rate.name
        if work.rate == "max":
            note = "Each one's latencies are at its own highest rate, so they have no ratio."
            return Contest(("max_requests_per_s", rate), ("max_requests_per_s",), note=note)
        if work.concurrency:
            return Contest((rate, _GOODPUT, *_LATENCIES), (rate, *_LATENCIES))
        note = "At a set load, all that keep up have the same output, and its cost includes their idle time."
        return Contest((_GOODPUT, *_LATENCIES), _LATENCIES, self.time.name, _GOODPUT, note)

    def load_of(self, work: Work) -> Load:
        assert isinstance(work, ServeWork)
        if work.concurrency:
            return Load("closed loop", work.concurrency, work.load)
        if work.rate is None:
            return Load("trace", None, "the trace's own pace")
        return Load("rate", None, "its highest rate") if work.rate == "max" else Load("rate", work.rate, work.load)

    def traffic(self, work: Work, limits: LatencyLimits) -> tuple[object, ...]:
        return work.workload, work.model, self.describe_traffic(work, limits)

    def describe_traffic(self, work: Work, limits: LatencyLimits) -> str:
        asked = _within(work, limits)
        # Only this tells one file from another.
        file = f" {short_digest(work.input_hash)}" if asked.prompt_tokens is None and work.input_hash else ""
        return f"{asked.describe_lengths()}{file}, limits {asked.describe_limits()}"

    def describe_plainly(self, work: Work, limits: LatencyLimits) -> str:
        asked = _within(work, limits)
        lengths = self.describe_traffic(work, limits).rpartition(", limits")[0]
        if asked.prompt_tokens:
            shared = f" ({asked.shared_prefix} shared)" if asked.shared_prefix else ""
            lengths = f"{asked.prompt_tokens} tokens in{shared} and {asked.new_tokens} out"
        first, later = f"{asked.max_ttft_s:g} s to the first token", f"{1e3 * asked.max_tpot_s:g} ms a token"
        return f"{lengths}, {asked.percentile:g}% of requests within {first} and {later}"

    def own_limits(self, work: Work) -> LatencyLimits:
        assert isinstance(work, ServeWork)
        return {"ttft_s": work.max_ttft_s, "tpot_s": work.max_tpot_s}

    def standing(self, work: Work, figures: Figures, limits: LatencyLimits) -> Standing:
        assert isinstance(work, ServeWork)
        failed = figures.get("failed_share")
        verdict, reason = judge_limits(work, figures, _within(work, limits))
        return Standing(verdict=verdict, reason=reason, failed_share=(failed and failed.value) or 0)

    def capacity(self, work: Work, figures: Figures, limits: LatencyLimits) -> Capacity | Unknown:
        assert isinstance(work, ServeWork)
        if work.rate is None:
            how = "a closed loop, which waits for the server" if work.concurrency else "a trace at its own times"
            return Unknown(reason=f"it ran only {how}, and so shows no rate that it can hold")
        held, standing = figures.get("held_requests_per_s"), self.standing(work, figures, limits)
        if standing.reason or not isinstance(held, Measured) or min(held.value, *(held.ci95 or (1,))) <= 0:
            return Unknown(reason=f"at {self.load_of(work).words}, {standing.reason or 'no rate is recorded'}")
        return Capacity(held.value, held.ci95 if _within(work, limits).limits == work.limits else None)

    def run_to_make(self, work: Work, limits: LatencyLimits) -> str:
        ttft_s, tpot_s, percentile = _within(work, limits).limits
        flags = f"--max-ttft {1e3 * ttft_s:g}ms --max-tpot {1e3 * tpot_s:g}ms --percentile {percentile:g}"
        return f"Run it with --rate max {flags}"

    def describe_latency(self, figure: Callable[[str], str]) -> str:
        return f"token {figure('ttft_p50_s')} ms, then {figure('tpot_p50_s')} ms a token, at the median"

    def charts(self, limits: Sequence[str], ceiling: CeilingKind) -> Iterator[ChartSpec]:
        def title(model: str, work: Work) -> str:
            return f"{model}, {self.describe_plainly(work, {})}"

        for percent, whose in ((99, "99 requests in 100"), (50, "Half of the requests")):
            for name, what in (("ttft", "First-token time"), ("tpot", "Time for each later token")):
                yield ChartSpec(
                    f"serve-{name}-p{percent}",
                    f"{what} against load: {'the median' if percent == 50 else 'the slowest 1%'}",
                    f"Lower right is better. {whose} were no slower than this.",
                    "requests_per_s",
                    f"{name}_p{percent}_s",
                    title,
                    follows_load=True,
                    y_limit=f"{name}_s",
                )


def _file_notes(observed: Observed) -> Iterator[str]:
    taken, total = observed.get("requests_taken"), observed.get("requests_in_file")
    if isinstance(taken, int) and taken != total:
        which = f"{taken:,} of the file's {total:,}" if isinstance(total, int) else f"the file's first {taken:,}"
        yield f"note: {which} requests were taken."
    reasons = {
        "too_long": "past the model's context",
        "too_short": "with next to no prompt",
        "without_output": "with no output",
    }
    if counts := [f"{count} {why}" for key, why in reasons.items() if (count := observed.get(f"requests_{key}"))]:
        yield f"note: requests left out: {', '.join(counts)}."


def _within(work: Work, limits: LatencyLimits) -> ServeWork:
    """The same work with these limits in place of its own."""
    assert isinstance(work, ServeWork)
    # 50ms and 0.05 need not be one float.
    changed = {f"max_{name}": limit for name, limit in limits.items()}
    return work.model_copy(update={k: v for k, v in changed.items() if not math.isclose(v, getattr(work, k))})


def _checked(size: dict[str, Any]) -> dict[str, Any]:
    if size["prompt_tokens"] and size["shared_prefix"] >= size["prompt_tokens"]:
        raise BadInput("--shared-prefix is part of the prompt. Make it less than --prompt-tokens.")
    if (size["concurrency"] or 0) > MAX_CONCURRENCY:
        raise BadInput(f"the limit of --concurrency is {MAX_CONCURRENCY:,}. Lower it.")
    if isinstance(size["rate"], float):
        if (count := size["rate"] * size["duration_s"]) > MAX_REQUESTS:
            raise BadInput(f"the limit is {MAX_REQUESTS:,} requests at one load. Lower --rate or --duration.")
        if count < 1:
            raise BadInput(f"--rate {size['rate']:g} sends no request in {size['duration_s']:g} s. Raise --duration.")
    return size


SPEC = ServeSpec()

"""Text generation: a batch of prompts in, a fixed number of greedy tokens out."""

import json
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise, product
from pathlib import Path
from typing import Literal

from pydantic import Field

from genbench.core import files, values
from genbench.core.base import digest, grouped
from genbench.core.case import Case, Labels, Notice, Work, decoding_effort
from genbench.core.errors import BadInput
from genbench.core.metrics import (
    BANDWIDTH_SHARE,
    E2E,
    FLOPS_SHARE,
    Better,
    Cost,
    Formula,
    Latency,
    Metric,
    Rate,
    decode_traffic,
    energy,
    figure_of,
    measured,
    per_iteration,
    step_time,
)
from genbench.core.observed import WarningCode
from genbench.core.options import (
    BATCH_SIZE,
    MODEL,
    PROMPT_TOKENS,
    RANDOM_WEIGHTS,
    Option,
    Values,
    combinations,
    flag_of,
    lengths_option,
)
from genbench.core.plan import ModelRef, Prompt, PromptedRequest, PromptKind
from genbench.core.shapes import NAMED_SHAPES, PREFIX
from genbench.core.statistics import (
    CeilingKind,
    Measured,
    MeasuredCompile,
    MeasuredPayback,
    MetricValue,
    Unknown,
    percentile,
    ratio_interval,
)
from genbench.core.workload import (
    BANDWIDTH_CAPTION,
    BATCH_AXIS,
    COST_CAPTION,
    NEEDS_A_PRICE,
    ChartSpec,
    LatencyLimits,
    PerUser,
    Sample,
    SizeAxis,
    WorkloadSpec,
    by_batch,
)

# The value of `observed.chat_template` if the model's template took the messages unchanged.
OWN_CHAT_TEMPLATE = "the model's own"
_MIN_GAPS_FOR_P99 = 100
_LENGTHS = ("prompt_tokens", "inc_length", "max_length")
# Pairs of options that decide the same thing.
_CONFLICTS = (
    *product(("chat",), ("prompt_file", *_LENGTHS)),
    *product(("inc_length", "max_length"), ("prompt_tokens", "new_tokens")),
)


class TextWork(Work):
    """Greedy tokens from a language model. A null is explained by the case's reason."""

    workload: Literal["text"] = "text"
    prompt_tokens: int | None
    new_tokens: int
    input_hash: str | None = Field(description="The SHA-256 of prompt_token_ids, as compact JSON.")

    @property
    def steps(self) -> int:
        return self.new_tokens

    def describe_size(self) -> str:
        return f"{self.prompt_tokens or '?'} + {self.new_tokens} tokens"

    def labels(self) -> Labels:
        return {"prompt": str(self.prompt_tokens or "?"), "new": str(self.new_tokens)}

    @property
    def prompt_length(self) -> int | None:
        return self.prompt_tokens

    def effort(self) -> float:
        return decoding_effort(self.rows, self.prompt_tokens or 0, self.steps)

    # It has no `memory_sizes`: its prefill shrinks to fit, so every case is tried.


class TextRequest(PromptedRequest):
    workload: Literal["text"] = "text"
    prompt_tokens: int | None = Field(description="Null for a chat, or a prompt that runs whole.")
    new_tokens: int
    prompt: Prompt | None = Field(description="Null for the built-in prose, or seeded ids on random weights.")

    def unresolved(self) -> TextWork:
        return TextWork(**self._known())

    def labels(self) -> Labels:
        return {"input": self.prompt_name, **super().labels(), "prompt": str(self.prompt_tokens or "from the file")}

    def lacks_prompt(self) -> bool:
        if self.prompt is None:
            return self.prompt_tokens is None
        return self.model.kind == "shape" or (self.prompt.kind == "chat" and self.prompt_tokens is not None)


def _read_prompts(kind: PromptKind, path: Path) -> files.PromptFile:
    from genbench.workloads.text.prompt_files import read_chats, read_prompt_file  # PyYAML would slow --help.

    return read_chats(path) if kind == "chat" else read_prompt_file(path)


def _prompt_option(name: str, kind: PromptKind, help: str) -> Option:
    return Option(name, "FILE", help, lambda text, base: _read_prompts(kind, files.locate(text, base)), takes_base=True)


def _gap_percentile(percent: int, least: int) -> Formula:
    def formula(case: Case) -> MetricValue:
        iterations = (iteration for repeat in case.samples for iteration in repeat.iterations)
        gaps = [later - earlier for iteration in iterations for earlier, later in pairwise(iteration.times_s)]
        if len(gaps) < least:
            return Unknown(reason=f"needs {least} gaps between tokens, and there are {len(gaps)}")
        return Measured(value=percentile(gaps, percent), ci95=None, n=len(gaps))

    return formula


class TextSpec(WorkloadSpec):
    name = "text"
    help = "Measure text generation, for every combination of the lists."
    request, work = TextRequest, TextWork

    work_options = (
        MODEL,
        Option(
            "source_model",
            "MODEL",
            "The checkpoint that a folder compiled for Neuron was made from, if it does not say.",
            values.model_reference,
            takes_base=True,
        ),
        RANDOM_WEIGHTS,
        PROMPT_TOKENS,
        lengths_option("new_tokens", "Tokens to generate in each row.", 64),
        BATCH_SIZE,
        _prompt_option(
            "prompt_file", "file", "A text to cut prompts from, or a JSONL of prompts, each of which is a case."
        ),
        _prompt_option(
            "chat", "chat", "Messages in JSON or YAML for the model's chat template; each chat in it is a case."
        ),
        Option("inc_length", "N", "Run prompts of N, 2N, ... tokens, each with N new ones.", values.whole_number),
        Option("max_length", "N", "The longest prompt plus output for --inc-length.", values.whole_number),
    )
    without = ()
    takes_remote_code = True
    model_examples = "a Hub id, a folder, or shape:smollm2-135m"
    shapes = tuple(NAMED_SHAPES)

    time = E2E
    rate = Rate(
        name="output_tokens_per_s",
        unit="tokens/s",
        heading="output\ntokens/s",
        description="Batch size x new tokens / `e2e_s`.",
        formula=per_iteration(lambda work, times: work.rows * work.new_tokens / times[-1]),
        axis="output tokens/s",
        label="output tokens/s",
        short_label="tokens/s",
    )
    energy = energy("energy_j_per_token", "token", lambda work, repeat: work.rows * work.new_tokens)
    cost = Cost(
        name="usd_per_million_tokens",
        heading="$ per\nM tokens",
        description="Cost of a million output tokens, prefill included.",
        axis="$ per M output tokens",
        per=1e6,
        label="per million output tokens",
        short_label="per M tokens",
    )
    own_metrics = (
        Latency(
            name="ttft_s",
            heading="first\ntoken ms",
            description="Time to first token: from submitting the prompts until every row has its first token.",
            formula=per_iteration(lambda work, times: times[0]),
            compared=True,
            gated=True,
            axis="ms to first token",
        ),
        Latency(
            name="tpot_s",
            heading="per token\nms",
            description="Time per output token: (`e2e_s` - `ttft_s`) / (new tokens - 1).",
            formula=per_iteration(step_time),
            needs_decode=True,
            compared=True,
            gated=True,
            axis="ms a later token",
        ),
        Metric(
            name="prefill_tokens_per_s",
            unit="tokens/s",
            heading="prefill\ntokens/s",
            description="Batch size x prompt tokens / `ttft_s`.",
            better=Better.HIGHER,
            formula=per_iteration(lambda work, times: work.rows * (work.prompt_tokens or 0) / times[0]),
            compared=True,
        ),
        Metric(
            name="decode_tokens_per_s",
            unit="tokens/s",
            heading="decode\ntokens/s",
            description="Batch size / `tpot_s`.",
            better=Better.HIGHER,
            formula=per_iteration(lambda work, times: work.rows * (work.new_tokens - 1) / (times[-1] - times[0])),
            needs_decode=True,
            compared=True,
            show_interval=True,
        ),
        rate,
        time,
        *decode_traffic("ttft_s", "tpot_s"),
        energy,
        Latency(
            name="itl_p50_s",
            heading="gap p50\nms",
            description="Inter-token latency: the median gap between tokens, pooled over all repeats.",
            formula=_gap_percentile(50, 1),
            needs_decode=True,
            is_positive=False,
        ),
        Latency(
            name="itl_p99_s",
            heading="gap p99\nms",
            description="The 99th percentile of those gaps; null with fewer than 100.",
            formula=_gap_percentile(99, _MIN_GAPS_FOR_P99),
            needs_decode=True,
            is_positive=False,
        ),
    )
    shares = (BANDWIDTH_SHARE, FLOPS_SHARE)
    relative_metrics = (
        Metric(
            name="compile_payback_tokens",
            unit="tokens",
            heading="pays back\nin tokens",
            description="Output tokens after which compiling has paid off, against the fastest uncompiled engine.",
            better=Better.LOWER,
        ),
    )

    columns = ("ttft_s", "decode_tokens_per_s", "output_tokens_per_s", "e2e_s", "peak_memory_bytes")
    comparison_columns = ("ttft_s", "decode_tokens_per_s", "bandwidth_utilization", "flops_utilization")
    ratios = {"ttft_s": "first-token time", "decode_tokens_per_s": "decode rate", "output_tokens_per_s": "output rate"}
    markdown_sizes = ("prompt_tokens", "new_tokens")
    markdown_figures = ("ttft_s", "padded_prompt_tokens", "decode_tokens_per_s", rate.name, "regret_nats", "e2e_s")
    baseline_engines = ("generate", "neuron")
    per_user = PerUser("tpot_s", "tokens/s", "tokens/s for each user", "tpot_s")
    volatile_observed = ("sample_output",)

    def sizes(self, given: Values) -> list[Values]:
        for first, second in _CONFLICTS:
            if first in given and second in given:
                raise BadInput(f"{flag_of(first)} and {flag_of(second)} both decide the tokens. Drop one of them.")
        file = given.get("chat") or given.get("prompt_file")
        for model in given["model"]:
            if file and model.kind == "shape":
                raise BadInput(
                    f"{model.name} has no tokenizer to read {file.name} with. "
                    "Name a checkpoint with --model, or set the length with --prompt-tokens instead of a file."
                )
        cut_to = next((name for name in _LENGTHS if name in given), None)
        if file and cut_to and any(prompt.kind == "chat" for prompt in file.prompts):
            raise BadInput(f"{file.name} holds a chat, which decides its own tokens. Drop {flag_of(cut_to)}.")
        lengths = self._lengths(given, runs_whole=bool(file and not file.is_plain_text and not cut_to))
        chosen = combinations(prompt=file.prompts if file else [None], length=lengths)
        return [{"prompt": each["prompt"], **each["length"]} for each in chosen]

    def _lengths(self, given: Values, *, runs_whole: bool) -> list[Values]:
        step, longest = given.get("inc_length"), given.get("max_length")
        if step is None and longest is None:
            prompts = [None] if runs_whole else self.value(given, "prompt_tokens")
            return combinations(prompt_tokens=prompts, new_tokens=self.value(given, "new_tokens"))
        if step is None or longest is None:
            raise BadInput("--inc-length and --max-length go together. Give both, or neither.")
        stepped = range(step, longest - step + 1, step)
        if not stepped:
            raise BadInput(
                f"--max-length {longest} has no room for a prompt of {step} tokens and {step} new ones. "
                f"Make it at least {2 * step}."
            )
        return combinations(prompt_tokens=stepped, new_tokens=[step])

    def displaced_by(self, given: Values) -> set[str]:
        named = {name for name, value in given.items() if value is not None}
        displaced = {other for pair in _CONFLICTS for name, other in (pair, pair[::-1]) if name in named}
        if (file := given.get("prompt_file")) and not file.is_plain_text:
            displaced |= {*_LENGTHS}
        return displaced

    def models(self, given: Values, models: list[ModelRef]) -> list[ModelRef]:
        if not (source := given.get("source_model")):
            return models
        # Here, since --help reads this module and needs no target.
        from genbench.targets.neuron.artifact import NEURON_CONFIG, is_compiled

        if source.name.removeprefix(PREFIX) not in self.shapes:
            self.check_model(source)
        # A container's folder cannot be looked into from here.
        compiled = {model for model in models if files.is_mounted_elsewhere(model.path or "") or is_compiled(model)}
        if not compiled or (not files.is_mounted_elsewhere(source.path or "") and is_compiled(source)):
            raise BadInput(
                f"--source-model goes with a --model folder that holds a {NEURON_CONFIG}, and names a plain "
                "checkpoint. Drop it, or check both paths."
            )
        return [model.model_copy(update={"source_model": source}) if model in compiled else model for model in models]

    def prompt_contents(self, kind: PromptKind, path: Path) -> dict[str, str]:
        return _read_prompts(kind, path).contents if kind in ("chat", "file") else {}

    def check_prompt(self, prompt: Prompt, content: str) -> None:
        from genbench.workloads.text.prompt_files import is_canonical

        if prompt.kind == "chat" and not is_canonical(content):
            raise BadInput(f"its copy of {prompt.name} is no list of messages.")

    def relate(self, cases: Sequence[Case]) -> None:
        for case, (payback, warnings) in zip(cases, paybacks(cases), strict=True):
            case.metrics = case.metrics | {"compile_payback_tokens": payback}
            case.warnings = [each for each in case.warnings if each.code != WarningCode.UNPROVEN_GAIN] + warnings

    def malformations(self, case: Case) -> Iterator[str]:
        work = case.work

        def has_shape(rows: list[list[int]] | None, length: int | None) -> bool:
            return bool(rows and length and len(rows) == work.batch_size and all(len(row) == length for row in rows))

        if case.sealed_tokens:
            return  # They cannot be read without the prompt.
        if not has_shape(case.prompt_token_ids, work.prompt_length) or digest(case.prompt_token_ids) != work.input_hash:
            yield "its prompts are not those that its work names"
        if not (case.output_token_ids and all(has_shape(rows, work.steps) for rows in case.outputs)):
            yield f"its output is not {work.batch_size} rows of {work.steps} tokens"

    def notes(self, case: Case) -> Iterator[str]:
        if (template := case.observed.get("chat_template", OWN_CHAT_TEMPLATE)) != OWN_CHAT_TEMPLATE:
            yield f"note: chat template: {template}."
        used, total = case.observed.get("prompt_file_tokens_used"), case.observed.get("prompt_file_tokens")
        if isinstance(used, int) and isinstance(total, int) and used < total:
            yield (
                f"note: the prompts used {used:,} of the file's {total:,} tokens, cut as one text. "
                "A .jsonl file gives a case for each prompt."
            )

    def sample(self, case: Case) -> Sample | None:
        prompt, output = (case.observed.get(name) for name in ("sample_prompt", "sample_output"))
        return Sample(prompt=prompt, output=output) if isinstance(prompt, str) and isinstance(output, str) else None

    def describe_plainly(self, work: Work, limits: LatencyLimits) -> str:
        return f"{work.prompt_length or '?'} tokens in and {work.steps} out"

    def describe_latency(self, figure: Callable[[str], str]) -> str:
        return f"token {figure('ttft_s')} ms, then {figure('tpot_s')} ms a token"

    def export_formats(self) -> dict[str, Callable[[Sequence[Case]], Iterator[str]]]:
        return {"optimum-neuron": optimum_neuron_documents}

    def charts(self, limits: Sequence[str], ceiling: CeilingKind) -> Iterator[ChartSpec]:
        caption = "Higher is better. The rate counts all rows."
        yield ChartSpec("rate", "Rate against batch size", caption, BATCH_AXIS, self.rate.name, wants_a_curve=True)
        title = "First-token time against prompt length"
        caption = (
            "Lower is better. This time does not depend on the count of new tokens, so a line may join unlike counts."
        )
        prompt = SizeAxis("prompt_tokens", "prompt tokens", "--prompt-tokens 128,512,2048")
        yield ChartSpec("first-token", title, caption, prompt, "ttft_s", by_batch, wants_a_curve=True)
        for latency in limits or ["e2e_s"]:
            title = "Cost against latency" + (f": {self.metrics[latency].axis}" if len(limits) > 1 else "")
            caption = "Lower left is better. " + COST_CAPTION
            yield ChartSpec(f"cost-{latency}", title, caption, latency, self.cost.name, remedy=NEEDS_A_PRICE)
        title = f"Share of the {ceiling} ceiling"
        yield ChartSpec("bandwidth", f"{title}: bandwidth", BANDWIDTH_CAPTION, BATCH_AXIS, "bandwidth_utilization")
        caption = "The arithmetic that prefill must do each second, over what the device can do."
        yield ChartSpec("flops", f"{title}: FLOP/s", caption, BATCH_AXIS, "flops_utilization")
        caption = "Lower right is better. Regret is how far the tokens fall short of the unquantized model's choice."
        remedy = "Regret takes real weights, and the output check."
        yield ChartSpec("regret", "Regret against speed", caption, self.rate.name, "regret_nats", remedy=remedy)


def paybacks(cases: Sequence[Case]) -> list[tuple[MetricValue, list[Notice]]]:
    """For each text case, the output tokens after which compiling has paid off, and a warning if it may never."""
    uncompiled = (case for case in cases if case.status == "ok" and not case.observations.compiled_phases)
    fastest = (max(group, key=lambda case: _rate(case).value) for group in grouped(uncompiled, _apart_from_engine))
    baselines = {_apart_from_engine(case): case for case in fastest}
    compiles: dict[tuple[object, ...], MeasuredCompile] = {}
    found = []
    for case in cases:
        # A case that compiled nothing ran on the code of the last one that did.
        rows = None if case.observations.compiled_for_any_batch else case.work.batch_size
        code = (case.work.model, rows, case.variant.model_dump_json())
        if isinstance(own := case.metrics.get("compile_s"), MeasuredCompile):
            compiles[code] = own
        baseline = baselines.get(_apart_from_engine(case))
        payback = _payback(case, compiles.get(code), baseline)
        found.append((payback, _unproven_gain(case, baseline) if baseline and isinstance(payback, Measured) else []))
    return found


def _unproven_gain(case: Case, baseline: Case) -> list[Notice]:
    if (gain := ratio_interval(_rate(case), _rate(baseline))) is None or gain[0] > 1:
        return []
    message = f"its gain over {baseline.variant.engine} is within the noise, so compiling may never pay back"
    return [Notice(code=WarningCode.UNPROVEN_GAIN, message=message, remedy="Raise --repeats.")]


def _payback(case: Case, compile_time: MeasuredCompile | None, baseline: Case | None) -> MetricValue:
    if case.status != "ok":
        return Unknown(reason=f"the case's status is {case.status}")
    if not case.observations.compiled_phases:
        return Unknown(reason="this engine compiles nothing")
    if compile_time is None:
        return Unknown(reason="no case of this batch size has a compile time")
    if baseline is None:
        return Unknown(reason="no uncompiled engine ran the same work")
    if (saved_s := 1 / _rate(baseline).value - 1 / _rate(case).value) <= 0:
        return Unknown(reason=f"never: it is no faster than {baseline.variant.engine}")
    return MeasuredPayback(
        value=compile_time.value / saved_s,
        ci95=None,
        n=compile_time.n,
        cache=compile_time.cache,
        against=baseline.variant.engine,
    )


def _rate(case: Case) -> Measured:
    return figure_of(case, "output_tokens_per_s")


def _apart_from_engine(case: Case) -> str:
    return case.work.model_dump_json() + case.variant.model_dump_json(exclude={"engine"})


def optimum_neuron_documents(cases: Sequence[Case]) -> Iterator[str]:
    """The format of optimum-neuron's old benchmark script: one file for each model and way of running it.

    It has no place for a status, so only `ok` text cases go in.
    """

    def setup(case: Case) -> tuple[object, ...]:
        return case.work.model, case.variant.model_dump_json(), json.dumps(case.observations.neuron_config)

    for group in grouped((case for case in cases if case.status == "ok" and isinstance(case.work, TextWork)), setup):
        document = {
            "neuron_config": group[0].observations.neuron_config,
            "results": list(map(_optimum_neuron_result, group)),
            # Beyond the old format, which leaves these to the file's name.
            "model": group[0].model.name,
            "variant": group[0].variant.model_dump(),
        }
        yield json.dumps(document, indent=4) + "\n"


def _optimum_neuron_result(case: Case) -> dict[str, object]:
    first, gap, rate = (measured(case, name) for name in ("ttft_s", "tpot_s", "output_tokens_per_s"))
    assert first and rate and isinstance(case.work, TextWork)
    new = case.work.new_tokens
    return {
        "input_length": case.work.prompt_tokens,
        "batch_size": case.work.batch_size,
        "encoding_time": first.value,
        "new_tokens": new,
        # That script divides the time after the first token by all N, where tpot_s takes N - 1.
        "latency": 1000 * gap.value * (new - 1) / new if gap else 0.0,
        "throughput": rate.value,
    }


SPEC = TextSpec()

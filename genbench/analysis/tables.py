"""Reports and plans as text. A table shows only the labels that vary; the rest stand above it."""

from collections import Counter
from collections.abc import Sequence

from genbench.analysis.layout import fitted_grids, format_figure, format_interval, grid, joined
from genbench.report.columns import COLUMNS, DEFAULT_COLUMNS, WHERE_MEASURED
from genbench.report.cost import COST, device_use
from genbench.report.regret import WINDOW, is_weak
from genbench.report.schema import (
    OWN_CHAT_TEMPLATE,
    Case,
    Ceiling,
    CeilingKind,
    Environment,
    MeasuredCompile,
    Quality,
    Report,
    Unknown,
)
from genbench.report.utilization import SHARES, preferred_kind
from genbench.spec.base import format_bytes, grouped, plural
from genbench.spec.plan import Plan, PlannedCase

Labels = dict[str, str]
_PADDED, _CHECK = "padded_prompt_tokens", "check"
_HEADINGS = {_PADDED: "prompt\npadded to", _CHECK: "output\ncheck"}


def case_labels(case: Case) -> Labels:
    work, variant, model = case.work, case.variant, case.model
    random = model.random_weights and not model.name.startswith("shape:")
    return {
        "model": model.name + (" (random weights)" if random else ""),
        "prompt": str(work.prompt_tokens or "?"),
        "new": str(work.new_tokens),
        "batch": str(work.batch_size or "max"),
        "engine": variant.engine + ("*" if case.fallbacks else ""),
        "dtype": variant.dtype,
        "quantization": variant.quantization_label,
        "threads": str(variant.threads),
    }


def distinct_labels(report: Report) -> list[Labels]:
    """Each case's labels, with enough added that different work never looks the same."""
    rows = [case_labels(case) for case in report.cases]
    identities: dict[str, set[str]] = {}
    for case in report.cases:
        identities.setdefault(case.model.name, set()).update([case.work.model] if case.work.model else [])
    prompts = {planned.id: planned.work.prompt for planned in report.plan.cases}
    for case, row in zip(report.cases, rows, strict=True):
        if report.environment.target == "neuron":
            row["cores"] = str(case.variant.cores or "-")
        if case.work.model and len(identities[case.model.name]) > 1:
            row["model"] += f" #{case.work.model.removeprefix('sha256:')[:6]}"
        if any(prompts.values()):
            row["input"] = prompt.name if (prompt := prompts.get(case.id)) else "built-in"
    return rows


def varying(rows: Sequence[Labels]) -> list[str]:
    return [name for name in rows[0] if len({row[name] for row in rows}) > 1] if rows else []


def report_text(report: Report, width: int | None = None) -> str:
    settings, labels = report.plan.settings, distinct_labels(report)
    shown = varying(labels) or ["engine"]
    columns = _columns(report)
    rows = [
        [*(label[name] for name in shown), case.status, *(_figure(case, name) for name in columns)]
        for case, label in zip(report.cases, labels, strict=True)
    ]
    headings = [*shown, "status", *(_HEADINGS.get(name) or COLUMNS[name].heading for name in columns)]
    lines = [
        f"{settings.name}: {report.status}, on {describe_machine(report.environment)}",
        *_shared_labels(labels, shown),
        "",
        *fitted_grids(headings, rows, len(shown) + 1, width),
    ]
    if repeats := sorted({len(case.samples) for case in report.cases if _figure(case, "e2e_s") != "-"}):
        counts = (f"{repeats[0]} to " if len(repeats) > 1 else "") + plural(repeats[-1], "repeat")
        interval = "Brackets hold the 95% interval over repeats" if repeats[-1] > 1 else "One repeat gives no interval"
        lines.append(f"{counts} of {plural(settings.iterations, 'iteration')}. {interval}.")
    names = [" ".join(label[name] for name in shown) for label in labels]
    return joined([*lines, *_bases(report, columns), *_notes(report.cases, names)])


def case_names(report: Report) -> list[str]:
    labels = distinct_labels(report)
    shown = varying(labels) or ["model"]
    return [", ".join(f"{name} {label[name]}" for name in shown) for label in labels]


def plan_text(plan: Plan) -> str:
    settings, labels = plan.settings, [_planned_labels(case) for case in plan.cases]
    for name in ("cores", "sequence_length"):
        asked = [getattr(case.variant, name) for case in plan.cases]
        for label, value in zip(labels, asked, strict=True) if any(asked) else ():
            label[name.replace("_", " ")] = str(value or "auto")
    shown = varying(labels)
    rows = [[case.id, *(label[name] for name in shown)] for case, label in zip(plan.cases, labels, strict=True)]
    title = (
        f"{settings.name}: {plural(len(rows), 'case')} on target {settings.target}, each "
        f"{plural(settings.repeats, 'repeat')} of {settings.warmup} warm-up and {settings.iterations} timed iterations"
    )
    return joined([title, *_shared_labels(labels, shown), "", *grid(["id", *shown], rows, len(shown) + 1)])


def describe_machine(environment: Environment) -> str:
    kinds = Counter(f"{device.name}, {format_bytes(device.memory_bytes)}" for device in environment.devices)
    devices = "; ".join(kind if count == 1 else f"{count} of {kind}" for kind, count in kinds.items())
    return f"{environment.target} ({devices})"


def describe_quality(quality: Quality) -> str:
    if quality.verdict != "pass" or quality.worst_window_nats is None:
        return f"{quality.verdict}: {quality.reason}"
    return f"pass: a regret of {quality.worst_window_nats:.3f} nats at worst, and the limit is {quality.limit_nats}"


def describe_ceilings(environment: Environment, kind: CeilingKind) -> str | None:
    def words(ceiling: Ceiling) -> str:
        if ceiling.quantity == "bytes_per_s":
            return f"{format_figure(ceiling.value / 1e9)} GB/s"
        return f"{format_figure(ceiling.value / 1e12)} TFLOP/s in {ceiling.dtype}"

    def width(ceiling: Ceiling) -> str:
        if ceiling.cores:
            return f" on {plural(ceiling.cores, 'core')}"
        return f" on {plural(ceiling.threads, 'thread')}" if ceiling.threads else ""

    groups = grouped((each for each in environment.ceilings if each.kind == kind), width)
    listed = "; ".join(", ".join(map(words, group)) + width(group[0]) for group in groups)
    return f"{kind.capitalize()} ceilings: {listed}." if groups else None


def _planned_labels(case: PlannedCase) -> Labels:
    work, variant, model = case.work, case.variant, case.work.model
    return {
        "model": model.name + (f"@{model.revision}" if model.revision else ""),
        "weights": "random" if model.random_weights else "checkpoint",
        "input": work.prompt.name if work.prompt else "built-in",
        "prompt": str(work.prompt_tokens or "from the chat"),
        "new": str(work.new_tokens),
        "batch": str(work.batch_size),
        "engine": variant.engine,
        "dtype": variant.dtype,
        "quantization": variant.quantization or "as stored",
        "threads": str(variant.threads or "auto"),
    }


def _shared_labels(rows: Sequence[Labels], shown: Sequence[str]) -> list[str]:
    shared = [f"{name} {value}" for name, value in rows[0].items() if name not in shown] if rows else []
    return [", ".join(shared)] if shared else []


def _columns(report: Report) -> list[str]:
    def measured(name: str) -> bool:
        return any(_figure(case, name) != "-" for case in report.cases)

    usual = [name for name in DEFAULT_COLUMNS if name not in WHERE_MEASURED or measured(name)]
    columns = [name for name in report.plan.columns or usual if name in COLUMNS]
    if measured(_PADDED):
        # The first token's time follows this length and not the prompt's, so no table goes without it.
        columns.insert(columns.index("ttft_s") + 1 if "ttft_s" in columns else 0, _PADDED)
    return [*columns, _CHECK]


def _bases(report: Report, columns: list[str]) -> list[str]:
    """What the shares and the costs in the table rest on."""
    environment, lines = report.environment, []
    if set(SHARES) & set(columns):
        lines.append(describe_ceilings(environment, preferred_kind(environment)) or "No ceiling is known.")
    if COST in columns and (price := environment.price):
        uses = dict.fromkeys(str(device_use(case, environment)) for case in report.cases if case.status == "ok")
        lines.append(f"Price: ${price.usd_per_hour:g} an hour ({price.source}). It used {'; '.join(uses)}.")
    return lines


def _figure(case: Case, name: str) -> str:
    if name == _PADDED:
        return str(case.observed.get(name, "-"))
    if name == _CHECK:
        return case.quality.verdict if case.samples else "-"
    if name == "context_length":
        return f"{case.model.context_length:,}" if case.model.context_length else "-"
    metric, column = case.metrics.get(name), COLUMNS[name]
    if metric is None or isinstance(metric, Unknown):
        return "-"
    text = format_figure(metric.value * column.scale)
    if name == "compile_s" and isinstance(metric, MeasuredCompile):
        return f"{text} {metric.cache}"
    if column.show_interval and metric.ci95:
        return f"{text} {format_interval(*(end * column.scale for end in metric.ci95))}"
    return text


def _notes(cases: Sequence[Case], names: Sequence[str]) -> list[str]:
    """Reasons and warnings. Cases that share one share its line."""
    notes: dict[str, list[str]] = {}
    for case, name in zip(cases, names, strict=True):
        texts = [f"{case.status}: {case.reason}"] if case.reason else []
        texts += [f"* auto passed over {each.engine}: {each.reason}" for each in case.fallbacks]
        texts += [f"warning: {each.message}. {each.remedy}" for each in case.warnings]
        if case.status == "ok" and case.quality.verdict == "unchecked":
            texts.append(f"unchecked: {(case.quality.reason or 'no reason is given').rstrip('.')}.")
        if is_weak(case):
            texts.append(f"note: under {WINDOW} new tokens, the output check can miss a fault.")
        if isinstance(chunks := case.observed.get("prefill_chunks"), int) and chunks > 1:
            texts.append(f"note: prefill ran in {chunks} chunks, to fit in memory.")
        if (template := case.observed.get("chat_template", OWN_CHAT_TEMPLATE)) != OWN_CHAT_TEMPLATE:
            texts.append(f"note: chat template: {template}.")
        for text in texts:
            notes.setdefault(text, []).append(name)
    return [f"{text} [{named[0] if len(named) == 1 else plural(len(named), 'case')}]" for text, named in notes.items()]

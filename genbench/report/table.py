"""Reports and plans as text. A table shows only the labels that vary; the rest stand above it."""

import shlex
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from genbench.core import regret
from genbench.core.base import grouped
from genbench.core.case import Case, Labels, Loss, OperatorTable, Quality
from genbench.core.format import (
    fitted_grids,
    format_bytes,
    format_figure,
    format_interval,
    format_regret,
    grid,
    joined,
    plural,
    shared_notes,
    varying,
)
from genbench.core.metrics import Metric, Share, measured
from genbench.core.observed import TORCH_PRODUCTS
from genbench.core.plan import TARGET_NAMES, Plan, PlannedCase
from genbench.core.report import Ceiling, Environment, Report
from genbench.core.statistics import CeilingKind, MeasuredCompile, MeasuredPayback
from genbench.report.labels import by_workload, case_names, distinct_labels, machine_facts, short_names
from genbench.report.metrics import billing, device_use, preferred_kind
from genbench.report.migrations import share_of_dtype
from genbench.targets import TARGET_SPECS
from genbench.workloads import COLUMNS, METRICS, WORKLOADS, spec_of

REGRET_NOTE = (
    "Regret is what quantizing cost: how far the tokens fall short of the unquantized model's choice, "
    "in nats a token. 0 is no loss."
)
BILLING_NOTE = "Cost is for the whole accelerators in use, since a machine's others can run copies."

# Reports that agree in these are of one machine.
_DEVICE_FACTS = ("target", "device", "devices", "device memory", "device model", "instance type", "usable cores")
# In a longer sweep they would bury the warnings.
_MOST_LOSS_LINES = 4
# A CUDA kernel's name can fill several lines. The report and the full table have it whole.
_LONGEST_OPERATOR = 64


class _Column(NamedTuple):
    name: str
    heading: str
    cell: Callable[[Case], str]


def report_text(report: Report, width: int | None = None) -> str:
    return reports_text([report], width)


def reports_text(reports: Sequence[Report], width: int | None = None) -> str:
    sections = []
    for report in reports:
        title = f"{report.plan.settings.name}: {report.status}, on {describe_machine(report.environment)}"
        tables = "\n\n".join(joined(_table(cases, report, width)) for cases in by_workload(report))
        sections += [f"{joined([title])}\n{tables}".rstrip(), joined(_recordings(report)), joined(_profiles(report))]
    return "\n\n".join(filter(None, [*sections, joined(_joint_findings(reports, width))]))


def summary(report: Report) -> list[str]:
    """What its text says beyond its tables and their notes."""
    own: list[str] = []
    for cases in by_workload(report):
        own += spec_of(cases[0].work).findings(cases, distinct_labels(cases, report.plan))
    parts = (own, _joint_findings([report], None), _profiles(report))
    return [line for part in parts if part for line in ("", *part)][1:]


def _table(cases: list[Case], report: Report, width: int | None) -> Iterator[str]:
    """For the cases of one workload."""
    spec, labels, columns = spec_of(cases[0].work), distinct_labels(cases, report.plan), _columns(cases, report)
    shown = varying(labels) or [spec.engine_option]
    names = [[label[name] for name in shown] for label in labels]
    rows = [
        [*name, case.status, *(column.cell(case) for column in columns)]
        for case, name in zip(cases, names, strict=True)
    ]
    yield from _shared_labels(labels, shown)
    yield from fitted_grids([*shown, "status", *(column.heading for column in columns)], rows, len(shown) + 1, width)
    if repeats := sorted({len(case.samples) for case in cases if measured(case, spec.rate.name)}):
        counts = (f"{repeats[0]} to " if len(repeats) > 1 else "") + plural(repeats[-1], "repeat")
        yield spec.describe_repeats(
            counts, report.plan.settings.iterations, [each for each in cases if each.has_figures]
        )
    yield from _footnotes(cases, report.environment, {column.name for column in columns})
    yield from spec.findings(cases, labels)
    named = zip(cases, map(" ".join, names), strict=True)
    yield from shared_notes(
        (note, name) for case, name in named for note in _notes(case, report.environment, len(cases))
    )


def _shared_labels(rows: Sequence[Labels], shown: Sequence[str]) -> list[str]:
    shared = ", ".join(f"{name} {value}" for name, value in rows[0].items() if name not in shown)
    return [shared, ""] if shared else [""]


def _columns(cases: list[Case], report: Report) -> list[_Column]:
    environment, spec = report.environment, spec_of(cases[0].work)
    columns = []
    for name in report.plan.columns or _usual_columns(cases):
        if name == "context_length":
            columns.append(_Column(name, "context\nlength", _context_cell))
        elif name in COLUMNS:
            metric = spec.metrics.get(name, METRICS[name])
            columns.append(_Column(name, metric.heading, partial(_metric_cell, metric)))

    def after(name: str, otherwise: int) -> int:
        return next((at for at, column in enumerate(columns, 1) if column.name == name), otherwise)

    def billed_cell(case: Case) -> str:
        return str(billing(case, environment) or "whole machine") if case.has_figures else "-"

    if any(case.observations.padded_prompt_tokens for case in cases):
        # The first token's time follows this length and not the prompt's, so no table goes without it.
        padded = _Column("padded", "prompt\npadded to", lambda case: str(case.observations.padded_prompt_tokens or "-"))
        columns.insert(after("ttft_s", 0), padded)
    if any(case.variant.is_quantized and case.quality.regret_nats is not None for case in cases):
        loss = _Column("regret", "regret\nnats", lambda case: format_regret(case.quality.regret_nats))
        columns.insert(after(spec.rate.name, len(columns)), loss)
    if (at := after(spec.cost.name, 0)) and any(billing(case, environment) for case in cases):
        columns.insert(at, _Column("billed", "cost\nis for", billed_cell))
    return [*columns, _Column("check", "output\ncheck", _check_cell)]


def _usual_columns(cases: Sequence[Case]) -> list[str]:
    spec = spec_of(cases[0].work)
    optional = ["device_memory_bytes", "compile_s"]
    optional += [metric.name for metric in (*spec.relative_metrics, *spec.shares, spec.energy, spec.cost)]
    held = {name for name in (*spec.optional_columns, *optional) if any(measured(case, name) for case in cases)}
    return [name for name in (*spec.optional_columns, *spec.columns, *optional) if name in held or name in spec.columns]


def _metric_cell(metric: Metric, case: Case) -> str:
    if not (found := measured(case, metric.name)):
        return "-"
    text = format_figure(found.value * metric.scale)
    if isinstance(found, MeasuredCompile) and not isinstance(found, MeasuredPayback):
        return f"{text} {found.cache}"
    if metric.show_interval and found.ci95:
        return f"{text} {format_interval(*(end * metric.scale for end in found.ci95))}"
    return text


def _context_cell(case: Case) -> str:
    return f"{case.model.context_length:,}" if case.model.context_length else "-"


def _check_cell(case: Case) -> str:
    return describe_verdict(case.quality, regret.caveats(case)) if case.samples else "-"


def _footnotes(cases: list[Case], environment: Environment, columns: set[str]) -> Iterator[str]:
    """What the regrets, the shares and the costs in the table rest on."""
    if "regret" in columns:
        yield REGRET_NOTE
    if any(isinstance(METRICS.get(name), Share) for name in columns):
        yield describe_ceilings(environment, preferred_kind(environment)) or "No ceiling is known."
    if spec_of(cases[0].work).cost.name in columns and (price := describe_price(environment)):
        uses = dict.fromkeys(str(device_use(case, environment)) for case in cases if case.status == "ok")
        basis = BILLING_NOTE if "billed" in columns else "Cost is for the whole machine."
        yield f"Price: {price} It used {'; '.join(uses)}. {basis}"


def _notes(case: Case, environment: Environment, cases_in_table: int) -> Iterator[str]:
    quality, is_ok = case.quality, case.status == "ok"
    if case.reason:
        yield f"{case.status}: {case.reason}"
    yield from (f"* auto passed over {each.engine}: {each.reason}" for each in case.fallbacks)
    yield from (f"warning: {each.message}. {each.remedy}" for each in case.warnings)
    if is_ok and case.model.wrapper and not spec_of(case.work).runs_server:
        yield f"note: of this multimodal {case.model.wrapper}, only the text model was loaded and counted."
    if links := case.observations.interconnect:
        yield f"note: {case.variant.tensor_parallel} ranks, linked by {links}. Memory is that of them all."
    if is_ok and quality.verdict == "unchecked":
        yield f"unchecked: {(quality.reason or 'no reason is given').rstrip('.')}."
    if is_ok and (parity := quality.parity):
        yield (
            f"parity: {parity.mean_absolute_error:.1e} from the plain form (limit {parity.absolute_limit:g}), "
            f"which is {parity.relative_error:.1e} of the signal (limit {parity.relative_limit:g})."
        )
    if is_ok and quality.loss and cases_in_table <= _MOST_LOSS_LINES:
        yield f"check: {_describe_loss(quality.loss)}."
    yield from (f"note: {caveat}." for caveat in regret.caveats(case))
    if is_ok and (why := regret.why_no_regret(case)):
        yield f"note: what quantizing cost is unknown: {why}."
    if share_of_dtype(case, case, environment):
        yield f"note: its share of FLOP/s is of {case.variant.dtype}'s, which is not the arithmetic that ran."
    products = case.observations.prefill_products, case.observations.decode_products
    if case.variant.quantization_scheme == "dynamic" and TORCH_PRODUCTS in products:
        yield "note: torch's products were faster here, and they multiply in bfloat16, not int8."
    if (chunks := case.observations.prefill_chunks) > 1:
        yield f"note: prefill ran in {chunks} chunks, to fit in memory."
    yield from spec_of(case.work).notes(case)


def _joint_findings(reports: Sequence[Report], width: int | None) -> list[str]:
    devices = grouped(reports, lambda each: tuple(map(machine_facts(each.environment).get, _DEVICE_FACTS)))
    names = short_names([device[0] for device in devices], [None] * len(devices))
    valid = ([case for each in device for case in each.cases if case.status == "ok"] for device in devices)
    machines, label = list(zip(names, valid, strict=True)), partial(distinct_labels, plan=reports[0].plan)
    return [line for spec in WORKLOADS.values() for line in spec.joint_findings(machines, label, width)]


def _recordings(report: Report) -> Iterator[str]:
    for each in report.recordings:
        yield f"To listen to {each.name}: " + ". ".join(filter(None, [", ".join(each.files), each.note]))


def _profiles(report: Report) -> list[str]:
    lines = []
    for case, name in zip(report.cases, case_names(report), strict=True):
        if profile := case.profile:
            lines += ["", f"Profile of {name}. {profile.note}"]
            lines += [line for table in profile.tables for line in ("", *_operator_table(table))]
            lines += ["", f"Files: {', '.join(profile.files)}"] if profile.files else []
    return lines[1:]


def _operator_table(table: OperatorTable) -> Iterator[str]:
    def milliseconds(seconds: float | None) -> str:
        return format_figure(seconds * 1e3) if seconds else "-"

    phases = ", ".join(f"{name} {milliseconds(seconds)} ms" for name, seconds in table.phases_s.items())
    yield phases if [table.name] == list(table.phases_s) else f"{table.name}: {phases}"
    on_device = any(each.device_s is not None for each in table.operators)
    rows = []
    for each in table.operators:
        name = each.name if len(each.name) <= _LONGEST_OPERATOR else f"{each.name[: _LONGEST_OPERATOR - 3]}..."
        times = (each.host_s, each.device_s) if on_device else (each.host_s,)
        rows.append([name, f"{each.calls:,}", *map(milliseconds, times), f"{100 * each.share:.1f}"])
    last = ["device ms", "% of device"] if on_device else ["% of host"]
    yield from grid(["operator", "calls", "host ms", *last], rows, 1)


def plan_text(plan: Plan) -> str:
    """With no target named, it shows every target's cases."""
    target = plan.settings.target
    plan = plan if target == "auto" else plan.on_target(target)
    settings, by_target = plan.settings, target == "auto" and any(case.targets for case in plan.cases)
    place = f" at {settings.url}" if settings.url else "" if by_target else f" on target {target}"
    title = f"{settings.name}: {count_cases(plan, target)}{place}, each {plural(settings.repeats, 'repeat')}"
    if not all(spec_of(case.work).runs_server for case in plan.cases):
        title += f" of {settings.warmup} warm-up and {settings.iterations} timed iterations"
    if settings.precision:
        title += f", then more repeats to a precision of {100 * settings.precision:g}%"
    parts = grouped(plan.cases, lambda case: case.work.workload)
    return joined([title, *(line for cases in parts for line in (*_planned_table(cases, by_target), ""))])


def count_cases(plan: Plan, target: str) -> str:
    """Each target's own count, where they have cases of their own and none is chosen yet."""
    if target != "auto" or not any(case.targets for case in plan.cases):
        return plural(len(plan.on_target(target).cases), "case")
    return ", ".join(f"{count_cases(plan, name)} on {name}" for name in TARGET_NAMES)


def _planned_table(cases: list[PlannedCase], by_target: bool) -> list[str]:
    has_ranks = any(case.variant.tensor_parallel for case in cases)
    has_cores = any(case.variant.cores for case in cases)
    has_length = any(case.variant.sequence_length for case in cases)
    has_arguments = any(case.variant.server_args for case in cases)
    labels = []
    for case in cases:
        work, variant, model = case.work, case.variant, case.work.model
        label = {"targets": ",".join(case.targets or ["all"])} if by_target else {}
        label |= {
            "model": model.name + (f"@{model.revision}" if model.revision else ""),
            "weights": "random" if model.random_weights else "checkpoint",
            **work.labels(),
            **({"batch": str(work.batch_size)} if work.unresolved().has_batch else {}),
            spec_of(work).engine_option: variant.engine,
            "dtype": variant.dtype,
            "quantization": variant.quantization or "as stored",
            "threads": str(variant.threads or "auto"),
        }
        if has_ranks:
            label["tensor parallel"] = str(variant.tensor_parallel or "auto")
        if has_cores:
            label["cores"] = str(variant.cores or "auto")
        if has_arguments:
            label["server flags"] = shlex.join(variant.server_args) or "-"
        if has_length:
            label["sequence length"] = str(variant.sequence_length or "auto")
        labels.append(label)
    shown = varying(labels)
    rows = [[case.id, *(label[name] for name in shown)] for case, label in zip(cases, labels, strict=True)]
    return [*_shared_labels(labels, shown), *grid(["id", *shown], rows, len(shown) + 1)]


def describe_machine(environment: Environment) -> str:
    kinds = Counter(f"{device.name}, {format_bytes(device.memory_bytes)}" for device in environment.devices)
    devices = "; ".join(kind if count == 1 else f"{count} of {kind}" for kind, count in kinds.items())
    return f"{environment.target} ({devices or 'its hardware is unknown'})"


def describe_price(environment: Environment) -> str | None:
    if not (price := environment.price):
        return None
    unit = TARGET_SPECS[environment.target].billing_unit
    covered = f" for {plural(price.accelerators, unit)}" if price.accelerators else ""
    return f"${price.usd_per_hour:g} an hour{covered} ({price.source})."


def describe_ceilings(environment: Environment, kind: CeilingKind) -> str | None:
    def rate(ceiling: Ceiling) -> str:
        if ceiling.quantity == "bytes_per_s":
            return f"{format_figure(ceiling.value / 1e9)} GB/s"
        unit = "TOP/s" if ceiling.dtype == "int8" else "TFLOP/s"
        return f"{format_figure(ceiling.value / 1e12)} {unit} in {ceiling.dtype}"

    spec = TARGET_SPECS[environment.target]
    for_each = f" for each {spec.billing_unit}" if spec.rank_per_device else ""

    def width(ceiling: Ceiling) -> str:
        if ceiling.cores:
            return f" on {plural(ceiling.cores, 'core')}"
        return f" on {plural(ceiling.threads, 'thread')}" if ceiling.threads else for_each

    groups = grouped((each for each in environment.ceilings if each.kind == kind), width)
    listed = "; ".join(", ".join(map(rate, group)) + width(group[0]) for group in groups)
    return f"{kind.capitalize()} ceilings: {listed}." if groups else None


def describe_verdict(quality: Quality, gaps: Sequence[str]) -> str:
    """`gaps` is what a pass has not shown."""
    return f"weak {quality.verdict}" if gaps else quality.verdict


def describe_quality(quality: Quality) -> str:
    if quality.verdict == "pass" and quality.loss:
        return f"pass: {_describe_loss(quality.loss)}"
    if quality.verdict != "pass" or quality.worst_window_nats is None:
        return f"{quality.verdict}: {quality.reason}"
    text = f"pass: a regret of {quality.worst_window_nats:.3f} nats at worst, and the limit is {quality.limit_nats}"
    if quality.blind_to or quality.unscored_rows:
        text += "; a weak pass, which could have missed a fault"
    if quality.engine_regret_nats is not None and quality.regret_nats not in (None, quality.engine_regret_nats):
        text += f"; quantizing cost {format_regret(quality.regret_nats)} nats a token"
    return text


def _describe_loss(loss: Loss) -> str:
    text = f"the resident batch's loss went from {loss.first:.3f} to {loss.last:.3f} in {plural(loss.steps, 'step')}"
    if loss.eager_difference is None:
        return text
    return f"{text}, and began {loss.eager_difference:.1e} a token from eager's (limit {loss.eager_limit:.2g})"

"""The words that tell a report's cases apart."""

from collections.abc import Sequence

from genbench.analysis.layout import short_digest
from genbench.report.schema import Case, Report
from genbench.spec.base import grouped
from genbench.spec.case import Labels
from genbench.spec.plan import PlannedCase, prompt_of


def case_labels(case: Case) -> Labels:
    work, variant, model = case.work, case.variant, case.model
    random = model.random_weights and not model.name.startswith("shape:")
    return {
        "model": model.name + (" (random weights)" if random else ""),
        **work.labels(),
        "batch": str(work.batch_size or "max"),
        "engine": variant.engine + ("*" if case.fallbacks else ""),
        "dtype": variant.dtype,
        "quantization": variant.quantization_label,
        "threads": str(variant.threads),
    }


def data_names(report: Report) -> dict[str, str]:
    """What each training case reads, by its id."""
    return {planned.id: planned.work.data_name for planned in report.plan.cases if planned.work.workload == "train"}


def distinct_labels(report: Report) -> list[Labels]:
    """Each case's labels, with enough added that different work never looks the same."""
    rows = [case_labels(case) for case in report.cases]
    identities: dict[str, set[str]] = {}
    for case in report.cases:
        identities.setdefault(case.model.name, set()).update([case.work.model] if case.work.model else [])
    prompts = {planned.id: prompt_of(planned.work) for planned in report.plan.cases}
    data, has_cores = data_names(report), any(case.variant.cores for case in report.cases)
    for case, row in zip(report.cases, rows, strict=True):
        if case.work.workload == "train":
            row["data"] = data.get(case.id, "?")
        if has_cores:
            row["cores"] = str(case.variant.cores or "-")
        if case.work.model and len(identities[case.model.name]) > 1:
            row["model"] += f" {short_digest(case.work.model)}"
        if any(prompts.values()) and case.work.workload == "text":
            row["input"] = prompt.name if (prompt := prompts.get(case.id)) else "built-in"
    return rows


def varying(rows: Sequence[Labels]) -> list[str]:
    return [name for name in rows[0] if len({row[name] for row in rows}) > 1] if rows else []


def by_workload(report: Report) -> list[Report]:
    parts = grouped(report.cases, lambda case: case.work.workload)
    return [report.model_copy(update={"cases": cases}) for cases in parts]


def case_names(report: Report) -> list[str]:
    names, parts = {}, by_workload(report)
    for part in parts:
        labels = distinct_labels(part)
        shown = varying(labels) or ["model"]
        for case, label in zip(part.cases, labels, strict=True):
            words = [case.work.workload] * (len(parts) > 1) + [f"{name} {label[name]}" for name in shown]
            names[id(case)] = ", ".join(words)
    return [names[id(case)] for case in report.cases]


def planned_labels(case: PlannedCase) -> Labels:
    work, variant, model = case.work, case.variant, case.work.model
    sizes = work.unresolved().labels()
    if work.workload == "text":
        sizes = {"input": work.prompt.name if work.prompt else "built-in"} | sizes
        sizes["prompt"] = str(work.prompt_tokens or "from the file")
    if work.workload == "train":
        sizes["data"] = work.data_name
    return {
        "model": model.name + (f"@{model.revision}" if model.revision else ""),
        "weights": "random" if model.random_weights else "checkpoint",
        **sizes,
        "batch": str(work.batch_size),
        "engine": variant.engine,
        "dtype": variant.dtype,
        "quantization": variant.quantization or "as stored",
        "threads": str(variant.threads or "auto"),
    }


def shared_labels(rows: Sequence[Labels], shown: Sequence[str]) -> list[str]:
    shared = [f"{name} {value}" for name, value in rows[0].items() if name not in shown] if rows else []
    return [", ".join(shared)] if shared else []

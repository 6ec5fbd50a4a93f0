"""Whether a report's figures follow from its own samples."""

import math
from collections.abc import Iterator
from itertools import pairwise

from genbench.report.codec import impossible_metrics
from genbench.report.context import put_in_context
from genbench.report.metrics import compute_metrics
from genbench.report.regret import outputs_of
from genbench.report.schema import Case, Energy, Measured, Metric, Quality, Report
from genbench.spec.base import digest
from genbench.spec.case import TRAINING_PASSES, TextWork, TrainWork

# Another machine's logarithms may differ in the last digits.
_TOLERANCE = 1e-6


def malformations(case: Case) -> Iterator[str]:
    """Where the samples and tokens are not those of the work that the case claims."""
    work = case.work
    if not case.samples:
        yield from ["it is ok, but has no samples"] if case.status == "ok" else ()
        return
    if isinstance(work, TextWork):
        yield from _wrong_tokens(case, work)
    elif not (work.batch_size and (isinstance(work, TrainWork) or work.audio_s)):
        yield "its work does not say how much it made"
    passes = sorted(TRAINING_PASSES) if isinstance(work, TrainWork) else None
    for number, repeat in enumerate(case.samples, 1):
        stamps = [iteration.times_s for iteration in repeat.iterations]
        in_order = all(a <= b for times in stamps for a, b in pairwise(times))
        if not (stamps and in_order and all(_spans_time(times, work.steps) for times in stamps)):
            yield f"repeat {number} does not have a rising time for each of {work.steps} steps"
        if any((each.passes and sorted(each.passes)) != passes for each in repeat.iterations):
            yield f"repeat {number} does not name the passes of its workload"
        spans = [repeat.load_s, *([repeat.compilation.time_s] if repeat.compilation else [])]
        spans += [repeat.energy.energy_j, repeat.energy.iterations] if isinstance(repeat.energy, Energy) else []
        spans += [each.loading_s or 0 for each in repeat.iterations if passes]
        if min(spans) <= 0:
            yield f"repeat {number} has a time or an energy that is not above zero"
    if case.status == "ok" and case.quality.verdict == "fail":
        yield "it is ok, though its output failed the check"
    if case.quality.verdict == "pass" and not _bears_out_a_pass(case.quality):
        figure = "parity" if case.quality.parity else "loss" if case.quality.loss else "regret"
        yield f"its output is said to pass, and its {figure} does not bear that out"


def _wrong_tokens(case: Case, work: TextWork) -> Iterator[str]:
    def has_shape(rows: list[list[int]] | None, length: int | None) -> bool:
        return bool(rows and length and len(rows) == work.batch_size and all(len(row) == length for row in rows))

    if not has_shape(case.prompt_token_ids, work.prompt_tokens) or digest(case.prompt_token_ids) != work.input_hash:
        yield "its prompts are not those that its work names"
    if not (case.output_token_ids and all(has_shape(rows, work.new_tokens) for rows in outputs_of(case))):
        yield f"its output is not {work.batch_size} rows of {work.new_tokens} tokens"


def _bears_out_a_pass(quality: Quality) -> bool:
    if quality.parity:
        return quality.parity.holds
    if quality.loss:
        return quality.loss.falls and quality.loss.matches_eager
    worst, limit = quality.worst_window_nats, quality.limit_nats
    return worst is not None and limit is not None and worst <= limit


def mismatches(report: Report) -> dict[str, list[str]]:
    """By case id."""
    found = {case.id: list(malformations(case)) for case in report.cases}
    again = report.model_copy(update={"cases": [case.model_copy() for case in report.cases]})
    for case in again.cases:
        try:
            metrics = case.metrics if found[case.id] else compute_metrics(case)
        except (ArithmeticError, ValueError):
            metrics = None
        if metrics is None or any(impossible_metrics(metrics)):
            found[case.id].append("its samples hold a figure that no measurement gives")
        else:
            case.metrics = metrics
    put_in_context(again)
    for stored, fresh in zip(report.cases, again.cases, strict=True):
        found[stored.id] = found[stored.id] or [
            f"{name} is stored as {_words(stored.metrics.get(name))}, "
            f"and the samples give {_words(fresh.metrics.get(name))}"
            for name in fresh.metrics | stored.metrics
            if not _agree(stored.metrics.get(name), fresh.metrics.get(name))
        ]
    return {case_id: faults for case_id, faults in found.items() if faults}


def _spans_time(times: list[float], tokens: int) -> bool:
    return len(times) == tokens > 0 and times[0] > 0 and (tokens == 1 or times[-1] > times[0])


def _agree(stored: Metric | None, fresh: Metric | None) -> bool:
    if not (isinstance(stored, Measured) and isinstance(fresh, Measured)):
        return not (isinstance(stored, Measured) or isinstance(fresh, Measured))
    old, new = ((each.value, *(each.ci95 or ())) for each in (stored, fresh))
    labels = [each.model_dump(include={"n", "cache", "ceiling", "against"}) for each in (stored, fresh)]
    close = len(old) == len(new) and all(math.isclose(a, b, rel_tol=_TOLERANCE) for a, b in zip(old, new, strict=True))
    return close and labels[0] == labels[1]


def _words(metric: Metric | None) -> str:
    if not isinstance(metric, Measured):
        return "null"
    interval = f" [{metric.ci95[0]:.7g}-{metric.ci95[1]:.7g}]" if metric.ci95 else ""
    return f"{metric.value:.7g}{interval} of n = {metric.n}"

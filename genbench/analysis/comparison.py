"""Comparing reports, or the variants within one."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from genbench.analysis import differences, entries, pairing, ranking, regression
from genbench.analysis.entries import Contender
from genbench.analysis.names import short_names
from genbench.analysis.pairing import Pair
from genbench.analysis.results import Comparison, Source, Unpaired, Unranked
from genbench.report.formulas import formulas_of
from genbench.report.schema import Report
from genbench.spec.base import grouped
from genbench.spec.errors import BadInput
from genbench.spec.plan import PriceSource


def compare_reports(
    reports: Sequence[Report],
    files: Sequence[Path | None] | None = None,
    *,
    names: Sequence[str] | None = None,
    prices: Sequence[float | None] | None = None,
    price_source: PriceSource = "flag",
    max_ttft_s: float | None = None,
    max_tpot_s: float | None = None,
    regression_percent: float | None = None,
) -> Comparison:
    """The first report is the baseline. Raises BadInput if there is nothing to compare."""
    files, prices = files or [None] * len(reports), prices or [None] * len(reports)
    ceiling = entries.common_ceiling(reports)
    reports = [
        entries.restated(report, price, price_source, ceiling) for report, price in zip(reports, prices, strict=True)
    ]
    names, several = names or short_names(reports, files), len(reports) > 1
    everyone = entries.contenders(reports, names)
    works = grouped((each for each in everyone if each.case.work.input_hash), lambda each: each.work_key)
    paired = [(pairing.pairs_between if several else pairing.pairs_within)(work) for work in works]
    pairs = [pair for each in paired for pair in each]

    limits = {name: limit for name, limit in (("ttft_s", max_ttft_s), ("tpot_s", max_tpot_s)) if limit}
    if limits and everyone and not any(limits.keys() <= formulas_of(each.case.work).keys() for each in everyone):
        raise BadInput("no case has such times: --max-ttft is for text and audio, and --max-tpot for text. Drop it.")
    questions = ranking.questions(everyone, limits) if limits else []
    gate = None if regression_percent is None else regression.gate(everyone, pairs, names, regression_percent)
    lost = gate and gate.regressions
    if several and not (lost or any(len(_reports_of(group)) > 1 for group in (*works, *questions))):
        raise BadInput(
            f"the reports have no work in common. {differences.differing_work(reports)}. "
            "Run the same suite on each machine, or use `genbench replay`."
        )
    unpriced = [str(files[at] or names[at]) for at, report in enumerate(reports) if not report.environment.price]
    if limits and several and unpriced:
        raise BadInput(
            f"the cheapest cannot be found without a price for {', '.join(unpriced)}. "
            "Add --price-per-hour, once for each report in their order, or as REPORT=USD."
        )
    if regression_percent is not None and not several:
        raise BadInput("--fail-on-regression needs two reports or more. Name the baseline first.")
    return Comparison(
        comparisons=[row for pair in pairs for row in pairing.rows_of(pair)],
        reports=[
            Source(name=name, file=file.name if file else None, status=report.status, environment=report.environment)
            for name, file, report in zip(names, files, reports, strict=True)
        ],
        rankings=[each for work in works for each in ranking.rankings(work, names)],
        overall=[each for work in works for each in ranking.overall(work, names)],
        unranked=[
            Unranked(**dict(each.side), title=each.title, status=each.case.status, reason=each.case.reason)
            for each in everyone
            if not each.is_valid
        ],
        unpaired=list(_unpaired(works, paired)) if several else [],
        differences=differences.differences(reports),
        ceiling=ceiling,
        max_ttft_s=max_ttft_s,
        max_tpot_s=max_tpot_s,
        choices=[ranking.cheapest_within(question, limits, names) for question in questions],
        gate=gate,
    )


def _reports_of(contenders: Sequence[Contender]) -> list[int]:
    return sorted({each.index for each in contenders})


def _unpaired(works: list[list[Contender]], paired: list[list[Pair]]) -> Iterator[Unpaired]:
    for work, pairs in zip(works, paired, strict=True):
        holders, valid = _reports_of(work), _reports_of([each for each in work if each.is_valid])
        if len(holders) == 1:
            reason = f"only in {work[0].name}"
        elif pairs:
            continue
        elif len(valid) > 1:
            reason = "quantized in one report and not in the other, and those do not pair"
        else:
            reason = "valid in one report only" if valid else "valid in no report"
        yield Unpaired(work=work[0].case.work, title=work[0].title, reports=holders, reason=reason)

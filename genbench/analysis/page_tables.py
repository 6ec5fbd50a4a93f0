"""The page's answers and evidence, arranged for its template."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from genbench.analysis import wording
from genbench.analysis.layout import format_interval
from genbench.analysis.names import variant_label
from genbench.analysis.results import Choice, Comparison, Entry, Ranking, Row, Side, Standings
from genbench.analysis.wording import Answer
from genbench.report.columns import COLUMNS
from genbench.report.schema import Measured, MeasuredCompile
from genbench.report.yardsticks import Yardstick, yardstick_of
from genbench.spec.base import grouped

# A browser crawls under many more rows than this.
MOST_CASES_IN_EVIDENCE = 2000
# Each target counts these in its own way, so they stand beside each other within one report alone.
_OWN_FIGURES = ("peak_memory_bytes", "compile_s")


class Finding(NamedTuple):
    standings: Standings
    answers: list[Answer]


class Tally(NamedTuple):
    title: str
    total: int
    # The winning cases of each report or variant.
    wins: list[list[Entry]]
    inconclusive: int
    unopposed: int
    caveats: list[str]


class Evidence(NamedTuple):
    """Of one piece of work."""

    ranking: Ranking
    yardstick: Yardstick
    figures: list[str]
    # Each with its heading.
    ratio_metrics: dict[str, str]
    # For each pair of cases, its rows by metric.
    pairs: list[dict[str, Row]]


def figure_detail(entry: Entry | None, metric: str) -> str:
    """What stands beside a figure: its interval, and whether a compile was cold."""
    if not isinstance(found := entry and entry.metrics.get(metric), Measured):
        return ""
    ends = format_interval(*(end * COLUMNS[metric].scale for end in found.ci95)) if found.ci95 else ""
    return " ".join(filter(None, [ends, found.cache if isinstance(found, MeasuredCompile) else ""]))


def choices(comparison: Comparison) -> list[tuple[str, Choice, Entry | None]]:
    """Each with its title, and its case on the stock engine if that is another."""
    stocks = {
        (entry.report, entry.case): stock
        for ranking in comparison.rankings
        for entry, stock in ranking.with_stock()
        if stock is not entry
    }

    def stock(choice: Choice) -> Entry | None:
        return stocks.get((choice.entry.report, choice.entry.case)) if choice.entry else None

    return [(title, choice, stock(choice)) for title, choice in wording.titled_choices(comparison)]


def findings(comparison: Comparison) -> Iterator[Finding]:
    return (Finding(standings, wording.answers(standings, comparison)) for standings in comparison.by_work())


def sides(answer: Answer) -> list[tuple[Entry, Entry | None]]:
    """The first, then the second if there is one, each with its case on the stock engine."""
    found = {(entry.report, entry.case): (entry, stock) for entry, stock in answer.ranking.with_stock()}
    return [found[each.report, each.case] for each in (answer.lead.first, answer.lead.second) if each]


def tallies(found: Sequence[Finding], comparison: Comparison) -> Iterator[Tally]:
    """Over all cases. Then over the unquantized, if that is another question."""
    yield from _tallies([each for one in found for each in one.answers if not each.unquantized_only], "", comparison)
    if any(each.unquantized_only for one in found for each in one.answers):
        rankings = (ranking for ranking in comparison.rankings if not ranking.quantized)
        yield from _tallies(
            [each for one in rankings for each in wording.leads(one, comparison)], " unquantized", comparison
        )


def _tallies(answers: Sequence[Answer], scope: str, comparison: Comparison) -> Iterator[Tally]:
    """How often each report leads or, within one report, each variant."""
    several = len(comparison.reports) > 1

    def who(side: Side) -> object:
        return side.report if several else variant_label(side.variant)

    for is_speed, title in ((True, "Fastest"), (False, "Cheapest")):
        asked = [answer for answer in answers if answer.is_speed == is_speed]
        leads = [answer.lead for answer in asked]
        # Beating its own other variants is no win over another report.
        opposed = [
            each
            for each in asked
            if (second := each.lead.second) and not (several and second.report == each.lead.first.report)
        ]
        won = [each.ranking.entry_of(each.lead.first) for each in opposed if wording.has_won(each.lead)]
        caveats = Counter(text for lead in leads for text in lead.caveats)
        if opposed:
            yield Tally(
                title=title + scope,
                total=len(leads),
                wins=sorted(grouped(won, who), key=len, reverse=True),
                inconclusive=len(opposed) - len(won),
                unopposed=len(leads) - len(opposed),
                caveats=[f"{text} (in {count} of {len(leads)} answers)" for text, count in caveats.most_common()],
            )


def evidence(comparison: Comparison) -> tuple[list[Evidence], int]:
    """With the count of the pieces of work that found no room."""
    works, room = comparison.by_work(), MOST_CASES_IN_EVIDENCE
    own = _OWN_FIGURES if len(comparison.reports) == 1 else ()
    found: list[Evidence] = []
    for ranking, _, pairs in works:
        entries = ranking.entries
        room -= len(entries)
        if room < 0 and found:
            break
        yardstick = yardstick_of(ranking.work)
        names = (*yardstick.figures, yardstick.time, yardstick.energy, yardstick.cost, *own)
        ratios = {yardstick.rate: ""} | yardstick.ratios | {yardstick.cost: "cost", yardstick.energy: "energy"}
        shown = [{row.metric: row for row in rows if row.metric in ratios} for rows in pairs]
        found.append(
            Evidence(
                ranking=ranking,
                yardstick=yardstick,
                figures=[
                    name for name in names if any(isinstance(each.metrics.get(name), Measured) for each in entries)
                ],
                ratio_metrics={name: ratios[name] for name in ratios if any(name in pair for pair in shown)},
                pairs=shown,
            )
        )
    return found, len(works) - len(found)


def pair_notes(pair: dict[str, Row]) -> list[str]:
    return list(dict.fromkeys(caveat for row in pair.values() for caveat in row.caveats))

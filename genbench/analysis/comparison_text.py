"""A comparison for the terminal: the answer for each piece of work, then its evidence."""

from collections.abc import Iterator, Sequence

from genbench.analysis import wording
from genbench.analysis.layout import fitted_grids, format_regret, grid, joined
from genbench.analysis.names import side_label, variant_label
from genbench.analysis.results import Comparison, Difference, Entry, Ranking, Row
from genbench.report.yardsticks import yardstick_of

_LONGEST_VALUE = 44


def comparison_text(comparison: Comparison, width: int | None = None) -> str:
    lines = [f"{source.name}: {wording.source_words(source, comparison)}" for source in comparison.reports]
    lines += _choices(comparison)
    for standings in comparison.by_work():
        lines += ["", f"== {standings.everyone.title}"]
        for answer in wording.answers(standings, comparison):
            lines += [answer.sentence, *(f"  note: {caveat}" for caveat in answer.lead.caveats)]
        lines += [f"  note: {gap}" for gap in standings.everyone.gaps]
        lines += ["", *_entries(standings.everyone, comparison, width)[:-1]]
        lines += wording.check_notes(standings.everyone, comparison)
        for pair in standings.pairs:
            lines += ["", *_ratios(pair, comparison)]
    lines += _section("Without a ratio", [f"{each.title}: {each.reason}" for each in comparison.unpaired])
    lines += _section(
        "Not ranked",
        [f"{each.title}, on {side_label(each)}: {each.status}: {each.reason}" for each in comparison.unranked],
    )
    names = [source.name for source in comparison.reports]
    lines += _section("What differs", difference_lines(comparison.differences, names, width))
    lines += ["", wording.INTERVAL_NOTE, f"Shares are of the {comparison.ceiling} ceilings."]
    lines += wording.terms_notes(comparison)
    if gate := comparison.gate:
        listed = [*gate.regressions, *gate.undecided]
        lines += ["", wording.gate_words(gate) + (":" if listed or gate.unmatched else ".")]
        lines += [f"  {each.title}, on {side_label(each.candidate)}: {each.reason}" for each in listed]
        lines += [f"  {each}" for each in gate.unmatched]
    return joined(lines)


def difference_lines(differences: Sequence[Difference], names: Sequence[str], width: int | None) -> list[str]:
    def cell(value: str | None) -> str:
        # Both ends, since a revision may differ in its "-dirty" alone.
        return "-" if value is None else value if len(value) <= _LONGEST_VALUE else f"{value[:26]}...{value[-15:]}"

    rows = [[each.field, *map(cell, each.values)] for each in differences]
    return fitted_grids(["", *names], rows, 1, width)[:-1] if rows else []


def _section(title: str, lines: list[str]) -> list[str]:
    return ["", f"== {title}", *lines] if lines else []


def _choices(comparison: Comparison) -> list[str]:
    lines = []
    for title, choice in wording.titled_choices(comparison):
        lines += [f"{title}:", f"  {wording.choice_words(choice, comparison)}"]
        lines += [f"  note: {note}" for note in choice.notes]
    return _section(wording.limits_words(comparison), lines)


def _entries(ranking: Ranking, comparison: Comparison, width: int | None) -> list[str]:
    entries, several = ranking.entries, len(comparison.reports) > 1
    yardstick = yardstick_of(ranking.work)
    rate, names = yardstick.rate, (*yardstick.figures, yardstick.energy, yardstick.cost)
    figures = [name for name in names if any(wording.figure_words(entry, name) != "-" for entry in entries)]
    quantized, billed = any(entry.is_quantized for entry in entries), any(entry.billed for entry in entries)

    def cells(entry: Entry, stock: Entry | None) -> Iterator[str]:
        yield from [entry.name] * several
        yield variant_label(entry.variant)
        yield wording.figure_words(entry, rate)
        yield from [format_regret(entry.quality.regret_nats)] * quantized
        yield wording.figure_words(stock, rate)
        yield from (wording.figure_words(entry, name) for name in figures)
        yield from [wording.billed_words(entry)] * billed
        yield f"{entry.devices.used}/{entry.devices.paid_for} {entry.devices.unit}"
        yield wording.verdict_words(entry)

    labels = ["report"] * several + ["variant"]
    headings = [*labels, yardstick.heading(rate), *["regret\nnats"] * quantized, "on stock\nengine"]
    headings += [*map(yardstick.heading, figures), *["cost\nis for"] * billed, "devices\nused", "output\ncheck"]
    rows = [list(cells(*each)) for each in ranking.with_stock()]
    return fitted_grids(headings, rows, len(labels), width)


def _ratios(rows: list[Row], comparison: Comparison) -> list[str]:
    first, yardstick = rows[0], yardstick_of(rows[0].work)
    # The other timed metrics are these turned over. --json has them all.
    shown = [row for row in rows if row.metric in (*yardstick.ratios, yardstick.cost, yardstick.energy)]
    with_stock = any(row.stock for row in shown)

    def cells(row: Row) -> list[str]:
        stock = f"{wording.ratio_words(row.stock)} {row.stock.verdict}" if row.stock else "-"
        return [row.metric, wording.ratio_words(row), row.verdict, *[stock] * with_stock]

    headings = ["metric", "ratio", "verdict", *["on the stock engines"] * with_stock]
    sides = " over ".join(wording.side_words(side, comparison) for side in (first.candidate, first.baseline))
    caveats = dict.fromkeys(caveat for row in shown for caveat in row.caveats)
    return [
        sides + ("" if first.pairing == "within one report" else f"; {first.pairing}"),
        *(f"  {line}" for line in grid(headings, [cells(row) for row in shown], len(headings))),
        *(f"  note: {caveat}" for caveat in caveats),
    ]

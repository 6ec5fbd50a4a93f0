"""Which cases go into each chart. Whatever is left out is named in a note."""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from genbench.analysis import wording
from genbench.analysis.chart_data import COLOURS, SHAPES, Axis, Chart, Panel, Point, Reading, Series
from genbench.analysis.chart_kinds import BATCH, LABELS, REGRET, SETTINGS, Kind, kinds, limits
from genbench.analysis.layout import listed
from genbench.analysis.names import variant_label
from genbench.analysis.results import Comparison, Entry, Ranking
from genbench.report.columns import COLUMNS
from genbench.report.schema import Measured, Unknown
from genbench.report.yardsticks import AUDIO, TEXT, TRAIN, yardstick_of
from genbench.spec.base import grouped, plural

MOST_PANELS = 8
MOST_SERIES = len(SHAPES)
_LEAST_TOPS = {REGRET: 0.02}


class _Case(NamedTuple):
    ranking: Ranking
    entry: Entry
    setup: tuple[Hashable, ...]

    def reading(self, name: str) -> Reading | None:
        if name in SETTINGS:
            return Reading(getattr(self.ranking.work, name))
        if name == REGRET:
            return None if (regret := self.entry.quality.regret_nats) is None else Reading(regret)
        if not isinstance(found := self.entry.metrics.get(name), Measured):
            return None
        scale = COLUMNS[name].scale
        return Reading(found.value * scale, found.ci95 and (found.ci95[0] * scale, found.ci95[1] * scale))

    @property
    def rate(self) -> float:
        return _known(self, yardstick_of(self.ranking.work).rate).value

    def why_none(self, name: str) -> str:
        found = self.entry.quality if name == REGRET else self.entry.metrics.get(name, Unknown(reason=""))
        return (getattr(found, "reason", None) or "the report has no such figure").rstrip(".")


def report_colours(comparison: Comparison) -> dict[int, str]:
    """Where there are too few colours, the baseline gets one, then those that lead most often, then the next best."""
    leads: Counter[int] = Counter()
    nearness: dict[int, float] = dict.fromkeys(range(len(comparison.reports)), 0)
    for ranking in (*comparison.rankings, *comparison.overall):
        leads.update(lead.first.report for lead in (ranking.fastest, ranking.cheapest) if lead)
        for place, report in enumerate(dict.fromkeys(entry.report for entry in ranking.entries), 1):
            nearness[report] += 1 / place
    chosen = sorted(nearness, key=lambda report: (report != 0, -leads[report], -nearness[report]))[: len(COLOURS)]
    return dict(zip(sorted(chosen), COLOURS, strict=False))


def charts(comparison: Comparison, colours: dict[int, str]) -> list[Chart]:
    """Of the reports that have a colour."""
    if not comparison.rankings:
        return []
    plotter = _Plotter(comparison, colours)
    return [plotter.chart(kind) for kind in kinds(comparison)]


class _Plotter:
    def __init__(self, comparison: Comparison, colours: dict[int, str]) -> None:
        self._comparison, self._colours = comparison, colours
        self._cases = [
            _Case(ranking, entry, (entry.report, *vars(entry.variant).values()))
            for ranking in sorted(comparison.rankings, key=lambda ranking: bool(ranking.quantized))
            for entry in ranking.entries
            if entry.report in colours
        ]
        self._usual_shapes = {
            setup: at
            for report in grouped(self._cases, lambda case: case.entry.report)
            for at, setup in enumerate(dict.fromkeys(case.setup for case in report))
        }

    def chart(self, kind: Kind) -> Chart:
        def title(case: _Case) -> str:
            return kind.panel_title(case.ranking)

        drawn, lacking = [], []
        for case in (each for each in self._cases if each.ranking.work.workload == kind.workload):
            if absent := next((name for name in (kind.y, kind.x) if case.reading(name) is None), None):
                lacking.append((case.why_none(absent), case.entry.name))
            else:
                drawn.append(case)
        groups = grouped(drawn, title)
        notes = list(self._lacks(lacking, "Left out" if drawn else "No figure"))
        if not drawn and kind.remedy:
            notes = [" ".join([*notes, kind.remedy])]
        if rest := groups[MOST_PANELS:]:
            titles = listed([title(group[0]) for group in rest], "; ")
            notes.append(f"Left out, past the first {MOST_PANELS}: {plural(len(rest), 'panel')} ({titles}).")
        panels = [self._panel(kind, group) for group in groups[:MOST_PANELS]]
        if panels and kind.wants_a_curve and all(panel.as_bars for panel in panels):
            notes.append(f"For a curve, run with {SETTINGS[kind.x]}.")
        return Chart(kind.key, kind.title, kind.caption, panels, notes)

    def _lacks(self, lacking: Sequence[tuple[str, str]], opening: str) -> Iterator[str]:
        for group in grouped(lacking, lambda each: each[0]):
            names = listed(list(dict.fromkeys(name for _, name in group)))
            whose = f" of {names}" if len(self._comparison.reports) > 1 else ""
            yield f"{opening} for {plural(len(group), 'case')}{whose}: {group[0][0]}."

    def _axis(self, name: str) -> Axis:
        limit = limits(self._comparison).get(name)
        label = LABELS[name].format(ceiling=self._comparison.ceiling)
        return Axis(label, name in SETTINGS, limit and limit * COLUMNS[name].scale, _LEAST_TOPS.get(name, 0))

    def _panel(self, kind: Kind, cases: list[_Case]) -> Panel:
        x, y = self._axis(kind.x), self._axis(kind.y)
        as_bars = x.is_setting and len({case.reading(kind.x) for case in cases}) == 1
        one_work = len({case.ranking.title for case in cases}) == 1
        batches = {case.ranking.work.batch_size for case in cases}
        title = cases[0].ranking.title if one_work else kind.panel_title(cases[0].ranking)
        if not one_work and len(batches) == 1 and kind.x not in SETTINGS.keys() - {BATCH}:
            title += f", batch {cases[0].ranking.work.batch_size}"
        groups = [[case] for case in cases] if as_bars else grouped(cases, lambda case: case.setup)
        kept, rest = _foremost(groups)
        panel = Panel(title, x, y, [], as_bars)
        taken: set[tuple[int, int]] = set()
        for group in kept:
            entry, usual = group[0].entry, self._usual_shapes[group[0].setup]
            tried = ((usual + step) % len(SHAPES) for step in range(len(SHAPES)))
            shape = next(each for each in tried if (entry.report, each) not in taken)
            taken.add((entry.report, shape))
            labelled = not x.is_setting and len(batches) > 1
            strands = _strands(group, kind.x) if x.is_setting else [[case] for case in group]
            series = Series(
                report=entry.report,
                name=variant_label(entry.variant) + (f": {group[0].ranking.title}" if as_bars and not one_work else ""),
                colour=self._colours[entry.report],
                shape=SHAPES[shape],
                is_stock=entry.variant.engine == yardstick_of(group[0].ranking.work).stock_engines[0],
                strands=[[_point(case, kind, labelled) for case in strand] for strand in strands],
                terms=_terms(kind, [case.entry for case in group]),
                caveats=_caveats(group),
            )
            panel.series.append(series)
        if any(point.label for point in panel.points):
            panel.notes.append("A point's number is its batch size.")
        if x.is_setting and any(len(series.strands) > 1 for series in panel.series):
            panel.notes.append("Cases of one size that differ in new tokens or in input are not joined.")
        if rest:
            names = listed([f"{group[0].entry.name} ({variant_label(group[0].entry.variant)})" for group in rest], "; ")
            panel.notes.append(f"Left out, past {MOST_SERIES} series: {names}.")
        references = sorted({case.entry.quality.reference or "unknown" for case in cases}) if kind.y == REGRET else []
        if len(references) > 1:
            panel.notes.append(f"The references differ: {listed(references)}.")
        return panel


def _foremost(groups: list[list[_Case]]) -> tuple[list[list[_Case]], list[list[_Case]]]:
    """Those to draw and the rest. By turns: each report's fastest, its fastest unquantized, their stock engines."""
    turns: list[tuple[int, list[_Case]]] = []
    for report in grouped(groups, lambda group: group[0].entry.report):
        fastest, *others = sorted(report, key=lambda group: -max(case.rate for case in group))
        plain = next((group for group in (fastest, *others) if not group[0].entry.is_quantized), fastest)
        stocks = fastest[0].entry.stock, plain[0].entry.stock
        others.sort(key=lambda group: (group is not plain, group[0].entry.case not in stocks))
        turns += enumerate([fastest, *others])
    ordered = [group for _, group in sorted(turns, key=lambda turn: turn[0])]
    kept = sorted(ordered[:MOST_SERIES], key=lambda group: (group[0].entry.report, -max(case.rate for case in group)))
    return kept, ordered[MOST_SERIES:]


def _strands(cases: list[_Case], x: str) -> list[list[_Case]]:
    """Two cases at one x differ in something else. Then only like counts of new tokens join, or none at all."""

    def is_line(strand: list[_Case]) -> bool:
        return len({case.reading(x) for case in strand}) == len(strand)

    cases = sorted(cases, key=lambda case: _known(case, x).value)
    parts = [cases] if is_line(cases) else grouped(cases, lambda case: case.ranking.work.steps)
    return [strand for part in parts for strand in ([part] if is_line(part) else [[case] for case in part])]


def _terms(kind: Kind, entries: list[Entry]) -> str:
    """What a reader must weigh the figures against: what quantizing cost, and what a cost is for."""
    is_cost = kind.y in (TEXT.cost, AUDIO.cost, TRAIN.cost)
    billed = [f"for {entries[0].billed}"] if is_cost and entries[0].billed else []
    return ", ".join(filter(None, [*billed, "" if kind.y == REGRET else wording.regret_words(entries)]))


def _caveats(cases: list[_Case]) -> list[str]:
    counts = Counter(caveat for case in cases for caveat in case.entry.caveats)
    return [
        text if count == len(cases) else f"{text} (at {count} of {len(cases)} points)" for text, count in counts.items()
    ]


def _point(case: _Case, kind: Kind, labelled: bool) -> Point:
    return Point(_known(case, kind.x), _known(case, kind.y), str(case.ranking.work.batch_size) if labelled else "")


def _known(case: _Case, name: str) -> Reading:
    reading = case.reading(name)
    assert reading is not None
    return reading

"""A comparison as one self-contained page: the answer, then charts, then the evidence."""

from collections.abc import Sequence

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from genbench.analysis import page_tables, wording
from genbench.analysis.chart_data import NO_COLOUR, Chart
from genbench.analysis.charts import charts, report_colours
from genbench.analysis.drawing import draw
from genbench.analysis.layout import format_figure, format_regret, listed
from genbench.analysis.names import variant_label
from genbench.analysis.results import Comparison
from genbench.report.codec import collector_paused
from genbench.report.yardsticks import yardstick_of
from genbench.spec.base import grouped, plural, printable


def comparison_page(comparison: Comparison, summary: Sequence[str] = ()) -> str:
    """`summary` holds lines of plain text, for the page of one report."""
    templates = Environment(
        loader=PackageLoader("genbench.analysis"),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=_shown,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    with collector_paused():
        colours, several = report_colours(comparison), len(comparison.reports) > 1
        findings = list(page_tables.findings(comparison))
        evidence, works_left_out = page_tables.evidence(comparison)
        drawn = charts(comparison, colours)
        templates.globals.update(
            comparison=comparison,
            several=several,
            colours=[colours.get(at, NO_COLOUR) for at in range(len(comparison.reports))],
            wording=wording,
            variant_label=variant_label,
            tables=page_tables,
            yardstick_of=yardstick_of,
            figure=format_figure,
            plural=plural,
            listed=listed,
            draw=draw,
            bar_scales=_bar_scales(drawn),
            format_regret=format_regret,
        )
        return templates.get_template("page.html").render(
            summary=summary,
            findings=findings,
            tallies=list(page_tables.tallies(findings, comparison)),
            charts=drawn,
            uncharted=[source.name for at, source in enumerate(comparison.reports) if at not in colours],
            evidence=evidence,
            works_left_out=works_left_out,
        )


def _shown(value: object) -> object:
    """A control character in a name could turn the figures after it back to front."""
    return printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value


def _bar_scales(drawn: Sequence[Chart]) -> dict[str, float]:
    """The figure at which a bar is full, by its unit, for the whole page. A very wide interval is cut there."""
    scales = {}
    for panels in grouped(
        (each for chart in drawn for each in chart.panels if each.as_bars), lambda each: each.y.label
    ):
        label, readings = panels[0].y.label, [point.y for panel in panels for point in panel.points]
        longest = min(max(each.ends[1] for each in readings), 1.5 * max(each.value for each in readings))
        scales[label] = max(longest, 100) if label.startswith("%") else longest
    return scales

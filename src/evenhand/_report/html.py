"""A result as one HTML file with no script and no request.

Plots are SVG strips inside the lines of real tables, so that long names wrap, type keeps its
size on a phone, and a long plot breaks across printed pages.
"""

from collections.abc import Sequence
from functools import cache

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from evenhand._report import outline
from evenhand._report.blocks import Axis, Section, Table
from evenhand._report.reproduction import format_reproduction
from evenhand._report.view import View, get_metric, list_base_metrics
from evenhand._report.words import escape_controls
from evenhand._results.document import ResultDocument


def render_report(result: ResultDocument) -> str:
    """Return the full report as an HTML document."""
    view = View(result)
    overall = [row.metric for row in view.model_comparisons if row.is_level and not row.group]
    left_out = {name: f"left out: {text}" for name, text in view.run["columns_left_out"].items()}
    return _render_template(
        "report.html.j2",
        view,
        outline.list_sections(view),
        title=outline.get_title(view),
        glossary={name: get_metric(name) for name in list_base_metrics(view.metrics + overall)},
        reproduction=format_reproduction(view.run),
        provenance=_list_provenance(view),
        columns=(view.run["columns"] | left_out).items(),
    )


def render_notebook(result: ResultDocument) -> str:
    """Return the findings and the main plots as an HTML fragment with scoped styles."""
    view = View(result)
    return _render_template("notebook.html.j2", view, outline.list_summary_sections(view)[0])


def _render_template(name: str, view: View, sections: list[Section], **context: object) -> str:
    template = _get_environment().get_template(name)
    return template.render(
        context,
        view=view,
        legend=view.about.get("legend"),
        header_facts=outline.list_header_facts(view),
        findings=outline.list_findings(view),
        caveats=list(outline.list_caveats(view)),
        sections=sections,
    )


def _list_provenance(view: View) -> outline.Facts:
    run = view.run
    facts = [
        ("Software", f"Evenhand {run.get('version', '')}"),
        ("Study", (study := run.get("study")) and f"{study['name']}, SHA-256 {study['sha256']}"),
        ("Input", view.input_name),
        ("SHA-256", run["input"].get("sha256")),
        ("Rows read", f"{run.get('rows_read', 0):,}"),
        *(("Rows left out", f"{n:,}: {reason}") for reason, n in run["rows_dropped"].items()),
        ("Rows used", f"{run.get('rows_used', 0):,}"),
        ("Features", ", ".join(run["features"])),
        ("Confidence", view.confidence),
        ("Seed", str(run.get("seed", ""))),
    ]
    return [(label, text) for label, text in facts if text]


@cache
def _get_environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("evenhand._report"),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=_escape_expression,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "position": _get_position,
        "css": _escape_css,
        "tracks": _format_grid_tracks,
        "classes": _format_table_classes,
        "points": _format_points,
    }
    return environment


def _escape_expression(value: object) -> object:
    is_plain_text = isinstance(value, str) and not isinstance(value, Markup)
    return escape_controls(str(value)) if is_plain_text else value


def _escape_css(text: str) -> str:
    return "".join(f"\\{ord(character):06x}" for character in escape_controls(text))


def _get_position(value: float, axis: Axis, start: float = 0, end: float = 100) -> float:
    """Return the coordinate of `value` on an `axis` that is drawn from `start` to `end`."""
    return round(start + (end - start) * (value - axis.low) / (axis.high - axis.low), 2)


def _format_points(xs: Sequence[float], ys: Sequence[float]) -> str:
    return " ".join(f"{x},{y}" for x, y in zip(xs, ys, strict=True))


def _format_table_classes(table: Table) -> str:
    """Return the CSS classes that divide the width of `table` among label, plot and cells."""
    label_length = max(len(line.label) for line in table.lines)
    classes = {
        "plotted": table.scale is not None,
        "crowded": table.is_crowded,
        "wordy": label_length > 40,
        "terse": label_length <= 28 and len(table.columns) <= 3,
    }
    return " ".join(name for name, applies in classes.items() if applies)


def _format_grid_tracks(table: Table) -> str:
    """Return CSS grid tracks for a narrow screen, each as wide as its longest entry."""
    # Headers are in smaller type.
    widths = (max(len(header) * 0.75, *map(len, cells)) for header, *cells in table.column_texts)
    return " ".join(f"{width + 1.5}fr" for width in widths)

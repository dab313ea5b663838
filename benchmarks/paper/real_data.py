"""Table 1 and Figure 5 of "Targeted Learning for Data Fairness"."""

from matplotlib.figure import Figure

import evenhand as eh
from benchmarks.pages import fill, save_figure, table
from benchmarks.speed.timing import ADULT, LAW, get_data_path
from evenhand._results.document import Row

_DATA_SETS = {
    "Adult": ("adult.csv", ADULT | {"reference": "Female"}),
    "Law": ("law_school.csv", LAW | {"reference": "Non-White"}),
}
_TABLE_1 = {
    "parity": ("0.17 (0.16, 0.18)", "0.19 (0.14, 0.25)"),
    "prob_parity": ("0.18 (0.17, 0.19)", "0.19 (0.14, 0.24)"),
    "opportunity": ("0.11 (-0.13, 0.36)", "0.10 (0.02, 0.17)"),
    "prob_opportunity": ("0.08 (0.03, 0.14)", "0.12 (0.06, 0.18)"),
    "cmi": ("-0.00 (-0.00, -0.00)", "-0.00 (-0.00, -0.00)"),
}


def main() -> None:
    figure, table_rows = Figure((14, 7), layout="constrained"), []
    panels = figure.subplots(len(_DATA_SETS), len(_TABLE_1), sharey="row")
    for index, (name, (file, roles)) in enumerate(_DATA_SETS.items()):
        default_rows = eh.audit(get_data_path(file), **roles, explain=True).rows
        split_rows = eh.audit(get_data_path(file), **roles, split=0.6).rows
        for axes, (metric, published) in zip(panels[index], _TABLE_1.items(), strict=True):
            total, *contributions = (row for row in default_rows if row.metric == metric)
            [held_out] = (row for row in split_rows if row.metric == metric)
            table_rows.append(
                (name, f"`{metric}`", published[index], _format_cell(held_out), _format_cell(total))
            )
            half_widths = [
                0 if row.high is None else row.high - row.estimate for row in contributions
            ]
            axes.barh(
                [row.feature for row in contributions],
                [row.estimate for row in contributions],
                xerr=half_widths,
            )
            axes.axvline(0, color="black", linewidth=0.8)
            axes.set_title(f"{name}: {metric}")
            axes.locator_params("x", nbins=4)
    header = ("Data", "Metric", "Published", "Evenhand, `split=0.6`", "Evenhand, default")
    fill("paper-targeted.md", "table 1", table(header, table_rows))
    save_figure(figure, "targeted-5")


def _format_cell(row: Row) -> str:
    if row.metric == "cmi":
        return f"{row.estimate:.4f} ({row.low:.4f}, {row.high:.4f}), p = {row.p_value:.1g}"
    return f"{row.estimate:.3f} ({row.low:.3f}, {row.high:.3f})"

"""The checks common to all suites, and the tables and figure of docs/coverage.md."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import polars as pl
from matplotlib.figure import Figure

from benchmarks.coverage.cells import import_suite
from benchmarks.coverage.checks import (
    Check,
    check_proportion,
    check_width,
    compute_pooled_mean,
    count_draws,
    coverage,
    format_cell,
    is_null_cmi,
    metric,
    select_worst,
)
from benchmarks.pages import fill, heat_map, save_figure, table

Suites = Mapping[str, pl.DataFrame]


def build_tables(suites: Suites) -> tuple[dict[str, str], bool]:
    """Return the page's tables by name, and whether all checks pass within Monte Carlo error."""
    overview, regression, checks = [], [], []
    for label, suite, cells in _split_held_out(suites):
        intervals = cells.filter(coverage.is_not_null())
        if not intervals.is_empty():
            lowest, general = _run_general_checks(suite, intervals)
            overview.append(_build_overview_row(label, intervals, lowest, general))
            checks += [(label, check) for check in general if check.is_missed]
            regression += _build_regression_rows(label, intervals)
        if run_checks := getattr(import_suite(suite), "run_checks", None):
            checks += [(label, check) for check in run_checks(cells)]
    for suite, cells in suites.items():
        if getattr(import_suite(suite), "CHECKS_ALL_CELLS", False):
            checks += [(f"{suite}, all", check) for check in import_suite(suite).run_checks(cells)]
    headers = {
        "overview": ("Suite", "Cells", "Replications", "Mean coverage", "Lowest cell", "Bars"),
        "checks": ("Suite", "Check", "Measured", "Replications", "Bar", "Verdict"),
        "regression": (
            "Suite",
            "Metric",
            "Replications",
            "Coverage",
            "The regression's",
            "Error ÷ its",
            "Width ÷ its",
        ),
    }
    table_rows = overview, [(label, *check.table_row) for label, check in checks], regression
    blocks = {
        name: table(header, rows)
        for (name, header), rows in zip(headers.items(), table_rows, strict=True)
    }
    return blocks, not any(check.is_missed for _, check in checks)


def write_report(suites: Suites) -> bool:
    """Update docs/coverage.md, and return whether all checks pass."""
    blocks, passed = build_tables(suites)
    for name, text in blocks.items():
        fill("coverage.md", name, text)
    save_figure(_plot_coverage(suites["data"].filter(coverage.is_not_null())), "coverage")
    return passed


def _split_held_out(suites: Suites) -> Iterator[tuple[str, str, pl.DataFrame]]:
    for suite, cells in suites.items():
        for (held_aside,), subset in cells.group_by("held_aside", maintain_order=True):
            yield suite + ", held aside" * held_aside, suite, subset


def _run_general_checks(suite: str, cells: pl.DataFrame) -> tuple[Check, list[Check]]:
    """Return the check of the lowest cell, and all checks that do not depend on the suite."""
    cell_checks = [
        check_proportion(format_cell(cell), cell["coverage"], cell["replications"], at_least=0.9)
        for cell in cells.iter_rows(named=True)
    ]
    lowest = select_worst(cell_checks)
    checks = [lowest]
    if (failure_count := sum(check.is_missed for check in cell_checks)) > 1:
        checks = [
            replace(
                lowest,
                description=f"{failure_count} cells cover too little; lowest {lowest.description}",
            )
        ]
    if getattr(import_suite(suite), "IS_SHARP", False):
        for (name,), metric_cells in cells.filter(~is_null_cmi).group_by(
            "metric", maintain_order=True
        ):
            mean = compute_pooled_mean(metric_cells, coverage)
            description = f"`{name}`: mean coverage"
            checks += [
                Check(description, mean, count_draws(metric_cells), at_least=0.93, at_most=0.98),
                *check_width(name, metric_cells),
            ]
    return lowest, checks


def _build_overview_row(
    label: str, cells: pl.DataFrame, lowest: Check, checks: list[Check]
) -> tuple:
    counts = cells["replications"] + cells["declined"]
    replications = " to ".join(f"{count:,}" for count in sorted({counts.min(), counts.max()}))
    failure_count = sum(check.is_missed for check in checks)
    marginal = [check for check in checks if check.excess > 1e-12 and not check.is_missed]
    verdicts = [f"**{failure_count} missed**"] * bool(failure_count)
    if len(marginal) == 1 and marginal[0] is not lowest:
        description, value, *_ = marginal[0].table_row
        verdicts.append(f"{description} is {value}, a miss within simulation error")
    elif marginal:
        verdicts.append(f"{len(marginal)} missed within simulation error")
    cell = f"{lowest.value:.1%} of {lowest.replications:,} ({lowest.description})"
    mean = f"{compute_pooled_mean(cells, coverage):.1%}"
    return label, len(cells), replications, mean, cell, "; ".join(verdicts) or "met"


def _build_regression_rows(label: str, cells: pl.DataFrame) -> list[tuple]:
    compared = cells.filter(pl.col("rival_coverage").is_not_null())
    format_specs = {
        "coverage": ".1%",
        "rival_coverage": ".1%",
        "error_ratio": ".2f",
        "width_ratio": ".2f",
    }
    return [
        (
            label,
            f"`{name}`",
            f"{count_draws(metric_cells):,}",
            *(
                format(compute_pooled_mean(metric_cells, pl.col(column)), format_spec)
                for column, format_spec in format_specs.items()
            ),
        )
        for (name,), metric_cells in compared.group_by("metric", maintain_order=True)
    ]


def _plot_coverage(cells: pl.DataFrame) -> Figure:
    cells = cells.filter(~metric.str.ends_with("_percent")).with_columns(
        cell=pl.format("{}, {}", "setting", "n"),
        percent=100 * coverage,
        relative_bias=pl.col("bias") / pl.col("spread"),
    )
    panels = [
        ("percent", "Coverage, %", (80, 110), ".0f"),
        ("relative_bias", "Bias ÷ spread", (-2, 2), ".1f"),
        ("se_over_spread", "Standard error ÷ spread", (0, 2), ".1f"),
    ]
    figure = Figure((13, 13), layout="constrained")
    for axes, (column, title, limits, format_spec) in zip(
        figure.subplots(1, 3, sharey=True), panels, strict=True
    ):
        wide = cells.pivot("metric", index="cell", values=column, aggregate_function="mean")
        heat_map(axes, wide, limits, format_spec)
        axes.set_title(title)
    return figure

"""Trials and checks of the adjusted gap against the regression gap, which several suites share."""

from dataclasses import replace

import polars as pl

import evenhand as eh
from benchmarks.coverage.cells import Trial, get_subject
from benchmarks.coverage.checks import (
    Check,
    check_proportion,
    compute_pooled_mean,
    count_draws,
    format_cell,
    metric,
    select_worst,
)
from evenhand._results.document import Row
from evenhand.simulate._settings import Truth

_BASELINES = {"adjusted_gap": "regression_gap", "adjusted_gap_percent": "regression_gap_percent"}
_METRICS = (
    *(
        "explained_gap",
        "explained_gap_percent",
        "prob_parity",
        "unexplained_gap",
        "adjusted_odds_ratio",
    ),
    *("cmi", "parity", "prob_opportunity", "opportunity", *_BASELINES),
)
_NULL_VALUES = {"adjusted_gap": 0.0, "adjusted_gap_percent": 0.0, "adjusted_odds_ratio": 1.0}
_RESEEDED_ROWS = 150


def run_trials(
    table: pl.DataFrame, options: dict, truth: Truth, seed: int, true_model: str | None = None
) -> list[Trial]:
    """Return the trials of a default audit. A metric that the result lacks counts as declined.

    `true_model` names the adjusted gap for which the regression is correctly specified.
    """
    rows = _audit_rows(table, options, seed)
    explained = {
        (f"explained_gap{form}", group): gap - truth[f"adjusted_gap{form}", group]
        for form in ("", "_percent")
        for (name, group), gap in truth.items()
        if name == f"raw_gap{form}" and (f"adjusted_gap{form}", group) in truth
    }

    def get_row(name: str, label: str) -> Row:
        return rows.get((name, label), Row(name, (label,)))

    trials = []
    for (name, label), value in (truth | explained).items():
        if name in _METRICS:
            baseline = get_row(_BASELINES[name], label) if name in _BASELINES else None
            trials.append(Trial(get_row(name, label), round(value, 9), baseline))
        if name == true_model:
            trials.append(Trial(get_row(_BASELINES[name], label), round(value, 9)))
    if len(table) <= _RESEEDED_ROWS:
        reseeded_rows = _audit_rows(table, options | {"metrics": "adjusted_gap"}, seed + 1)
        for key, other in reseeded_rows.items():
            if other.estimate is not None and rows[key].se:
                shift = (other.estimate - rows[key].estimate) / rows[key].se
                trials.append(Trial(Row("seed_shift", (key[1],), estimate=shift), 0.0))
    return trials


def _audit_rows(table: pl.DataFrame, options: dict, seed: int) -> dict[tuple[str, str], Row]:
    rows = eh.audit(table, **options, seed=seed, jobs=1).rows
    return {(row.metric, get_subject(row)): row for row in rows}


def run_checks(cells: pl.DataFrame) -> list[Check]:
    checks = []
    no_gap = metric.replace_strict(_NULL_VALUES, default=None)
    nulls = cells.filter(pl.col("truth") == no_gap, pl.col("coverage").is_not_null())
    if not nulls.is_empty():
        rates = [
            check_proportion(
                f"False findings of `{name}`",
                1 - compute_pooled_mean(metric_cells, pl.col("coverage")),
                count_draws(metric_cells),
                at_most=0.07,
            )
            for (name,), metric_cells in nulls.group_by("metric", maintain_order=True)
        ]
        checks.append(select_worst(rates))
    gaps = cells.filter(metric.is_in([*_BASELINES, "explained_gap"]))
    declined, estimated = gaps["declined"].sum(), gaps["replications"].sum()
    checks.append(
        Check("Gaps declined", declined / (declined + estimated), count_draws(gaps), at_most=0.05)
    )
    shifts = cells.filter(metric == "seed_shift")
    if not shifts.is_empty():
        rms_shift = compute_pooled_mean(shifts, pl.col("error") ** 2) ** 0.5
        count = count_draws(shifts)
        description = f"Another seed's shift at {_RESEEDED_ROWS} rows, in standard errors"
        checks.append(
            Check(description, rms_shift, count, None, 0.25, 0.5 / (2 * count) ** 0.5, ".2f")
        )
    return checks


def compare_with_regression(
    cells: pl.DataFrame, statistic: str, bound: float, scope: str
) -> list[Check]:
    """Check the mean and worst ratio of `statistic`, "error" or "width", to the regression's."""
    from scipy.stats import t

    ratio, se = f"{statistic}_ratio", f"{statistic}_ratio_se"
    cells = cells.filter(pl.col(se).is_not_null())
    if cells.is_empty():
        return []
    description = f"{statistic.capitalize()} ÷ the regression's, {scope}"
    cell_checks = [
        Check(
            f"{description}: {format_cell(cell)}",
            cell[ratio],
            cell["replications"],
            None,
            bound,
            t.ppf(0.975, cell["replications"] - 1) * cell[se],
            ".2f",
        )
        for cell in cells.iter_rows(named=True)
    ]
    count = count_draws(cells)
    margin = (
        2 * (compute_pooled_mean(cells, pl.col(se) ** 2 * pl.col("replications")) / count) ** 0.5
    )
    mean = replace(
        cell_checks[0], description=description, value=compute_pooled_mean(cells, pl.col(ratio))
    )
    return [replace(mean, replications=count, margin=margin), select_worst(cell_checks)]

"""`cmi` on Asemota and Hooker's (2025) grid and Setting 2, against their single estimator."""

from dataclasses import replace
from functools import partial

import polars as pl

import evenhand as eh
from benchmarks.coverage.cells import Cell, Trial
from benchmarks.coverage.checks import (
    Check,
    check_null_rejections,
    count_draws,
    metric,
    setting,
)
from benchmarks.generators.information import CMI_GRID
from evenhand.simulate import SETTINGS, Setting

# Their estimator is slow, and only its mean error over the grid is needed.
_BASELINE_REPLICATIONS = 30


def replicate(setting: Setting, method: str, n: int, seed: int) -> list[Trial]:
    options = setting.options | {"metrics": "cmi", "cmi_method": method}
    if method != "odds_ratio":
        options["split"] = 0.5
    [row] = eh.audit(setting.draw(n, seed), **options, seed=seed, jobs=1).rows
    name = "cmi" if method == "odds_ratio" else f"cmi_{method}"
    return [Trial(replace(row, metric=name), setting.truth["cmi", "group"])]


CELLS = [
    cell
    for setting in (*CMI_GRID, SETTINGS["paper_2"])
    for n in (500, 2_000, 5_000)
    for cell in (
        Cell(setting.name, n, partial(replicate, setting, "odds_ratio")),
        Cell(
            f"{setting.name}_single",
            n,
            partial(replicate, setting, "single"),
            _BASELINE_REPLICATIONS,
        ),
    )
]


def run_checks(cells: pl.DataFrame) -> list[Check]:
    checks = check_null_rejections(cells)
    for cell in cells.filter(setting == "paper_2", n=5_000).iter_rows(named=True):
        description = "`cmi`: rejections in Setting 2 at 5,000 rows"
        checks.append(Check(description, cell["rejection"], cell["replications"], at_least=0.9))
    grid = cells.filter(setting.str.starts_with("cmi_grid"))
    default, single = (grid.filter(metric == name) for name in ("cmi", "cmi_single"))
    if len(default) and len(single):
        ratio = default["error"].mean() / single["error"].mean()
        description = "`cmi`: error ÷ the single estimator's, on the grid"
        checks.append(Check(description, ratio, count_draws(single), None, 0.5, format_spec=".2f"))
    return checks

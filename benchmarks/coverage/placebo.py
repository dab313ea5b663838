"""Real tables with a synthetic group: with no gap, and with a planted one."""

from dataclasses import replace
from functools import cache, partial

import polars as pl

from benchmarks.coverage import like_for_like
from benchmarks.coverage.cells import Cell, Trial
from benchmarks.generators.semisynthetic import Family, Placebo
from benchmarks.speed.timing import get_data_path

IS_SHARP = True
run_checks = like_for_like.run_checks
# The outcome, the columns that leak it or number the rows, and the size of a draw.
_TABLES = {
    "adult": (pl.col("income") == ">50K", (), 3_000),
    "boston_loans": (pl.col("reject"), ("rownames", "approve", "action"), 600),
    "compas": (pl.col("two_year_recid"), (), 900),
    "county_payroll": (pl.col("salary"), ("overtime",), 1_200),
    "credit_default": (pl.col("default payment"), (), 2_000),
    "gss_wages": (pl.col("realrinc"), (), 5_000),
    "hmda": (pl.col("deny") == "yes", ("rownames",), 1_000),
    "law_school": (pl.col("pass_bar"), (), 2_000),
    "resume": (pl.col("received_callback"), (), 2_000),
    "salaries": (pl.col("salary"), ("rownames",), 150),
}
_CATEGORICAL_COLUMNS = ("occ10", "job_ad_id")
_HELD_ASIDE = ("compas", "credit_default", "salaries")
_BINARY_REDUCTION, _PAY_REDUCTION = 0.25, 0.06


@cache
def load_placebo(name: str, family: Family) -> Placebo:
    outcome, unused, _ = _TABLES[name]
    table = pl.read_csv(get_data_path(f"{name}.csv"), infer_schema_length=None)
    features = table.drop(*outcome.meta.root_names(), *unused)
    values = table.select(outcome.cast(pl.Float64)).to_series().to_numpy()
    return Placebo.fit(features, values, family, _CATEGORICAL_COLUMNS)


def replicate(name: str, family: Family, is_planted: bool, n: int, seed: int) -> list[Trial]:
    placebo = load_placebo(name, family)
    if is_planted:
        placebo = replace(
            placebo, reduction=_BINARY_REDUCTION if placebo.is_binary else _PAY_REDUCTION
        )
    truth = placebo.compute_truth(n)
    if placebo.is_binary and not is_planted:
        truth["adjusted_odds_ratio", "B"] = 1.0
    return like_for_like.run_trials(placebo.draw(n, seed), placebo.options, truth, seed)


def _build_cell(name: str, family: Family, is_planted: bool, held_aside: bool) -> Cell:
    label = f"{name} ({family}{', planted' * is_planted})"
    replicator = partial(replicate, name, family, is_planted)
    # Two cells hold all the odds ratios that are held out.
    replications = 20 if is_planted else 300 if name in ("compas", "credit_default") else 30
    return Cell(label, _TABLES[name][2], replicator, replications, held_aside)


CELLS = [
    *(_build_cell(name, "forest", False, name in _HELD_ASIDE) for name in _TABLES),
    *(_build_cell(name, "network", True, name in _HELD_ASIDE) for name in _TABLES),
    _build_cell("gss_wages", "network", False, held_aside=True),
]

"""Payrolls with many small titles, from 150 people to 50,000."""

from functools import partial

import polars as pl

from benchmarks.coverage import like_for_like
from benchmarks.coverage.cells import Cell, Trial
from benchmarks.coverage.checks import Check, metric, setting
from evenhand.simulate import payroll

IS_SHARP = True
# By number of rows: titles, stores and replications. Curved pay is boosted, and gets a quarter.
_SIZES = {
    150: (25, 4, 400),
    1_500: (300, 20, 200),
    6_000: (900, 40, 48),
    50_000: (3_000, 200, 12),
}
_TUNING = {
    "titles": {},
    "planted": {"percent": -6},
    "crossed": {"stores": True},
    "codes": {"as_codes": True},
    "curved": {"shape": "curved"},
    "skewed": {"noise": 0.6, "percent": -6},
    "panel": {"sampling": "panel"},
    "four_groups": {"groups": 4},
}
_HELD_ASIDE = {
    "crossed_codes_planted": {"stores": True, "as_codes": True, "percent": -3},
    "curved_crossed_planted": {"shape": "curved", "stores": True, "percent": -6},
    "linear": {"shape": "linear"},
    "weighted": {"sampling": "weighted"},
}
_SETTINGS = _TUNING | _HELD_ASIDE
_LARGE_SETTINGS = ("titles", "curved", "crossed_codes_planted")


def replicate(name: str, n: int, seed: int) -> list[Trial]:
    (titles, stores, _), options = _SIZES[n], _SETTINGS[name]
    distribution = payroll(titles, **options | {"stores": stores * options.get("stores", False)})
    true_model = {None: "adjusted_gap_percent", "linear": "adjusted_gap"}.get(options.get("shape"))
    return like_for_like.run_trials(
        distribution.draw(n, seed), distribution.options, distribution.truth, seed, true_model
    )


def run_checks(cells: pl.DataFrame) -> list[Check]:
    is_curved, is_linear = setting.str.starts_with("curved"), setting == "linear"
    in_logs = metric == "adjusted_gap_percent"
    is_true_model = pl.when(is_linear).then(metric == "adjusted_gap").otherwise(in_logs)
    true_model, curved = cells.filter(~is_curved, is_true_model), cells.filter(is_curved, in_logs)
    return [
        *like_for_like.run_checks(cells),
        *like_for_like.compare_with_regression(true_model, "error", 1.2, "where that is true"),
        *like_for_like.compare_with_regression(true_model, "width", 1.2, "where that is true"),
        *like_for_like.compare_with_regression(curved, "error", 0.5, "on curved pay"),
    ]


CELLS = [
    Cell(
        name,
        n,
        partial(replicate, name),
        replications // (4 if name.startswith("curved") else 1),
        held_aside=name in _HELD_ASIDE,
    )
    for name in _SETTINGS
    for n, (_, _, replications) in _SIZES.items()
    if n < 50_000 or name in _LARGE_SETTINGS
]

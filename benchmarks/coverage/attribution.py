"""Shapley values: from every subset, and from a sample of the subsets."""

from dataclasses import replace
from functools import cache, partial

import numpy as np
import polars as pl

import evenhand as eh
from benchmarks.coverage.cells import Cell, Trial, match_truth
from benchmarks.coverage.checks import (
    Check,
    check_width,
)
from benchmarks.generators.attribution import (
    KnownGame,
    build_grid_game,
    build_independent_game,
    build_linear_game,
    build_payroll_game,
    build_step_game,
)

_FEATURES_BY_PLAYER = (0,), (1, 2), (3,)


def replicate(game: KnownGame, budget: int | None, n: int, seed: int) -> list[Trial]:
    setting = game.setting
    options = setting.options | {"explain": True, "explain_budget": budget}
    table = setting.draw(n, seed)
    features = [name for name in table.columns if name not in options.values()]
    result = eh.audit(table, **options, features=features, seed=seed, jobs=1)
    rows = [row for row in result.rows if row.group in (None, setting.groups[-1:])]
    return match_truth(replace(result, rows=rows), game.truth)


@cache
def _build_model_game(is_thresholded: bool) -> KnownGame:
    """Return a game whose outcome is a model of the features, with x2 and x3 as one player."""
    setting = build_independent_game().setting

    def predict(columns: dict) -> np.ndarray:
        score = setting.means(columns)[[0, 0]]
        return 1.0 * (score >= 0.5) if is_thresholded else score

    game = build_grid_game(
        replace(setting, means=predict, noise=lambda _, mean: mean), (120, 120, 120, 1)
    )
    return replace(
        game,
        player_count=3,
        value=lambda s: game.value(sum((_FEATURES_BY_PLAYER[j] for j in s), ())),
    )


def replicate_model(is_thresholded: bool, n: int, seed: int) -> list[Trial]:
    name = "selection_rate_gap" if is_thresholded else "mean_score_gap"
    table = _build_model_game(False).setting.draw(n, seed).rename({"outcome": "score"})
    options = {"metrics": name, "explain": True, "feature_groups": {"both": ["x2", "x3"]}}
    result = eh.audit(
        table, prediction="score", sensitive="group", reference="0", **options, seed=seed, jobs=1
    )
    shapley_values = _build_model_game(is_thresholded).truth
    players = enumerate(("x1", "both", "x4"), 1)
    truth = {
        (name, player): shapley_values["explained_gap", f"x{number}"] for number, player in players
    }
    return match_truth(result, truth | {(name, "(between like people)"): 0.0})


def _build_cells(game: KnownGame, *sizes: int, budget: int | None = None) -> list[Cell]:
    return [Cell(game.setting.name, n, partial(replicate, game, budget)) for n in sizes]


CELLS = [
    *_build_cells(build_linear_game(5), 500, 2_000),
    *_build_cells(build_linear_game(9), 10_000, budget=80),
    *_build_cells(build_independent_game(), 500, 5_000),
    *_build_cells(build_independent_game(sampling="weighted"), 2_000),
    *_build_cells(build_independent_game(sampling="clustered"), 2_000),
    *_build_cells(build_independent_game(groups=3), 2_000),
    *_build_cells(build_step_game("majority", 0.5, 2), 1_000),
    *_build_cells(build_payroll_game(300), 1_500),
    *_build_cells(build_payroll_game(3_000), 12_000),
    Cell("model_scores", 1_000, partial(replicate_model, False), 100),
    Cell("model_decisions", 1_000, partial(replicate_model, True), 100),
]


def run_checks(cells: pl.DataFrame) -> list[Check]:
    """Check the width for features with an effect. The others' estimates barely vary."""
    by_metric = cells.filter(pl.col("truth").abs() > 1e-5).group_by("metric", maintain_order=True)
    return [
        check for (name,), metric_cells in by_metric for check in check_width(name, metric_cells)
    ]

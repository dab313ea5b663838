"""Attribution of Adult, against release 0.1.0 and Asemota and Hooker's (2025) permutations."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import pandas as pd
from sklearn.calibration import CalibratedClassifierCV
from sklearn.ensemble import HistGradientBoostingClassifier

import evenhand as eh
from benchmarks.speed.previous import time_previous_release
from benchmarks.speed.tables import to_arrays
from benchmarks.speed.timing import (
    ADULT,
    Comparison,
    get_data_path,
    measure_seconds,
    scale_row_count,
    time_call,
)

_PERMUTATION_COUNT, _TIMED_STEPS = 1_000, (2, 6, 10)


def run_benchmarks() -> Iterator[Comparison]:
    table = pd.read_csv(get_data_path("adult.csv"), nrows=scale_row_count(50_000))
    eh.audit(table.head(2000), **ADULT)
    elapsed, result = time_call(partial(eh.audit, table, **ADULT, explain=True))
    make_comparison = partial(
        Comparison, "Adult, every metric", seconds=elapsed, is_correct=_satisfies_efficiency(result)
    )
    features, outcome, group = to_arrays(table, ADULT)
    steps = _PERMUTATION_COUNT * features.shape[1] / len(_TIMED_STEPS)
    yield make_comparison(
        peer=f"{_PERMUTATION_COUNT:,} orders",
        peer_seconds=measure_seconds(partial(_run_permutation_steps, features, outcome, group))
        * steps,
        target_speedup=500,
        remark=f"Scaled from {len(_TIMED_STEPS)} steps.",
    )
    for peer in time_previous_release(table, ADULT | {"explain": True}):
        yield make_comparison(**peer, target_speedup=3)


def _satisfies_efficiency(result: eh.Result) -> bool:
    """Return whether each metric's contributions sum to its total minus its baseline."""

    def sum_contributions(metric: str) -> float:
        return sum(row.estimate for row in result.rows if row.feature and row.metric == metric)

    games = result.details["attribution"]
    return bool(games) and all(
        np.isclose(sum_contributions(game["metric"]), game["total"] - game["baseline"])
        for game in games
    )


def _run_permutation_steps(features: np.ndarray, outcome: np.ndarray, group: np.ndarray) -> None:
    """Run only the fits and predictions of `_TIMED_STEPS`, without computing the metrics."""
    rng, boosting = np.random.default_rng(0), HistGradientBoostingClassifier()
    train, order = rng.random(len(outcome)) < 0.6, rng.permutation(features.shape[1])
    cells = 2 * group + outcome
    fits = [
        *[(boosting, outcome)] * 4,
        (boosting, group),
        (boosting, cells),
        (CalibratedClassifierCV(boosting, cv=3), cells),
    ]
    for step in _TIMED_STEPS:
        coalition_features = features[:, order[:step]]
        for model, target in fits:
            model.fit(coalition_features[train], target[train]).predict_proba(
                coalition_features[~train]
            )

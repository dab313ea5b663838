"""The default data audit, against DoubleML's one estimate."""

import warnings
from collections.abc import Iterator
from functools import partial
from itertools import product
from unittest.mock import patch

import numpy as np
import pandas as pd
from doubleml import DoubleMLData, DoubleMLPLR
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.metrics import log_loss

import evenhand as eh
from benchmarks.speed.tables import make_table, to_arrays
from benchmarks.speed.timing import (
    ADULT,
    LAW,
    Comparison,
    get_data_path,
    scale_row_count,
    time_call,
)
from evenhand._analyses.adjusted import measure
from evenhand._analyses.adjusted.cross_fitting import CrossFit
from evenhand._data.dataset import Dataset

_FOLD_COUNT, _LONG_ROW_COUNT = 5, 1_000_000
# Exceeds the variation between two splits of the same rows.
_LOSS_TOLERANCE = 1.005


def run_benchmarks() -> Iterator[Comparison]:
    for name, file, roles in (("Adult", "adult.csv", ADULT), ("Law", "law_school.csv", LAW)):
        yield _compare_audit(name, pd.read_csv(get_data_path(file)), roles, repeats=3)
    roles = {"outcome": "outcome", "positive": 1, "sensitive": "group"}
    for row_count, feature_count, kind in product(
        (1_000, 50_000, _LONG_ROW_COUNT), (5, 30), ("numbers", "texts")
    ):
        table = (
            make_table(scale_row_count(row_count), feature_count, kind == "texts")
            .drop("score")
            .to_pandas()
        )
        name = f"{len(table):,} by {feature_count} {kind}"
        yield _compare_audit(name, table, roles, repeats=1, is_long=row_count == _LONG_ROW_COUNT)


def _compare_audit(
    name: str, table: pd.DataFrame, roles: dict, repeats: int, is_long: bool = False
) -> Comparison:
    with patch.object(measure, "sum_terms", wraps=measure.sum_terms) as spy:
        elapsed, _ = time_call(partial(eh.audit, table, **roles), repeats)
    scored_row_count = len(table) // _FOLD_COUNT if is_long else len(table)
    losses = _compute_log_losses(*spy.call_args.args[:2], scored_row_count)
    fit_peer = partial(_fit_first_fold if is_long else _fit_doubleml, *to_arrays(table, roles))
    peer_elapsed, peer_losses = time_call(fit_peer, repeats)
    remark = "Loss {:.3f}, {:.3f} against {:.3f}, {:.3f}".format(*losses, *peer_losses)
    is_correct = sum(losses) <= sum(peer_losses) * _LOSS_TOLERANCE
    peer = "DoubleML"
    if is_long:
        peer, peer_elapsed = f"one fold × {_FOLD_COUNT}", peer_elapsed * _FOLD_COUNT
    return Comparison(name, peer, elapsed, peer_elapsed, 3, remark, is_correct)


def _fit_doubleml(features: np.ndarray, outcome: np.ndarray, group: np.ndarray) -> list[float]:
    """Fit the partially linear model, and return its two out-of-fold log losses."""
    learners = HistGradientBoostingClassifier(), HistGradientBoostingClassifier()
    with warnings.catch_warnings(action="ignore"):
        data = DoubleMLData.from_arrays(features, outcome, group)
        predictions = DoubleMLPLR(data, *learners, n_folds=_FOLD_COUNT).fit().predictions
    return [
        log_loss(y, predictions[key].ravel()) for y, key in ((outcome, "ml_l"), (group, "ml_m"))
    ]


def _fit_first_fold(features: np.ndarray, *targets: np.ndarray) -> list[float]:
    """Return the log losses of DoubleML's two fits for its first fold, without its overhead."""
    test_size = len(features) // _FOLD_COUNT
    fits = (
        (y, HistGradientBoostingClassifier().fit(features[test_size:], y[test_size:]))
        for y in targets
    )
    return [log_loss(y[:test_size], model.predict_proba(features[:test_size])) for y, model in fits]


def _compute_log_losses(table: Dataset, fit: CrossFit, row_count: int) -> list[float]:
    """Return the losses on the first `row_count` rows; a result reports its training sample's."""
    losses = []
    for part in enumerate(table.row_loaders):
        rows, folds = fit.assignment.read_scored_rows(part)
        targets = fit.comparison_set.build_targets(rows)
        predictions = fit.fits.predict(rows.features, folds)[0, 0]
        pairs = (
            (targets.outcomes[0], predictions.mean),
            (targets.groups[0] == 0, predictions.propensities[0]),
        )
        losses.append(
            [-np.log(np.where(label, probability, 1 - probability)) for label, probability in pairs]
        )
        if sum(len(part_losses[0]) for part_losses in losses) >= row_count:
            break
    return list(np.hstack(losses)[:, :row_count].mean(axis=1))

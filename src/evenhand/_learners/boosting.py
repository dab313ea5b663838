"""Histogram boosting: from another model's score for the ensemble, and beside fixed effects for
the adjusted gap.

XGBoost grows the trees (Chen and Guestrin, 2016, "XGBoost: A Scalable Tree Boosting System").
docs/speed.md says how it was chosen. It is imported late, since that takes long.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from threading import Lock
from typing import TYPE_CHECKING

import numpy as np
from threadpoolctl import ThreadpoolController

from evenhand._arrays import Bools, Floats, Ints, safe_divide
from evenhand._learners.folds import Folds
from evenhand._learners.glm import LogisticLoss, Objective, SquaredLoss
from evenhand._linear.covariates import Covariates
from evenhand._parallel import map_on_threads

if TYPE_CHECKING:
    import xgboost

LIBRARY = "XGBoost"
# The learning rate, and the rounds without gain that end boosting. Within `_FAST_ROW_COUNTS`, the
# validation loss is stable enough for a higher rate, which hardly raises the loss.
_SLOW_SCHEDULE, _FAST_SCHEDULE, _FAST_ROW_COUNTS = (0.25, 10), (0.4, 5), range(15_000, 150_001)
_BINNING_ROWS = 20_000
_BACKFIT_PARAMETERS: dict[str, object] = {
    "learning_rate": 0.2,
    "max_depth": 5,
    "colsample_bynode": 0.6,
    "min_child_weight": 5,
    "reg_lambda": 5,
    "base_score": 0.0,
}
_ROUNDS_PER_CHECK, _MIN_RELATIVE_GAIN = 10, 0.002
# A category is split on up to this many levels, and this many levels a row.
_MAX_SPLIT_LEVELS, _MAX_SPLIT_LEVEL_RATIO = 32, 0.03


def import_xgboost() -> None:
    """Import XGBoost once, before several threads try to."""
    import xgboost  # noqa: F401


def build_default_classifier() -> xgboost.XGBClassifier:
    """Return boosting at the customary settings, as a scikit-learn classifier of 0, 1, 2, ..."""
    from xgboost import XGBClassifier

    return XGBClassifier(
        learning_rate=0.1, max_leaves=31, n_jobs=1, grow_policy="lossguide", max_depth=0
    )


def _grow_trees(
    matrix: xgboost.DMatrix,
    parameters: Mapping[str, object],
    max_rounds: int,
    should_stop: Callable[[xgboost.Booster, int], bool] | None,
) -> xgboost.Booster:
    """Add a tree a round. `should_stop` gets the model and the number of rounds so far."""
    from xgboost import Booster

    model = Booster({**parameters, "seed_per_iteration": True, "nthread": 1}, [matrix])
    for index in range(max_rounds):
        model.update(matrix, index)
        if should_stop and should_stop(model, index + 1):
            break
    return model.reset()


def _bin_features(
    features: Floats, is_categorical: Sequence[bool], edges: xgboost.DMatrix | None = None
) -> xgboost.DMatrix:
    """Return `features` in quantile bins: their own, or those of `edges`."""
    from xgboost import QuantileDMatrix

    types = ["c" if is_category else "q" for is_category in is_categorical]
    return QuantileDMatrix(
        features, feature_types=types, enable_categorical=True, nthread=1, ref=edges
    )


@cache
def _find_openmp_libraries() -> ThreadpoolController:
    """Return the OpenMP libraries in memory. The search is slow."""
    return ThreadpoolController().select(user_api="openmp")


class _MatrixPool:
    """Binned copies of one table. Binning costs as much as several trees, so a matrix serves one
    fit after another. Matrices live in XGBoost's memory, so the pool is pickled empty."""

    def __init__(self) -> None:
        self._idle: list[xgboost.DMatrix] = []
        self._lock = Lock()

    def __reduce__(self) -> tuple[type[_MatrixPool], tuple[()]]:
        return _MatrixPool, ()

    @contextmanager
    def borrow(self, build: Callable[[], xgboost.DMatrix]) -> Iterator[xgboost.DMatrix]:
        """Yield an idle matrix, or else a new one from `build`, with OpenMP held to one thread:
        copying labels ignores `nthread`, and idle threads spin while others need the cores."""
        import_xgboost()
        with self._lock:
            matrix = self._idle.pop() if self._idle else None
        with _find_openmp_libraries().limit(limits=1):
            matrix = build() if matrix is None else matrix
            yield matrix
        self._idle.append(matrix)


@dataclass(frozen=True)
class Trees:
    """The first `round_count` trees of `model`. `losses` holds the mean validation loss after
    0, 1, 2, ... rounds."""

    model: xgboost.Booster
    round_count: int
    losses: Sequence[float] = ()

    def predict(self, features: Floats) -> Floats:
        """Return what the trees add to the offset."""
        margin = self.model.inplace_predict(
            features, iteration_range=(0, self.round_count), predict_type="margin"
        )
        return np.asarray(margin, dtype=float)


class OffsetBooster:
    """Boosts from another model's score, with bin edges that all folds and targets share.

    Every level of a category has a bin of its own, however rare. `min_gain` is the relative fall
    in the loss that is worth more rounds: a longer table can detect a smaller one.
    """

    def __init__(self, features: Floats, is_categorical: Sequence[bool]) -> None:
        self._features, self._is_categorical = features, is_categorical
        is_fast = len(features) in _FAST_ROW_COUNTS
        self._learning_rate, self._stall_rounds = _FAST_SCHEDULE if is_fast else _SLOW_SCHEDULE
        self.min_gain = float(np.clip(40 / len(features), 0.0001, 0.0008)) * (1 + is_fast)
        self._edges: xgboost.DMatrix | None = None
        self._pool, self._lock = _MatrixPool(), Lock()

    def __reduce__(self) -> tuple[type[OffsetBooster], tuple[Floats, Sequence[bool]]]:
        # The edges live in XGBoost's memory, so each process finds its own.
        return OffsetBooster, (self._features, self._is_categorical)

    def fit(
        self,
        objective: Objective,
        weights: Floats,
        offset: Floats,
        held_out: slice,
        max_rounds: int,
        stops_early: bool = False,
    ) -> Trees:
        """Grow `max_rounds` trees from `offset` without the `held_out` rows. With `stops_early`,
        stop once the loss on those rows no longer falls.

        The logistic loss is boosted as it is, and any other by its quadratic expansion.
        """
        residual, curvature = objective.compute_derivatives(offset)
        parameters = self._build_parameters(np.delete(weights, held_out).sum(), curvature.mean())
        if isinstance(objective, LogisticLoss):
            parameters |= {"objective": "binary:logistic", "base_score": 0.5}
        else:
            parameters |= {"objective": "reg:squarederror", "base_score": 0.0}
            curvature = np.maximum(curvature, 0.02 * curvature.mean() + 1e-12)
            objective, weights = SquaredLoss(residual / curvature), weights * curvature
            offset = np.zeros(len(offset))
        validation, training_weights = objective.take(held_out), weights.copy()
        training_weights[held_out] = 0
        losses = []
        if stops_early:
            losses.append(validation.compute_mean_loss(offset[held_out], weights[held_out]))

        def should_stop(model: xgboost.Booster, _: int) -> bool:
            score = model.predict(matrix, output_margin=True, validate_features=False)
            losses.append(validation.compute_mean_loss(score[held_out], weights[held_out]))
            earlier, recent = losses[: -self._stall_rounds], losses[-self._stall_rounds :]
            return bool(earlier) and min(recent) > min(earlier) * (1 - self.min_gain)

        with self._pool.borrow(self._build_matrix) as matrix:
            matrix.set_info(label=objective.target, weight=training_weights, base_margin=offset)
            model = _grow_trees(matrix, parameters, max_rounds, should_stop if losses else None)
        return Trees(model, model.num_boosted_rounds(), losses)

    def _build_matrix(self) -> xgboost.DMatrix:
        with self._lock:
            if self._edges is None:
                sample = self._features[:: max(len(self._features) // _BINNING_ROWS, 1)]
                # A category gets bins up to its highest code, which the sample may lack.
                maxima = np.fmax.reduce(self._features, axis=0, initial=0)
                self._edges = _bin_features(np.vstack([sample, maxima]), self._is_categorical)
        return _bin_features(self._features, self._is_categorical, self._edges)

    def _build_parameters(self, sample_size: float, mean_curvature: float) -> dict[str, object]:
        return {
            "grow_policy": "lossguide",
            "max_depth": 0,
            "learning_rate": self._learning_rate,
            "max_leaves": int(np.clip(np.sqrt(sample_size) / 7, 4, 31)),
            # Each tree sees some of the features, but enough to find their interactions.
            "colsample_bytree": float(np.clip(6 / len(self._is_categorical), 0.6, 1.0)),
            # XGBoost measures a leaf by its total curvature, so limits in rows are scaled.
            "min_child_weight": 5 * float(mean_curvature),
            "reg_lambda": 15 * float(mean_curvature),
        }


def find_fine_categories(covariates: Covariates) -> list[int]:
    """Return those with too many levels for a cross-fitted learner to take one by one."""
    limit = min(_MAX_SPLIT_LEVELS, _MAX_SPLIT_LEVEL_RATIO * len(covariates.values))
    return [index for index in covariates.categories if covariates.get_levels(index).max() > limit]


@dataclass(frozen=True, eq=False)
class FixedEffectsBooster:
    """Cross-fitted boosting beside fixed effects. It trains on the rows of `row_mask`, and predicts
    all rows. `weights` has a mean of 1.

    A category with many levels is not split on. Its effects are refitted between rounds, and the
    trees see it only as the mean target of the level's other rows. The trees fit the raw target,
    since greedy splits miss an interaction whose main effects are removed.
    """

    covariates: Covariates
    weights: Floats
    folds: Folds
    row_mask: Bools
    _pools: dict[int, _MatrixPool] = field(
        default_factory=lambda: defaultdict(_MatrixPool), init=False
    )

    def predict(self, target: Floats, round_limits: tuple[int, int]) -> Floats:
        """Return shape (rows, folds). A fold's rows affect its column only through the number of
        rounds, which lies within `round_limits`."""
        import_xgboost()
        scale = target.std() or 1.0
        target, folds = (target - target.mean()) / scale, self.folds
        models = list(
            map_on_threads(partial(self._train_fold, target, round_limits), range(folds.count))
        )
        model_indices = folds.get_model_indices()

        def predict_fold(fold: int) -> Floats:
            features, predictions = self._encode_features(target, fold), np.zeros(len(target))
            for index, model in enumerate(models):
                if model is not None and (rows := model_indices[:, fold] == index).any():
                    predictions[rows] = model.inplace_predict(features[rows])
            return predictions

        return np.asarray(
            scale * np.transpose(list(map_on_threads(predict_fold, range(folds.count))))
        )

    @cached_property
    def _fine_levels(self) -> dict[int, Ints]:
        return {i: self.covariates.get_levels(i) for i in find_fine_categories(self.covariates)}

    def _encode_features(self, target: Floats, fold: int) -> Floats:
        """Return the features, with each fine level's shrunk mean `target` outside `fold`."""
        features = self.covariates.values.astype(np.float32)
        weights = self.weights * (self.folds.row_folds != fold)
        for feature, levels in self._fine_levels.items():
            means = np.bincount(levels, weights * target) / (np.bincount(levels, weights) + 1)
            features[:, feature] = means[levels]
        return features

    def _train_fold(
        self, target: Floats, round_limits: tuple[int, int], fold: int
    ) -> xgboost.Booster | None:
        """Boost until the loss on `fold` stops falling. Return None if it has no training rows."""
        is_held_out = self.folds.model_folds == fold
        masks = self.row_mask & ~is_held_out, self.row_mask & is_held_out
        if not all(self.weights[mask].any() for mask in masks):
            return None
        features, fine = self._encode_features(target, fold), self._fine_levels
        is_categorical = list(self.covariates.is_categorical)
        for feature in fine:
            is_categorical[feature] = False
        training, validation = (
            _Backfit(target[mask], self.weights[mask], [codes[mask] for codes in fine.values()])
            for mask in masks
        )
        held_out_features, predicted = features[masks[1]], np.zeros(len(validation.target))
        losses = [np.inf]

        def should_stop(model: xgboost.Booster, round_count: int) -> bool:
            if round_count % _ROUNDS_PER_CHECK:
                return False
            rounds = round_count - _ROUNDS_PER_CHECK, round_count
            predicted[:] += model.inplace_predict(held_out_features, iteration_range=rounds)
            errors = validation.subtract_level_effects(predicted) - predicted
            losses.append(float(validation.weights @ np.square(errors)))
            if fine:
                fitted = model.predict(matrix, validate_features=False)
                matrix.set_label(training.subtract_level_effects(fitted))
            has_stalled = losses[-1] >= (1 - _MIN_RELATIVE_GAIN) * losses[-2]
            return has_stalled and round_count >= round_limits[0]

        # The encoding of a fine category depends on the target, so its matrix cannot be reused.
        pool = _MatrixPool() if fine else self._pools[fold]
        with pool.borrow(lambda: _bin_features(features[masks[0]], is_categorical)) as matrix:
            label = training.subtract_level_effects(np.zeros(len(training.target)))
            matrix.set_info(label=label, weight=training.weights)
            parameters = _BACKFIT_PARAMETERS | {"seed": fold}
            return _grow_trees(matrix, parameters, round_limits[1], should_stop)


class _Backfit:
    """The level effects of some rows, which are updated as the trees' predictions change."""

    def __init__(self, target: Floats, weights: Floats, levels: Sequence[Ints]) -> None:
        self.target, self.weights, self._levels = target, weights, levels
        self._sizes = [np.bincount(codes, weights) for codes in levels]
        self._effects = np.zeros(len(target))

    def subtract_level_effects(self, predictions: Floats) -> Floats:
        """Return the target less the effects that fit what `predictions` leave of it."""
        for _ in range(min(len(self._levels), 3)):
            for codes, sizes in zip(self._levels, self._sizes, strict=True):
                residuals = self.target - predictions - self._effects
                means = safe_divide(np.bincount(codes, self.weights * residuals), sizes)
                self._effects += means[codes]
        return np.asarray(self.target - self._effects)

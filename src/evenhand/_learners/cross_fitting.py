"""Cross-fitting: each row is predicted by a model that was trained without its fold.

This holds what every learner shares, and cross-fits a scikit-learn estimator that the user gives.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from inspect import signature
from typing import TYPE_CHECKING, Protocol

import numpy as np
from scipy.special import expit, logit
from threadpoolctl import threadpool_limits

from evenhand._arrays import Bools, Floats, Ints
from evenhand._errors import InputError
from evenhand._learners.boosting import OffsetBooster
from evenhand._learners.folds import encode_rows
from evenhand._learners.glm import SCORE_LIMIT, LogisticLoss, Objective, SquaredLoss
from evenhand._linear.basis import Basis, NumericEncoder
from evenhand._linear.selection import sort_by_fold
from evenhand._parallel import ScatteredOnce, run_jobs
from evenhand._stats.sampling import Sample

if TYPE_CHECKING:
    import polars as pl
    from sklearn.base import BaseEstimator

# Maps features of shape (rows, features) to the matrix or frame that an estimator takes.
FeatureEncoder = Callable[[Floats], object]

_MAX_DISCRETE_VALUES = 8
_PREDICTION_BATCH_ROWS = 50_000
# A user's estimator gets a dense matrix, so a long table's categories keep fewer indicators.
_MAX_MATRIX_CELLS, _MIN_INDICATORS = 50_000_000, 120


class Design(ScatteredOnce):
    """`features` of shape (rows, features) with their basis, folds and weights, prepared once for
    every fit that uses them."""

    def __init__(
        self,
        features: Floats,
        is_categorical: Sequence[bool],
        folds: Ints,
        sample: Sample,
        basis: Basis | None = None,
    ) -> None:
        self.features = features
        self.is_categorical = tuple(is_categorical)
        self.folds = folds
        self.fold_count = int(folds.max()) + 1
        self.sample = sample
        self.basis = basis or Basis.fit(features, is_categorical)
        # Weights sum to the effective sample size, on which the marginal likelihood depends.
        self.weights = sample.sample_weight * (sample.effective_size / sample.sample_weight.sum())
        self.by_fold = SortedDesign(self)

    def select_features(self, columns: Sequence[int]) -> Design:
        """Return the same rows and folds, with only the features at `columns`."""
        features = self.features[:, list(columns)]
        is_categorical = [self.is_categorical[column] for column in columns]
        basis = Basis(tuple(self.basis.encoders[column] for column in columns))
        return Design(features, is_categorical, self.folds, self.sample, basis)

    def encode_profiles(self, feature_mask: Bools | None = None) -> Ints:
        """Return a code for each combination of the discrete features within `feature_mask`."""
        discrete = [
            feature
            for feature, encoder in enumerate(self.basis.encoders)
            if not isinstance(encoder, NumericEncoder) or len(encoder.knots) <= _MAX_DISCRETE_VALUES
            if feature_mask is None or feature_mask[feature]
        ]
        return encode_rows(self.features[:, discrete])


class SortedDesign(ScatteredOnce):
    """A design's rows in `order`, which makes each fold one slice of `held_out`."""

    def __init__(self, design: Design) -> None:
        self.order, self.held_out = sort_by_fold(design.folds, design.fold_count)
        self.basis = design.basis
        self.features = design.features[self.order]
        self.booster = OffsetBooster(self.features, design.is_categorical)
        self.linear = design.basis.transform(self.features)
        self.weights = design.weights[self.order]

    def select_out_of_fold(self, values: Floats) -> Floats:
        """From `values` of shape (folds, rows), return each row's value in its own fold."""
        parts = [values[fold, rows] for fold, rows in enumerate(self.held_out)]
        return np.concatenate(parts, dtype=float)

    def restore_order(self, values: Floats) -> Floats:
        """Return `values` of shape (rows,) in the design's order."""
        restored = np.empty_like(values)
        restored[self.order] = values
        return restored


@dataclass(frozen=True)
class Link:
    """Maps a score to the target's mean. The score is in log odds or in standard units."""

    is_binary: bool
    center: float = 0.0
    scale: float = 1.0
    limits: tuple[float, float] = (-SCORE_LIMIT, SCORE_LIMIT)

    @classmethod
    def from_target(cls, target: Floats, is_binary: bool) -> Link:
        if is_binary:
            return cls(True)
        center, scale = float(target.mean()), float(target.std()) or 1.0
        low, high = (target.min() - center) / scale, (target.max() - center) / scale
        return cls(False, center, scale, (low - 1, high + 1))

    def build_objective(self, target: Floats) -> Objective:
        if self.is_binary:
            return LogisticLoss(target.astype(np.float32))
        return SquaredLoss((target - self.center) / self.scale)

    def compute_mean(self, score: Floats) -> Floats:
        score = np.clip(score, *self.limits)
        return expit(score) if self.is_binary else self.center + self.scale * score

    def compute_score(self, mean: Floats) -> Floats:
        return logit(mean) if self.is_binary else (mean - self.center) / self.scale

    @property
    def loss_name(self) -> str:
        return "log loss" if self.is_binary else "mean squared error"

    @property
    def loss_unit(self) -> float:
        """The factor that converts the objective's mean loss to the loss of `loss_name`."""
        return 1.0 if self.is_binary else 2 * self.scale**2

    def compute_loss(self, target: Floats, mean: Floats, weights: Floats) -> float:
        """Return the loss of `loss_name` for predicting `target` by `mean`."""
        score = np.clip(self.compute_score(mean), *self.limits)
        return self.loss_unit * self.build_objective(target).compute_mean_loss(score, weights)


class FoldScorer(Protocol):
    """One fitted model for each fold, with the weight and loss of each member by name."""

    @property
    def member_weights(self) -> dict[str, float]: ...

    @property
    def member_losses(self) -> dict[str, float]: ...

    def predict_score(self, features: Floats, fold: int) -> Floats: ...


@dataclass(frozen=True)
class Predictor:
    """Fitted models and their link. It holds no rows, so it is cheap to send to a worker."""

    scorer: FoldScorer
    link: Link
    fold_count: int

    def predict(self, features: Floats, folds: Ints | None = None) -> Floats:
        """Predict each row by the model of its fold or, without `folds`, by all models' mean."""
        if folds is None:
            assignments = (np.full(len(features), fold) for fold in range(self.fold_count))
            return np.asarray(np.mean([self.predict(features, a) for a in assignments], axis=0))
        score = np.empty(len(features))
        for fold in range(self.fold_count):
            rows = np.flatnonzero(folds == fold)
            for start in range(0, len(rows), _PREDICTION_BATCH_ROWS):
                batch = rows[start : start + _PREDICTION_BATCH_ROWS]
                score[batch] = self.scorer.predict_score(features[batch], fold)
        return self.link.compute_mean(score)


@dataclass(frozen=True)
class Fit:
    """`out_of_fold` predicts the design's rows. `optimism` is how much lower the mean loss is on
    training rows than out of fold."""

    predictor: Predictor
    out_of_fold: Floats
    optimism: float = 0.0


@dataclass(frozen=True)
class UserLearner:
    """An `estimator` that was passed as `argument`. `build_frame` gives features their column
    names and labels."""

    estimator: BaseEstimator
    argument: str
    seed: int
    build_frame: Callable[[Floats], pl.DataFrame]

    def build_encoder(self, design: Design) -> FeatureEncoder:
        """Return a frame builder for a pipeline that selects or encodes columns. Any other
        estimator gets a numeric matrix with no missing values."""
        from sklearn.compose import ColumnTransformer

        steps = self.estimator.get_params().values()
        if any(isinstance(s, ColumnTransformer) or "Encoder" in type(s).__name__ for s in steps):
            return partial(encode_as_frame, self.build_frame)
        limit = max(_MAX_MATRIX_CELLS // len(design.features), _MIN_INDICATORS)
        return partial(encode_as_matrix, Basis.fit(design.features, design.is_categorical, limit))

    def fit(self, inputs: object, target: Floats | Ints, weights: Floats) -> BaseEstimator:
        """Return a fitted clone, with `seed` as every `random_state` that was unset."""
        from sklearn import config_context
        from sklearn.base import clone, is_classifier
        from sklearn.dummy import DummyClassifier

        # A tiny group can be absent from a training fold, which most classifiers reject.
        has_one_class = is_classifier(self.estimator) and np.ptp(target) == 0
        model = DummyClassifier() if has_one_class else clone(self.estimator)
        unseeded = [
            name
            for name, value in model.get_params().items()
            if name.endswith("random_state") and value is None
        ]
        model.set_params(**dict.fromkeys(unseeded, self.seed))
        with self.guard_call(), config_context(enable_metadata_routing=False):
            arguments = _list_weight_arguments(model) if np.ptp(weights) > 0 else []
            return model.fit(inputs, target, **dict.fromkeys(arguments, weights))

    @contextmanager
    def guard_call(self) -> Iterator[None]:
        """Hold OpenMP to one thread, and raise the estimator's errors as `InputError`."""
        try:
            with threadpool_limits(1, "openmp"):
                yield
        except Exception as error:
            raise InputError(
                f"The {self.argument} ({type(self.estimator).__name__}) failed on this table: "
                f"{error}. Mend it, or leave {self.argument} out to use the built-in ensemble."
            ) from error

    def validate_estimator(self, is_binary: bool) -> None:
        from sklearn.base import BaseEstimator, is_regressor

        if not isinstance(self.estimator, BaseEstimator):
            raise InputError(f"{self.argument} must be a scikit-learn estimator or pipeline.")
        if is_binary and not hasattr(self.estimator, "predict_proba"):
            raise InputError(
                f"{self.argument} must give probabilities, and {type(self.estimator).__name__} "
                "has no predict_proba. Pass a classifier, or wrap it in CalibratedClassifierCV."
            )
        if not is_binary and not is_regressor(self.estimator):
            raise InputError(f"The outcome is continuous, so {self.argument} must be a regressor.")


@dataclass(frozen=True)
class UserModels:
    """The `FoldScorer` of a user's estimator, with one of `models` for each fold."""

    learner: UserLearner
    encode: FeatureEncoder
    link: Link
    models: Sequence[BaseEstimator]

    @property
    def member_weights(self) -> dict[str, float]:
        return {type(self.learner.estimator).__name__: 1.0}

    @property
    def member_losses(self) -> dict[str, float]:
        return {}

    def predict_score(self, features: Floats, fold: int) -> Floats:
        model, inputs = self.models[fold], self.encode(features)
        with self.learner.guard_call():
            if self.link.is_binary:
                probability = model.predict_proba(inputs) @ (model.classes_ == 1)
                mean = np.clip(probability, 1e-9, 1 - 1e-9, dtype=float)
            else:
                mean = np.ravel(model.predict(inputs))
            if not np.isfinite(score := self.link.compute_score(mean)).all():
                raise ValueError("it predicted a missing or infinite value")
        return score


def fit_user_learner(design: Design, learner: UserLearner, target: Floats, is_binary: bool) -> Fit:
    """Cross-fit `learner` to `target`, in place of the built-in ensemble."""
    learner.validate_estimator(is_binary)
    encode, link = learner.build_encoder(design), Link.from_target(target, is_binary)
    shared = (design, learner, encode, target.astype(int) if is_binary else target)
    folds, label = range(design.fold_count), f"Fitting {learner.argument}"
    models = list(run_jobs(_fit_fold, shared, folds, label))
    predictor = Predictor(UserModels(learner, encode, link, models), link, design.fold_count)
    return Fit(predictor, predictor.predict(design.features, design.folds))


def encode_as_matrix(basis: Basis, features: Floats) -> Floats:
    """Return the linear terms without the intercept, in shape (rows, terms)."""
    return np.ascontiguousarray(basis.transform(features).to_dense()[1:].T, dtype=float)


def encode_as_frame(build_frame: Callable[[Floats], pl.DataFrame], features: Floats) -> object:
    """Return a pandas frame if that is installed, since scikit-learn's selectors need one."""
    frame = build_frame(features)
    if find_spec("pandas") is None:
        return frame
    import pandas

    return pandas.DataFrame({column.name: column.to_numpy() for column in frame})


def _fit_fold(
    shared: tuple[Design, UserLearner, FeatureEncoder, Floats | Ints], fold: int
) -> BaseEstimator:
    design, learner, encode, target = shared
    rows = design.folds != fold
    return learner.fit(encode(design.features[rows]), target[rows], design.weights[rows])


def _list_weight_arguments(model: BaseEstimator) -> list[str]:
    """Return the arguments of `fit` by which weights reach the estimator inside any wrappers."""
    if hasattr(model, "steps"):
        name, last = model.steps[-1]
        return [f"{name}__{argument}" for argument in _list_weight_arguments(last)]
    parameters = signature(model.fit).parameters
    inner = getattr(model, "estimator", getattr(model, "regressor", None))
    if "sample_weight" in parameters:
        # Calibration weights its own fit, and forwards any other argument to the inner pipeline.
        is_calibrator = type(model).__name__ == "CalibratedClassifierCV" and inner is not None
        return ["sample_weight", *(_list_weight_arguments(inner) if is_calibrator else ())]
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        raise TypeError(f"{type(model).__name__} cannot be fitted with weights or counts")
    return ["sample_weight"] if inner is None else _list_weight_arguments(inner)

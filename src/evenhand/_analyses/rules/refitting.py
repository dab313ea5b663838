"""Cross-fitted probabilities of the outcome and of the groups, and the features to drop."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from evenhand._analyses.rules.limits import FairnessLimits
from evenhand._analyses.rules.rule import RequiredInputs, RuleInputs
from evenhand._arrays import Bools, Floats
from evenhand._data.export import build_feature_frame
from evenhand._data.rows import Feature

# The learners are imported late, since a search over thresholds does not need them.
if TYPE_CHECKING:
    import polars as pl

    from evenhand._learners.cross_fitting import Design, Predictor
    from evenhand._learners.glm import Stack

FOLD_COUNT = 4


@dataclass(frozen=True, eq=False)
class ProbabilityModel:
    """A fitted probability from the feature `columns` and, if `with_score`, the user's score.

    `stack` blends the log odds of `predictor` with those of the score.
    """

    predictor: Predictor
    columns: Sequence[int]
    with_score: bool = False
    stack: Stack | None = None

    @property
    def reads(self) -> RequiredInputs:
        return RequiredInputs(self.with_score or self.stack is not None, self.columns)

    def predict(self, inputs: RuleInputs) -> Floats:
        """Return the probability for each row of `inputs`."""
        matrix = inputs.features[:, list(self.columns)]
        matrix = np.column_stack([matrix, inputs.score]) if self.with_score else matrix
        return self.blend_with_score(self.predictor.predict(matrix), inputs.score)

    def blend_with_score(self, fitted: Floats, score: Floats) -> Floats:
        """Return the stacked probability, or `fitted` if there is no `stack`."""
        if self.stack is None:
            return fitted
        return np.asarray(
            1 / (1 + np.exp(-self.stack.combine_scores(_compute_log_odds(fitted, score))))
        )


class Refit(NamedTuple):
    """A `model` for new rows, and each training row's probability from the other folds."""

    model: ProbabilityModel
    out_of_fold: Floats


@dataclass(frozen=True, eq=False)
class Refitter:
    """Fits to the rows of `limits`. A user's `estimator` is fitted to the features alone."""

    limits: FairnessLimits
    inputs: RuleInputs
    features: Sequence[Feature]
    estimator: object
    seed: int

    @cached_property
    def _design(self) -> Design:
        """The features, and the score as the last column."""
        from evenhand._learners.cross_fitting import Design
        from evenhand._learners.folds import assign_folds, cluster_copies

        rows, matrix = self.limits.rows, np.column_stack([self.inputs.features, self.inputs.score])
        units = cluster_copies(matrix, rows.responses, rows.sample)
        folds = assign_folds(self.limits.cell_outcomes, units, FOLD_COUNT, self.seed)
        is_categorical = [feature.levels is not None for feature in self.features]
        return Design(matrix, [*is_categorical, False], folds, rows.sample)

    @cached_property
    def outcome(self) -> Refit:
        """The outcome's probability from all features, stacked with the score if that is one too.

        A score that was fitted on more rows may be better than any refit.
        """
        from evenhand._learners.glm import LogisticLoss, fit_stack

        columns, score = range(len(self.features)), self.inputs.score
        model, out_of_fold = refit = self.fit_outcome(columns, with_score=True)
        if score.min() < 0 or score.max() > 1:
            return refit
        objective = LogisticLoss(self.limits.is_positive.astype(np.float32))
        stack = fit_stack(_compute_log_odds(out_of_fold, score), objective, self._design.weights)
        model = replace(model, stack=stack)
        return Refit(model, model.blend_with_score(out_of_fold, score))

    def fit_outcome(self, columns: Sequence[int], with_score: bool = False) -> Refit:
        """Fit the outcome to `columns`. `with_score` applies only to the default learner."""
        from evenhand._learners.cross_fitting import UserLearner, fit_user_learner

        if self.estimator is None:
            return self._fit_targets([self.limits.is_positive], columns, with_score)[0]
        build_frame = partial(build_full_frame, self.features, list(columns))
        learner = UserLearner(self.estimator, "learner", self.seed, build_frame)
        design = self._design.select_features(columns)
        fit = fit_user_learner(design, learner, self.limits.is_positive * 1.0, is_binary=True)
        return Refit(ProbabilityModel(fit.predictor, list(columns)), fit.out_of_fold)

    def fit_propensities(self) -> list[Refit]:
        """Fit the probability of each compared cell. These imply that of the reference cell."""
        targets = [self.limits.row_cells == cell for cell in self.limits.compared_cells]
        return self._fit_targets(targets, range(len(self.features)), with_score=True)

    def _fit_targets(
        self, targets: Sequence[Bools], columns: Sequence[int], with_score: bool
    ) -> list[Refit]:
        from evenhand._learners.ensemble import fit_means

        design = self._design if with_score else self._design.select_features(columns)
        fits = fit_means(design, [t * 1.0 for t in targets], [True] * len(targets), "Refitting")
        return [
            Refit(ProbabilityModel(fit.predictor, list(columns), with_score), fit.out_of_fold)
            for fit in fits
        ]

    def select_dropped_features(self, decisions: Bools) -> list[int]:
        """Return the fewest features that explain the worst gap's excess over its limit.

        The list is empty if that takes over two thirds of the features. A feature's contribution is
        its difference between the two groups times its coefficients in a regression of `decisions`
        (Oaxaca, 1973, "Male-female wage differentials in urban labor markets").
        """
        limits, design, feature_count = self.limits, self._design, len(self.features)
        gaps, margins = limits.split_utilizations(limits.sum_selected(decisions))
        worst = int(gaps.argmax())
        term_features, terms = design.basis.feature_indices, design.by_fold.linear
        indices = np.flatnonzero(term_features < feature_count)
        order, weights = design.by_fold.order, design.by_fold.weights
        higher, lower = (weights * mask[order] for mask in limits.mask_compared_rows(worst))
        contrast = higher / higher.sum() - lower / lower.sum()
        rhs, difference = terms.compute_sums(np.array([weights * decisions[order], contrast]))[
            :, indices
        ]
        gram = terms.compute_gram(weights)[np.ix_(indices, indices)] + np.eye(len(indices))
        by_term = np.linalg.solve(gram, rhs) * difference
        contributions = np.bincount(term_features[indices[1:]], by_term[1:], feature_count)
        ranked, total = np.argsort(-contributions, kind="stable"), contributions.sum()
        residual = total - contributions[ranked].cumsum()
        is_sufficient = residual * gaps[worst] <= (1 - margins[worst]) * total
        is_sufficient = is_sufficient[: feature_count * 2 // 3]
        if total <= 0 or not is_sufficient.any():
            return []
        return list(ranked[: is_sufficient.argmax() + 1].tolist())


def build_full_frame(
    features: Sequence[Feature], columns: list[int], values: Floats
) -> pl.DataFrame:
    """Fill the features outside `columns` with 0, since a pipeline may select them by name."""
    matrix = np.zeros((len(values), len(features)))
    matrix[:, columns] = values
    return build_feature_frame(features, matrix)


def _compute_log_odds(*probabilities: Floats) -> Floats:
    clipped = np.clip(probabilities, 1e-4, 1 - 1e-4)
    return np.asarray(np.log(clipped / (1 - clipped)))

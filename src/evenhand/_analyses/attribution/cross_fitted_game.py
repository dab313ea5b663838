"""The game of the metrics that need cross-fitted predictions.

Each target's splines and products are selected once. A subset then needs only a ridge fit on the
columns that its features make.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import logit

from evenhand._analyses.adjusted.comparisons import (
    ComparisonSet,
    MetricKey,
    NuisancesByTarget,
    ResultKey,
)
from evenhand._analyses.adjusted.cross_fitting import CrossFit, needs_associations
from evenhand._analyses.attribution.shapley import Game, SubsetValue, SubsetValues
from evenhand._arrays import Bools, Floats, Ints
from evenhand._learners.cross_fitting import Design, Link, SortedDesign
from evenhand._learners.ensemble import fit_linear, select_spline_terms
from evenhand._learners.folds import draw_stratified_mask
from evenhand._learners.glm import Objective, approximate_ridge_scores
from evenhand._learners.nuisances import Nuisances, Targets, build_association_problems
from evenhand._linear.basis import TermMatrix
from evenhand._metrics.fitted import FittedComparison, FittedMetric, TrainingRows
from evenhand._parallel import run_jobs
from evenhand._stats.estimate import NotEstimable
from evenhand._stats.intervals import StudentInterval
from evenhand._stats.sampling import Partition

# Rows times learners, within these limits on the rows.
_MAX_COST, _ROW_LIMITS = 600_000, (20_000, 60_000)
# A feature that is linear given the others may need its spline alone, so this many get one anyway.
_FORCED_SPLINE_COUNT = 10
_SPARSITY = 2.0
_LOGIT = Link(is_binary=True)
# Larger log odds add no information, and would dominate a least-squares fit.
_MAX_LOG_ODDS = 7.0


@dataclass(frozen=True, eq=False)
class CrossFittedGame(Game):
    """The game on the audit's training rows and folds, or on a sample of them.

    `targets` and `partition` are in the row order of `design.by_fold`. `classifiers` holds those
    of the outcome classes, and then those of each attribute's groups.
    """

    comparison_set: ComparisonSet
    design: Design
    targets: Targets
    classifiers: Sequence[Sequence[_SubsetClassifier]]
    partition: Partition
    threshold: float | None

    @classmethod
    def from_fit(
        cls, fit: CrossFit, metric_keys: Sequence[MetricKey], seed: int
    ) -> CrossFittedGame:
        design, targets = fit.design, fit.targets
        max_rows = np.clip(_MAX_COST / sum(targets.group_counts), *_ROW_LIMITS)
        if len(design.folds) > max_rows:
            strata = targets.groups[-1].astype(int) * design.fold_count + design.folds
            row_mask = draw_stratified_mask(
                strata, design.sample, max_rows / len(design.folds), seed
            )
            arrays = design.features[row_mask], design.is_categorical, design.folds[row_mask]
            design, targets = Design(*arrays, design.sample.take(row_mask)), targets.take(row_mask)
        order = design.by_fold.order
        size = None if fit.assignment.trains_on_all and design is fit.design else len(order)
        targets, partition = targets.take(order), Partition.from_sample(design.sample.take(order))
        classifiers = [
            list(run_jobs(_SubsetClassifier.from_target, design.by_fold, list(columns)))
            for columns in (
                targets.outcomes,
                *map(targets.iterate_indicators, range(len(targets.groups))),
            )
        ]
        threshold = fit.training.threshold
        return cls(
            metric_keys,
            size,
            fit.comparison_set,
            design,
            targets,
            classifiers,
            partition,
            threshold,
        )

    def evaluate_subset(self, feature_mask: Bools) -> SubsetValues:
        rows, nuisances = self.design.by_fold, self._fit_nuisances(feature_mask)
        profiles = self.design.encode_profiles(feature_mask)[rows.order]
        training = TrainingRows(rows.weights, profiles, self.threshold)
        values: dict[MetricKey, SubsetValue | NotEstimable] = {}
        for key in dict(self.metric_keys):
            values |= self._evaluate_key(key, nuisances, training, is_empty=not feature_mask.any())
        return [values[metric_key] for metric_key in self.metric_keys]

    def _fit_nuisances(self, feature_mask: Bools) -> NuisancesByTarget:
        rows = self.design.by_fold
        means, *propensities = (
            [classifier.predict_subset(rows, feature_mask) for classifier in classifiers]
            for classifiers in self.classifiers
        )
        linear = self.classifiers[0][0].basis.take(slice(len(rows.linear)))
        linear = linear.take(linear.select_columns(feature_mask))
        has_associations = needs_associations([metric for _, metric in self.metric_keys])
        problems = build_association_problems(self.targets, means, propensities, has_associations)
        start = np.zeros(len(linear.blocks))
        return {
            (outcome, attribute): Nuisances.from_predictions(
                means[outcome],
                propensities[attribute],
                [linear.fit_ridge(rows, *problem, start) for problem in group_problems],
            )
            for (outcome, attribute), group_problems in problems.items()
        }

    def _evaluate_key(
        self, key: ResultKey, nuisances: NuisancesByTarget, training: TrainingRows, is_empty: bool
    ) -> dict[MetricKey, SubsetValue | NotEstimable]:
        metrics = [metric for other_key, metric in self.metric_keys if other_key == key]
        inputs = self.comparison_set.build_inputs(key, self.targets, nuisances)
        comparison = FittedComparison.from_training(metrics, inputs, training)
        sums = comparison.compute_sums(
            inputs, self.partition, by_unit=True, checks=key.group is not None
        )

        def evaluate_metric(metric: FittedMetric) -> SubsetValue | NotEstimable:
            evidence = comparison.collect_summaries(sums, metric.name)
            assert metric.combine_without_features is not None
            estimate = (
                metric.combine_without_features(evidence) if is_empty else metric.combine(evidence)
            )
            if key.group is None:
                return SubsetValue(self.sketch_influence(estimate[0]))
            interval = metric.interval(estimate, evidence)
            assert isinstance(interval, StudentInterval)
            if interval.is_missing.any():
                return NotEstimable(interval.reasons[0])
            error = (
                0.0
                if is_empty
                else float(np.max(np.maximum(interval.lower_margin, interval.upper_margin)))
            )
            return SubsetValue(self.sketch_influence(estimate[0]), error)

        return {(key, metric): evaluate_metric(metric) for metric in metrics}


@dataclass(frozen=True, eq=False)
class _Basis:
    """`columns` of shape (columns, rows), with each one's penalty block, its two features, and the
    folds that may use it."""

    columns: Floats
    blocks: Ints
    feature_pairs: Ints
    is_allowed: Bools

    def take(self, mask: Bools | slice) -> _Basis:
        pairs, is_allowed = self.feature_pairs[mask], self.is_allowed[:, mask]
        return _Basis(self.columns[mask], self.blocks[mask], pairs, is_allowed)

    def select_columns(self, feature_mask: Bools) -> Bools:
        """Mark the columns that use only `feature_mask`. The intercept's feature is -1."""
        return np.asarray(np.append(feature_mask, True)[self.feature_pairs].all(axis=1))

    def fit_ridge(
        self, rows: SortedDesign, objective: Objective, link: Link, start: Floats
    ) -> Floats:
        """Return out-of-fold means, from a fit whose coefficients begin at `start`."""
        problem = (
            TermMatrix.from_dense(self.columns),
            self.blocks,
            objective,
            rows.weights,
            rows.held_out,
        )
        return link.compute_mean(
            approximate_ridge_scores(
                *problem, sparsity=_SPARSITY, is_allowed=self.is_allowed, initial=start
            )
        )


@dataclass(frozen=True, eq=False)
class _SubsetClassifier:
    """Predicts one binary target from any subset of the features.

    `moments` holds the mean products of the columns of `basis` and, last, of the log odds given all
    features.
    """

    basis: _Basis
    objective: Objective
    moments: Floats

    @classmethod
    def from_target(cls, rows: SortedDesign, target: Floats) -> _SubsetClassifier:
        objective = _LOGIT.build_objective(target)
        terms = select_spline_terms(
            rows, objective, fit_linear(rows, objective), _FORCED_SPLINE_COUNT
        )
        basis = _Basis(
            terms.build_matrix(rows).to_dense(), terms.blocks, terms.feature_pairs, terms.is_allowed
        )
        log_odds = logit(basis.fit_ridge(rows, objective, _LOGIT, np.zeros(len(basis.blocks))))
        log_odds = log_odds.clip(-_MAX_LOG_ODDS, _MAX_LOG_ODDS)
        gram = (
            TermMatrix.from_dense(basis.columns)
            .append_terms(log_odds[None])
            .compute_gram(rows.weights)
        )
        return cls(basis, objective, gram / rows.weights.sum())

    def predict_subset(self, rows: SortedDesign, feature_mask: Bools) -> Floats:
        """Return out-of-fold probabilities. The fit starts from the regression of the log odds on
        the subset, attenuated by the residual variance of that regression."""
        mask = self.basis.select_columns(feature_mask)
        gram, sums = self.moments[:-1, :-1][np.ix_(mask, mask)], self.moments[-1, :-1][mask]
        slopes = np.linalg.solve(gram + np.eye(len(gram)) / len(rows.weights), sums)
        start = slopes / np.sqrt(1 + np.pi / 8 * (self.moments[-1, -1] - slopes @ sums))
        return self.basis.take(mask).fit_ridge(rows, self.objective, _LOGIT, start)

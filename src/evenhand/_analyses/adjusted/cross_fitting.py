"""Cross-fit the learners of a data audit, and score every row with their predictions."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

import numpy as np

from evenhand._analyses.adjusted.comparisons import (
    ComparisonSet,
    NamedSums,
    NuisancesByTarget,
    ResultKey,
    SumsByKey,
    add_sums,
)
from evenhand._analyses.adjusted.partitioning import FoldAssignment, IndexedPart
from evenhand._analyses.model_audit import resolve_data_threshold
from evenhand._arrays import Floats
from evenhand._data.dataset import Dataset
from evenhand._data.rows import Rows
from evenhand._errors import InputError
from evenhand._learners.boosting import build_default_classifier
from evenhand._learners.cross_fitting import Design, UserLearner
from evenhand._learners.information import (
    CALIBRATION_FOLDS,
    Observations,
    compute_classifier_terms,
    compute_neighbor_terms,
)
from evenhand._learners.nuisances import NuisanceFits, Targets, fit_nuisances
from evenhand._metrics.fitted import FittedComparison, FittedMetric, TrainingRows
from evenhand._options import AuditOptions
from evenhand._parallel import map_on_threads, run_jobs
from evenhand._stats.estimate import NotEstimable
from evenhand._stats.intervals import Inference
from evenhand._stats.sampling import Partition

Output = TypeVar("Output")
Scorer = Callable[[Rows, NuisancesByTarget], Output]


@dataclass(frozen=True, eq=False)
class CrossFit:
    """The training `rows`, the `fits` to them, their out-of-fold `nuisances`, and the
    `comparisons` that the metrics prepared on those."""

    comparison_set: ComparisonSet
    assignment: FoldAssignment
    rows: Rows
    design: Design
    targets: Targets
    training: TrainingRows
    fits: NuisanceFits
    nuisances: NuisancesByTarget
    comparisons: dict[ResultKey, FittedComparison]

    def score_parts(self, table: Dataset, scorer: Scorer[Output], label: str) -> Iterator[Output]:
        """Yield `scorer(rows, nuisances)` for each part, from the worker that reads the part."""
        if self.assignment.trains_on_all:
            return iter([scorer(self.rows, self.nuisances)])
        shared = self.assignment, self.fits.drop_predictions(), scorer
        return run_jobs(_score_part, shared, list(enumerate(table.row_loaders)), label)


def _score_part(
    shared: tuple[FoldAssignment, NuisanceFits, Scorer[Output]], part: IndexedPart
) -> Output:
    assignment, fits, scorer = shared
    rows, folds = assignment.read_scored_rows(part)
    return scorer(rows, fits.predict(rows.features, None if assignment.split else folds))


def fit_learners(
    table: Dataset,
    comparison_set: ComparisonSet,
    options: AuditOptions,
    metrics: Sequence[FittedMetric],
) -> CrossFit:
    """Fit the outcome and every group on the training rows, and prepare `metrics` on them."""

    def wrap_learner(parameter: str) -> UserLearner | None:
        if (estimator := getattr(options, parameter)) is None:
            return None
        return UserLearner(estimator, parameter, options.seed, table.build_feature_frame)

    assignment = FoldAssignment.from_table(table, options)
    rows, folds = assignment.read_training_rows(table)
    is_categorical = [feature.levels is not None for feature in table.features]
    design = Design(rows.features, is_categorical, folds, rows.sample)
    targets = comparison_set.build_targets(rows)
    fits = fit_nuisances(
        design,
        targets,
        fit_associations=needs_associations(metrics),
        learner=wrap_learner("learner"),
        group_learner=wrap_learner("group_learner"),
    )
    nuisances = fits.get_out_of_fold()
    threshold = (
        resolve_data_threshold(table, options.threshold) if comparison_set.is_binary else None
    )
    sampling = assignment.trains_on_all, assignment.scored_per_trained
    training = TrainingRows(design.weights, design.encode_profiles(), threshold, *sampling)
    comparisons = {
        key: FittedComparison.from_training(
            key_metrics,
            comparison_set.build_inputs(key, targets, nuisances),
            replace(training, optimism=fits.optimism[key.outcome, key.attribute]),
        )
        for key in comparison_set.list_estimable_keys()
        if (key_metrics := list(filter(key.matches_metric, metrics)))
    }
    return CrossFit(
        comparison_set, assignment, rows, design, targets, training, fits, nuisances, comparisons
    )


def needs_associations(metrics: Sequence[FittedMetric]) -> bool:
    return any("association" in metric.nuisances for metric in metrics)


def has_user_learner(options: AuditOptions) -> bool:
    return options.learner is not None or options.group_learner is not None


def sum_terms(table: Dataset, fit: CrossFit) -> SumsByKey:
    """Return the sums of the cross-fitted metrics over all scored rows."""
    scorer = partial(_sum_comparisons, fit.comparison_set, fit.comparisons)
    return add_sums(fit.score_parts(table, scorer, "Scoring"))


def _sum_comparisons(
    comparison_set: ComparisonSet,
    comparisons: Mapping[ResultKey, FittedComparison],
    rows: Rows,
    nuisances: NuisancesByTarget,
) -> SumsByKey:
    targets, partition = comparison_set.build_targets(rows), Partition.from_sample(rows.sample)

    def sum_comparison(key: ResultKey) -> NamedSums:
        inputs = comparison_set.build_inputs(key, targets, nuisances, rows.sample.weights)
        return comparisons[key].compute_sums(inputs, partition)

    return dict(zip(comparisons, map_on_threads(sum_comparison, list(comparisons)), strict=True))


def estimate_published_cmi(
    table: Dataset, options: AuditOptions, fit: CrossFit, key: ResultKey
) -> Inference | NotEstimable:
    """Return `cmi`, with no interval, by the published estimator `options.cmi_method`."""
    design, group_count = (
        fit.design,
        len(fit.comparison_set.attributes[key.attribute].fitted_groups),
    )

    def select_observations(features: Floats, targets: Targets, weights: Floats) -> Observations:
        outcome, classes = targets.outcomes[key.outcome].astype(int), targets.groups[key.attribute]
        return Observations(features, outcome, classes, weights).take(classes < group_count)

    training = select_observations(design.features, fit.targets, design.weights)
    if options.cmi_method == "knn":
        if np.ptp(training.weights) > 0:
            raise InputError("cmi_method 'knn' cannot use weights. Use the default method.")
        terms = compute_neighbor_terms(training, design.is_categorical)
        return Inference(max(float(terms.mean()), 0), None, None)

    if options.split:
        parts = (
            fit.assignment.read_scored_rows(part).rows for part in enumerate(table.row_loaders)
        )
        splits = [
            (
                training,
                select_observations(
                    p.features, fit.comparison_set.build_targets(p), p.sample.sample_weight
                ),
            )
            for p in parts
        ]
    else:
        folds = design.folds[fit.targets.groups[key.attribute] < group_count]
        splits = [(training.take(folds != k), training.take(folds == k)) for k in np.unique(folds)]
    cell_sizes = [np.unique(train.cells, return_counts=True)[1].min() for train, _ in splits]
    if min(cell_sizes) < CALIBRATION_FOLDS:
        return NotEstimable("an outcome is too rare in one group to calibrate a classifier")
    estimator = build_default_classifier() if options.learner is None else options.learner
    learner = UserLearner(estimator, "learner", options.seed, table.build_feature_frame)
    shared = (learner, learner.build_encoder(design), options.cmi_method == "separate")
    terms = np.concatenate(list(run_jobs(compute_classifier_terms, shared, splits, "Classifying")))
    weights = np.concatenate([test.weights for _, test in splits])
    return Inference(float(np.average(terms, weights=weights)), None, None)

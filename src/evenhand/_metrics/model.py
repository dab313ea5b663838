"""A model's metrics in each group, and the terms of the two that rank or regress its scores."""

import math
from dataclasses import replace
from functools import partial

import numpy as np

from evenhand._arrays import Bools, Floats, Ints, order_by_code, safe_divide, sum_by_code
from evenhand._linear.irls import NewtonState, NewtonStep, solve_newton
from evenhand._metrics import Metric, get_metric, register_metric, register_metrics
from evenhand._metrics.by_group import GroupMetric, ObservedRows
from evenhand._stats.averages import (
    MIN_VARIANCE_UNITS,
    build_score_interval,
    build_soft_interval,
    estimate_means,
    estimate_proportions,
)
from evenhand._stats.intervals import UNBOUNDED, IntervalEstimate, StudentInterval
from evenhand._stats.sampling import Partition
from evenhand._stats.sums import Ratio, RatioSummary, Terms

# The rows of an attribution that belong to no feature.
DIRECT_REMAINDER, FIT_REMAINDER = "(between like people)", "(missed by the lighter fits)"
REMAINDERS = DIRECT_REMAINDER, FIT_REMAINDER
# The gaps that `explain` attributes to the features.
ATTRIBUTED_GAPS = "selection_rate_gap", "mean_score_gap"

# Probabilities are clipped to this distance from 0 and 1, which have no log odds.
_MIN_PROBABILITY = 1e-6
# Newton's method squares its error, so the slope is accurate to about the square of the tolerance.
_SLOPE_TOLERANCE, _MAX_SLOPE_ITERATIONS = 3e-4, 20


def _build_auc_terms(rows: ObservedRows) -> Terms:
    """The variance is that of DeLong, DeLong and Clarke-Pearson (1988), "Comparing the areas under
    two or more correlated receiver operating characteristic curves: a nonparametric approach"."""
    assert rows.partition is not None
    soft = [_compute_auc_pseudo_values(rows, p) for p in rows.partition.split_by_membership()]
    values = np.array(soft) if soft else _compute_auc_pseudo_values(rows, rows.partition)
    return {"area": Ratio(values), "positives": Ratio(rows.outcome)}


def _build_auc_interval(area: RatioSummary, positives: RatioSummary) -> IntervalEstimate:
    """Return the score interval, whose model variance is Hanley and McNeil's in the symmetric form
    of Newcombe (2006), "Confidence intervals for an effect size measure based on the Mann-Whitney
    statistic. Part 2"."""
    auc, rate = area.estimate.value.clip(0, 1), positives.estimate.value.clip(0, 1)
    overlap = (1 - auc) / (2 - auc) + auc / (1 + auc)
    trials = safe_divide(
        area.effective_units**2 * rate * (1 - rate), 1 + (area.effective_units / 2 - 1) * overlap
    )
    misranked_count = area.sample_count * np.minimum(rate, 1 - rate) * np.minimum(auc, 1 - auc)
    interval = build_score_interval(area, trials, misranked_count, area.sample_count**2)
    return interval.exclude_where(
        (area.total_weight > 0) & (rate * (1 - rate) == 0), "only one class of outcome"
    )


def _compute_auc_pseudo_values(rows: ObservedRows, partition: Partition) -> Floats:
    """Return values whose mean in a block is its AUC, and whose residuals are influence values."""
    classes = 2 * partition.blocks + rows.outcome
    class_totals = sum_by_code(classes, partition.sample_weight, 2 * partition.block_count).reshape(
        -1, 2
    )
    placements = _compute_placements(rows, partition, class_totals)
    auc = safe_divide(
        partition.sum_by_block(partition.sample_weight * rows.outcome * placements),
        class_totals[:, 1],
    )
    centre = auc.round(14)[partition.blocks]
    weights = safe_divide(class_totals.sum(axis=1, keepdims=True), class_totals).ravel()
    return np.asarray(centre + (placements - centre) * weights[classes])


def _compute_placements(rows: ObservedRows, partition: Partition, class_totals: Floats) -> Floats:
    """Return the proportion of its block's other class that each row is correctly ranked against.

    A tie counts half. `class_totals` holds the weights of the two classes, in shape (blocks, 2).
    """
    order = np.argsort(rows.score) if rows.order is None else rows.order
    order = order[order_by_code(partition.blocks[order], partition.block_count)]
    blocks, scores, is_positive = partition.blocks[order], rows.score[order], rows.outcome[order]
    is_new = np.ones(len(order), dtype=bool)
    is_new[1:] = (blocks[1:] != blocks[:-1]) | (scores[1:] != scores[:-1])
    keys, tie_blocks = 2 * (np.cumsum(is_new) - 1) + is_positive, blocks[is_new]
    # Each class of each block sums to 1, so a small block keeps its precision after a large one.
    tie_totals = sum_by_code(keys, partition.sample_weight[order], 2 * len(tie_blocks))
    ties = safe_divide(tie_totals.reshape(-1, 2), class_totals[tie_blocks])
    is_present = class_totals != 0
    earlier_blocks: Ints = (np.cumsum(is_present, axis=0) - is_present)[tie_blocks]
    other_class_below = (np.cumsum(ties, axis=0) - earlier_blocks - ties / 2).ravel()[keys ^ 1]
    placements = np.empty(len(order))
    placements[order] = np.where(is_positive, other_class_below, 1 - other_class_below)
    return placements


def _build_slope_terms(rows: ObservedRows) -> Ratio:
    """The slope is that of a logistic regression of the outcome on the predicted log odds, as in
    Cox (1958), "Two further applications of a model for binary regression"."""
    assert rows.partition is not None
    probability = rows.score.clip(_MIN_PROBABILITY, 1 - _MIN_PROBABILITY)
    regress = partial(_regress_on_log_odds, np.log(probability / (1 - probability)), rows.outcome)
    soft = list(map(regress, rows.partition.split_by_membership()))
    return Ratio(*(map(np.array, zip(*soft, strict=True)) if soft else regress(rows.partition)))


def _build_slope_interval(summary: RatioSummary) -> IntervalEstimate:
    if summary.is_soft:
        return build_soft_interval(summary)
    common = summary.estimate, UNBOUNDED, summary.effective_rows, summary.is_clustered
    return StudentInterval(*common, lacks_interval=summary.effective_units < MIN_VARIANCE_UNITS)


def _regress_on_log_odds(
    log_odds: Floats, outcome: Bools, partition: Partition
) -> tuple[Floats, Bools, Floats]:
    """Return, for each row, its block's slope, whether that exists, and its influence on it.

    Residuals are those of leaving the unit out (MacKinnon and White, 1985, "Some
    heteroskedasticity-consistent covariance matrix estimators with improved finite sample
    properties"), since a fit to few rows follows their noise.
    """
    blocks, weights, sum_by_block = (
        partition.blocks,
        partition.sample_weight,
        partition.sum_by_block,
    )
    total_weight = sum_by_block(weights)
    x = log_odds - safe_divide(sum_by_block(weights * log_odds), total_weight)[blocks]
    sd = np.sqrt(safe_divide(sum_by_block(weights * x * x), total_weight).clip(0))
    scale = safe_divide(1.0, sd * (sd > 1e-9))
    x *= scale[blocks]
    coefficients, is_fitted = _fit_logistic_by_block(x, outcome, partition)

    probability = _predict_probabilities(coefficients, blocks, x)
    variance = probability * (1 - probability)
    curvature = weights * variance
    information = sum_by_block(curvature)
    x -= safe_divide(sum_by_block(curvature * x), information)[blocks]
    loading = x * safe_divide(1.0, sum_by_block(curvature * x * x))[blocks]
    leverage = variance * (safe_divide(1.0, information)[blocks] + loading * x)
    if partition.clusters is None:
        leverage *= safe_divide(weights, partition.sample_count)
    else:
        units = np.unique(partition.clusters * partition.block_count + blocks, return_inverse=True)[
            1
        ]
        leverage = sum_by_code(units, leverage * weights)[units]
    influence = loading * (outcome - probability) / (1 - leverage.clip(0, 0.99))
    slope = coefficients[:, 1] * scale * is_fitted
    return slope[blocks], is_fitted[blocks], influence * (total_weight * scale)[blocks]


def _fit_logistic_by_block(x: Floats, outcome: Bools, partition: Partition) -> tuple[Floats, Bools]:
    """Return intercepts and slopes in shape (blocks, 2), and whether each block converged.

    `x` has mean 0 and variance 1 in each block. Where it separates the outcomes, the slope is
    infinite and the block does not converge.
    """
    total_weight, weighted = (
        partition.sum_by_block(partition.sample_weight),
        partition.sample_weight * outcome,
    )
    positives, moment = partition.sum_by_block(weighted), partition.sum_by_block(weighted * x)
    rate = safe_divide(positives, total_weight)
    is_regular = (
        (rate > 1e-12)
        & (rate < 1 - 1e-12)
        & (partition.sum_by_block(partition.sample_weight * x * x) > 0)
    )
    rate, dropped_count = np.where(is_regular, rate, 0.5), 0

    def compute_step(state: NewtonState) -> NewtonStep:
        nonlocal partition, x, is_regular, dropped_count
        if (converged_count := int(state.is_converged.sum())) > dropped_count:
            # Later iterations pass over the rows of unconverged blocks alone.
            row_mask = ~state.is_converged[partition.blocks]
            partition, x, dropped_count = partition.take(row_mask), x[row_mask], converged_count
        probability = _predict_probabilities(state.coefficients, partition.blocks, x)
        expected = partition.sample_weight * probability
        curvature = expected - expected * probability
        curvature_x = curvature * x
        g0, g1 = (
            positives - partition.sum_by_block(expected),
            moment - partition.sum_by_block(expected * x),
        )
        h00, h01, h11 = map(partition.sum_by_block, (curvature, curvature_x, curvature_x * x))
        determinant = h00 * h11 - h01 * h01
        is_regular &= state.is_converged | (determinant > 1e-12 * total_weight**2)
        direction = safe_divide(np.array([h11 * g0 - h01 * g1, h00 * g1 - h01 * g0]), determinant)
        return NewtonStep((direction * is_regular).T, 1 + np.abs(state.coefficients[:, 1]) / 2)

    # The first step from a zero slope can overshoot far when one outcome is rare.
    slope = safe_divide(moment, total_weight * rate * (1 - rate)).clip(-2, 2)
    state = solve_newton(
        compute_step,
        np.column_stack([np.log(rate / (1 - rate)), slope]),
        max_iterations=_MAX_SLOPE_ITERATIONS,
        tolerance=_SLOPE_TOLERANCE,
        must_converge=False,
    )
    return state.coefficients, state.is_converged & is_regular


def _predict_probabilities(coefficients: Floats, blocks: Ints, x: Floats) -> Floats:
    intercept, slope = coefficients.T
    return np.asarray(1 / (1 + np.exp(-(intercept[blocks] + slope[blocks] * x).clip(-700))))


def _build_error_terms(rows: ObservedRows) -> Terms:
    """The model's output minus the outcome. For decisions, the rows where they agree cancel."""
    if rows.outcome.dtype != bool:
        return {"over": Ratio(rows.score - rows.outcome)}
    over, under = rows.selected & ~rows.outcome, ~rows.selected & rows.outcome
    return {"over": Ratio(over), "under": Ratio(under)}


def _build_opposite_error_terms(rows: ObservedRows) -> Terms:
    opposite = ~rows.outcome if rows.outcome.dtype == bool else -rows.outcome
    return _build_error_terms(replace(rows, outcome=opposite))


_OUTCOME_LIMITATION = "Whether the recorded outcome is itself fair."
_MERIT_LIMITATION = "Whether the groups differ in their true outcomes."
_BASE_RATE_LIMITATION = (
    "A fault of the model alone: it moves with the group's share of positive outcomes."
)
_SIGN_LIMITATION = "Errors that are too high for some and too low for others: they cancel."

_declare_proportion = partial(
    GroupMetric, unit="share", needs=("decision", "classes"), interval=estimate_proportions
)
register_metrics(
    _declare_proportion(
        "selection_rate",
        "Selection rate",
        "The share of the group that is selected.",
        _MERIT_LIMITATION,
        terms=lambda rows: Ratio(rows.selected),
        needs=("decision",),
    ),
    _declare_proportion(
        "tpr",
        "True positive rate",
        "Among people with the positive outcome, the share that the model selects.",
        _OUTCOME_LIMITATION,
        terms=lambda rows: Ratio(rows.selected & rows.outcome, rows.outcome),
        empty_reason="nobody with the positive outcome",
    ),
    _declare_proportion(
        "fpr",
        "False positive rate",
        "Among people without the positive outcome, the share that the model selects.",
        _OUTCOME_LIMITATION,
        terms=lambda rows: Ratio(rows.selected & ~rows.outcome, ~rows.outcome),
        empty_reason="nobody without the positive outcome",
        measures_error=True,
        higher_is_worse=True,
    ),
    _declare_proportion(
        "fnr",
        "False negative rate",
        "Among people with the positive outcome, the share that the model misses.",
        _OUTCOME_LIMITATION,
        terms=lambda rows: Ratio(~rows.selected & rows.outcome, rows.outcome),
        empty_reason="nobody with the positive outcome",
        higher_is_worse=True,
    ),
    _declare_proportion(
        "ppv",
        "Positive predictive value",
        "Among people whom the model selects, the share with the positive outcome.",
        _BASE_RATE_LIMITATION,
        terms=lambda rows: Ratio(rows.outcome & rows.selected, rows.selected),
        empty_reason="nobody selected",
        measures_error=True,
    ),
    _declare_proportion(
        "npv",
        "Negative predictive value",
        "Among people whom the model passes over, the share without the positive outcome.",
        _BASE_RATE_LIMITATION,
        terms=lambda rows: Ratio(~rows.outcome & ~rows.selected, ~rows.selected),
        empty_reason="nobody passed over",
        measures_error=True,
    ),
    _declare_proportion(
        "accuracy",
        "Accuracy",
        "The share of the group whose outcome the model gets right.",
        "Which kind of error the group suffers.",
        terms=lambda rows: Ratio(rows.selected == rows.outcome),
        measures_error=True,
    ),
    GroupMetric(
        "mean_score",
        "Mean score",
        "The group's average prediction.",
        _MERIT_LIMITATION,
        "score",
        needs=("score",),
        terms=lambda rows: Ratio(-rows.score if rows.is_negated else rows.score),
        interval=estimate_means,
    ),
    GroupMetric(
        "calibration",
        "Calibration",
        "The group's average predicted probability minus its share of positive outcomes.",
        _SIGN_LIMITATION,
        "share",
        needs=("score", "probability", "classes"),
        terms=lambda rows: {"predicted": Ratio(rows.score), "observed": Ratio(rows.outcome)},
        combine=lambda predicted, observed: predicted - observed,
        limits=(-1.0, 1.0),
        is_signed=True,
    ),
    GroupMetric(
        "calibration_slope",
        "Calibration slope",
        "The slope of the outcome's log odds on the predicted log odds. It is 1 if probabilities "
        "can be taken at face value, under 1 if they are too extreme, and over 1 if too timid.",
        "Whether probabilities run high or low.",
        "slope",
        needs=("score", "probability", "classes"),
        terms=_build_slope_terms,
        interval=_build_slope_interval,
        is_ranked=True,
        empty_reason="no overlap between the probabilities of its two outcomes",
        # A score two deviations out, and wrong: a residual of 1, where the usual is at most 1/2.
        score_effect=4.0,
        measures_error=True,
    ),
    GroupMetric(
        "auc",
        "AUC",
        "The chance that a member with the positive outcome scores above a member without it.",
        "How the group's scores stand beside another group's.",
        "index",
        needs=("score", "classes"),
        terms=_build_auc_terms,
        interval=_build_auc_interval,
        is_ranked=True,
        measures_error=True,
    ),
    GroupMetric(
        "mae",
        "Mean absolute error",
        "The average distance between prediction and outcome.",
        "Whether predictions run high or low.",
        "outcome",
        needs=("score", "quantity"),
        terms=lambda rows: Ratio(np.abs(rows.score - rows.outcome)),
        interval=estimate_means,
        limits=(0.0, math.inf),
        measures_error=True,
        higher_is_worse=True,
    ),
    GroupMetric(
        "bias",
        "Bias",
        "The average prediction minus the average outcome.",
        _SIGN_LIMITATION,
        "outcome",
        needs=("score", "quantity"),
        terms=lambda rows: Ratio(rows.score - rows.outcome),
        interval=estimate_means,
        is_signed=True,
    ),
)

# Each overall metric and its `GroupMetric`. Models are ranked by the first that all of them have.
OVERALL_METRICS = {f"overall_{name}": name for name in ("accuracy", "auc", "mae")}
for _name, _label, _meaning in (
    ("accuracy", "accuracy", "The share of all people whose outcome the model gets right."),
    ("auc", "AUC", "The chance that anyone with the positive outcome outscores anyone without."),
    ("mae", "mean absolute error", "The average distance of everyone's prediction from the truth."),
):
    _base = get_metric(_name)
    register_metric(
        Metric(
            *(f"overall_{_name}", f"Overall {_label}", _meaning, "How any one group fares."),
            _base.unit,
            estimator="overall_means",
            family="model",
            needs=(*_base.needs, "rivals"),
            higher_is_worse=_base.higher_is_worse,
            measures_error=True,
        )
    )

AMPLIFICATION = register_metric(
    GroupMetric(
        "amplification",
        "Gap added by the model",
        "The gap in the model's decisions minus the gap in the true outcomes, on the same people.",
        _OUTCOME_LIMITATION,
        "outcome",
        form="gap",
        needs=("truth",),
        terms=_build_error_terms,
        combine=lambda over, under=None: over if under is None else over - under,
    )
)
# The model's gap plus the data's. The model's is the larger just when this has the same sign.
COMBINED_GAP = replace(AMPLIFICATION, name="combined_gap", terms=_build_opposite_error_terms)

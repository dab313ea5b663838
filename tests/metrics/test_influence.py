"""Each influence function against a numerical derivative of its estimand.

The distribution is discrete, so a table with one weighted row for each cell is exactly it.
"""

import numpy as np
import pytest
from scipy.special import ndtr

from evenhand._estimators.residuals import Contrast
from evenhand._metrics import get_metric
from evenhand._metrics.blind_gaps import DecisionBoundary
from evenhand._metrics.fitted import FittedComparison, GroupNuisances, JointNuisances, PairNuisances
from evenhand._stats.sampling import Partition, Sample

POINTS, GROUPS, BANDWIDTH, STEP = 5, 3, 0.15, 1e-6
X, G, Y = (axis.ravel() for axis in np.indices((POINTS, GROUPS, 2)))


def compute_estimand(distribution, metric, rule):
    """Compare group 1 with group 0. `distribution` has shape (points, groups, outcomes)."""
    mean = distribution[..., 1].sum(axis=1) / distribution.sum(axis=(1, 2))

    def compute_gap(values, weights):
        levels = values @ weights / weights.sum(axis=0)
        return levels[1] - levels[0]

    totals, positives = distribution.sum(axis=2), distribution[..., 1]
    if metric == "adjusted_gap":
        rates, pair_totals = positives / totals, totals[:, :2]
        return np.average(
            rates[:, 1] - rates[:, 0], weights=pair_totals.prod(axis=1) / pair_totals.sum(axis=1)
        )
    if metric == "unexplained_gap":
        return np.diff(positives.sum(axis=0) / totals.sum(axis=0))[0] - compute_gap(mean, totals)
    if metric == "cmi":
        product = totals[..., None] * distribution.sum(axis=1, keepdims=True)
        return (
            distribution
            * np.log(distribution * distribution.sum(axis=(1, 2), keepdims=True) / product)
        ).sum()
    values = mean if metric.startswith("prob_") else rule(mean)
    return compute_gap(values, positives if metric.endswith("opportunity") else totals)


def differentiate_estimand(distribution, metric, rule):
    """Return the derivative toward a point mass at each cell."""
    directions = np.eye(distribution.size).reshape(-1, *distribution.shape) - distribution
    forward, backward = (
        np.array(
            [
                compute_estimand(distribution + step * direction, metric, rule)
                for direction in directions
            ]
        )
        for step in (STEP, -STEP)
    )
    return (forward - backward) / (2 * STEP)


class CellMeans:
    """The true nuisance fit of a discrete distribution, which is its own residualizer."""

    outcome_offset = 0.0

    def __init__(self, counts):
        self.counts, self.residualizer, self.sample = counts, self, Sample(len(X), counts=counts)

    def residualize(self, column):
        return column - (np.bincount(X, self.counts * column) / np.bincount(X, self.counts))[X]

    def residualize_positives(self, member):
        return self.residualize(member * Y)

    def build_instrument(self, group_residual):
        return group_residual

    def compute_score_scale(self, instrument):
        return 1.0

    def compute_covariance_scale(self, of_outcome=False):
        return 1.0


def estimate_metric(distribution, metric):
    """Return the estimate with true nuisances, and its influence function at each cell."""
    marginal = distribution.sum(axis=(1, 2))[:, None]
    propensities, joints = (
        (distribution.sum(axis=2) / marginal)[X].T,
        (distribution[..., 1] / marginal)[X].T,
    )
    counts = 1e12 * distribution.ravel()
    if metric == "cmi":
        rows = JointNuisances(
            1.0 * Y, np.arange(GROUPS)[:, None] == G, propensities, joints, 0 * joints
        )
    elif get_metric(metric).is_residualized:
        row_mask = (G < 2) | (get_metric(metric).estimator == "conditional_covariances")
        counts = counts * row_mask
        rows = Contrast(1.0 * Y, G == 1, G == 0, CellMeans(counts))
    else:
        sides = (GroupNuisances(code == G, propensities[code], joints[code]) for code in (1, 0))
        rows = PairNuisances(1.0 * Y, joints.sum(axis=0), *sides)
    declaration = get_metric(metric)
    comparison = FittedComparison(
        {metric: declaration}, {metric: DecisionBoundary(0.5, BANDWIDTH)}, 1e12, 1.0, True
    )
    partition = Partition.from_sample(Sample(distribution.size, counts=counts))
    sums = comparison.compute_sums(rows, partition, by_unit=True, checks=False)
    result = declaration.combine(comparison.collect_summaries(sums, metric))[0]
    return result.value, result.influence / np.sqrt(counts).clip(1) * 1e12


@pytest.fixture(params=range(3))
def distribution(request):
    cells = np.random.default_rng(request.param).dirichlet(np.full(POINTS * GROUPS * 2, 2.0))
    return cells.reshape(POINTS, GROUPS, 2)


@pytest.mark.parametrize(
    "metric", ["prob_parity", "prob_opportunity", "unexplained_gap", "adjusted_gap", "cmi"]
)
def test_smooth_metrics(distribution, metric):
    value, influence = estimate_metric(distribution, metric)
    assert value == pytest.approx(compute_estimand(distribution, metric, None))
    assert influence == pytest.approx(differentiate_estimand(distribution, metric, None), abs=1e-6)


@pytest.mark.parametrize("metric", ["parity", "opportunity"])
def test_thresholded_metrics(distribution, metric):
    """The rule keeps its hard values, and moves as its kernel-smoothed version does."""
    start = distribution[..., 1].sum(axis=1) / distribution.sum(axis=(1, 2))

    def apply_rule(mean):
        return (start >= 0.5) + ndtr((mean - 0.5) / BANDWIDTH) - ndtr((start - 0.5) / BANDWIDTH)

    value, influence = estimate_metric(distribution, metric)
    assert value == pytest.approx(
        compute_estimand(distribution, metric, lambda mean: 1.0 * (mean >= 0.5))
    )
    assert influence == pytest.approx(
        differentiate_estimand(distribution, metric, apply_rule), abs=1e-6
    )

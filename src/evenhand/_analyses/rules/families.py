"""Families of rules: one threshold, a threshold for each group, and a constrained classifier.

Each has `find_best(max_utilization)`. It returns the allowed rule of greatest utility whose planned
utilization is within that bound, or else the nearest to it, or None if no rule is allowed.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from typing import NamedTuple

import numpy as np

from evenhand._analyses.rules.limits import FairnessLimits, get_rate_metric
from evenhand._analyses.rules.refitting import ProbabilityModel, Refit
from evenhand._analyses.rules.rule import (
    Formula,
    RuleInputs,
    ShiftedFormula,
    ThresholdFormula,
    build_shift_terms,
)
from evenhand._arrays import Bools, Floats, Ints, safe_divide, sum_by_code
from evenhand._linear.irls import fit_logistic
from evenhand._metrics.catalog import IMPACT_RATIO

# A rule keeps at least these fractions of the current rule's rate of its rarer decision, and of
# its utility over that of the better constant rule.
_MIN_RATE_FRACTION, _MIN_UTILITY_FRACTION = 1 / 4, 1 / 3

_QUANTILE_COUNT, _QUANTILE_SAMPLE_SIZE, _BUCKET_COUNT = 160, 20_000, 8192
_CALIBRATION_STEPS, _CALIBRATION_PENALTIES = 10, np.array([0.01, 0.1, 1.0])
# With over two groups, two that are within the limit of the anchor may exceed it between them.
_TIGHTENING_FACTORS = (1.0, 0.9, 0.8, 0.65, 0.5, 0.0)

# The scale of the logistic that smooths the step, in standard deviations of the index, at n = 1.
_BANDWIDTH = 0.8
# The cost of a unit of excess utilization. Utility, in standard deviations, is under 1.
_EXCESS_PENALTY = 5.0
_FINITE_DIFFERENCE_STEP = 1e-6
_MAX_ROUNDS, _TOLERANCE = 8, 0.01


@dataclass(frozen=True, eq=False)
class RuleObjective:
    """The utility of a rule, for which a selection breaks even at an outcome probability of `cost`.

    A `cost` of 0.5 maximises accuracy. `current` is the weight that the current rule selects.
    """

    limits: FairnessLimits
    cost: float
    current: Floats

    @cached_property
    def min_rate(self) -> float:
        """The least proportion of all people that a rule must select, and must reject."""
        rate = float(self.limits.compute_selection_rate(self.current))
        return _MIN_RATE_FRACTION * min(rate, 1 - rate)

    def compute_utility(self, selected: Floats) -> Floats:
        """Return the utility of each rule in `selected`, of shape (..., cells, 2)."""
        return self.limits.compute_utility(selected, self.cost)

    def is_allowed(self, selected: Floats) -> Bools:
        """Return whether each rule in `selected` is far enough from a constant decision."""
        rate = self.limits.compute_selection_rate(selected)
        constant_utility = max(float(self.compute_utility(self.limits.weights)), 0.0)
        advantage = max(float(self.compute_utility(self.current)) - constant_utility, 0.0)
        min_utility = constant_utility + _MIN_UTILITY_FRACTION * advantage
        is_varied = np.minimum(rate, 1 - rate) >= self.min_rate
        return np.asarray(is_varied & (self.compute_utility(selected) > min_utility))


@dataclass(frozen=True, eq=False)
class Candidate:
    """A tuned rule.

    Attributes:
        formula: The rule, for new rows.
        selected: The weight that it selects, of shape (cells, 2).
        planned_utilization: Its largest utilization on smoothed rates.
        decide_rows: Returns each row's decision, from models that were fitted without that row.
    """

    formula: Formula
    selected: Floats
    planned_utilization: float
    decide_rows: Callable[[], Bools]


class ThresholdSweep:
    """The weight selected at each of a grid of round `thresholds` on `score`.

    `exact`, `smoothed` and `expected` have shape (thresholds, cells, 2). `default_index` is the
    index of the `default` threshold, which the grid includes.
    """

    def __init__(self, limits: FairnessLimits, score: Floats, default: float) -> None:
        self.limits, self.score = limits, score
        self.thresholds = np.unique(np.append(_list_round_quantiles(score), default))
        self.default_index = int(np.searchsorted(self.thresholds, default))
        keys = _assign_bins(self.thresholds, score) * limits.weights.size + limits.cell_outcomes
        bin_count = len(self.thresholds) + 1
        binned = sum_by_code(
            keys, limits.rows.sample.sample_weight, bin_count * limits.weights.size
        )
        self.exact = _sum_upper_bins(binned.reshape(bin_count, -1, 2))

    @cached_property
    def smoothed(self) -> Floats:
        """`exact` after local linear regression on the rank, which preserves large ties.

        The bandwidth, in arcsines of the rank, is the cell's size to the power -1/3, as suits a
        distribution function (Azzalini, 1981, "A note on the estimation of a distribution function
        and quantiles by a kernel method").
        """
        limits = self.limits
        rank = limits.compute_selection_rate(self.exact).clip(0, 1)
        angle = np.arcsin(np.sqrt(rank))
        squared_distance, offset = (angle[:, None] - angle) ** 2, rank - rank[:, None]
        effective_sizes = limits.weights.sum(axis=1) ** 2 / limits.squared_weights.sum(axis=1)
        smoothed = np.empty_like(self.exact)
        for cell, size in enumerate(effective_sizes):
            kernel = np.exp(np.maximum(squared_distance * (-0.5 * size ** (2 / 3)), -40))
            kernel /= kernel.sum(axis=1, keepdims=True)
            mean = (kernel * offset).sum(axis=1, keepdims=True)
            variance = (kernel * (offset - mean) ** 2).sum(axis=1, keepdims=True) + 1e-12
            kernel *= 1 - mean * (offset - mean) / variance
            smoothed[:, cell] = kernel @ self.exact[:, cell]
        return np.asarray(smoothed.clip(0, limits.weights))

    @cached_property
    def expected(self) -> Floats:
        """`smoothed`, with the outcomes that a calibration curve predicts.

        Utility is flat near its maximum, so noise in the observed outcomes would determine the
        maximiser and bias the maximum upwards.
        """
        weights = self._split_into_bins(self.smoothed).sum(axis=2, keepdims=True)
        probability = self._fit_calibration(self._split_into_bins(self.exact))
        return _sum_upper_bins(weights * np.stack([1 - probability, probability], axis=2))

    def estimate_default_probability(self) -> float:
        """Return the probability of the positive outcome at a score equal to the default."""
        pooled = self._fit_calibration(self._split_into_bins(self.exact).sum(axis=1, keepdims=True))
        return float(pooled[self.default_index : self.default_index + 2].mean())

    def _split_into_bins(self, selected: Floats) -> Floats:
        """Invert `_sum_upper_bins`."""
        return -np.diff(selected, axis=0, prepend=self.limits.weights[None], append=0)

    def _fit_calibration(self, binned: Floats) -> Floats:
        """Map weights of shape (bins, cells, 2) to outcome probabilities of shape (bins, cells).

        Each cell has a logistic regression, quadratic in the log odds if the score is a
        probability, and otherwise in its normal score.
        """
        from scipy.special import expit, logit, ndtri

        limits, weights = self.limits, binned.sum(axis=2).T
        counts = weights * limits.weights.sum() / limits.squared_weights.sum()
        if self.thresholds[0] >= 0 and self.thresholds[-1] <= 1:
            edges = np.concatenate([[0], self.thresholds, [1]])
            position = logit(((edges[1:] + edges[:-1]) / 2).clip(1e-4, 1 - 1e-4))
        else:
            ranks = (counts.sum(axis=0).cumsum() - counts.sum(axis=0) / 2) / counts.sum()
            position = ndtri(ranks.clip(1e-4, 1 - 1e-4))
        terms, rates = position[:, None] ** np.arange(3), safe_divide(binned[:, :, 1].T, weights)
        coefficients = fit_logistic(
            terms,
            rates,
            counts,
            _CALIBRATION_PENALTIES,
            max_iterations=_CALIBRATION_STEPS,
            tolerance=None,
        )
        return np.asarray(expit(terms @ coefficients.T))


def _sum_upper_bins(binned: Floats) -> Floats:
    """Return the total above each boundary between the bins along the first axis."""
    return np.asarray(binned[::-1].cumsum(axis=0)[::-1][1:])


def _list_round_quantiles(score: Floats) -> Floats:
    """Return quantiles, denser in the tails, each rounded down but above the previous one."""
    ordered = np.sort(score[:: max(len(score) // _QUANTILE_SAMPLE_SIZE, 1)])
    positions = np.sin(np.linspace(0, np.pi / 2, _QUANTILE_COUNT)) ** 2 * (len(ordered) - 1)
    values = np.unique(ordered[positions.round().astype(int)])
    scale = 10.0 ** np.ceil(0.3 - np.log10(np.diff(values))).clip(0, 22)
    return np.asarray(np.minimum(np.floor(values[1:] * scale + 1e-6) / scale, values[1:]))


def _assign_bins(thresholds: Floats, score: Floats) -> Ints:
    """Return the number of `thresholds` at or below each score.

    A lookup in equal buckets answers most scores. Those in a threshold's bucket are searched for.
    """
    low, high = thresholds[0], thresholds[-1]
    scale = _BUCKET_COUNT / (high - low or 1)
    threshold_buckets, score_buckets = (
        ((values.clip(low, high) - low) * scale).astype(np.intp) for values in (thresholds, score)
    )
    bucket_bins = np.searchsorted(threshold_buckets, np.arange(_BUCKET_COUNT + 1))
    bucket_bins[threshold_buckets] = -1
    bins: Ints = bucket_bins[score_buckets]
    unresolved = np.flatnonzero(bins < 0)
    bins[unresolved] = np.searchsorted(thresholds, score[unresolved], side="right")
    return bins


@dataclass(frozen=True, eq=False)
class CommonThreshold:
    """Rules with one threshold on the score of `sweep`, which is the output of `model` if given."""

    kind: str
    objective: RuleObjective
    sweep: ThresholdSweep
    inputs: RuleInputs
    model: ProbabilityModel | None = None

    def find_best(self, max_utilization: float) -> Candidate | None:
        sweep, limits = self.sweep, self.sweep.limits
        rules, cells = self._list_rules(max_utilization), np.arange(len(limits.cell_keys))
        exact = sweep.exact[rules, cells]
        if not (is_allowed := self.objective.is_allowed(exact)).any():
            return None
        utilizations = limits.compute_utilizations(sweep.smoothed[rules, cells]).max(axis=-1)
        utilizations = np.where(is_allowed, utilizations, np.inf)
        is_feasible = utilizations <= max(max_utilization, utilizations.min())
        utilities = self.objective.compute_utility(sweep.expected[rules, cells])
        best = np.argmax(np.where(is_feasible, utilities, -np.inf))
        formula = self._build_formula(sweep.thresholds[rules[best]].tolist())
        decide_rows = partial(formula.apply_thresholds, sweep.score, self.inputs)
        return Candidate(formula, exact[best], float(utilizations[best]), decide_rows)

    def _list_rules(self, max_utilization: float) -> Ints:
        """Return indices into `sweep.thresholds`, of shape (rules, cells)."""
        return np.asarray(np.indices(self.sweep.exact.shape[:2])[0])

    def _build_formula(self, cell_thresholds: list[float]) -> ThresholdFormula:
        return ThresholdFormula(cell_thresholds[0], {}, self.model)


class GroupThresholds(CommonThreshold):
    """Rules with a threshold for each complete cell. Other rows keep the default threshold.

    Given the threshold of an anchor cell, the best threshold of each other cell is found alone.
    """

    def _list_rules(self, max_utilization: float) -> Ints:
        threshold_count, cell_count, _ = self.sweep.exact.shape
        blocks = []
        for anchor, rankings in self._rankings.items():
            for factor in _TIGHTENING_FACTORS if cell_count > 2 else _TIGHTENING_FACTORS[:1]:
                rules = np.full((threshold_count, cell_count), self.sweep.default_index)
                rules[:, anchor] = np.arange(threshold_count)
                for cell, (order, minima) in rankings.items():
                    is_feasible = minima <= np.maximum(max_utilization * factor, minima[:, -1:])
                    rules[:, cell] = order[is_feasible.argmax(axis=1)]
                blocks.append(rules)
        return np.concatenate(blocks)

    @cached_property
    def _rankings(self) -> dict[int, dict[int, tuple[Ints, Floats]]]:
        """By anchor and other cell: the cell's thresholds in order of decreasing utility, and the
        running minimum of their utilization, of shape (anchor thresholds, cell thresholds)."""
        sweep, limits = self.sweep, self.sweep.limits
        rates = {n: limits.compute_rates(n, sweep.smoothed, by_group=False) for n in limits.limits}
        anchors = {limits.reference_cell}
        if IMPACT_RATIO in rates and len(limits.cell_keys) > 2:
            anchors.add(
                int(np.argmax(rates[IMPACT_RATIO][0, sweep.default_index] * limits.is_complete))
            )

        def rank_thresholds(anchor: int, cell: int) -> tuple[Ints, Floats]:
            utilities = self.objective.compute_utility(sweep.expected[:, cell, None])
            order, utilizations = np.argsort(-utilities, kind="stable"), []
            for name, cell_rates in rates.items():
                pair = cell_rates[:, :, anchor, None], cell_rates[:, order, cell]
                for first, second in (pair, pair[::-1]):
                    utilizations.append(limits.compare_rates(name, first, second, limits.z))
            return order, np.minimum.accumulate(np.max(utilizations, axis=0), axis=1)

        cells = np.flatnonzero(limits.is_complete).tolist()
        return {a: {c: rank_thresholds(a, c) for c in cells if c != a} for a in sorted(anchors)}

    def _build_formula(self, cell_thresholds: list[float]) -> ThresholdFormula:
        sweep, limits = self.sweep, self.sweep.limits
        cells = np.flatnonzero(limits.is_complete)
        by_key = {int(limits.cell_keys[cell]): cell_thresholds[cell] for cell in cells}
        return ThresholdFormula(float(sweep.thresholds[sweep.default_index]), by_key, self.model)


class _Evaluation(NamedTuple):
    """The utility, utilizations and selection rate at a point, each with its derivatives."""

    utility: float
    utility_gradient: Floats
    utilizations: Floats
    utilization_jacobian: Floats
    rate: float
    rate_gradient: Floats


class ConstrainedClassifier:
    """Rules of greatest utility within the limits that do not read the group.

    They threshold the outcome's probability, shifted by a linear function of each group's
    probability given the same columns (Menon and Williamson, 2018, "The cost of fairness in binary
    classification"). Refitting a model for every value of the multipliers tends to the same rule
    (Agarwal and others, 2018, "A reductions approach to fair classification"). Here `outcome` and
    `propensities` are fitted once, and only the multipliers are tuned.
    """

    kind = "constrained"

    def __init__(
        self, objective: RuleObjective, outcome: Refit, propensities: Sequence[Refit]
    ) -> None:
        limits, sample = objective.limits, objective.limits.rows.sample
        self._objective, self._limits, self._probability = objective, limits, outcome.out_of_fold
        by_outcome = any("classes" in get_rate_metric(name).needs for name in limits.limits)
        models = [refit.model for refit in propensities]
        self._build_formula = partial(ShiftedFormula, outcome.model, models, by_outcome)
        cell_probabilities = np.array([refit.out_of_fold for refit in propensities])
        self._terms = build_shift_terms(self._probability, cell_probabilities, by_outcome)
        self._scale = float(self._probability.std()) or 1.0
        self._bandwidth = _BANDWIDTH * sample.effective_size ** (-1 / 3)
        # Orthonormal terms make the problem as well conditioned for a weak proxy as for a strong.
        eigenvalues, eigenvectors = np.linalg.eigh(self._terms @ self._terms.T / sample.row_count)
        is_nonzero = eigenvalues > 1e-10 * eigenvalues.max()
        self._whitening = eigenvectors[:, is_nonzero] / np.sqrt(eigenvalues[is_nonzero])
        self._basis = self._whitening.T @ self._terms
        self._row_utility = (self._probability - objective.cost) / self._scale
        self._expected_weights = _allocate_weights(limits, self._probability, cell_probabilities)
        self._solutions = {np.inf: np.zeros(is_nonzero.sum())}

    def find_best(self, max_utilization: float) -> Candidate | None:
        """Derivatives use only the probabilities. Observed groups and outcomes set only an offset.

        Derivatives of observed rates would let the solver overfit, and widen the gap on new data.
        """
        nearest = min(self._solutions, key=lambda bound: abs(bound - max_utilization))
        point = self._solutions[nearest]
        offset, observed = self._measure_offset(point)
        for _ in range(_MAX_ROUNDS):
            point, predicted = self._solve_program(point, offset, max_utilization - _TOLERANCE)
            offset, observed = self._measure_offset(point)
            is_inactive = max(predicted, observed) < max_utilization - 2 * _TOLERANCE
            if is_inactive or abs(observed - predicted) < _TOLERANCE:
                break
        self._solutions[max_utilization] = point
        coefficients = self._scale * self._whitening @ point
        coefficients[0] -= self._objective.cost
        decisions = self._probability + coefficients @ self._terms >= 0
        selected = self._limits.sum_selected(decisions)
        if not self._objective.is_allowed(selected):
            return None
        return Candidate(self._build_formula(coefficients), selected, observed, lambda: decisions)

    def _measure_offset(self, point: Floats) -> tuple[Floats, float]:
        """Return the observed minus the expected selected weight, and the observed utilization."""
        decisions = self._smooth_decisions(point)[0]
        selected = self._limits.sum_selected(decisions)
        offset = selected - (self._expected_weights @ decisions).reshape(-1, 2)
        return offset, float(self._limits.compute_utilizations(selected).max())

    def _solve_program(self, start: Floats, offset: Floats, bound: float) -> tuple[Floats, float]:
        """Return the point of greatest utility within utilization `bound`, and its utilization.

        The last variable is the excess over `bound`, which keeps the program feasible.
        """
        from scipy.optimize import minimize

        evaluate = lru_cache(1)(lambda *point: self._evaluate_point(np.array(point), offset))
        min_rate = self._objective.min_rate

        def compute_constraints(variables: Floats) -> Floats:
            state = evaluate(*variables[:-1])
            rate_constraints = np.array([state.rate, 1 - state.rate]) / min_rate - 1.05
            return np.append(bound + variables[-1] - state.utilizations, rate_constraints)

        def compute_jacobian(variables: Floats) -> Floats:
            state = evaluate(*variables[:-1])
            gradient = state.rate_gradient / min_rate
            jacobian = np.vstack([-state.utilization_jacobian, gradient, -gradient])
            return np.column_stack([jacobian, np.arange(len(jacobian)) < len(state.utilizations)])

        solution = minimize(
            lambda variables: _EXCESS_PENALTY * variables[-1] - evaluate(*variables[:-1]).utility,
            np.append(start, max(evaluate(*start).utilizations.max() - bound, 0)),
            jac=lambda x: np.append(-evaluate(*x[:-1]).utility_gradient, _EXCESS_PENALTY),
            bounds=[*[(-3, 3)] * len(start), (0, None)],
            constraints={"type": "ineq", "fun": compute_constraints, "jac": compute_jacobian},
            method="SLSQP",
            options={"maxiter": 40, "ftol": 2e-5},
        )
        return solution.x[:-1], float(evaluate(*solution.x[:-1]).utilizations.max())

    def _smooth_decisions(self, point: Floats) -> tuple[Floats, Floats]:
        """Return each row's smoothed decision, and its derivatives of shape (coordinates, rows)."""
        index = self._row_utility + point @ self._basis
        # The index is standardised, or shrinking it would imitate a randomised rule.
        centred = index - index.mean()
        scale = np.sqrt(centred @ centred / len(index)) + 1e-12
        log_scale_gradient = self._basis @ centred / (len(index) * scale**2)
        step = np.tanh(index / (2 * scale * self._bandwidth))
        density = (1 - step * step) / (4 * scale * self._bandwidth)
        return (1 + step) / 2, (self._basis - log_scale_gradient[:, None] * index) * density

    def _evaluate_point(self, point: Floats, offset: Floats) -> _Evaluation:
        limits, total_weight = self._limits, self._limits.weights.sum()
        decisions, decision_gradients = self._smooth_decisions(point)
        weighted_utility = limits.rows.sample.sample_weight * self._row_utility / total_weight
        selected = (self._expected_weights @ decisions).reshape(-1, 2) + offset
        gradients = decision_gradients @ self._expected_weights.T
        perturbed = selected + _FINITE_DIFFERENCE_STEP * gradients.reshape(len(point), -1, 2)
        stacked = np.concatenate([selected[None], perturbed]).clip(0, limits.weights)
        utilizations = limits.compute_utilizations(stacked)
        return _Evaluation(
            float(decisions @ weighted_utility),
            decision_gradients @ weighted_utility,
            utilizations[0],
            (utilizations[1:] - utilizations[0]).T / _FINITE_DIFFERENCE_STEP,
            float(selected.sum() / total_weight),
            gradients.sum(axis=1) / total_weight,
        )


def _allocate_weights(limits: FairnessLimits, probability: Floats, propensities: Floats) -> Floats:
    """Divide each row's weight among cells and outcomes by probability: shape (2 × cells, rows)."""
    cells = np.ones((len(limits.cell_keys), len(probability)))
    cells[limits.compared_cells] = propensities
    cells[limits.reference_cell] = (1 - propensities.sum(axis=0)).clip(1e-3)
    joint: Floats = (
        cells[:, None] * [1 - probability, probability] * limits.rows.sample.sample_weight
    )
    joint *= (limits.weights / joint.sum(axis=2))[:, :, None]
    return np.asarray(joint.reshape(-1, len(probability)))

"""The direct and indirect paths from a sensitive attribute to the target.

The direct gap is the mean change in the target, over the rows of both groups, when only the
attribute goes from the reference's value to the group's (Pearl 2001, "Direct and indirect
effects"). A surrogate's change is corrected by its residuals (Robins, Rotnitzky and Zhao 1994,
"Estimation of regression coefficients when some regressors are not always observed"). The indirect
gap is the remainder of the difference in means.
"""

from dataclasses import dataclass
from itertools import islice

import numpy as np

from evenhand._analyses.sensitivity.column import MAX_DISCRETE_VALUES
from evenhand._analyses.sensitivity.observed import (
    Dispersion,
    clip_index,
    estimate_first_order,
    get_interval,
)
from evenhand._analyses.sensitivity.problem import Groups, ResultsByMetric
from evenhand._analyses.sensitivity.resampling import Simulation, SubsetResampling
from evenhand._analyses.sensitivity.surrogate import OUTPUT_TOLERANCE, PROBE_ROWS
from evenhand._arrays import Bools, Floats
from evenhand._stats.estimate import Estimate, NotEstimable
from evenhand._stats.intervals import Inference, Interval, compute_wald_inference

GAP_METRICS = ("direct_gap", "indirect_gap")
# At this predictability, the other inputs are taken to determine the attribute.
MAX_PREDICTABILITY = 0.98

_MAX_PROXIES, _MAX_PROXY_CANDIDATES, _MIN_PROXY_ASSOCIATION = 3, 20, 0.005
# The target depends on an input if permuting it loses this proportion of the target's variance.
_MIN_IMPORTANCE = 0.001
_MIN_GROUP_ROWS = 10
_DONOR_BINS = 16
_DEMEANING_SWEEPS = 30
# A row has full weight if its propensity is in [0.025, 0.975], for groups of equal size. Outside
# that it has an overlap weight (Li, Morgan and Zaslavsky 2018, "Balancing covariates via propensity
# score weighting").
_FULL_OVERLAP = 0.025 * 0.975 / 0.25


@dataclass(frozen=True)
class Paths:
    """The evidence on how one sensitive subset affects the target.

    Attributes:
        indirect_index: Its first-order index when the response reads a permuted value for it.
        is_ignored: Whether that permutation changed no output of the user's model.
        gaps: The `GAP_METRICS` by group code.
        proxies: The associations of the strongest proxies, by input position.
        predictability: The proportion of its variation that the other inputs explain.
    """

    indirect_index: Inference
    is_ignored: bool
    gaps: dict[int, ResultsByMetric]
    proxies: dict[int, float]
    predictability: float


def estimate_paths(resampling: SubsetResampling) -> Paths:
    simulation, associations = resampling.simulation, resampling.request.associations
    outputs = simulation.evaluate_draws(resampling.permutation)[:, 0]
    dispersion = Dispersion(outputs if np.ptp(outputs) else simulation.target, simulation.sample)
    index = estimate_first_order(dispersion, resampling.members)
    proxies = (
        (position, float(associations[position]))
        for position in resampling.complement[:_MAX_PROXY_CANDIDATES]
        if associations[position] >= _MIN_PROXY_ASSOCIATION and _is_important(simulation, position)
    )
    predictability = min(fit.predictability for fit in resampling.conditionals.values())
    return Paths(
        _scale_index(index, float(outputs.var() / simulation.target.var())),
        not simulation.surrogate and np.array_equal(outputs, simulation.response.baseline),
        _estimate_gaps(resampling),
        dict(islice(proxies, _MAX_PROXIES)),
        max(predictability, 0.0),
    )


def _scale_index(index: Inference, factor: float) -> Inference:
    """Return `index` times `factor`, which changes the variance of which it is a proportion."""

    def compute_interval(level: float) -> Interval:
        low, high = get_interval(index, level)
        return clip_index(factor * low), clip_index(factor * high)

    return Inference(clip_index(factor * index.value), None, compute_interval, index.p_value)


def _is_important(simulation: Simulation, position: int) -> bool:
    """Test an input by permutation importance (Breiman 2001, "Random forests")."""
    rows, response = np.arange(min(PROBE_ROWS, len(simulation.target))), simulation.response
    target, permuted = (
        simulation.target[rows],
        response.evaluate(rows, {position: np.roll(rows, 1)}),
    )
    variance = float(simulation.variance_terms.mean())
    increase = (target - permuted) ** 2 - (target - response.baseline[rows]) ** 2
    importance = simulation.sample.take(rows).estimate_mean(increase) / (2 * variance)
    is_significant = not simulation.surrogate or importance.value > 2 * importance.se
    return bool(importance.value > _MIN_IMPORTANCE and is_significant)


def _estimate_gaps(resampling: SubsetResampling) -> dict[int, ResultsByMetric]:
    simulation, groups = resampling.simulation, resampling.request.groups
    if not isinstance(groups, Groups) or not {*GAP_METRICS} & {*simulation.metrics}:
        return {}
    codes = [code for code in range(len(groups.labels)) if code != groups.reference]
    if simulation.surrogate and len(resampling.conditionals) > 1:
        reason = NotEstimable("a combination of so many groups needs the model")
        return dict.fromkeys(codes, dict.fromkeys(GAP_METRICS, reason))
    decomposition = _GapDecomposition(resampling, groups)
    return {code: decomposition.estimate_group(code) for code in codes}


class _GapDecomposition:
    """Splits each group's difference in means from the reference into the `GAP_METRICS`."""

    def __init__(self, resampling: SubsetResampling, groups: Groups) -> None:
        self._simulation, self._groups = resampling.simulation, groups
        self._positions, self._rng = resampling.positions, resampling.rng
        # The user's own model has no residuals to correct, and so needs no propensity.
        conditional = resampling.conditionals[self._positions[0]]
        self._conditional = conditional if self._simulation.surrogate else None

    def estimate_group(self, code: int) -> ResultsByMetric:
        simulation, rows = self._simulation, self._simulation.rows
        table_masks = [self._groups.codes == group for group in (code, self._groups.reference)]
        member, reference = (mask[rows] for mask in table_masks)
        if min(len(np.unique(rows[mask])) for mask in (member, reference)) < _MIN_GROUP_ROWS:
            reason = f"one of the two groups has under {_MIN_GROUP_ROWS} of the rows used"
            return dict.fromkeys(GAP_METRICS, NotEstimable(reason))
        weights, scores, regressor = self._compute_overlap(member, reference)
        in_pair = member | reference
        instrument = self._demean_scores(scores, in_pair) if self._conditional else scores
        is_determined = np.sum(instrument**2) <= (1 - MAX_PREDICTABILITY) * np.sum(scores**2)
        overlap_size = min(weights[member].sum(), weights[reference].sum())
        if is_determined or overlap_size < _MIN_GROUP_ROWS / 2:
            reason = "the other inputs all but determine the group, so few rows have a counterpart"
            return dict.fromkeys(GAP_METRICS, NotEstimable(reason))
        direct = self._estimate_change(reference, member, weights)
        direct -= self._estimate_change(member, reference, weights)
        if self._conditional:
            residuals = simulation.target - simulation.response.baseline
            slope = self._estimate_ratio(instrument * residuals, instrument * regressor)
            direct += slope * float(regressor[member].mean() - regressor[reference].mean())
        direct, target = direct * simulation.target_scale, simulation.table_target
        means = [
            simulation.table_sample.estimate_ratio(target * mask, mask) for mask in table_masks
        ]
        margin = OUTPUT_TOLERANCE * float(target.std())
        return {
            "direct_gap": compute_wald_inference(
                direct, margin=(margin, margin) if direct.value else (0, 0)
            ),
            "indirect_gap": compute_wald_inference(
                means[0] - means[1] - direct, margin=(margin, margin)
            ),
        }

    def _estimate_ratio(self, numerator: Floats | Bools, denominator: Floats | Bools) -> Estimate:
        """Return a ratio of means on the sampled rows, with influence values for the whole table.

        The rows were drawn in proportion to the weights, which are therefore divided out.
        """
        rows, sample = self._simulation.rows, self._simulation.table_sample
        return sample.estimate_ratio(
            np.bincount(rows, numerator, sample.row_count) / sample.sample_weight,
            np.bincount(rows, denominator, sample.row_count) / sample.sample_weight,
        )

    def _estimate_change(self, receivers: Bools, donors: Bools, weights: Floats) -> Estimate:
        """Return the `receivers`' part of the mean change on taking random `donors`' values."""
        simulation, columns = self._simulation, self._simulation.columns
        sources = np.arange(len(receivers))
        sources[receivers] = self._rng.choice(np.flatnonzero(donors), np.count_nonzero(receivers))
        replacements = {index: columns[index].codes[sources, None] for index in self._positions}
        change = simulation.evaluate_draws(replacements)[:, 0] - simulation.response.baseline
        if not self._groups.is_median_split:
            return self._estimate_ratio(weights * change, weights)
        # The part that the donated value determines is averaged over the donors, not the receivers.
        bins = columns[self._positions[0]].assign_cells(_DONOR_BINS)
        donated, bin_count = bins[sources[receivers]], int(bins.max()) + 1
        counts = np.bincount(donated, minlength=bin_count)
        means = np.bincount(donated, change[receivers], bin_count) / np.maximum(counts, 1)
        means[counts == 0] = change[receivers].mean()
        residual = self._estimate_ratio(change - receivers * means[bins[sources]], weights)
        donor_mean = self._estimate_ratio(donors * means[bins], donors)
        return residual + donor_mean * self._estimate_ratio(receivers, weights)

    def _demean_scores(self, scores: Floats, row_mask: Bools) -> Floats:
        """Center `scores` in each level of the high-cardinality inputs, which learners shrink."""
        factors = [
            column.codes
            for position, column in enumerate(self._simulation.columns)
            if position not in self._positions
            and column.is_categorical
            and column.size > MAX_DISCRETE_VALUES
        ]
        for codes in factors * (_DEMEANING_SWEEPS if len(factors) > 1 else 1):
            means = np.bincount(codes, scores) / np.maximum(np.bincount(codes, row_mask), 1)
            scores = scores - row_mask * means[codes]
        return scores

    def _compute_overlap(self, member: Bools, reference: Bools) -> tuple[Floats, Floats, Floats]:
        """Return each row's weight in the mean, its score in the correction, and the regressor."""
        in_pair, conditional = 1.0 * (member | reference), self._conditional
        if conditional is None:
            return in_pair, in_pair, in_pair
        if self._groups.is_median_split:
            centered, residuals = conditional.residualize_column()
            return in_pair * (conditional.predictability < MAX_PREDICTABILITY), residuals, centered
        probabilities, codes = conditional.estimate_probabilities()[0], conditional.column.codes
        p_member = probabilities[:, codes[np.argmax(member)]]
        p_reference = probabilities[:, codes[np.argmax(reference)]]
        propensity = p_member / np.where(in_pair, p_member + p_reference, 1)
        proportion = member.sum() / in_pair.sum()
        variance = propensity * (1 - propensity)
        clipped = np.maximum(variance, _FULL_OVERLAP * proportion * (1 - proportion))
        return in_pair * variance / clipped, in_pair * (member - propensity) / clipped, 1.0 * member

"""Total and independent indices, estimated by resampling inputs through the Rosenblatt transform.

The indices are those of Mara, Tarantola and Annoni (2015), "Non-parametric methods for global
sensitivity analysis of model output with dependent inputs".

Each row gets several draws, which two sets of weights average: two estimates of the exact
probabilities, or two independent halves of the draws. A product of the two averages then has no
Monte Carlo bias.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from evenhand._analyses.sensitivity.column import Column
from evenhand._analyses.sensitivity.observed import (
    INDEX_TOLERANCE,
    Dispersion,
    RankDispersion,
    clip_index,
    get_interval,
)
from evenhand._analyses.sensitivity.problem import Groups, Problem, ResultsByMetric, Subset
from evenhand._analyses.sensitivity.surrogate import (
    FittedMean,
    LocationScaleModel,
    Response,
    build_design,
    fit_mean,
    fit_surrogate,
)
from evenhand._analyses.sensitivity.transform import (
    AdditiveRegression,
    Conditional,
    Replacements,
    compute_design_effect,
    fit_conditionals,
    propagate_replacements,
)
from evenhand._arrays import Floats, Ints
from evenhand._stats import allowances
from evenhand._stats.estimate import Estimate, NotEstimable
from evenhand._stats.intervals import (
    Inference,
    Interval,
    compute_critical_value,
    compute_wald_inference,
)
from evenhand._stats.sampling import Sample

RESAMPLED_METRICS = ("sobol_total", "sobol_ind", "sobol_total_ind", "cvm_ind")

# Two sets of weights, each of shape (draws,) or (rows, draws).
_WeightPair = tuple[Floats, Floats]

_EVALUATION_BUDGET = 1_300_000
_MAX_ENUMERATED_VALUES = 16
# Propagation to the other inputs costs an evaluation for every value, whereas resampling one input
# leaves most rows unchanged.
_ENUMERATED_VALUES_PER_DRAW = 1.5
_BLOCK_ROWS = 8
_EFFECT_PROBE_EVALUATIONS, _MIN_EFFECT_PROBE_ROWS = 4_000, 20


@dataclass(frozen=True)
class Outputs:
    """The response under resampled inputs. `values` has shape (rows, draws)."""

    values: Floats
    weights: _WeightPair

    def compute_means(self) -> tuple[Floats, Floats]:
        """Return each row's mean over the draws, under each set of weights."""
        first, second = (np.sum(self.values * weights, axis=1) for weights in self.weights)
        return first, second

    def compute_variances(self) -> Floats:
        """Return each row's variance over the draws."""
        shifted = Outputs(self.values - self.values[:, :1], self.weights)
        squares = Outputs(shifted.values**2, self.weights).compute_means()
        first, second = shifted.compute_means()
        return (squares[0] + squares[1]) / 2 - first * second

    def compute_variance_terms(self, baseline: Floats, target: Floats) -> Floats:
        """Return one-step terms of E[Var(m | other inputs)], where m = E[`target`] = `baseline`."""
        first, second = Outputs(baseline[:, None] - self.values, self.weights).compute_means()
        return first * second + (first + second) * (target - baseline)

    def compute_rank_scores(self, target: RankDispersion, snap_to_nearest: bool = False) -> Floats:
        """Return ∫ (1{f ≤ t} − F(t))² dμ(t) plus the rank influence; F is the CDF of a row's draws.

        With `snap_to_nearest`, each output is replaced by the nearest observed target value.
        """
        row_count = len(self.values)
        ranks = np.column_stack([target.ranks, target.rank_values(self.values, snap_to_nearest)])
        order = np.argsort(ranks, axis=1)
        ranks = np.take_along_axis(ranks, order, axis=1)
        integrand = np.ones(ranks.shape)
        for weights in self.weights:
            steps = np.insert(-np.broadcast_to(weights, self.values.shape), 0, 1.0, axis=1)
            integrand *= np.cumsum(np.take_along_axis(steps, order, axis=1), axis=1)
        terms = np.sum(integrand[:, :-1] * np.diff(ranks, axis=1), axis=1) / row_count
        slopes = -np.diff(integrand, axis=1, prepend=0.0) / row_count
        return np.asarray(terms + target.compute_rank_influence(ranks, slopes))

    def compute_anova_terms(self, blocks: Ints) -> tuple[Floats, Floats]:
        """Return the interaction and row-effect terms of a two-way ANOVA in each block."""
        sizes = np.bincount(blocks)
        means = np.add.reduceat(self.values, np.cumsum(sizes) - sizes) / sizes[:, None]
        correction = np.sqrt(sizes / (sizes - 1))[blocks, None]
        centered = Outputs((self.values - means[blocks]) * correction, self.weights)
        first, second = centered.compute_means()
        return centered.compute_variances(), first * second

    def compute_main_effect_terms(self, baseline: Floats) -> Floats:
        """Return exact terms of Var(E[f | Z]) for a discrete input with enumerated values.

        A row's output is a step function of the uniform residual Z, and E[f | Z] is their mean.
        """
        values, probabilities = self.values - baseline[:, None], self.weights[0]
        values = values - np.sum(values * probabilities, axis=1, keepdims=True)
        edges = np.cumsum(probabilities, axis=1)
        knots, knot_indices = np.unique(np.append(0.0, edges), return_inverse=True)
        jumps = np.diff(values, axis=1, append=0.0)
        sums = values[:, 0].sum() + np.cumsum(np.bincount(knot_indices[1:], jumps.ravel()))
        integral = np.append(0.0, np.cumsum(sums[:-1] * np.diff(knots))) / len(baseline)
        by_value = np.diff(integral[knot_indices[1:]].reshape(edges.shape), axis=1, prepend=0.0)
        covariances = np.sum(values * by_value, axis=1)
        return np.asarray(2 * covariances - covariances.mean())


class Simulation:
    """The sampled rows, in random order, and the response on them: the model or a surrogate.

    Attributes:
        target: The target on the sampled rows. Without a model, a binary target is coded 0 and 1,
            and `target_scale` converts a difference back to the user's units.
        blocks: Codes of the runs of rows that share their draws.
        half_draw_count: The number of draws in each of the two independent halves.
        variance_terms: Terms whose mean is the variance of `target`.
        unexplained: The proportion of that variance that the response does not explain.
    """

    def __init__(
        self, problem: Problem, rows: Ints, columns: Sequence[Column], subset_count: int
    ) -> None:
        self.metrics, self.seed, row_count = problem.metrics, problem.seed, len(rows)
        self.table_target, self.table_sample, self.rows = problem.target, problem.sample, rows
        self.target, self.target_scale = problem.target[rows], 1.0
        clusters = problem.sample.take(rows).clusters
        # The copies of a row that weighted sampling drew several times form a cluster.
        if clusters is None and problem.sample.weights is not None:
            clusters = rows
        clusters = None if clusters is None else Column.from_values(clusters).codes
        self.sample, self.iid_sample = Sample(row_count, clusters=clusters), Sample(row_count)
        self.design = build_design(columns, self.sample, problem.seed)
        self.is_binary = len(values := np.unique(self.target)) == 2
        self.surrogate: FittedMean | None = None
        self.distribution: LocationScaleModel | None = None
        if problem.model:
            self.response = Response(problem.model.take(rows), self.target)
        else:
            if self.is_binary:
                self.target = 1.0 * (self.target == values[1])
                self.target_scale = float(np.ptp(values))
            self.surrogate, self.distribution = fit_surrogate(
                self.design, columns, self.target, "cvm_ind" in problem.metrics
            )
            self.response = self.surrogate.mean
        self.columns = [
            self.order_categories(column, [position]) for position, column in enumerate(columns)
        ]
        self.regression = AdditiveRegression(self.columns, self.sample)
        budget = _EVALUATION_BUDGET / (2 * row_count * subset_count * len(columns) ** 0.5)
        self.half_draw_count = max(count for count in (1, 2, 4, 8) if count <= max(budget, 1))
        self.blocks = np.arange(row_count) * max(row_count // _BLOCK_ROWS, 1) // row_count
        self.variance_terms = Dispersion(self.target).total.terms
        squared_residuals = (self.target - self.response.baseline) ** 2
        self.unexplained = self.iid_sample.estimate_ratio(squared_residuals, self.variance_terms)

    @cached_property
    def rank_dispersion(self) -> RankDispersion:
        return RankDispersion(self.target)

    @property
    def learner_error(self) -> float:
        """The surrogate's error allowance, as a proportion of the target's variance."""
        error = self.surrogate.learner_error if self.surrogate else 0.0
        return error / float(self.variance_terms.mean())

    def order_categories(self, column: Column, positions: Sequence[int]) -> Column:
        """Recode categories in order of their mean effect, which does not depend on their labels.

        `column` is the input at `positions`, or their combination. Ties are broken by the mean
        target of each category's rows.
        """
        if not column.is_categorical or column.size <= 2:
            return column
        row_count = max(_EFFECT_PROBE_EVALUATIONS // column.size, _MIN_EFFECT_PROBE_ROWS)
        row_count = min(row_count, len(self.target))
        rows = np.tile(np.arange(row_count), column.size)
        donors = dict.fromkeys(positions, np.repeat(column.example_rows, row_count))
        effects = self.response.evaluate(rows, donors).reshape(-1, row_count).mean(axis=1)
        effects = np.round((effects - effects.min()) / self.target.std(), 6)
        order = np.lexsort((np.bincount(column.codes, self.target) / column.counts, effects))
        return Column(np.argsort(order)[column.codes], column.values[order], True)

    def evaluate_draws(self, replacements: Replacements) -> Floats:
        """Return the response in shape (rows, draws)."""
        return self.response.evaluate_draws(self.columns, replacements)

    def estimate_proportion(self, part: Floats, total: Floats) -> Estimate:
        """Return the ratio of the means of `part` and `total` within [0, 1]; 0 if `total` is 0."""
        if total.sum() <= 0:
            return self.iid_sample.estimate_mean(np.zeros(len(total)))
        ratio = self.iid_sample.estimate_ratio(part, total)
        return ratio + float(min(max(ratio.value, 0.0), 1.0) - ratio.value)

    def aggregate_influence(self, estimate: Estimate) -> Estimate:
        """Cluster row-level influence values by block, whose rows share draws, and by cluster.

        See Cameron, Gelbach and Miller (2011), "Robust inference with multiway clustering".
        """
        by_block = np.bincount(self.blocks, estimate.influence)
        if self.sample.clusters is None:
            return Estimate(estimate.value, by_block, len(by_block) - 1)
        by_cluster = np.bincount(self.sample.clusters, estimate.influence)
        two_way = Estimate(estimate.value, by_block, min(len(by_block), len(by_cluster)) - 1)
        return two_way.add_variance(max(float(np.sum(by_cluster**2)) - estimate.variance, 0.0))

    def infer_index(
        self, estimate: Estimate, below: float, above: float = 0.0, variance: float = 0.0
    ) -> Inference:
        """Return a Wald interval within [0, 1].

        The margins `below` and `above`, and the extra `variance`, cover errors that have no
        influence values.
        """
        estimate = self.aggregate_influence(estimate).add_variance(variance)
        margin = (below + INDEX_TOLERANCE, above + INDEX_TOLERANCE)
        clipped = replace(estimate, value=clip_index(estimate.value))
        return compute_wald_inference(clipped, limits=(0.0, 1.0), margin=margin)


@dataclass(frozen=True)
class SubsetRequest:
    """A `subset` of inputs, its first-order index, and how well each input predicts it.

    `groups` is None unless the subset is sensitive.
    """

    subset: Subset
    sobol: Inference
    associations: Floats
    groups: Groups | NotEstimable | None


class SubsetResampling:
    """The resampled indices of one subset.

    The constructor draws and evaluates. `infer_indices` only adds the allowances, so that a
    calibration can call it repeatedly with other values.

    Attributes:
        complement: The positions of the other non-constant inputs, the strongest proxy first.
        permutation: Replacements that give each row the subset's values of the previous row.
        conditionals: The distribution of the subset given `complement`, in one or several steps.
    """

    def __init__(self, simulation: Simulation, request: SubsetRequest) -> None:
        self.simulation, self.request, columns = simulation, request, simulation.columns
        self.positions = positions = sorted(request.subset)
        self.rng = np.random.default_rng([simulation.seed, *positions])
        self.members = [columns[position] for position in positions]
        self.complement = [
            position
            for position in np.argsort(-request.associations, kind="stable").tolist()
            if position not in positions and columns[position].size > 1
        ]
        self.permutation = {index: np.roll(columns[index].codes, 1)[:, None] for index in positions}
        self._half_draw_count = max(simulation.half_draw_count, 1 if request.groups is None else 2)
        self._joint = Column.from_columns(self.members) if positions[1:] else self.members[0]
        self._is_enumerated = self._joint.size <= _MAX_ENUMERATED_VALUES
        if self._is_enumerated and len(positions) > 1:
            self._joint = simulation.order_categories(self._joint, positions)
        self.conditionals = self._fit_conditionals()
        design_effect = max(
            compute_design_effect(simulation.sample, simulation.target[:, None]),
            *(conditional.design_effect for conditional in self.conditionals.values()),
        )
        self._effective_size = len(simulation.target) / design_effect
        # The rarer values limit the precision of a fitted distribution.
        self._information = self._effective_size * min(member.impurity for member in self.members)
        self._error_proportion = 0.0
        if simulation.surrogate:
            self._error_proportion = simulation.surrogate.attribute_error(columns, self.permutation)
        self._resample_direct()
        if "sobol_total" in simulation.metrics:
            self._resample_total()

    def infer_indices(self) -> ResultsByMetric:
        """Return the requested `RESAMPLED_METRICS`, with intervals at the current allowances."""
        simulation = self.simulation
        direct, proportion = max(self._direct.value, 0.0), self._main_proportion.value
        # The proportion depends on the transform and the surrogate, which have no influence values.
        if all(member.is_continuous for member in self.members):
            transform_variance = direct**2 * 2 * proportion * (1 - proportion)
        else:
            transform_variance = direct**2 * (1 + 3 * proportion**2) / 4
        noise_variance = 4 * direct * proportion * (1 - proportion) * simulation.unexplained.value
        variance = allowances.INDEX_MAIN_SHARE * (transform_variance + noise_variance)
        main_effect = self._direct * self._main_proportion
        results: ResultsByMetric = {
            "sobol_total_ind": self._infer_direct(self._direct),
            "sobol_ind": self._infer_direct(
                main_effect, below=self._learner_error, variance=variance / self._information
            ),
        }
        if "cvm_ind" in simulation.metrics:
            is_same = simulation.is_binary
            results["cvm_ind"] = results["sobol_total_ind"] if is_same else self._infer_cvm()
        if "sobol_total" in simulation.metrics:
            results["sobol_total"] = self._infer_total()
        return results

    @property
    def _learner_error(self) -> float:
        """The part of the surrogate's error that varies with this subset."""
        return self.simulation.learner_error * self._error_proportion

    def _infer_direct(
        self, estimate: Estimate, below: float = 0.0, above: float = 0.0, variance: float = 0.0
    ) -> Inference:
        """The transform's error moves a direct index in proportion. The surrogate's lowers it."""
        optimism = max(estimate.value, 0.0) * self._compute_optimism(self.conditionals.values())
        unexplained = self.simulation.unexplained.value
        spurious = allowances.INDEX_SPURIOUS_FIT * unexplained / self._effective_size
        above += optimism + 2 * spurious + self._learner_error
        return self.simulation.infer_index(estimate, below + optimism + spurious, above, variance)

    def _compute_optimism(self, conditionals: Iterable[Conditional]) -> float:
        """Return the 2p/n of Mallows (1973), "Some comments on Cp"."""
        parameter_count = sum(fit.parameter_count * fit.design_effect for fit in conditionals)
        return 2 * parameter_count / len(self.simulation.target)

    def _infer_total(self) -> Inference:
        """Return the first-order index plus the interacting part of the remaining variance."""
        simulation, sobol = self.simulation, self.request.sobol
        proportion, unexplained = self._interaction_proportion, simulation.unexplained
        remainder, sobol_se = max(1 - sobol.value - unexplained.value, 0.0), sobol.se or 0.0
        interaction = proportion * remainder - (unexplained - unexplained.value) * proportion.value
        transform_variance = (remainder + 2 * unexplained.value) * 4 * interaction.value
        if any(not simulation.columns[index].is_continuous for index in self.complement):
            # A discrete input jumps, so the transform's error counts in full even at independence.
            transform_variance += remainder**2 / 2
        first_order_se = (1 - proportion.value) * sobol_se
        interaction_se = simulation.aggregate_influence(interaction).se
        variance = (
            first_order_se**2
            + 2 * allowances.INDEX_PARTS_CORRELATION * first_order_se * interaction_se
            + allowances.INDEX_TRANSFORM * transform_variance / self._information
        )
        sobol_margin = (
            get_interval(sobol, 0.95)[1] - sobol.value - compute_critical_value(0.95) * sobol_se
        )
        below = remainder * self._complement_optimism + self._learner_error
        # The surrogate's error counts twice: it is taken from the explained variance and added to
        # the unexplained.
        above = max(sobol_margin, 0) + 2 * self._learner_error
        total = simulation.infer_index(interaction + sobol.value, below, above, variance)
        return _bound_below(total, sobol)

    def _infer_cvm(self) -> Inference:
        """The surrogate's error is taken for noise, and ranks depend on its standard deviation."""
        error_ratio = 0.0
        if self.simulation.distribution:
            location = self.simulation.distribution.location
            error_ratio = location.learner_error / (location.residual_variance or 1.0)
        margin = self._cvm_noise * (1 - math.sqrt(1 - error_ratio))
        return self._infer_direct(self._cvm, above=margin)

    def _resample_direct(self) -> None:
        """Resample the subset from its distribution given the complement."""
        simulation, iid_sample = self.simulation, self.simulation.iid_sample
        if self._is_enumerated:
            weights = self.conditionals[self.positions[0]].estimate_probabilities()
            replacements = self._enumerate_values(weights[0])
        else:
            levels, weights = self._draw_levels(len(self.conditionals), self._half_draw_count)
            replacements = propagate_replacements(self.conditionals, simulation.columns, {}, levels)
        outputs = Outputs(simulation.evaluate_draws(replacements), weights)
        baseline, variances = simulation.response.baseline, outputs.compute_variances()
        direct_terms = outputs.compute_variance_terms(baseline, simulation.target)
        self._direct = iid_sample.estimate_ratio(direct_terms, simulation.variance_terms)
        if self._is_enumerated:
            main_terms = outputs.compute_main_effect_terms(baseline)
        else:
            main_terms = variances - outputs.compute_anova_terms(simulation.blocks)[0]
        self._main_proportion = simulation.estimate_proportion(main_terms, variances)
        self._cvm_noise = 0.0
        if simulation.distribution:
            self._estimate_noisy_cvm(simulation.distribution, replacements, weights)
        elif "cvm_ind" in simulation.metrics and not simulation.is_binary:
            target = simulation.rank_dispersion
            self._cvm = iid_sample.estimate_ratio(
                outputs.compute_rank_scores(target), target.total.scores
            )

    def _estimate_noisy_cvm(
        self, model: LocationScaleModel, replacements: Replacements, weights: _WeightPair
    ) -> None:
        """Estimate how much resampling raises the rank score of the predictive distribution."""
        target, noise_count = RankDispersion(model.location.target), len(model.noise)
        location, scale, columns = model.location.mean, model.scale, self.simulation.columns

        def compute_scores(locations: Floats, scales: Floats, pair: _WeightPair) -> Floats:
            values = locations[:, :, None] + scales[:, :, None] * model.noise
            first, second = (np.repeat(half, noise_count, -1) / noise_count for half in pair)
            outputs = Outputs(values.reshape(len(values), -1), (first, second))
            return outputs.compute_rank_scores(target, snap_to_nearest=True)

        locations = location.evaluate_draws(columns, replacements)
        reduced = compute_scores(locations, scale.evaluate_draws(columns, replacements), weights)
        one = np.ones(1)
        full = compute_scores(location.baseline[:, None], scale.baseline[:, None], (one, one))
        self._cvm = self.simulation.iid_sample.estimate_ratio(reduced - full, target.total.scores)
        self._cvm_noise = float(full.mean() / target.total.scores.mean())

    def _resample_total(self) -> None:
        """Resample the subset from its marginal distribution, and propagate to the complement."""
        simulation, columns, joint = self.simulation, self.simulation.columns, self._joint
        half_draw_count = max(self._half_draw_count // 2, 1)
        weights: _WeightPair
        if joint.size <= 2 * half_draw_count * _ENUMERATED_VALUES_PER_DRAW:
            proportions = joint.counts / len(joint.codes)
            replacements, weights = self._enumerate_values(proportions), (proportions, proportions)
        else:
            [levels], weights = self._draw_levels(1, half_draw_count)
            rows = np.argsort(joint.codes, kind="stable")[(levels * len(joint.codes)).astype(int)]
            replacements = {position: columns[position].codes[rows] for position in self.positions}
        # Only descendants of the subset are kept, since each conditional stores arrays by row.
        descendants: dict[int, Conditional] = {}
        for position, conditional in fit_conditionals(
            simulation.regression, self.complement, self.positions, self.rng
        ):
            if not conditional.parents.isdisjoint([*self.positions, *descendants]):
                descendants[position] = conditional
        replacements = propagate_replacements(descendants, columns, replacements)
        outputs = Outputs(simulation.evaluate_draws(replacements), weights)
        interaction, row_effect = outputs.compute_anova_terms(simulation.blocks)
        total = interaction + row_effect
        self._interaction_proportion = simulation.estimate_proportion(interaction, total)
        self._complement_optimism = self._compute_optimism(descendants.values())

    def _enumerate_values(self, probabilities: Floats) -> Replacements:
        """Return one draw for each value of the subset. One of probability 0 changes nothing."""
        joint, columns = self._joint, self.simulation.columns
        codes = np.where(probabilities > 0, np.arange(joint.size), joint.codes[:, None])
        return {index: columns[index].codes[joint.example_rows[codes]] for index in self.positions}

    def _draw_levels(self, dimension: int, half_draw_count: int) -> tuple[Floats, _WeightPair]:
        """Return uniform levels of shape (`dimension`, rows, draws), and the halves' weights.

        Each block of rows gets two independent scrambled Sobol' nets of `half_draw_count` points.
        """
        from scipy.stats import qmc

        blocks, halves = self.simulation.blocks, []
        point_count = (int(blocks.max()) + 1) * half_draw_count
        for _ in range(2):
            points = qmc.Sobol(dimension, rng=self.rng).random_base2((point_count - 1).bit_length())
            nets = points[:point_count].reshape(-1, half_draw_count, dimension)
            halves.append(self.rng.permutation(nets))
        levels = np.moveaxis(np.concatenate(halves, axis=1)[blocks], 2, 0)
        weights = np.repeat([1 / half_draw_count, 0.0], half_draw_count)
        return levels, (weights, weights[::-1])

    def _fit_conditionals(self) -> dict[int, Conditional]:
        regression, column, prediction = self.simulation.regression, self._joint, None
        if len(self.members) > 1 and not self._is_enumerated:
            return dict(fit_conditionals(regression, self.positions, self.complement, self.rng))
        # The ensemble detects interacting proxies. It is slow, so only sensitive inputs use it.
        if len(self.members) == 1 and self.request.groups is not None and len(self.complement) > 1:
            target = column.values[column.codes]
            if column.is_categorical or column.size == 2:
                target = 1.0 * (column.codes == np.argmax(column.counts))
            target = np.where(np.isnan(target), np.nanmean(target), target)
            design = self.simulation.design.select_features(self.complement)
            prediction = fit_mean(design, target).out_of_fold
        conditional = Conditional(column, regression, self.complement, self.rng, prediction)
        return {self.positions[0]: conditional}


def _bound_below(index: Inference, lower_bound: Inference) -> Inference:
    """Return `index` under the constraint that it is at least the index `lower_bound`."""

    def compute_interval(level: float) -> Interval:
        low, high = map(max, get_interval(index, level), get_interval(lower_bound, level))
        return low, high

    p_value = min(value for value in (index.p_value, lower_bound.p_value) if value is not None)
    return Inference(max(index.value, lower_bound.value), index.se, compute_interval, p_value)

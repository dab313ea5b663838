"""The moment equation for groups that are known only as probabilities.

No pair's rows can be selected, so all gaps are solved for at once. The instrument of group j is
(1 − q)A_j − qA_reference, with q the propensity of j within that pair, which weights rows as a fit
to the pair alone would. Any q is right for gaps that do not vary.

Stand-ins for A multiply without bias only across rows. On the projection's diagonal, each product
of an instrument and a stand-in is therefore replaced by its value for indicators.
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from evenhand._arrays import Floats
from evenhand._estimators.moments import MomentEquation, Solution, Spillover
from evenhand._estimators.nuisance_fit import NuisanceFit
from evenhand._estimators.residuals import MIN_STRATUM_GROUP_SIZE, SIDES, Residualizer
from evenhand._learners.index_models import PairPropensity
from evenhand._stats.averages import MIN_SOFT_UNITS
from evenhand._stats.sampling import MembershipDerivative, Partition
from evenhand._stats.sums import Ratio, Sums

# A fitted propensity with this variance is shrunk half way to the group's proportion, so that a
# row's own stand-in hardly moves it.
_SHRINKAGE_VARIANCE = 0.002

# A ratio's terms, and their derivatives by each group's stand-in.
_Term = tuple[Ratio, list[MembershipDerivative]]


class MembershipInstruments:
    """Arrays have shape (groups, rows). `members` holds the stand-ins, and `main_effects` the
    terms of each pair's propensity, which two groups do not need."""

    def __init__(
        self,
        residualizer: Residualizer,
        members: Floats,
        reference: int,
        main_effects: Floats | None,
    ) -> None:
        self.residualizer, self.members, self.reference = residualizer, members, reference
        self.member_residuals = residualizer.residualize(members.T).T
        self.diagonal = 1 / residualizer.compute_covariance_scale()
        weights = residualizer.sample.sample_weight
        proportions = np.average(members, axis=1, weights=weights).clip(1e-6)[:, None]
        variances = residualizer.projection.leverage * self.member_residuals.var(axis=1)[:, None]
        deviations = members - self.member_residuals - proportions
        initial = proportions + deviations * _SHRINKAGE_VARIANCE / (_SHRINKAGE_VARIANCE + variances)
        initial = initial.clip(proportions / 10)
        self.pairs = {
            j: PairPropensity.fit(
                member, member + members[reference], initial[[j, reference]], main_effects, weights
            )
            for j, member in enumerate(members)
            if j != reference and main_effects is not None
        }
        # With two groups every row is in the pair, and the projection removes any q.
        constant = proportions / (proportions + proportions[reference])
        self.propensities = np.tile(constant, members.shape[1])
        for group, pair in self.pairs.items():
            self.propensities[group] = pair.values
        self.unprojected = members - self.propensities * (members + members[reference])
        self.unprojected[reference] = 0
        self.projected = residualizer.residualize(self.unprojected.T).T
        self.score_scales = np.array(list(map(residualizer.compute_score_scale, self.projected)))

    def compute_noise(self, group: int, other: int) -> Floats:
        """Return each row's bias in one group's instrument times another's stand-in."""
        exact = (1 - self.propensities[group]) * (group == other)
        return np.asarray(self.diagonal * (self.unprojected[group] - exact) * self.members[other])


class _ScaleSolution(NamedTuple):
    """`scores` allows for the fitted propensities, and `sensitivities` is their derivative by the
    unprojected instruments."""

    solution: Solution
    scores: Floats
    sensitivities: Floats


class MembershipGaps:
    """The gaps in each block of `partition`, in the outcome of `fit` and in any logarithm of it."""

    def __init__(
        self, instruments: MembershipInstruments, partition: Partition, fit: NuisanceFit
    ) -> None:
        self._instruments, members = instruments, instruments.members
        self._equation = MomentEquation(
            instruments.residualizer.residualize,
            partition,
            instruments.projected,
            members,
            instruments.member_residuals,
            noise=instruments.compute_noise,
            min_effective_rows=MIN_SOFT_UNITS,
        )
        self._score_scales, self._spillovers = instruments.score_scales, list[Spillover]()
        if partition.block_count > 1:
            sizes = np.array(
                [partition.sum_by_block(partition.sample_count * member) for member in members]
            )
            is_eligible = np.minimum(sizes, sizes[instruments.reference]) >= MIN_STRATUM_GROUP_SIZE
            self._spillovers = [
                Spillover.from_equation(self._equation, group, is_eligible[group])
                for group in range(len(members))
            ]
            is_solvable, factors, _ = map(np.array, zip(*self._spillovers, strict=True))
            self._equation = replace(self._equation, is_solvable=is_solvable.T)
            self._score_scales = self._score_scales * np.sqrt(factors)[:, partition.blocks]
        self._outcome, residualize = fit.responses.outcome, fit.residualizer.residualize
        self._solutions = [self._solve_gaps(residualize(self._outcome) - fit.outcome_offset)]
        if (log_outcome := fit.responses.log_outcome) is not None:
            self._solutions.append(self._solve_gaps(residualize(log_outcome) - fit.log_offset))

    def sum_terms(self, group: int) -> Sums:
        """Return the sums that the adjusted and explained gaps of `group` are computed from."""
        reference, equation = self._instruments.reference, self._equation
        slopes = [self._build_slope(group, solution) for solution in self._solutions]
        sides = zip(SIDES, (group, reference), strict=True)
        spillover = self._spillovers[group].build_terms(equation) if self._spillovers else {}
        terms: dict[Hashable, _Term] = {
            "slope": slopes[0],
            "log slope": slopes[-1],
            **{f"{side} mean": self._build_mean(index, 1.0) for side, index in sides},
            "matched reference mean": self._build_mean(
                reference, self._instruments.propensities[group]
            ),
            "has logs": (Ratio(np.full(len(self._outcome), len(slopes) > 1)), []),
            **{name: (ratio, []) for name, ratio in spillover.items()},
        }
        ratios = {name: ratio for name, (ratio, _) in terms.items()}
        derivatives = {name: derivative for name, (_, derivative) in terms.items()}
        return Sums.from_ratios(ratios, equation.partition, derivatives=derivatives)

    def _build_mean(self, group: int, weight: Floats | float) -> _Term:
        member, outcome = self._instruments.members[group] * weight, self._outcome
        return Ratio(member * outcome, member), [
            MembershipDerivative(group, weight * outcome, weight)
        ]

    def _build_slope(self, group: int, scale_solution: _ScaleSolution) -> _Term:
        instruments, (solution, scores, sensitivities) = self._instruments, scale_solution
        loadings, reference = self._equation.compute_loadings(group), instruments.reference
        loadings[reference] = 0
        direct = loadings * (1 - instruments.propensities)
        by_instrument = direct * sensitivities
        by_instrument[reference] = -np.sum(loadings * instruments.propensities * sensitivities, 0)
        off_diagonal = instruments.projected - instruments.diagonal * instruments.unprojected
        by_regressor = (loadings * off_diagonal).sum(axis=0) + instruments.diagonal * direct
        derivatives = by_instrument - solution.gaps * by_regressor
        ratio = self._equation.build_ratio(group, solution, scores)
        return ratio, list(map(MembershipDerivative, range(len(derivatives)), derivatives))

    def _solve_gaps(self, outcome_residual: Floats) -> _ScaleSolution:
        instruments, solution = self._instruments, self._equation.solve(outcome_residual)
        effects = solution.gaps * instruments.members
        residual = solution.residual + instruments.diagonal * effects.sum(axis=0)
        # Since q is fitted, the score uses the pair's residual after regression on q's terms.
        fitted = np.zeros_like(effects)
        for j, pair in instruments.pairs.items():
            in_pair = instruments.members[j] + instruments.members[instruments.reference]
            fitted[j] = pair.predict(in_pair * residual - instruments.diagonal * effects[j])
        scores = solution.moments * self._score_scales - instruments.unprojected * fitted
        return _ScaleSolution(solution, scores, residual - fitted)

"""The three nuisance functions of every data metric, fitted once.

They are the outcome's mean, each group's propensity, and the association of outcome and group, all
given the features. The last is fitted with the first two held fixed, so their errors cancel.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import logit

from evenhand._arrays import Bools, Floats, Ints
from evenhand._learners.cross_fitting import (
    Design,
    Fit,
    Link,
    Predictor,
    UserLearner,
    fit_user_learner,
)
from evenhand._learners.ensemble import fit_ensembles, fit_means
from evenhand._learners.glm import Objective, OddsRatioLoss, compute_joint_probability
from evenhand._linear.basis import Basis, TermMatrix
from evenhand._linear.irls import fit_logistic
from evenhand._linear.selection import sum_other_folds

# Groups under this proportion of the rows are minor, if there are at least this many of them.
# Their few members could not support an ensemble, so they get linear fits.
_MINOR_PROPORTION, _MIN_MINOR_GROUPS = 0.02, 9
# A minor group's discriminant is shrunk to at most this over its squared Mahalanobis distance.
_MAX_SQUARED_DISTANCE = 4.0


@dataclass(frozen=True)
class Targets:
    """Outcomes (one, or one for each class), and for each attribute the rows' group codes.

    An attribute's codes are in `range(group_counts[attribute])`.
    """

    outcomes: Sequence[Floats]
    is_binary: bool
    groups: Sequence[Ints]
    group_counts: Sequence[int]

    def take(self, rows: Ints | Bools) -> Targets:
        outcomes, groups = [y[rows] for y in self.outcomes], [g[rows] for g in self.groups]
        return Targets(outcomes, self.is_binary, groups, self.group_counts)

    def list_codes(self, attribute: int) -> range:
        """Return the groups to set against the rest. Of two, the first implies the second."""
        count = self.group_counts[attribute]
        return range(count - (count == 2))

    def build_indicator(self, attribute: int, code: int) -> Floats:
        return np.asarray(1.0 * (self.groups[attribute] == code))

    def iterate_indicators(self, attribute: int) -> Iterator[Floats]:
        return (self.build_indicator(attribute, code) for code in self.list_codes(attribute))


@dataclass(frozen=True, eq=False)
class Nuisances:
    """One outcome and one attribute, given each row's features. Matrices are (groups, rows).

    `associations` holds log odds ratios of each group against the rest. It and `joints` apply to
    a binary outcome.
    """

    mean: Floats
    propensities: Floats
    associations: Sequence[Floats]

    @classmethod
    def from_predictions(
        cls, mean: Floats, propensities: Sequence[Floats], associations: Sequence[Floats]
    ) -> Nuisances:
        """Build from predictions for the groups of `Targets.list_codes`. Empty `associations`
        assume that outcome and group are independent."""
        if len(propensities) == 1:
            normalized = np.array([propensities[0], 1 - propensities[0]])
            associations = [*associations, *(-values for values in associations)]
        else:
            normalized = np.array(propensities)
            normalized /= normalized.sum(axis=0)
        return cls(mean, normalized, associations or [np.zeros(1)] * len(normalized))

    @cached_property
    def joints(self) -> Floats:
        """The mean of the outcome times each group's indicator."""
        joints = np.empty_like(self.propensities)
        for group, parameters in enumerate(zip(self.propensities, self.associations, strict=True)):
            joints[group] = compute_joint_probability(self.mean, *parameters)
        return joints


@dataclass(frozen=True)
class NuisanceFits:
    """Fits by outcome; by attribute and group; and by (outcome, attribute) and group."""

    means: Sequence[Fit]
    propensities: Sequence[Sequence[Fit]]
    associations: Mapping[tuple[int, int], Sequence[Fit]]

    def get_out_of_fold(self) -> dict[tuple[int, int], Nuisances]:
        return self._collect_predictions(lambda fit: fit.out_of_fold)

    def predict(self, features: Floats, folds: Ints | None) -> dict[tuple[int, int], Nuisances]:
        return self._collect_predictions(lambda fit: fit.predictor.predict(features, folds))

    @property
    def optimism(self) -> dict[tuple[int, int], float]:
        """How far each set of associations is overfitted, in nats a row."""
        return {key: sum(fit.optimism for fit in fits) for key, fits in self.associations.items()}

    def drop_predictions(self) -> NuisanceFits:
        """Return a copy without out-of-fold predictions, which is cheap to send to a worker."""

        def strip_fits(fits: Sequence[Fit]) -> list[Fit]:
            return [Fit(fit.predictor, np.empty(0)) for fit in fits]

        propensities = list(map(strip_fits, self.propensities))
        associations = {key: strip_fits(fits) for key, fits in self.associations.items()}
        return NuisanceFits(strip_fits(self.means), propensities, associations)

    def _collect_predictions(
        self, predict: Callable[[Fit], Floats]
    ) -> dict[tuple[int, int], Nuisances]:
        means = list(map(predict, self.means))
        propensities = [list(map(predict, fits)) for fits in self.propensities]
        return {
            (outcome, attribute): Nuisances.from_predictions(
                means[outcome], propensities[attribute], list(map(predict, fits))
            )
            for (outcome, attribute), fits in self.associations.items()
        }


def fit_nuisances(
    design: Design,
    targets: Targets,
    *,
    fit_associations: bool,
    learner: UserLearner | None = None,
    group_learner: UserLearner | None = None,
) -> NuisanceFits:
    """Fit the outcomes and groups of `targets`, and their associations if `fit_associations`.

    `learner` and `group_learner` replace the built-in ensemble for the outcomes and the groups.
    """
    minor_codes = [
        [] if group_learner or not targets.is_binary else _find_minor_codes(codes, count)
        for codes, count in zip(targets.groups, targets.group_counts, strict=True)
    ]
    tasks = [(outcome, targets.is_binary, learner) for outcome in targets.outcomes]
    for attribute, minor in enumerate(minor_codes):
        major = (code for code in targets.list_codes(attribute) if code not in minor)
        tasks += [(targets.build_indicator(attribute, code), True, group_learner) for code in major]
    built_in = [task for task in tasks if task[2] is None]
    columns, is_binary = [task[0] for task in built_in], [task[1] for task in built_in]
    ensembles = iter(fit_means(design, columns, is_binary, "Learning"))
    fits = (
        fit_user_learner(design, user, target, binary) if user else next(ensembles)
        for target, binary, user in tasks
    )
    means, propensities = [next(fits) for _ in targets.outcomes], []
    for attribute, minor in enumerate(minor_codes):
        minor_fits = _fit_minor_propensities(design, targets.groups[attribute], minor)
        codes = targets.list_codes(attribute)
        propensities.append([next(minor_fits if code in minor else fits) for code in codes])

    problems = build_association_problems(
        targets,
        [fit.out_of_fold for fit in means],
        [[fit.out_of_fold for fit in group_fits] for group_fits in propensities],
        fit_associations,
        minor_codes,
    )
    flattened = [problem for group_problems in problems.values() for problem in group_problems]
    major_fits = iter(fit_ensembles(design, flattened, "Comparing"))

    def fit_association(outcome: int, attribute: int, code: int) -> Fit:
        if code not in minor_codes[attribute]:
            return next(major_fits)
        rows, mean = targets.groups[attribute] == code, means[outcome].out_of_fold
        return _fit_constant_association(design, targets.outcomes[outcome], mean, rows)

    associations = {
        key: [
            fit_association(*key, code) for code in targets.list_codes(key[1]) if fit_associations
        ]
        for key in problems
    }
    return NuisanceFits(means, propensities, associations)


def build_association_problems(
    targets: Targets,
    means: Sequence[Floats],
    propensities: Sequence[Sequence[Floats]],
    fit_associations: bool,
    skipped: Sequence[Collection[int]] | None = None,
) -> dict[tuple[int, int], list[tuple[Objective, Link]]]:
    """Return, by (outcome, attribute), what to fit for each group that is not `skipped`. The lists
    are empty unless `fit_associations`."""
    problems: dict[tuple[int, int], list[tuple[Objective, Link]]] = {}
    for attribute, margins in enumerate(propensities):
        total = sum(margins) if len(margins) > 1 else 1.0
        for outcome, mean in enumerate(means if margins else ()):
            problems[outcome, attribute] = []
            for code in targets.list_codes(attribute):
                if fit_associations and not (skipped and code in skipped[attribute]):
                    observed = targets.outcomes[outcome], targets.build_indicator(attribute, code)
                    objective = OddsRatioLoss(*observed, mean, margins[code] / total)
                    problems[outcome, attribute].append((objective, Link(is_binary=False)))
    return problems


@dataclass(frozen=True)
class _LinearScorer:
    """The `FoldScorer` of a minor group. `coefficients` has shape (folds, terms)."""

    basis: Basis
    coefficients: Floats

    @property
    def member_weights(self) -> dict[str, float]:
        return {"linear": 1.0}

    @property
    def member_losses(self) -> dict[str, float]:
        return {}

    def predict_score(self, features: Floats, fold: int) -> Floats:
        return self.basis.transform(features).compute_scores(self.coefficients[fold])


def _find_minor_codes(codes: Ints, group_count: int) -> list[int]:
    sizes = np.bincount(codes, minlength=group_count)
    minor = np.flatnonzero(sizes < _MINOR_PROPORTION * len(codes))
    return minor.tolist() if len(minor) >= _MIN_MINOR_GROUPS else []


def _fit_minor_propensities(design: Design, codes: Ints, minor: Sequence[int]) -> Iterator[Fit]:
    """Yield Fisher's linear discriminant for each of the `minor` codes, shrunk by the rule of James
    and Stein (1961), "Estimation with quadratic loss".

    A small group barely moves the features' covariance, so all groups share that.
    """
    rows, link = design.by_fold, Link(is_binary=True)
    matrices, codes = list(map(rows.linear.take, rows.held_out)), codes[rows.order]
    fold_weights = (rows.weights[fold] for fold in rows.held_out)
    moments = sum_other_folds(list(map(TermMatrix.compute_gram, matrices, fold_weights)))
    totals, means = moments[:, 0, 0], moments[:, 0, 1:] / moments[:, :1, 0]
    covariances = moments[:, 1:, 1:] / totals[:, None, None] - means[:, :, None] * means[:, None]
    inverses = np.linalg.inv(covariances + 1e-3 * np.eye(means.shape[1]))
    for code in minor:
        member_weights = (rows.weights[fold] * (codes[fold] == code) for fold in rows.held_out)
        sums = sum_other_folds(list(map(TermMatrix.compute_sums, matrices, member_weights)))
        sizes = sums[:, 0] + 0.5
        shifts = (sums[:, 1:] - sums[:, :1] * means) / sizes[:, None]
        slopes = np.einsum("kij,kj->ki", inverses, shifts)
        distances = np.einsum("ki,ki->k", slopes, shifts).clip(1e-12)
        max_shrinkage = _MAX_SQUARED_DISTANCE / distances.clip(_MAX_SQUARED_DISTANCE)
        shrinkage = (1 - means.shape[1] / (sizes * distances)).clip(0, max_shrinkage)
        slopes *= shrinkage[:, None]
        centers = np.einsum("ki,ki->k", slopes, means) + shrinkage**2 * distances / 2
        coefficients = np.column_stack([logit(sizes / (totals + 1)) - centers, slopes])
        scores = list(map(TermMatrix.compute_scores, matrices, coefficients))
        predictor = Predictor(_LinearScorer(design.basis, coefficients), link, design.fold_count)
        yield Fit(
            predictor, rows.restore_order(link.compute_mean(np.concatenate(scores, dtype=float)))
        )


def _fit_constant_association(design: Design, outcome: Floats, mean: Floats, rows: Bools) -> Fit:
    """Fit one log odds ratio: the shift of the log odds in `rows` from those of `mean`."""
    [shift] = fit_logistic(
        np.ones((rows.sum(), 1)),
        outcome[rows],
        design.weights[rows],
        np.array([OddsRatioLoss.intercept_penalty]),
        offset=logit(mean[rows]),
        max_iterations=8,
        tolerance=None,
    )
    coefficients = np.zeros((design.fold_count, len(design.basis.feature_indices)))
    coefficients[:, 0] = shift
    scorer = _LinearScorer(design.basis, coefficients)
    predictor = Predictor(scorer, Link(is_binary=False), design.fold_count)
    return Fit(predictor, np.broadcast_to(shift, len(outcome)))

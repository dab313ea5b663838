"""The built-in Super Learner: a linear model, splines and boosting, cross-fitted and stacked."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import combinations, compress

import numpy as np

from evenhand._arrays import Bools, Floats, Ints
from evenhand._learners.boosting import Trees, import_xgboost
from evenhand._learners.cross_fitting import Design, Fit, Link, Predictor, SortedDesign
from evenhand._learners.glm import LogisticLoss, Objective, Stack, fit_ridge, fit_stack
from evenhand._linear.basis import (
    MAX_STANDARD_SCORE,
    PENALIZED_CURVE_COUNT,
    Basis,
    NumericEncoder,
    TermMatrix,
)
from evenhand._linear.selection import (
    compute_column_moments,
    compute_product_moments,
    sum_other_folds,
)
from evenhand._parallel import run_jobs

_MEMBERS = ("linear", "splines", "boosting")
_SCREENING_ROWS = 25_000
# Up to the first count, all candidates are used untested. At most the second count are selected.
_FREE_CURVES, _MAX_CURVES = 6, 24
_FREE_PRODUCTS, _MAX_PRODUCTS = 10, 28
_PILOT_FOLDS, _MAX_ROUNDS = 2, 200
# Targets are fitted in batches, since each one in memory holds a score for each fold and row.
_BATCH_SIZE = 8
# Trees find an interaction by splitting on a main effect first. So from this many rows, boosting
# starts from only this fraction of the splines' log odds.
_MIN_SCALED_OFFSET_ROWS, _OFFSET_SCALE = 15_000, 0.8


@dataclass(frozen=True)
class SplineTerms:
    """Curves of single features and products of pairs, selected for one target.

    `loadings` (folds, features, linear terms) turns each feature into one standardised factor: a
    number is itself, and a category is its effect in the fold's linear model. `is_allowed` (folds,
    terms) marks the terms that each fold's training rows selected.
    """

    basis: Basis
    loadings: Floats
    curves: tuple[int, ...]
    products: tuple[tuple[int, int], ...]
    is_allowed: Bools

    def build_nonlinear_terms(self, linear: TermMatrix, fold: int) -> Floats:
        """Return the curves, then the products, of one fold's rows, in shape (terms, rows)."""
        paired = np.unique(self.products).astype(int)
        factors = dict(
            zip(paired, _build_factors(self.loadings[fold, paired], linear), strict=True)
        )
        curves = [_build_curves(self.basis, feature, linear) for feature in self.curves]
        products = [factors[a] * factors[b] for a, b in self.products]
        return np.vstack([linear.values[:0], *curves, *products])

    def build_matrix(self, design: SortedDesign) -> TermMatrix:
        """Return the linear and nonlinear terms of all rows."""
        folds = enumerate(map(design.linear.take, design.held_out))
        nonlinear = [self.build_nonlinear_terms(linear, fold) for fold, linear in folds]
        return design.linear.append_terms(np.hstack(nonlinear))

    @property
    def blocks(self) -> Ints:
        """Each term's penalty block: one for each feature, parabola, cosine series and product."""
        sizes = [*self.basis.widths, *[1, PENALIZED_CURVE_COUNT - 1] * len(self.curves)]
        sizes += [1] * len(self.products)
        return np.repeat(np.arange(len(sizes)), sizes)

    @property
    def feature_pairs(self) -> Ints:
        """Shape (terms, 2): each term's features, which are equal unless it is a product."""
        single = np.concatenate(
            [self.basis.feature_indices, np.repeat(self.curves, PENALIZED_CURVE_COUNT)]
        )
        pairs = np.reshape(self.products, (-1, 2))
        return np.vstack([np.column_stack([single, single]), pairs]).astype(int)


@dataclass(frozen=True)
class RidgeMembers:
    """The coefficients of the `linear` and `splines` members, each of shape (folds, terms).

    Their scores are clipped at `score_limit`. Boosting starts from `offset_scale` times the
    splines' score.
    """

    linear: Floats
    terms: SplineTerms
    splines: Floats
    score_limit: float
    offset_scale: float


@dataclass(frozen=True)
class Ensemble:
    """Each fold's members, and the `stack` that combines them. `trees` is empty if boosting adds
    nothing."""

    ridge: RidgeMembers
    trees: Sequence[Trees]
    stack: Stack
    member_losses: dict[str, float]

    def predict_score(self, features: Floats, fold: int) -> Floats:
        ridge = self.ridge
        linear = ridge.terms.basis.transform(features)
        splines = linear.append_terms(ridge.terms.build_nonlinear_terms(linear, fold))
        scores = [
            terms.compute_scores(coefficients[fold]).clip(-ridge.score_limit, ridge.score_limit)
            for terms, coefficients in ((linear, ridge.linear), (splines, ridge.splines))
        ]
        if self.trees:
            scores.append(ridge.offset_scale * scores[1] + self.trees[fold].predict(features))
        return self.stack.combine_scores(np.array(scores))

    @property
    def member_weights(self) -> dict[str, float]:
        """Each member's proportion of the stack. If none beats a constant, that has it all."""
        weights, total = dict.fromkeys(_MEMBERS, 0.0), self.stack.weights.sum()
        if total == 0:
            return weights | {"constant": 1.0}
        return weights | dict(zip(_MEMBERS, (self.stack.weights / total).tolist(), strict=False))


@dataclass(frozen=True, eq=False)
class _RidgeFit:
    """One target before boosting. `linear_score` is out of fold, and `spline_scores` has shape
    (folds, rows)."""

    objective: Objective
    members: RidgeMembers
    linear_score: Floats
    spline_scores: Floats
    optimism: float


_SharedFits = tuple[SortedDesign, Sequence[_RidgeFit]]


def fit_means(
    design: Design, targets: Sequence[Floats], is_binary: Sequence[bool], label: str | None = None
) -> list[Fit]:
    """Cross-fit the conditional mean of each of `targets`. `label` names the progress bar."""
    links = list(map(Link.from_target, targets, is_binary))
    problems = [(link.build_objective(y), link) for link, y in zip(links, targets, strict=True)]
    return fit_ensembles(design, problems, label)


def fit_ensembles(
    design: Design, problems: Sequence[tuple[Objective, Link]], label: str | None = None
) -> list[Fit]:
    """Cross-fit an ensemble to each objective of `problems`, in parallel."""
    import_xgboost()
    fits = []
    for start in range(0, len(problems), _BATCH_SIZE):
        objectives, links = zip(*problems[start : start + _BATCH_SIZE], strict=True)
        ridge_fits = list(run_jobs(_fit_ridge_members, design.by_fold, objectives, label))
        shared = design.by_fold, ridge_fits
        jobs = list(zip(range(len(links)), _boost_targets(shared, label), links, strict=True))
        fits += list(run_jobs(_stack_members, shared, jobs, label))
    return fits


def fit_linear(design: SortedDesign, objective: Objective) -> tuple[Floats, Floats]:
    """Return `fit_ridge` on the linear terms. All features of one or two terms share one penalty,
    which suits many weak effects."""
    widths = design.basis.widths[1:]
    blocks = np.append(0, np.repeat(np.where(widths <= 2, 1, 2 + np.arange(len(widths))), widths))
    return fit_ridge(design.linear, blocks, objective, design.weights, design.held_out)


def select_spline_terms(
    design: SortedDesign,
    objective: Objective,
    linear_fit: tuple[Floats, Floats],
    free_curves: int = _FREE_CURVES,
) -> SplineTerms:
    """Screen curves and products by score tests on the residuals of `linear_fit`, in each fold's
    training rows."""
    basis, (coefficients, scores) = design.basis, linear_fit
    residual = objective.compute_derivatives(design.select_out_of_fold(scores))[0] * design.weights
    stride = max(len(residual) // _SCREENING_ROWS, 1)
    samples = [slice(rows.start, rows.stop, stride) for rows in design.held_out]
    residuals = [residual[rows].astype(np.float32) for rows in samples]
    variances, matrices = list(map(np.square, residuals)), list(map(design.linear.take, samples))
    loadings = _compute_loadings(basis, np.hstack([m.to_dense() for m in matrices]), coefficients)

    curved, statistics = [], []
    for feature, encoder in enumerate(basis.encoders):
        if isinstance(encoder, NumericEncoder) and len(encoder.knots) > 2:
            curves = [_build_curves(basis, feature, matrix) for matrix in matrices]
            mean = np.hstack(curves).mean(axis=1, keepdims=True)
            moments = map(compute_column_moments, (c - mean for c in curves), residuals, variances)
            curved.append(feature)
            statistics.append(_compute_chi_squared(list(moments)).max(axis=1))
    curve_statistics = np.reshape(statistics, (-1, len(samples))).T
    has_curve = _select_significant(curve_statistics, free_curves, _MAX_CURVES)

    factors = map(_build_factors, loadings, matrices)
    moments = map(compute_product_moments, factors, residuals, variances)
    product_statistics = _compute_chi_squared(list(moments))
    has_product = _select_significant(product_statistics, _FREE_PRODUCTS, _MAX_PRODUCTS)

    curve_mask, product_mask = np.any(has_curve, axis=0), np.any(has_product, axis=0)
    is_allowed = [
        np.ones((len(samples), len(design.linear)), dtype=bool),
        has_curve[:, curve_mask].repeat(PENALIZED_CURVE_COUNT, axis=1),
        has_product[:, product_mask],
    ]
    pairs = tuple(compress(combinations(range(len(basis.encoders)), 2), product_mask))
    features = tuple(compress(curved, curve_mask))
    return SplineTerms(basis, loadings, features, pairs, np.hstack(is_allowed))


def _build_curves(basis: Basis, feature: int, linear: TermMatrix) -> Floats:
    encoder = basis.encoders[feature]
    assert isinstance(encoder, NumericEncoder)
    return encoder.build_penalized_curves(linear.get_term(basis.spans[feature].start))


def _build_factors(loadings: Floats, linear: TermMatrix) -> Floats:
    return linear.compute_scores(loadings).clip(-MAX_STANDARD_SCORE, MAX_STANDARD_SCORE)


def _compute_loadings(basis: Basis, linear: Floats, coefficients: Floats) -> Floats:
    """Return `SplineTerms.loadings` from dense `linear` terms and their `coefficients`."""
    loadings = np.zeros((len(coefficients), len(basis.encoders), len(linear)), dtype=np.float32)
    for feature, (encoder, span) in enumerate(zip(basis.encoders, basis.spans, strict=True)):
        effects = np.eye(1, encoder.width)
        if not isinstance(encoder, NumericEncoder) and encoder.width > 1:
            effects = coefficients[:, span] / (np.abs(coefficients[:, span]).max() or 1.0)
        factor = effects.astype(np.float32) @ linear[span]
        scale = factor.std(axis=1, keepdims=True).clip(0.1)
        loadings[:, feature, span] = effects / scale
        loadings[:, feature, :1] = -factor.mean(axis=1, keepdims=True) / scale
    return loadings


def _compute_chi_squared(fold_moments: Sequence[Floats]) -> Floats:
    """Return shape (folds, candidates): the score statistic on each fold's training rows."""
    scores, variances = sum_other_folds(fold_moments).swapaxes(0, 1)
    return np.asarray(scores**2 / (variances + 1e-12))


def _select_significant(statistics: Floats, free_count: int, max_count: int) -> Bools:
    """Return a mask of `statistics` (folds, candidates): all of up to `free_count` candidates, or
    else up to `max_count` that exceed the largest statistic expected by chance."""
    if statistics.shape[1] <= free_count:
        return np.ones(statistics.shape, dtype=bool)
    ranks = np.argsort(np.argsort(-statistics, axis=1, kind="stable"), axis=1)
    return np.asarray((statistics > 2 * np.log(statistics.shape[1])) & (ranks < max_count))


def _fit_ridge_members(design: SortedDesign, objective: Objective) -> _RidgeFit:
    objective = objective.take(design.order)
    linear, linear_scores = fit_linear(design, objective)
    terms = select_spline_terms(design, objective, (linear, linear_scores))
    # Every block has its own penalty and must be significant, which suits a few strong effects.
    splines, spline_scores = fit_ridge(
        terms.build_matrix(design),
        terms.blocks,
        objective,
        design.weights,
        design.held_out,
        sparsity=max(np.log(3 * len(design.basis.encoders)), 1.0),
        is_allowed=terms.is_allowed,
        initial=linear,
    )
    is_scaled = isinstance(objective, LogisticLoss) and len(design.order) >= _MIN_SCALED_OFFSET_ROWS
    limit = objective.score_limit
    members = RidgeMembers(linear, terms, splines, limit, _OFFSET_SCALE if is_scaled else 1.0)
    scores = linear_scores.clip(-limit, limit), spline_scores.clip(-limit, limit)
    optimism = 0.0
    for losses in map(objective.compute_losses, scores):
        held_out = design.select_out_of_fold(losses)
        training = (losses.sum(axis=0) - held_out) / (len(losses) - 1)
        optimism = max(float(np.average(held_out - training, weights=design.weights)), optimism)
    return _RidgeFit(objective, members, design.select_out_of_fold(scores[0]), scores[1], optimism)


def _boost_targets(shared: _SharedFits, label: str | None) -> list[list[Trees]]:
    """Return each target's trees by fold. The first folds are pilots: their held-out loss sets the
    number of rounds for all folds, and drops boosting where it adds nothing to the splines."""
    design, targets = shared[0], range(len(shared[1]))
    jobs = [(target, fold, 0) for target in targets for fold in range(_PILOT_FOLDS)]
    pilot_results = iter(list(run_jobs(_boost_fold, shared, jobs, label)))
    trees, jobs = [], []
    for target in targets:
        pilots = [next(pilot_results) for _ in range(_PILOT_FOLDS)]
        count = _select_round_count(pilots, design.booster.min_gain)
        trees.append([replace(p, round_count=min(count, p.round_count)) for p in pilots if count])
        jobs += [(target, k, count) for k in range(_PILOT_FOLDS, len(design.held_out)) if count]
    for job, fold_trees in zip(jobs, run_jobs(_boost_fold, shared, jobs, label), strict=True):
        trees[job[0]].append(fold_trees)
    return trees


def _boost_fold(shared: _SharedFits, job: tuple[int, int, int]) -> Trees:
    """`job` is a target, a fold and a round count. A count of 0 stops on the held-out loss."""
    design, (target, fold, round_count) = shared[0], job
    fit, rows = shared[1][target], design.held_out[fold]
    score, scale = fit.spline_scores[fold], fit.members.offset_scale
    limits = round_count or _MAX_ROUNDS, round_count == 0
    trees = design.booster.fit(fit.objective, design.weights, scale * score, rows, *limits)
    if round_count or scale == 1:
        return trees
    # Without trees the splines' score is not scaled, so that is the loss to beat.
    baseline = fit.objective.take(rows).compute_mean_loss(score[rows], design.weights[rows])
    return replace(trees, losses=[baseline, *trees.losses[1:]])


def _select_round_count(pilots: Sequence[Trees], min_gain: float) -> int:
    """Return the fewest rounds whose mean loss is within 0.75 `min_gain` of the lowest."""
    length = max(len(trees.losses) for trees in pilots)
    padded = [np.pad(trees.losses, (0, length - len(trees.losses)), "edge") for trees in pilots]
    losses = np.mean(padded, axis=0)
    return int(np.argmax(losses <= losses.min() * (1 + 0.75 * min_gain)))


def _stack_members(shared: _SharedFits, job: tuple[int, list[Trees], Link]) -> Fit:
    design, (target, trees, link) = shared[0], job
    fit = shared[1][target]
    scores = [fit.linear_score, design.select_out_of_fold(fit.spline_scores)]
    if trees:
        margins = map(Trees.predict, trees, (design.features[rows] for rows in design.held_out))
        scores.append(fit.members.offset_scale * scores[1] + np.concatenate(list(margins)))
    stack = fit_stack(np.array(scores), fit.objective, design.weights)
    losses = [fit.objective.compute_mean_loss(score, design.weights) for score in scores]
    ensemble = Ensemble(fit.members, trees, stack, dict(zip(_MEMBERS, losses, strict=False)))
    mean = link.compute_mean(design.restore_order(stack.combine_scores(np.array(scores))))
    return Fit(Predictor(ensemble, link, len(design.held_out)), mean, fit.optimism)

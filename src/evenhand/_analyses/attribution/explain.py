"""Attribute each gap to the features: Shapley values, and a remainder that completes the sum."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from evenhand._analyses.adjusted.comparisons import MetricKey, detect_code_columns
from evenhand._analyses.adjusted.cross_fitting import has_user_learner
from evenhand._analyses.adjusted.measure import AuditFit
from evenhand._analyses.attribution.cross_fitted_game import CrossFittedGame
from evenhand._analyses.attribution.residual_game import iter_residual_games
from evenhand._analyses.attribution.shapley import (
    Game,
    ShapleyDesign,
    SubsetValue,
    SubsetValues,
    draw_pairs,
    subtract_values,
)
from evenhand._analyses.findings import Finding, PartialResult
from evenhand._analyses.model_audit import Model
from evenhand._arrays import Bools, Floats
from evenhand._data.dataset import Dataset
from evenhand._data.rows import Rows
from evenhand._errors import InputError
from evenhand._io.options import to_list
from evenhand._metrics.information import bound_undetected_information
from evenhand._metrics.model import DIRECT_REMAINDER, FIT_REMAINDER
from evenhand._metrics.outcome_gaps import ADJUSTED_GAP, EXPLAINED_GAP
from evenhand._options import AuditOptions
from evenhand._parallel import run_in_background, run_jobs
from evenhand._results import notes
from evenhand._results.document import describe_subject
from evenhand._stats import allowances
from evenhand._stats.estimate import Estimate, NotEstimable
from evenhand._stats.intervals import Inference, StudentInterval, compute_wald_inference
from evenhand.details import Attribution

_NOT_SAMPLED = NotEstimable("neither group is in the sample that attribution rests on")
_DEFAULT_PRECISION = 0.005
# With up to `_MAX_EXACT_PLAYERS`, no game stops before its budget is spent.
_MAX_PLAYERS, _MAX_EXACT_PLAYERS = 200, 7
_PAIRS_BETWEEN_CHECKS = 8


class Players(NamedTuple):
    """The indices of each player's `features`, by its name, and the most subsets to evaluate."""

    features: Mapping[str, Sequence[int]]
    max_subsets: int


@dataclass(frozen=True, eq=False)
class _ShapleyValues:
    """One metric's values by player. `estimates` carry only the sampling error."""

    estimates: list[Estimate]
    design: ShapleyDesign
    threshold_errors: Floats

    @classmethod
    def from_contrasts(cls, subsets: Bools, contrasts: Sequence[SubsetValue]) -> _ShapleyValues:
        values = np.array([contrast.estimate.value for contrast in contrasts])
        design = ShapleyDesign.from_contrasts(subsets, values)
        influences = design.matrix @ np.array([c.estimate.influence for c in contrasts])
        df = min(contrasts[0].estimate.df, design.df)
        estimates = [
            Estimate(float(value), influence, df)
            for value, influence in zip(design.matrix @ values, influences, strict=True)
        ]
        errors = design.matrix * [contrast.threshold_error for contrast in contrasts]
        return cls(estimates, design, np.linalg.norm(errors, axis=1))

    def is_precise(self, precision: float) -> bool:
        """Whether the subset error is within `precision`, or is small beside the sampling error."""
        tolerance = precision * sum(abs(estimate.value) for estimate in self.estimates)
        sampling_error = math.sqrt(np.mean([estimate.variance for estimate in self.estimates]))
        return math.sqrt(np.mean(self.design.errors**2)) <= max(tolerance, sampling_error / 3)

    def build_inferences(
        self, total: float, extra_se: float, remainder_variance: float
    ) -> list[Inference]:
        """Return each player's value, and last the remainder of `total` that the subset fits miss.

        The remainder could belong to any player, so every interval extends by all of it, shrunk by
        the `remainder_variance` that it has when nothing is missed.
        """
        remainder = total - sum(estimate.value for estimate in self.estimates)
        is_significant = remainder**2 > remainder_variance
        bias = remainder - remainder_variance / remainder if is_significant else 0.0
        variances = self.design.errors**2 + self.threshold_errors**2 + extra_se**2
        inferences = [
            compute_wald_inference(
                estimate.add_variance(variance), margin=(max(-bias, 0), max(bias, 0))
            )
            for estimate, variance in zip(self.estimates, variances.tolist(), strict=True)
        ]
        return [*inferences, Inference(remainder, None, None)]


class _GameResult(NamedTuple):
    """One metric's result. `empty_value` is its value with no features."""

    values: _ShapleyValues | NotEstimable
    empty_value: SubsetValue | NotEstimable
    remainder_variance: float
    sample_size: int | None


def resolve_players(table: Dataset, options: AuditOptions) -> Players:
    """Return one player for each of `options.feature_groups`, and one for each other feature.

    Raises:
        InputError: if `feature_groups` is invalid, if there are too many players, or if
            `explain_budget` is too small to estimate the error of stopping there.
    """
    if not isinstance(options.feature_groups, Mapping | None):
        raise InputError(
            "feature_groups must map names to lists of columns, such as "
            f"{{'family': ['marital_status', 'relationship']}}, and is {options.feature_groups!r}."
        )
    names = [feature.name for feature in table.features]
    player_by_column: dict[str, str] = {}
    for player, columns in (options.feature_groups or {}).items():
        if not to_list(columns):
            raise InputError(f"The feature group {player!r} is empty. List its columns.")
        for column in (table.resolve_column(name, "feature_groups") for name in to_list(columns)):
            if column not in names:
                raise InputError(
                    f"{column!r} is in the feature group {player!r} but is not a feature. Take it "
                    "out of the group, or name it in features."
                )
            if player_by_column.setdefault(column, str(player)) != str(player):
                raise InputError(f"{column!r} is in two feature groups. Keep it in one.")
    if conflicts := set(player_by_column.values()) & (set(names) - set(player_by_column)):
        raise InputError(
            f"The feature group {min(conflicts)!r} has another feature's name. Rename it."
        )
    features: dict[str, list[int]] = {}
    for index, name in enumerate(names):
        features.setdefault(player_by_column.get(name, name), []).append(index)
    if (player_count := len(features)) > _MAX_PLAYERS:
        raise InputError(
            f"explain takes up to {_MAX_PLAYERS} columns, and there are {player_count}. Join "
            "related ones with feature_groups, or choose fewer features."
        )
    min_subsets, budget = min(2**player_count, 6 * player_count), options.explain_budget
    if budget is not None and budget < min_subsets:
        raise InputError(
            f"explain_budget is {budget}, and {player_count} columns need at least {min_subsets} "
            "subsets. Raise it, or join columns with feature_groups."
        )
    return Players(features, budget or max(16 * player_count, 200))


def attribute_gaps(
    table: Dataset,
    options: AuditOptions,
    players: Players,
    totals: Mapping[MetricKey, Finding],
    fit: AuditFit,
) -> PartialResult:
    """Return the findings, notes and details of the metrics in `totals` that can be attributed."""
    totals = {item: total for item, total in totals.items() if item[1].combine_without_features}
    metric_keys = [item for item, total in totals.items() if isinstance(total.inference, Inference)]
    results = _solve_games(table, options, fit, metric_keys, players)
    positions = [min(table.features[i].input_index for i in f) for f in players.features.values()]
    names, order = (
        [*players.features, FIT_REMAINDER],
        [*np.argsort(positions).tolist(), len(positions)],
    )
    findings, entries = list[Finding](), list[Attribution]()
    for (key, metric), total in totals.items():
        parts: Sequence[Inference | NotEstimable]
        if isinstance(total.inference, NotEstimable):
            parts = [total.inference] * len(positions)
        elif (result := results.get((key, metric))) is None:
            parts = [_NOT_SAMPLED] * len(positions)
        elif isinstance(values := result.values, NotEstimable):
            parts = [NotEstimable(f"with some of the features, {values.reason}")] * len(positions)
        else:
            baseline, extra_se = _compute_baseline(fit, (key, metric), result)
            attributed = total.inference.value - baseline
            parts = values.build_inferences(attributed, extra_se, result.remainder_variance)
            entry = Attribution(
                **fit.comparison_set.describe_key(key),
                metric=metric.name,
                total=total.inference.value,
                baseline=baseline,
                subsets=2 * values.design.matrix.shape[1],
                exact=values.design.is_exact,
                subset_error=float(values.design.errors.max()),
                rows=result.sample_size or table.row_count,
            )
            entries.append(entry)
        row = replace(total.row, note=None)
        findings += [Finding(replace(row, feature=names[i]), parts[i]) for i in order[: len(parts)]]
    sample_sizes = [result.sample_size for result in results.values() if result.sample_size]
    messages = [notes.describe_attribution_sample(min(sample_sizes))] if sample_sizes else []
    if metric_keys and has_user_learner(options):
        messages.append(notes.ATTRIBUTION_LEARNERS)
    return PartialResult(findings, messages, {"attribution": entries})


def _solve_games(
    table: Dataset,
    options: AuditOptions,
    fit: AuditFit,
    metric_keys: Sequence[MetricKey],
    players: Players,
) -> dict[MetricKey, _GameResult]:
    """Building a game is one long job, so the two kinds of game run concurrently."""

    def solve_residual_games() -> dict[MetricKey, _GameResult]:
        results: dict[MetricKey, _GameResult] = {}
        if keys := [item for item in metric_keys if item[1].is_residualized]:
            subset_count = min(2 ** len(players.features), players.max_subsets)
            for game in iter_residual_games(table, fit.comparison_set, options, keys, subset_count):
                results |= _solve_game(game, players, options)
        return results

    if not (cross_fitted_keys := [item for item in metric_keys if not item[1].is_residualized]):
        return solve_residual_games()
    assert fit.cross_fit is not None
    with run_in_background(solve_residual_games) as wait:
        game = CrossFittedGame.from_fit(fit.cross_fit, cross_fitted_keys, options.seed)
        return _solve_game(game, players, options) | wait()


def _solve_game(
    game: Game, players: Players, options: AuditOptions
) -> dict[MetricKey, _GameResult]:
    """Evaluate pairs of subsets until every metric is precise, or the budget is spent."""
    player_count, precision = len(players.features), options.explain_precision or _DEFAULT_PRECISION
    player_indices = {
        i: player for player, indices in enumerate(players.features.values()) for i in indices
    }
    all_features = np.ones(len(player_indices), dtype=bool)
    full, empty = run_jobs(type(game).evaluate_subset, game, [all_features, ~all_features])
    subsets = draw_pairs(player_count, players.max_subsets // 2 - 1, options.seed)
    feature_masks = list(subsets[:, [player_indices[index] for index in sorted(player_indices)]])
    first_check = len(subsets) if player_count <= _MAX_EXACT_PLAYERS else 4 * player_count
    checks = range(first_check, len(subsets), max(_PAIRS_BETWEEN_CHECKS, player_count))
    contrasts = [list(map(subtract_values, full, empty))]
    for contrast in run_jobs(Game.evaluate_pair, game, feature_masks, "Explaining"):
        contrasts.append(contrast)
        if len(contrasts) - 1 in checks and all(
            isinstance(values, NotEstimable) or values.is_precise(precision)
            for values in _compute_shapley_values(subsets, contrasts)
        ):
            break
    # The remainder varies as a sample's value does, or else as the difference of the two fits.
    reference = empty if game.sample_size else game.evaluate_audit_fit() or full
    differences = map(subtract_values, full, reference)
    variances = [d.estimate.variance if isinstance(d, SubsetValue) else 0.0 for d in differences]
    results = zip(_compute_shapley_values(subsets, contrasts), empty, variances, strict=True)
    return {
        metric_key: _GameResult(*result, game.sample_size)
        for metric_key, result in zip(game.metric_keys, results, strict=True)
    }


def _compute_shapley_values(
    subsets: Bools, contrasts: Sequence[SubsetValues]
) -> list[_ShapleyValues | NotEstimable]:
    """Return each metric's values from the `contrasts` so far, or its first failure."""
    results: list[_ShapleyValues | NotEstimable] = []
    for values in zip(*contrasts, strict=True):
        failure = next((value for value in values if isinstance(value, NotEstimable)), None)
        results.append(failure or _ShapleyValues.from_contrasts(subsets[: len(values) - 1], values))
    return results


def _compute_baseline(
    fit: AuditFit, metric_key: MetricKey, result: _GameResult
) -> tuple[float, float]:
    """Return the value with no features, and the error of order 1/n that influence values omit."""
    (key, metric), comparison = metric_key, fit.get_comparison(*metric_key)
    if key.group is None:
        assert fit.cross_fit is not None and isinstance(result.empty_value, SubsetValue)
        group_count = len(fit.comparison_set.attributes[key.attribute].fitted_groups)
        unseen = bound_undetected_information(group_count, fit.cross_fit.training.weights.sum())
        baseline = max(result.empty_value.estimate.value, 0.0)
        return baseline, allowances.UNSEEN_IN_SUBSETS * float(unseen)
    values = comparison.compute_values(fit.sums[key], metric.name)
    assert isinstance(values, StudentInterval) and metric.combine_without_features is not None
    estimate = metric.combine_without_features(
        comparison.collect_summaries(fit.sums[key], metric.name)
    )
    return estimate[0].value, float(np.max(values.extra_se))


def attribute_model(
    table: Dataset, options: AuditOptions, model: Model, metric: str
) -> PartialResult:
    """Attribute the gap `metric` of `model`, as the explained gap of the model's output.

    The adjusted gap of that output, which the features do not explain, has a separate row.
    """
    players, is_decision = resolve_players(table, options), metric == "selection_rate_gap"
    codes = detect_code_columns(_ModelOutputTable(table, model, is_decision))
    table = _ModelOutputTable(table.with_categories(codes) if codes else table, model, is_decision)
    options = replace(options, learner=None, group_learner=None, split=None, discover=False)
    fit = AuditFit.from_table(table, options, [EXPLAINED_GAP, ADJUSTED_GAP])
    metric_keys = fit.comparison_set.list_metric_keys([EXPLAINED_GAP])
    totals = {item: fit.build_finding(*item) for item in metric_keys}
    explained = attribute_gaps(table, options, players, totals, fit)
    findings, entries = list[Finding](), list[Attribution]()
    for key, _ in metric_keys:
        adjusted = fit.build_finding(key, ADJUSTED_GAP)
        key_fields = describe_subject(adjusted.row)
        findings += [
            finding for finding in explained.findings if describe_subject(finding.row) == key_fields
        ]
        findings.append(replace(adjusted, row=replace(adjusted.row, feature=DIRECT_REMAINDER)))
        for entry in explained.details["attribution"]:
            if key_fields.items() <= entry.items() and isinstance(adjusted.inference, Inference):
                total = (entry["total"] or 0.0) + adjusted.inference.value
                entries.append({**entry, "metric": metric, "model": model.label, "total": total})
    return PartialResult(
        [replace(f, row=replace(f.row, metric=metric, model=model.label)) for f in findings],
        [*map(notes.describe_code, codes), *explained.notes],
        {"attribution": entries},
    )


class _ModelOutputTable(Dataset):
    """`table` with the score of `model` or, if `is_decision`, its decision as the outcome."""

    def __init__(self, table: Dataset, model: Model, is_decision: bool) -> None:
        vars(self).update(vars(table))
        column = model.prediction
        if is_decision and column.kind == "continuous":
            column = replace(column, kind="binary", minimum=0.0, maximum=1.0)
        self._table, self.value_columns, self.strata = table, {"outcome": column}, None
        self._read_part = partial(_read_model_output, model, column is not model.prediction)
        self.largest_partition_rows = self._read_part(lambda: table.largest_partition_rows)

    @property
    def row_loaders(self) -> Sequence[Callable[[], Rows]]:
        return [partial(self._read_part, part) for part in self._table.row_loaders]

    def load_rows(self) -> Rows:
        return self._read_part(self._table.load_rows)


def _read_model_output(model: Model, is_thresholded: bool, read_rows: Callable[[], Rows]) -> Rows:
    rows = read_rows()
    scores = -rows.values[model.role] if model.is_negated else rows.values[model.role]
    output = model.read_observations(None, rows)[0].selected if is_thresholded else scores
    return replace(rows, values={"outcome": output.astype(float)})

"""The search for a fairer rule against the peers', in time and in accuracy at the same gap."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import polars as pl
from fairlearn.postprocessing import ThresholdOptimizer
from fairlearn.reductions import DemographicParity, ExponentiatedGradient
from oxonfair import DeepFairPredictor, group_metrics
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import LogisticRegression

from benchmarks.coverage.remedies import (
    compute_accuracy,
    compute_worst_gap,
    draw_table,
    encode_features,
    load_population,
    search_rule,
)
from benchmarks.speed.timing import Comparison, scale_row_count, time_call

_GAP, _LIMIT = "selection_rate_gap", 0.05
# Exceeds the sampling error of one run.
_ACCURACY_TOLERANCE = 0.01
Predictor = Callable[[pl.DataFrame], np.ndarray]


def fit_oxonfair(table: pl.DataFrame, limit: float) -> Predictor:
    def compute_logits(frame: pl.DataFrame) -> np.ndarray:
        score = frame["score"].to_numpy()
        return np.column_stack([np.log(score / (1 - score)), np.eye(2)[frame["group"]]])

    outcome, group = table["outcome"].to_numpy(), table["group"].to_numpy()
    model = DeepFairPredictor(outcome, compute_logits(table), group, use_fast=True)
    model.fit(group_metrics.accuracy, group_metrics.demographic_parity, limit)
    return lambda frame: model.predict(compute_logits(frame))


def fit_threshold_optimizer(table: pl.DataFrame, limit: float) -> Predictor:
    score = table.select("score").to_numpy()
    base = LogisticRegression().fit(score, table["outcome"])
    model = ThresholdOptimizer(estimator=base, prefit=True, tol=limit)
    model.fit(score, table["outcome"].to_numpy(), sensitive_features=table["group"].to_numpy())
    return lambda frame: model.predict(
        frame.select("score").to_numpy(),
        sensitive_features=frame["group"].to_numpy(),
        random_state=0,
    )


def fit_exponentiated_gradient(table: pl.DataFrame, limit: float, setting_name: str) -> Predictor:
    """The score is one of its features. Its bound is on each group's distance from the mean."""
    full_table = load_population(setting_name).drop("outcome", "group")
    levels = {
        column.name: pl.Enum(column.unique().sort().drop_nulls())
        for column in full_table
        if column.dtype == pl.String
    }

    def encode_inputs(frame: pl.DataFrame) -> np.ndarray:
        typed = frame.select(full_table.columns).cast(levels)
        return np.nan_to_num(encode_features(typed.select(pl.all().to_physical())), nan=-9)

    group = table["group"].to_numpy()
    bound = DemographicParity(difference_bound=limit * max(group.mean(), 1 - group.mean()))
    model = ExponentiatedGradient(HistGradientBoostingClassifier(random_state=0), bound)
    model.fit(encode_inputs(table), table["outcome"].to_numpy(), sensitive_features=group)
    return lambda frame: model.predict(encode_inputs(frame), random_state=0)


def compare_search(
    setting_name: str,
    row_count: int,
    peer: str,
    fit: Callable[..., Predictor],
    target_speedup: float,
) -> Comparison:
    """The peer's limit is the in-sample gap of our rule. Both are evaluated on held-out rows."""
    full_table, use_group = load_population(setting_name), peer != "ExponentiatedGradient"
    table, test_table = (
        (full_table[:row_count], full_table[row_count:])
        if setting_name == "adult"
        else (draw_table(setting_name, row_count, 1), full_table)
    )
    run_search = partial(
        search_rule, setting_name, table, {_GAP: _LIMIT}, use_group=use_group, jobs=None
    )
    seconds, result = time_call(run_search, repeats=5 if use_group else 1)
    recommended = next(
        point
        for point in result.details["search"]["frontier"]
        if point["standing"] == "recommended"
    )
    peer_seconds, predict = time_call(
        partial(fit, table, recommended["worst"][_GAP]), 3 if use_group else 1
    )
    (test_accuracy, gap), (peer_accuracy, peer_gap) = (
        (compute_accuracy(test_table, decisions), compute_worst_gap(test_table, decisions, _GAP))
        for decisions in (result.rule.predict(test_table), predict(test_table))
    )
    label = "Group thresholds" if use_group else "Group-blind rule"
    remark = (
        f"Accuracy {test_accuracy:.1%} at a gap of {gap:.3f},"
        f" against {peer_accuracy:.1%} at {peer_gap:.3f}."
    )
    name = "Adult" if setting_name == "adult" else "generated"
    return Comparison(
        f"{label}, {row_count:,} {name} rows",
        peer,
        seconds,
        peer_seconds,
        target_speedup,
        remark,
        test_accuracy > peer_accuracy - _ACCURACY_TOLERANCE,
    )


def run_benchmarks() -> Iterator[Comparison]:
    yield compare_search("two", scale_row_count(200_000), "OxonFair", fit_oxonfair, 2)
    yield compare_search(
        "two", scale_row_count(200_000), "ThresholdOptimizer", fit_threshold_optimizer, 2
    )
    reduction = partial(fit_exponentiated_gradient, setting_name="adult")
    yield compare_search("adult", scale_row_count(15_000), "ExponentiatedGradient", reduction, 10)

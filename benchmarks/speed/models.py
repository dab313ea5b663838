"""A model audit with every interval, against Fairlearn's MetricFrame with none or a bootstrap."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
from fairlearn import metrics as fair
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.metrics import accuracy_score, precision_score

import evenhand as eh
from benchmarks.speed.timing import Comparison, get_data_path, measure_seconds, time_call

_PEER_METRICS = {
    "selection_rate": fair.selection_rate,
    "tpr": fair.true_positive_rate,
    "fpr": fair.false_positive_rate,
    "fnr": fair.false_negative_rate,
    "ppv": partial(precision_score, zero_division=np.nan),
    "accuracy": accuracy_score,
}
_RESAMPLES, _TIMED_RESAMPLES = 1_000, 5


def run_benchmarks() -> Iterator[Comparison]:
    adult = _load_scored_table("adult.csv", "income", ">50K", ["sex", "race"])
    yield (baseline := _compare_audit("Adult by sex", adult, ["sex"]))
    yield _compare_bootstrap(baseline, adult)
    yield _compare_audit("Adult by sex and race", adult, ["sex", "race"])
    yield _compare_several_models(adult)
    law_school = _load_scored_table("law_school.csv", "pass_bar", 1, ["race", "male"])
    law_school["male"] = np.where(law_school["male"].astype(float) == 1, "man", "woman")
    yield _compare_audit("Law by race and sex", law_school, ["race", "male"])


def _load_scored_table(
    file: str, outcome: str, positive: object, sensitive: list[str]
) -> pd.DataFrame:
    """Return the groups and outcomes of a data set, with the scores of a small model."""
    table = pd.read_csv(get_data_path(file))
    truth = (table.pop(outcome) == positive).astype(int)
    features = table.select_dtypes("number")
    model = HistGradientBoostingClassifier(max_iter=30, random_state=0).fit(features, truth)
    return (
        table[sensitive]
        .astype(str)
        .assign(outcome=truth, score=model.predict_proba(features)[:, 1])
    )


def _compare_audit(name: str, table: pd.DataFrame, sensitive: list[str]) -> Comparison:
    roles = {"outcome": "outcome", "prediction": "score", "sensitive": sensitive}
    elapsed, result = time_call(partial(eh.audit, table, metrics="model", **roles), repeats=7)
    peer_elapsed, frame = time_call(
        partial(_build_metric_frame, table, "score", sensitive), repeats=2
    )
    is_correct = _matches_metric_frame(
        [row for row in result.rows if len(row.attribute) == len(sensitive)], frame
    )
    return Comparison(name, "Fairlearn", elapsed, peer_elapsed, 5, is_correct=is_correct)


def _compare_bootstrap(baseline: Comparison, table: pd.DataFrame) -> Comparison:
    options = {"n_boot": _TIMED_RESAMPLES, "ci_quantiles": [0.025, 0.975], "random_state": 0}
    bootstrap_seconds = (
        measure_seconds(partial(_build_metric_frame, table, "score", ["sex"], **options))
        - baseline.peer_seconds
    )
    return replace(
        baseline,
        peer=f"Fairlearn, {_RESAMPLES:,} resamples",
        peer_seconds=baseline.peer_seconds + bootstrap_seconds * _RESAMPLES / _TIMED_RESAMPLES,
        target_speedup=1_000,
        remark=f"Scaled from {_TIMED_RESAMPLES}.",
    )


def _compare_several_models(table: pd.DataFrame) -> Comparison:
    table = table.assign(bolder=table["score"] ** 0.8, warier=table["score"] ** 1.2)
    names = ["score", "bolder", "warier"]
    roles = {"outcome": "outcome", "prediction": names, "sensitive": "sex"}
    elapsed, result = time_call(partial(eh.audit, table, metrics="model", **roles), repeats=3)
    peer_elapsed, frames = time_call(
        lambda: {name: _build_metric_frame(table, name, ["sex"]) for name in names}
    )
    is_correct = all(
        _matches_metric_frame([row for row in result.rows if row.model == name], frames[name])
        for name in names
    )
    return Comparison(
        "Three models on Adult", "Fairlearn", elapsed, peer_elapsed, 5, is_correct=is_correct
    )


def _build_metric_frame(table: pd.DataFrame, score: str, sensitive: list[str], **options):
    return fair.MetricFrame(
        metrics=_PEER_METRICS,
        y_true=table["outcome"],
        y_pred=(table[score] >= 0.5).astype(int),
        sensitive_features=table[sensitive],
        **options,
    )


def _matches_metric_frame(rows: list, frame: fair.MetricFrame) -> bool:
    pairs = [
        (row.estimate, frame.by_group[row.metric][row.group if row.group[1:] else row.group[0]])
        for row in rows
        if row.metric in _PEER_METRICS and row.estimate is not None
    ]
    return bool(pairs) and np.allclose(*zip(*pairs, strict=True))

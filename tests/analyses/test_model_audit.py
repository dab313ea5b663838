import numpy as np
import pandas as pd
import polars as pl
import pytest
from fairlearn import metrics as fair
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import metrics as sk

import evenhand as eh
from benchmarks.generators.models import MODEL_SETTINGS
from evenhand._metrics import METRICS
from tests.analyses.lookup import assert_same_rows, get_row

ROLES = {"outcome": "outcome", "prediction": "prediction", "sensitive": "group"}
FAIRLEARN = {
    "selection_rate": fair.selection_rate,
    "tpr": fair.true_positive_rate,
    "fpr": fair.false_positive_rate,
    "fnr": fair.false_negative_rate,
    "ppv": sk.precision_score,
    "npv": lambda y, selected, sample_weight: sk.precision_score(
        y, selected, pos_label=0, sample_weight=sample_weight
    ),
    "accuracy": sk.accuracy_score,
}
person_rows = st.tuples(
    st.sampled_from("ab"),
    st.sampled_from("xy"),
    st.integers(0, 1),
    st.integers(0, 20).map(lambda step: step / 20),
    st.floats(0.1, 10),
)


def assert_matches_fairlearn(result, metrics, table, outputs):
    frame = fair.MetricFrame(
        metrics=metrics,
        y_true=table["outcome"],
        y_pred=outputs,
        sensitive_features=table[["first", "second"]],
        sample_params={name: {"sample_weight": table["weight"]} for name in metrics},
    )
    for (*group, metric), expected in frame.by_group.stack().items():
        assert get_row(result, metric, *group).estimate == pytest.approx(expected, abs=1e-10)
        if group != ["a", "x"]:
            gap = expected - frame.by_group.loc[("a", "x"), metric]
            assert get_row(result, f"{metric}_gap", *group).estimate == pytest.approx(
                gap, abs=1e-10
            )
    for entry in result.details["largest_gap"]:
        metric = entry["metric"].removesuffix("_gap")
        if len(entry["attribute"]) == 2 and metric in metrics:
            assert entry["estimate"] == pytest.approx(frame.difference()[metric], abs=1e-10)


def audit_intersection(table, weighted, **options):
    return eh.audit(
        table,
        outcome="outcome",
        prediction="score",
        sensitive=["first", "second"],
        reference={"first": "a", "second": "x"},
        weights="weight" if weighted else None,
        metrics="model",
        **options,
    )


def build_table(rows, weighted):
    """Give each group all four confusion cells, since Fairlearn returns 0 for undefined rates."""
    base = [(a, b, y, s, 1.0) for a in "ab" for b in "xy" for y in (0, 1) for s in (0.01, 0.99)]
    table = pd.DataFrame(base + rows, columns=["first", "second", "outcome", "score", "weight"])
    return table if weighted else table.assign(weight=1.0)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(("threshold", "row_count"), [(0.25, 5), (0.5, 25), (0.7, 60)])
def test_classifier_metrics_match_fairlearn(threshold, row_count, weighted):
    """Scores lie on a grid, so some are tied, and the first equals the threshold."""
    random = np.random.default_rng([row_count, weighted])
    labels = (random.choice(values, row_count).tolist() for values in ([*"ab"], [*"xy"], [0, 1]))
    scores = [threshold, *random.integers(21, size=row_count - 1) / 20]
    rows = list(zip(*labels, scores, random.uniform(0.1, 10, row_count), strict=True))
    table = build_table(rows, weighted)
    result = audit_intersection(table, weighted, threshold=threshold)
    assert_matches_fairlearn(result, FAIRLEARN, table, (table["score"] >= threshold).astype(int))
    score_metrics = {
        "auc": sk.roc_auc_score,
        "mean_score": fair.mean_prediction,
        "calibration": compute_bias,
    }
    assert_matches_fairlearn(result, score_metrics, table, table["score"])


@settings(max_examples=10)
@given(st.lists(person_rows, min_size=5, max_size=60), st.booleans())
def test_regressor_metrics_match_fairlearn(rows, weighted):
    table = build_table(rows, weighted)
    table["outcome"] = table["outcome"] + np.sin(table.index)
    metrics = {
        "mae": sk.mean_absolute_error,
        "mean_score": fair.mean_prediction,
        "bias": compute_bias,
    }
    assert_matches_fairlearn(audit_intersection(table, weighted), metrics, table, table["score"])


def compute_bias(outcome, score, sample_weight):
    return np.average(score - outcome, weights=sample_weight)


@pytest.fixture(scope="module")
def table():
    return MODEL_SETTINGS["classifier"].draw(300, seed=1)


def list_value_metrics(result):
    return {row.metric for row in result.rows if row.reference is None}


def test_default_metrics_depend_on_column_kinds(table):
    labels = table.with_columns(pl.col("prediction") > 0.5)
    scores = table.with_columns(pl.col("prediction") * 100)
    rates = {"rate", *FAIRLEARN}
    without_outcome = {"prediction": "prediction", "sensitive": "group"}
    assert list_value_metrics(eh.audit(labels, **without_outcome)) == {"selection_rate"}
    assert list_value_metrics(eh.audit(table, **without_outcome)) == {
        "selection_rate",
        "mean_score",
    }
    assert list_value_metrics(eh.audit(labels, **ROLES)) == rates
    assert list_value_metrics(eh.audit(scores, threshold=50, **ROLES)) == rates | {
        "mean_score",
        "auc",
    }
    assert list_value_metrics(eh.audit(table, **ROLES)) == rates | {
        "mean_score",
        "auc",
        "calibration",
        "calibration_slope",
    }
    regression = eh.audit(MODEL_SETTINGS["regressor"].draw(100), **ROLES)
    assert list_value_metrics(regression) == {"rate", "mean_score", "mae", "bias"}


def test_metrics_model_selects_all_model_metrics_without_features(table):
    result = eh.audit(table.with_columns(x=pl.col("prediction") ** 2), metrics="model", **ROLES)
    expected = {name for name, metric in METRICS.items() if metric.family == "model"} - {
        "mae",
        "mae_gap",
        "bias",
        "bias_gap",
        *("overall_accuracy", "overall_auc", "overall_mae"),
    }
    assert {row.metric for row in result.rows} == expected
    assert result.run["features"] == []


@pytest.mark.parametrize("metric", ["rate", "auc_gap", "calibration", "amplification", "npv"])
def test_single_metric_matches_full_audit(metric, table):
    expected = [row for row in eh.audit(table, **ROLES).rows if row.metric == metric]
    assert eh.audit(table, metrics=metric, **ROLES).rows == expected


def test_threshold_is_inclusive_for_float32_scores():
    table = pl.DataFrame({"g": [*"aabb"], "p": pl.Series([0.7, 0.6, 0.8, 0.1], dtype=pl.Float32)})
    result = eh.audit(table, prediction="p", sensitive="g", threshold=0.7)
    assert get_row(result, "selection_rate", "a").estimate == 0.5


def test_intervals_stay_within_metric_range():
    table = {"group": [*"aabb"], "outcome": [0, 1, 1, 0], "prediction": [0.1, 0.9, 0.2, 0.7]}
    result = eh.audit(table, **ROLES)
    rows = get_row(result, "mean_score", "a"), get_row(result, "mean_score_gap", "b")
    assert [(row.low, row.high) for row in rows] == [(0, 1), (-1, 1)]
    amounts = {
        "group": [*"aaabbb"],
        "outcome": [0, 1, 2, 1, 2, 9],
        "prediction": [0.5, 1.5, 2.5] * 2,
    }
    assert get_row(eh.audit(amounts, **ROLES), "mae", "b").low == 0


def test_multiclass_audit_is_one_versus_rest():
    table = {"group": [*"aaaabbbb"], "outcome": [*"xxyzxyzz"], "prediction": [*"xyyzzyzx"]}
    result = eh.audit(table, **ROLES)
    gaps = [get_row(result, "tpr_gap", "b", outcome_class=name).estimate for name in "xyz"]
    assert gaps == [-0.5, 0, -0.5]
    assert get_row(eh.audit(table, positive="z", **ROLES), "fpr", "b").estimate == 0.5


@pytest.mark.parametrize(
    "setting", ["classifier", "weighted_model", "clustered_model", "regressor"]
)
def test_counts_match_expanded_table(setting):
    setting = MODEL_SETTINGS[setting]
    table = setting.draw(120).with_columns(times=pl.int_range(pl.len()) % 4)
    expanded = table[np.repeat(np.arange(len(table)), table["times"])]
    counted = eh.audit(table, counts="times", **setting.options)
    assert_same_rows(counted, eh.audit(expanded, duplicates="keep", **setting.options), 1e-6)


@pytest.mark.parametrize("scale", [1e-9, 1e9])
def test_results_are_invariant_to_weight_scale(scale):
    setting = MODEL_SETTINGS["weighted_model"]
    table = setting.draw(150)
    scaled = eh.audit(table.with_columns(pl.col("weight") * scale), **setting.options)
    assert_same_rows(scaled, eh.audit(table, **setting.options), 1e-6)


def test_equal_weights_and_singleton_clusters_match_simple_sample(table):
    simple = eh.audit(table, **ROLES)
    weighted = eh.audit(table.with_columns(w=3.0), weights="w", **ROLES)
    assert_same_rows(weighted, simple, 1e-6)
    clustered = eh.audit(table.with_row_index(), cluster="index", **ROLES)
    assert_same_rows(clustered, simple, fields=("estimate", "se"))
    for row, other_row in zip(clustered.rows, simple.rows, strict=True):
        # With clusters, a paired metric's interval is never narrower than Student's.
        paired = row.metric.startswith(("calibration", "amplification"))
        margin = row.se / 4 if paired else 1e-6
        assert (row.low, row.high) == pytest.approx((other_row.low, other_row.high), abs=margin)


def test_duplicates_within_cluster_leave_se_unchanged(table):
    original = eh.audit(table, **ROLES)
    copied = eh.audit(pl.concat([table.with_row_index()] * 5), cluster="index", **ROLES)
    assert_same_rows(copied, original, fields=("estimate", "se"))


@pytest.mark.parametrize(
    ("data_gap", "model_gap", "verdict"),
    [(0.1, 0.3, "widens"), (0.3, 0.1, "narrows"), (0.1, -0.3, "widens"), (0.2, -0.2, "unclear")],
)
def test_amplification_verdict_compares_absolute_gaps(data_gap, model_gap, verdict):
    ranks = (np.arange(2000) % 1000 + 0.5) / 1000
    second = np.arange(2000) >= 1000
    table = {
        "group": np.where(second, "b", "a"),
        "outcome": ranks < 0.5 + data_gap * second,
        "prediction": ranks < 0.5 + model_gap * second,
    }
    [entry] = eh.audit(table, **ROLES).details["amplification"]
    actual = entry["data_gap"], entry["model_gap"], entry["estimate"]
    assert actual == pytest.approx((data_gap, model_gap, model_gap - data_gap))
    assert entry["verdict"] == verdict


@pytest.mark.parametrize(
    ("prediction", "options", "message"),
    [
        (pl.col("prediction"), {"threshold": 5}, "holds probabilities"),
        (pl.col("prediction") > 0.5, {"threshold": 5}, "holds labels"),
        (pl.col("prediction"), {"threshold": "high"}, "Give a number"),
        (pl.col("prediction"), {"threshold": float("nan")}, "Give a number"),
        (pl.col("prediction"), {"metrics": "mae"}, "'mae' does not apply here. Choose from"),
        (pl.col("prediction"), {"metrics": []}, "metrics is empty"),
        (pl.col("prediction"), {"level": 95}, "between 0 and 1"),
        (pl.col("prediction"), {"seed": -1}, "whole number"),
    ],
)
def test_invalid_arguments_raise_input_error(prediction, options, message, table):
    with pytest.raises(eh.InputError, match=message):
        eh.audit(table.with_columns(prediction), **ROLES, **options)


def test_multiclass_outcome_with_one_score_requires_positive():
    table = {"group": [*"aabb"], "outcome": [*"xyzx"], "prediction": [0.1, 0.2, 0.3, 0.4]}
    with pytest.raises(eh.InputError, match="Say which with positive"):
        eh.audit(table, **ROLES)


irregular_rows = st.tuples(
    st.sampled_from(["a", "b", "c", None]),
    st.sampled_from(["x", "y", None]),
    st.integers(0, 1),
    st.sampled_from([0.0, 0.3, 0.5, 1.0]),
    st.sampled_from([0.01, 1.0, 500.0]),
    st.integers(0, 3),
)


@given(
    st.lists(irregular_rows, max_size=12),
    st.sampled_from([{}, {"weights": "w"}, {"cluster": "c"}, {"weights": "w", "cluster": "c"}]),
    st.booleans(),
)
def test_small_table_gives_estimate_or_reason(rows, design, regression):
    rows = [("a", "x", 0, 0.2, 1.0, 0), ("b", "y", 1 + regression, 0.6, 1.0, 1), *rows]
    table = pl.DataFrame(rows, ["g", "h", "y", "p", "w", "c"], orient="row")
    common = {"sensitive": ["g", "h"], "positive": None if regression else 1, **design}
    if regression:
        table = table.with_columns(pl.col("y") + pl.int_range(pl.len()) / 7)
        table = pl.concat([table, table[:1].with_columns(y=-1.0)])
    audited = eh.audit(table, outcome="y", prediction="p", metrics="model", **common)
    # The median of two people is rejected, as it would disclose their scores.
    grouped = table.filter(pl.col("g").is_not_null() | pl.col("h").is_not_null())
    threshold = 0.5 if len(grouped) == 2 else None
    scored = eh.impact(
        table, score="p", adverse=False, threshold=threshold, sensitive=["g", "h"], **design
    )
    for row in audited.rows + scored.rows:
        if row.metric == "standard_deviations" and row.estimate is not None:
            # A test statistic has a p-value and no interval.
            assert np.isfinite(row.estimate) and 0 <= row.p_value <= 1
        elif row.metric == "unknown_count":
            assert row.estimate == len(table) - len(table.drop_nulls(list(row.attribute)))
        elif row.low is None:
            assert row.note
        else:
            ends = [row.simultaneous_low, row.low, row.estimate, row.high, row.simultaneous_high]
            assert np.isfinite(ends).all()
            assert (np.diff(ends) >= -1e-9).all()
            assert row.p_value is None or 0 <= row.p_value <= row.adjusted_p_value + 1e-12 <= 1.001

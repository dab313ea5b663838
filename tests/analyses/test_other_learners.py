"""User-supplied learners, and the published estimators of conditional information."""

import numpy as np
import polars as pl
import pytest
from scipy.special import digamma
from sklearn.compose import make_column_transformer
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.svm import LinearSVC

import evenhand as eh
from benchmarks.generators.information import build_cmi_setting
from evenhand._learners.information import Observations, compute_neighbor_terms
from evenhand.simulate import SETTINGS


def run_audit(setting, row_count, metric, **options):
    result = eh.audit(
        setting.draw(row_count), **setting.options, metrics=metric, **{"jobs": 1} | options
    )
    return result, result.rows[0]


@pytest.mark.parametrize("argument", ["learner", "group_learner"])
def test_one_misspecified_learner_keeps_estimate_and_standard_error(argument):
    setting = SETTINGS["paper_3"]
    result, row = run_audit(setting, 5_000, "prob_parity", **{argument: LogisticRegression()})
    assert abs(row.estimate - setting.truth["prob_parity", "1"]) < 3 * row.se
    assert row.se >= run_audit(setting, 5_000, "prob_parity")[1].se - 1e-12
    assert sum("far worse than the built-in" in note for note in result.notes) == 1


def test_pipeline_receives_named_columns():
    encoder = make_column_transformer((OneHotEncoder(), ["department", "grade"]))
    pipeline, setting = make_pipeline(encoder, LogisticRegression()), SETTINGS["categorical"]
    result, row = run_audit(setting, 3_000, "prob_parity", learner=pipeline)
    assert result.details["learners"][0]["members"] == {"Pipeline": 1.0}
    assert abs(row.estimate - setting.truth["prob_parity", "1"]) < 3 * row.se


def test_regressor_fits_continuous_outcome():
    _, row = run_audit(SETTINGS["pay"], 3_000, "adjusted_gap", learner=LinearRegression())
    assert abs(row.estimate - SETTINGS["pay"].truth["adjusted_gap", "1"]) < 3 * row.se


def test_random_learner_is_seeded():
    forest = RandomForestClassifier(5, min_samples_leaf=20)
    first, second = (
        run_audit(SETTINGS["lending"], 500, "prob_parity", learner=forest, jobs=jobs)[1]
        for jobs in (1, 2)
    )
    assert first == second


@pytest.mark.parametrize(
    ("name", "learner", "message"),
    [
        ("lending", "forest", "must be a scikit-learn estimator"),
        ("lending", LinearSVC(), "has no predict_proba"),
        ("lending", LogisticRegression(tol=-1), r"\(LogisticRegression\) failed on this table"),
        ("pay", LogisticRegression(), "must be a regressor"),
    ],
)
def test_invalid_learner_raises_input_error(name, learner, message):
    with pytest.raises(eh.InputError, match=message):
        run_audit(SETTINGS[name], 200, "prob_parity", learner=learner)


@pytest.mark.parametrize("split", [None, 0.5])
@pytest.mark.parametrize("method", ["single", "separate", "knn"])
def test_published_cmi_estimators_give_point_estimate_only(method, split):
    setting, options = build_cmi_setting(3), {"cmi_method": method, "split": split}
    _, row = run_audit(setting, 3_000, "cmi", learner=LogisticRegression(), **options)
    assert row.estimate == pytest.approx(setting.truth["cmi", "group"], abs=0.06)
    assert (row.se, row.low, row.p_value) == (None, None, None)


def test_knn_estimator_matches_brute_force_distances():
    rng = np.random.default_rng(0)
    number, category = rng.normal(size=120).round(1), rng.integers(3, size=120)
    outcome, group = rng.integers(2, size=(2, 120))
    feature_distances = np.maximum(
        np.abs(number - number[:, None]) / number.std(), category != category[:, None]
    )
    y, g = outcome != outcome[:, None], group != group[:, None]
    joint = np.maximum(feature_distances, y | g)
    radius = np.sort(joint, axis=1)[:, 7:8] * (1 + 1e-9)
    counts = [
        digamma((distances <= radius).sum(axis=1) - 1)
        for distances in (
            joint,
            feature_distances,
            np.maximum(feature_distances, y),
            np.maximum(feature_distances, g),
        )
    ]
    rows = Observations(np.column_stack([number, category]), outcome, group, np.ones(120))
    assert compute_neighbor_terms(rows, (False, True)) == pytest.approx(
        np.array([1, 1, -1, -1]) @ counts
    )


def test_knn_estimator_rejects_weights():
    table = build_cmi_setting(1).draw(200).with_columns(w=pl.int_range(200) % 3 + 1)
    with pytest.raises(eh.InputError, match="cannot use weights"):
        eh.audit(table, **build_cmi_setting(1).options, weights="w", cmi_method="knn")

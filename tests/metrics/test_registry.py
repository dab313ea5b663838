import subprocess
import sys
from typing import get_args

import numpy as np
import polars as pl
import pytest

import evenhand as eh
from evenhand._metrics import METRICS, Estimator, Metric, get_metric, register_metric
from evenhand._metrics.by_group import GroupMetric
from evenhand._metrics.fitted import PAIR_RESIDUALS, POOLED_RESIDUALS, FittedMetric
from evenhand._stats.sums import Ratio
from evenhand.simulate import SETTINGS

DESCRIPTION = "Brand new", "What it means.", "What it cannot show."


@pytest.fixture(autouse=True)
def restore_registry():
    original_names = set(METRICS)
    yield
    for name in set(METRICS) - original_names:
        del METRICS[name]


def test_registered_metric_appears_in_rows_gate_and_report(tmp_path):
    def build_terms(rows):
        return Ratio((rows.score - rows.outcome) ** 2)

    needs = ("score", "probability", "classes")
    register_metric(
        GroupMetric(
            "brier", *DESCRIPTION, "index", needs=needs, terms=build_terms, higher_is_worse=True
        )
    )
    outcome = np.arange(400) % 2
    score = np.abs(outcome - np.repeat([0.1, 0.4], 200))
    table = pl.DataFrame({"g": ["a"] * 200 + ["b"] * 200, "repaid": outcome, "p": score})
    roles = {"outcome": "repaid", "prediction": "p", "sensitive": "g"}
    result = eh.audit(table, **roles, metrics=["brier", "brier_gap"], gate={"brier_gap": 0.1})
    assert [row.estimate for row in result.rows] == pytest.approx([0.01, 0.16, 0.15])
    assert result.details["gate"]["verdict"] == "fail"
    assert result.details["worst_off"][0]["group"] == ["b"]
    result.save(tmp_path / "report.html")
    assert "Brand new" in (tmp_path / "report.html").read_text("utf-8")
    assert "brand new" in repr(result).lower()


def test_fitted_metric_gets_nuisances_and_percent_form():
    def build_terms(pair, prepared):
        return {
            name: Ratio(is_member * pair.mean, is_member)
            for name, is_member, _ in pair.list_populations(False)
        }

    register_metric(
        FittedMetric("plug_in", *DESCRIPTION, "outcome", terms=build_terms, has_percent=True)
    )
    setting = SETTINGS["pay"]
    result = eh.audit(setting.draw(2_000), **setting.options, metrics="plug_in_percent", jobs=1)
    assert result.rows[0].estimate == pytest.approx(
        setting.truth["prob_parity_percent", "1"], abs=3
    )


def test_derived_forms_inherit_from_declaration():
    change = get_metric("fpr_gap_change")
    assert (change.base, change.unit, change.higher_is_worse) == ("fpr_gap", "share", True)
    assert get_metric("auc_difference").form == "difference"


def test_unknown_or_duplicate_name_raises():
    with pytest.raises(KeyError, match="No metric is named 'parrity'"):
        get_metric("parrity")
    with pytest.raises(ValueError, match="already a metric named 'tpr'"):
        register_metric(GroupMetric("tpr", *DESCRIPTION, "share", terms=Ratio))


def test_every_metric_names_an_estimator_and_every_estimator_is_used():
    estimators = {metric.estimator for metric in METRICS.values()}
    assert estimators == set(get_args(Estimator)) - {"unknown"}


def test_metric_without_estimator_is_rejected():
    with pytest.raises(ValueError, match="'unlabelled' must name its estimator"):
        register_metric(Metric("unlabelled", *DESCRIPTION, "index"))


def test_estimator_agrees_with_class_and_nuisances():
    estimator_by_nuisance = {
        PAIR_RESIDUALS: "adjusted_gap",
        POOLED_RESIDUALS: "conditional_covariances",
        "regression": "regression",
        "outcome": "cross_fitted",
    }
    for metric in METRICS.values():
        assert isinstance(metric, GroupMetric) == (metric.estimator == "group_means")
        assert isinstance(metric, FittedMetric) == (
            metric.estimator in estimator_by_nuisance.values()
        )
        if metric.nuisances:
            assert metric.estimator == estimator_by_nuisance[metric.nuisances[0]]


def test_group_metrics_import_no_learner():
    script = """
import sys, polars, scipy.linalg, scipy.special
loaded = set(sys.modules)  # An older SciPy loads its sparse package with these.
import evenhand
columns = {"g": list("aabb") * 9, "y": [0, 1] * 18, "p": [0, 1, 1] * 12, "x": range(36)}
table = polars.DataFrame(columns)
evenhand.audit(table, outcome="y", prediction="p", sensitive="g", metrics=["model", "raw_gap"])
print({"xgboost", "sklearn", "scipy.sparse", "evenhand._learners"} & set(sys.modules) - loaded)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"

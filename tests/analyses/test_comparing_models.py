"""Several predictions in one audit, the calibration slope, and a model's curves."""

from dataclasses import replace

import numpy as np
import polars as pl
import pytest
import statsmodels.api as sm
from scipy.special import expit, logit
from scipy.stats import binom
from sklearn.metrics import roc_auc_score

import evenhand as eh
from benchmarks.generators.models import MODEL_SETTINGS
from evenhand._cli import main
from tests.analyses.lookup import assert_same_rows, get_row, render_text

ROLES = {"outcome": "outcome", "sensitive": "group", "reference": "g0"}
MODELS = ["current", "fairer", "noisy"]


def draw_scores(n=1_500, setting="classifier"):
    table, random = MODEL_SETTINGS[setting].draw(n, seed=3), np.random.default_rng(11)
    odds, group = logit(table["prediction"].to_numpy()), table["group"].to_numpy()
    return table.rename({"prediction": "current"}).with_columns(
        fairer=expit(odds + 0.45 * (group == "g1") - 0.25 * (group == "g2")),
        noisy=expit(odds + random.normal(size=n) - (group == "g1")),
        year=random.integers(2024, 2026, n),
    )


def run_audit(table, prediction=MODELS, metrics="model", **options):
    return eh.audit(table, prediction=prediction, metrics=metrics, **ROLES | options)


def filter_rows(result, model, stratum=None):
    return replace(
        result, rows=[r for r in result.rows if (r.model, r.stratum) == (model, stratum)]
    )


@pytest.fixture(scope="module")
def comparison():
    return run_audit(draw_scores(), gate={"selection_rate_gap": 0.15})


def test_each_model_matches_its_single_model_audit(comparison):
    for model in MODELS:
        single = run_audit(draw_scores(), model, gate={"selection_rate_gap": 0.15})
        names = {row.metric for row in single.rows}
        rows = [row for row in filter_rows(comparison, model).rows if row.metric in names]
        assert_same_rows(replace(comparison, rows=rows), single)
        assert {row.model for row in single.rows} == {None}
        assert comparison.details["gate"]["models"][model] == single.details["gate"]["verdict"]
        for key in ("worst_off", "largest_gap", "amplification"):
            entries = [e | {"model": None} for e in comparison.details[key] if e["model"] == model]
            assert entries == single.details[key]
    gate = comparison.details["gate"]
    assert (gate["verdict"], gate["models"]["fairer"], gate["threshold"]) == ("fail", "pass", 0.5)
    assert "threshold of 0.5" in repr(comparison)


def test_difference_is_model_estimate_minus_first(comparison):
    values = {(row.metric, row.group, row.model): row.estimate for row in comparison.rows}
    differences = [row for row in comparison.rows if row.metric.endswith("_difference")]
    assert {row.model for row in differences} == {"fairer", "noisy"}
    for row in differences:
        base = row.metric.removesuffix("_difference"), row.group
        assert row.estimate == pytest.approx(
            values[*base, row.model] - values[*base, "current"], abs=1e-7
        )
    table = draw_scores().filter(group="g1")
    changed = (table["noisy"] >= 0.5).cast(int) - (table["current"] >= 0.5).cast(int)
    row = get_row(filter_rows(comparison, "noisy"), "selection_rate_difference", "g1")
    assert row.se == pytest.approx(changed.std() / len(table) ** 0.5)


def test_overall_metrics_and_dominated_models(comparison):
    table, overall = draw_scores(), {(r.metric, r.model): r.estimate for r in comparison.rows}
    for model in MODELS:
        accuracy = ((table[model] >= 0.5) == table["outcome"]).mean()
        assert overall["overall_accuracy", model] == pytest.approx(accuracy)
        assert overall["overall_auc", model] == pytest.approx(
            roc_auc_score(table["outcome"], table[model])
        )
    [entry] = comparison.details["trade_offs"]
    dominated_by = {point["model"]: point["beaten_by"] for point in entry["points"]}
    assert dominated_by == {"current": [], "fairer": [], "noisy": ["current", "fairer"]}
    assert overall["overall_accuracy", "current"] > overall["overall_accuracy", "fairer"]
    assert "no model beats current and fairer on both" in render_text(comparison)


def test_comparison_survives_saving_and_plots(comparison, tmp_path):
    comparison.save(tmp_path / "models.json")
    loaded = eh.load(tmp_path / "models.json")
    assert repr(loaded) == repr(comparison)
    tags = [text.get_text() for axes in loaded.plot("models").axes for text in axes.texts]
    assert tags == MODELS


def test_difference_interval_covers_with_few_disagreements():
    """Coverage is exact over the binomial count of people whom only the second model selects."""
    size, counts = 200, np.arange(31)
    row_index = pl.int_range(pl.len()).over("group")
    table = pl.DataFrame({"group": counts.repeat(size)}).with_columns(
        a=row_index < 80, b=row_index < 80 + pl.col("group")
    )
    rows = eh.audit(
        table,
        prediction=["a", "b"],
        sensitive="group",
        categorical="group",
        metrics="selection_rate",
    ).rows
    by_count = {int(r.group[0]): r for r in rows if r.metric == "selection_rate_difference"}
    assert (by_count[0].estimate, by_count[0].p_value) == (0, 1) and 0.01 < by_count[0].high < 0.02
    for truth in np.linspace(0.001, 0.07, 70):
        covers = [by_count[count].low <= truth <= by_count[count].high for count in counts]
        assert binom.pmf(counts, size, truth) @ covers > 0.94


def test_strata_contain_model_rows_and_differences():
    table, metrics = draw_scores(), ["tpr_gap_difference", "calibration_slope"]
    result = run_audit(table, metrics=metrics, by="year", baseline=2024, gate={"tpr_gap": 0.2})
    single = run_audit(table.filter(year=2025), metrics=metrics)
    names = {row.metric for row in single.rows}
    rows = [row for row in filter_rows(result, "noisy", ("2025",)).rows if row.metric in names]
    fields = ("estimate", "low", "high", "n")
    sorted_rows = (
        sorted(rows, key=lambda r: (r.metric, r.group))
        for rows in (rows, filter_rows(single, "noisy").rows)
    )
    assert_same_rows(*(replace(result, rows=rows) for rows in sorted_rows), 1e-6, fields)
    assert "tpr_gap_difference_change" in {row.metric for row in result.rows}
    assert "noisy" in repr(result) and "noisy" in result._repr_html_()


def test_labels_and_scores_are_compared_on_shared_metrics():
    table = draw_scores().with_columns(
        points=1000 * pl.col("fairer"), said=pl.col("current") >= 0.5
    )
    result = run_audit(table, ["said", "points"], threshold=500)
    names = {row.metric for row in filter_rows(result, "points").rows}
    assert {"auc", "tpr_gap_difference"} <= names and "auc_difference" not in names
    with pytest.raises(eh.InputError, match="auc_gap, which 'said' cannot have"):
        run_audit(table, ["said", "points"], threshold=500, gate={"auc_gap": 0.1})


def test_command_accepts_several_predictions(tmp_path, capsys):
    draw_scores(300).write_csv(tmp_path / "s.csv")
    arguments = "--outcome outcome --sensitive group --prediction current,fairer --prediction noisy"
    assert main(["audit", str(tmp_path / "s.csv"), *arguments.split(), "--metrics", "model"]) == 0
    assert "Overall AUC, model by model" in capsys.readouterr().out


@pytest.mark.parametrize("setting", ["classifier", "weighted_model"])
def test_calibration_slope_matches_logistic_regression(setting):
    table, design = draw_scores(setting=setting), MODEL_SETTINGS[setting].design
    result = run_audit(table, "noisy", "calibration_slope", **design)
    for (group,), group_rows in table.group_by("group"):
        fit = sm.GLM(
            group_rows["outcome"].to_numpy().astype(float),
            sm.add_constant(logit(group_rows["noisy"].to_numpy())),
            family=sm.families.Binomial(),
            var_weights=group_rows["weight"].to_numpy() if design else None,
        ).fit()
        assert get_row(result, "calibration_slope", group).estimate == pytest.approx(fit.params[1])


def test_calibration_slope_detects_shrunken_scores():
    random, shrunk = np.random.default_rng(0), np.arange(8_000) % 2 == 1
    probability = random.beta(2, 2, len(shrunk))
    table = {
        "group": np.where(shrunk, "g1", "g0"),
        "outcome": random.random(len(probability)) < probability,
    }
    result = run_audit(
        table | {"p": np.where(shrunk, 0.5 + 0.3 * (probability - 0.5), probability)}, "p"
    )
    assert get_row(result, "calibration_gap", "g1").p_value > 0.05
    calibrated, underconfident = (
        get_row(result, "calibration_slope", group) for group in ("g0", "g1")
    )
    assert calibrated.low < 1 < calibrated.high and underconfident.low > 3
    for curve in result.details["calibration_curves"]:
        covered_count = sum(b["low"] <= b["predicted"] <= b["high"] for b in curve["bins"])
        assert (covered_count / len(curve["bins"]) > 0.7) == (curve["group"] == ["g0"])
        assert sum(b["n"] for b in curve["bins"]) == 4_000


def test_infinite_or_undefined_slope_is_not_estimable():
    groups = {"g0": [0, 1, 0, 1], "parted": [0, 0, 1, 1], "alike": [1, 1, 1, 1], "flat": [0, 1] * 2}
    rows = [
        (name, y, 0.3 if name == "flat" else p)
        for name, outcomes in groups.items()
        for y, p in zip(outcomes, (0.0, 0.4, 0.6, 1.0), strict=True)
    ]
    table = pl.DataFrame(rows, ["group", "outcome", "p"], orient="row")
    result_rows = run_audit(table, "p", "calibration_slope").rows
    assert [row.group for row in result_rows if row.estimate is not None] == [("g0",)]


@pytest.mark.parametrize("setting", ["classifier", "weighted_model", "clustered_model"])
def test_curve_point_matches_audit_at_its_threshold(setting):
    table, design = draw_scores(setting=setting), MODEL_SETTINGS[setting].design
    curves = run_audit(table, "current", **design).details["model_curves"]
    at_threshold = run_audit(
        table,
        MODELS[:2],
        ["equalized_odds", "selection_rate_gap", "overall_accuracy"],
        threshold=0.35,
        **design,
    )
    rows = {
        (row.metric.removeprefix("overall_"), row.group): row
        for row in filter_rows(at_threshold, "current").rows
    }
    assert len(curves) == 7
    for curve in curves:
        row = rows[curve["metric"], tuple(curve.get("group", ())) or None]
        [point] = [point for point in curve["points"] if point["threshold"] == 0.35]
        assert [*point.values()][1:] == pytest.approx([row.estimate, row.low, row.high])


def test_curves_omit_small_groups_and_bins():
    table = draw_scores(300).with_columns(
        group=pl.when(pl.int_range(pl.len()) < 5).then(pl.lit("few")).otherwise("group")
    )
    details = run_audit(table, "current").details
    assert all(
        e.get("group") != ["few"] for e in details["model_curves"] + details["calibration_curves"]
    )
    assert min(b["n"] for e in details["calibration_curves"] for b in e["bins"]) >= 20


@pytest.mark.parametrize("options", [{}, {"adverse": True}, {"reference": "g1", "by": "year"}])
def test_audit_gate_ratio_matches_impact(options):
    table = draw_scores().with_columns(decided=pl.col("noisy") >= 0.4)
    options = {"sensitive": "group", "gate": "impact_ratio=0.8", "adverse": False} | options
    audited = eh.audit(
        table, prediction=MODELS[::2], threshold=0.4, metrics="selection_rate", **options
    )
    results = audited, eh.impact(table, decision="decided", **options)
    actual, expected = (
        replace(r, rows=[e for e in r.rows if e.metric == "impact_ratio" and e.model != "current"])
        for r in results
    )
    assert_same_rows(actual, expected)
    gate = audited.details["gate"]
    assert (gate["threshold"], gate["models"]["noisy"]) == (
        0.4,
        expected.details["gate"]["verdict"],
    )
    failure_text = repr(audited).split("The gate fails for noisy: ")[1].split(" worse off")[0]
    assert (
        "g1" not in failure_text
        if options["adverse"]
        else "reference" in options or "g1" in failure_text
    )


def test_role_conflict_error_calls_second_model_a_prediction():
    table = pl.DataFrame({"sex": [*"FM"], "old": [0, 1], "new": [1, 0]})
    with pytest.raises(eh.InputError, match="'new' is given as both prediction and features"):
        eh.audit(table, prediction=["old", "new"], sensitive="sex", features="new")

import numpy as np
import polars as pl
import pytest

import evenhand as eh
from benchmarks.generators.attribution import (
    build_independent_game,
    build_linear_game,
    build_payroll_game,
)
from evenhand._analyses.attribution import cross_fitted_game, residual_game
from evenhand._metrics.model import FIT_REMAINDER
from evenhand.simulate import SETTINGS
from tests.estimators.calibration import assert_calibrated

GAUSSIAN = build_linear_game(4)


def run_attribution(table, **options):
    roles = {"outcome": "outcome", "sensitive": "group", "reference": "0"}
    return eh.audit(table, **roles | {"explain": True, "jobs": 1} | options)


def get_feature_rows(result, metric="prob_parity"):
    rows = (row for row in result.rows if row.metric == metric)
    return {row.feature: row for row in rows if row.feature not in (None, FIT_REMAINDER)}


def assert_sums_to_total(result):
    assert result.details["attribution"]
    for entry in result.details["attribution"]:
        group = entry["group"] and tuple(entry["group"])
        total, *parts = (r for r in result.rows if (r.metric, r.group) == (entry["metric"], group))
        assert (total.feature, parts[-1].feature, parts[-1].low) == (None, FIT_REMAINDER, None)
        assert sum(r.estimate for r in parts) == pytest.approx(total.estimate - entry["baseline"])


@pytest.mark.parametrize(
    ("game", "budget"),
    [(GAUSSIAN, None), (build_linear_game(9), 80), (build_independent_game(), None)],
)
def test_shapley_values_match_truth_and_sum_to_total(game, budget):
    result = run_attribution(game.setting.draw(4_000), explain_budget=budget, level=0.99)
    assert_sums_to_total(result)
    assert {entry["exact"] for entry in result.details["attribution"]} == {budget is None}
    for (metric, feature), truth in game.truth.items():
        row = get_feature_rows(result, metric)[feature]
        assert row.simultaneous_low <= truth <= row.simultaneous_high, row
        # The gap of 4,000 rows with unit variance has an interval 0.16 wide.
        assert row.high - row.low < 0.205, row


@pytest.mark.parametrize(
    "game",
    [
        build_independent_game(sampling="weighted"),
        build_independent_game(sampling="clustered"),
        build_independent_game(groups=3),
    ],
    ids=lambda game: game.setting.name,
)
def test_residual_game_matches_truth_in_every_sampling_design(game):
    metrics, last = ["explained_gap", "prob_parity"], game.setting.groups[-1:]
    result = run_attribution(game.setting.draw(4_000), **game.setting.options, metrics=metrics)
    assert_sums_to_total(result)
    for row in result.rows:
        if row.group == last and (truth := game.truth.get((row.metric, row.feature))) is not None:
            assert abs(row.estimate - truth) < 3 * row.se, row
            # The raw gap of 4,000 independent rows has an interval 0.062 wide.
            assert row.high - row.low < 0.062, row


def test_rare_levels_give_unbiased_values_and_calibrated_intervals():
    game, sample_count = build_payroll_game(300), 16
    options = {"metrics": "explained_gap", "features": ["x1", "x2", "x3"]}
    samples = [
        get_feature_rows(
            run_attribution(game.setting.draw(1_500, seed), **options), "explained_gap"
        )
        for seed in range(sample_count)
    ]
    assert game.truth["explained_gap", "x1"] < -5_000
    for name in ("x1", "x2", "x3"):
        rows, truth = [sample[name] for sample in samples], game.truth["explained_gap", name]
        errors = np.array([row.estimate - truth for row in rows])
        assert abs(errors.mean()) < 3 * errors.std() / np.sqrt(sample_count)
        assert_calibrated(rows, truth, alpha=0.01)
        assert np.mean([row.high - row.low for row in rows]) < 1.4 * 3.92 * errors.std()


def test_row_sample_keeps_small_levels_whole(monkeypatch):
    monkeypatch.setattr(residual_game, "_ROW_LIMITS", (4_000, 4_000))
    game = build_payroll_game(3_000)
    result = run_attribution(
        game.setting.draw(16_000), metrics="explained_gap", features=["x1", "x2", "x3"]
    )
    assert 3_000 < result.details["attribution"][0]["rows"] < 5_000
    for name, row in get_feature_rows(result, "explained_gap").items():
        assert abs(row.estimate - game.truth["explained_gap", name]) < 3 * row.se < 6_000, row


def test_group_proxy_explains_none_of_direct_gap():
    rng = np.random.default_rng(0)
    group = rng.integers(2, size=3_000)
    table = pl.DataFrame(
        {
            "group": group,
            "site": np.where(rng.random(3_000) < 0.15 + 0.7 * group, "east", "west"),
            "tenure": (tenure := rng.integers(30, size=3_000)),
            "outcome": 50_000 + 500 * tenure - 5_000 * group + rng.normal(0, 4_000, 3_000),
        }
    )
    result = run_attribution(table)
    site = get_feature_rows(result, "explained_gap")["site"]
    assert -600 < site.low < 0 < site.high < 600
    assert get_feature_rows(result, "adjusted_gap")["site"].estimate == pytest.approx(
        -site.estimate
    )
    assert get_feature_rows(result, "prob_parity")["site"].high < -2_000


def test_counts_match_expanded_table():
    table = build_payroll_game(20).setting.draw(2_000).drop("x2")
    table = table.with_columns(outcome=(pl.col("outcome") > 60_000).cast(int))
    counted = table.group_by(table.columns, maintain_order=True).len()
    expanded = get_feature_rows(run_attribution(table, metrics="prob_parity"))
    for name, row in get_feature_rows(
        run_attribution(counted, counts="len", metrics="prob_parity")
    ).items():
        assert (row.estimate, row.se) == pytest.approx(
            (expanded[name].estimate, expanded[name].se), rel=0.1
        )


def test_every_outcome_class_is_attributed():
    table = GAUSSIAN.setting.draw(1_000).with_columns(
        (pl.col("outcome").rank() // 334).cast(str) + "a"
    )
    result = run_attribution(table, metrics="prob_parity")
    assert len(result.details["attribution"]) == 3
    # The classes' proportions add up to 1 in each group, so their gaps cancel.
    parts = [row.estimate for row in result.rows if row.feature == "x1"]
    assert max(parts) > 0.1 and abs(sum(parts)) < 0.02


def test_sparse_category_blocks_attribution_of_cross_fitted_metrics():
    table = build_payroll_game(600).setting.draw(2_000)
    result = run_attribution(table.with_columns(outcome=(pl.col("outcome") > 60_000).cast(int)))
    for metric in ("parity", "opportunity", "cmi"):
        notes = {row.note for row in result.rows if row.metric == metric}
        assert len(notes) == 1 and "not estimable" in notes.pop()
    assert get_feature_rows(result, "explained_gap")["x1"].high < 0


def test_three_way_step_is_attributed_equally():
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, (4_000, 3))
    in_corner = (x > -0.2).all(axis=1)
    table = pl.DataFrame(x, ["x1", "x2", "x3"]).with_columns(
        group=(rng.random(4_000) < 0.2 + 0.7 * in_corner).astype(int),
        outcome=in_corner + 0.1 * rng.normal(size=4_000),
    )
    total, *columns, remainder = run_attribution(table, metrics="prob_parity").rows
    assert abs(remainder.estimate) < total.estimate / 20
    # By symmetry, each column truly carries a third.
    assert all(row.low < total.estimate / 3 < row.high for row in columns)


def test_noise_feature_interval_contains_zero():
    for seed in range(3):
        noise = get_feature_rows(
            run_attribution(GAUSSIAN.setting.draw(2_000, seed), metrics="prob_parity")
        )["x4"]
        assert noise.low < 0 < noise.high < 0.03


def test_baseline_equals_value_without_features():
    table = build_independent_game().setting.draw(3_000)
    result = run_attribution(table)
    baselines = {entry["metric"]: entry["baseline"] for entry in result.details["attribution"]}
    joint = np.bincount(table["group"].cast(int) * 2 + table["outcome"]).reshape(2, 2) / 3_000
    information = (joint * np.log(joint / np.outer(joint.sum(axis=1), joint.sum(axis=0)))).sum()
    assert baselines.pop("cmi") == pytest.approx(information, abs=1e-4)
    assert baselines.pop("adjusted_gap") == pytest.approx(
        np.diff(joint[:, 1] / joint.sum(axis=1))[0]
    )
    assert list(baselines.values()) == [0] * 5


def test_duplicate_features_get_equal_values():
    values = get_feature_rows(
        run_attribution(GAUSSIAN.setting.draw(3_000).with_columns(twin="x1"), metrics="prob_parity")
    )
    assert values["twin"].estimate == pytest.approx(values["x1"].estimate, rel=0.01)


def test_feature_group_is_one_player():
    table = GAUSSIAN.setting.draw(10_000)
    feature_groups = {"real": ["x1", "X2", "x3"]}
    values = get_feature_rows(
        run_attribution(table, feature_groups=feature_groups, metrics="prob_parity")
    )
    assert list(values) == ["real", "x4"]
    truth = GAUSSIAN.setting.truth["prob_parity", "1"]
    assert abs(values["real"].estimate - truth) < 3 * values["real"].se


def test_single_feature_values_sum_to_total():
    result = run_attribution(GAUSSIAN.setting.draw(500), features="x1")
    assert_sums_to_total(result)


def test_attribution_is_independent_of_jobs():
    table = SETTINGS["five_groups"].draw(1_000).drop("x3", "x4")
    result = run_attribution(table)
    assert len(result.details["attribution"]) == 4 * 6 + 1
    assert_sums_to_total(result)
    assert run_attribution(table, jobs=2).rows == result.rows


@pytest.mark.parametrize("name", ["weighted", "clustered"])
def test_sampled_attribution_sums_to_total(name, monkeypatch):
    for module in (cross_fitted_game, residual_game):
        monkeypatch.setattr(module, "_ROW_LIMITS", (1_000, 1_000))
    result = run_attribution(
        SETTINGS[name].draw(4_000), **SETTINGS[name].options, metrics="prob_parity"
    )
    assert_sums_to_total(result)
    assert any("Attribution rests on a sample" in note for note in result.notes)


def test_loose_precision_stops_early():
    table = build_linear_game(10).setting.draw(500)
    loose, tight = (
        run_attribution(
            table, metrics="prob_parity", explain_precision=p, explain_budget=120
        ).details
        for p in (0.5, 1e-6)
    )
    assert loose["attribution"][0]["subsets"] <= tight["attribution"][0]["subsets"] <= 120
    assert loose["attribution"][0]["subsets"] == 82


def test_unestimable_metric_has_no_attribution():
    table = (
        SETTINGS["lending"].draw(600).select("x1", "group", "outcome", badge="b" + pl.col("group"))
    )
    rows = get_feature_rows(run_attribution(table), "adjusted_gap").values()
    assert [(row.estimate, "no like people" in row.note) for row in rows] == [(None, True)] * 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"explain_budget": 5}, "need at least 16 subsets"),
        ({"explain_budget": 2.5}, "whole number"),
        ({"explain_precision": 3}, "between 0 and 1"),
        ({"explain": False, "explain_budget": 50}, "Add explain"),
        ({"metrics": "raw_gap"}, "such as prob_parity"),
        ({"cmi_method": "knn"}, "default cmi_method"),
        ({"feature_groups": ["x1"]}, "must map names"),
        ({"feature_groups": {"a": []}}, "is empty"),
        ({"feature_groups": {"a": ["group"]}}, "not a feature"),
        ({"feature_groups": {"a": ["x1"], "b": ["x1"]}}, "two feature groups"),
        ({"feature_groups": {"x1": ["x2"]}}, "another feature's name"),
    ],
)
def test_invalid_options_raise_input_error(options, message):
    with pytest.raises(eh.InputError, match=message):
        run_attribution(GAUSSIAN.setting.draw(200), features=["x1", "x2", "x3", "x4"], **options)


def test_too_many_players_raise_input_error():
    noise = pl.DataFrame(np.random.default_rng(0).normal(size=(50, 200)))
    with pytest.raises(eh.InputError, match="up to 200 columns, and there are 204"):
        run_attribution(GAUSSIAN.setting.draw(50).hstack(noise))


def test_law_school_values_match_exact_shapley_values(real_data):
    expected = {"lsat": 57, "zgpa": 35, "decile3": 31, "zfygpa": 23, "decile1b": 22, "ugpa": 13}
    expected |= {"fam_inc": 5, "tier": 4, "male": 3, "fulltime": -2}
    roles = {"outcome": "pass_bar", "sensitive": "race", "reference": "Non-White"}
    values = get_feature_rows(
        run_attribution(real_data / "law_school.csv", **roles, metrics="prob_parity")
    )
    errors = [values[name].estimate - thousandths / 1_000 for name, thousandths in expected.items()]
    assert np.sqrt(np.mean(np.square(errors))) < 0.003


def test_adult_family_features_rank_first(real_data):
    roles = {"outcome": "income", "positive": ">50K", "sensitive": "sex", "reference": "Female"}
    options = {"metrics": "prob_parity", "explain_budget": 80}
    table = pl.read_csv(real_data / "adult.csv", n_rows=3_000)
    values = get_feature_rows(run_attribution(table, **roles, **options))
    top_features = sorted(values, key=lambda name: -values[name].estimate)[:2]
    assert set(top_features) == {"relationship", "marital-status"}

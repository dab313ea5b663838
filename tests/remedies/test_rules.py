import json
import pickle

import numpy as np
import polars as pl
import pytest
from scipy.special import expit, logit, ndtr
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.utils.estimator_checks import check_estimator

import evenhand as eh
from evenhand._cli import main
from tests.analyses.lookup import render_text

ROLES = {"outcome": "repaid", "prediction": "score", "sensitive": "sex", "reference": "M"}
FEATURES = ["skill", "district", "savings"]
PARITY = {"selection_rate_gap": 0.07}


def draw_applicants(n, seed=0, skill_gap=0.5, bias=0.0):
    """Women's mean skill is lower by `skill_gap`. The score penalises their district by `bias`."""
    rng = np.random.default_rng(seed)
    woman = rng.random(n) < 0.45
    skill, east = rng.normal(size=n) - skill_gap * woman, rng.random(n) < 0.15 + 0.7 * woman
    return pl.DataFrame(
        {
            "sex": np.where(woman, "F", "M"),
            "repaid": (rng.random(n) < expit(1.6 * skill)).astype(int),
            "score": expit(1.6 * skill - bias * (east - 0.5)),
            "skill": skill,
            "district": np.where(east, "east", np.where(rng.random(n) < 0.5, "west", "north")),
            "savings": pl.Series(np.where(rng.random(n) < 0.1, np.nan, rng.normal(size=n))),
        }
    ).fill_nan(None)


def compute_selection_rates(table, decisions):
    table = table.with_columns(decision=decisions)
    return [table.filter(sex=sex)["decision"].mean() for sex in "FM"]


def run_remedy(table, limit=PARITY, **options):
    options = {**ROLES, "limit": limit, "jobs": 1, **options}
    if not options.get("use_group"):
        unused_columns = set(table.columns) - {options["outcome"], options["prediction"]}
        options["features"] = [name for name in [*FEATURES, "title"] if name in unused_columns]
    return eh.remedy(table, **options)


@pytest.fixture(scope="module")
def table():
    return draw_applicants(4000)


@pytest.fixture(scope="module")
def holdout():
    return draw_applicants(40_000, seed=99)


@pytest.fixture(scope="module")
def blind_result(table):
    return run_remedy(table)


def test_group_blind_rule_meets_limit_on_holdout(blind_result, holdout):
    women, men = compute_selection_rates(
        holdout, blind_result.rule.predict(holdout.drop("sex", "repaid"))
    )
    assert abs(women - men) < 0.07 and 0.3 < women < 0.6
    assert "sex" not in blind_result.rule.feature_names_in_
    assert "estimates each person's group" in render_text(blind_result)


def test_rule_gives_same_decisions_for_all_input_formats(blind_result, table, tmp_path):
    table.write_csv(path := tmp_path / "scored.csv")
    rule = pickle.loads(pickle.dumps(blind_result.rule))
    for data in (table, table.to_pandas(), path, table.select(table.columns[::-1])):
        assert rule.predict(data).tolist() == blind_result.people["decision"].to_list()
    assert rule.predict(table[7:8]).tolist() == [blind_result.people["decision"][7]]
    assert len(rule.predict(table.head(5).with_columns(district=pl.lit("south")))) == 5
    with pytest.raises(eh.InputError, match="no column 'skill'"):
        rule.predict(table.drop("skill"))
    with pytest.raises(eh.InputError, match="row 1: there is no prediction"):
        rule.predict(table.with_columns(score=pl.col("score").shift()))


@pytest.mark.filterwarnings("ignore")
def test_rule_is_scikit_learn_estimator(blind_result, table):
    check_estimator(blind_result.rule)
    refitted = clone(blind_result.rule).fit(table.drop("repaid"), table["repaid"])
    assert (refitted.predict(table) == blind_result.rule.predict(table)).all()


def test_group_thresholds_rarely_exceed_limit():
    gaps = []
    for seed in range(60):
        thresholds = run_remedy(draw_applicants(3000, seed), use_group=True).details["search"][
            "thresholds"
        ]
        skill = {entry["group"][0]: logit(entry["threshold"]) / 1.6 for entry in thresholds}
        gaps.append(abs(ndtr(skill["F"] + 0.5) - ndtr(skill["M"])))
    assert np.sum(np.array(gaps) > 0.07) <= 5
    # The margin is two standard errors of 0.018, and the search is no more conservative.
    assert 0.025 < np.mean(gaps) < 0.045


@pytest.mark.parametrize("limit", [{"equalized_odds": 0.1}, {"ppv_gap": 0.15, "fnr_gap": 0.12}])
def test_new_decisions_pass_audit_gate_with_same_estimates(table, limit):
    result = run_remedy(table, limit, use_group=True)
    decided = table.with_columns(score=result.people["decision"])
    audit = eh.audit(decided, **ROLES, metrics="model", gate=limit)
    assert audit.details["gate"]["verdict"] == "pass"
    expected = {(row.metric, row.group): (row.estimate, row.low) for row in audit.rows}
    for row in (row for row in result.rows if row.model == "remedy" and row.group):
        assert (row.estimate, row.low) == pytest.approx(expected[row.metric, row.group])


def test_adverse_impact_ratio_limits_complementary_rates(table, holdout):
    rule = run_remedy(table, {"impact_ratio": 0.8}, adverse=True, use_group=True).rule
    women, men = 1 - np.array(compute_selection_rates(holdout, rule.predict(holdout)))
    assert 0.8 < men / women < 0.92


BY_NAME = make_column_transformer((OneHotEncoder(), ["district"]), ("passthrough", ["skill"]))


@pytest.mark.parametrize(
    "learner", [None, LogisticRegression(), make_pipeline(BY_NAME, LogisticRegression())]
)
def test_uninformative_proxy_is_dropped(learner):
    result = run_remedy(draw_applicants(4000, skill_gap=0, bias=2), learner=learner, rules="drop")
    assert result.details["search"]["dropped"] == ["district"]
    assert list(result.rule.feature_names_in_) == ["skill", "savings"]
    assert next(row.low for row in result.rows if row.metric == "accuracy_difference") > 0


def test_feature_that_encodes_group_is_not_read(table):
    titled = table.with_columns(title=pl.col("sex").replace({"F": "Ms", "M": "Mr"}))
    result = run_remedy(titled)
    assert "title" not in result.rule.feature_names_in_
    assert "restates the group: 'title'" in result.notes[-1]


def test_current_rule_is_kept_if_it_meets_limit():
    result = run_remedy(draw_applicants(6000, skill_gap=0))
    assert "already meets" in repr(result) and not result.people["changed"].any()
    assert {row.model for row in result.rows} == {"score"}


def test_small_sample_reports_sufficient_row_count(table):
    result = run_remedy(table.head(300), use_group=True)
    assert result.rule is None and "cannot support" in repr(result)
    assert {row.model for row in result.rows} == {"score"}
    assert run_remedy(draw_applicants(result.details["search"]["rows_needed"]), use_group=True).rule


def test_summary_names_group_with_undefined_rate(table):
    none_repaid = table.with_columns(pl.col("repaid") * (pl.col("sex") == "M"))
    result = run_remedy(none_repaid, {"tpr_gap": 0.1}, use_group=True)
    assert result.rule is None and "sex = F is undefined" in result.details["search"]["summary"]


def test_constant_rule_is_not_recommended():
    result = run_remedy(draw_applicants(8000, skill_gap=1.5).select("sex", "repaid", "score"))
    assert result.rule is None and "No rule meets the limit" in repr(result)


def test_levelling_down_is_reported(table):
    scored = table.select("sex", "repaid", "score")
    result = run_remedy(scored, {"selection_rate_gap": 0.15})
    before, after = (
        compute_selection_rates(table, result.people[name]) for name in ("current", "decision")
    )
    assert (after[0] < before[0]) == bool(result.details["search"]["levels_down"])
    assert "closes only because sex = M is made worse off" in render_text(result)
    assert "but only by making sex = M worse off" in render_text(result)


def test_low_threshold_keeps_its_selection_rate(table):
    people = run_remedy(table, threshold=0.2, use_group=True).people
    assert people["decision"].mean() == pytest.approx(people["current"].mean(), abs=0.06)


def test_counts_match_expanded_table(table):
    rounded = table.select("sex", "repaid", "district", pl.col("score").round(1))
    counted = rounded.group_by(pl.all(), maintain_order=True).len()
    by_row, by_count = (
        run_remedy(rounded, use_group=True),
        run_remedy(counted, counts="len", use_group=True),
    )
    assert [r.low for r in by_count.rows] == pytest.approx([r.low for r in by_row.rows])
    assert (
        abs(
            np.subtract(
                *compute_selection_rates(
                    rounded, run_remedy(counted, counts="len").rule.predict(rounded)
                )
            )
        )
        < 0.07
    )


def test_duplicates_within_cluster_add_no_evidence(table):
    repeated = pl.concat([table.head(300).with_row_index("home")] * 12)
    result = run_remedy(repeated, cluster="home", use_group=True, rules="threshold")
    assert result.rule is None and result.details["search"]["rows_needed"] > 12 * 800


def test_refit_accuracy_is_not_inflated_by_duplicates(table, holdout):
    result = run_remedy(pl.concat([table.head(1500)] * 6), rules="constrained", duplicates="keep")
    [reported] = (row for row in result.rows if (row.metric, row.model) == ("accuracy", "remedy"))
    holdout_accuracy = np.mean(result.rule.predict(holdout) == holdout["repaid"].to_numpy())
    assert reported.estimate == pytest.approx(holdout_accuracy, abs=0.03)


def test_where_and_positive_zero_preserve_rows_and_coding(table):
    defaulted = table.with_columns(repaid=1 - pl.col("repaid"))
    result = run_remedy(defaulted, positive=0, where="savings > -1", use_group=True)
    kept = defaulted.with_row_index("row").filter(pl.col("savings") > -1)
    assert result.people["row"].to_list() == kept["row"].to_list()
    assert (result.people["decision"] == kept["repaid"]).mean() > 0.7


def test_limits_hold_for_two_attributes_and_their_intersection():
    table = draw_applicants(12_000).with_columns(old=pl.col("savings").fill_null(0) > 0)
    roles = {**ROLES, "sensitive": ["sex", "old"], "reference": None}
    result = run_remedy(table, **roles, use_group=True)
    decided = table.with_columns(score=result.rule.predict(table))
    assert (
        eh.audit(decided, **roles, metrics="model", gate=PARITY).details["gate"]["verdict"]
        == "pass"
    )


def test_command_writes_decisions_and_loadable_result(table, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table.write_csv("in.csv")
    command = "remedy in.csv --outcome repaid --prediction score --sensitive sex --use-group"
    outputs = "--people new.csv --output r.json --output r.html --limit"
    assert main(f"{command} {outputs} tpr_gap=0.001".split()) == 4
    assert not (tmp_path / "new.csv").exists()
    assert main(f"{command} {outputs} tpr_gap=0.08".split()) == 0
    assert len(pl.read_csv("new.csv")["decision"]) == len(table)
    assert "rule" not in json.loads((tmp_path / "r.json").read_text())
    assert eh.load("r.json").plot("frontier").axes


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"limit": {"auc_gap": 0.1}}, "cannot limit 'auc_gap'"),
        ({"outcome": None}, "Give it as outcome"),
        ({"outcome": "savings"}, "more than two values"),
        ({"prediction": "skill"}, "Give the threshold"),
        ({"threshold": 0}, "selects everyone"),
        ({"by": "district"}, "by does not apply"),
        ({"rules": "magic"}, "rules has 'magic'"),
    ],
)
def test_invalid_options_raise_input_error(table, options, message):
    with pytest.raises(eh.InputError, match=message):
        run_remedy(table, **options)


@pytest.mark.parametrize(
    ("prediction", "message"),
    [("a,b", "one model"), (["a", "b"], "one model"), ([], "prediction is empty")],
)
def test_remedy_requires_exactly_one_prediction(prediction, message):
    table = pl.DataFrame({"y": [0, 1] * 4, "g": [*"aabb"] * 2, "a": 0.4, "b": 0.6})
    with pytest.raises(eh.InputError, match=message):
        eh.remedy(table, outcome="y", prediction=prediction, sensitive="g", limit="tpr_gap=0.1")

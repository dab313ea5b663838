import polars as pl
import pytest

import evenhand as eh
from evenhand._metrics.model import DIRECT_REMAINDER
from evenhand.simulate import SETTINGS

# The groups' means differ by 1.6 in x1, which drives the outcome, and by 0.8 in x2.
LOANS = SETTINGS["lending"].draw(4_000).with_columns(score=2 * pl.col("x2") + pl.col("x3"))
ROLES = {"sensitive": "group", "reference": "0", "explain": True, "jobs": 1}


def get_attribution_rows(result, metric, model=None):
    return {row.feature: row for row in result.rows if (row.metric, row.model) == (metric, model)}


@pytest.mark.parametrize("outcome", ["outcome", None])
def test_model_attribution_matches_true_values(outcome):
    table = LOANS if outcome else LOANS.drop("outcome")
    options = {"prediction": "score", "threshold": 1, "outcome": outcome, "metrics": "model"}
    result = eh.audit(table, **ROLES, **options)
    # Scores are normal with variance 5, and means 0 and 1.6.
    for metric, gap, width in (("mean_score_gap", 1.6, 0.4), ("selection_rate_gap", 0.2784, 0.1)):
        rows = get_attribution_rows(result, metric)
        assert rows.pop(None).estimate == pytest.approx(sum(r.estimate for r in rows.values()))
        for name, truth in {"x1": 0, "x2": gap, "x3": 0, "x4": 0, DIRECT_REMAINDER: 0}.items():
            row = rows[name]
            assert row.simultaneous_low - 1e-6 < truth < row.simultaneous_high + 1e-6, row
            assert row.high - row.low < width, row
    assert "part in the model's selection rate gap" in str(result)


def test_direct_group_effect_appears_as_adjusted_gap():
    table = LOANS.with_columns(pl.col("score") - 0.5 * pl.col("group").cast(int)).drop("outcome")
    result = eh.audit(table, **ROLES, prediction="score", metrics="mean_score_gap")
    assert get_attribution_rows(result, "mean_score_gap")[
        DIRECT_REMAINDER
    ].estimate == pytest.approx(-0.5, abs=1e-3)


def test_several_models_are_attributed_separately():
    table = LOANS.with_columns(first=pl.col("x1") > 1, second=pl.col("x2") > 0.5)
    table = table.drop("outcome", "score")
    result = eh.audit(table, **ROLES, prediction=["first", "second"])
    assert [entry["model"] for entry in result.details["attribution"]] == ["first", "second"]
    for model, used, unused in (("first", "x1", "x2"), ("second", "x2", "x1")):
        rows = get_attribution_rows(result, "selection_rate_gap", model)
        assert rows[used].low > 0.2 and abs(rows[unused].estimate) < 0.01
        assert rows[unused].low <= 0 <= rows[unused].high


def test_headings_distinguish_model_gap_from_outcome_gap(tmp_path):
    metrics = ["selection_rate_gap", "explained_gap"]
    options = {"prediction": "score", "threshold": 1, "outcome": "outcome", "metrics": metrics}
    result = eh.audit(LOANS, **ROLES, **options)
    assert [entry["metric"] for entry in result.details["attribution"]] == metrics[::-1]
    result.save(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text().replace("&#39;", "'")
    assert "part in the model's selection rate gap" in page
    assert "part in the outcome's explained gap" in page


def test_explain_rejects_unsupported_metric_and_missing_features():
    with pytest.raises(eh.InputError, match="selection_rate_gap or mean_score_gap"):
        eh.audit(LOANS, **ROLES, prediction="score", outcome="outcome", metrics="auc")
    with pytest.raises(eh.InputError, match="explain needs features"):
        eh.audit(LOANS.select("group", "score"), **ROLES, prediction="score", threshold=1)

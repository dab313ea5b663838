import datetime
from itertools import combinations

import numpy as np
import polars as pl
import pytest
from scipy.special import expit

import evenhand as eh
from evenhand._analyses.adjusted import partitioning
from evenhand._analyses.segments.conditions import Condition, ConditionIndex
from evenhand._analyses.segments.search import _compute_prior

ROLES = {"outcome": "pay", "sensitive": "sex", "reference": "M", "jobs": 1}
GAP_OPTIONS = ROLES | {"metrics": "adjusted_gap"}
ROW_COUNT = 2_000


def make_staff(seed=0):
    rng = np.random.default_rng(seed)
    columns = {
        "sex": rng.choice(["F", "M"], ROW_COUNT),
        "family": rng.choice(["Engineering", "Sales", "Support", "Legal"], ROW_COUNT),
        "level": rng.integers(1, 6, ROW_COUNT),
    }
    pay = 40_000 * np.exp(0.25 * columns["level"] + rng.normal(0, 0.05, ROW_COUNT))
    return pl.DataFrame(columns | {"pay": pay})


def scale_female_pay(frame, factor):
    return frame.with_columns(pl.col("pay") * pl.when(sex="F").then(factor).otherwise(1))


def make_offsetting_gaps():
    return scale_female_pay(make_staff(), pl.when(family="Engineering").then(0.88).otherwise(1.04))


def test_offsetting_gaps_are_reported_as_segment(tmp_path):
    result = eh.audit(make_offsetting_gaps(), **ROLES)
    [segment] = result.details["segments"]
    assert (segment["rule"], segment["columns"]) == ("\"family\" = 'Engineering'", ["family"])
    assert segment["percent"]["low"] < -12 < segment["percent"]["high"] < -10
    assert segment["rest_percent"]["low"] < 4 < segment["rest_percent"]["high"]
    text = " ".join(str(result).split())
    assert "Where family is Engineering, like for like the average pay is lower for sex = F" in text
    result.save(tmp_path / "result.json")
    assert "Like-for-like gap by segment" in eh.load(tmp_path / "result.json")._repr_html_()
    assert "segments" not in eh.audit(make_offsetting_gaps(), **GAP_OPTIONS, discover=False).details


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("factor", [pl.lit(0.8), 1 - 15_000 / pl.col("pay")], ids=["ratio", "sum"])
def test_constant_gap_gives_no_segment(factor, seed):
    assert (
        eh.audit(scale_female_pay(make_staff(seed), factor), **GAP_OPTIONS).details["segments"]
        == []
    )


def test_constant_odds_ratio_gives_no_segment():
    rng = np.random.default_rng(0)
    level, is_female = rng.integers(1, 6, 30_000), rng.random(30_000) < 0.5
    hired = rng.random(30_000) < expit(1.2 * (level - 3) - is_female)
    frame = pl.DataFrame({"sex": np.where(is_female, "F", "M"), "level": level, "pay": hired})
    assert eh.audit(frame, **GAP_OPTIONS).details["segments"] == []


def test_two_segments_are_reported_separately():
    senior_sales = (pl.col("family") == "Sales") & (pl.col("level") >= 4)
    factor = pl.when(family="Legal").then(0.85).when(senior_sales).then(1.1).otherwise(1)
    segments = eh.audit(scale_female_pay(make_staff(), factor), **GAP_OPTIONS).details["segments"]
    assert [s["text"] for s in segments] == [
        "family is Legal",
        "family is Sales and level is 4 or more",
    ]


_START_DATE = datetime.date(2015, 1, 1)
_COLUMN_CASES = {
    "quotes": ('the "team"', lambda u: "O'Neil; --x" if u < 0.3 else "b" if u < 0.9 else None),
    "missing": ("select", lambda u: None if u < 0.3 else u),
    "missing label": ("a.b (c)", lambda u: "" if u < 0.3 else "p" if u < 0.6 else "q"),
    "dates": (
        "hired on",
        lambda u: _START_DATE + datetime.timedelta(u * 3650) if u < 0.9 else None,
    ),
    "fractions": ("größe $", lambda u: (u - 0.5) * 1e-5 if u < 0.9 else None),
    "units": ("tenure", lambda u: f"{u * 20:.1f} yrs"),
    "codes": ("job_code", lambda u: 1001 if u < 0.3 else 2002 + int(u * 5)),
    "truths": ("union", lambda u: u < 0.3),
    "ticks": ("remote", lambda u: "x" if u < 0.3 else None),
    "spellings": ("site", lambda u: "North" if u < 0.2 else "NORTH " if u < 0.3 else "South"),
}


@pytest.mark.parametrize("case", _COLUMN_CASES)
def test_rule_as_where_selects_segment_rows(case, tmp_path):
    (name, make_value), draws = _COLUMN_CASES[case], np.random.default_rng(1).random(ROW_COUNT)
    frame = scale_female_pay(make_staff(), pl.Series(np.where(draws < 0.3, 0.85, 1.0)))
    frame.with_columns(pl.Series(name, [*map(make_value, draws.tolist())])).write_csv(
        tmp_path / "a.csv"
    )
    segments = eh.audit(tmp_path / "a.csv", **GAP_OPTIONS, where="level > 1 or level = 0").details[
        "segments"
    ]
    assert segments[0]["columns"] == [name]
    for segment in segments:
        filtered = eh.audit(tmp_path / "a.csv", **ROLES, metrics="rate", where=segment["rule"])
        assert filtered.run["rows_used"] == segment["n"]


def test_subgroup_below_minimum_size_gives_no_segment():
    frame = make_staff().with_columns(
        board=pl.when(pl.int_range(ROW_COUNT) < 16).then(pl.lit("Board"))
    )
    frame = scale_female_pay(frame, pl.when(board="Board").then(0.3).otherwise(1))
    assert eh.audit(frame, **GAP_OPTIONS).details["segments"] == []


def test_duplicate_rows_give_no_segment():
    frame = make_staff().head(400).with_columns(age=np.random.default_rng(3).uniform(20, 60, 400))
    assert (
        eh.audit(pl.concat([frame] * 5), **GAP_OPTIONS, duplicates="keep").details["segments"] == []
    )
    assert eh.audit(frame.with_columns(n=5), **GAP_OPTIONS, counts="n").details["segments"] == []


def test_segment_size_counts_every_block(monkeypatch):
    monkeypatch.setattr(partitioning, "BLOCK_ROWS", ROW_COUNT // 2)
    [segment] = eh.audit(make_offsetting_gaps(), **GAP_OPTIONS).details["segments"]
    assert segment["n"] == (make_offsetting_gaps()["family"] == "Engineering").sum()


def test_model_segments_require_discover():
    is_disadvantaged = (pl.col("sex") == "F") & (pl.col("family") == "Sales")
    draws = pl.Series(np.random.default_rng(2).random(ROW_COUNT))
    frame = make_staff().with_columns(
        pay=pl.when(is_disadvantaged).then(0.1).otherwise(0.6) > draws
    )
    options = {"prediction": "pay", "sensitive": "sex", "reference": "M"}
    assert "segments" not in eh.audit(frame, **options).details
    result = eh.audit(frame, **options, discover=True)
    [segment] = result.details["segments"]
    assert (segment["metric"], segment["text"]) == ("selection_rate_gap", "family is Sales")
    assert segment["low"] < -0.5 < segment["high"]
    assert "Where family is Sales, the selection rate is lower" in " ".join(str(result).split())


def test_discover_requires_features_and_gap_metric():
    with pytest.raises(eh.InputError, match="discover needs features"):
        eh.audit(make_staff().select("sex", "pay"), **ROLES, discover=True)
    with pytest.raises(eh.InputError, match="discover needs one of these metrics: adjusted_gap"):
        eh.audit(make_staff(), **ROLES, metrics="raw_gap", discover=True)


def test_rule_priors_sum_to_at_most_one_and_depend_only_on_own_features():
    def compute_priors(levels):
        counts = [2, 5, 0, 9, 4, levels]
        candidates = [
            Condition(feature, "=", v) for feature, count in enumerate(counts) for v in range(count)
        ]
        index = ConditionIndex(candidates, None, None)
        return {r: _compute_prior(index, r) for n in (1, 2, 3) for r in combinations(candidates, n)}

    few, many = compute_priors(3), compute_priors(30)
    assert 0.7 < sum(few.values()) < sum(many.values()) <= 1
    assert all(many[rule] == prior for rule, prior in few.items() if rule[-1].feature < 5)

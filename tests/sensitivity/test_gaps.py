import numpy as np
import pandas as pd
import polars as pl
import pytest

import evenhand as eh
from evenhand.simulate.sensitivity import CASES


def run_sensitivity(table, **arguments):
    return eh.sensitivity(table, jobs=1, **{"sensitive": "s"} | arguments)


def get_gap_rows(result):
    return [row for row in result.rows if row.metric in ("direct_gap", "indirect_gap")]


@pytest.mark.parametrize("with_model", [True, False])
def test_gaps_sum_to_difference_in_means(with_model):
    case = CASES["minority: both"]
    table = case.draw(1_000)
    means = dict(table.group_by("s").agg(pl.col("target").mean()).rows())
    direct, indirect = get_gap_rows(
        run_sensitivity(table, reference="b", **case.get_arguments(with_model))
    )
    assert (direct.group, direct.reference) == (("a",), ("b",))
    assert direct.estimate == pytest.approx(-0.8, abs=1e-9 if with_model else 0.01)
    assert direct.estimate + indirect.estimate == pytest.approx(means["a"] - means["b"])


def test_binary_target_gap_keeps_original_units():
    table = pl.DataFrame({"s": np.arange(400) % 2, "x": np.arange(400) % 7})
    direct, indirect = get_gap_rows(
        run_sensitivity(table.with_columns(pay=50 + 30 * pl.col("s")), target="pay")
    )
    assert (direct.estimate, indirect.estimate) == pytest.approx((30, 0), abs=0.01)


@pytest.mark.parametrize("with_model", [True, False])
def test_small_gap_sets_verdict_and_unused_proxy_is_omitted(with_model):
    rng = np.random.default_rng(0)
    s = 1.0 * (rng.random(20_000) < 0.5)
    x, unused_proxy = rng.normal(size=(2, 20_000)) + np.outer([0.2, 2], s)
    table = pl.DataFrame({"s": s, "x": x, "idle": unused_proxy, "z": rng.normal(size=20_000)})

    def model(frame):
        return (0.02 * frame["s"] + frame["x"] + 2 * frame["z"]).to_numpy()

    arguments = {"model": model, "exclude": "target"} if with_model else {"target": "target"}
    [diagnosis] = run_sensitivity(table.with_columns(target=model(table)), **arguments).details[
        "diagnosis"
    ]
    assert diagnosis["paths"] == ["direct", "through other inputs"]
    assert diagnosis["verdict"] == "through other inputs"
    assert [proxy["feature"] for proxy in diagnosis["proxies"]] == ["x"]


def test_model_without_attribute_has_zero_direct_gap():
    case = CASES["minority: through x"]
    result = run_sensitivity(case.draw(1_000), **case.get_arguments(True))
    direct = get_gap_rows(result)[0]
    assert (direct.estimate, direct.low, direct.high, direct.p_value) == (0, 0, 0, 1)
    assert "disparate treatment" not in repr(result).lower()
    assert "adverse" not in repr(result)


def test_gaps_are_not_estimable_without_overlap():
    table = CASES["minority: both"].draw(1_000).with_columns(title=pl.col("s") + "!")
    for row in get_gap_rows(run_sensitivity(table, target="target")):
        assert "few rows have a counterpart" in row.note


def test_direct_gap_is_unbiased_with_high_cardinality_proxy():
    case = CASES["noisy pay: through titles"]
    arguments = case.get_arguments(False) | {"metrics": "direct_gap"}
    rows = [run_sensitivity(case.draw(1_000, seed), **arguments).rows[0] for seed in range(6)]
    assert abs(np.mean([row.estimate for row in rows])) < 0.03
    assert np.mean([row.se for row in rows]) < 0.04


def test_gaps_are_not_estimable_for_small_group():
    table = CASES["minority: both"].draw(500).with_row_index()
    table = table.with_columns(s=pl.when(pl.col("index") < 2).then(pl.lit("c")).otherwise("s"))
    rows = get_gap_rows(run_sensitivity(table.drop("index"), target="target"))
    assert {row.group for row in rows if row.estimate is None} == {("c",)}


def test_unknown_reference_raises():
    with pytest.raises(eh.InputError, match=r"'z' is not a group of 's'\. Give one of 'a', 'b'"):
        run_sensitivity(CASES["minority: both"].draw(200), target="target", reference="z")


def test_duplicate_rows_do_not_leak_across_folds():
    rng = np.random.default_rng(0)
    table = pl.DataFrame(rng.normal(size=(300, 5)), schema=["s", "a", "b", "c", "target"])
    for data, counts in ((table.with_columns(n=10), "n"), (pl.concat([table] * 10), None)):
        result = run_sensitivity(data, target="target", counts=counts, duplicates="keep")
        assert result.details["unexplained_share"]["estimate"] > 0.97


def test_direct_gap_of_credit_model_matches_counterfactual_mean(real_data):
    from lightgbm import LGBMClassifier

    table = pd.read_csv(real_data / "credit_default.csv")
    defaulted = table.pop("default payment")
    model = LGBMClassifier(n_estimators=30, n_jobs=1, verbose=-1).fit(table, defaulted)
    men, women = (model.predict_proba(table.assign(SEX=code))[:, 1] for code in (1, 2))
    result = run_sensitivity(table, model=model, sensitive="SEX", sample_rows=30_000)
    assert get_gap_rows(result)[0].estimate == pytest.approx(np.mean(men - women), rel=1e-4)
    assert result.details["diagnosis"][0]["verdict"] == "through other inputs"

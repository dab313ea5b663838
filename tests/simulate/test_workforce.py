from dataclasses import replace

import numpy as np
import polars as pl
import pytest

from benchmarks.generators.requisitions import build_requisitions
from benchmarks.generators.semisynthetic import Placebo
from evenhand.simulate import payroll


def estimate_within_slope(table, outcome, cells):
    """Return the slope on group B with `cells` as fixed effects, and its robust standard error."""
    is_b = (pl.col("group") == "B").cast(float)
    y, a = table.select(y=outcome - outcome.mean().over(cells), a=is_b - is_b.mean().over(cells))
    y, a = y.to_numpy(), a.to_numpy()
    slope = a @ y / (a @ a)
    return slope, np.linalg.norm(a * (y - slope * a)) / (a @ a)


@pytest.mark.parametrize("shape", ["log-linear", "curved", "linear"])
def test_payroll_has_planted_adjusted_gap(shape):
    setting = payroll(6, percent=-6, shape=shape)
    table = setting.draw(200_000)
    slope, se = estimate_within_slope(table, pl.col("pay").log(), ["title", "tenure", "rating"])
    assert slope == pytest.approx(np.log(0.94), abs=3 * se)
    assert setting.truth["adjusted_gap_percent", "B"] == pytest.approx(-6)
    slope, se = estimate_within_slope(table, pl.col("pay"), ["title", "tenure", "rating"])
    assert slope == pytest.approx(setting.truth["adjusted_gap", "B"], abs=3 * se)


def test_titles_cause_raw_gap_without_adjusted_gap():
    setting = payroll(300, stores=20, as_codes=True, groups=3)
    table = setting.draw(50_000)
    assert all(table[name].dtype.is_integer() for name in ("title", "store", "manager"))
    means = dict(table.group_by("group").agg(pl.col("pay").mean()).rows())
    assert means["B"] - means["A"] == pytest.approx(setting.truth["raw_gap", "B"], abs=600)
    assert setting.truth["raw_gap_percent", "B"] < -10
    assert setting.truth["adjusted_gap", "C"] == 0


def test_panel_pay_is_autocorrelated():
    table = payroll(50, sampling="panel").draw(8_000)
    people = table.group_by("employee_id").agg(pl.col("group", "title", "year").n_unique())
    assert people.drop("employee_id").unique().rows() == [(1, 1, 4)]
    changes = np.diff(np.log(table["pay"].to_numpy()).reshape(-1, 4))
    assert changes.mean() == pytest.approx(0.03, abs=0.002)
    assert changes.std() == pytest.approx(0.08 * np.sqrt(2 * 0.2), rel=0.05)


def test_weights_correct_sampling_bias():
    setting = payroll(50, sampling="weighted")
    table = setting.draw(30_000).filter(group="A")
    truth = setting.truth["rate", "A"]
    assert np.average(table["pay"], weights=table["weight"]) == pytest.approx(truth, rel=0.01)
    assert table["pay"].mean() < 0.95 * truth


def test_requisitions_have_true_adjusted_gap():
    setting = build_requisitions(3, odds_ratio=0.6, curved=True)
    cells = ["requisition_id", "test", "experience"]
    slope, se = estimate_within_slope(setting.draw(400_000), pl.col("hired"), cells)
    assert slope == pytest.approx(setting.truth["adjusted_gap", "B"], abs=3 * se)
    assert slope < -0.05


@pytest.mark.parametrize(("family", "is_binary"), [("forest", False), ("network", True)])
@pytest.mark.parametrize("reduction", [0, 0.2])
def test_placebo_sample_matches_truth(family, is_binary, reduction):
    rng = np.random.default_rng(0)
    job = rng.integers(8, size=60_000)
    outcome = np.exp(np.sin(job) + 0.5 * rng.normal(size=len(job)))
    outcome = 1.0 * (outcome > 1) if is_binary else outcome
    placebo = replace(
        Placebo.fit(pl.DataFrame({"job": job}), outcome, family, ("job",)), reduction=reduction
    )
    table, truth = placebo.draw(52_000), placebo.compute_truth(1_000)
    for name, cells in (("adjusted_gap", "job"), ("raw_gap", pl.col("job") * 0)):
        slope, se = estimate_within_slope(table, pl.col("outcome"), cells)
        assert slope == pytest.approx(truth[name, "B"], abs=3 * se)
    assert truth["raw_gap", "B"] < truth["adjusted_gap", "B"] - 0.2
    assert ("raw_gap", "B") not in placebo.compute_truth(52_000)

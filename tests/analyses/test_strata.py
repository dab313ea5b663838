"""Gaps within strata, their changes, their summary and their suppression."""

import itertools

import numpy as np
import polars as pl
import pytest
from scipy import stats

import evenhand as eh
from evenhand._pipeline.disclosure import find_publishable, find_publishable_in_strata
from evenhand._report.html import render_report
from evenhand._report.terminal import render_summary
from evenhand._stats.estimate import Estimate
from evenhand._stats.intervals import StudentInterval, compute_heterogeneity_p_value

PAY = {"outcome": "pay", "sensitive": "sex", "reference": "Male", "jobs": 1}


def draw_staff(gaps, size=1_200, titles=8, noise=0.05, seed=0):
    """Women's log pay differs by `gaps` in units 0, 1, ..., which share their titles."""
    random = np.random.default_rng(seed)
    unit, title = random.integers(len(gaps), size=size), random.integers(titles, size=size)
    tenure, effect = random.normal(size=size), random.normal(0, 0.3, titles)[title]
    female = random.random(size) < 1 / (1 + np.exp(effect + 0.3 * tenure))
    logs = effect + 0.1 * tenure + np.array(gaps)[unit] * female + random.normal(0, noise, size)
    return pl.DataFrame(
        {
            "unit": [f"Unit {index}" for index in unit],
            "title": [f"title {index}" for index in title],
            "tenure": tenure,
            "sex": np.where(female, "Female", "Male"),
            "pay": 50_000 * np.exp(logs),
        }
    )


def list_stratum_rows(result, metric):
    return [row for row in result.rows if row.metric == metric and row.stratum]


def get_heterogeneity_p_value(result, metric):
    return next(e["p_value"] for e in result.details["heterogeneity"] if e["metric"] == metric)


@pytest.mark.parametrize("count", [2, 12])
def test_strata_with_shared_rare_titles_recover_their_gaps(count):
    gaps = 0.2 * (-1.0) ** np.arange(count)
    result = eh.audit(draw_staff(gaps, 2_400, titles=800, noise=0.02), **PAY, by="unit")
    rows = list_stratum_rows(result, "adjusted_gap_percent")
    log_estimates = np.log1p(np.array([row.estimate for row in rows]) / 100)
    assert np.mean(log_estimates / gaps) == pytest.approx(1, abs=0.03)
    for row, gap in zip(rows, 100 * np.expm1(gaps), strict=True):
        assert row.simultaneous_low < gap < row.simultaneous_high
        assert row.se < 1


def test_adjustment_includes_interaction_of_by_columns():
    """Pay and sex depend on the interaction of site and shift, and on neither main effect."""
    random, size = np.random.default_rng(1), 900
    site, shift = random.integers(15, size=(2, size))
    cell = random.normal(size=(15, 3))[site, shift % 3]
    female = random.random(size) < 1 / (1 + np.exp(cell))
    pay = 100 + 5 * cell + random.normal(size=size)
    sex = np.where(female, "Female", "Male")
    table = pl.DataFrame({"site": site, "shift": shift % 3, "sex": sex, "pay": pay})
    overall = eh.audit(table, **PAY, by=["site", "shift"], metrics="adjusted_gap").rows[0]
    assert overall.low < 0 < overall.high < 0.3


def test_summary_names_stratum_that_differs_from_average():
    result = eh.audit(draw_staff([-0.12, 0.04, 0.04, 0.04]), **PAY, by="unit")
    text = " ".join(render_summary(result).split())
    assert "differs by unit: Female is worse off in Unit 0" in text
    assert get_heterogeneity_p_value(result, "adjusted_gap_percent") < 1e-6
    homogeneous = (
        eh.audit(draw_staff([-0.05] * 4, seed=seed), **PAY, by="unit") for seed in range(10)
    )
    assert (
        sum("does not clearly differ" in " ".join(render_summary(e).split()) for e in homogeneous)
        >= 8
    )


def test_change_for_same_people_is_paired(tmp_path):
    before = (
        draw_staff([-0.08], 300, noise=0.1).with_row_index("employee_id").with_columns(year=2024)
    )
    growth = 1.03 + 0.02 * (before["sex"] == "Female").to_numpy()
    growth = growth * np.random.default_rng(1).lognormal(0, 0.01, 300)
    panel = pl.concat([before, before.with_columns(pay=pl.col("pay") * growth, year=2025)])
    result = eh.audit(panel, **PAY, by="year", baseline=2024)
    [change], gaps = (
        list_stratum_rows(result, "adjusted_gap_percent_change"),
        list_stratum_rows(result, "raw_gap"),
    )
    assert 1 < change.low < 1.8 < change.high < 2.6
    raises = panel["pay"][300:].to_numpy() - before["pay"].to_numpy()
    female = (before["sex"] == "Female").to_numpy()
    welch = stats.ttest_ind(raises[female], raises[~female], equal_var=False)
    [raw] = list_stratum_rows(result, "raw_gap_change")
    assert raw.estimate / raw.se == pytest.approx(welch.statistic, rel=0.01)
    assert raw.se < gaps[0].se / 10
    assert get_heterogeneity_p_value(result, "adjusted_gap_percent") < 0.001
    assert "is narrower in 2025 than in 2024" in " ".join(render_summary(result).split())
    result.save(tmp_path / "years.json")
    assert render_report(eh.load(tmp_path / "years.json")) == render_report(result)
    assert 'id="trends"' in render_report(result)


def test_heterogeneity_test_matches_cochran_q():
    values, errors = np.array([0.1, 0.5, -0.2, 0.3]), np.array([0.1, 0.3, 0.2, 0.15])
    centre = np.average(values, weights=errors**-2)
    expected = stats.chi2.sf(np.square((values - centre) / errors).sum(), 3)
    actual = compute_heterogeneity_p_value(StudentInterval(Estimate(values, np.diag(errors))))
    assert actual == pytest.approx(expected)


def test_heterogeneity_test_keeps_its_size_in_small_strata():
    random, p_values = np.random.default_rng(0), []
    for _ in range(40):
        columns = {"job": random.integers(40, size=400), "sex": random.choice(["F", "M"], 400)}
        table = pl.DataFrame(columns | {"hired": 1 * (random.random(400) < 0.15)})
        result = eh.audit(table, outcome="hired", sensitive="sex", by="job", metrics="raw_gap")
        p_values.append(get_heterogeneity_p_value(result, "raw_gap"))
    assert np.mean(np.array(p_values) < 0.05) <= 0.05


@pytest.fixture(scope="module")
def staff_with_small_units():
    small_units = pl.DataFrame(
        {
            "unit": ["Board"] * 6 + ["Depot"] * 5,
            "title": "title 0",
            "tenure": 0.0,
            "sex": ["Female"] + ["Male"] * 10,
            "pay": [777_777.0, *(60_000 + 100.0 * np.arange(10))],
        }
    )
    return pl.concat([draw_staff([0, 0, 0], 1_800), small_units])


def test_small_strata_report_counts_without_amounts(staff_with_small_units):
    result = eh.audit(staff_with_small_units, **PAY, by="unit", baseline="Board")
    gaps = {row.stratum[0]: row for row in list_stratum_rows(result, "adjusted_gap")}
    assert (gaps["Depot"].n, gaps["Depot"].estimate, gaps["Board"].n) == (5, None, 6)
    assert "nobody in this stratum" in gaps["Depot"].note
    assert all(row.estimate is None for row in list_stratum_rows(result, "raw_gap_change"))
    women = [row for row in result.rows if (row.metric, row.group) == ("rate", ("Female",))]
    withheld = [row.n for row in women if row.estimate is None and row.n]
    # Her pay would be the total less the other strata's, so one of those is withheld too.
    assert withheld == [1, min(row.n for row in women if row.n > 1)]
    assert "777" not in render_summary(result)


def test_suppressed_cells_cannot_be_derived_from_totals():
    members = np.array([[1, 1, 0, 0], [0, 0, 1, 1], [1, 0, 1, 0], [0, 1, 0, 1], *np.eye(4)]) > 0
    for seed in range(60):
        counts = np.random.default_rng(seed).choice([0, 1, 2, 5, 9, 9], (4, 4))
        overall = find_publishable(members, counts.sum(axis=0))
        shown = find_publishable_in_strata(members, counts, overall, people_recur=False)
        known = [np.tile(members[overall], 4)]
        known += [
            np.kron(np.eye(4)[index], members[row_mask]) for index, row_mask in enumerate(shown)
        ]
        known, sizes = np.vstack(known)[:, counts.ravel() > 0], counts[counts > 0]
        targets = [[index] for index in np.flatnonzero(sizes < 3)]
        targets += map(list, itertools.combinations(np.flatnonzero(sizes == 1), 2))
        unknown = np.eye(len(sizes)) - np.linalg.pinv(1.0 * known) @ known
        assert all(np.abs(unknown[cells].sum(axis=0)).max() > 1e-6 for cells in targets), seed


def test_recurring_person_needs_extra_suppression():
    groups, counts = np.eye(2, dtype=bool), np.array([[9, 1], [9, 1], [9, 1], [9, 5], [9, 9]])
    for recur in (False, True):
        shown = find_publishable_in_strata(groups, counts, np.ones(2, bool), recur)
        assert shown[:, 1].tolist() == [False, False, False, not recur, True]


def test_gate_checks_strata_and_lists_undecided_ones(staff_with_small_units):
    gate = {"gate": {"adjusted_gap_percent": 5}, "features": ["title", "tenure"]}
    table = staff_with_small_units.filter(pl.col("unit") != "Board")
    passed = eh.audit(table, **PAY, by="unit", **gate)
    verdicts = [check["verdict"] for check in passed.details["gate"]["checks"]]
    assert verdicts == ["pass", "undecided", "pass", "pass", "pass"]
    assert passed.details["gate"]["verdict"] == "pass"
    assert "Undecided alone: Depot." in render_summary(passed)
    for gap, verdict in ((-0.12, "fail"), (np.log(0.95), "inconclusive")):
        table = draw_staff([gap, 0.02, 0.02, 0.02], seed=1)
        assert eh.audit(table, **PAY, **gate).details["gate"]["verdict"] == "pass"
        assert eh.audit(table, **PAY, by="unit", **gate).details["gate"]["verdict"] == verdict


def test_gate_limits_change_from_baseline():
    random = np.random.default_rng(0)
    day = np.datetime64("2025-01-01") + random.integers(90, size=6_000).astype("m8[D]")
    female = random.random(6_000) < 0.5
    score = random.random(6_000) * np.where(female & (day >= np.datetime64("2025-03")), 0.7, 1)
    table = pl.DataFrame({"day": day, "sex": np.where(female, "Female", "Male"), "score": score})
    options = {"prediction": "score", "sensitive": "sex", "gate": "selection_rate_gap_change=0.1"}
    result = eh.audit(table, **options, by="day", period="month", baseline="2025-01")
    failed = [c["stratum"] for c in result.details["gate"]["checks"] if c["verdict"] == "fail"]
    assert failed == [["2025-03"]]
    with pytest.raises(eh.InputError, match="needs by and baseline"):
        eh.audit(table, **options)


def test_summary_length_is_bounded_for_many_strata_and_attributes():
    table = draw_staff([0] * 320, 6_000)
    result = eh.audit(table, **PAY, by="unit", metrics=["raw_gap", "adjusted_gap"])
    assert len(render_summary(result).splitlines()) <= 100
    assert "20 more strata" in render_report(result)
    matches = result.to_frame().filter(
        metric="raw_gap", group_label="Female", stratum_label="Unit 7"
    )
    assert matches["n"].to_list() == [(table["unit"] == "Unit 7").sum()]
    random = np.random.default_rng(1)
    attributes = {name: random.choice(list("abcde"), 6_000) for name in ("race", "faith", "region")}
    intersectional = eh.audit(
        table.with_columns(**attributes),
        outcome="pay",
        sensitive=["sex", *attributes],
        metrics="raw_gap",
    )
    assert len(render_summary(intersectional).splitlines()) <= 100


def test_segment_over_limit_fails_gate():
    options = {"gate": {"adjusted_gap_percent": 5}, "features": ["unit", "title", "tenure"]}
    gate = eh.audit(draw_staff([-0.12, 0.02, 0.02, 0.02]), **PAY, **options).details["gate"]
    verdicts = {check["scope"]: check["verdict"] for check in gate["checks"]}
    assert (gate["verdict"], verdicts) == ("fail", {"table": "pass", "segment": "fail"})


def test_stratum_gap_is_equivariant_to_added_effects():
    """With three people per title, term selection must not depend on the gaps themselves."""
    table = draw_staff([0, 0], size=6_000, titles=2_000).with_columns(pl.col("pay").log() - 11)
    planted = pl.when(pl.col("unit") == "Unit 0").then(0.3).otherwise(-0.3)
    shifted = table.with_columns(pl.col("pay") + planted * (pl.col("sex") == "Female"))
    options = PAY | {"by": "unit", "metrics": "adjusted_gap"}
    equal, differing = (eh.audit(data, **options, discover=False) for data in (table, shifted))
    pairs = zip(
        list_stratum_rows(equal, "adjusted_gap"),
        list_stratum_rows(differing, "adjusted_gap"),
        strict=True,
    )
    for (before, after), gap in zip(pairs, (0.3, -0.3), strict=True):
        assert after.estimate - before.estimate == pytest.approx(gap, abs=before.se / 10)

"""A gate passes only when the evidence shows a pass."""

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import fisher_exact

import evenhand as eh
from tests.analyses.lookup import build_count_table, get_row
from tests.questions.helpers import PAY_ROLES, draw_payroll, get_estimates, get_text

RATIO_GATE = {"gate": {"impact_ratio": 0.8}, "sensitive": "g"}


def run_impact(rows, **options):
    """`rows` are (job, group, applied, hired)."""
    table = pl.DataFrame(rows, ["job", "g", "n", "hired"], orient="row")
    return eh.impact(table, decision="hired", applicants="n", **RATIO_GATE | options)


def get_verdict(result):
    return result.details["gate"]["verdict"]


def list_open_scopes(result):
    checks = result.details["gate"]["checks"]
    return {check["scope"] for check in checks if check["verdict"] in ("fail", "inconclusive")}


def test_pooled_ratio_fails_where_the_overall_one_passes():
    rows = []
    for job in range(100):
        rows += [(f"a{job}", "F", 4, 1), (f"a{job}", "M", 16, 5)]
        rows += [(f"b{job}", "F", 16, 6), (f"b{job}", "M", 4, 3)]
    assert get_verdict(run_impact(rows)) == "pass"
    result = run_impact(rows, by="job")
    assert (get_verdict(result), list_open_scopes(result)) == (
        "fail",
        {"pooled", "undecided strata"},
    )
    assert "g = F is worse off within job" in get_text(result)


@pytest.mark.parametrize(("hired", "expected"), [(5, "pass"), (2, "fail")])
def test_undecided_strata_are_judged_together(hired, expected):
    rows = [("large", group, 100_000, 50_000) for group in "FM"]
    rows += [(f"j{job}", g, 10, n) for job in range(150) for g, n in (("F", hired), ("M", 5))]
    table = pl.concat(
        build_count_table(**{group: (count, size)}).with_columns(job=pl.lit(job))
        for job, group, size, count in rows
    )
    gaps = eh.audit(
        table, prediction="y", sensitive="g", counts="n", by="job", gate={"selection_rate_gap": 0.1}
    )
    for result in (run_impact(rows, by="job"), gaps):
        assert get_verdict(result) == expected
        assert list_open_scopes(result) == ({"undecided strata"} if expected == "fail" else set())


@pytest.mark.parametrize(
    ("harmed", "expected"), [((300, 0), "fail"), ((30, 24), "inconclusive"), ((900, 900), "pass")]
)
def test_rates_of_harm_are_compared(harmed, expected):
    rows = [("", group, 4_000, count) for group, count in zip("ab", harmed, strict=True)]
    assert get_verdict(run_impact(rows, adverse=True)) == expected


def test_gate_compares_with_the_highest_rate_despite_a_reference():
    rows = [("", "a", 20_000, 10_000), ("", "b", 20_000, 8_400), ("", "c", 20_000, 12_000)]
    result = run_impact(rows, reference="a")
    [failed] = [check for check in result.details["gate"]["checks"] if check["verdict"] == "fail"]
    assert (failed["group"], failed["reference"], failed["estimate"]) == (["b"], ["c"], 0.7)
    assert get_estimates(result, "impact_ratio")["b"] == 0.84


@pytest.mark.parametrize(("left_out", "expected"), [(20, "pass"), (1_500, "inconclusive")])
@pytest.mark.parametrize("blank", ["g", "y"])
def test_rows_left_out_that_could_change_the_verdict(blank, left_out, expected):
    extra = pl.DataFrame({"g": "b", "y": 0, "n": left_out}).with_columns(pl.lit(None).alias(blank))
    table = pl.concat(
        [build_count_table(a=(2_000, 4_000), b=(2_000, 4_000)), extra], how="vertical_relaxed"
    )
    options = {"sensitive": "g", "counts": "n", "adverse": False, "blanks": "exclude"}
    for result in (
        eh.impact(table, decision="y", gate={"impact_ratio": 0.8}, **options),
        eh.audit(table, outcome="y", gate={"raw_gap": 0.1}, **options),
        eh.audit(table, prediction="y", gate={"selection_rate_gap": 0.1}, **options),
    ):
        assert get_verdict(result) == expected
        assert ("rows left out" in result.details["gate"]["summary"]) == (expected != "pass")


def test_missing_amounts_make_a_gate_inconclusive():
    table = draw_payroll(2_000)[0]
    options = PAY_ROLES | {"features": "tier", "gate": {"adjusted_gap_percent": 8}, "jobs": 1}
    assert get_verdict(eh.audit(table, **options)) == "pass"
    blanked = table.with_columns(pl.when(pl.int_range(2_000) >= 400).then("pay"))
    assert get_verdict(eh.audit(blanked, **options)) == "inconclusive"


@pytest.mark.parametrize("metric", ["adjusted_gap_percent", "regression_gap_percent"])
def test_gap_that_speaks_for_few_people_does_not_pass(metric):
    sex = ["F"] * 500 + ["M"] * 500
    title = ["Carer"] * 440 + ["Clerk"] * 120 + ["Driver"] * 440
    pay = np.repeat([30_000, 40_000, 50_000], [440, 120, 440]) * np.random.default_rng(0).lognormal(
        0, 0.01, 1_000
    )
    result = eh.audit(
        {"sex": sex, "title": title, "pay": pay}, features="title", gate={metric: 2}, **PAY_ROLES
    )
    assert get_verdict(result) == "inconclusive"
    assert "speaks for only 12% of the people" in result.details["gate"]["summary"]


def test_segment_past_the_limit_fails_the_gate():
    table = draw_payroll(2_000)[0]
    factor = pl.when(pl.col("sex") == "M").then(1).when(tier="G0").then(0.95).otherwise(1.085)
    result = eh.audit(
        table.with_columns(pl.col("pay") * factor),
        features="tier",
        gate={"adjusted_gap_percent": 4},
        **PAY_ROLES,
    )
    assert (get_verdict(result), list_open_scopes(result)) == ("fail", {"segment"})


def test_metric_without_an_outcome_uses_unlabelled_rows():
    rng, row_count = np.random.default_rng(0), 2_700
    month, sex = np.repeat(["Jan", "Feb", "Mar"], 900), rng.choice(["F", "M"], row_count)
    flagged = rng.random(row_count) < 0.2 + 0.3 * (month == "Mar") * (sex == "F")
    default = np.where(month == "Mar", np.nan, flagged ^ (rng.random(row_count) < 0.2))
    table = {"month": month, "sex": sex, "flagged": flagged, "default": default}
    options = {"outcome": "default", "prediction": "flagged", "sensitive": "sex", "by": "month"}
    result = eh.audit(table, metrics="model", gate={"selection_rate_gap": 0.1}, **options)
    assert get_verdict(result) == "fail"
    assert get_estimates(result, "selection_rate")["F"] == pytest.approx(flagged[sex == "F"].mean())
    shares = {e["stratum"][0]: e["outcome_share"] for e in result.details["strata"]["strata"]}
    assert shares == {"Jan": 1, "Feb": 1, "Mar": 0}
    assert {
        row.estimate for row in result.rows if (row.metric, row.stratum) == ("tpr", ("Mar",))
    } == {None}
    assert "Share of each stratum with an outcome" in result._repr_html_()
    assert (
        get_verdict(eh.audit(table, metrics="tpr", gate={"tpr_gap": 0.3}, **options))
        == "inconclusive"
    )


def test_tiny_top_group_hides_no_disparity():
    result = run_impact([("", "White", 2_000, 400), ("", "Black", 1_000, 100), ("", "Other", 4, 1)])
    ratio, shortfall = (get_row(result, name, "Black") for name in ("impact_ratio", "shortfall"))
    assert (ratio.reference, ratio.estimate) == (("Other",), 0.4)
    assert (shortfall.reference, shortfall.estimate) == (("White",), pytest.approx(200 / 3))
    assert ratio.p_value == pytest.approx(fisher_exact([[400, 1_600], [100, 900]]).pvalue)
    assert "the difference from White is significant" in get_text(result)


@settings(max_examples=60)
@given(
    seed=st.integers(0, 10_000),
    job_count=st.sampled_from([1, 3, 40]),
    spread=st.sampled_from([0, 0.03, 0.15]),
    adverse=st.booleans(),
    reference=st.sampled_from([None, "a"]),
)
def test_no_gate_passes_beside_a_finding_past_its_limit(
    seed, job_count, spread, adverse, reference
):
    """The findings are worked out here from the counts, by the normal interval of a log ratio."""
    rng = np.random.default_rng(seed)
    sizes = (
        rng.integers(1, 30_000 // job_count, (job_count, 3)) // rng.choice([1, 30], (job_count, 1))
        + 1
    )
    rates = rng.uniform(0.1, 0.5, (job_count, 1)) * rng.lognormal(0, spread, 3)
    hits = rng.binomial(sizes, (rates * rng.lognormal(0, spread, sizes.shape)).clip(0, 1))
    rows = [(f"j{j}", "abc"[g], sizes[j, g], hits[j, g]) for j, g in np.ndindex(sizes.shape)]
    result = run_impact(rows, by="job", adverse=adverse, reference=reference)
    if get_verdict(result) != "pass":
        return
    assert "The gate passes, but" not in get_text(result)
    for counts in (hits, sizes - hits)[: 1 + adverse]:
        for events, trials in [
            (counts.sum(axis=0), sizes.sum(axis=0)),
            *zip(counts, sizes, strict=True),
        ]:
            logs, variances = (
                np.log((events + 0.5) / (trials + 0.5)),
                1 / (events + 0.5) - 1 / (trials + 1),
            )
            upper = np.subtract.outer(logs, logs) + 4 * np.sqrt(np.add.outer(variances, variances))
            assert upper.min() >= np.log(0.8)
    for row in result.rows:
        if row.metric.endswith("impact_ratio") and row.simultaneous_high is not None:
            assert row.simultaneous_high >= 0.8 and row.simultaneous_low <= 1.25

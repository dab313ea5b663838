"""Pooled ratios, shortfalls, funnels, published tables and the Local Law 144 summary."""

import csv

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from statsmodels.stats.contingency_tables import StratifiedTable

import evenhand as eh
from evenhand._io import limits
from evenhand._stats.contingency import ContingencyTables
from tests.analyses.lookup import assert_same_rows, render_text

STAGES = ["screen", "test", "offer"]


def get_stratum_row(result, metric, group, stratum=None, stage=None):
    key = metric, (group,), stratum and (stratum,), stage
    [row] = [r for r in result.rows if (r.metric, r.group, r.stratum, r.stage) == key]
    return row


def build_job_counts(jobs):
    """Each of `jobs` holds the selected count and the size of group b, and then of group a."""
    rows = [
        (f"job {index}", group, selected, size)
        for index, job in enumerate(jobs)
        for group, selected, size in (("b", *job[:2]), ("a", *job[2:]))
    ]
    return pl.DataFrame(rows, ["job", "g", "hired", "n"], orient="row")


def run_pooled_impact(jobs, **options):
    options = {"by": "job", "reference": "a"} | options
    return eh.impact(
        build_job_counts(jobs), decision="hired", applicants="n", sensitive="g", **options
    )


def build_statsmodels_table(jobs):
    return StratifiedTable([np.array([[a, n - a], [b, m - b]], float) for a, n, b, m in jobs])


def draw_funnel(size=600, seed=0):
    random = np.random.default_rng(seed)
    group = random.choice(["a", "b"], size, p=[0.6, 0.4])
    probabilities = [np.full(size, 0.7), np.where(group == "b", 0.3, 0.7), np.full(size, 0.5)]
    passed = np.cumprod(random.random((3, size)) < probabilities, axis=0)
    columns = {"g": group, "job": random.choice([*"xyz"], size), "w": random.uniform(1, 3, size)}
    return pl.DataFrame(columns | dict(zip(STAGES, passed, strict=True)))


group_counts = st.integers(2, 60).flatmap(lambda n: st.tuples(st.integers(1, n - 1), st.just(n)))


@settings(max_examples=15, deadline=None)
@given(
    st.lists(
        st.tuples(group_counts, group_counts).map(lambda pair: pair[0] + pair[1]),
        min_size=2,
        max_size=8,
    )
)
def test_pooled_estimates_match_statsmodels(jobs):
    result, table = run_pooled_impact(jobs), build_statsmodels_table(jobs)
    ratio, test = (
        get_stratum_row(result, "pooled_impact_ratio", "b"),
        table.test_null_odds(correction=False),
    )
    assert ratio.estimate == pytest.approx(table.riskratio_pooled, abs=1e-8)
    assert ratio.p_value == pytest.approx(test.pvalue, abs=1e-8)
    deviations = get_stratum_row(result, "standard_deviations", "b").estimate
    assert deviations**2 == pytest.approx(test.statistic, abs=1e-8)
    shortfall = sum(n * (a + b) / (n + m) - a for a, n, b, m in jobs)
    assert get_stratum_row(result, "shortfall", "b").estimate == pytest.approx(shortfall, abs=1e-8)
    assert deviations * shortfall <= 1e-12
    for index, (a, n, b, m) in enumerate(jobs):
        exact = stats.fisher_exact([[a, n - a], [b, m - b]]).pvalue
        assert get_stratum_row(
            result, "impact_ratio", "b", f"job {index}"
        ).p_value == pytest.approx(exact)


def test_single_stratum_has_log_wald_interval():
    row = get_stratum_row(
        run_pooled_impact([(30, 100, 50, 110), (0, 0, 5, 9)]), "pooled_impact_ratio", "b"
    )
    error = np.sqrt(1 / 30 - 1 / 100 + 1 / 50 - 1 / 110) * stats.norm.ppf([0.025, 0.975])
    assert (row.low, row.high) == pytest.approx(0.3 / (50 / 110) * np.exp(error))
    assert row.n == 210


@pytest.mark.parametrize("job", [(0, 8, 4, 9), (8, 8, 9, 9)])
def test_pooled_ratio_has_interval_at_rates_of_zero_and_one(job):
    row = get_stratum_row(run_pooled_impact([job, job]), "pooled_impact_ratio", "b")
    assert row.low <= row.estimate < row.high - 0.1


def test_groups_without_common_stratum_are_not_pooled():
    result = run_pooled_impact([(5, 20, 0, 0), (0, 0, 9, 20)])
    assert "no stratum holds both" in get_stratum_row(result, "pooled_impact_ratio", "b").note
    assert get_stratum_row(result, "selection_rate", "b", "job 0").n == 20
    assert "no pooled ratio" in render_text(result)


def test_opposite_ratios_fail_homogeneity_test():
    jobs = [(20, 100, 40, 100), (45, 100, 30, 100), (30, 100, 30, 100)]
    result = run_pooled_impact(jobs)
    [entry] = result.details["impact"]["pooling"]
    assert entry["breslow_day_p_value"] == pytest.approx(
        build_statsmodels_table(jobs).test_equal_odds().pvalue, 1e-8
    )
    assert 0.5 < entry["homogeneity_p_value"] / entry["breslow_day_p_value"] < 2
    assert "no one ratio is a fair summary" in render_text(result)


def test_equal_ratios_at_different_rates_pass_homogeneity_test():
    [entry] = run_pooled_impact([(600, 9000, 1000, 9000), (4800, 9000, 8000, 9000)]).details[
        "impact"
    ]["pooling"]
    assert entry["breslow_day_p_value"] < 1e-6
    assert entry["homogeneity_p_value"] > 0.9


def test_homogeneity_p_value_is_uniform_in_sparse_strata():
    random, p_values = np.random.default_rng(0), []
    for _ in range(60):
        sizes, rate = random.integers(1, 5, (2, 2000)), random.uniform(0.1, 0.6, 2000)
        selected = random.binomial(sizes, [0.7 * rate, rate])
        p_values.append(
            ContingencyTables(
                *np.array([selected[0], sizes[0], selected[1], sizes[1]], float)
            ).compute_homogeneity_p_value()
        )
    assert np.mean(np.array(p_values) < 0.05) <= 0.1
    assert 0.35 < np.mean(p_values) < 0.75


@pytest.mark.parametrize(
    ("jobs", "ratios"),
    [
        ([(60, 100, 240, 400), (40, 400, 10, 100)], "0.400 overall, but 1.000"),
        ([(160, 400, 60, 100), (10, 100, 110, 400)], "1.000 overall, but 0.571"),
    ],
)
def test_summary_starts_with_disagreement_of_overall_and_pooled_ratios(jobs, ratios):
    first = " ".join(repr(run_pooled_impact(jobs)).split("\n\n")[1].split())
    assert first.startswith("The overall and the pooled figures disagree")
    assert ratios in first
    assert "spread differently" in first


def test_stratum_matches_filtered_table():
    table, options = draw_funnel(), {"decision": STAGES, "sensitive": "g", "weights": "w"}
    stratified, filtered = (
        eh.impact(table, by="job", **options),
        eh.impact(table, where="job = 'y'", **options),
    )
    for row in (row for row in filtered.rows if row.group):
        other_row = get_stratum_row(stratified, row.metric, *row.group, "y", row.stage)
        assert (other_row.reference, other_row.n) == (row.reference, row.n)
        assert (other_row.estimate, other_row.low, other_row.high) == pytest.approx(
            (row.estimate, row.low, row.high)
        )


def test_results_are_invariant_to_weight_scale():
    options = {"decision": "offer", "sensitive": "g", "weights": "w", "by": "job"}
    scaled = draw_funnel().with_columns(pl.col("w") / 1000)
    assert_same_rows(eh.impact(draw_funnel(), **options), eh.impact(scaled, **options), 1e-6)


def test_duplicates_within_cluster_leave_se_unchanged():
    table, options = (
        draw_funnel().with_row_index("person"),
        {"decision": "test", "sensitive": "g", "by": "job", "adverse": False},
    )
    original, tripled = (
        eh.impact(table, **options),
        eh.impact(pl.concat([table] * 3), cluster="person", **options),
    )
    row, other_row = (
        get_stratum_row(result, "pooled_impact_ratio", "b") for result in (original, tripled)
    )
    assert (other_row.estimate, other_row.se) == pytest.approx((row.estimate, row.se), rel=0.02)


def test_ratio_change_uses_overall_reference_group():
    jobs = [(200, 1000, 400, 1000), (440, 1000, 400, 1000)]
    row = get_stratum_row(
        run_pooled_impact(jobs, reference=None, baseline="job 0"),
        "impact_ratio_change",
        "b",
        "job 1",
    )
    assert (row.estimate, row.reference) == (pytest.approx(0.6), ("a",))
    errors = 0.5**2 * (0.8 / 200 + 0.6 / 400), 1.1**2 * (0.56 / 440 + 0.6 / 400)
    assert row.high - row.low == pytest.approx(2 * 1.96 * sum(errors) ** 0.5, rel=0.03)


def test_adverse_decision_pools_complementary_rates():
    jobs = [(20, 100, 8, 100), (30, 90, 20, 120)]
    complement = [(n - a, n, m - b, m) for a, n, b, m in jobs]
    assert run_pooled_impact(jobs, adverse=True).rows == run_pooled_impact(complement).rows


def test_gate_accepts_pooled_ratio_limit():
    jobs, gate = [(600, 1000, 2400, 4000), (400, 4000, 100, 1000)], {"pooled_impact_ratio": 0.8}
    assert run_pooled_impact(jobs, gate=gate).details["gate"]["verdict"] == "pass"
    assert run_pooled_impact(jobs, gate={"impact_ratio": 0.8}).details["gate"]["verdict"] == "fail"


def test_ratio_to_reference_can_exceed_one_and_threshold_is_inclusive():
    random = np.random.default_rng(0)
    a, b = random.integers(50, 90, 80) + 10**9, random.integers(60, 100, 50) + 10**9
    table, threshold = {"g": [*"a" * 80, *"b" * 50], "s": np.r_[a, b]}, 10**9 + 70
    result = eh.impact(
        table, score="s", adverse=False, threshold=threshold, sensitive="g", reference="a"
    )
    ratio = get_stratum_row(result, "impact_ratio", "b")
    assert ratio.estimate == pytest.approx(np.mean(b >= threshold) / np.mean(a >= threshold))
    assert 1 < ratio.low < ratio.estimate < ratio.high
    assert "above the rate for" in render_text(result)
    cohen = stats.ttest_ind(b, a).statistic * np.sqrt(1 / 80 + 1 / 50)
    assert get_stratum_row(result, "standardised_difference", "b").estimate == pytest.approx(cohen)


def test_reference_in_two_clusters_gives_unbounded_ratio():
    table = {"g": [*"aaaabbbb"], "y": [1, 0, 0, 0, 1, 1, 0, 1], "c": [0, 0, 1, 1] * 2}
    options = {"reference": "a", "cluster": "c", "gate": "impact_ratio=0.8"}
    result = eh.impact(table, decision="y", adverse=False, sensitive="g", **options)
    assert get_stratum_row(result, "impact_ratio", "b").high > 100
    assert result.details["gate"]["verdict"] == "inconclusive"
    assert "e+" not in render_text(result)


def test_stage_rate_conditions_on_previous_stage():
    table = draw_funnel()
    result = eh.impact(table, decision=STAGES, sensitive="g", reference="a")
    reached = table
    for stage in STAGES:
        rates = dict(reached.group_by("g").agg(pl.col(stage).mean()).rows())
        row = get_stratum_row(result, "impact_ratio", "b", stage=stage)
        assert row.estimate == pytest.approx(rates["b"] / rates["a"])
        assert row.n == len(reached.filter(g="b"))
        reached = reached.filter(pl.col(stage) == 1)
    product = np.prod(
        [get_stratum_row(result, "impact_ratio", "b", stage=s).estimate for s in STAGES]
    )
    assert get_stratum_row(result, "impact_ratio", "b").estimate == pytest.approx(product)
    assert "loses the most is test" in render_text(result)
    assert result.plot("funnel").axes


def test_funnel_input_formats_give_same_rows(tmp_path, monkeypatch):
    table, options = draw_funnel(), {"sensitive": "g", "by": "job"}
    expected = eh.impact(table, decision=STAGES, **options)
    blanks = table.with_columns(
        test=pl.when(screen=1).then("test"), offer=pl.when(test=1).then("offer")
    )
    check_marks = table.with_columns(
        pl.when(pl.col(s) == 1).then(pl.lit("x")).alias(s) for s in STAGES
    )
    counted = table.group_by("g", "job").agg(pl.len(), pl.col(STAGES).sum())
    assert_same_rows(expected, eh.impact(check_marks, decision=STAGES, positive="x", **options))
    assert_same_rows(expected, eh.impact(counted, decision=STAGES, applicants="len", **options))
    assert_same_rows(expected, eh.impact(table, decision=[table[s] for s in STAGES], **options))
    monkeypatch.setattr(limits, "PARTITION_ROWS", 100)
    blanks.write_parquet(tmp_path / "blanks.parquet", row_group_size=100)
    assert_same_rows(
        expected, eh.impact(tmp_path / "blanks.parquet", decision=",".join(STAGES), **options)
    )
    expected.save(tmp_path / "result.json")
    assert repr(eh.load(tmp_path / "result.json")) == repr(expected)


def test_missing_stage_result_is_excluded_and_reported():
    table = {"g": [*"aaaabbbb"], "first": [1, 1, 1, 0] * 2, "last": [1, 0, None, None] * 2}
    result = eh.impact(table, decision=["first", "last"], adverse=False, sensitive="g")
    assert [
        get_stratum_row(result, "selection_rate", "a", stage=s).n for s in ("first", "last", None)
    ] == [
        4,
        2,
        3,
    ]
    assert "'last' is blank for 2 of those who reached it" in render_text(result)


@pytest.mark.parametrize("last", [[None] * 4, [0, None] * 2])
def test_stage_without_selections_has_no_ratio(last):
    table = {"g": [*"aabb"], "first": [1, 0] * 2, "last": last}
    result = eh.impact(table, decision=["first", "last"], adverse=False, sensitive="g")
    assert get_stratum_row(result, "impact_ratio", "a", stage="last").estimate is None
    assert "no ratio can be given" in render_text(result)


@pytest.mark.parametrize("earlier", [0, None])
def test_skipped_stage_error_names_row(earlier):
    table = {"g": [*"aabb"], "first": [1, 0, earlier, 1], "last": [1, 0, 1, 0]}
    with pytest.raises(eh.InputError, match=r"'last', data row 3: .* the earlier one, 'first'"):
        eh.impact(table, decision=["first", "last"], adverse=False, sensitive="g")


def test_published_counts_with_total_and_unknown_rows_are_read(tmp_path):
    path = tmp_path / "table.csv"
    path.write_text('group,applied,hired\nA,"1,000",500\nB,50,18\nUnknown,7,1\nTotal,"1,057",519\n')
    result = eh.impact(path, decision="hired", applicants="applied", sensitive="group")
    assert get_stratum_row(result, "impact_ratio", "B").estimate == 0.72
    result.save(tmp_path / "out.csv")
    with (tmp_path / "out.csv").open() as file:
        [unknown] = [row for row in csv.DictReader(file) if row["metric"] == "unknown_count"]
    assert unknown["n"] == "7"


@pytest.mark.parametrize(
    ("hired", "options", "message"),
    [
        (11, {}, "'hired', data row 2: more are selected than applied"),
        (-1, {}, "is negative"),
        (0.5, {}, "Give a count, not a rate"),
        (1, {"counts": "n"}, "counts does not apply"),
        (1, {"positive": 1}, "positive does not apply"),
        (1, {"threshold": 1}, "pass mark for a score"),
        (1, {"reference": "c"}, "not a group"),
        (1, {"gate": "shortfall=1"}, "Choose from: impact_ratio"),
    ],
)
def test_invalid_applicant_counts_raise_input_error(hired, options, message):
    table = {"g": [*"ab"], "n": [10, 10], "hired": [5.0, float(hired)]}
    with pytest.raises(eh.InputError, match=message):
        eh.impact(table, decision="hired", applicants="n", sensitive="g", **options)


def test_summary_lists_missing_disclosures():
    options = {"decision": "offer", "sensitive": ["g", "job"]}
    about = {"date": "1 May", "source": "Our records", "explanation": "All", "auditor": "A firm"}
    text = render_text(eh.impact(draw_funnel(), about=about, **options))
    assert "1 item missing" in text
    assert "(distribution_date) missing" in text
    about["Distribution date"] = "1 June"
    assert "nothing missing" in render_text(eh.impact(draw_funnel(), about=about, **options))


def test_ricci_data_matches_reference_values(real_data):
    result = eh.impact(
        real_data / "ricci.csv", decision="Promoted", sensitive="Race", by="Position"
    )
    row = get_stratum_row(result, "pooled_impact_ratio", "Non-White")
    assert (round(row.estimate, 4), round(row.p_value, 5)) == (0.5025, 0.00139)
    exact = [
        get_stratum_row(result, "impact_ratio", "Non-White", p).p_value
        for p in ("Captain", "Lieutenant")
    ]
    assert np.round(exact, 4).tolist() == [0.1197, 0.0063]

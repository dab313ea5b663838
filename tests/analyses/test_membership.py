"""Groups that are known only as probabilities, or for some people only."""

import json

import numpy as np
import polars as pl
import pytest
import statsmodels.api as sm
from scipy.special import softmax

import evenhand as eh
from evenhand._cli import main
from evenhand._errors import InputError
from evenhand._io import delimited

LABELS = np.array(["White", "Black", "Asian"])
MEMBERSHIP = {label: f"p_{label}" for label in LABELS.tolist()}
GAPS = {"Black": -1.0, "Asian": 0.5}


def draw_probabilities(group, proportions, rng, signal=1.8, power=1.0):
    signals = rng.normal(signal * np.eye(len(proportions))[group])
    return softmax(power * (signal * signals + np.log(proportions)), axis=1)


def draw_table(row_count=6000, seed=0, known=None, power=1.0):
    """The feature moves the outcome one for one, so the raw gaps are twice `GAPS`."""
    rng, proportions = np.random.default_rng(seed), [0.5, 0.3, 0.2]
    group = rng.choice(3, row_count, p=proportions)
    shift = np.array([0, *GAPS.values()])[group]
    x = rng.normal(shift)
    table = pl.DataFrame(
        draw_probabilities(group, proportions, rng, power=power), list(MEMBERSHIP.values())
    )
    table = table.with_columns(x=x, y=rng.normal(x + shift))
    if known is None:
        return table
    is_known = rng.random(row_count) < np.array(known)[group]
    return table.with_columns(race=np.where(is_known, LABELS[group], ""))


def run_audit(table, **options):
    defaults = {"outcome": "y", "sensitive": "race", "membership": MEMBERSHIP, "reference": "White"}
    defaults["features"] = ["x"]
    return eh.audit(table, jobs=1, **defaults | options)


def get_row(result, metric, group="Black", stratum=None):
    [row] = (
        r for r in result.rows if (r.metric, r.group, r.stratum) == (metric, (group,), stratum)
    )
    return row


def assert_true_gaps(result):
    for group, gap in GAPS.items():
        for metric, truth in (("raw_gap", 2 * gap), ("adjusted_gap", gap), ("explained_gap", gap)):
            row = get_row(result, metric, group)
            assert abs(row.estimate - truth) < 3.5 * row.se < 0.45, row


def test_means_and_errors_match_regression_on_probabilities():
    table = draw_table()
    fit = sm.OLS(table["y"].to_numpy(), table[list(MEMBERSHIP.values())].to_numpy()).fit(
        cov_type="HC0"
    )
    result, gap = run_audit(table, metrics=["rate", "raw_gap"]), fit.t_test([-1, 1, 0])
    rates = [get_row(result, "rate", label) for label in MEMBERSHIP]
    assert [row.estimate for row in rates] == pytest.approx(fit.params, rel=1e-9)
    assert [row.se for row in rates] == pytest.approx(fit.bse, rel=1e-3)
    assert get_row(result, "raw_gap").se == pytest.approx(gap.sd.item(), rel=1e-3)


@pytest.mark.parametrize(
    "draw_options", [{}, {"known": (0.7, 0.15, 0.4)}, {"known": (0.3, 0.3, 0.3), "power": 0.5}]
)
def test_gaps_match_truth(draw_options):
    result = run_audit(draw_table(**draw_options))
    assert_true_gaps(result)
    assert result.run["features"] == ["x"] and result.run["rows_used"] == 6000
    agrees = {entry["agrees"] for entry in result.details["membership"]["groups"]}
    assert agrees == {None if not draw_options else "power" not in draw_options}
    assert any("not calibrated" in note for note in result.notes) == ("power" in draw_options)


@pytest.mark.parametrize("known", [None, (0.5, 0.2, 0.3)])
def test_stratum_errors_match_sampling_deviation(known):
    samples = []
    for seed in range(60):
        table = draw_table(1500, seed, known).with_columns(half=np.arange(1500) % 2)
        result = run_audit(table, metrics="raw_gap", by="half")
        samples.append([(r.estimate, r.se) for r in result.rows if r.metric == "raw_gap"])
    estimates, errors = np.transpose(samples)
    assert np.mean(errors.mean(axis=1) / estimates.std(axis=1)) == pytest.approx(1, abs=0.15)


def test_weighted_estimate_is_reported_and_result_reloads(tmp_path):
    table = draw_table()
    result = run_audit(table)
    means = [np.average(table["y"], weights=table[name]) for name in MEMBERSHIP.values()]
    weighted = {(e["metric"], *e["group"]): e for e in result.details["membership"]["weighted"]}
    assert weighted["raw_gap", "Black"]["estimate"] == pytest.approx(means[1] - means[0])
    assert "each person's group" in get_row(result, "prob_parity").note
    result.save(tmp_path / "result.json")
    text = " ".join(repr(eh.load(tmp_path / "result.json")).split())
    assert "assume that the probabilities are calibrated" in text and "the other end" in text


def test_remaining_probability_forms_other_group():
    table = draw_table()
    named = {"White": "p_White", "Black": "p_Black"}
    # A noisier outcome keeps the default feature from raising a question.
    table = table.with_columns(pl.col("y") + np.random.default_rng(1).normal(0, 1, len(table)))
    whole, result = run_audit(table), run_audit(table, membership=named, features=None)
    for metric in ("raw_gap", "adjusted_gap"):
        expected = get_row(whole, metric, "Asian").estimate
        assert get_row(result, metric, "Other").estimate == pytest.approx(expected, abs=1e-3)
    assert result.run["columns_left_out"] == {"p_Asian": "probability of another group"}
    assert (
        get_row(run_audit(draw_table(known=(0.3,) * 3), membership=named), "rate", "Asian").estimate
        > 0.8
    )


@pytest.mark.parametrize("filled", [None, "indicator"])
def test_known_rows_need_no_probabilities(filled):
    race = pl.col("race")
    table = draw_table(known=(0.4,) * 3).with_columns(
        pl.when(race == "").then(name).otherwise(filled and (race == label).cast(float)).alias(name)
        for label, name in MEMBERSHIP.items()
    )
    assert_true_gaps(run_audit(table))


def test_known_groups_override_probabilities():
    table = draw_table(1000, known=(1, 1, 1))
    plain = run_audit(table.drop(MEMBERSHIP.values()), membership=None, metrics="raw_gap")
    assert set(run_audit(table, metrics="raw_gap").rows) == set(plain.rows)


def test_rows_without_group_or_probability_are_counted():
    table = draw_table(1000).with_columns(p_Black=pl.when(pl.int_range(1000) >= 7).then("p_Black"))
    result = eh.impact(table, score="y", sensitive="race", membership=MEMBERSHIP, adverse=False)
    assert result.run["rows_dropped"] == {"missing group": 7}
    assert result.details["impact"]["tables"][0]["unknown"] == 7


def test_impact_and_model_metrics_match_true_groups():
    table = draw_table(8000, known=(1, 1, 1)).with_columns(
        y=pl.col("y") > 0, p=1 / (1 + (-pl.col("x")).exp()), site=np.arange(8000) % 2
    )
    for analysis, options in (
        (eh.impact, {"decision": "y", "by": "site", "adverse": False}),
        (eh.audit, {"outcome": "y", "prediction": "p", "metrics": "model"}),
    ):
        options |= {"sensitive": "race", "reference": "White"}
        true_result = analysis(table, **options)
        rows = analysis(table.drop("race"), membership=MEMBERSHIP, **options).rows
        compared = [row for row in rows if row.group == ("Black",) and row.se]
        assert len(compared) > 5
        for row in compared:
            expected = get_row(true_result, row.metric, stratum=row.stratum).estimate
            assert abs(row.estimate - expected) < 3.5 * row.se, row


def test_counts_match_expanded_table():
    table = draw_table(800, known=(0.5,) * 3).with_columns(n=np.arange(800) % 3 + 1)
    expanded = table[np.repeat(np.arange(800), table["n"])].drop("n")
    short, long = (
        get_row(run_audit(data, metrics="raw_gap", counts=counts, duplicates="keep"), "raw_gap")
        for data, counts in ((table, "n"), (expanded, None))
    )
    assert (short.estimate, short.se, short.n) == pytest.approx((long.estimate, long.se, long.n))


def test_partitioned_file_matches_frame(tmp_path, monkeypatch):
    table = (
        draw_table(1500, known=(0.5,) * 3).with_columns(site=np.arange(1500) % 3).sort("p_Black")
    )
    table.write_csv(tmp_path / "loans.csv")
    whole = run_audit(table, metrics="raw_gap", by="site").rows
    monkeypatch.setattr(delimited, "_BLOCK_SIZE", 30_000)
    monkeypatch.setattr(delimited, "_CELLS_IN_MEMORY", 150)
    parts = run_audit(tmp_path / "loans.csv", metrics="raw_gap", by="site").rows
    np.testing.assert_allclose(*([(r.estimate, r.se) for r in rows] for rows in (whole, parts)))


def test_tiny_stratum_has_no_estimates():
    table = draw_table(1000).with_columns(site=np.where(np.arange(1000) < 2, "tiny", "main"))
    rows = [r for r in run_audit(table, by="site").rows if r.stratum == ("tiny",)]
    assert rows and all(row.estimate is None for row in rows)


def test_cli_accepts_membership(tmp_path, capsys):
    table, path = draw_table(1000), tmp_path / "loans.csv"
    table.with_columns(pl.col(MEMBERSHIP.values()).round(2)).write_csv(path)
    flags = "--outcome y --sensitive race --metrics raw_gap --json --membership Black=p_Black"
    assert (
        main(["audit", str(path), *flags.split(), "--membership", "White=p_White,Asian=p_Asian"])
        == 0
    )
    estimates = {r["group"][0]: r["estimate"] for r in json.loads(capsys.readouterr().out)["rows"]}
    assert estimates == pytest.approx(
        {g: get_row(run_audit(table), "raw_gap", g).estimate for g in GAPS}, abs=0.01
    )


P_BLACK = pl.col("p_Black")


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({"p_Black": -P_BLACK}, {}, "'p_Black', data row 1: the probability is negative"),
        ({"p_Black": 100 * P_BLACK}, {}, "over 1. Divide percentages by 100"),
        ({"p_Black": P_BLACK.sqrt()}, {}, "add up to 1.\\d+, which is over 1"),
        ({"p_Black": 0.3 + P_BLACK / 50}, {"membership": {"White": "p_Black"}}, "barely vary"),
        ({"p_Black": pl.lit(0.3)}, {"membership": {"White": "p_Black"}}, "barely vary"),
        (
            {},
            {"membership": MEMBERSHIP | {"White": "p_Black", "Black": "p_White"}},
            "do not follow the known",
        ),
        (
            {"race": pl.col("race").replace("Black", "Black or African American")},
            {"membership": {"White": "p_White", "Black": "p_Black"}},
            "Spell the groups as that column does",
        ),
        ({}, {"membership": {"B": "p_Black"}}, "Spell the groups as that column does"),
        ({}, {"membership": {"Black": "p_blak"}}, "no column 'p_blak', given as membership"),
        ({}, {"membership": ["p_Black"]}, "each group with the name of its column"),
        ({}, {"membership": {"a": "p_Black", "b": "p_Black"}}, "a group or a column twice"),
        ({}, {"features": ["x", "p_Black"]}, "Give it one role"),
        ({}, {"sensitive": ["race", "x"]}, "one sensitive attribute"),
        ({}, {"explain": True}, "explain needs each person's group"),
        ({"site": pl.int_range(1000) % 300}, {"by": "site"}, "300 strata, .* the limit is 200"),
    ],
)
def test_invalid_membership_raises_input_error(columns, options, message):
    with pytest.raises(InputError, match=message):
        run_audit(draw_table(1000, known=(0.5,) * 3).with_columns(**columns), **options)


@pytest.mark.parametrize(
    ("analysis", "options"),
    [(eh.pay, {"pay": "y"}), (eh.remedy, {"outcome": "y", "limit": {"adjusted_gap": 0.1}})],
)
def test_pay_and_remedy_reject_membership(analysis, options):
    with pytest.raises(InputError, match="needs each person's group"):
        analysis(draw_table(100), sensitive="race", membership=MEMBERSHIP, **options)


def test_compas_gaps_are_recovered_from_probabilities(real_data):
    table = pl.read_csv(real_data / "compas.csv").select(
        "race", "age", "priors_count", y="decile_score"
    )
    group = (
        table["race"].replace_strict({"Caucasian": 0, "African-American": 1}, default=2).to_numpy()
    )
    options = {"features": ["age", "priors_count"], "metrics": ["raw_gap", "adjusted_gap"]}
    true_result = run_audit(table.with_columns(race=LABELS[group]), membership=None, **options)
    proportions, rng = np.bincount(group) / len(group), np.random.default_rng(0)
    columns = pl.DataFrame(draw_probabilities(group, proportions, rng), list(MEMBERSHIP.values()))
    hidden = run_audit(table.drop("race").hstack(columns), **options)
    for expected in true_result.rows:
        row = get_row(hidden, expected.metric, *expected.group)
        assert abs(row.estimate - expected.estimate) < 3 * row.se < 0.5


def draw_table_without_groups():
    rng = np.random.default_rng(0)
    return pl.DataFrame({"hired": rng.integers(2, size=600), "p": rng.beta(0.3, 0.3, 600)})


def test_reference_can_name_attribute_without_column():
    roles = {"decision": "hired", "sensitive": "race", "membership": {"Black": "p"}}
    named = eh.impact(draw_table_without_groups(), reference={"race": "Other"}, **roles)
    assert named.rows == eh.impact(draw_table_without_groups(), reference="Other", **roles).rows


def test_cuts_reject_attribute_without_column():
    with pytest.raises(eh.InputError, match="no column 'age' to cut"):
        eh.impact(
            draw_table_without_groups(),
            decision="hired",
            sensitive="age",
            membership={"old": "p"},
            cuts=40,
        )


def test_funnel_without_rates_renders_report(tmp_path):
    table = draw_table_without_groups().with_columns(screened=1, office=pl.int_range(600) % 4)
    roles = {"sensitive": "race", "membership": {"Black": "p"}, "cluster": "office"}
    result = eh.impact(table, decision=["screened", "hired"], **roles)
    assert all(
        get_row.estimate is None for get_row in result.rows if get_row.metric == "selection_rate"
    )
    result.save(tmp_path / "funnel.html")
    text = (tmp_path / "funnel.html").read_text()
    assert "Impact ratio at each stage" in text and "Funnel by" not in text

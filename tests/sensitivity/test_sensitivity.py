import json

import numpy as np
import polars as pl
import pytest

import evenhand as eh
from evenhand.simulate.sensitivity import CASES

INDEX_METRICS = ["sobol", "sobol_total", "sobol_ind", "sobol_total_ind", "cvm", "cvm_ind"]
OUTCOME_CASES = ("errors", "equal odds", "classifier")


def run_sensitivity(data, **arguments):
    return eh.sensitivity(data, jobs=1, **arguments)


def index_rows(result):
    return {(row.metric, " & ".join(row.attribute)): row for row in result.rows if not row.group}


def get_estimates(result):
    return {key: row.estimate for key, row in index_rows(result).items()}


@pytest.mark.parametrize(
    ("name", "with_model"),
    [(name, False) for name in CASES]
    + [
        (name, True) for name, case in CASES.items() if not case.noise and name not in OUTCOME_CASES
    ],
)
def test_estimates_match_true_values_at_20000_rows(name, with_model):
    case = CASES[name]
    all_inputs = any(subject.split(" & ")[0] not in case.sensitive for _, subject in case.truth)
    table = case.draw(20_000, seed=2)
    # Without `paths` to check, only the gaps and the indices with a true value are needed.
    metrics = [*dict.fromkeys(metric for metric, _ in case.truth), "direct_gap", "indirect_gap"]
    options = {"all_inputs": all_inputs, "metrics": metrics if case.paths is None else None}
    if not with_model:
        # Fitting the surrogate dominates the time, and half of the rows meet the same tolerances.
        options["sample_rows"] = 10_000
    result = run_sensitivity(table, **options | case.get_arguments(with_model))
    for key, truth in case.truth.items():
        row = index_rows(result)[key]
        tolerance = 0.003 if truth < 0.01 else min(0.003 + truth / 5, 0.02 if with_model else 0.03)
        assert row.estimate == pytest.approx(truth, abs=tolerance), key
        assert row.high - row.low < (0.02 if truth < 0.01 else min(0.02 + truth, 0.1)), key
    for row, truth in case.match_true_gaps(result.rows):
        assert row.estimate == pytest.approx(truth, abs=3 * row.se + 1e-5)
        assert row.se < 0.03 * table["target"].std()
    if case.paths is not None:
        assert tuple(result.details["diagnosis"][0]["paths"]) == case.paths


@pytest.mark.parametrize("with_model", [True, False])
def test_result_is_invariant_to_column_order(with_model):
    case = CASES["positively correlated"]
    table, arguments = case.draw(1_000), case.get_arguments(with_model)
    assert (
        run_sensitivity(table, **arguments).rows
        == run_sensitivity(table[:, ::-1], **arguments).rows
    )


def test_estimates_are_stable_under_row_order():
    table = CASES["binary and categorical"].draw(10_000)
    arguments = {"sensitive": "group", "target": "target", "all_inputs": True}
    before, after = (
        get_estimates(run_sensitivity(frame, **arguments))
        for frame in (table, table.sort("target"))
    )
    assert after == pytest.approx(before, abs=0.015)
    assert after["cvm", "group"] == pytest.approx(before["cvm", "group"], abs=1e-12)


def test_estimates_are_invariant_to_category_labels():
    table = CASES["categorical"].draw(3_000)
    renamed = table.with_columns(
        pl.col("group").replace({"north": "a", "east": "z", "south": "m"}),
        pl.col("job").replace({"clerk": "x", "nurse": "b"}),
    )
    arguments = {"sensitive": "group", "target": "target", "all_inputs": True}
    before, after = (
        get_estimates(run_sensitivity(frame, **arguments)) for frame in (table, renamed)
    )
    assert after == pytest.approx(before, abs=1e-6)


def test_result_is_invariant_to_job_count():
    case = CASES["positively correlated"]
    table, arguments = case.draw(1_000), case.get_arguments(True) | {"all_inputs": True}
    assert (
        eh.sensitivity(table, jobs=2, **arguments).rows == run_sensitivity(table, **arguments).rows
    )


def test_rank_indices_are_invariant_to_exponentiation():
    case = CASES["causal: both"]
    table = case.draw(5_000).with_columns(pl.col("target").exp())
    metrics = ["cvm", "cvm_ind", "hsic"]
    result = run_sensitivity(table, sensitive="s", target="target", metrics=metrics)
    estimates = get_estimates(result)
    for metric in metrics:
        assert estimates[metric, "s"] == pytest.approx(case.truth[metric, "s"], rel=0.1)


def test_noise_is_reported_as_unexplained_share():
    case = CASES["noisy score"]
    result = run_sensitivity(case.draw(4_000), **case.get_arguments(False))
    assert result.details["unexplained_share"]["estimate"] == pytest.approx(1 / 2.85, abs=0.03)
    assert any("unexplained" in note for note in result.notes)


def test_threshold_gives_indices_of_binary_decision():
    case = CASES["minority: both"]
    table = case.draw(2_000)
    is_selected, member = table["target"].to_numpy() >= 1, table["s"].to_numpy() == "b"
    gap = is_selected[member].mean() - is_selected[~member].mean()
    for with_model in (True, False):
        estimates = get_estimates(
            run_sensitivity(table, threshold=1, **case.get_arguments(with_model))
        )
        assert estimates["sobol", "s"] == pytest.approx(
            member.var() * gap**2 / is_selected.var(), abs=1e-3
        )
        assert estimates["cvm", "s"] == pytest.approx(estimates["sobol", "s"])


@pytest.mark.parametrize("with_model", [True, False])
def test_counts_match_repeated_rows(with_model):
    case = CASES["categorical"]
    table = case.draw(2_000).sort("group", "job")
    counted = table.group_by(pl.all(), maintain_order=True).len("people")
    arguments = case.get_arguments(with_model)
    assert (
        run_sensitivity(counted, counts="people", **arguments).rows
        == run_sensitivity(table, **arguments).rows
    )


def test_absolute_loss_matches_squared_correlation():
    table = CASES["errors"].draw(2_000)
    loss, member = (table["target"] - table["outcome"]).abs().to_numpy(), table["s"].to_numpy()
    result = run_sensitivity(
        table,
        sensitive="s",
        target="target",
        outcome="outcome",
        loss="absolute",
        metrics="sobol_loss",
    )
    assert result.rows[0].estimate == pytest.approx(np.corrcoef(loss, member)[0, 1] ** 2, abs=1e-3)


def test_subsample_size_is_reported():
    case = CASES["direct"]
    result = run_sensitivity(case.draw(1_000), sample_rows=400, **case.get_arguments(True))
    assert [index_rows(result)[metric, "x1"].n for metric in ("sobol", "cvm_ind")] == [1_000, 400]
    assert any("random 400 of the 1,000 rows" in note for note in result.notes)


def test_single_input_has_indices_of_one():
    table = pl.DataFrame({"s": np.arange(300) % 3, "target": np.arange(300) % 3 * 2.5})
    estimates = get_estimates(
        run_sensitivity(table, sensitive="s", target="target", metrics=INDEX_METRICS)
    )
    assert list(estimates.values()) == pytest.approx([1] * 6, abs=0.02)


@pytest.mark.parametrize(
    ("modify_table", "reason"),
    [
        (lambda table: table.with_columns(target=0.3), "the target is constant"),
        (lambda table: table.with_columns(target=1), "the target is constant"),
        (lambda table: table.with_columns(s=2.0), "the input is constant"),
        (lambda table: table.with_columns(s=pl.lit("f")), "the input is constant"),
        (lambda table: table.head(10), "there are fewer than 20 rows"),
    ],
)
def test_not_estimable_rows_give_reason(modify_table, reason):
    result = run_sensitivity(
        modify_table(CASES["causal: both"].draw(300)), sensitive="s", target="target"
    )
    assert {(r.estimate, r.note) for r in result.rows} == {(None, f"not estimable: {reason}")}
    assert result.details["diagnosis"][0]["verdict"] == "cannot tell"
    assert reason in repr(result)


def test_constant_input_leaves_other_inputs_estimable():
    table = CASES["causal: both"].draw(300).with_columns(same=1.0, also=pl.lit("a"))
    rows = index_rows(
        run_sensitivity(table, sensitive=["s", "same"], target="target", all_inputs=True)
    )
    assert rows["sobol_total", "same"].note == "not estimable: the input is constant"
    assert rows["sobol_total", "also"].note == "not estimable: the input is constant"
    assert rows["sobol", "s & same"].estimate == rows["sobol", "s"].estimate > 0.5


@pytest.mark.parametrize(
    ("row_count", "noise_column_count", "reason"), [(60, 0, "100 rows"), (150, 200, "200 inputs")]
)
def test_first_order_indices_are_estimated_without_resampling(
    row_count, noise_column_count, reason
):
    noise = np.random.default_rng(0).normal(size=(noise_column_count, row_count))
    table = CASES["causal: both"].draw(row_count)
    table = table.with_columns(pl.Series(f"z{index}", values) for index, values in enumerate(noise))
    result_rows = index_rows(run_sensitivity(table, sensitive="s", target="target"))
    assert result_rows["sobol", "s"].estimate > 0.3
    assert reason in result_rows["sobol_total", "s"].note


def test_loss_of_score_against_binary_outcome_requires_threshold():
    table = CASES["classifier"].draw(300).with_columns(target=3 + 4 * pl.col("x"))
    arguments = {"sensitive": "s", "target": "target", "outcome": "outcome", "metrics": "cvm_loss"}
    assert "need a threshold" in run_sensitivity(table, **arguments).rows[0].note
    assert run_sensitivity(table, threshold=5, **arguments).rows[0].estimate is not None


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"target": None}, "Give either target"),
        ({"model": len}, "but not both"),
        ({"loss": "hinge"}, "Choose from: squared, absolute"),
        ({"sample_rows": 5}, "100 or more"),
        ({"threshold": "high"}, "Give a number"),
        ({"metrics": "sobol_loss"}, "does not apply"),
        ({"target": "job"}, "Say which counts as 1"),
        ({"counts": "people"}, "Give a random sample"),
    ],
)
def test_invalid_arguments_raise_input_error(arguments, message):
    table = CASES["categorical"].draw(200).with_columns(people=10**6)
    with pytest.raises(eh.InputError, match=message):
        run_sensitivity(table, **{"sensitive": "group", "target": "target"} | arguments)


def test_result_renders_and_round_trips(tmp_path):
    table = CASES["intersectional"].draw(400).with_columns(x=np.arange(400) % 7)
    result = run_sensitivity(table, sensitive=["s1", "s2"], target="target", all_inputs=True)
    assert "The combination adds" in " ".join(repr(result).split())
    intersection = result.details["intersections"][0]["beyond_members"]
    assert intersection["estimate"] == pytest.approx(1, abs=0.03)
    result.save(tmp_path / "result.json")
    result.save(tmp_path / "result.html")
    assert "All inputs, ranked" in (tmp_path / "result.html").read_text(encoding="utf-8")
    assert eh.load(tmp_path / "result.json").to_dict() == json.loads(result.to_json())


def test_adult_model_without_sex_has_only_indirect_path(real_data):
    from sklearn.ensemble import HistGradientBoostingClassifier

    table = pl.read_csv(real_data / "adult.csv").cast({pl.String: pl.Categorical}).to_pandas()
    inputs = table.drop(columns=["income", "sex"])
    model = HistGradientBoostingClassifier(max_iter=30, random_state=0).fit(inputs, table["income"])
    roles = {"sensitive": "sex", "outcome": "income", "positive": ">50K"}
    result = run_sensitivity(table, model=model, sample_rows=5_000, **roles)
    estimates, diagnosis = get_estimates(result), result.details["diagnosis"][0]
    exact = np.corrcoef(model.predict_proba(inputs)[:, 1], table["sex"] == "Male")[0, 1] ** 2
    assert estimates["sobol", "sex"] == pytest.approx(exact, abs=1e-4)
    assert estimates["sobol_total_ind", "sex"] == estimates["cvm_ind", "sex"] == 0
    assert diagnosis["verdict"] == "through other inputs"
    assert diagnosis["proxies"][0]["feature"] == "relationship"

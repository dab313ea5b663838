import numpy as np
import pytest

from benchmarks.coverage import forms, membership, payrolls, placebo
from benchmarks.coverage.cells import get_cells, run_batch
from benchmarks.coverage.checks import check_proportion
from benchmarks.coverage.report import build_tables
from benchmarks.coverage.summary import summarise


@pytest.mark.parametrize(("covered", "missed"), [(171, False), (170, True), (200, False)])
def test_proportion_check_fails_only_beyond_binomial_tail(covered, missed):
    # With 200 draws at 90%, P(171 or fewer) is 2.7% and P(170 or fewer) is 1.6%.
    assert check_proportion("", covered / 200, 200, at_least=0.9).is_missed == missed


def make_trials(setting, error):
    errors, baseline_errors = np.random.default_rng(0).normal(size=(2, 2_000))
    cell_fields = {
        "setting": setting,
        "size": 1_500,
        "held_aside": False,
        "truth": 0.0,
        "se": error,
    }
    return [
        cell_fields
        | {"metric": "adjusted_gap_percent", "subject": "B", "estimate": error * a}
        | {"low": error * (a - 1.96), "high": error * (a + 1.96)}
        | {"rival_estimate": b, "rival_low": b - 1.96, "rival_high": b + 1.96}
        for a, b in zip(errors, baseline_errors, strict=True)
    ]


@pytest.mark.parametrize(
    ("setting", "error", "passes"),
    [("titles", 1.1, True), ("titles", 1.4, False), ("curved", 0.4, True), ("curved", 0.7, False)],
)
def test_suite_fails_when_regression_is_much_more_precise(setting, error, passes):
    cells = summarise(make_trials(setting, error))
    assert cells["width_ratio"].item() == pytest.approx(error)
    assert cells["error_ratio"].item() == pytest.approx(error, rel=0.06)
    assert cells["error_ratio_se"].item() == pytest.approx(error / 2_000**0.5, rel=0.15)
    assert build_tables({"payrolls": cells})[1] == passes


@pytest.mark.parametrize("suite", ["payrolls", "requisitions", "placebo"])
def test_one_third_of_settings_are_held_out(suite):
    settings = {cell.setting: cell.held_aside for cell in get_cells(suite)}
    assert 3 * sum(settings.values()) == len(settings)


def test_batch_records_gap_and_seed_shift():
    assert payrolls.CELLS[0].n == 150
    cells = summarise(run_batch(None, ("payrolls", 0, 0, 2)))
    metrics = cells.filter(replications=2)["metric"]
    assert {"adjusted_gap", "adjusted_gap_percent", "seed_shift"} <= set(metrics)


def test_every_interval_has_true_value():
    trials = forms.replicate_outcomes(forms.Distribution("log"), {}, 4_000, seed=0)
    assert {"explained_gap_percent_change", "regression_gap"} <= {t.row.metric for t in trials}
    assert all(abs(t.row.estimate - t.truth) < 4 * t.row.se for t in trials)


def test_placebo_excludes_training_rows(real_data):
    assert len(placebo.load_placebo("salaries", "forest").rows) == 397 - 397 // 3


def test_membership_suite_treats_denial_as_adverse():
    trials = membership.replicate("two_groups", 2_000, seed=0)
    [ratio] = [trial for trial in trials if trial.row.metric == "impact_ratio"]
    assert ratio.row.estimate == pytest.approx(ratio.truth, abs=0.1)

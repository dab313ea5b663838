"""The true values of the model settings, and a quick slice of their coverage study."""

import numpy as np
import pytest
from scipy import stats

import evenhand as eh
from benchmarks.coverage.cells import match_truth
from benchmarks.coverage.models import replicate_audit, replicate_false_alarms, replicate_impact
from benchmarks.generators.models import MODEL_SETTINGS


@pytest.mark.parametrize("name", [name for name in MODEL_SETTINGS if "equal" not in name])
def test_large_sample_estimates_match_truth(name):
    setting = MODEL_SETTINGS[name]
    result = eh.audit(setting.draw(40_000), jobs=1, **setting.options)
    for trial in match_truth(result, setting.truth):
        assert trial.row.estimate == pytest.approx(trial.truth, abs=4 * trial.row.se)


@pytest.mark.parametrize("replicate", [replicate_audit, replicate_impact])
@pytest.mark.parametrize(
    ("name", "n"), [("classifier", 60), ("weighted_model", 500), ("nested_model", 500)]
)
def test_intervals_have_nominal_coverage(replicate, name, n):
    trials = [trial for seed in range(60) for trial in replicate(name, n, seed)]
    covered = [t.row.low <= t.truth <= t.row.high for t in trials if t.row.low is not None]
    # The trials of one table are dependent, so this is a band and not a binomial test.
    assert 0.92 < np.mean(covered) < 0.99


def test_false_alarm_rate_is_nominal_for_equal_groups():
    runs = [replicate_false_alarms("five_equal", 500, seed) for seed in range(80)]
    for alarms in np.sum([[trial.row.estimate for trial in run] for run in runs], axis=0):
        assert stats.binomtest(int(alarms), 80, 0.05, alternative="greater").pvalue > 0.001

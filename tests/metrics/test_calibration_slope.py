import numpy as np
import pytest
import statsmodels.api as sm
from scipy.special import expit

from evenhand._metrics import get_metric
from evenhand._metrics.by_group import ObservedRows
from evenhand._stats.sampling import Partition, Sample


def test_slopes_match_logistic_regression_beside_degenerate_groups():
    rng = np.random.default_rng(0)
    codes, log_odds = np.arange(1_500) % 5, rng.normal(size=1_500)
    outcome = rng.random(1_500) < expit(np.array([0.1, 1, 4, 0, 0])[codes] * log_odds - 1)
    outcome[codes == 3] = log_odds[codes == 3] > 0  # Perfect separation.
    outcome[codes == 4] = False
    metric, rows = get_metric("calibration_slope"), ObservedRows(outcome, score=expit(log_odds))
    sums = metric.compute_sums([rows], Partition.from_sample(Sample(1_500)).split_blocks(codes, 5))
    *slopes, separated, single_class = metric.compute_values(sums).to_inferences(None)
    for group, slope in enumerate(slopes):
        model = sm.Logit(outcome[codes == group], sm.add_constant(log_odds[codes == group]))
        assert slope.value == pytest.approx(model.fit(disp=False).params[1], abs=1e-6)
    assert "no overlap" in separated.reason
    assert "no overlap" in single_class.reason

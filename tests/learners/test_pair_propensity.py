import numpy as np
from scipy.special import expit

from evenhand._learners.index_models import PairPropensity


def test_pair_propensity_is_recovered_from_noisy_indicators():
    random, size = np.random.default_rng(0), 400_000
    group = random.integers(3, size=size)
    x = random.normal(np.array([0.0, 1.0, -2.0])[group])
    reference, member, _ = (np.eye(3)[group] + random.normal(0, 0.5, (size, 3))).T
    initial = np.full((2, size), 1 / 3)
    fit = PairPropensity.fit(member, member + reference, initial, x[None], np.ones(size))
    assert np.abs(fit.values - expit(x - 0.5)).mean() < 0.01

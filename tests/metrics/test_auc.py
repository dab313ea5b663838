import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score

from evenhand._metrics import get_metric
from evenhand._metrics.by_group import ObservedRows
from evenhand._stats.sampling import Partition, Sample


def infer_auc(scores, is_positive, codes=None, weights=None):
    codes = np.zeros(len(scores), int) if codes is None else codes
    partition = Partition.from_sample(Sample(len(scores), weights)).split_blocks(
        codes, codes.max() + 1
    )
    auc = get_metric("auc")
    return auc.compute_values(
        auc.compute_sums([ObservedRows(is_positive, score=scores)], partition)
    ).to_inferences(None)


@given(st.integers(0, 10_000), st.integers(0, 3), st.booleans())
def test_auc_matches_scikit_learn(seed, digits, weighted):
    rng = np.random.default_rng(seed)
    is_positive, codes = rng.random(150) < 0.5, rng.integers(-1, 3, 150)
    scores = (rng.normal(size=150) + is_positive).round(digits)
    weights = rng.lognormal(size=150) if weighted else np.ones(150)
    inferences = infer_auc(scores, is_positive, codes, weights)
    for group in range(3):
        row_mask = codes == group
        expected = roc_auc_score(
            is_positive[row_mask], scores[row_mask], sample_weight=weights[row_mask]
        )
        assert inferences[group].value == pytest.approx(expected, abs=1e-12)


def test_standard_error_matches_delong():
    rng = np.random.default_rng(0)
    is_positive = rng.random(600) < 0.3
    scores = (rng.normal(size=600) + is_positive).round(1)
    concordance = (np.sign(scores[is_positive, None] - scores[~is_positive]) + 1) / 2
    variance = sum(
        concordance.mean(axis).var(ddof=1) / concordance.shape[1 - axis] for axis in (0, 1)
    )
    assert infer_auc(scores, is_positive)[0].se == pytest.approx(np.sqrt(variance), rel=0.005)


def test_perfect_ranking_of_few_rows_has_wide_interval():
    low, high = infer_auc(np.arange(12.0), np.arange(12) >= 6)[0].interval(0.95)
    assert 0.5 < low < 0.8
    assert high == 1

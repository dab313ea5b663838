"""A check that intervals from repeated samples match the actual errors."""

import numpy as np
from scipy.stats import binomtest, chi2


def assert_coverage(rows, truth, alpha):
    """Fail if the 95% intervals of `rows` cover `truth` too seldom, at significance `alpha`."""
    covered_count = sum(row.low <= truth <= row.high for row in rows)
    assert binomtest(covered_count, len(rows), 0.95, "less").pvalue > alpha, rows[0]


def assert_calibrated(rows, truth, alpha):
    """Also fail if the errors are too large for the intervals, whether from bias or from variance.

    For intervals that are a third too narrow, this has the power of a coverage count on more than
    twice as many samples.
    """
    assert_coverage(rows, truth, alpha)
    bounds = np.array([row.low if truth < row.estimate else row.high for row in rows])
    estimates = np.array([row.estimate for row in rows])
    z_scores = 1.96 * (truth - estimates) / (bounds - estimates)
    assert chi2.sf(z_scores @ z_scores, len(rows)) > alpha, rows[0]

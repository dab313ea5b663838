"""Rates from probabilities, against the regression on them that gives the same figures."""

from collections.abc import Iterator

import numpy as np
import statsmodels.api as sm

import evenhand as eh
from benchmarks.coverage.membership import Loans
from benchmarks.speed.timing import Comparison, scale_row_count, time_call

_ROW_COUNT = 500_000


def run_benchmarks() -> Iterator[Comparison]:
    setting = Loans((0.55, 0.2, 0.15, 0.1), 2.0)
    table, options = setting.draw(scale_row_count(_ROW_COUNT), 0), setting.options | {"jobs": None}
    columns = options["membership"]

    def fit_peer():
        outcome, probabilities = table["denied"].to_numpy(), table[list(columns.values())]
        return sm.OLS(outcome * 1.0, probabilities.to_numpy()).fit(cov_type="HC0")

    elapsed, result = time_call(
        lambda: eh.audit(table, outcome="denied", metrics="rate", **options), 3
    )
    peer_elapsed, fit = time_call(fit_peer, 3)
    estimates = [(row.estimate, row.se) for row in result.rows]
    is_correct = np.allclose(estimates, np.column_stack([fit.params, fit.bse]), rtol=1e-4)
    label = f"Four groups' rates, {len(table):,} loans"
    yield Comparison(label, "statsmodels OLS, HC0", elapsed, peer_elapsed, 2, is_correct=is_correct)

"""The allowances of the fitted metrics, on distributions that the coverage study does not use.

Run `python -m benchmarks.calibration.fitted [REPLICATIONS]`.
"""

from functools import partial
from unittest.mock import patch

import numpy as np
from scipy.special import expit

import evenhand as eh
from benchmarks.calibration.variants import compare_variants, patch_with_cache
from evenhand._analyses.adjusted import cross_fitting, diagnostics, partitioning
from evenhand._analyses.findings import PartialResult
from evenhand.simulate import Setting
from evenhand.simulate._settings import build_mixture, to_two_groups

VARIANTS = {
    "no remainder": {"REMAINDER": 0.0},
    "no learner bias": {"LEARNER_BIAS": 0.0},
    "no undetected information": {"UNDETECTED_INFORMATION": 0.0},
    "BANDWIDTH 0.25": {"BANDWIDTH": 0.25},
    "BANDWIDTH 1": {"BANDWIDTH": 1.0},
    "fixed bandwidth": {"BANDWIDTH_SD_RANGE": (0.25, 0.25)},
    "full correction": {"MIN_CORRECTION": 1.0},
    "no point masses": {"POINT_MASS_EXCESS": (2.0, 3.0)},
    "smaller point masses": {
        "POINT_MASS_DISTANCE": 1.5,
        "POINT_MASS_RADIUS": 1.0,
        "POINT_MASS_MIN_ROWS": 30,
    },
}

# Weak features, and a gap whose sign changes with one of them.
WEAK = build_mixture(
    "weak",
    "",
    (0.7, 0.3),
    [(0.15, 0.0, -0.1)],
    lambda x, group: expit(0.1 + 0.2 * x[0] + 0.25 * group * x[1]),
)
NONLINEAR = build_mixture(
    "nonlinear",
    "",
    (0.35, 0.65),
    [(1.1, -0.6, 0.0)],
    lambda x, group: expit(np.sin(1.5 * x[0]) - 0.7 * np.abs(x[1]) + 0.5 * x[2] + 0.3 * group),
)
_RATES, _PROPENSITIES = np.array([0.2, 0.48, 0.53, 0.7, 0.85]), np.array([0.2, 0.75, 0.3, 0.5, 0.6])
# Two of five grades lie near the threshold, on either side.
GRADES = Setting(
    "grades",
    "",
    1,
    lambda uniform: {"band": np.floor(5 * uniform[0])},
    lambda columns: to_two_groups(_PROPENSITIES[columns["band"].astype(int)]),
    lambda columns: np.array([_RATES[columns["band"].astype(int)]] * 2),
)


def draw_table(setting, n, training_rows, seed):
    table, cache = setting.draw(n, seed), {}

    def analyse():
        with (
            patch_with_cache(cross_fitting, "fit_nuisances", cache),
            patch.object(diagnostics, "run_diagnostics", lambda *_: PartialResult()),
            patch.object(partitioning, "TRAINING_ROWS", training_rows),
        ):
            rows = eh.audit(table, **setting.options, seed=seed, jobs=1).rows
        for row in rows:
            truth = setting.truth.get((row.metric, (row.group or row.attribute)[0]))
            if truth is not None and row.low is not None and row.metric not in ("rate", "raw_gap"):
                yield row.metric, row.low - 1e-9, row.high + 1e-9, truth

    return analyse


SETTINGS = {
    "weak, 300 rows": partial(draw_table, WEAK, 300, 300),
    "nonlinear, 800 rows": partial(draw_table, NONLINEAR, 800, 800),
    "grades, 800 rows": partial(draw_table, GRADES, 800, 800),
    "nonlinear, trained on 600 of 3,000 rows": partial(draw_table, NONLINEAR, 3_000, 600),
}

if __name__ == "__main__":
    compare_variants("fitted", SETTINGS, VARIANTS, 200)

"""Attribution's allowances, on games that the coverage study does not use.

Run `python -m benchmarks.calibration.attribution [REPLICATIONS]`.
"""

from functools import partial
from unittest.mock import patch

import numpy as np

import evenhand as eh
from benchmarks.calibration.variants import compare_variants, patch_with_cache
from evenhand._analyses.adjusted import cross_fitting, diagnostics
from evenhand._analyses.attribution.cross_fitted_game import CrossFittedGame
from evenhand._analyses.findings import PartialResult
from evenhand.simulate import Setting
from evenhand.simulate._settings import name_features, stack_features, to_two_groups

VARIANTS = {
    "UNSEEN_IN_SUBSETS 2": {"UNSEEN_IN_SUBSETS": 2.0},
    "no unseen information": {"UNSEEN_IN_SUBSETS": 0.0},
}
METRICS = ["prob_parity", "adjusted_gap", "cmi"]


def build_symmetric_setting(name, signal):
    """Return a setting of three exchangeable features, so that each has a third of a value."""
    return Setting(
        name,
        "",
        3,
        name_features,
        lambda x: to_two_groups(0.25 + 0.55 * signal(stack_features(x))),
        lambda x: np.array(
            [0.2 + 0.6 * signal(stack_features(x)) + direct for direct in (0, 0.05)]
        ),
    )


def draw_table(setting, n, seed):
    table, cache, truth = setting.draw(n, seed), {}, setting.truth
    rates = np.array([truth["rate", group] for group in setting.groups])
    proportions = setting.propensities(
        name_features(np.random.default_rng(0).random((3, 200_000)))
    ).mean(axis=1)
    joint = proportions * np.array([rates, 1 - rates])
    information = (joint * np.log(joint / np.outer(joint.sum(axis=1), proportions))).sum()
    totals = {
        "prob_parity": truth["prob_parity", "1"],
        "adjusted_gap": truth["adjusted_gap", "1"] - truth["raw_gap", "1"],
        "cmi": truth["cmi", "group"] - information,
    }

    def analyse():
        with (
            patch_with_cache(cross_fitting, "fit_nuisances", cache),
            patch_with_cache(
                CrossFittedGame, "evaluate_subset", cache, lambda _, mask: mask.tobytes()
            ),
            patch.object(diagnostics, "run_diagnostics", lambda *_: PartialResult()),
        ):
            result = eh.audit(table, **setting.options, metrics=METRICS, explain=True, jobs=1)
        for row in result.rows:
            if row.feature and row.low is not None:
                yield row.metric, row.low, row.high, totals[row.metric] / 3

    return analyse


SETTINGS = {
    "sum, 300 rows": partial(
        draw_table, build_symmetric_setting("sum", lambda x: x.mean(axis=0)), 300
    ),
    # Only trees fit a corner well, so the lighter fits miss some of it.
    "corner, 2,000 rows": partial(
        draw_table, build_symmetric_setting("corner", lambda x: x.min(axis=0) > 0.35), 2_000
    ),
}

if __name__ == "__main__":
    compare_variants("attribution", SETTINGS, VARIANTS, 200)

"""Coverage of pooled ratios, shortfalls and funnels, from a few large strata to many tiny ones."""

from dataclasses import replace
from functools import partial

import numpy as np
import polars as pl

import evenhand as eh
from benchmarks.coverage.cells import Cell, Trial
from benchmarks.coverage.checks import check_false_alarms
from evenhand._results.document import Row

# Rows per stratum, the range of the strata's rates, the true ratio, and the sampling.
_POOLED = {
    "few_strata": (200, (0.1, 0.7), 0.7, None),
    "sparse": (5, (0.1, 0.6), 0.7, None),
    "sparse_equal": (5, (0.1, 0.6), 1.0, None),
    "rare": (20, (0.01, 0.06), 0.7, None),
    "sparse_weighted": (6, (0.1, 0.6), 0.7, "weights"),
    "repeat_applicants": (20, (0.1, 0.5), 1.0, "people"),
    "nearly_all": (30, (0.93, 0.99), 0.97, None),
    "weighted_equal": (100, (0.1, 0.6), 1.0, "weights"),
    "sparse_clustered": (8, (0.1, 0.5), 0.6, "strata"),
}
_HELD_ASIDE = ("nearly_all", "weighted_equal", "sparse_clustered", "funnel_thin")
# Each stage's rate for the groups a and b.
_FUNNELS = {
    "funnel": [(0.6, 0.5), (0.6, 0.4), (0.5, 0.45)],
    "funnel_thin": [(0.3, 0.28), (0.4, 0.2), (0.7, 0.6)],
}


def _find_row(result: eh.Result, metric: str, **keys: object) -> Row:
    """Return group b's row of `metric` that matches `keys`, with its stage as the feature."""
    keys = {"metric": metric, "group": ("b",), "stage": None, "stratum": None} | keys
    [row] = [r for r in result.rows if all(getattr(r, k) == v for k, v in keys.items())]
    return replace(row, feature=row.stage)


def _make_alarm_trial(name: str, p_value: float | None, n: int) -> Trial:
    is_rejected = p_value is not None and p_value < 0.05
    return Trial(
        Row("false_alarm", ("group",), feature=name, estimate=float(is_rejected), n=n), 0.0
    )


def replicate_pooled(name: str, n: int, seed: int) -> list[Trial]:
    """Group b applies more often where few are selected, so the overall ratio misleads."""
    (size, rates, ratio, sampling), rng = _POOLED[name], np.random.default_rng(seed)
    rate_quantiles = rng.random(max(n // size, 2))
    stratum = rng.integers(len(rate_quantiles), size=n)
    person = np.arange(n) // (4 if sampling == "people" else 1)
    propensity = 0.4 if sampling == "people" else 0.6 - 0.4 * rate_quantiles[stratum]
    is_b = rng.random(n)[person] < propensity
    rate = np.interp(rate_quantiles, (0, 1), rates)[stratum]
    person_effect = rng.uniform(0.1, 1.9, n)[person] if sampling == "people" else 1
    columns = {"group": np.where(is_b, "b", "a"), "job": stratum, "w": rng.lognormal(0, 0.6, n)}
    columns |= {"tie": person if sampling == "people" else stratum}
    columns["selected"] = rng.random(n) < rate * person_effect * np.where(is_b, ratio, 1)
    design = {"weights": "w"} if sampling == "weights" else {"cluster": "tie"} if sampling else {}
    options = {"sensitive": "group", "reference": "a", "by": "job", "jobs": 1} | design
    result = eh.impact(pl.DataFrame(columns), decision="selected", **options)
    pooled_row = _find_row(result, "pooled_impact_ratio")
    trials = [Trial(pooled_row, ratio)]
    trials += [
        _make_alarm_trial(
            "homogeneity", result.details["impact"]["pooling"][0]["homogeneity_p_value"], n
        )
    ]
    if ratio == 1:
        trials += [
            Trial(_find_row(result, "shortfall"), 0),
            _make_alarm_trial("pooled test", pooled_row.p_value, n),
        ]
    return trials


def replicate_funnel(name: str, n: int, seed: int) -> list[Trial]:
    rates, rng = np.array(_FUNNELS[name]), np.random.default_rng(seed)
    group = (rng.random(n) < 0.35).astype(int)
    passed = np.cumprod(rng.random((len(rates), n)) < rates[:, group], axis=0)
    stages = {f"stage {index + 1}": column for index, column in enumerate(passed)}
    table = pl.DataFrame(stages | {"group": np.array(["a", "b"])[group]})
    result = eh.impact(table, decision=[*stages], sensitive="group", adverse=False, jobs=1)
    ratios = rates[:, 1] / rates[:, 0]
    truths = zip([None, *stages], [ratios.prod(), *ratios], strict=True)
    return [Trial(_find_row(result, "impact_ratio", stage=stage), truth) for stage, truth in truths]


def replicate_scores(n: int, seed: int) -> list[Trial]:
    """Skewed scores in two years, with the same ratio at the pass mark in both."""
    rng = np.random.default_rng(seed)
    is_b = rng.random(n) < 0.3
    table = {"group": np.where(is_b, "b", "a"), "year": rng.integers(2025, 2027, n)}
    table["score"] = rng.gamma(4, 0.5, n) - 0.5 * is_b
    options = {"threshold": 1.5, "by": "year", "baseline": 2025, "reference": "a", "jobs": 1}
    result = eh.impact(pl.DataFrame(table), score="score", sensitive="group", **options)
    change = _find_row(result, "impact_ratio_change", stratum=("2026",))
    return [Trial(_find_row(result, "standardised_difference"), -0.5), Trial(change, 0.0)]


CELLS = [
    *(
        Cell(name, n, partial(replicate, name), 200, held_aside=name in _HELD_ASIDE)
        for names, replicate in ((_POOLED, replicate_pooled), (_FUNNELS, replicate_funnel))
        for name in names
        for n in (200, 3_000)
    ),
    *(Cell("scores", n, replicate_scores, 200) for n in (100, 2_000)),
]

run_checks = check_false_alarms

"""Coverage of rates, model metrics and impact ratios, and false alarms among equal groups."""

from functools import partial

import polars as pl

import evenhand as eh
from benchmarks.coverage.cells import Cell, Trial, match_truth
from benchmarks.coverage.checks import (
    check_false_alarms,
)
from benchmarks.generators.models import MODEL_SETTINGS
from evenhand._results.document import Row


def replicate_audit(name: str, n: int, seed: int) -> list[Trial]:
    setting = MODEL_SETTINGS[name]
    result = eh.audit(setting.draw(n, seed), jobs=1, **setting.options)
    return match_truth(result, setting.truth)


def replicate_impact(name: str, n: int, seed: int) -> list[Trial]:
    """Alternate decisions and scores by `seed`. The true scoring rate is at the sample's median."""
    setting = MODEL_SETTINGS[name]
    table = setting.draw(n, seed).with_columns(selected=pl.col("prediction") > 0.5)
    column = {"score": "prediction"} if seed % 2 else {"decision": "selected"}
    result = eh.impact(table, sensitive="group", adverse=False, jobs=1, **column, **setting.design)
    details = result.details["impact"]
    truth = setting.compute_impact_truth(details["rate_metric"], details["median"] or 0.5)
    # The highest rate's own ratio is 1 by definition, so it tests nothing unless all are equal.
    if len(set(setting.centres)) > 1:
        truth = {key: value for key, value in truth.items() if value < 1}
    return match_truth(result, truth)


def replicate_false_alarms(name: str, n: int, seed: int) -> list[Trial]:
    """Return a trial per metric of whether any simultaneous interval excludes its null value."""
    setting = MODEL_SETTINGS[name]
    table = setting.draw(n, seed)
    audited = eh.audit(table, jobs=1, **setting.options)
    scored = eh.impact(table, sensitive="group", score="prediction", adverse=False, jobs=1)
    alarms: dict[str, bool] = {}
    for row in audited.rows + scored.rows:
        if row.reference is not None and row.simultaneous_low is not None:
            null_value = 1 if row.metric == "impact_ratio" else 0
            alarm = not row.simultaneous_low <= null_value <= row.simultaneous_high
            alarms[row.metric] = alarms.get(row.metric, False) or alarm
    return [
        Trial(Row("false_alarm", ("group",), feature=metric, estimate=float(alarm), n=n), 0.0)
        for metric, alarm in alarms.items()
    ]


# At n = 60, each of the three groups has 20 rows.
_SIZES = {
    "classifier": (60, 500, 2_000),
    "rare_selection": (60, 500, 2_000),
    "five_groups_model": (500, 2_000, 10_000),
    "weighted_model": (500, 2_000),
    "clustered_model": (500, 2_000),
    "nested_model": (500, 2_000),
    "three_equal": (60, 2_000),
}
_EQUAL_SIZES = [
    ("three_equal", 60),
    ("three_equal", 2_000),
    ("five_equal", 500),
    ("thirty_equal", 500),
]

IS_SHARP = True
CELLS = [
    *(
        Cell(name, n, partial(replicate_audit, name), 500)
        for name, sizes in (_SIZES | {"regressor": (60, 500, 2_000)}).items()
        for n in sizes
    ),
    *(
        Cell(f"impact_{name}", n, partial(replicate_impact, name), 500)
        for name, sizes in _SIZES.items()
        for n in sizes
    ),
    *(
        Cell(f"alarms_{name}", n, partial(replicate_false_alarms, name), 1_000)
        for name, n in _EQUAL_SIZES
    ),
]


run_checks = check_false_alarms

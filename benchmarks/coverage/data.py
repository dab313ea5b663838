"""Every data metric, with default settings, in every setting."""

from functools import cache, partial

import polars as pl

import evenhand as eh
from benchmarks.coverage.cells import Cell, Trial, match_truth
from benchmarks.coverage.checks import (
    Check,
    check_false_alarms,
    check_null_rejections,
)
from benchmarks.generators.semisynthetic import build_redrawn_setting
from benchmarks.speed.timing import get_data_path
from evenhand._results.document import Row
from evenhand.simulate import SETTINGS, Setting

# The file, the group's column and value, and the outcome's column and value.
_REAL_TABLES = {
    "adult_redrawn": ("adult.csv", "sex", "Male", "income", ">50K"),
    "law_redrawn": ("law_school.csv", "race", "White", "pass_bar", 1),
}
# Telling a false alarm rate of 5% from one of 7% takes more replications.
_NULL_SETTING, _ALARM_REPLICATIONS = "five_equal_groups", 600
_LARGE_SETTINGS = (
    *("paper_1", "paper_2", "paper_3", "lending", "proxy", "minority", "rare_outcome"),
    *("categorical", "poor_overlap", "pay", "law_redrawn"),
)


@cache
def load_setting(name: str) -> Setting:
    if name not in _REAL_TABLES:
        return SETTINGS[name]
    file, sensitive, group, outcome, positive = _REAL_TABLES[name]
    table = pl.read_csv(get_data_path(file))
    columns = (table[sensitive] == group).to_numpy(), (table[outcome] == positive).to_numpy()
    return build_redrawn_setting(name, table.drop(sensitive, outcome), *columns)


def replicate(name: str, n: int, seed: int) -> list[Trial]:
    setting = load_setting(name)
    result = eh.audit(setting.draw(n, seed), **setting.options, seed=seed, jobs=1)
    trials = match_truth(result, setting.truth)
    return trials + (_find_false_alarms(trials) if name == _NULL_SETTING else [])


def _find_false_alarms(trials: list[Trial]) -> list[Trial]:
    """Return a trial per metric of whether any simultaneous interval excludes zero."""
    alarms: dict[str, bool] = {}
    for row in (trial.row for trial in trials):
        if row.metric != "rate" and row.estimate is not None:
            excludes_zero = not row.simultaneous_low <= 0 <= row.simultaneous_high
            alarms[row.metric] = alarms.get(row.metric, False) or excludes_zero
    return [
        Trial(Row("false_alarm", (metric,), estimate=float(alarm)), 0.0)
        for metric, alarm in alarms.items()
    ]


IS_SHARP = True
CELLS = [
    Cell(name, n, partial(replicate, name), _ALARM_REPLICATIONS if name == _NULL_SETTING else 200)
    for name in (*SETTINGS, *_REAL_TABLES)
    for n in (500, 2_000, 10_000)
    if n < 10_000 or name in _LARGE_SETTINGS
]


def run_checks(cells: pl.DataFrame) -> list[Check]:
    return [*check_null_rejections(cells), *check_false_alarms(cells)]

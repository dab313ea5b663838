"""Double robustness in Asemota and Hooker's (2025) Setting 3, where a logistic model is wrong."""

from functools import partial

from sklearn.linear_model import LogisticRegression

import evenhand as eh
from benchmarks.coverage.cells import Cell, Trial
from evenhand.simulate import SETTINGS

SCENARIOS = {
    "both_right": (),
    "outcome_wrong": ("learner",),
    "group_wrong": ("group_learner",),
    "both_wrong": ("learner", "group_learner"),
}


def replicate(misspecified: tuple[str, ...], n: int, seed: int) -> list[Trial]:
    setting = SETTINGS["paper_3"]
    options = setting.options | dict.fromkeys(misspecified, LogisticRegression())
    [row] = eh.audit(
        setting.draw(n, seed), **options, metrics="prob_parity", seed=seed, jobs=1
    ).rows
    return [Trial(row, setting.truth["prob_parity", "1"])]


CELLS = [
    Cell(name, n, partial(replicate, misspecified))
    for name, misspecified in SCENARIOS.items()
    for n in (500, 2_000, 10_000)
]

"""Payrolls and hiring whose gap varies strongly and changes sign, and sharp three-way steps."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial

import numpy as np
from scipy.special import expit, logit, ndtri
from scipy.stats import qmc

from benchmarks.coverage import like_for_like
from benchmarks.coverage.cells import Cell, Trial
from benchmarks.generators.attribution import build_step_game
from benchmarks.generators.requisitions import build_requisitions
from evenhand.simulate import Setting, payroll
from evenhand.simulate._settings import Columns

IS_SHARP = True
run_checks = like_for_like.run_checks
_METRICS = ("adjusted_gap", "adjusted_gap_percent", "unexplained_gap", "prob_parity", "raw_gap")
# By row count: titles or requisitions, and replications.
_SIZES = {1_500: (150, 120), 6_000: (500, 30)}
# Gaps in log pay, where the noise has a standard deviation of 0.08.
_PAY_GAPS: dict[str, Callable[[Columns], np.ndarray]] = {
    "pay_by_rating": lambda x: -0.03 - 0.12 * np.tanh(x["rating"]) * (1 + x["tenure"] / 15),
    "pay_by_level": lambda x: -0.02 - 0.3 * x["_effect"],
    "pay_in_segment": lambda x: np.where((x["rating"] > 0.3) & (x["tenure"] < 12), -0.3, 0.06),
}
# Log odds ratios.
_HIRING_GAPS: dict[str, Callable[[Columns], np.ndarray]] = {
    "hiring_by_test": lambda x: -0.3 - 1.2 * x["test"],
    "hiring_in_segment": lambda x: np.where((x["experience"] > 3) & (x["test"] < 0.5), -2.0, 0.7),
}
_STEPS = {"majority": (0.5, 2), "corner": (0.35, 3)}
_HELD_ASIDE = ("pay_in_segment", "hiring_in_segment", "corner")


@cache
def build_setting(name: str, row_count: int) -> Setting:
    level_count = _SIZES[row_count][0]
    if name in _PAY_GAPS:
        base = payroll(level_count, shape="curved" if name == "pay_by_rating" else "log-linear")
        return replace(
            base, means=lambda x: base.means(x) * np.exp(np.outer([0, 1], _PAY_GAPS[name](x)))
        )
    if name in _HIRING_GAPS:
        base = build_requisitions(level_count)
        gaps = _HIRING_GAPS[name]
        return replace(
            base, means=lambda x: expit(logit(base.means(x)) + np.outer([0, 1], gaps(x)))
        )
    steps = build_step_game(name, *_STEPS[name]).setting
    return replace(steps, noise=lambda uniform, mean: mean + 0.25 * ndtri(uniform))


@cache
def compute_odds_ratio(setting: Setting) -> float:
    """Return the Mantel-Haenszel odds ratio, with each point of the features as a stratum."""
    points = qmc.Sobol(setting.dimensions, rng=0).random_base2(18).T
    columns = setting.features(points.clip(1e-12, 1 - 1e-12))
    weights, (reference, group) = setting.propensities(columns).prod(axis=0), setting.means(columns)
    return weights @ (group * (1 - reference)) / (weights @ ((1 - group) * reference))


def replicate(name: str, row_count: int, seed: int) -> list[Trial]:
    setting = build_setting(name, row_count)
    truth = {key: value for key, value in setting.truth.items() if key[0] in _METRICS}
    if name in _HIRING_GAPS:
        truth["adjusted_odds_ratio", "B"] = compute_odds_ratio(setting)
    if name in _STEPS:
        # Some outcomes are negative, so there is no gap in logarithms.
        del truth["adjusted_gap_percent", "1"]
    return like_for_like.run_trials(setting.draw(row_count, seed), setting.options, truth, seed)


CELLS = [
    Cell(name, row_count, partial(replicate, name), replications, held_aside=name in _HELD_ASIDE)
    for name in (*_PAY_GAPS, *_HIRING_GAPS, *_STEPS)
    for row_count, (_, replications) in _SIZES.items()
]

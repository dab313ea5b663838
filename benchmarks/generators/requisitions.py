"""Hiring tables with many small categories, on which both the group and the outcome depend."""

from functools import cache
from typing import Literal

import numpy as np
from scipy.special import expit, ndtri

from evenhand._arrays import Floats
from evenhand.simulate._settings import CategoricalFeature, Columns, Setting, to_two_groups


@cache
def build_requisitions(
    openings: int,
    *,
    recruiters: int = 0,
    odds_ratio: float = 1.0,
    base_rate: float = 0.3,
    curved: bool = False,
    as_codes: bool = False,
    sampling: Literal["simple", "weighted"] = "simple",
) -> Setting:
    """Return applicants to `openings` requisitions, of which group B favours the more selective.

    `odds_ratio` compares the odds of being hired in group B and group A, at equal features.
    """
    categories = {"requisition_id": CategoricalFeature("R", openings, as_codes, seed=3)}
    if recruiters:
        categories["recruiter"] = CategoricalFeature("recruiter", recruiters, as_codes, seed=4)

    def make_features(uniform: Floats) -> Columns:
        test, experience = ndtri(uniform[0]).round(2), np.floor(15 * uniform[1] ** 2).astype(int)
        columns = {"test": test, "experience": experience}
        outcome_effect, group_effect = 0.6 * test + 0.06 * (experience - 4), -0.3 * test - 0.3
        for (name, category), level_uniform, scale in zip(
            categories.items(), uniform[2:], (1.1, 0.5), strict=False
        ):
            level = category.get_levels(level_uniform)
            columns[name] = category.labels[level]
            outcome_effect = outcome_effect + scale * category.outcome_effect[level]
            group_effect = group_effect + scale * category.group_effect[level]
        if curved:
            curvature = np.tanh(test) * (experience - 4) / 4 - 0.5 * (test**2 - 1)
            outcome_effect = outcome_effect + 0.8 * curvature
            group_effect = group_effect - 0.6 * curvature
        return columns | {
            "_effect": outcome_effect + np.log(base_rate / (1 - base_rate)),
            "_group_effect": group_effect,
        }

    return Setting(
        "requisitions",
        f"Applicants to {openings:,} requisitions.",
        2 + len(categories),
        make_features,
        lambda columns: to_two_groups(expit(columns["_group_effect"])),
        lambda columns: expit(np.add.outer([0, np.log(odds_ratio)], columns["_effect"])),
        groups=("A", "B"),
        sampling=sampling,
        outcome="hired",
    )

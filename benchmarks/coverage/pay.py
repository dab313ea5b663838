"""The statutory pay figures: mean and median gaps in pay and bonus, and the quartiles."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import polars as pl
from scipy.special import ndtri

import evenhand as eh
from benchmarks.coverage.cells import Cell, Trial
from evenhand._metrics.catalog import QUARTILES

_GRID_SIZE = 400_000
_YEARS, _PERMANENT_VARIANCE = 3, 0.8


@dataclass(frozen=True)
class Distribution:
    """Log pay is normal in each group, `shift` lower for women, and rounded to any `step`."""

    female_proportion: float = 0.5
    shift: float = 0.1
    log_sd: float = 0.35
    step: float = 0.0
    sampling: str = "simple"
    categories: int = 1

    def compute_pay(self, normal: np.ndarray, is_female: np.ndarray) -> np.ndarray:
        logs = self.log_sd * normal * (1 - 0.2 * is_female) - self.shift * is_female
        return 40_000 * np.exp(self.step * np.round(logs / self.step) if self.step else logs)

    def compute_bonus(self, normal: np.ndarray, is_female: np.ndarray) -> np.ndarray:
        return 2_000 * np.exp(0.8 * normal - 0.3 * is_female)

    def draw(self, n: int, seed: int) -> pl.DataFrame:
        rng = np.random.default_rng(seed)
        person = np.arange(n) // (_YEARS if self.sampling == "panel" else 1)
        is_female = (rng.random(n) < self.female_proportion)[person]
        permanent, transitory = rng.normal(size=(2, 2, n))
        normal = (
            np.sqrt(_PERMANENT_VARIANCE) * permanent[:, person]
            + np.sqrt(1 - _PERMANENT_VARIANCE) * transitory
        )
        category = rng.integers(self.categories, size=n)
        columns = {
            "sex": np.where(is_female, "F", "M"),
            "pay": self.compute_pay(normal[0], is_female) * 1.3**category,
            "bonus": self.compute_bonus(normal[1], is_female)
            * (rng.random(n) < 0.7 - 0.1 * is_female),
            "person": person,
            "weight": rng.lognormal(0, 0.6, n),
            "category": category,
        }
        return pl.DataFrame(columns)

    @cached_property
    def truth(self) -> dict[str, float]:
        """From a population on an even grid of each group's quantiles."""
        sizes = (
            round(_GRID_SIZE * self.female_proportion),
            round(_GRID_SIZE * (1 - self.female_proportion)),
        )
        normal = np.concatenate([ndtri((np.arange(size) + 0.5) / size) for size in sizes])
        is_female, truth = np.repeat([True, False], sizes), {"bonus_share": 0.6}
        for name, compute_amount in (("pay", self.compute_pay), ("bonus", self.compute_bonus)):
            amounts = compute_amount(normal, is_female)
            for average in (np.mean, np.median):
                ratio = average(amounts[is_female]) / average(amounts[~is_female])
                truth[f"{average.__name__}_{name}_gap"] = 100 * (1 - ratio)
        ties = np.unique(self.compute_pay(normal, is_female), return_inverse=True)[1]
        proportions = (np.bincount(ties, is_female) / np.bincount(ties))[np.sort(ties)]
        return truth | dict(zip(QUARTILES, proportions.reshape(4, -1).mean(axis=1), strict=True))

    def replicate(self, n: int, seed: int) -> list[Trial]:
        design = {"panel": {"cluster": "person"}, "weighted": {"weights": "weight"}}
        options = design.get(self.sampling, {}) | (
            {"by": "category"} if self.categories > 1 else {}
        )
        roles = {"pay": "pay", "bonus": "bonus", "sensitive": "sex", "features": [], "jobs": 1}
        return [
            Trial(replace(row, feature=row.outcome_class), self.truth[name])
            for row in eh.pay(self.draw(n, seed), **roles, **options).rows
            if (name := row.outcome_class or row.metric) in self.truth
            and row.group == ("F",)
            and (row.stratum is None) == (self.categories == 1)
        ]


_TUNING = {
    "plain": Distribution(),
    "segregated": Distribution(shift=0.6),
    "pay_scale": Distribution(step=0.03),
    "skewed": Distribution(log_sd=0.8),
    "panel": Distribution(sampling="panel"),
    "categories": Distribution(categories=5),
}
_HELD_ASIDE = {
    "few_women": Distribution(female_proportion=0.15),
    "weighted": Distribution(sampling="weighted"),
    "coarse_scale_panel": Distribution(step=0.08, shift=0.3, sampling="panel"),
}
CELLS = [
    Cell(name, n, distribution.replicate, 120, held_aside=name in _HELD_ASIDE)
    for name, distribution in (_TUNING | _HELD_ASIDE).items()
    for n in (150, 2_000)
]

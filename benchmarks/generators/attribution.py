"""Settings whose Shapley values are known, because every subset's value is."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import combinations

import numpy as np
from scipy.special import expit, ndtri, softmax

from evenhand._arrays import Floats
from evenhand._metrics import get_metric
from evenhand.simulate._settings import (
    Columns,
    Sampling,
    Setting,
    build_mixture,
    compute_true_values,
    name_features,
    stack_features,
    to_two_groups,
)

Subset = tuple[int, ...]


@dataclass(frozen=True)
class KnownGame:
    """A setting, and the `value` of a subset of its features: the last group's true gaps."""

    setting: Setting
    player_count: int
    value: Callable[[Subset], Mapping[str, float]]

    @cached_property
    def truth(self) -> dict[tuple[str, str], float]:
        """Shapley values by metric and feature, from their definition."""
        players = range(self.player_count)
        values = {
            s: self.value(s) for k in range(self.player_count + 1) for s in combinations(players, k)
        }
        return {
            (metric, f"x{j + 1}"): sum(
                (values[tuple(sorted((*subset, j)))][metric] - value[metric])
                / (self.player_count * math.comb(self.player_count - 1, len(subset)))
                for subset, value in values.items()
                if j not in subset
            )
            for metric in values[()]
            for j in players
        }


def build_linear_game(player_count: int) -> KnownGame:
    """Return correlated normal features and a linear outcome. The last feature is noise."""
    indices, direct_effect = np.arange(player_count), -0.3
    is_relevant = indices < player_count - 1
    covariance = 0.4 ** np.abs(indices[:, None] - indices) * np.outer(
        is_relevant, is_relevant
    ) + np.diag(~is_relevant)
    shift = is_relevant * -0.8 * 0.75**indices
    slopes = is_relevant * np.cos(indices) * 0.85**indices
    raw_gap = direct_effect + slopes @ shift

    def compute_value(subset: Subset) -> dict[str, float]:
        included = list(subset)
        direction = np.linalg.solve(covariance[np.ix_(included, included)], shift[included])
        adjusted = raw_gap - slopes @ covariance[:, included] @ direction
        # The fraction of the group's variance that the features leave, by quadrature.
        distance = shift[included] @ direction
        normal, weights = np.polynomial.hermite_e.hermegauss(60)
        propensity = expit(distance / 2 + math.sqrt(distance) * normal)
        residual_fraction = 4 * np.average(propensity * (1 - propensity), weights=weights)
        return {
            "explained_gap": float(raw_gap - adjusted),
            "adjusted_gap": float(adjusted),
            "prob_parity": float(raw_gap - adjusted * residual_fraction),
        }

    setting = build_mixture(
        f"linear_gaussian_{player_count}",
        "Normal features and a linear, continuous outcome.",
        (0.5, 0.5),
        [shift.tolist()],
        lambda x, group: 10 + slopes @ x + direct_effect * group,
        covariance,
        noise=lambda uniform, mean: mean + ndtri(uniform),
    )
    return KnownGame(setting, player_count, compute_value)


def build_independent_game(groups: int = 2, sampling: Sampling = "simple") -> KnownGame:
    """Return a binary outcome with a curve and an interaction. The fourth feature is noise."""

    def compute_propensities(columns: Columns) -> Floats:
        x = stack_features(columns)
        middle = [0.6 * x[1] - 0.5] * (groups - 2)
        last = -0.9 * x[0] - 0.5 * x[1] + 0.3 * (x[2] ** 2 - 1)
        return np.asarray(softmax([0 * last, *middle, last], axis=0))

    def compute_means(columns: Columns) -> Floats:
        x = stack_features(columns)
        score = 0.9 * x[0] + 0.6 * np.tanh(2 * x[1]) - 0.4 * x[2] ** 2 + 0.4 * x[0] * x[1] + 0.4
        return np.asarray(expit(score - np.linspace(0, 0.5, groups)[:, None]))

    name = {"simple": "independent_features"}.get(sampling, sampling)
    setting = Setting(
        name if groups == 2 else f"{groups}_groups",
        "Independent features and a yes-or-no outcome, with a curve and an interaction.",
        4,
        lambda uniform: name_features(ndtri(uniform)),
        compute_propensities,
        compute_means,
        groups=tuple(map(str, range(groups))),
        sampling=sampling,
    )
    return build_grid_game(setting, (120, 120, 120, 1))


def build_payroll_game(titles: int) -> KnownGame:
    """Return log-linear pay among many rare titles (x1), which rises with tenure (x2).

    The site (x3) predicts the group, and has no effect on pay.
    """
    pay, group_effect = np.random.default_rng(titles).standard_normal((2, titles))

    def make_features(uniform: Floats) -> Columns:
        cells = (8 * titles * uniform[0]).astype(int) + 0.5
        title, site = (titles * (cells / (8 * titles)) ** 2).astype(int), uniform[2] < 0.5
        visible = {"x1": np.char.add("title ", title.astype(str)), "x2": 30 * uniform[1]}
        hidden = {"_pay": pay[title], "_group_effect": group_effect[title], "_east": site}
        return visible | {"x3": np.where(site, "east", "west")} | hidden

    def compute_propensities(x: Columns) -> Floats:
        title = 0.6 * x["_group_effect"] - 0.7 * x["_pay"]
        return to_two_groups(expit(title - 0.04 * x["x2"] + 1.5 * x["_east"] - 0.2))

    setting = Setting(
        f"payroll_{titles}",
        "Skewed pay among many rare job titles, and a site that only predicts the group.",
        3,
        make_features,
        compute_propensities,
        lambda x: np.outer([50_000, 47_500], np.exp(0.4 * x["_pay"] + 0.015 * x["x2"])),
        noise=lambda uniform, mean: mean * np.exp(0.1 * ndtri(uniform) - 0.005),
    )
    return build_grid_game(setting, (8 * titles, 20, 2))


def build_step_game(name: str, cut: float, min_count: int) -> KnownGame:
    """Return three uniform features, with a step in both the group and a binary outcome.

    The step is where at least `min_count` features exceed `cut`, which must be a multiple of 0.05.
    """

    def is_high(columns: Columns) -> Floats:
        return np.asarray(1.0 * ((stack_features(columns) > cut).sum(axis=0) >= min_count))

    setting = Setting(
        name,
        "A sharp step in three features at once, shared by the outcome and the group.",
        3,
        name_features,
        lambda columns: to_two_groups(0.25 + 0.55 * is_high(columns)),
        lambda columns: np.add.outer([0.2, 0.25], 0.6 * is_high(columns)),
    )
    return build_grid_game(setting, (20, 20, 20))


def build_grid_game(setting: Setting, grid_shape: Sequence[int]) -> KnownGame:
    """Return the game of `setting`, by quadrature on a grid of `grid_shape`.

    Each feature must come from one uniform number, so that an excluded one can be averaged out.
    """

    @cache
    def compute_distribution() -> Floats:
        grid = np.meshgrid(*((np.arange(size) + 0.5) / size for size in grid_shape), indexing="ij")
        columns = setting.features(np.reshape(grid, (len(grid_shape), -1)))
        propensities = setting.propensities(columns)
        return np.reshape(
            [propensities, propensities * setting.means(columns)], (2, -1, *grid_shape)
        )

    def compute_value(subset: Subset) -> dict[str, float]:
        excluded_axes = tuple(2 + j for j in range(len(grid_shape)) if j not in subset)
        propensity, joint = (
            compute_distribution().mean(axis=excluded_axes).reshape(2, len(setting.groups), -1)
        )
        threshold = None if setting.noise else setting.threshold
        truth = compute_true_values(
            propensity, joint / propensity, setting.groups, "group", threshold
        )
        values = {
            name: v
            for (name, subject), v in truth.items()
            if subject in (setting.groups[-1], "group")
        }
        values["explained_gap"] = values["raw_gap"] - values["adjusted_gap"]
        return {
            name: v
            for name, v in values.items()
            if getattr(get_metric(name), "combine_without_features", None)
        }

    return KnownGame(setting, len(grid_shape), compute_value)

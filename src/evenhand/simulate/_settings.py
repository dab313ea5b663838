"""`Setting`, a distribution of tables whose true metrics are known, and the built-in settings."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any, Literal

import numpy as np
import polars as pl
from numpy.typing import NDArray
from scipy.special import expit, logit, ndtr, ndtri, rel_entr, softmax

from evenhand._arrays import Floats, Ints

Columns = Mapping[str, NDArray[Any]]
Sampling = Literal["simple", "weighted", "clustered", "panel"]
# True values, keyed by metric and by group or attribute.
Truth = dict[tuple[str, str], float]

_TRUTH_POINTS_LOG2 = 19
_CLUSTER_ROWS = 8
_CLUSTER_CORRELATION = 0.4
_PANEL_PERIODS = 4
_PANEL_CORRELATION = 0.8
_HIRING_LOG_ODDS_RATIO = -0.45
_DEPARTMENTS = np.array(["Engineering", "Finance", "Marketing", "Operations", "Support"])
_DEGREES = np.array(["High school", "Bachelor", "Master", "Doctorate"])


@dataclass(frozen=True, eq=False)
class Setting:
    """A joint distribution of features, group and outcome, with its true metrics.

    Attributes:
        features: maps uniform numbers of shape (dimensions, n) to columns. Names that start with
            "_" are not in the drawn table. In a panel the last row of numbers is the period, on
            which the group must not depend.
        propensities: maps the columns to P(group | features), shape (groups, n).
        means: maps the columns to E[outcome | features, group], shape (groups, n).
        groups: the labels, of which the first is the reference.
        noise: maps a uniform number and the mean to a continuous outcome. None makes it binary.
        noise_features: the number of further features that are independent of all else.
        outcome, sensitive, row_id: column names in the drawn table.
    """

    name: str
    description: str
    dimensions: int
    features: Callable[[Floats], Columns]
    propensities: Callable[[Columns], Floats]
    means: Callable[[Columns], Floats]
    groups: tuple[str, ...] = ("0", "1")
    noise: Callable[[Floats, Floats], Floats] | None = None
    sampling: Sampling = "simple"
    noise_features: int = 0
    outcome: str = "outcome"
    sensitive: str = "group"
    row_id: str | None = None
    threshold: float = 0.5

    @property
    def options(self) -> dict[str, Any]:
        """The arguments of `audit` that estimate this setting's `truth`."""
        options: dict[str, Any] = {
            "outcome": self.outcome,
            "sensitive": self.sensitive,
            "reference": self.groups[0],
        }
        if self.threshold != 0.5:
            options["threshold"] = self.threshold
        design = {"weighted": {"weights": "weight"}, "clustered": {"cluster": "cluster"}}
        return options | design.get(self.sampling, {})

    @cached_property
    def truth(self) -> Truth:
        """True values by metric and group (by attribute for `cmi`), from quasi-Monte Carlo."""
        from scipy.stats import qmc

        points = qmc.Sobol(self.dimensions, rng=0).random_base2(_TRUTH_POINTS_LOG2).T
        columns = self.features(points.clip(1e-12, 1 - 1e-12))
        threshold = None if self.noise else self.threshold
        propensities, means = self.propensities(columns), self.means(columns)
        return compute_true_values(propensities, means, self.groups, self.sensitive, threshold)

    def draw(self, n: int, seed: int = 0) -> pl.DataFrame:
        """Return a table of `n` rows, which is the same for the same `seed`."""
        rng = np.random.default_rng(seed)
        if self.sampling == "weighted":
            return self._draw_weighted(n, rng)
        return self._draw_table(n, rng)

    def _draw_table(self, n: int, rng: np.random.Generator) -> pl.DataFrame:
        uniform = rng.random((self.dimensions + 2, n))
        extra_columns: dict[str, object] = {}
        if self.sampling == "clustered":
            # A Gaussian copula correlates a cluster's rows and preserves the marginals.
            extra_columns["cluster"] = cluster = np.sort(rng.integers(n // _CLUSTER_ROWS, size=n))
            shared = rng.standard_normal((len(uniform), n // _CLUSTER_ROWS))[:, cluster]
            individual = rng.standard_normal(uniform.shape)
            correlation = _CLUSTER_CORRELATION
            uniform = ndtr(np.sqrt(correlation) * shared + np.sqrt(1 - correlation) * individual)
        if self.sampling == "panel":
            person, period = np.divmod(np.arange(n), _PANEL_PERIODS)
            extra_columns["employee_id"] = 100_001 + person
            uniform, correlation = uniform[:, person], _PANEL_CORRELATION
            individual = np.sqrt(1 - correlation) * rng.standard_normal(n)
            uniform[1] = ndtr(np.sqrt(correlation) * ndtri(uniform[1]) + individual)
            uniform[-1] = (period + 0.5) / _PANEL_PERIODS
        columns = self.features(uniform[2:])
        group = (uniform[0] > self.propensities(columns).cumsum(axis=0)[:-1]).sum(axis=0)
        mean = self.means(columns)[group, np.arange(n)]
        outcome = self.noise(uniform[1], mean) if self.noise else (uniform[1] < mean).astype(int)
        extra_columns |= {
            f"noise{j + 1}": rng.standard_normal(n) for j in range(self.noise_features)
        }
        identifier = {self.row_id: np.arange(1, n + 1)} if self.row_id else {}
        roles = {self.sensitive: pl.Series(self.groups).gather(group), self.outcome: outcome}
        visible = {name: values for name, values in columns.items() if not name.startswith("_")}
        return pl.DataFrame({**identifier, **visible, **extra_columns, **roles}, nan_to_null=True)

    def _draw_weighted(self, n: int, rng: np.random.Generator) -> pl.DataFrame:
        """Draw a survey whose inclusion probability depends on the first feature and outcome."""
        frame = self._draw_table(12 * n + 200, rng)
        first_feature, outcome = frame[:, 0].to_numpy(), frame[self.outcome].to_numpy()
        if self.noise:
            outcome = outcome > np.median(outcome)
        inclusion = 0.1 + 0.9 * expit(first_feature - 1.5 * outcome)
        is_sampled = rng.random(len(frame)) < inclusion
        return frame.with_columns(weight=1 / inclusion).filter(is_sampled).head(n)


def compute_true_values(
    propensities: Floats,
    means: Floats,
    groups: Sequence[str],
    attribute: str,
    threshold: float | None,
) -> Truth:
    """Return the data metrics of a known distribution from their definitions, with no estimator.

    Args:
        propensities: P(group | features) at equally likely points, shape (groups, points).
        means: E[outcome | features, group], of the same shape.
        groups: the labels, of which the first is the reference.
        attribute: the sensitive column's name, which is the key of `cmi`.
        threshold: the selection threshold, or None for a continuous outcome.
    """
    joint = propensities * means
    marginal = joint.sum(axis=0)  # E[outcome | features]

    def average_by_group(values: Floats, density: Floats) -> Floats:
        return np.asarray((density * values).sum(axis=1) / density.sum(axis=1))

    group_values = {
        "raw_gap": average_by_group(means, propensities),
        "prob_parity": average_by_group(marginal, propensities),
    }
    group_values["unexplained_gap"] = group_values["raw_gap"] - group_values["prob_parity"]
    truth = {("rate", g): rate for g, rate in zip(groups, group_values["raw_gap"], strict=True)}
    if threshold is not None:
        selected = (marginal >= threshold).astype(float)
        group_values["parity"] = average_by_group(selected, propensities)
        group_values["opportunity"] = average_by_group(selected, joint)
        group_values["prob_opportunity"] = average_by_group(marginal, joint)
        divergence = rel_entr(means, marginal) + rel_entr(1 - means, (1 - marginal).clip(1e-300))
        truth["cmi", attribute] = round((propensities * divergence).sum(axis=0).mean(), 12)
    for index, group in enumerate(groups[1:], start=1):
        gaps = {metric: values[index] - values[0] for metric, values in group_values.items()}
        overlap = propensities[index] * propensities[0] / (propensities[index] + propensities[0])
        gaps["adjusted_gap"] = overlap @ (means[index] - means[0]) / overlap.sum()
        if threshold is None:
            gaps |= {
                f"{name}_percent": 100 * gap / group_values["raw_gap"][0]
                for name, gap in gaps.items()
            }
            if means.min() > 0:
                # Exact where noise multiplies the mean, and has one distribution for all rows.
                log_gap = overlap @ np.log(means[index] / means[0]) / overlap.sum()
                gaps["adjusted_gap_percent"] = 100 * np.expm1(log_gap)
        truth |= {(metric, group): gap for metric, gap in gaps.items()}
    return {key: float(value) for key, value in truth.items()}


def name_features(matrix: Floats) -> Columns:
    """Return the rows of `matrix`, shape (features, n), as the columns "x1", "x2" and so on."""
    return {f"x{j + 1}": values for j, values in enumerate(matrix)}


def stack_features(columns: Columns) -> Floats:
    """Return `columns` as a matrix of shape (features, n)."""
    return np.array(list(columns.values()))


def to_two_groups(propensity: Floats) -> Floats:
    """Return both groups' propensities, shape (2, n), given that of the second."""
    return np.array([1 - propensity, propensity])


def build_mixture(
    name: str,
    description: str,
    proportions: Sequence[float],
    shifts: Sequence[Sequence[float]],
    mean: Callable[[Floats, int], Floats],
    covariance: Floats | None = None,
    noise: Callable[[Floats, Floats], Floats] | None = None,
) -> Setting:
    """Return a setting with normal features whose mean depends on the group.

    Args:
        proportions: each group's probability.
        shifts: the feature means of each group after the reference, whose means are 0.
        mean: maps features of shape (features, n) and a group index to the mean outcome.
    """
    centres = np.vstack([np.zeros(len(shifts[0])), shifts])
    covariance = np.eye(centres.shape[1]) if covariance is None else covariance
    cholesky, slopes = np.linalg.cholesky(covariance), centres @ np.linalg.inv(covariance)
    intercepts = np.log(proportions) - (slopes * centres).sum(axis=1) / 2

    def make_features(uniform: Floats) -> Columns:
        component = np.searchsorted(np.cumsum(proportions)[:-1], uniform[0])
        return name_features(cholesky @ ndtri(uniform[1:]) + centres[component].T)

    return Setting(
        name,
        description,
        1 + centres.shape[1],
        make_features,
        propensities=lambda x: softmax(intercepts[:, None] + slopes @ stack_features(x), axis=0),
        means=lambda x: np.array(
            [mean(stack_features(x), group) for group in range(len(proportions))]
        ),
        groups=tuple(str(group) for group in range(len(proportions))),
        noise=noise,
    )


def _build_categorical_setting() -> Setting:
    departments = np.array(["design", "legal", "sales", "support"])
    grades = np.array(["junior", "middle", "senior"])
    outcome_rates = np.array(
        [[0.15, 0.3, 0.7], [0.2, 0.35, 0.8], [0.25, 0.505, 0.75], [0.1, 0.3, 0.65]]
    )
    propensities = np.array(
        [[0.3, 0.4, 0.55], [0.35, 0.5, 0.6], [0.45, 0.75, 0.7], [0.25, 0.3, 0.5]]
    )

    def look_up(columns: Columns, table: Floats) -> Floats:
        row = np.searchsorted(departments, columns["department"])
        return table[row, np.searchsorted(grades, columns["grade"])]

    return Setting(
        "categorical",
        "Two categorical features; the largest cell has a chance of 0.505.",
        2,
        lambda u: {
            "department": departments[np.searchsorted([0.2, 0.4, 0.8], u[0])],
            "grade": grades[np.searchsorted([0.3, 0.75], u[1])],
        },
        lambda columns: to_two_groups(look_up(columns, propensities)),
        lambda columns: np.array([look_up(columns, outcome_rates)] * 2),
    )


def _compute_moderate_rate(
    x: Floats, group: int, base_rate: float = 0.45, direct_effect: float = -0.4
) -> Floats:
    log_odds = 0.8 * x[0] + 0.5 * x[1] + 0.4 * np.tanh(2 * x[2]) + 0.25 * x[0] * x[3]
    return np.asarray(expit(logit(base_rate) + log_odds + direct_effect * group))


def _compute_mean_pay(x: Floats, group: int) -> Floats:
    return np.asarray(52_000 * np.exp(0.2 * x[0] + 0.1 * np.abs(x[1]) + 0.05 * x[2] - 0.04 * group))


_EQUAL_PROPORTIONS = (0.5, 0.5)
_SHIFT = [(-0.7, -0.4, 0.3, 0.0)]
_COVARIANCE = np.eye(5)
_COVARIANCE[[1, 2], [2, 1]] = 0.5
_COVARIANCE[[3, 4], [4, 3]] = -0.5
_MODERATE = build_mixture("moderate", "", _EQUAL_PROPORTIONS, _SHIFT, _compute_moderate_rate)

# The "paper" settings are from Asemota and Hooker (2025), "Targeted learning for inference on data
# fairness". The others are harder.
SETTINGS: dict[str, Setting] = {
    setting.name: setting
    for setting in (
        build_mixture(
            "paper_1",
            "Asemota and Hooker's Setting 1: a sharp outcome with interactions.",
            _EQUAL_PROPORTIONS,
            [(0, 0.5, 0, 0, -0.5)],
            lambda x, _: expit([-2, 3, -4, 3, -1] @ x + 2 * x[1] * x[4] + x[2] * x[3]),
            _COVARIANCE,
        ),
        build_mixture(
            "paper_2",
            "Asemota and Hooker's Setting 2: the gaps change sign with the features.",
            _EQUAL_PROPORTIONS,
            [(0, 0, 0, 0, 0)],
            lambda x, group: expit((2 if group else 0.5) * x.sum(axis=0)),
            _COVARIANCE,
        ),
        Setting(
            "paper_3",
            "Asemota and Hooker's Setting 3: outcome and group both depend on squares.",
            5,
            lambda uniform: name_features(ndtri(uniform)),
            lambda x: to_two_groups(expit([1, 1, -1, -2, 1] @ stack_features(x) ** 2)),
            lambda x: np.array([expit([4, 2, 1, -3, -4] @ stack_features(x) ** 2)] * 2),
        ),
        build_mixture(
            "lending",
            "The groups differ in density at the threshold.",
            (0.2, 0.8),
            [(1.6, 0.8, 0, 0)],
            lambda x, _: expit(0.3 + [0.9, 0.3, 0.2, 0] @ x - 0.15 * x[3] ** 2),
        ),
        build_mixture(
            "proxy",
            "A strong proxy for the group, and a weak signal.",
            _EQUAL_PROPORTIONS,
            [(2.5, 0, 0, 0)],
            lambda x, _: expit(-0.9 + 0.35 * x[0] + 0.25 * x[1]),
        ),
        build_mixture("minority", "A group of 5%.", (0.95, 0.05), _SHIFT, _compute_moderate_rate),
        build_mixture(
            "rare_outcome",
            "An outcome rate of 3%.",
            _EQUAL_PROPORTIONS,
            _SHIFT,
            lambda x, group: _compute_moderate_rate(x, group, base_rate=0.029),
        ),
        replace(_MODERATE, name="noisy", description="50 features of noise.", noise_features=50),
        _build_categorical_setting(),
        replace(
            _build_categorical_setting(),
            name="categorical_noisy",
            description="The same, with two numbers of noise that blur the cells.",
            noise_features=2,
        ),
        build_mixture(
            "poor_overlap",
            "The groups' centres are 3.4 standard deviations apart.",
            _EQUAL_PROPORTIONS,
            [(-1.5, -0.5, 0, 3.0)],
            _compute_moderate_rate,
        ),
        build_mixture(
            "no_disparity",
            "The group is independent of everything.",
            (0.6, 0.4),
            [(0, 0, 0, 0)],
            lambda x, group: _compute_moderate_rate(x, group, direct_effect=0),
        ),
        build_mixture(
            "five_groups",
            "Five groups, of 40% down to 8%.",
            (0.4, 0.25, 0.15, 0.12, 0.08),
            [(-0.6, 0, 0.3, 0), (0.3, -0.7, 0, 0), (0, 0, 0, 0.8), (-0.8, -0.5, 0, -0.4)],
            lambda x, group: _compute_moderate_rate(x, group, direct_effect=-0.12),
        ),
        build_mixture(
            "five_equal_groups",
            "Five groups that are independent of everything.",
            (0.4, 0.25, 0.15, 0.12, 0.08),
            [(0, 0, 0, 0)] * 4,
            lambda x, group: _compute_moderate_rate(x, group, direct_effect=0),
        ),
        build_mixture(
            "pay",
            "A continuous, skewed outcome.",
            (0.6, 0.4),
            _SHIFT,
            _compute_mean_pay,
            noise=lambda uniform, mean: mean * np.exp(0.25 * ndtri(uniform) - 0.25**2 / 2),
        ),
        replace(
            _MODERATE,
            name="weighted",
            description="A survey that samples on a feature and on the outcome.",
            sampling="weighted",
        ),
        replace(
            _MODERATE,
            name="clustered",
            description="Clusters of 8 rows on average, alike in features, group and outcome.",
            sampling="clustered",
        ),
    )
}


def _make_applicants(uniform: Floats) -> Columns:
    degree = np.searchsorted([0.2, 0.7, 0.94], uniform[1])
    test_score = (66 + 3 * degree + 11 * ndtri(uniform[3])).clip(0, 100).round()
    return {
        "applied_on": np.datetime64("2025-01-01") + (365 * uniform[6]).astype("timedelta64[D]"),
        "department": _DEPARTMENTS[np.searchsorted([0.3, 0.45, 0.6, 0.8], uniform[0])],
        "degree": _DEGREES[degree],
        "years_experience": np.exp(1.6 + 0.7 * ndtri(uniform[2])).clip(0, 40).round(1),
        "test_score": np.where(uniform[5] < 0.04, np.nan, test_score),
        "referred": np.where(uniform[4] < 0.22, "yes", "no"),
    }


def _look_up_department(columns: Columns, effects: list[float]) -> Floats:
    return np.array(effects)[np.searchsorted(_DEPARTMENTS, columns["department"])]


def _compute_sex_propensities(columns: Columns) -> Floats:
    female = expit(
        _look_up_department(columns, [-0.2, 0.5, 1.1, 0.4, 1.2])
        - 0.4 * np.log1p(columns["years_experience"])
        - 0.8 * (columns["referred"] == "yes")
    )
    return to_two_groups(female)


def _compute_hiring_rates(columns: Columns) -> Floats:
    log_odds = (
        _look_up_department(columns, [-2.1, -2.6, -3.0, -2.4, -2.7])
        + 0.8 * np.log1p(columns["years_experience"])
        + 0.06 * np.nan_to_num(columns["test_score"] - 70, nan=-12)
        + 0.35 * np.isin(columns["degree"], ["Master", "Doctorate"])
        + 1.1 * (columns["referred"] == "yes")
    )
    return np.asarray(expit([log_odds, log_odds + _HIRING_LOG_ODDS_RATIO]))


# The table of `evenhand demo`.
HIRING = Setting(
    "hiring",
    "Women are referred less often, have less experience and apply to other departments. On top "
    "of that, their odds of being hired are 36% lower than those of a man with the same record.",
    7,
    _make_applicants,
    _compute_sex_propensities,
    _compute_hiring_rates,
    groups=("Male", "Female"),
    outcome="hired",
    sensitive="sex",
    row_id="applicant_id",
)


class CategoricalFeature:
    """Levels of unequal sizes, each with an effect on the outcome and on the group's log odds."""

    def __init__(self, name: str, level_count: int, as_codes: bool, seed: int) -> None:
        rng = np.random.default_rng([seed, level_count])
        sizes = rng.lognormal(0, 0.8, level_count)
        self.cumulative_proportions = np.cumsum(sizes / sizes.sum())[:-1]
        self.outcome_effect = rng.standard_normal(level_count)
        self.group_effect = -0.7 * self.outcome_effect + 0.7 * rng.standard_normal(level_count)
        # Shuffled, so that a code's magnitude is uninformative.
        codes = 1_000 + rng.permutation(3 * level_count)[:level_count]
        self.labels = codes if as_codes else np.array([f"{name} {code}" for code in codes])

    def get_levels(self, uniform: Floats) -> Ints:
        return np.searchsorted(self.cumulative_proportions, uniform)


@cache
def payroll(
    titles: int,
    *,
    stores: int = 0,
    percent: float = 0.0,
    shape: Literal["log-linear", "linear", "curved"] = "log-linear",
    noise: float = 0.08,
    groups: int = 2,
    as_codes: bool = False,
    sampling: Literal["simple", "weighted", "panel"] = "simple",
) -> Setting:
    """Return a setting in which pay depends on job title, tenure and rating.

    Args:
        titles: the number of job titles.
        stores: the number of stores. If not 0, pay also depends on store and manager.
        percent: how much more each group after the first is paid, at equal features.
        shape: what is linear in the features: log pay, pay, or neither.
        noise: the standard deviation of log pay, given features and group.
        groups: the number of groups, which are labelled "A", "B" and so on.
        as_codes: whether the categories are integers instead of strings.
        sampling: the design. A panel has a row for each year of each `employee_id`.

    >>> setting = payroll(300, percent=-6)
    >>> round(setting.truth["adjusted_gap_percent", "B"], 9)
    -6.0
    """
    # The level count, and the scale of the effects on log pay and on the group's log odds.
    specifications = {"title": (titles, 0.3, 1.2)}
    if stores:
        specifications |= {
            "store": (stores, 0.08, 0.5),
            "manager": (max(titles // 3, 2), 0.05, 0.5),
        }
    categories = {
        name: CategoricalFeature(name, level_count, as_codes, seed)
        for seed, (name, (level_count, _, _)) in enumerate(specifications.items())
    }

    def make_features(uniform: Floats) -> Columns:
        rating, tenure = ndtri(uniform[0]).round(1), np.floor(30 * uniform[1] ** 1.5).astype(int)
        columns: dict[str, NDArray[Any]] = {"rating": rating, "tenure": tenure}
        pay_effect, group_effect = 0.012 * tenure + 0.03 * rating, -0.04 * (tenure - 12)
        for (name, category), level_uniform in zip(categories.items(), uniform[2:], strict=False):
            level = category.get_levels(level_uniform)
            (_, pay_scale, group_scale) = specifications[name]
            columns[name] = category.labels[level]
            pay_effect = pay_effect + pay_scale * category.outcome_effect[level]
            group_effect = group_effect + group_scale * category.group_effect[level]
        if shape == "curved":
            curvature, interaction = np.exp(-tenure / 4), np.tanh(rating) * (tenure - 12) / 9
            pay_effect = pay_effect - 0.5 * curvature + 0.12 * interaction
            group_effect = group_effect + 2.5 * curvature - 0.8 * interaction
        if sampling == "panel":
            year = (_PANEL_PERIODS * uniform[-1]).astype(int)
            columns["year"], pay_effect = 2021 + year, pay_effect + 0.03 * year
        return columns | {"_effect": pay_effect, "_group_effect": group_effect}

    def compute_propensities(columns: Columns) -> Floats:
        # Later groups are smaller, and depend less on the features.
        others = [columns["_group_effect"] / k - 0.4 * k for k in range(1, groups)]
        return np.asarray(softmax([0 * columns["_group_effect"], *others], axis=0))

    def compute_means(columns: Columns) -> Floats:
        pay_effect = columns["_effect"]
        pay = 80_000 + 30_000 * pay_effect if shape == "linear" else 50_000 * np.exp(pay_effect)
        return np.outer([1] + [1 + percent / 100] * (groups - 1), pay)

    def add_noise(uniform: Floats, mean: Floats) -> Floats:
        return np.asarray(mean * np.exp(noise * ndtri(uniform) - noise**2 / 2)).round(2)

    return Setting(
        "payroll",
        f"A payroll with {titles:,} titles.",
        2 + len(specifications) + (sampling == "panel"),
        make_features,
        compute_propensities,
        compute_means,
        groups=tuple("ABCDEFGHIJ"[:groups]),
        noise=add_noise,
        sampling=sampling,
        outcome="pay",
    )

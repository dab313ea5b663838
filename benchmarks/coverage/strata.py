"""Gaps within strata and their changes: strata that share rare titles or people, and small ones."""

from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np
import polars as pl
from scipy.special import expit

import evenhand as eh
from benchmarks.coverage.cells import Cell, Trial
from benchmarks.coverage.checks import (
    Check,
    check_false_alarms,
    check_proportion,
    compute_pooled_mean,
    count_draws,
    metric,
)
from evenhand._results.document import Row

_POPULATION_SIZE = 600_000


@dataclass(frozen=True)
class Distribution:
    """Each stratum's gap is `gap` ± `gap_deviation`: in log pay, or in log odds of a hire.

    In a `panel` everyone is in every stratum. `log_size_sd` is that of the strata's log sizes.
    """

    strata: int
    titles: int = 10
    gap: float = -0.03
    gap_deviation: float = 0.0
    noise: float = 0.08
    log_size_sd: float = 0.0
    panel: bool = False
    binary: bool = False
    weighted: bool = False

    @property
    def gaps(self) -> np.ndarray:
        return self.gap + self.gap_deviation * (-1.0) ** np.arange(self.strata)

    def draw_columns(self, n: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
        """Return the columns, with each row's propensity for group B and mean in either group."""
        parameter_rng = np.random.default_rng(self.strata)
        repeats = self.strata if self.panel else 1
        effects, group_effects = parameter_rng.normal(size=(2, self.titles))
        levels, stratum_group_effects, log_sizes = parameter_rng.normal(size=(3, self.strata))
        person, proportions = np.arange(n) // repeats, np.exp(self.log_size_sd * log_sizes)
        stratum = rng.choice(self.strata, n, p=proportions / proportions.sum())
        stratum = np.arange(n) % repeats if self.panel else stratum
        title, tenure = rng.integers(self.titles, size=n)[person], rng.normal(size=n)[person]
        log_odds = 0.5 * (group_effects - effects)[title] - 0.4 * tenure - 0.3
        propensity = expit(log_odds + 0.4 * stratum_group_effects[stratum] * (not self.panel))
        effect = 0.25 * effects[title] + 0.1 * tenure + 0.1 * levels[stratum]
        group_shifts = np.array([0 * effect, self.gaps[stratum]])
        means = (
            expit(3 * effect - 0.5 + group_shifts)
            if self.binary
            else 50_000 * np.exp(effect + group_shifts)
        )
        group = rng.random(n)[person] < propensity
        columns = {"employee_id": person, "unit": stratum, "title": title, "tenure": tenure}
        return columns | {"group": group, "propensity": propensity, "means": means}

    def draw(self, n: int, seed: int) -> pl.DataFrame:
        rng = np.random.default_rng(seed)
        rows = self.draw_columns(n, rng)
        mean = np.where(rows["group"], *rows["means"][::-1])
        noise = rng.normal(size=n)
        if self.panel:
            noise = 0.3 * noise + 0.91**0.5 * rng.normal(size=n)[rows["employee_id"]]
        amount = mean * np.exp(self.noise * noise - self.noise**2 / 2)
        return pl.DataFrame(
            {
                **{name: rows[name] for name in ("employee_id", "unit", "tenure")},
                "title": np.char.add("title ", rows["title"].astype(str)),
                "group": np.where(rows["group"], "B", "A"),
                "outcome": 1 * (rng.random(n) < mean) if self.binary else amount,
                "weight": rng.lognormal(0, 0.5, n),
            }
        )


@cache
def compute_truth(distribution: Distribution) -> dict[str, np.ndarray]:
    rows = distribution.draw_columns(_POPULATION_SIZE, np.random.default_rng(0))
    propensity, (reference, group) = rows["propensity"], rows["means"]

    def average_by_stratum(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return np.bincount(rows["unit"], values * weights) / np.bincount(rows["unit"], weights)

    marginal_mean = reference + propensity * (group - reference)
    truth = {
        "raw_gap": average_by_stratum(group, propensity)
        - average_by_stratum(reference, 1 - propensity),
        "adjusted_gap": average_by_stratum(group - reference, propensity * (1 - propensity)),
        "prob_parity": average_by_stratum(marginal_mean, propensity)
        - average_by_stratum(marginal_mean, 1 - propensity),
    }
    truth["explained_gap"] = truth["raw_gap"] - truth["adjusted_gap"]
    truth["unexplained_gap"] = truth["raw_gap"] - truth["prob_parity"]
    if not distribution.binary:
        base = average_by_stratum(reference, 1 - propensity)
        truth |= {f"{name}_percent": 100 * gap / base for name, gap in truth.items()}
        truth["adjusted_gap_percent"] = adjusted = 100 * np.expm1(distribution.gaps)
        return truth | {"explained_gap_percent": truth["raw_gap_percent"] - adjusted}
    positives = average_by_stratum(marginal_mean, propensity * group) - average_by_stratum(
        marginal_mean, (1 - propensity) * reference
    )
    return truth | {"adjusted_odds_ratio": np.exp(distribution.gaps), "prob_opportunity": positives}


def replicate(distribution: Distribution, n: int, seed: int) -> list[Trial]:
    truth, table = compute_truth(distribution), distribution.draw(n, seed)
    base = table["unit"].mode().min() if distribution.log_size_sd else 0
    result = eh.audit(
        table,
        outcome="outcome",
        sensitive="group",
        reference="A",
        features=["title", "tenure"],
        weights="weight" if distribution.weighted else None,
        metrics=list(truth),
        by="unit",
        baseline=base,
        discover=False,
        jobs=1,
    )
    trials = []
    for row in (row for row in result.rows if row.stratum):
        values = truth[row.metric.removesuffix("_change")]
        value = values[int(row.stratum[0])] - values[base] * row.metric.endswith("_change")
        trials.append(Trial(replace(row, feature=f"unit {row.stratum[0]}"), value))
    name = "adjusted_odds_ratio" if distribution.binary else "adjusted_gap_percent"
    joint = [t for t in trials if t.row.metric == name and t.row.low is not None]
    is_missed = any(not t.row.simultaneous_low <= t.truth <= t.row.simultaneous_high for t in joint)
    alarms = [Row("false_alarm", (name,), estimate=float(is_missed))]
    alarms += [
        Row("false_difference", (name,), estimate=float(test["p_value"] < 0.05))
        for test in result.details.get("heterogeneity", [])
        if test["metric"] == name and not distribution.gap_deviation
    ]
    # With many strata, a sample of them keeps the study's tables short.
    kept_labels = {
        f"unit {index}" for index in range(0, distribution.strata, -(-distribution.strata // 6) | 1)
    }
    return [t for t in trials if t.row.feature in kept_labels] + [Trial(row, 0.0) for row in alarms]


def run_checks(cells: pl.DataFrame) -> list[Check]:
    tests = cells.filter(metric == "false_difference")
    rate = compute_pooled_mean(tests, pl.col("mean"))
    check = check_proportion(
        "Equal gaps found to differ by stratum", rate, count_draws(tests), at_most=0.07
    )
    return [check, *check_false_alarms(cells)]


_TUNING = {
    "shared_titles": (Distribution(2, titles=400, gap_deviation=0.15), 1_200),
    "shared_titles_equal": (Distribution(3, titles=400), 1_200),
    "tiny_titles": (Distribution(2, titles=1_600, gap_deviation=0.15), 4_800),
    "many_shared": (Distribution(30, titles=400, gap_deviation=0.15), 2_400),
    "small": (Distribution(40, log_size_sd=0.7), 800),
    "panel": (Distribution(3, titles=60, gap_deviation=0.02, panel=True), 900),
    "panel_equal": (Distribution(4, titles=60, panel=True), 600),
    "hiring": (Distribution(4, titles=60, gap=0, gap_deviation=0.8, binary=True), 2_000),
    "hiring_small": (Distribution(30, gap=-0.4, log_size_sd=0.5, binary=True), 1_200),
}
_HELD_ASIDE = {
    "uneven_shared": (Distribution(5, titles=500, gap_deviation=0.1, log_size_sd=1.0), 2_000),
    "small_skewed": (Distribution(25, noise=0.5, log_size_sd=0.5), 600),
    "weighted": (Distribution(6, titles=100, gap_deviation=0.1, weighted=True), 1_200),
    "hiring_shared": (Distribution(3, titles=300, gap=-0.3, gap_deviation=0.6, binary=True), 2_400),
}
CELLS = [
    Cell(name, n, partial(replicate, distribution), 200, held_aside=name in _HELD_ASIDE)
    for name, (distribution, n) in (_TUNING | _HELD_ASIDE).items()
]

"""Loans whose groups are known only as probabilities, or for some applicants only."""

from dataclasses import dataclass
from functools import cache, partial

import numpy as np
import polars as pl
from scipy.special import expit, softmax

import evenhand as eh
from benchmarks.coverage.cells import Cell, Trial, match_truth
from evenhand._results.document import Row

LABELS = np.array(["White", "Black", "Hispanic", "Asian"])
_INCOMES, _PENALTIES = np.array([0, -0.7, -0.4, 0.3]), np.array([0, 0.6, 0.3, -0.1])


@dataclass(frozen=True)
class Loans:
    """Loans with a proxy for the group, of strength `signal`, and its posterior probabilities.

    Income and branch depend on the group. `recorded_rates` is each group's probability of being
    recorded, and a `power` other than 1 miscalibrates. Each applicant has `repeats` rows.
    """

    proportions: tuple[float, ...] = (0.75, 0.25)
    signal: float = 1.4
    penalty: float = 1.0
    recorded_rates: tuple[float, ...] | None = None
    power: float = 1.0
    branches: int = 5
    repeats: int = 1
    weighted: bool = False

    def _draw_applicants(self, n: int, rng: np.random.Generator):
        group = rng.choice(len(self.proportions), n, p=self.proportions)
        income = rng.normal(_INCOMES[group])
        is_concentrated = (group == 1) & (rng.random(n) < 0.3)
        branch = (rng.random(n) * self.branches * np.where(is_concentrated, 0.4, 1)).astype(int)
        return group, income, branch

    def _compute_denial_rate(self, group, income, branch):
        risk = -0.9 * income + 0.15 * income**2 + 0.4 * np.sin(7.0 * branch) - 1.4
        return expit(risk + self.penalty * _PENALTIES[group])

    def draw(self, n: int, seed: int) -> pl.DataFrame:
        rng, count = np.random.default_rng(seed), len(self.proportions)
        group, income, branch = self._draw_applicants(n // self.repeats, rng)
        proxies = rng.normal(self.signal * np.eye(count)[group])
        probabilities = softmax(
            self.power * (self.signal * proxies + np.log(self.proportions)), axis=1
        )
        columns = {f"p_{label}": probabilities[:, k] for k, label in enumerate(LABELS[:count])}
        if self.recorded_rates:
            is_known = rng.random(len(group)) < np.array(self.recorded_rates)[group]
            columns["race"] = np.where(is_known, LABELS[group], "")
        if self.weighted:
            columns["weight"] = rng.uniform(0.3, 2, len(group))
        person = np.repeat(np.arange(len(group)), self.repeats)
        columns = {name: column[person] for name, column in columns.items()}
        if self.repeats > 1:
            columns["applicant"] = person
        group, income, branch = group[person], income[person], branch[person]
        return pl.DataFrame(columns).with_columns(
            income=income,
            branch=np.char.add("B", branch.astype(str)),
            denied=rng.random(len(person)) < self._compute_denial_rate(group, income, branch),
            risk=expit(-income - 0.5),
        )

    @property
    def options(self) -> dict:
        return {
            "sensitive": "race",
            "membership": {
                label: f"p_{label}" for label in LABELS[: len(self.proportions)].tolist()
            },
            "reference": "White",
            "adverse": True,
            "weights": "weight" if self.weighted else None,
            "cluster": "applicant" if self.repeats > 1 else None,
            "jobs": 1,
        }


@cache
def compute_truth(distribution: Loans) -> dict[tuple[str, str], float]:
    """Return the true values by metric and group, by quadrature over income in every branch."""
    income, branch = np.meshgrid(np.linspace(-7, 7, 1400), np.arange(distribution.branches))
    low_branch_density = (branch < 0.4 * distribution.branches) / 0.4
    groups = range(len(distribution.proportions))
    densities = [
        np.exp(-((income - _INCOMES[k]) ** 2) / 2) * (1 + 0.3 * (k == 1) * (low_branch_density - 1))
        for k in groups
    ]
    densities = [density / density.sum() for density in densities]
    probabilities = [distribution._compute_denial_rate(k, income, branch) for k in groups]
    denied = [densities[k] * probabilities[k] for k in groups]
    rates = [density.sum() for density in denied]
    true_positive_rates = [density[income <= -0.5].sum() / density.sum() for density in denied]
    values = {}
    for k in groups[1:]:
        overlap = 1 / (
            1 / (distribution.proportions[k] * densities[k])
            + 1 / (distribution.proportions[0] * densities[0])
        )
        adjusted = np.average(probabilities[k] - probabilities[0], weights=overlap)
        group_values = {"rate": rates[k], "raw_gap": rates[k] - rates[0], "adjusted_gap": adjusted}
        group_values |= {
            "explained_gap": group_values["raw_gap"] - adjusted,
            "tpr_gap": true_positive_rates[k] - true_positive_rates[0],
        }
        group_values["impact_ratio"] = (1 - rates[k]) / (1 - rates[0])
        values |= {(name, str(LABELS[k])): value for name, value in group_values.items()}
    return values


_FOUR_GROUPS = (0.55, 0.2, 0.15, 0.1)
_TUNING = {
    "two_groups": Loans(),
    "no_penalty": Loans(penalty=0.0, signal=1.0),
    "four_groups": Loans(_FOUR_GROUPS, 2.0),
    "known_by_group": Loans(recorded_rates=(0.6, 0.2)),
    "many_branches": Loans(branches=300),
    "repeat_applicants": Loans(repeats=2),
}
_HELD_ASIDE = {
    "miscalibrated_known": Loans((0.6, 0.25, 0.15), 1.8, recorded_rates=(0.3, 0.4, 0.5), power=0.6),
    "three_groups_weighted": Loans((0.6, 0.25, 0.15), 1.8, 1.5, weighted=True, branches=100),
    "small_group": Loans((0.92, 0.08), 1.8),
}
_SETTINGS = _TUNING | _HELD_ASIDE
_METRICS = ["rate", "raw_gap", "adjusted_gap", "explained_gap", "tpr_gap"]
_ESTIMATE_KEYS = "estimate", "low", "high"


def replicate(name: str, n: int, seed: int) -> list[Trial]:
    distribution = _SETTINGS[name]
    table, options = distribution.draw(n, seed), distribution.options
    audit = eh.audit(table, outcome="denied", prediction="risk", metrics=_METRICS, **options)
    impact = eh.impact(table, decision="denied", **options)
    return match_truth(eh.Result(audit.rows + impact.rows, [], {}), compute_truth(distribution))


def replicate_weighted(n: int, seed: int) -> list[Trial]:
    """The estimates weighted by the probabilities are right if those alone set the outcome."""
    distribution = Loans()

    def compute_probability(table: pl.DataFrame) -> np.ndarray:
        return 0.2 + 0.3 * table["p_Black"].to_numpy()

    table, population = distribution.draw(n, seed), _draw_population(distribution)
    table = table.with_columns(
        denied=np.random.default_rng([seed, 1]).random(n) < compute_probability(table)
    )
    result = eh.audit(table, outcome="denied", metrics=["rate", "raw_gap"], **distribution.options)
    group_rate, reference_rate = (
        np.average(compute_probability(population), weights=population[f"p_{g}"])
        for g in LABELS[1::-1]
    )
    truth = {"rate": group_rate, "raw_gap": group_rate - reference_rate}
    return [
        Trial(
            Row(entry["metric"], ("Black",), **{k: entry[k] for k in _ESTIMATE_KEYS}),
            truth[entry["metric"]],
        )
        for entry in result.details["membership"]["weighted"]
        if entry["group"] == ["Black"]
    ]


@cache
def _draw_population(distribution: Loans) -> pl.DataFrame:
    return distribution.draw(1_000_000, 2**31)


CELLS = [
    Cell(name, n, partial(replicate, name), replications, held_aside=name in _HELD_ASIDE)
    for name in _SETTINGS
    for n, replications in ((2_000, 60), (10_000, 25))
] + [Cell("weighted_by_probabilities", 2_000, replicate_weighted, 200)]

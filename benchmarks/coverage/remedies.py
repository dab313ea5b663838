"""How often a recommended rule violates its limit out of sample.

The test set is a large draw from the distribution. On real data it is the rows that did not train
the score, and each replication samples from those with replacement.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache, partial

import numpy as np
import polars as pl
from scipy.special import expit

import evenhand as eh
from benchmarks.coverage.cells import Cell, Trial
from benchmarks.coverage.checks import (
    Check,
    check_proportion,
    compute_pooled_mean,
    count_draws,
    metric,
    select_worst,
    setting,
)
from benchmarks.speed.timing import get_data_path
from evenhand._results.document import Row

_TEST_ROWS = 60_000
LIMITS = {
    "selection": {"selection_rate_gap": 0.07},
    "tpr": {"tpr_gap": 0.1},
    "fpr": {"fpr_gap": 0.07},
    "odds": {"equalized_odds": 0.12},
    "ratio": {"impact_ratio": 0.7},
}
# The file, its outcome, the positive value, and each group's value of the sensitive column.
_REAL_TABLES = {
    "adult": ("adult.csv", "income", ">50K", "sex", ["Male", "Female"]),
    "compas": ("compas.csv", "two_year_recid", 1, "race", ["African-American", "Caucasian"]),
    "credit": ("credit_default.csv", "default payment", 1, "SEX", [1, 2]),
}
_ADVERSE_SETTINGS = ("compas", "credit")


def draw_table(setting_name: str, n: int, seed: int) -> pl.DataFrame:
    """Return `n` rows with an `outcome`, a `group`, features and a group-blind `score`."""
    rng = np.random.default_rng(seed)
    if setting_name in _REAL_TABLES:
        return load_population(setting_name)[
            rng.integers(len(load_population(setting_name)), size=n)
        ]
    proportions = {"three": [0.4, 0.3, 0.3], "four": [0.25] * 4}.get(setting_name, [0.6, 0.4])
    homes = np.arange(n) // 4 if setting_name == "clustered" else np.arange(n)
    group = rng.choice(len(proportions), n, p=proportions)[homes]
    group_position = group / (len(proportions) - 1)
    skill = 0.8 * rng.normal(size=n)[homes] + 0.6 * rng.normal(size=n) - 0.5 * group_position
    history = rng.normal(size=n) - 0.5 * group_position
    district = np.where(
        rng.random(n) < (0.15 if setting_name == "weak" else 0.6), group, rng.integers(0, 5, n)
    )
    log_odds = (
        1.3 * skill + 0.7 * history + (0.5 * skill * history if setting_name == "curved" else 0)
    )
    score = expit(log_odds + 0.2 * rng.normal(size=n))
    columns = {
        "outcome": (rng.random(n) < expit(log_odds)).astype(int),
        "group": group,
        "score": np.round(score, 1) if setting_name == "tied" else score,
        "skill": skill,
        "history": np.where(rng.random(n) < 0.05, np.nan, history),
        "district": np.array(list("abcde"))[district],
    }
    columns |= {"home": homes} if setting_name == "clustered" else {}
    columns |= {"weight": rng.lognormal(0.2 * skill, 0.4)} if setting_name == "weighted" else {}
    return pl.DataFrame(columns)


@cache
def load_population(setting_name: str, size: int = _TEST_ROWS) -> pl.DataFrame:
    from sklearn.ensemble import HistGradientBoostingClassifier

    if setting_name not in _REAL_TABLES:
        return draw_table(setting_name, size, 2**31)
    file, outcome, positive, sensitive, groups = _REAL_TABLES[setting_name]
    table = pl.read_csv(get_data_path(file), infer_schema_length=None)
    table = table.filter(pl.col(sensitive).is_in(groups)).sample(fraction=1, shuffle=True, seed=0)
    roles = table.select(
        outcome=(pl.col(outcome) == positive).cast(int),
        group=(pl.col(sensitive) == groups[1]).cast(int),
    )
    features = table.drop(outcome, sensitive)
    if setting_name == "compas":
        features = features.select("age", "sex", "priors_count", "c_charge_degree", "^juv_.*$")
    codes, training_count = encode_features(features), len(table) // 5
    model = HistGradientBoostingClassifier(max_iter=60, max_depth=4, random_state=0)
    score = model.fit(codes[:training_count], roles["outcome"][:training_count]).predict_proba(
        codes
    )[:, 1]
    return roles.hstack(features).with_columns(score=score)[training_count:]


def encode_features(features: pl.DataFrame) -> np.ndarray:
    return features.with_columns(pl.col(pl.String).rank("dense")).to_numpy()


def compute_worst_gap(
    people: pl.DataFrame, decisions: np.ndarray, name: str, adverse: bool = False
) -> float:
    """Return the largest gap from group 0 in metric `name`, or the smallest impact ratio."""
    group, outcome = people["group"].to_numpy(), people["outcome"].to_numpy()
    weights = {"tpr_gap": outcome, "fpr_gap": 1 - outcome}.get(name, 1) * _get_weights(people)
    rates = np.bincount(group, weights * decisions) / np.bincount(group, weights)
    if name == "impact_ratio":
        rates = 1 - rates if adverse else rates
        return rates.min() / rates.max()
    return np.abs(rates - rates[0]).max()


def compute_accuracy(people: pl.DataFrame, decisions: np.ndarray) -> float:
    return np.average(decisions == people["outcome"].to_numpy(), weights=_get_weights(people))


def _get_weights(people: pl.DataFrame) -> np.ndarray:
    return people["weight"].to_numpy() if "weight" in people.columns else np.ones(len(people))


def search_rule(
    setting_name: str, table: pl.DataFrame, limit: Mapping[str, float], **options
) -> eh.Result:
    design = {"cluster": "home", "weights": "weight"}
    options |= {role: name for role, name in design.items() if name in table.columns}
    roles = {"outcome": "outcome", "prediction": "score", "sensitive": "group", "reference": 0}
    roles["duplicates"] = "keep"  # Real rows are drawn with replacement.
    if not options.get("use_group"):
        role_columns = {*design.values(), "outcome", "score", "group"}
        options["features"] = [name for name in table.columns if name not in role_columns]
    return eh.remedy(
        table,
        **roles,
        limit=limit,
        adverse=setting_name in _ADVERSE_SETTINGS,
        **{"jobs": 1} | options,
    )


def replicate(
    setting_name: str, limit: Mapping[str, float], by_group: bool, n: int, seed: int
) -> list:
    """Return the trials of one search. One that finds no rule is declined, and does not pass."""
    result = search_rule(
        setting_name, draw_table(setting_name, n, seed), limit, use_group=by_group, seed=seed
    )
    if result.rule is None:
        return [Trial(Row("limit_broken", ()), 0)]
    # Thresholds are quick to apply, so their many runs can have a larger test set.
    people = load_population(setting_name, _TEST_ROWS * (6 if by_group else 1))
    decisions = result.rule.predict(people)
    is_violated = any(
        (compute_worst_gap(people, decisions, name, setting_name in _ADVERSE_SETTINGS) - bound)
        * (1 - 2 * (name == "impact_ratio"))
        > 0
        for name, bound in result.details["search"]["limits"].items()
    )
    trials = [
        Trial(
            replace(row, feature=None if row.group else "all"),
            _compute_true_ratio(people, decisions != (setting_name in _ADVERSE_SETTINGS), row)
            if row.metric == "impact_ratio"
            else _compute_true_value(people, decisions, row),
        )
        for row in result.rows
        if row.model == "remedy" and row.low is not None
    ]
    return [Trial(Row("limit_broken", (), estimate=float(is_violated)), 0), *trials]


def _compute_true_ratio(people: pl.DataFrame, benefits: np.ndarray, row: Row) -> float:
    rates = np.bincount(people["group"], _get_weights(people) * benefits)
    rates /= np.bincount(people["group"], _get_weights(people))
    return rates[int(row.group[0])] / rates.max()


def _compute_true_value(people: pl.DataFrame, decisions: np.ndarray, row: Row) -> float:
    name, _, form = row.metric.rpartition("_")
    if form in ("gap", "difference"):
        group_row = replace(row, metric=name)
        other_row = replace(group_row, group=row.reference) if form == "gap" else group_row
        other_decisions = decisions if form == "gap" else people["score"].to_numpy() >= 0.5
        return _compute_true_value(people, decisions, group_row) - _compute_true_value(
            people, other_decisions, other_row
        )
    outcome = people["outcome"].to_numpy()
    weights = {"tpr": outcome, "fpr": 1 - outcome}.get(row.metric, 1) * _get_weights(people)
    weights = weights * (people["group"].to_numpy() == int(row.group[0]) if row.group else 1)
    return np.average(decisions == (outcome if row.metric == "accuracy" else 1), weights=weights)


def run_checks(cells: pl.DataFrame) -> list[Check]:
    checks, runs = [], cells.filter(metric == "limit_broken")
    for part in (*LIMITS, "blind", "by_group", *_REAL_TABLES):
        if count_draws(subset := runs.filter(setting.str.contains(part))):
            rate = compute_pooled_mean(subset, pl.col("mean"))
            checks.append(
                check_proportion(
                    f"Limit broken on new people, at worst ({part})",
                    rate,
                    count_draws(subset),
                    at_most=0.05,
                )
            )
    return [select_worst(checks)] if checks else []


def _build_cells(
    setting_name: str, n: int, limits: Mapping[str, Mapping], held_aside: bool = False
) -> list[Cell]:
    return [
        Cell(
            f"{setting_name}_{name}_{suffix}",
            n,
            partial(replicate, setting_name, limit, by_group),
            replications,
            held_aside,
        )
        for name, limit in limits.items()
        for suffix, by_group, replications in (("blind", False, 5), ("by_group", True, 40))
    ]


def _select_limits(*names: str) -> dict[str, Mapping]:
    return {name: LIMITS[name] for name in names}


CELLS = [
    *_build_cells("two", 3_000, LIMITS),
    *_build_cells("three", 8_000, _select_limits("selection", "odds", "ratio")),
    *_build_cells("weak", 3_000, _select_limits("selection")),
    *_build_cells("tied", 3_000, _select_limits("selection", "odds")),
    *_build_cells("clustered", 6_000, _select_limits("selection")),
    *_build_cells("adult", 6_000, _select_limits("selection", "ratio")),
    *_build_cells("compas", 3_000, _select_limits("selection", "fpr", "odds")),
    *_build_cells("four", 10_000, _select_limits("selection", "ratio"), held_aside=True),
    *_build_cells("curved", 3_000, _select_limits("tpr", "odds"), held_aside=True),
    *_build_cells("weighted", 4_000, _select_limits("selection", "fpr"), held_aside=True),
    *_build_cells("credit", 12_000, {"selection": {"selection_rate_gap": 0.02}}, held_aside=True),
    *_build_cells("credit", 12_000, {"fpr": {"fpr_gap": 0.015}}, held_aside=True),
]

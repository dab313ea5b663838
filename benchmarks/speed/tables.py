"""Generated tables of any shape, which no default was tuned to."""

import numpy as np
import pandas as pd
import polars as pl
from scipy.special import expit

from evenhand import simulate
from evenhand.simulate._settings import Setting

# The counts of rows, titles, and stores crossed with the titles.
PAYROLLS = ((5_000, 900, 0), (50_000, 3_000, 0), (1_000_000, 20_000, 500))
_LEVELS = np.array([f"level {index}" for index in range(12)])


def make_table(
    row_count: int, feature_count: int, categorical: bool, seed: int = 0
) -> pl.DataFrame:
    """Return features, a `group`, an `outcome`, and a model's `score`."""
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((feature_count, row_count), dtype=np.float32)
    slopes = np.cos(np.arange(feature_count)) / np.sqrt(1 + np.arange(feature_count))
    group = rng.random(row_count) < expit(0.8 * x[0] - 0.5 * x[2] + 0.6 * (x[3] > 0.5) * x[1])
    score = expit(
        slopes @ x + np.sin(2 * x[1]) + 1.2 * (x[0] > 0) * (x[4] < 0.4) - 0.3 * group - 0.8
    )
    columns = {
        f"x{index + 1}": pl.Series(_LEVELS).gather((3 * values + 6).clip(0, 11).astype(int))
        if categorical
        else values.round(3)
        for index, values in enumerate(x)
    }
    roles = {"group": pl.Series(["a", "b"]).gather(1 * group), "score": score.round(4)}
    return pl.DataFrame(columns | roles | {"outcome": 1 * (rng.random(row_count) < score)})


def make_payroll(
    row_count: int, title_count: int, store_count: int = 0, seed: int = 0
) -> tuple[Setting, pl.DataFrame]:
    """Return the setting and a draw, in which group B has an adjusted gap of −6%."""
    setting = simulate.payroll(title_count, stores=store_count, percent=-6)
    return setting, setting.draw(row_count, seed)


def make_loans(row_count: int) -> pl.DataFrame:
    rng = np.random.default_rng(1)
    black = rng.random(row_count) < 0.2
    score, debt, value, income, amount = rng.normal(size=(5, row_count))
    product, county = rng.integers(4, size=row_count), rng.integers(300, size=row_count)
    score -= 0.5 * black
    risk = -2 - 1.2 * score + 1.5 * (debt > 1) + 0.5 * value - 0.3 * income + 0.3 * product
    columns = {
        "loan_id": np.arange(row_count),
        "race": np.where(black, "Black", "White"),
        "score": (700 + 50 * score).round(),
        "debt_ratio": (36 + 7 * debt).round(1),
        "loan_to_value": (80 + 8 * value).round(1),
        "income": (80 * np.exp(0.5 * income)).round(),
        "amount": (250 * np.exp(0.5 * amount)).round(),
        "product": np.array(["fixed", "adjustable", "insured", "jumbo"])[product],
        "county": county,
        "denied": rng.random(row_count) < expit(risk + 0.4 * black),
    }
    return pl.DataFrame(columns)


def make_applicants(
    row_count: int, requisition_count: int, ratio: float, seed: int = 0
) -> pl.DataFrame:
    """Women, and the last race, are hired at `ratio` times the others' rate in each requisition.
    `score` is the probability of hiring, and `interviewed` a stage that everyone hired passed."""
    rates = np.random.default_rng(0).uniform(0.02, 0.3, requisition_count)
    names = pl.Series([f"REQ-{index:05}" for index in range(requisition_count)])
    rng = np.random.default_rng([1, seed])
    requisition, uniform = rng.integers(requisition_count, size=row_count), rng.random(row_count)
    female = 1 * (rng.random(row_count) < 0.6 - rates[requisition])
    race = rng.choice(5, row_count, p=[0.5, 0.2, 0.1, 0.05, 0.15])
    probability = rates[requisition] * ratio ** (female + (race == 4))
    columns = {
        "requisition": names.gather(requisition),
        "sex": pl.Series(["Male", "Female"]).gather(female),
        "race": pl.Series(["Ash", "Birch", "Cedar", "Elm", "Fir"]).gather(race),
        "applied": np.datetime64("2024-01-01") + rng.integers(730, size=row_count).astype("m8[D]"),
        "score": probability.round(4),
        "interviewed": uniform < 2 * probability,
        "hired": uniform < probability,
    }
    return pl.DataFrame(columns)


def to_arrays(table: pd.DataFrame, roles: dict) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the features, with categories as codes, the outcome and the group."""
    features = table.drop(columns=[roles["outcome"], roles["sensitive"]])
    text = features.select_dtypes(exclude="number")
    features = features.assign(**{name: pd.factorize(text[name], sort=True)[0] for name in text})
    outcome = (table[roles["outcome"]] == roles["positive"]).to_numpy(int)
    return features.to_numpy(float), outcome, pd.factorize(table[roles["sensitive"]])[0]

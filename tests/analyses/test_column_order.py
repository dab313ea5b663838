"""The same table gives the same numbers in any column order."""

import numpy as np
import polars as pl
import pytest
from scipy.special import expit

import evenhand as eh

ROLES = {"sensitive": "sex", "reference": "M", "jobs": 1}


def draw_staff(row_count=700):
    rng = np.random.default_rng(0)
    tenure, rating = rng.uniform(0, 25, row_count).round(), rng.normal(size=row_count)
    job, site = rng.integers(12, size=row_count), rng.integers(3, size=row_count)
    signal = np.sin(tenure / 4) + (rating > 0.4) * (job < 5) + site / 3
    is_woman = rng.random(row_count) < expit(0.5 - signal)
    log_pay = 10.5 + 0.1 * signal - is_woman * (0.03 + 0.15 * (job < 5) * (rating > 0))
    return pl.DataFrame(
        {
            "sex": np.where(is_woman, "F", "M"),
            "tenure": tenure,
            "job": np.char.add("job ", job.astype(str)),
            "rating": rating.round(2),
            "site": np.array(list("abc"))[site],
            "pay": np.exp(log_pay + rng.normal(0, 0.05, row_count)).round(),
            "promoted": 1 * (rng.random(row_count) < expit(2 * signal - 1 - is_woman)),
            "score": expit(signal - 0.5).round(3),
        }
    )


def list_features(table):
    return [name for name in table.columns if name in ("tenure", "job", "rating", "site")]


def index_rows(result):
    return {(row.metric, row.group, row.stratum, row.feature): row for row in result.rows}


@pytest.mark.parametrize(
    "options",
    [
        {"outcome": "pay", "exclude": ["promoted", "score"], "by": "site"},
        {"outcome": "pay", "exclude": ["promoted", "score"], "explain": True},
        {"outcome": "promoted", "exclude": ["pay", "score"]},
    ],
)
def test_audit_ignores_column_order(options):
    table = draw_staff()
    first, second = (eh.audit(t, **ROLES, **options) for t in (table, table[:, ::-1]))
    assert index_rows(first) == index_rows(second)
    players = [row.feature for row in second.rows if row.feature and row.metric == "adjusted_gap"]
    assert players[:4] == ["site", "rating", "job", "tenure"] * ("explain" in options)


def test_raises_ignore_column_order():
    table, limit = draw_staff().drop("promoted", "score"), {"adjusted_gap_percent": 1}
    first, second = (
        eh.remedy(t, outcome="pay", features=list_features(t), limit=limit, **ROLES).people
        for t in (table, table[:, ::-1])
    )
    assert first["raise"].sum() > 0
    assert first.equals(second)


def test_refitted_rule_ignores_column_order():
    table = draw_staff(4_000).drop("pay")
    options = {"outcome": "promoted", "prediction": "score", "limit": {"selection_rate_gap": 0.25}}
    first, second = (
        eh.remedy(t, features=list_features(t), **options, **ROLES).people
        for t in (table, table[:, ::-1])
    )
    assert first["changed"].any()
    assert first.equals(second)


def test_salaries_ignore_column_order(real_data):
    table = pl.read_csv(real_data / "salaries.csv")
    first, second = (
        eh.audit(t, outcome="salary", sensitive="sex") for t in (table, table[:, ::-1])
    )
    assert index_rows(first) == index_rows(second)

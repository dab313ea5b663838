"""On any table, an audit gives valid rows or an InputError, and never a warning."""

import math
import re

import numpy as np
import polars as pl
from hypothesis import given
from hypothesis import strategies as st

import evenhand as eh
from evenhand.details import About

FEATURES = {
    "normal": lambda rng, n: rng.normal(size=n),
    "heavy": lambda rng, n: rng.standard_cauchy(n) ** 3,
    "huge": lambda rng, n: 1e15 + rng.integers(100, size=n),
    "tiny": lambda rng, n: 1e-30 * rng.normal(size=n),
    "spike": lambda rng, n: 5e4 * (rng.random(n) < 0.03),
    "mostly missing": lambda rng, n: np.where(rng.random(n) < 0.9, np.nan, rng.random(n)),
    "levels": lambda rng, n: [f"v{k}" for k in rng.zipf(1.5, n)],
    "flag": lambda rng, n: rng.random(n) < 0.1,
    "date": lambda rng, n: np.datetime64("2020-01-01") + rng.integers(900, size=n).astype("m8[D]"),
}
OUTCOMES = {
    "even": lambda rng, group: rng.integers(2, size=len(group)),
    "rare": lambda rng, group: 1 * (rng.random(len(group)) < 0.03),
    "by group": lambda rng, group: 1 * (group == 0),
    "amount": lambda rng, group: np.exp(3 * rng.normal(size=len(group))),
    "classes": lambda rng, group: rng.choice(list("abc"), len(group), p=[0.8, 0.17, 0.03]),
}
DESIGNS = ({}, {"weights": "weight"}, {"counts": "weight"}, {"cluster": "weight"}, {"split": 0.6})
# The only causes for which such a table may be rejected.
EXPECTED_ERRORS = re.compile(
    "is constant|one group only|Which counts as 1|explain needs features|too few for . folds"
)
SECTIONS = ("learners", "overlap", "threshold_curves", "attribution", "regression", "robustness")
# Only the fields that identify an entry may be null. A result stores NaN and infinity as null.
NULLABLE_FIELDS = set(About.__annotations__)


def find_non_finite_fields(value, name=None):
    """Return the names of the fields, at any depth of `value`, that are null or not finite."""
    if isinstance(value, dict):
        return set().union(*map(find_non_finite_fields, value.values(), value))
    if isinstance(value, list):
        return set().union(*(find_non_finite_fields(item, name) for item in value))
    is_non_finite = value is None or (isinstance(value, float) and not math.isfinite(value))
    return {name} if is_non_finite else set()


@given(
    st.sampled_from([20, 25, 40, 120, 400]),
    st.lists(st.sampled_from(list(FEATURES)), min_size=1, max_size=3, unique=True),
    st.sampled_from(list(OUTCOMES)),
    st.sampled_from([(0.5, 0.5), (0.9, 0.1), (0.6, 0.3, 0.08, 0.02)]),
    st.sampled_from(DESIGNS),
    st.booleans(),
    st.integers(0, 1_000),
)
def test_small_table_gives_finite_results_or_input_error(
    row_count, features, outcome, proportions, design, explain, seed
):
    rng = np.random.default_rng(seed)
    group = rng.choice(len(proportions), row_count, p=proportions)
    columns = {name: FEATURES[name](rng, row_count) for name in features}
    columns |= {
        "g": group,
        "y": OUTCOMES[outcome](rng, group),
        "weight": rng.integers(8, size=row_count),
    }
    table, options = pl.DataFrame(columns), {"explain": explain, "jobs": 1} | design
    try:
        result = eh.audit(table, outcome="y", sensitive="g", features=features, **options)
    except eh.InputError as error:
        assert EXPECTED_ERRORS.search(str(error)), error
        return
    for row in result.rows:
        if row.estimate is None:
            assert row.note.startswith("not estimable"), row
        elif row.low is None:
            is_remainder = row.feature == "(missed by the lighter fits)"
            assert is_remainder or (row.metric.startswith(("rate", "raw_gap")) and row.note), row
        else:
            numbers = [row.se, row.low, row.high, row.simultaneous_low, row.simultaneous_high]
            assert not find_non_finite_fields(numbers), row
            assert row.low - 1e-9 <= row.estimate <= row.high + 1e-9, row
    sections = [result.details.get(name, []) for name in SECTIONS]
    assert not find_non_finite_fields(sections) - NULLABLE_FIELDS

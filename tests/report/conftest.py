"""One result of every kind, built once and only when a test requests it."""

from functools import cache

import numpy as np
import polars as pl
import pytest

import evenhand as eh

MARKUP_LABELS = ["<script>alert(1)</script>", "[red]", "$x^$", "=1+1", "{{7*7}}", "a\x1b[31mb"]
LONG_LABELS = [
    f"{kind} staff of the {region} regional office, on {term} contracts"
    for kind in ("Administrative", "Technical", "Customer-facing")
    for region in ("North-Western", "Southern", "Metropolitan", "Coastal", "Highland")
    for term in ("permanent", "fixed-term")
]


def draw_applicants(row_count, labels=("north", "south", "east")):
    """Applicants with a second attribute, a model's score, pay and a grade."""
    rng = np.random.default_rng(0)
    table = eh.simulate.HIRING.draw(row_count, seed=0).select(
        "sex", "years_experience", "referred", "hired"
    )
    merit = np.log1p(table["years_experience"].to_numpy()) + (table["referred"] == "yes").to_numpy()
    noisy_merit = merit + rng.normal(0, 0.4, row_count)
    return table.with_columns(
        region=pl.Series(labels).gather(rng.integers(len(labels), size=row_count)),
        score=1 / (1 + np.exp(2.2 - noisy_merit)),
        pay=(30_000 + 9_000 * noisy_merit - 2_000 * (table["sex"] == "Female").to_numpy()).round(),
        grade=pl.Series(["A", "B", "C"]).gather(np.digitize(noisy_merit, [1.7, 2.4])),
    )


FEATURES = {"features": ["years_experience", "referred"], "folds": 2, "jobs": 1}
TWO_ATTRIBUTES = {"sensitive": ["sex", "region"]}


def audit_markup_labels():
    names = {"region": "<b>$y^$", "hired": "=hired[/]", "referred": "<img src=x>"}
    table = draw_applicants(900, MARKUP_LABELS).rename(names)
    return eh.audit(
        table,
        outcome="=hired[/]",
        sensitive="<b>$y^$",
        explain=True,
        **FEATURES | {"features": ["years_experience", "<img src=x>"]},
    )


def audit_tiny_table():
    table = draw_applicants(14, ["north"] * 6 + ["south"])
    return eh.audit(table, outcome="hired", prediction="score", **TWO_ATTRIBUTES, **FEATURES)


FACTORIES = {
    "outcome": lambda: eh.audit(
        draw_applicants(1500), outcome="hired", sensitive="sex", **FEATURES
    ),
    "intersections": lambda: eh.audit(
        draw_applicants(1500), outcome="hired", **TWO_ATTRIBUTES, **FEATURES
    ),
    "explained": lambda: eh.audit(
        draw_applicants(1500), outcome="hired", sensitive="sex", explain=True, **FEATURES
    ),
    "pay": lambda: eh.audit(draw_applicants(600), outcome="pay", sensitive="sex", **FEATURES),
    "classes": lambda: eh.audit(draw_applicants(600), outcome="grade", sensitive="sex", **FEATURES),
    "one metric": lambda: eh.audit(
        draw_applicants(600), outcome="hired", sensitive="sex", metrics="cmi", **FEATURES
    ),
    "rates only": lambda: eh.audit(
        draw_applicants(600), outcome="hired", metrics="rate", **TWO_ATTRIBUTES
    ),
    "model": lambda: eh.audit(
        draw_applicants(1500).select("sex", "region", "hired", "score"),
        outcome="hired",
        prediction="score",
        gate={"selection_rate_gap": 0.02},
        **TWO_ATTRIBUTES,
    ),
    "regression": lambda: eh.audit(
        draw_applicants(600).select("sex", "pay", guess=pl.col("score") * 90_000),
        outcome="pay",
        prediction="guess",
        sensitive="sex",
    ),
    "impact": lambda: eh.impact(
        draw_applicants(1500), decision="hired", gate={"impact_ratio": 0.8}, **TWO_ATTRIBUTES
    ),
    "scores": lambda: eh.impact(draw_applicants(600), score="score", sensitive="region"),
    "sensitivity": lambda: eh.sensitivity(
        draw_applicants(400), target="score", sensitive="sex", features=FEATURES["features"], jobs=1
    ),
    "thirty groups": lambda: eh.audit(
        draw_applicants(3000, LONG_LABELS), outcome="hired", sensitive="region", **FEATURES
    ),
    "thirty by two": lambda: eh.impact(
        draw_applicants(3000, LONG_LABELS), decision="hired", **TWO_ATTRIBUTES
    ),
    "markup labels": audit_markup_labels,
    "markup impact": lambda: eh.impact(
        draw_applicants(900, MARKUP_LABELS), decision="hired", **TWO_ATTRIBUTES
    ),
    "tiny": audit_tiny_table,
}


@pytest.fixture(scope="session")
def get_result():
    return cache(lambda kind: FACTORIES[kind]())


@pytest.fixture(params=FACTORIES)
def result(request, get_result):
    return get_result(request.param)


@pytest.fixture(params=["markup labels", "markup impact"])
def markup_case(request, get_result):
    """A result whose labels look like markup, and those of them that print as they are."""
    return get_result(request.param), MARKUP_LABELS[:-1]

"""The search for segments: what it reports with one gap everywhere, and with a planted segment."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import polars as pl
from scipy.special import expit

import evenhand as eh
from benchmarks.coverage.cells import Cell, Trial
from benchmarks.coverage.checks import Check, check_proportion, metric, select_worst
from benchmarks.coverage.placebo import load_placebo
from evenhand._results.document import Row
from evenhand.simulate import payroll

Draw = Callable[[int, int], tuple[pl.DataFrame, dict]]
_GAP, _LOG_SCALE, _MODEL_GAP = 0.7, 0.2, 0.3
# Each holds 15% of the rows.
_PLANTED = {
    "one condition": "team = 'e'",
    "two conditions": "x > 0 and team in ('a')",
    "three conditions": "x > 0 and z < 0.25 and site = 'north'",
    "small titles": "x > 0 and team in ('a')",
    "clusters": "x > 0 and team in ('a')",
    "in per cent": "team = 'e'",
    "model": "x > 0 and team in ('a')",
}


def draw_synthetic(kind: str, n: int, seed: int) -> tuple[pl.DataFrame, dict]:
    """Return a table and its options. "effect" is each row's true gap in a planted segment."""
    rng = np.random.default_rng(seed)
    person = np.arange(n) // (4 if "clusters" in kind else 1)

    def draw_normal() -> np.ndarray:
        return rng.normal(size=n)[person]

    x, z, title = draw_normal(), draw_normal(), rng.integers(n // 5, size=n)[person]
    team = rng.choice(list("abcde"), n, p=[0.3, 0.25, 0.2, 0.1, 0.15])[person]
    site = rng.choice(["north", "south"], n)[person]
    frame = pl.DataFrame({"x": x, "z": z, "team": team, "site": site, "other": draw_normal()})
    mean = x + 0.5 * z**2 + (team == "b")
    if kind == "small titles":
        frame = frame.with_columns(title=pl.Series(title).cast(pl.String) + "t")
        mean += rng.normal(size=n)[title]
    is_b = rng.random(n)[person] < expit(0.6 * x - (3 if "rare" in kind else 0))
    noise, options = 0.8 * draw_normal() + 0.6 * rng.normal(size=n), {}
    effect = -_GAP * frame.sql(f"select {_PLANTED.get(kind, 'x > 99')} from self").to_numpy()[:, 0]
    outcomes = {
        "one amount": 60 * np.exp(0.15 * mean + 0.03 * noise) - 6 * is_b,
        "one percentage": np.exp(0.4 * (mean + noise) - 0.3 * is_b),
        "in per cent": np.exp(_LOG_SCALE * (mean + noise + is_b * effect)),
        "heavy tails, rare group": mean + np.exp(1.5 * noise) - is_b,
        "one odds ratio": 1 * (rng.random(n) < expit(mean - 2 - is_b)),
        "rare yeses, rare group": 1 * (rng.random(n) < expit(mean - 4)),
    }
    outcome = outcomes.get(kind, mean + noise + is_b * (effect if effect.any() else -0.5))
    frame = frame.with_columns(outcome=outcome, group=np.where(is_b, "B", "A"), effect=effect)
    if "clusters" in kind:
        frame, options = frame.with_columns(person=person), {"cluster": "person"}
    if kind == "weights":
        frame, options = frame.with_columns(weight=np.exp(draw_normal())), {"weights": "weight"}
    if kind.startswith("model"):
        repaid, uniform, other = rng.random(n) < expit(mean - 1), rng.random(n), draw_normal() > 0
        model_effect = np.sign(effect) * _MODEL_GAP
        probability = (
            0.35 + 0.5 * expit(mean) + model_effect * other
            if effect.any()
            else expit(mean - 1 - other)
        )
        frame = frame.with_columns(
            outcome=1 * repaid,
            decision=1 * (uniform < probability),
            group=np.where(other, "B", "A"),
            effect=model_effect,
        )
        options = {"prediction": "decision", "discover": True}
        options["metrics"] = "selection_rate_gap" if effect.any() else "model"
    return frame, {"outcome": "outcome", "sensitive": "group", "exclude": "effect"} | options


def _draw_payroll(settings: dict, n: int, seed: int) -> tuple[pl.DataFrame, dict]:
    distribution = payroll(n // 5, percent=-6, **settings)
    return distribution.draw(n, seed), distribution.options


def _draw_placebo(name: str, n: int, seed: int) -> tuple[pl.DataFrame, dict]:
    distribution = load_placebo(name, "forest")
    return replace(distribution, reduction=0.25 if distribution.is_binary else 0.06).draw(
        n, seed
    ), distribution.options


def replicate(draw: Draw, n: int, seed: int) -> list[Trial]:
    frame, options = draw(n, seed)
    options = {"metrics": "adjusted_gap", "reference": "A"} | options
    segments = eh.audit(frame, **options, jobs=1).details["segments"]

    def make_event_trial(name: str, has_occurred: bool, label: str = "group") -> Trial:
        return Trial(Row(name, (label,), estimate=float(has_occurred)), 0.0)

    if "effect" not in frame.columns or not (planted := frame["effect"].to_numpy() != 0).any():
        return [make_event_trial("segment reported", bool(segments))]
    if not segments:
        return [make_event_trial("found first", False)]
    first = segments[0]
    in_segment, *others = (
        frame.sql(f"select {s['rule']} from self").to_numpy()[:, 0] for s in segments
    )
    # A model's groups are drawn evenly.
    propensity = expit(0.6 * frame["x"].to_numpy() * ("prediction" not in options))
    trials = [
        make_event_trial(
            "found first", (in_segment & planted).sum() >= 2 / 3 * (in_segment | planted).sum()
        )
    ]
    for name, rows, gap, percent in (
        ("segment", in_segment, first, first["percent"]),
        ("rest", ~np.any([in_segment, *others], axis=0), first["rest"], first["rest_percent"]),
    ):
        truth = np.average(frame["effect"], weights=rows * propensity * (1 - propensity))
        if percent:
            gap, truth = percent, 100 * np.expm1(_LOG_SCALE * truth)
        trials.append(make_event_trial("covered", gap["low"] <= truth <= gap["high"], name))
    return trials


def run_checks(cells: pl.DataFrame) -> list[Check]:
    bounds_by_metric = {
        "segment reported": {"at_most": 0.05},
        "found first": {"at_least": 0.9},
        "covered": {"at_least": 0.95},
    }
    checks_by_metric = [
        [
            check_proportion(
                f"{name.capitalize()}, at worst ({cell['setting']})",
                cell["mean"],
                cell["replications"],
                **bounds,
            )
            for cell in cells.filter(metric == name).iter_rows(named=True)
        ]
        for name, bounds in bounds_by_metric.items()
    ]
    return [select_worst(checks) for checks in checks_by_metric if checks]


_NULLS = ("one amount", "one percentage", "heavy tails, rare group", "one odds ratio")
_NULLS += ("rare yeses, rare group", "one gap in clusters", "weights", "model, one odds ratio")
_DRAWS: dict[str, tuple[Draw, int]] = {
    **{kind: (partial(draw_synthetic, kind), 5_000) for kind in (*_PLANTED, *_NULLS)},
    # The bound on power is for 5,000 independent people.
    "clusters": (partial(draw_synthetic, "clusters"), 20_000),
    "titles": (partial(_draw_payroll, {}), 1_500),
    "four groups": (partial(_draw_payroll, {"groups": 4}), 1_500),
    "curved": (partial(_draw_payroll, {"shape": "curved"}), 1_500),
    **{
        name: (partial(_draw_placebo, name), 5_000)
        for name in ("adult", "county_payroll", "gss_wages")
    },
    **{name: (partial(_draw_placebo, name), 2_000) for name in ("law_school", "credit_default")},
}
_HELD_ASIDE = ("one condition", "clusters", "weights", "curved", "four groups")
_HELD_ASIDE += ("law_school", "credit_default")
CELLS = [
    Cell(name, n, partial(replicate, draw), 60, held_aside=name in _HELD_ASIDE)
    for name, (draw, n) in _DRAWS.items()
]

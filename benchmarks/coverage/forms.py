"""Every form of interval in a result: by stratum, as a change, between models, in per cent.

There is no list of metrics. Each row that has an interval is evaluated, and one with no known truth
is an error. To keep the summary short, only the last group, stratum and model are evaluated.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache, partial

import numpy as np
import polars as pl
from scipy.special import expit, ndtr, ndtri, softmax

import evenhand as eh
from benchmarks.coverage.cells import Cell, Trial
from benchmarks.coverage.checks import (
    Check,
    check_proportion,
    compute_pooled_mean,
    count_draws,
    coverage,
    select_worst,
)
from benchmarks.coverage.population import BASELINE, MODELS, STAGES, Population, filter_rows
from evenhand._results.document import Row, parse_subject

_POPULATION_SIZE = 600_000
_LABELS = pl.DataFrame({"group": list("ABCD"), "sex": list("MFMF"), "age": list("yyoo")})
_CLASSES = np.array(["low", "middle", "high"])
_FEATURES = ["x", "z", "title", "unit"]
_ROWS_PER_PERSON, _PROXY_STRENGTH = 3, 1.8
_NOISE, _MAX_RAISE = 0.15, 0.2


@dataclass(frozen=True)
class Distribution:
    """The `outcome` is "binary", "classes", "amount" or "log", and its gap differs by `unit`.

    The `design` is "simple", "weights", "cluster" (people who are in both units) or "counts". Four
    groups are two sexes by two ages. With `has_latent_group`, only probabilities are given.
    """

    outcome: str = "binary"
    groups: int = 2
    design: str = "simple"
    has_latent_group: bool = False
    titles: int = 8

    def draw_population(self, n: int, rng: np.random.Generator) -> Population:
        person = np.arange(n) // (_ROWS_PER_PERSON if self.design == "cluster" else 1)

        def draw_normal() -> np.ndarray:
            return 0.7 * rng.normal(size=n)[person] + 0.51**0.5 * rng.normal(size=n)

        def draw_category(propensities: np.ndarray, uniform: np.ndarray) -> np.ndarray:
            return (uniform > propensities.cumsum(axis=0)[:-1]).sum(axis=0)

        effects, group_effects = np.random.default_rng(0).normal(size=(2, self.titles))
        unit, title = rng.integers(2, size=n), rng.integers(self.titles, size=n)[person]
        x, z = rng.normal(size=(2, n))[:, person]
        if self.design == "counts":
            x, z = x.round(), np.sign(z)
        group_effect = (
            0.4 * (group_effects - effects)[title]
            - 0.5 * x
            + 0.4 * unit * (self.design != "cluster")
        )
        group_position = np.linspace(0, 1, self.groups)[:, None]
        propensities = softmax(group_position * (group_effect - 0.6), axis=0)
        group, rows = draw_category(propensities, rng.random(n)[person]), np.arange(n)
        signal = 0.5 * effects[title] + 0.8 * x + 0.4 * z + 0.15 * (x**2 - 1) + 0.3 * unit
        predictor, noise = signal - group_position * (0.3 + 0.4 * unit), draw_normal()
        errors = np.array([draw_normal(), draw_normal()]) * (self.design != "counts")
        predictions = np.array(
            [0.9 * signal + 0.5 * errors[0], 1.2 * signal + 0.3 * errors[1] - 0.2]
        )
        predictions[1] += 0.3 * group_position[group, 0] * unit
        if self.outcome == "binary":
            means = {None: expit(predictor)}
            outcome, predictions = ndtr(noise) < means[None][group, rows], expit(predictions)
        elif self.outcome == "classes":
            class_probabilities = softmax(
                [-predictor, 0 * predictor + 0.3 + 0.8 * z, predictor], axis=0
            )
            means = dict(zip(_CLASSES.tolist(), class_probabilities, strict=True))
            outcome = _CLASSES[draw_category(class_probabilities[:, group, rows], ndtr(noise))]
            predictions = _CLASSES[np.digitize(predictions, [-0.5, 0.5])]
        elif self.outcome == "log":
            means = {None: 10.8 + 0.25 * predictor}
            outcome = means[None][group, rows] + _NOISE * noise
            predictions = 10.8 + 0.25 * predictions
        else:
            means = {None: 50_000 * np.exp(0.25 * predictor)}
            outcome = means[None][group, rows] * np.exp(_NOISE * noise - _NOISE**2 / 2)
            predictions = 50_000 * np.exp(0.25 * predictions)
        screened = signal + draw_normal() > 0.6 * group_position[group, 0] - 0.5
        columns = {"x": x, "z": z, "title": title, "unit": unit, "person": person, "weight": 1.0}
        columns |= {
            "outcome": outcome,
            **dict(zip(MODELS, predictions, strict=True)),
            "noise": noise,
        }
        columns |= dict(
            zip(STAGES, (screened, screened & (noise < 0.3 - 0.3 * group)), strict=True)
        )
        columns["bonus"] = (
            2_000 * np.exp(0.3 * signal + 0.6 * draw_normal()) * (draw_normal() > -0.5)
        )
        table = pl.DataFrame(columns).with_columns(
            pl.col("unit").cast(pl.String), title=pl.format("title {}", "title")
        )
        labels = _LABELS[: self.groups]
        return Population(
            table.hstack(labels[group]), labels, propensities, means, self.outcome == "log"
        )

    def draw(self, n: int, seed: int) -> pl.DataFrame:
        rng = np.random.default_rng([seed, 1])
        table = self.draw_population(4 * n if self.design == "weights" else n, rng).people
        if self.design == "weights":
            inclusion = 0.2 + 0.8 * expit((table["x"] - table["noise"]).to_numpy())
            is_sampled = rng.random(len(table)) < inclusion
            table = table.with_columns(weight=1 / inclusion).filter(is_sampled).head(n)
        if self.has_latent_group:
            labels = _LABELS["group"][: self.groups].to_numpy()
            proxies = rng.normal(size=(table["person"].max() + 1, self.groups))[table["person"]]
            proxies += _PROXY_STRENGTH * (table["group"].to_numpy()[:, None] == labels)
            propensities = softmax(
                _PROXY_STRENGTH * proxies + np.log(_compute_group_proportions(self)), axis=1
            )
            table = table.hstack(pl.DataFrame(propensities, [f"p_{label}" for label in labels]))
        return table

    def prepare_input(self, table: pl.DataFrame, *columns: str) -> tuple[pl.DataFrame, dict]:
        """Return the observable part of `table`, and the options that describe its design."""
        sensitive = ["sex", "age"] if self.groups == 4 else ["group"]
        options = {"sensitive": sensitive, "jobs": 1}
        options |= {"weights": {"weights": "weight"}, "cluster": {"cluster": "person"}}.get(
            self.design, {}
        )
        if self.design == "counts":
            counted = table.group_by(*sensitive, *columns, maintain_order=True).len("people")
            return counted, options | {"counts": "people"}
        if self.has_latent_group:
            membership = {name[2:]: name for name in table.columns if name.startswith("p_")}
            return table.drop("group"), options | {"membership": membership}
        return table, options


@lru_cache(1)
def build_population(distribution: Distribution) -> Population:
    return distribution.draw_population(_POPULATION_SIZE, np.random.default_rng(0))


@lru_cache(1)
def _compute_group_proportions(distribution: Distribution) -> np.ndarray:
    return build_population(distribution).propensities.mean(axis=1)


def _select_rows(distribution: Distribution, result: eh.Result) -> Iterator[Row]:
    """Yield the rows to evaluate, labelled by group and stratum, including declined ones."""
    last = _LABELS.row(distribution.groups - 1, named=True)
    for row in result.rows:
        is_last = row.group is None or row.group == tuple(last[name] for name in row.attribute)
        has_interval = row.low is not None or row.estimate is None
        if is_last and has_interval and row.stratum != BASELINE and row.model != MODELS[0]:
            labels = *(row.group or row.attribute), row.outcome_class, row.stage
            labels += ("in a stratum" if row.stratum else None,)
            yield replace(row, feature=", ".join(filter(None, labels)) or "all")


_STRATA = {"by": "unit", "baseline": BASELINE[0]}
_REFERENCES = {2: "A", 3: "A", 4: {"sex": "M", "age": "y"}}


def replicate_outcomes(distribution: Distribution, options: dict, n: int, seed: int) -> list[Trial]:
    """Return the trials of an audit of outcomes, with `parity` at two more thresholds."""
    table, design = distribution.prepare_input(distribution.draw(n, seed), "outcome", *_FEATURES)
    outcome_name = "log_pay" if distribution.outcome == "log" else "outcome"
    truth = build_population(distribution)
    roles = {
        "outcome": outcome_name,
        "features": _FEATURES,
        "reference": _REFERENCES[distribution.groups],
    }
    options = roles | design | _STRATA | options
    result = eh.audit(table.rename({"outcome": outcome_name}), **options, discover=False, seed=seed)
    trials = [Trial(row, truth.compute_value(row)) for row in _select_rows(distribution, result)]
    curves = result.details.get("threshold_curves", [])
    points = [
        replace(parse_subject(curve), metric=f"parity at {point.pop('threshold')}", **point)
        for curve in curves
        for point in curve["points"]
        if point["threshold"] in (0.2, 0.7)
    ]
    for row in _select_rows(distribution, replace(result, rows=points)):
        threshold = float(row.metric.split()[-1])
        gaps = truth.compute_gaps(row.attribute, row.reference, None, row.outcome_class, threshold)
        trials.append(Trial(row, gaps["parity", " & ".join(row.group)]))
    return trials


def replicate_models(distribution: Distribution, options: dict, n: int, seed: int) -> list[Trial]:
    """Return the trials of an audit of models, with the first, middle and last calibration bin."""
    sample, truth = distribution.draw(n, seed), build_population(distribution)
    table, design = distribution.prepare_input(sample, "outcome", "unit", *MODELS)
    roles = {
        "outcome": "outcome",
        "prediction": list(MODELS),
        "reference": _REFERENCES[distribution.groups],
    }
    result = eh.audit(table, **roles | design | _STRATA | {"metrics": "model"} | options)
    trials = [Trial(row, truth.compute_value(row)) for row in _select_rows(distribution, result)]
    trials += _evaluate_extremes(result, truth) if distribution.groups > 2 else []
    for curve in result.details.get("calibration_curves", [])[-1:]:
        curve_row, bins = parse_subject(curve), curve["bins"]
        scores = filter_rows(sample, curve_row, curve_row.group)[curve_row.model].sort()
        ends = np.cumsum([0] + [entry["n"] for entry in bins]).tolist()
        for name, index in {"first": 0, "middle": len(bins) // 2, "last": len(bins) - 1}.items():
            estimates = {"estimate": bins[index]["observed"]} | {
                k: bins[index][k] for k in ("low", "high")
            }
            rate = truth.compute_bin_rate(
                curve_row, scores[ends[index]], scores[ends[index + 1] - 1]
            )
            trials.append(Trial(Row("calibration bin", (name,), **estimates), rate))
    return trials


def _evaluate_extremes(result: eh.Result, truth: Population) -> Iterator[Trial]:
    """Yield trials of the largest gap and the worst-off group's, whose groups the sample selects.

    The error rate is controlled over all audits, so naming no group counts as covered.
    """
    for largest, worst_off in zip(
        *map(result.details.get, ("largest_gap", "worst_off")), strict=True
    ):
        name, attribute = largest["metric"], tuple(largest["attribute"])
        if largest["model"] != MODELS[1] or not name.endswith("_gap"):
            continue
        rate_row = Row(name.removesuffix("_gap"), attribute, model=MODELS[1])
        groups = truth.labels.select(attribute).rows()
        rates = {group: truth.compute_value(replace(rate_row, group=group)) for group in groups}
        pair = [rates[tuple(worst_off[key] or groups[0])] for key in ("group", "compared_with")]
        for kind, entry, true_value in (
            ("largest gap", largest, np.ptp(list(rates.values()))),
            ("worst off", worst_off, pair[0] - pair[1]),
        ):
            estimates = {key: entry[key] or 0.0 for key in ("estimate", "low", "high")}
            yield Trial(Row(kind, (name,), **estimates), true_value)


def replicate_impact(distribution: Distribution, options: dict, n: int, seed: int) -> list[Trial]:
    sample = distribution.draw(n, seed)
    table, design = distribution.prepare_input(sample, "unit", MODELS[0], *STAGES)
    if "applicants" in options:
        cells = table.group_by("group", "unit", maintain_order=True)
        table = cells.agg(pl.sum(*STAGES), applied=pl.len())
    result = eh.impact(table, **{"adverse": False} | design | _STRATA | options)
    median, truth = result.details["impact"]["median"], build_population(distribution)
    rows = (
        row for row in _select_rows(distribution, result) if row.metric != "standard_deviations"
    )
    return [
        Trial(row, np.nan if row.estimate is None else truth.compute_impact(row, sample, median))
        for row in rows
    ]


def replicate_pay(distribution: Distribution, options: dict, n: int, seed: int) -> list[Trial]:
    """Return the trials of `pay`, except the quartiles, which the suite `pay` evaluates."""
    table, design = distribution.prepare_input(distribution.draw(n, seed))
    roles = {"pay": "outcome", "bonus": "bonus", "features": _FEATURES, "reference": "A"}
    rows = _select_rows(distribution, eh.pay(table, **roles | design | _STRATA | options))
    return [
        Trial(row, build_population(distribution).compute_value(row))
        for row in rows
        if not row.outcome_class
    ]


def replicate_raises(distribution: Distribution, options: dict, n: int, seed: int) -> list[Trial]:
    """Return the trials of raising each group in each unit to a fraction of expected pay.

    The true gap is the mean gap under those floors, as the same people's pay is redrawn.
    """
    sample = distribution.draw_population(n, np.random.default_rng([seed, 1]))
    table, design = distribution.prepare_input(sample.people)
    roles = {"outcome": "outcome", "features": _FEATURES, "reference": "A", "by": "unit"}
    result = eh.remedy(table, **roles | design | options, max_raise=100 * _MAX_RAISE)
    plan = result.people.sort("row").select("expected", "new_pay", "raise").hstack(table)
    floor_ratio = (pl.col("new_pay") / pl.col("expected") * (pl.col("raise") > 0)).max()
    floors = plan.select(pl.col("expected") * floor_ratio.over("group", "unit")).to_numpy()
    is_b, quantiles = (table["group"] == "B").to_numpy(), ndtri((np.arange(200) + 0.5) / 200)
    means = np.where(is_b, *sample.means[None][::-1])
    before = np.outer(means, np.exp(_NOISE * quantiles - _NOISE**2 / 2))
    after, trials = floors.clip(before, before * (1 + _MAX_RAISE)), []
    for row in (
        row for row in _select_rows(distribution, result) if row.metric.startswith("remedied")
    ):
        gap = build_population(distribution).compute_value(
            replace(row, metric=row.metric.replace("remedied", "adjusted"))
        )
        in_stratum = (table["unit"] == row.stratum[0]).to_numpy() if row.stratum else True
        in_percent = row.metric.endswith("_percent")
        change = (np.log(after / before) if in_percent else after - before).mean(axis=1)
        gap_change = np.average(change, weights=in_stratum * is_b * sample.propensities[0])
        gap_change -= np.average(change, weights=in_stratum * ~is_b * sample.propensities[1])
        trials.append(
            Trial(row, (100 + gap) * np.exp(gap_change) - 100 if in_percent else gap + gap_change)
        )
    return trials


def run_checks(cells: pl.DataFrame) -> list[Check]:
    checks = [
        check_proportion(
            f"Mean coverage, at worst (`{name}`)",
            compute_pooled_mean(metric_cells, coverage),
            count_draws(metric_cells),
            at_least=0.93,
        )
        for (name,), metric_cells in cells.filter(coverage.is_not_null()).group_by(
            "metric", maintain_order=True
        )
    ]
    return [select_worst(checks)]


_AMOUNT = Distribution("amount")
_FUNNEL, _SCORE = {"decision": list(STAGES)}, {"score": MODELS[0]}
# The analysis, the distribution, further options, and the row count.
_TUNING = {
    "amount": (replicate_outcomes, _AMOUNT, {}, 400),
    "amount_panel": (replicate_outcomes, Distribution("amount", design="cluster"), {}, 900),
    "logarithm": (replicate_outcomes, Distribution("log"), {}, 600),
    "counts": (replicate_outcomes, Distribution(design="counts"), {}, 2_000),
    "classes": (replicate_outcomes, Distribution("classes"), {"by": None, "baseline": None}, 1_000),
    "intersection": (
        replicate_outcomes,
        Distribution(groups=4),
        {"by": None, "baseline": None},
        1_200,
    ),
    "split": (replicate_outcomes, Distribution(), {"split": 0.6}, 1_500),
    "hidden": (replicate_outcomes, Distribution(has_latent_group=True), {}, 3_000),
    "hidden_amount": (replicate_outcomes, Distribution("amount", has_latent_group=True), {}, 3_000),
    "classifiers": (replicate_models, Distribution(), {}, 400),
    "classifiers_panel": (replicate_models, Distribution(design="cluster"), {}, 1_200),
    "classifiers_counts": (replicate_models, Distribution(design="counts"), {}, 1_500),
    "classifiers_hidden": (replicate_models, Distribution(has_latent_group=True), {}, 3_000),
    "classifiers_ratios": (
        replicate_models,
        Distribution(groups=3),
        {"metrics": ["model", "impact_ratio"], "adverse": False},
        900,
    ),
    "labels": (replicate_models, Distribution("classes"), {}, 800),
    "regressors": (replicate_models, _AMOUNT, {}, 300),
    "regressors_hidden": (
        replicate_models,
        Distribution("amount", has_latent_group=True),
        {},
        2_000,
    ),
    "funnel": (replicate_impact, Distribution(groups=3), _FUNNEL, 600),
    "funnel_head_counts": (
        replicate_impact,
        Distribution(),
        _FUNNEL | {"applicants": "applied"},
        2_000,
    ),
    "funnel_panel": (replicate_impact, Distribution(design="cluster"), _FUNNEL, 900),
    "funnel_hidden": (replicate_impact, Distribution(has_latent_group=True), _FUNNEL, 3_000),
    "scores_weighted": (replicate_impact, Distribution(design="weights"), _SCORE, 600),
    "scores_panel": (replicate_impact, Distribution(design="cluster"), _SCORE, 600),
    "pay": (replicate_pay, _AMOUNT, {}, 400),
    "pay_panel": (replicate_pay, Distribution("amount", design="cluster"), {}, 900),
    "raises": (replicate_raises, _AMOUNT, {"limit": {"adjusted_gap_percent": 2}}, 600),
    "raises_in_money": (replicate_raises, _AMOUNT, {"limit": {"adjusted_gap": 1_000}}, 600),
}
_HELD_ASIDE = {
    "amount_weighted": (replicate_outcomes, Distribution("amount", 3, "weights"), {}, 1_200),
    "logarithm_hidden": (
        replicate_outcomes,
        Distribution("log", 3, has_latent_group=True),
        {},
        4_000,
    ),
    "classifiers_weighted": (replicate_models, Distribution(design="weights"), {}, 1_000),
    "regressors_panel": (replicate_models, Distribution("amount", 3, "cluster"), {}, 900),
    "funnel_weighted": (replicate_impact, Distribution(design="weights"), _FUNNEL, 1_000),
    "scores_counts": (replicate_impact, Distribution(groups=3, design="counts"), _SCORE, 1_000),
    "pay_weighted": (replicate_pay, Distribution("amount", design="weights"), {}, 800),
    "raises_in_titles": (
        replicate_raises,
        Distribution("amount", titles=150),
        {"limit": {"adjusted_gap_percent": 3}},
        900,
    ),
}


def _get_replications(analysis: Callable, distribution: Distribution) -> int:
    """Audits of classes take several times as long as the rest."""
    return (
        60
        if analysis in (replicate_outcomes, replicate_models)
        and distribution.outcome in ("binary", "classes")
        else 100
    )


CELLS = [
    Cell(
        name,
        n,
        partial(analysis, distribution, options),
        _get_replications(analysis, distribution),
        name in _HELD_ASIDE,
    )
    for name, (analysis, distribution, options, n) in (_TUNING | _HELD_ASIDE).items()
]

"""Inputs and a model whose sensitivity indices are known, in closed form or by enumeration."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import polars as pl
from scipy.special import ndtr, ndtri

from evenhand._arrays import Floats
from evenhand._results.document import Row
from evenhand.simulate._settings import Columns, Truth

__all__ = ["CASES", "Case"]

_HSIC_BANDWIDTH = 0.25
_INDICES = ("sobol", "sobol_total", "sobol_ind", "sobol_total_ind", "cvm", "cvm_ind")
# The distance between the means of the two halves of a standard normal distribution.
_HALF_MEAN_DISTANCE = 2 * math.sqrt(2 / math.pi)
_DIRECT, _INDIRECT = ("direct",), ("through other inputs",)


@dataclass(frozen=True)
class Case:
    """A distribution of inputs, and a model of them.

    Attributes:
        inputs: maps a row count and a random generator to columns.
        model: maps a polars or pandas frame of the inputs to the output.
        truth: the true indices, keyed by metric and attribute.
        paths: the correct diagnosis of the first input, if there is one.
        noise: maps the output and a random generator to the target. None adds no noise.
        options: further arguments of `sensitivity`.
        gaps: the first input's direct and indirect gap, for each group in the order of their names.
    """

    inputs: Callable[[int, np.random.Generator], Columns]
    model: Callable[[pl.DataFrame], Floats]
    sensitive: tuple[str, ...]
    truth: Truth
    paths: tuple[str, ...] | None = None
    noise: Callable[[Floats, np.random.Generator], Floats] | None = None
    options: Mapping[str, str] = field(default_factory=dict)
    gaps: Sequence[tuple[float, float]] = ()

    def draw(self, n: int, seed: int = 0) -> pl.DataFrame:
        """Return `n` rows of the inputs, with the noisy output as the column "target"."""
        rng = np.random.default_rng(seed)
        frame = pl.DataFrame(dict(self.inputs(n, rng)))
        output = self.model(frame)
        return frame.with_columns(target=self.noise(output, rng) if self.noise else output)

    def draw_clustered(self, n: int, seed: int = 0) -> pl.DataFrame:
        """Draw four rows per "person", of which each repeats the first with probability 0.7."""
        rows = np.arange(n)
        is_repeat = np.random.default_rng([seed, 1]).random(n) < 0.7
        table = self.draw(n, seed)[np.where(is_repeat, rows // 4 * 4, rows)]
        return table.with_columns(person=rows // 4)

    def draw_weighted(self, n: int, seed: int = 0) -> pl.DataFrame:
        """Draw rows whose target is under its mean a third as often, with a "weight" of 3."""
        table = self.draw(4 * n, seed)
        weights = np.where(table["target"] < table["target"].mean(), 3.0, 1.0)
        is_sampled = np.random.default_rng([seed, 1]).random(4 * n) < 1 / weights
        return table.with_columns(weight=weights).filter(is_sampled).head(n)

    def match_true_gaps(self, rows: Sequence[Row]) -> list[tuple[Row, float]]:
        """Return those of a result's `rows` that `gaps` covers, each with its true value."""
        pairs: list[tuple[Row, float]] = []
        for index, metric in enumerate(("direct_gap", "indirect_gap") if self.gaps else ()):
            matches = [r for r in rows if (r.metric, r.attribute) == (metric, self.sensitive[:1])]
            matches.sort(key=lambda row: row.group or ())
            pairs += [(row, gap[index]) for row, gap in zip(matches, self.gaps, strict=True)]
        return pairs

    def get_arguments(self, with_model: bool) -> dict[str, Any]:
        """Return the arguments of `sensitivity` that estimate `truth`, with or without a model."""
        target = {"model": self.model, "exclude": "target"} if with_model else {"target": "target"}
        return {"sensitive": list(self.sensitive), **target, **self.options}


def compute_normal_cvm(r_squared: float) -> float:
    """Return the Cramér-von Mises index of jointly normal variables with this `r_squared`."""
    return 3 / math.pi * math.asin((1 + r_squared) / 2) - 0.5


def compute_normal_hsic(correlation: float, grid_size: int = 300) -> float:
    """Return the normalised HSIC under a Gaussian copula, by quadrature on a grid of ranks."""
    if correlation in (0, 1):
        return correlation
    ranks = (np.arange(grid_size) + 0.5) / grid_size
    edges = ndtri(np.arange(grid_size + 1) / grid_size)
    residual_sd = math.sqrt(1 - correlation**2)
    joint = np.diff(ndtr((edges - correlation * ndtri(ranks)[:, None]) / residual_sd)) / grid_size
    kernel = np.exp(-((ranks - ranks[:, None]) ** 2) / (2 * _HSIC_BANDWIDTH**2))
    kernel = kernel - kernel.mean(0) - kernel.mean(1)[:, None] + kernel.mean()
    return float(np.sum(joint.T @ kernel @ joint * kernel) / np.mean(kernel**2))


def enumerate_sobol_variances(
    probabilities: Floats, outputs: Floats, grid_size: int = 20_000
) -> list[float]:
    """Return the numerators of the four Sobol' indices of the first of two categorical inputs.

    `probabilities` and `outputs` have shape (levels of the first, levels of the second).
    """
    levels = (np.arange(grid_size) + 0.5) / grid_size

    def compute_quantiles(p: Floats, f: Floats) -> Floats:
        """Return, for each row of the tables, the output at each quantile of the columns."""
        edges = np.cumsum(p, axis=1) / p.sum(axis=1, keepdims=True)
        return np.take_along_axis(f, np.array([np.searchsorted(e, levels) for e in edges]), 1)

    row_marginal, column_marginal = probabilities.sum(axis=1), probabilities.sum(axis=0)
    by_row = compute_quantiles(probabilities, outputs)
    by_column = compute_quantiles(probabilities.T, outputs.T)
    means = by_row.mean(axis=1)
    return [
        float(row_marginal @ (means - row_marginal @ means) ** 2),
        float(np.mean(row_marginal @ (by_row - row_marginal @ by_row) ** 2)),
        float(np.var(column_marginal @ by_column)),
        float(column_marginal @ by_column.var(axis=1)),
    ]


def enumerate_cvm(probabilities: Floats, outputs: Floats) -> tuple[float, float]:
    """Return `cvm` and `cvm_ind`, for the arguments of `enumerate_sobol_variances`."""

    def integrate_variance(axis: int | tuple[int, int]) -> float:
        """∫ E[Var(1{f ≤ t} | what `axis` does not sum over)] dμ(t)."""
        marginal = probabilities.sum(axis)
        cdfs = [np.sum(probabilities * (outputs <= t), axis) / marginal for t in outputs.ravel()]
        return float(probabilities.ravel() @ [np.sum(marginal * p * (1 - p)) for p in cdfs])

    total = integrate_variance((0, 1))
    return 1 - integrate_variance(1) / total, integrate_variance(0) / total


def compute_shifted_normal_indices(
    proportion: float, shift: float, direct_effect: float
) -> list[float]:
    """Return the four Sobol' and two Cramér-von Mises indices of s, by quadrature.

    P(s = 1) is `proportion`, x ~ N(`shift` × s, 1), and the output is x + `direct_effect` × s.
    """
    gap, group_variance = shift + direct_effect, proportion * (1 - proportion)
    variance = 1 + gap**2 * group_variance
    edges = np.linspace(-8, 8 + gap, 4_001)
    points = (edges[1:] + edges[:-1]) / 2

    def compute_cdf(values: Floats, distance: float) -> Floats:
        return np.asarray((1 - proportion) * ndtr(values) + proportion * ndtr(values - distance))

    weights = np.diff(compute_cdf(edges, shift))
    propensity = 1 / (1 + (1 - proportion) / proportion * np.exp(shift**2 / 2 - shift * points))
    weighted_variance = weights * propensity * (1 - propensity)
    # The mean of the smaller propensity of two rows. Propensities rise with x.
    mean_min_propensity = 2 * weights * propensity @ (1 - compute_cdf(points, shift))
    direct_cdf_gap = compute_cdf(points + direct_effect, gap) - compute_cdf(points, gap)
    squared_cdf_gap = (ndtr(points) - ndtr(points - gap)) ** 2
    return [
        *[gap**2 * group_variance / variance] * 2,
        float(direct_effect**2 * (mean_min_propensity - proportion**2) / variance),
        float(direct_effect**2 * weighted_variance.sum() / variance),
        float(6 * group_variance * squared_cdf_gap @ np.diff(compute_cdf(edges, gap))),
        float(6 * weighted_variance @ direct_cdf_gap),
    ]


def build_linear_case(
    names: Sequence[str],
    covariance: Sequence[Sequence[float]],
    slopes: Sequence[float],
    paths: tuple[str, ...] | None = None,
    noise: float = 0.0,
    sensitive_count: int = 1,
) -> Case:
    """Return a linear model of normal inputs, plus normal noise of standard deviation `noise`.

    The first `sensitive_count` inputs are sensitive.
    """
    matrix, beta = np.array(covariance, dtype=float), np.array(slopes, dtype=float)
    variance = beta @ matrix @ beta + noise**2
    r_squared = 1 - noise**2 / variance
    subsets = [[index] for index in range(len(names))]
    if sensitive_count > 1:
        subsets.append(list(range(sensitive_count)))
    truth: Truth = {}
    for indices in subsets:
        name = " & ".join(names[i] for i in indices)
        block = np.ix_(indices, indices)
        covariances = (matrix @ beta)[indices]
        total = float(covariances @ np.linalg.solve(matrix[block], covariances) / variance)
        weights = np.linalg.solve(np.linalg.inv(matrix)[block], beta[indices])
        unique = float(beta[indices] @ weights / variance)
        direct_cvm = compute_normal_cvm(r_squared) - compute_normal_cvm(r_squared - unique)
        cvm = compute_normal_cvm(total)
        truth |= _name_indices(name, total, total, unique, unique, cvm, direct_cvm)
        if len(indices) == 1:
            truth["hsic", name] = compute_normal_hsic(math.sqrt(total))
        else:
            truth["sobol_intersection", name] = 0.0

    def draw_inputs(n: int, rng: np.random.Generator) -> Columns:
        values = np.linalg.cholesky(matrix) @ rng.normal(size=(len(names), n))
        return dict(zip(names, values, strict=True))

    def predict(frame: pl.DataFrame) -> Floats:
        return np.asarray(sum(b * np.asarray(frame[n]) for n, b in zip(names, beta, strict=True)))

    slope, step = (matrix @ beta)[0] / matrix[0, 0], _HALF_MEAN_DISTANCE * math.sqrt(matrix[0, 0])
    gaps = [(beta[0] * step, (slope - beta[0]) * step)]
    sensitive = tuple(names[:sensitive_count])
    add_noise = _make_normal_noise(noise) if noise else None
    return Case(draw_inputs, predict, sensitive, truth, paths, add_noise, gaps=gaps)


def _name_indices(name: str, *values: float) -> Truth:
    """Return `values` as the first indices of `_INDICES`, for the input `name`."""
    return {(metric, name): value for metric, value in zip(_INDICES, values, strict=False)}


def _build_sum_case(rho_12: float, rho_13: float, rho_23: float) -> Case:
    """Return the sum of three standard normal inputs with these correlations."""
    covariance = [[1, rho_12, rho_13], [rho_12, 1, rho_23], [rho_13, rho_23, 1]]
    return build_linear_case(("x1", "x2", "x3"), covariance, (1, 1, 1))


def _make_iid_sampler(names: Sequence[str], draw: Callable[..., Floats]) -> Callable[..., Columns]:
    return lambda n, rng: {name: draw(rng, n) for name in names}


def _make_product_model(first: str, second: str) -> Callable[[pl.DataFrame], Floats]:
    return lambda frame: np.asarray(frame[first]) * np.asarray(frame[second])


def _build_ishigami_case(a: float = 7.0, b: float = 0.1) -> Case:
    variance_1, variance_2 = (1 + b * math.pi**4 / 5) ** 2 / 2, a**2 / 8
    variance_13 = 8 * b**2 * math.pi**8 / 225
    truth: Truth = {}
    variance = variance_1 + variance_2 + variance_13
    effects = {"x1": (variance_1, variance_13), "x2": (variance_2, 0.0), "x3": (0.0, variance_13)}
    for name, (main, interaction) in effects.items():
        indices = main / variance, (main + interaction) / variance
        truth |= _name_indices(name, *indices, *indices)

    def predict(frame: pl.DataFrame) -> Floats:
        x1, x2, x3 = (np.asarray(frame[name]) for name in ("x1", "x2", "x3"))
        return np.asarray(np.sin(x1) * (1 + b * x3**4) + a * np.sin(x2) ** 2)

    inputs = _make_iid_sampler(("x1", "x2", "x3"), lambda rng, n: rng.uniform(-math.pi, math.pi, n))
    gaps = [(math.sqrt(32 * variance_1) / math.pi, 0)]
    return Case(inputs, predict, ("x1",), truth, _DIRECT, gaps=gaps)


def _build_lognormal_case() -> Case:
    """Lognormal inputs whose logarithms are normal, so that the indices are the normal ones."""
    normal = build_linear_case(("s", "x"), [[1, 0.6], [0.6, 1]], (0.5, 1))

    def draw_inputs(n: int, rng: np.random.Generator) -> Columns:
        return {name: np.exp(values) for name, values in normal.inputs(n, rng).items()}

    def predict(frame: pl.DataFrame) -> Floats:
        return normal.model(pl.DataFrame({name: np.log(np.asarray(frame[name])) for name in "sx"}))

    return Case(draw_inputs, predict, ("s",), normal.truth, _DIRECT + _INDIRECT, gaps=normal.gaps)


def build_categorical_case(
    groups: Sequence[str],
    jobs: Sequence[str],
    probabilities: Floats,
    outputs: Floats,
    is_binary: bool,
) -> Case:
    """Return a case with two dependent categorical inputs, "group" and "job".

    `probabilities` and `outputs` have shape (groups, jobs), with the categories in order of their
    effect. If `is_binary`, the target is 1 with the probability in `outputs`, and otherwise 0.
    """
    mean = np.sum(probabilities * outputs)
    variance = mean * (1 - mean) if is_binary else np.sum(probabilities * (outputs - mean) ** 2)
    truth: Truth = {}
    for name, p, f in (("group", probabilities, outputs), ("job", probabilities.T, outputs.T)):
        values = [float(numerator / variance) for numerator in enumerate_sobol_variances(p, f)]
        cvm = (values[0], values[3]) if is_binary else enumerate_cvm(p, f)
        truth |= _name_indices(name, *values, *cvm)

    def draw_inputs(n: int, rng: np.random.Generator) -> Columns:
        cells = rng.choice(probabilities.size, n, p=probabilities.ravel())
        group, job = np.divmod(cells, len(jobs))
        return {"group": np.array(groups)[group], "job": np.array(jobs)[job]}

    def predict(frame: pl.DataFrame) -> Floats:
        group, job = (
            pl.Series(frame[name]).cast(pl.Enum(labels)).to_physical().to_numpy()
            for name, labels in (("group", groups), ("job", jobs))
        )
        return np.asarray(outputs[group, job])

    def draw_decision(output: Floats, rng: np.random.Generator) -> Floats:
        return 1.0 * (rng.random(len(output)) < output)

    means, gaps = np.sum(probabilities * outputs, axis=1) / probabilities.sum(axis=1), []
    for index in sorted(range(1, len(groups)), key=groups.__getitem__):
        direct = np.average(
            outputs[index] - outputs[0], weights=probabilities[index] + probabilities[0]
        )
        gaps.append((direct, means[index] - means[0] - direct))
    noise = draw_decision if is_binary else None
    return Case(
        draw_inputs, predict, ("group",), truth, None, noise, {"reference": groups[0]}, gaps
    )


def _build_regressor_case() -> Case:
    """A regressor whose prediction is the outcome, plus a shift by group and noise."""
    shift = 0.5

    def draw_inputs(n: int, rng: np.random.Generator) -> Columns:
        group, outcome = 1.0 * (rng.random(n) < 0.5), rng.normal(size=n)
        return {"s": group, "x": outcome + rng.normal(size=n), "outcome": outcome}

    def predict(frame: pl.DataFrame) -> Floats:
        return np.asarray(np.asarray(frame["x"]) + 2 * shift * np.asarray(frame["s"]))

    # The error is N(0, 1) or N(1, 1), so its square has means 1 and 2, and variances 2 and 6.
    truth = {
        ("sobol_given_outcome", "s"): shift**2 / (2 + shift**2),
        ("sobol_loss", "s"): 0.25 / (4 + 0.25),
    }
    return Case(draw_inputs, predict, ("s",), truth, options={"outcome": "outcome"})


def _build_equal_odds_case() -> Case:
    """An accurate regressor that depends on s only through the outcome."""

    def draw_inputs(n: int, rng: np.random.Generator) -> Columns:
        group = 1.0 * (rng.random(n) < 0.5)
        outcome = 2 * group + rng.normal(size=n)
        return {"s": group, "x": outcome + 0.2 * rng.normal(size=n), "outcome": outcome}

    metrics = ("sobol_given_outcome", "cvm_given_outcome", "sobol_loss", "cvm_loss")
    truth = {(metric, "s"): 0.0 for metric in metrics}
    return Case(
        draw_inputs, _make_identity_model("x"), ("s",), truth, options={"outcome": "outcome"}
    )


def _build_classifier_case() -> Case:
    """Binary decisions whose error rates differ by group. Tables have shape (group, outcome)."""
    probabilities = np.array([[0.4, 0.2], [0.15, 0.25]])
    selection_rates = np.array([[0.1, 0.6], [0.45, 0.85]])

    def draw_inputs(n: int, rng: np.random.Generator) -> Columns:
        group, outcome = np.divmod(rng.choice(4, n, p=probabilities.ravel()), 2)
        return {
            "s": group,
            "x": 1.0 * (rng.random(n) < selection_rates[group, outcome]),
            "outcome": outcome,
        }

    by_outcome = np.sum(probabilities * selection_rates, axis=0) / probabilities.sum(axis=0)
    error_rates = np.sum(
        probabilities * np.abs(selection_rates - [0, 1]), axis=1
    ) / probabilities.sum(axis=1)
    selection_rate = np.sum(probabilities * selection_rates)
    error_rate = probabilities.sum(axis=1) @ error_rates
    given_outcome = float(
        np.sum(probabilities * (selection_rates - by_outcome) ** 2)
        / (selection_rate * (1 - selection_rate))
    )
    loss = float(
        probabilities.sum(axis=1)
        @ (error_rates - error_rate) ** 2
        / (error_rate * (1 - error_rate))
    )
    truth = {(f"{kind}_given_outcome", "s"): given_outcome for kind in ("sobol", "cvm")}
    truth |= {(f"{kind}_loss", "s"): loss for kind in ("sobol", "cvm")}
    return Case(
        draw_inputs, _make_identity_model("x"), ("s",), truth, options={"outcome": "outcome"}
    )


def _make_identity_model(name: str) -> Callable[[pl.DataFrame], Floats]:
    return lambda frame: np.asarray(frame[name])


def _build_minority_case(
    direct_effect: float, proportion: float = 0.25, shift: float = 1.5
) -> Case:
    """A group, a continuous proxy for it, and an input that is independent of both."""

    def draw_inputs(n: int, rng: np.random.Generator) -> Columns:
        is_minority = rng.random(n) < proportion
        proxy = shift * is_minority + rng.normal(size=n)
        return {"s": np.where(is_minority, "b", "a"), "x": proxy, "idle": rng.normal(size=n)}

    def predict(frame: pl.DataFrame) -> Floats:
        return np.asarray(np.asarray(frame["x"]) + direct_effect * np.asarray(frame["s"] == "b"))

    truth = _name_indices("s", *compute_shifted_normal_indices(proportion, shift, direct_effect))
    return Case(
        draw_inputs,
        predict,
        ("s",),
        truth,
        _DIRECT * bool(direct_effect) + _INDIRECT,
        gaps=[(direct_effect, shift)],
    )


def _build_heteroscedastic_case(proportion: float = 0.2) -> Case:
    """The group doubles the standard deviation of x, and does not change its mean."""

    def draw_inputs(n: int, rng: np.random.Generator) -> Columns:
        group = 1.0 * (rng.random(n) < proportion)
        return {"s": group, "x": (1 + group) * rng.normal(size=n)}

    truth = _name_indices("s", 0, proportion * (1 - proportion) / (1 + 3 * proportion), 0, 0)
    return Case(draw_inputs, _make_identity_model("x"), ("s",), truth, _INDIRECT, gaps=[(0, 0)])


def _build_missing_values_case(observed_rate: float = 0.7) -> Case:
    """f = s/2 + x for correlated normals, where x is often missing and then counts as 0."""
    normal = build_linear_case(("s", "x"), _MEDIATED, (0.5, 1))

    def draw_inputs(n: int, rng: np.random.Generator) -> Columns:
        complete = normal.inputs(n, rng)
        return {
            "s": complete["s"],
            "x": np.where(rng.random(n) < observed_rate, complete["x"], np.nan),
        }

    def predict(frame: pl.DataFrame) -> Floats:
        return normal.model(pl.DataFrame({name: np.nan_to_num(frame[name]) for name in "sx"}))

    variance = 0.25 + observed_rate * 1.6
    numerators = {
        "sobol": (0.5 + 0.6 * observed_rate) ** 2,
        "sobol_total": observed_rate * 1.1**2 + (1 - observed_rate) * 0.25,
        "sobol_ind": 0.25 * (observed_rate * 0.8 + 1 - observed_rate) ** 2,
        "sobol_total_ind": 0.25 * (observed_rate * 0.64 + 1 - observed_rate),
    }
    truth = {(metric, "s"): numerator / variance for metric, numerator in numerators.items()}
    return Case(
        draw_inputs,
        predict,
        ("s",),
        truth,
        gaps=[(0.5 * _HALF_MEAN_DISTANCE, 0.6 * observed_rate * _HALF_MEAN_DISTANCE)],
    )


def _build_titles_case(title_count: int = 150) -> Case:
    """Pay follows the title alone, and the better paid titles hold more of group "b"."""
    pay_levels = np.linspace(-1.5, 1.5, title_count)
    propensities = 0.5 + pay_levels / 4

    def draw_inputs(n: int, rng: np.random.Generator) -> Columns:
        title = rng.integers(0, title_count, n)
        group = np.where(rng.random(n) < propensities[title], "b", "a")
        return {"s": group, "title": np.char.add("t", title.astype(str)), "x": rng.normal(size=n)}

    def predict(frame: pl.DataFrame) -> Floats:
        title = pl.Series(frame["title"]).str.slice(1).cast(int).to_numpy()
        return np.asarray(pay_levels[title] + 0.3 * np.asarray(frame["x"]))

    gap = np.average(pay_levels, weights=propensities) - np.average(
        pay_levels, weights=1 - propensities
    )
    truth = {("sobol_total_ind", "s"): 0.0}
    return Case(
        draw_inputs,
        predict,
        ("s",),
        truth,
        None,
        _make_normal_noise(0.3),
        {"reference": "a"},
        [(0, gap)],
    )


def _make_normal_noise(
    standard_deviation: float,
) -> Callable[[Floats, np.random.Generator], Floats]:
    return lambda output, rng: output + standard_deviation * rng.normal(size=len(output))


def _build_autoregressive_case(input_count: int, sensitive_count: int) -> Case:
    """Inputs with AR(1) correlation. `truth` has the sensitive inputs only."""
    names, indices = [f"x{index + 1}" for index in range(input_count)], np.arange(input_count)
    covariance = 0.6 ** np.abs(indices - indices[:, None])
    case = build_linear_case(
        names,
        covariance.tolist(),
        np.linspace(1, -0.5, input_count).tolist(),
        sensitive_count=sensitive_count,
    )
    subject = " & ".join(case.sensitive)
    return replace(case, truth={key: v for key, v in case.truth.items() if key[1] == subject})


_MEDIATED = [[1.0, 0.6], [0.6, 1.0]]
_IDENTITY = [[1.0, 0.0], [0.0, 1.0]]
_STAFF = (("a", "b"), ("clerk", "nurse", "engineer", "manager"))
_STAFF_PROBABILITIES = np.array([[0.14, 0.1, 0.04, 0.02], [0.14, 0.07, 0.28, 0.21]])
_STAFF_OUTPUTS = np.array([[0.1, 0.2, 0.45, 0.5], [0.15, 0.4, 0.6, 0.9]])
_REGIONS = (("north", "east", "south"), ("clerk", "nurse", "manager"))
_REGION_PROBABILITIES = np.array([[0.3, 0.1, 0.05], [0.05, 0.2, 0.1], [0.02, 0.06, 0.12]])
_REGION_OUTPUTS = np.array([[0.0, 1.0, 2.0], [0.5, 2.0, 4.0], [1.0, 3.0, 12.0]])

CASES: dict[str, Case] = {
    "direct": build_linear_case(("x1", "x2"), _IDENTITY, (1, 1), _DIRECT),
    "bouncing": build_linear_case(("x1", "x2"), [[1, 1], [1, 2]], (0, 1), _INDIRECT),
    "joint": Case(
        _make_iid_sampler(("x1", "x2"), lambda rng, n: rng.normal(size=n)),
        _make_product_model("x1", "x2"),
        ("x1",),
        _name_indices("x1", 0, 1, 0, 1) | _name_indices("x2", 0, 1, 0, 1),
        ("joint",),
        gaps=[(0, 0)],
    ),
    "positively correlated": _build_sum_case(0.5, 0.8, 0.0),
    "negatively correlated": _build_sum_case(-0.5, 0.2, -0.7),
    "ishigami": _build_ishigami_case(),
    "causal: through x": build_linear_case(("s", "x"), _MEDIATED, (0, 1), _INDIRECT),
    "causal: both": build_linear_case(("s", "x"), _MEDIATED, (0.5, 1), _DIRECT + _INDIRECT),
    "causal: direct": build_linear_case(("s", "x"), _IDENTITY, (0.5, 1), _DIRECT),
    "no influence": build_linear_case(("s", "x"), _IDENTITY, (0, 1), ()),
    "intersectional": Case(
        _make_iid_sampler(("s1", "s2"), lambda rng, n: rng.choice([-1.0, 1.0], n)),
        _make_product_model("s1", "s2"),
        ("s1", "s2"),
        _name_indices("s1", 0, 1, 0, 1)
        | _name_indices("s2", 0, 1, 0, 1)
        | _name_indices("s1 & s2", 1, 1, 1, 1)
        | {("sobol_intersection", "s1 & s2"): 1.0},
        ("joint",),
    ),
    "skewed": _build_lognormal_case(),
    "binary and categorical": build_categorical_case(
        *_STAFF, _STAFF_PROBABILITIES, _STAFF_OUTPUTS, False
    ),
    "categorical": build_categorical_case(*_REGIONS, _REGION_PROBABILITIES, _REGION_OUTPUTS, False),
    "minority: both": _build_minority_case(0.8),
    "minority: through x": _build_minority_case(0.0),
    "unequal spread": _build_heteroscedastic_case(),
    "missing values": _build_missing_values_case(),
    "ten inputs": _build_autoregressive_case(10, 1),
    "continuous pair": _build_autoregressive_case(4, 2),
    "errors": _build_regressor_case(),
    "equal odds": _build_equal_odds_case(),
    "classifier": _build_classifier_case(),
    "noisy score": build_linear_case(("s", "x"), _MEDIATED, (0.5, 1), noise=1.0),
    "noisy score: through x": build_linear_case(("s", "x"), _MEDIATED, (0, 1), noise=1.0),
    "noisy decision: through job": build_categorical_case(
        *_STAFF, _STAFF_PROBABILITIES, _STAFF_OUTPUTS[[0, 0]], True
    ),
    "noisy pay: through titles": _build_titles_case(),
    "noisy decision": build_categorical_case(*_STAFF, _STAFF_PROBABILITIES, _STAFF_OUTPUTS, True),
}

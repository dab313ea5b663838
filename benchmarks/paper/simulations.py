"""Figures 1 to 4 and Table 2 of "Targeted Learning for Data Fairness"."""

from collections.abc import Callable
from functools import partial

import numpy as np
import polars as pl
from joblib import Parallel, delayed
from matplotlib.figure import Figure
from scipy.special import rel_entr

from benchmarks.coverage import data, information, robustness
from benchmarks.coverage.cells import Trial
from benchmarks.generators.information import CMI_GRID
from benchmarks.pages import fill, heat_map, save_figure, table
from evenhand._learners.cross_fitting import Design
from evenhand._learners.ensemble import fit_means
from evenhand._parallel import use_workers
from evenhand._stats.sampling import Sample
from evenhand.simulate import SETTINGS, Setting

_PAGE = "paper-targeted.md"
_REPLICATIONS, _ALTERNATIVE_REPLICATIONS = 100, 10
_SIZES = (500, 2_000, 10_000)
_WEIGHTS = np.arange(len(CMI_GRID)) / 2
_TABLE_2 = (0.0598, 0.0735, 0.1109, 0.1712, 0.2459, 0.3005, 0.3443, 0.3787, 0.4063)


def main() -> None:
    for number, plot_figure in enumerate(
        (_plot_by_size, _plot_robustness, _plot_variances, _plot_information), start=1
    ):
        save_figure(plot_figure(), f"targeted-{number}")
    table_rows = [
        (
            f"{c:g}",
            f"{published:.4f}",
            f"{_compute_marginal_information(setting):.4f}",
            f"{setting.truth['cmi', 'group']:.4f}",
        )
        for c, published, setting in zip(_WEIGHTS, _TABLE_2, CMI_GRID, strict=True)
    ]
    fill(_PAGE, "table 2", table(("c", "Published", "Marginal", "Conditional"), table_rows))


def _run_replications(replicate: Callable, n: int, replication_count: int = _REPLICATIONS) -> list:
    return Parallel(-1)(delayed(replicate)(n, n + seed) for seed in range(replication_count))


def _run_trial(metric: str, name: str, n: int, seed: int) -> Trial:
    return next(trial for trial in data.replicate(name, n, seed) if trial.row.metric == metric)


def _compute_coverage(runs: list[list[Trial]]) -> float:
    return 100 * float(
        np.mean([trial.row.low <= trial.truth <= trial.row.high for [trial] in runs])
    )


def _plot_by_size() -> Figure:
    figure = Figure((8, 5.5), layout="constrained")
    points, intervals = figure.subplots(2, sharex=True, sharey=True)
    sizes = np.geomspace(200, 20_000, 100).astype(int)
    trials = Parallel(-1)(delayed(_run_trial)("parity", "paper_1", n, n) for n in sizes.tolist())
    value, low, high = np.array(
        [(trial.row.estimate, trial.row.low, trial.row.high) for trial in trials]
    ).T
    truth = trials[0].truth
    is_uncovered = (low > truth) | (high < truth)
    points.plot(sizes, value, ".")
    intervals.vlines(sizes, low, high, np.where(is_uncovered, "C3", "C0"))
    for axes, title in (
        (points, "Estimates"),
        (intervals, f"Intervals: {(~is_uncovered).sum()} of {len(sizes)} cover"),
    ):
        axes.axhline(truth, color="black", linestyle=":")
        axes.set(title=title, ylabel="parity", xscale="log")
    intervals.set_xlabel("Rows")
    return figure


def _plot_robustness() -> Figure:
    figure = Figure((6, 3.2), layout="constrained")
    table_rows = [
        {"scenario": name.replace("_", " ")}
        | {
            f"{n:,}": _compute_coverage(
                _run_replications(partial(robustness.replicate, misspecified), n)
            )
            for n in _SIZES
        }
        for name, misspecified in robustness.SCENARIOS.items()
    ]
    heat_map(axes := figure.subplots(), pl.DataFrame(table_rows), (50, 140), ".0f")
    axes.set(title="Coverage of prob_parity in Setting 3, %", xlabel="Rows")
    return figure


def _estimate_variances(name: str, n: int, seed: int) -> tuple[float, float, float]:
    """Return our estimate and variance, and the variance of a t-test on the predictions."""
    frame, row = SETTINGS[name].draw(n, seed), _run_trial("prob_parity", name, n, seed).row
    features = frame.drop("group", "outcome").to_numpy()
    design = Design(features, [False] * features.shape[1], np.arange(n) % 5, Sample(n))
    with use_workers(1):
        [fit] = fit_means(design, [frame["outcome"].to_numpy()], [True])
    group_predictions = (fit.out_of_fold[(frame["group"] == group).to_numpy()] for group in "01")
    return (
        row.estimate,
        row.se**2,
        sum(predictions.var(ddof=1) / len(predictions) for predictions in group_predictions),
    )


def _plot_variances() -> Figure:
    figure = Figure((8, 3.5), layout="constrained")
    for axes, name in zip(figure.subplots(1, 2), ("paper_1", "proxy"), strict=True):
        runs = np.array([_run_replications(partial(_estimate_variances, name), n) for n in _SIZES])
        axes.loglog(_SIZES, runs[..., 1].mean(axis=1), "o-", label="Evenhand")
        axes.loglog(_SIZES, runs[..., 2].mean(axis=1), "s--", label="t-test")
        axes.loglog(_SIZES, runs[..., 0].var(axis=1, ddof=1), "kx", label="over the replications")
        axes.set(title=name, xlabel="Rows", ylabel="Variance of prob_parity")
    axes.legend()
    return figure


def _plot_information() -> Figure:
    figure = Figure((9, 6), layout="constrained")
    panels, coverages = figure.subplot_mosaic("ab;cc", height_ratios=(2, 1)), []
    for axes, n in zip((panels["a"], panels["b"]), (500, 2_500), strict=True):
        for method, marker in (
            ("odds_ratio", "o"),
            ("single", "s"),
            ("separate", "^"),
            ("knn", "x"),
        ):
            replication_count = (
                _REPLICATIONS if method == "odds_ratio" else _ALTERNATIVE_REPLICATIONS
            )
            runs = [
                _run_replications(
                    partial(information.replicate, grid_setting, method), n, replication_count
                )
                for grid_setting in CMI_GRID
            ]
            errors = [
                np.mean([trial.row.estimate - trial.truth for [trial] in setting_runs])
                for setting_runs in runs
            ]
            axes.plot(_WEIGHTS, errors, marker=marker, label=method)
            if method == "odds_ratio":
                by_weight = {
                    f"{c:g}": _compute_coverage(setting_runs)
                    for c, setting_runs in zip(_WEIGHTS, runs, strict=True)
                }
                coverages.append({"rows": f"{n:,} rows"} | by_weight)
        axes.axhline(0, color="black", linewidth=0.8)
        axes.set(title=f"{n:,} rows", xlabel="c", ylabel="Mean error of cmi")
    axes.legend()
    heat_map(panels["c"], pl.DataFrame(coverages), (50, 140), ".0f")
    panels["c"].set(title="Coverage of odds_ratio, %", xlabel="c")
    return figure


def _compute_marginal_information(setting: Setting) -> float:
    """Return the mutual information of outcome and group, not conditioned on the features."""
    # By symmetry, each group and each outcome has half of the rows.
    rates = np.array([setting.truth["rate", group] for group in "01"])
    return float(np.mean(rel_entr(rates, 0.5) + rel_entr(1 - rates, 0.5)))

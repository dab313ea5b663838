"""Vary each allowance of the sensitivity indices, and report coverage and width.

The allowances were set on the cases of the coverage study. The held-out settings are random
distributions, a new one for each replication. One resampling serves all values of all allowances.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path
from unittest.mock import patch

import numpy as np
import polars as pl

import evenhand as eh
from benchmarks.pages import table
from evenhand._analyses.sensitivity.resampling import RESAMPLED_METRICS, SubsetResampling
from evenhand._stats import allowances
from evenhand.simulate.sensitivity import CASES, Case, build_categorical_case, build_linear_case

_TUNED = (
    *("causal: both", "causal: through x", "minority: both", "binary and categorical"),
    *("missing values", "ishigami", "noisy score", "noisy score: through x", "noisy decision"),
)
# Each allowance, and the indices that it widens.
_AFFECTED_METRICS = {
    "INDEX_LEARNER_ERROR": RESAMPLED_METRICS,
    "INDEX_SPURIOUS_FIT": ("sobol_ind", "sobol_total_ind", "cvm_ind"),
    "INDEX_MAIN_SHARE": ("sobol_ind",),
    "INDEX_TRANSFORM": ("sobol_total",),
    "INDEX_PARTS_CORRELATION": ("sobol_total",),
}
_FACTORS = (0.0, 0.5, 1.0)


def draw_held_out_case(seed: int) -> tuple[str, Case]:
    rng = np.random.default_rng([seed, 2])
    noisy, null = bool(seed // 2 % 2), rng.random() < 0.3
    if seed % 2:
        count = int(rng.integers(2, 7))
        covariance = np.corrcoef(rng.normal(size=(count, 3 * count)))
        slopes = np.append(0.0 if null else rng.normal(), rng.normal(size=count - 1))
        names = [f"x{index}" for index in range(count)]
        case = build_linear_case(names, covariance, slopes, noise=rng.uniform(0.3, 2) * noisy)
        return "normal" + ", noisy" * noisy, case
    shape = int(rng.integers(2, 4)), int(rng.integers(2, 7))
    proportions = rng.dirichlet(np.full(shape[0] * shape[1], 3.0)).reshape(shape)
    # Outputs rise along both inputs, which puts the categories in order of their effect.
    outputs = rng.random(shape).cumsum(axis=0).cumsum(axis=1)
    outputs = 0.9 * (outputs[[-1] * shape[0]] if null else outputs) / outputs.max()
    groups, jobs = ([f"{stem}{index}" for index in range(size)] for stem, size in zip("gj", shape))  # noqa: B905
    return "categories" + ", noisy" * noisy, build_categorical_case(
        groups, jobs, proportions, outputs, noisy
    )


def run_trials(case: Case, with_model: bool, n: int, seed: int) -> Iterator[dict]:
    method = SubsetResampling.infer_indices
    with patch.object(SubsetResampling, method.__name__, autospec=True, side_effect=method) as spy:
        eh.sensitivity(
            case.draw(n, seed), jobs=1, metrics=RESAMPLED_METRICS, **case.get_arguments(with_model)
        )
    [resampling] = spy.call_args.args
    for name, metrics in _AFFECTED_METRICS.items():
        for value in np.multiply(_FACTORS, getattr(allowances, name)):
            with patch.object(allowances, name, value):
                indices = method(resampling)
            for metric in metrics:
                if (truth := case.truth.get((metric, case.sensitive[0]))) is not None:
                    low, high = indices[metric].interval(0.95)
                    trial = {"covered": low <= truth <= high, "width": high - low}
                    yield trial | {"allowance": name, "value": value, "metric": metric}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replications", type=int, default=400)
    parser.add_argument("--n", type=int, default=1_000)
    options, rows = parser.parse_args(), []
    for seed in range(options.replications):
        name = _TUNED[seed % len(_TUNED)]
        for part, (case_type, case) in {
            "tuned": (name, CASES[name]),
            "held out": draw_held_out_case(seed),
        }.items():
            with_model = not case.noise and bool(seed // 36 % 2)
            labels = {"part": part, "case_type": case_type}
            rows += [trial | labels for trial in run_trials(case, with_model, options.n, seed)]
    keys = ("allowance", "value", "part")
    summary = (
        pl.DataFrame(rows)
        .group_by(*keys, "case_type", "metric", maintain_order=True)
        .mean()
        .group_by(keys, maintain_order=True)
        .agg(mean=pl.mean("covered"), worst=pl.min("covered"), width=pl.mean("width"))
        .sort("allowance", "part", "value")
    )
    summary.write_csv(Path(__file__).with_suffix(".csv"), float_precision=4)
    cells = [
        [a, f"{v:g}", p, f"{m:.1%}", f"{w:.1%}", f"{x:.4f}"] for a, v, p, m, w, x in summary.rows()
    ]
    print(table(["Allowance", "Value", "Settings", "Coverage", "Worst case", "Width"], cells))


if __name__ == "__main__":
    main()

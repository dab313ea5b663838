"""Paired differences between models, the calibration slope, and the bands of a model's curves."""

from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import polars as pl
from scipy.special import expit, logit, ndtr, ndtri
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

import evenhand as eh
from benchmarks.coverage.cells import Cell, Trial
from benchmarks.generators.models import MODEL_SETTINGS, ModelSetting
from evenhand._results.document import Row

_POINTS = 2**16
_METRICS = ["selection_rate", "tpr", "fpr", "ppv", "accuracy", "mean_score", "auc"]
_METRICS += ["calibration_slope"]


@dataclass(frozen=True)
class ModelPair:
    """A model and a challenger.

    The challenger adds `shift` and normal `noise` to the log odds in a `changed_fraction` of the
    rows. In group g1 it also adds `lift`.
    """

    setting: ModelSetting
    noise: float = 0.0
    shift: float = 0.0
    lift: float = 0.0
    changed_fraction: float = 1.0

    def predict_challenger(self, score, in_g1, uniform):
        change = self.shift + self.lift * in_g1 + self.noise * ndtri(uniform[:, 0])
        return expit(logit(score) + change * (uniform[:, 1] < self.changed_fraction))

    def draw(self, n: int, seed: int) -> pl.DataFrame:
        table, uniform = self.setting.draw(n, seed), np.random.default_rng([seed, 1]).random((n, 2))
        inputs = table["prediction"].to_numpy(), (table["group"] == "g1").to_numpy()
        return table.with_columns(challenger=self.predict_challenger(*inputs, uniform))

    @cached_property
    def truth(self) -> dict[tuple[str, str], float]:
        """The differences, from scikit-learn's metrics on quasi-random points."""
        from scipy.stats.qmc import Sobol

        setting, points, truth = self.setting, Sobol(3, seed=0).random(_POINTS).clip(1e-9), {}
        for group, (centre, offset) in enumerate(
            zip(setting.centres, setting.offsets, strict=True)
        ):
            signal = centre + ndtri(points[:, 2])
            probability, first = expit(offset + setting.slope * signal), expit(signal)
            challenger_values = _compute_metrics(
                self.predict_challenger(first, group == 1, points), probability
            )
            first_values = _compute_metrics(first, probability)
            for name in _METRICS:
                truth[f"{name}_difference", f"g{group}"] = difference = (
                    challenger_values[name] - first_values[name]
                )
                if group:
                    gap = difference - truth[f"{name}_difference", "g0"]
                    truth[f"{name}_gap_difference", f"g{group}"] = gap
        return truth


def _compute_metrics(score, probability) -> dict[str, float]:
    selected, complement = score >= 0.5, 1 - probability
    scores, outcome = np.tile(score, 2), np.repeat([1, 0], len(score))
    weights = np.concatenate([probability, complement])
    model = LogisticRegression(C=1e12, solver="newton-cholesky", tol=1e-8)
    return {
        "selection_rate": selected.mean(),
        "tpr": np.average(selected, weights=probability),
        "fpr": np.average(selected, weights=complement),
        "ppv": probability[selected].mean(),
        "accuracy": np.where(selected, probability, complement).mean(),
        "mean_score": score.mean(),
        "auc": roc_auc_score(outcome, scores, sample_weight=weights),
        "calibration_slope": model.fit(logit(scores)[:, None], outcome, weights).coef_[0, 0],
    }


def replicate_differences(pair: ModelPair, n: int, seed: int) -> list[Trial]:
    metrics = [*_METRICS, *(f"{name}_gap" for name in _METRICS)]
    options = pair.setting.options | {"prediction": ["prediction", "challenger"]}
    result = eh.audit(pair.draw(n, seed), jobs=1, **options | {"metrics": metrics})
    keyed = (((row.metric, row.group[0]), row) for row in result.rows)
    return [Trial(row, pair.truth[key]) for key, row in keyed if key in pair.truth]


def replicate_curves(setting: ModelSetting, n: int, seed: int) -> list[Trial]:
    """Return trials of the calibration slopes, and of each curve at three thresholds."""
    table = setting.draw(n, seed)
    result = eh.audit(table, jobs=1, **setting.options | {"metrics": "model"})
    slopes = {"calibration_slope": setting.slope, "calibration_slope_gap": 0.0}
    trials = [Trial(row, slopes[row.metric]) for row in result.rows if row.metric in slopes]
    for curve in result.details.get("model_curves", []):
        for point in (p for p in curve["points"] if p["threshold"] in (0.1, 0.3, 0.7)):
            estimates = {key: point[key] for key in ("estimate", "low", "high")}
            label = f"{''.join(curve.get('group', ['all']))} at {point['threshold']}"
            row = Row(f"{curve['metric']}_band", ("group",), feature=label, n=n, **estimates)
            trials.append(
                Trial(row, _compute_curve_value(setting, curve, logit(point["threshold"])))
            )
    return trials


def _compute_curve_value(setting: ModelSetting, curve: dict, threshold: float) -> float:
    """Return the true value of `curve` at `threshold`, which is in log odds."""
    centres, offsets = np.array(setting.centres)[:, None], np.array(setting.offsets)[:, None]
    edges = np.linspace(-7, 7, 1401) + threshold
    signal, density = (edges[1:] + edges[:-1]) / 2, np.diff(ndtr(edges - centres))
    probability, selected = expit(offsets + setting.slope * signal), signal > threshold
    if curve["metric"] == "accuracy":
        accuracies = (density * np.where(selected, probability, 1 - probability)).sum(axis=1)
        return np.average(accuracies, weights=setting.proportions)
    density = density * {"tpr_gap": probability, "fpr_gap": 1 - probability}.get(curve["metric"], 1)
    rates = density[:, selected].sum(axis=1) / density.sum(axis=1)
    return rates[int(curve["group"][0][1:])] - rates[0]


_CLASSIFIER = MODEL_SETTINGS["classifier"]
_DIFFERENT = {"noise": 0.7, "lift": 0.4}
# The pair, its row counts, and whether it is held out. At 60 rows, each of three groups has 20.
_PAIRS = {
    "different": (ModelPair(_CLASSIFIER, **_DIFFERENT), (60, 500, 2_000), False),
    "identical": (ModelPair(_CLASSIFIER), (500,), False),
    "slightly_shifted": (ModelPair(_CLASSIFIER, shift=0.05), (500, 2_000), False),
    "few_changed": (ModelPair(_CLASSIFIER, shift=2.0, changed_fraction=0.02), (500, 2_000), False),
    "weighted": (ModelPair(MODEL_SETTINGS["weighted_model"], **_DIFFERENT), (500,), False),
    "clustered": (ModelPair(MODEL_SETTINGS["clustered_model"], **_DIFFERENT), (500,), False),
    "rare": (ModelPair(MODEL_SETTINGS["rare_selection"], noise=0.3, lift=0.3), (500, 2_000), True),
    "nested": (ModelPair(MODEL_SETTINGS["nested_model"], noise=0.2, lift=0.2), (2_000,), True),
    "weighted_alike": (ModelPair(MODEL_SETTINGS["weighted_model"], shift=-0.1), (2_000,), True),
    "five_groups": (ModelPair(MODEL_SETTINGS["five_groups_model"], noise=0.5), (500,), True),
}
_CURVES = {
    "classifier": ((120, 2_000), False),
    "weighted_model": ((500,), False),
    "clustered_model": ((500,), False),
    "rare_selection": ((500,), True),
    "nested_model": ((2_000,), True),
}

CELLS = [
    *(
        Cell(f"paired_{name}", n, partial(replicate_differences, pair), 200, held_aside)
        for name, (pair, sizes, held_aside) in _PAIRS.items()
        for n in sizes
    ),
    *(
        Cell(f"curves_{name}", n, partial(replicate_curves, MODEL_SETTINGS[name]), 250, held_aside)
        for name, (sizes, held_aside) in _CURVES.items()
        for n in sizes
    ),
]

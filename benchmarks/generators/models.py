"""Tables of a model's predictions whose true metrics are known."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
import polars as pl
from scipy.special import expit, logit, ndtr, ndtri

from evenhand._arrays import Floats

_GRID_POINTS = 200_000
_CLUSTER_ROWS = 12
_CLUSTER_CORRELATION = 0.3


@dataclass(frozen=True, eq=False)
class ModelSetting:
    """In group g, a signal is normal with mean `centres[g]` and variance 1.

    A classifier predicts its logistic function, and the true log odds are `slope` times the
    signal plus `offsets[g]`. A regressor predicts the signal, and the outcome is that same line
    plus standard normal noise. Groups are named "g0" (the reference), "g1" and so on.
    """

    name: str
    description: str
    proportions: tuple[float, ...]
    centres: tuple[float, ...]
    offsets: tuple[float, ...]
    slope: float = 1.4
    is_regressor: bool = False
    sampling: Literal["simple", "weighted", "clustered", "nested"] = "simple"

    @property
    def design(self) -> dict[str, Any]:
        """The arguments that tell `audit` or `impact` how the rows were drawn."""
        if self.sampling == "simple":
            return {}
        return {"weights": "weight"} if self.sampling == "weighted" else {"cluster": "cluster"}

    @property
    def options(self) -> dict[str, Any]:
        """The arguments of `audit` that estimate this setting's `truth`."""
        roles = {"outcome": "outcome", "prediction": "prediction", "sensitive": "group"}
        metrics = sorted({metric for metric, _ in self.truth})
        return roles | {"reference": "g0", "metrics": metrics} | self.design

    def draw(self, n: int, seed: int = 0) -> pl.DataFrame:
        """Return `n` rows. In a simple sample, each group has exactly its proportion of them."""
        rng = np.random.default_rng(seed)
        if self.sampling != "weighted":
            return self._draw_table(n, rng)
        frame = self._draw_table(12 * n + 200, rng).sample(fraction=1, shuffle=True, seed=seed)
        selection_score = frame["prediction"].to_numpy() * 2 - frame["outcome"].to_numpy() * 1.5
        inclusion = 0.1 + 0.9 * expit(selection_score - 1)
        is_sampled = rng.random(len(frame)) < inclusion
        return frame.with_columns(weight=1 / inclusion).filter(is_sampled).head(n)

    def _draw_table(self, n: int, rng: np.random.Generator) -> pl.DataFrame:
        group = np.searchsorted(
            np.cumsum(self.proportions) / sum(self.proportions), (np.arange(n) + 0.5) / n
        )
        noise = rng.standard_normal((2, n))
        extra_columns = {}
        if self.sampling in ("clustered", "nested"):
            cluster_count = max(n // _CLUSTER_ROWS, len(self.proportions))
            cluster = rng.integers(cluster_count, size=n)
            if self.sampling == "nested":
                group = group[cluster * n // cluster_count]
            shared = rng.standard_normal((2, cluster_count))[:, cluster]
            correlation = _CLUSTER_CORRELATION
            noise = np.sqrt(correlation) * shared + np.sqrt(1 - correlation) * noise
            extra_columns = {"cluster": cluster}
        signal = np.array(self.centres)[group] + noise[0]
        linear_predictor = np.array(self.offsets)[group] + self.slope * signal
        prediction, outcome = signal, linear_predictor + noise[1]
        if not self.is_regressor:
            prediction = expit(signal)
            outcome = (ndtr(noise[1]) < expit(linear_predictor)).astype(int)
        names = pl.Series([f"g{g}" for g in range(len(self.proportions))]).gather(group)
        return pl.DataFrame(
            {"group": names, "prediction": prediction, "outcome": outcome, **extra_columns}
        )

    @cached_property
    def truth(self) -> dict[tuple[str, str], float]:
        """True values by metric and group, in closed form or by quadrature."""
        compute_values = (
            self._compute_regressor_values if self.is_regressor else self._compute_classifier_values
        )
        groups = [compute_values(*pair) for pair in zip(self.centres, self.offsets, strict=True)]
        output = "mean_score" if self.is_regressor else "selection_rate"
        truth: dict[tuple[str, str], float] = {}
        for group, group_values in enumerate(groups):
            truth |= {(metric, f"g{group}"): value for metric, value in group_values.items()}
            if group == 0:
                continue
            gaps = {
                f"{metric}_gap": group_values[metric] - groups[0][metric] for metric in group_values
            }
            gaps["raw_gap"] = gaps.pop("rate_gap")
            gaps["amplification"] = gaps[f"{output}_gap"] - gaps["raw_gap"]
            truth |= {(metric, f"g{group}"): value for metric, value in gaps.items()}
        return truth

    def compute_impact_truth(self, metric: str, threshold: float) -> dict[tuple[str, str], float]:
        """Return the rates of predictions above `threshold` as `metric`, and their ratios."""
        rates = ndtr(np.array(self.centres) - logit(threshold))
        return {
            (name, f"g{group}"): float(value)
            for name, values in ((metric, rates), ("impact_ratio", rates / rates.max()))
            for group, value in enumerate(values)
        }

    def _compute_classifier_values(self, centre: float, offset: float) -> dict[str, float]:
        signal: Floats = centre + ndtri((np.arange(_GRID_POINTS) + 0.5) / _GRID_POINTS)
        probability, selected = expit(offset + self.slope * signal), signal >= 0
        rate, complement = probability.mean(), 1 - probability
        values = {
            "rate": rate,
            "selection_rate": selected.mean(),
            "tpr": probability[selected].sum() / probability.sum(),
            "fpr": complement[selected].sum() / complement.sum(),
            "fnr": probability[~selected].sum() / probability.sum(),
            "ppv": probability[selected].mean(),
            "npv": complement[~selected].mean(),
            "accuracy": np.where(selected, probability, complement).mean(),
            "mean_score": expit(signal).mean(),
            "calibration": expit(signal).mean() - rate,
            "auc": (probability * (complement.cumsum() - complement / 2)).sum()
            / (probability.sum() * complement.sum()),
        }
        return {metric: float(value) for metric, value in values.items()}

    def _compute_regressor_values(self, centre: float, offset: float) -> dict[str, float]:
        rate = offset + self.slope * centre
        bias, error_sd = centre - rate, np.hypot(1 - self.slope, 1)
        z = bias / error_sd
        mae = error_sd * np.sqrt(2 / np.pi) * np.exp(-z * z / 2) + bias * (2 * ndtr(z) - 1)
        return {"rate": rate, "mean_score": centre, "bias": bias, "mae": float(mae)}


_CLASSIFIER = ModelSetting(
    "classifier",
    "Three groups that differ in their scores and in how well the model is calibrated for them.",
    proportions=(1, 1, 1),
    centres=(0.0, -0.5, 0.3),
    offsets=(0.0, 0.6, -0.4),
)


def _vary_classifier(name: str, description: str, **changes: Any) -> ModelSetting:
    return replace(_CLASSIFIER, name=name, description=description, **changes)


def _build_equal_groups(
    name: str, description: str, proportions: tuple[float, ...], centre: float
) -> ModelSetting:
    return ModelSetting(
        name, description, proportions, (centre,) * len(proportions), (0.0,) * len(proportions)
    )


MODEL_SETTINGS = {
    setting.name: setting
    for setting in (
        _CLASSIFIER,
        _vary_classifier(
            "rare_selection",
            "About one person in ten is selected, and the model ranks well.",
            centres=(-1.1, -1.6, -1.3),
            slope=2.2,
        ),
        _vary_classifier(
            "five_groups_model",
            "Five groups of unequal size, the smallest a twentieth of the table.",
            proportions=(10, 4, 3, 2, 1),
            centres=(0.0, -0.5, 0.3, -0.2, 0.6),
            offsets=(0.0, 0.6, -0.4, 0.0, 0.3),
        ),
        _vary_classifier(
            "regressor", "A regressor whose bias differs by group.", is_regressor=True
        ),
        _vary_classifier("weighted_model", "Sampled by score and outcome.", sampling="weighted"),
        _vary_classifier("clustered_model", "Clusters that mix the groups.", sampling="clustered"),
        _vary_classifier("nested_model", "Clusters that each lie in one group.", sampling="nested"),
        _build_equal_groups("three_equal", "Three groups that do not differ.", (1, 1, 1), 0.0),
        _build_equal_groups(
            "five_equal", "Five groups that differ in size alone.", (10, 4, 3, 2, 1), -0.4
        ),
        _build_equal_groups(
            "thirty_equal",
            "Thirty groups that do not differ, most of them tiny, with few people selected.",
            tuple(1 / (rank + 1) ** 1.5 for rank in range(30)),
            -1.3,
        ),
    )
}

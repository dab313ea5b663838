"""Real features with a synthetic group, or a synthetic group and outcome."""

from __future__ import annotations

import warnings
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import polars as pl
from scipy.special import expit

from evenhand._arrays import Bools, Floats
from evenhand.simulate._settings import Columns, Setting, Truth, compute_true_values, to_two_groups

if TYPE_CHECKING:
    from sklearn.base import BaseEstimator

Family = Literal["forest", "network"]

_MAX_TRAINING_ROWS = 8_000
# A mean over a fifth of a finite table has four-fifths of the variance that its interval assumes.
_MAX_SAMPLING_FRACTION = 1 / 5
# These are linear in E[outcome | features], so a row's own outcome can stand in for that.
_LINEAR_METRICS = ("raw_gap", "prob_parity", "unexplained_gap", "adjusted_gap")
_CONDITIONAL_METRICS = ("unexplained_gap", "adjusted_gap", "adjusted_gap_percent", "cmi")


@dataclass(frozen=True, eq=False)
class Placebo:
    """Real features and outcome, with a synthetic group whose gaps are known.

    Each of `rows` is in group B with its `propensity`, which depends on the features alone. B's
    amounts then shrink by the fraction `reduction`, or that fraction of its ones become zeros.
    """

    rows: pl.DataFrame
    propensity: Floats
    reduction: float = 0.0

    @classmethod
    def fit(
        cls,
        features: pl.DataFrame,
        outcome: Floats,
        family: Family,
        categorical: tuple[str, ...] = (),
    ) -> Placebo:
        """Some rows train a model of the outcome, and never appear in a draw.

        Among the others, the probability of B falls from 88% to 12% with the rank of that model's
        prediction. `categorical` names the numeric columns that are really categories.
        """
        from scipy.stats import rankdata

        order = np.random.default_rng(0).permutation(len(outcome))
        features, outcome = features[order], outcome[order]
        training_count = min(len(outcome) // 3, _MAX_TRAINING_ROWS)
        predicted = _predict_remaining_rows(
            features, rankdata(outcome[:training_count]), family, categorical
        )
        propensity = expit(2 - 4 * rankdata(predicted) / len(predicted))
        return cls(features.with_columns(outcome=outcome)[training_count:], propensity)

    @property
    def options(self) -> dict[str, Any]:
        """The arguments of `audit`. The truth takes every row and every value as it stands."""
        features = self.rows.drop("outcome").columns
        roles = {"outcome": "outcome", "sensitive": "group", "reference": "A"}
        return roles | {"duplicates": "keep", "missing": {name: [] for name in features}}

    @cached_property
    def is_binary(self) -> bool:
        return self.rows["outcome"].n_unique() == 2

    def draw(self, n: int, seed: int = 0) -> pl.DataFrame:
        """Return `n` rows without replacement, since copies would share their outcome's noise."""
        rng = np.random.default_rng(seed)
        indices = rng.choice(len(self.rows), n, replace=False)
        is_b = rng.random(n) < self.propensity[indices]
        factor = (
            rng.random(n) >= self.reduction * is_b if self.is_binary else 1 - self.reduction * is_b
        )
        return self.rows[indices].with_columns(
            pl.col("outcome") * pl.Series(1 * factor), group=pl.Series(["A", "B"]).gather(1 * is_b)
        )

    def compute_truth(self, n: int) -> Truth:
        """Return the values that are known exactly, and that apply to a draw of `n` rows.

        Conditional gaps vary with the drawn group. The others also vary with the choice of rows,
        which a large sampling fraction understates.
        """
        means = np.outer([1, 1 - self.reduction], self.rows["outcome"].to_numpy())
        values = compute_true_values(
            to_two_groups(self.propensity), means, ("A", "B"), "group", None
        )
        names = _LINEAR_METRICS if self.is_binary else (*_LINEAR_METRICS, "adjusted_gap_percent")
        truth = {(name, "B"): round(values[name, "B"], 9) for name in names}
        if self.is_binary and not self.reduction:
            truth["cmi", "group"] = 0.0
        if n <= _MAX_SAMPLING_FRACTION * len(self.rows):
            return truth
        return {key: value for key, value in truth.items() if key[0] in _CONDITIONAL_METRICS}


def _predict_remaining_rows(
    features: pl.DataFrame, target: Floats, family: Family, categorical: tuple[str, ...]
) -> Floats:
    """Train on the first `len(target)` rows. Neither `family` is in the built-in ensemble."""
    from sklearn.ensemble import RandomForestRegressor
    from sklearn.neural_network import MLPRegressor
    from sklearn.preprocessing import TargetEncoder, scale

    training_count, target = len(target), scale(target)
    inputs = []
    for column in features:
        if column.dtype.is_numeric() and column.name not in categorical:
            inputs.append(column.fill_null(strategy="mean").to_numpy())
        else:
            levels = column.rank("dense").fill_null(0).to_numpy()[:, None]
            encoder = TargetEncoder(target_type="continuous").fit(levels[:training_count], target)
            inputs.append(encoder.transform(levels)[:, 0])
    standardised = scale(np.column_stack(inputs).astype(float)).clip(-4, 4)
    model = (
        RandomForestRegressor(40, min_samples_leaf=5, max_features=0.4, random_state=0)
        if family == "forest"
        else MLPRegressor(hidden_layer_sizes=(32,), max_iter=40, random_state=0)
    )
    _fit_without_warning(model, standardised[:training_count], target)
    return np.asarray(model.predict(standardised[training_count:]))


def build_redrawn_setting(
    name: str, features: pl.DataFrame, group: Bools, outcome: Bools
) -> Setting:
    """Return the rows of `features`, with group and outcome redrawn from fitted neural networks.

    The built-in ensemble has no neural network, so it cannot match this distribution exactly.
    """
    text_columns = [column for column, dtype in features.schema.items() if not dtype.is_numeric()]
    encoded = (
        (features.to_dummies(text_columns) if text_columns else features).to_numpy().astype(float)
    )
    inputs = (encoded - encoded.mean(axis=0)) / encoded.std(axis=0).clip(0.5)
    counterfactuals = [np.column_stack([inputs, np.full(len(inputs), code)]) for code in (0, 1)]
    [propensity] = _fit_predict_network(inputs, group, [inputs])
    means = _fit_predict_network(np.column_stack([inputs, group]), outcome, counterfactuals)
    arrays = {column: features[column].to_numpy() for column in features.columns}

    def sample_rows(uniform: Floats) -> Columns:
        rows = (uniform[0] * len(features)).astype(int)
        return {"_row": rows} | {column: values[rows] for column, values in arrays.items()}

    return Setting(
        name,
        "Real features; the group and the outcome are redrawn from neural networks.",
        1,
        sample_rows,
        lambda columns: to_two_groups(propensity)[:, columns["_row"]],
        lambda columns: means[:, columns["_row"]],
    )


def _fit_predict_network(inputs: Floats, target: Bools, queries: list[Floats]) -> Floats:
    from sklearn.neural_network import MLPClassifier

    network = MLPClassifier((32,), alpha=0.01, max_iter=15, random_state=0)
    _fit_without_warning(network, inputs, target)
    return np.array([network.predict_proba(query)[:, 1] for query in queries])


def _fit_without_warning(model: BaseEstimator, inputs: Floats, target: Floats | Bools) -> None:
    """Fit `model`, which need not converge, since any fitted distribution will do."""
    from sklearn.exceptions import ConvergenceWarning

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        model.fit(inputs, target)

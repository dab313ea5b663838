"""A fitted rule: its formula on arrays, the columns that it reads, and its scikit-learn interface.

It holds no row of the table.
"""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted, validate_data

from evenhand._analyses.rules.limits import encode_cells
from evenhand._arrays import Bools, Floats, Ints
from evenhand._data.encoding import Rereader
from evenhand._errors import InputError
from evenhand._io.options import split_commas
from evenhand._io.text import (
    BLANK_LABEL,
    MISSING_LABEL_KEYS,
    format_label,
    match_labels,
    parse_booleans,
    to_key,
)
from evenhand._options import RemedyOptions
from evenhand._parallel import map_on_threads

if TYPE_CHECKING:
    from evenhand._analyses.rules.refitting import ProbabilityModel


@dataclass(frozen=True, eq=False)
class RuleInputs:
    """Each row's `score`, its `features` in shape (rows, features), and the key of its cell: its
    combination of groups in the sensitive columns."""

    score: Floats
    features: Floats
    cell_keys: Ints


@dataclass(frozen=True)
class RequiredInputs:
    """Whether a formula reads the `score` and the `group`, and the indices of its `features`."""

    score: bool
    features: Sequence[int] = ()
    group: bool = False


class Formula(Protocol):
    @property
    def required_inputs(self) -> RequiredInputs: ...

    def decide(self, inputs: RuleInputs) -> Bools:
        """Return whether each row is selected."""


@dataclass(frozen=True, eq=False)
class ThresholdFormula:
    """Select at or above the threshold of the row's cell, or the default for a cell without one.

    The score is the user's, unless there is a `refitted` model.
    """

    default_threshold: float
    cell_thresholds: Mapping[int, float] = field(default_factory=dict)
    refitted: ProbabilityModel | None = None

    @property
    def required_inputs(self) -> RequiredInputs:
        inputs = self.refitted.reads if self.refitted else RequiredInputs(score=True)
        return RequiredInputs(inputs.score, inputs.features, bool(self.cell_thresholds))

    def decide(self, inputs: RuleInputs) -> Bools:
        return self.apply_thresholds(
            self.refitted.predict(inputs) if self.refitted else inputs.score, inputs
        )

    def apply_thresholds(self, score: Floats, inputs: RuleInputs) -> Bools:
        """Return whether each row's `score` reaches the threshold of its cell."""
        if not self.cell_thresholds:
            return score >= self.default_threshold
        thresholds = np.full(
            max(*self.cell_thresholds, inputs.cell_keys.max(initial=0)) + 1, self.default_threshold
        )
        thresholds[list(self.cell_thresholds)] = list(self.cell_thresholds.values())
        return np.asarray(score >= thresholds[inputs.cell_keys])


@dataclass(frozen=True, eq=False)
class ShiftedFormula:
    """Select where the `outcome`'s probability, plus `coefficients` times the terms of
    `build_shift_terms`, is at least 0."""

    outcome: ProbabilityModel
    propensities: Sequence[ProbabilityModel]
    by_outcome: bool
    coefficients: Floats

    @property
    def required_inputs(self) -> RequiredInputs:
        required = [model.reads for model in (self.outcome, *self.propensities)]
        features = sorted({index for inputs in required for index in inputs.features})
        return RequiredInputs(any(inputs.score for inputs in required), features)

    def decide(self, inputs: RuleInputs) -> Bools:
        models = [self.outcome, *self.propensities]
        probability, *propensities = map_on_threads(lambda model: model.predict(inputs), models)
        terms = build_shift_terms(probability, np.array(propensities), self.by_outcome)
        return np.asarray(probability + self.coefficients @ terms >= 0)


def build_shift_terms(probability: Floats, propensities: Floats, by_outcome: bool) -> Floats:
    """Return shape (terms, rows): a constant and the `propensities` (groups, rows).

    `by_outcome` adds the joint probability of each group and the outcome, which a limit on an
    error rate needs.
    """
    joint = [propensities * probability] if by_outcome else []
    return np.vstack([np.ones(len(probability)), propensities, *joint])


@dataclass(frozen=True, eq=False)
class TableRule:
    """A formula with the names of its inputs. `columns` reads only those that it needs.

    `sensitive` has each column's number of groups, and `positive` is the label of a selection.
    """

    formula: Formula
    columns: Rereader
    prediction: str
    features: Sequence[str]
    sensitive: Mapping[str, int]
    positive: int

    def predict(self, data: object) -> Ints:
        columns = self.columns.encode_table(data, "an input of the rule")
        missing = np.full(len(next(iter(columns.values()))), np.nan)
        score = columns.get(self.prediction, missing)
        if self.prediction in columns and (is_unscored := np.isnan(score)).any():
            raise InputError(
                f"Column {self.prediction!r}, data row {is_unscored.argmax() + 1:,}: there is no "
                "prediction, so the rule cannot decide. Score the row, or leave it out."
            )
        features = np.array([columns.get(name, missing) for name in self.features])
        groups = [np.nan_to_num(columns.get(name, missing), nan=-1) for name in self.sensitive]
        keys = encode_cells([codes.astype(int) for codes in groups], list(self.sensitive.values()))
        return self.encode_decisions(self.formula.decide(RuleInputs(score, features.T, keys)))

    def encode_decisions(self, is_selected: Bools) -> Ints:
        """Return the decisions as 0 and 1."""
        return np.asarray(is_selected if self.positive else ~is_selected, dtype=int)


class Rule(ClassifierMixin, BaseEstimator):  # type: ignore[misc]
    """A decision rule from `remedy`, whose keywords are its `options`.

    `predict` takes a table or a path, and gives 1 for the positive decision and 0 for the other.
    An outcome of 0 and 1 keeps its own coding. `feature_names_in_` lists the columns that it reads.
    `save` stores the rule for `load_rule`.
    """

    rule_: Any

    def __init__(self, options: Mapping[str, Any] | None = None) -> None:
        self.options = options

    def fit(self, X: object, y: ArrayLike) -> Self:
        """Search again, on a table that holds the prediction and the sensitive columns.

        An array with no column names shows no groups. It gets a logistic regression, and a warning.
        """
        from sklearn.linear_model import LogisticRegression
        from sklearn.utils.multiclass import type_of_target

        from evenhand._analyses.rules.remedy import search_rule

        names = getattr(X, "column_names", getattr(X, "columns", ()))
        if self.options and any(isinstance(name, str) for name in names):
            result = search_rule(X, RemedyOptions(**{**self.options, "outcome": np.asarray(y)}))
            if result.rule is None:
                raise InputError(result.details["search"]["summary"])
            return self.set_table_rule(result.rule.rule_)
        X, y = validate_data(self, X, y)
        if (kind := type_of_target(y, input_name="y", raise_unknown=True)) != "binary":
            raise ValueError(f"Only binary classification is supported, and y is {kind}.")
        warnings.warn("X names no sensitive column, so no limit is held.", stacklevel=2)
        self.rule_ = LogisticRegression().fit(X, y)
        self.classes_ = self.rule_.classes_
        return self

    def set_table_rule(self, rule: TableRule) -> Self:
        """Set the fitted attributes from `rule`."""
        self.rule_, self.classes_ = rule, np.array([0, 1])
        self.feature_names_in_ = np.array(list(rule.columns.readers), dtype=object)
        self.n_features_in_ = len(self.feature_names_in_)
        return self

    def predict(self, X: object) -> Ints:
        """Return the decision for each row of `X`, a table or a path."""
        check_is_fitted(self)
        is_table = isinstance(self.rule_, TableRule)
        inputs = X if is_table else validate_data(self, X, reset=False)
        return np.asarray(self.rule_.predict(inputs))

    def score(self, X: object, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """Return the accuracy of the decisions on `X`.

        `y` has the outcome's labels, such as yes and no, or else 0 and 1 as `predict` gives them.
        """
        check_is_fitted(self)
        if isinstance(self.rule_, TableRule):
            y = self._encode_outcome(y)
        return float(super().score(X, y, sample_weight))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the rule to `path` as versioned JSON, which `load_rule` reads.

        The file holds no row of the table and no code. An option that JSON cannot hold is left out
        with a warning: that affects only a later `fit`.

        Raises:
            InputError: If `path` cannot be written or holds another kind of file, or if the rule
                decides by a scikit-learn estimator, such as the `learner` of `remedy`. Only pickle
                can store one.
        """
        from evenhand._analyses.rules.storage import save_rule

        check_is_fitted(self)
        save_rule(self, path)

    def _encode_outcome(self, y: ArrayLike) -> Ints:
        """Return `y` in the coding of `predict`, under the options `positive` and `blanks`."""
        options, values = self.options or {}, np.ravel(y).tolist()
        distinct, indices = np.unique(
            ["" if value is None else format_label(value) for value in values], return_inverse=True
        )
        labels = [
            BLANK_LABEL if to_key(text) in MISSING_LABEL_KEYS else text
            for text in distinct.tolist()
        ]
        if set(labels) <= {"0", "1"}:
            return np.array(labels, dtype=int)[indices]
        if BLANK_LABEL in labels and options.get("blanks") != "negative":
            raise InputError("y has missing values. Leave their rows out.")
        positive, find_labels = options.get("positive"), partial(match_labels, labels=labels)
        names = [1] if positive is None else split_commas(positive, find_labels)
        positives = [label for name in names for label in find_labels(name)]
        # A single label may be a sample with no positive outcome.
        if not positives and (len(labels) > 1 or (positive is None and not parse_booleans(labels))):
            raise InputError(
                f"y has the values {labels[:5]}, and none is the positive outcome {names}. Give "
                "the labels that the rule was fitted on, or 0 and 1."
            )
        return np.asarray(self.rule_.encode_decisions(np.isin(labels, positives)[indices]))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = False
        return tags

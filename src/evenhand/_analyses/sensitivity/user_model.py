"""An adapter that calls the user's model on the user's frame type, and returns a float per row."""

from __future__ import annotations

import re
import threading
from collections.abc import Callable, Mapping, Sequence
from copy import copy
from functools import partial
from itertools import groupby
from typing import Any

import narwhals as nw
import numpy as np
from narwhals.typing import IntoDataFrame
from numpy.typing import NDArray

from evenhand._arrays import Bools, Floats, Ints, list_chunks
from evenhand._errors import InputError
from evenhand._io.options import to_list
from evenhand._io.text import format_label, match_labels, parse_booleans
from evenhand._phrasing import list_names

# Numbers or labels of shape (rows,), or class probabilities of shape (rows, classes).
RawOutput = NDArray[np.generic]

_BATCH_ROWS = 200_000
_DETERMINISM_CHECK_ROWS = 500
# The attributes in which scikit-learn, LightGBM, CatBoost and XGBoost describe a model's features.
_NAME_ATTRIBUTES = (
    "feature_names_in_",
    "feature_name_",
    "feature_name",
    "feature_names_",
    "feature_names",
)
_COUNT_ATTRIBUTES = ("n_features_in_", "num_feature", "num_features")
# The names that they and statsmodels generate for the columns of an array.
_GENERATED_NAME = re.compile(r"(Column_|f|x)?\d+")
# XGBoost's Booster accepts a frame only in `inplace_predict`.
_METHODS = ("predict_proba", "inplace_predict", "predict")
_MISSING_LABELS = ("None", "nan", "<NA>")
# A user's model need not be thread-safe.
_MODEL_LOCK = threading.Lock()


class UserModel:
    """The user's model as a function of row indices. `baseline` is its output on the frame.

    Args:
        model: A fitted estimator, or a function of a data frame.
        native_frame: The rows in the user's frame type.
        input_names: The name of the input at each position.
        candidates: Lists of columns to pass to a model that does not record its feature names. An
            estimator fitted on an array gets the first of that width, and a function the first.
        positive: The label or labels that count as 1, or None to infer them.
        threshold: If given, the output is 1 where it is at least this, and 0 elsewhere.
    """

    def __init__(
        self,
        model: object,
        native_frame: IntoDataFrame,
        input_names: Sequence[str],
        candidates: Sequence[Sequence[str]],
        positive: object,
        threshold: float | None,
    ) -> None:
        function = next((getattr(model, name) for name in _METHODS if hasattr(model, name)), model)
        if not callable(function):
            raise InputError(
                f"model is a {type(model).__name__}, which cannot be called. Give a fitted"
                " estimator or a function of a data frame, or name a column as target."
            )
        self._function, self._input_names, self._threshold = function, input_names, threshold
        estimator = getattr(getattr(model, "func", model), "__self__", model)
        frame = nw.from_native(native_frame, eager_only=True)
        names, width = _get_feature_names(estimator), _get_attribute(estimator, _COUNT_ATTRIBUTES)
        if {*names} - {*map(str, frame.columns)} and all(map(_GENERATED_NAME.fullmatch, names)):
            names, width = [], len(names)
        self._takes_array = not names and bool(width)
        default = next((columns for columns in candidates if len(columns) == width), candidates[0])
        self._frame = frame[:, _locate_columns(frame.columns, names or default)]
        raw_output = self._predict_raw(np.arange(len(self._frame)), {})
        self._decode = _select_decoder(raw_output, getattr(estimator, "classes_", None), positive)
        outputs = self._decode_finite(raw_output)
        self._validate_deterministic(outputs)
        self.baseline = apply_threshold(outputs, threshold)

    @property
    def unused_inputs(self) -> list[str]:
        """The inputs that are not passed to the model."""
        return [name for name in self._input_names if name not in map(str, self._frame.columns)]

    def take(self, rows: Ints) -> UserModel:
        """Return a copy whose frame holds only `rows`."""
        model = copy(self)
        model._frame, model.baseline = self._frame[rows], self.baseline[rows]
        return model

    def __call__(self, rows: Ints, donors: Mapping[int, Ints]) -> Floats:
        """Predict `rows`, with the input at each position in `donors` copied from those rows."""
        by_name = {self._input_names[position]: donor for position, donor in donors.items()}
        outputs = self._decode_finite(self._predict_raw(rows, by_name))
        return apply_threshold(outputs, self._threshold)

    def _validate_deterministic(self, outputs: Floats) -> None:
        """Predict the top rows again, which also exposes ranking or scaling within a batch."""
        rows = np.argsort(-outputs)[: min(_DETERMINISM_CHECK_ROWS, len(outputs) // 2 + 1)]
        repeated = self._decode_finite(self._predict_raw(rows, {}))
        if not np.allclose(repeated, outputs[rows], rtol=1e-5, atol=0.01 * outputs.std()):
            raise InputError(
                "The model gave different outputs for the same rows, so it is random or depends on"
                " the other rows of a batch. Make it a function of one row, or store its outputs"
                " in a column and name that as target."
            )

    def _decode_finite(self, raw_output: RawOutput) -> Floats:
        outputs = self._decode(raw_output)
        if invalid_count := np.count_nonzero(~np.isfinite(outputs)):
            raise InputError(
                f"The model returned NaN or infinity for {invalid_count:,} of {len(outputs):,}"
                " rows. Make it give a number for every row, also where values are missing or"
                " newly combined."
            )
        return outputs

    def _predict_raw(self, rows: Ints, donors: Mapping[str, Ints]) -> RawOutput:
        """Every cell is copied from the user's frame, which preserves its type and its value."""
        sources = [donors.get(str(name), rows) for name in self._frame.columns]
        # Adjacent columns with the same source rows are gathered together.
        runs = [[*run] for _, run in groupby(range(len(sources)), lambda index: id(sources[index]))]
        outputs = []
        for batch in list_chunks(len(rows), _BATCH_ROWS):
            parts = [self._frame[:, run][sources[run[0]][batch]] for run in runs]
            frame = nw.concat(map(nw.maybe_reset_index, parts), how="horizontal")
            outputs.append(self._predict_batch(frame))
        return np.concatenate(outputs)

    def _predict_batch(self, frame: nw.DataFrame[IntoDataFrame]) -> RawOutput:
        try:
            inputs = frame.to_numpy() if self._takes_array else frame.to_native()
            with _MODEL_LOCK:
                output = np.asarray(self._function(inputs))
        except Exception as error:
            raise InputError(
                f"The model raised {type(error).__name__}: {error}. It was given {len(frame):,}"
                f" rows of {list_names(map(str, frame.columns), 30)}. Check that it is fitted, and"
                " choose its columns with features or exclude."
            ) from error
        if output.ndim not in (1, 2) or len(output) != len(frame):
            raise InputError(
                f"The model returned shape {output.shape} for {len(frame):,} rows. Make it return"
                " one number for each row, or a probability for each row and class."
            )
        return output[:, 0] if output.shape[1:] == (1,) else output


def apply_threshold(outputs: Floats, threshold: float | None) -> Floats:
    """Return the indicator of `outputs >= threshold`, or `outputs` if `threshold` is None."""
    return outputs if threshold is None else 1.0 * (outputs >= threshold)


def _get_attribute(estimator: object, names: Sequence[str]) -> Any:
    """Return the first non-None of the attributes `names`, calling a method."""
    attributes = (getattr(estimator, name, None) for name in names)
    values = (attribute() if callable(attribute) else attribute for attribute in attributes)
    return next((value for value in values if value is not None), None)


def _get_feature_names(estimator: object) -> list[str]:
    """Return the columns that `estimator` was fitted on, in order, or [] if it records none."""
    if (names := _get_attribute(estimator, _NAME_ATTRIBUTES)) is not None:
        return [str(name) for name in names]
    # A statsmodels fit without a formula takes its columns by position.
    if hasattr(inner := getattr(estimator, "model", None), "exog_names"):
        return [] if hasattr(inner, "formula") else _get_attribute(inner, ["exog_names"])
    inner = estimator.steps[0][1] if hasattr(estimator, "steps") else None
    inner = getattr(estimator, "best_estimator_", inner)
    return [] if inner is None else _get_feature_names(inner)


def _locate_columns(columns: Sequence[object], names: Sequence[str]) -> list[int]:
    """Return the index in `columns` of each of `names`."""
    indices = {str(column): index for index, column in enumerate(columns)}
    # LightGBM replaces the spaces in feature names with underscores.
    indices = {name.replace(" ", "_"): index for name, index in indices.items()} | indices
    if missing := [name for name in names if name not in indices]:
        raise InputError(
            f"The model was fitted with {list_names(missing)}, which the table lacks. Give a table"
            " with all the model's columns."
        )
    return [indices[name] for name in names]


def _select_decoder(
    output: RawOutput, classes: RawOutput | None, positive: object
) -> Callable[[RawOutput], Floats]:
    """Return the map from raw outputs to floats, chosen once from the whole table's `output`.

    `classes` is the estimator's `classes_`, if it has one.
    """
    labels = (
        [] if classes is None else [format_label(label) for label in np.ravel(classes).tolist()]
    )
    if output.ndim == 2:
        if output.dtype.kind != "f" or np.any(np.abs(output.sum(axis=1) - 1) > 1e-3):
            raise InputError(
                f"The model returned shape {output.shape}, and its rows are not probabilities that"
                " add up to 1. Make it return one number for each row."
            )
        labels = labels or [str(column) for column in range(output.shape[1])]
        positives = _resolve_positives(labels, positive, "gives probabilities for the classes")
        return partial(_sum_probabilities, np.isin(labels, positives))
    if (classes is None or not np.isin(output, classes).all()) and _is_numeric(output):
        return partial(np.asarray, dtype=float)
    observed = np.unique(_format_labels(output)).tolist()
    labels = labels or [label for label in observed if label not in _MISSING_LABELS]
    return partial(_indicate_labels, _resolve_positives(labels, positive, "returns the labels"))


def _is_numeric(output: RawOutput) -> bool:
    try:
        np.asarray(output, dtype=float)
    except (TypeError, ValueError):
        return False
    return True


def _resolve_positives(labels: Sequence[str], positive: object, description: str) -> list[str]:
    """Return the `labels` that count as 1: those in `positive`, or else those that mean true."""
    if matches := [label for value in to_list(positive) for label in match_labels(value, labels)]:
        return matches
    if len(labels) <= 1:
        return []
    if truth_values := parse_booleans(["0" if label == "-1" else label for label in labels]):
        return [label for label in labels if truth_values.get(label)]
    raise InputError(
        f"The model {description} {list_names(labels)}. Say which counts as 1 with positive."
    )


def _sum_probabilities(is_positive: Bools, output: RawOutput) -> Floats:
    return np.asarray(output[:, is_positive].sum(axis=1), dtype=float)


def _indicate_labels(positives: Sequence[str], output: RawOutput) -> Floats:
    labels = _format_labels(output)
    return np.where(np.isin(labels, _MISSING_LABELS), np.nan, np.isin(labels, positives))


def _format_labels(output: RawOutput) -> NDArray[np.str_]:
    _, first_rows, codes = np.unique(output.astype(str), return_index=True, return_inverse=True)
    return np.array([format_label(label) for label in output[first_rows].tolist()])[codes]

"""Rules on disk: a versioned JSON format, and the migration of the pickles of release 0.2.0.

A file has `format`, `format_version`, `options`, `rule`, and a `sha256` of the last two. A value
that JSON lacks is an object whose `type` names it. Changing `_RECORDS`, or the meaning of a stored
value, needs a new `_FORMAT_VERSION` and a conversion of the old one in `load_rule`.
"""

from __future__ import annotations

import gzip
import hashlib
import io
import json
import math
import os
import pickle
import warnings
from collections.abc import Mapping, Set
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from xgboost import Booster

from evenhand._analyses.rules.refitting import ProbabilityModel, build_full_frame
from evenhand._analyses.rules.rule import Rule, ShiftedFormula, TableRule, ThresholdFormula
from evenhand._data.encoding import Rereader
from evenhand._data.rows import Feature
from evenhand._errors import InputError
from evenhand._io import write_atomically
from evenhand._io.readers import (
    BinReader,
    BlankAsNegativeReader,
    DateReader,
    DurationReader,
    LabelReader,
    NumberReader,
    NumericDateReader,
    NumericLabelReader,
    PeriodReader,
    ReversedScoreReader,
)
from evenhand._learners.boosting import Trees
from evenhand._learners.cross_fitting import (
    Link,
    Predictor,
    UserLearner,
    UserModels,
    encode_as_frame,
    encode_as_matrix,
)
from evenhand._learners.ensemble import Ensemble, RidgeMembers, SplineTerms
from evenhand._learners.glm import Stack
from evenhand._linear.basis import Basis, CategoricalEncoder, NumericEncoder
from evenhand._options import ReadOptions

_FORMAT, _FORMAT_VERSION = "evenhand-rule", 1
# A saved rule names its format within this many bytes.
_HEADER_SIZE = 100

# Each stored type's dataclass, and its stored keys in the order of that class's fields. The keys
# are part of the format, and stay as they are when a class or a field is renamed.
_RECORDS: dict[str, tuple[type, str]] = {
    "table_rule": (TableRule, "formula columns prediction features group_counts positive"),
    "threshold_formula": (ThresholdFormula, "default_threshold cell_thresholds model"),
    "shifted_formula": (ShiftedFormula, "outcome propensities by_outcome coefficients"),
    "probability_model": (ProbabilityModel, "predictor columns with_score stack"),
    "predictor": (Predictor, "scorer link fold_count"),
    "link": (Link, "is_binary center scale limits"),
    "ensemble": (Ensemble, "ridge trees stack member_losses"),
    "ridge_members": (RidgeMembers, "linear terms splines score_limit offset_scale"),
    "spline_terms": (SplineTerms, "basis loadings curves products is_allowed"),
    "trees": (Trees, "model round_count losses"),
    "stack": (Stack, "intercept weights"),
    "basis": (Basis, "encoders"),
    "numeric_encoder": (NumericEncoder, "bounds center scale knots knot_ranks has_missing"),
    "categorical_encoder": (CategoricalEncoder, "levels"),
    "columns": (Rereader, "readers codes file_options"),
    "number_reader": (NumberReader, "decimal_mark missing unit undisclosed_is_missing"),
    "date_reader": (DateReader, "date_order missing unit undisclosed_is_missing"),
    "duration_reader": (
        DurationReader,
        "decimal_mark missing unit undisclosed_is_missing unit_days",
    ),
    "label_reader": (LabelReader, "missing remark undisclosed_is_missing"),
    "numeric_label_reader": (NumericLabelReader, "numbers"),
    "bin_reader": (BinReader, "numbers edges"),
    "numeric_date_reader": (NumericDateReader, "numbers is_compact"),
    "period_reader": (PeriodReader, "dates period"),
    "blank_as_negative_reader": (BlankAsNegativeReader, "labels"),
    "reversed_score_reader": (ReversedScoreReader, "numbers offset"),
}
_RECORD_TYPES = {cls: name for name, (cls, _) in _RECORDS.items()}

# Each class of 0.2.0, its successor, and the old attributes that are the successor's arguments.
_LEGACY_CLASSES: dict[str, tuple[type, str]] = {
    "remedies.rules.rule.TableRule": (
        TableRule,
        "formula columns prediction features sensitive positive",
    ),
    "remedies.rules.formulas.Cutoffs": (ThresholdFormula, "common own refitted"),
    "remedies.rules.formulas.Shifted": (
        ShiftedFormula,
        "outcome propensities by_outcome coefficients",
    ),
    "remedies.rules.refitting.Learnt": (ProbabilityModel, "predictor columns with_score stack"),
    "nuisances.crossfit.Predictor": (Predictor, "scorer link fold_count"),
    "nuisances.crossfit.Link": (Link, "binary centre scale limits"),
    "nuisances.ensemble.Ensemble": (Ensemble, "smooth trees stack member_losses"),
    "nuisances.ensemble.Smooth": (RidgeMembers, "linear terms splines limit head_start"),
    "nuisances.splines.Terms": (SplineTerms, "basis loadings curves products allowed"),
    "nuisances.boosting.Trees": (Trees, "model rounds losses"),
    "nuisances.stacking.Stack": (Stack, "intercept weights"),
    "nuisances.basis.Basis": (Basis, "encoders"),
    "nuisances.basis.Numeric": (NumericEncoder, "fences centre scale knots knot_ranks has_missing"),
    "nuisances.basis.Categorical": (CategoricalEncoder, "levels"),
    "nuisances.user_models.UserLearner": (UserLearner, "estimator argument seed as_frame"),
    "nuisances.user_models.UserModels": (UserModels, "learner encode link models"),
    "tables.rows.Feature": (Feature, "name levels whole has_missing"),
    "tables.rereading.Rereader": (Rereader, "readers codes reading"),
    "tables.readers.Numbers": (NumberReader, "form missing unit undisclosed"),
    "tables.readers.Dates": (DateReader, "form missing unit undisclosed"),
    "tables.readers.Durations": (DurationReader, "form missing unit undisclosed days"),
    "tables.readers.Labels": (LabelReader, "missing remark undisclosed"),
    "tables.readers.NumberLabels": (NumericLabelReader, "numbers"),
    "tables.readers.Bands": (BinReader, "numbers cuts"),
    "tables.readers.NumberedDates": (NumericDateReader, "numbers is_compact"),
    "tables.readers.Periods": (PeriodReader, "dates period"),
    "tables.readers.Ticks": (BlankAsNegativeReader, "labels"),
}
# The attributes of these classes are public and keep their names, and functions have none.
_LEGACY_ALIASES = {
    "remedies.rules.rule.Rule": Rule,
    "options.Reading": ReadOptions,
    "remedies.rules.refitting._whole_frame": build_full_frame,
    "nuisances.user_models._frame": encode_as_frame,
    "nuisances.user_models._matrix": encode_as_matrix,
}
# What pickle needs for arrays, trees and built-in values, under protocols 0 to 5.
_ALLOWED_GLOBALS = {
    "builtins": "bytearray bytes frozenset object range set slice",
    "__builtin__": "bytearray bytes frozenset object xrange set slice",
    "copy_reg": "_reconstructor",
    "_codecs": "encode",
    "datetime": "date datetime",
    "numpy": "dtype ndarray",
    "numpy._core.multiarray": "_reconstruct scalar",
    "numpy._core.numeric": "_frombuffer",
    "xgboost.core": "Booster",
}


def save_rule(rule: Rule, path: str | os.PathLike[str]) -> None:
    """Write a fitted `rule` atomically. See `Rule.save`."""
    try:
        content = {"rule": _encode_value(rule.rule_), "options": _encode_options(rule.options)}
    except TypeError as error:
        raise InputError(
            f"This rule cannot be saved as JSON: {error}. A rule that decides by a scikit-learn "
            "estimator, such as learner=, can only be pickled."
        ) from None
    target = Path(path).expanduser()
    if target.is_file() and _FORMAT.encode() not in _read_file(target, _HEADER_SIZE):
        raise InputError(f"{path} exists, and is not a saved rule. Give another path.")
    header = {"format": _FORMAT, "format_version": _FORMAT_VERSION}
    document = header | {"sha256": _compute_checksum(content)} | content
    write_atomically(target, json.dumps(document, allow_nan=False) + "\n")


def load_rule(path: str | os.PathLike[str]) -> Rule:
    """Read a rule that `result.rule.save` wrote. No code in the file is run.

    Args:
        path: The JSON file.

    Returns:
        A fitted scikit-learn classifier that gives the same decisions as the saved one.

    Raises:
        InputError: If the file cannot be read, is not a rule, is damaged, or has a newer format
            than this release reads.

    Example:
        >>> import evenhand as eh
        >>> result.rule.save("rule.json")  # doctest: +SKIP
        >>> eh.load_rule("rule.json").predict("applicants.csv")  # doctest: +SKIP
        array([1, 0, 1])
    """
    try:
        document = json.loads(_read_file(path))
    except (json.JSONDecodeError, UnicodeDecodeError):
        raise InputError(
            f"{path} is not valid JSON. If it is a rule that 0.2.0 pickled, open it with "
            "migrate_rule. Otherwise it is damaged: restore it from a copy."
        ) from None
    if not isinstance(document, dict) or document.get("format") != _FORMAT:
        raise InputError(f"{path} is not a rule. Give a file that result.rule.save wrote.")
    if (version := document.get("format_version")) != _FORMAT_VERSION:
        raise InputError(
            f"{path} has format_version={version!r}, and this release reads {_FORMAT_VERSION}. "
            "Upgrade Evenhand."
        )
    content = {name: document.get(name) for name in ("rule", "options")}
    if document.get("sha256") != _compute_checksum(content):
        raise InputError(
            f"{path} is damaged or was edited: its content does not match its sha256. Restore it "
            "from a copy."
        )
    return Rule(_decode_value(content["options"])).set_table_rule(_decode_value(content["rule"]))


def migrate_rule(path: str | os.PathLike[str], *, trusted: bool = False) -> Rule:
    """Open a `result.rule` that Evenhand 0.2.0 pickled. The file is left unchanged.

    Args:
        path: The pickle file, which may be compressed with gzip.
        trusted: By default, the pickle may name only Evenhand's classes, arrays and trees. A rule
            from `remedy(learner=...)` also holds that estimator, and needs `True`. The file can
            then run any code, as with `pickle.load`.

    Returns:
        A rule of this release that gives the same decisions. Store it with its `save` method.

    Raises:
        InputError: If the file cannot be read, is damaged, is not a rule of 0.2.0, or names another
            class while `trusted` is false.

    Example:
        >>> import evenhand as eh
        >>> eh.migrate_rule("rule.pickle").save("rule.json")  # doctest: +SKIP
    """
    content = _read_file(path)
    try:
        if content.startswith(b"\x1f\x8b"):
            content = gzip.decompress(content)
        rule = _LegacyUnpickler(content, trusted).load()
        if not isinstance(rule, Rule):
            raise TypeError(f"it holds a {type(rule).__name__}")
        rule.__dict__.update(_convert_legacy_value(rule.__dict__))
    except InputError:
        raise
    except Exception as error:  # Unpickling damaged data can raise any exception.
        raise InputError(
            f"{path} is damaged, or is not a rule that 0.2.0 pickled: {error}. A rule that "
            "result.rule.save wrote opens with load_rule."
        ) from error
    return rule


def _read_file(path: str | os.PathLike[str], max_size: int = -1) -> bytes:
    try:
        with Path(path).expanduser().open("rb") as file:
            return file.read(max_size)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None


def _compute_checksum(content: object) -> str:
    """Return a hash that does not depend on the file's whitespace or order of keys."""
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def _encode_options(options: Mapping[str, object] | None) -> dict[str, object]:
    """Encode the `options` that JSON can hold. Decisions depend on none of the others."""
    items = []
    for name, value in (options or {}).items():
        try:
            items.append([name, _encode_value(value)])
        except TypeError as error:
            warnings.warn(f"The option {name} is not saved: {error}.", stacklevel=4)
    return {"type": "mapping", "items": items}


def _encode_value(value: object) -> object:
    """Return `value` as JSON data, or raise `TypeError`."""
    match value:
        # NumPy's scalars keep their type, which sets the precision of arithmetic with them.
        case np.ndarray() | np.generic() if value.dtype.kind in "biufU":
            values = _encode_value(value.ravel().tolist())
            return {"type": "array", "dtype": value.dtype.str, "shape": value.shape, "data": values}
        case float() if not math.isfinite(value):
            return {"type": "float", "value": repr(value)}
        case None | int() | float() | str():
            return value
        case list() | range():
            return list(map(_encode_value, value))
        case tuple():
            return {"type": "tuple", "items": list(map(_encode_value, value))}
        case Set():
            return {"type": "set", "items": sorted(map(_encode_value, value), key=repr)}
        case Mapping():
            return {"type": "mapping", "items": _encode_value(list(map(list, value.items())))}
        case ReadOptions():
            return {"type": "file_options", "options": _encode_options(value.as_dict())}
        case Booster():
            # As text, since XGBoost's JSON may hold NaN.
            return {"type": "xgboost", "model": value.save_raw("json").decode()}
    return _encode_record(value)


def _encode_record(record: Any) -> dict[str, object]:
    if (name := _RECORD_TYPES.get(type(record))) is None:
        raise TypeError(f"it holds a {type(record).__name__}")
    values = (_encode_value(getattr(record, field.name)) for field in fields(record))
    return {"type": name, **dict(zip(_RECORDS[name][1].split(), values, strict=True))}


def _decode_value(data: Any) -> Any:
    """Invert `_encode_value`."""
    match data:
        case list():
            return list(map(_decode_value, data))
        case {"type": "array"}:
            return np.array(_decode_value(data["data"]), data["dtype"]).reshape(data["shape"])[()]
        case {"type": "float"}:
            return float(data["value"])
        case {"type": "tuple" | "set" | "mapping" as name}:
            container = {"tuple": tuple, "set": frozenset, "mapping": dict}[name]
            return container(_decode_value(data["items"]))
        case {"type": "file_options"}:
            return ReadOptions(**_decode_value(data["options"]))
        case {"type": "xgboost"}:
            return Booster({"nthread": 1}, model_file=bytearray(data["model"], "utf-8"))
        case {"type": name}:
            cls, keys = _RECORDS[name]
            return cls(*(_decode_value(data[key]) for key in keys.split()))
    return data


class _LegacyState:
    """The attributes of a pickled object whose class was `legacy_name`."""

    legacy_name: ClassVar[str]


class _LegacyUnpickler(pickle.Unpickler):
    """Reads the classes of 0.2.0 as `_LegacyState`. Unless `is_trusted`, it imports nothing but
    `_ALLOWED_GLOBALS`."""

    def __init__(self, content: bytes, is_trusted: bool) -> None:
        super().__init__(io.BytesIO(content))
        self._is_trusted = is_trusted

    def find_class(self, module: str, name: str) -> object:
        if module.startswith("evenhand."):
            legacy_name = f"{module.removeprefix('evenhand.')}.{name}"
            if legacy_name in _LEGACY_CLASSES:
                return type(name, (_LegacyState,), {"legacy_name": legacy_name})
            if legacy_name in _LEGACY_ALIASES:
                return _LEGACY_ALIASES[legacy_name]
            raise pickle.UnpicklingError(f"it names {module}.{name}")
        if self._is_trusted or name in _ALLOWED_GLOBALS.get(module, "").split():
            return super().find_class(module, name)
        raise InputError(
            f"The pickle names {module}.{name}, and loading that could run any code. A rule from "
            "learner= holds such classes. If you trust the file, pass trusted=True."
        )


def _convert_legacy_value(value: Any) -> Any:
    """Return `value` with each `_LegacyState` in it converted to its successor."""
    if isinstance(value, _LegacyState):
        cls, names = _LEGACY_CLASSES[value.legacy_name]
        return cls(*(_convert_legacy_value(vars(value)[name]) for name in names.split()))
    if isinstance(value, partial):
        return partial(value.func, *_convert_legacy_value(value.args), **value.keywords)
    if type(value) is dict:
        return {key: _convert_legacy_value(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_convert_legacy_value, value))
    return value

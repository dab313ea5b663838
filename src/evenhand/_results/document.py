"""The rows and the document that every analysis returns, and their JSON form."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import TYPE_CHECKING, Any, Self

import msgspec

from evenhand._errors import InputError
from evenhand._results.migrations import migrate_document
from evenhand.details import About, Details, Run

if TYPE_CHECKING:
    import polars as pl

SCHEMA_VERSION = 1
# How the note of a row with no estimate begins. The reason follows.
NOT_ESTIMABLE = "not estimable: "


@dataclass(frozen=True)
class Row:
    """One estimate. What cannot be estimated has no `estimate`, and the reason in `note`."""

    metric: str
    attribute: tuple[str, ...]
    group: tuple[str, ...] | None = None
    reference: tuple[str, ...] | None = None
    feature: str | None = None
    estimate: float | None = None
    se: float | None = None
    low: float | None = None
    high: float | None = None
    p_value: float | None = None
    n: int = 0
    note: str | None = None
    simultaneous_low: float | None = None
    simultaneous_high: float | None = None
    adjusted_p_value: float | None = None
    outcome_class: str | None = None
    stratum: tuple[str, ...] | None = None
    model: str | None = None
    stage: str | None = None

    def updated(self, **changes: object) -> Row:
        """Return a copy with `changes`. It is several times faster than `dataclasses.replace`."""
        row = object.__new__(Row)
        vars(row).update(vars(self), **changes)
        return row


FIGURES, LABEL_FIELDS, _TEXT_FIELDS = (
    tuple(name for name, hint in Row.__annotations__.items() if hint.startswith(prefix))
    for prefix in ("float", "tuple", "str")
)
_get_figures = attrgetter(*FIGURES)


def parse_subject(entry: About) -> Row:
    """Return what an entry of `details` is about, as a row with no estimate."""
    subject = {key: entry.get(key) for key in About.__annotations__}
    return _parse_row(subject | {"metric": entry.get("metric") or ""})


def describe_subject(row: Row) -> About:
    """Return the keys by which an entry of `details` names the comparison of `row`."""
    return {
        "attribute": list(row.attribute),
        "group": None if row.group is None else list(row.group),
        "reference": None if row.reference is None else list(row.reference),
        "outcome_class": row.outcome_class,
        "stratum": None if row.stratum is None else list(row.stratum),
        "model": row.model,
        "stage": row.stage,
    }


class _Version(msgspec.Struct):
    schema_version: int


class _Schema(msgspec.Struct):
    """A stored document. A later release may add keys without raising the version."""

    rows: list[Row]
    notes: list[str]
    run: Run
    details: Details = msgspec.field(default_factory=Details)


@dataclass(frozen=True, repr=False)
class ResultDocument:
    """Estimates, notes, what reproduces the run, and the details that are not estimates.

    `people` has a row for each person, if that was asked for, and `rule` is the classifier that
    `remedy` found for a model. Neither is part of the JSON.
    """

    rows: list[Row]
    notes: list[str]
    run: Run
    details: Details = field(default_factory=Details)
    people: pl.DataFrame | None = field(default=None, compare=False)
    rule: Any = field(default=None, compare=False)

    @classmethod
    def from_dict(cls, document: dict[str, Any]) -> Self:
        """Return the result that `to_dict` of this or an earlier release gave.

        Raises:
            ValueError: if `document` does not follow the schema.
        """
        version = msgspec.convert(document, _Version, strict=False).schema_version
        if version > SCHEMA_VERSION:
            raise InputError(
                f"This result has schema version {version}, and this Evenhand reads up to version "
                f"{SCHEMA_VERSION}. Upgrade Evenhand."
            )
        document = migrate_document(document)
        valid = msgspec.convert(document, _Schema, strict=False)
        # The originals keep any keys that the schema does not know.
        return cls(valid.rows, valid.notes, document["run"], document.get("details", {}))

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON document. It names the input file, but not its directory."""
        document = {
            "schema_version": SCHEMA_VERSION,
            "rows": _to_builtins([vars(row) for row in self.rows]),
            "notes": list(self.notes),
            "run": _to_builtins(self.run),
            "details": _to_builtins(self.details),
        }
        (document["run"].get("input") or {}).pop("path", None)
        return document

    def as_stored(self) -> ResultDocument:
        """Return what saving and loading would give. Rows that would not change are shared."""
        rows = [row if _is_stored(row) else _parse_row(vars(row)) for row in self.rows]
        document = replace(self, rows=[]).to_dict()
        return ResultDocument(rows, document["notes"], document["run"], document["details"])

    def to_json(self) -> str:
        """Return the JSON document as text."""
        return json.dumps(self.to_dict(), indent=1, allow_nan=False) + "\n"

    def to_frame(self) -> pl.DataFrame:
        """Return a polars frame with one row for each estimate.

        Each list of labels is also there as one text, such as `group_label`, to filter by.
        """
        import polars as pl

        schema: dict[str, pl.DataType] = dict.fromkeys(Row.__annotations__, pl.Float64())
        schema |= dict.fromkeys(LABEL_FIELDS, pl.List(pl.String))
        schema |= dict.fromkeys(_TEXT_FIELDS, pl.String()) | {"n": pl.Int64()}
        frame = pl.DataFrame(_to_builtins([vars(row) for row in self.rows]), schema=schema)
        return frame.with_columns(pl.col(*LABEL_FIELDS).list.join(" & ").name.suffix("_label"))


def _is_stored(row: Row) -> bool:
    """Only strata make rows by the thousand, and saving changes those only at an open bound."""
    return type(row.stratum) is tuple and math.isfinite(sum(filter(None, _get_figures(row))))


def _parse_row(fields: Mapping[str, object]) -> Row:
    return msgspec.convert(_to_builtins(fields), Row, strict=False)


def _to_builtins(value: object) -> Any:
    """Return a copy in JSON's types. JSON has no infinity, so an open bound becomes null."""
    if value is None or type(value) in (str, int):
        return value
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    if isinstance(value, dict | Mapping):
        return {str(key): _to_builtins(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_to_builtins(item) for item in value]
    return _to_builtins(value.tolist()) if hasattr(value, "tolist") else value

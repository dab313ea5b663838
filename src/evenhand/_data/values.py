"""Outcomes, decisions, predictions and scores: their kind, and which labels count as 1."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Literal

from evenhand._data.column_statistics import ColumnStatistics
from evenhand._data.roles import ResolvedRoles, get_base_role
from evenhand._data.schema import Schema
from evenhand._errors import Answer, InputError, Question
from evenhand._io.options import split_commas, to_list
from evenhand._io.readers import (
    BlankAsNegativeReader,
    LabelReader,
    NumberReader,
    NumericLabelReader,
    ReversedScoreReader,
)
from evenhand._io.text import (
    BLANK_LABEL,
    format_label,
    match_labels,
    parse_booleans,
    suggest_closest,
    to_key,
)
from evenhand._phrasing import list_names
from evenhand._vocabulary import recognize_adverse, recognize_log_base

_MAX_LISTED_LABELS = 10
_MAX_LOGARITHM = 50


@dataclass(frozen=True)
class ValueColumn:
    """How an outcome, decision, prediction or score is encoded.

    Attributes:
        classes: The labels in the order of their codes; empty for a continuous column.
        positive: The text that names all labels that count as 1, as in "1 or 2".
        low, high: The minimum and maximum of the encoded values.
        codes: The code of each label's key.
        reversal_offset: A reversed score is encoded as this number minus the score.
    """

    name: str
    kind: Literal["binary", "classes", "continuous"]
    classes: tuple[str, ...]
    positive: str | None
    minimum: float
    maximum: float
    codes: dict[str, float] = field(default_factory=dict, repr=False, compare=False)
    reversal_offset: float | None = None

    def convert_scale(self, value: float) -> float:
        """Convert `value` from the input's scale to the encoded scale, or back."""
        return value if self.reversal_offset is None else self.reversal_offset - value

    @property
    def log_base(self) -> float | None:
        """The base, if the column is named as a logarithm and is small enough to be one."""
        is_small = self.kind == "continuous" and max(-self.minimum, self.maximum) < _MAX_LOGARITHM
        return recognize_log_base(self.name) if is_small else None

    @property
    def positives(self) -> tuple[str, ...]:
        """The labels that count as 1 in a binary column."""
        if self.kind != "binary":
            return ()
        if not self.codes:  # Aggregated decisions have no labels in the table.
            return self.classes[-1:]
        return tuple(label for label in self.classes if self.codes.get(to_key(label), 1))

    @property
    def negatives(self) -> list[str]:
        """The labels that are not among `positives`."""
        return [label for label in self.classes if label not in self.positives]


def revise_readers(schema: Schema, statistics: ColumnStatistics) -> Schema:
    """Return `schema` with the readers that depend on a column's values: those that reverse a
    score, and those that read a blank as negative. It is the same object if there are none."""
    roles, readers = schema.roles, dict(schema.readers)
    for full_role, name in roles.values.items():
        role, reader = get_base_role(full_role), readers[name]
        if roles.declared.reverse_score and role in ("prediction", "score"):
            if not isinstance(reader, NumberReader):
                raise InputError(
                    f"reverse_score needs numbers, and the {role} {name!r} holds labels. Name those"
                    " that count as 1 with prediction_positive= instead.",
                    option="reverse_score",
                )
            # A probability becomes that of the opposite outcome.
            is_probability = all(0 <= number <= 1 for number in statistics.extremes[name])
            readers[name] = ReversedScoreReader(
                reader, float(role == "prediction" and is_probability)
            )
        elif _are_blanks_negative(full_role, roles, statistics):
            label_reader = (
                NumericLabelReader(reader) if isinstance(reader, NumberReader) else reader
            )
            assert isinstance(label_reader, LabelReader | NumericLabelReader)
            readers[name] = BlankAsNegativeReader(label_reader)
    return schema if readers == schema.readers else replace(schema, readers=readers)


def _are_blanks_negative(
    full_role: str, roles: ResolvedRoles, statistics: ColumnStatistics
) -> bool:
    """They are if `blanks` says so, or if the column has only the labels that `positive` names.
    Dropping them would then leave a rate of 100% in every group."""
    role, name, blanks = get_base_role(full_role), roles.values[full_role], roles.declared.blanks
    has_blanks = statistics.dropped[f"missing {full_role}"] or statistics.blank_counts[name]
    if role in ("score", "pay") or roles.is_aggregated or not has_blanks or blanks == "exclude":
        return False
    labels = _list_labels(name, statistics)
    booleans = _get_booleans(labels)
    if blanks == "negative" and (role in ("outcome", "decision") or len(labels) == 1):
        if name in statistics.extremes and len(labels) > 2:
            raise InputError(
                f"blanks='negative' is for yes or no, and the {role} {name!r} is an amount."
                " Omit it.",
                option="blanks",
            )
        return True
    if not labels or (full_role != role == "decision" and booleans == {False}):
        return False  # A later stage that nobody passed.
    positives = split_commas(
        roles.declared.get_positive(role), partial(match_labels, labels=labels)
    )
    if len({label for value in positives for label in match_labels(value, labels)}) == len(labels):
        return True
    if len(booleans or labels) == 1:
        shown = f", {labels[0]!r}," if booleans or name in statistics.label_counts else ""
        opposite = {"blanks": "negative"} if booleans == {True} else {"positive": labels[0]}
        answers = [
            Answer("a blank means the opposite", opposite),
            Answer("it means unknown", {"blanks": "exclude"}),
        ]
        evidence = f"The {role} {name!r} has one value{shown} beside blanks."
        raise InputError.from_questions(Question("blanks", [name], evidence, answers))
    return False


def _list_labels(name: str, statistics: ColumnStatistics) -> list[str]:
    """Return the labels of a categorical column, or the extremes of a numeric one as text."""
    if name in statistics.extremes:
        return list(map(format_label, sorted(statistics.extremes[name])))
    return list(statistics.get_labels(name).values())


def _get_booleans(labels: list[str]) -> set[bool]:
    """Return the truth values of `labels`, or an empty set unless all mean yes or no."""
    return set((parse_booleans(labels) or {}).values())


def build_value_columns(schema: Schema, statistics: ColumnStatistics) -> dict[str, ValueColumn]:
    """Return the encoding of each value role's column."""
    roles, declared = schema.roles, schema.roles.declared
    columns: dict[str, ValueColumn] = {}
    # The outcome comes first, since a prediction of labels takes its encoding.
    for full_role in sorted(roles.values, key=lambda role: role != "outcome"):
        role, name = get_base_role(full_role), roles.values[full_role]
        outcome = columns.get("outcome")
        numbers, labels = sorted(statistics.extremes.get(name, ())), _list_labels(name, statistics)
        if role == "outcome" and len(_get_booleans(labels) or labels) == 1:
            raise InputError(
                f"The outcome {name!r} is constant: every usable row has {list_names(labels)}, so"
                " there is no gap to measure. Check the column, or name another."
            )
        positive = None if role == "score" else declared.get_positive(role)
        if role == "decision" and (roles.is_aggregated or not labels):
            column = ValueColumn(name, "binary", ("0", "1"), "1", 0, 1)
        elif isinstance(reader := schema.readers[name], ReversedScoreReader):
            bounds = numbers[0], numbers[-1]
            column = ValueColumn(name, "continuous", (), None, *bounds, {}, reader.offset)
        elif role == "prediction" and declared.prediction_positive is not None:
            column = _encode_declared(role, name, labels, positive, "prediction_positive")
        elif numbers and not _are_labels(role, labels, positive, outcome):
            column = ValueColumn(name, "continuous", (), None, numbers[0], numbers[-1])
        elif outcome and outcome.kind != "continuous" and role in ("prediction", "target"):
            column = _encode_like_outcome(role, name, labels, outcome)
        elif positive is not None:
            column = _encode_declared(role, name, labels, positive, "positive")
        else:
            column = _encode_undeclared(role, name, labels)
        if role == "outcome" and column.minimum == 1 == column.maximum:
            raise InputError(
                f"positive names every value of the outcome {name!r}, so there is no gap to"
                " measure. Leave out those that count as 0."
            )
        columns[full_role] = column
    return {role: columns[role] for role in roles.values}


def _are_labels(
    role: str, numbers: list[str], positive: object, outcome: ValueColumn | None
) -> bool:
    """Return whether a numeric column with the extremes `numbers` holds class labels."""
    if len(numbers) > 2:
        return False
    if role in ("outcome", "decision"):
        return True
    if outcome and outcome.kind == "continuous" and role == "prediction":
        return False
    if set(numbers) <= {"0", "1"}:
        return True
    if outcome:
        return len(outcome.classes) == 2 and set(numbers) <= set(outcome.classes)
    return any(match_labels(value, numbers) for value in to_list(positive))


def _encode_declared(
    role: str, name: str, labels: list[str], positive: object, option: str
) -> ValueColumn:
    """Return a binary column in which the labels that `positive` names count as 1."""
    values = split_commas(positive, partial(match_labels, labels=labels))
    matches = {format_label(value): match_labels(value, labels) for value in values}
    positives = list(dict.fromkeys(label for matched in matches.values() for label in matched))
    # A numeric code in a list need not occur. A word that is close to a label is a typo.
    absent = [word for word in matches if not matches[word]]
    typos = [w for w in absent if not positives or (not w.isdigit() and suggest_closest(w, labels))]
    # A decision that selects nobody has no positive value, and is a valid finding.
    if not values or (typos and len(labels) > 1):
        typo = typos[0] if typos else ""
        raise InputError(
            f"{option} is {typo!r}, which never occurs in the {role} {name!r}."
            f"{suggest_closest(typo, labels)} Give one of {list_names(labels)}.",
            option=option,
        )
    return _build_binary(name, labels, positives, " or ".join(matches))


def _encode_undeclared(role: str, name: str, labels: list[str]) -> ValueColumn:
    """Recognize yes and no or ±1, ask which of few labels is positive, or return classes."""
    nonblank = [label for label in labels if label != BLANK_LABEL]
    if booleans := parse_booleans(nonblank):
        yes_label = {"no": "yes", "n": "Y", "false": "True"}.get(to_key(nonblank[0]), "1")
        return _build_binary(name, labels, list(filter(booleans.get, labels)), yes_label)
    if set(nonblank) == {"-1", "1"}:
        return _build_binary(name, labels, ["1"], "1")
    if len(labels) <= 2 or (role == "decision" and len(labels) <= _MAX_LISTED_LABELS):
        # A benefit is the likeliest answer.
        nonblank.sort(key=lambda label: recognize_adverse("", [label]) is not False)
        answers = [Answer(f"it is {label!r}", {"positive": label}) for label in nonblank]
        evidence = f"The {role} {name!r} has the values {list_names(labels)}. Which counts as 1?"
        raise InputError.from_questions(Question("positive", [name], evidence, answers))
    return _build_multiclass(name, labels, labels)


def _encode_like_outcome(
    role: str, name: str, labels: list[str], outcome: ValueColumn
) -> ValueColumn:
    matches = {label: match_labels(label, outcome.classes) for label in labels}
    unmatched = [label for label in labels if not matches[label] and label != BLANK_LABEL]
    if outcome.positive is not None:
        if not unmatched or (len(outcome.classes) > 2 and len(unmatched) < len(labels)):
            positives = [label for label in labels if set(outcome.positives) & set(matches[label])]
            return _build_binary(name, labels, positives, outcome.positive)
        if parse_booleans([label for label in labels if label != BLANK_LABEL]):
            return _encode_undeclared(role, name, labels)
    elif len(unmatched) < len(labels):
        return _build_multiclass(name, labels, [*outcome.classes, *unmatched])
    raise InputError(
        f"The {role} {name!r} has {list_names(unmatched)}, but the outcome {outcome.name!r} has"
        f" {list_names(outcome.classes)}. Give both the same labels, or name those that count as 1"
        " with prediction_positive=."
    )


def _build_binary(name: str, labels: list[str], positives: list[str], fallback: str) -> ValueColumn:
    """`fallback` names the positive class if `positives` is empty."""
    codes = {to_key(label): float(label in positives) for label in labels}
    classes = (*(label for label in labels if label not in positives), *(positives or [fallback]))
    low, high = min(codes.values()), max(codes.values())
    shown = positives[:1] if len(_get_booleans(positives)) == 1 else positives
    return ValueColumn(name, "binary", classes, " or ".join(shown) or fallback, low, high, codes)


def _build_multiclass(name: str, labels: list[str], classes: list[str]) -> ValueColumn:
    codes = {to_key(label): float(code) for code, label in enumerate(classes)}
    used = [codes[to_key(label)] for label in labels]
    return ValueColumn(name, "classes", tuple(classes), None, min(used), max(used), codes)

"""Choose a reader for each column, by its role and the first partition that has values in it."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np

from evenhand._arrays import Floats
from evenhand._data.roles import ResolvedRoles, get_base_role
from evenhand._errors import Answer, InputError, Question
from evenhand._io.columns import (
    DateColumn,
    NestedColumn,
    RawColumn,
    TextColumn,
    all_start_with_letter,
)
from evenhand._io.options import to_list
from evenhand._io.readers import (
    BinReader,
    Conventions,
    DateReader,
    LabelReader,
    NumberReader,
    NumericDateReader,
    NumericLabelReader,
    PeriodReader,
    Reader,
    infer_reader,
)
from evenhand._io.source import Partition, read_first_nonblank
from evenhand._io.text import MISSING_NUMBER_KEYS, WEEK_PATTERN, format_label, to_key
from evenhand._vocabulary import has_word, is_identifier_name, is_not_stated, is_recognized

# A column with more distinct numbers is a measurement, and one with more distinct days needs a
# period. The lower limit is for a sensitive column of fractions or of mostly unique numbers.
MAX_NUMERIC_LEVELS, _MAX_SPARSE_LEVELS, _MAX_DAY_LEVELS = 20, 5, 100
_SEX_CODES = MISSING_NUMBER_KEYS | {"m", "f", "u", "x", "o", "n"}
_LABEL_PATTERN = re.compile(r"[a-df-z]|^\d{4}-\d\d$")
_WEEK = f"(?i)^(?:{WEEK_PATTERN})$"

MIN_PERSON_COUNT = 10
# In fewer rows, any column may be free of repeats.
_MIN_UNIQUE_ROWS = 20
# A run of consecutive integers of this length is not one of ages or years.
_MIN_ROW_NUMBER_RUN = 200
# The mean number of words, or of characters, from which a column is prose and not labels.
_PROSE_WORD_COUNT, _PROSE_LENGTH = 7, 50
_SAMPLED_TEXT_COUNT = 2_000


@dataclass(frozen=True)
class Schema:
    """The reader of each parsed column, and the reason why each `excluded` one is no feature."""

    roles: ResolvedRoles
    readers: dict[str, Reader]
    excluded: dict[str, str]


def infer_schema(
    roles: ResolvedRoles,
    shared: Conventions,
    partitions: Sequence[Partition],
    keys: Collection[str],
) -> Schema:
    """Return the schema. `keys` identify people or clusters, and so are no default features."""
    readers: dict[str, Reader] = {}
    excluded = dict(roles.excluded)
    column_roles = {name: role for role, name in (roles.values | roles.design).items()}
    # `where` may leave few rows in the first partition.
    largest, *others = sorted(partitions, key=lambda partition: -partition.row_count)
    largest = largest.with_cache()
    raw_columns = largest.read_columns(roles.columns)  # A file loads its columns fastest together.
    sample_count: float = largest.row_count
    if (name := roles.design.get("counts")) is not None:
        with largest.locate_errors(name):
            counts = shared.infer_number_reader(raw_columns[name], name).read(raw_columns[name])
        sample_count = float(np.nansum(counts))
    for name in roles.columns:
        column, partition = read_first_nonblank(name, [largest, *others])
        inference = _ReaderInference(name, column, roles, shared.for_column(name))
        with partition.locate_errors(name):
            if name in column_roles:
                readers[name] = inference.infer_for_role(get_base_role(column_roles[name]))
            elif name in roles.sensitive:
                readers[name] = inference.infer_sensitive()
            elif name in roles.by:
                readers[name] = inference.infer_stratum()
            elif name in roles.extras.values():
                readers[name] = inference.conventions.infer_number_reader(column, name)
            elif name in keys and not roles.has_named_features:
                excluded[name] = "identifier"
            elif isinstance(reader_or_reason := inference.infer_feature(sample_count), str):
                excluded[name] = reader_or_reason
            else:
                readers[name] = reader_or_reason
    return Schema(roles, readers, excluded)


@dataclass(frozen=True, eq=False)
class _ReaderInference:
    """The rules, one for each kind of role, that choose the reader of the column `name`."""

    name: str
    column: RawColumn
    roles: ResolvedRoles
    conventions: Conventions

    def _infer_from_values(self) -> NumberReader | LabelReader:
        if self.name in self.roles.categorical:
            return self.conventions.build_label_reader()
        is_value = self.name in self.roles.values.values()
        return infer_reader(self.column, self.name, self.conventions, strict=is_value)

    def infer_for_role(self, role: str) -> Reader:
        """Return the reader of a value column or a column of the sampling design."""
        if role == "cluster":
            return self.conventions.build_label_reader()
        is_numeric = role in ("weights", "counts", "score", "pay") or self.roles.is_aggregated
        if is_numeric and not isinstance(self.column, DateColumn):
            return self.conventions.infer_number_reader(self.column, self.name)
        reader, declared = self._infer_from_values(), self.roles.declared
        positives = {to_key(format_label(value)) for value in to_list(declared.get_positive(role))}
        has_labels = role in ("outcome", "decision") or (
            role == "prediction" and declared.prediction_positive is not None
        )
        # A class such as "60 months" is not a quantity if `positive` names it.
        names_label = any(word[:1].isdigit() and _LABEL_PATTERN.search(word) for word in positives)
        if has_labels and names_label and isinstance(self.column, TextColumn):
            reader = self.conventions.build_label_reader()
        if isinstance(reader, DateReader):
            raise InputError(
                f"Column {self.name!r} holds dates. As {role}, give numbers or labels."
            )
        if isinstance(reader, LabelReader):
            # R writes a missing outcome as NA, which must not count as a "no".
            return replace(reader, missing_keys=reader.missing_keys | ({"na"} - positives))
        return NumericLabelReader(reader) if has_labels and positives else reader

    def infer_sensitive(self) -> Reader:
        name, column, roles = self.name, self.column, self.roles
        missing = self.conventions.missing_keys | {
            to_key(format_label(label)) for label in roles.unknown[name]
        }
        are_labels = False
        if roles.has_groups and isinstance(column, TextColumn):
            keys = set(map(to_key, column.factorized.labels))
            missing |= {to_key(label) for label in column.factorized.labels if is_not_stated(label)}
            if {"m", "f", "u"} <= keys <= _SEX_CODES:
                missing |= {"u"}
            # Groups such as "20s" or "2024-Q1" keep their labels.
            keys -= MISSING_NUMBER_KEYS | missing
            are_labels = len(keys) <= MAX_NUMERIC_LEVELS and any(map(_LABEL_PATTERN.search, keys))
        conventions = replace(self.conventions, missing_keys=missing)
        if name in roles.cuts and not isinstance(column, DateColumn):
            numeric_reader = replace(
                conventions.infer_number_reader(column, name), undisclosed_is_missing=True
            )
            return BinReader(numeric_reader, roles.cuts[name])
        if are_labels:
            return replace(conventions.build_label_reader(), undisclosed_is_missing=True)
        reader = replace(self, conventions=conventions)._infer_from_values()
        reader = replace(reader, undisclosed_is_missing=roles.has_groups)
        if isinstance(reader, LabelReader) or not roles.has_groups:
            return reader
        if isinstance(reader, DateReader):
            raise InputError(
                f"Sensitive column {name!r} holds dates. Turn them into ages or years, and give"
                " cuts."
            )
        self._validate_discrete(reader.read(column))
        return NumericLabelReader(reader)

    def _validate_discrete(self, numbers: Floats) -> None:
        """Raise a question if a sensitive column has too many distinct `numbers` to be groups."""
        name, roles, distinct = self.name, self.roles, _find_distinct(numbers)
        is_sparse = len(distinct) > len(numbers) / 2 and "counts" not in roles.design
        is_quantity = is_sparse or (distinct % 1).any()
        if len(distinct) <= (_MAX_SPARSE_LEVELS if is_quantity else MAX_NUMERIC_LEVELS):
            return
        cuts = {other: list(points) for other, points in roles.cuts.items()}
        cuts[name] = [float(f"{np.median(distinct):.2g}")]
        answers = [
            Answer("it is a quantity, cut it into groups, as with", {"cuts": cuts}),
            Answer("its numbers are codes", {"categorical": [*roles.categorical, name]}),
        ]
        evidence = (
            f"Sensitive column {name!r} is continuous. It needs cuts, except in `sensitivity`."
        )
        raise InputError.from_questions(Question("cuts", [name], evidence, answers))

    def infer_stratum(self) -> Reader:
        name, column, period = self.name, self.column, self.roles.declared.period
        reader = self._infer_from_values()
        if isinstance(reader, LabelReader):
            return reader
        if (
            not period
            and isinstance(column, TextColumn)
            and column.strings.str.contains(_WEEK).any()
        ):
            return self.conventions.build_label_reader()
        distinct = _find_distinct(reader.read(column))
        if isinstance(reader, DateReader):
            if period is None and len(np.unique(np.floor(distinct))) > _MAX_DAY_LEVELS:
                raise InputError(
                    f"The by column {name!r} holds dates. Give period as month, quarter or year."
                )
            return PeriodReader(reader, period or "day")
        # Beside other `by` columns, such numbers are as likely to be postcodes or stores.
        if period and len(distinct) and (len(self.roles.by) == 1 or has_word(name, "date")):
            for dates in (NumericDateReader(reader, False), NumericDateReader(reader, True)):
                if not np.isnan(dates.to_days(distinct)).any():
                    return PeriodReader(dates, period)
        if len(distinct) > MAX_NUMERIC_LEVELS and (distinct % 1).any():
            raise InputError(
                f"The by column {name!r} is continuous. Give a column of bands or categories. If"
                " its numbers are codes, name it in categorical=."
            )
        return NumericLabelReader(reader)

    def infer_feature(self, sample_count: float) -> Reader | str:
        """Return the reader, or the reason why the column is not a default feature."""
        name, column, roles = self.name, self.column, self.roles
        is_default = not roles.has_named_features and name not in roles.categorical
        is_code = is_recognized(name, "category") or is_recognized(name, "person")
        if is_default and isinstance(column, NestedColumn):
            return "lists, records or bytes"
        if is_default and (reason := classify_identifier(name, column, sample_count)):
            return reason
        if is_default and isinstance(column, TextColumn):
            if _is_name_part(name, roles):
                return "identifier"
            if not is_code and is_free_text(column):
                return "free text"
        if (is_code or is_identifier_name(name)) and may_be_codes(column):
            return self.conventions.build_label_reader()
        reader = self._infer_from_values()
        if not is_default or isinstance(reader, DateReader):
            return reader
        if isinstance(reader, LabelReader):
            is_unique = isinstance(column, TextColumn) and is_nearly_unique(column, sample_count)
            return "identifier" if is_unique else reader
        return "row number" if is_row_number(name, reader.read(column), sample_count) else reader


def classify_identifier(name: str, column: RawColumn, sample_count: float) -> str | None:
    """Return "identifier" or "row number" if `name` suggests one and the values agree.

    The column is not parsed, so that none of its values can raise an error.
    """
    concepts = "category", "row_number", "person", "person_name"
    concept = next((concept for concept in concepts if is_recognized(name, concept)), None)
    if not (concept or is_identifier_name(name)) or not may_be_codes(column):
        return None
    if isinstance(column, TextColumn):
        distinct_count, is_filled = len(column.factorized.labels), column.factorized.codes >= 0
    else:
        assert isinstance(column, np.ndarray)
        distinct_count, is_filled = len(_find_distinct(column)), ~np.isnan(column)
    if concept == "row_number":
        is_unique = distinct_count >= sample_count or distinct_count > max(sample_count / 5, 30)
        return "row number" if is_unique else None
    if concept == "category":
        # However rare a category's levels are, the people who share one can be compared.
        min_count = max(0.99 * sample_count * is_filled.mean(), _MIN_UNIQUE_ROWS)
    elif concept is None:
        min_count = min(max(0.9 * sample_count * is_filled.mean(), _MIN_UNIQUE_ROWS), sample_count)
    else:
        min_count = 0 if concept == "person_name" else min(MIN_PERSON_COUNT, sample_count)
    return "identifier" if distinct_count >= min_count else None


def _is_name_part(name: str, roles: ResolvedRoles) -> bool:
    parts = {"first", "last"}
    return to_key(name) in parts and parts <= set(map(to_key, (*roles.features, *roles.excluded)))


def may_be_codes(column: RawColumn) -> bool:
    """Return whether `column` holds words or integers."""
    if isinstance(column, TextColumn):
        return all_start_with_letter(column.strings) or are_integers(
            column.plain_numbers.to_numpy()
        )
    return isinstance(column, np.ndarray) and are_integers(column)


def is_nearly_unique(column: TextColumn, sample_count: float) -> bool:
    """Return whether nearly every record has a distinct text, as with names or remarks."""
    filled_count = sample_count * np.mean(column.factorized.codes >= 0)
    return bool(
        filled_count >= _MIN_UNIQUE_ROWS and len(column.factorized.labels) >= 0.9 * filled_count
    )


def is_free_text(column: TextColumn) -> bool:
    """Return whether `column` holds remarks: long texts, or shorter ones that end as sentences
    do, or that seldom repeat."""
    texts = column.strings.drop_nulls().head(_SAMPLED_TEXT_COUNT)
    if column.is_categorical or not len(texts):
        return False
    word_count = texts.str.count_matches(r"\p{L}{2,}").to_numpy().mean()
    if word_count >= _PROSE_WORD_COUNT or texts.str.len_chars().to_numpy().mean() >= _PROSE_LENGTH:
        return True
    if word_count < _PROSE_WORD_COUNT / 2:
        return False
    sizes = np.bincount(column.factorized.codes + 1)[1:]
    is_sentence = texts.str.contains(r"[.!?]\s*$").to_numpy()
    return bool(is_sentence.mean() > 0.5 or (sizes == 1).sum() > sizes.sum() / 2)


def is_row_number(name: str, numbers: Floats, sample_count: float) -> bool:
    """Return whether `numbers` are consecutive integers in any order, and not named as a rank."""
    row_count = len(numbers)
    if row_count < _MIN_UNIQUE_ROWS / 2 or sample_count > row_count or has_word(name, "rank"):
        return False
    first = numbers.min()
    if first not in (0, 1) and row_count < _MIN_ROW_NUMBER_RUN:
        return False
    is_run = numbers.max() - first == row_count - 1
    return bool(is_run and are_integers(numbers) and len(np.unique(numbers)) == row_count)


def are_integers(numbers: Floats) -> bool:
    """Return whether all but NaN are integers. A short prefix decides most fractional columns."""
    return not any((np.floor(values) < values).any() for values in (numbers[:64], numbers))


def _find_distinct(numbers: Floats) -> Floats:
    return np.unique(numbers[~np.isnan(numbers)])

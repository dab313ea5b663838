"""Select the rows to parse: all but totals, duplicates and those that `where` excludes."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import polars as pl

from evenhand._arrays import Bools, Ints
from evenhand._data.keys import hash_rows, mark_first_occurrences
from evenhand._data.roles import Header, ResolvedRoles, Roles, resolve_roles
from evenhand._data.totals import TotalDetector
from evenhand._errors import InputError
from evenhand._io import limits
from evenhand._io.columns import RawColumn, TextColumn, are_columns_equal
from evenhand._io.options import CONDITION_EXAMPLE, sanitize_condition, split_by_column
from evenhand._io.readers import Conventions, DateReader, LabelReader, NumberReader, infer_reader
from evenhand._io.source import Partition, Source, read_first_nonblank, strip_column_number
from evenhand._io.text import format_label, parse_booleans, to_key
from evenhand._options import ReadOptions
from evenhand._parallel import run_jobs

# The reasons for which rows are dropped, as the run record has them.
TOTAL_REASON, WHERE_REASON, DUPLICATE_REASON = "total or footnote", "excluded by where", "duplicate"

_QUOTED = re.compile(r"""'(?:[^']|'')*'|"(?:[^"]|"")*"|`[^`]*`""")
_COMPARISON = r"""["`]?\s*(?:[=<>!]+|(?:\s|\b)(?:not\s+)?(?:in|i?like|between)\b)[\s(]*"""
_ORDERING = r"""["`]?\s*(?:[<>]=?|between)\s*"""
# These periods sort chronologically as text.
_PERIOD = r"(?i)^\d{4}(?:-\d\d|-?q\d|-?w\d\d)$"


class Selection:
    """The columns and rows of `source` that take part in an analysis.

    Attributes:
        partitions: The nonempty partitions of the selected rows. They load the columns that have a
            role, and the `extra_columns`.
        dropped: The number of other rows, by reason.
    """

    def __init__(
        self,
        source: Source,
        declared: Roles,
        reading: ReadOptions,
        extra_columns: Sequence[str] = (),
    ) -> None:
        self.source, self.reading, self.header = source, reading, Header(source.names)
        self.conventions = _build_conventions(source, reading, self.header)
        roles = resolve_roles(declared, self.header, reading.categorical)
        where = None if declared.where is None else _RowFilter(declared.where, self.header)
        where_columns = list(where.columns.values() if where else ())
        copies = _find_copies([*roles.columns, *roles.excluded, *where_columns], source.names)
        keys = [*roles.person, *roles.cluster_columns]
        for name in (*roles.columns, *keys, *where_columns):
            if name in source.column_errors:
                raise InputError(source.column_errors[name])
        # A total's label is in the leftmost columns, whether or not the analysis uses them.
        searched = list(dict.fromkeys([*source.names[: 2 * source.is_small], *roles.columns]))
        self._columns = list(
            dict.fromkeys([*searched, *keys, *copies, *extra_columns, *where_columns])
        )
        self.dropped = Counter[str]()
        self._all_partitions = self._open_partitions(len(searched))
        self._drop_totals(searched, roles)
        if where:
            where.infer_readers(self._all_partitions, self.conventions, roles.categorical)
            masks = run_jobs(_RowFilter.mark_rows, where, self._all_partitions, "Selecting rows")
            self._keep_rows(list(masks), WHERE_REASON)
            if not self.partitions:
                raise InputError(
                    f"No row meets where: {where.text!r}. Check its values against the table's."
                )
        if declared.duplicates == "drop":
            is_first = mark_first_occurrences(hash_rows(source.names, self.reopen(source.names)))
            ends = np.cumsum([partition.row_count for partition in self._all_partitions])
            self._keep_rows(np.split(is_first, ends[:-1]), DUPLICATE_REASON)
        self.roles = _exclude_copies(roles, copies, self.partitions)

    @property
    def partitions(self) -> list[Partition]:
        return [partition for partition in self._all_partitions if partition.row_count]

    def get_partitions(self, columns: Sequence[str]) -> list[Partition]:
        """Return partitions that load `columns`. The source is reopened only if necessary."""
        return self.partitions if set(columns) <= set(self._columns) else self.reopen(columns)

    def reopen(self, columns: Sequence[str]) -> list[Partition]:
        """Return uncached partitions of the same rows that load `columns`."""
        pairs = zip(self._all_partitions, self.source.get_partitions(columns), strict=True)
        return [replace(old, load=new.load, cache=None) for old, new in pairs if old.row_count]

    def _open_partitions(self, column_count: int) -> list[Partition]:
        """Return the source's partitions, with caches if they are few and small."""
        partitions = self.source.get_partitions(self._columns)
        if not partitions:
            raise InputError("The table has column names but no rows. Check the export.")
        cell_count = column_count * sum(partition.row_count for partition in partitions)
        if len(partitions) <= (
            limits.MAX_CACHED_PARTITIONS if cell_count <= limits.MAX_CACHED_CELLS else 1
        ):
            return [partition.with_cache() for partition in partitions]
        return list(partitions)

    def _drop_totals(self, columns: list[str], roles: ResolvedRoles) -> None:
        last = self._all_partitions[-1]
        [indices] = run_jobs(_find_total_rows, (columns, roles), [last])
        row_mask = np.ones(last.row_count, bool)
        row_mask[indices] = False
        self._all_partitions[-1] = last.select_rows(row_mask)
        self.dropped += Counter({TOTAL_REASON: len(indices)})

    def _keep_rows(self, row_masks: Sequence[Bools], reason: str) -> None:
        self._all_partitions = list(map(Partition.select_rows, self._all_partitions, row_masks))
        self.dropped += Counter({reason: sum(int(np.count_nonzero(~mask)) for mask in row_masks)})


def _build_conventions(source: Source, reading: ReadOptions, header: Header) -> Conventions:
    shared, by_column = split_by_column(reading.missing)
    return Conventions(
        frozenset(to_key(format_label(value)) for value in shared),
        reading.decimal,
        reading.date_order,
        source.decimal,
        source.is_semicolon_separated,
        {
            header.find_column(name, "missing"): frozenset(
                to_key(format_label(value)) for value in values
            )
            for name, values in by_column.items()
        },
    )


def _find_total_rows(shared: tuple[list[str], ResolvedRoles], partition: Partition) -> Ints:
    names, roles = shared
    detector = TotalDetector(partition.read_columns(names), roles, partition.row_count)
    return np.flatnonzero(detector.mark_rows())


def _find_copies(used: Sequence[str], names: Sequence[str]) -> dict[str, str]:
    """Map each later column that repeats the name of a `used` column to that column."""
    originals, used_names = {name: strip_column_number(name) for name in names}, set(used)
    return {
        name: first for name, first in originals.items() if first != name and first in used_names
    }


def _exclude_copies(
    roles: ResolvedRoles, copies: Mapping[str, str], partitions: Sequence[Partition]
) -> ResolvedRoles:
    """An equal copy is not a feature. One that differs may be, but cannot share another role."""
    excluded = {}
    for name, first in copies.items():
        if first in roles.excluded:
            excluded[name] = "excluded"
        elif all(
            are_columns_equal(*partition.read_columns([first, name]).values())
            for partition in partitions
        ):
            excluded[name] = "repeated column"
        elif roles.has_named_features or first not in roles.features:
            raise InputError(
                f"The table has duplicate column names: the columns named {first!r} differ. Rename"
                " or remove one of them."
            )
    excluded = {name: reason for name, reason in excluded.items() if name in roles.features}
    features = [name for name in roles.features if name not in excluded]
    return replace(roles, features=features, excluded=roles.excluded | excluded)


class _RowFilter:
    """A SQL condition, which polars parses and evaluates on the parsed columns.

    Attributes:
        text: The condition, with one spelling for each string literal.
        columns: The table's column for each identifier in the condition.
    """

    def __init__(self, condition: str, header: Header) -> None:
        self._literals: dict[str, str] = {}
        self._readers: dict[str, NumberReader | LabelReader] = {}
        self.text = _QUOTED.sub(self._normalize_literal, sanitize_condition(condition))
        try:
            expression = pl.sql_expr(f"({self.text})")
        except pl.exceptions.PolarsError:
            raise InputError(
                f"where is not a SQL condition: {self.text!r}. Put text in single quotes and names"
                f" with spaces in double quotes, {CONDITION_EXAMPLE}."
            ) from None
        identifiers = expression.meta.root_names()
        if not identifiers:
            raise InputError(f"where must judge each row by its own columns, {CONDITION_EXAMPLE}.")
        try:
            self.columns = {name: header.find_column(name, "where") for name in identifiers}
        except InputError as error:
            message = f"{error} In where, text goes in single quotes."
            raise InputError(message, option="where") from None

    def _normalize_literal(self, match: re.Match[str]) -> str:
        if not match[0].startswith("'"):
            return match[0]
        literal = match[0][1:-1].replace("''", "'")
        return "'" + self._literals.setdefault(to_key(literal), literal).replace("'", "''") + "'"

    def _is_followed_by(self, identifier: str, pattern: str) -> bool:
        return bool(re.search(rf"(?<!\w){re.escape(identifier)}{pattern}", self.text, re.I))

    def infer_readers(
        self, partitions: list[Partition], shared: Conventions, categorical: list[str]
    ) -> None:
        """Read each column as the type that it is compared with, so a code may be 12 or '12'."""
        for identifier, name in self.columns.items():
            column, _ = read_first_nonblank(name, partitions)
            conventions = shared.for_column(name)
            with_text = self._is_followed_by(identifier, _COMPARISON + "'")
            with_number = self._is_followed_by(identifier, _COMPARISON + r"[-+.]?\d")
            is_ordered = with_text and self._is_followed_by(identifier, _ORDERING + "'")
            reader = infer_reader(column, name, conventions, strict=False)
            if isinstance(reader, DateReader):
                if with_number:
                    raise InputError(
                        f"where compares the dates in {name!r} with a number. Write a date as"
                        " '2024-01-31'."
                    )
                is_period = (
                    isinstance(column, TextColumn) and column.strings.str.contains(_PERIOD).all()
                )
                if is_period and any(re.match(_PERIOD, literal) for literal in self._literals):
                    reader = conventions.build_label_reader()
            elif is_ordered and isinstance(reader, NumberReader):
                raise InputError(
                    f"where compares the numbers in {name!r} with text. Leave out the quotes."
                )
            elif with_text or (name in categorical and not with_number):
                reader = conventions.build_label_reader()
            elif with_number and not (
                isinstance(column, TextColumn) and parse_booleans(column.factorized.labels)
            ):
                reader = conventions.infer_number_reader(column, name)
            self._readers[identifier] = reader

    def mark_rows(self, partition: Partition) -> Bools:
        """Return a mask of the rows that meet the condition.

        Text among numbers is an error only in a row that the rest of the condition leaves null.
        """
        raw_columns = partition.read_columns(list(dict.fromkeys(self.columns.values())))
        columns, invalid_masks = {}, {}
        for identifier, reader in self._readers.items():
            name = self.columns[identifier]
            column = raw_columns[name]
            with partition.locate_errors(name):
                if isinstance(reader, LabelReader):
                    columns[identifier] = self._read_labels(identifier, reader, column)
                    continue
                if isinstance(column, TextColumn):
                    numbers, is_invalid = reader.parse(column.strings)
                    invalid_masks[identifier] = column.map_to_rows(is_invalid, False)
                    column = column.map_to_rows(numbers, np.nan)
                columns[identifier] = read_series(reader, column)
        try:
            result = pl.DataFrame(columns).sql(f"select ({self.text}) from self").to_series()
        except pl.exceptions.PolarsError as error:
            cause = str(error).partition("\n")[0][:200]
            raise InputError(f"where cannot be applied ({cause}). Check its types.") from None
        if result.dtype != pl.Boolean:
            raise InputError(f"where must be true or false for each row, {CONDITION_EXAMPLE}.")
        for identifier, is_invalid in invalid_masks.items():
            if (is_undecided := is_invalid & result.is_null().to_numpy()).any():
                name, undecided = self.columns[identifier], partition.select_rows(is_undecided)
                with undecided.locate_errors(name):
                    self._readers[identifier].read(undecided.read_columns([name])[name])
        return result.fill_null(False).to_numpy()

    def _read_labels(self, identifier: str, reader: LabelReader, column: RawColumn) -> pl.Series:
        """Spell each category as the condition does, or else as most of its rows do."""
        coded = reader.read(column)
        row_counts = np.bincount(coded.codes + 1, minlength=len(coded.labels) + 1)[1:].tolist()
        label_counts = Counter[str]()
        for label, row_count in zip(coded.labels, row_counts, strict=True):
            label_counts[label] += row_count
        spellings = {to_key(label): label for label, _ in reversed(label_counts.most_common())}
        spellings |= self._literals
        levels = pl.Series([spellings[to_key(label)] for label in coded.labels], dtype=pl.String)
        booleans = parse_booleans(list(+label_counts))
        if booleans and not self._is_followed_by(identifier, rf"[\"`]?\)*{_COMPARISON}'"):
            levels = pl.Series([booleans.get(label) for label in coded.labels], dtype=pl.Boolean)
        return levels.gather(pl.Series(coded.codes).replace(-1, None))


def read_series(reader: NumberReader, column: RawColumn) -> pl.Series:
    """Return `column` as a polars series of floats or dates, with null where it is missing."""
    series = pl.Series(reader.read(column), nan_to_null=True)
    return series.cast(pl.Int32).cast(pl.Date) if isinstance(reader, DateReader) else series

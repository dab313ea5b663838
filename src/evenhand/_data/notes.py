"""The notes that tell the user how the table was read."""

from collections.abc import Iterator, Mapping

from evenhand._data.column_statistics import ColumnStatistics, Level
from evenhand._data.schema import Schema
from evenhand._data.selection import DUPLICATE_REASON, TOTAL_REASON, WHERE_REASON, Selection
from evenhand._data.values import ValueColumn
from evenhand._io.readers import LabelReader
from evenhand._io.text import BLANK_LABEL, MISSING_NUMBER_KEYS, format_label, to_key
from evenhand._phrasing import format_count, list_names, quote_value
from evenhand._vocabulary import is_not_stated

_MAX_EXAMPLES = 3


def describe_dropped_rows(
    selection: Selection, statistics: ColumnStatistics, has_unlabelled: bool
) -> Iterator[str]:
    """With `has_unlabelled`, rows that lack an outcome are used by the metrics that need none."""
    dropped = selection.dropped
    if TOTAL_REASON in dropped:
        yield f"Left out {format_count(dropped[TOTAL_REASON], 'row')} of totals or footnotes."
    if DUPLICATE_REASON in dropped:
        yield f"Left out {format_count(dropped[DUPLICATE_REASON], 'row')} repeating an earlier row."
    if (where := selection.roles.declared.where) is not None:
        yield f"Left out {format_count(dropped[WHERE_REASON], 'row')} not meeting: {where}"
    for reason, row_count in statistics.dropped.items():
        is_partial = has_unlabelled and reason == "missing outcome"
        scope = ", from the metrics that need one" * is_partial
        yield f"Left out {format_count(row_count, 'row')} with a {reason}{scope}."


def describe_unknown_groups(schema: Schema, statistics: ColumnStatistics) -> Iterator[str]:
    for name in schema.roles.sensitive if schema.roles.has_groups else ():
        reader = schema.readers[name]
        words = (
            sorted(filter(is_not_stated, reader.missing_keys))
            if isinstance(reader, LabelReader)
            else []
        )
        words += [to_key(format_label(label)) for label in schema.roles.unknown[name]]
        if words := [word for word in dict.fromkeys(words) if word not in MISSING_NUMBER_KEYS]:
            yield f"In {name!r}, {list_names(words)} counts as unknown, and is no group."
        if (row_count := statistics.blank_counts[name]) and not schema.roles.membership:
            yield (
                f"{name!r} is unknown in {format_count(row_count, 'row')}, used for the other"
                " sensitive columns only."
            )


def describe_persons(columns: list[str], person_count: int, row_count: int) -> Iterator[str]:
    if columns:
        yield (
            f"Rows that share {list_names(columns)} are one person's:"
            f" {format_count(row_count, 'row')} hold "
            f"{format_count(person_count, 'person', 'people')}."
        )


def describe_columns(schema: Schema, excluded: Mapping[str, str]) -> Iterator[str]:
    """`excluded` has the reason why each of its columns is not a feature."""
    names_by_reason: dict[str, list[str]] = {}
    for name, reason in excluded.items():
        if reason != "excluded":
            names_by_reason.setdefault(reason, []).append(name)
    for reason, names in names_by_reason.items():
        yield f"Left out of the features ({reason}): {list_names(names)}."
    for name, reader in schema.readers.items():
        if isinstance(reader, LabelReader) and "mixed" in reader.remark and name not in excluded:
            yield (
                f"{name!r} mixes numbers and words, so it is read as categories. If the words"
                " mean no value, give them as missing=."
            )


def describe_spellings(
    schema: Schema,
    statistics: ColumnStatistics,
    labels: Mapping[str, Mapping[str, str]],
    group_levels: Mapping[str, list[Level]],
) -> Iterator[str]:
    """`labels` has each categorical column's labels by key."""
    for name in labels:
        is_shown = name in (*schema.roles.sensitive, *schema.roles.values.values())
        if not is_shown and len(labels[name]) == len(statistics.label_counts[name]):
            continue
        levels = group_levels.get(name) or statistics.list_levels(name)
        merged = [level for level in levels if len(level.spellings) > 1]
        if merged and not is_shown:
            # A feature's value may identify a person.
            count = format_count(len(merged), "value")
            yield f"In {name!r}, spellings are read together for {count}."
        elif merged:
            examples = "; ".join(
                f"{list_names(level.spellings, _MAX_EXAMPLES)} as {quote_value(level.label)}"
                for level in merged[:_MAX_EXAMPLES]
            )
            omitted_count = len(merged) - _MAX_EXAMPLES
            suffix = f", and likewise {omitted_count:,} more" if omitted_count > 0 else ""
            yield f"In {name!r}, spellings of one value are read together: {examples}{suffix}."
        ambiguous = [level.label for level in levels if level.key in MISSING_NUMBER_KEYS]
        if ambiguous and is_shown:
            yield (
                f"In {name!r}, {list_names(ambiguous)} is read as a value of its own. If it means"
                " unknown, give it as missing=."
            )


def describe_positives(columns: Mapping[str, ValueColumn]) -> Iterator[str]:
    for role, column in columns.items():
        name, positive = column.name, column.positive
        if column.kind == "binary" and column.maximum == 0:
            yield f"No row of the {role} {name!r} has the positive value {positive!r}."
        elif column.kind == "binary" and (len(column.classes) > 2 or BLANK_LABEL in column.classes):
            yield f"In {name!r}, {positive!r} counts as 1, and {list_names(column.negatives)} as 0."

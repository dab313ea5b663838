"""Build the groups of the sensitive columns and the strata of the `by` columns."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from itertools import product

import numpy as np

from evenhand._data.column_statistics import ColumnStatistics, Level, validate_group_count
from evenhand._data.encoding import Combination
from evenhand._data.rows import Grouping, Strata
from evenhand._data.schema import MAX_NUMERIC_LEVELS, Schema
from evenhand._errors import InputError
from evenhand._io.options import split_commas
from evenhand._io.readers import BinReader, NumericLabelReader, PeriodReader
from evenhand._io.text import BLANK_LABEL, format_label, match_labels, suggest_closest, to_key
from evenhand._phrasing import list_names

_PERIOD_LABEL = re.compile(r"(?:fy ?)?(?:19|20)\d\d(?:[-/ ]?[qhmw]?\d\d?){0,2}")


def list_group_levels(name: str, schema: Schema, statistics: ColumnStatistics) -> list[Level]:
    """Return the groups of column `name`: bands and numbers ascending, others by descending size.

    Empty bands are included, as is a group none of whose rows is used.
    """
    reader = schema.readers[name]
    nonempty = {level.key: level for level in statistics.list_levels(name)}
    if len(nonempty) < 2:
        content = f"one group only, {list_names(level.label for level in nonempty.values())}"
        remedy = "Move the cuts" if isinstance(reader, BinReader) else "Give data with two or more"
        raise InputError(
            f"Sensitive column {name!r} has {content if nonempty else 'no values'} in the usable"
            f" rows, so there is nothing to compare. {remedy}, or name another column."
        )
    labels = reader.labels if isinstance(reader, BinReader) else statistics.group_labels[name]
    levels = list(
        ({to_key(label): Level.from_label(label) for label in labels} | nonempty).values()
    )
    if isinstance(reader, BinReader):
        return levels
    if isinstance(reader, NumericLabelReader):
        return sorted(levels, key=lambda level: float(level.label))
    return sorted(levels, key=lambda level: (-level.sample_count, level.key))


def build_groupings(
    levels: dict[str, list[Level]], references: Mapping[str, object], statistics: ColumnStatistics
) -> tuple[Grouping, ...]:
    """Return a grouping for each column of `levels` and, if several, for their intersection."""
    names = tuple(levels)
    validate_group_count(list(names), [len(groups) for groups in levels.values()])
    declared = {
        name: find_reference(name, label, levels[name]) for name, label in references.items()
    }

    def build_grouping(attribute: tuple[str, ...]) -> Grouping:
        cells = list(product(*(levels[name] for name in attribute)))
        indices = {tuple(level.key for level in cell): index for index, cell in enumerate(cells)}
        axes = list(map(names.index, attribute))
        counts = [0] * (len(cells) + 1)  # The last entry counts the rows with no group.
        for keys, count in statistics.cell_counts.items():
            counts[indices.get(tuple(keys[axis] for axis in axes), -1)] += count
        *sizes, unknown_count = counts
        # The reference is the largest cell that agrees with every declared reference.
        is_eligible = [
            all(declared.get(n, level) is level for n, level in zip(attribute, cell, strict=True))
            for cell in cells
        ]
        reference = int(np.where(is_eligible, sizes, -1).argmax())
        labels = tuple(tuple(level.label for level in cell) for cell in cells)
        return Grouping(attribute, labels, tuple(sizes), reference, unknown_count)

    attributes = [(name,) for name in names] + ([names] if len(names) > 1 else [])
    return tuple(map(build_grouping, attributes))


def find_reference(name: str, reference: object, levels: list[Level]) -> Level:
    """Return the nonempty level of column `name` that the argument `reference` names."""
    nonempty = {level.label: level for level in levels if level.sample_count}
    matches = [label for label in nonempty if to_key(label) == to_key(format_label(reference))]
    if matches := matches or match_labels(reference, nonempty):
        return nonempty[matches[0]]
    raise InputError(
        f"The reference {reference!r} is not a group of {name!r} with usable rows."
        f"{suggest_closest(format_label(reference), nonempty)} Give one of {list_names(nonempty)}.",
        option="reference",
    )


def build_strata(
    schema: Schema, statistics: ColumnStatistics
) -> tuple[Strata, dict[Combination, int]]:
    """Return the strata, and the code of each by its keys."""
    columns, declared, counts = schema.roles.by, schema.roles.declared, statistics.stratum_counts
    if declared.period and not any(
        isinstance(schema.readers[name], PeriodReader) for name in columns
    ):
        raise InputError(
            f"period cuts dates, and there are none in {list_names(columns)}. Give a column of"
            " dates as by, or leave period out. Numbers count as dates if all are YYYYMMDD, or"
            " Excel's serials of 1980 to 2050, in the only by column or one with 'date' in its "
            "name."
        )
    if empty := [name for name in columns if not statistics.label_counts[name]]:
        raise InputError(f"The by column {empty[0]!r} is empty in the usable rows. Name another.")
    if len(counts) > max(MAX_NUMERIC_LEVELS, counts.total() / 2):
        raise InputError(
            f"The values of {list_names(columns)} make {len(counts):,} strata of {counts.total():,}"
            " people, too fine to compare groups in. If a column is continuous, give bands of it."
            " Otherwise give a coarser column as by."
        )
    combinations = sorted(counts, key=lambda keys: list(map(_get_sort_key, keys)))
    lookups = list(map(statistics.get_labels, columns))
    labels = tuple(
        tuple(lookup.get(word, BLANK_LABEL) for lookup, word in zip(lookups, keys, strict=True))
        for keys in combinations
    )
    periodic = [i for i, keys in enumerate(lookups) if all(map(_PERIOD_LABEL.fullmatch, keys))]
    sizes = tuple(counts[keys] for keys in combinations)
    baselines = _find_baselines(declared.baseline, columns, labels)
    strata = Strata(tuple(columns), labels, sizes, baselines, max(periodic, default=None))
    return strata, {keys: code for code, keys in enumerate(combinations)}


def _get_sort_key(word: str) -> tuple[int, float | str]:
    """Order numbers by value, then text with "grade 2" before "grade 10", then blanks."""
    if re.fullmatch(r"-?\d+(?:\.\d+)?", word):
        return 0, float(word)
    return 1 + (word == BLANK_LABEL), re.sub(r"\d+", lambda digits: digits[0].zfill(20), word)


def _find_baselines(
    baseline: object, columns: Sequence[str], strata: Sequence[tuple[str, ...]]
) -> tuple[int, ...]:
    """Return the index of each stratum's baseline, or -1. `strata` has their labels.

    A `baseline` that fixes only some columns applies within each value of the others.
    """
    levels = [list(dict.fromkeys(labels)) for labels in zip(*strata, strict=True)]
    values = split_commas(
        baseline, lambda word: any(match_labels(word, labels) for labels in levels)
    )
    fixed: dict[int, str] = {}
    for value in values:
        free = [axis for axis in range(len(columns)) if axis not in fixed]
        if not free:
            raise InputError(
                f"baseline names one stratum. Give one value of {list_names(columns)}."
            )
        axes = [axis for axis in free if match_labels(value, levels[axis])]
        if not axes:
            choices = [label for axis in free for label in levels[axis]]
            raise InputError(
                f"The baseline {value!r} is not a value of {list_names(columns[i] for i in free)}."
                f"{suggest_closest(format_label(value), choices)} Give one of "
                f"{list_names(choices)}."
            )
        if len(axes) > 1 and len(values) < len(columns):
            raise InputError(
                f"The baseline {value!r} may be of {list_names(columns[i] for i in axes)}. Give a"
                " value for each by column, in their order."
            )
        fixed[axes[0]] = match_labels(value, levels[axes[0]])[0]
    indices = {labels: index for index, labels in enumerate(strata)}
    targets = (tuple(fixed.get(*entry) for entry in enumerate(labels)) for labels in strata)
    baselines = [indices.get(labels, -1) for labels in targets]
    if max(baselines) < 0:
        raise InputError(f"No usable row has {list_names(fixed.values())}. Give another baseline.")
    return tuple(-1 if target == index else target for index, target in enumerate(baselines))

"""Counts, lists and names, as errors, notes and reports write them."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

# What a table that was piped in is called.
STANDARD_INPUT = "standard input"
_MAX_VALUE_LENGTH, _MAX_NAME_LENGTH = 60, 300
_UNINFORMATIVE_LABEL = re.compile(r"[\W\d]*\w?[\W\d]*|yes|no|true|false|\d.*", re.IGNORECASE)
_RANGE = re.compile(r"(\S+ to )?under -?\d\S*|-?\d\S* and over")


def quote_value(value: str) -> str:
    return repr(value if len(value) <= _MAX_VALUE_LENGTH else value[:_MAX_VALUE_LENGTH] + "…")


def quote_name(name: str) -> str:
    r"""Return `name` in quotes, in a form that can be typed as an option: whole, and on one line.

    >>> quote_name("Base\npay")
    "'Base pay'"
    """
    return repr(" ".join(name.split())[:_MAX_NAME_LENGTH])


def list_names(words: Iterable[str], most: int = 10) -> str:
    """Return the quoted names, with a count in place of those past `max_count`."""
    names = list(words)
    shown = ", ".join(map(quote_name, names[:most]))
    return shown if len(names) <= most else f"{shown} and {len(names) - most:,} more"


def spell_count(count: int) -> str:
    return "three" if count == 3 else f"{count:,}"


def format_count(count: int, singular: str, plural: str | None = None) -> str:
    """Return `count` with its noun.

    >>> format_count(1, "row"), format_count(1200, "person", "people")
    ('1 row', '1,200 people')
    """
    return f"{count:,} {singular if count == 1 else plural or singular + 's'}"


def format_group(attribute: Sequence[str], group: Sequence[str]) -> str:
    """Return a group's unique name. A label that says nothing alone gets its column.

    >>> format_group(["sex", "veteran"], ["Female", "1"])
    'Female & veteran = 1'
    >>> format_group(["a", "b"], ["up & on", "off"])
    '"up & on" & off'
    """
    parts = []
    for column, label in zip(attribute, group, strict=True):
        part = label
        if _RANGE.fullmatch(label):
            part = f"{column} {label}"
        elif len(label) < 20 and _UNINFORMATIVE_LABEL.fullmatch(label):
            part = f"{column} = {label}"
        parts.append(f'"{part}"' if len(group) > 1 and "&" in part.split() else part)
    return " & ".join(parts)


class DisplayNames(NamedTuple):
    """`columns` maps a column to its name, and `values` a column to the names of its labels."""

    columns: dict[str, str]
    values: dict[str, dict[str, str]]

    def get_column(self, column: str) -> str:
        return self.columns.get(column, column)

    def get_label(self, column: str, label: str) -> str:
        return self.values.get(column, {}).get(label, label)

    def get_labels(self, columns: Sequence[str], labels: Sequence[str]) -> tuple[str, ...]:
        return tuple(map(self.get_label, columns, labels))

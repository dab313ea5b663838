"""Add the arrays and Series that were passed instead of column names to the table."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sized
from dataclasses import replace
from typing import Any

import numpy as np

from evenhand._data.roles import MULTI_COLUMN_ROLES, Roles, override_fields
from evenhand._errors import InputError
from evenhand._io.columns import are_columns_equal, to_raw_column
from evenhand._io.options import to_list
from evenhand._io.source import assign_columns, get_column, get_header, to_frame

# The column or columns under which each array argument joined the table, by keyword.
ArrayNames = dict[str, str | list[str]]

_LIST_OPTIONS = ("sensitive", "features", "by", "cluster", "person")
# The number of leading items that a quick check reads.
_PREFIX_LENGTH = 50


def attach_arrays(data: object, roles: Roles) -> tuple[object, Roles, ArrayNames]:
    """Return `data` with the arrays as columns, `roles` with their names, and those names."""
    arguments = {**roles.values, **roles.design}
    arguments |= {option: getattr(roles, option) for option in _LIST_OPTIONS} | {**roles.extras}
    if roles.applicants is not None:
        arguments["applicants"] = arguments.pop("counts")
    is_file = isinstance(data, str | os.PathLike)
    frame = None if data is None or is_file else to_frame(data)
    header = [] if frame is None else [str(name) for name in get_header(frame)]
    # A file's row count is not known yet, so a list beside it is a list of names.
    row_count = None if data is None else -1 if frame is None else len(frame)
    arrays = {role: v for role, v in arguments.items() if _is_array(role, v, header, row_count)}
    if not arrays:
        if data is None:
            raise InputError("There is no data. Give a table, or arrays in place of column names.")
        return data if is_file else frame, roles, {}
    if is_file:
        raise InputError(
            f"{next(iter(arrays))} is an array, and data is a file. Name a column of the file, or"
            " read the file into a frame first."
        )
    named = (to_list(value) for role, value in arguments.items() if role not in arrays)
    reserved = {str(name) for names in named for name in names}
    array_names: ArrayNames = {}
    for role, array in arrays.items():
        names = []
        for name, column in _iterate_columns(array):
            if column is not None:
                if not name or name in reserved:
                    name = _generate_name(role, {*reserved, *header})
                extended = assign_columns(frame, {name: column})
                # A copy of one of the table's columns is that column, which is then no feature.
                others = [] if name in header else [n for n in header if n not in reserved]
                original = next((n for n in others if _are_equal(extended, name, n)), None)
                frame, name = (extended, name) if original is None else (frame, original)
                reserved.add(name)
            names.append(name)
        is_list = (role in _LIST_OPTIONS and (len(names) > 1 or role != "cluster")) or (
            role in MULTI_COLUMN_ROLES and _contains_arrays(array)
        )
        if len(names) != 1 and not is_list:
            raise InputError(f"{role} has {len(names)} columns. Give one value for each row.")
        array_names[role] = names if is_list else names[0]
    values = {role: array_names.get(role, name) for role, name in roles.values.items()}
    extras = {role: str(array_names.get(role, name)) for role, name in roles.extras.items()}
    roles = replace(override_fields(roles, array_names), values=values, extras=extras)
    return frame, roles, array_names


def _is_array(role: str, argument: Any, header: list[str], row_count: int | None) -> bool:
    """Return whether `argument` holds values, as opposed to column names."""
    if not _is_sequence(argument):
        return False
    max_name_count = len(header) or _PREFIX_LENGTH
    if role in MULTI_COLUMN_ROLES and row_count is not None and isinstance(argument, list | tuple):
        if len(argument) > max_name_count or not all(isinstance(name, str) for name in argument):
            return True
        # A list of strings is a column of labels only if it is as long as the table.
        return len(argument) == row_count and not set(argument) <= set(header)
    if role not in _LIST_OPTIONS or isinstance(argument, Mapping) or hasattr(argument, "columns"):
        return True
    if _contains_arrays(argument) or getattr(argument, "ndim", 1) > 1:
        return True
    if len(argument) <= len(header) and all(str(name) in header for name in argument):
        return False
    # Any other list, unless it is as long as the table, contains a misspelt name.
    is_long_array = hasattr(argument, "dtype") and len(argument) > max_name_count
    return is_long_array or row_count in (None, len(argument))


def _is_sequence(value: object) -> bool:
    return isinstance(value, Sized) and not isinstance(value, str)


def _contains_arrays(value: object) -> bool:
    return isinstance(value, list | tuple) and any(
        hasattr(item, "dtype") and _is_sequence(item) for item in value[:_PREFIX_LENGTH]
    )


def _iterate_columns(array: Any) -> Iterator[tuple[str, object]]:
    """Yield each column's name ("" if it has none) and values (None for a name among arrays)."""
    if isinstance(array, str):
        yield array, None
    elif isinstance(array, Mapping) or hasattr(array, "columns"):
        names = array if isinstance(array, Mapping) else array.columns
        yield from ((str(name), array[name]) for name in names)
    elif _contains_arrays(array):
        for item in array:
            yield from _iterate_columns(item)
    elif np.ndim(array) == 2:
        yield from (("", column) for column in np.asarray(array).T)
    else:
        name = getattr(array, "name", None)
        yield name if isinstance(name, str) else "", array


def _generate_name(role: str, reserved: set[str]) -> str:
    names = (role, *(f"{role} {number}" for number in range(2, len(reserved) + 3)))
    return next(name for name in names if name not in reserved)


def _are_equal(frame: Any, first_name: str, second_name: str) -> bool:
    header = [str(name) for name in get_header(frame)]
    columns = [get_column(frame, header.index(name)) for name in (first_name, second_name)]
    prefixes = [to_raw_column(column.head(_PREFIX_LENGTH)) for column in columns]
    return are_columns_equal(*prefixes) and are_columns_equal(*map(to_raw_column, columns))

"""Validation and normalisation of the values of reading options, including `where`."""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from evenhand._errors import InputError
from evenhand._options import ReadOptions

CONDITION_EXAMPLE = """such as "Job family" = 'Sales' and year >= 2024"""

_SQL_KEYWORDS = """and or not in is null true false between like ilike case when then else end as
date timestamp interval int integer bigint float double real numeric decimal text varchar boolean
regexp rlike distinct""".split()  # noqa: SIM905
# These depend on one row only, so the result does not depend on how the table is partitioned.
SQL_FUNCTIONS = """abs ceil ceiling floor round sqrt pow power exp ln log log10 log2 mod sign
greatest least coalesce ifnull nullif if cast lower upper trim ltrim rtrim length left right substr
substring replace concat starts_with ends_with strpos regexp_like date date_part extract
strftime""".split()  # noqa: SIM905
_SQL_TOKEN = re.compile(
    r"""(?P<text>'(?:[^']|'')*')
    |(?P<phrase>\bextract\s*\(\s*[a-z]+\s+from\b|\bdistinct\s+from\b)
    |(?P<number>(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?(?!\w))
    |(?:(?P<quoted>"(?:[^"]|"")*"|`[^`]*`)|(?P<word>\w+))(?P<call>(?=\s*\())?
    |(?P<operator>(?!--|/\*)[-+*/%=<>!~(),:|\s])
    |(?P<other>.)""",
    re.VERBOSE | re.IGNORECASE | re.DOTALL,
)


def validate_reading_options(options: ReadOptions) -> None:
    """Raise `InputError` if `options.separator` or `options.encoding` is invalid."""
    separator = get_separator(options)
    if separator and (len(separator.encode()) != 1 or separator in '"\r\n'):
        raise InputError(f"separator is {separator!r}. Give one ASCII character, or 'tab'.")
    try:
        "a".encode(options.encoding or "utf-8")
    except LookupError:
        raise InputError(
            f"encoding {options.encoding!r} is unknown. Give one such as utf-8 or cp1252."
        ) from None


def get_separator(options: ReadOptions) -> str | None:
    """Return the character that `options.separator` names, or None if it is to be detected."""
    return "\t" if options.separator in ("tab", r"\t") else options.separator


def to_list(value: object) -> list[Any]:
    """Return `value` as a list: None is empty, and a string or other scalar is one item."""
    if value is None:
        return []
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]


def split_commas(value: object, is_known: Callable[[str], object]) -> list[Any]:
    """Return `to_list(value)`, with each string split at commas unless it `is_known` as a whole."""
    items = []
    for item in to_list(value):
        if isinstance(item, str) and "," in item and not is_known(item):
            items += [part.strip() for part in item.split(",")]
        else:
            items.append(item)
    return items


def split_by_column(value: object) -> tuple[list[object], dict[str, list[object]]]:
    """Return the items of an option that apply to all columns, and those given by column.

    >>> split_by_column([-99, {"age": 8888}])
    ([-99], {'age': [8888]})
    """
    shared, by_column = [], dict[str, list[object]]()
    for item in [value] if isinstance(value, Mapping) else to_list(value):
        if isinstance(item, Mapping):
            for name, values in item.items():
                by_column.setdefault(name, []).extend(to_list(values))
        else:
            shared.append(item)
    return shared, by_column


def sanitize_condition(condition: object) -> str:
    """Return the SQL `condition` with every word quoted that is no allowed keyword or function.

    The SQL parser can then take such a word only for a column, and never sees a subquery.

    >>> sanitize_condition("abs(k) >= 1 and job like 'a%'")
    'abs("k") >= 1 and "job" like \\'a%\\''

    Raises:
        InputError: for any other function, or a symbol that is no operator.
    """
    if not isinstance(condition, str):
        raise _build_condition_error(f"it is {condition!r}")
    depth = 0

    def sanitize_token(token: re.Match[str]) -> str:
        nonlocal depth
        word = (token["word"] or "").lower()
        if token["call"] is not None and word not in (*SQL_FUNCTIONS, *_SQL_KEYWORDS):
            functions = ", ".join(SQL_FUNCTIONS)
            raise _build_condition_error(f"{token[0]} is not among its functions: {functions}")
        if token["operator"] or token["phrase"]:
            depth += token[0].count("(") - token[0].count(")")
        if token["other"] or depth < 0:
            raise _build_condition_error(f"{token[0]!r} is out of place")
        is_column = word and word not in _SQL_KEYWORDS and token["call"] is None
        return f'"{token[0]}"' if is_column else token[0]

    return _SQL_TOKEN.sub(sanitize_token, condition)


def _build_condition_error(cause: str) -> InputError:
    requirement = f"where must be one SQL condition on each row's own columns, {CONDITION_EXAMPLE}"
    return InputError(f"{requirement}, but {cause}.", option="where")

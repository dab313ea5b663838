"""Parsers of strings: labels one at a time, and numbers, durations and dates in vectorised form.

A vectorised parser takes a polars Series of `n` strings, and returns shape (n,) with NaN for each
string that it cannot parse.
"""

import difflib
import re
import unicodedata
from collections.abc import Collection, Iterable
from functools import lru_cache

import numpy as np
import polars as pl

from evenhand._arrays import Floats
from evenhand._phrasing import quote_name
from evenhand._vocabulary import list_words

# Keys that mean missing even among categories. "NA" can be Namibia, and "None" an answer.
MISSING_LABEL_KEYS = frozenset({
    "", ".", "?", "n/a", "nan", "null", "<na>", r"\n",
    "#n/a", "#div/0!", "#value!", "#ref!", "#name?", "#num!", "#null!",
})  # fmt: skip
MISSING_NUMBER_KEYS = MISSING_LABEL_KEYS | {"na", "n.a", "nat", "none", "missing", *"-–—", "--"}
# The label of a blank that counts as a category.
BLANK_LABEL = "(blank)"

_BOOLEAN_BY_KEY = dict.fromkeys(list_words("yes"), True) | dict.fromkeys(list_words("no"), False)
_BOOLEAN_LABELS = {"true": "True", "false": "False"}
_INTEGER_WITH_POINT = re.compile(r"(-?(?:0|[1-9]\d*))\.0+")
# Padding of fixed-width exports, and zero-width characters in text pasted from the web.
_INVISIBLE = re.compile("[\x00\u200b\u200e\u200f\u2060\ufeff]")

_CURRENCY_CODE = r"USD|EUR|GBP|CHF|CAD|AUD|JPY|INR|SEK|NOK|DKK|PLN|Rs\.?|kr\.?|zł"
_CURRENCY = rf"(?:[A-Z]{{0,2}}\p{{Sc}}|{_CURRENCY_CODE})"
_NUMBER_BY_DECIMAL_MARK = {
    mark: rf"^[-+]?(?:(?:\d+|[1-9]\d{{0,2}}(?:[{grouping} '’]\d{{2,3}})*[{grouping} '’]\d{{3}})"
    rf"(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][-+]?\d+)?%?$"
    for mark, grouping in ((".", ","), (",", "."))
}
_UNAMBIGUOUS_DECIMAL = re.compile(r"-?(?:0([.,])\d+|\d+([.,])(?:\d\d?|\d{4,}))")

_MAX_QUANTITY_LENGTH = 64

_DATE_FORMATS = {
    r"^\d{4}-\d\d?-\d\d?$": "%Y-%m-%d",
    r"^\d{4}-[a-z]{3}-\d\d?$": "%Y-%b-%d",
    r"^\d\d?-[a-z]{3}-\d{4}$": "%d-%b-%Y",
    r"^[a-z]{3}-\d\d?-\d{4}$": "%b-%d-%Y",
    r"^\d{4}-w\d\d?-\d$": "%G-w%V-%u",
}
_DATE_ORDERS = {"dmy": "%d-%m-%Y", "mdy": "%m-%d-%Y"}
_YEAR = r"(?:19|20)\d\d"
_MONTH = "(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)"
_WEEK = "(?:w|wk|wee|week|cw|kw)"
WEEK_PATTERN = rf"{_YEAR}[-/ ]?{_WEEK}[- ]?\d\d?|{_WEEK}[- ]?\d\d?[-/, ]+{_YEAR}"
DATE_PATTERN = (
    rf"(?i:\w+[-/., ]+\w+[-/., ]+(?:\w+,? )?\d|{_YEAR}(?:[-/]\d|[- ]?[mq]\d|[- ]{_MONTH})"
    rf"|\d\d?[-/]{_YEAR}|\d\d?{_MONTH}\d\d|{_MONTH}[a-z]*[-/., '’]*\d\d|q\d[- ]{_YEAR}"
    rf"|{_YEAR}[年년]|{WEEK_PATTERN})"
)
_QUANTITY_PREFIX = re.compile(
    rf"\s*(?:{DATE_PATTERN}|P[T\d])|[^\w<>]*(?:(?:[A-Z]{{1,2}}\$|{_CURRENCY_CODE})\W*)?"
    r"\d(?![\d.,]*(?:\+| ?[-–] ?\d+$))"
)
# A unit after a number, as in "12 kg", "80kg" and "$25/hr". One letter more likely marks a code.
_UNIT = r"\s*/\s*\pL[\pL. ]*|\s+\pL[\pL./² ]*|\pL{2,}\.?"
_EXPONENT_BY_SUFFIX = {"[kK]": "e3", "M|mn|mio|million": "e6", "bn|billion": "e9"}
# The "k" of "43k p.a." is part of the number.
_WITH_UNIT = rf"(\d(?: ?(?:{'|'.join(_EXPONENT_BY_SUFFIX)})\b)?)({_UNIT})\s*$"

_DAYS_BY_TIME_UNIT = {
    "y|yrs?|years?": 365.25,
    "mos?|mths?|months?": 365.25 / 12,
    "w|wks?|weeks?": 7.0,
    "d|days?": 1.0,
    "h|hrs?|hours?": 1 / 24,
    "mins?|minutes?": 1 / 1_440,
    "s|secs?|seconds?": 1 / 86_400,
}
_DURATION = rf"(?:\d[\d.,]* ?(?:{'|'.join(_DAYS_BY_TIME_UNIT)}) )+"


@lru_cache(maxsize=2**17)
def normalize_label(label: str) -> str:
    """Return the display form of `label`: NFC, single spaces, and "True" or "False" capitalised."""
    label = _collapse_whitespace(unicodedata.normalize("NFC", label))
    return _BOOLEAN_LABELS.get(label.lower(), label)


@lru_cache(maxsize=2**17)
def to_key(label: str) -> str:
    """Return the comparison key of `label`, which ignores case, spacing, width and a final ".".

    >>> to_key(" MALE. "), to_key("2.0")
    ('male', '2')
    """
    label = _collapse_whitespace(unicodedata.normalize("NFKC", label).casefold())
    integer = _INTEGER_WITH_POINT.fullmatch(label)
    return integer[1] if integer else label.removesuffix(".") or label


def _collapse_whitespace(text: str) -> str:
    return " ".join(_INVISIBLE.sub("", text).split())


def format_label(value: object) -> str:
    """Return `value` as a label, with no decimals if it is an integral float.

    >>> format_label(1.0), format_label(0.25), format_label(True)
    ('1', '0.25', 'True')
    """
    return str(int(value)) if isinstance(value, float) and value.is_integer() else str(value)


def parse_booleans(labels: Collection[str]) -> dict[str, bool] | None:
    """Return the Boolean value of each of `labels`, or None unless all mean yes or no."""
    keys = set(map(to_key, labels))
    # "F" without a "T" is more likely a sex or a grade.
    if not keys <= _BOOLEAN_BY_KEY.keys() or keys in ({"f"}, {"t"}):
        return None
    return {label: _BOOLEAN_BY_KEY[to_key(label)] for label in labels}


def match_labels(value: object, labels: Collection[str]) -> list[str]:
    """Return the `labels` that equal `value`, where 1, 1.0, "1", True and "yes" are equal."""
    key = to_key(format_label(value))
    if key in _BOOLEAN_BY_KEY and (
        booleans := parse_booleans([label for label in labels if label != BLANK_LABEL])
    ):
        return [label for label, boolean in booleans.items() if boolean == _BOOLEAN_BY_KEY[key]]
    return [label for label in labels if to_key(label) == key]


def suggest_closest(name: str, choices: Iterable[str]) -> str:
    """Return " Did you mean ...?" with the closest of `choices` to `name`, or "" if none is."""
    by_key = {to_key(choice): choice for choice in choices}
    matches = difflib.get_close_matches(to_key(name), by_key, n=1)
    return f" Did you mean {quote_name(by_key[matches[0]])}?" if matches else ""


def may_be_quantity(label: str) -> bool:
    """Return whether `label` starts like a number or date. Most labels thus skip the parsers.

    >>> [may_be_quantity(label) for label in ("$1,200", "3 May 2020", ">50K", "18-24")]
    [True, True, False, False]
    """
    return _QUANTITY_PREFIX.match(label[:_MAX_QUANTITY_LENGTH]) is not None


def extract_units(strings: pl.Series) -> pl.Series:
    """Return the unit after each number in `strings`, in lower case and singular, or null."""
    unit = strings.str.extract(_WITH_UNIT, 2).str.to_lowercase()
    return unit.str.replace(r"^\s*per ", "/").str.replace_all(r"[ .]|s\.?\s*$", "")


def strip_unit(strings: pl.Series, unit: str) -> pl.Series:
    """Return `strings` with `unit` removed. Other units stay, so that they fail to parse."""
    stripped = strings.str.replace(_WITH_UNIT, "$1")
    return stripped.zip_with((extract_units(strings) == unit).fill_null(False), strings)


def parse_durations(strings: pl.Series, decimal: str) -> tuple[Floats, Floats]:
    """Return each duration in days, and the length in days of its largest unit (0 if none).

    >>> parse_durations(pl.Series(["2 weeks, 1 day", "36:00", "P1Y6M", "soon"]), ".")[0].tolist()
    [15.0, 1.5, 547.875, nan]
    """
    normalized = (
        strings.str.to_lowercase()
        .str.replace(r"^\s*p(\d|t)", "$1")
        .str.replace(r"(^|[ywdm])t(\d)", "$1 0h $2")
        .str.replace(r"(\d+):(\d\d):(\d\d(?:\.\d+)?)\s*$", "${1}h ${2}min ${3}s")
        .str.replace(r"(\d+):(\d\d)\s*$", "${1}h ${2}min")
        .str.replace_all(r"([a-z])(?:\(s\))?(?:[.,]? +and +|[.,]? +|\.?$|(\d))", "$1 $2")
        # A lone "m" is minutes after hours, and otherwise months.
        .str.replace(r"((?:h|hrs?|hours?) \d+ ?)m ", "${1}min ")
        .str.replace(r"(\d ?)m ", "${1}mo ")
        .str.strip_chars_start()
    )
    normalized = normalized.str.extract(f"^{_DURATION}$", 0)
    days, largest_unit = np.zeros(len(strings)), np.zeros(len(strings))
    for unit, unit_days in _DAYS_BY_TIME_UNIT.items():
        amounts = normalized.str.extract(rf"(\d[\d.,]*) ?(?:{unit}) ")
        has_unit = amounts.is_not_null().to_numpy()
        if has_unit.any():
            days += np.where(has_unit, parse_numbers(amounts, decimal) * unit_days, 0)
            largest_unit = np.where(has_unit & (largest_unit == 0), unit_days, largest_unit)
    return np.where(largest_unit > 0, days, np.nan), largest_unit


def parse_numbers(strings: pl.Series, decimal: str) -> Floats:
    """Parse numbers with the mark `decimal`, signs, currencies, digit grouping and percentages.

    12% is 0.12, as in a spreadsheet.

    >>> parse_numbers(pl.Series(["$52,000", "(1,200.50)", "12%", "43k", "1,5"]), ".").tolist()
    [52000.0, -1200.5, 0.12, 43000.0, nan]
    """
    if decimal == ",":
        return _parse_formatted_numbers(strings, decimal)
    plain = strings.cast(pl.Float64, strict=False)
    if plain.null_count() == strings.null_count():
        return plain.to_numpy()
    numbers = plain.to_numpy(writable=True)
    unparsed = np.flatnonzero(np.isnan(numbers))
    numbers[unparsed] = _parse_formatted_numbers(strings.gather(unparsed), decimal)
    return numbers


def _parse_formatted_numbers(strings: pl.Series, decimal: str) -> Floats:
    stripped = (
        pl.first()
        .str.normalize("NFKC")
        .str.strip_chars()
        .str.replace("−", "-", literal=True)
        .str.replace(rf"\s*{_CURRENCY}\s*", "")
        .str.replace(r"^[~≈] ?(\d)", "$1")
        .str.replace(r"(\d)[.,][-–]$", "$1")
        .str.replace(r"^\((.*)\)$", "-$1")
        .str.replace(r"^([^-+]*[\d%])\s*-$", "-$1")
        .str.replace(r"\s+%$", "%")
    )
    for suffix, exponent in _EXPONENT_BY_SUFFIX.items():
        stripped = stripped.str.replace(rf"(\d) ?(?:{suffix})$", "${1}" + exponent)
    digits = (
        pl.first()
        .str.extract(_NUMBER_BY_DECIMAL_MARK[decimal], 0)
        .str.replace_all(rf"[^-+\deE%{decimal}]", "")
        .str.replace_many({",": ".", "%": "e-2"})
    )
    return _evaluate_expressions(strings, stripped, digits)


def _evaluate_expressions(strings: pl.Series, normalize: pl.Expr, parse: pl.Expr) -> Floats:
    """Apply `normalize`, then `parse`. As a separate step, `normalize` is computed only once."""
    query = strings.to_frame().lazy().select(normalize).select(parse.cast(pl.Float64, strict=False))
    return query.collect().to_series().to_numpy()


def extract_symbols(strings: pl.Series) -> pl.Series:
    """Return the currency or percent sign in each of `strings`, or null."""
    return strings.str.extract(f"%|{_CURRENCY}", 0)


def detect_decimal_mark(fields: Iterable[str]) -> str | None:
    """Return the decimal mark of the unambiguous numbers among `fields`, if they all agree."""
    matches = (_UNAMBIGUOUS_DECIMAL.fullmatch(field.strip()) for field in fields)
    marks = {match[1] or match[2] for match in matches if match}
    return marks.pop() if len(marks) == 1 else None


def parse_dates(strings: pl.Series, order: str) -> Floats:
    """Parse dates to days since 1970, without the time of day. `order` is "dmy" or "mdy".

    >>> parse_dates(pl.Series(["1970-01-02 10:00", "Feb 1st, 1970", "3/1/70"]), "dmy").tolist()
    [1.0, 31.0, 2.0]
    """
    dashed = (
        pl.first()
        .str.strip_chars()
        .str.to_lowercase()
        .str.replace(r"^(\d\d?)([a-z]{3})(\d{4}|\d\d)(?::.*)?$", "$1-$2-$3")
        .str.replace(r"(?:t|,? +)\d\d?:\d\d.*$", "")
        .str.replace(r"^(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? +", "")
        .str.replace(r"(\d)(?:st|nd|rd|th)\b", "$1")
        .str.replace(r"([a-z]{3})[a-z]+", "$1")
        .str.replace(r"^(\d{4})[年년] ?(\d+)[月월] ?(\d+)[日일]$", "$1-$2-$3")
        .str.replace_all(r"[-/., '’]+", "-")
        # A week stands for its Thursday, by which ISO 8601 gives it its year.
        .str.replace(rf"^{_WEEK}-?(\d\d?)-({_YEAR})$", "${2}w$1")
        .str.replace(rf"^({_YEAR})-?{_WEEK}-?(\d\d?)$", "${1}-w${2}-4")
        .str.replace(rf"^({_YEAR})w(\d\d)(\d)$", "${1}-w${2}-$3")
        # A month or a quarter stands for its first day.
        .str.replace(rf"^(q\d)-({_YEAR})$", "$2$1")
        .str.replace(r"^(\d{4})-?(q\d)$", "$1-$2")
        .str.replace_many({"q1": "01", "q2": "04", "q3": "07", "q4": "10"})
        .str.replace(rf"^({_YEAR})(?:-|-?m)(\d\d?|[a-z]{{3}})$", "$1-$2-01")
        .str.replace(rf"^(\d\d?)-({_YEAR})$", "$2-$1-01")
        .str.replace(r"^([a-z]{3})-?(\d{4}|\d\d)$", "01-$1-$2")
        .str.replace(r"^(\w{1,3}-\w{1,3})-([0-3]\d)$", "${1}-20${2}")
        .str.replace(r"^(\w{1,3}-\w{1,3})-([4-9]\d)$", "${1}-19${2}")
    )
    formats = {**_DATE_FORMATS, r"^\d\d?-\d\d?-\d{4}$": _DATE_ORDERS[order]}
    dates = pl.coalesce(
        pl.first().str.extract(pattern, 0).str.to_date(date_format, strict=False)
        for pattern, date_format in formats.items()
    )
    return _evaluate_expressions(strings, dashed, dates)

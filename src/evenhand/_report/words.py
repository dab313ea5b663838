"""Text formatting helpers.

The command line imports this module before it parses arguments, so it imports no library.
"""

import re
from collections.abc import Sequence

# Control codes, which drive a terminal, and the marks that reorder the text after them.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def escape_controls(text: str) -> str:
    r"""Return `text` with each control character replaced by its escape sequence.

    >>> print(escape_controls("a\x1b[31m\nb"))
    a\x1b[31m\nb
    """
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def join_words(items: Sequence[str], max_count: int | None = None) -> str:
    """Return `items` as an English list. Two or more beyond `max_count` are only counted.

    >>> join_words(["a", "b", "c"]), join_words(["a", "b", "c", "d"], max_count=2)
    ('a, b and c', 'a, b and 2 more')
    """
    if max_count is not None and len(items) > max_count + 1:
        items = [*items[:max_count], f"{len(items) - max_count} more"]
    if len(items) > 1 and any("," in item for item in items):
        return f"{'; '.join(items[:-1])}; and {items[-1]}"
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def format_flag(keyword: str) -> str:
    """Return the command-line flag of a Python `keyword`."""
    return f"--{keyword.replace('_', '-')}"


def upper_first(text: str) -> str:
    return text[:1].upper() + text[1:]


def lower_first(text: str) -> str:
    """Return a label for use inside a sentence. An acronym or a proper name keeps its capitals."""
    keeps_case = text[:2].isupper() or text.startswith(("Sobol", "Cramér"))
    return text if keeps_case else text[:1].lower() + text[1:]


def format_p_value(p_value: float | None) -> str:
    """Return `p_value` as a table cell, which is empty for None."""
    if p_value is None:
        return ""
    if not 0.001 <= p_value <= 0.99:
        return "<0.001" if p_value < 0.001 else ">0.99"
    return f"{p_value:.{3 if p_value < 0.1 else 2}f}"


def describe_p_value(p_value: float) -> str:
    """Return `p_value` for use inside a sentence.

    >>> describe_p_value(0.03), describe_p_value(1e-9)
    ('p = 0.030', 'p < 0.001')
    """
    text = format_p_value(p_value)
    return f"p {text[0]} {text[1:]}" if text[0] in "<>" else f"p = {text}"

"""Recognition of whole column names and labels, from the lists in vocabulary.toml."""

import math
import re
import tomllib
import unicodedata
from collections.abc import Collection, Iterable, Sequence
from functools import cache, lru_cache
from importlib.resources import files
from typing import NamedTuple

# Letters that Unicode does not decompose into a base letter and an accent.
_BASE_LETTERS = str.maketrans({"ł": "l", "ø": "o", "æ": "ae", "đ": "d"})
_UMLAUT_SPELLINGS = str.maketrans({"ä": "ae", "ö": "oe", "ü": "ue"})
_TICK = "x"


class _Entry(NamedTuple):
    words: frozenset[str]
    words_with_suffix: frozenset[str]
    prefixes: frozenset[str]
    suffixes: frozenset[str]


@lru_cache(maxsize=4096)
def split_words(name: str) -> tuple[str, ...]:
    """Return the words of `name` in lower case, without accents.

    >>> split_words("HireDate"), split_words("Größe (cm)")
    (('hire', 'date'), ('grosse', 'cm'))
    """
    text = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold().translate(_BASE_LETTERS)
    if not text.isascii():
        letters = unicodedata.normalize("NFKD", text)
        text = "".join(letter for letter in letters if not unicodedata.combining(letter))
    return tuple(re.findall(r"[^\W_]+", text.replace("#", " no")))


def normalize_name(name: str) -> str:
    return "".join(split_words(name))


@cache
def _load_lists() -> dict[str, dict[str, str]]:
    return tomllib.loads(files("evenhand").joinpath("vocabulary.toml").read_text("utf-8"))


@cache
def _get_entry(concept: str) -> _Entry:
    lists = _load_lists()[concept]

    def parse_list(text: str) -> frozenset[str]:
        spellings = f"{text},{text.translate(_UMLAUT_SPELLINGS)}".split(",")
        return frozenset(map(normalize_name, spellings)) - {""}

    return _Entry(*(parse_list(lists.get(field, "")) for field in _Entry._fields))


def list_words(concept: str) -> list[str]:
    """Return the words of `concept` as they are written."""
    return [word.strip() for word in _load_lists()[concept]["words"].split(",")]


def is_recognized(name: str, concept: str) -> bool:
    """Return whether the whole of `name`, less any closing digits, is listed under `concept`.

    >>> is_recognized("Personal-Nr.", "person"), is_recognized("fraud_check_passed", "harm")
    (True, False)
    """
    entry, text = _get_entry(concept), normalize_name(name).rstrip("0123456789")
    for stem in {text, *map(text.removeprefix, entry.prefixes)}:
        cores = set(map(stem.removesuffix, entry.suffixes)) - {stem}
        if stem in entry.words or cores & entry.words or cores & entry.words_with_suffix:
            return True
    return False


def has_word(name: str, concept: str) -> bool:
    """Return whether any one word of `name` is listed under `concept`."""
    return not _get_entry(concept).words.isdisjoint(split_words(name))


def is_identifier_name(name: str) -> bool:
    """Return whether `name` ends in a word such as "id" or "code", so its numbers are labels."""
    words = split_words(name)
    return len(words) > 1 and words[-2] != "of" and has_word(words[-1], "identifier_suffix")


def is_covariate_name(name: str) -> bool:
    """Return whether `name` is that of something which outcomes depend on, such as tenure."""
    return any(
        is_recognized(name, concept) for concept in ("category", "quantity", "pay_structure")
    )


@lru_cache(maxsize=4096)
def is_not_stated(label: str) -> bool:
    """Return whether `label` says that a person's group was not given.

    >>> list(map(is_not_stated, ["Prefer not to say", "keine Angabe", "Not Hispanic", "Other"]))
    [True, True, False, False]
    """
    if not (words := split_words(label)):
        return bool(re.fullmatch(r"\s*[-–—]+\s*", label))
    if len(label) <= 2:  # "KA" is a code, though "k.A." is not.
        return False
    openings = (" ".join(words[:count]) for count in range(1, min(len(words), 6) + 1))
    if is_recognized(label, "not_stated") or any(
        is_recognized(opening, "not_stated_opening") for opening in openings
    ):
        return True
    alternatives = re.split(r"/| or ", label)
    return len(alternatives) > 1 and all(map(is_not_stated, alternatives))


def find_male_label(labels: Collection[str]) -> str | None:
    """Return the label of men, if `labels` leave no doubt.

    >>> find_male_label(["Femenino", "Masculino"]), find_male_label(["H", "M"])
    ('Masculino', None)
    """
    men = [label for label in labels if is_recognized(label, "men")]
    if len(men) == 1 and any(is_recognized(label, "women") for label in labels):
        return men[0]
    initials = {normalize_name(label): label for label in labels}
    pairs = [pair for pair in _get_entry("sex_initials").words if set(pair) <= initials.keys()]
    candidates = {pair[0] for pair in pairs} | (initials.keys() & {"h", "v"})
    return initials[pairs[0][0]] if pairs and len(candidates) == 1 else None


def recognize_adverse(
    name: str, positives: Sequence[str] = (), negatives: Sequence[str] = ()
) -> bool | None:
    """Return True if more of column `name` is a harm, False if a benefit, and None if unknown.

    `positives` are the labels that count as 1, and `negatives` the rest. The name is used only
    for numbers, and for labels that mean yes or no.

    >>> recognize_adverse("LaidOff", ["Yes"]), recognize_adverse("terminated", ["No"])
    (True, False)
    >>> recognize_adverse("status", ["Hired", "Offer Declined"]), recognize_adverse("y", ["1"])
    (False, None)
    """
    if directions := _recognize_directions(positives) - {None}:
        return directions.pop() if len(directions) == 1 else None
    if (directions := _recognize_directions(negatives)) in ({True}, {False}):
        return not directions.pop()
    labels, [is_adverse] = set(map(normalize_name, positives)), _recognize_directions([name])
    if is_adverse is None or labels <= _get_entry("yes").words | {_TICK}:
        return is_adverse
    return not is_adverse if labels <= _get_entry("no").words else None


def _recognize_directions(names: Iterable[str]) -> set[bool | None]:
    def recognize(text: str) -> bool | None:
        if is_recognized(text, "benefit"):
            return False
        return is_recognized(text, "harm") or None

    def recognize_with_negation(text: str) -> bool | None:
        stems = sorted(set(map(text.removeprefix, _get_entry("negation").words)) - {text})
        opposites = (not adverse for adverse in map(recognize, stems) if adverse is not None)
        return next(opposites, None) if (adverse := recognize(text)) is None else adverse

    return {recognize_with_negation(normalize_name(name)) for name in names}


def recognize_log_base(name: str) -> float | None:
    """Return the base of the logarithm that `name` announces.

    >>> [recognize_log_base(name) for name in ("log10(pay)", "log_ins", "logistics")]
    [10.0, None, None]
    """
    if is_recognized(name, "logarithm_of_amount"):
        return math.e
    if not has_word(name, "logarithm") or has_word(name, "log_record"):
        return None
    base = re.search(r"\blog ?(10|2)\b", " ".join(split_words(name)))
    return float(base[1]) if base else math.e

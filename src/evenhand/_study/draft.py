"""A first study for a table: a proposed role for each column, and the questions left open."""

from __future__ import annotations

import os
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from evenhand._errors import InputError, Question
from evenhand._io.files import open_source
from evenhand._options import OPTIONS_BY_ANALYSIS, ReadOptions
from evenhand._pipeline import open_table
from evenhand._report.reproduction import (
    format_entries,
    format_entry,
    format_relative_path,
    format_value,
)
from evenhand._report.words import escape_controls
from evenhand._study.columns import ColumnProfile, profile_columns

_WIDTH = 100


@dataclass(frozen=True)
class _Role:
    """A key of the study, and the `concepts` of the columns that fill it, the likeliest first."""

    key: str
    meaning: str
    concepts: tuple[str, ...] = ()
    is_required: bool = False


_SENSITIVE = _Role(
    "sensitive", "The column that holds the groups to compare.", ("sensitive",), True
)
_OUTCOME = _Role("outcome", "What happened: a decision, or an amount.", ("decision", "pay"), True)
_PREDICTION = _Role(
    "prediction", "A model's scores or decisions, if there is a model.", ("prediction",)
)
_BY = _Role("by", "A column to give the figures within, such as job category or year.")
_PERSON = _Role("person", "What identifies a person who may have several rows.", ("person",))
_ROLES = {
    "audit": [_SENSITIVE, _OUTCOME, _PREDICTION, _BY, _PERSON],
    "impact": [
        _SENSITIVE,
        _Role(
            "decision",
            "Who was selected. For a column of scores, write score instead.",
            ("decision",),
            True,
        ),
        _BY,
        _PERSON,
    ],
    "pay": [
        _SENSITIVE,
        _Role("pay", "Each person's pay.", ("pay",), True),
        _Role("bonus", "Each person's bonus.", ("bonus",)),
        _Role(
            "hours",
            "The hours, or share of full time, to divide pay by, unless it is a rate already.",
            ("hours",),
        ),
        _BY,
        _PERSON,
    ],
    "remedy": [_SENSITIVE, _OUTCOME, _PREDICTION, _PERSON],
    "sensitivity": [
        _SENSITIVE,
        _Role("target", "The scores or decisions to trace.", ("prediction", "decision"), True),
    ],
}
_FEATURES_MEANING = (
    "The fair grounds for the outcome. People are compared with others who are alike in these. "
    "Leave out whatever follows from the outcome."
)


def draft_study(
    data: str | os.PathLike[str],
    analysis: str,
    *,
    directory: str | os.PathLike[str] = ".",
    **options: Any,
) -> str:
    """Propose a study for the file `data`.

    Args:
        data: the path of a table.
        analysis: "audit", "impact", "pay", "remedy" or "sensitivity".
        directory: where the study will be saved, since its paths are relative to that.
        **options: keywords of the analysis that are known already, such as `sheet`.

    Returns:
        TOML, with each column's type, role and evidence, and the open questions, as comments.

    Raises:
        InputError: if the file cannot be read, or `analysis` is unknown.

    Example:
        >>> Path("study.toml").write_text(draft_study("payroll.xlsx", "pay"))  # doctest: +SKIP
    """
    if analysis not in OPTIONS_BY_ANALYSIS:
        raise InputError(
            f"analysis is {analysis!r}. Choose from: {', '.join(OPTIONS_BY_ANALYSIS)}."
        )
    is_file = isinstance(data, str | os.PathLike) and data != "-"
    reading = ReadOptions(
        **{key: options[key] for key in options.keys() & ReadOptions().as_dict().keys()}
    )
    draft = _Draft(data, analysis, profile_columns(open_source(data, [], reading)), dict(options))
    draft.propose_roles()
    draft.propose_features()
    location = format_relative_path(data, Path(directory)) if is_file else None
    return "\n".join(draft.format(location)) + "\n"


@dataclass(eq=False)
class _Draft:
    """`options` are the study's keys so far. `remarks` says why a column is no feature."""

    data: object
    analysis: str
    columns: Sequence[ColumnProfile]
    options: dict[str, Any]
    remarks: dict[str, str] = field(default_factory=dict)
    offered: list[str] = field(default_factory=list)

    def _get_key(self, name: str) -> str | None:
        """Return the key of the role that column `name` has."""
        for role in _ROLES[self.analysis]:
            value = self.options.get(role.key)
            if name in (value if isinstance(value, list) else [value]):
                return role.key
        return None

    def propose_roles(self) -> None:
        for role in _ROLES[self.analysis]:
            free = [column for column in self.columns if not self._get_key(column.name)]
            matches = [c.name for concept in role.concepts for c in free if c.concept == concept]
            if matches and not (role.key == "decision" and "score" in self.options):
                # A pay study is about sex alone, unless the user says otherwise.
                takes_all = (
                    role is _SENSITIVE and len(matches) > 1 and self.analysis in ("audit", "impact")
                )
                self.options.setdefault(role.key, matches if takes_all else matches[0])
        if self.analysis == "remedy":
            is_model = "prediction" in self.options
            limit = {"selection_rate_gap": 0.05} if is_model else {"adjusted_gap_percent": 2}
            self.options.setdefault("limit", limit)

    def propose_features(self) -> None:
        """An audit takes every column that does not leak. A verdict takes only recognised ones."""
        if self.analysis == "impact" or "features" in self.options:
            return
        self.offered = [
            c.name for c in self.columns if c.can_be_feature and not self._get_key(c.name)
        ]
        if self.analysis != "sensitivity":
            outcome = self.options.get("pay", self.options.get("outcome"))
            roles = {
                key: self.options.get(key)
                for key in ("sensitive", "person", *ReadOptions().as_dict())
            }
            hidden = [
                c.name for c in self.columns if c.name not in self.offered and c.name != outcome
            ]
            questions, _ = self._find_questions(
                "audit", roles | {"outcome": outcome, "exclude": hidden}
            )
            for question in (q for q in questions if q.kind == "leakage"):
                self.remarks |= dict.fromkeys(
                    question.columns, "it nearly gives the outcome, and would hide any gap"
                )
        for column in (c for c in self.columns if c.name in self.offered):
            if column.concept in ("sensitive", "pay", "bonus", "decision", "prediction"):
                self.remarks.setdefault(
                    column.name, f"it is recognised as {_describe_concept(column)}"
                )
            elif column.concept is None and self.analysis in ("pay", "remedy"):
                self.remarks.setdefault(column.name, "its name is not recognised as a ground")
        self.options["features"] = [name for name in self.offered if name not in self.remarks]

    def _find_questions(
        self, analysis: str, options: Mapping[str, Any]
    ) -> tuple[list[Question], str | None]:
        """Return the questions that a run would ask, or else its error."""
        try:
            open_table(analysis, self.data, OPTIONS_BY_ANALYSIS[analysis](**options))
        except InputError as error:
            return error.questions, None if error.questions else str(error)
        return [], None

    def format(self, location: str | None) -> Iterator[str]:
        yield from _format_comment(
            "A study for Evenhand. Check each line, and run it with `evenhand run` and this file's "
            "name. A line that starts with # has no effect: remove the # to use it."
        )
        yield ""
        yield format_entry("analysis", self.analysis)
        yield format_entry("data", location) if location else '# data = "the path of the table"'
        yield format_entry("output", ["report.html"])
        missing = []
        for role in _ROLES[self.analysis]:
            is_set = role.key in self.options or (
                role.key == "decision" and "score" in self.options
            )
            missing += [role.key] * (role.is_required and not is_set)
            yield ""
            yield from _format_comment("TO DO: " * (role.key in missing) + role.meaning)
            yield (
                format_entry(role.key, self.options[role.key])
                if role.key in self.options
                else f'# {role.key} = "a column"'
            )
        yield from self._format_features()
        listed_keys = {role.key for role in _ROLES[self.analysis]} | (
            {"features"} if self.offered else set()
        )
        if others := {k: v for k, v in self.options.items() if k not in listed_keys}:
            yield from ["", format_entries(others)]
        yield from ["", "# ---- Open questions ----"]
        yield from self._format_questions(missing)
        yield from ["", "# ---- The table's columns ----"]
        for column in self.columns:
            yield from _format_comment(
                f"{column.name}: {column.describe()}. {self._describe_role(column)}", "    "
            )

    def _format_features(self) -> Iterator[str]:
        if self.offered:
            yield from ["", *_format_comment(_FEATURES_MEANING), "features = ["]
            for name in self.offered:
                remark = self.remarks.get(name)
                yield (
                    f"    # {format_value(name)},  # {remark}"
                    if remark
                    else f"    {format_value(name)},"
                )
            yield "]"

    def _format_questions(self, missing: Sequence[str]) -> Iterator[str]:
        if missing:
            yield from _format_comment(
                f"Set {' and '.join(missing)} above. The run will then check the table."
            )
            return
        questions, error = self._find_questions(self.analysis, self.options)
        if not questions:
            yield from _format_comment(f"TO DO: {error}" if error else "There are none.")
        for question in questions:
            yield from ["", *_format_comment(f"TO DO: {question.evidence} Choose one:")]
            for condition, options in question.answers:
                yield f"# {format_entries(options)}  # if {escape_controls(condition)}"

    def _describe_role(self, column: ColumnProfile) -> str:
        evidence = f", recognised as {_describe_concept(column)}" if column.concept else ""
        if key := self._get_key(column.name):
            return f"Role: {key}{evidence}."
        if column.name in self.options.get("features", ()):
            return f"Role: feature{evidence}."
        remark = self.remarks.get(column.name)
        return f"Not used: {remark}." if remark else "Not used."


def _describe_concept(column: ColumnProfile) -> str:
    descriptions = {
        "sensitive": "a sensitive attribute",
        "covariate": "a usual ground",
        "person": "a person's identifier",
        "decision": "a decision",
        "prediction": "a model's output",
    }
    return descriptions.get(column.concept or "", column.concept or "")


def _format_comment(text: str, indent: str = "") -> list[str]:
    """Return `text` as comment lines. A line break in a column's name cannot end the comment."""
    return textwrap.wrap(
        escape_controls(text), _WIDTH, initial_indent="# ", subsequent_indent=f"# {indent}"
    )

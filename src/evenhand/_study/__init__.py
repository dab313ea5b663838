"""Study files: reading and running one, and the outputs that it or a command names."""

from __future__ import annotations

import hashlib
import os
import re
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import MISSING, dataclass, replace
from pathlib import Path
from typing import Any

import evenhand
from evenhand._errors import InputError
from evenhand._io.options import to_list
from evenhand._options import OPTIONS_BY_ANALYSIS
from evenhand._options.declaration import OptionField, suggest_name
from evenhand._report.files import check_output, check_people_output, check_study_output, save_study
from evenhand._report.reproduction import format_entries
from evenhand._result import Result
from evenhand.details import StudyRecord

_FILE_KEYS = "analysis", "data", "output"
_MAX_STUDY_BYTES = 1 << 20


@dataclass(frozen=True)
class Outputs:
    """The paths for the result's `documents`, its table of `people`, and its `study`."""

    documents: Sequence[Path] = ()
    people: Path | None = None
    study: Path | None = None

    @classmethod
    def pop_from(cls, options: dict[str, Any]) -> Outputs:
        """Take the paths out of `options`. One for `people` leaves that option switched on."""
        people, study = options.get("people"), options.pop("save_study", None)
        if has_path := isinstance(people, str | os.PathLike):
            options["people"] = True
        documents = list(map(Path, to_list(options.pop("output", None))))
        return cls(documents, Path(str(people)) if has_path else None, study and Path(study))

    def validate(self, data: object) -> None:
        source = None
        if isinstance(data, str | os.PathLike):
            # Standard input may itself be redirected from a file.
            source = Path("/dev/stdin" if data == "-" else data)
        for path in self.documents:
            check_output(path, source)
        if self.people:
            check_people_output(self.people, source, self.documents)
        if self.study:
            check_study_output(self.study, source)

    def run(self, analysis: str, data: object, options: Mapping[str, object]) -> Result:
        self.validate(data)
        result: Result = getattr(evenhand, analysis)(data, **options)
        return result

    def write(self, result: Result) -> None:
        if self.study:
            save_study(result, self.study, {"output": self.documents, "people": self.people})
        if self.people and result.people is not None:
            result.save_people(self.people)
        for path in self.documents:
            result.save(path)

    def list_written(self, result: Result) -> list[Path]:
        """A remedy that finds no rule has no people."""
        people = None if result.people is None else self.people
        return list(filter(None, [*self.documents, people, self.study]))


@dataclass(frozen=True)
class Study:
    """The `entries` of the file at `path`. `text` is its content."""

    path: Path
    text: str
    entries: Mapping[str, Any]

    @classmethod
    def from_file(cls, path: str | os.PathLike[str]) -> Study:
        """Read and check a study.

        Raises:
            InputError: naming the line at fault.
        """
        path = Path(os.path.expanduser(path))
        try:
            with path.open("rb") as file:
                content = file.read(_MAX_STUDY_BYTES + 1)
            if len(content) > _MAX_STUDY_BYTES:
                raise InputError(
                    f"{path} is over 1 MB, so it is no study. Give a file that `init` wrote."
                )
            text = content.decode("utf-8-sig")
            study = cls(path, text, tomllib.loads(text))
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
        except UnicodeDecodeError:
            raise InputError(f"{path} is not UTF-8 text. Save it in that encoding.") from None
        except tomllib.TOMLDecodeError as error:
            raise InputError(
                f"{path} is not valid TOML: {error}. Give each key once, put text in quotes, and "
                "write paths with forward slashes."
            ) from None
        study._validate()
        return study

    def _validate(self) -> None:
        analysis = self.entries.get("analysis")
        if not isinstance(analysis, str) or analysis not in OPTIONS_BY_ANALYSIS:
            choices = ", ".join(OPTIONS_BY_ANALYSIS)
            raise self.build_error(f"analysis must be one of: {choices}.", "analysis")
        keys = [*_FILE_KEYS, *(name for name, field in self._fields.items() if field.has_flag)]
        for key, value in self.entries.items():
            if key not in keys:
                advice = suggest_name(key.lower(), keys) or f"See `evenhand {analysis} --help`."
                raise self.build_error(f"{analysis} has no key {key!r}. {advice}", key)
            is_path = key in ("data", "output") or (key == "people" and not isinstance(value, bool))
            values = to_list(value) if key == "output" else [value]
            if is_path and not all(isinstance(item, str) for item in values):
                raise self.build_error(f"{key} is {value!r}. Give a path in quotes.", key)

    @property
    def _fields(self) -> dict[str, OptionField]:
        return {
            field.name: field
            for field in OPTIONS_BY_ANALYSIS[self.entries["analysis"]].list_fields()
        }

    def build_error(self, message: str, key: str | None) -> InputError:
        """Return an error that begins with the line on which `key` is set, if there is one."""
        pattern = rf"""^[ \t]*\[?[ \t]*["']?{re.escape(key or "")}["']?[ \t]*[=.\]]"""
        match = re.search(pattern, self.text, re.MULTILINE) if key else None
        line = f", line {self.text.count(chr(10), 0, match.start()) + 1}" if match else ""
        return InputError(f"{self.path}{line}: {message}", option=key)

    def resolve_path(self, path: str) -> Path:
        """Return a path of the study's. One that was written on Windows may have backslashes."""
        return self.path.parent / os.path.expanduser(path.replace("\\", "/"))

    def run(self, overrides: Mapping[str, object]) -> tuple[Result, Outputs]:
        """Run the analysis, and write its outputs. Paths in `overrides` are taken as they are."""
        entries = dict(self.entries)
        analysis = entries.pop("analysis")
        entries["output"] = list(map(self.resolve_path, to_list(entries.get("output"))))
        for key in ("data", "people"):
            if isinstance(entries.get(key), str):
                entries[key] = self.resolve_path(entries[key])
        entries |= overrides
        for name in ("data", *(n for n, field in self._fields.items() if field.default is MISSING)):
            if entries.get(name) is None:
                raise self.build_error(f"{name} is not set. Add a line for it.", None)
        data, outputs = entries.pop("data"), Outputs.pop_from(entries)
        digest = hashlib.sha256(self.text.replace("\r\n", "\n").encode()).hexdigest()
        record = StudyRecord(name=self.path.name, sha256=digest, overrides=list(overrides))
        try:
            result = outputs.run(analysis, data, entries)
        except InputError as error:
            raise self._translate_error(error, overrides) from None
        result = replace(result, run=result.run | {"study": record})
        outputs.write(result)
        return result, outputs

    def _translate_error(self, error: InputError, overrides: Mapping[str, object]) -> InputError:
        """Return `error` in the study's terms."""
        if error.questions:
            asked = InputError.from_questions(
                *error.questions, format_options=lambda options: format_entries(options, ", and ")
            )
            return InputError(f"{asked}\nSet the answers in {self.path}.", error.questions)
        if error.option in self.entries and error.option not in overrides:
            return self.build_error(str(error), error.option)
        return error


def run_study(path: str | os.PathLike[str], **overrides: object) -> Result:
    """Run the study at `path`, and write the outputs that it names.

    Args:
        path: a TOML file with `analysis`, `data`, any `output`, and that analysis's keywords.
        **overrides: keys to set or replace. Paths among them are relative to the working directory.

    Returns:
        The result, whose `run["study"]` names the study.

    Raises:
        InputError: for a fault in the study, with its line, or with the table's open questions.

    Example:
        >>> result = run_study("study.toml", data="payroll-2028.xlsx")  # doctest: +SKIP
    """
    return Study.from_file(path).run(overrides)[0]

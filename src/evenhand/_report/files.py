"""Atomic writes of a result, its people or its study, which never overwrite the input."""

import csv
import hashlib
import io
import json
import os
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from evenhand._errors import InputError
from evenhand._io import write_atomically
from evenhand._report.reproduction import format_study
from evenhand._results.document import ResultDocument, Row

if TYPE_CHECKING:
    import polars as pl

_MAX_SHEET_ROWS = 1_048_575
# A spreadsheet runs a cell that starts with one of these.
_FORMULA_PREFIXES = ("=", "+", "-", "@")


def check_output(path: Path, source: Path | None) -> None:
    """Raise `InputError` if `path` cannot take a result, or resolves to the input at `source`."""
    if path.suffix.lower() not in _RESULT_FORMATTERS:
        raise InputError(f"Cannot tell what to write to {path}. End it in .html, .json or .csv.")
    _check_destination(path, source)


def check_people_output(path: Path, source: Path | None, others: Sequence[Path] = ()) -> None:
    """Like `check_output`, for the table of people. `path` must differ from `others`."""
    if path.suffix.lower() not in _PEOPLE_FORMATTERS:
        raise InputError(f"Cannot tell how to write people to {path}. End it in .csv or .xlsx.")
    if any(_resolve_path(path) == _resolve_path(other) for other in others):
        raise InputError(f"{path} is named for both the result and the people. Give two files.")
    _check_destination(path, source)


def check_study_output(path: Path, source: Path | None) -> None:
    if path.suffix.lower() != ".toml":
        raise InputError(f"A study is a TOML file. End {path} in .toml.")
    _check_destination(path, source)


def _resolve_path(path: Path) -> Path:
    return Path(os.path.realpath(os.path.expanduser(path)))


def _check_destination(path: Path, source: Path | None) -> None:
    path = Path(os.path.expanduser(path))
    directory = _resolve_path(path).parent
    if not os.path.isdir(directory):
        raise InputError(f"Cannot write {path}: its folder does not exist. Create it first.")
    exists = os.path.exists(path)
    if exists and not path.is_file():
        raise InputError(f"Cannot write {path}: it is not an ordinary file. Give another name.")
    if source is not None and os.path.exists(source := Path(os.path.expanduser(source))):
        if exists and path.samefile(source):
            raise _build_overwrite_error(path)
        if directory.is_relative_to(os.path.realpath(source)):
            raise InputError(f"{path} is in the folder that is audited. Save the result elsewhere.")
    if not os.access(directory, os.W_OK) or (exists and not os.access(path, os.W_OK)):
        raise InputError(f"Cannot write {path}: permission denied. Choose another place.")


def save_result(result: ResultDocument, path: Path) -> None:
    """Write `result` in the format that the extension of `path` names."""
    path = _validate_path(result, path, check_output)
    write_atomically(path, _RESULT_FORMATTERS[path.suffix.lower()](result))


def save_people(result: ResultDocument, path: Path) -> None:
    if result.people is None:
        raise InputError("This result holds no people. Run the analysis again with people=True.")
    path = _validate_path(result, path, check_people_output)
    write_atomically(path, _PEOPLE_FORMATTERS[path.suffix.lower()](result.people))


def save_study(result: ResultDocument, path: Path, files: Mapping[str, object]) -> None:
    """Write the study that repeats `result`. `files` has the paths of any outputs."""
    path = _validate_path(result, path, check_study_output)
    write_atomically(path, format_study(result.run, path.parent, files))


def _validate_path(
    result: ResultDocument, path: Path, check: Callable[[Path, Path | None], None]
) -> Path:
    """Return `path` expanded, once `check` accepts it and it is no copy of the input."""
    path = Path(os.path.expanduser(path))
    source = result.run.get("input") or {}
    source_path, digest = source.get("path"), source.get("sha256")
    check(path, Path(source_path) if source_path else None)
    # A reloaded result, or one read from a pipe, knows its input by content alone.
    if digest and has_sha256(path, digest):
        raise _build_overwrite_error(path)
    return path


def has_sha256(path: Path, sha256: str) -> bool:
    """Return whether `path` is a readable file with the hexadecimal digest `sha256`."""
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        return False
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest() == sha256


def _build_overwrite_error(path: Path) -> InputError:
    return InputError(f"{path} is the input, or a copy of it. Save the result to another file.")


def _format_csv(result: ResultDocument) -> str:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(Row.__annotations__)
    writer.writerows(
        [_format_cell(value) for value in row.values()] for row in result.to_dict()["rows"]
    )
    return text.getvalue()


def _format_cell(value: object) -> object:
    if isinstance(value, list):
        # Several labels stay a JSON list, so that ("a,b", "c") and ("a", "b,c") stay apart.
        value = value[0] if len(value) == 1 else json.dumps(value, ensure_ascii=False)
    return _escape_formula(value) if isinstance(value, str) else value


def _escape_formula(text: str) -> str:
    return f"'{text}" if text.lstrip().startswith(_FORMULA_PREFIXES) else text


def _format_html(result: ResultDocument) -> str:
    from evenhand._report.html import render_report

    return render_report(result)


def _format_people_csv(people: "pl.DataFrame") -> str:
    import polars as pl

    formula = rf"^\s*[{re.escape(''.join(_FORMULA_PREFIXES))}]"
    escaped = people.with_columns(pl.col(pl.String).str.replace(formula, "'$0"))
    return escaped.rename(_escape_formula).write_csv(include_bom=True)


def _format_people_workbook(people: "pl.DataFrame") -> bytes:
    from xlsxwriter import Workbook

    if people.height > _MAX_SHEET_ROWS:
        raise InputError(f"A sheet cannot hold {people.height:,} people. Write them as .csv.")
    content = io.BytesIO()
    with Workbook(content) as workbook:
        sheet = workbook.add_worksheet("people")
        # Otherwise text may become a formula or a link.
        sheet.add_write_handler(str, type(sheet).write_string)
        for row_index, row in enumerate([people.columns, *people.iter_rows()]):
            sheet.write_row(row_index, 0, row)
        sheet.freeze_panes(1, 0)
        sheet.autofilter(0, 0, people.height, people.width - 1)
    return content.getvalue()


_PEOPLE_FORMATTERS: dict[str, Callable[["pl.DataFrame"], str | bytes]] = {
    ".csv": _format_people_csv,
    ".xlsx": _format_people_workbook,
}
_RESULT_FORMATTERS: dict[str, Callable[[ResultDocument], str]] = {
    ".html": _format_html,
    ".json": ResultDocument.to_json,
    ".csv": _format_csv,
}

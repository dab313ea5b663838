"""Open a path or standard input in its format. Formats that are loaded whole are read here."""

from __future__ import annotations

import gzip
import hashlib
import io
import json
import os
import re
import shutil
import sys
import tempfile
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import IO, Any

import polars as pl

from evenhand._errors import InputError
from evenhand._io.delimited import open_delimited
from evenhand._io.excel import open_workbook
from evenhand._io.parquet import list_parquet_files, open_parquet
from evenhand._io.source import Partition, Source, open_frame, translate_read_errors
from evenhand._io.text import MISSING_NUMBER_KEYS, format_label, suggest_closest, to_key
from evenhand._options import ReadOptions
from evenhand._phrasing import STANDARD_INPUT
from evenhand._vocabulary import is_not_stated

_WORKBOOK_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_JSON_SIGNATURE = re.compile(rb'(?:\xef\xbb\xbf)?\s*(?:\[\s*)?\{\s*"')
_JSON_SUFFIX = re.compile(r"\.(?:jsonl?|ndjson)(?:\.gz)?$", re.IGNORECASE)
_JSON_BATCH_SIZE = 50_000
_READSTAT_FUNCTIONS = {
    ".dta": "read_dta",
    ".sav": "read_sav",
    ".zsav": "read_sav",
    ".por": "read_por",
    ".sas7bdat": "read_sas7bdat",
    ".xpt": "read_xport",
}


def open_source(data: object, expected_names: Sequence[str], options: ReadOptions) -> Source:
    """Open `data`, which is a frame, a path, or "-" for standard input.

    `expected_names` are the column names by which the header row and the sheet are recognised.
    """
    if not isinstance(data, str | os.PathLike):
        if options.header is not None:
            raise InputError("header is for a text file or workbook. Rename a frame's columns.")
        return open_frame(data)
    path = None if data == "-" else Path(os.path.abspath(os.path.expanduser(data)))
    name = path.name if path else STANDARD_INPUT
    with translate_read_errors(name):
        if path and path.is_dir():
            paths = list_parquet_files(path)
            source, digest = open_parquet(paths, path), _hash_directory(paths, path)
        else:
            stream = _open_seekable(path)
            try:
                digest = _hash_stream(stream)
                source = _open_stream(stream, path, name, expected_names, options)
            except BaseException:
                stream.close()
                raise
            weakref.finalize(source, stream.close)

    def get_partitions(names: Sequence[str]) -> list[Partition]:
        # This reference to `source` also keeps its stream open.
        with translate_read_errors(name):
            return source.get_partitions(names)

    origin = {"name": name, "path": str(path) if path else None, "sha256": digest}
    return replace(source, frame=None, origin=origin, get_partitions=get_partitions)


def _open_seekable(path: Path | None) -> IO[bytes]:
    """Open `path`, or standard input if it is None. A pipe is copied to an anonymous file."""
    if path and not path.exists():
        siblings = os.listdir(path.parent) if path.parent.is_dir() else []
        hint = suggest_closest(path.name, siblings)
        raise InputError(f"There is no file {str(path)!r}.{hint} Check the path.", option="data")
    if path and path.is_file():
        return path.open("rb")
    if path is None and sys.stdin.isatty():
        raise InputError("Nothing is piped to standard input. Pipe a table in, or give a path.")
    copy = tempfile.TemporaryFile()  # noqa: SIM115
    with path.open("rb") if path else nullcontext(sys.stdin.buffer) as pipe:
        shutil.copyfileobj(pipe, copy)
    return copy


def _open_stream(
    stream: Any, path: Path | None, name: str, expected_names: Sequence[str], options: ReadOptions
) -> Source:
    """Open the seekable binary `stream` in the format that its first bytes or its suffix show."""
    path = path if path and path.is_file() else None
    if _peek_signature(stream).startswith(b"\x1f\x8b"):
        stream, path = gzip.GzipFile(fileobj=stream, mode="rb"), None
    signature = _peek_signature(stream)
    # With names from `options.header`, no row is searched for them.
    expected_names = expected_names if options.header is None else []
    if signature.startswith(_WORKBOOK_SIGNATURES):
        return open_workbook(stream.read(), name, expected_names, options)
    if options.sheet is not None:
        raise InputError(f"{name!r} is not a workbook, so it has no sheets. Leave out sheet=.")
    if options.header is not None:
        return open_delimited(stream, name, expected_names, options)
    if signature.startswith(b"PAR1\x15"):
        if path:
            return open_parquet([path], path.parent)
        return open_frame(pl.read_parquet(stream.read()))
    if signature.startswith(b"ARROW1"):
        return open_frame(pl.read_ipc(stream.read()))
    if path and path.suffix.lower() in _READSTAT_FUNCTIONS:
        return replace(open_frame(_read_statistical(path, options.encoding)), is_text=True)
    if _JSON_SIGNATURE.match(signature) or (signature and _JSON_SUFFIX.search(name)):
        return replace(open_frame(_read_json(stream, name, options.encoding)), is_text=True)
    return open_delimited(stream, name, expected_names, options)


def _peek_signature(stream: IO[bytes]) -> bytes:
    """Return the first bytes of `stream`, and rewind it."""
    stream.seek(0)
    signature = stream.read(256)
    stream.seek(0)
    return signature


def _hash_stream(stream: Any) -> str:
    stream.seek(0)
    return hashlib.file_digest(stream, "sha256").hexdigest()


def _hash_directory(paths: Sequence[Path], root: Path) -> str:
    """Return the SHA-256 digest of the lines that `sha256sum` prints for `paths` in `root`."""
    digest = hashlib.sha256()
    for path in paths:
        with path.open("rb") as stream:
            line = f"{_hash_stream(stream)}  {path.relative_to(root).as_posix()}\n"
        digest.update(os.fsencode(line))
    return digest.hexdigest()


def _read_json(stream: IO[bytes], name: str, encoding: str | None) -> pl.DataFrame:
    """Read JSON Lines or an array of records. Polars' parser rejects the NaN that Python writes."""
    frames = []
    with (
        translate_read_errors(name, TypeError),
        io.TextIOWrapper(stream, encoding or "utf-8-sig") as text,
    ):
        records = _parse_records(text, name)
        while batch := list(islice(records, _JSON_BATCH_SIZE)):
            keys = dict.fromkeys(key for record in batch for key in record)
            columns = {key: [record.get(key) for record in batch] for key in keys}
            frames.append(pl.DataFrame(columns, strict=False))
        return pl.concat(frames, how="diagonal_relaxed") if frames else pl.DataFrame()


def _parse_records(text: IO[str], name: str) -> Iterator[dict[str, object]]:
    for line_number, line in enumerate(text, 1):
        if line.isspace():
            continue
        is_array = line.lstrip().startswith("[")
        try:
            records = json.loads(line + text.read()) if is_array else [json.loads(line.rstrip())]
        except json.JSONDecodeError as error:
            raise InputError(
                f"Line {line_number + error.lineno - 1} of {name!r} is not valid JSON"
                f" ({error.msg}). Give one record on each line, or one array of records."
            ) from None
        if not all(isinstance(record, dict) for record in records):
            raise InputError(
                f"Line {line_number} of {name!r} holds something other than records. Give each row"
                ' as an object, like {"sex": "F"}.'
            )
        yield from records


def _read_statistical(path: Path, encoding: str | None) -> pl.DataFrame:
    """Read a Stata, SPSS or SAS file, with value labels in place of codes."""
    try:
        import pyreadstat
    except ImportError:
        raise InputError(
            f"Reading {path.name!r} needs pyreadstat. Install Evenhand with its 'stats' extra."
        ) from None
    suffix = path.suffix.lower()
    options = {"encoding": encoding} if encoding and suffix != ".por" else {}
    with translate_read_errors(path.name, pyreadstat.ReadstatError, pyreadstat.PyreadstatError):
        read_file = getattr(pyreadstat, _READSTAT_FUNCTIONS[suffix])
        frame, metadata = read_file(str(path), output_format="polars", **options)
        labels = dict(metadata.variable_value_labels)
        # SAS keeps its value labels in a separate catalog file.
        for catalog in (path.with_name("formats.sas7bcat"), path.with_suffix(".sas7bcat")):
            if suffix in (".sas7bdat", ".xpt") and catalog.is_file():
                formats = pyreadstat.read_sas7bcat(str(catalog), output_format="dict")[1]
                for name, format_name in metadata.variable_to_label.items():
                    labels[name] = formats.value_labels.get(format_name) or labels.get(name)
    return pl.DataFrame(_apply_value_labels(column, labels.get(column.name)) for column in frame)


def _apply_value_labels(column: pl.Series, labels: Mapping[object, str] | None) -> pl.Series:
    """Replace codes by their `labels`. A quantity stays numeric, with missing codes as null."""
    codes = column.drop_nulls().unique().to_list() if labels else []
    if not labels or labels.keys().isdisjoint(codes):
        return column
    unlabelled = [code for code in codes if code not in labels]
    if column.dtype.is_numeric():
        missing = [c for c in codes if c in labels and _is_missing_code(c, labels[c], unlabelled)]
        # A quantity has labels on a few values only, such as its end points and refusals.
        if len(unlabelled) > max(len(codes) - len(unlabelled) - len(missing), 2):
            return column.replace(missing, None) if missing else column
    replacements = [labels.get(code, format_label(code)) for code in codes]
    return column.replace_strict(codes, replacements, return_dtype=pl.String)


def _is_missing_code(code: float, label: str, unlabelled: list[float]) -> bool:
    """Return whether `code` means missing, as -1 "Inapplicable" and 999 "Refused" do."""
    if is_not_stated(label) or to_key(label) in MISSING_NUMBER_KEYS | {"dk", "iap", "inapplicable"}:
        return True
    if not unlabelled or min(unlabelled) <= code <= max(unlabelled):
        return False
    is_sentinel = code < 0 <= min(unlabelled) or re.fullmatch(r"9+\d", format_label(code))
    return bool(is_sentinel) and not any(map(str.isdigit, label))

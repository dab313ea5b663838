"""CSV and similar files. Every field is kept as a string, for the column's reader to parse."""

from __future__ import annotations

import csv
import io
import math
import tempfile
import threading
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import IO

import polars as pl

from evenhand._errors import InputError
from evenhand._io import limits
from evenhand._io.options import get_separator
from evenhand._io.source import (
    Partition,
    Source,
    make_unique_names,
    parse_header_option,
    score_header,
    select_columns,
    validate_header,
)
from evenhand._io.text import detect_decimal_mark
from evenhand._options import ReadOptions
from evenhand._phrasing import format_count

_SEPARATORS = ",;\t|"
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
_BLOCK_SIZE = 1 << 24
_HEAD_SIZE = 1 << 21
_MAX_QUOTED_LINES = 1_000
_CELLS_IN_MEMORY = 24_000_000


def open_delimited(
    stream: IO[bytes], name: str, expected_names: Sequence[str], options: ReadOptions
) -> Source:
    """Return the source of the text file `name`, whose header row holds `expected_names`."""
    encoding = options.encoding or _detect_encoding(stream, name)
    with _open_text(stream, encoding) as text:
        head = text.read(_HEAD_SIZE)
    lines = head.split("\n", limits.HEADER_ROWS)[: limits.HEADER_ROWS]
    if not "".join(lines).strip():
        raise InputError(f"{name!r} is empty. Check the export.")
    separator, header, header_end, rows = _find_header(
        lines, expected_names, get_separator(options) or _SEPARATORS
    )
    if options.header is None:
        validate_header(header, expected_names, name)
    else:
        rows = [header, *rows]
        header, header_end = parse_header_option(options.header, len(header)), 0
    names = make_unique_names(header)
    file = _DelimitedFile(stream, name, encoding, separator, header, names, header_end)
    decimal = detect_decimal_mark(field for row in rows for field in row)
    complete_rows = [row for row in rows if len(row) >= len(names)]
    return Source(
        names,
        file.read_partitions,
        lambda: _build_frame(complete_rows, range(len(names))).get_columns(),
        notes=(f"Read {name!r} as Windows-1252 text.",) if encoding == "cp1252" else (),
        is_text=True,
        is_small=len(head) < _HEAD_SIZE,
        # Among semicolons, "1.2" is as likely a grade or a section number as a decimal.
        decimal=None if separator == ";" and decimal == "." else decimal,
        is_semicolon_separated=separator == ";",
    )


def _build_frame(rows: Iterable[list[str]], indices: Sequence[int]) -> pl.DataFrame:
    """Return the fields at `indices` of `rows` as string columns. An empty field is null."""
    columns: dict[int, list[str | None]] = {index: [] for index in indices}
    for row in rows:
        for index, values in columns.items():
            values.append(row[index] or None)
    return pl.DataFrame(pl.Series(str(i), values, pl.String) for i, values in columns.items())


def _detect_encoding(stream: IO[bytes], name: str) -> str:
    from charset_normalizer import from_bytes

    sample = stream.read(_BLOCK_SIZE)
    if len(sample) == _BLOCK_SIZE and (end := sample.rfind(b"\n")) > 0:
        sample = sample[: end + end % 2]  # a character boundary in UTF-8 and UTF-16 alike
    # The library's ranking is made for prose, and takes UTF-8 "€5" for cp1252. So the first of
    # `_ENCODINGS` that decodes the sample is used, and not `matches.best()`.
    matches = from_bytes(sample, cp_isolation=_ENCODINGS, threshold=math.inf)
    if not matches:
        raise InputError(
            f"{name!r} is not UTF-8, UTF-16 or Windows-1252 text, nor another format that Evenhand"
            " reads. If it is text, give its encoding as encoding=."
        )
    return min((match.encoding for match in matches), key=_ENCODINGS.index)


@contextmanager
def _open_text(stream: IO[bytes], encoding: str) -> Iterator[IO[str]]:
    """Yield `stream` as text from its start, after any byte-order mark, and leave it open."""
    stream.seek(0)
    text = io.TextIOWrapper(stream, encoding)
    try:
        if text.read(1) != "\ufeff":
            text.seek(0)
        yield text
    finally:
        text.detach()


def _find_header(
    lines: list[str], expected_names: Sequence[str], separators: str
) -> tuple[str, list[str], int, list[list[str]]]:
    """Return the separator, the header, the number of its last line, and the rows after it."""
    candidates = []
    for separator in separators:
        reader = csv.reader((f"{s}\n" for s in lines), delimiter=separator, skipinitialspace=True)
        rows: list[tuple[list[str], int]] = []
        with suppress(csv.Error):
            rows.extend((row, reader.line_num) for row in reader)
        candidates += [(separator, *row, rows[index + 1 :]) for index, row in enumerate(rows)]
    if not candidates:
        raise InputError("The file does not begin like a table. Check the export.")
    separator, header, header_end, rows = max(
        candidates, key=lambda candidate: score_header(candidate[1], expected_names)
    )
    return separator, header, header_end, [row for row, _ in rows]


@dataclass(frozen=True)
class _DelimitedFile:
    """A file whose data starts after line `header_end`. `names` is `header`, made unique."""

    stream: IO[bytes]
    name: str
    encoding: str
    separator: str
    header: list[str]
    names: list[str]
    header_end: int

    def read_partitions(self, names: Sequence[str]) -> list[Partition]:
        """Parse the columns `names` once. Partitions beyond `_CELLS_IN_MEMORY` spill to disk."""
        index_by_name = {name: index for index, name in enumerate(self.names)}
        partitions: list[Partition] = []
        spill_file = None
        for frame in _rechunk_frames(self._parse_blocks(sorted(index_by_name[n] for n in names))):
            start = len(partitions) * limits.PARTITION_ROWS
            if (start + frame.height) * frame.width <= _CELLS_IN_MEMORY:
                load = partial(select_columns, frame.to_dict())
                partitions.append(Partition(start, frame.height, load))
            else:
                spill_file = spill_file or _SpillFile()
                partitions.append(Partition(start, frame.height, spill_file.append(frame)))
        return partitions

    def _parse_blocks(self, indices: list[int]) -> Iterator[pl.DataFrame]:
        """Yield the columns at `indices` of each block of the file."""
        with _open_text(self.stream, self.encoding) as text:
            preamble = [text.readline() for _ in range(self.header_end)]
            header_line = preamble[-1] if preamble else self.separator.join(self.header) + "\n"
            line_offset = self.header_end
            for block in _read_blocks(text):
                frame = self._parse_with_polars(block, header_line, indices)
                if frame is None:
                    frame = _build_frame(self._parse_rows(block, line_offset), indices)
                frame.columns = [self.names[index] for index in indices]
                yield frame
                line_offset += block.count("\n")

    def _parse_with_polars(
        self, block: str, header_line: str, indices: list[int]
    ) -> pl.DataFrame | None:
        """The fast path. Return None unless every line of `block` is a complete data row.

        The separators are counted first, since polars would pad a short row silently.
        """
        content = block.rstrip("\n").encode() + b"\n"
        separator = self.separator.encode()
        empty_row = separator * (len(self.header) - 1) + b"\n"
        delimiters = content.translate(None, bytes(set(range(256)) - {*separator, *b'"\n'}))
        has_quotes = b'"' in delimiters
        if has_quotes:
            delimiters = b"".join(delimiters.replace(b'""', b"").split(b'"')[::2])
        row_count = len(delimiters) // len(empty_row)
        skipped_rows = (empty_row, header_line.encode())
        if (
            delimiters != empty_row * row_count
            or (has_quotes and separator + b' "' in content)
            or any(content.startswith(row) or b"\n" + row in content for row in skipped_rows)
        ):
            return None
        try:
            frame = pl.read_csv(
                content,
                has_header=False,
                separator=self.separator,
                infer_schema=False,
                # With every column parsed, a misplaced quote is an error and shifts no field.
                columns=None if has_quotes else indices,
            )
        except pl.exceptions.PolarsError:
            return None
        if frame.height != row_count:
            return None
        return frame[:, indices] if has_quotes else frame

    def _parse_rows(self, block: str, line_offset: int) -> Iterator[list[str]]:
        """Yield the rows of `block`, padded to the header, except empty rows and repeated headers.

        Raises:
            InputError: for a ragged or misquoted row, with its line number after `line_offset`.
        """
        reader = csv.reader(
            io.StringIO(block), delimiter=self.separator, skipinitialspace=True, strict=True
        )
        width = len(self.header)
        min_fields = max((i for i, name in enumerate(self.header, 1) if name.strip()), default=0)
        line_number = line_offset + 1
        last_data_line = 1 + block.count("\n", 0, _find_footer(block, self.separator, min_fields))
        try:
            for row in reader:
                if reader.line_num > last_data_line and len(row) < min_fields:
                    row = [self.separator.join(row), *[""] * (width - 1)]  # a footnote
                if "".join(row).strip() and row != self.header:
                    if len(row) < min_fields or "".join(row[width:]).strip():
                        raise InputError(
                            f"Line {line_number} of {self.name!r} has"
                            f" {format_count(len(row), 'field')}, but the header has {min_fields}."
                            " Remove the line, fill it, or put quotes around any value that holds "
                            f"{self.separator!r}."
                        )
                    yield row + [""] * (width - len(row))
                line_number = line_offset + reader.line_num + 1
        except csv.Error as error:
            raise InputError(
                f"Line {line_number} of {self.name!r} cannot be read ({error}). Check its quotes."
            ) from None


def _find_footer(block: str, separator: str, min_fields: int) -> int:
    """Return the offset in `block` after which all lines are blank or prose, such as footnotes."""
    end = len(block)
    while (start := block.rfind("\n", 0, end)) >= 0:
        line = block[start + 1 : end]
        fields = line.split(separator)
        is_prose = len(fields) < min_fields and all(field.startswith(" ") for field in fields[1:])
        if line.strip() and not (is_prose and len(line) > 3 and any(map(str.isalpha, line))):
            break
        end = start
    return end


def _read_blocks(text: IO[str]) -> Iterator[str]:
    """Yield blocks of `text` that end at a line break outside quotes."""
    while block := text.read(_BLOCK_SIZE):
        lines = [block, text.readline()]
        quote_count = block.count('"') + lines[1].count('"')
        for line in islice(text, _MAX_QUOTED_LINES) if quote_count % 2 else ():
            lines.append(line)
            if line.count('"') % 2:
                break
        yield "".join(lines)


def _rechunk_frames(frames: Iterable[pl.DataFrame]) -> Iterator[pl.DataFrame]:
    """Yield the rows of `frames` in frames of the partition size. The last may be shorter."""
    buffer = pl.DataFrame()
    for frame in frames:
        buffer = pl.concat([buffer, frame]) if buffer.height else frame
        while buffer.height >= limits.PARTITION_ROWS:
            yield buffer[: limits.PARTITION_ROWS]
            buffer = buffer[limits.PARTITION_ROWS :]
    if buffer.height:
        yield buffer


class _SpillFile:
    """Frames in an anonymous temporary file, which disappears however the process ends."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._lock = threading.Lock()
        weakref.finalize(self, self._file.close)

    def append(self, frame: pl.DataFrame) -> _SpilledFrame:
        buffer = io.BytesIO()
        frame.write_ipc(buffer, compression="lz4")
        return _SpilledFrame(self, self._file.tell(), self._file.write(buffer.getbuffer()))

    def read(self, offset: int, length: int) -> bytes:
        with self._lock:
            self._file.seek(offset)
            return self._file.read(length)


@dataclass(frozen=True)
class _SpilledFrame:
    """The `Partition.load` of a frame that occupies `length` bytes at `offset` in `file`."""

    file: _SpillFile
    offset: int
    length: int

    def __call__(self, names: Sequence[str]) -> list[pl.Series]:
        return _load_ipc_columns(self.file.read(self.offset, self.length), names)

    def __reduce__(self) -> tuple[object, ...]:
        """Pickle the content, since another process cannot open the file."""
        return partial, (_load_ipc_columns, self.file.read(self.offset, self.length))


def _load_ipc_columns(content: bytes, names: Sequence[str]) -> list[pl.Series]:
    return list(map(pl.read_ipc(content).get_column, names))

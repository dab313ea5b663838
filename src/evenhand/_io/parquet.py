"""Parquet files and directories of them. Each partition reads its rows from the files."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from pathlib import Path
from urllib.parse import unquote

import polars as pl

from evenhand._errors import InputError
from evenhand._io import limits
from evenhand._io.source import Partition, Source, make_unique_names, translate_read_errors
from evenhand._phrasing import list_names

_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
_LOG_PATTERNS = {
    "a Delta": "_delta_log",
    "an Iceberg": "metadata/*metadata.json*",
    "a Hudi": ".hoodie",
}


@dataclass(frozen=True)
class _FileSlice:
    """`row_count` rows of `file` from index `start`, in the table at `root`."""

    file: Path
    root: Path
    start: int
    row_count: int

    def read(self, names: list[str]) -> pl.DataFrame:
        with translate_read_errors(str(self.file)):
            query = _scan_file(self.file, self.root).slice(self.start, self.row_count)
            # By index, since polars takes some names for patterns.
            header = query.collect_schema().names()
            return query.select(pl.nth([header.index(name) for name in names])).collect()


def list_parquet_files(root: Path) -> list[Path]:
    """Return the data files under `root` in natural order, without writers' markers and logs."""
    for table_format, pattern in _LOG_PATTERNS.items():
        if any(root.glob(pattern)) or (root.name == "data" and any(root.parent.glob(pattern))):
            raise InputError(
                f"{root.name!r} is {table_format} table, whose files may hold deleted rows. Read it"
                " with a library for that format, and pass the frame."
            )
    paths: list[Path] = []
    visited = set()
    for directory, subdirectories, names in os.walk(root, followlinks=True):
        if (real_path := os.path.realpath(directory)) in visited:
            subdirectories.clear()
            continue
        visited.add(real_path)
        # Spark and Hive hide their files by these prefixes. A Hive partition has "=" in its name.
        subdirectories[:] = sorted(n for n in subdirectories if "=" in n or n[0] not in "_.")
        paths += filter(_is_parquet, (Path(directory, n) for n in names if n[0] not in "_."))
    if not paths:
        raise InputError(f"The folder {root.name!r} holds no Parquet files. Name a file instead.")
    return sorted(paths, key=lambda path: re.sub(r"\d+", lambda n: n[0].zfill(20), str(path)))


def _is_parquet(path: Path) -> bool:
    if path.suffix.lower() in (".parquet", ".parq", ".pq"):
        return True
    if not path.is_file():
        return False
    with path.open("rb") as stream:
        return stream.read(4) == b"PAR1"


def open_parquet(paths: Sequence[Path], root: Path) -> Source:
    """Return the source of the files `paths`, whose directories under `root` may add columns."""
    header: list[str] = []
    slices_by_partition: list[list[_FileSlice]] = []
    total_rows = 0
    for path in paths:
        query = _scan_file(path, root)
        file_header = query.collect_schema().names()
        header = header or file_header
        if differences := set(file_header) ^ set(header):
            raise InputError(
                f"The files {paths[0].name!r} and {path.name!r} differ in the columns"
                f" {list_names(sorted(differences))}. Keep one table's files in the folder."
            )
        start, file_rows = 0, query.select(pl.len()).collect().item()
        while start < file_rows:
            if not (filled_rows := total_rows % limits.PARTITION_ROWS):
                slices_by_partition.append([])
            row_count = min(limits.PARTITION_ROWS - filled_rows, file_rows - start)
            slices_by_partition[-1].append(_FileSlice(path, root, start, row_count))
            start, total_rows = start + row_count, total_rows + row_count
    stored_names = dict(zip(make_unique_names(header), header, strict=True))
    load_columns = partial(_load_columns, stored_names)
    partitions = [
        Partition(start, sum(s.row_count for s in slices), partial(load_columns, slices))
        for start, slices in zip(count(0, limits.PARTITION_ROWS), slices_by_partition)
    ]

    def read_head() -> list[pl.Series]:
        if not partitions:
            return []
        first = slices_by_partition[0][0]
        head = replace(first, row_count=min(first.row_count, limits.HEADER_ROWS))
        return load_columns([head], list(stored_names))

    is_small = total_rows <= limits.SMALL_TABLE_ROWS
    return Source(list(stored_names), lambda _: partitions, read_head, is_small=is_small)


def _scan_file(path: Path, root: Path) -> pl.LazyFrame:
    """Scan `path`, with a constant column for each `name=value` directory below `root`."""
    pairs = (part.split("=", 1) for part in path.relative_to(root).parent.parts if "=" in part)
    keys = {unquote(name): None if value == _HIVE_NULL else unquote(value) for name, value in pairs}
    # The values stay strings, so that "01" keeps its zero and every partition reads them alike.
    constants = (pl.lit(value, pl.String).alias(name) for name, value in keys.items())
    return pl.scan_parquet(path, glob=False, hive_partitioning=False).with_columns(constants)


def _load_columns(
    stored_names: dict[str, str], slices: list[_FileSlice], names: Sequence[str]
) -> list[pl.Series]:
    """Return the columns `names` of `slices`. `stored_names` maps each to its name in the files."""
    selected = [stored_names[name] for name in names]
    frame = pl.concat([file_slice.read(selected) for file_slice in slices], how="vertical_relaxed")
    return [column.alias(name) for column, name in zip(frame, names, strict=True)]

"""Convert raw columns and codes back to polars frames, for users' models and per-person output."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import polars as pl

from evenhand._arrays import Floats, Ints
from evenhand._data.rows import Feature
from evenhand._data.selection import Selection, read_series
from evenhand._errors import InputError
from evenhand._io.columns import CellError, RawColumn, TextColumn, strip_escapes
from evenhand._io.readers import LabelReader, NumberReader, infer_reader


def build_feature_frame(features: Sequence[Feature], values: Floats) -> pl.DataFrame:
    """Return `values`, of shape (rows, features), with column names and category labels.

    The columns are in the user's order, since a pipeline may select them by index.
    """
    columns = []
    for feature, array in sorted(
        zip(features, values.T, strict=True), key=lambda p: p[0].input_index
    ):
        column = pl.Series(array, nan_to_null=True)
        if feature.levels is not None:
            column = _decode_labels(column, list(feature.levels))
        columns.append(column.alias(feature.name))
    return pl.DataFrame(columns)


def read_typed_frame(selection: Selection) -> pl.DataFrame:
    """Return every row and column of a file. Typed columns are unchanged, and text is parsed."""
    source = selection.source
    parts = [pl.DataFrame(part.load(source.names)) for part in source.get_partitions(source.names)]
    columns = pl.concat(parts, how="vertical_relaxed").to_dict()
    for name, column in columns.items():
        if source.is_text and column.dtype == pl.String:
            # A column that the analysis uses has been validated. Any other may remain text.
            with suppress(InputError, CellError):
                columns[name] = _parse_text(
                    name, TextColumn(strip_escapes(column.alias("cells"))), selection
                )
    return pl.DataFrame(columns)


def read_raw_columns(
    selection: Selection, names: Sequence[str], positions: Ints
) -> list[pl.Series]:
    """Return the unparsed text or numbers of the columns `names`, in the rows at `positions`."""
    parts = []
    for partition in selection.reopen(names):
        raw_columns = partition.read_columns(names).items()
        frame = pl.DataFrame(
            {name: _to_series(raw, partition.row_count) for name, raw in raw_columns}
        )
        parts.append(frame.filter(np.isin(partition.row_indices, positions)))
    return list(map(_cast_integers, pl.concat(parts, how="vertical_relaxed")))


def _to_series(column: RawColumn, row_count: int) -> pl.Series:
    if isinstance(column, TextColumn):
        return column.factorized.to_series()
    values = column if isinstance(column, np.ndarray) else [None] * row_count
    return pl.Series(values, nan_to_null=True)


def _parse_text(name: str, column: TextColumn, selection: Selection) -> pl.Series:
    if name in selection.roles.categorical:
        reader: NumberReader | LabelReader = selection.conventions.build_label_reader()
    else:
        reader = infer_reader(column, name, selection.conventions, strict=False)
    if isinstance(reader, LabelReader):
        coded = reader.read(column)
        return _decode_labels(pl.Series(coded.codes).replace(-1, None), coded.labels)
    return _cast_integers(read_series(reader, column))


def _cast_integers(column: pl.Series) -> pl.Series:
    """Return a column of floats as integers if that loses nothing, and any other unchanged."""
    if not column.dtype.is_float():
        return column
    integers = column.cast(pl.Int64, strict=False)
    return integers if integers.cast(pl.Float64).equals(column) else column


def _decode_labels(codes: pl.Series, labels: list[str]) -> pl.Series:
    levels = pl.Series(labels, dtype=pl.String)
    if labels and set(labels) <= {"True", "False"}:
        levels = levels == "True"
    return levels.gather(codes.cast(pl.UInt32))

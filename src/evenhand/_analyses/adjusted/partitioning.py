"""The partition of a table's rows into training and scored rows, folds, and in-memory blocks."""

from __future__ import annotations

import math
import pickle
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple, TypeVar

import numpy as np

from evenhand._arrays import Bools, Floats, Ints
from evenhand._data.dataset import Dataset
from evenhand._data.rows import Rows
from evenhand._errors import InputError
from evenhand._learners.folds import assign_folds, cluster_copies, draw_stratified_mask
from evenhand._options import AuditOptions
from evenhand._parallel import run_jobs, track_progress
from evenhand._stats.sampling import Sample, create_subsampling_rng

Shared = TypeVar("Shared")
Output = TypeVar("Output")
# A part's index in the table, and the function that reads it.
IndexedPart = tuple[int, Callable[[], Rows]]

# The learners train on all rows up to this many. Beyond, they train on a fraction of the table, so
# that their error shrinks with the sampling error, until rows × features × groups reach a limit.
TRAINING_ROWS = 400_000
_TRAINING_FRACTION, _MAX_TRAINING_ROWS, _MAX_TRAINING_COST = 0.2, 2_000_000, 80_000_000
# Rows × features, which bounds the memory of a wide table.
_MAX_TRAINING_CELLS = 60_000_000
BLOCK_ROWS, _BLOCK_CELLS = 500_000, 20_000_000
# A level with up to this fraction of the rows of a block or a sample is never divided.
SMALL_LEVEL_FRACTION = 0.02
# The independent random streams of each part.
_FOLD_STREAM, _SPLIT_STREAM, _TRAINING_STREAM = range(3)


class FoldedRows(NamedTuple):
    """`rows`, and the fold of each."""

    rows: Rows
    folds: Ints

    def take(self, row_mask: Bools) -> FoldedRows:
        return FoldedRows(self.rows.take(row_mask), self.folds[row_mask])


class Block(NamedTuple):
    rows: Rows
    is_first: bool


@dataclass(frozen=True)
class FoldAssignment:
    """Assigns each part's folds from `seed` alone, so every worker assigns them the same way.

    `split` is the fraction of rows set aside for training, or None to cross-fit. Of the rows that
    may be trained on, `training_fraction` are. Counts expand to `rows_per_person`, at most 1.
    """

    fold_count: int
    seed: int
    split: float | None
    stratifies_by_outcome: bool
    rows_per_person: float
    training_fraction: float

    @classmethod
    def from_table(cls, table: Dataset, options: AuditOptions) -> FoldAssignment:
        rows_per_person = min(TRAINING_ROWS / table.sample_count, 1.0)
        if options.split and table.sample_count != table.row_count and rows_per_person < 1:
            raise InputError(
                f"split={options.split} cannot divide counts that add up to over "
                f"{TRAINING_ROWS:,}. Omit split."
            )
        row_count = min(table.sample_count, table.row_count * options.folds) * (options.split or 1)
        row_cost = len(table.features) * sum(
            len(grouping.sample_counts) for grouping in table.groupings
        )
        limits = _TRAINING_FRACTION * row_count, _MAX_TRAINING_ROWS, _MAX_TRAINING_COST / row_cost
        max_rows = min(max(TRAINING_ROWS, min(limits)), _MAX_TRAINING_CELLS / len(table.features))
        is_discrete = table.value_columns["outcome"].kind != "continuous"
        fraction = min(max_rows / row_count, 1.0)
        return cls(
            options.folds, options.seed, options.split, is_discrete, rows_per_person, fraction
        )

    @property
    def trains_on_all(self) -> bool:
        return self.split is None and self.training_fraction == 1

    @property
    def scored_per_trained(self) -> float:
        return (1 / self.split - 1 if self.split else 1) / self.training_fraction

    def read_training_rows(self, table: Dataset) -> FoldedRows:
        if self.trains_on_all:
            return self._read_folded((0, table.load_rows))
        parts = list(enumerate(table.row_loaders))
        samples = run_jobs(FoldAssignment._sample_training_rows, self, parts, "Sampling")
        rows, folds = zip(*samples, strict=True)
        return FoldedRows(Rows.concatenate(rows), np.concatenate(folds))

    def read_scored_rows(self, part: IndexedPart) -> FoldedRows:
        """Return the rows of `part` that are scored: all, or those that `split` holds out."""
        folded = self._read_folded(part)
        if not self.split:
            return folded
        return folded.take(~self._draw_mask(folded, self.split, part, _SPLIT_STREAM))

    def iter_scored_rows(self, table: Dataset) -> Iterator[Rows]:
        """Yield the scored rows of each part, for work that needs no folds."""
        parts = list(enumerate(table.row_loaders))
        if len(parts) == 1:
            return map(self._read_unfolded, parts)
        return run_jobs(FoldAssignment._read_unfolded, self, parts, "Reading")

    def _read_unfolded(self, part: IndexedPart) -> Rows:
        rows = self.read_scored_rows(part).rows if self.split else self._read_expanded(part)
        counts = rows.sample.counts
        if counts is None or self.rows_per_person < 2 / counts.max():
            return rows
        # Tests for a pattern count rows, so the people are spread over as many as will fit.
        repeats = np.ceil(counts * self.rows_per_person).astype(int)
        indices = np.repeat(np.arange(len(counts)), repeats)
        return rows.take_with_counts(indices, (counts / repeats)[indices])

    def _sample_training_rows(self, part: IndexedPart) -> FoldedRows:
        folded = self._read_folded(part)
        if self.split:
            rows = folded.rows.take(self._draw_mask(folded, self.split, part, _SPLIT_STREAM))
            folded = FoldedRows(rows, self._assign_folds(rows, part))
        return folded.take(self._draw_mask(folded, self.training_fraction, part, _TRAINING_STREAM))

    def _read_expanded(self, part: IndexedPart) -> Rows:
        """Return one row per person if they fit, so that counts give exactly the same result."""
        rows = part[1]()
        return rows if self.rows_per_person < 1 else rows.expand_counts()

    def _read_folded(self, part: IndexedPart) -> FoldedRows:
        rows = self._read_expanded(part)
        counts = rows.sample.counts
        if counts is None or _cluster_copies(rows).clusters is not None:
            return FoldedRows(rows, self._assign_folds(rows, part))
        # The people that one row counts are assigned to folds independently.
        rng = np.random.default_rng(self._derive_seed(part, _FOLD_STREAM))
        probabilities = np.full(self.fold_count, 1 / self.fold_count)
        fold_counts = rng.multinomial(counts.astype(int), probabilities)
        indices, folds = np.nonzero(fold_counts)
        return FoldedRows(rows.take_with_counts(indices, 1.0 * fold_counts[indices, folds]), folds)

    def _assign_folds(self, rows: Rows, part: IndexedPart) -> Ints:
        if part[0] > 0 and rows.sample.row_count < self.fold_count:
            return np.arange(rows.sample.row_count)
        seed = self._derive_seed(part, _FOLD_STREAM)
        return assign_folds(self._encode_strata(rows), _cluster_copies(rows), self.fold_count, seed)

    def _draw_mask(
        self, folded: FoldedRows, fraction: float, part: IndexedPart, stream: int
    ) -> Bools:
        strata = self._encode_strata(folded.rows) * self.fold_count + folded.folds
        seed = self._derive_seed(part, stream)
        return draw_stratified_mask(strata, _cluster_copies(folded.rows), fraction, seed)

    def _encode_strata(self, rows: Rows) -> Ints:
        strata = rows.groups[-1].astype(np.int64)
        if not self.stratifies_by_outcome:
            return strata
        return np.asarray(strata * 2**20 + rows.values["outcome"].astype(np.int64))

    def _derive_seed(self, part: IndexedPart, stream: int) -> int:
        return int(np.random.SeedSequence([self.seed, part[0], stream]).generate_state(1)[0])


def _cluster_copies(rows: Rows) -> Sample:
    return cluster_copies(rows.features, rows.responses, rows.sample)


def count_blocks(table: Dataset) -> int:
    """A table with clusters is in memory already, and so is one block."""
    ratios = table.row_count / BLOCK_ROWS, table.row_count * len(table.features) / _BLOCK_CELLS
    return 1 if table.cluster_column else math.ceil(max(ratios))


def get_largest_category(table: Dataset, rows: Rows) -> Floats | None:
    """Return the codes of the feature with the most levels, or None if none is categorical.

    Codes are in order of falling frequency, so level k has at most 1 / (k + 1) of the rows.
    """
    level_counts = [len(feature.levels or ()) for feature in table.features]
    return rows.features[:, np.argmax(level_counts)] if max(level_counts) else None


def map_blocks(
    job: Callable[[Shared, Block], Output], shared: Shared, table: Dataset, parts: Iterable[Rows]
) -> Iterator[Output]:
    """Shuffle `parts` into blocks that fit in memory, and yield `job(shared, block)` for each.

    A file may be sorted by group, or scatter a small level over all its parts. So rows are assigned
    at random, and a small level of the largest category goes into one block. Several blocks are
    spilled to temporary files, so that memory does not grow with the table.
    """
    block_count = count_blocks(table)
    if block_count == 1:
        yield job(shared, Block(Rows.concatenate(list(parts)), is_first=True))
        return
    from joblib import effective_n_jobs

    with TemporaryDirectory(prefix="evenhand-") as directory:
        paths = [Path(directory, str(block)) for block in range(block_count)]
        for index, rows in enumerate(parts):
            blocks = create_subsampling_rng(index).integers(block_count, size=rows.sample.row_count)
            if (levels := get_largest_category(table, rows)) is not None:
                is_small = levels >= block_count / SMALL_LEVEL_FRACTION
                blocks[is_small] = levels[is_small] % block_count
            for block in np.unique(blocks):
                with paths[block].open("ab") as file:
                    pickle.dump(rows.take(blocks == block), file)
        paths, batch_size = [path for path in paths if path.exists()], effective_n_jobs(-1)
        batches = [paths[start : start + batch_size] for start in range(0, len(paths), batch_size)]
        for batch in track_progress(batches, "Targeting", len(batches)):
            yield from run_jobs(job, shared, [_read_block(p, p is paths[0]) for p in batch])


def _read_block(path: Path, is_first: bool) -> Block:
    parts = []
    with path.open("rb") as file:
        while file.peek(1):
            parts.append(pickle.load(file))
    return Block(Rows.concatenate(parts), is_first)

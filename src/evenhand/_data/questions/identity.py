"""Questions about dependent rows: one person's, paired, duplicated, or in nested clusters."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import polars as pl

from evenhand._arrays import Bools, Floats, Ints, safe_divide
from evenhand._data.dataset import Dataset
from evenhand._data.keys import (
    blank_placeholder,
    combine_hashes,
    count_distinct,
    count_repeats,
    hash_column,
    hash_columns,
    hash_keys,
    hash_rows,
    mark_first_occurrences,
)
from evenhand._data.schema import MIN_PERSON_COUNT, may_be_codes
from evenhand._data.selection import Selection
from evenhand._errors import Answer, Question
from evenhand._io.columns import to_raw_column
from evenhand._io.source import Source
from evenhand._phrasing import format_count
from evenhand._vocabulary import is_covariate_name, is_identifier_name, is_recognized

_MAX_CANDIDATES, _MAX_SAMPLED_ROWS = 30, 20_000
# In the first rows, a key's distinct values are at least this proportion of its runs.
_MIN_DISTINCT_RUNS = 0.25
# Repeats in a smaller proportion of rows move a standard error by about 1%.
_MIN_REPEAT_PROPORTION = 0.02
# A weekly payroll has 53 rows for a person in a year.
_MAX_ROWS_PER_PERSON, _MAX_ROWS_PER_PAIRING = 60, 12
# Rows are copies only if their columns could make this many times as many different rows.
_MIN_SUPPORT_RATIO = 20

# A person's group may change this often, as a proportion of chance: records get corrected.
_MAX_CHANGE_RATIO = 0.1
# The changes that chance must predict, for their absence to be evidence.
_MIN_EXPECTED_CHANGES = 10
_MIN_AGREEMENT_Z = 5

# With more labels than this, joining unrelated clusters costs an interval little.
_MAX_LABEL_COUNT = 50
_MIN_CLUSTER_Z = 4
# Of the covariance within a cell, the most that unrelated cells with one label share.
_MAX_SHARED_PROPORTION = 0.25


class KeyCandidates(NamedTuple):
    """`keys` may identify people. `most_distinct` has the column with most distinct values."""

    keys: list[str]
    most_distinct: list[str]

    @property
    def columns(self) -> list[str]:
        return self.keys + self.most_distinct


def list_key_candidates(source: Source) -> KeyCandidates:
    """Return candidates chosen from the first rows, to avoid loading every column in full."""
    keys = [name for name in source.names if is_recognized(name, "person")]
    distinct_counts = {}
    for name, column in zip(source.names, source.read_head(), strict=False):
        raw = to_raw_column(column)
        hashes = hash_column(raw, len(column))
        distinct_counts[name] = count = len(set(hashes.tolist()))
        run_count = np.count_nonzero(np.diff(hashes)) + 1
        is_varied = count > 1 and count >= _MIN_DISTINCT_RUNS * run_count
        if is_varied and may_be_codes(raw) and name not in keys and not is_covariate_name(name):
            keys.append(name)
    keys.sort(key=lambda name: (not is_recognized(name, "person"), not is_identifier_name(name)))
    most_distinct = sorted(distinct_counts, key=distinct_counts.__getitem__)[-1:]
    return KeyCandidates(keys[:_MAX_CANDIDATES], most_distinct)


def find_identity(
    selection: Selection, candidates: KeyCandidates
) -> tuple[list[str], list[Question]]:
    """Return the columns that identify people, unless declared, and any open questions."""
    search, roles = _KeySearch(selection), selection.roles
    if roles.declared.person is not None:
        return [], []
    reserved = {*roles.values.values(), *roles.sensitive, *roles.by, *roles.extras.values()}
    reserved |= {name for role, name in roles.design.items() if role != "cluster"}
    keys = [name for name in candidates.keys if name not in reserved]
    for name in keys:
        if is_recognized(name, "person") and (person := search.read_recognized_key(name)):
            return person, []
    if "counts" in roles.design or search.has_clusters_within_groups():
        return [], []
    is_original = search.find_original_rows(candidates)
    questions = []
    if not is_original.all() and roles.declared.duplicates is None:
        questions.append(_ask_about_duplicates(is_original))
    named_features = roles.features if roles.has_named_features else []
    keys = [key for key in keys if key not in named_features and not is_recognized(key, "person")]
    for finding in search.find_keys(keys, is_original):
        name = finding.columns[-1]
        if not finding.is_pairing and is_identifier_name(name):
            return finding.columns, questions
        if not (finding.is_pairing and roles.declared.cluster is not None):
            return finding.columns, [*questions, finding.to_question()]
    return [], questions


def _ask_about_duplicates(is_original: Bools) -> Question:
    evidence = (
        f"{format_count(int(np.count_nonzero(~is_original)), 'row')} of {len(is_original):,}"
        " repeat an earlier row in every column, far more than chance would give."
    )
    answers = [
        Answer("they are duplicates", {"duplicates": "drop"}),
        Answer("each is another person", {"duplicates": "keep"}),
    ]
    return Question("duplicates", [], evidence, answers)


class _KeyFinding(NamedTuple):
    """The key is the last of `columns`, and is numbered within any other."""

    columns: list[str]
    rows_per_key: float
    is_pairing: bool = False

    def get_sort_key(self) -> tuple[bool, bool, int, float]:
        is_named = is_identifier_name(self.columns[-1])
        return self.is_pairing, not is_named, len(self.columns), self.rows_per_key

    def to_question(self) -> Question:
        *scope, name = self.columns
        subject = f"Values of {name!r}" + (f" within one {scope[0]!r}" if scope else "")
        repeat = f"{subject} repeat, in {self.rows_per_key:.1f} rows on average,"
        key = self.columns if scope else name
        independent = Answer("every row is another person", {"person": False})
        if self.is_pairing:
            evidence = f"{repeat} with the groups balanced within each, as in paired records."
            paired = Answer("those rows were matched", {"cluster": key})
            return Question("pairing", self.columns, evidence, [paired, independent])
        evidence = f"{repeat} and always within one group, as a person's identifier would."
        return Question(
            "person", self.columns, evidence, [Answer("it is one", {"person": key}), independent]
        )


@dataclass(frozen=True, eq=False)
class _KeySearch:
    """Evidence comes from the first partition of a long table, and from all of it for a recognised
    identifier."""

    selection: Selection

    def _hash_first_partition(self, names: Sequence[str]) -> dict[str, Ints]:
        return hash_columns(names, self.selection.get_partitions(names)[0])

    def _hash_groups(self, partition_count: int | None) -> list[Ints]:
        """A quantity such as age changes within a person, so a column with cuts is no evidence."""
        roles, partitions = self.selection.roles, self.selection.partitions[:partition_count]
        names = [*roles.sensitive, *roles.membership.values()]
        return [hash_keys(name, partitions, True) for name in names if name not in roles.cuts]

    @cached_property
    def _groups(self) -> list[Ints]:
        return self._hash_groups(1)

    def has_clusters_within_groups(self) -> bool:
        """Return whether each cluster lies within one group. Suppression counts such clusters as
        people, and they contain any duplicate rows."""
        roles = self.selection.roles
        names = [roles.design["cluster"]] if "cluster" in roles.design else roles.cluster_columns
        if not names:
            return False
        keys = hash_rows(names, self.selection.partitions[:1])
        return _Agreement.from_keys(keys, self._groups).is_clearly_constant

    def read_recognized_key(self, name: str) -> list[str] | None:
        """Return the person's columns if column `name` repeats, alone or within another."""
        partitions = self.selection.partitions
        if not may_be_codes(partitions[0].read_columns([name])[name]):
            return None
        keys = hash_keys(name, partitions)
        if not count_repeats(keys):
            return None
        keys = blank_placeholder(keys)
        repeat_count = count_repeats(keys)
        # A few repeats do not stop a long table from streaming.
        if repeat_count <= _MIN_REPEAT_PROPORTION / 2 * len(keys) * (len(partitions) > 1):
            return None
        if np.count_nonzero(keys) - repeat_count < MIN_PERSON_COUNT:
            return None
        agreement = _Agreement.from_keys(keys, self._hash_groups(None))
        if agreement.is_constant or agreement.is_balanced:
            return [name]
        for scope, scoped_keys in self._cross_with_scopes(name):
            if not count_repeats(scoped_keys):
                return None
            if _Agreement.from_keys(scoped_keys, self._groups).is_clearly_constant:
                return [scope, name]
        return [name] if len(keys) <= _MAX_ROWS_PER_PERSON * (len(keys) - repeat_count) else None

    def _cross_with_scopes(self, name: str) -> Iterator[tuple[str, Ints]]:
        """Yield the key combined with each coarser column, the coarsest first."""
        roles, source = self.selection.roles, self.selection.source
        skipped = {name, *roles.sensitive, *roles.values.values()}
        names = [other for other in source.names if other not in skipped][:_MAX_CANDIDATES]
        columns = self._hash_first_partition([name, *names])
        counts = {other: count_distinct(hashes) for other, hashes in columns.items()}
        keys = columns[name]
        for scope in sorted(names, key=counts.__getitem__):
            if 1 < counts[scope] <= len(keys) / 5:
                yield scope, np.where(keys == 0, 0, combine_hashes([keys, columns[scope]]))

    def find_keys(self, names: Sequence[str], row_mask: Bools) -> list[_KeyFinding]:
        """Return the columns that behave as keys in the rows of `row_mask`, the finest first."""
        findings = []
        for name, hashes in self._hash_first_partition(names).items():
            # Sampling by value keeps a key's rows together.
            step = -(-len(hashes) // _MAX_SAMPLED_ROWS)
            rows = np.flatnonzero(row_mask & ((hashes >> 8) % step == 0))
            if count_repeats(hashes[rows]) < _MIN_REPEAT_PROPORTION * len(rows):
                continue
            groups = [codes[rows] for codes in self._groups]
            agreement = _Agreement.from_keys(blank_placeholder(hashes[rows]), groups)
            if _identifies_people(agreement):
                findings.append(_KeyFinding([name], agreement.rows_per_key))
            elif agreement.is_balanced and agreement.rows_per_key <= _MAX_ROWS_PER_PAIRING:
                findings.append(_KeyFinding([name], agreement.rows_per_key, is_pairing=True))
            elif agreement.is_above_chance:
                for scope, keys in self._cross_with_scopes(name):
                    scoped = _Agreement.from_keys(keys[rows], groups)
                    if _identifies_people(scoped) and scoped.rows_per_key >= 2:
                        findings.append(_KeyFinding([scope, name], scoped.rows_per_key))
                        break
        return sorted(findings, key=_KeyFinding.get_sort_key)

    def find_original_rows(self, candidates: KeyCandidates) -> Bools:
        """Return a mask of the first partition that is False for rows that repeat beyond chance."""
        partition = self.selection.partitions[0]
        all_rows = np.ones(partition.row_count, bool)
        min_repeats = max(_MIN_REPEAT_PROPORTION * len(all_rows), MIN_PERSON_COUNT)
        # The columns that are already loaded rule out most tables.
        roles = self.selection.roles
        for names in (candidates.most_distinct, [*candidates.columns, *roles.columns]):
            if names and count_repeats(hash_rows(names, [partition])) < min_repeats:
                return all_rows
        loaded = self._hash_first_partition([*candidates.columns, *roles.columns])
        if not _has_large_support(list(loaded.values())):
            return all_rows
        columns = self._hash_first_partition(self.selection.source.names)
        is_original = mark_first_occurrences(combine_hashes(list(columns.values())))
        if np.count_nonzero(~is_original) < min_repeats:
            return all_rows
        # Rows that are equal by chance differ in group as often as rows that are merely alike.
        group_columns = [*roles.sensitive, *roles.membership.values()]
        groups = combine_hashes([columns.pop(name) for name in group_columns])
        others = list(columns.values())
        coarse = [hashes for hashes in others if count_distinct(hashes) <= is_original.sum() / 5]
        coarse_keys = combine_hashes([np.ones(len(groups), np.int64), *coarse])
        baseline = _Agreement.from_keys(coarse_keys[is_original], [groups[is_original]])
        equal = _Agreement.from_keys(combine_hashes(others), [groups])
        return is_original if equal.is_clearly_below(baseline.change_ratio) else all_rows


def _identifies_people(agreement: _Agreement) -> bool:
    is_constant = agreement.key_count >= MIN_PERSON_COUNT and agreement.is_clearly_constant
    return is_constant and agreement.rows_per_key <= _MAX_ROWS_PER_PERSON


def _has_large_support(columns: Sequence[Ints]) -> bool:
    """Return whether distinct rows would seldom coincide if their columns were independent."""
    row_count = len(columns[0])
    frame = pl.DataFrame({str(index): hashes for index, hashes in enumerate(columns)}).unique()
    if len(frame) < 2 * MIN_PERSON_COUNT:
        return False
    sizes = (column.unique_counts().to_numpy().astype(float) for column in frame)
    pair_count = len(frame) * (len(frame) - 1)
    collision = np.prod([counts @ (counts - 1) / pair_count for counts in sizes])
    return bool(collision * row_count * _MIN_SUPPORT_RATIO <= 1)


@dataclass(frozen=True, eq=False)
class _Agreement:
    """For each sensitive column, the `changes` of group among the repeats of a key, their
    `expected` number if groups were assigned at random, and the `tolerances` within which the
    two differ by chance."""

    changes: Floats
    expected: Floats
    tolerances: Floats
    key_count: int
    rows_per_key: float

    @classmethod
    def from_keys(cls, keys: Ints, groups: Sequence[Ints]) -> _Agreement:
        """`keys` and each of `groups` have a hash for each row, which is 0 for a blank.

        All pairs of a key's rows count, with weights that sum to its number of repeats. So the
        order of the rows does not matter.
        """
        statistics = np.zeros((3, len(groups)))
        for index, group in enumerate(groups):
            is_known = (keys != 0) & (group != 0)
            _, key_codes, sizes = np.unique(keys[is_known], return_inverse=True, return_counts=True)
            _, codes, totals = np.unique(group[is_known], return_inverse=True, return_counts=True)
            cells, counts = np.unique(key_codes * len(totals) + codes, return_counts=True)
            changes = sizes.sum() - (counts**2 / sizes[cells // max(len(totals), 1)]).sum()
            chance = 1 - np.square(totals / max(totals.sum(), 1)).sum()
            variance = 2 * chance**2 * (1 - 1 / sizes).sum()
            statistics[:, index] = changes, chance * (sizes - 1).sum(), variance
        filled_count = np.count_nonzero(keys)
        key_count = int(filled_count - count_repeats(keys))
        changes, expected, variances = statistics
        tolerances = _MIN_AGREEMENT_Z * np.sqrt(variances)
        return cls(changes, expected, tolerances, key_count, filled_count / max(key_count, 1))

    @property
    def _is_constant_by_column(self) -> Bools:
        return np.asarray(self.changes <= _MAX_CHANGE_RATIO * self.expected)

    @property
    def is_constant(self) -> bool:
        """Whether nothing shows that a key's group changes."""
        return bool(not len(self.changes) or self._is_constant_by_column.any())

    @property
    def is_clearly_constant(self) -> bool:
        is_clear = self.expected >= _MIN_EXPECTED_CHANGES
        return bool(self._is_constant_by_column[is_clear].any())

    @property
    def change_ratio(self) -> float:
        """The first column's changes over those expected, or 1 if too few are expected to tell."""
        is_clear = self.expected[0] >= _MIN_EXPECTED_CHANGES
        return float(self.changes[0] / self.expected[0]) if is_clear else 1.0

    def is_clearly_below(self, baseline_ratio: float) -> bool:
        """Whether the first column changes far less than at `baseline_ratio` times chance."""
        expected = baseline_ratio * self.expected[0]
        is_clear = expected >= _MIN_EXPECTED_CHANGES / 2
        return bool(is_clear and self.changes[0] <= _MAX_CHANGE_RATIO * expected)

    @property
    def is_above_chance(self) -> bool:
        return bool((self.expected - self.changes > self.tolerances).any())

    @property
    def is_balanced(self) -> bool:
        """Whether a key's rows differ in group significantly more often than by chance."""
        return bool((self.changes - self.expected > self.tolerances).any())


def ask_about_cluster_scope(dataset: Dataset) -> Iterator[Question]:
    """Ask whether cluster labels restart within another column, as team 1 does at each site.

    The evidence is that a cluster's rows are correlated only where they share that column too.
    """
    roles, name = dataset.roles, dataset.roles.design.get("cluster")
    if not name or not roles.has_groups or name in roles.categorical or "counts" in roles.design:
        return
    rows = dataset.load_rows()
    clusters = rows.sample.clusters
    assert clusters is not None
    if clusters.max() >= _MAX_LABEL_COUNT:
        return
    # One person's rows are correlated in any cell, so only the first is used.
    indices = (
        np.unique(rows.values["person"], return_index=True)[1]
        if dataset.person_columns
        else slice(None)
    )
    targets = np.array([rows.values[next(iter(dataset.value_columns))], rows.groups[0] == 0])[
        :, indices
    ]
    clusters, targets = clusters[indices], np.nan_to_num(targets)
    for scope, levels in dataset.read_other_columns():
        levels = levels[indices]
        if not 0 < levels.max() < len(levels) / 10:
            continue
        correlations = [_decompose_correlation(target, clusters, levels) for target in targets]
        within, between, z = np.transpose(correlations)
        is_dependent = z > _MIN_CLUSTER_Z
        if is_dependent.any() and (between < _MAX_SHARED_PROPORTION * within)[is_dependent].all():
            evidence = (
                f"The cluster {name!r} has the same labels in each {scope!r}, and its rows are"
                f" alike only within one {scope!r}."
            )
            answers = [
                Answer("the labels restart there", {"cluster": [scope, name]}),
                Answer("each label is one cluster", {"categorical": [*roles.categorical, name]}),
            ]
            yield Question("cluster", [name, scope], evidence, answers)
            return


def _decompose_correlation(
    target: Floats, clusters: Ints, levels: Ints
) -> tuple[float, float, float]:
    """Return the correlation of `target` between two rows of one cluster and level, that between
    two rows of one cluster and different levels, and the z statistic of the first."""
    residuals = target - safe_divide(np.bincount(levels, target), np.bincount(levels))[levels]
    residuals = safe_divide(residuals, residuals.std())
    cells = clusters * (levels.max() + 1) + levels
    cell_squares, cluster_squares = (
        np.square(np.bincount(c, residuals)).sum() for c in (cells, clusters)
    )
    cell_pairs, cluster_pairs = (np.square(np.bincount(c)).sum() for c in (cells, clusters))
    within_pairs, between_pairs = cell_pairs - len(target), cluster_pairs - cell_pairs
    if min(within_pairs, between_pairs) < len(target):
        return 0.0, 0.0, 0.0
    within = (cell_squares - residuals @ residuals) / within_pairs
    between = (cluster_squares - cell_squares) / between_pairs
    return within, between, within * (within_pairs / 2) ** 0.5

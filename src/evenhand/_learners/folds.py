"""Assignment of rows to folds. A cluster, or a set of copies of one row, is never split.

The ensemble's folds are stratified and seeded. The adjusted gap's `Folds` follow from the rows'
contents, so that neither a seed nor the order of the rows changes them.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from evenhand._arrays import Bools, Floats, Ints
from evenhand._errors import InputError
from evenhand._linear.covariates import Covariates
from evenhand._linear.fixed_effects import cross_levels, encode_levels
from evenhand._stats.sampling import Sample

Hashes = NDArray[np.uint64]

# Upper limits on the row count, and the number of folds under each.
_FOLD_COUNTS = ((10_000, 5), (100_000, 3), (np.inf, 2))
_MIN_SPLIT_LEVEL_SIZE = 20


def encode_rows(values: Floats) -> Ints:
    """Return one code for equal rows of `values` (rows, columns), from a hash of their bits."""
    hashes = np.zeros(len(values), dtype=np.uint64)
    for column in values.T:
        hashes = (hashes ^ hashes >> 29) * 6364136223846793005
        hashes ^= column.astype(float).view(np.uint64)
    return np.unique(hashes, return_inverse=True)[1]


def find_dependent_units(features: Floats, responses: Floats, sample: Sample) -> Ints | None:
    """Return a code for each cluster or set of copies, or None if the rows are independent.

    Equal rows are not always copies: with a few discrete features, many people are equal. They are
    copies if people with equal features nearly always have equal `responses` too, where chance
    would often make them differ. Both matrices have shape (rows, columns).
    """
    if sample.clusters is not None:
        return sample.clusters
    counts, profiles = sample.sample_count, encode_rows(features)
    profile_sizes = np.bincount(profiles, counts)
    if profile_sizes.max() < 2:
        return None
    response_codes = encode_rows(responses)
    copies = cross_levels(profiles, response_codes)
    copy_profiles = np.empty(copies.max() + 1, dtype=np.intp)
    copy_profiles[copies] = profiles
    is_repeated = profile_sizes > 1
    agreement = np.mean(np.bincount(copy_profiles)[is_repeated] == 1)
    modal_proportion = np.bincount(response_codes, counts).max() / counts.sum()
    chance_agreement = np.mean(modal_proportion ** (profile_sizes[is_repeated] - 1))
    return copies if agreement > (1 + chance_agreement) / 2 else None


def cluster_copies(features: Floats, responses: Floats, sample: Sample) -> Sample:
    """Return `sample` with the copies of a row as one cluster, so that they share a fold."""
    return replace(sample, clusters=find_dependent_units(features, responses, sample))


def assign_folds(strata: Ints, sample: Sample, fold_count: int, seed: int) -> Ints:
    """Return a fold for each row, with each of the `strata` spread evenly."""
    ranks = _rank_at_random(strata, sample, seed)
    if (unit_count := ranks.max() + 1) < fold_count:
        unit = "rows" if sample.clusters is None else "clusters"
        raise InputError(
            f"There are {unit_count} {unit}, too few for {fold_count} folds. Use fewer folds."
        )
    return (ranks % fold_count).astype(np.int16)


def draw_stratified_mask(strata: Ints, sample: Sample, proportion: float, seed: int) -> Bools:
    """Return a mask of a random `proportion` of each stratum, or of the clusters."""
    ranks = _rank_at_random(strata, sample, seed) + np.random.default_rng(seed).random()
    return np.asarray(np.floor((ranks + 1) * proportion) > np.floor(ranks * proportion))


def _rank_at_random(strata: Ints, sample: Sample, seed: int) -> Ints:
    """Return each row's rank in a random order that keeps each stratum together. With clusters,
    return the rank of the row's cluster, stratified by size."""
    if sample.clusters is not None:
        _, clusters, sizes = np.unique(sample.clusters, return_inverse=True, return_counts=True)
        return _rank_at_random(sizes, Sample(len(sizes)), seed)[clusters]
    shuffled = np.random.default_rng(seed).permutation(len(strata))
    # Strata are ordered at random, so their numbering does not matter.
    _, first_rows, inverse = np.unique(strata[shuffled], return_index=True, return_inverse=True)
    ranks = np.empty(len(strata), dtype=int)
    ranks[shuffled[np.argsort(first_rows[inverse], kind="stable")]] = np.arange(len(strata))
    return ranks


@dataclass(frozen=True, eq=False)
class Folds:
    """Two assignments of rows to `count` folds. Neither splits a cluster or a set of copies.

    `row_folds` spreads each level of the largest category over the folds, so that the level's
    effect can be estimated without the row. `model_folds` is the same, except for `is_pinned`
    rows: it holds out a small level whole, since a model's prediction for one of its rows would
    otherwise reveal the others' outcomes.

    `row_hashes` and `unit_hashes` are pseudo-random. `priorities` is uniform from 0 to 1, and
    constant in whatever `model_folds` keeps together.
    """

    count: int
    row_folds: Ints
    model_folds: Ints
    is_pinned: Bools
    priorities: Floats
    row_hashes: Hashes
    unit_hashes: Hashes

    @classmethod
    def from_rows(cls, covariates: Covariates, groups: Floats, outcome: Floats) -> Folds:
        """`groups` has shape (rows, columns). `outcome` only orders otherwise equal rows."""
        row_count, units = len(outcome), covariates.units
        count = next(count for limit, count in _FOLD_COUNTS if row_count < limit)
        row_hashes = _hash_rows(covariates, groups, outcome)
        all_levels = map(covariates.get_levels, covariates.categories)
        levels = max(all_levels, key=np.max, default=np.zeros(row_count, dtype=np.intp))
        level_hashes = _hash_sets(row_hashes, levels)
        is_small = np.bincount(levels)[levels] < _MIN_SPLIT_LEVEL_SIZE
        unit_hashes = row_hashes
        row_folds = split_folds = _rank_by_hash(row_hashes, level_hashes) % count
        if units is not None:
            units = encode_levels(units)
            unit_hashes = _hash_sets(row_hashes, units)
            # A unit belongs to the level of its row with the lowest hash.
            order = np.argsort(row_hashes)
            first_rows = order[np.unique(units[order], return_index=True)[1]]
            ranks = _rank_by_hash(unit_hashes[first_rows], level_hashes[first_rows])
            split_folds = (ranks % count)[units]
            # A level with a single unit absorbs what that unit's rows share.
            cell_rows = np.unique(cross_levels(levels, units), return_index=True)[1]
            has_one_unit = np.bincount(levels[cell_rows])[levels] == 1
            row_folds = np.where(has_one_unit, row_folds, split_folds)
            level_hashes, is_small = level_hashes[first_rows][units], is_small[first_rows][units]
        hashes = np.where(is_small, level_hashes, unit_hashes)
        model_folds = np.where(is_small, (hashes % count).astype(np.intp), split_folds)
        is_pinned = is_small | (model_folds != row_folds)
        priorities = mix_bits(hashes) / 2.0**64
        return cls(count, row_folds, model_folds, is_pinned, priorities, row_hashes, unit_hashes)

    def get_model_indices(self) -> Ints:
        """Return shape (rows, folds): the model that predicts each row in each fold's column."""
        return np.where(self.is_pinned[:, None], self.model_folds[:, None], np.arange(self.count))

    def merge_into_halves(self) -> Folds:
        return replace(
            self, count=2, row_folds=self.row_folds % 2, model_folds=self.model_folds % 2
        )

    def sample_rows(self, max_rows: float) -> Bools:
        """Return a mask of all rows, or of about `max_rows` of them."""
        row_mask = self.priorities <= max_rows / len(self.priorities)
        # A few large clusters could all be left out.
        return np.asarray(row_mask | (self.priorities == self.priorities.min()))


def mix_bits(values: Hashes) -> Hashes:
    """Apply the finaliser of SplitMix64: Steele, Lea and Flood (2014)."""
    values = (values ^ (values >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> 27)) * np.uint64(0x94D049BB133111EB)
    return np.asarray(values ^ (values >> 31))


def _hash_rows(covariates: Covariates, groups: Floats, outcome: Floats) -> Hashes:
    """Return a distinct hash for each row. A level is identified by its rows, not by its code."""
    hashes = np.ones(len(outcome), dtype=np.uint64)
    for column in (*(covariates.values[:, i] for i in covariates.numbers), *groups.T):
        # Single precision hides rounding error, and adding 0 turns -0 into 0.
        bits = np.nan_to_num(column.astype(np.float32) + 0, nan=np.pi).view(np.uint32)
        hashes = mix_bits(hashes + bits)
    for feature in covariates.categories:
        hashes = mix_bits(hashes + _hash_sets(hashes, covariates.get_levels(feature)))
    order = np.lexsort((outcome, hashes))
    starts = np.searchsorted(hashes[order], hashes[order])
    hashes[order] += (np.arange(len(order)) - starts).astype(np.uint64)
    return mix_bits(hashes)


def _hash_sets(hashes: Hashes, codes: Ints) -> Hashes:
    """Return, for each row, a hash of all the rows with its code."""
    totals = np.ones(codes.max() + 1, dtype=np.uint64)
    np.add.at(totals, codes, hashes)
    return mix_bits(totals)[codes]


def _rank_by_hash(hashes: Hashes, level_hashes: Hashes) -> Ints:
    """Return each row's rank in a pseudo-random order that keeps each level together."""
    ranks = np.empty(len(hashes), dtype=np.intp)
    ranks[np.argsort((level_hashes >> 32 << 32) | (hashes >> 32))] = np.arange(len(hashes))
    return ranks

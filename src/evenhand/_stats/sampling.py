"""The sampling design, and the assignment of its rows to strata and groups."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from evenhand._arrays import Bools, Floats, Ints, sum_by_code
from evenhand._stats.estimate import Estimate, Values

# With fewer rows than this, in all or per block, sorted rows are summed no faster.
_MIN_SORTED_ROWS, _MIN_SORTED_BLOCK_ROWS = 1_000, 16


def create_subsampling_rng(part: int = 0) -> np.random.Generator:
    """Return a generator for choosing rows, independent of any small seed that generated them."""
    return np.random.default_rng([part, 2**31 - 1])


def subsample_rows(row_count: int, max_rows: int) -> Ints | slice:
    """Return an index of all `row_count` rows, or of about `max_rows` random ones."""
    if row_count <= max_rows:
        return slice(None)
    return np.flatnonzero(create_subsampling_rng().random(row_count) < max_rows / row_count)


@dataclass(frozen=True, eq=False)
class Sample:
    """How the rows were drawn: sampling `weights`, frequency `counts` and `clusters` codes.

    Every array has shape (rows,).
    """

    row_count: int
    weights: Floats | None = None
    counts: Floats | None = None
    clusters: Ints | None = None

    @cached_property
    def sample_weight(self) -> Floats:
        """Each row's weight in a mean: `weights` times `counts`."""
        product = np.ones(self.row_count)
        for factor in (self.weights, self.counts):
            if factor is not None:
                product = product * factor
        return product

    @cached_property
    def squared_weight(self) -> Floats:
        """Squared `weights` times `counts`, since a row counted m times is m units."""
        return self.sample_weight if self.weights is None else self.sample_weight * self.weights

    @cached_property
    def sample_count(self) -> Floats:
        """The number of observations that each row represents."""
        if self.weights is None:
            return self.sample_weight
        return np.ones(self.row_count) if self.counts is None else self.counts

    @property
    def sqrt_weights(self) -> Floats:
        """Each row's multiplier in weighted least squares, scaled to a mean square of 1."""
        return np.asarray(np.sqrt(self.sample_weight / self.sample_weight.mean()))

    @property
    def effective_size(self) -> float:
        """The effective sample size of Kish (1965), "Survey sampling"."""
        return float(self.sample_weight.sum() ** 2 / self.squared_weight.sum())

    def take(self, rows: Ints | Bools | slice) -> Sample:
        """Return the design of the selected `rows`."""
        weights, counts = (None if x is None else x[rows] for x in (self.weights, self.counts))
        clusters = None if self.clusters is None else self.clusters[rows]
        return Sample(len(self.sample_weight[rows]), weights, counts, clusters)

    def estimate_ratio(
        self, numerator: Floats | Bools, denominator: Floats | Bools | None
    ) -> Estimate:
        """Return the ratio of two means, with an influence value for each row or cluster."""
        from evenhand._stats.sums import Ratio, Sums

        terms = {"ratio": Ratio(numerator, denominator)}
        return Sums.from_ratios(terms, Partition.from_sample(self), by_unit=True)["ratio"].estimate[
            0
        ]

    def estimate_mean(self, values: Floats | Bools) -> Estimate:
        """Return the weighted mean of `values`.

        >>> sample = Sample(3, counts=np.array([1.0, 1.0, 2.0]))
        >>> sample.estimate_mean(np.array([0.0, 2.0, 5.0])).value
        3.0
        """
        return self.estimate_ratio(values, None)


@dataclass(frozen=True, eq=False)
class Partition:
    """Rows assigned to `blocks`, with three weight layers of shape (rows,) as in `Sample`.

    There is one estimate for each cell, and cell `stratum * group_count + group` is that group in
    that stratum. Where groups are known, each cell is a block. With `membership`, weights of shape
    (groups, rows) that replace the group indicators, each stratum is a block. If those weights were
    estimated, `estimated_membership` describes their error, which then enters every variance.
    """

    blocks: Ints
    block_count: int
    sample_count: Floats
    sample_weight: Floats
    squared_weight: Floats
    clusters: Ints | None = None
    membership: Floats | None = None
    estimated_membership: EstimatedMembership | None = field(default=None, kw_only=True)

    @classmethod
    def from_sample(cls, sample: Sample) -> Partition:
        """Return the partition of `sample` into one block."""
        blocks = np.zeros(sample.row_count, dtype=np.intp)
        return cls(
            blocks,
            1,
            sample.sample_count,
            sample.sample_weight,
            sample.squared_weight,
            sample.clusters,
        )

    def split_blocks(self, codes: Ints, code_count: int) -> Partition:
        """Divide each block `code_count` ways. A row whose code is negative gets no weight."""
        blocks = self.blocks * code_count + codes if self.block_count > 1 else codes.astype(np.intp)
        layers = [self.sample_count, self.sample_weight, self.squared_weight]
        if codes.min(initial=0) < 0:
            is_known = codes >= 0
            blocks, layers = blocks * is_known, [layer * is_known for layer in self._layers]
        design = *_expand_layers(layers), self.clusters, self.membership
        return Partition(
            blocks,
            self.block_count * code_count,
            *design,
            estimated_membership=self.estimated_membership,
        )

    def take(self, rows: Ints | Bools) -> Partition:
        """Return the partition of the selected `rows`, without any membership."""
        layers = _expand_layers([layer[rows] for layer in self._layers])
        clusters = None if self.clusters is None else self.clusters[rows]
        return Partition(self.blocks[rows], self.block_count, *layers, clusters)

    def with_membership(self, membership: Floats) -> Partition:
        """Return a copy with soft `membership` of shape (groups, rows)."""
        return replace(self, membership=membership)

    def split_by_membership(self) -> Iterator[Partition]:
        """Yield the rows as each soft group weights them, or nothing if groups are known."""
        for weights in () if self.membership is None else self.membership:
            layers = self.sample_count, self.sample_weight * weights, self.squared_weight
            yield Partition(self.blocks, self.block_count, *layers, self.clusters)

    def sum_by_block(self, values: Floats | Bools) -> Floats:
        """Return the unweighted sum of `values` in each block, in shape (blocks,)."""
        if self.block_count == 1:
            return np.array([values.sum()], dtype=float)
        if (starts := self._block_starts) is None:
            return sum_by_code(self.blocks, values, self.block_count)
        totals = np.zeros(self.block_count)
        totals[self.blocks[starts]] = np.add.reduceat(values, starts, dtype=float)
        return totals

    def compute_crosstab(self, codes: Ints, code_count: int) -> Floats:
        """Return the layers' totals, in shape (layers, blocks, `code_count`).

        There is one layer if all three are equal. The result is additive over parts of a table.
        """
        keys, key_count = self.blocks * code_count + codes, self.block_count * code_count
        totals = [sum_by_code(keys, layer, key_count) for layer in self._layers]
        return (np.array(totals) if totals[1:] else totals[0]).reshape(
            -1, self.block_count, code_count
        )

    @classmethod
    def from_crosstab(cls, crosstab: Floats) -> tuple[Partition, Ints]:
        """Return one row for each occupied entry of `crosstab`, and the code of each row."""
        entries = np.flatnonzero(crosstab[0] != 0)
        blocks = entries // crosstab.shape[2]
        layers = _expand_layers([layer.take(entries) for layer in crosstab])
        return cls(blocks, crosstab.shape[1], *layers), entries - blocks * crosstab.shape[2]

    def collapse_rows(self, codes: Ints, code_count: int) -> tuple[Partition, Ints]:
        """Return the fewest rows, and their codes, that keep the sum of any function of `codes`."""
        if self.clusters is not None or self.membership is not None:
            return self, codes
        return Partition.from_crosstab(self.compute_crosstab(codes, code_count))

    @cached_property
    def _block_starts(self) -> Ints | None:
        """Where each block starts if the rows are sorted, which makes sums many times faster."""
        blocks, min_rows = (
            self.blocks,
            max(_MIN_SORTED_ROWS, _MIN_SORTED_BLOCK_ROWS * self.block_count),
        )
        if len(blocks) < min_rows or (blocks[1:] < blocks[:-1]).any():
            return None
        return np.flatnonzero(np.append(True, blocks[1:] != blocks[:-1]))

    @property
    def _layers(self) -> list[Floats]:
        """The distinct weight layers. Without sampling weights, all three are one array."""
        return (
            [self.sample_weight]
            if self.squared_weight is self.sample_weight
            else [self.sample_count, self.sample_weight, self.squared_weight]
        )


def _expand_layers(layers: list[Floats]) -> tuple[Floats, Floats, Floats]:
    """Return three weight layers from one or three, so that equal layers stay one array."""
    counts, weights, squared_weights = layers * (3 // len(layers))
    return counts, weights, squared_weights


class MembershipDerivative(NamedTuple):
    """The derivatives of each row's score and slope by its membership weight in `group`."""

    group: int
    score: Values | Bools
    slope: Values | Bools = 0.0


@dataclass(frozen=True, eq=False)
class EstimatedMembership:
    """Unbiased substitutes for the indicators of groups that are known only as probabilities.

    With probabilities b and m[j, k] = E[b_j | group k], the vector m⁻¹b has the group's indicator
    as its mean, given the group and whatever b says nothing more about. For a mean this is the
    linear estimator of Elzayn and others (2025), "Measuring and mitigating racial disparities in
    tax audits". An error in m moves weight j by minus the sum over k of E[j, k] times inferred
    weight k, where E = m⁻¹ dm. Every array has shape (groups, rows).

    Attributes:
        weights: The substitutes for the indicators.
        inferred_weights: The part of `weights` that depends on m.
        unmixed_probabilities: m⁻¹b, also where the group is known.
        mixing_weights: Column k of m is the mean of b under row k of these. None if m is exact.
    """

    weights: Floats
    inferred_weights: Floats
    unmixed_probabilities: Floats
    mixing_weights: Floats | None

    def compute_errors(self, rows: Ints | slice) -> Floats:
        """Return the influence of `rows` on each entry of E, in shape (groups², rows)."""
        assert self.mixing_weights is not None
        weights = self.mixing_weights[:, rows]
        products = self.unmixed_probabilities[:, None, rows] * weights
        errors = products.reshape(len(weights) ** 2, -1)
        errors[:: len(weights) + 1] -= weights
        return errors

    def compute_gradient(
        self, derivatives: Iterable[MembershipDerivative], partition: Partition
    ) -> Floats:
        """Differentiate a total score and slope by E, in shape (blocks, 2, groups²)."""
        inferred = self.inferred_weights
        gradient = np.zeros((partition.block_count, 2, len(inferred), len(inferred)))
        for group, score, slope in derivatives:
            for index, term in enumerate((score, slope)):
                weighted = partition.sample_weight * term
                if partition.block_count == 1:
                    gradient[0, index, group] -= np.einsum("ki,i->k", inferred, weighted)
                else:
                    totals = [partition.sum_by_block(weighted * weights) for weights in inferred]
                    gradient[:, index, group] -= np.transpose(totals)
        return gradient.reshape(partition.block_count, 2, -1)

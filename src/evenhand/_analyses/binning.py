"""Rank statistics of a table that is read in parts: the exact median and the binned AUC.

Ranks are not additive over parts, but counts in bins are. The bin edges are a sample of the scores.
"""

import zlib
from dataclasses import dataclass
from functools import partial

import numpy as np

from evenhand._analyses.breakdown import UNSTRATIFIED, map_parts
from evenhand._arrays import Bools, Floats, Ints, order_by_code, safe_divide, sum_by_code
from evenhand._data.dataset import Dataset
from evenhand._data.rows import Grouping, Rows
from evenhand._metrics.by_group import GroupMetric, ObservedRows
from evenhand._stats.sampling import Partition
from evenhand._stats.sums import Sums

_MEDIAN_EDGE_COUNT = 4096
# Weights that sum to half of the total may differ from it by rounding error.
_HALF_BOUNDS = np.array([1 - 1e-12, 1 + 1e-12]) / 2
# The groups of a grouping divide these edges among them, so a part's counts stay near a megabyte.
_GROUPING_EDGE_COUNT = 2**14
_GROUP_EDGE_RANGE = 128, 2048
# With many strata each group has fewer edges, to bound the memory of the counts.
_MAX_TOTAL_EDGES, _MIN_STRATIFIED_EDGES = 2**20, 24


def _sample_rows(scores: Floats, probabilities: Floats | float) -> Bools:
    """Return a Bernoulli sample as a row mask. `scores` seeds it, so parts draw independently."""
    random = np.random.default_rng(zlib.crc32(scores.tobytes()))
    return random.random(len(scores)) < probabilities


def _assign_bins(scores: Floats, edges: Floats) -> Ints:
    """Return each score's bin: odd if it equals an edge, and even if it lies between two edges.

    >>> _assign_bins(np.array([5.0, 0.0, 2.0, 1.0, 9.0]), np.array([1.0, 5.0])).tolist()
    [3, 0, 2, 1, 4]
    """
    # Sorting the scores is several times faster than a binary search for each.
    order = np.argsort(scores)
    ordered = scores[order]
    starts = np.column_stack([ordered.searchsorted(edges, side) for side in ("left", "right")])
    bin_sizes = np.diff(starts.ravel(), prepend=0, append=len(scores))
    bins = np.empty(len(scores), dtype=np.intp)
    bins[order] = np.repeat(np.arange(len(bin_sizes)), bin_sizes)
    return bins


def compute_median_score(table: Dataset) -> float:
    """Return the exact weighted median of all scores, including those of unknown groups.

    One pass samples bin edges, one finds the bins that hold the median, and one reads those bins.
    """
    parts = table.complete_row_loaders
    sample_edges = partial(_sample_scores, _MEDIAN_EDGE_COUNT / table.run_record["rows_read"])
    samples = map_parts(parts, sample_edges, "Sampling scores")
    edges = np.unique(np.concatenate([[-np.inf, np.inf], *samples]))
    bin_weights = map_parts(parts, partial(_sum_bin_weights, edges), "Counting scores")
    cumulative = np.cumsum([0.0, *sum(bin_weights, np.zeros(2 * len(edges) + 1))])
    halves = cumulative[-1] * _HALF_BOUNDS
    first, last = cumulative[1:].searchsorted(halves)
    # An even bin is open at both ends.
    low = edges[first // 2] if first % 2 else np.nextafter(edges[first // 2 - 1], np.inf)
    sum_weights = partial(_sum_score_weights, low, edges[last // 2])
    scores, weights = np.hstack(list(map_parts(parts, sum_weights, "Finding the median")))
    order = np.argsort(scores)
    middle_indices = (cumulative[first] + np.cumsum(weights[order])).searchsorted(halves)
    return float(scores[order][middle_indices].mean())


def _sample_scores(probability: float, rows: Rows) -> Floats:
    scores = rows.values["score"]
    return scores[_sample_rows(scores, probability)]


def _sum_bin_weights(edges: Floats, rows: Rows) -> Floats:
    bins = _assign_bins(rows.values["score"], edges)
    return sum_by_code(bins, rows.sample.sample_weight, 2 * len(edges) + 1)


def _sum_score_weights(low: float, high: float, rows: Rows) -> Floats:
    """Return the distinct scores in [`low`, `high`] and their weights, in shape (2, scores)."""
    scores = rows.values["score"]
    row_mask = (low <= scores) & (scores <= high)
    distinct, codes = np.unique(scores[row_mask], return_inverse=True)
    return np.stack(
        [distinct, np.bincount(codes, rows.sample.sample_weight[row_mask], len(distinct))]
    )


@dataclass(frozen=True)
class ScoreBins:
    """The bin `edges` of each group of one grouping. A small group has an edge at every score.

    Edges shared by all groups would tie all scores of a small group whose scores are close.
    """

    edges: list[Floats]

    def count_rows(self, partition: Partition, observed: ObservedRows) -> Floats:
        """Return one part's crosstab, whose codes are twice the bin plus the outcome."""
        bins = np.empty(len(observed.score), dtype=np.intp)
        for indices, edges in zip(self._split_rows(partition), self.edges, strict=True):
            bins[indices] = _assign_bins(observed.score[indices], edges)
        return partition.compute_crosstab(
            2 * bins + observed.outcome, 4 * max(map(len, self.edges)) + 2
        )

    def sum_metric(self, metric: GroupMetric, crosstab: Floats) -> Sums:
        """Score each bin by its index, or by its midpoint if `metric` needs probabilities."""
        partition, codes = Partition.from_crosstab(crosstab)
        scores: Floats = np.floor(codes / 2)
        if "probability" in metric.needs:
            positions, scores = (scores - 1) / 2, np.zeros(len(scores))
            for indices, edges in zip(self._split_rows(partition), self.edges, strict=True):
                if len(edges):
                    scores[indices] = np.interp(positions[indices], np.arange(len(edges)), edges)
        return metric.compute_sums([ObservedRows(outcome=codes % 2 == 1, score=scores)], partition)

    def _split_rows(self, partition: Partition) -> list[Ints]:
        return _list_group_rows(partition.blocks % len(self.edges), len(self.edges))


def sample_score_bins(table: Dataset, stratum_count: int) -> list[ScoreBins]:
    """Return the bins of each grouping of `table`, from one pass over its predictions."""
    probabilities = [_get_edge_probabilities(g, stratum_count) for g in table.groupings]
    samples = map_parts(table.row_loaders, partial(_sample_edges, probabilities), "Sampling scores")
    bins = []
    for grouping, part_samples in zip(table.groupings, zip(*samples, strict=True), strict=True):
        groups, scores = np.hstack(part_samples)
        group_rows = _list_group_rows(groups.astype(np.intp), len(grouping.sample_counts))
        bins.append(ScoreBins([np.unique(scores[indices]) for indices in group_rows]))
    return bins


def bound_auc_error(crosstab: Floats) -> float:
    """Return the largest possible error of any AUC: half the proportion of pairs tied by bins."""
    weights = crosstab[len(crosstab) // 2]
    negatives, positives = weights[:, 0::2], weights[:, 1::2]
    tied = (negatives * positives)[:, 0::2].sum(axis=1)
    return float(safe_divide(tied, negatives.sum(axis=1) * positives.sum(axis=1)).max() / 2)


def _get_edge_probabilities(grouping: Grouping, stratum_count: int) -> Floats:
    """Return, for each group, the probability that a person's score becomes an edge."""
    group_count = len(grouping.sample_counts)
    max_edges = max(_MAX_TOTAL_EDGES / (group_count * stratum_count), _MIN_STRATIFIED_EDGES)
    edge_count = min(np.clip(_GROUPING_EDGE_COUNT / group_count, *_GROUP_EDGE_RANGE), max_edges)
    return np.asarray(safe_divide(edge_count, np.array(grouping.sample_counts, dtype=float)))


def _sample_edges(probabilities: list[Floats], rows: Rows) -> list[Floats]:
    """Return, for each grouping, the sampled group codes and scores in shape (2, samples)."""
    scores, samples = rows.values["prediction"], []
    partitions = UNSTRATIFIED.partition_by_group(rows, list(map(len, probabilities)))
    for partition, probability in zip(partitions, probabilities, strict=True):
        row_mask = _sample_rows(scores, probability[partition.blocks] * partition.sample_count)
        samples.append(np.stack([partition.blocks[row_mask], scores[row_mask]]))
    return samples


def _list_group_rows(groups: Ints, group_count: int) -> list[Ints]:
    """Return the row indices of each group."""
    ends = np.cumsum(np.bincount(groups, minlength=group_count))
    return np.split(order_by_code(groups, group_count), ends[:-1])

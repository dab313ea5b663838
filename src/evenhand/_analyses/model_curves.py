"""A model's gaps and accuracy at every threshold, and its calibration curves.

Both come from counts between the thresholds, which the audit's pass sums over parts. Each threshold
is then treated as a stratum that holds every row, so the bands equal the intervals of the rows.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from evenhand._analyses.findings import PartialResult
from evenhand._analyses.group_sums import GroupSums, GroupValues, SumRequest, get_group_metric
from evenhand._analyses.model_audit import Model
from evenhand._arrays import Floats, Ints, list_round_ticks, safe_divide
from evenhand._data.dataset import Dataset
from evenhand._data.rows import Grouping
from evenhand._metrics.by_group import ObservedRows
from evenhand._stats.intervals import IntervalEstimate
from evenhand._stats.sampling import Partition, Sample
from evenhand.details import About, BandedBin, CalibrationCurve, ModelCurve, ThresholdPoint

_THRESHOLD_STEPS = 25
# The curve of a smaller group would disclose individual scores.
_MAX_GROUPS, _MIN_GROUP_SIZE = 6, 30
_MAX_BINS, _MIN_BIN_SIZE = 10, 20
# Clustered rows cannot be collapsed to counts, so a long table of them gets fewer thresholds.
_MAX_REPEATED_ROWS, _MIN_THRESHOLDS = 500_000, 4
_SCORED_KINDS = "probabilities", "scores"


def build_curve_requests(models: Sequence[Model]) -> list[SumRequest]:
    """Return a request for the counts between thresholds of each model that has scores."""
    return [
        SumRequest(
            [], partial(model.read_observations, None), tabulate=partial(_tabulate_scores, model)
        )
        for model in models
        if model.kind in _SCORED_KINDS
    ]


def describe_curves(
    table: Dataset, models: Sequence[Model], sums: Sequence[Sequence[GroupSums]], level: float
) -> PartialResult:
    """Return the curves of the largest groups of each sensitive column, omitting intersections.

    `sums` answers `build_curve_requests(models)`, or is empty if no curves were requested.
    """
    curves: list[ModelCurve] = []
    calibration: list[CalibrationCurve] = []
    scored_models = (model for model in models if model.kind in _SCORED_KINDS)
    for model, model_sums in zip(scored_models, sums, strict=False):
        for index, grouping in enumerate(table.groupings[: len(table.sensitive)]):
            builder = _CurveBuilder(table, model, index, model_sums[index].crosstab, level)
            if index == 0 and model.has_classes and table.sample_count >= _MIN_GROUP_SIZE:
                curves.append(builder.build_accuracy_curve())
            if grouping.reference_index in builder.groups and len(builder.groups) > 1:
                curves += builder.build_gap_curves()
            if model.supports_metric(get_group_metric("calibration")) and builder.groups:
                calibration += builder.build_calibration_curves()
    if not curves and not calibration:
        return PartialResult()
    return PartialResult(details={"model_curves": curves, "calibration_curves": calibration})


def _list_thresholds(model: Model) -> Floats:
    """Return round numbers within the prediction's range, and the model's threshold, sorted."""
    low, high = model.prediction.minimum, model.prediction.maximum
    ticks = [float(f"{tick:.12g}") for tick in list_round_ticks(low, high, _THRESHOLD_STEPS)]
    in_use = [] if model.threshold is None else [model.threshold]
    return np.unique([*(tick for tick in ticks if low < tick < high), *in_use])


def _encode_rows(model: Model, observed: ObservedRows) -> Ints:
    """Return twice the number of thresholds at or below each row's score, plus its outcome."""
    bins = np.zeros(len(observed.score), dtype=np.uint8)
    for threshold in _list_thresholds(model):
        bins += model.apply_threshold(observed.score, threshold)
    return np.asarray(2 * bins + (observed.outcome if model.has_classes else False))


def _tabulate_scores(
    model: Model, observed: ObservedRows, sample: Sample, partitions: Sequence[Partition]
) -> list[Floats]:
    """Return a crosstab of shape (4, groups + 1, codes) for each of `partitions`.

    The layers are people, weights, squared weights and weighted scores. The last group is all rows.
    """
    codes, code_count = _encode_rows(model, observed), 2 * len(_list_thresholds(model)) + 2

    def build_crosstab(partition: Partition) -> Floats:
        keys, size = partition.blocks * code_count + codes, partition.block_count * code_count
        scores = np.bincount(keys, partition.sample_weight * observed.score, size).reshape(
            1, -1, code_count
        )
        counts = partition.compute_crosstab(codes, code_count)
        return np.concatenate([np.broadcast_to(counts, (3, *counts.shape[1:])), scores])

    overall = build_crosstab(Partition.from_sample(sample))
    return [np.hstack([build_crosstab(partition), overall]) for partition in partitions]


class _CurveBuilder:
    """The curves of `model` for one grouping, from the `crosstab` of `_tabulate_scores`.

    `groups` lists the groups that get a curve: the reference, and then by decreasing size.
    """

    def __init__(
        self, table: Dataset, model: Model, grouping_index: int, crosstab: Floats, level: float
    ) -> None:
        self._table, self._model, self._crosstab, self._level = table, model, crosstab, level
        self._grouping, self._grouping_index = table.groupings[grouping_index], grouping_index
        sizes, reference = self._grouping.sample_counts, self._grouping.reference_index
        ranked = sorted(range(len(sizes)), key=lambda group: (group != reference, -sizes[group]))
        min_size = max(_MIN_GROUP_SIZE, table.min_amount_rows)
        self.groups = [group for group in ranked if sizes[group] >= min_size][:_MAX_GROUPS]

    def build_accuracy_curve(self) -> ModelCurve:
        thresholds, partition, observed = self._stack_thresholds(None)
        metric = get_group_metric("accuracy")
        [points] = self._list_curves(
            thresholds, metric.compute_values(metric.compute_sums([observed], partition))
        )
        return {"attribute": [], "model": self._model.label, "metric": "accuracy", "points": points}

    def build_gap_curves(self) -> Iterator[ModelCurve]:
        thresholds, partition, observed = self._stack_thresholds(self.groups)
        labels = tuple(self._grouping.labels[group] for group in self.groups)
        grouping = Grouping(self._grouping.columns, labels, (1,) * len(labels), 0, 0)
        metrics = map(get_group_metric, ("selection_rate", "tpr", "fpr"))
        for metric in filter(self._model.supports_metric, metrics):
            gaps = GroupValues(
                metric, metric.compute_sums([observed], partition), grouping
            ).estimate_gaps()
            curves = self._list_curves(thresholds, gaps)
            for group, points in zip(self.groups[1:], curves, strict=True):
                subject: About = {**self._describe_group(group), "reference": list(labels[0])}
                yield {**subject, "metric": f"{metric.name}_gap", "points": points}

    def build_calibration_curves(self) -> Iterator[CalibrationCurve]:
        crosstab, group_count = self._crosstab[:, self.groups], len(self.groups)
        merged = [_merge_bins(counts[0::2] + counts[1::2]).repeat(2) for counts in crosstab[0]]
        blocks = np.array(merged) + _MAX_BINS * np.arange(group_count)[:, None]
        block_count = _MAX_BINS * group_count
        counts, weights, _, scores = (
            np.bincount(blocks.ravel(), layer.ravel(), block_count) for layer in crosstab
        )
        partition, codes = self._collapse_rows(self.groups)
        partition = replace(
            partition, blocks=blocks[partition.blocks, codes], block_count=block_count
        )
        metric = get_group_metric("rate")
        rates = metric.compute_values(
            metric.compute_sums([ObservedRows(codes % 2 == 1)], partition)
        )
        columns = (
            safe_divide(scores, weights),
            rates.estimate.value,
            *rates.compute_bounds(self._level),
        )
        curves = np.column_stack([*columns, counts]).reshape(group_count, _MAX_BINS, -1).tolist()
        for group, curve in zip(self.groups, curves, strict=True):
            bins = [
                BandedBin(predicted=predicted, observed=rate, low=low, high=high, n=round(count))
                for predicted, rate, low, high, count in curve
                if count
            ]
            yield {**self._describe_group(group), "bins": bins}

    def _describe_group(self, group: int) -> About:
        attribute, label = list(self._grouping.columns), list(self._grouping.labels[group])
        return {"attribute": attribute, "group": label, "model": self._model.label}

    def _collapse_rows(self, groups: list[int] | None) -> tuple[Partition, Ints]:
        """Return a minimal set of rows for `groups`, or for all people, and the rows' codes."""
        if self._table.cluster_column is None:
            return Partition.from_crosstab(self._crosstab[:3, groups or [-1]])
        rows = self._table.load_rows()
        partition = Partition.from_sample(rows.sample)
        if groups is not None:
            indices = np.full(len(self._grouping.labels) + 1, -1)
            indices[groups] = range(len(groups))
            partition = partition.split_blocks(
                indices[rows.groups[self._grouping_index]], len(groups)
            )
        return partition, _encode_rows(self._model, self._model.read_observations(None, rows)[0])

    def _stack_thresholds(self, groups: list[int] | None) -> tuple[Floats, Partition, ObservedRows]:
        """Return the thresholds, and the rows repeated with one stratum for each threshold."""
        thresholds, (partition, codes) = _list_thresholds(self._model), self._collapse_rows(groups)
        max_thresholds = max(_MAX_REPEATED_ROWS // len(codes), _MIN_THRESHOLDS)
        stride = -(-len(thresholds) // max_thresholds)
        start = np.searchsorted(thresholds, self._model.threshold or 0) % stride
        indices = np.arange(start, len(thresholds), stride)
        row_indices = np.tile(np.arange(len(codes)), len(indices))
        blocks = (
            partition.block_count * np.arange(len(indices))[:, None] + partition.blocks
        ).ravel()
        size = partition.block_count * len(indices)
        stacked = replace(partition.take(row_indices), blocks=blocks, block_count=size)
        observed = ObservedRows(
            codes[row_indices] % 2 == 1, (codes // 2 > indices[:, None]).ravel()
        )
        return thresholds[indices], stacked, observed

    def _list_curves(
        self, thresholds: Floats, values: IntervalEstimate
    ) -> Iterator[list[ThresholdPoint]]:
        """Yield each curve's estimable points. `values` is ordered by threshold, then by curve."""
        stated_thresholds = list(map(self._model.prediction.convert_scale, thresholds.tolist()))
        columns = values.estimate.value, *values.compute_bounds(self._level), values.is_missing
        for curve in np.array(columns).reshape(4, len(thresholds), -1).T.tolist():
            points = zip(stated_thresholds, curve, strict=True)
            yield [
                {"threshold": threshold, "estimate": estimate, "low": low, "high": high}
                for threshold, (estimate, low, high, is_missing) in points
                if not is_missing
            ]


def _merge_bins(sample_counts: Floats) -> Ints:
    """Return each bin's index after merging neighbours until every bin has the minimum size."""
    min_size = max(sample_counts.sum() / (_MAX_BINS + 0.5), _MIN_BIN_SIZE)
    indices, index, size = [], 0, 0.0
    for count in sample_counts.tolist():
        indices.append(index)
        if (size := size + count) >= min_size:
            index, size = index + 1, 0.0
    return np.minimum(indices, max(index - 1, 0))

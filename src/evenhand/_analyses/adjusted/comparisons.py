"""The comparisons of a data audit, and the conversion of rows to their estimators' inputs."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from evenhand._analyses.breakdown import sum_by_key
from evenhand._arrays import Floats, Ints
from evenhand._data.dataset import Dataset
from evenhand._data.rows import Grouping, Rows
from evenhand._errors import InputError
from evenhand._learners.folds import find_dependent_units
from evenhand._learners.nuisances import Nuisances, Targets
from evenhand._linear.covariates import Covariates, find_code_features
from evenhand._metrics.fitted import (
    FittedComparison,
    FittedMetric,
    GroupNuisances,
    JointNuisances,
    PairNuisances,
)
from evenhand._results import notes
from evenhand._results.document import Row, describe_subject
from evenhand._stats.sums import Sums
from evenhand.details import About

MIN_GROUP_SIZE, _MAX_GROUPS = 10, 100
_MAX_FEATURES, _MAX_FITS = 1_000, 1_000
_MAX_CODE_TEST_ROWS = 200_000


class ResultKey(NamedTuple):
    """The indices of an outcome class, an attribute and a group. None means all groups."""

    outcome: int
    attribute: int
    group: int | None = None

    def matches_metric(self, metric: FittedMetric) -> bool:
        return metric.is_per_attribute == (self.group is None)


MetricKey = tuple[ResultKey, FittedMetric]
# Keyed by the indices of an outcome class and an attribute.
NuisancesByTarget = Mapping[tuple[int, int], Nuisances]
# As `Comparison.sums` returns them: keyed by a metric's name, or by a tuple for a check.
NamedSums = dict[Hashable, Sums]
SumsByKey = dict[ResultKey, NamedSums]


@dataclass(frozen=True)
class Attribute:
    """A grouping, with the `fitted_groups` that are large enough to fit, largest first."""

    grouping: Grouping
    fitted_groups: tuple[int, ...]

    @classmethod
    def from_grouping(cls, grouping: Grouping) -> Attribute:
        order = sorted(
            range(len(grouping.sample_counts)), key=lambda group: -grouping.sample_counts[group]
        )
        groups = tuple(group for group in order if grouping.sample_counts[group] >= MIN_GROUP_SIZE)
        return cls(grouping, groups[:_MAX_GROUPS] if len(groups) > 1 else ())

    @property
    def sample_count(self) -> int:
        return sum(self.grouping.sample_counts[group] for group in self.fitted_groups)

    @property
    def excluded_count(self) -> int:
        """The number of people whose group is known but is not fitted."""
        return sum(self.grouping.sample_counts) - self.sample_count

    @property
    def class_count(self) -> int:
        """One class for each fitted group, and one for any other people. 0 if none is fitted."""
        has_others = self.excluded_count + self.grouping.unknown_count > 0
        return len(self.fitted_groups) + has_others if self.fitted_groups else 0

    def encode_classes(self, group_codes: Ints) -> Ints:
        """Return each row's index in `fitted_groups`, or their count for any other row."""
        lookup = np.full(
            len(self.grouping.sample_counts) + 1, len(self.fitted_groups), dtype=np.int16
        )
        lookup[list(self.fitted_groups)] = np.arange(len(self.fitted_groups))
        return lookup[group_codes]


@dataclass(frozen=True)
class ComparisonSet:
    """Every outcome class, attribute and group of a table.

    `outcome_classes` is `(None,)` unless each of several classes is audited in turn. `log_base` is
    set if the outcome is a logarithm.
    """

    outcome_classes: tuple[str | None, ...]
    is_binary: bool
    attributes: tuple[Attribute, ...]
    has_features: bool
    log_base: float | None

    @classmethod
    def from_table(cls, table: Dataset) -> ComparisonSet:
        """Raises InputError if `table` has too many features, or needs too many fits."""
        outcome = table.value_columns["outcome"]
        classes = outcome.classes if outcome.kind == "classes" else (None,)
        attributes = tuple(map(Attribute.from_grouping, table.groupings))
        group_count = sum(
            size > 0 for grouping in table.groupings for size in grouping.sample_counts
        )
        alternative = "or ask only for the metrics rate and raw_gap"
        if len(table.features) > _MAX_FEATURES:
            raise InputError(
                f"The learners take up to {_MAX_FEATURES:,} features, and there are "
                f"{len(table.features):,}. Choose some with features, {alternative}."
            )
        if (fit_count := len(classes) * group_count) > _MAX_FITS and table.features:
            raise InputError(
                f"The learners take up to {_MAX_FITS:,} pairs of a group and an outcome class, "
                f"and there are {fit_count:,}. Choose a positive class or fewer sensitive columns, "
                f"{alternative}."
            )
        is_binary = outcome.kind != "continuous"
        return cls(classes, is_binary, attributes, bool(table.features), outcome.log_base)

    def iter_keys(self) -> Iterator[ResultKey]:
        for outcome in range(len(self.outcome_classes)):
            for index, attribute in enumerate(self.attributes):
                for group in range(len(attribute.grouping.labels)):
                    if group != attribute.grouping.reference_index:
                        yield ResultKey(outcome, index, group)
                yield ResultKey(outcome, index)

    def list_estimable_keys(self) -> list[ResultKey]:
        return [key for key in self.iter_keys() if not self.find_skip_reason(key)]

    def list_metric_keys(self, metrics: Sequence[FittedMetric]) -> list[MetricKey]:
        keys = list(self.iter_keys())
        return [(key, metric) for metric in metrics for key in keys if key.matches_metric(metric)]

    def find_skip_reason(self, key: ResultKey) -> str | None:
        """Return why nuisances cannot be fitted for `key`, or None if they can."""
        attribute = self.attributes[key.attribute]
        grouping, groups = attribute.grouping, attribute.fitted_groups
        if not self.has_features:
            return notes.NO_FEATURES
        if key.group is None:
            return None if groups else f"fewer than two groups have {MIN_GROUP_SIZE} rows"
        for name, index in (("group", key.group), ("reference group", grouping.reference_index)):
            if (size := grouping.sample_counts[index]) < MIN_GROUP_SIZE:
                return f"the learners need {MIN_GROUP_SIZE} rows, and the {name} has {size}"
            if groups and index not in groups:
                return f"the {name} is not among the {_MAX_GROUPS} largest, which the learners take"
        return None

    def build_row(self, key: ResultKey, metric: str) -> Row:
        attribute = self.attributes[key.attribute]
        grouping, outcome_class = attribute.grouping, self.outcome_classes[key.outcome]
        row = Row(metric, grouping.columns, n=attribute.sample_count, outcome_class=outcome_class)
        if key.group is None:
            return row
        group, reference = grouping.labels[key.group], grouping.labels[grouping.reference_index]
        pair_size = (
            grouping.sample_counts[key.group] + grouping.sample_counts[grouping.reference_index]
        )
        return replace(row, group=group, reference=reference, n=pair_size)

    def describe_key(self, key: ResultKey) -> About:
        """Return the fields that link an entry of the details to the rows of `key`."""
        return describe_subject(self.build_row(key, ""))

    def build_comparison(self, metrics: Sequence[FittedMetric]) -> FittedComparison:
        """Return the comparison of `metrics` that have no training rows, and so prepare nothing."""
        named = {metric.name: metric for metric in metrics}
        return FittedComparison(
            named, dict.fromkeys(named), math.inf, 1.0, self.is_binary, self.log_base
        )

    def get_outcome(self, rows: Rows, index: int) -> Floats:
        """Return the outcome or, if it has several classes, the indicator of class `index`."""
        values = rows.values["outcome"].astype(float, copy=False)
        return values if self.outcome_classes[index] is None else 1.0 * (values == index)

    def compute_log_outcome(self, outcome: Floats) -> Floats | None:
        """Return None unless `outcome` is a positive amount and is not a logarithm already."""
        return None if self.is_binary or self.log_base or outcome.min() <= 0 else np.log(outcome)

    def build_targets(self, rows: Rows) -> Targets:
        return Targets(
            [self.get_outcome(rows, index) for index in range(len(self.outcome_classes))],
            self.is_binary,
            list(map(Attribute.encode_classes, self.attributes, rows.groups)),
            [attribute.class_count for attribute in self.attributes],
        )

    def build_inputs(
        self,
        key: ResultKey,
        targets: Targets,
        nuisances: NuisancesByTarget,
        weights: Floats | None = None,
    ) -> PairNuisances | JointNuisances:
        """Return the argument of a cross-fitted metric's `terms`: a `Joint` for all groups."""
        attribute, fitted = self.attributes[key.attribute], nuisances[key.outcome, key.attribute]
        outcome, classes = targets.outcomes[key.outcome], targets.groups[key.attribute]
        if key.group is None:
            count = len(attribute.fitted_groups)
            members = classes == np.arange(count)[:, None]
            arrays = fitted.propensities[:count], fitted.joints[:count], fitted.associations[:count]
            return JointNuisances(outcome, members, *arrays, 1.0 if weights is None else weights)
        indices = map(
            attribute.fitted_groups.index, (key.group, attribute.grouping.reference_index)
        )
        sides = (
            GroupNuisances(classes == i, fitted.propensities[i], fitted.joints[i]) for i in indices
        )
        return PairNuisances(outcome, fitted.mean, *sides)


def add_sums(parts: Iterable[SumsByKey]) -> SumsByKey:
    """Add the sums of disjoint sets of rows, by key and name."""
    totals: SumsByKey = {}
    for part in parts:
        totals |= {key: sum_by_key([totals.get(key, {}), sums]) for key, sums in part.items()}
    return totals


def build_covariates(table: Dataset, rows: Rows | None = None) -> Covariates:
    """Return the features of `rows` or, without `rows`, only their names and types."""
    features = table.features
    covariates = Covariates(
        np.empty((0, len(features))),
        [feature.name for feature in features],
        [feature.levels is not None for feature in features],
        [feature.is_integer for feature in features],
    )
    return covariates if rows is None else fill_covariates(covariates, rows, rows.responses)


def fill_covariates(covariates: Covariates, rows: Rows, responses: Floats) -> Covariates:
    """Return `covariates` with the values of `rows`. Copies also have the same `responses`."""
    units = find_dependent_units(rows.features, responses, rows.sample)
    return replace(covariates, values=rows.features, units=units)


def detect_code_columns(table: Dataset) -> list[str]:
    """Return the names of the integer features that the outcome shows to be category codes."""
    rows, comparison_set = table.largest_partition_rows, ComparisonSet.from_table(table)
    if "person" in rows.values:
        # Any quantity recurs in one person's rows, which is no evidence of a code.
        rows = rows.take(np.unique(rows.values["person"], return_index=True)[1])
    rows = rows.take(slice(None, None, math.ceil(rows.sample.row_count / _MAX_CODE_TEST_ROWS)))
    outcomes = np.column_stack(comparison_set.build_targets(rows).outcomes)
    if not comparison_set.is_binary and outcomes.min() > 0:
        outcomes = np.log(outcomes)
    covariates = replace(build_covariates(table, rows), is_integer=table.is_code_candidate)
    indices = find_code_features(covariates, outcomes, rows.sample.sqrt_weights)
    return [table.features[index].name for index in indices]

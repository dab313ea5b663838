"""Metrics that have a value in each group, and need nothing to be fitted."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from evenhand._arrays import Floats, Ints, safe_divide
from evenhand._metrics import Estimator, Family, Metric, get_metric
from evenhand._stats.averages import MIN_VARIANCE_UNITS, estimate_averages
from evenhand._stats.intervals import (
    Interval,
    IntervalEstimate,
    ScoreInterval,
    StudentInterval,
    subtract_limits,
)
from evenhand._stats.sampling import Partition
from evenhand._stats.sums import Ratio, Sums, Terms

# A Poisson count with a mean of 3 is 0 one time in twenty (Hanley and Lippman-Hand, 1983, "If
# nothing goes wrong, is everything all right? Interpreting zero numerators").
_UNOBSERVED_DISAGREEMENTS = 3.0


@dataclass(frozen=True, eq=False)
class ObservedRows:
    """The input of a `GroupMetric`'s terms.

    `outcome`, `selected` and `score` have shape (rows,), or are None if the metric does not need
    them. A binary outcome is boolean. A ranked metric also gets the `partition`, and may get the
    `order` that sorts the scores. A score that `is_negated` is minus the user's.
    """

    outcome: Any = None
    selected: Any = None
    score: Any = None
    partition: Partition | None = None
    order: Ints | None = None
    is_negated: bool = False

    def permute_rows(self, permutation: Ints) -> ObservedRows:
        """Return the rows in the order of `permutation`, without their partition."""
        columns = self.outcome, self.selected, self.score
        outcome, selected, score = (None if c is None else c[permutation] for c in columns)
        rows = ObservedRows(outcome, selected, score, is_negated=self.is_negated)
        if self.order is None:
            return rows
        inverse = np.empty_like(permutation)
        inverse[permutation] = np.arange(len(permutation))
        return replace(rows, order=inverse[self.order])


@dataclass(frozen=True, eq=False, kw_only=True)
class GroupMetric(Metric):
    """A function of ratios of sums within each group.

    Attributes:
        terms: Gives a ratio, or several by name.
        interval: Takes the ratios' summaries, in order. If there is a `combine`, it takes each
            alone, and `combine` takes the results by name.
        is_ranked: Whether a row's terms depend on the other rows of its cell.
        limits: The range of the value, if narrower than the interval's own.
        empty_reason: What a group has when its denominator is 0.
        has_gap: Whether `{name}_gap` is registered too.
        null: The value that a group's own value is tested against, if any.
        score_effect: How far a changed score moves one row's influence, in standard deviations. By
            default, as far as an independent draw would.
    """

    terms: Callable[[ObservedRows], Ratio | Terms]
    interval: Callable[..., IntervalEstimate] = estimate_averages
    combine: Callable[..., IntervalEstimate] | None = None
    estimator: Estimator = "group_means"
    family: Family = "model"
    is_ranked: bool = False
    limits: Interval | None = None
    empty_reason: str = "no row with a weight above 0"
    has_gap: bool = True
    null: float | None = None
    score_effect: float = math.sqrt(2)

    def iterate_forms(self) -> Iterator[Metric]:
        yield self
        if self.form == "value" and self.has_gap:
            yield self.derive_form("gap")

    @property
    def source(self) -> GroupMetric:
        """The declaration that this form is derived from."""
        base = get_metric(self.base) if self.base else None
        return base.source if isinstance(base, GroupMetric) else self

    def compute_sums(self, models: Sequence[ObservedRows], partition: Partition) -> Sums:
        """Sum the terms of all `models` together, so that their values can be subtracted.

        The keys are (model index, ratio name), and a lone ratio is named "value".
        """
        all_terms: Terms = {}
        for model, rows in enumerate(models):
            terms = self.terms(replace(rows, partition=partition) if self.is_ranked else rows)
            terms = {"value": terms} if isinstance(terms, Ratio) else terms
            all_terms |= {(model, name): ratio for name, ratio in terms.items()}
        return Sums.from_ratios(all_terms, partition)

    def compute_values(self, sums: Sums, model: int = 0) -> IntervalEstimate:
        """Return the value in every cell, for the model of this index."""
        summaries = {
            key[1]: sums[key] for key in sums if isinstance(key, tuple) and key[0] == model
        }
        if self.combine is None:
            values = self.interval(*summaries.values())
        else:
            values = self.combine(**{name: self.interval(s) for name, s in summaries.items()})
        values = replace(values, limits=self.limits or values.limits)
        return values.exclude_where(
            next(iter(summaries.values())).total_weight <= 0, self.empty_reason
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class PairedDifference(GroupMetric):
    """The first model's value of `metric` minus the second's, on the same rows.

    Only the rows on which the models disagree give the difference a variance, and similar models
    have few of those, or none. So the interval allows for a few more, as do the pseudo-counts of
    Bonett and Price (2012), "Adjusted Wald confidence interval for a difference of binomial
    proportions based on paired data".
    """

    metric: GroupMetric

    @classmethod
    def from_metric(cls, metric: GroupMetric) -> PairedDifference:
        difference = cls(**vars(metric), metric=metric)
        return replace(difference, name=f"{metric.name}_difference", null=0.0)

    @property
    def source(self) -> PairedDifference:
        return self.from_metric(self.metric.source)

    def compute_values(self, sums: Sums, model: int = 0) -> IntervalEstimate:
        pair = first, second = (
            self.metric.compute_values(sums, 0),
            self.metric.compute_values(sums, 1),
        )
        summary = next(iter(sums.values()))
        # Each model's extra variance cancels, since it comes from the same rows.
        a, b = (replace(values.estimate, extra_variance=0.0) for values in pair)
        effects = (self._compute_row_effect(values, summary.effective_rows) for values in pair)
        return StudentInterval(
            a - b,
            subtract_limits(first.limits, second.limits),
            *(first.row_count, first.is_clustered, first.merge_reasons(second)),
            first.lacks_interval
            | second.lacks_interval
            | (summary.effective_units < MIN_VARIANCE_UNITS),
            extra_se=np.sqrt(_UNOBSERVED_DISAGREEMENTS) * np.maximum(*effects),
        )

    def _compute_row_effect(self, values: IntervalEstimate, row_count: Floats) -> Floats:
        """Return how far one row's changed decision, or changed score, moves `values`."""
        if isinstance(values, ScoreInterval):
            return np.asarray(safe_divide(1.0, values.trials))
        row_se = safe_divide(values.estimate.se, np.sqrt(np.abs(row_count)))
        return np.asarray(self.score_effect * row_se)

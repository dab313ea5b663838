"""Findings, which every analysis returns, and their conversion to the rows of a result."""

import math
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from evenhand._data.rows import Strata
from evenhand._results import notes
from evenhand._results.document import NOT_ESTIMABLE, Row, describe_subject
from evenhand._stats.estimate import NotEstimable
from evenhand._stats.intervals import (
    Inference,
    IntervalEstimate,
    adjust_p_value,
    compute_heterogeneity_p_value,
    compute_simultaneous_level,
)
from evenhand.details import Details, Heterogeneity

# Estimators cap their bounds to keep the arithmetic finite. A bound beyond this is infinite.
_MAX_FINITE_BOUND = 1e70


@dataclass(frozen=True)
class Finding:
    """A `row` without numbers, which names a quantity, and the `inference` about that quantity."""

    row: Row
    inference: Inference | NotEstimable

    @classmethod
    def from_inference(cls, row: Row, inference: Inference | NotEstimable) -> "Finding":
        """Return the finding, with a note on `row` if `inference` has a value but no interval."""
        lacks_interval = isinstance(inference, Inference) and inference.interval is None
        return cls(row.updated(note=notes.NO_INTERVAL) if lacks_interval else row, inference)

    @property
    def family(self) -> Hashable:
        """The key of the family for multiplicity adjustment.

        Each model has its own families, so its rows equal those of an audit of that model alone.
        Differences between models form one family across all models.
        """
        row = self.row
        model = None if "_difference" in row.metric else row.model
        return row.metric, row.feature is None, row.stratum is None, model


@dataclass(frozen=True)
class PartialResult:
    """The output of one step of an analysis. `+` concatenates two of them."""

    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    details: Details = field(default_factory=Details)

    def __add__(self, other: "PartialResult") -> "PartialResult":
        details = self.details | other.details
        if "attribution" in self.details and "attribution" in other.details:
            details["attribution"] = self.details["attribution"] + details["attribution"]
        if "heterogeneity" in self.details and "heterogeneity" in other.details:
            details["heterogeneity"] = self.details["heterogeneity"] + details["heterogeneity"]
        return PartialResult(self.findings + other.findings, self.notes + other.notes, details)


def build_rows(findings: Sequence[Finding], level: float) -> list[Row]:
    """Return a complete row for each finding, with bounds that are simultaneous in its family."""
    interval_counts = Counter(
        finding.family for finding in findings if getattr(finding.inference, "interval", None)
    )
    return [build_row(finding, level, interval_counts[finding.family]) for finding in findings]


def build_row(
    finding: Finding, level: float, interval_count: int, test_count: int | None = None
) -> Row:
    """Return the row of `finding` with its estimate, its intervals at `level` and its p-values.

    The family has `interval_count` intervals and `test_count` tests, by default as many.
    """
    row, inference = finding.row, finding.inference
    if isinstance(inference, NotEstimable):
        return row.updated(note=NOT_ESTIMABLE + inference.reason)
    low = high = joint_low = joint_high = None
    if inference.interval is not None:
        joint_low, joint_high = low, high = _uncap_bounds(*inference.interval(level))
        if interval_count > 1:
            joint = _uncap_bounds(
                *inference.interval(compute_simultaneous_level(level, interval_count))
            )
            joint_low, joint_high = min(joint[0], low), max(joint[1], high)
    p_value, test_count = inference.p_value, test_count or interval_count
    return row.updated(
        estimate=inference.value,
        se=inference.se,
        low=low,
        high=high,
        p_value=p_value,
        simultaneous_low=joint_low,
        simultaneous_high=joint_high,
        adjusted_p_value=None if p_value is None else adjust_p_value(p_value, test_count),
    )


def _uncap_bounds(low: float, high: float) -> tuple[float, float]:
    low = low if low > -_MAX_FINITE_BOUND else -math.inf
    return low, high if high < _MAX_FINITE_BOUND else math.inf


def compare_strata(
    strata: Strata,
    rows: Sequence[Row],
    gaps: IntervalEstimate,
    null: float = 0.0,
    contrast_gaps: IntervalEstimate | None = None,
) -> PartialResult:
    """Return one metric's `gaps`, their changes from the baselines, and heterogeneity tests.

    Args:
        strata: The table's strata.
        rows: The subject of each entry of `gaps`, ordered by stratum and then by comparison.
        gaps: Estimates that were summed jointly, so that their covariance reflects the people
            who are in two strata.
        null: The value of a gap under the null hypothesis.
        contrast_gaps: Replaces `gaps` in the changes and the heterogeneity tests.
    """
    findings = list(map(Finding.from_inference, rows, gaps.to_inferences(null)))
    gaps = gaps if contrast_gaps is None else contrast_gaps
    details = Details(heterogeneity=list(_test_heterogeneity(strata, rows, gaps)))
    return PartialResult(findings + estimate_changes(strata, rows, gaps), details=details)


def _test_heterogeneity(
    strata: Strata, rows: Sequence[Row], gaps: IntervalEstimate
) -> Iterator[Heterogeneity]:
    """Exclude strata whose amounts are withheld, since the p-value would disclose them."""
    is_usable = ~(gaps.is_missing | gaps.lacks_interval) & (
        gaps.row_count >= strata.min_amount_rows
    )
    for comparison in np.arange(len(rows)).reshape(len(strata), -1).T:
        indices = comparison[np.broadcast_to(is_usable, len(rows))[comparison]]
        if len(indices) > 1:
            yield {
                "metric": rows[indices[0]].metric,
                **describe_subject(replace(rows[indices[0]], stratum=None)),
                "strata": len(indices),
                "p_value": compute_heterogeneity_p_value(gaps[indices]),
            }


def estimate_changes(strata: Strata, rows: Sequence[Row], gaps: IntervalEstimate) -> list[Finding]:
    """Return each gap minus that of its baseline stratum. Arguments are as in `compare_strata`."""
    comparison_count = len(rows) // len(strata)
    baseline_strata = np.repeat(strata.baseline_indices, comparison_count)
    indices = np.flatnonzero(baseline_strata >= 0)
    if not len(indices):
        return []
    baselines = baseline_strata[indices] * comparison_count + indices % comparison_count
    lacks_baseline = np.broadcast_to(gaps.is_missing, len(rows))[baselines]
    changes = replace(gaps[indices] - gaps[baselines], reasons=gaps[indices].reasons)
    changes = changes.exclude_where(lacks_baseline, "the baseline's own figure is not estimable")
    subjects = (
        rows[index].updated(metric=f"{rows[index].metric}_change", n=rows[index].n + rows[base].n)
        for index, base in zip(indices.tolist(), baselines.tolist(), strict=True)
    )
    return list(map(Finding.from_inference, subjects, changes.to_inferences()))

"""Summaries of the gaps, read from their simultaneous intervals: the worst-off group, the largest
gap, and several models' accuracy against their gap."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

from evenhand._metrics import get_metric
from evenhand._metrics.model import OVERALL_METRICS
from evenhand._results.document import Row
from evenhand._vocabulary import recognize_adverse
from evenhand.details import Frontier, FrontierPoint, LargestGap, WorstOff

# A slope is at fault on either side of 1.
_TWO_SIDED_UNITS = "ratio", "slope"
_DEFAULT_GAPS = "selection_rate_gap", "mean_score_gap"


class _GroupGap(NamedTuple):
    """A group's gap with its simultaneous interval. The reference's is exactly 0."""

    group: list[str]
    estimate: float = 0.0
    low: float = 0.0
    high: float = 0.0
    p_value: float | None = None


def summarize_gaps(
    rows: Sequence[Row], adverse: bool | None, negated_models: Collection[str | None] = ()
) -> tuple[list[WorstOff], list[LargestGap]]:
    """Return an entry of each kind for every attribute and gap from the reference group.

    With no direction, nobody is worst off. A low score of one of `negated_models` means positive.
    """
    families = defaultdict(list)
    for row in rows:
        is_overall_gap = row.reference and row.feature is None and row.stratum is None
        metric = get_metric(row.metric)
        if is_overall_gap and metric.unit not in _TWO_SIDED_UNITS and metric.form != "difference":
            families[row.metric, row.attribute, row.outcome_class, row.model].append(row)
    worst_off, largest_gap = [], []
    for gaps in families.values():
        reference = _GroupGap(list(gaps[0].reference or ()))
        others = [gap for row in gaps if (gap := _read_gap(row))]
        first = gaps[0]
        is_harm = recognize_adverse("", [first.outcome_class]) if first.outcome_class else adverse
        if (
            is_harm is not None
            and first.metric == "mean_score_gap"
            and first.model in negated_models
        ):
            is_harm = not is_harm
        worst_off.append(_find_worst_off(first, reference, others, is_harm))
        largest_gap.append(
            _find_largest_gap(gaps[0], [reference, *others], len(gaps) - len(others))
        )
    return worst_off, largest_gap


def _read_gap(row: Row) -> _GroupGap | None:
    low, high = row.simultaneous_low, row.simultaneous_high
    if row.estimate is None or low is None or high is None:
        return None
    return _GroupGap(list(row.group or ()), row.estimate, low, high, row.adjusted_p_value)


def _find_worst_off(
    row: Row, reference: _GroupGap, others: list[_GroupGap], adverse: bool | None
) -> WorstOff:
    """Return the group whose interval is furthest on the bad side, so that noise cannot win."""
    metric = get_metric(row.metric)
    has_direction = adverse is not None or metric.measures_error
    is_higher_worse, others = (
        metric.is_worse_when_higher(bool(adverse)),
        others if has_direction else [],
    )
    below = sorted((gap for gap in others if gap.high < 0), key=lambda gap: gap.high)
    above = sorted((gap for gap in others if gap.low > 0), key=lambda gap: -gap.low)
    worse, better = (above, below) if is_higher_worse else (below, above)
    worst, rival = (worse[0], reference) if worse else (None, None)
    if better and not worse:
        rival = better[0]
        worst = _GroupGap(reference.group, -rival.estimate, -rival.high, -rival.low, rival.p_value)
    return WorstOff(
        metric=row.metric,
        attribute=list(row.attribute),
        outcome_class=row.outcome_class,
        model=row.model,
        worse=None if not has_direction else "higher" if is_higher_worse else "lower",
        group=worst.group if worst else None,
        estimate=worst.estimate if worst else None,
        low=worst.low if worst else None,
        high=worst.high if worst else None,
        adjusted_p_value=worst.p_value if worst else None,
        compared_with=rival.group if rival else None,
    )


def _find_largest_gap(row: Row, gaps: list[_GroupGap], omitted_count: int) -> LargestGap:
    """Return the highest group minus the lowest, with the bounds that the intervals allow."""
    ranked = sorted(gaps, key=lambda gap: gap.estimate)
    highest = sorted(gaps, key=lambda gap: -gap.high)[:2]
    lowest = sorted(gaps, key=lambda gap: gap.low)[:2]
    spans = [upper.high - lower.low for upper in highest for lower in lowest if upper is not lower]
    lower_bound = max(gap.low for gap in gaps) - min(gap.high for gap in gaps)
    return LargestGap(
        metric=row.metric,
        attribute=list(row.attribute),
        outcome_class=row.outcome_class,
        model=row.model,
        highest=ranked[-1].group if spans else None,
        lowest=ranked[0].group if spans else None,
        estimate=ranked[-1].estimate - ranked[0].estimate if spans else None,
        low=max(lower_bound, 0.0) if spans else None,
        high=max(spans, default=None),
        groups_left_out=omitted_count,
    )


def describe_frontiers(
    rows: Sequence[Row], models: Collection[str | None], gated: Collection[str]
) -> list[Frontier]:
    """Return each attribute's frontier, on the first gated or default gap of every model."""
    estimated = [
        r for r in rows if r.model and r.estimate is not None and not (r.stratum or r.feature)
    ]
    gaps = [r for r in estimated if r.reference and get_metric(r.metric).form == "gap"]
    frontiers: list[Frontier] = []
    for attribute, outcome_class in dict.fromkeys((r.attribute, r.outcome_class) for r in gaps):
        selected = [r for r in gaps if (r.attribute, r.outcome_class) == (attribute, outcome_class)]
        gap = _select_common_metric(
            selected, [*gated, *_DEFAULT_GAPS, *dict.fromkeys(r.metric for r in selected)], models
        )
        accuracy = _select_common_metric(
            [r for r in estimated if r.outcome_class == outcome_class], [*OVERALL_METRICS], models
        )
        if gap and accuracy:
            frontiers.append(
                {
                    "attribute": list(attribute),
                    "outcome_class": outcome_class,
                    "metric": gap[0].metric,
                    "accuracy_metric": accuracy[0].metric,
                    "points": _build_points(gap, accuracy),
                }
            )
    return frontiers


def _select_common_metric(
    rows: Sequence[Row], metrics: Sequence[str], models: Collection[str | None]
) -> list[Row]:
    """Return the rows of the first metric that every model has."""
    by_metric = ([row for row in rows if row.metric == name] for name in metrics)
    return next(
        (selected for selected in by_metric if {row.model for row in selected} == {*models}), []
    )


def _build_points(gaps: Sequence[Row], accuracies: Sequence[Row]) -> list[FrontierPoint]:
    sign = -1 if get_metric(accuracies[0].metric).higher_is_worse else 1
    widest = [
        _find_widest_gap([gap for gap in gaps if gap.model == row.model]) for row in accuracies
    ]
    merits = {
        row.model or "": (
            round(sign * (row.estimate or 0), 12),
            round(-_compute_magnitude(gap), 12),
        )
        for row, gap in zip(accuracies, widest, strict=True)
    }
    return [
        {
            "model": model,
            "accuracy": row.estimate or 0,
            "group": list(gap.group or ()),
            "gap": gap.estimate or 0,
            "beaten_by": [
                rival
                for rival, other in merits.items()
                if other != merit and other[0] >= merit[0] and other[1] >= merit[1]
            ],
        }
        for (model, merit), row, gap in zip(merits.items(), accuracies, widest, strict=True)
    ]


def _find_widest_gap(gaps: Sequence[Row]) -> Row:
    """Return the gap furthest from parity or, if none is significant, the most precise. Noise in
    a tiny group must not stand for the model."""

    def rank_gap(row: Row) -> tuple[float, float]:
        low, high, parity = (
            row.simultaneous_low,
            row.simultaneous_high,
            get_metric(row.metric).parity_value,
        )
        if low is None or high is None or row.group == row.reference:
            return -1.0, 0.0
        return max(low - parity, parity - high, 0.0), row.n

    return max(gaps, key=rank_gap)


def _compute_magnitude(gap: Row) -> float:
    return abs((gap.estimate or 0) - get_metric(gap.metric).parity_value)

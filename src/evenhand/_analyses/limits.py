"""The limits of a gate or a remedy, from what the user wrote."""

import math
from collections.abc import Collection, Mapping, Sequence

from evenhand._errors import InputError
from evenhand._metrics import METRICS, Metric, expand_aliases, get_metric
from evenhand._metrics.catalog import IMPACT_RATIO
from evenhand._metrics.fitted import FittedMetric

LimitsArgument = Mapping[str, float] | Sequence[str] | str | None

_OFTEN_OVER_ONE = "standardised_difference", "adjusted_odds_ratio_change"


def parse_limits(
    gate: LimitsArgument,
    available: Collection[str],
    allows_changes: bool = False,
    argument: str = "gate",
) -> dict[str, float]:
    """Return the limit of each metric in `gate`. Of two limits on one metric, the stricter holds.

    `available` names the metrics that the analysis has, and `argument` the keyword for errors. With
    `allows_changes`, a gap's change from the baseline can be limited too.

    >>> parse_limits("equalized_odds=0.1", ["tpr_gap", "fpr_gap"])
    {'tpr_gap': 0.1, 'fpr_gap': 0.1}
    """
    usable = [name for name in available if METRICS[name].form != "value"]
    usable += [f"{name}_change" for name in usable if allows_changes and _has_change(METRICS[name])]
    limits: dict[str, float] = {}
    for name, value in list_limit_entries(gate):
        base = name.removesuffix("_change")
        if base != name and not allows_changes:
            raise InputError(f"The gate's {name!r} needs by and baseline. Add them.")
        for metric in (alias + name[len(base) :] for alias in expand_aliases([base])):
            if metric not in usable:
                raise InputError(
                    f"The {argument} cannot limit {name!r} in this analysis. "
                    f"Choose from: {', '.join(usable)}."
                )
            limit = _parse_limit(metric, value, _is_share(metric, available), argument)
            stricter = max if get_metric(metric).is_ratio else min
            limits[metric] = stricter(limit, limits.get(metric, limit))
    return limits


def list_limit_entries(gate: LimitsArgument) -> list[tuple[str, object]]:
    if gate is None:
        return []
    if isinstance(gate, Mapping):
        return list(gate.items())
    texts = gate if isinstance(gate, list | tuple) else [gate]
    return [(name.strip(), limit) for name, _, limit in (str(t).partition("=") for t in texts)]


def _is_share(metric: str, available: Collection[str]) -> bool:
    """Only an outcome that is a quantity has gaps in per cent."""
    unit = get_metric(metric).unit
    if unit == "outcome":
        return not any(name.endswith("_percent") for name in available)
    return unit in ("share", "index") and metric not in _OFTEN_OVER_ONE


def _has_change(metric: Metric) -> bool:
    if isinstance(metric, FittedMetric):
        return metric.is_residualized
    return metric.family != "impact" or metric.name == IMPACT_RATIO


def _parse_limit(metric: str, value: object, is_share: bool, argument: str) -> float:
    try:
        limit = float(str(value))
    except (TypeError, ValueError):
        limit = math.nan
    if get_metric(metric).is_ratio and not 0 < limit < 1:
        raise InputError(
            f"The {argument}'s limit for {metric} is {value!r}. Give the least ratio allowed, "
            f"between 0 and 1, as in {metric}=0.8."
        )
    if not 0 < limit < math.inf:
        raise InputError(
            f"The {argument}'s limit for {metric} is {value!r}. Give the largest size allowed, "
            f"above 0, as in {metric}=0.05."
        )
    if is_share and limit >= 1:
        raise InputError(
            f"The {argument}'s limit for {metric} is {value!r}, which nothing could fail. Give a "
            f"share under 1: five points is {metric}=0.05."
        )
    return limit


def round_rows_up(row_count: int) -> int:
    """Round up to two significant digits."""
    step: int = 10 ** max(len(str(row_count)) - 2, 0)
    return -(-row_count // step) * step

"""Confidence intervals, and the tests that invert them.

Every interval is an `IntervalEstimate`, a vector whose subclass defines the half-width at any
normal quantile. Bounds, p-values, differences and ratios follow from that one method. `Inference`
is one entry of such a vector, in the form that a result row needs.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from evenhand._arrays import Bools, Floats, safe_divide
from evenhand._stats import allowances
from evenhand._stats.estimate import Estimate, Index, NotEstimable, Values, scale_rows

Interval = tuple[float, float]
# A string or None for each entry.
Messages = NDArray[np.object_]
UNBOUNDED = -math.inf, math.inf
# The signs of the lower and the upper bound, to broadcast against entries.
BOUND_SIGNS = np.array([[-1.0], [1.0]])
# Beyond this normal quantile a p-value is under 1e-196.
_MAX_Z = 30.0
# Beyond this many estimates, their correlation matrix is too large to be worth forming.
_MAX_CORRELATED_ESTIMATES = 1_000


@dataclass(frozen=True)
class Inference:
    """A value, its `interval` as a function of the level, and the p-value of no difference."""

    value: float
    se: float | None
    interval: Callable[[float], Interval] | None
    p_value: float | None = None


@dataclass(frozen=True, eq=False)
class IntervalEstimate:
    """A vector of estimates with confidence bounds, which are clipped to `limits`.

    Attributes:
        row_count: The number of rows behind each entry.
        reasons: `Messages` that say why entries are not estimable, or None if all are estimable.
        lacks_interval: Whether each entry has a value but no interval.
    """

    estimate: Estimate
    limits: Interval = UNBOUNDED
    row_count: Values = math.inf
    is_clustered: bool = False
    reasons: Any = None
    lacks_interval: Bools | bool = False

    def compute_half_width(self, z: Floats) -> Floats:
        """Return the distance to the bound at normal quantile `z`: the lower bound if z < 0."""
        raise NotImplementedError

    def compute_bounds(self, level: float) -> Floats:
        """Return the lower and upper bounds at the confidence `level`, in shape (2, entries)."""
        half_width = self.compute_half_width(compute_critical_value(level) * BOUND_SIGNS)
        return np.asarray((self.estimate.value + BOUND_SIGNS * half_width).clip(*self.limits))

    def compute_p_values(self, null: float = 0.0) -> Floats:
        """Return one minus the level at which each interval just contains `null`."""
        sign = np.where(self.estimate.value < null, 1.0, -1.0)
        distance = np.abs(self.estimate.value - null)
        start = safe_divide(distance, self.estimate.se).clip(0.01, _MAX_Z / 2)
        z = _invert_half_width(lambda z: self.compute_half_width(sign * z), distance, start)
        return compute_two_sided_p(z)

    def exclude_where(self, condition: Bools | bool, reason: str | Messages | None) -> Self:
        """Return a copy that is not estimable where `condition` holds. Earlier reasons are kept."""
        reasons = np.where(condition & ~self.is_missing, np.asarray(reason), self.reasons)
        return replace(self, reasons=reasons)

    @cached_property
    def is_missing(self) -> Bools:
        """Whether each entry is not estimable. It has no dimension if `reasons` is None."""
        return np.asarray(np.not_equal(self.reasons, np.array(None)))

    def merge_reasons(self, other: IntervalEstimate) -> Messages:
        """Return each entry's reason, or else that of `other`."""
        return np.asarray(np.where(self.is_missing, self.reasons, other.reasons))

    def transform(
        self, function: Callable[[Floats], Floats], derivative: Callable[[Floats], Values]
    ) -> TransformedInterval:
        """Return a monotone `function` of the estimate, by applying it to the bounds."""
        value = np.clip(self.estimate.value, *self.limits)
        slope = derivative(value)
        return TransformedInterval(
            self.estimate.transform(function(value), slope),
            UNBOUNDED,
            *(self.row_count, self.is_clustered, self.reasons, self.lacks_interval),
            source=self,
            function=function,
            direction=np.where(slope < 0, -1.0, 1.0),
        )

    def to_inferences(self, null: float | None = 0.0) -> list[Inference | NotEstimable]:
        """Return each entry separately, with a test of the value `null` unless that is None."""
        # Not `functools.cache`, which a Dask worker could not send back.
        cache: dict[float, list[list[float]]] = {}

        def get_interval(index: int, level: float) -> Interval:
            if level not in cache:
                cache[level] = self.compute_bounds(level).T.tolist()
            low, high = cache[level][index]
            return low, high

        p_values = None if null is None else self.compute_p_values(null)
        values = np.clip(self.estimate.value, *self.limits)
        columns = map(
            np.asarray, (values, self.estimate.se, p_values, self.reasons, self.lacks_interval)
        )
        entries = zip(*(np.broadcast_to(c, len(values)).tolist() for c in columns), strict=True)
        return [
            NotEstimable(reason)
            if reason
            else Inference(value, None, None)
            if lacks_interval
            else Inference(value, se, partial(get_interval, index), p_value)
            for index, (value, se, p_value, reason, lacks_interval) in enumerate(entries)
        ]

    def __getitem__(self, index: Index) -> Self:
        selected = {}
        for attribute in fields(self):
            value = getattr(self, attribute.name)
            if getattr(value, "ndim", isinstance(value, Estimate | IntervalEstimate)):
                selected[attribute.name] = value[index]
        return replace(self, **selected)

    def __sub__(self, other: IntervalEstimate) -> IntervalEstimate:
        # A correlation narrows the interval, and in a few rows it may be high by chance.
        pooling_weight = compute_pooling_weight(np.minimum(self.row_count, other.row_count))
        discount = np.minimum(allowances.CORRELATION_DOUBT * pooling_weight, 1)
        correlation, covariance = self.compute_correlation(other, discount)
        common = self._subtract_fields(other, covariance)
        return _DifferenceInterval(*common, first=self, second=other, term_correlation=correlation)

    def compute_correlation(
        self, other: IntervalEstimate, discount: Values = 0.0
    ) -> tuple[Floats, Floats]:
        """Return the correlation less a `discount` of any positive part, and the covariance cut.

        Two clusters give 1 or -1 whatever the truth, so their discount is 1.
        """
        a, b = self.estimate, other.estimate
        correlation = safe_divide(a.compute_covariance(b), a.se * b.se).clip(-1, 1)
        discounted = np.where(np.minimum(a.df, b.df) > 1, discount, 1.0) * correlation.clip(0)
        return correlation - discounted, discounted * a.se * b.se

    def _subtract_fields(
        self, other: IntervalEstimate, discounted_covariance: Floats
    ) -> tuple[Estimate, Interval, Floats, bool, Messages]:
        """Return the first five attributes of `self - other`."""
        return (
            (self.estimate - other.estimate).add_variance(2 * discounted_covariance),
            subtract_limits(self.limits, other.limits),
            np.minimum(self.row_count, other.row_count),
            self.is_clustered or other.is_clustered,
            self.merge_reasons(other),
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class StudentInterval(IntervalEstimate):
    """The t interval, widened for error that influence values do not measure.

    `extra_se` is the standard deviation of such an error, and `lower_margin` and `upper_margin`
    move the bounds out. With `skew`, the bound that would fail too often moves out by the leading
    Edgeworth term of a studentised mean (Johnson, 1978, "Modified t tests and confidence intervals
    for asymmetrical populations").
    """

    skew: Values = 0.0
    extra_se: Values = 0.0
    lower_margin: Values = 0.0
    upper_margin: Values = 0.0

    def compute_half_width(self, z: Floats) -> Floats:
        t = compute_t_quantile(z, self.estimate.df) + np.maximum(self.skew * z, 0) * np.abs(z) / 3
        margin = np.where(z < 0, self.lower_margin, self.upper_margin)
        return np.asarray(t * np.hypot(self.estimate.se, self.extra_se) + margin)

    def compute_p_values(self, null: float = 0.0) -> Floats:
        from scipy.special import stdtr

        if np.any(self.skew):
            return super().compute_p_values(null)
        value, se = self.estimate.value, np.hypot(self.estimate.se, self.extra_se)
        distance = np.maximum(
            value - self.lower_margin - null, null - value - self.upper_margin
        ).clip(0)
        p_values = 2 * stdtr(self.estimate.df, -safe_divide(distance, se))
        return np.asarray(np.where(se > 0, p_values, distance == 0))

    def __sub__(self, other: IntervalEstimate) -> IntervalEstimate:
        if not isinstance(other, StudentInterval):
            return super().__sub__(other)
        a, b = self.estimate.variance, other.estimate.variance
        return StudentInterval(
            *self._subtract_fields(other, self.compute_correlation(other)[1]),
            self.lacks_interval | other.lacks_interval,
            skew=self.skew * safe_divide(a, a + b) ** 1.5
            - other.skew * safe_divide(b, a + b) ** 1.5,
            extra_se=np.hypot(self.extra_se, other.extra_se),
            lower_margin=self.lower_margin + other.upper_margin,
            upper_margin=self.upper_margin + other.lower_margin,
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class ScoreInterval(IntervalEstimate):
    """The interval of Wilson (1927), "Probable inference, the law of succession, and statistical
    inference", for a proportion of so many independent `trials`.

    Where their number has fewer degrees of freedom than the `full_df` of a simple random sample, it
    shrinks as in Korn and Graubard (1998), "Confidence intervals for proportions with small
    expected number of positive counts estimated from survey data".
    """

    trials: Floats
    full_df: Values = 0.0

    def compute_half_width(self, z: Floats) -> Floats:
        df, trials = self.estimate.df, self.trials
        if self._has_reduced_df:
            nonzero_z = np.maximum(np.abs(z), 0.01)
            full_t = compute_t_quantile(nonzero_z, np.maximum(self.full_df, df))
            trials = trials * np.maximum(full_t / compute_t_quantile(nonzero_z, df), 1e-6) ** 2
        proportion = np.where(z < 0, self._proportion, 1 - self._proportion)
        return np.asarray(proportion - _compute_wilson_lower_bound(proportion, trials, np.abs(z)))

    @cached_property
    def _proportion(self) -> Floats:
        return np.asarray(np.clip(self.estimate.value, 0, 1))

    @cached_property
    def _has_reduced_df(self) -> bool:
        return bool(np.any(self.estimate.df < self.full_df * (1 - 1e-9)))


def _compute_wilson_lower_bound(p: Floats, trials: Floats, z: Floats) -> Floats:
    """Return Wilson's bound, lowered where its exact error rate is over twice the nominal one.

    Without that, one success in a one-row group would be significant at any level.
    """
    from scipy.special import betainc, betaincinv

    successes, alpha = p * trials, compute_two_sided_p(z)
    root = np.sqrt(successes * (1 - p) + z * z / 4)
    bound = safe_divide(successes * p, successes + z * z / 2 + z * root)
    a, b = successes + (successes <= 0), trials - successes + 1
    if (is_liberal := (successes > 0) & (betainc(a, b, bound) > alpha)).any():
        alpha = np.broadcast_to(alpha, is_liberal.shape)
        exact = betaincinv(a[is_liberal], b[is_liberal], alpha[is_liberal])
        bound[is_liberal] = np.fmin(exact, bound[is_liberal])
    return np.asarray(bound)


@dataclass(frozen=True, eq=False, kw_only=True)
class _DifferenceInterval(IntervalEstimate):
    """An interval recovered from the bounds of the two terms (Zou and Donner, 2008, "Construction
    of confidence limits about effect measures: a general approach").

    At the bound of the difference, each term has moved only a fraction of the way to its own bound,
    so its variance is taken there. Taking it at the term's bound undercovers in the far tails that
    simultaneous intervals use.
    """

    first: IntervalEstimate
    second: IntervalEstimate
    term_correlation: Floats

    def compute_half_width(self, z: Floats) -> Floats:
        a, b = self._compute_term_widths(z, *(np.where(z < 0, *f) for f in self._fractions))
        half_width = np.sqrt(np.maximum(a * a + b * b - 2 * self.term_correlation * a * b, 0))
        if not self.is_clustered:
            return np.asarray(half_width)
        # A proportion's bounds stop at 0 and 1, so with few clusters the two widths can cancel.
        floor = compute_t_quantile(z, self.estimate.df) * self.estimate.se
        return np.asarray(np.maximum(half_width, floor * (self.term_correlation != 0)))

    def _compute_term_widths(self, z: Floats, a: Values, b: Values) -> tuple[Floats, Floats]:
        """Return the terms' half-widths at `z`, extrapolated from the fractions `a` and `b`."""
        return self.first.compute_half_width(z * a) / a, self.second.compute_half_width(-z * b) / b

    @cached_property
    def _fractions(self) -> Floats:
        """Each term's fraction of the way, in shape (2 terms, 2 bounds, entries)."""
        widths = np.array(self._compute_term_widths(2 * BOUND_SIGNS, 1.0, 1.0))
        return np.asarray(np.maximum(safe_divide(widths, np.hypot(*widths)), 0.05))


@dataclass(frozen=True, eq=False, kw_only=True)
class _RatioInterval(IntervalEstimate):
    numerator: IntervalEstimate
    denominator: IntervalEstimate

    def compute_half_width(self, z: Floats) -> Floats:
        a, b = self.numerator.estimate.value, self.denominator.estimate.value
        a_bound = a + np.sign(z) * self.numerator.compute_half_width(z)
        b_bound = b - np.sign(z) * self.denominator.compute_half_width(-z)
        correlation = self.numerator.compute_correlation(self.denominator)[0]
        low = compute_ratio_lower_bound(a, a_bound, b, b_bound, correlation)
        high = 1 / compute_ratio_lower_bound(b, b_bound, a, a_bound, correlation).clip(1e-100)
        return np.asarray(np.abs(np.where(z < 0, low, high) - self.estimate.value))


def divide_proportions(a: IntervalEstimate, b: IntervalEstimate) -> IntervalEstimate:
    """Return `a / b`, with bounds recovered from those of the two proportions."""
    common = np.minimum(a.row_count, b.row_count), a.is_clustered, a.merge_reasons(b)
    ratio = _RatioInterval(
        a.estimate / b.estimate, (0.0, np.inf), *common, numerator=a, denominator=b
    )
    return ratio.exclude_where(b.estimate.value <= 0, "the reference group has a rate of 0")


def compute_ratio_lower_bound(
    a: Floats, a_low: Floats, b: Floats, b_high: Floats, correlation: Floats
) -> Floats:
    """Return the lower bound of `a / b`: the ratio r at which `a - r * b` could be 0.

    Donner and Zou (2012), "Closed-form confidence intervals for functions of the normal mean and
    standard deviation".
    """
    a_width, b_width = a - a_low, b_high - b
    quadratic, constant = b**2 - b_width**2, a**2 - a_width**2
    linear = a * b - correlation * a_width * b_width
    root = np.sqrt((linear**2 - quadratic * constant).clip(0))
    return np.asarray(safe_divide(constant, (linear + root).clip(0)))


@dataclass(frozen=True, eq=False, kw_only=True)
class TransformedInterval(IntervalEstimate):
    """A `function` of `source`, which increases where `direction` is 1 and decreases at -1."""

    source: IntervalEstimate
    function: Callable[[Floats], Floats]
    direction: Floats

    @staticmethod
    def from_negation(source: IntervalEstimate) -> TransformedInterval:
        """Return minus `source`."""
        return source.transform(np.negative, lambda _: -1.0)

    def compute_half_width(self, z: Floats) -> Floats:
        source, z = self.source, z * self.direction
        # Far out in a test's search, the function may overflow; infinity is then right.
        with np.errstate(over="ignore"):
            bound = source.estimate.value + np.sign(z) * source.compute_half_width(z)
            bound = self.function(bound.clip(*source.limits))
        return np.asarray(np.minimum(np.abs(bound - self.estimate.value), 1e150))


def convert_log_to_percent(gap: IntervalEstimate, base: float = np.e) -> IntervalEstimate:
    """Return a `gap` in logarithms to this `base` as a gap in per cent."""
    scale = np.log(base)

    def to_percent(logs: Floats) -> Floats:
        # An entry that is not estimable may hold any number.
        return np.asarray(100 * np.expm1(np.minimum(scale * logs, 100)))

    return gap.transform(to_percent, lambda logs: scale * (100 + to_percent(logs)))


def compute_wald_inference(
    estimate: Estimate,
    *,
    limits: Interval = UNBOUNDED,
    margin: Interval = (0.0, 0.0),
    null: float | None = 0.0,
) -> Inference:
    """Return the `StudentInterval` and test of a scalar `estimate`, with these two `margin`s."""
    interval = StudentInterval(
        estimate[None], limits, lower_margin=margin[0], upper_margin=margin[1]
    )
    [inference] = interval.to_inferences(null)
    assert isinstance(inference, Inference)
    return inference


def compute_heterogeneity_p_value(values: IntervalEstimate) -> float:
    """Test that all entries have one true value, by the Q of Cochran (1954), "The combination of
    estimates from different experiments".

    Each estimate's distance from the common value is the normal quantile at which its interval
    contains that value. So a small stratum's noisy variance, or a rate of 0, cannot inflate Q.
    """
    from scipy.special import chdtrc, fdtrc, ndtri

    value = values.estimate.value
    weights = safe_divide(1.0, np.square(np.diff(values.compute_bounds(0.95), axis=0)[0] / 3.92))
    centre = float(safe_divide(weights @ value, weights.sum()))
    z = -ndtri(values.compute_p_values(centre).clip(1e-300) / 2)
    weights = np.where(z > 0.01, np.square(safe_divide(z, value - centre)), weights)
    if not weights.any():
        return 1.0
    statistic = float(weights @ np.square(value - weights @ value / weights.sum()))
    if (correlations := _compute_correlation_matrix(values)) is None:
        return float(chdtrc(len(value) - 1, statistic))
    # Q's first two moments, as in Box (1954), "Some theorems on quadratic forms applied in the
    # study of analysis of variance problems". No matrix is inverted, so few clusters do no harm.
    axis = np.sqrt(weights / weights.sum())
    image = correlations @ axis
    mean = len(value) - axis @ image
    half_variance = np.square(correlations).sum() - 2 * image @ image + (axis @ image) ** 2
    if min(mean, half_variance) <= 1e-12:
        return 1.0
    df = mean**2 / half_variance
    return float(fdtrc(df, df * min(np.median(values.estimate.df), 1e9), statistic / mean))


def _compute_correlation_matrix(values: IntervalEstimate) -> Floats | None:
    """Return None if the entries share no unit. Correlations from few units are discounted."""
    estimate = values.estimate
    if not values.is_clustered or len(estimate.value) > _MAX_CORRELATED_ESTIMATES:
        return None
    discount = allowances.CORRELATION_DOUBT * compute_pooling_weight(estimate.df + 1)
    scaled = scale_rows(
        estimate.influence, safe_divide(np.sqrt((1 - discount).clip(0)), estimate.se)
    )
    products = scaled @ scaled.T
    products = products if isinstance(products, np.ndarray) else products.toarray()
    np.fill_diagonal(products, 0.0)
    return products + np.eye(len(products)) if products.any() else None


def subtract_limits(first: Interval, second: Interval) -> Interval:
    """Return the range of a value within `first` minus a value within `second`."""
    return first[0] - second[1], first[1] - second[0]


def compute_pooling_weight(row_count: Values) -> Floats:
    """Return the pooled variance's weight: 1 at no rows, and 0 from `SMALL_GROUP_SIZE` rows."""
    return np.asarray(np.maximum(1 - row_count / allowances.SMALL_GROUP_SIZE, 0) ** 2)


def compute_critical_value(level: float, df: float = math.inf) -> float:
    """Return the two-sided quantile of Student's t, or by default of the normal distribution.

    >>> round(compute_critical_value(0.95), 2), round(compute_critical_value(0.95, df=4), 2)
    (1.96, 2.78)
    """
    from scipy.special import stdtrit

    return -float(stdtrit(df, (1 - level) / 2))


def compute_two_sided_p(z: Values) -> Floats:
    """Return the probability that a standard normal variable exceeds `z` in absolute value."""
    from scipy.special import ndtr

    return np.asarray(2 * ndtr(-np.abs(z)))


def compute_t_quantile(z: Values, df: Values) -> Floats:
    """Return the positive quantile of Student's t with the tail area of the normal quantile `z`."""
    from scipy.special import stdtrit

    return np.asarray(np.abs(stdtrit(df, compute_two_sided_p(z) / 2)).clip(max=1e100))


def compute_simultaneous_level(level: float, comparisons: int) -> float:
    """Return the level of each of `comparisons` intervals that together hold at `level`.

    This is valid for normal estimates with any correlation (Šidák, 1967, "Rectangular confidence
    regions for the means of multivariate normal distributions").
    """
    return float(level ** (1 / comparisons))


def adjust_p_value(p_value: float, comparisons: int) -> float:
    """Return Šidák's adjusted p-value, which agrees with the simultaneous interval."""
    return 1.0 if p_value >= 1 else -math.expm1(comparisons * math.log1p(-p_value))


def _invert_half_width(
    compute_half_width: Callable[[Floats], Floats], distance: Floats, start: Floats
) -> Floats:
    """Return the z in [0, `_MAX_Z`] at which an increasing half-width equals `distance`.

    This is the secant method from z = 0 and `start`, with bisection when it leaves the bracket.
    """
    low, high = np.zeros_like(distance), np.full_like(distance, _MAX_Z)
    last_z, last_residual, z = low, -distance, start * (distance > 0)
    for _ in range(60):
        is_active = np.abs(z - last_z) >= 1e-6
        if not is_active.any():
            break
        residual = compute_half_width(z) - distance
        low, high = np.where(residual < 0, z, low), np.where(residual < 0, high, z)
        slope = safe_divide(residual - last_residual, z - last_z)
        secant = np.where(slope > 0, np.minimum(z - safe_divide(residual, slope), _MAX_Z), _MAX_Z)
        next_z = np.where((low <= secant) & (secant <= high), secant, (low + high) / 2)
        last_z, last_residual, z = z, residual, np.where(is_active, next_z, z)
    return z

"""A 2×2 table in each of many strata: exact tests, pooled rates and tests of homogeneity."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from evenhand._arrays import Bools, Floats, Ints, safe_divide

_MAX_BATCH_ENTRIES = 2**19
# Cochran's rule for the expected counts at which a statistic is close to chi-squared.
_MIN_EXPECTED_COUNT = 5
# Pseudo-observations at the overall rate that join each stratum. This trades bias against power.
_PRIOR_TRIALS = 50


class ContingencyTables(NamedTuple):
    """The successes and trials of a group and of another, each in shape (strata,)."""

    successes: Floats
    trials: Floats
    other_successes: Floats
    other_trials: Floats

    def take(self, strata: Bools) -> ContingencyTables:
        return ContingencyTables(*(column[strata] for column in self))

    @property
    def total_trials(self) -> Floats:
        return self.trials + self.other_trials

    @property
    def total_successes(self) -> Floats:
        return self.successes + self.other_successes

    @property
    def rates(self) -> Floats:
        """Each group's rate, in shape (2, strata)."""
        return np.array([self.successes / self.trials, self.other_successes / self.other_trials])

    @property
    def weights(self) -> Floats:
        """The weights of Mantel and Haenszel (1959), "Statistical aspects of the analysis of data
        from retrospective studies of disease"."""
        return np.asarray(safe_divide(self.trials * self.other_trials, self.total_trials))

    @property
    def shortfall(self) -> Floats:
        """The group's expected successes at the rate of both groups together, less its actual."""
        determinant = self.trials * self.other_successes - self.other_trials * self.successes
        return np.asarray(safe_divide(determinant, self.total_trials))

    @property
    def variance(self) -> Floats:
        """The hypergeometric variance: that of `shortfall` if success is independent of group."""
        n, successes = self.total_trials, self.total_successes
        return np.asarray(safe_divide(self.weights * (successes * (n - successes)), n * (n - 1)))

    def compute_pooled_rates(self) -> Floats:
        """Return each group's rate under `weights`. Their quotient is the pooled ratio."""
        return np.asarray((self.rates * self.weights).sum(axis=1) / self.weights.sum())

    def compute_log_ratio_variance(self) -> float:
        """Return the variance of the pooled ratio's logarithm, by Greenland and Robins (1985),
        "Estimation of a common effect parameter from sparse follow-up data"."""
        terms = self.weights * self.total_successes - self.successes * self.other_successes
        scale = self.compute_pooled_rates().prod() * self.weights.sum() ** 2
        return float(safe_divide(max((terms / self.total_trials).sum(), 0.0), scale))

    def compute_fisher_p_values(self) -> Floats:
        """Return, for each stratum, the probability of all tables that are no likelier than its.

        >>> tables = ContingencyTables(*np.array([[3.0], [4], [1], [4]]))
        >>> tables.compute_fisher_p_values().round(4).tolist()
        [0.4857]
        """
        p_values = np.zeros(len(self.successes))
        # By Hoeffding's bound, tables further out have a probability that rounds to 0.
        half_width = 20 * np.sqrt(np.minimum(self.trials, self.total_successes)) + 1
        odds_ratio, centre = np.ones(len(p_values)), self.successes + self.shortfall
        for strata, support, pmf in self._iterate_distributions(odds_ratio, centre, half_width):
            observed = (pmf * (support == self.successes[strata, None])).sum(axis=1, keepdims=True)
            p_values[strata] = (pmf * (pmf <= observed * (1 + 1e-6))).sum(axis=1)
        return p_values.clip(max=1)

    def compute_breslow_day_p_value(self) -> float | None:
        """Return the p-value of a common odds ratio, or None if the counts are too small.

        Breslow and Day (1980), "Statistical methods in cancer research", volume 1.
        """
        if (tables := self._take_informative()) is None:
            return None
        expected = tables._compute_expected_counts(tables._compute_odds_ratio())
        if expected.min() < _MIN_EXPECTED_COUNT:
            return None
        statistic = ((tables.successes - expected[0]) ** 2 * (1 / expected).sum(axis=0)).sum()
        df = len(tables.successes) - 1
        return _compute_chi_squared_tail(statistic - df, 2 * df, df)

    def compute_homogeneity_p_value(self) -> float | None:
        """Return the p-value of a common odds ratio or a common rate ratio, whichever is larger.

        Where rates vary the two cannot both be constant, so only the rejection of both counts.
        """
        if (tables := self._take_informative()) is None:
            return None
        p_values = tables._test_common_odds_ratio(), self._test_common_rate_ratio()
        return max((p_value for p_value in p_values if p_value is not None), default=None)

    def _test_common_rate_ratio(self) -> float | None:
        """Sum an unbiased estimate of each stratum's (rate - ratio * other rate) squared.

        That is a degenerate U-statistic, whose variance has a closed form at any size.
        """
        tables = self.take((self.trials > 1) & (self.other_trials > 1))
        n, successes = tables.total_trials, tables.total_successes
        failures = n - successes
        if (
            np.minimum(successes, failures) > 1
        ).sum() < 2 or not tables.compute_pooled_rates().all():
            return None
        ratio, rates = np.divide(*tables.compute_pooled_rates()), tables.rates
        scales, trials = np.array([[ratio], [1]]), np.array([tables.trials, tables.other_trials])
        exposure = (scales * trials).sum(axis=0)

        def compute_variances(other_rate: Floats) -> Floats:
            """Return the variances of the two terms of the gap, in shape (2, strata)."""
            complement = (1 - scales * other_rate).clip(1 / n)
            return np.asarray(scales[::-1] * ratio * other_rate * complement / trials)

        # Weights from a small stratum's observed rate would follow its errors, so it is shrunk.
        prior_successes = _PRIOR_TRIALS * successes.sum() / exposure.sum()
        shrunk = (successes + prior_successes) / (exposure + _PRIOR_TRIALS)
        weights, gap = 1 / compute_variances(shrunk).sum(axis=0), rates[0] - ratio * rates[1]
        noise = (scales[::-1] ** 2 * rates * (1 - rates) / (trials - 1)).sum(axis=0)
        fitted = (weights * shrunk * gap).sum() ** 2 / (weights * shrunk**2).sum()
        terms = compute_variances(successes / exposure) * weights
        variance = 2 * (terms**2 * trials / (trials - 1)).sum(axis=0) + 4 * terms.prod(axis=0)
        # A product of four proportions of one sample is unbiased if no trial is drawn twice.
        variance *= safe_divide((successes - 1) * (failures - 1), successes * failures)
        variance *= n**3 / ((n - 1) * (n - 2) * (n - 3))
        if (df := variance.sum() ** 2 / (variance**2).sum() - 1) <= 0:
            return None
        excess = (weights * (gap**2 - noise)).sum() - fitted + terms.sum(axis=0).mean()
        df = max(df, 1)
        return _compute_chi_squared_tail(excess, variance.sum() * df / (df + 1), df)

    def _test_common_odds_ratio(self) -> float | None:
        """Use Breslow and Day's statistic, with each stratum's exact moments given its margins.

        Its mean and variance then hold however small the strata are. The part that follows from
        estimating the common ratio is removed, as in Osius and Rojek (1992), "Normal
        goodness-of-fit tests for multinomial models with large degrees of freedom".
        """
        ratio = self._compute_odds_ratio()
        expected, moments = self._compute_expected_counts(ratio), np.zeros((4, len(ratio)))
        half_width = 8 * np.sqrt(expected.min(axis=0) + 1)
        for strata, support, pmf in self._iterate_distributions(ratio, expected[0], half_width):
            moments[0, strata] = (pmf * support).sum(axis=1)
            residual = support - moments[0, strata, None]
            terms = pmf * residual
            for index in (1, 2, 3):
                moments[index, strata] = (terms := terms * residual).sum(axis=1)
        mean, second, third, fourth = moments
        residual, skew, df = self.successes - mean, (third / second).sum(), len(ratio) - 1
        correction = residual.sum() * (residual.sum() + skew) / second.sum()
        statistic = (residual**2 / second).sum() - correction
        variance = ((fourth / second**2 - 1).sum() - skew**2 / second.sum()) * df / (df + 1)
        if variance < 1:  # As with matched pairs, which cannot show heterogeneity.
            return None
        return _compute_chi_squared_tail(statistic - df, variance, 2 * df**2 / variance)

    def _take_informative(self) -> ContingencyTables | None:
        """Return the strata whose margins do not fix the table, if there are several and their
        pooled odds ratio is positive and finite."""
        tables = self.take(self.variance > 0)
        return tables if len(tables.successes) > 1 and tables._compute_odds_ratio()[0] > 0 else None

    def _compute_odds_ratio(self) -> Floats:
        """Return the pooled odds ratio, or 0 if it has no finite value, in shape (strata,)."""
        numerator = self.successes * (self.other_trials - self.other_successes) / self.total_trials
        denominator = self.other_successes * (self.trials - self.successes) / self.total_trials
        return np.full(len(numerator), safe_divide(numerator.sum(), denominator.sum()))

    def _compute_expected_counts(self, odds_ratio: Floats) -> Floats:
        """Return the counts with these margins and `odds_ratio`, in shape (4, strata).

        The group's successes come first.
        """
        trials, successes = self.trials, self.total_successes
        linear = self.total_trials + (odds_ratio - 1) * (trials + successes)
        constant = odds_ratio * trials * successes
        x = 2 * constant / (linear + np.sqrt(linear**2 - 4 * (odds_ratio - 1) * constant))
        return np.array([x, trials - x, successes - x, self.other_trials - successes + x])

    def _iterate_distributions(
        self, odds_ratio: Floats, centre: Floats, half_width: Floats
    ) -> Iterator[tuple[Ints, Floats, Floats]]:
        """Yield Fisher's noncentral hypergeometric distribution of `successes`, in batches.

        A batch has strata of similar support: their indices, the values within `half_width` of
        `centre`, and the probabilities of those, both in shape (strata, values).
        """
        total = self.total_successes
        low = np.maximum(np.floor(centre - half_width), (total - self.other_trials).clip(0))
        high = np.minimum(np.ceil(centre + half_width), np.minimum(total, self.trials))
        buckets = np.ceil(2 * np.log2(high - low + 1))
        for bucket in np.unique(buckets):
            members = np.flatnonzero(buckets == bucket)
            width = int((high - low)[members].max()) + 1
            batch_count = min(len(members) * width // _MAX_BATCH_ENTRIES + 1, len(members))
            for strata in np.array_split(members, batch_count):
                support = low[strata, None] + np.arange(width)
                others = total[strata, None] - support
                # Successive probabilities have the ratio a / b.
                a = (
                    odds_ratio[strata, None]
                    * (self.trials[strata, None] - support + 1)
                    * (others + 1)
                )
                b = support * (self.other_trials[strata, None] - others)
                is_possible = support <= high[strata, None]
                logs = np.log(np.where(is_possible & (b > 0), safe_divide(a, b), 1)).cumsum(axis=1)
                pmf = np.exp(logs - logs.max(axis=1, keepdims=True)) * is_possible
                yield strata, support, pmf / pmf.sum(axis=1, keepdims=True)


def _compute_chi_squared_tail(excess: float, variance: float, df: float) -> float:
    """Return the tail beyond `excess` over the mean, for a chi-squared scaled to `variance`."""
    from scipy.special import chdtrc

    return float(chdtrc(df, max(df + excess * np.sqrt(2 * df / variance), 0)))

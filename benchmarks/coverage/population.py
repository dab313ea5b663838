"""The true value of any row, from its definition, on one very large draw of a generator."""

from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import polars as pl
from scipy.special import logit
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

from evenhand._results.document import Row
from evenhand.simulate._settings import compute_true_values

MODELS, STAGES, BASELINE = ("first", "second"), ("screened", "offered"), ("0",)
# Each is a function of the outcome, the score and the decision.
_GROUP_METRICS = {
    "rate": lambda y, score, selected: y.mean(),
    "selection_rate": lambda y, score, selected: selected.mean(),
    "mean_score": lambda y, score, selected: score.mean(),
    "tpr": lambda y, score, selected: selected[y].mean(),
    "fnr": lambda y, score, selected: 1 - selected[y].mean(),
    "fpr": lambda y, score, selected: selected[~y].mean(),
    "ppv": lambda y, score, selected: y[selected].mean(),
    "npv": lambda y, score, selected: 1 - y[~selected].mean(),
    "accuracy": lambda y, score, selected: (y == selected).mean(),
    "calibration": lambda y, score, selected: (score - y).mean(),
    "bias": lambda y, score, selected: (score - y).mean(),
    "mae": lambda y, score, selected: np.abs(score - y).mean(),
    "auc": lambda y, score, selected: roc_auc_score(y, score),
    "calibration_slope": lambda y, score, selected: (
        LogisticRegression(C=1e12, solver="newton-cholesky", tol=1e-8)
        .fit(logit(score)[:, None], y)
        .coef_[0, 0]
    ),
}


def filter_rows(people: pl.DataFrame, row: Row, group: tuple[str, ...] | None) -> pl.DataFrame:
    """Return the `people` of `group` who are in the stratum of `row`, and who reach its stage."""
    conditions = [pl.col(c) == label for c, label in zip(row.attribute, group or (), strict=False)]
    conditions += [pl.col("unit") == row.stratum[0]] if row.stratum else []
    conditions += [pl.col(STAGES[0])] * (row.stage == STAGES[1])
    return people.filter(conditions or True)


@dataclass(frozen=True, eq=False)
class Population:
    """A large sample, with the distribution that it was drawn from.

    Attributes:
        propensities: each person's probability of each group of `labels`, shape (groups, people).
        means: by outcome class, each person's mean outcome in each group, of the same shape.
        is_log: whether the outcome is a logarithm.
    """

    people: pl.DataFrame
    labels: pl.DataFrame
    propensities: np.ndarray
    means: dict[str | None, np.ndarray]
    is_log: bool

    def compute_value(self, row: Row) -> float:
        """Return the true value of a row of `audit` or `pay`."""
        subject = row.metric, row.attribute, row.group, row.reference
        context = {key: getattr(row, key) for key in ("stratum", "model", "outcome_class")}
        return self._compute_value(Row(*subject, **context))

    @cache  # noqa: B019
    def _compute_value(self, row: Row) -> float:
        def compute_value(metric: str, **changes: object) -> float:
            return self._compute_value(replace(row, metric=metric, **changes))

        name, _, form = row.metric.rpartition("_")
        if form == "change":
            return compute_value(name) - compute_value(name, stratum=BASELINE)
        if form == "difference":
            return compute_value(name) - compute_value(name, model=MODELS[0])
        if row.metric.startswith("overall_"):
            return compute_value(row.metric.removeprefix("overall_"))
        if row.metric in _GROUP_METRICS:
            return float(_GROUP_METRICS[row.metric](*self._get_observations(row)))
        if form == "gap" and name in _GROUP_METRICS:
            return compute_value(name) - compute_value(name, group=row.reference)
        if row.metric == "impact_ratio":
            groups = self.labels.select(row.attribute).rows()
            return compute_value("selection_rate") / max(
                compute_value("selection_rate", group=g) for g in groups
            )
        if row.metric == "impact_ratio_change":
            now, before = (
                [
                    compute_value("selection_rate", group=g, stratum=stratum)
                    for g in (row.group, row.reference)
                ]
                for stratum in (row.stratum, BASELINE)
            )
            return now[0] / now[1] - before[0] / before[1]
        if row.metric == "amplification":
            output = "mean_score_gap" if self._is_amount else "selection_rate_gap"
            return compute_value(output) - compute_value("raw_gap")
        if name == "explained_gap" or row.metric == "explained_gap":
            raw, adjusted = (row.metric.replace("explained", part) for part in ("raw", "adjusted"))
            return compute_value(raw) - compute_value(adjusted)
        if form == "percent" and self.is_log:
            return 100 * np.expm1(compute_value(name))
        if name == "regression_gap" or row.metric == "regression_gap":
            return self._compute_regression_gap(row)
        if "pay" in name or "bonus" in name:
            return self._compute_pay_metric(row)
        return self.compute_gaps(row.attribute, row.reference, row.stratum, row.outcome_class)[
            row.metric, " & ".join(row.group or ())
        ]

    @cache  # noqa: B019
    def compute_gaps(self, attribute, reference, stratum, outcome_class, threshold=0.5) -> dict:
        """Return the gaps by metric and group. Groups that are equal in `attribute` are merged."""
        indices = filter_rows(self.people.with_row_index(), Row("", (), stratum=stratum), None)[
            "index"
        ]
        propensities, means = self.propensities[:, indices], self.means[outcome_class][:, indices]
        labels = self.labels.select(attribute).rows()
        groups = sorted(set(labels), key=lambda group: (group != reference, group))
        merging = np.array([[label == group for label in labels] for group in groups], dtype=float)
        propensities, means = (
            merging @ propensities,
            merging @ (propensities * means) / (merging @ propensities),
        )
        names = [" & ".join(group) for group in groups]
        values = compute_true_values(
            propensities, means, names, "", None if self._is_amount else threshold
        )
        for name, propensity, mean in zip(names, propensities, means, strict=True):
            overlap = propensity * propensities[0] / (propensity + propensities[0])
            odds = overlap @ (mean * (1 - means[0])), overlap @ (means[0] * (1 - mean))
            values["adjusted_odds_ratio", name] = odds[0] / odds[1]
        return values

    @property
    def _is_amount(self) -> bool:
        return self.people["outcome"].dtype.is_float()

    def _get_observations(self, row: Row) -> tuple[np.ndarray, ...]:
        people = filter_rows(self.people, row, row.group)
        outcome, score = people["outcome"], people[row.model or MODELS[0]]
        if row.outcome_class:
            outcome, score = outcome == row.outcome_class, score == row.outcome_class
        return outcome.to_numpy(), score.to_numpy(), score.to_numpy() >= 0.5

    def _compute_regression_gap(self, row: Row) -> float:
        """Return the population least-squares slope, the limit even of a misspecified model."""
        labels = set(self.labels.select(row.attribute).rows()) - {row.reference, row.group}
        group = pl.concat_str(row.attribute, separator=" & ")
        indicators = [
            (group == " & ".join(label)).alias(str(label)) for label in (row.group, *labels)
        ]
        design = self.people.select(*indicators, "x", "z", "title", "unit", constant=1.0)
        design = design.to_dummies(["title", "unit"], drop_first=True).to_numpy()
        outcome = self._get_observations(replace(row, group=None))[0]
        in_logs = row.metric.endswith("_percent")
        moments = design.T @ (np.log(outcome) if in_logs else outcome)
        slope = np.linalg.solve(design.T @ design, moments)[0]
        return 100 * np.expm1(slope) if in_logs else slope

    def _compute_pay_metric(self, row: Row) -> float:
        if row.metric == "bonus_share":
            return (filter_rows(self.people, row, row.group)["bonus"] > 0).mean()
        average, column, _ = row.metric.replace("pay", "outcome").split("_")
        group_value, reference_value = (
            filter_rows(self.people, row, item)[column] for item in (row.group, row.reference)
        )
        group_value, reference_value = (
            getattr(item.filter(item > 0), average)() for item in (group_value, reference_value)
        )
        return 100 * (1 - group_value / reference_value)

    def compute_impact(self, row: Row, sample: pl.DataFrame, median: float | None) -> float:
        """Return the true value of a row of `impact`, given the `median` and group sizes."""

        def compute_rate(
            group: tuple[str, ...], stratum: tuple[str, ...] | None = row.stratum
        ) -> float:
            key_row = Row("", row.attribute, group, stratum=stratum, stage=row.stage)
            if median is None:
                return self._compute_pass_rate(key_row)
            scores = self._get_sorted_scores(key_row)
            return 1 - np.searchsorted(scores, median, "right") / len(scores)

        if row.metric.endswith("_rate"):
            return compute_rate(row.group)
        if row.metric == "impact_ratio":
            return compute_rate(row.group) / max(
                map(compute_rate, self.labels.select(row.attribute).rows())
            )
        pair = row.group, row.reference
        if row.metric == "impact_ratio_change":
            now, before = (
                [compute_rate(group, stratum) for group in pair]
                for stratum in (row.stratum, BASELINE)
            )
            return now[0] / now[1] - before[0] / before[1]
        if row.metric == "standardised_difference":
            group_value, reference_value = (
                self._get_sorted_scores(Row("", row.attribute, group, stratum=row.stratum))
                for group in pair
            )
            variance = np.average(
                [group_value.var(), reference_value.var()],
                weights=[len(group_value), len(reference_value)],
            )
            return (group_value.mean() - reference_value.mean()) / variance**0.5
        strata = [row.stratum] if row.stratum else sample.select("unit").unique().rows()
        weight_totals = np.array(
            [
                [
                    filter_rows(sample, replace(row, stratum=stratum), group)["weight"].sum()
                    for stratum in strata
                ]
                for group in pair
            ]
        )
        rates = np.array([[compute_rate(group, stratum) for stratum in strata] for group in pair])
        group_value, reference_value = rates @ (
            weight_totals.prod(axis=0) / weight_totals.sum(axis=0)
        )
        count_per_weight = len(filter_rows(sample, row, row.group)) / weight_totals[0].sum()
        return {
            "pooled_impact_ratio": group_value / reference_value,
            "shortfall": count_per_weight * (reference_value - group_value),
        }[row.metric]

    @cache  # noqa: B019
    def _compute_pass_rate(self, key_row: Row) -> float:
        return filter_rows(self.people, key_row, key_row.group)[key_row.stage or STAGES[-1]].mean()

    @cache  # noqa: B019
    def _get_sorted_scores(self, key_row: Row) -> np.ndarray:
        return np.sort(filter_rows(self.people, key_row, key_row.group)[MODELS[0]].to_numpy())

    def compute_bin_rate(self, key_row: Row, low: float, high: float) -> float:
        """Return the mean outcome in the group of `key_row`, for scores from `low` to `high`."""
        scores, totals = self._accumulate_outcomes(key_row)
        start, stop = np.searchsorted(scores, low), np.searchsorted(scores, high, "right")
        return (totals[stop] - totals[start]) / (stop - start)

    @cache  # noqa: B019
    def _accumulate_outcomes(self, key_row: Row) -> tuple[np.ndarray, np.ndarray]:
        outcome, score, _ = self._get_observations(key_row)
        order = np.argsort(score)
        return score[order], np.append(0, outcome[order].cumsum())

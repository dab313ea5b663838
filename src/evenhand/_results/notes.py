"""The notes that an analysis leaves in its result."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence

from evenhand.details import Funnel

NO_INTERVAL = "no interval: too few rows or clusters in a group to show how its values vary"
NO_FEATURES = "the table has no feature to compare people by"
NO_NAMED_FEATURES = "There is no like-for-like gap, since no features are named as grounds for pay."
NO_REFIT = "Only thresholds were tried. To refit the model, name the features that a rule may read."
POINT_ONLY = "a point estimate only: this estimator's interval does not cover"
BELOW_FOUR_FIFTHS = "below four-fifths of the highest rate"
BELOW_REFERENCE = "below four-fifths of the reference group's rate"
MANY_STRATA = (
    "With so many strata, standard deviations and shortfalls are given pooled only. For those of "
    "some strata, keep them with where."
)
NOT_EXACT = (
    "No exact test allows for weights, clusters or uncertain groups: p-values are approximate."
)
NOT_LEGAL = "These are figures, not legal conclusions."
ATTRIBUTION_LEARNERS = "Attribution fits its subsets of features with built-in models, not yours."

RATIOS_OF_THE_SPARED = "The impact ratios compare the shares that the model does not flag."


def describe_threshold(column: str, value: float, reversal_offset: float | None) -> str:
    side = "above" if reversal_offset is None else "below"
    complement = " Its figures are for one minus its value." * (reversal_offset == 1)
    return f"A value of {column!r} at or {side} {value:g} counts as positive.{complement}"


def describe_direction(column: str, positive: str | None, adverse: bool) -> str:
    subject = f"{positive!r} in {column!r}" if positive else f"A high {column!r}"
    return f"{subject} is read as a {'harm' if adverse else 'benefit'}. If it is not, give adverse."


def describe_benchmark(highest: Sequence[str], benchmark: Sequence[str]) -> str:
    return (
        f"{' & '.join(highest)} has too few people to test against, so tests and shortfalls are "
        f"against {' & '.join(benchmark)}, the highest group of adequate size."
    )


def describe_unique_feature(column: str) -> str:
    return (
        f"the feature {column!r} has another value for nearly every person, so no two are alike. "
        "Leave it out of the features"
    )


def describe_binned_auc(column: str, error: float) -> str:
    return (
        f"The table is read in parts, so close values of {column!r} count as tied in the AUC. "
        f"That moves no group's AUC by more than {math.ceil(error * 1e5) / 1e5:.5f}."
    )


def describe_median(value: float, is_below: bool) -> str:
    side = "below" if is_below else "above"
    return f"The scoring rate is the share strictly {side} the median, {value:.10g}."


def describe_small_highest(attribute: Sequence[str], group: Sequence[str]) -> str:
    return (
        f"The highest rate by {' and '.join(attribute)} is that of {' & '.join(group)}, a category "
        "under 2% of the table, so the ratios rest on few people. exclude_small leaves such "
        "categories out of the ratios."
    )


def describe_undecided(funnels: Sequence[Funnel]) -> list[str]:
    """Counted in the attribute that knows most of them."""
    blanks: dict[str, Counter[tuple[str, ...]]] = defaultdict(Counter)
    for funnel in funnels:
        for stage in funnel["stages"]:
            blanks[stage["stage"]][tuple(funnel["attribute"])] += stage["undecided"]
    return [
        f"{stage!r} is blank for {blank_count:,} of those who reached it. They are left out of "
        "that stage, and of the figures end to end unless a later stage stops them."
        for stage, counts in blanks.items()
        if (blank_count := max(counts.values()))
    ]


def describe_proxy(feature: str, column: str, share: float, gives_away: bool) -> str:
    strength = f"on its own it accounts for {share:.0%} of the variation"
    if not gives_away:
        return f"The feature '{feature}' is a strong proxy for '{column}': {strength}."
    return (
        f"The feature '{feature}' gives away the group in '{column}': {strength}. Exclude it if it "
        "only records the group. If it is a real difference, such as a job, few people are alike."
    )


def describe_code(column: str) -> str:
    return f"The numbers in {column!r} act as labels and not as a quantity, so it is a category."


def describe_logarithm(column: str, base: float) -> str:
    kind = "natural logarithm" if base == math.e else f"logarithm to base {base:g}"
    return f"{column!r} is named as a {kind}, so its gaps in per cent come from exponentiating."


def describe_fine_category(column: str) -> str:
    return (
        f"it needs each person's probability, and the levels of {column!r} hold too few people "
        "each to learn that from"
    )


def describe_poor_overlap(share: float, group: Sequence[str], reference: Sequence[str]) -> str:
    groups = f"{' & '.join(group)} and {' & '.join(reference)}"
    if share < 0.005:
        return (
            f"Almost none of the rows of {groups} overlap with the other group in their features."
        )
    return (
        f"Only {share:.0%} of the rows of {groups} overlap with the other group in their features. "
        "The like-for-like gap speaks mainly of those."
    )


def describe_omitted_groups(metric: str, attribute: Sequence[str], rows: int) -> str:
    return (
        f"{metric} for {' & '.join(attribute)} leaves out {rows:,} rows in the smallest groups, "
        "which are not learnt."
    )


def describe_few_clusters(count: int) -> str:
    return f"There are only {count} clusters, so the intervals are approximate."


def describe_training_rows(count: int, split: bool) -> str:
    if not split:
        return f"The learners trained on a sample of {count:,} rows. Every row was scored."
    return (
        f"The learners trained on {count:,} rows, and their metrics use the held-out rows alone. "
        "Rates and raw gaps use every row."
    )


def describe_poor_learner(
    target: str, loss_name: str, user_loss: float, ensemble_loss: float
) -> str:
    return (
        f"Your learner predicts '{target}' far worse than the built-in ensemble does ({loss_name} "
        f"{user_loss:.3g} against {ensemble_loss:.3g}), so the estimates may be biased, "
        "parity and opportunity most of all."
    )


def describe_attribution_sample(rows: int) -> str:
    return f"Attribution rests on a sample of {rows:,} rows."


def describe_unstratified(metrics: list[str]) -> str:
    return (
        f"Given for the whole table only: {', '.join(metrics)}. Each describes one model of all "
        "the rows. For a stratum's own, keep its rows with where."
    )

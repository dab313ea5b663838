"""The descriptions of the metrics of `impact`, `sensitivity` and `pay`.

These analyses compute several metrics in one pass, so a declaration here names its estimator and
holds no formula.
"""

from dataclasses import replace
from functools import partial

from evenhand._metrics import Metric, get_metric, register_metric, register_metrics
from evenhand._metrics.by_group import GroupMetric
from evenhand._stats.averages import estimate_proportions
from evenhand._stats.sums import Ratio

# Adverse impact.

IMPACT_RATIO, POOLED_IMPACT_RATIO = "impact_ratio", "pooled_impact_ratio"
_declare_impact = partial(
    Metric, unit="index", estimator="impact_ratios", family="impact", form="gap"
)
register_metrics(
    GroupMetric(
        "scoring_rate",
        "Scoring rate",
        "The share of the group that scores above the median of the whole sample.",
        "What happens at any other cut-off than the median.",
        "share",
        family="impact",
        terms=lambda rows: Ratio(rows.selected),
        interval=estimate_proportions,
        has_gap=False,
    ),
    _declare_impact(
        IMPACT_RATIO,
        "Impact ratio",
        "The group's rate divided by the highest rate of any group, or by a chosen reference's.",
        "Why the rates differ, or whether any law is broken.",
        unit="ratio",
    ),
    _declare_impact(
        POOLED_IMPACT_RATIO,
        "Pooled impact ratio",
        "The ratio of the two groups' rates within strata, pooled by Mantel and Haenszel's rule.",
        "Why the groups are in different strata, or a disparity in a few strata only.",
        unit="ratio",
    ),
    _declare_impact(
        "standard_deviations",
        "Standard deviations",
        "How far the group's selections lie from those expected by chance, within any strata.",
        "How large the disparity is: a small one reaches two or three in a large table.",
    ),
    _declare_impact(
        "shortfall",
        "Shortfall",
        "How many more of the group would be selected at the rate that it and its reference have "
        "together, within any strata.",
        "Which people those would be.",
    ),
    _declare_impact(
        "standardised_difference",
        "Standardised difference",
        "The gap in mean score, divided by the pooled standard deviation of the two groups.",
        "What happens at any one pass mark.",
    ),
    _declare_impact(
        "unknown_count",
        "Category unknown",
        "The number of people assessed whose category is not known.",
        "Whether they fared as the others did.",
        form="value",
    ),
)

# Sensitivity indices.

_MEAN_LIMITATION = "Differences in spread or shape that leave the mean alone."
_OVERLAP_LIMITATION = "A direct effect where the other inputs determine this one."
_OUTCOME_LIMITATION = "Whether the recorded outcome is itself fair."
_DIRECTION_LIMITATION = "Whether the errors run in the same direction."
_declare_index = partial(Metric, unit="index", estimator="sensitivity_indices")
# The indices that need the true outcome.
_OUTCOME_INDICES = (
    _declare_index(
        "sobol_given_outcome",
        "Equality of odds (Sobol')",
        "The share of the target's variance that the input explains among rows with the same true "
        "outcome. Zero means equal odds, in the mean.",
        _OUTCOME_LIMITATION,
    ),
    _declare_index(
        "cvm_given_outcome",
        "Equality of odds (Cramér-von Mises)",
        "How much the target's whole distribution depends on the input among rows with the same "
        "true outcome. Zero means equal odds at every threshold.",
        _OUTCOME_LIMITATION,
    ),
    _declare_index(
        "sobol_loss",
        "Disparate mistreatment (Sobol')",
        "The share of the loss's variance that the input explains. Zero means the same mean loss "
        "at every value of the input.",
        _DIRECTION_LIMITATION,
    ),
    _declare_index(
        "cvm_loss",
        "Disparate mistreatment (Cramér-von Mises)",
        "How much the whole distribution of the loss depends on the input. Zero means not at all.",
        _DIRECTION_LIMITATION,
    ),
)
OUTCOME_METRICS = {metric.name: metric for metric in _OUTCOME_INDICES}
SENSITIVITY_METRICS = register_metrics(
    _declare_index(
        "sobol",
        "Statistical parity (Sobol')",
        "The share of the target's variance that the input explains on its own, proxies included. "
        "Zero means the same mean at every value of the input.",
        _MEAN_LIMITATION,
    ),
    _declare_index(
        "sobol_total",
        "Any path (total Sobol')",
        "The share of the target's variance that involves the input by any path: directly, jointly "
        "or through other inputs. Zero means no path at all.",
        "Which path it takes, or anyone's intent.",
    ),
    _declare_index(
        "sobol_ind",
        "Direct effect alone (independent Sobol')",
        "The share of the target's variance explained by the part of the input that the other "
        "inputs do not predict, without its interactions.",
        _OVERLAP_LIMITATION,
    ),
    _declare_index(
        "sobol_total_ind",
        "Direct path (total independent Sobol')",
        "The share of the target's variance that the input accounts for once all other inputs are "
        "fixed. Zero means that any influence goes through other inputs.",
        _OVERLAP_LIMITATION,
    ),
    _declare_index(
        "cvm",
        "Statistical parity (Cramér-von Mises)",
        "How much the target's whole distribution depends on the input, from 0 (independent) to 1 "
        "(determined by it).",
        "Which values of the input are favoured.",
    ),
    _declare_index(
        "cvm_ind",
        "Direct path (Cramér-von Mises)",
        "How much of the target's distribution the input settles once all other inputs are fixed. "
        "Zero means that the target depends on the other inputs alone.",
        _OVERLAP_LIMITATION,
    ),
    _declare_index(
        "hsic",
        "Dependence (HSIC)",
        "A kernel measure of any dependence between the input and the target, from 0 to 1. Its "
        "p-value tests their independence.",
        "A share of variance, or a path.",
    ),
    _declare_index(
        "sobol_intersection",
        "Intersection",
        "The share of the target's variance that the inputs explain together beyond the sum of "
        "their separate effects.",
        "Which combination is worst off.",
    ),
    *_OUTCOME_INDICES,
    _declare_index(
        "direct_gap",
        "Direct gap",
        "How far the mean target moves when the attribute alone changes from the reference's value "
        "to the group's, with every other input as it is.",
        "Direct effects that cancel out over people.",
        unit="score",
    ),
    _declare_index(
        "indirect_gap",
        "Gap through other inputs",
        "The gap in the mean target between the group and the reference, less the direct gap.",
        "Whether those inputs are legitimate grounds.",
        unit="score",
    ),
)

# Pay: Directive (EU) 2023/970, article 9, and the United Kingdom's Equality Act 2010 (Gender Pay
# Gap Information) Regulations 2017, regulations 8 to 13.

QUARTILES = ("lower", "lower middle", "upper middle", "upper")
# Article 10 of the Directive: a category's gap in mean pay, in per cent, that must be justified.
FLAGGED_GAP = 5.0
_declare_pay = partial(Metric, unit="share", estimator="quantile_gaps", family="pay")


def _register_pay_gaps(amount: str, population: str, cannot_show: str) -> tuple[Metric, ...]:
    """Register and return the gaps in the mean and in the median of `amount`."""
    gaps = (
        _declare_pay(
            f"{average}_{amount}_gap",
            f"{average.capitalize()} {amount} gap",
            f"How far the group's {average} {amount} lies below the reference group's{population}, "
            "in per cent of the reference group's.",
            cannot_show,
            unit="percent",
            form="gap",
            higher_is_worse=True,
        )
        for average in ("mean", "median")
    )
    return tuple(map(register_metric, gaps))


PAY_GAPS = _register_pay_gaps("pay", "", "Whether equal work is paid equally.")
BONUS_GAPS = _register_pay_gaps(
    "bonus", ", among those who got one", "Who gets no bonus, or whether part-time work lowers it."
)
BONUS_SHARE = _declare_pay(
    "bonus_share",
    "Share with a bonus",
    "The share of the group whose bonus is above 0.",
    "How large the bonuses are.",
)
QUARTILE_SHARE = _declare_pay(
    "quartile_share",
    "Share of a pay quartile",
    "The group's share of one quarter of the people, ranked by pay. Those on equal pay at a "
    "quarter's edge are divided in proportion.",
    "Why the groups hold different jobs.",
)
# By the name of the adjusted gap that is estimated again after the raises.
REMEDIED_GAPS = {
    name: replace(
        get_metric(name),
        name=name.replace("adjusted", "remedied"),
        label="Like-for-like gap after the raises",
        meaning="The like-for-like gap in a fresh audit of the raised payroll.",
        family="pay",
        form="gap",
        base=None,
    )
    for name in ("adjusted_gap_percent", "adjusted_gap")
}
register_metrics(BONUS_SHARE, QUARTILE_SHARE, *REMEDIED_GAPS.values())

"""The registry of metrics. Each metric is one declaration, in the module of its family."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from importlib import import_module
from typing import Literal, Self, TypeVar

from evenhand._errors import InputError

Unit = Literal["outcome", "share", "percent", "ratio", "index", "nats", "score", "slope"]
Family = Literal["data", "model", "impact", "index", "pay"]
Form = Literal["value", "gap", "percent", "change", "difference"]
# The code that computes a metric.
Estimator = Literal[
    "group_means",  # Ratios of sums in each group.
    "overall_means",  # The same ratios over all rows.
    "adjusted_gap",  # Moment equations in the residuals of two groups' rows.
    "conditional_covariances",  # Products of residuals from a fit to all groups' rows.
    "regression",  # A least-squares coefficient.
    "cross_fitted",  # Functions of the cross-fitted learners' predictions.
    "impact_ratios",  # Contingency tables of selections, by stratum or pooled.
    "quantile_gaps",  # Means, medians and quartiles of pay.
    "sensitivity_indices",  # Variance decompositions and dependence measures.
    "unknown",  # A stored metric that this release lacks. It cannot be registered.
]
# What a metric can require of a table. "classes" is a binary or multiclass outcome, "quantity" a
# numeric one, and "truth" one of the type that the model predicts. "rivals" are other models.
Requirement = Literal["classes", "quantity", "truth", "decision", "score", "probability", "rivals"]

# For each derived form, the template of its label and the sentence that its meaning gains.
_FORM_TEXT: dict[Form, tuple[str, str]] = {
    "gap": ("{} gap", "The gap is the group's value minus the reference group's."),
    "percent": ("{}, per cent", "It is given in per cent of the reference group's mean."),
    "change": ("{}, change", "The change is the stratum's value minus the baseline's."),
    "difference": ("{}, difference", "The difference is the model's value minus the first one's."),
}
# Equalized odds stays two gaps: in one number, gaps of opposite sign would cancel.
_ALIASES = {"equalized_odds": ("tpr_gap", "fpr_gap")}


@dataclass(frozen=True, eq=False)
class Metric:
    """A metric's description, and what it takes to compute it.

    Attributes:
        unit: "outcome" for a value on the outcome's scale.
        estimator: The code that computes it. `register_metric` requires one.
        base: For a derived form, the name of the metric that it is derived from.
        higher_is_worse: Holds for an outcome that is a benefit, and for a harm too if the metric
            `measures_error`.
        is_signed: Whether the value is read by its sign, as a gap is.
        nuisances: What must be fitted from the features.
    """

    name: str
    label: str
    meaning: str
    cannot_show: str
    unit: Unit
    _: KW_ONLY
    estimator: Estimator = "unknown"
    family: Family = "index"
    form: Form = "value"
    base: str | None = None
    higher_is_worse: bool = False
    measures_error: bool = False
    is_signed: bool = False
    needs: tuple[Requirement, ...] = ()
    nuisances: tuple[str, ...] = ()

    @property
    def is_ratio(self) -> bool:
        return self.unit == "ratio"

    @property
    def needs_outcome(self) -> bool:
        return self.family == "data" or not {"classes", "quantity", "truth"}.isdisjoint(self.needs)

    @property
    def parity_value(self) -> float:
        """The value of a comparison that means no difference."""
        return float(self.is_ratio)

    def is_worse_when_higher(self, adverse: bool) -> bool:
        """Return whether a higher value harms a group, given whether the outcome is `adverse`."""
        return self.higher_is_worse != (adverse and not self.measures_error)

    def iterate_forms(self) -> Iterator[Metric]:
        """Yield the metric under each name that a user can request."""
        yield self

    def derive_form(self, form: Form) -> Self:
        """Return the metric `{name}_{form}`, without registering it."""
        label, meaning = _FORM_TEXT[form]
        is_percent, is_change_in_ratio = form == "percent", form == "change" and self.is_ratio
        return replace(
            self,
            name=f"{self.name}_{form}",
            label=label.format(self.label),
            meaning=f"{self.meaning} {meaning}",
            unit="percent" if is_percent else "index" if is_change_in_ratio else self.unit,
            needs=(*self.needs, "quantity") if is_percent else self.needs,
            form=form,
            base=self.name,
        )


METRICS: dict[str, Metric] = {}
MetricT = TypeVar("MetricT", bound=Metric)


def register_metric(metric: MetricT) -> MetricT:
    """Add each form of `metric` to `METRICS`, and return `metric`.

    Raises:
        ValueError: If it names no estimator, or if a name is already registered.
    """
    if metric.estimator == "unknown":
        raise ValueError(f"Metric {metric.name!r} must name its estimator.")
    for form in metric.iterate_forms():
        if METRICS.setdefault(form.name, form) is not form:
            raise ValueError(f"There is already a metric named {form.name!r}.")
    return metric


def register_metrics(*metrics: MetricT) -> dict[str, MetricT]:
    """Register `metrics` in order, and return them by name."""
    return {metric.name: register_metric(metric) for metric in metrics}


def get_metric(name: str) -> Metric:
    """Return a registered metric, or its change between strata or difference between models.

    >>> get_metric("tpr_gap_change").label
    'True positive rate gap, change'
    """
    if name in METRICS:
        return METRICS[name]
    base, _, suffix = name.rpartition("_")
    if suffix not in ("change", "difference"):
        raise KeyError(f"No metric is named {name!r}.")
    return get_metric(base).derive_form("change" if suffix == "change" else "difference")


def list_base_metrics(family: Family) -> list[Metric]:
    """Return the metrics of `family`, without their derived forms."""
    return [m for m in METRICS.values() if m.family == family and m.base is None]


def expand_aliases(names: Iterable[str]) -> list[str]:
    """Return `names`, with each alias replaced by the metrics that it stands for."""
    return [metric for name in names for metric in _ALIASES.get(name, (name,))]


def choose_metrics(
    metrics: str | Iterable[str] | None, available: Sequence[str], several_models: bool = False
) -> list[str]:
    """Return the requested `metrics` in the order of `available`; all of them if None.

    "model" stands for every available model metric. With `several_models`, a metric comes with its
    difference.

    Raises:
        InputError: If `metrics` is empty, or names one that is not available.
    """
    if metrics is None:
        return list(available)
    given_names = [metrics] if isinstance(metrics, str) else metrics
    names = expand_aliases(str(name).removesuffix("_change") for name in given_names)
    if several_models:
        names = [name.removesuffix("_difference") for name in names]
    model_names = [name for name in available if METRICS[name].family == "model"]
    if "model" in names and model_names:
        names = [name for name in names if name != "model"] + model_names
    unknown = [name for name in names if name not in available]
    if unknown or not names:
        cause = f"The metric {unknown[0]!r} does not apply here" if unknown else "metrics is empty"
        raise InputError(f"{cause}. Choose from: {', '.join(available)}.")
    return [name for name in available if name in names]


# Importing a module registers its metrics, and results list metrics in this order.
for _module in ("outcome_gaps", "blind_gaps", "information", "model", "catalog"):
    import_module(f"{__name__}.{_module}")

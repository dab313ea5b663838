"""The audit of prediction columns: each model alone, and its difference from the first model."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from evenhand._analyses.breakdown import map_parts, sum_by_key
from evenhand._analyses.findings import Finding, PartialResult, build_rows
from evenhand._analyses.group_sums import (
    GroupSums,
    SumRequest,
    get_group_metric,
    list_group_findings,
)
from evenhand._arrays import Bools, Floats
from evenhand._data.dataset import Dataset
from evenhand._data.roles import get_base_role
from evenhand._data.rows import Rows
from evenhand._data.values import ValueColumn
from evenhand._errors import InputError
from evenhand._metrics import Metric
from evenhand._metrics.by_group import GroupMetric, ObservedRows, PairedDifference
from evenhand._metrics.model import AMPLIFICATION, COMBINED_GAP, OVERALL_METRICS
from evenhand._results import notes
from evenhand._results.document import Row, describe_subject
from evenhand._stats.sampling import Partition
from evenhand._stats.sums import Sums
from evenhand.details import Amplification, ModelSummary


@dataclass(frozen=True)
class Model:
    """A prediction column, and how to derive decisions from it.

    Attributes:
        kind: "labels", "probabilities", "scores" or "regression".
        threshold: The least selected score, after any reversal, or None if none applies.
        prediction: The prediction column.
        outcome: The outcome column, if the table has one.
        role: The key of the prediction in `Rows.values`.
        label: The name of the prediction, if the table has several.
    """

    kind: str
    threshold: float | None
    prediction: ValueColumn
    outcome: ValueColumn | None
    role: str
    label: str | None

    @property
    def has_classes(self) -> bool:
        """Whether there is an outcome, and it is categorical."""
        return self.outcome is not None and self.outcome.kind != "continuous"

    @property
    def is_negated(self) -> bool:
        """Whether the scores and `threshold` are the negatives of the user's."""
        return self.prediction.reversal_offset == 0

    @property
    def stated_threshold(self) -> float | None:
        """The threshold on the scale of the user's column."""
        return (
            None
            if self.threshold is None
            else round(self.prediction.convert_scale(self.threshold), 12)
        )

    @property
    def capabilities(self) -> set[str]:
        """The values of `Metric.needs` that the model satisfies."""
        is_satisfied = {
            "decision": self.kind != "regression" or self.threshold is not None,
            "score": self.kind != "labels",
            "probability": self.kind == "probabilities",
            "truth": self.has_classes or self.kind == "regression",
            "classes": self.has_classes,
            "quantity": self.outcome is not None and not self.has_classes,
            "rivals": self.label is not None,
        }
        return {need for need in is_satisfied if is_satisfied[need]}

    @property
    def classes(self) -> tuple[str | None, ...]:
        """The classes that are audited one against the rest, or `(None,)` if there is one output.

        The prediction's classes begin with the outcome's, so both columns have the same codes.
        """
        return self.prediction.classes if self.prediction.kind == "classes" else (None,)

    def supports_metric(self, metric: Metric) -> bool:
        """Return whether `metric` is defined for the model."""
        return self.capabilities.issuperset(metric.needs)

    def require_threshold(self) -> None:
        """Raise `InputError` if the model needs a threshold to decide, and has none."""
        if self.kind == "scores" and self.threshold is None:
            raise InputError(
                f"The prediction {self.prediction.name!r} holds scores, not labels or "
                "probabilities. Give the threshold at or above which a score counts as selected, "
                "or ask only for metrics that need none, such as mean_score."
            )

    def apply_threshold(self, score: Floats, threshold: float) -> Bools:
        """Return whether each score is at or above `threshold`."""
        selected = score >= threshold
        # A probability of 0.7 that was stored in single precision reads as 0.69999999.
        if self.kind == "probabilities" and (rounded := float(np.float32(threshold))) < threshold:
            selected |= score == rounded
        return selected

    def read_observations(self, outcome_class: str | None, rows: Rows) -> list[ObservedRows]:
        """Return the outcomes, decisions and scores of `rows`, for one of `classes`."""
        score, outcome = rows.values[self.role], rows.values.get("outcome")
        code = 1 if outcome_class is None else self.classes.index(outcome_class)
        if outcome_class is not None:
            score = (score == code).astype(float)
        selected = self.apply_threshold(score, 1 if self.threshold is None else self.threshold)
        truth = outcome == code if self.has_classes else outcome
        return [ObservedRows(truth, selected, score, is_negated=self.is_negated)]


def read_models(table: Dataset, threshold: float | None) -> list[Model]:
    """Return a model for each prediction. Beside a column of scores, labels ignore `threshold`."""
    columns = _get_predictions(table)
    has_scores = any(column.kind == "continuous" for column in columns.values())
    outcome, models = table.value_columns.get("outcome"), []
    for role, column in columns.items():
        ignores_threshold = has_scores and column.kind != "continuous"
        kind, cutoff = _infer_kind(column, outcome, None if ignores_threshold else threshold)
        label = column.name if len(columns) > 1 else None
        models.append(Model(kind, cutoff, column, outcome, role, label))
    return models


def _get_predictions(table: Dataset) -> dict[str, ValueColumn]:
    return {
        role: c for role, c in table.value_columns.items() if get_base_role(role) == "prediction"
    }


def _infer_kind(
    prediction: ValueColumn, outcome: ValueColumn | None, threshold: float | None
) -> tuple[str, float | None]:
    """Return `Model.kind` and `Model.threshold`. Raise `InputError` if the arguments conflict."""
    if outcome is not None and outcome.kind == "classes" and prediction.kind != "classes":
        raise InputError(
            f"The outcome {outcome.name!r} has several classes, but {prediction.name!r} scores "
            f"only one. Say which with positive=: {', '.join(outcome.classes[:10])}."
        )
    if prediction.kind != "continuous":
        if threshold is not None and not 0 < threshold <= 1:
            raise InputError(
                f"threshold is {threshold:g}, but {prediction.name!r} holds labels, not scores. "
                "Leave threshold out, or name the column of scores."
            )
        return "labels", None
    if outcome is not None and outcome.kind == "continuous":
        if prediction.reversal_offset is not None:
            raise InputError(
                f"reverse_score is for an outcome of yes or no, and {outcome.name!r} is an "
                "amount. Omit it."
            )
        return "regression", threshold
    oriented = None if threshold is None else prediction.convert_scale(threshold)
    if prediction.minimum < 0 or prediction.maximum > 1 or prediction.reversal_offset == 0:
        return "scores", oriented
    if threshold is not None and not 0 <= threshold <= 1:
        raise InputError(
            f"threshold is {threshold:g}, but {prediction.name!r} holds probabilities. "
            "Give a threshold from 0 to 1."
        )
    return "probabilities", 0.5 if oriented is None else oriented


def resolve_data_threshold(table: Dataset, threshold: float | None) -> float:
    """Return the threshold on the outcome's probability: 0.5 if `threshold` refers to scores."""
    refers_to_scores = any(
        not 0 <= column.minimum <= column.maximum <= 1
        or threshold in (0, 1)
        or column.reversal_offset is not None
        for column in _get_predictions(table).values()
    )
    if threshold is None or refers_to_scores:
        return 0.5
    if not 0 < threshold < 1:
        raise InputError(
            f"threshold is {threshold!r}. In a data audit it is a chance of the positive outcome: "
            "give a number between 0 and 1, such as 0.5."
        )
    return threshold


def build_model_requests(
    models: Sequence[Model], metrics: Sequence[GroupMetric]
) -> list[SumRequest]:
    """Request the `metrics` that each model supports, and their differences from the first's."""
    requests = []
    for model in models:
        supported = list(filter(model.supports_metric, metrics))
        if any("score" not in metric.needs for metric in supported):
            model.require_threshold()
        supported += [COMBINED_GAP] * (AMPLIFICATION in supported)
        requests += [
            SumRequest(supported, partial(model.read_observations, name), name, model=model.label)
            for name in model.classes
        ]
    first = models[0]
    for model in models[1:]:
        differences = [
            PairedDifference.from_metric(m) for m in metrics if _is_comparable(m, model, first)
        ]
        if not (classes := [name for name in model.classes if name in first.classes]):
            raise InputError(
                f"The predictions {first.label!r} and {model.label!r} have no class in common. "
                "Give them the same labels, or say which counts as 1 with positive=."
            )
        requests += [
            SumRequest(
                differences, partial(_read_pair, model, first, name), name, model=model.label
            )
            for name in classes
        ]
    return [request for request in requests if request.metrics]


def _is_comparable(metric: Metric, model: Model, first: Model) -> bool:
    """Amplification is excluded, since its difference equals that of the models' gaps."""
    same_scale = metric.unit != "score" or model.kind == first.kind
    return (
        model.supports_metric(metric)
        and first.supports_metric(metric)
        and same_scale
        and metric is not AMPLIFICATION
    )


def _read_pair(
    model: Model, first: Model, outcome_class: str | None, rows: Rows
) -> list[ObservedRows]:
    return model.read_observations(outcome_class, rows) + first.read_observations(
        outcome_class, rows
    )


def build_model_result(
    models: Sequence[Model],
    requests: Sequence[SumRequest],
    sums: Sequence[Sequence[GroupSums]],
    level: float,
) -> PartialResult:
    """Return the findings, notes and details of `models`, from the `sums` of their `requests`."""
    probability_models = {model.label for model in models if model.kind == "probabilities"}
    all_sums = [group_sums for request_sums in sums for group_sums in request_sums]
    for group_sums in all_sums:
        if (means := group_sums.get("mean_score")) and means.model in probability_models:
            bounded_metric = replace(means.metric, limits=(0.0, 1.0))
            group_sums["mean_score"] = replace(means, metric=bounded_metric)
    findings, first = list_group_findings(requests, sums), models[0]
    differences = [f for f in findings if f.row.metric == AMPLIFICATION.name]
    totals = [f for f in findings if f.row.metric == COMBINED_GAP.name]
    findings = [f for f in findings if f.row.metric not in (AMPLIFICATION.name, COMBINED_GAP.name)]
    result = PartialResult(findings + differences, details={"model": _summarize_model(first)})
    for model in models:
        if (threshold := model.stated_threshold) is not None:
            column = model.prediction
            result.notes.append(
                notes.describe_threshold(column.name, threshold, column.reversal_offset)
            )
    if len(models) > 1:
        result.details["models"] = {m.prediction.name: _summarize_model(m) for m in models}
    if differences:
        gap = "mean_score_gap" if first.kind == "regression" else "selection_rate_gap"
        rows = build_rows(differences, level), build_rows(totals, level)
        result.details["amplification"] = list(_describe_amplification(*rows, gap))
    errors = (values.binning_error for group_sums in all_sums for values in group_sums.values())
    if error := max(errors, default=0):
        result.notes.append(notes.describe_binned_auc(first.prediction.name, error))
    return result


def _summarize_model(model: Model) -> ModelSummary:
    return {"kind": model.kind, "threshold": model.stated_threshold}


def _describe_amplification(
    differences: Sequence[Row], totals: Sequence[Row], model_metric: str
) -> Iterator[Amplification]:
    """Yield, for each estimable comparison, whether the model widens the gap in the outcomes.

    For a model gap m and a data gap d, `differences` holds m − d and `totals` holds m + d. Then
    |m| > |d| if and only if their signs agree. The verdicts are simultaneous.
    """
    for row, total in zip(differences, totals, strict=True):
        if row.estimate is not None and total.estimate is not None:
            agreement = _get_significant_sign(row) * _get_significant_sign(total)
            yield {
                **describe_subject(row),
                "model_metric": model_metric,
                "model_gap": (total.estimate + row.estimate) / 2,
                "data_gap": (total.estimate - row.estimate) / 2,
                "estimate": row.estimate,
                "low": row.simultaneous_low,
                "high": row.simultaneous_high,
                "verdict": {1: "widens", -1: "narrows", 0: "unclear"}[agreement],
            }


def _get_significant_sign(row: Row) -> int:
    """Return the sign of the simultaneous interval of `row`, or 0 if it contains 0."""
    return ((row.simultaneous_low or 0) > 0) - ((row.simultaneous_high or 0) < 0)


def measure_overall(table: Dataset, models: Sequence[Model], names: Sequence[str]) -> PartialResult:
    """Return each model's performance over all rows, for those of `names` that have one."""
    metrics = [get_group_metric(OVERALL_METRICS[name]) for name in names if name in OVERALL_METRICS]
    if not metrics or not (requests := build_model_requests(models, metrics)):
        return PartialResult()
    parts = [table.load_rows] if any(metric.is_ranked for metric in metrics) else table.row_loaders
    totals = sum_by_key(map_parts(parts, partial(_sum_overall, requests), "Comparing models"))
    findings = []
    for (request_index, metric_index), sums in totals.items():
        request = requests[request_index]
        metric = request.metrics[metric_index]
        row = Row(f"overall_{metric.name}", (), n=table.sample_count, model=request.model)
        [inference] = metric.compute_values(sums).to_inferences(metric.null)
        findings.append(
            Finding.from_inference(row.updated(outcome_class=request.outcome_class), inference)
        )
    return PartialResult(findings)


def _sum_overall(requests: Sequence[SumRequest], rows: Rows) -> dict[tuple[int, int], Sums]:
    partition = Partition.from_sample(rows.sample)
    return {
        (request_index, metric_index): metric.compute_sums(
            request.read_observations(rows), partition
        )
        for request_index, request in enumerate(requests)
        for metric_index, metric in enumerate(request.metrics)
    }

"""An audit: which metrics apply to a table, and their estimates."""

from collections.abc import Collection, Iterable, Sequence
from functools import partial

from evenhand._analyses import Estimation, RatioSource
from evenhand._analyses.breakdown import Breakdown, describe_membership, describe_strata
from evenhand._analyses.findings import PartialResult, build_rows
from evenhand._analyses.group_sums import SumRequest, list_group_findings, sum_groups
from evenhand._analyses.impact.selections import SelectionStep
from evenhand._analyses.impact.table import measure_model_impact, supports_impact_ratios
from evenhand._analyses.limits import list_limit_entries, parse_limits
from evenhand._analyses.model_audit import (
    Model,
    build_model_requests,
    build_model_result,
    measure_overall,
    read_models,
    resolve_data_threshold,
)
from evenhand._analyses.model_curves import build_curve_requests, describe_curves
from evenhand._data.dataset import Dataset
from evenhand._data.questions import Requirements, read_declared
from evenhand._data.questions.meanings import resolve_adverse
from evenhand._data.rows import Rows, Strata
from evenhand._errors import InputError
from evenhand._io.options import to_list
from evenhand._metrics import METRICS, Metric, choose_metrics, get_metric
from evenhand._metrics.by_group import GroupMetric, ObservedRows
from evenhand._metrics.catalog import IMPACT_RATIO
from evenhand._metrics.fitted import FittedMetric
from evenhand._metrics.model import ATTRIBUTED_GAPS, COMBINED_GAP
from evenhand._metrics.outcome_gaps import ADJUSTED_GAP
from evenhand._options import AuditOptions
from evenhand._parallel import limit_blas_threads
from evenhand._results import notes
from evenhand.details import RunExtras


def open_table(data: object, options: AuditOptions) -> Dataset:
    requested, gated = _list_requested_metrics(options), _list_gated_metrics(options)
    adjusted = [name for name in gated if needs_features([name])]
    adjusts_outcome = options.outcome is not None and (
        options.metrics is None or needs_features(requested)
    )
    uses_features = bool(adjusts_outcome or options.explain or options.discover or options.people)
    requirements = Requirements(
        values=("outcome", "prediction"),
        roles={"use_features": uses_features},
        direction=IMPACT_RATIO in requested and options.prediction is not None,
        refusals=bool(options.people),
        features_for=f"A gate on {adjusted[0]}" if adjusted else None,
    )
    return read_declared(data, options, requirements)


def estimate_table(table: Dataset, options: AuditOptions) -> Estimation:
    table = reread_codes(table)
    adverse, models = resolve_adverse(table, options), read_models(table, options.threshold)
    names, limits = _choose_metrics_and_limits(table, options, models)
    measured = measure_metrics(table, options, names)
    details = measured.details | describe_membership(
        table,
        lambda other: build_rows(measure_metrics(other, options, names).findings, options.level),
    )
    rows, run, people = build_rows(measured.findings, options.level), RunExtras(), None
    if "parity" in names or "opportunity" in names:
        run["data_threshold"] = resolve_data_threshold(table, options.threshold)
    if IMPACT_RATIO in _list_requested_metrics(options):
        for model in models:
            rows += measure_model_impact(table.with_unlabelled, options, model, bool(adverse))
        measured.notes.extend([notes.RATIOS_OF_THE_SPARED] * bool(adverse))
    if options.people:
        from evenhand._analyses.people import compare_people

        with limit_blas_threads():
            people = compare_people(table, options)
    sources = [
        RatioSource(table.with_unlabelled, [SelectionStep(bool(adverse), model=model)], model.label)
        for model in models
    ]
    return Estimation(
        table=table,
        rows=rows,
        notes=measured.notes,
        details=details,
        run=run,
        adverse=adverse,
        limits=limits,
        models=models,
        ratio_sources=sources,
        people=people,
    )


def _list_gated_metrics(options: AuditOptions) -> list[str]:
    return [str(name).removesuffix("_change") for name, _ in list_limit_entries(options.gate)]


def _list_requested_metrics(options: AuditOptions) -> list[str]:
    named = (str(name).removesuffix("_change") for name in to_list(options.metrics))
    return [*named, *_list_gated_metrics(options)]


def _choose_metrics_and_limits(
    table: Dataset, options: AuditOptions, models: Sequence[Model]
) -> tuple[list[str], dict[str, float]]:
    """Return the metrics to measure, which include every gated one, and the gate's limits."""
    available = list_available_metrics(table, options.threshold) + [
        IMPACT_RATIO
    ] * supports_impact_ratios(models)
    limits = parse_limits(options.gate, available, options.baseline is not None)
    gated = [name.removesuffix("_change") for name in limits]
    _validate_gated_models(models, gated)
    # The overlap and the segments that such a gate needs come with the like-for-like gap.
    gated += ["adjusted_gap"] * any(name.startswith(("adjusted", "regression")) for name in gated)
    names = choose_metrics(options.metrics, available, len(models) > 1)
    if options.prediction is not None and options.metrics is None and not table.features:
        names = [name for name in names if not needs_features([name])]
    return [name for name in available if name in names or name in gated], limits


def _validate_gated_models(models: Sequence[Model], gated: Collection[str]) -> None:
    """Raise if a model lacks a `gated` metric, since it must not pass unchecked."""
    for metric in map(get_metric, gated):
        lacking = [
            model
            for model in models
            if metric.family == "model" and not model.supports_metric(metric)
        ]
        if lacking:
            raise InputError(
                f"The gate limits {metric.name}, which {lacking[0].prediction.name!r} cannot have, "
                f"as it holds {lacking[0].kind}. Leave out that prediction, or that limit."
            )


def needs_features(names: Iterable[str]) -> bool:
    return any(name in METRICS and METRICS[name].nuisances for name in names)


def reread_codes(table: Dataset) -> Dataset:
    """Return `table` with any integer features that act as labels read as categories."""
    if "outcome" not in table.value_columns or not any(table.is_code_candidate):
        return table
    from evenhand._analyses.adjusted.comparisons import detect_code_columns

    with limit_blas_threads():
        codes = detect_code_columns(table)
    if codes:
        table = table.with_categories(codes)
        table.notes += map(notes.describe_code, codes)
    return table


def list_available_metrics(table: Dataset, threshold: float | None) -> list[str]:
    """Return the names of the metrics that apply to the table."""
    offers: dict[str, set[str]] = {}
    if outcome := table.value_columns.get("outcome"):
        offers["data"] = {"quantity" if outcome.kind == "continuous" else "classes"}
    if models := read_models(table, threshold):
        offers["model"] = set().union(*(model.capabilities for model in models))
    return [
        metric.name
        for family, offered in offers.items()
        for metric in sorted(METRICS.values(), key=lambda metric: metric.form == "percent")
        if metric.family == family and offered.issuperset(metric.needs)
    ]


def measure_metrics(table: Dataset, options: AuditOptions, names: Sequence[str]) -> PartialResult:
    metrics = list(map(get_metric, names))
    resolve_data_threshold(table, options.threshold)  # Refuses a bad one before anything is fitted.
    models = read_models(table, options.threshold)
    if options.discover:
        _validate_discovery(table, names)
    attributed = _list_attributed_gaps(table, models, metrics) if options.explain else []
    data_requests = build_outcome_requests(table, _select_group_metrics(metrics, "data"))
    rate_requests = (
        build_model_requests(models, _select_group_metrics(metrics, "model")) if models else []
    )
    threshold_requests = build_curve_requests(models) if _needs_curves(table, options) else []
    if table.with_unlabelled is not table:
        rate_requests = [part for request in rate_requests for part in request.split_by_outcome()]
    requests = data_requests + rate_requests
    sums = sum_groups(table, requests + threshold_requests) if requests else []

    measured = PartialResult(list_group_findings(data_requests, sums[: len(data_requests)]))
    if adjusted := [metric for metric in metrics if isinstance(metric, FittedMetric)]:
        # Imported late, since a model audit takes less time than SciPy's solvers take to load.
        from evenhand._analyses.adjusted.measure import (
            measure_adjusted_metrics,
            measure_membership_metrics,
        )

        with limit_blas_threads():  # Again, for the libraries that the import has just loaded.
            measured += (
                measure_membership_metrics if table.membership else measure_adjusted_metrics
            )(table, options, adjusted)
    if models:
        measured += build_model_result(
            models, rate_requests, sums[len(data_requests) : len(requests)], options.level
        )
        measured += describe_curves(table, models, sums[len(requests) :], options.level)
        measured += measure_overall(table, models, names)
        if options.discover:
            from evenhand._analyses.segments.search import search_model_segments, sort_segments

            segments = measured.details.get("segments", []) + search_model_segments(
                table, options, rate_requests
            )
            measured.details["segments"] = sort_segments(segments)
    for model, name in attributed:
        from evenhand._analyses.attribution.explain import attribute_model

        with limit_blas_threads():
            measured += attribute_model(table.with_unlabelled, options, model, name)
    if table.strata:
        measured += _measure_strata(table, table.strata, requests)
    return measured


def _needs_curves(table: Dataset, options: AuditOptions) -> bool:
    """Curves are part of a complete model audit, and count people of known groups."""
    is_complete = options.metrics is None or "model" in to_list(options.metrics)
    return is_complete and table.membership is None


def _list_attributed_gaps(
    table: Dataset, models: Sequence[Model], metrics: Sequence[Metric]
) -> list[tuple[Model, str]]:
    """Return the models' gaps that `explain` divides, or raise if it has nothing to divide."""
    gaps = [metric for metric in metrics if metric.name in ATTRIBUTED_GAPS]
    attributed = [
        (model, gap.name) for model in models for gap in gaps if model.supports_metric(gap)
    ]
    if not attributed and not any(
        getattr(metric, "combine_without_features", None) for metric in metrics
    ):
        raise InputError(
            "explain needs features, and a metric that it can divide, such as prob_parity or "
            f"explained_gap, or a model's {' or '.join(ATTRIBUTED_GAPS)}. Add one to metrics."
        )
    if not table.features:
        raise InputError("explain needs features, and none is left. Add feature columns.")
    return attributed


def _validate_discovery(table: Dataset, names: Sequence[str]) -> None:
    from evenhand._analyses.segments.search import MODEL_GAPS

    searched = ADJUSTED_GAP.name, *MODEL_GAPS
    if not table.features:
        raise InputError("discover needs features to form segments from. Add feature columns.")
    if not set(searched) & set(names):
        raise InputError(f"discover needs one of these metrics: {', '.join(searched)}. Add one.")


def _measure_strata(
    table: Dataset, strata: Strata, requests: Sequence[SumRequest]
) -> PartialResult:
    """Return the metrics of `requests` within each stratum."""
    sums = sum_groups(table, requests, Breakdown(strata)) if requests else []
    parts = (
        values[metric.source.name].build_result(metric)
        for grouping_sums in zip(*sums, strict=True)
        for request, values in zip(requests, grouping_sums, strict=True)
        for metric in request.metrics
        if metric is not COMBINED_GAP
    )
    return sum(parts, PartialResult(details=describe_strata(table)))


def build_outcome_requests(table: Dataset, metrics: Sequence[GroupMetric]) -> list[SumRequest]:
    """Each of several classes is audited in turn, against the rest."""
    if not metrics:
        return []
    outcome = table.value_columns["outcome"]
    if outcome.kind != "classes":
        return [
            SumRequest(
                metrics,
                partial(_observe_outcome, 1 if outcome.kind == "binary" else None),
                None,
                outcome.log_base,
            )
        ]
    classes = enumerate(outcome.classes)
    return [SumRequest(metrics, partial(_observe_outcome, code), name) for code, name in classes]


def _observe_outcome(positive: int | None, rows: Rows) -> list[ObservedRows]:
    values = rows.values["outcome"]
    return [ObservedRows(values if positive is None else values == positive)]


def _select_group_metrics(metrics: Sequence[Metric], family: str) -> list[GroupMetric]:
    return [
        metric for metric in metrics if isinstance(metric, GroupMetric) and metric.family == family
    ]

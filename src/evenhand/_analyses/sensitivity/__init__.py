"""Sensitivity indices as measures of fairness.

After Bénesse, Gamboa, Loubes and Boissin (2022), "Fairness seen as global sensitivity analysis".
This module decides which indices are estimable, runs their jobs and lists the result's rows.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from evenhand._analyses import Estimation
from evenhand._analyses.findings import Finding, build_rows
from evenhand._analyses.sensitivity.column import Column
from evenhand._analyses.sensitivity.diagnosis import Results, build_details, build_notes
from evenhand._analyses.sensitivity.observed import ObservedIndices, compute_associations
from evenhand._analyses.sensitivity.paths import GAP_METRICS, Paths, estimate_paths
from evenhand._analyses.sensitivity.problem import (
    Groups,
    Problem,
    ResultsByMetric,
    Subset,
    build_problem,
    is_constant,
)
from evenhand._analyses.sensitivity.resampling import (
    RESAMPLED_METRICS,
    Simulation,
    SubsetRequest,
    SubsetResampling,
)
from evenhand._arrays import Ints
from evenhand._data.dataset import Dataset
from evenhand._data.questions import Requirements, read_declared
from evenhand._metrics import choose_metrics
from evenhand._metrics.catalog import OUTCOME_METRICS, SENSITIVITY_METRICS
from evenhand._options import SensitivityOptions
from evenhand._parallel import run_jobs
from evenhand._results.document import Row
from evenhand._stats.estimate import NotEstimable
from evenhand.details import RunExtras

_MIN_ROWS, _MIN_RESAMPLED_ROWS, _MIN_RESAMPLED_CLUSTERS = 20, 100, 10
_MAX_RESAMPLED_INPUTS = 200


def open_table(data: object, options: SensitivityOptions) -> Dataset:
    requirements = Requirements(values=("target", "outcome"), roles={"sensitive_as": "inputs"})
    return read_declared(data, options, requirements)


def estimate_table(table: Dataset, options: SensitivityOptions) -> Estimation:
    available = [
        metric
        for metric in SENSITIVITY_METRICS
        if (metric not in OUTCOME_METRICS or "outcome" in table.value_columns)
        and (metric != "sobol_intersection" or len(table.sensitive) > 1)
    ]
    problem = build_problem(table, options, choose_metrics(options.metrics, available))
    results = _estimate_indices(problem)
    constant_inputs = [
        Finding(Row(metric, (name,), n=table.row_count), NotEstimable(f"the input is {reason}"))
        for name, reason in table.run_record["columns_left_out"].items()
        if options.all_inputs and reason in ("constant", "empty")
        for metric in problem.metrics
        if metric not in ("sobol_intersection", *GAP_METRICS)
    ]
    rows = build_rows([*_list_findings(problem, results), *constant_inputs], options.level)
    notes = build_notes(problem, results, options.threshold)
    details = build_details(problem, results, rows, options.level)
    run: RunExtras = {"sensitive": list(table.sensitive)}
    return Estimation(table=table, rows=rows, notes=notes, details=details, run=run)


def _estimate_indices(problem: Problem) -> Results:
    results, subsets = Results(), []
    for subset in (*problem.sensitive, *problem.other_subsets):
        if reason := _check_estimable(problem, subset):
            results.indices[subset] = dict.fromkeys(problem.metrics, NotEstimable(reason))
        else:
            subsets.append(subset)
    if subsets:
        varying = [_drop_constant(problem.columns, subset) for subset in subsets]
        shared = ObservedIndices(problem)
        indices = run_jobs(ObservedIndices.estimate_subset, shared, varying, "Indices")
        results.indices |= zip(subsets, indices, strict=True)
        if {*problem.metrics} & {*RESAMPLED_METRICS, *GAP_METRICS}:
            _add_resampled(problem, subsets, results)
    return results


def _check_estimable(problem: Problem, subset: Subset) -> str | None:
    """Return the reason why `subset` has no index, or None."""
    if len(problem.target) < _MIN_ROWS:
        return f"there are fewer than {_MIN_ROWS} rows"
    if is_constant(problem.target):
        return "the target is constant"
    if not _drop_constant(problem.columns, subset):
        return "the input is constant"
    members = [problem.columns[position] for position in subset]
    if any(member.is_categorical and member.size > len(member.codes) / 2 for member in members):
        return "most rows have a category of their own"
    return None


def _drop_constant(columns: Sequence[Column], subset: Subset) -> Subset:
    return tuple(position for position in subset if columns[position].size > 1)


def _sample_rows(problem: Problem) -> Ints:
    """Return a systematic sample of row indices in proportion to the weights, in random order."""
    rng, weights = np.random.default_rng(problem.seed), problem.sample.weights
    order, size = (
        rng.permutation(problem.sample.row_count),
        min(problem.sample_rows, problem.sample.row_count),
    )
    if weights is None:
        return order[:size]
    points = (np.arange(size) + rng.uniform(0.01, 0.99)) * weights.sum() / size
    return rng.permutation(order[np.searchsorted(np.cumsum(weights[order]), points)])


def _add_resampled(problem: Problem, subsets: Sequence[Subset], results: Results) -> None:
    """Add the resampled indices and the paths of `subsets` to `results`."""
    rows, clusters = _sample_rows(problem), problem.sample.clusters
    columns = [column.take(rows) for column in problem.columns]
    requests: dict[Subset, SubsetRequest] = {}
    for subset in subsets:
        sobol, varying = results.indices[subset]["sobol"], _drop_constant(columns, subset)
        if len(np.unique(rows)) < _MIN_RESAMPLED_ROWS:
            reason = f"redrawing inputs takes at least {_MIN_RESAMPLED_ROWS} rows"
        elif clusters is not None and len(np.unique(clusters[rows])) < _MIN_RESAMPLED_CLUSTERS:
            reason = f"redrawing inputs takes at least {_MIN_RESAMPLED_CLUSTERS} clusters"
        elif len(columns) > _MAX_RESAMPLED_INPUTS:
            reason = f"at most {_MAX_RESAMPLED_INPUTS} inputs can be redrawn; choose with features"
        elif is_constant(problem.target[rows]) or not varying or isinstance(sobol, NotEstimable):
            reason = "the input or the target is constant in the rows sampled; raise sample_rows"
        else:
            # Computed on all rows, so that row order cannot change the order of the transform.
            associations = compute_associations(problem.columns, varying, problem.sample)
            groups = problem.sensitive.get(subset)
            requests[subset] = SubsetRequest(varying, sobol, associations, groups)
            continue
        for metric in (*RESAMPLED_METRICS, *GAP_METRICS):
            results.indices[subset][metric] = NotEstimable(reason)
    if not requests:
        return
    simulation = Simulation(problem, rows, columns, len(requests))
    outputs = run_jobs(_resample_subset, simulation, list(requests.values()), "Redrawing inputs")
    for subset, (indices, paths) in zip(requests, outputs, strict=True):
        results.indices[subset] |= indices
        results.paths |= {subset: paths} if paths else {}
    results.resampled_row_count = len(rows)
    if simulation.surrogate:
        results.unexplained = simulation.infer_index(
            simulation.unexplained, simulation.learner_error
        )


def _resample_subset(
    simulation: Simulation, request: SubsetRequest
) -> tuple[ResultsByMetric, Paths | None]:
    resampling = SubsetResampling(simulation, request)
    return resampling.infer_indices(), None if request.groups is None else estimate_paths(
        resampling
    )


def _list_findings(problem: Problem, results: Results) -> Iterator[Finding]:
    """Yield a finding for each subset and metric, and for each group of a gap."""
    for subset in (*problem.sensitive, *problem.other_subsets):
        attribute = tuple(problem.names[position] for position in subset)
        indices, paths = results.indices[subset], results.paths.get(subset)
        groups = problem.sensitive.get(subset)
        for metric in problem.metrics:
            resampled_count = results.resampled_row_count if metric in RESAMPLED_METRICS else 0
            row = Row(metric, attribute, n=resampled_count or len(problem.target))
            if metric not in GAP_METRICS:
                if metric != "sobol_intersection" or len(subset) > 1:
                    yield Finding(row, indices[metric])
            elif paths and isinstance(groups, Groups):
                reference = groups.labels[groups.reference]
                for code, gaps in paths.gaps.items():
                    group_size = int((groups.codes == code).sum())
                    row = Row(metric, attribute, groups.labels[code], reference, n=group_size)
                    yield Finding(row, gaps[metric])
            elif groups is not None:
                yield Finding(row, groups if isinstance(groups, NotEstimable) else indices[metric])

"""The notes and details of a result, including the verdict on each sensitive attribute's paths."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from evenhand._analyses.sensitivity.observed import get_interval
from evenhand._analyses.sensitivity.paths import GAP_METRICS, MAX_PREDICTABILITY, Paths
from evenhand._analyses.sensitivity.problem import Problem, ResultsByMetric, Subset
from evenhand._analyses.sensitivity.resampling import RESAMPLED_METRICS
from evenhand._phrasing import list_names
from evenhand._results.document import Row
from evenhand._stats.estimate import NotEstimable
from evenhand._stats.intervals import Inference, compute_simultaneous_level
from evenhand.details import Details, Diagnosis, Estimated, Intersection, Proxy

_TRANSFORM_TEXT = (
    "sobol_total and sobol_ind use a fitted Rosenblatt transform, randomised over ties. It takes"
    " the other inputs from the strongest proxy down, and categories in order of their mean effect"
    " on the target."
)
_ASSUMPTIONS_TEXT = (
    "The paths assume that the attribute is a root cause (no other input causes it or shares a"
    " hidden cause with it), and that the table has every input behind the target. A missing input"
    " that the attribute affects makes its path look direct."
)
_NONE, _DIRECT, _INDIRECT = "no influence detected", "direct", "through other inputs"
_JOINT, _UNKNOWN = "joint", "cannot tell"

_OVERALL_METRICS = ("sobol", "cvm", "sobol_total")
_DIRECT_METRICS = ("sobol_total_ind", "cvm_ind")
# A path counts as absent only if its interval excludes this proportion of the target's variance.
_EQUIVALENCE_MARGIN = 0.05
_MIN_INDIRECT_INDEX = 0.001


@dataclass
class Results:
    """The estimates by subset. `unexplained` is the surrogate's residual proportion of variance."""

    indices: dict[Subset, ResultsByMetric] = field(default_factory=dict)
    paths: dict[Subset, Paths] = field(default_factory=dict)
    resampled_row_count: int = 0
    unexplained: Inference | None = None


def build_notes(problem: Problem, results: Results, threshold: float | None) -> list[str]:
    notes = []
    if 0 < results.resampled_row_count < len(problem.target):
        notes.append(
            "The direct gaps and the total and independent indices rest on a random"
            f" {results.resampled_row_count:,} of the {len(problem.target):,} rows, as their"
            " intervals reflect. sample_rows raises that."
        )
    if results.unexplained:
        notes.append(
            f"All inputs together leave {results.unexplained.value:.1%} of the target's variance"
            " unexplained. The total indices exclude that share."
        )
    if threshold is not None:
        notes.append(
            f"The figures are those of the decision that the target is {threshold:g} or more."
        )
    sensitive = [problem.names[position] for subset in problem.sensitive for position in subset]
    unused = problem.model.unused_inputs if problem.model else []
    if unused := [name for name in unused if name not in sensitive]:
        notes.append(
            f"The model does not read {list_names(unused)}. Such a column is still an input, and is"
            " held fixed when a direct path is measured. exclude leaves it out."
        )
    return notes


def build_details(problem: Problem, results: Results, rows: Sequence[Row], level: float) -> Details:
    """The diagnosis uses the simultaneous intervals, because those are the ones displayed."""
    sobol_indices = [indices.get("sobol") for indices in results.indices.values()]
    estimable_count = sum(isinstance(index, Inference) for index in sobol_indices)
    adjusted_level, details = compute_simultaneous_level(level, max(estimable_count, 1)), Details()
    if all(metric in problem.metrics for metric in RESAMPLED_METRICS):
        details["diagnosis"] = [
            _diagnose_subset(subset, problem.names, results, rows, adjusted_level)
            for subset in problem.sensitive
        ]
    if "sobol_intersection" in problem.metrics:
        subset = [*problem.sensitive][-1]
        details["intersections"] = [_describe_intersection(subset, problem.names, results, level)]
    if results.unexplained:
        details["unexplained_share"] = _serialize_index(results.unexplained, level)
    if results.resampled_row_count:
        details["transform"] = _TRANSFORM_TEXT
    return details


def _describe_intersection(
    subset: Subset, names: Sequence[str], results: Results, level: float
) -> Intersection:
    def get_sobol(key: Subset) -> float | None:
        index = results.indices[key].get("sobol")
        return index.value if isinstance(index, Inference) else None

    attribute = [names[position] for position in subset]
    index, label = results.indices[subset]["sobol_intersection"], " and ".join(attribute)
    if isinstance(index, NotEstimable):
        text = f"The intersection of {label} is not estimable: {index.reason}."
    else:
        low, high = get_interval(index, level)
        text = f"Together, {label} explain {get_sobol(subset):.1%} of the target's variance. " + (
            f"The combination adds {_format_percent(index.value)} to their separate effects."
            if low > 0
            else "Nothing beyond their separate effects was detected: at most"
            f" {_format_percent(high)}."
        )
    return {
        "attribute": attribute,
        "sobol": get_sobol(subset),
        "members": {names[position]: get_sobol((position,)) for position in subset},
        "beyond_members": _serialize_index(index, level) if isinstance(index, Inference) else None,
        "text": text,
    }


def _diagnose_subset(
    subset: Subset, names: Sequence[str], results: Results, rows: Sequence[Row], level: float
) -> Diagnosis:
    """If two paths are detected, the verdict is the larger."""
    attribute, estimates = [names[position] for position in subset], results.indices[subset]
    label = f"the combination of {' and '.join(attribute)}" if subset[1:] else attribute[0]
    diagnosis: Diagnosis = {
        "attribute": attribute,
        "verdict": _UNKNOWN,
        "paths": [],
        "text": "",
        "assumes": _ASSUMPTIONS_TEXT,
        "proxies": [],
        "carried": None,
        "predictability": None,
    }
    if isinstance(total := estimates["sobol_total"], NotEstimable):
        return diagnosis | {"text": f"Cannot tell how {label} acts: {total.reason}."}
    indices = {metric: index for metric, index in estimates.items() if isinstance(index, Inference)}
    paths = results.paths[subset]
    direct, indirect = (_find_largest_gap(rows, attribute, metric) for metric in GAP_METRICS)
    verdicts, reasons = _classify_paths(indices, paths, bool(direct), bool(indirect), level)
    text = (
        f"Knowing {label} explains {_format_index(indices['sobol'], level)} of the target's"
        f" variance. {reasons}"
    )
    if not direct and not indirect:
        direct, indirect = indices["sobol_total_ind"].value, paths.indirect_index.value
    proxies = {names[position]: association for position, association in paths.proxies.items()}
    if proxies:
        summary = ", ".join(f"{name} ({association:.0%})" for name, association in proxies.items())
        text += (
            " Strongest proxies that the target responds to, by the share of the attribute's"
            f" variation that each predicts: {summary}."
        )
    return diagnosis | {
        "verdict": verdicts[-1] if indirect > direct else verdicts[0],
        "paths": [verdict for verdict in verdicts if verdict not in (_NONE, _UNKNOWN)],
        "text": text,
        "proxies": [Proxy(feature=name, association=value) for name, value in proxies.items()],
        "carried": _serialize_index(paths.indirect_index, level),
        "predictability": paths.predictability,
    }


def _find_largest_gap(rows: Sequence[Row], attribute: list[str], metric: str) -> float:
    """Return the largest absolute gap whose simultaneous interval excludes zero, or else 0."""
    significant = [
        abs(row.estimate or 0)
        for row in rows
        if row.metric == metric and [*row.attribute] == attribute
        if (row.simultaneous_low or 0) > 0 or (row.simultaneous_high or 0) < 0
    ]
    return max(significant, default=0.0)


def _classify_paths(
    indices: Mapping[str, Inference],
    paths: Paths,
    has_direct_gap: bool,
    has_indirect_gap: bool,
    level: float,
) -> tuple[list[str], str]:
    """Return the verdicts and their reasons.

    The indices detect what a gap cannot: nonlinear effects and interactions.
    """

    def excludes_zero(metrics: Sequence[str], interval_level: float = level) -> bool:
        return any(get_interval(indices[metric], interval_level)[0] > 0 for metric in metrics)

    def is_significant(metrics: Sequence[str]) -> bool:
        # For a binary target, the two direct indices are the same object and count as one test.
        test_count = len({id(indices[metric]) for metric in metrics})
        return excludes_zero(metrics, compute_simultaneous_level(level, test_count))

    direct_low, direct_high = get_interval(indices["sobol_total_ind"], level)
    if has_direct_gap or is_significant(_DIRECT_METRICS):
        main_low, main_high = get_interval(indices["sobol_ind"], level)
        lacks_main_effect = main_high < direct_low / 4 and main_low <= 0.01 * direct_low
        verdict = _JOINT if lacks_main_effect and not has_direct_gap else _DIRECT
        manner = "directly" if verdict == _DIRECT else "only jointly with other inputs"
        text = (
            f"It acts {manner}: with the other inputs held fixed, it accounts for"
            f" {_format_index(indices['sobol_total_ind'], level)}."
        )
        if direct_low == 0 and not has_direct_gap:
            text += " The evidence is in the target's distribution rather than its mean."
        if has_indirect_gap or get_interval(paths.indirect_index, level)[0] > _MIN_INDIRECT_INDEX:
            return [verdict, _INDIRECT], (
                f"{text} It also acts through other inputs: if the target were blind to it, it"
                f" would still explain about {_format_percent(paths.indirect_index.value)}."
            )
        return [verdict], f"{text} No path through other inputs was detected."
    if paths.predictability >= MAX_PREDICTABILITY and not paths.is_ignored:
        return [_UNKNOWN], (
            "Cannot tell whether it acts directly: the other inputs all but determine it, so there"
            " are no like rows to compare."
        )
    bound = f"A direct path accounts for at most {_format_percent(direct_high)}."
    lacks_direct_path = direct_high <= _EQUIVALENCE_MARGIN and not excludes_zero(_DIRECT_METRICS)
    if has_indirect_gap or (lacks_direct_path and is_significant(_OVERALL_METRICS)):
        return [_INDIRECT], f"It acts through other inputs. {bound}"
    is_negligible = get_interval(indices["sobol"], level)[1] <= _EQUIVALENCE_MARGIN
    if lacks_direct_path and is_negligible and not excludes_zero(_OVERALL_METRICS):
        return [_NONE], f"No influence was detected. {bound}"
    question = "by which path" if is_significant(_OVERALL_METRICS) else "whether"
    text = f"The intervals cannot tell {question} it acts. {bound} More rows would help."
    return [_UNKNOWN], text


def _serialize_index(index: Inference, level: float) -> Estimated:
    low, high = get_interval(index, level)
    return {"estimate": index.value, "low": low, "high": high}


def _format_index(index: Inference, level: float) -> str:
    low, high = map(_format_percent, get_interval(index, level))
    return f"{_format_percent(index.value)} ({low} to {high})"


def _format_percent(proportion: float) -> str:
    if proportion < 0.0001:
        return "0%" if proportion < 1e-8 else f"{proportion:.4%}"
    return f"{proportion:.1%}" if proportion >= 0.01 else f"{proportion:.2%}"

"""The one path from a table to a result: load, estimate, suppress, summarise and gate."""

import math
import os
from collections.abc import Mapping
from dataclasses import replace
from importlib import import_module
from typing import Literal, NamedTuple

from evenhand._analyses import Analysis, Estimation
from evenhand._analyses.breakdown import validate_stratum_count
from evenhand._data.dataset import Dataset
from evenhand._options import RemedyOptions, TableOptions
from evenhand._parallel import use_workers
from evenhand._pipeline.gate import judge_gate
from evenhand._pipeline.head_counts import count_distinct_people
from evenhand._pipeline.summaries import describe_frontiers, summarize_gaps
from evenhand._pipeline.suppression import suppress_amounts
from evenhand._results.document import ResultDocument
from evenhand._version import __version__
from evenhand.details import Run, ValueRecord


class _Kind(NamedTuple):
    """The `module` of an analysis, and what its rows compare.

    Figures of groups are counted in people, suppressed and gated. Gaps are also ranked.
    """

    module: str
    compares: Literal["gaps", "ratios", "rules", "inputs"]


_KINDS = {
    "audit": _Kind("audit", "gaps"),
    "impact": _Kind("impact", "ratios"),
    "pay": _Kind("pay", "gaps"),
    "raises": _Kind("pay.raises", "gaps"),
    "rule": _Kind("rules.remedy", "rules"),
    "sensitivity": _Kind("sensitivity", "inputs"),
}


def run_analysis(name: str, data: object, options: TableOptions) -> ResultDocument:
    """Run the analysis of the public function `name` on `data`."""
    kind, analysis = _load_analysis(name, options)
    with use_workers(options.jobs, options.scheduler):
        estimation = analysis.estimate_table(open_table(name, data, options), options)
        notes = estimation.table.notes + estimation.notes
        run = _record_run(name, estimation, options)
        result = ResultDocument(
            estimation.rows, notes, run, estimation.details, estimation.people, estimation.rule
        )
        if kind.compares != "inputs":
            run["adverse"] = estimation.adverse
        if kind.compares in ("gaps", "ratios"):
            return _conclude(result, estimation, kind, options.level)
        return result


def open_table(name: str, data: object, options: TableOptions) -> Dataset:
    """Open `data` for the analysis `name`, or raise its questions."""
    table = _load_analysis(name, options)[1].open_table(data, options)
    validate_stratum_count(table)
    return table


def _load_analysis(name: str, options: TableOptions) -> tuple[_Kind, Analysis[TableOptions]]:
    """Import only the analysis that runs, since some take longer to load than others to finish."""
    if isinstance(options, RemedyOptions):
        name = "raises" if options.prediction is None else "rule"
    return _KINDS[name], import_module(f"evenhand._analyses.{_KINDS[name].module}")


def _conclude(
    result: ResultDocument, estimation: Estimation, kind: _Kind, level: float
) -> ResultDocument:
    """Suppress amounts first, so that nothing derived from the rows can disclose them."""
    table, models = estimation.table, estimation.models
    result = unsuppressed = count_distinct_people(result, table, models)
    for source in dict.fromkeys([table, table.with_unlabelled]):
        result = suppress_amounts(result, source)
    details = result.details | estimation.summarize(result.rows)
    if kind.compares == "gaps":
        negated = [model.label for model in models if model.is_negated]
        summaries = summarize_gaps(result.rows, estimation.adverse, negated)
        details["worst_off"], details["largest_gap"] = summaries
    if len(models) > 1:
        labels = [model.label for model in models]
        details["trade_offs"] = describe_frontiers(result.rows, labels, estimation.limits)
    if estimation.limits:
        details["gate"] = judge_gate(estimation, unsuppressed.rows, result.rows, details, level)
    return replace(result, notes=list(dict.fromkeys(result.notes)), details=details)


def _record_run(name: str, estimation: Estimation, options: TableOptions) -> Run:
    table, values = estimation.table, dict[str, ValueRecord]()
    for role, column in table.value_columns.items():
        values[role] = ValueRecord(
            name=column.name, kind=column.kind, positive=column.positive, classes=[*column.classes]
        )
        if column.reversal_offset is not None:
            values[role]["reversed"] = True
    arguments = options.as_dict() | table.array_names
    return {
        "version": __version__,
        "analysis": name,
        "seed": options.seed,
        "level": options.level,
        **table.run_record,
        "values": values,
        "options": {keyword: _record_value(value) for keyword, value in arguments.items()},
        **estimation.run,
    }


def _record_value(value: object) -> object:
    """Return an option's `value` in JSON's types. An estimator or function gives its name."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Mapping):
        return {str(key): _record_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset | range):
        return list(map(_record_value, value))
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if callable(value) or hasattr(value, "fit") or hasattr(value, "predict"):
        return getattr(value, "__name__", type(value).__name__)
    return str(value)

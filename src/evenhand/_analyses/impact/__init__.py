"""Selection or scoring rates and impact ratios, as a bias audit needs them."""

from evenhand._analyses import Estimation, RatioSource
from evenhand._analyses.breakdown import describe_membership
from evenhand._analyses.impact.selections import list_steps
from evenhand._analyses.impact.table import measure_impact
from evenhand._analyses.limits import parse_limits
from evenhand._data.dataset import Dataset
from evenhand._data.questions import Requirements, read_declared
from evenhand._data.questions.meanings import resolve_adverse
from evenhand._errors import InputError
from evenhand._options import ImpactOptions
from evenhand._results.notes import describe_direction


def open_table(data: object, options: ImpactOptions) -> Dataset:
    _parse_gate(options)
    requirements = Requirements(
        values=("decision", "score"), roles={"use_features": False}, direction=True
    )
    table = read_declared(data, options, requirements)
    for role, column in table.value_columns.items():
        if role == "score" and column.kind == "classes":
            raise InputError(
                f"The score {column.name!r} does not hold numbers. Give it as decision, and say "
                "with positive which value means selected."
            )
        if role != "score" and column.kind != "binary":
            values = ", ".join(column.classes[:10]) or "many numbers"
            raise InputError(
                f"The decision {column.name!r} is not yes or no: its values are {values}. Say with "
                "positive which value means selected, or give a column of numbers as score. If it "
                "counts those selected, give the column of head counts as applicants."
            )
    return table


def estimate_table(table: Dataset, options: ImpactOptions) -> Estimation:
    adverse = bool(resolve_adverse(table, options))
    steps = list_steps(table, options, adverse)
    rows, notes, details = measure_impact(table, options, steps)
    details |= describe_membership(table, lambda other: measure_impact(other, options, steps)[0])
    if options.adverse is None and not options.reverse_score:
        column = next(iter(table.value_columns.values()))
        notes.insert(0, describe_direction(column.name, column.positive, adverse))
    return Estimation(
        table=table,
        rows=rows,
        notes=notes,
        details=details,
        adverse=adverse,
        limits=_parse_gate(options),
        ratio_sources=[RatioSource(table, steps, exclude_small=options.exclude_small)],
    )


def _parse_gate(options: ImpactOptions) -> dict[str, float]:
    optional = {"pooled_impact_ratio": options.by, "standardised_difference": options.score}
    metrics = ["impact_ratio", *(name for name, column in optional.items() if column is not None)]
    return parse_limits(options.gate, metrics, options.baseline is not None)

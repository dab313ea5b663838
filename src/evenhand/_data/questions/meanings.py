"""Questions about what a column's values mean: direction, reference, totals, blanks and codes."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np

from evenhand._arrays import Floats
from evenhand._data.dataset import Dataset
from evenhand._data.roles import get_base_role
from evenhand._data.rows import Grouping
from evenhand._data.totals import is_total_label
from evenhand._data.values import ValueColumn
from evenhand._errors import Answer, InputError, Question
from evenhand._io.options import split_by_column
from evenhand._io.text import format_label, parse_booleans
from evenhand._options import TableOptions
from evenhand._phrasing import list_names
from evenhand._vocabulary import find_male_label, has_word, is_recognized, recognize_adverse

_MAX_SAMPLED_ROWS = 5_000
# A score runs backwards if its AUC is under the first number, and this many standard errors
# under one half.
_MAX_BACKWARD_AUC, _MIN_BACKWARD_Z = 0.45, 4

_MAX_REFERENCE_ANSWERS = 5

# The proportion of blanks that raises the question, by whether the column has a label for no.
_MIN_BLANK_PROPORTION = {True: 0.2, False: 0.02}
_MIN_BLANK_COUNT = 3

_CODE_PATTERN = re.compile(r"-?(?:(\d)\1{2,}|9+[789])|-[1-9]|-(\d)\2")
_MIN_REPEATS = 3
# With fewer distinct values, a column may be a scale with uneven steps.
_MIN_QUANTITY_VALUES = 10
# A value's distance from the rest, in multiples of their range, from which it is suspect: if it is
# written as codes are; if it may also end a heavy tail, as a top-coded amount does; and otherwise.
_MIN_CODE_DISTANCE, _MIN_TAIL_DISTANCE, _MIN_OTHER_DISTANCE = 0.1, 2, 5
# The range of a heavy-tailed column's distinct values, over that of their lower half.
_HEAVY_TAIL_RATIO = 5
# A code within the range occurs this many times as often as any of its neighbours.
_MIN_SPIKE_RATIO = 10
# In a feature, the codes must move the regression's gap by this many standard errors.
_MIN_SHIFT = 0.5


def resolve_adverse(dataset: Dataset, options: TableOptions) -> bool | None:
    """Return whether more is a harm: as declared, or else as recognised, or None if neither."""
    first, *others = dataset.value_columns.values()
    if (declared := getattr(options, "adverse", None)) is not None:
        if first.kind == "classes":
            raise InputError(
                f"adverse needs to know which class of {first.name!r} is meant. Say which with "
                "positive=."
            )
        return bool(declared)
    if "score" in dataset.value_columns:
        if getattr(options, "reverse_score", None) or is_recognized(first.name, "merit_score"):
            return False
    elif first.reversal_offset is not None:
        return None
    # A prediction's labels, or a later stage's, mean what the first column's do. A score need not.
    columns = [first, *(column for column in others if column.kind == "binary")]
    directions = set(map(_recognize_direction, columns)) - {None}
    return directions.pop() if len(directions) == 1 else None


def _recognize_direction(column: ValueColumn) -> bool | None:
    if column.kind == "classes":
        return None
    return recognize_adverse(column.name, column.positives, column.negatives)


def ask_about_direction(dataset: Dataset, options: TableOptions) -> Iterator[Question]:
    """Ask whether the first value column is a benefit or a harm, unless that is known."""
    column = next(iter(dataset.value_columns.values()))
    is_usable = column.kind == "binary" or "decision" not in dataset.value_columns
    if column.kind == "classes" or not is_usable or resolve_adverse(dataset, options) is not None:
        return
    subject = f"{column.positive!r} in" if column.kind == "binary" else "a high value of"
    subject = "being counted in" if dataset.roles.is_aggregated else subject
    evidence = f"The result depends on whether {subject} {column.name!r} is good for a person."
    answers = [
        Answer("it is a benefit", {"adverse": False}),
        Answer("it is a harm", {"adverse": True}),
    ]
    if "score" in dataset.value_columns and (has_word(column.name, "rank") or _is_ranking(dataset)):
        answers.insert(0, Answer("it is a rank, of which 1 is best", {"reverse_score": True}))
    yield Question("direction", [column.name], evidence, answers)


def _is_ranking(dataset: Dataset) -> bool:
    scores = dataset.largest_partition_rows.values["score"]
    return bool(np.array_equal(np.sort(scores), np.arange(1, len(scores) + 1)))


def ask_about_score_order(dataset: Dataset) -> Iterator[Question]:
    """Ask if a prediction is clearly lower where the outcome is positive."""
    outcome = dataset.value_columns.get("outcome")
    declared = dataset.roles.declared
    is_declared = declared.reverse_score is not None or declared.prediction_positive is not None
    if outcome is None or outcome.kind != "binary" or is_declared:
        return
    for role, column in dataset.value_columns.items():
        if get_base_role(role) != "prediction":
            continue
        rows = dataset.largest_partition_rows.take_evenly(_MAX_SAMPLED_ROWS)
        auc, z = _compute_auc(rows.values[role], rows.values["outcome"], rows.sample.sample_count)
        if auc > _MAX_BACKWARD_AUC or z > -_MIN_BACKWARD_Z:
            continue
        evidence = (
            f"The prediction {column.name!r} runs backwards: it is lower where {outcome.name!r} is"
            f" {outcome.positive!r} (AUC {auc:.2f})."
        )
        reverse = Answer("a lower score predicts that outcome", {"reverse_score": True})
        if column.kind == "binary":
            inverted = {"prediction_positive": column.negatives}
            reverse = Answer("its other label predicts that", inverted)
        answers = [reverse, Answer("it is meant as it stands", {"reverse_score": False})]
        yield Question("score_order", [column.name], evidence, answers)


def _compute_auc(scores: Floats, outcomes: Floats, counts: Floats) -> tuple[float, float]:
    """Return the AUC and Mann and Whitney's z statistic, without the correction for ties."""
    ranks = np.unique(scores, return_inverse=True)[1]
    positives, negatives = (np.bincount(ranks, counts * side) for side in (outcomes, 1 - outcomes))
    if not (pair_count := positives.sum() * negatives.sum()):
        return 0.5, 0.0
    auc = positives @ (negatives.cumsum() - negatives / 2) / pair_count
    return float(auc), float((auc - 0.5) * np.sqrt(12 * pair_count / (counts.sum() + 1)))


def recognize_men(dataset: Dataset) -> dict[str, str]:
    """Return the men's label in each sensitive column that has no reference and leaves no doubt."""
    return {
        name: label
        for name, grouping in _list_sensitive_columns(dataset)
        if name not in dataset.references
        and (label := find_male_label(_list_nonempty_labels(grouping)))
    }


def ask_for_reference(dataset: Dataset) -> Iterator[Question]:
    """The law gives a pay gap in per cent of men's pay, however few they are. Once the men are
    known, any other sensitive column takes its largest group."""
    columns = _list_sensitive_columns(dataset)
    if any(find_male_label(_list_nonempty_labels(grouping)) for _, grouping in columns):
        return
    references = dict(dataset.references)
    for name, grouping in columns:
        if name in references:
            continue
        labels = _list_nonempty_labels(grouping)
        evidence = (
            f"A pay gap is in per cent of the reference group's pay, which in law is men's. The"
            f" labels of {name!r} are {list_names(labels)}."
        )
        answers = [
            Answer(
                f"the reference is {label!r}",
                {"reference": references | {name: label} if columns[1:] else label},
            )
            for label in labels[:_MAX_REFERENCE_ANSWERS]
        ]
        references[name] = labels[0]
        yield Question("reference", [name], evidence, answers)


def ask_about_totals(dataset: Dataset, options: TableOptions) -> Iterator[Question]:
    """Ask about a majority group that is labelled as a total. An exact sum is already dropped."""
    for name, grouping in _list_sensitive_columns(dataset):
        for [label], size in zip(grouping.labels, grouping.sample_counts, strict=True):
            if 2 * size < sum(grouping.sample_counts) or name in dataset.roles.categorical:
                continue
            if is_total_label(label):
                column = name.replace('"', '""')
                condition = f""""{column}" <> '{label.replace("'", "''")}'"""
                condition = f"({options.where}) and {condition}" if options.where else condition
                evidence = (
                    f"{label!r} in {name!r} outnumbers the other groups, but is not their sum."
                )
                answers = [
                    Answer("it is a total", {"where": condition}),
                    Answer("it is a group", {"categorical": [*dataset.roles.categorical, name]}),
                ]
                yield Question("total", [name], evidence, answers)


def _list_sensitive_columns(dataset: Dataset) -> list[tuple[str, Grouping]]:
    return list(zip(dataset.sensitive, dataset.groupings, strict=False))


def _list_nonempty_labels(grouping: Grouping) -> list[str]:
    return [
        label for [label], size in zip(grouping.labels, grouping.sample_counts, strict=True) if size
    ]


def ask_about_blanks(dataset: Dataset, options: TableOptions) -> Iterator[Question]:
    """Ask whether many blank decisions or outcomes mean no. Beside a prediction, a blank outcome
    is one that is not known yet."""
    if (
        options.blanks is not None
        or dataset.roles.is_aggregated
        or "prediction" in dataset.value_columns
    ):
        return
    for role in ("decision", "outcome"):
        blank_count = dataset.run_record["rows_dropped"].get(f"missing {role}", 0)
        if (
            blank_count < _MIN_BLANK_COUNT
            or (column := dataset.value_columns[role]).kind != "binary"
        ):
            continue
        proportion = blank_count / (blank_count + dataset.row_count)
        if proportion >= _MIN_BLANK_PROPORTION[_has_negative_label(column)]:
            evidence = (
                f"The {role} {column.name!r} is blank in {blank_count:,} rows ({proportion:.0%}),"
                f" beside {list_names(column.classes)}."
            )
            answers = [
                Answer(f"a blank means not {column.positive!r}", {"blanks": "negative"}),
                Answer("it means unknown", {"blanks": "exclude"}),
            ]
            yield Question("blanks", [column.name], evidence, answers)


def _has_negative_label(column: ValueColumn) -> bool:
    directions = {recognize_adverse("", [label]) for label in column.classes}
    return parse_booleans(column.classes) is not None or directions >= {True, False}


def ask_about_codes(
    dataset: Dataset, options: TableOptions, leaked: Collection[str]
) -> Iterator[Question]:
    """Ask about numbers such as 9999 that may mean "not known".

    A column that `unknown` or `missing` names has had its codes declared. The `leaked` features
    are treated as excluded.
    """
    shared, declared = split_by_column(options.missing)
    declared = {
        dataset.resolve_column(name, "missing"): values for name, values in declared.items()
    }
    if options.unknown is None and (codes := _find_group_codes(dataset, declared)):
        unknown = codes if len(dataset.sensitive) > 1 else next(iter(codes.values()))
        answers = [
            Answer("that means not stated", {"unknown": unknown}),
            Answer("it is a real value", {"unknown": []}),
        ]
        yield Question("codes", list(codes), _describe_codes(codes), answers)
    if codes := _find_feature_codes(dataset, declared, leaked):
        no_codes = {name: list[float]() for name in codes}
        alternatives = {
            "that means missing": declared | codes,
            "it is a real value": declared | no_codes,
        }
        answers = [
            Answer(condition, {"missing": [*shared, by_column] if shared else by_column})
            for condition, by_column in alternatives.items()
        ]
        yield Question("codes", list(codes), _describe_codes(codes), answers)


def _describe_codes(codes: Mapping[str, Sequence[float]]) -> str:
    return " ".join(
        f"In {name!r}, {' and '.join(map(format_label, values))} "
        f"{'repeat' if values[1:] else 'repeats'} apart from the other values."
        for name, values in codes.items()
    )


def _find_group_codes(dataset: Dataset, declared: Mapping[str, object]) -> dict[str, list[float]]:
    codes = {}
    for name, grouping in _list_sensitive_columns(dataset):
        if name in declared or name in dataset.roles.categorical:
            continue
        if name in dataset.roles.cuts:
            codes[name] = find_missing_codes(dataset.read_uncut(name))
        elif all(re.fullmatch(r"-?\d+", label) for [label] in grouping.labels):
            labels = np.array([float(label) for [label] in grouping.labels])
            codes[name] = find_missing_codes(labels.repeat(_MIN_REPEATS), are_labels=True)
    return {name: values for name, values in codes.items() if values}


def _find_feature_codes(
    dataset: Dataset, declared: Mapping[str, object], leaked: Collection[str]
) -> dict[str, list[float]]:
    is_numeric = [
        feature.levels is None and feature.name not in declared for feature in dataset.features
    ]
    outcome = dataset.value_columns.get("outcome") or dataset.value_columns.get("pay")
    is_amount = outcome is not None and outcome.kind == "continuous"
    if outcome is None or not dataset.roles.has_groups or not (any(is_numeric) or is_amount):
        return {}
    # Imported here, so that an audit without features does not load SciPy's sparse package.
    from evenhand._data.questions.leakage import GapRegression

    regression, codes = GapRegression(dataset, leaked), {}
    if is_amount and outcome.name not in declared:
        values = find_missing_codes(regression.outcome)
        codes[outcome.name] = [
            value for value in values if _CODE_PATTERN.fullmatch(format_label(value))
        ]
    date_columns = dataset.date_columns
    for index in np.flatnonzero(is_numeric).tolist():
        if (name := dataset.features[index].name) not in date_columns:
            values = find_missing_codes(regression.rows.features[:, index])
            if values and regression.compute_shift(index, values) >= _MIN_SHIFT:
                codes[name] = values
    return {name: values for name, values in codes.items() if values}


def find_missing_codes(values: Floats, are_labels: bool = False) -> list[float]:
    """Return the repeated `values` that lie far outside the rest, or that are written as codes
    are and stand apart.

    >>> find_missing_codes(np.array([*range(18, 90), 8888, 8888, 8888.0]))
    [8888]
    """
    distinct, counts = np.unique(values[~np.isnan(values)], return_counts=True)
    is_repeated = (counts >= _MIN_REPEATS) & (distinct % 1 == 0) & (distinct != 0)
    is_conventional = is_repeated.copy()
    is_conventional[is_repeated] = [
        _CODE_PATTERN.fullmatch(format_label(value)) is not None or (are_labels and value == 9)
        for value in distinct[is_repeated].tolist()
    ]
    rest = distinct[~is_conventional]
    if len(rest) < 2:
        return []
    # A scale may simply go on by another step.
    is_heavy_tailed = rest[-1] - rest[0] > _HEAVY_TAIL_RATIO * (np.median(rest) - rest[0])
    min_distance = _MIN_TAIL_DISTANCE if is_heavy_tailed else _MIN_CODE_DISTANCE
    margin = max(min_distance * (rest[-1] - rest[0]), 2 * np.median(np.diff(rest)))
    is_outside = np.maximum(distinct - rest[-1], rest[0] - distinct) > margin
    is_wrong_sign = (distinct < 0) & (rest[0] >= 0) & (len(rest) >= _MIN_QUANTITY_VALUES)
    neighbours = np.pad(counts, 1, mode="edge")
    is_spike = counts >= _MIN_SPIKE_RATIO * np.maximum(neighbours[:-2], neighbours[2:])
    is_code = is_conventional & (is_outside | is_wrong_sign | (is_spike & (distinct > 100)))
    if len(rest := distinct[~is_code]) >= _MIN_QUANTITY_VALUES:
        for end, others in ((rest[0], rest[1:]), (rest[-1], rest[:-1])):
            if np.abs(others - end).min() > _MIN_OTHER_DISTANCE * (others[-1] - others[0]):
                is_code |= is_repeated & (distinct == end)
    return [int(value) for value in distinct[is_code]]

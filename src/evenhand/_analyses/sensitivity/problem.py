"""The arrays that define a sensitivity problem, built from a table and the user's options."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import narwhals as nw
import numpy as np

from evenhand._analyses.sensitivity.column import MAX_DISCRETE_VALUES, Column, compute_mid_ranks
from evenhand._analyses.sensitivity.user_model import UserModel, apply_threshold
from evenhand._arrays import Floats, Ints
from evenhand._data.dataset import Dataset
from evenhand._data.rows import Feature
from evenhand._errors import InputError
from evenhand._io.text import format_label, match_labels
from evenhand._options import SensitivityOptions
from evenhand._phrasing import list_names
from evenhand._stats.estimate import NotEstimable
from evenhand._stats.intervals import Inference
from evenhand._stats.sampling import Sample

# One input or a set of inputs, as positions in `Problem.columns`.
Subset = tuple[int, ...]
ResultsByMetric = dict[str, Inference | NotEstimable]

_LOSSES = {"squared": np.square, "absolute": np.abs}
_MAX_TOTAL_COUNT = 20_000_000
_MAX_NUMERIC_GROUPS = 12


@dataclass(frozen=True)
class Groups:
    """`codes` has each row's index into `labels`, or -1 if its value is missing.

    With `is_median_split`, the two groups are the halves of a numeric input.
    """

    codes: Ints
    labels: Sequence[tuple[str, ...]]
    reference: int
    is_median_split: bool = False


@dataclass(frozen=True, kw_only=True)
class Problem:
    """The inputs (`names`, `columns`) and the `target`, with one row for each person.

    `model` is None if the target is a column of the table. `sensitive` has each sensitive input
    and then their set. `other_subsets` has the remaining inputs, if their indices are requested.
    """

    names: Sequence[str]
    columns: Sequence[Column]
    target: Floats
    sample: Sample
    model: UserModel | None
    outcome: Column | None
    loss: Floats | NotEstimable
    sensitive: Mapping[Subset, Groups | NotEstimable]
    other_subsets: Sequence[Subset]
    metrics: Sequence[str]
    sample_rows: int
    seed: int


def build_problem(table: Dataset, options: SensitivityOptions, metrics: Sequence[str]) -> Problem:
    """Inputs are sorted by name, so that the table's column order cannot affect a result."""
    rows, row_indices = table.load_rows(), _expand_counts(table)
    expanded = rows.sample.take(row_indices)
    sample = Sample(len(row_indices), expanded.weights, None, expanded.clusters)
    features = sorted(table.features, key=lambda feature: feature.name)
    names = [feature.name for feature in features]
    values = dict(zip((feature.name for feature in table.features), rows.features.T, strict=True))
    columns = [
        Column.from_values(values[feature.name][row_indices], feature.levels is not None)
        for feature in features
    ]
    model = outcome = None
    if options.model is None:
        target = apply_threshold(_read_target(table), options.threshold)[row_indices]
    else:
        model = _wrap_model(table, options, names).take(row_indices)
        target = model.baseline
    if "outcome" in table.value_columns:
        has_classes = table.value_columns["outcome"].kind == "classes"
        outcome = Column.from_values(rows.values["outcome"][row_indices], has_classes)
    subset = tuple(names.index(name) for name in table.sensitive)
    groups = [_build_groups(table, features[index], columns[index], sample) for index in subset]
    sensitive: dict[Subset, Groups | NotEstimable] = {
        (index,): _cross_groups([member]) for index, member in zip(subset, groups, strict=True)
    }
    others = [(names.index(name),) for name in values if name not in table.sensitive]
    return Problem(
        names=names,
        columns=columns,
        target=target,
        sample=sample,
        model=model,
        outcome=outcome,
        loss=_compute_loss(table, row_indices, target, options.loss),
        sensitive=sensitive | {subset: _cross_groups(groups)},
        other_subsets=others if options.all_inputs else [],
        metrics=metrics,
        sample_rows=options.sample_rows,
        seed=options.seed,
    )


def is_constant(values: Floats) -> bool:
    """Return whether all `values` are equal up to rounding error."""
    return bool(np.ptp(values) <= 1e-14 * np.abs(values).max())


def _expand_counts(table: Dataset) -> Ints:
    """Return row indices in which a row with count m appears m times."""
    counts = table.load_rows().sample.counts
    if counts is None:
        return np.arange(table.row_count)
    if counts.sum() > _MAX_TOTAL_COUNT:
        raise InputError(
            f"The counts add up to {counts.sum():,.0f}, and sensitivity takes at most"
            f" {_MAX_TOTAL_COUNT:,}. Give a random sample of the people."
        )
    return np.repeat(np.arange(table.row_count), counts.astype(int))


def _build_groups(table: Dataset, feature: Feature, column: Column, sample: Sample) -> Groups:
    """The default reference is the lower half of a median split, or else the largest group."""
    name, levels, references = feature.name, feature.levels, table.references
    values = column.values[~np.isnan(column.values)]
    is_median_split = levels is None and len(values) > _MAX_NUMERIC_GROUPS
    codes = np.where(column.codes < len(values), column.codes, -1)
    if is_median_split:
        ranks = compute_mid_ranks(np.bincount(column.codes, sample.sample_weight)[: len(values)])
        median_code = int(np.clip(np.searchsorted(ranks, 0.5), 1, len(values) - 1))
        codes, median = np.where(codes < 0, -1, codes >= median_code), f"{values[median_code]:,.6g}"
        is_date = name in table.date_columns
        labels = ["earlier", "later"] if is_date else [f"under {median}", f"{median} and over"]
    else:
        labels = [
            levels[int(value)] if levels else format_label(value) for value in values.tolist()
        ]
    reference = 0 if is_median_split else int(np.argmax(np.bincount(codes + 1, minlength=2)[1:]))
    if name in references:
        if not (matches := match_labels(references[name], labels)):
            raise InputError(
                f"The reference {references[name]!r} is not a group of {name!r}. Give one of"
                f" {list_names(labels)}."
            )
        reference = labels.index(matches[0])
    return Groups(codes, [(label,) for label in labels], reference, is_median_split)


def _cross_groups(members: Sequence[Groups]) -> Groups | NotEstimable:
    """Return the observed combinations of the `members`' groups.

    The reference is the combination of their references if it occurs, or else the largest.
    """
    if math.prod(len(member.labels) for member in members) > MAX_DISCRETE_VALUES:
        return NotEstimable(f"there are over {MAX_DISCRETE_VALUES} groups")
    if len(members) == 1:
        return members[0]
    if any(member.is_median_split for member in members):
        return NotEstimable("a combination has groups only if each of its inputs has few values")
    rows = np.flatnonzero(np.all([member.codes >= 0 for member in members], axis=0))
    if not len(rows):
        return NotEstimable("no row has a value for each of the inputs")
    cells = Column.from_columns([Column.from_values(member.codes[rows]) for member in members])
    codes = np.full(len(members[0].codes), -1)
    codes[rows] = cells.codes
    labels = [
        tuple(member.labels[member.codes[row]][0] for member in members)
        for row in rows[cells.example_rows]
    ]
    label = tuple(member.labels[member.reference][0] for member in members)
    reference = labels.index(label) if label in labels else int(np.argmax(cells.counts))
    return Groups(codes, labels, reference)


def _wrap_model(table: Dataset, options: SensitivityOptions, names: Sequence[str]) -> UserModel:
    """Wrap `options.model` with the lists of columns that it may have been fitted on."""
    frame, outcome = table.to_user_frame(), table.value_columns.get("outcome")
    features = table.resolve_columns(options.features, "features")
    withheld = {
        name
        for option in ("exclude", "counts", "weights", "cluster")
        for name in table.resolve_columns(getattr(options, option), option)
        if name not in names
    }
    withheld |= {outcome.name} if outcome else set()
    available = [
        name
        for name in map(str, nw.from_native(frame).columns)
        if name not in withheld and (options.features is None or name in (*names, *features))
    ]
    # Many models are fitted without the sensitive columns.
    nonsensitive = [name for name in available if name not in table.sensitive]
    candidates = [features] if features and set(features) == set(available) else []
    candidates += [available, features or nonsensitive]
    positive = outcome.positives if outcome and options.positive is None else options.positive
    return UserModel(options.model, frame, names, candidates, positive, options.threshold)


def _read_target(table: Dataset) -> Floats:
    column = table.value_columns["target"]
    if column.kind == "classes":
        raise InputError(
            f"The target {column.name!r} has the labels {list_names(column.classes)}. Say which"
            " counts as 1 with positive."
        )
    return np.asarray(table.load_rows().values["target"], dtype=float)


def _compute_loss(table: Dataset, rows: Ints, target: Floats, loss: str) -> Floats | NotEstimable:
    """Return the named `loss` of `target` against the outcome of `rows`."""
    outcome = table.value_columns.get("outcome")
    if outcome is None or outcome.kind == "classes":
        return NotEstimable("a loss needs a numeric or yes-or-no outcome; choose a positive class")
    if outcome.kind == "binary" and not 0 <= target.min() <= target.max() <= 1:
        return NotEstimable("the target is not a probability, so its errors need a threshold")
    losses = _LOSSES[loss](target - table.load_rows().values["outcome"][rows])
    return NotEstimable("the loss is constant") if is_constant(losses) else losses

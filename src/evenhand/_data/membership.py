"""The groups of a table that gives them as probabilities, for all rows or for some.

One pass estimates the mixing matrix m, whose column k has the mean probabilities b of the members
of group k (see `_stats.membership`). A group with enough known members gives that column directly,
so its probabilities need not be calibrated. For any other, calibration implies
m[j, k] = E[b_j b_k] / E[b_k]. Both hold if some groups are recorded more often than others, which
calibration among the unrecorded rows alone would not.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from evenhand._arrays import Bools, Floats, safe_divide
from evenhand._data.column_statistics import ColumnStatistics, Level
from evenhand._data.encoding import ROUNDING_ERROR, as_coded, as_numbers, get_design, read_batch
from evenhand._data.groups import find_reference
from evenhand._data.roles import MAX_MEMBERSHIP_GROUPS, ResolvedRoles
from evenhand._data.rows import Grouping, Rows
from evenhand._data.schema import Schema
from evenhand._errors import InputError
from evenhand._io.source import Partition
from evenhand._io.text import to_key
from evenhand._phrasing import format_count, list_names
from evenhand._stats.sampling import EstimatedMembership
from evenhand.details import InferredGroup

# The smallest eigenvalue of m is the proportion of the variation in group that b explains.
_MIN_EIGENVALUE = 0.01
# Known members times that proportion. This many estimate it to within a tenth.
_MIN_INFORMATIVE_MEMBERS = 25
# Calibration is checked from this many known members. It fails beyond both the number of standard
# errors and the difference in mean probability.
_MIN_CHECKED_MEMBERS, _Z_THRESHOLD, _CALIBRATION_TOLERANCE = 10, 3, 0.02
# A feature with this correlation with the remainder, which never exceeds it, is a part of it.
_MIN_REMAINDER_CORRELATION = 0.3


@dataclass(frozen=True, eq=False)
class ProbabilitySums:
    """Sums that add over partitions, with v = (the named probabilities, the remainder, 1).

    The first three are by the key of the known label, with None for the rows that have none.

    Attributes:
        products: The weighted sum of the outer products v v'.
        squared_weights: The sum of the squared weights of the same rows.
        totals: The sum of v times counts over all used rows.
        feature_sums: By numeric feature x, the weighted sums of x, x², x times the remainder, and
            the indicator that x is negative or exceeds the remainder.
        counts: The rows with a "remainder", the known rows whose probabilities are "uncertain",
            and the sample count of the rows "dropped" for having no group.
    """

    products: dict[str | None, Floats] = field(default_factory=dict)
    squared_weights: dict[str | None, float] = field(default_factory=dict)
    totals: dict[str | None, Floats] = field(default_factory=dict)
    feature_sums: dict[str, Floats] = field(default_factory=dict)
    counts: Counter[str] = field(default_factory=Counter)

    @classmethod
    def from_parts(cls, parts: Iterable[ProbabilitySums]) -> ProbabilitySums:
        merged = cls()
        for part in parts:
            for sums, terms in zip(vars(merged).values(), vars(part).values(), strict=True):
                for name, term in terms.items():
                    sums[name] = sums.get(name, 0) + term
        return merged


def sum_partition(schema: Schema, partition: Partition) -> ProbabilitySums:
    roles, batch, sums = schema.roles, read_batch(schema, partition), ProbabilitySums()
    columns = batch.used_columns
    named = np.array([as_numbers(columns[name]) for name in roles.membership.values()])
    ones, remainder = np.ones(named.shape[1]), 1 - named.sum(axis=0)
    design = (get_design(roles, columns, role) for role in ("weights", "counts"))
    weights, counts = (ones if column is None else column for column in design)
    vectors, has_probabilities = np.array([*named, remainder, ones]), ~np.isnan(remainder)
    np.copyto(vectors, 0.0, where=np.isnan(vectors))
    sample_weight = weights * counts * has_probabilities
    row_masks: dict[str | None, Bools] = {None: ones > 0}
    for name in roles.sensitive:
        known = as_coded(columns[name])
        row_masks[None] = known.codes < 0
        for word in set(map(to_key, known.labels)):
            row_masks[word] = known.map_to_rows(
                (to_key(label) == word for label in known.labels), False
            )
    for label, row_mask in row_masks.items():
        rows = slice(None) if row_mask.all() else row_mask
        member_vectors = vectors[:, rows]
        sums.products[label] = member_vectors * sample_weight[rows] @ member_vectors.T
        sums.squared_weights[label] = float(sample_weight[rows] @ weights[rows])
        sums.totals[label] = member_vectors @ counts[rows]
    for name in roles.features:
        if isinstance(column := columns.get(name), np.ndarray):
            values = np.nan_to_num(column)
            is_outside = (values < 0) | (values > vectors[-2] + ROUNDING_ERROR * (len(named) + 1))
            terms = values, values**2, values * vectors[-2], is_outside
            sums.feature_sums[name] = np.array([sample_weight @ term for term in terms])
    is_dropped = batch.is_complete & ~batch.is_used
    all_counts = get_design(roles, batch.columns, "counts")
    is_uncertain = has_probabilities & ~row_masks[None] & (vectors[:-1].max(axis=0) < 1 - 1e-6)
    sums.counts.update(
        remainder=int((remainder > ROUNDING_ERROR * len(named)).sum()),
        uncertain=int(is_uncertain.sum()),
        dropped=int((is_dropped if all_counts is None else all_counts[is_dropped]).sum()),
    )
    return sums


@dataclass(frozen=True, eq=False)
class Membership:
    """The model that turns rows' probabilities into unbiased weights for each group.

    Attributes:
        roles: The keys in `Rows.values` of the named probabilities.
        codes: The group of each known label's key.
        assignment: Maps the named probabilities and the remainder to the groups' probabilities.
        unmixing: The inverse of m.
        is_measured: Whether column k of m is a mean over the known members of k. Otherwise it is
            a mean over all rows with probabilities, weighted by their probability of k.
        weight_totals: The sum of the weights of each of those means.
        uses_known_rows: Whether the probabilities of rows with a known group are used.
        is_needed: False if every row's group is known.
        group_descriptions: Each group's size and calibration check, for the result.
        redundant_features: Default features that are probabilities of unnamed groups.
    """

    grouping: Grouping
    roles: tuple[str, ...]
    codes: dict[str, int]
    assignment: Floats
    unmixing: Floats
    is_measured: Bools
    weight_totals: Floats
    uses_known_rows: bool
    is_needed: bool
    group_descriptions: list[InferredGroup]
    redundant_features: list[str]
    notes: list[str]

    def without_correction(self) -> Membership:
        """Return the model that weights by the uncorrected probabilities, the usual method."""
        totals = np.zeros_like(self.weight_totals)
        return replace(self, unmixing=np.eye(len(totals)), weight_totals=totals)

    def unmix_rows(self, rows: Rows) -> EstimatedMembership:
        """Return the weights of `rows` in each group, as arrays of shape (groups, rows)."""
        named = np.array([rows.values[role] for role in self.roles])
        probabilities = self.assignment @ np.vstack([named, 1 - named.sum(axis=0)])
        is_unknown = rows.groups[0] < 0
        has_probabilities = ~np.isnan(probabilities[0]) & (is_unknown | self.uses_known_rows)
        probabilities[:, ~has_probabilities] = 0
        weights = inferred = unmixed = self.unmixing @ probabilities
        is_member = rows.groups[0] == np.arange(len(self.weight_totals))[:, None]
        if not is_unknown.all():
            inferred = unmixed * is_unknown
            weights = inferred + is_member
        if not self.weight_totals.any():
            return EstimatedMembership(weights, inferred, unmixed, None)
        mean_weights = probabilities
        mean_weights[self.is_measured] = is_member[self.is_measured] & has_probabilities
        mean_weights *= safe_divide(1.0, self.weight_totals)[:, None]
        return EstimatedMembership(weights, inferred, unmixed, mean_weights)


class _Moments(NamedTuple):
    """Two estimates of m: `observed` among known members, and `implied` by calibration.

    For each group, the known members' `effective_sizes` (Kish), the `standard_errors` of the
    diagonal of `observed`, and the sums of the weights behind each estimate.
    """

    observed: Floats
    implied: Floats
    effective_sizes: Floats
    standard_errors: Floats
    observed_totals: Floats
    implied_totals: Floats
    has_unknown_rows: bool

    @classmethod
    def from_sums(
        cls, sums: ProbabilitySums, assignment: Floats, codes: dict[str, int]
    ) -> _Moments:
        """`codes` has the group of each known label whose probabilities are used."""
        count, width = assignment.shape
        transform = np.block([[assignment, np.zeros((count, 1))], [np.zeros(width), 1]])
        # By known group, with the unknown rows last. The last entry of each vector is 1.
        products, squares = np.zeros((count + 1, count + 1, count + 1)), np.zeros(count + 1)
        for word, product in sums.products.items():
            if word is None or word in codes:
                index = -1 if word is None else codes[word]
                products[index] += transform @ product @ transform.T
                squares[index] += sums.squared_weights[word]
        pooled, members = products.sum(axis=0), products[:-1, -1]
        implied = safe_divide(pooled[:-1, :-1], pooled[-1, :-1])
        implied = np.where(assignment.any(axis=1), implied, np.eye(count))
        totals = members[:, -1]
        observed, sizes = (
            safe_divide(members[:, :-1].T, totals),
            safe_divide(totals**2, squares[:-1]),
        )
        mean_squares = safe_divide(np.einsum("kkk->k", products[:-1, :-1, :-1]), totals)
        errors = np.sqrt(safe_divide((mean_squares - observed.diagonal() ** 2).clip(0), sizes))
        has_unknown_rows = bool(products[-1, -1, -1] > 0)
        return cls(observed, implied, sizes, errors, totals, pooled[-1, :-1], has_unknown_rows)


def build_membership(
    roles: ResolvedRoles, statistics: ColumnStatistics, sums: ProbabilitySums
) -> Membership:
    """Estimate m and the groups' sizes.

    Raises:
        InputError: if the probabilities are uninformative, or contradict the known groups.
    """
    [attribute] = roles.attributes
    known = [level for name in roles.sensitive for level in statistics.list_levels(name)]
    labels, assignment, codes, notes = _match_groups(roles, known, sums.counts["remainder"] > 0)
    # Probabilities that were set to 1 for a known group say nothing about the other rows'.
    uses_known_rows = sums.counts["uncertain"] > 0
    moments = _Moments.from_sums(sums, assignment, codes if uses_known_rows else {})
    is_needed, is_inferred = moments.has_unknown_rows, assignment.sum(axis=1) > 0
    explained = _compute_explained(moments.implied, labels, attribute) if is_needed else 0.0
    is_measured = is_inferred & (moments.effective_sizes * explained >= _MIN_INFORMATIVE_MEMBERS)
    mixing = np.where(is_measured, moments.observed, moments.implied)
    if not is_needed:
        mixing = np.eye(len(labels))
        notes = [f"{attribute!r} is known in every row used, so no probability counts."]
    if np.linalg.eigvals(mixing).real.min() < _MIN_EIGENVALUE / 2:
        raise InputError(
            f"The probabilities do not follow the known values of {attribute!r}. Check that"
            " membership gives each group its own column."
        )
    unmixing, known_sizes = np.linalg.inv(mixing), np.zeros(len(labels))
    for level in known:
        known_sizes[codes[level.key]] += level.sample_count
    estimates = known_sizes + unmixing @ assignment @ sums.totals[None][:-1]
    sizes = tuple(map(int, estimates.clip(0).round()))
    reference = sizes.index(max(sizes))
    if attribute in roles.references:
        levels = [Level(to_key(x), x, size, ()) for x, size in zip(labels, sizes, strict=True)]
        reference = levels.index(find_reference(attribute, roles.references[attribute], levels))
    descriptions: list[InferredGroup] = []
    for k, label in enumerate(labels):
        observed, implied = float(moments.observed[k, k]), float(moments.implied[k, k])
        is_checked = is_inferred[k] and moments.effective_sizes[k] >= _MIN_CHECKED_MEMBERS
        tolerance = max(_Z_THRESHOLD * float(moments.standard_errors[k]), _CALIBRATION_TOLERANCE)
        descriptions.append(
            {
                "group": [label],
                "people": sizes[k],
                "known": int(known_sizes[k]),
                "measured": bool(is_measured[k]),
                "observed": observed if is_checked else None,
                "expected": implied if is_checked else None,
                "agrees": abs(observed - implied) <= tolerance if is_checked else None,
            }
        )
    notes += [_format_miscalibration(group) for group in descriptions if group["agrees"] is False]
    return Membership(
        Grouping((attribute,), tuple(zip(labels)), sizes, reference, sums.counts["dropped"]),
        tuple(f"membership:{label}" for label in roles.membership),
        codes,
        assignment,
        unmixing,
        is_measured,
        np.where(is_measured, moments.observed_totals, moments.implied_totals),
        uses_known_rows,
        is_needed,
        descriptions,
        [] if roles.has_named_features else _find_redundant_features(sums),
        notes,
    )


def _match_groups(
    roles: ResolvedRoles, known: Sequence[Level], has_remainder: bool
) -> tuple[list[str], Floats, dict[str, int], list[str]]:
    """Return the groups' labels, and `assignment`, `codes` and `notes` of `Membership`."""
    labels, [name], notes = list(roles.membership), roles.attributes, []
    codes = {to_key(label): index for index, label in enumerate(labels)}
    unnamed = [level for level in known if level.key not in codes]
    unseen = codes.keys() - {level.key for level in known}
    is_misspelt = any(
        {*word.split()} & {*level.key.split()} for word in unseen for level in unnamed
    )
    if len(unnamed) == len(known) > 1 or is_misspelt or (unseen and unnamed and not has_remainder):
        raise InputError(
            f"membership names {list_names(labels)}, but the known values of {name!r} are"
            f" {list_names(level.label for level in known)}. Spell the groups as that column does."
        )
    if not roles.sensitive:
        notes.append(f"There is no column {name!r}, so every group comes from the probabilities.")
    unnamed_labels = [level.label for level in unnamed]
    if has_remainder:
        default = next(
            word for word in ("Other", "Remainder", "Unnamed") if to_key(word) not in codes
        )
        codes |= {level.key: len(labels) for level in unnamed}
        labels.append(unnamed_labels[0] if len(unnamed) == 1 else default)
        merged = f", with those known as {list_names(unnamed_labels)}" * (len(unnamed) > 1)
        notes.append(f"What the probabilities leave over is the group {labels[-1]!r}{merged}.")
    else:
        codes |= {level.key: index for index, level in enumerate(unnamed, len(labels))}
        labels += unnamed_labels
    if not 1 < len(labels) <= 2 * MAX_MEMBERSHIP_GROUPS:
        raise InputError(
            f"With its probabilities, {name!r} has {format_count(len(labels), 'group')}. Give from"
            f" 2 to {2 * MAX_MEMBERSHIP_GROUPS}."
        )
    assignment = np.eye(len(labels), len(roles.membership) + 1)
    assignment[len(roles.membership) + has_remainder :] = 0
    return labels, assignment, codes, notes


def _compute_explained(implied: Floats, labels: list[str], name: str) -> float:
    """Return the smallest eigenvalue of `implied`, or raise if it is under `_MIN_EIGENVALUE`."""
    eigenvalues, eigenvectors = np.linalg.eig(implied)
    if (smallest := float(eigenvalues.real.min())) >= _MIN_EIGENVALUE:
        return smallest
    # The eigenvector is a mixture of groups, of which a smaller group has a larger proportion.
    mixture = np.abs(eigenvectors[:, eigenvalues.real.argmin()])
    label = labels[safe_divide(mixture, implied.mean(axis=1) + 1e-12).argmax()]
    remedy = ", or name one group fewer in membership" * (len(labels) > 2)
    raise InputError(
        f"The probabilities of {label!r} barely vary, or vary only with another group's: they"
        f" explain under {_MIN_EIGENVALUE:.0%} of {name!r}, too little to measure a gap. Give"
        f" sharper probabilities{remedy}."
    )


def _format_miscalibration(group: InferredGroup) -> str:
    remedy = "The correction goes by those people" if group["measured"] else "Estimates may be off"
    return (
        f"People known to be {group['group'][0]!r} have a mean probability of"
        f" {group['observed']:.2f} of being so, where calibration implies {group['expected']:.2f}:"
        f" the probabilities are not calibrated, or the known people are not typical. {remedy}."
    )


def _find_redundant_features(sums: ProbabilitySums) -> list[str]:
    """Return the features that are probabilities of groups which `membership` does not name."""
    pooled = np.sum(list(sums.products.values()), axis=0)
    (remainder_squares, remainder), (_, weight) = pooled[-2:, -2:]
    threshold = _MIN_REMAINDER_CORRELATION**2 * (weight * remainder_squares - remainder**2)
    return [
        name
        for name, (total, squares, products, outside_weight) in sums.feature_sums.items()
        if not outside_weight
        and (covariance := weight * products - total * remainder) > 0
        and covariance**2 > threshold * (weight * squares - total**2)
    ]

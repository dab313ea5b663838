"""The role of each column: as the user declared it, and resolved against the table's header."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from itertools import chain
from typing import Any, TypeVar

from evenhand._errors import InputError
from evenhand._io.options import split_by_column, split_commas, to_list
from evenhand._io.text import format_label, suggest_closest, to_key
from evenhand._options import Names, ReadOptions
from evenhand._phrasing import DisplayNames, list_names
from evenhand._vocabulary import is_recognized

# The value roles that accept a list of columns.
MULTI_COLUMN_ROLES = ("decision", "prediction")
MAX_MEMBERSHIP_GROUPS = 10


@dataclass(frozen=True)
class Roles:
    """The user's arguments about columns and rows. Most fields are the keywords of the same name.

    Attributes:
        values: The column of each value role: outcome, prediction, decision, score, pay or target.
            Further columns of one role follow a colon, as in "prediction:challenger".
        extras: Further numeric columns by role. They are not features, and may be blank.
        sensitive_as: With "inputs", the sensitive columns are the first features and form no
            groups.
    """

    sensitive: str | Collection[object]
    values: Mapping[str, Names | None] = field(default_factory=dict)
    positive: object = None
    reference: object = None
    cuts: object = None
    features: Names | None = None
    exclude: Names | None = None
    where: str | None = None
    weights: str | None = None
    counts: str | None = None
    cluster: Names | None = None
    person: Names | bool | None = None
    duplicates: str | None = None
    unknown: object = None
    blanks: str | None = None
    reverse_score: bool | None = None
    prediction_positive: object = None
    min_group_size: int = 3
    confidential: bool = False
    labels: Mapping[str, object] | None = None
    applicants: str | None = None
    by: Names | None = None
    period: str | None = None
    baseline: object = None
    membership: object = None
    extras: Mapping[str, str] = field(default_factory=dict)
    use_features: bool = True
    sensitive_as: str = "groups"

    @property
    def design(self) -> dict[str, Names | None]:
        """The columns of the sampling design. `applicants` takes the role of `counts`."""
        counts = self.counts if self.applicants is None else self.applicants
        return {"weights": self.weights, "counts": counts, "cluster": self.cluster}

    def list_header_names(self) -> list[str]:
        """Return the column names by which a file's header row is recognized."""
        arguments = self.sensitive, self.features, self.by, *self.values.values()
        entries = chain(*map(to_list, (*arguments, *self.design.values())))
        names = [str(name) for name in entries if name is not None]
        names += _parse_membership(self.membership).values()
        return list(dict.fromkeys([*names, *split_commas(names, lambda _: False)]))

    def get_positive(self, role: str) -> object:
        """Return the values that count as 1 in the column with this `role`, or None."""
        is_overridden = role == "prediction" and self.prediction_positive is not None
        return self.prediction_positive if is_overridden else self.positive


Settings = TypeVar("Settings", Roles, ReadOptions)


def override_fields(settings: Settings, options: Mapping[str, Any]) -> Settings:
    """Return a copy of `settings` with those `options` that are its fields."""
    names = {entry.name for entry in fields(settings)} & options.keys()
    return replace(settings, **{name: options[name] for name in names})


@dataclass(frozen=True)
class Header:
    """A table's column names, matched exactly or else without regard to case and spacing."""

    names: Sequence[str]

    @cached_property
    def _names_by_key(self) -> dict[str, list[str]]:
        names_by_key: dict[str, list[str]] = {}
        for name in self.names:
            names_by_key.setdefault(to_key(name), []).append(name)
        return names_by_key

    def find_column(self, spelling: object, option: str) -> str:
        """Return the column that `spelling` names. `option` is the keyword to cite in an error."""
        name = str(spelling)
        if name in self.names:
            return name
        matches = self._names_by_key.get(to_key(name), [])
        if len(matches) == 1:
            return matches[0]
        if matches:
            message = f"{option} {name!r} may be {list_names(matches)}. Spell it exactly."
            raise InputError(message, option=option)
        raise InputError(
            f"There is no column {name!r}, given as {option}.{suggest_closest(name, self.names)}"
            f" The columns are {list_names(self.names, 30)}.",
            option=option,
        )

    def find_columns(self, spellings: object, option: str) -> list[str]:
        """Return the distinct columns that a name, a list or a comma-separated string names."""
        names = self.split_names(spellings)
        return list(dict.fromkeys(self.find_column(name, option) for name in names))

    def split_names(self, spellings: object) -> list[str]:
        """Return `spellings` as a list, split at the commas that are not part of a column name."""
        return list(
            map(str, split_commas(spellings, lambda name: to_key(name) in self._names_by_key))
        )


@dataclass(frozen=True)
class ResolvedRoles:
    """The `declared` roles, validated and in the table's spelling of each column name.

    Attributes:
        attributes: The sensitive attributes. With `membership` there is one, and the table may
            lack its column. It is then not among `sensitive`.
        design: The columns of "weights", "counts" and a single "cluster".
        cluster_columns: The columns of a cluster that takes several.
        excluded: The reason why each of these columns is not a feature.
        unknown: The labels that mean "not stated", by sensitive column.
        membership: The column of probabilities of each group.
        keeps_unlabelled: Whether rows with a blank outcome are used.
    """

    declared: Roles
    attributes: list[str]
    sensitive: list[str]
    values: dict[str, str]
    design: dict[str, str]
    cluster_columns: list[str]
    person: list[str]
    by: list[str]
    extras: dict[str, str]
    features: list[str]
    excluded: dict[str, str]
    categorical: list[str]
    cuts: dict[str, tuple[float, ...]]
    references: dict[str, object]
    unknown: dict[str, list[object]]
    membership: dict[str, str]
    keeps_unlabelled: bool = False

    @property
    def columns(self) -> list[str]:
        """Every column that is parsed."""
        names = [*self.design.values(), *self.values.values(), *self.sensitive, *self.features]
        return list(dict.fromkeys([*names, *self.by, *self.extras.values()]))

    @property
    def has_groups(self) -> bool:
        return self.declared.sensitive_as == "groups"

    @property
    def has_named_features(self) -> bool:
        return self.declared.features is not None

    @property
    def is_aggregated(self) -> bool:
        """Whether a decision is the number selected out of the row's count."""
        return self.declared.applicants is not None


def get_base_role(role: str) -> str:
    """Return `role` without the column name that follows a colon."""
    return role.partition(":")[0]


def list_stage_roles(roles: Iterable[str]) -> list[str]:
    """Return the `roles` that are decisions, in the order of the stages."""
    return [role for role in roles if get_base_role(role) == "decision"]


def resolve_roles(roles: Roles, header: Header, categorical: Names | None) -> ResolvedRoles:
    """Match `roles` to `header`.

    Raises:
        InputError: if a column is absent or has two roles, or an argument is malformed.
    """
    membership = {
        label: header.find_column(name, "membership")
        for label, name in _parse_membership(roles.membership).items()
    }
    attribute_header = _add_attribute(header, roles.sensitive) if membership else header
    attributes = attribute_header.find_columns(roles.sensitive, "sensitive")
    if not attributes:
        raise InputError("No sensitive column is named. Give at least one as sensitive=.")
    sensitive = [name for name in attributes if name in header.names]
    values = _resolve_values(roles.values, header)
    keywords = {} if roles.applicants is None else {"counts": "applicants"}
    design = {
        role: header.find_column(name, keywords.get(role, role))
        for role, name in roles.design.items()
        if name is not None and role != "cluster"
    }
    cluster_columns = header.find_columns(roles.cluster, "cluster")
    if len(cluster_columns) == 1:
        design["cluster"] = cluster_columns.pop()
    person = header.find_columns(roles.person or None, "person")
    _validate_single_role([*values.items(), *(("person", name) for name in person)])
    assigned = [*values.items(), *design.items(), *(("sensitive", name) for name in sensitive)]
    assigned += [("membership", name) for name in membership.values()]
    by = header.find_columns(roles.by, "by")
    extras = {role: header.find_column(name, role) for role, name in roles.extras.items()}
    extras |= {f"membership:{label}": name for label, name in membership.items()}
    features, excluded = _resolve_features(roles, header, assigned, by, extras.values())
    unclustered = [(role, name) for role, name in assigned if role != "cluster"]
    _validate_single_role([*unclustered, *(("by", name) for name in by)])
    if roles.cuts is not None and not sensitive:
        raise InputError(f"There is no column {attributes[0]!r} to cut. Leave out cuts=.")
    cuts = _resolve_by_column(roles.cuts, "cuts", sensitive, header)
    shared_unknown, unknown_by_column = split_by_column(roles.unknown)
    unknown = _resolve_by_column(unknown_by_column, "unknown", sensitive, header)
    return ResolvedRoles(
        declared=roles,
        attributes=attributes,
        sensitive=sensitive,
        values=values,
        design=design,
        cluster_columns=cluster_columns,
        person=person,
        by=by,
        extras=extras,
        features=features,
        excluded=dict.fromkeys(excluded, "excluded"),
        categorical=header.find_columns(categorical, "categorical"),
        cuts={name: _parse_cuts(name, points) for name, points in cuts.items()},
        references=_resolve_by_column(roles.reference, "reference", attributes, attribute_header),
        unknown={name: [*shared_unknown, *to_list(unknown.get(name))] for name in sensitive},
        membership=membership,
    )


def _resolve_values(arguments: Mapping[str, Names | None], header: Header) -> dict[str, str]:
    values: dict[str, str] = {}
    for role, argument in arguments.items():
        if argument is None:
            continue
        if role not in MULTI_COLUMN_ROLES:
            values[role] = header.find_column(argument, role)
        elif names := header.find_columns(argument, role):
            values |= {role: names[0]} | {f"{role}:{name}": name for name in names[1:]}
        else:
            raise InputError(f"{role} is empty. Name a column.")
    return values


def _resolve_features(
    roles: Roles,
    header: Header,
    assigned: list[tuple[str, str]],
    by: list[str],
    extras: Iterable[str],
) -> tuple[list[str], list[str]]:
    """Return the candidate features, and those that `exclude` removed from them.

    `assigned` has the (role, column) pairs of the columns that have another role.
    """
    has_groups, cluster = roles.sensitive_as == "groups", dict(assigned).get("cluster")
    excluded = header.find_columns(roles.exclude, "exclude")
    candidates = header.find_columns(roles.features, "features")
    if not has_groups:  # A model's inputs include the sensitive ones, which may be listed again.
        candidates = [name for name in candidates if ("sensitive", name) not in assigned]
    # A column such as a store may be both a covariate and the cluster.
    exclusive = [name for name in candidates if not has_groups or name != cluster]
    _validate_single_role([*assigned, *(("features", name) for name in exclusive)])
    if not roles.use_features:
        return [], []
    if roles.features is None:
        reserved = {name for _, name in assigned} | set(extras)
        if has_groups and cluster and is_recognized(cluster, "category"):
            reserved.remove(cluster)
        candidates = [name for name in header.names if name not in reserved]
    # The adjusted gap conditions on the strata, whichever features were named or excluded.
    required = [name for name in by if name != cluster]
    excluded = [name for name in candidates if name in excluded and name not in required]
    return [name for name in dict.fromkeys(candidates + required) if name not in excluded], excluded


def _validate_single_role(assigned: list[tuple[str, str]]) -> None:
    first_roles: dict[str, str] = {}
    for role, name in assigned:
        if (first_role := first_roles.setdefault(name, role)) != role:
            raise InputError(
                f"Column {name!r} is given as both {get_base_role(first_role)} and"
                f" {get_base_role(role)}. Give it one role."
            )


def _resolve_by_column(
    argument: object, option: str, sensitive: list[str], header: Header
) -> dict[str, object]:
    """Return an `argument` by sensitive column. With one such column it need not be a mapping."""
    if argument is None:
        return {}
    if not isinstance(argument, Mapping):
        if len(sensitive) > 1:
            raise InputError(
                f"There are several sensitive columns, so {option} must name its column:"
                f" {{{sensitive[0]!r}: ...}}, or --{option} {sensitive[0]}=..."
            )
        return {sensitive[0]: argument}
    by_column = {header.find_column(name, option): value for name, value in argument.items()}
    if others := [name for name in by_column if name not in sensitive]:
        raise InputError(
            f"{option} names {list_names(others)}, which is not a sensitive column."
            f" Name one of {list_names(sensitive)}."
        )
    return by_column


def _parse_cuts(name: str, cuts: object) -> tuple[float, ...]:
    try:
        points = {float(point) for point in to_list(cuts)}
    except (TypeError, ValueError):
        points = set()
    if not points or not all(map(math.isfinite, points)):
        raise InputError(f"The cuts of {name!r} are {cuts!r}. Give one or more numbers, like 40.")
    return tuple(sorted(points))


def _parse_membership(membership: object) -> dict[str, str]:
    """Return the column of probabilities by group label."""
    if membership is None:
        return {}
    entries = membership if isinstance(membership, Mapping) else {}
    if not entries or not all(isinstance(name, str | int) for name in entries.values()):
        raise InputError(
            "membership takes each group with the name of its column of probabilities:"
            " {'Black': 'p_black'}, or --membership Black=p_black."
        )
    if len(entries) > MAX_MEMBERSHIP_GROUPS:
        raise InputError(
            f"membership names {len(entries)} groups, and the limit is {MAX_MEMBERSHIP_GROUPS}."
            " Leave out the rarest, which then count as one."
        )
    columns = {format_label(label): str(name) for label, name in entries.items()}
    if min(len(set(map(to_key, names))) for names in (columns, columns.values())) < len(entries):
        raise InputError("membership names a group or a column twice. Give each group its own.")
    return columns


def _add_attribute(header: Header, sensitive: object) -> Header:
    """Return `header` with the attribute that `membership` describes, which it may lack."""
    names = header.split_names(sensitive)
    if len(names) != 1:
        raise InputError(
            "membership gives the groups of one sensitive attribute. Name that one as sensitive=,"
            " and give any other as by=."
        )
    return (
        header if to_key(names[0]) in map(to_key, header.names) else Header([*header.names, *names])
    )


def resolve_display_names(
    roles: ResolvedRoles, header: Header, labels: Mapping[str, Mapping[str, str]]
) -> DisplayNames:
    """Return the option `labels` in the table's spellings.

    `labels` has each categorical column's labels by key. A value that does not occur is skipped,
    since a study may be reused on a table that lacks it.
    """
    header = Header(list(dict.fromkeys([*header.names, *roles.attributes])))
    names = DisplayNames({}, {})
    for spelling, entry in (roles.declared.labels or {}).items():
        column = header.find_column(spelling, "labels")
        texts = entry if isinstance(entry, Mapping) else {column: entry}
        for value, text in texts.items():
            if (label := labels.get(column, {}).get(to_key(format_label(value)))) is not None:
                names.values.setdefault(column, {})[label] = str(text)
            elif to_key(format_label(value)) == to_key(column):
                names.columns[column] = str(text)
    return names

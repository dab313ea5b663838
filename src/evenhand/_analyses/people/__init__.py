"""The person-level table: each person's expected outcome, and their nearest comparators."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property

import numpy as np
import polars as pl
from numpy.typing import NDArray

from evenhand._analyses.adjusted.comparisons import build_covariates
from evenhand._analyses.people.comparators import COMPARATOR_COUNT, Matcher
from evenhand._analyses.people.expected import Expectation, predict_expected
from evenhand._arrays import Bools, Floats, Ints
from evenhand._data.dataset import Dataset
from evenhand._data.questions.meanings import resolve_adverse
from evenhand._errors import InputError
from evenhand._estimators.nuisance_fit import NuisanceFit, Responses
from evenhand._options import GroupOptions

_Columns = Mapping[str, NDArray[np.generic] | pl.Series]

_MIN_ROWS, _MAX_ROWS, _MAX_GROUP_INDICATORS = 20, 2_000_000, 30
# In standard deviations. By chance alone, about one residual in forty is lower.
_OUTLIER_THRESHOLD = 1.96


def compare_people(table: Dataset, options: GroupOptions) -> pl.DataFrame:
    """Return `result.people`. With a binary outcome, the least expected refusals come first."""
    model = PeopleModel(table)
    if model.is_binary:
        return model.tabulate_refusals(bool(resolve_adverse(table, options)))
    return model.tabulate_amounts()


def build_people_frame(table: Dataset, columns: _Columns) -> pl.DataFrame:
    """Return each row's position in the input and its identifiers, followed by `columns`."""
    identifiers = [
        series.alias(_deduplicate_name(series.name, columns)) for series in table.read_identifiers()
    ]
    values = [pl.Series(name, column, nan_to_null=True) for name, column in columns.items()]
    return pl.DataFrame([pl.Series("row", table.load_rows().row_indices), *identifiers, *values])


def _deduplicate_name(name: str, columns: _Columns) -> str:
    """Return an input column's `name`, with a suffix if an output column has the same name."""
    return f"{name} (input)" if name == "row" or name in columns else name


def _validate_table(table: Dataset) -> None:
    outcome = table.value_columns.get("outcome")
    if outcome is None or outcome.kind == "classes":
        raise InputError(
            "people needs an outcome that is an amount, or yes or no. Give one, and if it has "
            "several classes say with positive= which count as 1."
        )
    if not table.features:
        raise InputError("There is no feature to compare people by. Add columns such as job title.")
    if not _MIN_ROWS <= table.row_count <= _MAX_ROWS:
        raise InputError(
            f"Individuals are compared in {_MIN_ROWS} to {_MAX_ROWS:,} rows, and there are "
            f"{table.row_count:,}. Give a longer table, or keep a part of a long one with where=."
        )


class PeopleModel:
    """The model of each person's outcome. A positive amount is modelled on the log scale."""

    def __init__(self, table: Dataset) -> None:
        _validate_table(table)
        self.table, self.rows, column = table, table.load_rows(), table.value_columns["outcome"]
        self.covariates = build_covariates(table, self.rows)
        self.outcome, self.is_binary = self.rows.values["outcome"], column.kind == "binary"
        self._is_log_scale = not self.is_binary and not column.log_base and column.minimum > 0
        self._response = np.log(self.outcome) if self._is_log_scale else self.outcome
        largest_groups = sorted(
            (-size, index, code)
            for index, grouping in enumerate(table.groupings)
            for code, size in enumerate(grouping.sample_counts)
            if size and code != grouping.reference_index and len(grouping.columns) == 1
        )[:_MAX_GROUP_INDICATORS]
        masks = [self.rows.groups[index] == code for _, index, code in largest_groups]
        self._indicators = 1.0 * np.column_stack(masks)

    def fit_nuisances(self, row_mask: Bools, members: Floats) -> NuisanceFit:
        """Fit the rows of `row_mask` as the like-for-like gap does, but without boosting.

        Expected values use only the fit's terms, and new audits correct a plan of raises.
        """
        logs = self._response[row_mask] if self._is_log_scale else None
        responses = Responses(self.outcome[row_mask], logs, members[row_mask])
        sample = self.rows.sample.take(row_mask)
        return NuisanceFit.fit(self.covariates.take(row_mask), responses, sample, can_boost=False)

    @cached_property
    def fit(self) -> NuisanceFit:
        return self.fit_nuisances(np.ones(len(self.outcome), dtype=bool), self._indicators[:, :1])

    @cached_property
    def _expectation(self) -> Expectation:
        return predict_expected(
            self._response, self._indicators, self.covariates, self.fit, is_binary=self.is_binary
        )

    @property
    def residuals(self) -> Floats:
        """The out-of-fold residuals, on the modelled scale."""
        return self._response - self._expectation.values

    def tabulate_amounts(self, **extra_columns: Floats) -> pl.DataFrame:
        """Return the table for an amount, in the input's units even if it was divided by hours."""
        actual, expected = self.rows.values.get("pay", self.outcome), self._expectation.values
        expected = np.exp(expected) * actual / self.outcome if self._is_log_scale else expected
        columns = {"actual": actual, "expected": expected, "residual": actual - expected}
        if self._is_log_scale:
            columns["residual_percent"] = 100 * np.expm1(self.residuals)
        peer_counts, alone_in = self._count_peers()
        scores = self.residuals / np.sqrt(1 + 1 / peer_counts.clip(1))
        magnitudes = np.abs(scores[peer_counts != 0] if peer_counts.any() else scores)
        # Winsorized, so that one mistyped amount does not mask every other shortfall.
        scale = np.sqrt(np.square(magnitudes.clip(max=np.quantile(magnitudes, 0.995))).mean())
        is_low = pl.Series(scores < -max(_OUTLIER_THRESHOLD * scale, 1e-9))
        flags = {
            "unusually_low": is_low.set(pl.Series(peer_counts == 0), None),
            "alone_in": alone_in,
        }
        all_rows = np.ones(len(actual), dtype=bool)
        return self._build_frame({**columns, **extra_columns, **flags}, all_rows, all_rows)

    def tabulate_refusals(self, adverse: bool) -> pl.DataFrame:
        """Return the table for a binary outcome, in which `adverse` is the value of a refusal."""
        is_refused = self.outcome == adverse
        columns = {
            "actual": self.outcome.astype(int),
            "expected": self._expectation.values,
            "residual": self.residuals,
            "refused": is_refused,
        }
        frame = self._build_frame(columns, is_refused, ~is_refused)
        return frame.sort("refused", pl.col("residual").abs(), descending=True, maintain_order=True)

    @cached_property
    def _matcher(self) -> Matcher:
        names, strata = (
            self.covariates.names,
            self.table.strata.columns if self.table.strata else (),
        )
        strata_features = [names.index(name) for name in strata if name in names]
        return Matcher(self.covariates, self._expectation.effects, strata_features)

    def _count_peers(self) -> tuple[Floats, pl.Series]:
        """Return how many others share each row's rarest matched level, and where none does."""
        clusters = self.rows.sample.clusters
        min_counts, is_alone = np.full(len(self.outcome), np.inf), {}
        for feature, levels in self._matcher.exact_levels.items():
            self_counts: int | Ints = 1
            if clusters is not None:
                cells = np.unique(levels * (clusters.max() + 1) + clusters, return_inverse=True)[1]
                self_counts = np.bincount(cells)[cells]
            counts = np.bincount(levels, self.rows.sample.counts)[levels] - self_counts
            min_counts, is_alone[feature] = np.minimum(min_counts, counts), counts == 0
        return min_counts, self._join_feature_names(is_alone)

    def _join_feature_names(self, masks: Mapping[int, Bools]) -> pl.Series:
        """Return, for each row, the names of the features whose mask is true, or null."""
        names = np.full(len(self.outcome), "", dtype=object)
        for feature, mask in masks.items():
            names[mask] += f", {self.covariates.names[feature]}"
        return pl.Series([text[2:] or None for text in names], dtype=pl.String)

    def _find_comparators(self, queries: Bools, candidates: Bools) -> Ints:
        """Return rows of the reference group, or -1, in shape (rows, comparators).

        For an amount, a member of the reference group is instead matched with the other groups.
        """
        # With several groupings, the last is their intersection and is skipped.
        groupings = self.table.groupings[:-1] or self.table.groupings
        pairs = zip(self.rows.groups, groupings, strict=False)
        is_reference = np.all(
            [codes == grouping.reference_index for codes, grouping in pairs], axis=0
        )
        matches = np.full((len(queries), COMPARATOR_COUNT), -1)
        is_reversed = is_reference & (not self.is_binary)
        for row_mask, pool in ((~is_reversed, is_reference), (is_reversed, ~is_reference)):
            rows = queries & row_mask
            matches[rows] = self._matcher.find_nearest(rows, candidates & pool)
        return matches

    def _build_frame(self, columns: _Columns, queries: Bools, candidates: Bools) -> pl.DataFrame:
        """Return identifiers, groups and `columns`, and `candidates` matched to the `queries`."""
        groups = {}
        for grouping, codes in zip(self.table.groupings, self.rows.groups, strict=True):
            if len(grouping.columns) == 1:
                labels = pl.Series([label for [label] in grouping.labels] + [None])
                groups[_deduplicate_name(grouping.columns[0], columns)] = labels[codes]
        frame = build_people_frame(self.table, {**groups, **columns})
        identifier = frame.columns[1 : frame.width - len(groups) - len(columns)][:1]
        matches = self._find_comparators(queries, candidates)
        for rank, rows in enumerate(matches.T, 1):
            indices = pl.Series(rows).replace(-1, None)
            frame = frame.with_columns(
                frame["row"].gather(indices).alias(f"comparator_{rank}"),
                *(frame[name].gather(indices).alias(f"{name}_{rank}") for name in identifier),
            )
        nearest = matches[:, 0]
        mismatches = {
            feature: (levels != levels[nearest]) & (nearest >= 0)
            for feature, levels in self._matcher.exact_levels.items()
        }
        return frame.with_columns(matched_outside=self._join_feature_names(mismatches))

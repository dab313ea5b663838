"""Counts of distinct people, in a table where a person has several rows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from itertools import product

import numpy as np

from evenhand._analyses.breakdown import get_stratum_codes
from evenhand._analyses.model_audit import Model
from evenhand._arrays import Bools, Ints
from evenhand._data.dataset import Dataset
from evenhand._data.rows import Rows
from evenhand._metrics import get_metric
from evenhand._metrics.by_group import GroupMetric
from evenhand._metrics.catalog import BONUS_GAPS, QUARTILE_SHARE
from evenhand._results.document import ResultDocument, Row
from evenhand._stats.sums import Ratio


def count_distinct_people(
    result: ResultDocument, table: Dataset, models: Sequence[Model]
) -> ResultDocument:
    """Return `result` with each row's `n`, and each stratum's, as a number of distinct people."""
    if not table.person_columns or table.membership:
        return result
    models_by_label, strata = {model.label: model for model in models}, table.strata
    stratum_indices = {
        labels: index for index, labels in enumerate(strata.labels if strata else ())
    }

    @cache
    def list_people(
        subject: Row, is_stratified: bool
    ) -> dict[tuple[str, ...] | None, Sequence[Ints]]:
        """Return the people behind a metric, by group and then by stratum."""
        source = table if get_metric(subject.metric).needs_outcome else table.with_unlabelled
        rows, stratum_count = source.load_rows(), len(stratum_indices) if is_stratified else 1
        is_counted = _select_rows(subject, rows, models_by_label.get(subject.model))
        labels, codes = (
            list[tuple[str, ...] | None]([None]),
            np.zeros(rows.sample.row_count, np.intp),
        )
        for grouping, group_codes in zip(source.groupings, rows.groups, strict=True):
            if grouping.columns == subject.attribute:
                labels, codes = list(grouping.labels), group_codes.astype(np.intp)
        cells = codes * stratum_count + (get_stratum_codes(rows) if is_stratified else 0)
        is_counted &= codes >= 0
        order = np.argsort(cells[is_counted], kind="stable")
        ends = np.bincount(cells[is_counted], minlength=len(labels) * stratum_count).cumsum()
        people = np.split(rows.values["person"][is_counted][order].astype(np.intp), ends[:-1])
        return {
            g: people[i * stratum_count : (i + 1) * stratum_count] for i, g in enumerate(labels)
        }

    def count_row_people(row: Row) -> int:
        if row.stage or row.metric in ("unknown_count", QUARTILE_SHARE.name):
            return row.n
        subject = Row(row.metric, row.attribute, outcome_class=row.outcome_class, model=row.model)
        people = list_people(subject, row.stratum is not None)
        indices = [stratum_indices.get(row.stratum or (), 0)]
        if strata and get_metric(row.metric).form == "change":
            indices.append(strata.baseline_indices[indices[0]])
        groups = [row.group] if row.metric == "impact_ratio" else [row.group, row.reference]
        cells = product(list(filter(None, groups)) or people, indices)
        return len(np.unique(np.concatenate([people[group][index] for group, index in cells])))

    details = result.details.copy()
    if "strata" in details:
        rows = table.with_unlabelled.load_rows()
        sizes = rows.count_persons(get_stratum_codes(rows), len(stratum_indices))
        entries = zip(details["strata"]["strata"], sizes.tolist(), strict=True)
        details["strata"] = {
            **details["strata"],
            "strata": [{**e, "n": int(n)} for e, n in entries],
        }
    return replace(
        result, rows=[row.updated(n=count_row_people(row)) for row in result.rows], details=details
    )


def _select_rows(subject: Row, rows: Rows, model: Model | None) -> Bools:
    """Return the rows that a metric rests on: for `tpr`, those with a positive outcome."""
    metric = get_metric(subject.metric)
    if subject.metric.removesuffix("_change") in (gap.name for gap in BONUS_GAPS):
        return rows.values["bonus"] > 0
    if (
        model
        and isinstance(metric, GroupMetric)
        and metric.family == "model"
        and not metric.is_ranked
    ):
        terms = metric.terms(model.read_observations(subject.outcome_class, rows)[0])
        if isinstance(terms, Ratio) and terms.denominator is not None:
            return np.asarray(terms.denominator != 0)
    return np.ones(rows.sample.row_count, bool)

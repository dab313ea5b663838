"""From a table of scored people to a result with its rule."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from evenhand._analyses import Estimation
from evenhand._analyses.findings import build_rows
from evenhand._analyses.limits import parse_limits
from evenhand._analyses.model_audit import Model, read_models
from evenhand._analyses.people import build_people_frame
from evenhand._analyses.rules.limits import FairnessLimits, encode_cells, list_limitable_metrics
from evenhand._analyses.rules.refitting import Refitter
from evenhand._analyses.rules.rule import Formula, Rule, RuleInputs, TableRule
from evenhand._analyses.rules.search import (
    RuleSearcher,
    describe_search,
    list_rule_findings,
    list_rule_inputs,
)
from evenhand._data.dataset import Dataset
from evenhand._data.questions import Requirements, read_declared
from evenhand._data.questions.meanings import resolve_adverse
from evenhand._data.rows import Rows
from evenhand._errors import InputError
from evenhand._io.options import split_commas
from evenhand._metrics.catalog import IMPACT_RATIO
from evenhand._options import RULE_KINDS, RemedyOptions
from evenhand._phrasing import list_names
from evenhand._results import notes
from evenhand._stats.intervals import compute_simultaneous_level
from evenhand.details import Details

_REFIT_KINDS = {"drop", "constrained"}
_MAX_CELLS = 40
# A column restates the group if it leaves at most this proportion of the errors in guessing it.
_MAX_COPY_ERROR = 0.02
_MAX_COUNTED_PEOPLE = 2_000_000


def open_table(data: object, options: RemedyOptions) -> Dataset:
    """Open `data`, or raise the questions that a search with these `options` has.

    A refit reads only named features, since a model may have left a column out on purpose.
    """
    may_refit = bool(_parse_rule_kinds(options) & _REFIT_KINDS)
    needs_refit = may_refit and (options.rules is not None or options.learner is not None)
    requirements = Requirements(
        values=("outcome", "prediction"),
        roles={"use_features": needs_refit or (may_refit and options.features is not None)},
        direction=IMPACT_RATIO
        in parse_limits(options.limit, list_limitable_metrics(), argument="remedy"),
        features_for="A refitted rule" if needs_refit else None,
    )
    return read_declared(data, options, requirements)


def estimate_table(table: Dataset, options: RemedyOptions) -> Estimation:
    limits, kinds = (
        parse_limits(options.limit, list_limitable_metrics(), argument="remedy"),
        _parse_rule_kinds(options),
    )
    model, adverse = _read_model(table, options), resolve_adverse(table, options)

    def start_search(rows: Rows, level: float) -> RuleSearcher:
        group_limits = FairnessLimits(limits, table.groupings, rows, level, bool(adverse))
        _validate_groups(group_limits)
        current, threshold = model.read_observations(None, rows)[0].selected, model.threshold
        if current.all() or not current.any():
            raise InputError(
                f"{model.prediction.name!r} selects {'everyone' if current.any() else 'nobody'}, "
                "so it has no gap. Give the threshold= that is used in practice."
            )
        is_threshold_chosen = options.threshold is not None and (model.kind, threshold) != (
            "probabilities",
            0.5,
        )
        threshold = 1 if threshold is None else threshold
        return RuleSearcher(
            group_limits, _build_inputs(table, rows), current, threshold, is_threshold_chosen
        )

    search = start_search(table.load_rows(), options.level)
    if search.margins.max() <= 1 and not search.verify_current_rule():
        search.search_score_rules(kinds)
        if kinds & _REFIT_KINDS:
            if not options.use_group and (copies := _find_group_copies(table)):
                excluded = table.resolve_columns(options.exclude, "exclude")
                table = table.with_options(exclude=[*excluded, *copies])
                table.notes.append(
                    f"No rule may read what restates the group: {list_names(copies)}."
                )
            table.notes += [notes.NO_REFIT] * (options.features is None)
            if table.features:
                # Two-sided bounds leave room to pick the better of two kinds of rule, not of four.
                refit_search = start_search(
                    _expand_counts(table), compute_simultaneous_level(options.level, 2)
                )
                refit_search.search_score_rules(kinds)
                arguments = table.features, options.learner, options.seed
                refit_search.search_refitted_rules(
                    kinds, Refitter(refit_search.limits, refit_search.inputs, *arguments)
                )
                search = (
                    refit_search
                    if refit_search.verified_rules or not search.verified_rules
                    else search
                )
    return _describe_search(table, options, search, model, adverse)


def search_rule(data: object, options: RemedyOptions) -> Estimation:
    """Return the search for a rule on `data`, as `Rule.fit` needs it."""
    return estimate_table(open_table(data, options), options)


def _parse_rule_kinds(options: RemedyOptions) -> set[str]:
    if options.bonus is not None or options.hours is not None:
        raise InputError("bonus and hours are for a plan of raises. Leave them out for a model.")
    for name in ("budget", "by", "metrics"):
        if getattr(options, name) is not None:
            raise InputError(f"{name} does not apply to a model's remedy. Leave it out.")
    if options.outcome is None:
        raise InputError("A rule's accuracy needs what really happened. Give it as outcome=.")
    kinds = set(split_commas(options.rules, lambda _: False) or RULE_KINDS)
    if unknown := sorted(kinds - set(RULE_KINDS)):
        raise InputError(f"rules has {unknown[0]!r}. Choose from: {', '.join(RULE_KINDS)}.")
    return kinds | ({"group_thresholds"} if options.use_group else set())


def _read_model(table: Dataset, options: RemedyOptions) -> Model:
    outcome = table.value_columns["outcome"]
    if outcome.kind != "binary":
        raise InputError(
            f"A rule decides yes or no, but the outcome {outcome.name!r} has more than two values. "
            "Say with positive= which count as yes. To plan raises, leave out prediction=."
        )
    model, *others = read_models(table, options.threshold)
    if others:
        raise InputError("remedy starts from one model. Give one column as prediction=.")
    if model.kind == "scores" and model.threshold is None:
        raise InputError(
            f"The prediction {model.prediction.name!r} holds scores, not labels or probabilities. "
            "Give the threshold= at or above which a score now counts as selected."
        )
    return model


def _validate_groups(limits: FairnessLimits) -> None:
    if len(limits.cell_keys) > _MAX_CELLS:
        raise InputError(
            f"The sensitive columns make {len(limits.cell_keys):,} groups, and a rule can be "
            f"searched for {_MAX_CELLS} at most. Merge groups, or name fewer columns."
        )
    for grouping in limits.groupings:
        if np.count_nonzero(grouping.sample_counts) < 2:
            raise InputError(
                f"Everyone is in one group of {' and '.join(grouping.columns)!r}, so there is no "
                "gap to limit. Check the column, and any where=."
            )


def _build_inputs(table: Dataset, rows: Rows) -> RuleInputs:
    sizes = _count_groups(table)
    keys = encode_cells(rows.groups[: len(sizes)], list(sizes.values()))
    return RuleInputs(rows.values["prediction"], rows.features, keys)


def _count_groups(table: Dataset) -> dict[str, int]:
    return {name: len(g.labels) for name, g in zip(table.sensitive, table.groupings, strict=False)}


def _find_group_copies(table: Dataset) -> list[str]:
    """Return the features of few values that nearly determine a sensitive column."""
    rows, copies = table.load_rows(), []
    for feature, column in zip(table.features, rows.features.T, strict=True):
        values, codes = np.unique(column, return_inverse=True)
        if len(values) > min(_MAX_CELLS, table.sample_count / 10):
            continue
        for groups in rows.groups[: len(table.sensitive)]:
            counts, is_known = np.zeros((len(values), groups.max() + 1)), groups >= 0
            np.add.at(
                counts, (codes[is_known], groups[is_known]), rows.sample.sample_weight[is_known]
            )
            error_weight = counts.sum() - counts.max(axis=1).sum()
            if error_weight <= _MAX_COPY_ERROR * (counts.sum() - counts.sum(axis=0).max()):
                copies.append(feature.name)
                break
    return copies


def _expand_counts(table: Dataset) -> Rows:
    """Return a row for each person. Holding out a counted row would remove all who are alike."""
    rows = table.load_rows()
    if rows.sample.counts is not None and table.sample_count > _MAX_COUNTED_PEOPLE:
        raise InputError(
            f"The counts add up to {table.sample_count:,} people, and a model can be refitted to "
            f"{_MAX_COUNTED_PEOPLE:,} at most. Give a sample, or rules='threshold'."
        )
    return rows.expand_counts()


def _describe_search(
    table: Dataset, options: RemedyOptions, search: RuleSearcher, model: Model, adverse: bool | None
) -> Estimation:
    proven = search.recommend_rule()
    rows = build_rows(list_rule_findings(search, proven, model.prediction.name), options.level)
    details: Details = {"search": describe_search(search, proven, table)}
    result = Estimation(table=table, rows=rows, notes=[], details=details, adverse=adverse)
    if proven is None:
        return result
    formula, inputs = proven.candidate.formula, _build_inputs(table, table.load_rows())
    rule = _build_table_rule(table, formula)
    before, after = (
        model.read_observations(None, table.load_rows())[0].selected,
        formula.decide(inputs),
    )
    decisions = {"current": rule.encode_decisions(before), "decision": rule.encode_decisions(after)}
    people = build_people_frame(table, decisions | {"changed": before != after})
    # By their names, as an array would put its rows in the pickle.
    keywords = {k: v for k, v in (options.as_dict() | table.array_names).items() if v is not None}
    return replace(result, people=people, rule=Rule(keywords).set_table_rule(rule))


def _build_table_rule(table: Dataset, formula: Formula) -> TableRule:
    features = [feature.name for feature in table.features]
    prediction, outcome = table.value_columns["prediction"].name, table.value_columns["outcome"]
    columns = table.build_column_encoder(list_rule_inputs(table, formula))
    is_reversed = sorted(outcome.classes) == ["0", "1"] and outcome.positive == "0"
    positive = 0 if is_reversed else 1
    return TableRule(formula, columns, prediction, features, _count_groups(table), positive)

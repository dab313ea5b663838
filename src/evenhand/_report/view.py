"""A result indexed for presentation, with the names and scales that every output shares."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from statistics import median
from typing import Any, NamedTuple, TypeVar

from evenhand import _metrics, _phrasing
from evenhand._metrics import Metric
from evenhand._metrics.model import REMAINDERS
from evenhand._phrasing import DisplayNames
from evenhand._report.blocks import Priority, Scale, count_decimals
from evenhand._report.words import join_words, lower_first
from evenhand._results.document import NOT_ESTIMABLE, ResultDocument, Row, parse_subject
from evenhand._results.migrations import RUN_DEFAULTS
from evenhand._vocabulary import recognize_adverse
from evenhand.details import About, Estimated, ModelSummary

Key = TypeVar("Key", bound=Hashable)
Item = TypeVar("Item")
Entry = TypeVar("Entry", bound=About)
Labels = tuple[str, ...] | None

FOUR_FIFTHS = 0.8
# The raw gap is the explained gap plus the like-for-like gap.
MAIN_GAPS = RAW, EXPLAINED, ADJUSTED = "raw_gap", "explained_gap", "adjusted_gap"
REGRESSION = "regression_gap"
# A longer list of groups or strata is sorted by value.
MAX_UNSORTED = 12
_ADVERSE_TERMS = {"Selection": "Flag", "selects": "flags", "selected": "flagged"}
# Keys of `details` that hold a label for each sensitive column, and for each column of `by`.
_GROUP_KEYS = {"group", "reference", "highest", "lowest", "compared_with", "benchmark"}
_STRATUM_KEYS = {"stratum", "baseline"}
# Keys that hold the name of a column, or a list of them.
_COLUMN_KEYS = {"attribute", "feature", "features", "columns", "sensitive", "time", "term"}
_COLUMN_KEYS |= {"stage", "loses_most", "reads", "dropped"}


def group_by(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    """Return the `items` of each value of `key`, in order of first occurrence."""
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)


def get_metric(name: str) -> Metric:
    """Return the registered metric, or a placeholder for one that a later release stored."""
    try:
        return _metrics.get_metric(name)
    except KeyError:
        return Metric(name, name, "", "", "score")


def list_base_metrics(metrics: Collection[str]) -> list[str]:
    """Return `metrics` without those that are the gap or the percentage of another one."""
    derived = {name + suffix for name in metrics for suffix in ("_gap", "_percent")}
    return [name for name in metrics if name not in derived]


class ResultKey(NamedTuple):
    """The sensitive columns that form groups, and the class, model and stage if there are many."""

    attribute: tuple[str, ...]
    outcome_class: str | None
    model: str | None = None
    stage: str | None = None

    @classmethod
    def from_entry(cls, entry: About) -> ResultKey:
        outcome_class, model = entry.get("outcome_class"), entry.get("model")
        return cls(tuple(entry["attribute"]), outcome_class, model, entry.get("stage"))

    @property
    def is_intersection(self) -> bool:
        return len(self.attribute) > 1

    @property
    def name(self) -> str:
        return join_words(self.attribute) + self.suffix

    @property
    def suffix(self) -> str:
        """The class, model and stage in parentheses, or an empty string."""
        qualifiers = ", ".join(filter(None, (self.outcome_class, self.model, self.stage)))
        return qualifiers and f" ({qualifiers})"

    @property
    def priority(self) -> Priority:
        """An abridged summary omits intersections, and each of several models or stages."""
        return "more" if self.is_intersection or self.model or self.stage else "main"

    def filter_entries(self, entries: Iterable[Entry]) -> list[Entry]:
        """Return those `entries` of `details` that have this key."""
        return [entry for entry in entries if self.from_entry(entry) == self]


@dataclass(frozen=True)
class ReportRow(Row):
    """A row that can name, format and judge itself within its `view`."""

    view: View = field(kw_only=True, compare=False, repr=False)

    @cached_property
    def key(self) -> ResultKey:
        return ResultKey(self.attribute, self.outcome_class, self.model, self.stage)

    @cached_property
    def definition(self) -> Metric:
        return get_metric(self.metric)

    @property
    def value(self) -> float:
        """The estimate, or 0 if there is none."""
        return self.estimate or 0

    @property
    def is_estimated(self) -> bool:
        return self.estimate is not None

    @property
    def is_level(self) -> bool:
        """Whether the row describes one group, and compares nothing."""
        if self.model and not self.attribute:
            return self.definition.form == "value"
        return self.group is not None and self.reference is None and not self.definition.is_ratio

    @property
    def is_remainder(self) -> bool:
        """Whether an attribution row is the residual of the lighter fits, and not a feature."""
        return self.feature in REMAINDERS

    @cached_property
    def bounds(self) -> tuple[float | None, float | None]:
        """The interval that is shown and judged: the simultaneous one, if groups are compared."""
        if (self.simultaneous_low is None and self.simultaneous_high is None) or self.is_level:
            return self.low, self.high
        return self.simultaneous_low, self.simultaneous_high

    @cached_property
    def margin(self) -> float:
        """The signed distance from parity to `bounds`. It is nonzero if the gap is clear."""
        (low, high), parity = self.bounds, self.definition.parity_value
        if low is not None and low > parity:
            return low - parity
        return high - parity if high is not None and high < parity else 0.0

    @property
    def is_unclear(self) -> bool:
        """Whether the row is a comparison whose interval contains parity."""
        return not self.is_level and not self.margin

    @property
    def is_significant(self) -> bool:
        """Whether the unadjusted p-value is below alpha."""
        return self.view.is_significant(self.p_value)

    @property
    def is_borderline(self) -> bool:
        """Whether the adjusted p-value is near alpha."""
        return self.view.is_borderline(self.adjusted_p_value)

    @property
    def direction(self) -> str:
        return "higher" if self.margin > 0 else "lower"

    @property
    def adverse(self) -> bool | None:
        """Whether more of what the row measures is a harm, or None if that is unknown."""
        view = self.view
        if view.kind == "impact" or self.definition.family == "impact":
            return view.counts_spared and self.metric == "standardised_difference"
        if self.outcome_class is not None:
            return recognize_adverse("", [self.outcome_class])
        model = view.get_model(self.model)
        is_negated = view.is_reversed and model is not None and model["kind"] == "scores"
        if view.adverse is not None and is_negated and self.metric.startswith("mean_score"):
            return not view.adverse
        return view.adverse

    @property
    def harm(self) -> float:
        """The margin, signed so that it is positive if the group is worse off."""
        if self.definition.unit == "slope":
            slopes = self.find_levels(self.metric.removesuffix("_gap"))
            error, reference_error = (abs(slope.value - 1) if slope else 0 for slope in slopes)
            return abs(self.margin) * (1 if error >= reference_error else -1)
        return self.margin * (1 if self.definition.is_worse_when_higher(bool(self.adverse)) else -1)

    @property
    def severity(self) -> tuple[float, ...]:
        """A sort key: clear harm first, then the largest margin, then the smallest p-value."""
        p_value = 1.0 if self.p_value is None else self.p_value
        return self.is_estimated, self.harm > 0, abs(self.margin), -p_value

    @property
    def has_chosen_reference(self) -> bool:
        """Whether the user chose an impact ratio's reference, which need not be the highest."""
        tables = self.view.details["impact"]["tables"] if self.view.kind == "impact" else []
        return any(t.get("reference") for t in tables if tuple(t["attribute"]) == self.attribute)

    @property
    def true_value(self) -> float | None:
        """The true value of the estimate, if the table was generated."""
        entry = self.find_entry(self.view.details.get("truth", []))
        return entry["value"] if entry else None

    @property
    def label(self) -> str:
        return self.view.get_label(self.metric)

    @property
    def noun(self) -> str:
        return self.view.get_noun(self.metric)

    @property
    def group_name(self) -> str:
        """The name of the group, or of the attribute if the row has no group."""
        if not self.group:
            return join_words(self.attribute)
        return _phrasing.format_group(self.attribute, self.group)

    @property
    def reference_name(self) -> str:
        return _phrasing.format_group(self.attribute, self.reference) if self.reference else ""

    @property
    def pair_name(self) -> str:
        """For example, "Female against Male"."""
        against = f" against {self.reference_name}" if self.reference else ""
        return self.group_name + against + self.key.suffix

    @property
    def grouping_name(self) -> str:
        """For example, "sex, against Male"."""
        return self.key.name + (f", against {self.reference_name}" if self.reference else "")

    @property
    def stratum_name(self) -> str:
        return self.view.format_stratum(self.stratum)

    @property
    def reason(self) -> str:
        """Why there is no estimate."""
        return (self.note or "no reason was recorded").removeprefix(NOT_ESTIMABLE).rstrip(".")

    @property
    def interval_header(self) -> str:
        """The header of the interval's column, which says whether intervals are simultaneous."""
        is_joint = (self.metric, self.feature is None) in self.view.joint_families
        return "Joint interval" if is_joint else f"{self.view.confidence} interval"

    @property
    def unit(self) -> str:
        unit = self.definition.unit
        return "share" if unit == "outcome" and not self.view.is_continuous else unit

    @cached_property
    def scale(self) -> Scale:
        unit, metric = self.unit, self.definition
        signed = self.reference is not None or metric.is_signed or metric.form == "difference"
        digits = self.view.decimals_by_unit.get(unit, 1)
        if unit == "share":
            return Scale(digits, 100, *(("", "points") if signed else ("%", "")), signed)
        if unit == "ratio":
            return Scale(3, boundary=FOUR_FIFTHS if self.view.kind == "impact" else 1)
        if unit == "percent" and metric.form == "change":
            return Scale(digits, unit="points", signed=True)
        if unit == "percent":
            return Scale(digits, suffix="%", signed=signed)
        if unit == "nats":
            return Scale(4, unit="nats")
        return Scale({"index": 3, "slope": 2}.get(unit, digits), signed=signed)

    @property
    def amount(self) -> str:
        """The estimate with its unit."""
        return self.scale.format_amount(self.value)

    @property
    def percent_row(self) -> ReportRow | None:
        """The same gap in per cent, if it is estimated."""
        return None if self.feature is not None else self.find_estimate(f"{self.metric}_percent")

    def format_interval(self, scale: Scale | None = None) -> str:
        text = (scale or self.scale).format_interval(*self.bounds)
        return f"{self.view.confidence} interval {text}" if text else "no interval"

    def format_estimate(self, *, long_unit: bool = False) -> str:
        """Return the estimate and its interval, followed by those of any `percent_row`."""
        if self.estimate is None:
            return f"not estimable ({self.reason})"
        amount = self.scale.format_amount(self.value, long_unit=long_unit, coarse=self.is_unclear)
        text = f"{amount} ({self.format_interval()})"
        if percent := self.percent_row:
            text += f", or {percent.amount} ({percent.scale.format_interval(*percent.bounds)})"
        return text

    def find_sibling(self, metric: str) -> ReportRow | None:
        """Return the row of `metric` with the same key, group and stratum."""
        return self.view.find_row(metric, self.key, self.group, self.stratum)

    def find_estimate(self, metric: str) -> ReportRow | None:
        """Return the sibling of `metric` if it has an estimate."""
        row = self.find_sibling(metric)
        return row if row and row.is_estimated else None

    def find_levels(self, metric: str) -> list[ReportRow | None]:
        """Return the whole table's rows of `metric` for the group and for the reference."""
        return [self.view.find_row(metric, self.key, g) for g in (self.group, self.reference)]

    def matches_entry(self, entry: About) -> bool:
        """Return whether an `entry` of `details` has the row's groups, and its metric or none."""
        return (
            tuple(entry.get("group") or ()) == (self.group or ())
            and tuple(entry["attribute"]) == self.attribute
            and entry.get("metric") in (None, self.metric)
            and entry.get("outcome_class") in (None, self.outcome_class)
            and (entry.get("model"), entry.get("stage")) == (self.model, self.stage)
        )

    def find_entry(self, entries: Iterable[Entry]) -> Entry | None:
        return next(filter(self.matches_entry, entries), None)

    def replace_estimate(self, source: Estimated) -> ReportRow:
        """Return a copy with the estimate and the interval of `source`."""
        return replace(self, estimate=source["estimate"], low=source["low"], high=source["high"])


class View:
    """The rows of a result under their display names, with indices for look-up.

    Attributes:
        kind: `run["analysis"]`, with "remedy" divided into "rule_search" and "raise_plan".
        rows: the whole table's rows, without `model_comparisons`.
        model_comparisons: the overall figures of several models, and their differences.
        by_stratum: the rows within strata, by key and then by metric.
        contributions: the features' rows by (metric, key, group).
        counts_spared: whether the impact tables are of a harm, and so count those spared.
    """

    def __init__(self, result: ResultDocument) -> None:
        # Reading the stored form makes a reloaded result look the same as the original.
        stored = result.as_stored()
        # A result that was assembled by hand has not passed through the migration.
        stored = _apply_labels(replace(stored, run=RUN_DEFAULTS | stored.run))
        self.notes, self.run, self.details = stored.notes, stored.run, stored.details
        self.values, self.options = self.run["values"], self.run["options"]
        self.kind: str = self.run["analysis"]
        if self.kind == "remedy":
            self.kind = "rule_search" if "prediction" in self.values else "raise_plan"
        self.is_pay = self.kind in ("pay", "raise_plan")
        self.alpha: float = round(1 - self.run["level"], 12)
        self.confidence = f"{self.run['level'] * 100:.10g}%"
        self.is_continuous = (
            "outcome" in self.values and self.values["outcome"]["kind"] == "continuous"
        )
        self.is_reversed = bool(self.options.get("reverse_score"))
        self.adverse: bool | None = self.run.get("adverse")
        self.counts_spared = self.kind == "impact" and bool(self.adverse)

        self.rows: list[ReportRow] = []
        self.stratum_rows: list[ReportRow] = []
        self.model_comparisons: list[ReportRow] = []
        for row in map(self._bind_row, stored.rows):
            if row.model is None or (row.attribute and "_difference" not in row.metric):
                (self.rows if row.stratum is None else self.stratum_rows).append(row)
            elif not row.stratum:
                self.model_comparisons.append(row)
        self.metrics = list(dict.fromkeys(row.metric for row in self.rows))
        totals = [row for row in self.rows if row.feature is None]
        self._by_key, self.by_stratum = _index_rows(totals), _index_rows(self.stratum_rows)
        self.keys = list(self._by_key)
        for rows in (rows for by_metric in self._by_key.values() for rows in by_metric.values()):
            if len(rows) > MAX_UNSORTED:
                rows.sort(key=lambda row: (row.estimate is None, -row.value))
        self._index = {
            (row.metric, row.key, row.group, row.stratum): row
            for row in (*self.model_comparisons, *totals, *self.stratum_rows)
        }
        self.contributions = group_by(
            (row for row in self.rows if row.feature is not None),
            lambda row: (row.metric, row.key, row.group),
        )

    def _bind_row(self, row: Row) -> ReportRow:
        """Bypass the frozen dataclass's `__init__`, which is slow for thousands of strata."""
        bound = object.__new__(ReportRow)
        vars(bound).update(vars(row), view=self)
        return bound

    def get_subject(self, entry: About, **fields: object) -> ReportRow:
        """Return what an `entry` of `details` is about, as a row with any further `fields`."""
        return self._bind_row(parse_subject(entry).updated(**fields))

    def select_rows(self, key: ResultKey, *metrics: str) -> list[ReportRow]:
        """Return the whole table's rows of `key`, in the order of `metrics`."""
        by_metric = self._by_key.get(key, {})
        return [row for metric in metrics for row in by_metric.get(metric, [])]

    def select_by_key(self, *metrics: str) -> list[list[ReportRow]]:
        """Return `select_rows` of each key that has some of `metrics`."""
        return [rows for key in self.keys if (rows := self.select_rows(key, *metrics))]

    def find_row(
        self, metric: str, key: ResultKey, group: Sequence[str] | None, stratum: Labels = None
    ) -> ReportRow | None:
        return self._index.get((metric, key, None if group is None else tuple(group), stratum))

    def get_model(self, name: str | None) -> ModelSummary | None:
        """Return the summary of the model `name`, or else of the first or only model."""
        return self.details.get("models", {}).get(name or "", self.details.get("model"))

    def is_significant(self, p_value: float | None) -> bool:
        return p_value is not None and p_value < self.alpha

    def is_borderline(self, p_value: float | None) -> bool:
        return p_value is not None and self.alpha / 2 < p_value < self.alpha * 2

    @property
    def about(self) -> dict[str, str]:
        """The option `about`, by lower-case name. A confidential result's legend says so."""
        items = (self.options.get("about") or {}).items()
        texts = {name.lower(): str(text) for name, text in items if text not in (None, "")}
        legend = texts.get("legend", "")
        if self.options.get("confidential") and "confidential" not in legend.lower():
            texts["legend"] = f"Confidential: {legend}" if legend else "Confidential"
        return texts

    @property
    def input_name(self) -> str:
        return str(self.run["input"].get("name") or "a table")

    @property
    def attribute_columns(self) -> list[str]:
        return list(dict.fromkeys(column for key in self.keys for column in key.attribute))

    @property
    def strata_name(self) -> str:
        """The columns of `by`."""
        return join_words(self.details["strata"]["columns"])

    def format_stratum(self, stratum: Labels) -> str:
        """Return the name of `stratum`. A period is named without its column."""
        if not stratum:
            return "Whole table"
        summary = self.details["strata"]
        return " & ".join(
            label if column == summary["time"] else _phrasing.format_group([column], [label])
            for column, label in zip(summary["columns"], stratum, strict=True)
        )

    def format_rate(self, role: str, outcome_class: str | None = None) -> str:
        """Return the name of the mean of the column in `role`: '"hired" rate', 'average pay'."""
        if (column := self.values.get(role)) is None:
            return "rate"
        if column["kind"] == "continuous":
            return f"average {column['name']}"
        return f"{self.format_event(role, outcome_class)} rate"

    def format_event(self, role: str, outcome_class: str | None = None) -> str:
        """Return what counts as 1 in the column in `role`: '"hired"', '"status: denied"'."""
        column = self.values[role]
        positive = outcome_class or column["positive"] or ""
        is_boolean = positive.lower() in ("1", "true", "yes") and not outcome_class
        return f'"{column["name"]}"' if is_boolean else f'"{column["name"]}: {positive}"'

    def get_label(self, metric: str) -> str:
        if self.counts_spared and metric == self.details["impact"]["rate_metric"]:
            return "Share spared"
        is_average = metric == "rate" and self.is_continuous
        return "Average" if is_average else self.adapt_wording(get_metric(metric).label)

    def get_noun(self, metric: str) -> str:
        """Return the label of `metric` for use inside a sentence."""
        return lower_first(self.get_label(metric))

    def get_meaning(self, metric: str) -> str:
        """Return the definition of `metric`. One that the result itself holds takes precedence."""
        if self.counts_spared and metric == self.details["impact"]["rate_metric"]:
            return "The share of the group that escapes the harm, or scores below the cut-off."
        stored_meaning = self.run.get("metric_meanings", {}).get(metric)
        return stored_meaning or self.adapt_wording(get_metric(metric).meaning)

    def adapt_wording(self, text: str) -> str:
        """Return `text` with "flag" for "select" if the outcome is a harm."""
        if not self.adverse or self.kind == "impact":
            return text
        return re.sub("|".join(_ADVERSE_TERMS), lambda match: _ADVERSE_TERMS[match[0]], text)

    @cached_property
    def joint_families(self) -> set[tuple[str, bool]]:
        """Each (metric, is not a feature's row) that has simultaneous intervals."""
        rows = self.rows + self.model_comparisons
        return {(r.metric, r.feature is None) for r in rows if r.bounds != (r.low, r.high)}

    @cached_property
    def decimals_by_unit(self) -> dict[str, int]:
        """The decimals that each unit needs to show its median interval and its largest value."""
        decimals = {}
        estimated = (row for row in self.rows if row.is_estimated and row.feature is None)
        for unit, rows in group_by(estimated, lambda row: row.unit).items():
            widths = [r.high - r.low for r in rows if r.low is not None and r.high is not None]
            median_width = median([width for width in widths if width > 1e-12] or [0])
            median_width *= 100 if unit == "share" else 1
            magnitude = max(abs(row.value) for row in rows)
            minimum = 1 if unit in ("share", "percent") else count_decimals(magnitude, 3)
            decimals[unit] = max(minimum, count_decimals(median_width / 3, 1))
        return decimals

    @cached_property
    def baselines(self) -> dict[Labels, Labels]:
        """The baseline of each stratum."""
        strata = self.details["strata"]["strata"]
        return {tuple(entry["stratum"]): tuple(entry["baseline"] or ()) for entry in strata}


def _index_rows(rows: Iterable[ReportRow]) -> dict[ResultKey, dict[str, list[ReportRow]]]:
    by_key = group_by(rows, lambda row: row.key)
    return {key: group_by(key_rows, lambda row: row.metric) for key, key_rows in by_key.items()}


def _apply_labels(result: ResultDocument) -> ResultDocument:
    """Return `result` with the names of the option `labels`.

    `run["options"]` and `run["columns"]` keep the names of the table.
    """
    names = DisplayNames(**result.run["labels"])
    if not any(names):
        return result
    by = result.details["strata"]["columns"] if "strata" in result.details else []

    def relabel(value: object, key: str = "", attribute: Sequence[str] = ()) -> Any:
        if isinstance(value, dict):
            attribute = value.get("attribute") or attribute
            return {name: relabel(item, name, attribute) for name, item in value.items()}
        if isinstance(value, list | tuple):
            if key in _GROUP_KEYS | _STRATUM_KEYS and all(isinstance(v, str) for v in value):
                return type(value)(names.get_labels(attribute if key in _GROUP_KEYS else by, value))
            return type(value)(relabel(item, key, attribute) for item in value)
        if not isinstance(value, str) or key not in _COLUMN_KEYS:
            return value
        is_group_term = key == "term" and len(attribute) == 1
        return names.get_column(names.get_label(attribute[0], value) if is_group_term else value)

    run = result.run | {"features": relabel(result.run["features"], "features"), "values": {}}
    if "sensitive" in run:
        run["sensitive"] = relabel(run["sensitive"], "sensitive")
    for role, column in result.run["values"].items():
        name = column["name"]
        positive = column["positive"] and names.get_label(name, column["positive"])
        run["values"][role] = column | {"name": names.get_column(name), "positive": positive}
    rows = [Row(**relabel(vars(row))) for row in result.rows]
    return replace(result, rows=rows, run=run, details=relabel(result.details))

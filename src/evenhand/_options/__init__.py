"""Every option of the analyses, declared once.

A field below is a keyword in Python, a flag of the same name, a line of each one's help, and an
entry in the record of the run. An analysis takes the options of the classes that its own inherits.
Nothing heavy is imported here, so that `evenhand --help` is quick.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated

from evenhand._errors import InputError
from evenhand._options.declaration import (
    FINITE,
    Constraint,
    Option,
    Options,
    declare_list,
    declare_switch,
    require_choice,
    require_fraction,
    require_integer,
)

Names = str | Sequence[str]
# A name, several names, or an array in place of a name.
Column = str | Collection[object]
# A value of a column, several, or a mapping from columns to such values.
Values = str | float | Collection[object]
CMI_METHODS = ("odds_ratio", "single", "separate", "knn")
PERIODS = ("month", "quarter", "year")
_OPTIONS_NEEDING_KNOWN_GROUPS = (
    "explain",
    "people",
    "discover",
    "limit",
    "pay",
    "learner",
    "group_learner",
    "split",
)
RULE_KINDS = ("threshold", "drop", "constrained")
_FOLDS = require_integer(2, 100, "; for a single train and test split, give split instead")
_TRAINING_FRACTION = require_fraction(0.6, "the share of rows to train on")
_CORES = Constraint(
    lambda value: value == -1 or require_integer(1).is_met(value),
    "Give a number of cores, or leave it out to use all.",
)
_DECIMAL_MARKS = Constraint(lambda value: value in (".", ","), "Give one of '.', ','.")
_DATE_ORDERS = Constraint(lambda value: value in ("dmy", "mdy"), "Give one of 'dmy', 'mdy'.")
_GROUP_SIZE = require_integer(3, 1000, "; to withhold nothing, give confidential instead")
_LABELS = Constraint(
    lambda value: (
        isinstance(value, Mapping) and all(isinstance(v, str | Mapping) for v in value.values())
    ),
    "Give a name for a column, or names for its values: {'SEX': {'2': 'Women'}}.",
)
_PERSON = Constraint(
    lambda value: value is not True, "Give the columns that identify a person, or False."
)
_TEXTS = Constraint(
    lambda value: isinstance(value, Mapping), "Give texts by name: {'title': 'Pay'}."
)


@dataclass(frozen=True, kw_only=True)
class ReadOptions(Options):
    """Reading an ambiguous file."""

    header: Annotated[
        Names | bool | None,
        Option("NAMES", "the columns of a file with no header row, or none to number them from 1"),
    ] = None
    sheet: Annotated[
        str | int | None, Option("NAME", "sheet of a workbook (default: the one with the columns)")
    ] = None
    separator: Annotated[
        str | None, Option("CHARACTER", "what separates the fields, or tab (default: detected)")
    ] = None
    encoding: Annotated[
        str | None, Option("NAME", "encoding of a text file, such as cp1252 (default: detected)")
    ] = None
    decimal: Annotated[
        str | None,
        Option("MARK", "the decimal mark, . or , for numbers such as 12.500", _DECIMAL_MARKS),
    ] = None
    date_order: Annotated[
        str | None, Option("ORDER", "dmy or mdy, for dates such as 01/02/2024", _DATE_ORDERS)
    ] = None
    missing: Annotated[
        Values | None,
        declare_list(
            "[COLUMN=]VALUE", "a further value that means missing, anywhere or in a column"
        ),
    ] = None
    categorical: Annotated[
        Names | None, declare_list("COLUMNS", "columns to read as categories")
    ] = None


@dataclass(frozen=True, kw_only=True)
class RunOptions(Options):
    """Running."""

    level: Annotated[
        float, Option("NUMBER", "coverage of the intervals", require_fraction(0.95))
    ] = 0.95
    seed: Annotated[
        int, Option("N", "the same seed gives the same numbers", require_integer(0, 2**31 - 1))
    ] = 0
    jobs: Annotated[int | None, Option("N", "cores to use (default: all)", _CORES)] = None
    scheduler: Annotated[
        str | None, Option("ADDRESS", "run on the Dask cluster at this address")
    ] = None


@dataclass(frozen=True, kw_only=True)
class RowOptions(Options):
    """Rows."""

    where: Annotated[
        str | None, Option("CONDITION", "keep the rows that meet this SQL, as in year >= 2024")
    ] = None
    weights: Annotated[Column | None, Option("COLUMN", "sampling weights")] = None
    counts: Annotated[Column | None, Option("COLUMN", "how many people each row stands for")] = None
    cluster: Annotated[
        Column | None, declare_list("COLUMNS", "what ties rows together (default: person)")
    ] = None
    person: Annotated[
        Names | bool | None,
        Option(
            "COLUMNS",
            "what identifies a person",
            _PERSON,
            repeats=True,
            negation="every row is another person",
        ),
    ] = None
    duplicates: Annotated[
        str | None,
        Option(
            "ACTION",
            "keep or drop rows that repeat in every column",
            require_choice("keep", "drop"),
        ),
    ] = None


@dataclass(frozen=True, kw_only=True)
class OutputOptions(Options):
    """Output."""

    about: Annotated[
        Mapping[str, object] | None,
        Option("NAME=TEXT", "text for the report's front: title, author, legend", _TEXTS, True),
    ] = None
    labels: Annotated[
        Mapping[str, object] | None,
        Option("COLUMN[:VALUE]=TEXT", "a name to show, as in SEX:2=Women", _LABELS, True),
    ] = None
    min_group_size: Annotated[
        int, Option("N", "the fewest people behind an amount that is shown", _GROUP_SIZE)
    ] = 3
    confidential: Annotated[bool, declare_switch("withhold no amount, and mark every page")] = False


@dataclass(frozen=True, kw_only=True)
class PeopleOptions(Options):
    """Output."""

    people: Annotated[
        bool,
        declare_switch("a row for each person, kept out of every report")._replace(metavar="FILE"),
    ] = False


@dataclass(frozen=True, kw_only=True)
class TableOptions(RowOptions, RunOptions, ReadOptions, OutputOptions):
    """What to measure."""

    sensitive: Annotated[
        Column,
        declare_list("COLUMNS", "what defines the groups; several give each and all together"),
    ]
    positive: Annotated[
        Values | None,
        declare_list("VALUES", "the values that count as 1 (default: 1, true or yes)"),
    ] = None
    unknown: Annotated[
        Values | None,
        declare_list("[COLUMN=]LABEL", "a label of a sensitive column that means not stated"),
    ] = None
    blanks: Annotated[
        str | None,
        Option(
            "ACTION",
            "a blank decision or outcome is negative, or one to exclude",
            require_choice("negative", "exclude"),
        ),
    ] = None


@dataclass(frozen=True, kw_only=True)
class GroupOptions(TableOptions):
    """What to measure."""

    adverse: Annotated[
        bool | None,
        declare_switch("the positive value, or a higher one, is a harm and not a benefit"),
    ] = None
    cuts: Annotated[
        Values | None,
        declare_list("[COLUMN=]POINTS", "cut a numeric sensitive column, as in age=40,55"),
    ] = None
    gate: Annotated[
        Mapping[str, float] | Names | None,
        declare_list("METRIC=LIMIT", "limits by metric, to pass or fail"),
    ] = None
    membership: Annotated[
        Mapping[str, str] | None,
        declare_list("GROUP=COLUMN", "each group's probabilities, where sensitive is unrecorded"),
    ] = None
    by: Annotated[
        Column | None, declare_list("COLUMNS", "give every figure within each stratum too")
    ] = None
    period: Annotated[
        str | None,
        Option("NAME", "cut dates in by: month, quarter or year", require_choice(*PERIODS)),
    ] = None
    baseline: Annotated[
        Values | None, declare_list("STRATUM", "give each gap's change from this stratum")
    ] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("period", "baseline"):
            if getattr(self, name) is not None and self.by is None:
                raise InputError(f"{name} needs by, the column that makes the strata. Add by.")
        for name in _OPTIONS_NEEDING_KNOWN_GROUPS if self.membership is not None else ():
            if (value := getattr(self, name, None)) is not None and value is not False:
                raise InputError(
                    f"{name} needs each person's group, and membership gives only probabilities. "
                    "Leave one of the two out."
                )


@dataclass(frozen=True, kw_only=True)
class ScoreOptions(Options):
    """What to measure."""

    reverse_score: Annotated[
        bool | None, declare_switch("a lower score or rank means positive")
    ] = None


@dataclass(frozen=True, kw_only=True)
class PredictionOptions(ScoreOptions):
    """What to measure."""

    prediction_positive: Annotated[
        Values | None,
        declare_list("VALUES", "the prediction's labels that count as 1 (default: the outcome's)"),
    ] = None


@dataclass(frozen=True, kw_only=True)
class FeatureOptions(TableOptions):
    """What to measure."""

    outcome: Annotated[Column | None, Option("COLUMN", "what happened: hired, repaid, salary")] = (
        None
    )
    threshold: Annotated[
        float | None, Option("NUMBER", "a probability or score at or above it counts as 1", FINITE)
    ] = None
    reference: Annotated[
        Values | None,
        declare_list("[COLUMN=]GROUP", "the group to compare with (default: the largest)"),
    ] = None
    features: Annotated[
        Names | None,
        declare_list("COLUMNS", "columns to hold fixed")._replace(negation="there are no features"),
    ] = None
    exclude: Annotated[Names | None, declare_list("COLUMNS", "columns to leave out")] = None
    metrics: Annotated[
        Names | None,
        declare_list("METRICS", "compute only these; model stands for all of a model's"),
    ] = None


@dataclass(frozen=True, kw_only=True)
class LearnerOptions(Options):
    """Estimation."""

    learner: Annotated[
        object, Option(None, "a scikit-learn estimator for the outcome (default: our ensemble)")
    ] = None
    group_learner: Annotated[object, Option(None, "likewise, a classifier for the group")] = None
    folds: Annotated[int, Option("N", "cross-fitting folds", _FOLDS)] = 5
    split: Annotated[
        float | None,
        Option("SHARE", "train once on this share, in place of cross-fitting", _TRAINING_FRACTION),
    ] = None
    cmi_method: Annotated[
        str, Option("NAME", ", ".join(CMI_METHODS), require_choice(*CMI_METHODS))
    ] = CMI_METHODS[0]


@dataclass(frozen=True, kw_only=True)
class AttributionOptions(Options):
    """Attribution."""

    explain: Annotated[bool, declare_switch("divide each gap among the columns")] = False
    feature_groups: Annotated[
        Mapping[str, Sequence[str]] | None,
        declare_list("NAME=COLUMNS", "explain columns as one, as in family=wed,kids"),
    ] = None
    explain_precision: Annotated[
        float | None,
        Option("NUMBER", "stop explaining at this relative error", require_fraction(0.01)),
    ] = None
    explain_budget: Annotated[
        int | None, Option("N", "fit at most this many subsets of the columns", require_integer(1))
    ] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("feature_groups", "explain_precision", "explain_budget"):
            if getattr(self, name) is not None and not self.explain:
                raise InputError(f"{name} only has an effect with explain. Add explain.")


@dataclass(frozen=True, kw_only=True)
class AuditOptions(
    FeatureOptions,
    GroupOptions,
    PredictionOptions,
    AttributionOptions,
    LearnerOptions,
    PeopleOptions,
):
    """What to measure."""

    prediction: Annotated[
        Column | None,
        declare_list("COLUMNS", "labels, probabilities or scores of one model, or several"),
    ] = None
    discover: Annotated[
        bool | None,
        declare_switch("find segments where a gap differs (default: like-for-like gaps only)"),
    ] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.outcome is None and self.prediction is None:
            raise InputError(
                "There is nothing to audit. Give an outcome column, a prediction, or both."
            )
        if self.prediction is None and (self.reverse_score or self.prediction_positive is not None):
            raise InputError(
                "reverse_score and prediction_positive apply to a prediction. Give prediction, or "
                "leave them out."
            )
        if self.explain and self.cmi_method != CMI_METHODS[0]:
            raise InputError("explain needs the default cmi_method. Leave one of the two out.")


@dataclass(frozen=True, kw_only=True)
class ImpactOptions(GroupOptions, ScoreOptions):
    """What to measure."""

    decision: Annotated[
        Column | None, declare_list("COLUMNS", "who was selected, or stages in order")
    ] = None
    applicants: Annotated[
        Column | None, Option("COLUMN", "head counts; decision is then the number selected")
    ] = None
    score: Annotated[
        Column | None, Option("COLUMN", "a score, to compare the shares above its median")
    ] = None
    threshold: Annotated[
        float | None, Option("NUMBER", "a pass mark for score, in place of its median", FINITE)
    ] = None
    reference: Annotated[
        Values | None,
        declare_list("[COLUMN=]GROUP", "the group to compare with (default: the highest rate)"),
    ] = None
    exclude_small: Annotated[
        bool, declare_switch("leave categories under 2% out of the ratios")
    ] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.decision is None) == (self.score is None):
            raise InputError(
                "Give either decision, the column that says who was selected, or score, a column "
                "of numbers, but not both."
            )
        if self.score is not None and self.positive is not None:
            raise InputError("positive applies to a decision, not to a score. Leave it out.")
        if self.score is None and self.reverse_score:
            raise InputError("reverse_score applies to a score. Give score, or leave it out.")
        if self.score is None and self.threshold is not None:
            raise InputError("threshold is a pass mark for a score. Give score, or leave it out.")
        for name in ("score", "positive", "counts") if self.applicants is not None else ():
            if getattr(self, name) is not None:
                raise InputError(
                    f"With applicants, decision is the number selected in each row, so {name} "
                    "does not apply. Leave one of the two out."
                )


@dataclass(frozen=True, kw_only=True)
class PayrollOptions(Options):
    """What to measure."""

    bonus: Annotated[Column | None, Option("COLUMN", "each person's bonus, with 0 for none")] = None
    hours: Annotated[
        Column | None, Option("COLUMN", "the hours or share of full time that pay is divided by")
    ] = None


@dataclass(frozen=True, kw_only=True)
class PayOptions(PayrollOptions, GroupOptions, PeopleOptions):
    """What to measure."""

    pay: Annotated[Column, Option("COLUMN", "each person's pay")]
    reference: Annotated[
        Values | None, declare_list("[COLUMN=]GROUP", "the group to compare with (default: men)")
    ] = None
    features: Annotated[
        Names | None,
        declare_list("COLUMNS", "the grounds for pay")._replace(negation="hold only by fixed"),
    ] = None
    exclude: Annotated[Names | None, declare_list("COLUMNS", "columns to leave out")] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.positive is not None or self.adverse:
            raise InputError("Pay is an amount and a benefit. Leave out positive= and adverse=.")
        if self.blanks == "negative":
            raise InputError("blanks='negative' is for a decision, and pay is an amount. Omit it.")


@dataclass(frozen=True, kw_only=True)
class RemedyOptions(FeatureOptions, GroupOptions, PredictionOptions, PayrollOptions, PeopleOptions):
    """What to remedy."""

    limit: Annotated[
        Mapping[str, float] | Names, declare_list("METRIC=LIMIT", "limits by metric, as for a gate")
    ]
    prediction: Annotated[
        Column | None, Option("COLUMN", "the model's labels, probabilities or scores")
    ] = None
    rules: Annotated[
        Names | None,
        declare_list("KINDS", f"the rules to try: {', '.join(RULE_KINDS)} (default: all)"),
    ] = None
    use_group: Annotated[bool, declare_switch("allow a threshold for each group")] = False
    budget: Annotated[float | None, Option("AMOUNT", "the most that raises may cost", FINITE)] = (
        None
    )
    max_raise: Annotated[float, Option("PERCENT", "the most that anyone's pay rises", FINITE)] = 20
    learner: Annotated[
        object, Option(None, "a scikit-learn estimator to refit (default: our ensemble)")
    ] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.gate is not None:
            raise InputError("remedy has no gate. Give its limits as limit= instead.")
        if not self.limit:
            raise InputError("limit is empty. Name a metric, as in selection_rate_gap=0.05.")


@dataclass(frozen=True, kw_only=True)
class SensitivityOptions(FeatureOptions):
    """What to measure."""

    target: Annotated[
        Column | None, Option("COLUMN", "the predictions or decisions to analyse")
    ] = None
    model: Annotated[object, Option(None, "a fitted estimator, or a function of a table")] = None
    all_inputs: Annotated[bool, declare_switch("give the indices of every input")] = False
    loss: Annotated[
        str, Option("NAME", "squared or absolute", require_choice("squared", "absolute"))
    ] = "squared"
    sample_rows: Annotated[
        int, Option("N", "most rows behind the simulated indices", require_integer(100))
    ] = 20_000

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.target is None) == (self.model is None):
            raise InputError(
                "Give either target, a column of predictions or decisions, or model, a fitted "
                "estimator or a function, but not both."
            )


OPTIONS_BY_ANALYSIS: dict[str, type[TableOptions]] = {
    "audit": AuditOptions,
    "impact": ImpactOptions,
    "pay": PayOptions,
    "remedy": RemedyOptions,
    "sensitivity": SensitivityOptions,
}

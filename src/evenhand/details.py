"""What a result holds in `details` and `run`. Each class is the JSON object of the same keys.

A key that is not required is one that some stored results lack.
"""

from typing import TYPE_CHECKING, Any, Literal, NotRequired, TypedDict

if TYPE_CHECKING:
    Number = float
else:
    # JSON has no infinity or NaN, so a stored document has null for them.
    Number = float | None
Labels = list[str]
Verdict = Literal["pass", "fail", "inconclusive"]
CheckVerdict = Verdict | Literal["undecided"]
CheckScope = Literal["table", "stratum", "pooled", "undecided strata", "segment"]


class About(TypedDict):
    """Names what an entry concerns, with the keys of a row."""

    attribute: Labels
    group: NotRequired[Labels | None]
    reference: NotRequired[Labels | None]
    outcome_class: NotRequired[str | None]
    model: NotRequired[str | None]
    stratum: NotRequired[Labels | None]
    stage: NotRequired[str | None]


class Estimated(TypedDict):
    estimate: float | None
    low: float | None
    high: float | None


class GateCheck(About, Estimated):
    """A ratio `of_harm` is the reference's rate of harm over the group's."""

    metric: str
    limit: Number
    scope: CheckScope
    of_harm: bool
    segment: str | None
    verdict: CheckVerdict
    rows_needed: int | None
    reason: str | None


class Gate(TypedDict):
    verdict: Verdict
    limits: dict[str, Number]
    rows_needed: int | None
    summary: str
    checks: list[GateCheck]
    threshold: NotRequired[float | None]
    models: NotRequired[dict[str, Verdict]]


class WorstOff(About, Estimated):
    metric: str
    worse: Literal["higher", "lower"] | None
    adjusted_p_value: float | None
    compared_with: Labels | None


class LargestGap(About, Estimated):
    metric: str
    highest: Labels | None
    lowest: Labels | None
    groups_left_out: int


class CalibrationBin(TypedDict):
    predicted: Number
    observed: Number
    n: int


class Learner(TypedDict):
    """`attribute` is None for a learner of the outcome."""

    target: str
    attribute: Labels | None
    members: dict[str, Number]
    member_losses: dict[str, Number]
    loss: float | None
    baseline_loss: float | None
    loss_name: str
    calibration: list[CalibrationBin]
    training_rows: int
    boosting_library: NotRequired[str]


class Histogram(TypedDict):
    edges: list[Number]
    group: list[Number]
    reference: list[Number]


class Overlap(About):
    """Of the `total` in the two groups, `people` have a counterpart in the other."""

    share: Number
    histogram: Histogram
    people: NotRequired[int]
    total: NotRequired[int]


class ThresholdPoint(TypedDict):
    threshold: Number
    estimate: Number
    low: Number
    high: Number


class ThresholdCurve(About):
    points: list[ThresholdPoint]


class ModelCurve(ThresholdCurve):
    metric: str


class BandedBin(CalibrationBin):
    low: Number
    high: Number


class CalibrationCurve(About):
    bins: list[BandedBin]


class Attribution(About):
    metric: str
    total: float | None
    baseline: float | None
    subsets: int
    exact: bool
    subset_error: Number
    rows: int


class Coefficient(TypedDict):
    term: str
    estimate: float | None
    se: float | None


class Absorbed(TypedDict):
    feature: str
    levels: int


class Shift(TypedDict):
    """How far the regression's gap moves when `term` is added to it."""

    term: str
    kind: Literal["curve", "interaction", "code", "other"]
    shift: Number


class Regression(About):
    """Coefficients and shifts are on `scale`."""

    scale: Literal["outcome", "log"]
    coefficients: list[Coefficient]
    absorbed: list[Absorbed]
    r_squared: float | None
    differences: list[Shift]
    disagrees: bool


class ModelSummary(TypedDict):
    kind: str
    threshold: float | None


class FrontierPoint(TypedDict):
    """`gap` is that of `group`. `beaten_by` has the models that are as good on both, or better."""

    model: str
    accuracy: Number
    group: Labels
    gap: Number
    beaten_by: list[str]


class Frontier(About):
    metric: str
    accuracy_metric: str
    points: list[FrontierPoint]


class Amplification(About, Estimated):
    model_metric: str
    model_gap: Number
    data_gap: Number
    verdict: str


class Category(TypedDict):
    group: Labels
    n: int
    selected: int
    share: Number
    rate: float | None
    impact_ratio: float | None
    low: float | None
    high: float | None
    p_value: float | None
    below_four_fifths: bool | None
    excluded: bool


class CategoryTable(About):
    """Tests are against the `benchmark`, where the `highest` group is too small for that."""

    benchmark: Labels | None
    unknown: int
    highest: Labels | None
    categories: list[Category]


class FunnelStage(TypedDict):
    """`n` people have a result, and `undecided` more reached the stage and have none."""

    stage: str
    n: int
    undecided: int
    selected: int
    rate: float | None
    ratio: float | None


class Funnel(About):
    """Each stage's `ratio` is to the one `reference`. `loses_most` has the lowest under 1."""

    stages: list[FunnelStage]
    loses_most: str | None


class Pooling(About):
    """`strata` hold both groups. `ratio_of_mix` is the overall ratio that equal rates within
    each of them would give."""

    strata: int
    people_left_out: int
    ratio_of_mix: Number
    homogeneity_p_value: float | None
    breslow_day_p_value: float | None


class Impact(TypedDict):
    rate_metric: str
    median: float | None
    people: int
    tables: list[CategoryTable]
    funnels: NotRequired[list[Funnel]]
    pooling: NotRequired[list[Pooling]]


class Proxy(TypedDict):
    feature: str
    association: Number


class Diagnosis(About):
    verdict: str
    paths: list[str]
    text: str
    assumes: str
    proxies: list[Proxy]
    carried: Estimated | None
    predictability: float | None


class Intersection(About):
    sobol: float | None
    members: dict[str, float | None]
    beyond_members: Estimated | None
    text: str


class Truth(About):
    metric: str
    value: Number


class Stratum(TypedDict):
    stratum: Labels
    n: int
    baseline: Labels | None
    outcome_share: NotRequired[Number]


class StrataSummary(TypedDict):
    """`time` is the column whose values are periods."""

    columns: Labels
    time: str | None
    strata: list[Stratum]


class Heterogeneity(About):
    """The test that a gap is the same in the `strata` that have an interval."""

    metric: str
    strata: int
    p_value: Number


class InferredGroup(TypedDict):
    """Of about `people`, `known` are recorded. Their mean probability of the group is `observed`,
    and would be `expected` if calibrated. The correction is `measured` on them if they suffice."""

    group: Labels
    people: int
    known: int
    measured: bool
    observed: float | None
    expected: float | None
    agrees: bool | None


class Weighted(About, Estimated):
    metric: str


class Inferred(About):
    groups: list[InferredGroup]
    weighted: list[Weighted]


class GroupThreshold(About):
    threshold: Number


class GroupChange(About):
    """Of `n` people, those whom a rule newly selects, and those whom it no longer does."""

    n: int
    added: int
    removed: int


class LevelledDown(About):
    """The group lost on the metric, and the reference, which was worst off, hardly gained."""

    metric: str


class RulePoint(TypedDict):
    """`standing` is current, explored, proven or recommended. `worst` is by limited metric."""

    kind: str
    standing: str
    accuracy: Number
    selection_rate: Number
    worst: dict[str, Number]


class RuleSearch(TypedDict):
    """`kind` is None if there is no rule. A selection pays from a probability of `cost`."""

    limits: dict[str, Number]
    kind: str | None
    summary: str
    rows_needed: int | None
    cost: Number
    reads: list[str]
    dropped: list[str]
    threshold: float | None
    thresholds: list[GroupThreshold]
    changes: list[GroupChange]
    levels_down: list[LevelledDown]
    frontier: list[RulePoint]


class Segment(About, Estimated):
    """`rule` is SQL, and `text` the same in words. It selects `n` people, of any group. The rest
    are those in none of the comparison's segments."""

    metric: str
    columns: Labels
    rule: str
    text: str
    n: int
    p_value: Number
    percent: Estimated | None
    rest: Estimated
    rest_percent: Estimated | None


class Benchmark(TypedDict):
    """A column's partial R² with the outcome and the group, and the one share worth as much."""

    feature: str
    outcome: Number
    group: Number
    value: Number


class Robustness(About):
    value: Number
    interval_value: Number
    benchmarks: list[Benchmark]


class PayCategory(About):
    """`flagged` is None where the gap cannot be given."""

    flagged: bool | None


class Pay(TypedDict):
    threshold: Number
    categories: list[PayCategory]


class PlannedGap(About):
    """`after` is from a fresh audit. `reason` says why a gap is not within the limit."""

    before: float | None
    promised: float | None
    after: float | None
    reached: bool | None
    reason: str | None


class CostPoint(TypedDict):
    """The whole table's gap that is furthest from 0 once `cost` is spent, and any category's."""

    cost: Number
    people: int
    gap: Number
    category_gap: float | None


class Remedy(TypedDict):
    """A cost, or the `payroll`, is None where it would tell the amounts of too few people."""

    metric: str
    limit: Number
    reached: bool
    people: int
    cost: float | None
    payroll: float | None
    full_cost: float | None
    flat_cost: float | None
    gaps: list[PlannedGap]
    curve: list[CostPoint]


class Details(TypedDict, total=False):
    gate: Gate
    membership: Inferred
    strata: StrataSummary
    heterogeneity: list[Heterogeneity]
    worst_off: list[WorstOff]
    largest_gap: list[LargestGap]
    learners: list[Learner]
    overlap: list[Overlap]
    threshold_curves: list[ThresholdCurve]
    attribution: list[Attribution]
    regression: list[Regression]
    segments: list[Segment]
    robustness: list[Robustness]
    model: ModelSummary
    models: dict[str, ModelSummary]
    model_curves: list[ModelCurve]
    calibration_curves: list[CalibrationCurve]
    trade_offs: list[Frontier]
    amplification: list[Amplification]
    impact: Impact
    search: RuleSearch
    diagnosis: list[Diagnosis]
    intersections: list[Intersection]
    unexplained_share: Estimated | None
    transform: str
    truth: list[Truth]
    pay: Pay
    remedy: Remedy


class ValueRecord(TypedDict):
    """An outcome, prediction, decision or score. One that is `reversed` is positive when low."""

    name: str
    kind: str
    positive: str | None
    classes: Labels
    reversed: NotRequired[bool]


class DisplayRecord(TypedDict):
    columns: dict[str, str]
    values: dict[str, dict[str, str]]


class StudyRecord(TypedDict):
    name: str
    sha256: str
    overrides: list[str]


class DatasetRecord(TypedDict):
    """How the table was read."""

    rows_read: NotRequired[int]
    rows_used: NotRequired[int]
    rows_dropped: dict[str, int]
    cluster: list[str] | str | None
    person: list[str]
    labels: DisplayRecord
    features: list[str]
    columns_left_out: dict[str, str]
    columns: dict[str, str]
    input: dict[str, str | None]


class RunExtras(TypedDict, total=False):
    """The keys of `run` that only some results have. A migration adds the last three."""

    adverse: bool | None
    data_threshold: float
    sensitive: list[str]
    study: StudyRecord
    invalid_reason: str
    metric_meanings: dict[str, str]
    two_sided_ratio_limit: bool


class Run(DatasetRecord, RunExtras):
    """What reproduces a result."""

    version: NotRequired[str]
    analysis: str
    seed: NotRequired[int]
    level: float
    values: dict[str, ValueRecord]
    options: dict[str, Any]

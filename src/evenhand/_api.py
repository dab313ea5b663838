"""The public analyses. Each takes its keywords from a class of options."""

from evenhand._options import (
    AuditOptions,
    ImpactOptions,
    PayOptions,
    RemedyOptions,
    SensitivityOptions,
)
from evenhand._options.declaration import expand_options
from evenhand._pipeline import run_analysis
from evenhand._result import Result


@expand_options(AuditOptions)
def audit(data: object, options: AuditOptions) -> Result:
    """Measure the gaps between groups in an outcome, in a model's predictions, or in both.

    Returns:
        A row for each metric and group: raw and like-for-like gaps of an `outcome`, and the
        selection and error rates of a `prediction`. A `gate` adds `details["gate"]`.

    Raises:
        InputError: for data or arguments that cannot be used, or with the table's open questions.
        ConvergenceError: if a solver reaches its iteration limit.

    Example:
        >>> table = {"sex": ["F", "M"] * 50, "hired": [0, 1, 1, 1] * 25}
        >>> result = audit(
        ...     table, outcome="hired", sensitive="sex", reference="M", metrics="raw_gap"
        ... )
        >>> result.rows[0].estimate
        -0.5
    """
    return Result(**vars(run_analysis("audit", data, options)))


@expand_options(ImpactOptions)
def impact(data: object, options: ImpactOptions) -> Result:
    """Give each group's selection or scoring rate, and its ratio to the highest rate.

    Give either `decision`, a column that says who was selected, or `score`, whose rate is the share
    strictly above the whole sample's median, or at or above `threshold`. A list of decisions is a
    funnel. `by` also pools the ratios within strata.

    Returns:
        Rows of rates, ratios, standard deviations and shortfalls. `details["impact"]` has the
        tables of a bias audit.

    Raises:
        InputError: for data or arguments that cannot be used, or with the table's open questions.

    Example:
        >>> table = {"sex": ["F", "M"], "applied": [200, 200], "hired": [30, 60]}
        >>> result = impact(table, decision="hired", applicants="applied", sensitive="sex")
        >>> result.to_frame().filter(metric="impact_ratio", group_label="F")["estimate"].item()
        0.5
    """
    return Result(**vars(run_analysis("impact", data, options)))


@expand_options(PayOptions)
def pay(data: object, options: PayOptions) -> Result:
    """Give the mean and median gaps in pay and bonus, who gets a bonus, and the pay quartiles.

    A statutory gap is 100 × (reference − group) / reference, so it is above 0 where the group is
    paid less. `features` adds the like-for-like gap.

    Returns:
        A row for each figure. With `by`, each category has its own rows, and `details["pay"]`
        flags those with a gap of 5% or more.

    Raises:
        InputError: for data or arguments that cannot be used, or with the table's open questions.
        ConvergenceError: if a solver reaches its iteration limit.

    Example:
        >>> table = {"sex": ["Female", "Male"] * 3, "pay": [35, 40, 45, 50, 55, 60]}
        >>> row = pay(table, pay="pay", sensitive="sex").rows[0]
        >>> row.metric, round(row.estimate, 1)
        ('mean_pay_gap', 10.0)
    """
    return Result(**vars(run_analysis("pay", data, options)))


@expand_options(RemedyOptions)
def remedy(data: object, options: RemedyOptions) -> Result:
    """Find a change that brings the gaps within `limit`.

    With a `prediction`, search for a decision rule whose limit holds on new people. With an
    `outcome` that is an amount and no prediction, plan raises.

    Returns:
        The gaps before and after. `rule` is the classifier that was found, or None, and `people`
        has each person's new decision or raise.

    Raises:
        InputError: for data or arguments that cannot be used, or with the table's open questions.
        ConvergenceError: if a solver reaches its iteration limit.

    Example:
        >>> from evenhand.simulate import payroll
        >>> table = payroll(10, percent=-6).draw(400, seed=0)
        >>> roles = {"outcome": "pay", "sensitive": "group", "features": ["title", "tenure"]}
        >>> plan = remedy(table, **roles, reference="A", limit={"adjusted_gap_percent": 2})
        >>> plan.details["remedy"]["reached"]
        True
    """
    return Result(**vars(run_analysis("remedy", data, options)))


@expand_options(SensitivityOptions)
def sensitivity(data: object, options: SensitivityOptions) -> Result:
    """Trace how the sensitive inputs influence a target: directly, or through other inputs.

    Give either `target`, a column of predictions or decisions, or `model`. With a `threshold`, the
    figures are those of the yes-or-no decision. `outcome`, the true value, adds equality of odds
    and the indices of the `loss`. Several sensitive inputs give each alone and their set.

    Returns:
        Rows of direct and indirect gaps and of sensitivity indices, and `details["diagnosis"]`.

    Raises:
        InputError: for data or arguments that cannot be used, or with the table's open questions.

    Example:
        >>> table = {"sex": ["F", "M"] * 50, "score": [(i % 2) + i / 1000 for i in range(100)]}
        >>> result = sensitivity(table, target="score", sensitive="sex", metrics="sobol")
        >>> round(result.rows[0].estimate, 1)
        1.0
    """
    return Result(**vars(run_analysis("sensitivity", data, options)))

"""Every command and the options that cost time, through Python and the command line."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import polars as pl

import evenhand as eh
from benchmarks.coverage import membership
from benchmarks.speed import groups, tables
from benchmarks.speed.process import time_command
from benchmarks.speed.timing import Timing, matches_truth, scale_row_count
from evenhand import simulate

_ROLES = {"outcome": "outcome", "sensitive": "group"}
_GAP_LIMIT = 2


def run_benchmarks() -> Iterator[Timing]:
    for benchmark in (
        _time_payrolls,
        _time_pay_studies,
        _time_hiring,
        _time_lending,
        _time_models,
        _time_many_groups,
    ):
        yield from benchmark()


def _time_payrolls() -> Iterator[Timing]:
    for row_count, title_count, store_count in tables.PAYROLLS:
        setting, table = tables.make_payroll(scale_row_count(row_count), title_count, store_count)
        label = (
            f"Pay audit, {title_count:,} titles"
            + f", {store_count} stores and managers" * bool(store_count)
        )
        yield time_command(
            label, "audit", table, setting.options, partial(matches_truth, truth=setting.truth)
        )

    setting = simulate.payroll(scale_row_count(10_000) // 10, percent=-6, sampling="panel")
    options = setting.options | {"by": "year", "baseline": "2021", "where": "tenure < 25"}
    check = partial(matches_truth, truth={("adjusted_gap_percent", "B"): -6})
    yield time_command(
        "A panel, with `by` and `where`",
        "audit",
        setting.draw(scale_row_count(100_000)),
        options,
        check,
    )


def _time_pay_studies() -> Iterator[Timing]:
    rng, row_count = np.random.default_rng(1), scale_row_count(100_000)
    staff = tables.make_payroll(row_count, row_count // 100, 50)[1].with_columns(
        employee_id=np.arange(row_count),
        family=pl.format("family {}", pl.col("title").rank("dense") % 20),
        bonus=(rng.random(row_count) < 0.5) * rng.lognormal(7, 1, row_count).round(),
        hours=np.full(row_count, 40),
    )
    roles = {"sensitive": "group", "reference": "A", "bonus": "bonus", "hours": "hours"}
    roles |= {"features": ["title", "store", "manager", "rating", "tenure"]}
    roles |= {"by": "family", "people": True}
    limits = {"max_seconds": 15, "max_gigabytes": 1}
    means = dict(staff.group_by("group").agg(pl.col("pay").mean()).rows())
    truth = {("mean_pay_gap", "B"): 100 * (1 - means["B"] / means["A"])}
    check = partial(matches_truth, truth=truth | {("adjusted_gap_percent", "B"): -6})
    options = roles | {"pay": "pay"}
    yield time_command(
        "`pay` in 20 categories, with `people`", "pay", staff, options, check, **limits
    )

    def check_gaps_closed(result: eh.Result) -> bool:
        gaps = result.details["remedy"]["gaps"]
        return all(abs(gap["after"]) <= _GAP_LIMIT < abs(gap["before"]) for gap in gaps)

    options = roles | {"outcome": "pay", "limit": {"adjusted_gap_percent": _GAP_LIMIT}}
    yield time_command("`remedy`, likewise", "remedy", staff, options, check_gaps_closed, **limits)


def _time_hiring() -> Iterator[Timing]:
    table, roles = (
        tables.make_applicants(scale_row_count(1_000_000), 100, 1.0),
        {"sensitive": "race"},
    )
    check = partial(matches_truth, truth={("impact_ratio", "Fir"): 1.0})
    roles |= {"decision": ["interviewed", "hired"], "reference": "Ash"}
    roles |= {"by": "applied", "period": "year", "baseline": "2024"}
    yield time_command("`impact`, two stages, by `period`", "impact", table, roles, check)


def _time_lending() -> Iterator[Timing]:
    for row_count in (500, scale_row_count(1_000_000)):
        setting = simulate.SETTINGS["lending"]
        yield time_command(
            "Yes/no audit",
            "audit",
            setting.draw(row_count),
            setting.options,
            partial(matches_truth, truth=setting.truth),
        )

    loans = tables.make_loans(scale_row_count(200_000))

    def check_comparators(result: eh.Result) -> bool:
        refusals = result.people.filter("refused")
        queries, matched = loans[refusals["row"]], loans[refusals["comparator_1"]]
        is_near = (queries["score"] - matched["score"]).abs().mean() < 0.15 * loans["score"].std()
        return is_near and not matched["denied"].any() and (matched["race"] == "White").all()

    roles = {"outcome": "denied", "adverse": True, "sensitive": "race", "metrics": "raw_gap"}
    yield time_command(
        "File review", "audit", loans, roles | {"people": True}, check_comparators, max_seconds=10
    )

    setting = membership.Loans((0.55, 0.2, 0.15, 0.1), 2.0)
    options = setting.options | {"outcome": "denied", "exclude": "risk", "jobs": None}
    check = partial(matches_truth, truth=membership.compute_truth(setting))
    yield time_command(
        "Audit with `membership`",
        "audit",
        setting.draw(scale_row_count(100_000), 0),
        options,
        check,
    )


def _time_models() -> Iterator[Timing]:
    table = tables.make_table(scale_row_count(200_000), 5, categorical=False)
    options = _ROLES | {"prediction": "score", "limit": {"selection_rate_gap": 0.05}}

    def check_rule(result: eh.Result) -> bool:
        test_table = tables.make_table(200_000, 5, categorical=False, seed=1)
        decisions = test_table.with_columns(chosen=result.rule.predict(test_table))
        return (
            np.ptp(decisions.group_by("group").agg(pl.col("chosen").mean())["chosen"].to_numpy())
            < 0.06
        )

    yield time_command(
        "`remedy` by thresholds", "remedy", table, options | {"use_group": True}, check_rule
    )
    options |= {"features": [f"x{index}" for index in range(1, 6)]}
    yield time_command(
        "`remedy`, group-blind", "remedy", table.head(scale_row_count(50_000)), options, check_rule
    )

    models = table.with_columns(rough=pl.col("score").round(1), bold=pl.col("score").sqrt())
    rates = models.group_by("group").agg((pl.col("score") >= 0.5).mean()).rows()

    def check_rates(result: eh.Result) -> bool:
        rate_rows = [
            row for row in result.rows if (row.metric, row.model) == ("selection_rate", "score")
        ]
        return np.allclose(
            [row.estimate for row in sorted(rate_rows, key=lambda row: row.group)],
            [rate for _, rate in sorted(rates)],
        )

    roles = _ROLES | {"prediction": ["score", "rough", "bold"], "metrics": "model"}
    yield time_command("Three models compared", "audit", models, roles, check_rates)

    wide = tables.make_table(scale_row_count(20_000), 100, categorical=False).drop("outcome")
    between_variance = wide.select(
        pl.col("score").mean().over("group").var() / pl.col("score").var()
    )
    check = partial(matches_truth, truth={("sobol", "group"): between_variance.item()})
    roles = {"target": "score", "sensitive": "group"}
    yield time_command(
        "`sensitivity`, 100 columns", "sensitivity", wide, roles, check, max_gigabytes=0.6
    )


def _time_many_groups() -> Iterator[Timing]:
    for (row_count, group_count), max_seconds in zip(groups.SHAPES, (5.8, 15), strict=True):
        table, limits = (
            groups.make_random_groups(row_count, group_count),
            {"max_seconds": max_seconds, "max_gigabytes": 1.5},
        )
        yield time_command(
            f"Audit of {group_count} groups",
            "audit",
            table,
            _ROLES,
            groups.has_nominal_coverage,
            **limits,
        )

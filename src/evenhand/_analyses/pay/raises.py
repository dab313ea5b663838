"""A plan of raises, checked by auditing the raised payroll afresh."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from operator import itemgetter

import numpy as np

from evenhand._analyses import Estimation
from evenhand._analyses.breakdown import get_stratum_codes
from evenhand._analyses.findings import Finding, PartialResult
from evenhand._analyses.limits import parse_limits
from evenhand._analyses.pay import audit_pay, build_estimation, flag_categories, measure_pay
from evenhand._analyses.pay.floors import CellGaps, FloorSolver
from evenhand._analyses.pay.payroll import open_payroll, prepare_payroll
from evenhand._analyses.people import PeopleModel
from evenhand._arrays import Floats, Ints
from evenhand._data.dataset import Dataset
from evenhand._errors import InputError
from evenhand._metrics.catalog import PAY_GAPS, REMEDIED_GAPS
from evenhand._options import PayOptions, RemedyOptions
from evenhand._results.document import NOT_ESTIMABLE, Row, describe_subject
from evenhand._stats.intervals import Inference
from evenhand.details import CostPoint, PlannedGap, Remedy

_UNRESTRICTED_AUDITS, _MAX_AUDITS, _CURVE_POINTS = 3, 8, 12
# The most that a fresh audit may differ from the plan's prediction, as a proportion of pay.
_TOLERANCE = 0.003
_Labels = tuple[str, ...] | None
# The attribute, group and stratum of a gap.
_GapKey = tuple[_Labels, _Labels, _Labels]


def open_table(data: object, options: RemedyOptions) -> Dataset:
    return open_payroll(data, _validate_options(options)[0], "A plan of raises")


def estimate_table(table: Dataset, options: RemedyOptions) -> Estimation:
    pay_options, (metric, limit) = _validate_options(options)
    table = prepare_payroll(table)
    people, measured = PeopleModel(table), measure_pay(table, pay_options, [metric])
    plan = _Plan(people, options, metric, limit, measured.findings)
    audited = plan.solve(pay_options)
    after = [replace(f, row=replace(f.row, metric=REMEDIED_GAPS[metric].name)) for f in audited]
    columns = {
        "raise": plan.amounts,
        "raise_percent": (100 * plan.amounts / plan.pay).round(6),
        "new_pay": plan.pay + plan.amounts,
    }
    return replace(
        build_estimation(table, measured + PartialResult(after), options.level),
        summarize=lambda rows: {"pay": flag_categories(rows), "remedy": plan.describe(rows)},
        people=people.tabulate_amounts(**columns),
    )


def _validate_options(options: RemedyOptions) -> tuple[PayOptions, tuple[str, float]]:
    if options.outcome is None or options.positive is not None:
        raise InputError("Give pay as outcome to plan raises, or a prediction to find a rule.")
    for name in ("use_group", "learner", "rules", "threshold", "metrics"):
        if getattr(options, name) not in (None, False):
            raise InputError(f"{name} has no part in a plan of raises. Leave it out.")
    if options.max_raise <= 0 or (options.budget or 0) < 0:
        raise InputError("Nobody's pay is cut. Give a max_raise above 0 and a budget of 0 or more.")
    limits = parse_limits(options.limit, REMEDIED_GAPS, argument="remedy")
    if len(limits) > 1:
        raise InputError(f"Raises are planned for one limit, on {' or '.join(REMEDIED_GAPS)}.")
    arguments = options.as_dict()
    arguments["pay"] = options.outcome
    pay_options = PayOptions(
        **{field.name: arguments[field.name] for field in PayOptions.list_fields()}
    )
    return pay_options, limits.popitem()


def _get_key(row: Row) -> _GapKey:
    return row.attribute, row.group, row.stratum


class _Plan:
    """Gaps in per cent are kept as logarithms. `amounts` are the raises, in the pay column."""

    def __init__(
        self,
        people: PeopleModel,
        options: RemedyOptions,
        metric: str,
        limit: float,
        before: Sequence[Finding],
    ) -> None:
        self.people, self.options, self.metric, self.limit = people, options, metric, limit
        self.pay, self.sample_weight = people.rows.values["pay"], people.rows.sample.sample_weight
        self.in_percent = metric.endswith("_percent")
        estimates = self._get_estimates(before)
        if not estimates:
            reason = next(
                getattr(f.inference, "reason", "") for f in before if f.row.metric == metric
            )
            raise InputError(f"No raises can be planned without a like-for-like gap, and {reason}.")
        targets = list(self._list_gaps(estimates))
        self.keys, self.gaps = [keys for keys, _ in targets], [gaps for _, gaps in targets]
        bounds = float(self._from_reported(-limit)), float(self._from_reported(limit))
        cap = float(np.log1p(options.max_raise / 100))
        self.floors = FloorSolver(people.residuals, cap, bounds, self._to_gap_units)

    def solve(self, pay_options: PayOptions) -> list[Finding]:
        """Solve for the raises, and return their audit. An audit selects its terms anew, so each
        one corrects the next attempt."""
        table: Dataset = self.people.table
        budget = np.inf if self.options.budget is None else self.options.budget
        low, high = self.floors.bounds
        tolerance = _TOLERANCE * (1 if self.in_percent else self.people.outcome.mean())
        attempts = []
        for attempt in range(1, _MAX_AUDITS + 1):
            self.full_raises = self.floors.solve_raises(self.gaps)
            self.amounts = self._to_amounts(
                self.floors.fit_budget(self.full_raises, self._compute_cost, budget)
            )
            raises = np.log1p(self.amounts / self.pay)
            raised = table.with_outcome(self.people.outcome * np.exp(raises))
            findings = audit_pay(raised, pay_options, [self.metric]).findings
            estimates, has_converged, corrected = self._get_estimates(findings), True, []
            for keys, gaps in zip(self.keys, self.gaps, strict=True):
                promised = self.floors.predict_gaps(gaps, raises)
                audited = np.array([estimates.get(key, np.nan) for key in keys])
                is_missed = (
                    (low <= promised) & (promised <= high) & ((audited < low) | (audited > high))
                )
                if attempt >= _UNRESTRICTED_AUDITS:
                    # What is left is jitter. Following it inward would only bring new misses.
                    audited[~is_missed] = np.nan
                has_converged &= not (is_missed | (np.abs(audited - promised) > tolerance)).any()
                changes = self._to_gap_units(raises, slice(None))
                corrected.append(gaps.calibrate(changes, audited, is_missed, high))
            excess = sum(max(low - gap, gap - high, 0) for gap in estimates.values())
            attempts.append((excess, self.gaps, self.full_raises, self.amounts, findings))
            if has_converged:
                break
            self.gaps = corrected
        else:
            _, self.gaps, self.full_raises, self.amounts, findings = min(
                attempts, key=itemgetter(0)
            )
        return [finding for finding in findings if finding.row.metric == self.metric]

    def describe(self, rows: Sequence[Row]) -> Remedy:
        before, after = (
            {_get_key(row): row for row in rows if row.metric == name}
            for name in (self.metric, REMEDIED_GAPS[self.metric].name)
        )
        raises, entries = np.log1p(self.amounts / self.pay), []
        for keys, gaps in zip(self.keys, self.gaps, strict=True):
            predictions = (
                self._to_reported(self.floors.predict_gaps(gaps, plan))
                for plan in (raises, self.full_raises)
            )
            for key, promised, at_best in zip(keys, *predictions, strict=True):
                if key in after:
                    entries.append(self._describe_gap(before[key], after[key], promised, at_best))
        entries.sort(key=lambda entry: entry.get("stratum") is not None)
        is_hidden = any(e["after"] is None for e in entries if e.get("stratum") is None)
        # The payroll adds up the same pay as the whole table's mean gaps do.
        means = (row for row in rows if row.metric == PAY_GAPS[0].name and row.stratum is None)
        hides_total = any(row.estimate is None and row.n for row in means)
        return {
            "metric": self.metric,
            "limit": self.limit,
            "reached": all(entry["reached"] is not False for entry in entries),
            "people": self._count_recipients(raises),
            "cost": self._disclose_cost(raises),
            "payroll": None if hides_total else float(f"{self.sample_weight @ self.pay:.3g}"),
            "full_cost": self._disclose_cost(self.full_raises),
            "flat_cost": self._disclose_cost(self.floors.solve_uniform_raises(self.gaps)),
            "gaps": entries,
            "curve": [] if is_hidden else list(self._trace_costs(entries)),
        }

    def _describe_gap(self, before: Row, after: Row, promised: float, at_best: float) -> PlannedGap:
        reached = None if after.estimate is None else abs(after.estimate) <= self.limit
        if reached is None:
            reason = (after.note or "").removeprefix(NOT_ESTIMABLE)
        elif reached:
            reason = None
        elif abs(at_best) > self.limit:
            reason = (
                f"raises are capped at {self.options.max_raise:g}%, and at what a like person of "
                "the other group gets"
            )
        elif abs(promised) > self.limit:
            reason = "the budget runs out"
        else:
            reason = "the estimate moves by more than the limit from one audit to the next"
        return {
            **describe_subject(before),
            "before": before.estimate,
            "promised": None if reached is None else float(promised),
            "after": after.estimate,
            "reached": reached,
            "reason": reason,
        }

    def _trace_costs(self, entries: Sequence[PlannedGap]) -> Iterator[CostPoint]:
        """Yield the gaps by cost, from the first audit on. The plan's corrections phase in."""
        start = {
            (tuple(e["attribute"]), tuple(e["group"] or ()), tuple(e["stratum"] or ()) or None): e
            for e in entries
        }
        full_cost = self._compute_cost(self.full_raises)
        for fraction in np.linspace(0, 1, _CURVE_POINTS + 1 if full_cost else 0) ** 2:
            raises = self.floors.fit_budget(
                self.full_raises, self._compute_cost, fraction * full_cost * (1 + 1e-12)
            )
            if (cost := self._disclose_cost(raises)) is None:
                continue
            overall, by_stratum = list[float](), list[float]()
            for keys, gaps in zip(self.keys, self.gaps, strict=True):
                initial = [start[p]["before"] if p in start else None for p in keys]
                drift = self._from_reported(np.array(initial, dtype=float)) - gaps.values
                values = self._to_reported(
                    self.floors.predict_gaps(gaps, raises) + drift * (1 - fraction)
                )
                (overall if keys[0][2] is None else by_stratum).extend(
                    values[~np.isnan(values)].tolist()
                )
            yield {
                "cost": cost,
                "people": self._count_recipients(raises),
                "gap": max(overall, key=abs),
                "category_gap": max(by_stratum, key=abs, default=None),
            }

    def _list_gaps(
        self, estimates: dict[_GapKey, float]
    ) -> Iterator[tuple[list[_GapKey], CellGaps]]:
        """Yield each group's gaps. Strata come first, since their raises mostly close the total."""
        table, rows = self.people.table, self.people.rows
        divisions: list[tuple[Sequence[_Labels], Ints]] = [
            ([None], np.zeros(table.row_count, np.intp))
        ]
        if table.strata:
            divisions.insert(0, (table.strata.labels, get_stratum_codes(rows)))
        for grouping, codes in zip(table.groupings, rows.groups, strict=True):
            for code, group in enumerate(grouping.labels):
                if (grouping.columns, group, None) not in estimates:
                    continue
                sides = (codes == code).astype(np.intp) - (codes == grouping.reference_index)
                residuals = self._residualize_group(sides)
                for labels, cells in divisions:
                    keys: list[_GapKey] = [(grouping.columns, group, stratum) for stratum in labels]
                    values = np.array([estimates.get(key, np.nan) for key in keys])
                    yield (
                        keys,
                        CellGaps.from_residuals(
                            cells, sides, residuals, self.sample_weight, values
                        ),
                    )

    def _residualize_group(self, sides: Ints) -> Floats:
        pair, member, residuals = sides != 0, (sides > 0)[:, None] * 1.0, np.zeros(len(sides))
        fit = self.people.fit if pair.all() else self.people.fit_nuisances(pair, member)
        residuals[pair] = fit.residualizer.build_instrument(
            fit.residualizer.residualize(member[pair, 0])
        )
        return residuals

    def _get_estimates(self, findings: Sequence[Finding]) -> dict[_GapKey, float]:
        return {
            _get_key(finding.row): float(self._from_reported(finding.inference.value))
            for finding in findings
            if finding.row.metric == self.metric and isinstance(finding.inference, Inference)
        }

    def _from_reported(self, gap: float | Floats) -> Floats:
        return np.asarray(np.log1p(np.maximum(gap / 100, -0.999)) if self.in_percent else gap)

    def _to_reported(self, gap: Floats) -> Floats:
        return 100 * np.expm1(gap) if self.in_percent else gap

    def _to_gap_units(self, raises: Floats, rows: Ints | slice) -> Floats:
        return raises if self.in_percent else self.people.outcome[rows] * np.expm1(raises)

    def _to_amounts(self, raises: Floats) -> Floats:
        """Return the raises in money, rounded down to a hundredth to keep the cap and budget."""
        return np.asarray(np.floor(100 * self.pay * np.expm1(raises) + 1e-6) / 100)

    def _compute_cost(self, raises: Floats) -> float:
        return float(self.sample_weight @ self._to_amounts(raises))

    def _count_recipients(self, raises: Floats) -> int:
        return int(self.people.rows.count_persons((self._to_amounts(raises) > 0) - 1, 1)[0])

    def _disclose_cost(self, raises: Floats) -> float | None:
        return (
            None
            if 0 < self._count_recipients(raises) < self.people.table.min_group_size
            else round(self._compute_cost(raises), 2)
        )

"""Reading a payroll: one checked measure of pay for everyone, and bonuses."""

import numpy as np

from evenhand._analyses.audit import reread_codes
from evenhand._arrays import Bools, Floats
from evenhand._data.dataset import Dataset
from evenhand._data.questions import Requirements, read_declared
from evenhand._errors import InputError
from evenhand._options import PayOptions
from evenhand._phrasing import format_count
from evenhand._vocabulary import is_recognized

# A month has about 170 working hours and a year 2,000. Jobs seldom differ so, with none between.
_MIN_HOURLY_RATIO, _MIN_MONTHLY_RATIO, _MIN_STEP_RATIO = 100, 9, 2.5
_MAX_HOURLY_RATE, _MAX_EXECUTIVES = 500, 2
# Regulation 2(1) of the UK's: pay figures are of those on full pay, but bonus figures of everyone.
_LEAVE_NOTE = (
    "The UK's bonus figures count people on leave too: take those from a run with their usual pay."
)


def open_payroll(data: object, options: PayOptions, features_for: str | None) -> Dataset:
    """Open the table. `features_for` names a verdict that needs features, if there is one."""
    columns = {role: getattr(options, role) for role in ("bonus", "hours")}
    roles = {
        "extras": {role: name for role, name in columns.items() if name is not None},
        "use_features": options.features is not None or features_for is not None,
    }
    requirements = Requirements(
        values=("pay",), roles=roles, male_reference=True, features_for=features_for
    )
    return read_declared(data, options, requirements)


def prepare_payroll(table: Dataset) -> Dataset:
    """Return `table` with pay over any hours as its outcome. `values["pay"]` stays as read."""
    columns = {
        role: name for role, name in table.roles.extras.items() if role in ("bonus", "hours")
    }
    if len({table.value_columns["pay"].name, *columns.values()}) <= len(columns):
        raise InputError("pay, bonus and hours each need a column of their own. Name another.")
    amounts, notes = _compute_pay_rates(table, columns.get("hours"))
    if "bonus" in columns:
        notes += _check_bonus(table, columns["bonus"])
        if "missing pay" in table.run_record["rows_dropped"]:
            notes.append(f"People with no pay are not in the bonus figures either. {_LEAVE_NOTE}")
    table = reread_codes(table.with_outcome(amounts))
    table.notes += notes
    return table


def _compute_pay_rates(table: Dataset, hours: str | None) -> tuple[Floats, list[str]]:
    column, values = table.value_columns["pay"], table.load_rows().values
    if column.log_base:
        raise InputError(f"{column.name!r} reads as a logarithm. Give pay as an amount.")
    if {column.minimum, column.maximum} == {0, 1}:
        raise InputError(
            f"{column.name!r} runs from 0 to 1, so it is not pay. To remedy a model's decisions, "
            "give prediction=."
        )
    amounts, notes = values["pay"], []
    for name, column_values in ((column.name, amounts), (hours, values.get("hours"))):
        if column_values is not None and not (column_values > 0).all():
            rows = _describe_rows(table, ~(column_values > 0))
            raise InputError(
                f"{name!r} is blank, zero or negative in {rows}. Correct them or, for unpaid "
                f"""leave, leave them out with where='"{name}" > 0'."""
                + f" {_LEAVE_NOTE}"
                * ("bonus" in values)
            )
    if hours is not None:
        notes += _check_hours(column.name, amounts, values["hours"])
        amounts = amounts / values["hours"]
    return amounts, notes + _check_units(table, amounts)


def _check_hours(name: str, pay: Floats, hours: Floats) -> list[str]:
    """Return a note, or raise, if `pay` does not rise with `hours` and so may be a rate."""
    logs = np.log(hours) - np.log(hours).mean()
    if logs.std() < 0.05 or logs @ np.log(pay) > 0.5 * logs @ logs:
        return []
    if is_recognized(name, "pay_rate"):
        raise InputError(
            f"hours cannot divide {name!r}, which is already per hour or full-time. Omit hours=."
        )
    return [
        f"{name!r} hardly rises with hours. If it is an hourly or full-time rate, dividing it by "
        "hours is wrong: leave hours out."
    ]


def _check_units(table: Dataset, amounts: Floats) -> list[str]:
    """Return a note, or raise, if a void divides `amounts` as different pay periods would."""
    name, ordered, row_count = table.value_columns["pay"].name, np.sort(amounts), len(amounts)
    advice = "Give one measure for everyone or, as hours=, the hours that each amount pays for."
    for split in np.flatnonzero(ordered[1:] > _MIN_STEP_RATIO * ordered[:-1]) + 1:
        lower, upper = ordered[split // 2], ordered[(split + row_count) // 2]
        if upper > _MIN_HOURLY_RATIO * lower and (
            row_count - split > _MAX_EXECUTIVES or lower < _MAX_HOURLY_RATE
        ):
            side = "lower" if split < row_count / 2 else "higher"
            is_minority = (amounts < ordered[split]) == (split < row_count / 2)
            raise InputError(
                f"{name!r} seems to mix hourly rates with monthly or annual salaries: it is over "
                f"{_MIN_HOURLY_RATIO} times {side} than the rest "
                f"in {_describe_rows(table, is_minority)}. {advice}"
            )
        if upper > _MIN_MONTHLY_RATIO * lower and min(split, row_count - split) > max(
            row_count / 50, 2
        ):
            return [f"{name!r} falls into two heaps, as monthly and annual pay would. {advice}"]
    return []


def _check_bonus(table: Dataset, name: str) -> list[str]:
    bonus = table.load_rows().values["bonus"]
    is_blank = np.isnan(bonus)
    if is_blank.any() and (bonus == 0).any():
        raise InputError(
            f"The bonus {name!r} is blank in {_describe_rows(table, is_blank)}, and 0 in others, "
            "so a blank may mean none or unknown. Fill the blanks in, or leave those people out "
            f"""with where='"{name}" is not null'."""
        )
    return [
        f"A {kind} {name!r} counts as no bonus ({format_count(int(row_mask.sum()), 'row')})."
        for kind, row_mask in (("blank", is_blank), ("negative", bonus < 0))
        if row_mask.any()
    ]


def _describe_rows(table: Dataset, row_mask: Bools) -> str:
    positions = table.load_rows().row_indices
    assert positions is not None
    first = positions[row_mask][0] + 1
    return f"{format_count(int(row_mask.sum()), 'row')}, first in data row {first:,}"

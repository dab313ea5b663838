"""Generated tables, and the questions that a call raises."""

import numpy as np
import polars as pl

import evenhand as eh
from evenhand._analyses.audit import open_table
from evenhand._options import AuditOptions

PAY_ROLES = {"outcome": "pay", "sensitive": "sex", "reference": "M"}


def draw_payroll(row_count=600, seed=0):
    """Women are paid 6% less than men of their grade. Also returns the generator."""
    rng = np.random.default_rng(seed)
    sex, grade = rng.choice(["F", "M"], row_count), rng.integers(6, size=row_count)
    pay = 40_000 * 1.18**grade * np.where(sex == "F", 0.94, 1) * rng.lognormal(0, 0.05, row_count)
    return pl.DataFrame({"sex": sex, "tier": [f"G{g}" for g in grade], "pay": pay.round()}), rng


def list_questions(data, **options):
    """Return the questions of an audit, without estimating anything."""
    try:
        open_table(data, AuditOptions(**options))
    except eh.InputError as error:
        assert error.questions, error
        return error.questions
    return []


def answer_question(analysis, data, kind, answer_index=0, **options):
    """Check that the call raises one question, of this `kind`, and return the answered result."""
    try:
        analysis(data, **options)
    except eh.InputError as error:
        [question] = error.questions
        assert question.kind == kind
        return analysis(data, **options | question.answers[answer_index].options)
    raise AssertionError(f"No {kind} question was raised.")


def get_estimates(result, metric):
    rows = (row for row in result.rows if row.metric == metric and row.stratum is None)
    return {row.group[0]: row.estimate for row in rows}


def get_text(result):
    return " ".join(repr(result).split())

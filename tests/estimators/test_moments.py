"""The moment equation against dense instrumental-variable algebra."""

import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import evenhand as eh
from evenhand._estimators import moments
from evenhand._stats.sampling import Partition, Sample


def build_equation(seed, cell_count, group_count):
    rng, row_count = np.random.default_rng(seed), 240
    weights, cells = rng.uniform(0.5, 2, row_count), np.arange(row_count) % cell_count
    design = np.hstack([np.eye(30)[rng.integers(30, size=row_count)], np.eye(cell_count)[cells]])
    hat = design @ np.linalg.pinv(design.T * weights @ design, 1e-10) @ design.T * weights
    annihilator = np.eye(row_count) - hat
    groups = np.eye(group_count + 1)[1:, rng.integers(group_count + 1, size=row_count)]
    equation = moments.MomentEquation(
        annihilator.dot,
        Partition.from_sample(Sample(row_count, weights)).split_blocks(cells, cell_count),
        groups @ annihilator.T,
        groups,
        groups @ annihilator.T,
        np.ones((cell_count, group_count), dtype=bool),
    )
    return equation, annihilator, rng.normal(size=row_count) + groups[0] * cells


@given(st.integers(0, 1_000), st.integers(1, 5), st.integers(1, 3))
def test_gaps_solve_the_dense_system(seed, cell_count, group_count):
    equation, annihilator, outcome = build_equation(seed, cell_count, group_count)
    masks, weights = (
        np.eye(cell_count)[:, equation.partition.blocks],
        equation.partition.sample_weight,
    )
    instruments, regressors = (
        (columns[:, None] * masks).reshape(-1, len(outcome))
        for columns in (equation.instruments, equation.regressors)
    )
    projected = instruments * weights @ annihilator
    expected = np.linalg.solve(projected @ regressors.T, projected @ outcome).reshape(
        group_count, -1
    )
    solution = equation.solve(annihilator @ outcome)
    assert solution.gaps[:, :cell_count] == pytest.approx(expected, abs=2e-3)
    ratio = equation.build_ratio(0, solution, solution.moments)
    totals = equation.sum_by_cell(ratio.numerator) / equation.sum_by_cell(ratio.denominator)
    assert totals == pytest.approx(expected[0], abs=2e-3)


def test_unconverged_strata_raise_with_iteration_count_and_tolerance(monkeypatch):
    monkeypatch.setattr(moments, "_RESTART_LENGTH", 1)
    monkeypatch.setattr(moments, "_MAX_RESTARTS", 1)
    equation, annihilator, outcome = build_equation(0, 5, 1)
    with pytest.raises(eh.ConvergenceError, match=r"tolerance of 0\.0001 in 1 iterations") as error:
        equation.solve(annihilator @ outcome)
    # A Dask worker sends its errors pickled.
    assert str(pickle.loads(pickle.dumps(error.value))) == str(error.value)

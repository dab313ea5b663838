"""The true values agree with published figures, and with each other."""

import numpy as np
import pytest
from scipy.stats import norm

from evenhand.simulate.sensitivity import (
    CASES,
    compute_normal_cvm,
    compute_shifted_normal_indices,
    enumerate_cvm,
    enumerate_sobol_variances,
)


@pytest.mark.parametrize(
    ("name", "metric", "values"),
    [
        ("positively correlated", "sobol", (0.9446, 0.4018, 0.5786)),
        ("positively correlated", "sobol_total_ind", (0.0196, 0.0546, 0.0262)),
        ("negatively correlated", "sobol_total", (0.49, 0.04, 0.25)),
        ("negatively correlated", "sobol_ind", (0.7059, 0.375, 0.48)),
        ("ishigami", "sobol", (0.3139, 0.4424, 0)),
        ("ishigami", "sobol_total", (0.5576, 0.4424, 0.2437)),
    ],
)
def test_closed_forms_match_published_values(name, metric, values):
    actual = [CASES[name].truth[metric, f"x{number}"] for number in (1, 2, 3)]
    assert actual == pytest.approx(values, abs=1e-4)


def enumerate_indices(probabilities, outputs):
    probabilities = probabilities / probabilities.sum()
    variance = np.sum(probabilities * (outputs - np.sum(probabilities * outputs)) ** 2)
    sobol = np.array(enumerate_sobol_variances(probabilities, outputs, grid_size=5_000)) / variance
    return [*sobol, *enumerate_cvm(probabilities, outputs)]


def test_enumeration_matches_normal_indices():
    s, x = np.meshgrid(np.linspace(-4, 4, 61), np.linspace(-4.1, 4.1, 67), indexing="ij")
    actual = enumerate_indices(norm.pdf(s) * norm.pdf(x, 0.6 * s, 0.8), 0.5 * s + x)
    total, unique = 1.21 / 1.85, 0.16 / 1.85
    expected = [
        total,
        total,
        unique,
        unique,
        compute_normal_cvm(total),
        1 - compute_normal_cvm(1 - unique),
    ]
    assert actual == pytest.approx(expected, abs=0.005)


def test_enumeration_matches_shifted_normal_indices():
    s, x = np.meshgrid([0, 1], np.linspace(-5, 7, 700), indexing="ij")
    actual = enumerate_indices(np.where(s, 0.25, 0.75) * norm.pdf(x - 1.5 * s), x + 0.8 * s)
    assert actual == pytest.approx(compute_shifted_normal_indices(0.25, 1.5, 0.8), abs=0.001)

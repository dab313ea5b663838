from itertools import permutations

import numpy as np
import pytest

from evenhand._analyses.attribution.shapley import ShapleyDesign, draw_pairs


def draw_game(player_count, seed):
    slopes = np.random.default_rng(seed).normal(size=(3, player_count))
    return lambda coalition: float(np.tanh(slopes @ coalition + 0.3).sum())


def solve_game(game, player_count, max_pairs, seed=0):
    subsets = draw_pairs(player_count, max_pairs, seed)
    contrasts = np.array(
        [game(h) - game(~h) for h in (np.ones(player_count, dtype=bool), *subsets)]
    )
    design = ShapleyDesign.from_contrasts(subsets, contrasts)
    return design, design.matrix @ contrasts, design.errors


@pytest.mark.parametrize("player_count", [1, 2, 3, 4, 5, 6])
def test_all_pairs_give_average_over_permutations(player_count):
    game = draw_game(player_count, seed=player_count)
    gains = [
        [game(positions <= position) - game(positions < position) for position in positions]
        for positions in map(np.array, permutations(range(player_count)))
    ]
    design, values, errors = solve_game(game, player_count, 1_000)
    assert design.is_exact
    assert values == pytest.approx(np.mean(gains, axis=0))
    assert not errors.any()


def test_sampled_pairs_are_efficient_with_calibrated_errors():
    z_scores = []
    for seed in range(40):
        game = draw_game(10, seed)
        exact = solve_game(game, 10, 511)[1]
        design, values, errors = solve_game(game, 10, 60, seed)
        assert not design.is_exact
        assert values.sum() == pytest.approx(exact.sum())
        z_scores.extend((values - exact) / errors)
    assert 0.7 < np.std(z_scores) < 1.15


def test_gaussian_process_fits_interactions_from_few_pairs():
    weights = np.random.default_rng(0).exponential(size=11)

    def evaluate_game(coalition):
        return float(np.sqrt(weights @ coalition))

    exact = solve_game(evaluate_game, 11, 1_023)[1]
    # A regression that treats the interactions as noise is off by over 0.02.
    assert np.sqrt(np.mean((solve_game(evaluate_game, 11, 99)[1] - exact) ** 2)) < 0.01


def test_drawn_pairs_are_distinct():
    subsets = draw_pairs(8, 100, seed=1)
    assert len({row.tobytes() for row in np.vstack([subsets, ~subsets])}) == 200

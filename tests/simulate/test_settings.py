import numpy as np
import pytest
from scipy.special import expit

from benchmarks.generators.attribution import build_independent_game, build_linear_game
from benchmarks.generators.information import CMI_GRID
from evenhand.simulate import SETTINGS

# Computed independently of this package, to within 0.0005.
METRICS = ("parity", "prob_parity", "opportunity", "prob_opportunity")
EXPECTED_GAPS = {
    "paper_1": (0.1042, 0.0994, 0.0180, 0.0208),
    "paper_2": (0, 0, 0.1927, 0.1164),
    "paper_3": (0.1955, 0.1884, 0.0640, 0.0819),
    "lending": (0.4048, 0.2932, 0.2606, 0.2350),
    "proxy": (0.4587, 0.1975, 0.5281, 0.1934),
}
EXPECTED_CMI = (0, 0.0054, 0.0420, 0.1189, 0.2081, 0.2771, 0.3275, 0.3661, 0.3965)


@pytest.mark.parametrize("name", EXPECTED_GAPS)
def test_true_gaps_match_reference_values(name):
    truth = SETTINGS[name].truth
    assert [truth[metric, "1"] for metric in METRICS] == pytest.approx(
        EXPECTED_GAPS[name], abs=0.0012
    )
    assert truth["cmi", "group"] == pytest.approx(0.0460 * (name == "paper_2"), abs=0.0002)


def test_true_cmi_matches_reference_values():
    truths = [setting.truth["cmi", "group"] for setting in CMI_GRID]
    assert truths == pytest.approx(EXPECTED_CMI, abs=0.0002)


def test_cmi_grid_matches_published_generator():
    rng = np.random.default_rng(0)
    shared = 2 * rng.random(200_000) + expit(rng.normal(size=200_000) * np.sqrt(3))
    outcome, group = (shared + rng.random((2, 200_000))) / 4 > 0.5
    table = CMI_GRID[4].draw(200_000)
    joint_rate = ((table["outcome"] == 1) & (table["group"] == "1")).mean()
    assert joint_rate == pytest.approx((outcome & group).mean(), abs=0.005)


@pytest.mark.parametrize("name", ["categorical", "five_groups", "pay", "weighted", "clustered"])
def test_sample_rates_match_truth(name):
    setting = SETTINGS[name]
    table = setting.draw(100_000, seed=1)
    for (group,), rows in table.group_by("group"):
        rate = np.average(rows["outcome"], weights=rows.get_column("weight", default=None))
        assert rate == pytest.approx(setting.truth["rate", group], rel=0.04)


@pytest.mark.parametrize("game", [build_linear_game(4), build_independent_game()])
def test_true_shapley_values_sum_to_true_gap(game):
    truth = game.setting.truth
    for metric, start in (("prob_parity", 0), ("adjusted_gap", truth["raw_gap", "1"])):
        shapley_values = [game.truth[metric, f"x{j}"] for j in (1, 2, 3, 4)]
        assert sum(shapley_values) == pytest.approx(truth[metric, "1"] - start, abs=0.001)
        assert shapley_values[3] == pytest.approx(0, abs=1e-12)

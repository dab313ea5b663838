import numpy as np
import polars as pl
import pytest

import evenhand as eh
from evenhand.simulate.sensitivity import CASES


def run_diagnosis(table, **arguments):
    result = eh.sensitivity(table, jobs=1, **({"sensitive": "s", "target": "target"} | arguments))
    return result.details["diagnosis"][0]


@pytest.mark.parametrize(
    ("name", "verdict"),
    [
        ("no influence", "no influence detected"),
        ("causal: direct", "direct"),
        ("causal: through x", "through other inputs"),
        ("joint", "joint"),
    ],
)
def test_verdict_matches_case_and_states_assumptions(name, verdict):
    diagnosis = run_diagnosis(CASES[name].draw(3_000), sensitive=CASES[name].sensitive)
    assert diagnosis["verdict"] == verdict
    assert "root cause" in diagnosis["assumes"]


def test_carried_index_is_proportion_of_noisy_target_variance():
    diagnosis = run_diagnosis(CASES["noisy score"].draw(4_000))
    assert diagnosis["carried"]["estimate"] == pytest.approx(0.6**2 / 2.85, abs=0.02)


def test_randomized_attribute_has_direct_path(real_data):
    diagnosis = run_diagnosis(
        real_data / "resume.csv", sensitive="race", target="received_callback"
    )
    assert diagnosis["paths"] == ["direct"]


def test_copy_of_attribute_makes_verdict_inconclusive():
    table = CASES["minority: both"].draw(1_000).with_columns(title=pl.col("s") + "!")
    diagnosis = run_diagnosis(table)
    assert diagnosis["verdict"] == "cannot tell"
    assert diagnosis["proxies"][0] == {"feature": "title", "association": pytest.approx(1)}


def test_small_sample_verdict_is_inconclusive():
    rng = np.random.default_rng(0)
    table = pl.DataFrame(rng.normal(size=(100, 3)), schema=["s", "x", "target"])
    assert run_diagnosis(table)["verdict"] == "cannot tell"


def test_direct_effect_on_variance_is_detected():
    rng = np.random.default_rng(0)
    group, x, noise = rng.random(4_000) < 0.5, rng.normal(size=4_000), rng.normal(size=4_000)
    diagnosis = run_diagnosis(
        pl.DataFrame({"s": group, "x": x, "target": x + noise * (0.2 + 2 * group)})
    )
    assert diagnosis["verdict"] == "direct"
    assert "distribution rather than its mean" in diagnosis["text"]


def test_postcode_is_reported_as_proxy():
    rng = np.random.default_rng(0)
    proportions, postcodes = rng.beta(0.5, 0.5, 150), rng.integers(0, 150, 6_000)
    table = pl.DataFrame(
        {
            "s": rng.random(6_000) < proportions[postcodes],
            "postcode": [f"P{code}" for code in postcodes],
            "x": (x := rng.normal(size=6_000)),
            "target": proportions[postcodes] + 0.2 * x,
        }
    )
    diagnosis = run_diagnosis(table)
    explained = proportions.var() / (proportions.mean() * (1 - proportions.mean()))
    assert diagnosis["verdict"] == "through other inputs"
    assert diagnosis["proxies"] == [
        {"feature": "postcode", "association": pytest.approx(explained, abs=0.03)}
    ]

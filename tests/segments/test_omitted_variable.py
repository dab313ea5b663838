"""The robustness values of the like-for-like gap to an omitted variable."""

import numpy as np
import polars as pl
import pytest

import evenhand as eh


@pytest.fixture(scope="module")
def frame():
    rng = np.random.default_rng(0)
    x, team, is_b = rng.normal(size=4_000), rng.integers(4, size=4_000), rng.random(4_000)
    is_b = is_b < 0.2 + 0.2 * team
    y = 0.3 * x + team - 0.5 * is_b + rng.normal(size=4_000)
    return pl.DataFrame({"x": x, "team": np.array([*"pqrs"])[team], "b": 1 * is_b, "y": y})


@pytest.fixture(scope="module")
def result(frame):
    return eh.audit(frame, outcome="y", sensitive="b", reference=0, jobs=1)


def test_robustness_values_match_ols_formula(frame, result):
    from statsmodels.formula.api import ols

    def fit_ols(formula):
        return ols(formula, frame.to_pandas()).fit()

    full, [entry] = fit_ols("y ~ b + x + team"), result.details["robustness"]
    for name, t in (("value", full.tvalues["b"]), ("interval_value", full.tvalues["b"] + 1.96)):
        f2 = t**2 / full.df_resid
        assert entry[name] == pytest.approx((np.sqrt(f2**2 + 4 * f2) - f2) / 2, abs=0.01)
    team = entry["benchmarks"][0]
    assert team["feature"] == "team"
    assert team["group"] == pytest.approx(
        1 - fit_ols("b ~ x + team").ssr / fit_ols("b ~ x").ssr, abs=0.01
    )
    assert team["outcome"] == pytest.approx(1 - full.ssr / fit_ols("y ~ b + x").ssr, abs=0.06)


def test_gap_and_robustness_values_match_doubleml(frame, result):
    """The expected values are from DoubleML 0.11.4 with scikit-learn 1.9.1, by this code:

    np.random.seed(0)
    data = DoubleMLData(pd.get_dummies(frame.to_pandas()).astype(float), "y", "b")
    model = DoubleMLPLR(data, LinearRegression(), LinearRegression()).fit()
    parameters = model.sensitivity_analysis(level=0.975).sensitivity_params
    model.coef, model.se, parameters["rv"], parameters["rva"]

    DoubleML's `level` is one-sided, so 0.975 gives a bound of the 95% interval.
    """
    assert frame["y"].sum() == pytest.approx(4989.852928), "the seeded table has changed"
    [gap] = (row for row in result.rows if row.metric == "adjusted_gap")
    [entry] = result.details["robustness"]
    assert gap.estimate == pytest.approx(-0.48826, abs=0.01)
    assert gap.se == pytest.approx(0.03516, rel=0.05)
    assert entry["value"] == pytest.approx(0.19690, abs=0.01)
    assert entry["interval_value"] == pytest.approx(0.17141, abs=0.01)


def test_report_names_strongest_benchmark(result):
    text = " ".join(str(result).split())
    assert "A column that the table lacks, if as strong as team (the strongest here)" in text
    assert "could remove the like-for-like gap" in text
    assert "Something that the table lacks" not in text

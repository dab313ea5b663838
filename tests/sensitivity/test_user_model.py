import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import statsmodels.api as sm
from lightgbm import Dataset, LGBMClassifier, train
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LinearRegression, LogisticRegression, RidgeClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import evenhand as eh

ROW_COUNT = 600


@pytest.fixture
def applicants():
    rng = np.random.default_rng(0)
    sex = rng.choice(["f", "m"], ROW_COUNT)
    hours = rng.normal(size=ROW_COUNT) + (sex == "m")
    columns = {
        "sex": pd.Categorical(sex, ["m", "f", "unused"]),
        "job": rng.choice(["clerk", "nurse", "cook"], ROW_COUNT),
        "weekly hours": hours.astype("float32"),
        "children": pd.array(
            np.where(rng.random(ROW_COUNT) < 0.2, None, rng.integers(0, 4, ROW_COUNT)), "Int8"
        ),
        "hired": np.where(hours + rng.normal(size=ROW_COUNT) > 0.5, "hire", "reject"),
    }
    return pd.DataFrame(columns, index=rng.integers(0, 50, ROW_COUNT))


def estimate_indices(data, model, **arguments):
    result = eh.sensitivity(data, model=model, jobs=1, **{"sensitive": "sex"} | arguments)
    return {(row.metric, *row.attribute): row.estimate for row in result.rows}


def read_hours(frame):
    return np.asarray(frame["weekly hours"], dtype=float)


@pytest.mark.parametrize("constructor", [pd.DataFrame, pl.from_pandas, pa.Table.from_pandas])
def test_model_receives_native_frames_in_few_batches(applicants, constructor):
    data, batches = constructor(applicants.reset_index(drop=True)), []

    def model(frame):
        batches.append(frame)
        return read_hours(frame) + (np.asarray(frame["job"]) == "cook")

    estimate_indices(data, model, all_inputs=True)
    assert len(batches) < 25
    reference_frame = pl.DataFrame(data)
    for frame in batches:
        assert type(frame) is type(data)
        if constructor is pd.DataFrame:
            assert frame.dtypes.equals(data.dtypes)
        for column in pl.DataFrame(frame):
            assert column.dtype == reference_frame[column.name].dtype
            assert set(column.to_list()) <= set(reference_frame[column.name].to_list())


def test_ignored_input_has_zero_direct_indices(applicants):
    estimates = estimate_indices(applicants, read_hours, all_inputs=True)
    for name in ("sex", "job", "children"):
        assert estimates["sobol_total_ind", name] == estimates["cvm_ind", name] == 0
    assert estimates["sobol", "sex"] > 0.1


def test_pipeline_receives_only_fitted_columns(applicants):
    encoder = make_column_transformer((OneHotEncoder(), ["job"]), remainder="passthrough")
    inputs = applicants[["weekly hours", "job"]]
    model = make_pipeline(encoder, LogisticRegression()).fit(inputs, applicants["hired"])
    result = eh.sensitivity(
        applicants, model=model, sensitive="sex", outcome="hired", positive="hire"
    )
    loss = (model.predict_proba(inputs)[:, 0] - (applicants["hired"] == "hire")) ** 2
    estimates = {row.metric: row.estimate for row in result.rows}
    assert estimates["sobol_loss"] == pytest.approx(
        loss.corr(applicants["sex"] == "m") ** 2, abs=0.002
    )
    assert estimates["sobol_total_ind"] == 0
    assert any("does not read 'children'" in note for note in result.notes)


def test_lightgbm_underscored_feature_names_are_resolved(applicants):
    inputs = applicants[["sex", "weekly hours"]]
    model = LGBMClassifier(n_estimators=5, n_jobs=1, verbose=-1).fit(inputs, applicants["hired"])
    assert estimate_indices(applicants, model, positive="hire")["sobol", "sex"] > 0.05


class PositionalModel:
    """Records `feature_names_` as CatBoost does, but reads its input by position."""

    def __init__(self, inputs, _):
        self.feature_names_, self.n_features_in_ = list(inputs), inputs.shape[1]

    def predict(self, frame):
        return np.asarray(frame)[:, 0]


def train_booster(inputs, target):
    return train({"verbose": -1, "num_threads": 1}, Dataset(inputs, target), 20)


@pytest.mark.parametrize(
    "fit",
    [
        train_booster,
        lambda inputs, target: train_booster(inputs, target).predict,
        PositionalModel,
        lambda inputs, target: sm.OLS(target, inputs).fit(),
    ],
)
def test_named_features_are_passed_in_fitted_order(fit):
    data = pd.DataFrame(
        np.random.default_rng(0).normal(size=(ROW_COUNT, 3)), columns=["s", "a", "b"]
    )
    estimates = estimate_indices(
        data, fit(data[["b", "a"]], data["b"]), sensitive="s", all_inputs=True
    )
    assert estimates["sobol_total_ind", "s"] == 0
    assert estimates["sobol", "b"] > 0.95


@pytest.mark.parametrize("constructor", [LogisticRegression, RidgeClassifier])
@pytest.mark.parametrize("labels", [("reject", "hire"), (1, 2)])
def test_ambiguous_positive_class_raises(applicants, constructor, labels):
    model = constructor().fit(
        applicants[["weekly hours"]], np.where(applicants["hired"] == "hire", *labels)
    )
    with pytest.raises(eh.InputError, match="Say which counts as 1 with positive"):
        estimate_indices(applicants, model)


@pytest.mark.parametrize(
    ("fitted_columns", "features"),
    [
        (["s", "a", "b"], None),
        (["a", "b"], None),
        (["b", "a"], ["b", "a"]),
        (["b", "s"], ["b", "s"]),
    ],
)
def test_array_estimator_receives_columns_in_order(fitted_columns, features):
    data = pd.DataFrame(
        np.random.default_rng(0).normal(size=(ROW_COUNT, 3)), columns=["s", "a", "b"]
    )
    model = LinearRegression().fit(data[fitted_columns].to_numpy(), data["b"])
    assert (
        estimate_indices(data, model, sensitive="s", features=features, all_inputs=True)[
            "sobol", "b"
        ]
        > 0.95
    )


def test_integer_column_names_are_accepted():
    data = pd.DataFrame(np.random.default_rng(0).normal(size=(ROW_COUNT, 2)))
    assert (
        estimate_indices(data, lambda frame: frame[1], sensitive="1")["sobol_total_ind", "1"] > 0.9
    )


def test_file_input_reaches_model_as_polars_without_outcome(applicants, tmp_path):
    applicants.to_csv(tmp_path / "people.csv", index=False)

    def model(frame):
        assert frame.columns == ["sex", "job", "weekly hours"]
        return frame.select(pl.col("sex") == "m")

    arguments = {"outcome": "hired", "positive": "hire", "exclude": "children"}
    assert estimate_indices(tmp_path / "people.csv", model, **arguments)[
        "sobol", "sex"
    ] == pytest.approx(1)


@pytest.mark.parametrize(("negative", "positive"), [("reject", "hire"), (1, 2), (1, 0)])
def test_predicted_labels_use_positive_class_of_outcome(applicants, negative, positive):
    data = applicants.assign(hired=np.where(applicants["hired"] == "hire", positive, negative))
    model = RidgeClassifier().fit(data[["weekly hours"]], data["hired"])
    is_error = pd.Series(model.predict(data[["weekly hours"]]) != data["hired"].to_numpy())
    estimates = estimate_indices(
        data.assign(wrong=is_error.to_numpy()),
        model,
        sensitive="wrong",
        outcome="hired",
        positive=positive,
    )
    assert estimates["sobol_loss", "wrong"] == pytest.approx(1)


def test_single_label_batch_uses_decoder_of_whole_table(applicants):
    def model(frame):
        return np.where(frame["sex"] == "m", "yes", "no")

    assert estimate_indices(applicants, model, positive="no")[
        "sobol_total", "sex"
    ] == pytest.approx(1)


def test_constant_model_is_not_estimable(applicants):
    assert set(estimate_indices(applicants, lambda frame: np.full(len(frame), 0.1)).values()) == {
        None
    }


def fail_on_large_batch(frame):
    return read_hours(frame) if len(frame) <= ROW_COUNT else np.full(len(frame), np.nan)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda frame: frame["salary"], "raised KeyError: 'salary'. It was given 600 rows"),
        (LogisticRegression(), "raised NotFittedError"),
        (lambda frame: 0.5, r"shape \(\) for 600 rows"),
        (lambda frame: None, r"shape \(\) for 600 rows"),
        (lambda frame: read_hours(frame)[1:], r"shape \(599,\) for 600 rows"),
        (lambda frame: np.ones((len(frame), 2)), r"shape \(600, 2\)"),
        (
            lambda frame: np.full((len(frame), 4), 0.25),
            "probabilities for the classes '0', '1', '2'",
        ),
        (lambda frame: np.where(read_hours(frame) > 0, np.nan, 1), "NaN or infinity"),
        (lambda frame: np.where(read_hours(frame) > 0, "yes", None), "NaN or infinity"),
        (fail_on_large_batch, "NaN or infinity"),
        (lambda frame: frame["job"], "returns the labels 'clerk', 'cook', 'nurse'"),
        (
            lambda frame: read_hours(frame) - read_hours(frame).mean(),
            "different outputs for the same rows",
        ),
        (lambda frame: np.random.default_rng(1).random(len(frame)), "is random"),
        ("score", "model is a str"),
        (LinearRegression().fit(pd.DataFrame({"pay": [1, 2]}), [1, 2]), "fitted with 'pay'"),
    ],
)
def test_invalid_model_raises_input_error(applicants, model, message):
    with pytest.raises(eh.InputError, match=message):
        estimate_indices(applicants, model, sensitive="weekly hours")

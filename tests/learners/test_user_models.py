import numpy as np
import pytest
from sklearn.calibration import CalibratedClassifierCV
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler

import evenhand as eh
from evenhand._learners.cross_fitting import UserLearner

SCALED = make_pipeline(StandardScaler(), LogisticRegression())
SEARCH = GridSearchCV(SCALED, {"logisticregression__tol": [1e-4, 1e-5]}, cv=2)


def fit_and_predict(estimator):
    inputs, target = np.random.default_rng(0).normal(size=(400, 1)), np.arange(400) % 2
    learner = UserLearner(estimator, "learner", 0, np.asarray)
    return learner.fit(inputs, target, 1.0 + 3 * target).predict_proba(inputs)[:, 1]


@pytest.mark.filterwarnings("ignore:.*sample_weight")
@pytest.mark.parametrize(
    "estimator",
    [
        SEARCH,
        Pipeline([("scale", StandardScaler()), ("inner", SCALED)]),
        make_pipeline(StandardScaler(), SEARCH),
        GridSearchCV(LogisticRegression(), {"tol": [1e-4, 1e-5]}, cv=2),
        CalibratedClassifierCV(SCALED, cv=2),
    ],
)
def test_weights_reach_wrapped_estimator(estimator):
    assert fit_and_predict(estimator).mean() == pytest.approx(0.8, abs=0.01)


def test_estimator_without_weights_raises_input_error():
    with pytest.raises(eh.InputError, match="KNeighborsClassifier cannot be fitted with weights"):
        fit_and_predict(make_pipeline(StandardScaler(), KNeighborsClassifier()))

"""Three estimators of conditional mutual information, as compared by Asemota and Hooker (2025),
"Targeted learning for inference on data fairness".

Each gives one term a row, whose mean is the estimate.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from scipy.special import digamma

from evenhand._arrays import Bools, Floats, Ints
from evenhand._learners.cross_fitting import FeatureEncoder, UserLearner

CALIBRATION_FOLDS = 3
_NEIGHBOR_COUNT = 7


@dataclass(frozen=True, eq=False)
class Observations:
    """`features` of shape (rows, features), a binary `outcome`, and `group` codes."""

    features: Floats
    outcome: Ints
    group: Ints
    weights: Floats

    @property
    def cells(self) -> Ints:
        """A code for each pair of group and outcome."""
        return 2 * self.group + self.outcome

    def take(self, rows: Bools) -> Observations:
        return Observations(*(column[rows] for column in vars(self).values()))


def compute_classifier_terms(
    method: tuple[UserLearner, FeatureEncoder, bool], split: tuple[Observations, Observations]
) -> Floats:
    """Return log p(y, g | x) / p(y | x) p(g | x) on the test rows, from calibrated classifiers.

    `method` is the classifier, its encoder, and whether each margin gets a separate fit. `split`
    is the training rows and the test rows.
    """
    from sklearn.calibration import CalibratedClassifierCV

    (learner, encode, is_separate), (train, test) = method, split
    calibrated = CalibratedClassifierCV(learner.estimator, cv=CALIBRATION_FOLDS)
    inputs, test_inputs = encode(train.features), encode(test.features)
    class_count = 2 * (max(train.group.max(), test.group.max()) + 1)

    def predict_classes(target: Ints) -> Floats:
        classes, codes = np.unique(target, return_inverse=True)
        model = replace(learner, estimator=calibrated).fit(inputs, codes, train.weights)
        probabilities = np.full((len(test.group), class_count), 1e-12)
        with learner.guard_call():
            probabilities[:, classes] += model.predict_proba(test_inputs)
        return probabilities

    joint = predict_classes(train.cells).reshape(len(test.group), -1, 2)
    outcome_margin = predict_classes(train.outcome) if is_separate else joint.sum(axis=1)
    group_margin = predict_classes(train.group) if is_separate else joint.sum(axis=2)
    row, y, g = np.arange(len(joint)), test.outcome, test.group
    return np.asarray(np.log(joint[row, g, y] / (outcome_margin[row, y] * group_margin[row, g])))


def compute_neighbor_terms(rows: Observations, is_categorical: tuple[bool, ...]) -> Floats:
    """Return the terms of Mesner and Shalizi (2021), "Conditional mutual information estimation for
    mixed, discrete and continuous data", from k-d trees in the maximum norm."""
    from scipy.spatial import KDTree

    x = np.hstack(list(map(_encode_coordinates, rows.features.T, is_categorical)))
    y, g = _encode_bits(rows.outcome), _encode_bits(rows.group)
    joint = np.hstack([x, y, g])
    # Equal rows have equal terms, and ties are what makes counting slow.
    _, distinct, inverse = np.unique(joint, axis=0, return_index=True, return_inverse=True)
    distances, _ = KDTree(joint).query(joint[distinct], [_NEIGHBOR_COUNT + 1], p=np.inf)
    radius = distances[:, 0] * (1 + 1e-9)
    terms = np.zeros(len(distinct))
    for sign, columns in ((1, [x, y, g]), (1, [x]), (-1, [x, y]), (-1, [x, g])):
        tree = KDTree(points := np.hstack(columns))
        counts = tree.query_ball_point(points[distinct], radius, p=np.inf, return_length=True)
        terms += sign * digamma(counts - 1)
    return terms[inverse]


def _encode_coordinates(values: Floats, is_category: bool) -> Floats:
    if is_category:
        return _encode_bits(np.nan_to_num(values + 1).astype(int))
    is_missing = np.isnan(values)
    scaled = np.nan_to_num((values - np.nanmean(values)) / (np.nanstd(values) or 1.0))
    return np.column_stack([scaled, is_missing] if is_missing.any() else [scaled])


def _encode_bits(codes: Ints) -> Floats:
    """Return shape (rows, bits). In the maximum norm, different codes are at distance exactly 1."""
    return 1.0 * ((codes[:, None] >> np.arange(int(codes.max()).bit_length() or 1)) & 1)

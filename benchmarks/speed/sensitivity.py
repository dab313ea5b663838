"""Six indices with intervals, against the point values of fairsense."""

from collections.abc import Iterator
from functools import partial

import pandas as pd
from fairsense.indices.cvm import cvm_indices
from fairsense.indices.sobol import sobol_indices
from fairsense.utils.dataclasses import IndicesInput
from fairsense.utils.fairness_objective import y_pred
from sklearn.ensemble import RandomForestClassifier

import evenhand as eh
from benchmarks.speed.timing import (
    LAW,
    Comparison,
    get_data_path,
    matches_truth,
    measure_seconds,
    time_call,
)

_METRICS = ("sobol", "sobol_total", "sobol_ind", "sobol_total_ind", "cvm", "cvm_ind")


def run_benchmarks() -> Iterator[Comparison]:
    """Both get the same model and the same frame, whose categories fairsense needs as codes."""
    frame, sensitive = pd.read_csv(get_data_path("law_school.csv")), LAW["sensitive"]
    labels = frame.pop(LAW["outcome"])
    categorical = list(frame.select_dtypes(exclude="number"))
    frame = frame.assign(**{name: pd.factorize(frame[name])[0] for name in categorical})
    model = RandomForestClassifier(50, min_samples_leaf=20, random_state=0).fit(frame, labels)
    inputs = IndicesInput(lambda x: model.predict_proba(x)[:, 1], frame, objective=y_pred)
    peer_elapsed = measure_seconds(lambda: (sobol_indices(inputs), cvm_indices(inputs)))
    # The first-order index of a category is the share of variance between its levels.
    scores = pd.Series(model.predict_proba(frame)[:, 1])
    between_variance = scores.groupby(frame[sensitive]).transform("mean").var() / scores.var()
    roles = {
        "model": model,
        "sensitive": sensitive,
        "categorical": categorical,
        "metrics": _METRICS,
    }
    for label, all_inputs, target_speedup in (("Every input", True, 2), ("Race alone", False, 10)):
        elapsed, result = time_call(
            partial(eh.sensitivity, frame, **roles, all_inputs=all_inputs), 2 - all_inputs
        )
        is_correct = matches_truth(result, {("sobol", sensitive): between_variance})
        yield Comparison(
            f"{label}, random forest on Law",
            "fairsense",
            elapsed,
            peer_elapsed,
            target_speedup,
            "",
            is_correct,
        )

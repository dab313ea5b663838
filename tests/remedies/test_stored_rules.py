"""Rules that earlier code stored. The fixtures stand for users' files, so never regenerate them."""

import gzip
import json
import pickle
from fractions import Fraction
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import sklearn
from sklearn.linear_model import LogisticRegression

import evenhand as eh
from evenhand._analyses.rules.rule import RuleInputs
from evenhand._analyses.rules.storage import load_rule, migrate_rule
from evenhand._io.readers import (
    BlankAsNegativeReader,
    DurationReader,
    NumberReader,
    NumericDateReader,
    NumericLabelReader,
    PeriodReader,
    ReversedScoreReader,
)

# A newer XGBoost warns when it reads trees that an older one pickled.
pytestmark = pytest.mark.filterwarnings("ignore:(?s).*serialized model:UserWarning")

PICKLES = Path(__file__).parents[1] / "version_1" / "0.2.0"
FORMAT_1 = Path(__file__).parents[1] / "version_1" / "rule_format_1"
SKLEARN_VERSION = tuple(map(int, sklearn.__version__.split(".")[:2]))
BUILT_IN_RULES = ["group_thresholds", "boosted_trees", "dropped_feature", "binned_groups"]


def find_pickle(name):
    return next(PICKLES.glob(f"*rules/{name}.pickle.gz"))


def assert_stored_decisions(rule, name):
    applicants = pl.read_csv(find_pickle(name).with_name("decisions.csv"))
    assert rule.predict(applicants).tolist() == applicants[name].to_list()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "rule.json"


@pytest.fixture
def rule():
    return migrate_rule(find_pickle("group_thresholds"))


@pytest.mark.parametrize("name", BUILT_IN_RULES)
def test_migrated_rule_gives_stored_decisions_after_save_and_pickle(name, path):
    migrated = migrate_rule(find_pickle(name))
    migrated.save(path)
    loaded = load_rule(path)
    for rule in (migrated, loaded, pickle.loads(pickle.dumps(loaded))):
        assert_stored_decisions(rule, name)
    assert loaded.options == migrated.options
    assert loaded.feature_names_in_.tolist() == migrated.feature_names_in_.tolist()


@pytest.mark.parametrize("name", BUILT_IN_RULES)
def test_format_1_file_gives_stored_decisions(name, path):
    path.write_bytes(gzip.decompress((FORMAT_1 / f"{name}.json.gz").read_bytes()))
    assert_stored_decisions(load_rule(path), name)


def test_round_trip_preserves_probabilities_exactly(path):
    rule, rng = migrate_rule(find_pickle("boosted_trees")), np.random.default_rng(0)
    rule.save(path)
    features = np.c_[rng.normal(size=500), rng.integers(3, size=500), rng.normal(size=500)]
    inputs = RuleInputs(rng.random(500), features, np.zeros(500, dtype=int))
    before, after = (
        [model.predict(inputs) for model in (formula.outcome, *formula.propensities)]
        for formula in (rule.rule_.formula, load_rule(path).rule_.formula)
    )
    assert np.array_equal(before, after)


def test_column_readers_survive_migration_and_round_trip(path):
    rule = migrate_rule(find_pickle("other_readers"))
    numbers, readers = NumberReader(",", frozenset({"-9"}), "kg", True), rule.rule_.columns.readers
    assert readers["period"] == PeriodReader(NumericDateReader(numbers, True), "month")
    assert readers["ticks"] == BlankAsNegativeReader(NumericLabelReader(numbers))
    assert readers["tenure"] == DurationReader(".", frozenset(), "", False, 7.0)
    readers["rank"] = ReversedScoreReader(numbers, 1.0)
    rule.save(path)
    assert load_rule(path).rule_.columns == rule.rule_.columns


@pytest.mark.skipif(SKLEARN_VERSION < (1, 9), reason="scikit-learn 1.9 pickled the estimators")
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
@pytest.mark.parametrize("name", ["estimator", "pipeline"])
def test_rule_with_user_estimator_needs_trust_and_cannot_be_saved(name, path):
    with pytest.raises(eh.InputError, match="pass trusted=True"):
        migrate_rule(find_pickle(name))
    rule = migrate_rule(find_pickle(name), trusted=True)
    assert_stored_decisions(pickle.loads(pickle.dumps(rule)), name)
    path.write_text("earlier")
    with pytest.raises(eh.InputError, match="can only be pickled"):
        rule.save(path)
    assert path.read_text() == "earlier"


def test_save_omits_option_that_json_cannot_hold_with_warning(rule, path):
    rule.set_params(options={"seed": 3, "learner": LogisticRegression()})
    with pytest.warns(UserWarning, match="option learner is not saved"):
        rule.save(path)
    assert load_rule(path).options == {"seed": 3}


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[: len(text) // 2], "not valid JSON"),
        (lambda text: text.replace('"positive": 1', '"positive": 0'), "damaged or was edited"),
        (lambda text: text.replace('"format_version": 1', '"format_version": 2'), "Upgrade"),
        (lambda text: "[]", "is not a rule"),
    ],
)
def test_load_rejects_damaged_or_newer_file(damage, message, rule, path):
    rule.save(path)
    path.write_text(damage(path.read_text()))
    with pytest.raises(eh.InputError, match=message):
        load_rule(path)


def test_save_replaces_only_a_saved_rule(rule, path):
    rule.save(path)
    rule.save(path)
    path.write_text('[{"sex": "F", "score": 0.4}]')
    with pytest.raises(eh.InputError, match="not a saved rule"):
        rule.save(path)
    assert path.read_text() == '[{"sex": "F", "score": 0.4}]'


def test_load_accepts_reformatted_file(rule, path):
    rule.save(path)
    path.write_text(json.dumps(json.loads(path.read_text()), indent=4, sort_keys=True))
    assert_stored_decisions(load_rule(path), "group_thresholds")


def test_wrong_function_or_path_raises_input_error(rule, path):
    with pytest.raises(eh.InputError, match="Cannot read"):
        load_rule(path)
    with pytest.raises(eh.InputError, match="open it with migrate_rule"):
        load_rule(find_pickle("group_thresholds"))
    rule.save(path)
    with pytest.raises(eh.InputError, match="opens with load_rule"):
        migrate_rule(path)


def test_migration_reads_plain_pickle_and_rejects_other_content(path):
    content = gzip.decompress(find_pickle("group_thresholds").read_bytes())
    path.write_bytes(content)
    assert_stored_decisions(migrate_rule(path), "group_thresholds")
    for invalid, message in [
        (content[:-200], "is damaged"),
        (pickle.dumps([1]), "holds a list"),
        (pickle.dumps(Fraction(1, 2)), "names fractions.Fraction"),
    ]:
        path.write_bytes(invalid)
        with pytest.raises(eh.InputError, match=message):
            migrate_rule(path)


@pytest.mark.parametrize(
    ("positive", "negative", "options"),
    [
        ("yes", "no", {}),
        (True, False, {}),
        (1, 0, {}),
        (0, 1, {"positive": 0}),
        ("repaid", "defaulted", {"positive": "repaid"}),
        ("no", "yes", {"positive": "no"}),
        ("yes", None, {"blanks": "negative"}),
    ],
)
def test_score_is_accuracy_for_any_outcome_labels(positive, negative, options, path):
    rng = np.random.default_rng(0)
    score = rng.random(1500)
    is_positive = rng.random(1500) < score
    outcome = pl.Series([positive if value else negative for value in is_positive])
    table = pl.DataFrame({"sex": ["F", "M"] * 750, "score": score, "outcome": outcome})
    roles = {"outcome": "outcome", "prediction": "score", "sensitive": "sex"}
    eh.remedy(table, **roles, **options, limit={"selection_rate_gap": 0.2}).rule.save(path)
    expected = np.mean((score >= 0.5) == is_positive)
    assert load_rule(path).score(table, outcome) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("labels", "message"), [(["paid", "late"], "none is the positive"), (["yes", None], "missing")]
)
def test_score_rejects_unknown_or_missing_labels(labels, message, rule):
    with pytest.raises(eh.InputError, match=message):
        rule.score({"sex": ["F", "M"], "score": [0.1, 0.9]}, labels)

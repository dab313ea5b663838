import pytest

import evenhand as eh
from evenhand._pipeline.summaries import summarize_gaps
from evenhand._results.document import Row
from tests.analyses.lookup import build_count_table


def summary(metric="raw_gap", adverse=False, **gaps):
    """Each gap is its estimate and its simultaneous bounds, against the group "ref"."""
    names = ("estimate", "simultaneous_low", "simultaneous_high")
    rows = [
        Row(metric, ("g",), (group,), ("ref",), **dict(zip(names, gap, strict=True)))
        for group, gap in gaps.items()
    ]
    [worst], [largest] = summarize_gaps(rows, adverse)
    return worst, largest


def test_noise_in_a_tiny_group_does_not_make_it_worst_off():
    table = build_count_table(a=(500, 1000), b=(300, 900), tiny=(0, 3))
    result = eh.audit(
        table, outcome="y", sensitive="g", counts="n", metrics="raw_gap", adverse=False
    )
    [worst] = result.details["worst_off"]
    assert (worst["group"], worst["compared_with"]) == (["b"], ["a"])


def test_nobody_is_named_without_a_clear_gap():
    worst, largest = summary(a=(-0.1, -0.3, 0.1), b=(0.05, -0.1, 0.2))
    assert worst["group"] is None
    assert (largest["highest"], largest["lowest"]) == (["b"], ["a"])
    assert (largest["estimate"], largest["low"], largest["high"]) == pytest.approx((0.15, 0, 0.5))


def test_reference_can_be_worst_off():
    worst, _ = summary(a=(0.2, 0.1, 0.3))
    assert (worst["group"], worst["compared_with"], worst["high"]) == (["ref"], ["a"], -0.1)


def test_more_errors_are_worse():
    gaps = {"a": (0.2, 0.1, 0.3), "b": (-0.2, -0.3, -0.1)}
    assert summary("fpr_gap", **gaps)[0]["group"] == ["a"]
    assert summary("tpr_gap", **gaps)[0]["group"] == ["b"]


@pytest.mark.parametrize(
    ("metric", "worst"),
    [("raw_gap", "a"), ("tpr_gap", "a"), ("fpr_gap", "a"), ("fnr_gap", "b"), ("accuracy_gap", "b")],
)
def test_more_of_a_harm_is_worse_and_less_accuracy_still_is(metric, worst):
    gaps = {"a": (0.2, 0.1, 0.3), "b": (-0.2, -0.3, -0.1)}
    assert summary(metric, adverse=True, **gaps)[0]["group"] == [worst]


def test_largest_gap_spans_both_sides_and_counts_who_is_left_out():
    _, largest = summary(a=(0.2, 0.1, 0.3), b=(-0.2, -0.3, -0.1), c=(None, None, None))
    assert (largest["estimate"], largest["low"], largest["high"]) == pytest.approx((0.4, 0.2, 0.6))
    assert largest["groups_left_out"] == 1

import re

import pytest

from evenhand._report.terminal import render_summary


def test_findings_precede_tables_and_fit_width(result):
    text = render_summary(result)
    assert text.index("  * ") < text.index("not a finding of discrimination") < len(text) - 100
    assert max(map(len, text.splitlines())) <= 80
    assert not re.search(r"\b(nan|inf|None\b(?! of))\b", text)


@pytest.mark.parametrize("width", [40, 100])
def test_numbers_are_not_truncated_at_any_width(get_result, width):
    numbers = re.compile(r"[+-]\d+\.\d")
    texts = (render_summary(get_result("thirty groups"), columns) for columns in (80, width))
    subset, superset = sorted((set(numbers.findall(text)) for text in texts), key=len)
    assert len(subset) > 10
    assert subset <= superset


def test_short_summary_shows_and_defines_every_estimate(get_result):
    result = get_result("outcome")
    text = render_summary(result)
    for row in result.rows:
        assert f"({row.metric})" in text
        if row.metric == "adjusted_odds_ratio":
            assert f"{row.low:.3f} to {row.high:.3f}" in text
        elif row.reference:
            assert f"{100 * row.low:+.1f} to {100 * row.high:+.1f}" in text


def test_only_abridged_summary_has_notice(get_result):
    assert "--output" in render_summary(get_result("model"))
    assert "--output" not in render_summary(get_result("outcome"))


def test_labels_are_escaped(markup_case):
    result, labels = markup_case
    text = repr(result)
    assert all(label in text for label in labels)
    assert "\x1b" not in text
    assert r"a\x1b[31mb" in text

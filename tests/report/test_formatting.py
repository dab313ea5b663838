import pytest
from hypothesis import given
from hypothesis import strategies as st

from evenhand._report.blocks import Axis, Scale
from evenhand._report.words import format_p_value

NUMBERS = st.floats(-1e12, 1e12)


@given(st.lists(NUMBERS, min_size=1, max_size=5), st.sampled_from([4, 6]))
def test_axis_contains_values_and_few_ticks(values, step_count):
    axis = Axis.from_values(values, step_count)
    assert axis.low < axis.high
    assert all(axis.low <= value <= axis.high for value in [*values, *axis.ticks])
    assert 2 <= len(axis.ticks) <= step_count + 2


@given(NUMBERS, st.integers(0, 4))
def test_formatted_number_round_trips(value, digits):
    text = Scale(digits, signed=True).format(value)
    parsed = float(text.replace(",", "").replace("−", "-"))
    assert parsed == pytest.approx(value, rel=1e-15, abs=0.51 * 10**-digits)


@pytest.mark.parametrize(
    ("p_value", "text"),
    [(0.0, "<0.001"), (0.0432, "0.043"), (0.432, "0.43"), (1.0, ">0.99"), (None, "")],
)
def test_format_p_value(p_value, text):
    assert format_p_value(p_value) == text

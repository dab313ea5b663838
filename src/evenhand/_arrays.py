"""Array types and helpers shared by every layer."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating[Any]]
Ints = NDArray[np.integer[Any]]
Bools = NDArray[np.bool_]


def safe_divide(numerator: Any, denominator: Any) -> Any:
    """Return the quotient, or 0 where `denominator` is 0. Such a 0 is never reported."""
    return numerator / np.where(denominator != 0, denominator, np.inf)


def sum_by_code(codes: Ints, values: Floats | Bools, count: int = 0) -> Floats:
    """Return a weighted `bincount` as floats. NumPy gives integers for empty input."""
    return np.bincount(codes, values, count).astype(float, copy=False)


def order_by_code(codes: Ints, count: int) -> Ints:
    """Return a stable argsort of `codes` under `count`. Small integers sort in linear time."""
    return np.argsort(codes.astype(np.min_scalar_type(count)), kind="stable")


def list_chunks(row_count: int, chunk_size: int) -> list[slice]:
    """Return consecutive slices of `chunk_size` rows that cover `row_count` rows."""
    return [slice(start, start + chunk_size) for start in range(0, row_count, chunk_size)]


def widen_empty_range(low: float, high: float) -> float:
    """Return `high`, or a larger upper end if it equals `low`."""
    return low + max(abs(low), 0.1) if math.isclose(low, high, abs_tol=1e-12) else high


def list_round_ticks(low: float, high: float, max_steps: int) -> list[float]:
    """Return round numbers that divide the range from `low` to `high` in about `max_steps`."""
    width = widen_empty_range(low, high) - low
    power = 10.0 ** math.floor(math.log10(width / max_steps))
    step = next(power * k for k in (1, 2, 5, 10) if power * k * max_steps >= width * 0.999)
    # An end that nearly reaches a tick is stretched to it.
    first, last = math.ceil(low / step - 0.35), math.floor((low + width) / step + 0.35)
    return [index * step for index in range(first, last + 1)]

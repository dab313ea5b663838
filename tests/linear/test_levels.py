import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from evenhand._linear.fixed_effects import LevelBlock, compute_half_gram


@given(
    st.integers(0, 60),
    st.lists(st.tuples(st.integers(1, 12), st.booleans()), min_size=1, max_size=4),
)
def test_half_gram_plus_transpose_matches_dense_gram(row_count, shapes):
    rng = np.random.default_rng(row_count)
    sqrt_weights, sizes = rng.random(row_count), [size for size, _ in shapes]
    blocks = [
        LevelBlock(
            rng.integers(size, size=row_count), rng.normal(size=row_count) if has_slopes else None
        )
        for size, has_slopes in shapes
    ]
    columns = [
        np.eye(size)[levels].T * sqrt_weights * (1 if values is None else values)
        for size, (levels, values) in zip(sizes, blocks, strict=True)
    ]
    half, dense = compute_half_gram(blocks, sizes, sqrt_weights).toarray(), np.vstack(columns)
    np.testing.assert_allclose(half + half.T, dense @ dense.T, atol=1e-12)

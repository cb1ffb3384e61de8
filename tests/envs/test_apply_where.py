import jax
import jax.numpy as jnp
import numpy as np
from numpy.testing import assert_array_equal

from purejaxrl._jax.batching import apply_where


def test_apply_where_matches_select_and_skips_unselected_rows():
    evaluated_values = []

    def add_offset(value, offset):
        jax.debug.callback(evaluated_values.append, value)
        return {"result": value + offset}

    @jax.jit
    def add_or_negate(value, offset):
        default = {"result": -value}
        return apply_where(value % 50 == 0, add_offset, (value, offset), default)["result"]

    values, offsets = np.arange(200).reshape(2, 100), np.array([1, 2])
    actual = jax.vmap(jax.vmap(add_or_negate, (0, None)))(values, offsets)
    assert_array_equal(actual, np.where(values % 50 == 0, values + offsets[:, None], -values))
    assert len(evaluated_values) == values.size // 32  # one chunk
    assert (add_or_negate(jnp.int32(50), 1), add_or_negate(jnp.int32(3), 1)) == (51, -3)

import jax
import numpy as np
import pytest

from purejaxrl.agents.components.optimization import compute_global_norm


@pytest.mark.shipped
@pytest.mark.parametrize(
    ("sizes", "expected"), [((9, 16), 10), ((40_000, 90_000, 30_000), 800), ((40_000, 401), 402)]
)
def test_global_norm_includes_small_and_large_arrays(sizes, expected):
    grads = [np.full(size, -2.0, np.float32) for size in sizes]
    assert float(jax.jit(compute_global_norm)(grads)) == pytest.approx(expected)

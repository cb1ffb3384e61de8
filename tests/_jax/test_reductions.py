import operator

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from purejaxrl._jax.reductions import replace_slow_reductions
from purejaxrl._jax.rng_hoisting import scan_with_hoisted_rng

pytestmark = pytest.mark.shipped

RANDOM = np.random.default_rng(0)
MASK = RANDOM.random((7, 33, 150)) < 0.01  # many rows have no true entry, and many have several
INTEGERS = RANDOM.integers(-(2**31), 2**31, MASK.shape, np.int32)
LONG_MASK = np.arange(40_000) >= 35_000  # its first true index does not fit in 16 bits


def is_replaced(function, array):
    equations = jax.make_jaxpr(function)(array).eqns
    return any(map(operator.is_not, replace_slow_reductions(equations), equations))


@pytest.mark.parametrize(
    ("name", "array", "axis"),
    [
        ("any", MASK, 2),
        ("all", ~MASK, 1),
        ("max", INTEGERS, (1, 2)),
        ("min", INTEGERS, 2),
        ("argmax", MASK, 2),
        ("argmin", ~MASK, 1),
        ("argmax", LONG_MASK, 0),
    ],
    ids=lambda value: str(getattr(value, "shape", value)),
)
def test_replaced_reduction_in_scan_matches_numpy(name, array, axis):
    def reduce_array(array):
        return getattr(jnp, name)(array, axis)

    def run_scan(array):
        keys = jax.random.split(jax.random.key(0), 1)
        return scan_with_hoisted_rng(lambda array, _: (~array, reduce_array(array)), array, keys)

    assert is_replaced(reduce_array, array)
    traced = jax.jit(run_scan).trace(array)
    assert "optimization_barrier" in str(traced.jaxpr)
    _, (actual,) = traced.lower().compile()(array)
    assert actual.dtype == jax.eval_shape(reduce_array, array).dtype
    np.testing.assert_array_equal(actual, getattr(np, name)(array, axis))


@pytest.mark.parametrize(("compare", "name"), [(operator.eq, "all"), (operator.lt, "any")])
def test_replaced_pairwise_comparison_in_scan_matches_numpy(compare, name):
    points = RANDOM.integers(0, 3, (2, 120, 3)).astype(np.float32)
    points[0, 0, 0] = np.nan

    def compare_pairs(points):
        return getattr(compare(points[0][:, None], points[1][None]), name)(axis=-1)

    keys = jax.random.split(jax.random.key(0), 1)
    _, (actual,) = scan_with_hoisted_rng(lambda x, _: (-x, compare_pairs(x)), points, keys)
    assert is_replaced(compare_pairs, points)
    np.testing.assert_array_equal(actual, compare_pairs(points))


@pytest.mark.parametrize(
    ("function", "array"),
    [
        (jnp.max, INTEGERS.astype(np.float32)),
        (jnp.max, INTEGERS[0]),
        (lambda array: array.max(axis=0), INTEGERS),
        (lambda array: array.argmax(axis=2), INTEGERS),
        (jnp.sum, INTEGERS),
    ],
    ids=["float", "small", "short axis", "integer argmax", "sum"],
)
def test_other_reductions_are_not_replaced(function, array):
    assert not is_replaced(function, array)

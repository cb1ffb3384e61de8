"""Tests of the fused CPU lowering of Threefry, against JAX's own lowering."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.random import threefry_2x32

from purejaxrl._jax.threefry import fuse_threefry

pytestmark = pytest.mark.shipped
KEY = jax.random.key(7)


def sample_values(key):
    keys = jax.random.split(jax.random.fold_in(key, 3), (2, 3))
    sample_bits = jax.vmap(jax.vmap(lambda key: jax.random.bits(key, (5, 7))))
    return sample_bits(keys), jax.random.bits(key), jax.random.bits(key, (0,))


def test_fused_threefry_matches_known_answer():
    # The known-answer vector of Threefry-2x32 with 20 rounds, whose inputs are digits of pi.
    key, counter = np.uint32([0x13198A2E, 0x03707344]), np.uint32([0x243F6A88, 0x85A308D3])
    actual = jax.jit(fuse_threefry(threefry_2x32))(key, counter)
    np.testing.assert_array_equal(actual, [0xC4923A9C, 0x483DF7A0])


def test_fused_threefry_matches_jax_under_vmap():
    keys = jax.random.split(KEY, 2)
    actual = jax.jit(jax.vmap(fuse_threefry(sample_values)))(keys)
    chex.assert_trees_all_equal(actual, jax.jit(jax.vmap(sample_values))(keys))


def test_fused_function_is_differentiable():
    scale_sample = fuse_threefry(lambda scale: scale * jax.random.uniform(KEY))
    assert jax.jit(jax.grad(scale_sample))(jnp.float32(2)) == jax.random.uniform(KEY)


@pytest.mark.parametrize(
    ("wrap", "platform", "is_fused"),
    [(fuse_threefry, "cpu", True), (fuse_threefry, "cuda", False), (lambda f: f, "cpu", False)],
)
def test_threefry_is_fused_only_in_wrapped_cpu_function(wrap, platform, is_fused):
    traced = jax.jit(wrap(sample_values)).trace(KEY)
    assert ("stablehlo.map" in traced.lower(lowering_platforms=(platform,)).as_text()) is is_fused

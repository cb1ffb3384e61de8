import flax.linen as nn
import jax
import pytest
from helpers.probes import assert_close, use_target_platform

from purejaxrl.networks.layers.orthogonal import orthogonal


@pytest.mark.parametrize("shape", [(64, 64), (4, 64), (64, 1), (1, 1), (3, 3, 4, 16)])
def test_batched_orthogonal_matches_flax(shape):
    def sample_kernels(init):
        keys = jax.random.split(jax.random.key(0), 8)
        return jax.jit(jax.vmap(lambda key: init(key, shape)))(keys)

    with use_target_platform("gpu"):
        actual = sample_kernels(orthogonal(2.0))
    assert_close(actual, sample_kernels(nn.initializers.orthogonal(2.0)), 1e-5)

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from purejaxrl.ops import Moments

update_moments = jax.jit(Moments.update)


@pytest.mark.parametrize(("shape", "offset"), [((), 0), ((2, 3), 0), ((), 1000)])
def test_moments_update_matches_numpy_for_any_batch_size(shape, offset):
    samples = np.random.default_rng(0).normal(offset, 2, (41, *shape)).astype(np.float32)
    moments = Moments.start(shape)
    for batch in np.split(samples, [1, 21]):
        moments = update_moments(moments, batch)
    assert moments.count == 41
    assert_allclose(moments.mean, samples.mean(axis=0), rtol=1e-5, atol=1e-6)
    assert_allclose(moments.variance, samples.var(axis=0, dtype=np.float64), rtol=1e-4)


def test_standardize_clips_scores_at_zero_variance():
    moments = update_moments(Moments.start((2,)), np.float32([[1, 5], [5, 5]]))
    scores = jax.jit(Moments.standardize)(moments, np.float32([[7, 5], [-99, 6]]))
    assert_allclose(scores, [[2, 0], [-10, 10]], rtol=1e-6)


def test_moments_count_exceeds_int32_range():
    moments = Moments.start().replace(count=np.float32(2**32))
    assert update_moments(moments, np.ones(1024, np.float32)).count.item() == 2**32 + 1024


@jax.jit(static_argnames="divisor")
def update_with_scaled_samples(moments, samples, divisor):
    return moments.update(samples / divisor)


@jax.jit(static_argnames="divisor")
def standardize_scaled_samples(moments, samples, divisor):
    return moments.standardize(samples / divisor)


@pytest.mark.parametrize("batch_size", [3, 1000])
@pytest.mark.parametrize("divisor", [1, 255])
def test_standardize_maps_constant_features_to_zero(batch_size, divisor):
    rng = np.random.default_rng(0)
    constants = rng.normal(size=64) * 10.0 ** rng.integers(-3, 9, 64)
    samples = np.tile(np.float32(constants), (batch_size, 1))
    samples[:, 0] = np.arange(batch_size)

    moments = Moments.start((64,))
    for _ in range(2):
        moments = update_with_scaled_samples(moments, samples, divisor)
    scores = standardize_scaled_samples(moments, samples, divisor)
    moments, scores = jax.device_get((moments, scores))
    assert not moments.variance[1:].any()
    assert not scores[:, 1:].any()
    assert_allclose(scores[:, 0].std(), 1, rtol=1e-3)

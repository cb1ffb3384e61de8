import jax
import numpy as np
import pytest
import rlax
from numpy.testing import assert_allclose

from purejaxrl import ops

LOG_RATIO = np.log(np.float32([0.5, 0.5, 1.1, 2, 2]))
ADVANTAGE = np.float32([1, -1, 2, 1, -1])


def test_clipped_surrogate_matches_worked_example():
    def compute_total_loss(log_ratio):
        return ops.clipped_surrogate(log_ratio, ADVANTAGE, 0.2).sum()

    losses = ops.clipped_surrogate(LOG_RATIO, ADVANTAGE, 0.2)
    assert_allclose(losses, [-0.5, 0.8, -2.2, -1.2, 2], rtol=1e-6)
    assert_allclose(
        jax.jit(jax.grad(compute_total_loss))(LOG_RATIO), [-0.5, 0, -2.2, 0, 2], rtol=1e-6
    )


def test_clipped_surrogate_matches_rlax():
    log_ratio, advantage = np.random.default_rng(0).normal(size=(2, 100)).astype(np.float32)
    expected = jax.jit(rlax.clipped_surrogate_pg_loss)(np.exp(log_ratio), advantage, 0.3)
    actual = jax.jit(ops.clipped_surrogate)(log_ratio, advantage, 0.3)
    assert_allclose(np.mean(actual), expected, rtol=1e-5)


def test_kl_penalized_surrogate_matches_worked_example():
    losses = ops.kl_penalized_surrogate(LOG_RATIO, ADVANTAGE, np.float32([0, 1, 0, 1, 2]), 3.0)
    assert_allclose(losses, [-0.5, 3.5, -2.2, 1, 8], rtol=1e-6)


@pytest.mark.parametrize(("clip_eps", "expected"), [(None, [0.5, 2, 12.5]), (1.0, [2, 2, 12.5])])
def test_value_loss_matches_worked_example(clip_eps, expected):
    value, target = np.float32([2, 1, -2]), np.full(3, 3, np.float32)
    assert_allclose(ops.value_loss(value, target, np.zeros(3, np.float32), clip_eps), expected)


@pytest.mark.parametrize(
    "compute_loss",
    [
        lambda vector, column: ops.clipped_surrogate(vector, column, 0.2),
        lambda vector, column: ops.kl_penalized_surrogate(vector, vector, column, 1.0),
        lambda vector, column: ops.value_loss(vector, column, vector),
    ],
)
def test_losses_reject_mismatched_shapes(compute_loss):
    with pytest.raises(AssertionError):
        compute_loss(LOG_RATIO, ADVANTAGE[:, None])

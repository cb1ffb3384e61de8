import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from purejaxrl import ops


def test_smooth_actions_clips_noise_and_then_action():
    action = np.float32([[0, 0, 0], [0.9, -0.9, 0.9]])
    noise = np.float32([[1, 10, -10], [1, -1, -10]])
    actual = jax.jit(ops.smooth_actions)(action, noise, noise_std=0.2, limit=0.5)
    assert_allclose(actual, [[0.2, 0.5, -0.5], [1, -1, 0.4]], rtol=1e-6)


@jax.jit
def sample_with_gradient(mean, log_std, noise):
    """Returns the actions, their log densities, and the gradient of those in `mean`."""
    gradient = jax.grad(lambda x: ops.squashed_gaussian_sample(x, log_std, noise)[1].sum())(mean)
    return *ops.squashed_gaussian_sample(mean, log_std, noise), gradient


@pytest.mark.parametrize("offset", [0, 80, -80], ids=["centered", "saturated", "saturated-below"])
def test_squashed_gaussian_sample_matches_change_of_variables(offset):
    mean, log_std, noise = np.random.default_rng(0).normal(0, 0.7, (3, 5, 2))
    mean, std = mean + offset, np.exp(log_std)
    unsquashed = mean + std * noise
    log_densities = stats.norm.logpdf(unsquashed, mean, std) + 2 * np.log(np.cosh(unsquashed))
    action, log_prob, gradient = sample_with_gradient(*np.float32([mean, log_std, noise]))
    assert_allclose(action, np.tanh(unsquashed), atol=1e-6)
    assert_allclose(log_prob, log_densities.sum(axis=1), rtol=1e-5, atol=1e-5)
    assert_allclose(gradient, 2 * np.tanh(unsquashed), atol=1e-5)


@pytest.mark.parametrize(
    ("values", "expected_losses", "expected_errors"),
    [([[3, 0]], [2, 0.5], [2, 1]), ([[3, 0], [-3, 1]], [10, 0.5], [3, 0.5])],
    ids=["one-critic", "two-critics"],
)
def test_critic_ensemble_loss_sums_losses_and_averages_errors(
    values, expected_losses, expected_errors
):
    losses, errors = jax.jit(ops.critic_ensemble_loss)([*np.float32(values)], np.float32([1, 1]))
    assert_allclose(losses, expected_losses)
    assert_allclose(errors, expected_errors)

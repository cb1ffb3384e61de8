import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy
from numpy.testing import assert_allclose

from purejaxrl import ops


def test_masked_argmax_returns_first_legal_maximum_for_non_finite_scores():
    nan, inf = np.nan, np.inf
    scores = jnp.array([[9, 1, 2, 2], [0, -inf, 0, -inf], [nan, nan, nan, nan], [0, 1, 5, nan]])
    legal = jnp.array([[0, 1, 1, 1], [0, 1, 0, 1], [0, 0, 1, 1], [1, 1, 0, 0]], bool)
    assert jax.jit(ops.masked_argmax)(scores, legal).tolist() == [2, 1, 2, 1]


def test_masked_cross_entropy_ignores_illegal_logits():
    logits, legal = np.float32([1, 900, -2, 0.5]), np.array([True, False, True, True])
    target = np.float32([0.2, 0, 0.5, 0.3])
    loss, gradient = jax.jit(jax.value_and_grad(ops.masked_cross_entropy))(logits, target, legal)
    compute_reference = jax.jit(jax.value_and_grad(optax.softmax_cross_entropy))
    expected_loss, expected_gradient = compute_reference(logits[legal], target[legal])
    assert_allclose(loss, expected_loss, rtol=1e-6)
    assert_allclose(gradient, np.insert(expected_gradient, 1, 0), atol=1e-6)


@pytest.mark.parametrize("alpha", [0.2, 1.0, 7.0])
def test_dirichlet_has_beta_marginals_on_legal_actions(alpha):
    legal = np.tile([True, False, True, True, True], (8000, 1))
    samples = np.asarray(jax.jit(ops.dirichlet)(jax.random.key(0), alpha, legal))
    assert (samples[:, 1] == 0).all()
    assert_allclose(samples.sum(axis=1), 1, rtol=1e-5)
    assert scipy.stats.kstest(samples[:, 3], scipy.stats.beta(alpha, 3 * alpha).cdf).pvalue > 0.01

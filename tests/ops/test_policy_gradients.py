import jax
import numpy as np
import pytest
from helpers.probes import assert_close
from numpy.testing import assert_allclose
from scipy import stats

from purejaxrl import ops

standardize, explained_variance = jax.jit(ops.standardize), jax.jit(ops.explained_variance)


def test_actor_critic_loss_matches_worked_example():
    arrays = {
        "log_prob": np.float32([-1, -2]),
        "entropy": np.float32([0.5, 1]),
        "value": np.float32([1, 0]),
        "advantage": np.float32([2, -3]),
        "value_target": np.float32([3, 1]),
    }
    losses, terms = jax.jit(ops.actor_critic_loss)(**arrays, value_coef=0.5, entropy_coef=0.1)
    assert_allclose(losses, [2 + 1 - 0.05, -6 + 0.25 - 0.1], rtol=1e-6)
    expected = {"policy_loss": [2, -6], "value_loss": [2, 0.5], "entropy": [0.5, 1]}
    assert_close(terms, {name: np.float32(values) for name, values in expected.items()})


def test_actor_critic_loss_rejects_broadcastable_shapes():
    row, column = np.zeros(2), np.zeros((2, 1))
    with pytest.raises(AssertionError, match="different shapes"):
        ops.actor_critic_loss(row, row, column, row, row, 0.5, 0.1)


def test_standardize_matches_scipy_over_all_elements():
    values = np.float32(np.random.default_rng(0).normal(3, 2, (4, 5)))
    assert_allclose(standardize(values), stats.zscore(values, axis=None), atol=1e-5)


def test_standardize_maps_constant_to_zero_and_preserves_single_element():
    assert_allclose(standardize(np.full((4, 5), 3, np.float32)), 0)
    assert_allclose(standardize(np.float32([[3]])), [[3]])


@pytest.mark.parametrize(
    ("prediction", "target", "expected"),
    [
        ([1, 2, 3], [1, 2, 3], (1, True)),
        ([6, 7, 8], [1, 2, 3], (1, True)),
        ([0.5, 1, 1.5], [1, 2, 3], (0.75, True)),
        ([3, 2, 1], [1, 2, 3], (-3, True)),
        ([1, 2, 3], [0.1, 0.1, 0.1], (0, False)),
    ],
    ids=["exact", "offset", "half", "reversed", "constant-target"],
)
def test_explained_variance_matches_worked_examples(prediction, target, expected):
    assert_allclose(explained_variance(*np.float32([prediction, target])), expected, rtol=1e-6)


def test_kl_adaptation_factor_changes_only_beyond_factor_of_two():
    kl = np.float32([0, 0.124, 0.125, 0.25, 0.5, 0.501])
    factors = jax.jit(jax.vmap(ops.kl_adaptation_factor, (0, None)))(kl, 0.25)
    assert_allclose(factors, [1 / 1.5, 1 / 1.5, 1, 1, 1, 1.5], rtol=1e-6)

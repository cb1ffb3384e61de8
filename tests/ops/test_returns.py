import jax
import numpy as np
import pytest
import rlax
from numpy.testing import assert_allclose

from purejaxrl import ops

GAMMA, TRACE_DECAY = 0.9, 0.7
NO_STEP = np.zeros(3, bool)
MIDDLE_STEP = np.array([False, True, False])
REWARD, NEXT_VALUE = np.float32([1, 2, 4]), np.float32([8, 16, 32])

# Each estimator takes (reward, value, next_value, terminated, truncated).
ESTIMATORS = {
    "gae": lambda reward, value, *args: ops.gae(reward, value, *args, GAMMA, TRACE_DECAY),
    "lambda": lambda reward, value, *args: ops.lambda_returns(reward, *args, GAMMA, TRACE_DECAY),
    "3-step": lambda reward, value, *args: ops.n_step_returns(reward, *args, GAMMA, 3),
    "td": lambda reward, value, next_value, terminated, truncated: (
        ops.td_targets(reward, next_value, terminated, GAMMA) - value
    ),
}
# Each reference takes `[T]` rewards and discounts and `[T + 1]` values, with no truncation.
RLAX_ESTIMATORS = {
    "gae": lambda reward, discount, values: rlax.truncated_generalized_advantage_estimation(
        reward, discount, TRACE_DECAY, values
    ),
    "lambda": lambda reward, discount, values: rlax.lambda_returns(
        reward, discount, values[1:], TRACE_DECAY
    ),
    "3-step": lambda reward, discount, values: rlax.n_step_bootstrapped_returns(
        reward, discount, values[1:], 3
    ),
    "td": lambda reward, discount, values: jax.vmap(rlax.td_learning)(
        values[:-1], reward, discount, values[1:]
    ),
}

compute_gae = jax.jit(ops.gae)
compute_lambda_returns = jax.jit(ops.lambda_returns)
compute_n_step_returns = jax.jit(ops.n_step_returns, static_argnames="n")


@pytest.mark.parametrize("name", ESTIMATORS)
def test_estimator_matches_rlax_before_and_after_truncation(name):
    rng = np.random.default_rng(0)
    shape = (2, 6, 5)  # segments, time steps, environments
    reward = rng.normal(size=shape).astype(np.float32)
    values = rng.normal(size=(2, 7, 5)).astype(np.float32)
    terminated = rng.random(shape) < 0.25
    truncated = np.zeros(shape, bool)
    truncated[0, -1] = True
    compute_reference = jax.jit(jax.vmap(jax.vmap(RLAX_ESTIMATORS[name], 1, 1)))
    with jax.numpy_rank_promotion("allow"):
        expected = np.asarray(compute_reference(reward, GAMMA * ~terminated, values))
    arrays = (reward, values[:, :-1], values[:, 1:], terminated, truncated)
    actual = jax.jit(ESTIMATORS[name])(*map(np.concatenate, arrays))
    assert_allclose(actual, np.concatenate(expected), atol=1e-5)


@pytest.mark.parametrize(
    ("terminated", "truncated", "expected"),
    [
        (NO_STEP, NO_STEP, [1 + (8 + 11) / 4, 2 + (16 + 20) / 4, 4 + 32 / 2]),
        (MIDDLE_STEP, NO_STEP, [1 + (8 + 2) / 4, 2, 20]),
        (NO_STEP, MIDDLE_STEP, [1 + (8 + 10) / 4, 2 + 16 / 2, 20]),
        (MIDDLE_STEP, MIDDLE_STEP, [1 + (8 + 2) / 4, 2, 20]),
    ],
)
def test_lambda_returns_and_gae_match_worked_example(terminated, truncated, expected):
    value = np.float32([3, 8, 16])
    returns = compute_lambda_returns(REWARD, NEXT_VALUE, terminated, truncated, 0.5, 0.5)
    advantage = compute_gae(REWARD, value, NEXT_VALUE, terminated, truncated, 0.5, 0.5)
    assert_allclose(returns, expected)
    assert_allclose(advantage + value, expected)


@pytest.mark.parametrize(
    ("n", "terminated", "truncated", "expected"),
    [
        (1, NO_STEP, NO_STEP, [5, 10, 20]),
        (2, NO_STEP, NO_STEP, [1 + 1 + 4, 2 + 2 + 8, 20]),
        (9, NO_STEP, NO_STEP, [1 + 1 + 1 + 4, 12, 20]),
        (9, MIDDLE_STEP, NO_STEP, [1 + 1, 2, 20]),
        (9, NO_STEP, MIDDLE_STEP, [1 + 1 + 4, 10, 20]),
    ],
)
def test_n_step_returns_stop_at_termination_and_truncation(n, terminated, truncated, expected):
    assert_allclose(
        compute_n_step_returns(REWARD, NEXT_VALUE, terminated, truncated, 0.5, n), expected
    )


def test_returns_ignore_next_value_at_termination():
    next_value = np.float32([8, np.nan, 32])
    assert_allclose(ops.td_targets(REWARD, next_value, MIDDLE_STEP, 0.5), [5, 2, 20])
    assert_allclose(
        compute_lambda_returns(REWARD, next_value, MIDDLE_STEP, NO_STEP, 0.5, 1.0), [2, 2, 20]
    )


@pytest.mark.parametrize(("reverse", "expected"), [(True, [3, 4, 4]), (False, [1, 2.5, 5.25])])
def test_discounted_sums_match_worked_example(reverse, expected):
    assert_allclose(
        ops.discounted_sums(REWARD, np.full(3, 0.5, np.float32), reverse=reverse), expected
    )


@pytest.mark.parametrize("name", ESTIMATORS)
def test_estimator_rejects_mismatched_shapes(name):
    with pytest.raises(AssertionError):
        ESTIMATORS[name](REWARD, REWARD, NEXT_VALUE[:, None], NO_STEP, NO_STEP)

import pytest
from helpers import probes
from helpers.agent_methods import apply_sgd_step, collect_batch, init_state, update_state
from helpers.policy_gradient_reference import (
    LEARNING_RATE,
    SETTINGS,
    SGD_SETTINGS,
    compute_reference_gradient,
)
from helpers.probes import assert_close, make_observation
from numpy.testing import assert_allclose

import purejaxrl as prl

ENV = probes.MASKED


@pytest.mark.shipped
@pytest.mark.parametrize(("num_steps", "gae_lambda"), [(5, 0.7), (5, 1.0), (1, 0.7)])
def test_a2c_update_matches_reference(num_steps, gae_lambda):
    agent = prl.A2C(**SGD_SETTINGS, gae_lambda=gae_lambda)
    state = init_state(agent, ENV)  # which is the same for every `num_steps`
    agent = agent.replace(num_steps=num_steps)
    state, batch, _ = collect_batch(agent, ENV, state)
    grads = compute_reference_gradient(agent.policy(ENV, state), state.params, batch, gae_lambda)
    expected = apply_sgd_step(*probes.to_numpy((state.params, grads)), LEARNING_RATE)
    assert_close(update_state(agent, ENV, state, batch)[0].params, expected)


def test_state_dependent_std_differs_between_observations():
    agent, env = prl.A2C(**SETTINGS, state_dependent_std=True), probes.BOX_CHOICE
    policy = agent.policy(env, init_state(agent, env))
    zero_input_std, other_std = (policy.distribution(make_observation(x)).std for x in (-1, 1))
    assert_allclose(zero_input_std, [2, 1])
    assert (other_std != zero_input_std).all()

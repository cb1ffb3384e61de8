import jax
import numpy as np
import pytest
from helpers.continuous_control_reference import (
    ENV,
    SGD_SETTINGS,
    apply_network,
    init_perturbed_state,
)
from helpers.probes import make_observation
from numpy.testing import assert_allclose

import purejaxrl as prl


@pytest.mark.shipped
def test_deterministic_policy_uses_environment_units():
    agent = prl.TD3(**SGD_SETTINGS)
    state, observation = init_perturbed_state(agent), make_observation()
    policy = agent.policy(ENV, state)
    (unscaled,) = np.tanh(jax.jit(apply_network)(state.params["actor"], observation[None]))
    action, _ = policy.act(observation)
    assert_allclose(action, [2 + 2 * unscaled[0], unscaled[1]], rtol=1e-5)
    assert_allclose(policy.q_value(observation, action), policy.value(observation), atol=1e-5)

    noisy_policy, keys = (
        policy.replace(exploration_std=9.0),
        jax.random.split(jax.random.key(0), 32),
    )
    actions, _ = jax.vmap(lambda key: noisy_policy.act(observation, key=key))(keys)
    assert_allclose(np.ptp(np.asarray(actions), axis=0), [4, 2])

import jax
import numpy as np
import pytest
from helpers import probes
from helpers.agent_methods import (
    apply_sgd_step,
    collect_batch,
    index_tree,
    infer_state_shapes,
    init_state,
    update_state,
)
from helpers.policy_gradient_reference import (
    LEARNING_RATE,
    SGD_SETTINGS,
    compute_reference_gradient,
)
from helpers.probes import assert_close, assert_config_error

import purejaxrl as prl

ENV = probes.MASKED


@pytest.mark.shipped
@pytest.mark.parametrize("baseline", [True, False])
def test_reinforce_uses_each_step_once_after_its_episode_ends(baseline):
    agent = prl.Reinforce(**SGD_SETTINGS, baseline=baseline).replace(num_steps=3)
    state, rollouts = init_state(agent, ENV), []
    # An episode has four steps, so every iteration but the first finishes one.
    for seed, episode_start in enumerate([None, 0, 4, 8]):
        state, batch, _ = collect_batch(agent, ENV, state, jax.random.key(seed))
        rollouts.append(index_tree(batch, np.s_[-3:]))
        expected = probes.to_numpy(state.params)
        if episode_start is not None:
            steps = jax.tree.map(lambda *arrays: np.concatenate(arrays), *rollouts)
            episode = index_tree(steps, np.s_[episode_start : episode_start + 4])
            grads = compute_reference_gradient(agent.policy(ENV, state), expected, episode, 1.0)
            expected = apply_sgd_step(expected, probes.to_numpy(grads), LEARNING_RATE)
        state, _ = update_state(agent, ENV, state, batch)
        assert_close(state.params, expected)


def test_policy_without_baseline_has_no_value_function():
    agent, env = prl.Reinforce(**SGD_SETTINGS, baseline=False), probes.DISCRETE_CHOICE
    policy = jax.eval_shape(agent.policy, env, infer_state_shapes(agent, env))
    with assert_config_error("no value function"):
        jax.eval_shape(lambda policy: policy.value(probes.make_observation()), policy)


def test_reinforce_rejects_segment_reset():
    with assert_config_error("reset_memory"):
        prl.train(prl.Reinforce(reset_memory="segment"), ENV, jax.random.key(0), 1e4)

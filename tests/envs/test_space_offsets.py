"""Discrete spaces whose smallest value is not 0."""

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnax.environments import environment, spaces
from helpers.probes import collect_steps
from numpy.testing import assert_array_equal

import purejaxrl as prl

KEY = jax.random.key(0)


class EchoEnv(environment.Environment):
    """Observes the last action, from -1 to 1, and whether it was positive. -1 is illegal."""

    default_params = environment.EnvParams(max_steps_in_episode=8)

    def reset_env(self, key, params):
        return {"action": jnp.int32(0), "positive": False}, environment.EnvState(0)

    def step_env(self, key, state, action, params):
        observation = {"action": action, "positive": action > 0}
        return observation, environment.EnvState(state.time + 1), action, False, {}

    def legal_actions(self, state, params):
        return jnp.array([False, True, True])

    def action_space(self, params):
        return gymnasium.spaces.Discrete(3, start=-1)

    def observation_space(self, params):
        return spaces.Dict({"action": self.action_space(params), "positive": spaces.Discrete(2)})


ECHO_ENV = EchoEnv()


def test_encode_applies_offset_and_takes_boolean_index():
    env = prl.make(ECHO_ENV, frame_stack=2)
    one_hot = env.observation_space.encode(
        {"action": np.array([[-1, 1]]), "positive": np.array([[False, True]])}
    )
    assert_array_equal(one_hot["action"], [[1, 0, 0, 0, 0, 1]])
    assert_array_equal(one_hot["positive"], [[1, 0, 0, 1]])
    prl.check_env(env)


def test_encode_takes_more_categories_than_index_dtype_holds():
    leaf = prl.envs.spaces.ObservationLeaf((), np.dtype(np.uint8), 300)
    assert_array_equal(leaf.encode(np.uint8([1])), np.eye(300)[[1]])


@pytest.mark.parametrize("agent", [prl.QLearning(), prl.PQN(torso=prl.MLP(()))], ids=type)
def test_q_policy_samples_legal_actions_in_env_units(agent):
    env = prl.make(ECHO_ENV)
    agent = agent.validate(env)
    policy = jax.jit(lambda: agent.policy(env, agent.init(env, KEY)))()
    episodes = prl.rollout(policy, env, KEY, 4, sample=True)
    assert set(episodes.action.ravel().tolist()) == {0, 1}
    assert_array_equal(episodes.reward, episodes.action)


def test_q_table_has_row_for_each_offset_observation():
    env, agent = prl.make(ECHO_ENV), prl.QLearning()
    policy = agent.policy(env, agent.init(env, KEY))
    rows = policy.compute_row_indices(
        {"action": jnp.array([-1, 0, 1]), "positive": jnp.array([0, 0, 1], bool)}
    )
    assert_array_equal(rows, [0, 2, 5])


def test_action_repeat_reads_mask_at_action_index():
    steps = collect_steps(prl.make(ECHO_ENV, action_repeat=4), 2, action=0)
    assert_array_equal(steps.truncated, [False, True])
    steps = collect_steps(prl.make(ECHO_ENV, action_repeat=4), 2, action=1)
    assert_array_equal(steps.reward, [4, 4])

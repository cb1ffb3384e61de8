"""The behaviour that every agent with a recurrent layer shares."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import probes
from helpers.agent_methods import index_tree, update_state
from helpers.probes import assert_close, assert_config_error
from numpy.testing import assert_allclose

import purejaxrl as prl
from purejaxrl.networks import Recurrent

KEY = jax.random.key(0)
SMALL = {"num_envs": 4, "num_steps": 7, "torso": prl.MLP((8,)), "learning_rate": 0.0}
PPO = prl.PPO(**SMALL, num_epochs=1, num_minibatches=2, memory=prl.LSTM(5))
PQN = prl.PQN(**SMALL, num_epochs=1, num_minibatches=2, memory=prl.GRU(5))
# Episodes are truncated after three steps, so a segment of seven ends within an episode.
ENV_PARAMS = {"length": 1000, "max_steps_in_episode": 3, "skill": 1.0}
DISCRETE, BOX = prl.make(probes.PROBE, **ENV_PARAMS), prl.make(probes.BOX_PROBE, **ENV_PARAMS)
PPO_CASE = pytest.param(PPO, DISCRETE, id="ppo")
PPO_BOX_CASE = pytest.param(PPO, BOX, id="ppo-box")
# Marked because it shares its program with the reference test of PQN's targets.
PQN_CASE = pytest.param(PQN, DISCRETE, id="pqn", marks=pytest.mark.shipped)


@jax.jit
def collect_two_segments(agent, env):
    """Returns the final state, and the `[2, T, B]` steps of two consecutive rollouts.

    The weights are large, so that the hidden state affects the outputs.
    """
    state = agent.init(env, KEY)
    state = state.replace(params=jax.tree.map(lambda array: 3 * array, state.params))
    keys = jax.vmap(jax.random.key)(jnp.arange(2))
    return jax.lax.scan(lambda state, key: agent.collect(env, state, key)[:2], state, keys)


def collect_second_segment(agent, env):
    state, segments = collect_two_segments(agent, env)
    return state, index_tree(segments, 1)


@pytest.mark.parametrize(("agent", "env"), [PPO_CASE, PPO_BOX_CASE, PQN_CASE])
def test_rollout_hidden_state_matches_policy_and_resets_each_episode(agent, env):
    state, segments = collect_two_segments(agent, env)
    policy = agent.policy(env, state)
    memory = None
    for segment_index, time in np.ndindex(2, agent.num_steps):
        step = index_tree(segments, (segment_index, time, 0))
        assert_close(step.view.memory, memory or policy.initial_memory())
        _, memory = policy.act(step.view.observation, memory=memory)
        assert_close(step.final_view.memory, memory)
        memory = None if step.ended else memory


@pytest.mark.parametrize(("agent", "env"), [PPO_CASE, PPO_BOX_CASE])
def test_update_recomputes_acting_policy_and_preserves_hidden_state(agent, env):
    def compute_loss_with_log_ratio(terms):
        return prl.clipped_loss(terms), {"log_ratio": abs(terms.log_ratio)}

    state, batch = collect_second_segment(agent, env)
    agent = agent.replace(policy_loss=compute_loss_with_log_ratio)
    next_state, metrics = update_state(agent, env, state, batch)
    assert max(metrics["loss/log_ratio"], metrics["final_kl"]) < 1e-6
    assert_close(next_state.actors, state.actors, tolerance=0)


@pytest.mark.shipped
def test_pqn_targets_bootstrap_from_final_observation_and_hidden_state():
    agent = PQN.replace(q_lambda=0.0)
    state, batch = collect_second_segment(agent, DISCRETE)
    policy = agent.policy(DISCRETE, state)

    @jax.vmap
    @jax.vmap
    def compute_q_values(view):
        return policy.q_values(view.observation, memory=view.memory)

    q_values, next_q_values = (
        np.asarray(compute_q_values(x)) for x in (batch.view, batch.final_view)
    )
    q_value = np.take_along_axis(q_values, batch.action[..., None], axis=2)[..., 0]
    td_error = batch.reward + agent.gamma * next_q_values.max(axis=2) - q_value
    _, metrics = update_state(agent, DISCRETE, state, batch)
    assert_allclose(metrics["loss"], np.mean(td_error**2) / 2, rtol=1e-5)


@pytest.mark.parametrize(("agent", "env"), [PPO_CASE, PQN_CASE])
@pytest.mark.parametrize(("reset_memory", "is_reset"), [("episode", False), ("segment", True)])
def test_reset_memory_controls_hidden_state_at_segment_start(agent, env, reset_memory, is_reset):
    _, batch = collect_second_segment(agent.replace(reset_memory=reset_memory), env)
    assert all((array[0] == 0).all() for array in jax.tree.leaves(batch.view.memory)) == is_reset


@pytest.mark.parametrize(
    "agent",
    [
        prl.PPO(memory=prl.LSTM(16), torso=prl.MLP((16,)), learning_rate=1e-2, num_steps=16),
        prl.PQN(memory=prl.GRU(16), torso=prl.MLP((16,)), learning_rate=1e-2, num_steps=8),
    ],
    ids=["ppo", "pqn"],
)
def test_saved_recurrent_policy_solves_memory_chain(agent, tmp_path):
    env = prl.make("MemoryChain-bsuite", memory_length=3)
    run = prl.run(agent, env, 30_000, directory=tmp_path, progress=False)
    assert run.scores.item() == 1
    assert prl.rollout(prl.load(tmp_path).policy(), env, KEY, 16).returns.min() == 1


def test_a2c_unrolls_recurrent_layer_of_overridden_network():
    recurrent_agent = prl.A2C(**SMALL, memory=prl.GRU(5))

    class CustomNetworkA2C(prl.A2C):
        def build_network(self, env):
            return recurrent_agent.build_network(env)

    def lower_step(agent):
        state = jax.eval_shape(agent.init, DISCRETE, KEY)
        return jax.jit(lambda state: agent.step(DISCRETE, state)).lower(state).as_text()

    is_same_program = lower_step(CustomNetworkA2C(**SMALL)) == lower_step(recurrent_agent)
    assert is_same_program


def test_recurrent_agents_reject_invalid_settings():
    for agent in (PPO, PQN):
        with assert_config_error("num_minibatches=7 must divide num_envs=4"):
            prl.train(agent.replace(num_minibatches=7), DISCRETE, KEY, 1000)
    with assert_config_error(r"memory must be prl.LSTM\(size\)"):
        prl.train(prl.A2C(memory=64), DISCRETE, KEY, 1000)
    with assert_config_error("memory's size must be an integer"):
        prl.GRU(0)


def test_update_and_act_reject_invalid_inputs():
    state, batch = collect_second_segment(PPO, DISCRETE)
    with assert_config_error("batch.view.memory must be this agent's"):
        PPO.update(DISCRETE, state, batch.replace(view=prl.View(batch.view.observation)), KEY)
    with assert_config_error("batch.extras are not this agent's"):
        PPO.update(DISCRETE, state, batch.replace(extras=batch.reward), KEY)
    with assert_config_error(r"batch.action must lie in Discrete\(2\)"):
        PPO.update(DISCRETE, state, batch.replace(action=batch.action + 1), KEY)
    with assert_config_error("memory must be what this policy's act returned"):
        PPO.policy(DISCRETE, state).act(probes.make_observation(), memory=np.zeros(5))


class StepCounter(Recurrent):
    """Counts from 5 in arrays of several ranks and dtypes. Axes of size 4 equal `num_envs`."""

    @nn.nowrap
    def blank(self, *batch_shape):
        array_types = ((), jnp.int32), ((4, 2), jnp.float32), ((3, 4, 1), jnp.bfloat16)
        return tuple(jnp.full((*batch_shape, *shape), 5, dtype) for shape, dtype in array_types)

    def __call__(self, features, carry, ended):
        return features, tuple(array + 1 for array in carry)


@pytest.mark.parametrize(
    "agent", [PPO, PQN.replace(reset_memory="segment")], ids=["ppo", "pqn-segment"]
)
def test_recurrent_state_of_any_shape_resets_with_its_episode(agent):
    agent = agent.replace(memory=StepCounter(), torso=prl.MLP(()), num_steps=24)
    env = prl.make("CartPole-v1")
    batch = jax.jit(lambda: agent.collect(env, agent.init(env, KEY), KEY)[1])()
    ended, expected = np.asarray(batch.ended), np.full((24, 4), 5)
    assert (ended[:-1].sum(axis=1) == 1).any()
    for time in range(1, 24):
        expected[time] = np.where(ended[time - 1], 5, expected[time - 1] + 1)
    for array in jax.tree.leaves(batch.view.memory):
        assert (np.float32(array).reshape(24, 4, -1) == expected[..., None]).all()


def test_recurrent_state_without_leading_batch_axis_is_rejected():
    class LayerAxisFirst(Recurrent):
        @nn.nowrap
        def blank(self, *batch_shape):
            return (jnp.zeros((2, *batch_shape, 3)),)

    with assert_config_error("memory.blank must put the batch axis first"):
        PPO.replace(memory=LayerAxisFirst()).validate(DISCRETE)

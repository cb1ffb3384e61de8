import gymnasium
import jax
import numpy as np
import pytest
from helpers import probes
from helpers.agent_methods import init_state, update_state
from helpers.probes import assert_config_error
from numpy.testing import assert_allclose

import purejaxrl as prl

KEY = jax.random.key(0)
CLIFF = prl.make("CliffWalking-v0")
OBSERVATION, ACTION = 5, 2


def make_terminal_batch(rewards):
    """Returns terminal steps that all take `ACTION` at `OBSERVATION`."""
    ones = np.ones((1, len(rewards)), int)
    view = prl.View(OBSERVATION * ones)
    return prl.Trajectory(view, ACTION * ones, np.array([rewards]), ones, 0 * ones, view)


def learn_q_value(agent, *reward_batches):
    """Returns the only entry of the table that changes in one update on each batch."""
    state = init_state(agent, CLIFF)
    for rewards in reward_batches:
        state, _ = update_state(agent, CLIFF, state, make_terminal_batch(rewards))
    table = np.asarray(state.table)
    assert np.count_nonzero(table != agent.initial_value) == 1
    return table[OBSERVATION, ACTION]


@pytest.mark.shipped
def test_single_visits_follow_q_learning_rule():
    agent = prl.QLearning(learning_rate=0.5, learning_rate_decay=0.5, initial_value=2.0)
    assert_allclose(learn_q_value(agent, [4.0], [0.0]), 3 - 0.5 / np.sqrt(2) * 3, rtol=1e-6)


@pytest.mark.shipped
def test_simultaneous_visits_do_not_overshoot_target():
    agent = prl.QLearning(learning_rate=0.5, learning_rate_decay=0.0)
    assert 0.99 < learn_q_value(agent, [1.0] * 1000) <= 1


@pytest.mark.shipped
def test_harmonic_learning_rate_gives_mean_for_any_batch_sizes():
    agent = prl.QLearning(learning_rate_decay=1.0, initial_value=100.0)
    assert_allclose(learn_q_value(agent, [1.0, 2.0, 6.0], [5.0, 11.0]), 5, rtol=1e-5)


def compute_optimal_q_values(gymnasium_name, gamma):
    """Runs value iteration on Gymnasium's transition table."""
    table = gymnasium.make(gymnasium_name).unwrapped.P
    mean_reward, transitions = np.zeros((len(table), 4)), np.zeros((len(table), 4, len(table)))
    for state, action in np.ndindex(mean_reward.shape):
        for probability, next_state, reward, terminated in table[state][action]:
            mean_reward[state, action] += probability * reward
            transitions[state, action, next_state] += probability * (not terminated)
    q_values = np.zeros_like(mean_reward)
    for _ in range(1000):
        q_values = mean_reward + gamma * transitions @ q_values.max(axis=1)
    return q_values


@pytest.mark.shipped
@pytest.mark.parametrize(
    ("env_name", "gymnasium_name", "observations"),
    [
        ("CliffWalking-v0", "CliffWalking-v1", np.arange(37)),
        ("FrozenLake-misc", "FrozenLake-v1", np.array([0, 1, 2, 3, 4, 6, 8, 9, 10, 13, 14])),
    ],
    ids=["cliff-walking", "frozen-lake"],
)
def test_preset_matches_value_iteration(env_name, gymnasium_name, observations):
    agent, env, env_steps = prl.preset("qlearning", env_name)
    policy = prl.train(agent, env, KEY, env_steps).policy
    q_values = compute_optimal_q_values(gymnasium_name, agent.gamma)[observations]
    actions, _ = jax.vmap(policy.act)(observations)
    assert_allclose(q_values[np.arange(len(q_values)), actions], q_values.max(axis=1), atol=1e-6)
    assert_allclose(jax.vmap(policy.value)(observations), q_values.max(axis=1), atol=0.02)


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (probes.DISCRETE_CHOICE, "needs a Discrete or boolean observation_space"),
        ("Breakout-MinAtar", r"a table of 2\^402 cells"),
    ],
)
def test_q_learning_rejects_non_tabular_observations(env, message):
    env = prl.make(env)
    with assert_config_error(message):
        prl.train(prl.QLearning(), env, KEY, 1000)

import jax
import numpy as np
import pytest
from helpers import probes
from helpers.agent_methods import collect_batch, init_state
from helpers.probes import assert_config_error
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

import purejaxrl as prl

KEY = jax.random.key(0)
CLIFF = prl.make("CliffWalking-v0")


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [0.8, 0.5, 0.2, 0.2]),
        ({"exploration_decay": "geometric"}, [0.8, 0.4, 0.2, 0.2]),
        ({"exploration_fraction": 0}, [0.2] * 4),
        ({"exploration_decay": "geometric", "epsilon_start": 0, "epsilon_end": 0}, [0] * 4),
    ],
)
def test_epsilon_follows_schedule(settings, expected):
    agent = prl.QLearning(epsilon_start=0.8, epsilon_end=0.2, exploration_fraction=0.5)
    state = init_state(agent, CLIFF).replace(horizon=np.int32(100))
    agent = agent.replace(**settings).validate(CLIFF)
    epsilons = [
        agent.policy(CLIFF, state.replace(iteration=iteration)).epsilon
        for iteration in np.int32([0, 25, 50, 100])
    ]
    assert_allclose(epsilons, expected, rtol=1e-6)


@pytest.mark.parametrize("agent_type", [prl.DQN, prl.C51, prl.PQN, prl.QLearning])
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"epsilon_start": 0.1, "epsilon_end": 0.2}, "epsilon_end=0.2 must not exceed epsilon_st"),
        ({"epsilon_start": 1.1}, "epsilon_start must be a number >= 0 and <= 1"),
        ({"epsilon_end": 0, "exploration_decay": "geometric"}, "epsilon_end must be above 0"),
        ({"temperature": 0}, "temperature must be a finite number > 0"),
    ],
)
def test_q_exploration_rejects_invalid_settings(agent_type, settings, message):
    with assert_config_error(message):
        prl.train(agent_type(**settings), CLIFF, KEY, 1e4)


def test_worker_exploration_applies_to_listed_workers_and_decays_per_episode():
    settings = {"exploring_workers": [0, 2, 3], "epsilon_decay": 0.5, "epsilon_end": 0.1}
    agent = prl.A2C(num_envs=4, num_steps=4000, torso=prl.MLP(()), epsilon_start=0.8, **settings)
    state = init_state(agent, probes.MASKED).replace(episode_counts=np.int32([0, 0, 1, 9]))
    state.params["policy_head"]["bias"] = np.float32([60, 30, 0])  # selects the first legal action
    next_state, batch, _ = collect_batch(agent, probes.MASKED, state)
    legal_actions, action = probes.to_numpy((batch.view.legal_actions, batch.action))
    assert np.take_along_axis(legal_actions, action[..., None], axis=2).all()
    # A random choice between two legal actions differs from the policy's with probability 0.5.
    assert_allclose((action != legal_actions.argmax(2)).mean(0), [0.4, 0, 0.2, 0.05], atol=0.02)
    assert_array_equal(next_state.episode_counts, state.episode_counts + 1000)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"exploring_workers": [3, 16]}, "exploring_workers names worker 16, but num_envs=16"),
        ({"exploring_workers": -1}, "exploring_workers must be an integer >= 0"),
        ({"epsilon_start": 1.5}, "epsilon_start must be a number >= 0 and <= 1"),
        ({"epsilon_end": 0.6}, "epsilon_end=0.6 must not exceed epsilon_start=0.5"),
    ],
)
@pytest.mark.parametrize("agent_type", [prl.A2C, prl.A3C])
def test_worker_exploration_rejects_invalid_settings(agent_type, settings, message):
    with assert_config_error(message):
        prl.train(agent_type(**settings), probes.MASKED, KEY, 1e4)


@pytest.mark.parametrize("correlation", [0.0, 0.9])
def test_warmup_actions_are_uniform_with_configured_correlation(correlation):
    sizes = {"buffer_size": 4096, "learning_starts": 4096, "num_envs": 2, "num_steps": 2048}
    agent = prl.TD3(**sizes, torso=prl.MLP(()), noise_correlation=correlation)
    env = prl.make(probes.BOX_CHOICE, length=10_000, max_steps_in_episode=10_000)
    state, _, _ = collect_batch(agent, env, init_state(agent, env))
    actions = np.asarray(state.replay.action).reshape(2048, 4)
    assert stats.kstest(actions[::16].ravel(), "uniform", (-1, 2)).pvalue > 0.01
    noise = special.erfinv(actions)
    autocorrelation = np.corrcoef(noise[1:].ravel(), noise[:-1].ravel())[0, 1]
    assert_allclose(autocorrelation, correlation, atol=0.03)
    assert np.abs(np.corrcoef(noise.T) - np.eye(4)).max() < 0.2

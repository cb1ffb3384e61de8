import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import probes
from helpers.agent_methods import KEY, update_state
from helpers.continuous_control_reference import (
    ENV,
    GAMMA,
    LEARNING_RATE,
    SETTINGS,
    SGD_SETTINGS,
    apply_network,
    compute_min_q_value,
    init_perturbed_state,
    make_transitions,
    take_sgd_step,
    update_critics,
)
from helpers.probes import assert_close
from numpy.testing import assert_allclose

import purejaxrl as prl

AGENT = prl.SAC(**SGD_SETTINGS)


def sample_actions(actor, observation, noise):
    """Returns the actions and their log densities, by the paper's change of variables."""
    mean = apply_network(actor, observation)
    std = jnp.exp(-5 + 3.5 * (1 + jnp.tanh(apply_network(actor, observation, "std_head") + 0.25)))
    unsquashed = mean + std * noise
    log_normal = jax.scipy.stats.norm.logpdf(unsquashed, mean, std)
    return jnp.tanh(unsquashed), jnp.sum(log_normal + 2 * jnp.log(jnp.cosh(unsquashed)), axis=1)


@jax.jit
def compute_reference_update(params, target_params, batch):
    """Returns the next parameters of the actor and of the critics."""
    observation, next_observation = batch.view.observation, batch.final_view.observation
    next_noise, noise = jax.random.normal(KEY, (2, *batch.action.shape))
    temperature = jnp.exp(params["log_temperature"])
    next_action, next_log_prob = sample_actions(params["actor"], next_observation, next_noise)
    next_q_value = compute_min_q_value(target_params["critics"], next_observation, next_action)
    critics = update_critics(params["critics"], batch, next_q_value - temperature * next_log_prob)

    def compute_actor_loss(actor):
        action, log_prob = sample_actions(actor, observation, noise)
        return jnp.mean(temperature * log_prob - compute_min_q_value(critics, observation, action))

    return take_sgd_step(compute_actor_loss, params["actor"]), critics


@pytest.mark.shipped
def test_sac_update_matches_reference():
    state, batch = init_perturbed_state(AGENT), make_transitions()
    actor, critics = compute_reference_update(state.params, state.target_params, batch)
    state, _ = update_state(AGENT, ENV, state, batch)
    assert_close(state.params["critics"], critics, 1e-4)
    assert_close(state.params["actor"], actor, 1e-4)


@pytest.mark.shipped
@pytest.mark.parametrize(("target_entropy", "direction"), [(-50.0, -1), (1.0, 1)])
def test_temperature_moves_entropy_towards_target(target_entropy, direction):
    agent = AGENT.replace(target_entropy=target_entropy)
    state = init_perturbed_state(agent)
    next_state, _ = update_state(agent, ENV, state, make_transitions())
    change = float(next_state.params["log_temperature"]) - state.params["log_temperature"]
    # The size of Adam's first step is its learning rate.
    assert_allclose(change, direction * LEARNING_RATE, rtol=1e-3)


@pytest.mark.shipped
def test_log_density_and_update_are_finite_where_tanh_saturates():
    state, batch = init_perturbed_state(AGENT), make_transitions()
    state.params["actor"]["mean_head"]["bias"] = np.float32([80, -1e4])

    @jax.jit
    def sample_policy(policy):
        return policy.sample(policy.forward_actor(batch.view.observation), batch.action)

    action, log_prob = probes.to_numpy(sample_policy(AGENT.policy(ENV, state)))
    assert (np.abs(action) == 1).all()
    assert np.isfinite(log_prob).all()
    state, _ = update_state(AGENT, ENV, state, batch)
    assert all(np.isfinite(array).all() for array in jax.tree.leaves(state.params))


def test_value_includes_entropy_bonus_across_truncation():
    env = prl.make(probes.BOX_PROBE, first=1.0, later=1.0, length=1000)
    options = {"learning_rate": 5e-3, "target_tau": 0.2, "anneal_learning_rate": True}
    agent = prl.SAC(**SETTINGS, **options, temperature=0.5, learn_temperature=False)
    result = prl.train(agent, env, KEY, 30_000, log_points=4)
    entropy = np.asarray(result.metrics["entropy"])[-1]
    assert 1.33 < entropy < 2 * np.log(2)  # a squashed Gaussian can be nearly uniform
    expected = (1 + 0.5 * entropy) / (1 - GAMMA)
    assert_allclose(result.policy.value(probes.make_observation()), expected, rtol=0.02)

"""TD3, and DDPG as its special case."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers.agent_methods import KEY, collect_batch, update_state
from helpers.continuous_control_reference import (
    ENV,
    LEARNING_RATE,
    SGD_SETTINGS,
    TARGET_TAU,
    apply_critic,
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


@jax.jit
def compute_reference_update(params, target_params, batch, noise_std):
    """Returns the next parameters, the next target parameters and the critics' gradient norm."""
    observation, next_observation = batch.view.observation, batch.final_view.observation
    noise = jnp.clip(noise_std * jax.random.normal(KEY, batch.action.shape), -0.5, 0.5)
    next_action = jnp.tanh(apply_network(target_params["actor"], next_observation))
    next_action = jnp.clip(next_action + noise, -1, 1)
    next_value = compute_min_q_value(target_params["critics"], next_observation, next_action)
    critics = update_critics(params["critics"], batch, next_value)

    def compute_actor_loss(actor):
        action = jnp.tanh(apply_network(actor, observation))
        return -apply_critic(critics[0], observation, action).mean()

    grad_norm = optax.tree.norm(optax.tree.sub(critics, params["critics"])) / LEARNING_RATE
    params = {"actor": take_sgd_step(compute_actor_loss, params["actor"]), "critics": critics}
    return params, optax.incremental_update(params, target_params, TARGET_TAU), grad_norm


@pytest.mark.shipped
@pytest.mark.parametrize(
    ("agent_type", "critic_count", "noise_std"), [(prl.DDPG, 1, 0.0), (prl.TD3, 2, 0.2)]
)
def test_update_matches_reference(agent_type, critic_count, noise_std):
    agent = agent_type(**SGD_SETTINGS, policy_delay=1)
    state, batch = init_perturbed_state(agent), make_transitions()
    params, target_params, grad_norm = compute_reference_update(
        state.params, state.target_params, batch, noise_std
    )
    state, metrics = update_state(agent, ENV, state, batch)
    assert len(state.params["critics"]) == critic_count
    assert_close(state.params, params)
    assert_close(state.target_params, target_params)
    assert metrics["grad_norm"].count == 1
    assert_allclose(metrics["grad_norm"].total, grad_norm, rtol=1e-4)


@pytest.mark.shipped
def test_policy_delay_applies_to_actor_and_target_networks():
    agent = prl.TD3(**SGD_SETTINGS, policy_delay=3)
    state, batch = init_perturbed_state(agent), make_transitions()
    for should_update in [False, False, True] * 2:
        before = state.params["actor"], state.target_params
        state, metrics = update_state(agent, ENV, state, batch)
        after = state.params["actor"], state.target_params
        is_unchanged = jax.tree.leaves(jax.tree.map(np.array_equal, before, after))
        assert set(is_unchanged) == {not should_update}
        assert int(metrics["actor_loss"].count) == should_update


def test_replayed_observations_are_standardized_with_current_statistics():
    agent = prl.TD3(**SGD_SETTINGS, policy_delay=1, normalize_observations=True)
    state, batch = init_perturbed_state(agent), make_transitions()
    moments = state.observation_moments.update(3 * batch.action + 5)
    shifted_state = state.replace(observation_moments=moments)
    views = {"view": batch.view, "final_view": batch.final_view}
    standardized_batch = batch.replace(**jax.tree.map(moments.standardize, views))
    actual, _ = update_state(agent, ENV, shifted_state, batch)
    expected, _ = update_state(agent, ENV, state, standardized_batch)
    assert_close(actual.params, expected.params, 1e-4)
    _, sampled_batch, _ = collect_batch(agent, ENV, shifted_state)
    assert set(np.unique(sampled_batch.view.observation)) <= {0, 1}

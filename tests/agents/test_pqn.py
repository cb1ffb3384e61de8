import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import rlax
from helpers import probes
from helpers.agent_methods import (
    apply_sgd_step,
    collect_batch,
    infer_state_shapes,
    init_state,
    update_state,
)
from helpers.probes import assert_close, assert_config_error
from numpy.testing import assert_allclose

import purejaxrl as prl

ENV = probes.MASKED
SIZES = {"num_envs": 3, "num_steps": 8, "num_epochs": 1, "num_minibatches": 1}
AGENT = prl.PQN(**SIZES, torso=prl.MLP((4,)), optimizer=optax.sgd, learning_rate=0.1)


@jax.jit
def compute_reference_update(state, batch):
    """Returns the loss, and the parameters after one step."""

    def compute_q_values(params, views):
        policy = AGENT.policy(ENV, state.replace(params=params))
        return jnp.maximum(jax.vmap(policy.compute_q_values)(views), -1e9)

    def compute_loss(params):
        td_errors = jax.vmap(rlax.q_lambda, (1, 1, 1, 1, 1, None))(
            compute_q_values(params, batch.view),
            batch.action,
            batch.reward,
            AGENT.gamma * ~batch.terminated,
            compute_q_values(state.params, batch.final_view),
            AGENT.q_lambda,
        )
        return rlax.l2_loss(td_errors).mean()

    loss, grads = jax.value_and_grad(compute_loss)(state.params)
    return loss, apply_sgd_step(state.params, grads, AGENT.learning_rate)


@pytest.mark.shipped
def test_pqn_update_matches_rlax():
    # rlax does not support truncation.
    batch = probes.make_masked_batch(8, 3).replace(truncated=np.zeros((8, 3), bool))
    state = init_state(AGENT, ENV)
    expected_loss, expected_params = compute_reference_update(state, batch)
    state, metrics = update_state(AGENT, ENV, state, batch)
    assert_allclose(metrics["loss"], expected_loss, rtol=1e-5)
    assert_close(state.params, expected_params)


@pytest.mark.shipped
def test_stored_q_values_give_same_update_as_recomputed_ones_across_truncation():
    env = prl.make(ENV, max_steps_in_episode=3)
    state, batch, _ = collect_batch(AGENT, env, init_state(AGENT, env))
    expected = update_state(AGENT, env, state, batch.replace(extras=None))
    assert_close(update_state(AGENT, env, state, batch), expected)


@pytest.mark.parametrize("layer_norm", [True, False])
def test_layer_norm_field_controls_built_in_torso(layer_norm):
    state = infer_state_shapes(AGENT.replace(layer_norm=layer_norm), ENV)
    assert ("LayerNorm_0" in state.params["torso"]) == layer_norm


def test_num_minibatches_must_divide_batch():
    with assert_config_error("num_minibatches=5 must divide the batch of 24"):
        prl.train(AGENT.replace(num_minibatches=5), ENV, jax.random.key(0), 100)

import jax
import numpy as np
import optax
import pytest
from helpers import probes
from helpers.agent_methods import collect_batch, index_tree, init_state, update_state
from helpers.policy_gradient_reference import (
    LEARNING_RATE,
    SETTINGS,
    compute_outputs,
    compute_reference_gradient,
)
from helpers.probes import assert_close

import purejaxrl as prl

KEY, ENV = jax.random.key(0), probes.MASKED


@pytest.mark.shipped
def test_a3c_update_matches_sequential_workers_with_stale_params():
    agent = prl.A3C(**SETTINGS, max_grad_norm=0.3)
    optimizer = optax.chain(optax.clip_by_global_norm(0.3), optax.adam(LEARNING_RATE))
    state = init_state(agent, ENV)
    policy, master_params = agent.policy(ENV, state), state.params
    worker_params, optimizer_state = [master_params] * 3, jax.jit(optimizer.init)(master_params)

    @jax.jit
    def apply_worker_gradient(master_params, optimizer_state, stale_params, steps):
        grads = compute_reference_gradient(policy, stale_params, steps, agent.gae_lambda)
        updates, optimizer_state = optimizer.update(grads, optimizer_state)
        logits, _ = compute_outputs(policy, stale_params, steps.view)
        return optax.apply_updates(master_params, updates), optimizer_state, logits

    for seed in range(3):
        state, batch, _ = collect_batch(agent, ENV, state, jax.random.key(seed))
        for worker_index, stale_params in enumerate(worker_params):
            steps = index_tree(batch, np.s_[:, [worker_index]])
            master_params, optimizer_state, logits = apply_worker_gradient(
                master_params, optimizer_state, stale_params, steps
            )
            assert_close(steps.extras, logits, 1e-3)
            worker_params[worker_index] = master_params
        state, _ = update_state(agent, ENV, state, batch)
        assert_close(state.params, master_params, 1e-3)
        stacked_params = jax.tree.map(lambda *arrays: np.stack(arrays), *worker_params)
        assert_close(state.worker_params, stacked_params, 1e-3)


def test_a3c_with_one_worker_matches_a2c():
    settings = SETTINGS | {"num_envs": 1, "learning_rate": 0.01, "memory": prl.LSTM(3)}
    a3c, a2c = (
        prl.train(agent_type(**settings), probes.BOX_CHOICE, KEY, 100)
        for agent_type in (prl.A3C, prl.A2C)
    )
    assert_close((a3c.state.params, a3c.metrics), (a2c.state.params, a2c.metrics), 1e-4)

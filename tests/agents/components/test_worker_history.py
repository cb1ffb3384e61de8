import jax
import numpy as np
from helpers import probes
from helpers.agent_methods import collect_batch, init_state, update_state
from helpers.policy_gradient_reference import SETTINGS
from helpers.probes import assert_close, assert_config_error
from numpy.testing import assert_allclose
from scipy import special

import purejaxrl as prl

ENV = probes.MASKED


def test_history_keeps_latest_steps_and_losses_of_recorded_workers():
    agent = prl.A3C(**SETTINGS, recorded_workers=[2, 0], record_steps=7).replace(learning_rate=3e-4)
    state, batches = init_state(agent, ENV), []
    for seed in range(3):
        state, batch, _ = collect_batch(agent, ENV, state, jax.random.key(seed))
        state, _ = update_state(agent, ENV, state, batch)
        batches.append(batch)
    steps = jax.tree.map(lambda *arrays: np.concatenate(arrays)[8:, [2, 0]], *batches)
    time = np.stack([np.arange(8, 15)] * 2, axis=1)
    expected = {
        "observation": steps.view.observation,
        "distribution": special.softmax(steps.extras, axis=-1),
        "action": steps.action,
        "reward": steps.reward,
        "episode": time // 4,
        "round": time % 4,
    }
    assert_close(state.recorded_steps.read(), expected)
    losses = state.recorded_losses.read()
    assert losses["loss"].shape == (2, 2)
    entropy = (losses["policy_loss"] + 0.5 * losses["value_loss"] - losses["loss"]) / 0.01
    assert_allclose(entropy, np.log(2), atol=0.01)


def test_recorded_workers_rejects_index_out_of_range():
    with assert_config_error("recorded_workers names worker 99"):
        prl.train(prl.A2C(recorded_workers=99), ENV, jax.random.key(0), 1e4)

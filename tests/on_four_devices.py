"""The checks that test_sharding.py runs with JAX_NUM_CPU_DEVICES=4: on_four_devices.py DIRECTORY"""

import re
import sys

import conftest  # noqa: F401 (configures JAX as in the test process)
import jax
import numpy as np
import optax
import pytest
from helpers import probes
from helpers.toy import ENV, NOISY_AGENT, assert_same_run, pause_at, run_toy_agent

import purejaxrl as prl
from purejaxrl import sharding, training

DEVICE_COUNT = 4
KEY, CART_POLE = jax.random.key(0), prl.make("CartPole-v1")
AGENT_SETTINGS = {
    "num_envs": 8,
    "num_steps": 4,
    "torso": prl.MLP((8,)),
    "optimizer": optax.sgd,
    "normalize_observations": True,
    "learning_rate": 0.05,
}
REPLAY_SETTINGS = {"buffer_size": 200, "batch_size": 16, "learning_starts": 32}


def check_result_matches_single_device(agent):
    expected = prl.train(agent, CART_POLE, KEY, 192)
    actual = prl.train(agent, CART_POLE, KEY, 192, data_parallel=True)
    probes.assert_close((actual.state, actual.metrics), (expected.state, expected.metrics), 1e-3)
    shards = actual.state.actors.view.observation.addressable_shards
    assert [len(shard.data) for shard in shards] == [2] * DEVICE_COUNT


def check_work_is_divided():
    """Each device multiplies a quarter of the rows of each batch, and gradients are all-reduced."""
    rows_per_device = 7  # no other dimension of a matrix has this size
    row_count = rows_per_device * DEVICE_COUNT
    agent = prl.PPO(num_envs=row_count, num_steps=4, num_minibatches=4, torso=prl.MLP((32, 32)))
    agent = agent.validate(CART_POLE)
    state = jax.eval_shape(agent.init, CART_POLE, KEY)
    run_iteration = jax.jit(sharding.wrap_data_parallel(training.run_iteration, jax.devices()))
    hlo = run_iteration.lower(agent, CART_POLE, state).compile().as_text()
    dot_shapes = re.findall(r"= f32\[(\d+),(\d+)\]\S* dot\(", hlo)
    dimensions = {int(size) for shape in dot_shapes for size in shape}
    assert row_count not in dimensions
    assert rows_per_device in dimensions
    assert "all-reduce" in hlo


def check_indivisible_num_envs_is_rejected():
    with pytest.raises(prl.ConfigError, match="multiple of 4, got 2"):
        prl.train(NOISY_AGENT, ENV, KEY, 80, data_parallel=True)


def check_resume(directory):
    """A data-parallel run resumes exactly, and can be extended on another number of devices."""

    def run_agent(env_steps=160, data_parallel=True, **options):
        options |= {"seeds": 2, "episode_log": 8, "data_parallel": data_parallel}
        return run_toy_agent(NOISY_AGENT.replace(num_envs=4), env_steps, **options)

    uninterrupted = run_agent()
    run_agent(directory=directory, callback=pause_at(48))
    assert_same_run(run_agent(directory=directory), uninterrupted)
    extended = run_agent(320, directory=directory, extend=True, devices=jax.devices()[:2])
    np.testing.assert_array_less(uninterrupted.scores, extended.scores)
    np.testing.assert_allclose(run_agent(data_parallel=False).scores, uninterrupted.scores, 1e-6)


if __name__ == "__main__":
    check_result_matches_single_device(
        prl.PPO(**AGENT_SETTINGS, num_epochs=2, normalize_rewards=True)
    )
    check_result_matches_single_device(
        prl.DQN(**AGENT_SETTINGS, **REPLAY_SETTINGS, prioritized=True)
    )
    check_work_is_divided()
    check_indivisible_num_envs_is_rejected()
    check_resume(sys.argv[1])

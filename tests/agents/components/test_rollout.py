import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import probes
from numpy.testing import assert_allclose
from scipy import stats

import purejaxrl as prl
from purejaxrl.agents.components.rollout import compute_next_values

KEY = jax.random.key(0)


@jax.jit
def collect_rollout(actors, env):
    def act(views, key):
        return jnp.ones(2, jnp.int32), None

    return actors.play(env, act, KEY, 4)


@pytest.mark.parametrize(
    ("length", "expected"),
    [
        # For each rollout: one environment's summed returns, summed lengths and finished episodes.
        (1, [(40, 4, 4), (40, 4, 4), (40, 4, 4)]),
        (3, [(12, 3, 1), (12, 3, 1), (24, 6, 2)]),
        (99, [(0, 0, 0), (0, 0, 0), (18, 9, 1)]),
    ],
)
def test_episode_metrics_count_complete_episodes_across_rollouts(length, expected):
    env = prl.make(probes.PROBE, first=10, later=1, length=length, max_steps_in_episode=9)
    actors = prl.Actors.start(env, KEY, 2)
    for counts in expected:
        actors, _, metrics = collect_rollout(actors, env)
        returns, lengths = metrics["episode_return"], metrics["episode_length"]
        assert_allclose([returns.total, lengths.total, returns.count], 2 * np.array(counts))


@jax.jit
def compute_doubled_next_values(batch, value):
    return compute_next_values(lambda view: 2 * view.observation, batch, value)


@pytest.mark.parametrize("truncation_probability", [0, 0.3, 1])
def test_next_values_equal_values_of_final_views(truncation_probability):
    random = np.random.default_rng(0)
    observations = np.float32(random.normal(size=(8, 5)))
    truncated = random.random((7, 5)) < truncation_probability
    final_observations = np.where(truncated, 100 + observations[1:], observations[1:])
    batch = prl.Trajectory(None, None, None, None, truncated, prl.View(final_observations))
    assert_allclose(
        compute_doubled_next_values(batch, 2 * observations[:-1]), 2 * final_observations
    )


@pytest.fixture(scope="module")
def box_iteration():
    """A batch, and the metrics of an iteration with a learning rate of 0."""
    env = prl.make(probes.BOX_CHOICE, skill=100)
    settings = {"normalize_observations": True, "normalize_rewards": True, "torso": prl.MLP(())}
    agent = prl.PPO(num_envs=64, num_steps=16, learning_rate=0, **settings)

    def run_iteration():
        state, batch, episode_metrics = agent.collect(env, agent.init(env, KEY), KEY)
        return batch, episode_metrics | agent.update(env, state, batch, KEY)[1]

    return jax.device_get(jax.jit(run_iteration)())


def test_rollout_stores_unclipped_action_and_steps_with_clipped_action(box_iteration):
    batch, _ = box_iteration
    assert np.abs(batch.action).max() > 2
    clipped_action = np.clip(batch.action, -1, 1)
    best_action = np.stack([batch.view.observation[..., 0] - 0.5, np.full((16, 64), 0.5)], axis=-1)
    assert_allclose(
        batch.reward, 100 * (1 - np.square(clipped_action - best_action).sum(-1)), atol=1e-3
    )


def test_action_noise_is_independent_across_steps_envs_and_dimensions(box_iteration):
    batch, _ = box_iteration
    noise = batch.action - batch.extras[..., :2]
    assert stats.kstest(noise.ravel(), "norm").pvalue > 1e-3
    for axis in range(3):
        assert abs(np.mean(noise * np.roll(noise, 1, axis))) < 0.1


def test_probability_ratio_is_one_for_unchanged_params(box_iteration):
    _, metrics = box_iteration
    assert_allclose(
        [metrics[name] for name in ("kl", "clip_fraction", "policy_loss")], 0, atol=1e-6
    )


def test_returns_are_logged_in_raw_units(box_iteration):
    batch, metrics = box_iteration
    assert_allclose(metrics["episode_return"].total, batch.reward.sum(), rtol=1e-4)

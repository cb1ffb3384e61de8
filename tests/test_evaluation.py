import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import probes
from helpers.probes import assert_close, assert_config_error
from jax.sharding import Mesh, PartitionSpec
from numpy.testing import assert_allclose, assert_array_equal

import purejaxrl as prl
from purejaxrl.policies.uniform_random import RandomPolicy

KEY = jax.random.key(0)
ENV = prl.make(probes.PROBE, first=10, later=1, length=5, max_steps_in_episode=20)


class ConstantPolicy(prl.Policy):
    """Takes action 1 if it is greedy, and samples uniformly otherwise."""

    def act(self, observation, *, memory=None, key=None, legal_actions=None):
        return jnp.int32(1) if key is None else jax.random.randint(key, (), 0, 2), memory


POLICY = ConstantPolicy(ENV.observation_space, ENV.action_space)


@pytest.mark.parametrize(("length", "expected"), [(1, 10), (5, 14), (99, 29)])
def test_evaluate_sums_rewards_of_one_complete_episode(length, expected):
    assert_array_equal(prl.evaluate(POLICY, prl.make(ENV, length=length), KEY, 3), [expected] * 3)


def test_evaluate_is_not_biased_towards_short_episodes():
    class VariableLengthProbe(probes.Probe):
        def step_env(self, key, state, action, params):
            return super().step_env(key, state, action, params.replace(length=1 + 8 * state.cue))

    env = prl.make(VariableLengthProbe(), ENV.params)
    returns = np.asarray(prl.evaluate(POLICY, env, KEY, 1000))
    assert set(returns) == {10, 18}
    assert_allclose(returns.mean(), 14, atol=0.4)


def test_evaluate_returns_nan_for_episode_that_exceeds_time_limit():
    class EndlessProbe(probes.Probe):
        # This method marks a gymnax 1.x environment, whose step counter `make` relies on.
        def is_terminated(self, state, params):
            return False

        def advance_state(self, state):
            return state.replace(time=0)

    assert np.isnan(prl.evaluate(POLICY, prl.make(EndlessProbe()), KEY, 3)).all()


def test_evaluate_samples_actions_only_if_requested():
    env = prl.make(ENV, first=0, later=0, skill=1, length=99)
    greedy_returns = prl.evaluate(POLICY, env, KEY)
    # A greedy episode's return depends only on the sign that it observes.
    assert set(np.asarray(greedy_returns)) == {0, 20}
    assert len(np.unique(prl.evaluate(POLICY, env, KEY, sample=True))) > 2
    assert_array_equal(prl.evaluate(POLICY, env, KEY, sample=False), greedy_returns)


def test_evaluate_supports_vmap_and_shard_map():
    def compute_returns(key):
        return prl.evaluate(POLICY, prl.make(ENV, cued=1), key, 3)

    spec, keys = PartitionSpec("seed"), jax.random.split(KEY, 4)
    mesh = Mesh(jax.devices()[:2], "seed")
    sharded = jax.shard_map(jax.vmap(compute_returns), mesh=mesh, in_specs=spec, out_specs=spec)
    assert_close(sharded(keys), np.stack([compute_returns(key) for key in keys]))


@pytest.mark.parametrize("function", [prl.evaluate, prl.rollout])
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"env": probes.BOX_CHOICE}, "policy maps .*Discrete.* needs .*Box"),
        ({"policy": prl.TrainResult(None, POLICY, {}, 0)}, "policy must be a result's policy"),
        ({"episodes": 0}, "episodes must be an integer >= 1, got 0"),
        ({"sample": 1}, "sample must be True or False, got 1"),
    ],
)
def test_evaluate_and_rollout_reject_invalid_argument(function, arguments, message):
    with assert_config_error(message):
        function(**{"policy": POLICY, "env": ENV, "key": KEY} | arguments)


def test_rollout_records_episodes_that_evaluate_scores():
    env = prl.make("CartPole-v1", max_steps_in_episode=20)
    policy = RandomPolicy(env.observation_space, env.action_space)
    episodes = jax.device_get(prl.rollout(policy, env, KEY, 16, sample=True))
    assert_array_equal(episodes.returns, prl.evaluate(policy, env, KEY, 16, sample=True))
    assert episodes.observation.shape == (20, 16, 4)
    assert 0 < episodes.truncated.sum() < 16

    is_last_step = np.arange(1, 21)[:, None] == episodes.lengths[None]
    assert_array_equal(episodes.terminated | episodes.truncated, is_last_step)
    has_next_step = episodes.valid[1:]
    assert_array_equal(
        episodes.next_observation[:-1][has_next_step], episodes.observation[1:][has_next_step]
    )
    final_pole_angles = episodes.next_observation[episodes.terminated][:, 2]
    assert (np.abs(final_pole_angles) > 0.2).all()

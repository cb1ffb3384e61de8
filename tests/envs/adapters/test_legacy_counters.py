"""What `make` infers from the counters of gymnax 0.x code: its step count, horizon and resets."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import struct
from gymnax.environments import environment, spaces
from gymnax.wrappers import purerl
from helpers.probes import collect_steps
from numpy.testing import assert_array_equal

import purejaxrl as prl
from purejaxrl.keys import make_key


@struct.dataclass
class State:
    time: jax.Array
    count: jax.Array


@struct.dataclass
class Params(environment.EnvParams):
    horizon: int = 5
    gain: float = 1.0


class TimeFieldEnv(environment.Environment):
    """Observes `count`, which is its step count. Functions define `time` and `done`."""

    default_params = Params()

    def __init__(
        self, init_time=lambda key: 0, advance_time=lambda state: state.time + 1, is_done=None
    ):
        self.init_time, self.advance_time = init_time, advance_time
        self.is_done = is_done or (lambda state, action, params: state.count >= params.horizon)

    def reset_env(self, key, params):
        return jnp.zeros(1), State(jnp.asarray(self.init_time(key)), jnp.int32(0))

    def step_env(self, key, state, action, params):
        state = State(self.advance_time(state), state.count + 1)
        done = self.is_done(state, action, params)
        return jnp.float32(state.count)[None], state, params.gain, done, {}

    def action_space(self, params):
        return spaces.Discrete(2)

    def observation_space(self, params):
        return spaces.Box(0, 99, (1,))


def assert_observes_step_count(env, length):
    """Returns the steps of two episodes, after checking that each observes 0 to `length - 1`."""
    steps = collect_steps(env, 2 * length)
    assert_array_equal(steps.view.observation[:, 0], np.arange(1, 2 * length + 1) % length)
    return steps


def test_time_with_random_start_does_not_truncate():
    simulator = TimeFieldEnv(init_time=lambda key: jax.random.randint(key, (), 100, 500_000))
    assert (
        assert_observes_step_count(prl.make(simulator, max_steps_in_episode=50), 5).terminated.sum()
        == 2
    )


def test_time_in_seconds_is_truncated_by_step_count():
    def is_done(state, action, params):
        return state.count >= params.max_steps_in_episode

    simulator = TimeFieldEnv(lambda key: 0.0, lambda state: state.time + 60.0, is_done)
    assert (
        assert_observes_step_count(prl.make(simulator, max_steps_in_episode=6), 6).truncated.sum()
        == 2
    )


@pytest.mark.parametrize(
    "advance_time", [lambda state: state.time + 1, lambda state: (state.time + 1) % 5]
)
def test_step_counter_keeps_state_layout(advance_time):
    env = prl.make(TimeFieldEnv(advance_time=advance_time), max_steps_in_episode=50)
    assert type(jax.eval_shape(env.reset, make_key(0))[0]) is State


@pytest.mark.parametrize(
    ("simulator_options", "has_expired", "expected"),
    [
        ({}, lambda state, params: state.time // 1000 == 4 * params.horizon, 100_000),
        (
            {"init_time": lambda key: 2000.0, "advance_time": lambda state: state.time - 0.01},
            lambda state, params: jax.lax.cond(True, lambda time: time <= 0, jnp.isnan, state.time),
            1_000_000,
        ),
        ({}, lambda state, params: jnp.sin(state.time) + params.gain > 50_000, 10_000),
    ],
    ids=["equality after a division", "countdown in a branch", "not a counter"],
)
def test_chosen_limit_exceeds_horizon_beyond_random_episodes(
    simulator_options, has_expired, expected
):
    def is_done(state, action, params):
        return has_expired(state, params) | (action == 1)

    assert prl.make(TimeFieldEnv(**simulator_options, is_done=is_done)).time_limit == expected


class DeliveryEnv:
    """Never resets. Action 1 takes a parcel, and action 0 delivers it, which ends the episode."""

    default_params = Params(max_steps_in_episode=50)
    action_space, observation_space = TimeFieldEnv.action_space, TimeFieldEnv.observation_space

    def __init__(self, selects_on_done):
        self.selects_on_done = selects_on_done

    def reset(self, key, params):
        return jnp.zeros(2), (jnp.bool(False), jnp.int32(0))

    def step(self, key, state, action, params):
        done = state[0] & (action == 0)
        has_parcel = jnp.where(done, False, action == 1) if self.selects_on_done else action == 1
        state = has_parcel, state[1] + 1
        return jnp.array(state, float), state, 1.0, done, {}


@pytest.mark.parametrize("selects_on_done", [False, True])
def test_one_restored_field_is_not_a_reset(selects_on_done):
    env, key = prl.make(DeliveryEnv(selects_on_done)), make_key(0)

    def step(state, action):
        return env.step(key, state, action)

    _, steps = jax.lax.scan(step, env.reset(key)[0], jnp.array([1, 0, 1, 0]))
    assert_array_equal(steps.terminated, [False, True, False, True])
    assert_array_equal(steps.view.observation[:, 1], [1, 0, 1, 0])


def test_partly_restored_state_with_internal_limit_raises():
    class PeriodicEnv(DeliveryEnv):
        def reset(self, key, params):
            return jnp.zeros(2), (jnp.int32(0), jnp.int32(0))

        def step(self, key, state, action, params):
            phase, time = state = (state[0] + 1) % 5, state[1] + 1
            done = (phase == 0) | (time >= params.max_steps_in_episode)
            return jnp.array(state, float), state, 1.0, done, {}

    with pytest.raises(prl.ConfigError, match="restores only a part of the state"):
        prl.make(PeriodicEnv(False))


def test_wrapper_state_persists_across_inner_reset():
    class AutoResetDeliveryEnv(DeliveryEnv):
        def step(self, key, state, action, params):
            *results, reward, _, info = super().step(key, state, action, params)
            done = action == 0
            return *optax.tree.where(done, self.reset(key, params), (*results,)), reward, done, info

    class RewardSumWrapper(purerl.GymnaxWrapper):
        def reset(self, key, params):
            observation, state = self._env.reset(key, params)
            return observation, (state, 0.0)

        def step(self, key, state, action, params):
            observation, inner, reward, done, info = self._env.step(key, state[0], action, params)
            return observation, (inner, state[1] + reward), state[1], done, info

    assert_array_equal(
        collect_steps(prl.make(RewardSumWrapper(AutoResetDeliveryEnv(False))), 3).reward, [0, 1, 2]
    )


def test_key_in_state_works_under_rbg():
    class KeyStateEnv(TimeFieldEnv):
        def reset_env(self, key, params):
            observation, state = super().reset_env(key, params)
            return observation, state.replace(count=key)

        def step_env(self, key, state, action, params):
            return jnp.zeros(1), state.replace(time=state.time + 1), 1.0, False, {}

    with jax.default_prng_impl("rbg"):
        env = prl.make(KeyStateEnv(), max_steps_in_episode=2)
        for key in (make_key(0), jax.random.key(0)):
            state, _ = jax.eval_shape(env.reset, key)
            assert jax.eval_shape(env.step, key, state, 0)[0].count.dtype == key.dtype

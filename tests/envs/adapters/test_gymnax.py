import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct
from gymnax.wrappers import purerl
from helpers import probes
from numpy.testing import assert_array_equal

import purejaxrl as prl

KEY = jax.random.key(0)


@jax.jit(static_argnames="step_count")
def run_zero_actions(env, step_count):
    state, view = env.reset(KEY)

    def step(state, key):
        return env.step(key, state, env.action_space.zero())

    return view, jax.lax.scan(step, state, jax.random.split(KEY, step_count))[1]


def collect_rollout(env, step_count=4):
    """Returns the initial view and the stacked time steps of the zero action, as NumPy arrays."""
    return jax.device_get(run_zero_actions(env, step_count))


@struct.dataclass
class NestedState:
    inner: object


class NestingWrapper(purerl.GymnaxWrapper):
    """Stores the inner state in a field that is not named `env_state`."""

    def reset(self, key, params):
        observation, state = self._env.reset(key, params)
        return observation, NestedState(state)

    def step(self, key, state, action, params):
        observation, state, *rest = self._env.step(key, state.inner, action, params)
        return observation, NestedState(state), *rest


class MaskingWrapper(purerl.LogWrapper):
    """Adds a mask that depends on the wrapper's state."""

    def legal_actions(self, state, params):
        return jnp.arange(2) == state.episode_lengths % 2


WRAPPERS = {
    "unwrapped": lambda env: env,
    "log": purerl.LogWrapper,
    "custom": NestingWrapper,
    "stacked": lambda env: purerl.LogWrapper(purerl.StickyActionWrapper(NestingWrapper(env), 0.5)),
}


@pytest.mark.parametrize(
    ("length", "limit_is_terminal", "terminated", "truncated"),
    [
        (1, False, [1, 1, 1, 1], [0, 0, 0, 0]),
        (2, False, [0, 1, 0, 1], [0, 0, 0, 0]),
        (3, False, [0, 0, 0, 0], [0, 1, 0, 1]),
        (3, True, [0, 1, 0, 1], [0, 0, 0, 0]),
    ],
)
def test_step_sets_at_most_one_end_flag(length, limit_is_terminal, terminated, truncated):
    env = prl.make(probes.PROBE, length=length, truncation_is_terminal=limit_is_terminal)
    _, time_steps = collect_rollout(env)
    assert_array_equal([time_steps.terminated, time_steps.truncated], [terminated, truncated])


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_final_view_precedes_reset(wrap):
    initial_view, time_steps = collect_rollout(
        prl.make(wrap(probes.MASKED_PROBE), length=99), step_count=12
    )
    assert initial_view.observation["grid"].dtype == np.uint8
    cues = np.append(initial_view.observation["cue"], time_steps.view.observation["cue"])
    assert_array_equal(time_steps.final_view.observation["cue"], (cues[:-1] + 1) % 3)
    assert (time_steps.final_view.observation["cue"] != cues[1:]).any()
    for view in (time_steps.view, time_steps.final_view):
        assert_array_equal(view.legal_actions, np.arange(3) != view.observation["cue"][:, None])


def test_wrapper_mask_receives_wrapper_state():
    env = prl.make(purerl.FlattenObservationWrapper(MaskingWrapper(probes.PROBE)), length=99)
    _, time_steps = collect_rollout(prl.make(env, max_steps_in_episode=3))
    assert_array_equal(time_steps.view.legal_actions.argmax(axis=1), [1, 0, 0, 1])
    assert_array_equal(time_steps.final_view.legal_actions.argmax(axis=1), [1, 0, 1, 1])


def test_final_mask_supports_static_time_limit():
    @struct.dataclass
    class Params(probes.ProbeParams):
        max_steps_in_episode: int = struct.field(pytree_node=False, default=2)

    _, time_steps = collect_rollout(prl.make(probes.MASKED_PROBE, Params(length=99)))
    final = time_steps.final_view
    assert_array_equal(final.legal_actions.argmin(axis=1), final.observation["cue"])


def test_state_may_contain_prng_key():
    class KeyStateWrapper(NestingWrapper):
        def reset(self, key, params):
            observation, state = super().reset(key, params)
            return observation, (state, key)

        def step(self, key, state, action, params):
            observation, inner, *rest = super().step(key, state[0], action, params)
            return observation, (inner, key), *rest

    _, time_steps = collect_rollout(prl.make(KeyStateWrapper(probes.PROBE), first=2))
    assert_array_equal(time_steps.reward, [2, 2, 2, 2])


def test_log_info_entries_are_float32():
    _, time_steps = collect_rollout(prl.make(probes.TIME_LIMIT, log_info="time"))
    assert time_steps.info.keys() == {"time"}
    assert_array_equal(time_steps.info["time"], np.float32([1, 2, 1, 2]), strict=True)


def test_minatar_boolean_observation_matches_gymnax():
    simulator, params = gymnax.make("Breakout-MinAtar")
    expected = np.asarray(simulator.reset(KEY, params)[0])
    env = prl.make(purerl.FlattenObservationWrapper(simulator))
    _, view = jax.jit(type(env).reset)(env, KEY)
    assert view.observation.dtype == bool
    assert_array_equal(view.observation, expected.ravel())


def test_minatar_observation_stays_float_under_custom_wrapper():
    env = prl.make(NestingWrapper(gymnax.make("Breakout-MinAtar")[0]))
    assert env.observation_space.leaves[0].dtype == np.float32

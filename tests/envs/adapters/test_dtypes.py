import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from gymnax.environments import environment, spaces
from helpers.probes import collect_steps
from numpy.testing import assert_allclose

import purejaxrl as prl
from purejaxrl.dtypes import promote_shapes
from purejaxrl.envs.adapters.auto_reset import AutoResetAdapter


class ShiftRegister:
    """Starts from integers. A float enters `c`, and takes two more steps to reach `a`."""

    default_params = environment.EnvParams(max_steps_in_episode=5)

    def reset_env(self, key, params):
        return {"a": jnp.array([0])}, {"a": 0, "b": 0, "c": 0}

    def step_env(self, key, state, action, params):
        state = {"a": state["b"], "b": state["c"], "c": state["c"] + 0.25}
        return {"a": jnp.array([state["a"]])}, state, 0.0, False, {}

    def action_space(self, params):
        return spaces.Discrete(2)


class GymnaxShiftRegister(ShiftRegister, environment.Environment):
    pass


class FiveValueShiftRegister(ShiftRegister):
    reset = ShiftRegister.reset_env

    def step(self, key, state, action, params):
        observation, state, reward, done, info = self.step_env(key, state, action, params)
        selected = optax.tree.where(done, self.reset(key, params), (observation, state))
        return *selected, reward, done, info


class AutoResetShiftRegister(ShiftRegister, AutoResetAdapter):
    reset_task, step_task = ShiftRegister.reset_env, ShiftRegister.step_env


class FloatResetEnv(AutoResetShiftRegister):
    def reset_task(self, key, params):
        return jnp.array([0.5]), jnp.float32(0.5)

    def step_task(self, key, state, action, params):
        return jnp.int32(4 * state)[None], jnp.int32(4 * state), 0.0, False, {}


@pytest.mark.parametrize(
    "simulator",
    [GymnaxShiftRegister(), FiveValueShiftRegister(), AutoResetShiftRegister()],
    ids=type,
)
def test_make_promotes_dtypes_that_widen_after_several_steps(simulator):
    steps = collect_steps(prl.make(simulator), 10)
    assert_allclose(steps.final_view.observation["a"][:, 0], [0, 0, 0.25, 0.5, 0.75] * 2)


def test_make_keeps_float_reset_with_integer_step():
    steps = collect_steps(prl.make(FloatResetEnv(), max_steps_in_episode=2), 4)
    assert_allclose(steps.view.observation[:, 0], [2, 0.5, 2, 0.5])


@pytest.mark.parametrize(
    ("initial", "stepped", "expected"),
    [
        (0, np.uint8, np.uint8),
        (0, bool, np.int32),
        (0.5, np.int32, np.float32),
        (np.int32(0), np.float16, np.float32),
        (np.uint8(0), np.int8, np.int16),
    ],
)
def test_promote_shapes_represents_both_dtypes(initial, stepped, expected):
    shapes = jax.eval_shape(lambda *arrays: arrays, initial, np.zeros((), stepped))
    assert promote_shapes(*shapes).dtype == expected

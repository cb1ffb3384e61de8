"""The adapter for Brax and Playground, on a stub task. tests/suites tests the actual packages."""

import dataclasses
from types import SimpleNamespace

import jax
import jax.numpy as jnp
from flax import struct
from helpers.probes import assert_config_error, collect_steps
from numpy.testing import assert_array_equal

import purejaxrl as prl
from purejaxrl._jax.compilation import iterate_equations


@struct.dataclass
class State:
    obs: dict
    reward: float = 1.0
    done: float = 0.0
    metrics: dict = dataclasses.field(default_factory=dict)


class StubTask:
    action_size = 1

    def __init__(self, engine="jax"):
        self.unwrapped = self
        self._config = {"episode_length": 6, "action_repeat": 3}
        self.mjx_model = SimpleNamespace(impl=SimpleNamespace(value=engine))

    def reset(self, key):
        return State({"state": jnp.eye(2) @ jnp.zeros(2), "privileged_state": jnp.ones(3)})

    def step(self, state, action):
        return State(state.obs | {"state": jnp.eye(2) @ state.obs["state"] + 1})


STUB_TASK = StubTask()


def test_observation_omits_privileged_state_and_action_repeat_applies():
    env = prl.make(STUB_TASK)
    steps = collect_steps(env, 2)
    assert steps.view.observation.keys() == steps.final_view.observation.keys() == {"state"}
    assert_array_equal(steps.final_view.observation["state"][:, 0], [3, 6])
    assert_array_equal([steps.reward, steps.truncated], [[3, 3], [False, True]])
    assert (env.time_limit, prl.make(prl.make(env, action_repeat=1)).time_limit) == (2, 6)


def test_privileged_state_is_kept_on_request():
    _, view = prl.make(STUB_TASK, use_privileged_state=True).reset(jax.random.key(0))
    assert view.observation.keys() == {"state", "privileged_state"}


def test_playground_matrix_multiplications_use_highest_precision():
    env = prl.make(STUB_TASK)
    with jax.default_matmul_precision("bfloat16"):
        jaxpr = jax.make_jaxpr(lambda key: env.step(key, env.reset(key)[0], jnp.zeros(1)))(
            jax.random.key(0)
        )
    precisions = {
        equation.params["precision"]
        for equation in iterate_equations(jaxpr.jaxpr)
        if equation.primitive.name == "dot_general"
    }
    assert precisions == {(jax.lax.Precision.HIGHEST,) * 2}


def test_warp_engine_raises():
    with assert_config_error("Warp engine.*'impl': 'jax'"):
        prl.make(StubTask("warp"))

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import struct
from gymnax.environments import environment, spaces
from helpers.probes import collect_steps
from numpy.testing import assert_array_equal

import purejaxrl as prl

KEY = jax.random.key(0)


@struct.dataclass
class Params:
    max_steps_in_episode: int = 4
    goal: int = 99
    limit_offset: int = 0  # the error of the environment's step counter


class Discrete:
    n = 2


class LegacyEnv:
    """A counter that uses neither gymnax's base class nor its Discrete, like much 0.x code."""

    default_params = Params()

    def reset(self, key, params):
        return jnp.zeros(1), jnp.int32(0)

    def step_env(self, key, count, action, params):
        count += 1
        done = (count >= params.goal) | (count >= params.max_steps_in_episode + params.limit_offset)
        return jnp.float32(count)[None], count, 1.0, done, {"discount": 1.0}

    def step(self, key, count, action, params):
        observation, count, reward, done, info = self.step_env(key, count, action, params)
        return (
            *optax.tree.where(done, self.reset(key, params), (observation, count)),
            reward,
            done,
            info,
        )

    def action_space(self, params):
        return Discrete()

    def observation_space(self, params):
        return spaces.Box(0, 99, (1,))


class LegacySubclass(environment.Environment):
    default_params, action_space = Params(), LegacyEnv.action_space

    def reset_env(self, key, params):
        return jnp.zeros(1), environment.EnvState(jnp.int32(0))

    def step_env(self, key, state, action, params):
        observation, count, *rest = LegacyEnv().step_env(key, state.time, action, params)
        return observation, environment.EnvState(count), *rest


class IsTerminalSubclass(LegacySubclass):
    """Defines `is_terminal` and calls `discount`, as the environments of gymnax 0.x do."""

    def is_terminal(self, state, params):
        return (state.time >= params.goal) | (state.time >= params.max_steps_in_episode)

    def step_env(self, key, state, action, params):
        observation, state, reward, *_ = super().step_env(key, state, action, params)
        info = {"discount": self.discount(state, params)}
        return observation, state, reward, self.is_terminal(state, params), info


LEGACY_ENV, IS_TERMINAL_ENV = LegacyEnv(), IsTerminalSubclass()


@pytest.mark.parametrize(
    ("env", "settings", "length", "terminates"),
    [
        (LEGACY_ENV, {}, 4, False),
        (LEGACY_ENV, {"goal": 2}, 2, True),
        (LEGACY_ENV, {"goal": 4}, 4, True),
        (LEGACY_ENV, {"limit_offset": -1}, 3, False),
        (LEGACY_ENV, {"limit_offset": 50}, 4, False),
        (IS_TERMINAL_ENV, {}, 4, False),
        (IS_TERMINAL_ENV, {"goal": 4}, 4, True),
        (LegacySubclass(), {}, 4, False),
        (prl.FiveValueEnv(LegacySubclass()), {}, 4, False),
    ],
)
def test_five_value_env_distinguishes_truncation_from_termination(
    env, settings, length, terminates
):
    steps, time = collect_steps(prl.make(env, **settings), 12), np.arange(12) % length + 1
    assert_array_equal(steps.terminated, (time == length) & terminates)
    assert_array_equal(steps.truncated, (time == length) & (not terminates))
    assert_array_equal(steps.view.observation[:, 0], time % length)
    is_bootstrapped = ~steps.terminated
    assert_array_equal(steps.final_view.observation[is_bootstrapped, 0], time[is_bootstrapped])


def test_pqn_bootstraps_at_five_value_time_limit():
    agent = prl.PQN(gamma=0.5, num_envs=8, num_steps=8, torso=prl.MLP(()), learning_rate=0.03)
    policy = prl.train(agent, prl.make(LEGACY_ENV), KEY, 8000).policy
    assert policy.value(jnp.array([3.0])) == pytest.approx(2, abs=0.02)
    prl.check_env(LEGACY_ENV)

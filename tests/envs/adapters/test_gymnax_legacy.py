"""gymnax 0.x code in the variants that published environments use."""

import dataclasses

import chex
import gymnasium
import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import struct
from gymnax.environments import environment, spaces
from gymnax.environments.classic_control import CartPole
from gymnax.wrappers import purerl
from helpers.probes import assert_config_error, collect_steps
from numpy.testing import assert_allclose, assert_array_equal

import purejaxrl as prl

STEP_COUNT = 12


@struct.dataclass
class InheritingParams(environment.EnvParams):
    horizon: int = 5


@struct.dataclass
class LimitlessParams:
    horizon: int = 5


@chex.dataclass
class ChexParams:
    horizon: int = 5


class NodeParams(struct.PyTreeNode):
    horizon: int = 5


@struct.dataclass
class NoTimeState:
    count: int


class Counter(environment.Environment):
    """Observes its step count, and terminates at `horizon`."""

    default_params = InheritingParams()

    def __init__(self, state_type=environment.EnvState):
        self.state_type = state_type

    def reset_env(self, key, params):
        return self.compute_observation(0, params), self.state_type(jnp.int32(0))

    def step_env(self, key, state, action, params):
        count = jax.tree.leaves(state)[0] + 1
        observation = self.compute_observation(count, params)
        return observation, self.state_type(count), 1.0, self.compute_done(count, params), {}

    def compute_observation(self, count, params):
        return jnp.float32(count)[None]

    def compute_done(self, count, params):
        # Through a branch that takes all the parameters, though it does not read the limit.
        return jax.lax.cond(
            count > 0, lambda params: count >= params.horizon, lambda _: False, params
        )

    def action_space(self, params):
        return spaces.Discrete(2)

    def observation_space(self, params):
        return spaces.Box(0, 99, (1,))


class LimitReadingCounter(Counter):
    """Its `done`, observation and mask all depend on the time limit."""

    default_params = InheritingParams(max_steps_in_episode=4, horizon=99)

    def compute_observation(self, count, params):
        return jnp.float32(count / params.max_steps_in_episode)[None]

    def compute_done(self, count, params):
        return (count >= params.horizon) | (count > params.max_steps_in_episode - 1)

    def legal_actions(self, state, params):
        return jnp.array([True, 2 * state.time > params.max_steps_in_episode])


class NonTerminatingCounter(Counter):
    def compute_done(self, count, params):
        return False


class SameStepReset(purerl.GymnaxWrapper):
    """The `step` of gymnax 0.x, which resets when the episode ends."""

    def step(self, key, state, action, params):
        observation, state, reward, done, info = self._env.step_env(key, state, action, params)
        selected = optax.tree.where(done, self.reset(key, params), (observation, state))
        return *selected, reward, done, info


class HiddenReset(SameStepReset):
    """Resets inside a loop, which hides the reset from dataflow analysis."""

    def step(self, key, state, action, params):
        results = jax.lax.map(
            lambda key: SameStepReset.step(self, key, state, action, params), key[None]
        )
        return jax.tree.map(lambda array: array[0], results)


class NoReset(purerl.GymnaxWrapper):
    def step(self, key, state, action, params):
        return self._env.step_env(key, state, action, params)


class LateReset(purerl.GymnaxWrapper):
    """Ignores the action after `done`, and resets instead, as Navix does."""

    def step(self, key, state, action, params):
        return jax.lax.cond(
            self._env.compute_done(state.time, params),
            lambda: (*self.reset(key, params), 0.0, False, {}),
            lambda: self._env.step_env(key, state, action, params),
        )


class FiveValueWrapper(purerl.GymnaxWrapper):
    def step(self, key, state, action, params):
        observation, state, reward, done, info = self._env.step(key, state, action, params)
        return observation, state, reward, done, info


def assert_episodes(env, length, terminates, scale=1):
    # `step` does not read these static fields, and clearing them shares one program across limits.
    env = dataclasses.replace(env, time_limit=None, is_limit_chosen=False)
    steps, time = collect_steps(env, STEP_COUNT), np.arange(STEP_COUNT) % length + 1
    assert_array_equal(steps.terminated, (time == length) & terminates)
    assert_array_equal(steps.truncated, (time == length) & (not terminates))
    assert_array_equal(steps.reward, 1)
    assert_allclose(steps.view.observation[:, 0], time % length * scale)
    is_bootstrapped = ~steps.terminated
    assert_allclose(steps.final_view.observation[is_bootstrapped, 0], time[is_bootstrapped] * scale)
    return steps


COUNTER, LIMIT_READING_COUNTER = Counter(), LimitReadingCounter()
SELF_TERMINATING = {
    "inherited limit": (COUNTER, None),
    "no limit": (COUNTER, LimitlessParams()),
    "no limit, chex": (COUNTER, ChexParams()),
    "no limit, PyTreeNode": (COUNTER, NodeParams()),
    "limit of None": (COUNTER, InheritingParams(None)),
    "no time field, wrapped": (purerl.LogWrapper(Counter(NoTimeState)), None),
    "five values": (SameStepReset(COUNTER), LimitlessParams()),
    "five-value wrapper": (FiveValueWrapper(COUNTER), None),
    "hidden reset": (HiddenReset(COUNTER), InheritingParams(9)),
    "late reset": (LateReset(COUNTER), InheritingParams(9)),
    "no reset": (NoReset(COUNTER), InheritingParams(9)),
}


@pytest.mark.parametrize(("simulator", "params"), SELF_TERMINATING.values(), ids=SELF_TERMINATING)
def test_legacy_env_terminates_at_horizon_or_truncates_at_specified_limit(simulator, params):
    env = prl.make(simulator, params)
    assert_episodes(env, 5, terminates=True)
    assert_episodes(prl.make(env, max_steps_in_episode=3), 3, terminates=False)
    assert jax.tree.structure(prl.make(simulator, params)) == jax.tree.structure(env)


@pytest.mark.parametrize("wrap", [lambda env: env, SameStepReset, LateReset, FiveValueWrapper])
def test_final_observation_and_mask_use_actual_limit(wrap):
    steps = assert_episodes(prl.make(wrap(LIMIT_READING_COUNTER)), 4, terminates=False, scale=1 / 4)
    assert_array_equal(steps.final_view.legal_actions[:, 1], [False, False, True, True] * 3)


def test_final_mask_uses_actual_limit_in_gymnax_1_code():
    class Gymnax1Counter(LimitReadingCounter):
        compute_done = NonTerminatingCounter.compute_done

    steps = collect_steps(prl.make(Gymnax1Counter()), 4)
    assert_array_equal(steps.final_view.legal_actions[:, 1], [False, False, True, True])


def test_final_mask_comes_from_wrapper_around_five_value_env():
    class MaskingWrapper(purerl.LogWrapper):
        def legal_actions(self, state, params):
            return jnp.arange(2) == state.episode_lengths % 2

    env = prl.make(MaskingWrapper(prl.FiveValueEnv(SameStepReset(COUNTER))), max_steps_in_episode=3)
    assert_array_equal(collect_steps(env, 3).final_view.legal_actions.argmax(axis=1), [1, 0, 1])


def test_unrecoverable_final_observation_raises():
    with pytest.raises(prl.ConfigError, match="observation depends on max_steps_in_episode"):
        prl.make(HiddenReset(LIMIT_READING_COUNTER))


def test_early_end_that_reads_limit_is_termination():
    class EarlyTerminationCounter(Counter):
        def compute_done(self, count, params):
            return 3 * count >= params.max_steps_in_episode

    assert_episodes(prl.make(EarlyTerminationCounter(), max_steps_in_episode=9), 3, terminates=True)


def test_truncation_in_info_is_truncation():
    class TruncationReportingCounter(Counter):
        def step_env(self, key, state, action, params):
            *results, done, _ = super().step_env(key, state, action, params)
            return *results, done, {"truncated": done}

    assert_episodes(
        prl.make(TruncationReportingCounter(), max_steps_in_episode=9), 5, terminates=False
    )


def test_chosen_limit_covers_horizon():
    assert prl.make(COUNTER).time_limit == 10_000
    assert prl.make(COUNTER, horizon=10_001).time_limit == 100_000
    assert prl.make(COUNTER, horizon=10**6).time_limit == 10**7
    envs = jax.vmap(lambda horizon: prl.make(COUNTER, horizon=horizon))(jnp.array([3, 20_000]))
    assert_array_equal(envs.max_steps, [10_000, 100_000])


def test_chosen_limit_follows_new_settings():
    env = prl.make(COUNTER)
    longer = prl.make(env, horizon=20_000)
    assert longer.time_limit == 100_000
    assert prl.make(env, env.params.replace(horizon=20_000)).time_limit == 100_000
    assert prl.make(longer, horizon=5).time_limit == 10_000
    assert jax.jit(lambda env: prl.make(env, frame_stack=2).max_steps)(longer) == 100_000
    assert prl.make(prl.make(env, max_steps_in_episode=10_000), horizon=20_000).time_limit == 10_000


def test_chosen_limit_exceeds_limit_attribute():
    simulator = Counter()
    simulator.max_steps_in_episode = 4  # one less than its horizon
    assert_episodes(prl.make(simulator), 5, terminates=True)


def test_limit_of_one_is_kept_when_specified_or_relied_on():
    assert prl.make(prl.make(COUNTER, max_steps_in_episode=1), horizon=3).time_limit == 1
    assert prl.make(NonTerminatingCounter()).time_limit == 1
    assert prl.make(LIMIT_READING_COUNTER, InheritingParams()).time_limit == 1


@pytest.mark.parametrize(
    ("simulator", "horizon", "cause"),
    [
        (NonTerminatingCounter(), 5, "never end"),
        (COUNTER, 2**31 - 1, "does not end an episode in 100,000 steps"),
    ],
)
def test_undeclared_limit_without_episode_end_raises(simulator, horizon, cause):
    with pytest.raises(prl.ConfigError, match=f"declares no max_steps_in_episode.*{cause}"):
        prl.make(simulator, LimitlessParams(horizon))


def test_subclass_of_built_in_env_with_is_terminal_is_truncated():
    class LegacyCartPole(CartPole):
        def is_terminal(self, state, params):
            return state.time >= params.max_steps_in_episode

    steps = collect_steps(prl.make(LegacyCartPole(), max_steps_in_episode=2), 2)
    assert_array_equal([steps.truncated, steps.terminated], [[False, True], [False, False]])


def test_make_does_not_mutate_arguments():
    class DiscountCounter(Counter):
        def is_terminal(self, state, params):
            return state.time >= params.horizon

        def step_env(self, key, state, action, params):
            *results, _ = super().step_env(key, state, action, params)
            return *results, {"discount": self.discount(results[1], params)}

    inner = DiscountCounter()
    wrapper = purerl.LogWrapper(inner)
    env = prl.make(wrapper, max_steps_in_episode=9, log_info="discount")
    assert (vars(wrapper), vars(inner)) == ({"_env": inner}, {"state_type": environment.EnvState})
    assert_array_equal(collect_steps(env, 5).info["discount"], [1, 1, 1, 1, 0])
    second_env = prl.make(wrapper, max_steps_in_episode=9, log_info="discount")
    assert jax.tree.structure(second_env) == jax.tree.structure(env)


@pytest.mark.parametrize(
    ("create_env", "hint"),
    [
        (lambda: gymnasium.make("CartPole-v1"), "lacks the method action_space; it steps in Py"),
        (lambda: gymnax.make("CartPole-v1"), r"prl.make\(\*pair\)"),
        (lambda: Counter, r"call Counter\(\)"),
        (dataclasses.make_dataclass("Foreign", ()), "lacks the method reset; call it from"),
    ],
)
def test_make_rejects_unsupported_object_with_hint(create_env, hint):
    env = create_env()
    with assert_config_error(hint):
        prl.make(env)

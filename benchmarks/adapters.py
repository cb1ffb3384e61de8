"""Throughput of each adapter relative to its suite's native vmapped step, on the same actions.

This suite needs the `suites` extra and Craftax.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from timing import compare_throughput
from workloads import FiveValueEnv

import purejaxrl as prl

CRAFTAX = "craftax/classic-symbolic"


class BatchedEnv(NamedTuple):
    reset: Callable  # keys -> states
    step: Callable  # keys, states, actions -> states, observations, rewards


def build_rollout_job(env, action_space, env_count, step_count):
    """Returns a job that advances `env` by `step_count` random actions, from its previous state."""
    rng = np.random.default_rng(0)
    keys = jax.random.split(jax.random.key(0), (step_count + 1, env_count))
    shape = (step_count, env_count, *getattr(action_space, "shape", ()))
    is_continuous = len(shape) > 2
    actions = (
        rng.uniform(-1, 1, shape) if is_continuous else rng.integers(0, action_space.size, shape)
    )

    def step_envs(carry, scan_input):
        (states, _, _), (step_keys, step_actions) = carry, scan_input
        return env.step(step_keys, states, step_actions), None

    carry = jax.jit(env.step)(keys[0], jax.jit(env.reset)(keys[0]), actions[0])
    run_steps = jax.jit(lambda carry, *inputs: jax.lax.scan(step_envs, carry, inputs)[0])

    def run_job():
        nonlocal carry
        carry = jax.block_until_ready(run_steps(carry, keys[1:], actions))
        return env_count * step_count

    return run_job


def batch_adapter(env):
    """Returns the `BatchedEnv` of a purejaxrl environment."""

    def step_env(key, state, action):
        state, time_step = env.step(key, state, action)
        return state, (time_step.view.observation, time_step.truncated), time_step.reward

    return BatchedEnv(jax.vmap(lambda key: env.reset(key)[0]), jax.vmap(step_env))


def batch_five_value_env(native_env, params):
    """Returns the `BatchedEnv` of an environment with the five-value gymnax interface."""

    def step_env(key, state, action):
        observation, state, reward, *_ = native_env.step(key, state, action, params)
        return state, observation, reward

    return BatchedEnv(jax.vmap(lambda key: native_env.reset(key, params)[1]), jax.vmap(step_env))


def batch_mujoco_env(wrapped_task):
    """Returns the `BatchedEnv` of a task in its suite's training wrappers.

    The auto-reset of those wrappers only restores the first initial state.
    """

    def step_envs(keys, states, actions):
        states = wrapped_task.step(states, actions)
        return states, states.obs, states.reward

    return BatchedEnv(lambda keys: wrapped_task.reset(jax.random.key_data(keys)), step_envs)


def build_native_brax(env):
    from brax.envs.wrappers import training

    return batch_mujoco_env(training.wrap(env.simulator.task))


def build_native_playground(env):
    from mujoco_playground import wrapper

    return batch_mujoco_env(wrapper.wrap_for_brax_training(env.simulator.task))


def build_native_craftax(env, auto_reset):
    from craftax.craftax_env import make_craftax_env_from_name

    native_env = make_craftax_env_from_name("Craftax-Classic-Symbolic-v1", auto_reset=auto_reset)
    return batch_five_value_env(native_env, native_env.default_params)


def compare_envs(env, native_env, env_count, step_count):
    arguments = env.action_space, env_count, step_count
    jobs = {
        "ours": build_rollout_job(batch_adapter(env), *arguments),
        "native": build_rollout_job(native_env, *arguments),
    }
    return compare_throughput(jobs) | {"target": 1 / 1.05}


def measure_suite_adapter(env_name, build_native_env, env_count, step_count):
    env = prl.make(env_name)
    return compare_envs(env, build_native_env(env), env_count, step_count)


def measure_five_value_adapter(env_name, env_count, step_count):
    env = prl.make(env_name)
    legacy_env = FiveValueEnv(env.simulator)
    native_env = batch_five_value_env(legacy_env, env.params)
    return compare_envs(prl.make(legacy_env), native_env, env_count, step_count)


ROWS = {
    env_name: (measure_suite_adapter, env_name, build_native_env, 256, step_count)
    for env_name, build_native_env, step_count in [
        ("brax/hopper", build_native_brax, 20),
        ("brax/inverted_pendulum", build_native_brax, 300),
        ("playground/CartpoleSwingup", build_native_playground, 1000),
    ]
} | {
    "Craftax, beside its step with resets": (
        measure_suite_adapter,
        CRAFTAX,
        functools.partial(build_native_craftax, auto_reset=True),
        64,
        25,
    ),
    "Craftax, beside its step without any": (
        measure_suite_adapter,
        CRAFTAX,
        functools.partial(build_native_craftax, auto_reset=False),
        64,
        300,
    ),
    "five values, CartPole": (measure_five_value_adapter, "CartPole-v1", 256, 20_000),
    "five values, Breakout": (measure_five_value_adapter, "Breakout-MinAtar", 256, 2000),
}

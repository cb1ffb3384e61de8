"""Static costs of one iteration on an H100, from the XLA and Triton compilers. It needs no GPU.

The figures are counts, not timings. Autotuning is disabled, so a real GPU may select other matrix
multiplication kernels.
"""

import dataclasses
import functools

import continuous
import hlo_profile
import jax
import jax.numpy as jnp
import speed
import value_based
from cross_compilation import compile_for_h100, compile_kernels
from workloads import build_rejax_algorithm, build_single_step_config

import purejaxrl as prl
from purejaxrl import training


def profile_loop(init_state, run_iterations, seed_count):
    """Profiles one iteration of `run_iterations(state, count)`, vmapped if `seed_count > 1`."""
    key = jax.random.key(0)
    if seed_count > 1:
        init_state, run_iterations = jax.vmap(init_state), jax.vmap(run_iterations, (0, None))
        key = jax.random.split(key, seed_count)
    hlo = compile_for_h100(run_iterations, jax.eval_shape(init_state, key), jnp.int32(0))
    return dataclasses.asdict(hlo_profile.profile_iteration(hlo))


def profile_agent(agent, env, seed_count):
    def run_iterations(state, count):
        accumulator = jnp.zeros((2, len(training.get_metric_names(agent, env, state)), 2))
        return training.run_iterations(agent, env, state, count, accumulator)

    return profile_loop(functools.partial(agent.init, env), run_iterations, seed_count)


def profile_rejax(algorithm, seed_count):
    def run_iterations(state, count):
        return jax.lax.fori_loop(0, count, lambda _, state: algorithm.train_iteration(state), state)

    return profile_loop(algorithm.init_state, run_iterations, seed_count)


def measure_profiles(agent, env_name, rejax_config, seed_count):
    env = prl.make(env_name)
    variants = {"XLA": agent}
    if hasattr(agent, "kernels"):
        variants = {"Triton": agent.replace(kernels="triton"), "XLA": agent.replace(kernels="xla")}
    profiles = {
        name: profile_agent(variant.validate(env), env, seed_count)
        for name, variant in variants.items()
    }
    profiles["rejax"] = profile_rejax(build_rejax_algorithm(rejax_config, env), seed_count)
    return {"profiles": profiles}


def measure_ppo_profiles(workload, seed_count):
    agent = workload.build_agent()
    return measure_profiles(agent, workload.env_name, workload.rejax_config, seed_count)


def measure_value_based_profiles(agent, seed_count):
    rejax_config = value_based.build_rejax_config(agent)
    return measure_profiles(agent, value_based.CART_POLE, rejax_config, seed_count)


def measure_a2c_profiles(seed_count):
    return measure_profiles(
        prl.A2C(), "CartPole-v1", build_single_step_config(prl.A2C()), seed_count
    )


def measure_kernels(agent, env_name):
    return {"kernels": compile_kernels(agent, prl.make(env_name), 90)}


def measure_ppo_kernels(workload):
    return measure_kernels(workload.build_agent(), workload.env_name)


CART_POLE_4096_ENVS = dataclasses.replace(speed.CART_POLE, num_envs=4096)
ROWS = {
    "PPO, 1 seed": (measure_ppo_profiles, speed.CART_POLE, 1),
    "PPO, 1024 seeds": (measure_ppo_profiles, speed.CART_POLE, 1024),
    "PPO, 4096 environments": (measure_ppo_profiles, CART_POLE_4096_ENVS, 1),
    "PPO on Breakout, 1 seed": (measure_ppo_profiles, speed.BREAKOUT, 1),
    "A2C, 1 seed": (measure_a2c_profiles, 1),
    "PQN, 1 seed": (measure_value_based_profiles, value_based.PQN, 1),
    "DQN, 1 seed": (measure_value_based_profiles, value_based.DQN, 1),
    "DQN, 1024 seeds": (measure_value_based_profiles, value_based.DQN, 1024),
    "SAC, 1 seed": (
        measure_profiles,
        continuous.build_agent("SAC"),
        continuous.PENDULUM,
        continuous.build_rejax_config("SAC"),
        1,
    ),
    "CartPole": (measure_ppo_kernels, speed.CART_POLE),
    "CartPole, 4096 environments": (measure_ppo_kernels, CART_POLE_4096_ENVS),
    "Breakout": (measure_ppo_kernels, speed.BREAKOUT),
    "Acrobot, 96-48": (measure_ppo_kernels, speed.ACROBOT),
    "A2C on CartPole": (measure_kernels, prl.A2C(), value_based.CART_POLE),
    "PQN on CartPole": (measure_kernels, value_based.PQN, value_based.CART_POLE),
    "DQN on CartPole": (measure_kernels, value_based.DQN, value_based.CART_POLE),
    "DQN on Breakout": (measure_kernels, value_based.DQN, value_based.BREAKOUT),
}

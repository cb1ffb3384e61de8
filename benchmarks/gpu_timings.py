"""The timed rows of `gpu_check.py`: every agent relative to rejax, and candidate XLA options.

Each row builder returns its implementations by name, ours first, and extra fields for the result.
On a CPU the sizes are tiny, and the timings are not meaningful.
"""

import dataclasses
import functools
import importlib
from typing import NamedTuple

import continuous
import jax
import jax.numpy as jnp
import speed
import value_based
from workloads import (
    RejaxConfig,
    build_rejax_job,
    build_single_step_config,
    build_training_job,
    format_seed_count,
)

import purejaxrl as prl
from purejaxrl.networks.layers.convolution import convolve_natively, convolve_patches

IS_TINY = jax.default_backend() == "cpu"
SEED_COUNTS = (2,) if IS_TINY else (1, 1024)
BUFFER_SIZE = 10_000  # 1024 buffers of this size fit in GPU memory with the other rows
# The target throughput relative to the baseline, for every row but PPO's and DQN's.
TARGET_SPEEDUP = 2

_COMMAND_TYPES = "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,DYNAMIC_SLICE_FUSION,CONDITIONAL,WHILE"
_LOOP_GRAPH_OPTIONS = {"xla_gpu_enable_command_buffer": _COMMAND_TYPES}
COMPILER_OPTIONS = {
    "loop_graphs": _LOOP_GRAPH_OPTIONS,
    "default": None,
    "concurrent_graphs": _LOOP_GRAPH_OPTIONS
    | {"xla_gpu_command_buffer_scheduling_mode": "CONCURRENT"},
}


class AgentWorkload(NamedTuple):
    """An agent and its baseline. The iteration counts take rejax about half a second."""

    agent: prl.Agent
    env_name: str
    rejax_config: RejaxConfig | None
    single_seed_iterations: int
    multi_seed_iterations: int
    target_speedup: float = TARGET_SPEEDUP


def build_policy_gradient_workload(agent, *iteration_counts):
    """Returns a workload whose baseline is rejax's PPO with one gradient step for each rollout."""
    return AgentWorkload(agent, "CartPole-v1", build_single_step_config(agent), *iteration_counts)


def limit_buffer_size(agent, config):
    """Returns `agent` and the rejax `config`, both with a replay buffer of `BUFFER_SIZE`."""
    override = {"buffer_size": BUFFER_SIZE}
    return agent.replace(**override), config._replace(settings=config.settings | override)


def build_value_based_workload(agent, *iteration_counts):
    config = value_based.build_rejax_config(agent)
    if config.algorithm == "DQN":
        agent, config = limit_buffer_size(agent, config)
    return AgentWorkload(agent, "CartPole-v1", config, *iteration_counts)


def build_continuous_workload(class_name, *iteration_counts):
    agent, config = limit_buffer_size(
        continuous.build_agent(class_name), continuous.build_rejax_config(class_name)
    )
    return AgentWorkload(agent, continuous.PENDULUM, config, *iteration_counts)


_ALPHAZERO = prl.AlphaZero(
    num_envs=8, num_steps=8, simulations=8, batch_size=32, num_updates=2, opponents=None
).replace(torso=prl.ResMLP(32, 1), buffer_size=1000)
AGENT_WORKLOADS = {
    "DQN": build_value_based_workload(value_based.DQN, 2000, 400)._replace(target_speedup=5),
    "SAC": build_continuous_workload("SAC", 1500, 120),
    "PQN": build_value_based_workload(value_based.PQN, 30, 5),
    "TD3": build_continuous_workload("TD3", 1500, 120),
    "C51": build_value_based_workload(value_based.C51, 2000, 150),
    "DDPG": build_continuous_workload("DDPG", 1500, 120),
    "A2C": build_policy_gradient_workload(prl.A2C(), 300, 100),
    "A3C": build_policy_gradient_workload(prl.A3C(), 200, 30),
    "Reinforce": build_policy_gradient_workload(prl.Reinforce(), 20, 5),
    "QLearning": AgentWorkload(prl.QLearning(), "FrozenLake-misc", None, 2000, 1000),
    "AlphaZero": AgentWorkload(_ALPHAZERO, "othello-4x4", None, 10, 5),
}


def build_implementations(agent, rejax_config, *job_arguments):
    """Returns jobs for `agent`, for any rejax baseline, and for the XLA path if it has kernels."""
    has_kernels = hasattr(agent, "kernels")
    ours = agent.replace(kernels="triton") if has_kernels else agent
    implementations = {"ours": build_training_job(ours, *job_arguments)}
    if rejax_config:
        implementations["rejax"] = build_rejax_job(rejax_config, *job_arguments)
    if has_kernels:
        implementations["xla"] = build_training_job(agent.replace(kernels="xla"), *job_arguments)
    return implementations


def build_ppo_row(workload, seed_count, target_speedup=None, **sizes):
    """Returns a row that compares PPO's Triton kernels with rejax and with our XLA path."""
    workload = dataclasses.replace(workload, seed_count=seed_count, **sizes)
    if IS_TINY:
        counts = dict.fromkeys(["num_epochs", "num_minibatches", "iteration_count"], 1)
        workload = dataclasses.replace(
            workload, num_envs=2, num_steps=2, hidden_sizes=(8,), **counts
        )
    agent, arguments = workload.build_agent(), (workload.env_name, workload.env_steps, seed_count)
    implementations = build_implementations(agent, workload.rejax_config, *arguments)
    return implementations, {"target": target_speedup}


def build_agent_row(workload, seed_count):
    """Returns a row that times an agent, and its rejax baseline if it has one."""
    agent = workload.agent
    if IS_TINY:
        iteration_count = 2 + getattr(agent, "learning_starts", 0) // agent.steps_per_iteration
    elif seed_count == 1:
        iteration_count = workload.single_seed_iterations
    else:
        iteration_count = workload.multi_seed_iterations
    arguments = workload.env_name, iteration_count * agent.steps_per_iteration, seed_count
    implementations = build_implementations(agent, workload.rejax_config, *arguments)
    return implementations, {"target": workload.target_speedup} if workload.rejax_config else {}


def build_search_row(rule_name, simulation_count):
    """Returns a row that compares AlphaZero's search on Othello with mctx's, in simulations."""
    games = importlib.import_module("games")  # it imports pgx and mctx, which no other row needs
    implementations = {
        "ours": games.build_search_job(rule_name, simulation_count),
        "mctx": games.build_mctx_job(rule_name, simulation_count),
    }
    return implementations, {"target": TARGET_SPEEDUP}


def compute_max_difference(pytrees):
    """Returns the maximum absolute difference from `pytrees[0]`, relative to its largest entry."""
    reference, *others = (jax.flatten_util.ravel_pytree(pytree)[0] for pytree in pytrees)
    return float(jnp.abs(jnp.stack(others) - reference[None]).max() / jnp.abs(reference).max())


def build_variant_row(functions, step_count):
    """Returns a row for `functions`, which should all return the same arrays on every call."""

    def run_job(function):
        jax.block_until_ready(function())
        return step_count

    outputs = [function() for function in functions.values() for _ in range(2)]
    implementations = {
        name: functools.partial(run_job, function) for name, function in functions.items()
    }
    return implementations, {"max_difference": compute_max_difference(outputs)}


def build_graph_row(agent, env_name, iteration_count):
    """Returns a row that trains one seed with and without control flow inside CUDA graphs."""
    env_steps = (60 if IS_TINY else iteration_count) * agent.steps_per_iteration
    env, key = prl.make(env_name), jax.random.key(0)
    lowered = jax.jit(lambda key: prl.train(agent, env, key, env_steps).state.params).lower(key)
    functions = {
        name: functools.partial(lowered.compile(options), key)
        for name, options in COMPILER_OPTIONS.items()
    }
    return build_variant_row(functions, env_steps)


def build_convolution_row(seed_count, image_shape, kernel_shape):
    """Returns a row for a vmapped convolution's gradient, as a matmul and as XLA's grouped conv."""
    images = jax.random.normal(jax.random.key(0), (seed_count, *image_shape))
    kernel = jax.random.normal(jax.random.key(1), (seed_count, *kernel_shape)) / 10

    def build_gradient(convolve):
        gradient = jax.grad(lambda *args: jnp.tanh(convolve(*args, stride=1)).sum(), argnums=(0, 1))
        return functools.partial(jax.jit(jax.vmap(gradient)), images, kernel)

    functions = {
        "patches": build_gradient(convolve_patches),
        "native": build_gradient(convolve_natively),
    }
    return build_variant_row(functions, seed_count)


def list_rows():
    """Returns the builder of each row by label, in order of importance."""

    def bind_ppo_row(*args, iteration_count=100, **sizes):
        return functools.partial(
            build_ppo_row, speed.CART_POLE, *args, iteration_count=iteration_count, **sizes
        )

    def bind_graph_row(class_name, iteration_count):
        workload = AGENT_WORKLOADS[class_name]
        return functools.partial(
            build_graph_row, workload.agent, workload.env_name, iteration_count
        )

    rows = {
        "PPO, 1 seed": bind_ppo_row(1, 4),
        "PPO on Breakout, 1 seed": functools.partial(build_ppo_row, speed.BREAKOUT, 1, 2),
        "CUDA graphs, DQN": bind_graph_row("DQN", 2000),
        "Convolution, MinAtar, 64 seeds": functools.partial(
            build_convolution_row, 2 if IS_TINY else 64, (128, 10, 10, 4), (3, 3, 4, 16)
        ),
        "AlphaZero's search, 32 simulations": functools.partial(build_search_row, "Gumbel", 32),
    }
    if not IS_TINY:
        ppo_agent = speed.CART_POLE.build_agent()
        rows |= {
            "PPO, 1024 seeds": bind_ppo_row(1024, 4),
            "PPO, 4096 environments": bind_ppo_row(1, num_envs=4096, iteration_count=20),
            "PPO, 64 seeds": bind_ppo_row(64, iteration_count=30),
            "PPO, 2048 seeds": bind_ppo_row(2048, iteration_count=20),
            "CUDA graphs, SAC": bind_graph_row("SAC", 1000),
            "CUDA graphs, AlphaZero": bind_graph_row("AlphaZero", 10),
            **{
                f"CUDA graphs, PPO with {kernels}": functools.partial(
                    build_graph_row, ppo_agent.replace(kernels=kernels), "CartPole-v1", 30
                )
                for kernels in ("triton", "xla")
            },
            "Convolution, Othello, 16 seeds": functools.partial(
                build_convolution_row, 16, (256, 10, 10, 64), (3, 3, 64, 64)
            ),
        }
    return rows | {
        f"{class_name}, {format_seed_count(seed_count)}": functools.partial(
            build_agent_row, workload, seed_count
        )
        for class_name, workload in AGENT_WORKLOADS.items()
        for seed_count in SEED_COUNTS
    }

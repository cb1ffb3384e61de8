"""Costs of `prl.run`: overhead, recompilation, scaling and sweep throughput."""

import dataclasses
import tempfile
import time

import jax
import numpy as np
from speed import CART_POLE
from timing import call_in_subprocess, compare_throughput, measure_wall_time

import purejaxrl as prl


def measure_overhead(round_seconds=30):
    """Compares `prl.run`, with progress, evaluation and a save every 10 s, with `prl.train`."""
    agent, env, key = prl.PPO(), prl.make("CartPole-v1"), jax.random.key(0)

    def call_train(env_steps):
        return jax.block_until_ready(prl.train(agent, env, key, env_steps)).env_steps

    def call_run(env_steps):
        with tempfile.TemporaryDirectory() as directory:
            run = prl.run(agent, env, env_steps, directory=directory, checkpoint_seconds=10)
            return run.env_steps.item()

    call_run(1e6)
    call_train(1e6)
    seconds_per_million_steps, _ = measure_wall_time(lambda: call_train(1e6))
    env_steps = round(1e6 * round_seconds / seconds_per_million_steps)
    jobs = {"run": lambda: call_run(env_steps), "train": lambda: call_train(env_steps)}
    return compare_throughput(jobs, is_compiled=True)


def count_recompilations():
    """Counts the compilations of a second run with other traced values, seeds and budget."""
    env, events = prl.make("CartPole-v1"), []
    prl.run(prl.PPO(), env, 2e4, seeds=8, progress=False)
    jax.monitoring.register_event_duration_secs_listener(lambda name, *_, **__: events.append(name))
    sweep = {"learning_rate": [1e-4, 3e-4], "env.gravity": [5, 12]}
    prl.run(prl.PPO(gamma=0.9), env, 5e4, seeds=[11, 12, 13], sweep=sweep, progress=False)
    return {"compiles": sum(name.endswith("backend_compile_duration") for name in events)}


def time_run(env_steps, seed_count):
    """Returns the seconds of a PPO run, excluding compilation."""
    agent, env = prl.PPO(), prl.make("CartPole-v1")
    options = {"seeds": seed_count, "progress": False}
    prl.run(agent, env, 1024, **options)
    return measure_wall_time(lambda: prl.run(agent, env, env_steps, **options))[0]


def measure_scaling():
    """Measures time and peak memory as `env_steps` and the seed count each grow tenfold."""
    sizes = {"base": (2e5, 8), "ten_times_the_steps": (2e6, 8), "ten_times_the_runs": (2e5, 80)}
    row = {}
    for name, (env_steps, seed_count) in sizes.items():
        seconds, peak_mib = call_in_subprocess(time_run, env_steps, seed_count)
        row[name] = {"seconds": seconds, "peak_mib": peak_mib}
    return row


def measure_sweep():
    """Compares throughput with rejax on a sweep of 25 configurations with 8 seeds each."""
    workload = dataclasses.replace(CART_POLE, iteration_count=40, seed_count=8)
    sweep = {"learning_rate": np.geomspace(1e-4, 3e-3, 5), "clip_eps": np.linspace(0.1, 0.3, 5)}
    return compare_throughput(workload.build_jobs(sweep))


def measure_memory_check():
    """Measures the time to raise `ConfigError` for a run that exceeds the device's memory."""
    env, start_time = prl.make("Breakout-MinAtar"), time.perf_counter()
    try:
        prl.run(prl.PPO(num_envs=2**20, num_steps=1024), env, 2**31)
    except prl.ConfigError as error:
        return {"seconds": time.perf_counter() - start_time, "message": str(error)}
    raise AssertionError("prl.run did not raise ConfigError for num_envs=2**20, num_steps=1024")


ROWS = {
    "growth": (measure_scaling,),
    "recompiles": (count_recompilations,),
    "memory_check": (measure_memory_check,),
    "sweep": (measure_sweep,),
    "overhead": (measure_overhead,),
}

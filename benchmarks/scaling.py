"""Throughput of PPO and DQN relative to rejax, with 1 to 2048 seeds (1 to 64 on a CPU)."""

import dataclasses

import jax
import speed
import value_based
from timing import compare_throughput
from workloads import build_paired_jobs, format_seed_count

IS_CPU = jax.default_backend() == "cpu"
SEED_COUNTS = (1, 8, 64) if IS_CPU else (1, 8, 64, 512, 2048)


def measure_ppo(seed_count):
    iteration_count = max(10, 400 // seed_count) if IS_CPU else 100
    workload = dataclasses.replace(
        speed.CART_POLE, iteration_count=iteration_count, seed_count=seed_count
    )
    return compare_throughput(workload.build_jobs()) | {"target": None if IS_CPU else 2}


def measure_dqn(seed_count):
    env_steps = max(10_000, 20_000 // seed_count) if IS_CPU else 20_000
    config = value_based.build_rejax_config(value_based.DQN)
    jobs = build_paired_jobs(value_based.DQN, config, value_based.CART_POLE, env_steps, seed_count)
    return compare_throughput(jobs) | {"target": None if IS_CPU else 10}


ROWS = {
    f"{class_name}, {format_seed_count(seed_count)}": (function, seed_count)
    for seed_count in SEED_COUNTS
    for class_name, function in (("PPO", measure_ppo), ("DQN", measure_dqn))
}

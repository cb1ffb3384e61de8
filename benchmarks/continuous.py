"""Throughput of SAC and TD3 relative to rejax."""

import copy

from flop_count import count_flops_per_step
from timing import compare_throughput, measure_matmul_throughput
from workloads import RejaxConfig, build_paired_jobs, format_seed_count

import purejaxrl as prl

PENDULUM = "Pendulum-v1"
SHARED_SETTINGS = {"num_envs": 4, "buffer_size": 50_000, "batch_size": 128, "learning_rate": 3e-4}
WARMUP_STEPS = 200  # short, so that nearly every timed iteration includes an update
REJAX_NETWORKS = {
    "SAC": {"agent_kwargs": {"activation": "relu"}},
    "TD3": {"actor_kwargs": {"activation": "relu"}, "critic_kwargs": {"activation": "relu"}},
}


def build_agent(class_name):
    return getattr(prl, class_name)(**SHARED_SETTINGS, learning_starts=WARMUP_STEPS)


def build_rejax_config(class_name):
    """Returns rejax's equivalent of the agent `class_name`. TD3 substitutes for DDPG."""
    algorithm = class_name if class_name in REJAX_NETWORKS else "TD3"
    networks = copy.deepcopy(REJAX_NETWORKS[algorithm])  # rejax mutates these dictionaries
    return RejaxConfig(algorithm, SHARED_SETTINGS | {"fill_buffer": WARMUP_STEPS} | networks)


def measure_agent(class_name, env_steps, seed_count):
    agent, config = build_agent(class_name), build_rejax_config(class_name)
    row = compare_throughput(build_paired_jobs(agent, config, PENDULUM, env_steps, seed_count))
    flops = count_flops_per_step(agent, prl.make(PENDULUM))
    return row | {"roofline_per_second": measure_matmul_throughput() / flops, "target": 2}


ROWS = {
    f"{name}, {format_seed_count(seed_count)}": (measure_agent, name, env_steps, seed_count)
    for env_steps, seed_count in ((16_000, 1), (4000, 8))
    for name in REJAX_NETWORKS
}

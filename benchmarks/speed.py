"""Throughput of PPO relative to rejax, and of `prl.CNN` relative to XLA's convolution."""

import dataclasses

import convolution
import jax
from flop_count import count_flops_per_step
from timing import call_in_subprocess, compare_throughput, measure_matmul_throughput
from workloads import PPOWorkload, build_rejax_job, build_training_job

import purejaxrl as prl

CART_POLE = PPOWorkload("CartPole-v1", 4, 128, 4, 4, "tanh", iteration_count=1000)
BREAKOUT = PPOWorkload(
    "Breakout-MinAtar", 64, 128, 4, 8, "relu", iteration_count=40, target_speedup=2
)
ACROBOT = PPOWorkload(
    "Acrobot-v1", 10, 150, 3, 5, "tanh", iteration_count=200, hidden_sizes=(96, 48)
)
PRIMARY_WORKLOADS = [
    dataclasses.replace(CART_POLE, target_speedup=1.6),
    dataclasses.replace(CART_POLE, iteration_count=100, seed_count=32, target_speedup=3),
    BREAKOUT,
]
# The target for the geometric mean of these speedups is 2.
SECONDARY_WORKLOADS = [
    dataclasses.replace(
        workload, seed_count=seed_count, iteration_count=workload.iteration_count // divisor
    )
    for workload in (
        PPOWorkload("Pendulum-v1", 24, 100, 5, 6, "tanh", iteration_count=150),
        ACROBOT,
        PPOWorkload(
            "Reacher-misc", 100, 30, 4, 10, "relu", iteration_count=75, hidden_sizes=(100, 100)
        ),
        PPOWorkload("SpaceInvaders-MinAtar", 48, 60, 2, 6, "relu", iteration_count=75),
    )
    for seed_count, divisor in ((1, 1), (8, 5))
]


def train_two_iterations(workload, library):
    """Runs `workload` briefly. Only the job of `library` is built, so the peak memory is its."""
    workload = dataclasses.replace(workload, iteration_count=2)
    arguments = workload.env_name, workload.env_steps, workload.seed_count
    if library == "ours":
        build_training_job(workload.build_agent(), *arguments)()
    else:
        build_rejax_job(workload.rejax_config, *arguments)()


def measure_ppo(workload):
    row = compare_throughput(workload.build_jobs()) | {"target": workload.target_speedup}
    flops = count_flops_per_step(workload.build_agent(), prl.make(workload.env_name))
    if workload in PRIMARY_WORKLOADS and jax.default_backend() == "cpu":
        row["peak_mib"] = {
            library: call_in_subprocess(train_two_iterations, workload, library)[1]
            for library in ("ours", "rejax")
        }
    return row | {"roofline_per_second": measure_matmul_throughput() / flops}


def measure_convolution():
    roofline = measure_matmul_throughput() / convolution.FLOPS_PER_STEP
    row = compare_throughput(convolution.build_implementations())
    return row | {"roofline_per_second": roofline, "target": 8}


ROWS = {
    str(workload): (measure_ppo, workload) for workload in PRIMARY_WORKLOADS + SECONDARY_WORKLOADS
} | {"convolution": (measure_convolution,)}

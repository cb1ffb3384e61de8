"""Throughput of PPO relative to rejax on every MinAtar game and classic control task of gymnax."""

import dataclasses

from speed import measure_ppo
from workloads import PPOWorkload

# One shape for each environment. They were fixed before profiling, and no other suite has them.
_SINGLE_SEED_WORKLOADS = [
    PPOWorkload("CartPole-v1", 8, 96, 4, 4, "tanh", iteration_count=240),
    PPOWorkload("Acrobot-v1", 16, 128, 4, 8, "tanh", iteration_count=90),
    PPOWorkload("MountainCar-v0", 32, 48, 4, 4, "tanh", iteration_count=120),
    PPOWorkload("MountainCarContinuous-v0", 12, 200, 6, 8, "tanh", iteration_count=60),
    PPOWorkload("Pendulum-v1", 32, 64, 8, 4, "relu", iteration_count=60),
    PPOWorkload("Asterix-MinAtar", 64, 64, 3, 8, "relu", iteration_count=15),
    PPOWorkload("Breakout-MinAtar", 32, 128, 4, 4, "relu", iteration_count=18),
    PPOWorkload("Freeway-MinAtar", 40, 80, 4, 5, "relu", iteration_count=15),
    PPOWorkload("Seaquest-MinAtar", 32, 64, 2, 4, "relu", iteration_count=15),
    PPOWorkload(
        "SpaceInvaders-MinAtar", 64, 32, 3, 4, "relu", iteration_count=18, hidden_sizes=(128, 128)
    ),
]
# The target for the geometric mean of these speedups is 1.6, and the goal is 2.
WORKLOADS = [
    dataclasses.replace(
        workload, seed_count=seed_count, iteration_count=workload.iteration_count // divisor
    )
    for workload in _SINGLE_SEED_WORKLOADS
    for seed_count, divisor in ((1, 1), (6, 3))
]

ROWS = {str(workload): (measure_ppo, workload) for workload in WORKLOADS}

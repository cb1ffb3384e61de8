"""Prints, as JSON, the resource usage of every kernel for each compute capability in `argv`.

It runs as a separate process, since Triton cannot compile once its interpreter is enabled.
"""

import json
import sys

from cross_compilation import compile_kernels

import purejaxrl as prl

WORKLOADS = {
    "CartPole-v1": prl.PPO(num_envs=4, num_steps=128, value_clip_eps=0.2),
    "Pendulum-v1": prl.PPO(num_envs=100, shared_torso=True, normalize_observations=True),
    "Breakout-MinAtar": prl.PPO(shared_torso=True, torso=prl.MLP((64,), "relu")),
    "MountainCar-v0": prl.DQN(torso=prl.MLP((64,), "relu", layer_norm=True), prioritized=True),
}

# JAX caches the trace of each workload, so the compute capabilities share it.
envs = {env_name: prl.make(env_name) for env_name in WORKLOADS}
resources = {
    compute_capability: {
        env_name: compile_kernels(agent, envs[env_name], int(compute_capability))
        for env_name, agent in WORKLOADS.items()
    }
    for compute_capability in sys.argv[1:]
}
print(json.dumps(resources))

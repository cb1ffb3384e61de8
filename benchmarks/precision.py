"""Training throughput and final scores with bfloat16, relative to float32.

On a CPU without bfloat16 instructions, both dtypes give the same program.
"""

from timing import compare_throughput
from workloads import build_training_job

import purejaxrl as prl

ROLLOUT_SETTINGS = {"num_envs": 64, "num_steps": 64}
# By label: the agent, the environment name and the number of environment steps to time.
WORKLOADS = {
    "PPO, 64-64, minibatch 256": (prl.PPO(), "Acrobot-v1", 150_000),
    "PPO, 256-256, minibatch 1024": (
        prl.PPO(**ROLLOUT_SETTINGS, torso=prl.MLP((256, 256))),
        "Acrobot-v1",
        20_480,
    ),
    "PPO, 640-640, minibatch 1024": (
        prl.PPO(**ROLLOUT_SETTINGS, torso=prl.MLP((640, 640))),
        "Acrobot-v1",
        4096,
    ),
    "SAC, 256-256, batch 256": (
        prl.SAC(torso=prl.MLP((256, 256), "relu"), batch_size=256, learning_starts=0),
        "Pendulum-v1",
        400,
    ),
    "PQN, CNN, minibatch 128": (prl.PQN(torso=prl.CNN()), "Breakout-MinAtar", 10_240),
}
PRESETS = [("ppo", "Pendulum-v1"), ("dqn", "CartPole-v1"), ("sac", "Pendulum-v1")]


def build_dtype_variants(agent):
    """Returns `agent` with a bfloat16 torso and with a float32 torso, by dtype name."""
    return {
        dtype: agent.replace(torso=agent.torso.clone(dtype=dtype))
        for dtype in ("bfloat16", "float32")
    }


def measure_throughput(agent, env_name, env_steps):
    jobs = {
        dtype: build_training_job(variant, env_name, env_steps)
        for dtype, variant in build_dtype_variants(agent).items()
    }
    return compare_throughput(jobs)


def measure_scores(agent_name, env_name):
    agent, env, env_steps = prl.preset(agent_name, env_name)
    row = {}
    for dtype, variant in build_dtype_variants(agent).items():
        run = prl.run(variant, env, env_steps, seeds=8, eval_episodes=1024, progress=False)
        row[dtype] = run.summary()[["score", "low", "high"]].iloc[0].to_dict()
    return row


ROWS = {label: (measure_throughput, *workload) for label, workload in WORKLOADS.items()}
ROWS |= {f"{agent} on {env}": (measure_scores, agent, env) for agent, env in PRESETS}

"""Small jobs of every agent family. As a script, it saves them half finished in an archive.

Run it with the release whose format is to be recorded:
`python saved_jobs.py format-N.tar.xz [JOB ...]`. The default is every job.

The archives hold digests of the bytecode of the `User*` classes, so those cannot be edited.
"""

import dataclasses
import sys
import tarfile
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

import purejaxrl as prl

ITERATION_COUNT = 8
SEED_COUNT = 2
SMALL = {"num_envs": 2, "num_steps": 4, "torso": prl.MLP((4,))}
REPLAY = SMALL | {"buffer_size": 24, "learning_starts": 8, "batch_size": 4}
CARTPOLE = "CartPole-v1", {"max_steps_in_episode": 5}
PENDULUM = "Pendulum-v1", {"max_steps_in_episode": 5}
ALPHAZERO = {"num_envs": 4, "num_steps": 4, "simulations": 2, "batch_size": 8, "num_updates": 1}
ALPHAZERO |= {"torso": prl.MLP((4,)), "buffer_size": 128, "opponents": ("random",)}
ALPHAZERO |= {"gating": True, "gate_period": 2, "gate_games": 2, "rating_games": 2}

# In format 1 these were methods of base classes, and `init` called `super()`.
TD3_INIT, TD3_UPDATE, TD3_POLICY = prl.TD3.init, prl.TD3.update, prl.TD3.policy


class UserPPO(prl.PPO):
    """An agent whose code is part of the saved settings."""

    def policy(self, env, state):
        return prl.PPO.policy(self, env, state)


class UserState(prl.AgentState):
    """Holds a library state, and fields with names that the library's states have replaced."""

    learner: prl.AgentState
    since_sync: jax.Array
    window: dict[str, jax.Array]


class UserAgent(prl.Agent):
    """Its code digest covers a library agent, inherited library methods and a plain int field."""

    learner: prl.TD3 = prl.TD3(**REPLAY)
    increment: int = 2

    @property
    def steps_per_iteration(self):
        return self.learner.steps_per_iteration

    def init(self, env, key):
        learner = TD3_INIT(self.learner, env, key)
        window = {"head": jnp.int32(1), "write_index": jnp.int32(5)}
        return UserState(key=key, learner=learner, since_sync=jnp.int32(0), window=window)

    def collect(self, env, state, key):
        learner = state.learner.replace(iteration=state.iteration, horizon=state.horizon)
        learner, batch, metrics = self.learner.collect(env, learner, key)
        return state.replace(learner=learner), batch, metrics

    def update(self, env, state, batch, key):
        learner, metrics = TD3_UPDATE(self.learner, env, state.learner, batch, key)
        total = state.since_sync + self.increment * state.window["head"]
        total += state.window["write_index"]
        return state.replace(learner=learner, since_sync=total), metrics | {"total": total}

    def policy(self, env, state):
        return TD3_POLICY(self.learner, env, state.learner)


class UserTaskState(struct.PyTreeNode):
    obs: dict[str, jax.Array]
    reward: jax.Array
    done: jax.Array
    metrics: dict[str, jax.Array]


@dataclasses.dataclass(frozen=True)
class UserTask:
    """Has Brax's interface, so the saved settings name the library's adapter class.

    The keys of its observation are names that the replay buffer has replaced.
    """

    action_size = 1

    @property
    def unwrapped(self):
        return self

    def reset(self, key):
        head, rows = jax.random.normal(key, (2, 1))
        return UserTaskState({"head": head, "rows": rows}, jnp.float32(0), jnp.float32(0), {})

    def step(self, state, action):
        head = state.obs["head"] + action
        return state.replace(obs=state.obs | {"head": head}, reward=-jnp.abs(head[0]))


JOBS = {
    "ppo": (
        prl.PPO(
            **SMALL,
            num_minibatches=2,
            memory=prl.LSTM(2),
            normalize_observations=True,
            normalize_rewards=True,
        ),
        PENDULUM,
    ),
    "user-ppo": (UserPPO(**SMALL, num_minibatches=2, gamma=0.9), CARTPOLE),
    "user-agent": (UserAgent(), (UserTask(), {"max_steps_in_episode": 5})),
    "a2c": (prl.A2C(**SMALL), ("Catch-bsuite", {"frame_stack": 2, "sticky_actions": 0.1})),
    "a3c": (prl.A3C(**SMALL, memory=prl.GRU(2), recorded_workers=(0,)), CARTPOLE),
    "reinforce": (prl.Reinforce(**SMALL), CARTPOLE),
    "dqn": (prl.DQN(**REPLAY, prioritized=True, n_step=2, normalize_observations=True), CARTPOLE),
    "dqn-minatar": (prl.DQN(**REPLAY), ("Breakout-MinAtar", {"max_steps_in_episode": 5})),
    "c51": (prl.C51(**REPLAY, num_atoms=5), CARTPOLE),
    "c51-best-episodes": (
        prl.C51(**REPLAY, num_atoms=5, v_min=0, v_max=5, keep_best_episodes=True),
        CARTPOLE,
    ),
    "pqn": (prl.PQN(**SMALL, num_minibatches=2), CARTPOLE),
    "qlearning": (prl.QLearning(num_envs=2, num_steps=4), ("CliffWalking-v0", CARTPOLE[1])),
    "ddpg": (prl.DDPG(**REPLAY), PENDULUM),
    "td3": (prl.TD3(**REPLAY), PENDULUM),
    "sac": (prl.SAC(**REPLAY), PENDULUM),
    "alphazero": (prl.AlphaZero(**ALPHAZERO), ("othello-4x4", {})),
}


def make_env(name):
    _, (source, settings) = JOBS[name]
    return prl.make(source, **settings)


def run_job(name, directory, **options):
    agent, _ = JOBS[name]
    env_steps = ITERATION_COUNT * agent.steps_per_iteration
    return prl.run(
        agent,
        make_env(name),
        env_steps,
        seeds=SEED_COUNT,
        directory=directory,
        log_points=4,
        eval_episodes=2,
        snapshot_every=env_steps // 4,
        progress=False,
        **options,
    )


def compute_behavior(policy, env):
    """Returns sampled actions, which follow the whole distribution; in a game, greedy moves."""
    if isinstance(env, prl.Game):
        return np.concatenate(prl.arena(policy, "random", games=2, seed=0).moves)
    return np.asarray(prl.rollout(policy, env, jax.random.key(0), 4, sample=True).action)


def save_job(name, directory):
    agent, _ = JOBS[name]

    def pause_halfway(rows):
        return rows.true_env_steps.max() >= ITERATION_COUNT // 2 * agent.steps_per_iteration

    paused = run_job(name, directory / name, callback=pause_halfway)
    uninterrupted = run_job(name, None)
    np.savez(
        directory / f"{name}.npz",
        behavior=compute_behavior(paused.policy(1), paused.setup().env),
        scores=paused.scores.values,
        **{f"metrics/{metric}": array.values for metric, array in uninterrupted.metrics.items()},
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as root, tarfile.open(sys.argv[1], "x:xz") as archive:
        for job_name in sys.argv[2:] or JOBS:
            save_job(job_name, Path(root))
            print(job_name, flush=True)
        for path in sorted(Path(root).iterdir()):
            archive.add(path, path.name)

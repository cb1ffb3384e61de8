"""A bounded log of episodes. It is part of the environment state, so it works with any agent."""

import dataclasses
from typing import TypeGuard

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from purejaxrl.envs import Env, TimeStep, View
from purejaxrl.envs.base import static_field
from purejaxrl.envs.wrappers.base import Wrapper, WrapperState
from purejaxrl.errors import ConfigError
from purejaxrl.type_aliases import PRNGKey, PyTree


class EpisodeLog(WrapperState):
    """The state of one environment, with a circular buffer of its latest `K` episodes."""

    time: Array  # [], steps since the first reset
    running_return: Array  # [], of the current episode
    running_length: Array  # [], of the current episode
    finished: Array  # [], the number of finished episodes
    end_times: Array  # [K]
    returns: Array  # [K]
    lengths: Array  # [K], 0 for an unused entry


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LoggingEnv(Wrapper):
    """A wrapper that records the latest `capacity` episodes and does not alter time steps."""

    capacity: int = static_field()

    def reset(self, key: PRNGKey) -> tuple[EpisodeLog, View]:
        """Resets the environment and returns an empty log."""
        state, view = self.env.reset(key)
        zero, zeros = jnp.int32(0), jnp.zeros(self.capacity, jnp.int32)
        log = EpisodeLog(
            inner=state,
            time=zero,
            running_return=jnp.float32(0),
            running_length=zero,
            finished=zero,
            end_times=zeros,
            returns=jnp.float32(zeros),
            lengths=zeros,
        )
        return log, view

    def step(self, key: PRNGKey, state: EpisodeLog, action: Array) -> tuple[EpisodeLog, TimeStep]:
        """Steps the environment, and records the episode if it ends."""
        inner, time_step = self.env.step(key, state.inner, action)
        has_ended = time_step.ended
        episode_return = state.running_return + time_step.reward
        length = state.running_length + 1
        # An out-of-bounds index drops the write.
        write_index = jnp.where(has_ended, state.finished % self.capacity, self.capacity)
        log = EpisodeLog(
            inner=inner,
            time=state.time + 1,
            running_return=jnp.where(has_ended, 0.0, episode_return),
            running_length=jnp.where(has_ended, 0, length),
            finished=state.finished + has_ended,
            end_times=state.end_times.at[write_index].set(state.time + 1, mode="drop"),
            returns=state.returns.at[write_index].set(episode_return, mode="drop"),
            lengths=state.lengths.at[write_index].set(length, mode="drop"),
        )
        return log, time_step


def unwrap_logging_env(env: Env) -> Env:
    """Returns `env` without its `LoggingEnv` wrapper, if it has one."""
    return env.env if isinstance(env, LoggingEnv) else env


def find_episode_log(state: PyTree) -> EpisodeLog:
    """Returns the `EpisodeLog` in an agent's state, or raises `ConfigError` if there is none."""
    for node in jax.tree.leaves(state, is_leaf=_is_episode_log):
        if _is_episode_log(node):
            return node
    raise ConfigError("episode_log requires an agent whose state contains its environment states")


def strip_episode_log[Tree](tree: Tree) -> Tree:
    """Returns `tree` with each `EpisodeLog` replaced by the environment state inside it."""
    return jax.tree.map(
        lambda node: node.inner if _is_episode_log(node) else node, tree, is_leaf=_is_episode_log
    )


def get_latest_episodes(log: EpisodeLog, batch_index: int, max_count: int) -> np.ndarray:
    """Returns one run's latest `[<= max_count, EPISODE_FIELDS]` episodes, oldest first."""
    end_times, returns, lengths = (
        np.asarray(buffer)[batch_index].reshape(-1, buffer.shape[-1])
        for buffer in (log.end_times, log.returns, log.lengths)
    )
    entries = np.nonzero(lengths)
    env_indices, env_count = entries[0], len(end_times)
    env_steps = end_times[entries].astype(np.int64) * env_count
    rows = np.stack([env_steps, env_indices, returns[entries], lengths[entries]], axis=1)
    return rows[np.lexsort((env_indices, env_steps))][-max_count:]


def _is_episode_log(node: object) -> TypeGuard[EpisodeLog]:
    return isinstance(node, EpisodeLog)

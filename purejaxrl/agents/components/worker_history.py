"""A bounded history of some workers' steps and losses, kept in the state of A2C or A3C."""

import dataclasses
import functools
from typing import NamedTuple, Protocol, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from purejaxrl.agents.components.exploration import validate_worker_indices
from purejaxrl.agents.components.rollout import Actors
from purejaxrl.envs import ActionSpace, Env
from purejaxrl.envs.trajectory import Trajectory
from purejaxrl.policies.actor_critic import describe_distribution
from purejaxrl.type_aliases import PyTree
from purejaxrl.validation import ceil_divide

RECORDED_LOSSES = ("policy_loss", "value_loss", "loss")


class HistoryBuffer(struct.PyTreeNode):
    """A circular buffer with the latest `K` rows of some named arrays."""

    data: dict[str, PyTree]  # [K, ...]
    write_index: Array  # []
    size: Array  # [], the rows in use

    @classmethod
    def empty(cls, example: dict[str, PyTree], capacity: int) -> Self:
        """Returns a buffer for `capacity` rows like those of the `[T, ...]` `example`."""
        data = jax.tree.map(lambda x: jnp.zeros((capacity, *x.shape[1:]), x.dtype), example)
        return cls(data, jnp.int32(0), jnp.int32(0))

    def add(self, rows: dict[str, PyTree]) -> Self:
        """Returns the buffer with `[T, ...]` `rows` in place of its oldest."""
        capacity = len(jax.tree.leaves(self.data)[0])
        row_count = min(len(jax.tree.leaves(rows)[0]), capacity)
        indices = (self.write_index + jnp.arange(row_count)) % capacity
        data = jax.tree.map(lambda old, new: old.at[indices].set(new[-row_count:]), self.data, rows)
        write_index = (self.write_index + row_count) % capacity
        return type(self)(data, write_index, jnp.minimum(self.size + row_count, capacity))

    def read(self) -> dict[str, PyTree]:
        """Returns the `[rows, recorded workers, ...]` NumPy arrays by name, oldest row first."""
        indices = int(self.write_index) + np.arange(-int(self.size), 0)
        return jax.tree.map(lambda array: np.asarray(array)[indices], self.data)


class _WorkerState(Protocol):
    actors: Actors
    episode_counts: Array
    recorded_steps: HistoryBuffer | None
    recorded_losses: HistoryBuffer | None

    def replace(self, **changes: PyTree) -> Self: ...


class _StepPosition(NamedTuple):
    episode_index: Array
    step_index: Array


@dataclasses.dataclass(frozen=True)
class WorkerHistory:
    """Writes the `recorded_steps` and `recorded_losses` of a state."""

    num_envs: int
    num_steps: int
    recorded_workers: tuple[int, ...]
    record_steps: int

    def validate(self) -> None:
        """Raises `ConfigError` unless the recorded workers exist."""
        validate_worker_indices("recorded_workers", self.recorded_workers, self.num_envs)

    def list_inapplicable_fields(self) -> tuple[str, ...]:
        """Returns the static fields that have no effect given the others."""
        return () if self.recorded_workers else ("record_steps",)

    def allocate[State: _WorkerState](self, env: Env, state: State, example: Trajectory) -> State:
        """Returns `state` with empty buffers for rollouts with the shapes of `example`."""
        steps = jax.eval_shape(functools.partial(self._describe_steps, env, state), example)
        losses = dict.fromkeys(RECORDED_LOSSES, steps["reward"])
        iteration_count = ceil_divide(self.record_steps, self.num_steps)
        return state.replace(
            recorded_steps=HistoryBuffer.empty(steps, self.record_steps),
            recorded_losses=HistoryBuffer.empty(losses, iteration_count),
        )

    def add_rollout[State: _WorkerState](self, env: Env, state: State, batch: Trajectory) -> State:
        """Counts the episodes of `batch` and records its steps. `state` is from before it."""
        buffer = state.recorded_steps
        return state.replace(
            episode_counts=state.episode_counts + batch.ended.sum(axis=0, dtype=jnp.int32),
            recorded_steps=buffer and buffer.add(self._describe_steps(env, state, batch)),
        )

    def add_losses[State: _WorkerState](self, state: State, metrics: dict[str, Array]) -> State:
        """Records each worker's mean of `[T, B]` losses, unless the batch has another width."""
        if state.recorded_losses is None or metrics["loss"].shape[1] != self.num_envs:
            return state
        missing = jnp.full_like(metrics["loss"], jnp.nan)  # a custom loss may lack a term
        losses = {
            name: metrics.get(name, missing).mean(axis=0, keepdims=True) for name in RECORDED_LOSSES
        }
        return state.replace(recorded_losses=state.recorded_losses.add(self._select(losses)))

    def _describe_steps(self, env: Env, state: _WorkerState, batch: Trajectory) -> PyTree:
        def advance(position: _StepPosition, ended: Array) -> tuple[_StepPosition, _StepPosition]:
            step_index = jnp.where(ended, 0, position.step_index + 1)
            return _StepPosition(position.episode_index + ended, step_index), position

        initial = _StepPosition(state.episode_counts, jnp.int32(state.actors.episode_length))
        _, positions = jax.lax.scan(advance, initial, batch.ended)
        steps = jax.vmap(jax.vmap(functools.partial(_describe_step, env.action_space)))(batch)
        steps |= {"episode": positions.episode_index, "round": positions.step_index}
        return self._select(steps)

    def _select(self, tree: PyTree) -> PyTree:
        return jax.tree.map(lambda array: array[:, np.array(self.recorded_workers)], tree)


def _describe_step(space: ActionSpace, step: Trajectory) -> dict[str, PyTree]:
    return {
        "observation": step.view.observation,
        "distribution": describe_distribution(space, step.extras),
        "action": space.clip_action(space.scale(step.action)),
        "reward": step.reward,
    }

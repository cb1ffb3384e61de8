"""A first-in, first-out replay buffer that stores most observations only once."""

from typing import Self

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from purejaxrl.envs import View
from purejaxrl.envs.trajectory import Trajectory, flatten_time
from purejaxrl.replay.base import ReplayBuffer, init_buffer_fields
from purejaxrl.type_aliases import PRNGKey

# Longer truncation intervals are capped at this, so that most time limits give the same shapes.
MAX_TRUNCATION_INTERVAL = 16
_OUT_OF_BOUNDS = 2**31 - 1  # a write at this index is dropped


class CircularReplayBuffer(ReplayBuffer, kw_only=True):
    """A buffer of the latest `N` steps of `B` environments.

    The final observation of the step at index `i` is normally the observation at index `i + B`.
    The two exceptions have separate regions in `observations`:

    - `[0, N)` holds the observation of each step.
    - `[N, N + B)` holds the final observations of the newest `B` steps.
    - `[N + B, N + B + K)` is the truncation buffer, a circular buffer of the final observations
      of truncated steps.

    If steps are truncated more often than `truncation_interval` states, the truncation buffer
    overflows and `size` decreases, so the stored steps are always the latest ones, with no gap.

    Attributes:
        write_index: `[]`, the index to write next.
        truncation_index: `[N]`, each step's entry in the truncation buffer, or -1 if the step was
            not truncated.
        truncation_source_index: `[K]`, the index of the step that last wrote each entry of the
            truncation buffer.
        truncation_write_index: `[]`, the entry of the truncation buffer to write next.
        num_envs: The number of environments, `B`.
    """

    write_index: Array
    truncation_index: Array
    truncation_source_index: Array
    truncation_write_index: Array
    num_envs: int = struct.field(pytree_node=False)

    @classmethod
    def empty(cls, view: View, action: Array, capacity: int, truncation_interval: int) -> Self:
        """Creates an empty buffer.

        Args:
            view: `[B, ...]`, a template with one view per environment.
            action: A template of a single action.
            capacity: The maximum number of stored steps.
            truncation_interval: The minimum number of steps between two truncations in one
                environment.

        Returns:
            A buffer of size 0.
        """
        num_envs = len(jax.tree.leaves(view)[0])
        interval = min(truncation_interval, MAX_TRUNCATION_INTERVAL)
        # One entry is extra, because `_limit_size` treats a full truncation buffer as overflowed.
        truncation_capacity = capacity // interval + num_envs + 1
        return cls(
            **init_buffer_fields(view, action, capacity, num_envs + truncation_capacity),
            write_index=jnp.int32(0),
            truncation_index=jnp.full(capacity, -1, jnp.int32),
            truncation_source_index=jnp.zeros(truncation_capacity, jnp.int32),
            truncation_write_index=jnp.int32(0),
            num_envs=num_envs,
        )

    def add(self, trajectory: Trajectory) -> tuple[Self, Array]:
        """Stores the next `[T, B]` steps, and returns the buffer and their `[T * B]` indices."""
        steps = flatten_time(trajectory)
        step_count, truncation_capacity = len(steps.reward), len(self.truncation_source_index)
        offset = jnp.arange(step_count, dtype=jnp.int32)
        index = self._advance_index(self.write_index, offset)

        truncation_count = jnp.cumsum(steps.truncated, dtype=jnp.int32)
        truncation_index = (
            self.truncation_write_index + truncation_count - 1
        ) % truncation_capacity
        # Only the last `K` truncations are written, so that no entry is written twice.
        is_written = steps.truncated & (
            truncation_count[-1] - truncation_count < truncation_capacity
        )
        newest_env_index = offset - (step_count - self.num_envs)
        final_observation_index = self._select_final_observation_index(
            jnp.where(is_written, truncation_index, -1), newest_env_index, _OUT_OF_BOUNDS
        )
        written_index = jnp.where(is_written, truncation_index, _OUT_OF_BOUNDS)
        buffer = self._write_steps(steps, index, final_observation_index).replace(
            write_index=self._advance_index(self.write_index, step_count),
            truncation_index=self.truncation_index.at[index].set(
                jnp.where(steps.truncated, truncation_index, -1)
            ),
            truncation_source_index=self.truncation_source_index.at[written_index].set(
                index, mode="drop"
            ),
            truncation_write_index=(self.truncation_write_index + truncation_count[-1])
            % truncation_capacity,
        )
        return buffer._limit_size(), index

    def sample_indices(self, key: PRNGKey, count: int) -> Array:
        """Returns `[count]` indices of stored steps, sampled uniformly with replacement."""
        start_index = jnp.where(self.size == self.capacity, 0, self.write_index - self.size)
        return _wrap_index(start_index + super().sample_indices(key, count), self.capacity)

    def is_stored(self, index: Array) -> Array:
        """Returns whether each index is among the latest `size` that were written."""
        return self._compute_age(index) < self.size

    def get_next_index(self, index: Array) -> Array:
        """Returns the index of the next step in each step's episode, or -1 if none is stored."""
        ended = self.terminated[index] | (self.truncation_index[index] >= 0)
        is_newest = self._get_newest_env_index(index) >= 0
        return jnp.where(ended | is_newest, -1, self._advance_index(index, self.num_envs))

    def get_final_observation_index(self, index: Array) -> Array:
        """Returns the index in `observations` of the observation that each step led to."""
        return self._select_final_observation_index(
            self.truncation_index[index],
            self._get_newest_env_index(index),
            self._advance_index(index, self.num_envs),
        )

    def _select_final_observation_index(
        self, truncation_index: Array, newest_env_index: Array, default_index: Array | int
    ) -> Array:
        """Returns the entry of `observations` for the first of these indices that is not negative.

        `jnp.select` would take an argmax, which is a separate kernel.
        """
        index = jnp.where(newest_env_index >= 0, self.capacity + newest_env_index, default_index)
        truncation_start = self.capacity + self.num_envs
        return jnp.where(truncation_index >= 0, truncation_start + truncation_index, index)

    def _limit_size(self) -> Self:
        """Drops the steps before the oldest stored truncation if the truncation buffer is full."""
        source_index = self.truncation_source_index[self.truncation_write_index]
        is_full = self.truncation_index[source_index] == self.truncation_write_index
        max_size = jnp.where(is_full, self._compute_age(source_index) + 1, self.capacity)
        return self.replace(size=jnp.minimum(self.size, max_size))

    def _compute_age(self, index: Array) -> Array:
        """Returns the number of steps that were written after the step at each index."""
        return _wrap_index(self.write_index - 1 - index, self.capacity)

    def _advance_index(self, index: Array, distance: Array | int) -> Array:
        """Returns the index `distance` entries after `index`, for `distance <= capacity`."""
        return _wrap_index(index + distance - self.capacity, self.capacity)

    def _get_newest_env_index(self, index: Array) -> Array:
        """Returns the environment index of one of the newest `B` steps; negative for older ones."""
        return self.num_envs - 1 - self._compute_age(index)


def _wrap_index(index: Array, size: int) -> Array:
    """Returns `index % size` for `-size <= index < size`, without a division."""
    return jnp.where(index < 0, index + size, index)

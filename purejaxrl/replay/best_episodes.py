"""A replay buffer that keeps the episodes with the highest returns."""

from typing import Self

import jax
import jax.numpy as jnp
from jax import Array

from purejaxrl.envs import View
from purejaxrl.envs.trajectory import Trajectory, flatten_time
from purejaxrl.replay.base import ReplayBuffer, init_buffer_fields
from purejaxrl.replay.segment_tree import SegmentTree


class BestEpisodeReplayBuffer(ReplayBuffer, kw_only=True):
    """A buffer that evicts the finished episode with the lowest return, or in a tie the oldest.

    An episode is a linked list of indices. It is overwritten from its first step onwards, so its
    remaining steps stay consecutive. The capacity must cover `B` episodes of maximum length.

    Attributes:
        next_index: `[N]`, the index of the next step in each step's episode, or -1.
        ranking: A minimum tree over `(return, episode number)` pairs. The leaf at the first index
            of a finished episode holds its pair, and every other leaf holds infinity.
        finished: `[]`, the number of finished episodes so far.
        next_write_index: `[2]`, the index to write next, and its entry in `next_index`.
        first: `[B]`, the index of the first step of each episode in progress.
        last: `[B]`, the index of the latest step of each episode in progress, or -1 for none.
        running_return: `[B]`, the sum of the rewards of each episode in progress.
    """

    next_index: Array
    ranking: SegmentTree
    finished: Array
    next_write_index: Array
    first: Array
    last: Array
    running_return: Array

    @classmethod
    def empty(cls, view: View, action: Array, capacity: int) -> Self:
        """Creates an empty buffer.

        Args:
            view: `[B, ...]`, a template with one view per environment.
            action: A template of a single action.
            capacity: The maximum number of stored steps.

        Returns:
            A buffer of size 0.
        """
        num_envs = len(jax.tree.leaves(view)[0])
        no_index = jnp.full(num_envs, -1, jnp.int32)
        return cls(
            **init_buffer_fields(view, action, capacity, final_observation_count=capacity),
            next_index=jnp.full(capacity, -1, jnp.int32),
            ranking=SegmentTree.full(capacity, jnp.full(2, jnp.inf, jnp.float32)),
            finished=jnp.uint32(0),
            next_write_index=jnp.array([0, -1], jnp.int32),
            first=no_index,
            last=no_index,
            running_return=jnp.zeros(num_envs, jnp.float32),
        )

    def add(self, trajectory: Trajectory) -> tuple[Self, Array]:
        """Stores the next `[T, B]` steps, and returns the buffer and their `[T * B]` indices."""
        steps = flatten_time(trajectory)
        env_index = jnp.arange(len(steps.reward)) % len(self.first)
        single_steps = jax.tree.map(lambda array: array[:, None], (env_index, steps))
        buffer, index = jax.lax.scan(
            lambda buffer, scan_input: buffer._add_step(*scan_input), self, single_steps
        )
        return buffer, index[:, 0]

    def get_next_index(self, index: Array) -> Array:
        """Returns the index of the next step in each step's episode, or -1 if none is stored."""
        return self.next_index[index]

    def get_final_observation_index(self, index: Array) -> Array:
        """Returns the index of each step's final observation, which no other step shares."""
        return self.capacity + index

    def _add_step(self, env_index: Array, step: Trajectory) -> tuple[Self, Array]:
        """Stores one step, and returns the buffer and its index. All batch axes have size 1."""
        write_indices, last_index = self.next_write_index[:, None], self.last[env_index]
        index, evicted_next_index = write_indices
        first_index = jnp.where(last_index >= 0, self.first[env_index], index)
        episode_return = self.running_return[env_index] + step.reward
        rank = jnp.stack([jnp.nan_to_num(episode_return), jnp.float32(self.finished)[None]], axis=1)

        # The overwritten episode is removed from the ranking, and this one is added if it ended.
        leaf_index = jnp.concatenate([index, first_index])
        ranks = jnp.where((step.ended & (leaf_index == first_index))[:, None], rank, jnp.inf)
        ranking = self.ranking.set(leaf_index, ranks, _compute_min_rank)
        next_index = self.next_index.at[jnp.where(last_index >= 0, last_index, index)].set(index)
        next_index = next_index.at[index].set(-1)

        # The next call's index is computed here, after the writes, because reading an array
        # before writing to it can make XLA copy it.
        worst_index = ranking.find_leaves(1, lambda _, children: _find_min_rank_child(children))
        write_index = jnp.select(
            [self.size[None] + 1 < self.capacity, evicted_next_index >= 0],
            [index + 1, evicted_next_index],
            worst_index,
        )
        buffer = self._write_steps(step, index, self.get_final_observation_index(index)).replace(
            next_index=next_index,
            ranking=ranking,
            finished=self.finished + step.ended[0],
            next_write_index=jnp.concatenate([write_index, next_index[write_index]]),
            first=self.first.at[env_index].set(first_index),
            last=self.last.at[env_index].set(jnp.where(step.ended, -1, index)),
            running_return=self.running_return.at[env_index].set(
                jnp.where(step.ended, 0.0, episode_return)
            ),
        )
        return buffer, index


def _compute_min_rank(children: Array) -> Array:
    """Returns the `[B, 2]` lexicographic minima of `[B, FANOUT, 2]` (return, number) pairs."""
    returns, numbers = children[..., 0], children[..., 1]
    min_return = returns.min(axis=1)
    min_number = numbers.min(axis=1, where=returns == min_return[:, None], initial=jnp.inf)
    return jnp.stack([min_return, min_number], axis=1)


def _find_min_rank_child(children: Array) -> Array:
    """Returns the `[B]` indices of the minima of `[B, FANOUT, 2]` (return, number) pairs."""
    return (children == _compute_min_rank(children)[:, None]).all(axis=2).argmax(axis=1)

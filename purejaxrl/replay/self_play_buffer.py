"""The replay buffer of self-play. `A` counts actions, and a ply is one move by one player."""

from typing import Self

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from purejaxrl import ops
from purejaxrl.games import Symmetries
from purejaxrl.replay.observation_storage import ObservationStorage
from purejaxrl.type_aliases import PRNGKey, Scalar


class Examples(struct.PyTreeNode):
    """A batch of `B` AlphaZero training examples, each from the perspective of the player to move.

    Attributes:
        observation: `[B, ...]`, the result of `Game.observe`.
        legal_actions: `bool[B, A]`, true where an action is legal.
        probabilities: `[B, A]`, the policy target, which is the search's improved policy.
        value: `[B]`, the value target, from -1 to 1.
        is_valid: `bool[]`, false if the batch was sampled before any game had ended, in which
            case the other fields are arbitrary.
    """

    observation: Array
    legal_actions: Array
    probabilities: Array
    value: Array
    is_valid: Array | bool | None = True  # None while the other fields are split into minibatches

    def apply_symmetry(self, symmetries: Symmetries, symmetry_index: Array) -> Self:
        """Transforms each example by one of a game's symmetries.

        Args:
            symmetries: The game's `S` symmetries.
            symmetry_index: `int[B]`, the symmetry for each example, from 0 to `S - 1`.

        Returns:
            The examples with `observation`, `legal_actions` and `probabilities` permuted.
        """
        return self.replace(
            observation=symmetries.transform_observations(self.observation, symmetry_index),
            legal_actions=symmetries.transform_actions(self.legal_actions, symmetry_index),
            probabilities=symmetries.transform_actions(self.probabilities, symmetry_index),
        )


class SelfPlayTrajectory(struct.PyTreeNode):
    """`T` consecutive plies of `B` parallel games, each of which is reset when it ends.

    Attributes:
        observations: `[T, B]`, the observation and action mask before each move.
        probabilities: `float16[T, B, A]`, the search's improved policy.
        player_sign: `[T, B]`, 1 where player 0 moved, and -1 where player 1 moved.
        search_value: `[T, B]`, the search's value for the player who moved.
        is_random_move: `bool[T, B]`, whether the move was uniformly random. The plies after such
            a move do not estimate the value of the position before it.
        ended: `bool[T, B]`, whether the move ended its game.
        result: `[T, B]`, the result for player 0 where `ended` is true.
    """

    observations: ObservationStorage
    probabilities: Array
    player_sign: Array
    search_value: Array
    is_random_move: Array
    ended: Array
    result: Array

    def compute_value_targets(self, value_lambda: Scalar) -> Array:
        """Computes the lambda-returns `G[t] = (1 - lambda) * search_value[t] + lambda * G[t + 1]`.

        After the last ply of a game, `G` is the result. At a random move, lambda is 0.

        Args:
            value_lambda: The trace decay. With 1, the target is the game's result.

        Returns:
            `[T, B]` value targets, each for the player who moved.
        """
        trace_decay = jnp.where(self.is_random_move, 0, value_lambda)
        terms = (1 - trace_decay) * self.player_sign * self.search_value
        terms += jnp.where(self.ended, trace_decay * self.result, 0)
        return self.player_sign * ops.discounted_sums(terms, jnp.where(self.ended, 0, trace_decay))


class SelfPlayBuffer(struct.PyTreeNode):
    """A circular buffer of at most `N` examples, from the games that ended in `W` iterations.

    Attributes:
        pending_steps: The last `max_plies` plies, which include every game in progress.
        observations: `[N]`, the observation and action mask of each example.
        probabilities: `float16[N, A]`, the policy targets.
        value: `[N]`, the value targets.
        write_index: `[]`, the index to write next.
        example_counts: `[W]`, the number of examples that each iteration added, oldest first.
    """

    pending_steps: SelfPlayTrajectory
    observations: ObservationStorage
    probabilities: Array
    value: Array
    write_index: Array
    example_counts: Array

    @classmethod
    def empty(
        cls, template: SelfPlayTrajectory, max_plies: int, capacity: int, iteration_count: int
    ) -> Self:
        """Creates an empty buffer.

        Args:
            template: A `[T, B]` trajectory, of which only the shapes and dtypes are used.
            max_plies: The maximum length of a game.
            capacity: The maximum number of stored examples, `N`.
            iteration_count: The number of iterations for which an example is kept, `W`.

        Returns:
            A buffer of size 0.
        """
        observations, probabilities = jax.tree.map(
            lambda leaf: jnp.zeros((capacity, *leaf.shape[2:]), leaf.dtype),
            (template.observations, template.probabilities),
        )
        return cls(
            observations=observations,
            probabilities=probabilities,
            value=jnp.zeros(capacity, jnp.float32),
            example_counts=jnp.zeros(iteration_count, jnp.int32),
            pending_steps=jax.tree.map(
                lambda leaf: jnp.zeros((max_plies, *leaf.shape[1:]), leaf.dtype), template
            ),
            write_index=jnp.int32(0),
        )

    @property
    def capacity(self) -> int:
        """The maximum number of stored examples, `N`."""
        return len(self.value)

    @property
    def size(self) -> Array:
        """The number of examples that can be sampled."""
        total_count = self.example_counts.sum(dtype=jnp.float32)
        return jnp.minimum(total_count, self.capacity).astype(jnp.int32)

    def add(
        self, trajectory: SelfPlayTrajectory, initial_ply_count: Array, value_lambda: Scalar
    ) -> Self:
        """Stores one iteration's plies, and converts the games that ended into examples.

        Args:
            trajectory: `[T, B]` plies that directly follow those of the previous call.
            initial_ply_count: `[B]`, the plies already played in each game before `trajectory`.
            value_lambda: The trace decay of the value targets.

        Returns:
            The updated buffer.
        """
        pending_length = len(self.pending_steps.ended)
        steps = jax.tree.map(
            lambda *leaves: jnp.concatenate(leaves), self.pending_steps, trajectory
        )
        time = jnp.arange(len(steps.ended))[:, None]
        last_end_time = jnp.where(steps.ended, time, -1).max(axis=0, keepdims=True)
        is_example = (time >= pending_length - initial_ply_count[None]) & (time <= last_end_time)

        # Examples are numbered game by game, so that complete games remain after an overflow.
        rank = jnp.cumsum(is_example.T, dtype=jnp.int32).reshape(is_example.T.shape).T
        example_count = rank[-1, -1]
        is_written = is_example & (example_count - rank < self.capacity)
        index = jnp.where(is_written, (self.write_index + rank - 1) % self.capacity, self.capacity)
        observations, probabilities, value = jax.tree.map(
            lambda stored, new: stored.at[index].set(new, mode="drop"),
            (self.observations, self.probabilities, self.value),
            (steps.observations, steps.probabilities, steps.compute_value_targets(value_lambda)),
        )
        return self.replace(
            pending_steps=jax.tree.map(lambda leaf: leaf[-pending_length:], steps),
            observations=observations,
            probabilities=probabilities,
            value=value,
            write_index=(self.write_index + example_count) % self.capacity,
            example_counts=jnp.append(self.example_counts[1:], example_count),
        )

    def sample(self, key: PRNGKey, count: int) -> Examples:
        """Returns `count` examples, sampled uniformly with replacement."""
        age = jax.random.randint(key, (count,), 0, self.size, jnp.int32)
        index = (self.write_index - 1 - age) % self.capacity
        view = self.observations.read(index)
        assert view.legal_actions is not None  # every game has an action mask
        return Examples(
            observation=view.observation,
            legal_actions=view.legal_actions,
            probabilities=self.probabilities[index].astype(jnp.float32),
            value=self.value[index],
            is_valid=self.size > 0,
        )

"""The interface of a replay buffer, and the n-step transitions that are sampled from one."""

from typing import NamedTuple, Self, TypedDict

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax import Array
from jax.typing import ArrayLike

from purejaxrl.envs import View
from purejaxrl.envs.trajectory import Trajectory, flatten_time
from purejaxrl.replay.observation_storage import ObservationStorage
from purejaxrl.type_aliases import PRNGKey


class Transitions(struct.PyTreeNode):
    """A batch of `B` n-step transitions.

    The bootstrapped target of a transition is `reward + discount * V(final_view)`, or `reward`
    alone where `terminated` is true. A transition has fewer than `n` steps if it reaches the end
    of an episode or the newest stored step.

    Attributes:
        view: `[B, ...]`, the observation and action mask at the first step.
        action: `[B, ...]`, the action taken at the first step.
        reward: `[B]`, the discounted sum of the rewards of the transition's steps.
        discount: `[B]`, `gamma` to the power of the transition's step count.
        terminated: `bool[B]`, whether the last step terminated the episode. Where it is true,
            `final_view` is arbitrary and must not be bootstrapped from.
        final_view: `[B, ...]`, the observation and action mask after the last step.
        weight: `[B]`, the weight of each transition in the loss.
        index: `[B]`, the replay buffer index of the first step, or `None` for transitions that
            were not sampled from a buffer.
    """

    view: View
    action: Array
    reward: Array
    discount: Array
    terminated: Array
    final_view: View
    weight: Array
    index: Array | None = None

    @classmethod
    def from_trajectory(cls, trajectory: Trajectory, gamma: ArrayLike) -> Self:
        """Converts each step of a trajectory to a one-step transition.

        Args:
            trajectory: `[T, B]` steps.
            gamma: The scalar discount factor.

        Returns:
            `[T * B]` transitions in time-major order, with weight 1 and no `index`.
        """
        steps = flatten_time(trajectory)
        ones = jnp.ones_like(steps.reward)
        return cls(
            view=steps.view,
            action=steps.action,
            reward=steps.reward,
            discount=ones * gamma,
            terminated=steps.terminated,
            final_view=steps.final_view,
            weight=ones,
        )


class ReplayBuffer(struct.PyTreeNode, kw_only=True):
    """Storage for `N` steps, filled from index 0. A subclass defines the eviction order.

    Attributes:
        observations: The observation of each step in the first `N` entries, followed by the final
            observations that the subclass stores separately.
        action: `[N, ...]`, the action of each step.
        reward: `[N]`, the reward of each step.
        terminated: `bool[N]`, whether each step terminated its episode.
        size: `[]`, the number of stored steps.
    """

    observations: ObservationStorage
    action: Array
    reward: Array
    terminated: Array
    size: Array

    @property
    def capacity(self) -> int:
        """The maximum number of stored steps, `N`."""
        return len(self.reward)

    def add(self, trajectory: Trajectory) -> tuple[Self, Array]:
        """Stores a trajectory.

        Args:
            trajectory: `[T, B]` steps that directly follow those of the previous call.

        Returns:
            The updated buffer, and the `[T * B]` indices of the steps in time-major order.
        """
        raise NotImplementedError

    def get_next_index(self, index: Array) -> Array:
        """Returns the index of the next step in each step's episode, or -1 if none is stored."""
        raise NotImplementedError

    def get_final_observation_index(self, index: Array) -> Array:
        """Returns the index in `observations` of the observation that each step led to."""
        raise NotImplementedError

    def is_stored(self, index: Array) -> Array:
        """Returns whether a step is stored at each index."""
        return index < self.size

    def sample_indices(self, key: PRNGKey, count: int) -> Array:
        """Returns `[count]` indices of stored steps, sampled uniformly with replacement."""
        return jax.random.randint(key, (count,), 0, self.size, jnp.int32)

    def get_n_step_transitions(self, index: Array, n_step: int, gamma: ArrayLike) -> Transitions:
        """Builds the n-step transitions that start at the steps at `index`.

        Args:
            index: `[B]`, the index of each transition's first step.
            n_step: The maximum step count. A transition stops earlier at the end of an episode
                or at the newest stored step.
            gamma: The scalar discount factor.

        Returns:
            `[B]` transitions, with weight 1, or 0 where no step is stored at `index`.
        """

        def add_step(partial: _PartialReturn, _: None) -> tuple[_PartialReturn, None]:
            next_index = self.get_next_index(partial.last_index)
            extended = _PartialReturn(
                last_index=next_index,
                reward=partial.reward + partial.discount * self.reward[next_index],
                discount=partial.discount * gamma,
            )
            return optax.tree.where(next_index >= 0, extended, partial), None

        initial = _PartialReturn(
            index, self.reward[index], jnp.full(len(index), gamma, jnp.float32)
        )
        final, _ = jax.lax.scan(add_step, initial, length=n_step - 1, unroll=4)
        return Transitions(
            view=self.observations.read(index),
            action=self.action[index],
            reward=final.reward,
            discount=final.discount,
            terminated=self.terminated[final.last_index],
            final_view=self.observations.read(self.get_final_observation_index(final.last_index)),
            weight=jnp.float32(self.is_stored(index)),
            index=index,
        )

    def _write_steps(self, steps: Trajectory, index: Array, final_observation_index: Array) -> Self:
        """Writes `[B]` steps at `index` and their final observations, and increases `size`."""
        views = jax.tree.map(lambda *leaves: jnp.concatenate(leaves), steps.view, steps.final_view)
        view_index = jnp.concatenate([index, final_observation_index])
        return self.replace(
            observations=self.observations.write(view_index, views),
            action=self.action.at[index].set(steps.action),
            reward=self.reward.at[index].set(steps.reward),
            terminated=self.terminated.at[index].set(steps.terminated),
            size=jnp.minimum(self.size + len(index), self.capacity),
        )


class ReplayBufferFields(TypedDict):
    """The constructor arguments that every `ReplayBuffer` takes."""

    observations: ObservationStorage
    action: Array
    reward: Array
    terminated: Array
    size: Array


def init_buffer_fields(
    view: View, action: Array, capacity: int, final_observation_count: int
) -> ReplayBufferFields:
    """Returns the fields of an empty buffer, shaped like `[B]` views and one action."""
    return ReplayBufferFields(
        observations=ObservationStorage.empty(view, capacity + final_observation_count),
        action=jnp.zeros((capacity, *action.shape), action.dtype),
        reward=jnp.zeros(capacity, jnp.float32),
        terminated=jnp.zeros(capacity, bool),
        size=jnp.int32(0),
    )


class _PartialReturn(NamedTuple):
    """`[B]` discounted reward sums over the steps up to and including `last_index`."""

    last_index: Array
    reward: Array
    discount: Array

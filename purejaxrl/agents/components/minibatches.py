"""Splitting a batch into minibatches, in order or shuffled."""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jax import Array

from purejaxrl import ops
from purejaxrl.errors import ConfigError
from purejaxrl.networks import Recurrent
from purejaxrl.type_aliases import PRNGKey


@dataclasses.dataclass(frozen=True)
class MinibatchSampler:
    """Shuffles a `[T, B]` rollout into minibatches, anew for each epoch.

    With a recurrent layer, a minibatch has all `T` steps of some environments, in order.
    """

    num_epochs: int
    num_minibatches: int
    memory: Recurrent | None

    def validate(self, num_steps: int, num_envs: int) -> None:
        """Raises `ConfigError` unless a rollout of this shape divides into equal minibatches."""
        if self.memory is not None and num_envs % self.num_minibatches:
            raise ConfigError(
                f"num_minibatches={self.num_minibatches} must divide num_envs={num_envs}, since a "
                "recurrent policy trains on each environment's steps in order"
            )
        if num_steps * num_envs % self.num_minibatches:
            raise ConfigError(
                f"num_minibatches={self.num_minibatches} must divide the batch of "
                f"{num_steps * num_envs} steps (num_envs * num_steps)"
            )

    def sample_indices(self, key: PRNGKey, shape: tuple[int, ...]) -> Array:
        """Returns indices into the flattened rollout of shape `[T, B]`.

        Their shape is `[gradient steps, T', B']`, where `T'` is `T` with a recurrent layer and
        otherwise 1.
        """
        self.validate(*shape)
        length, width = shape if self.memory is not None else (1, math.prod(shape))
        epoch_keys = jax.random.split(key, self.num_epochs)
        permutations = jax.vmap(ops.permutation, (0, None))(epoch_keys, width)
        offsets = width * jnp.arange(length, dtype=jnp.int32)
        step_count = self.num_epochs * self.num_minibatches
        return permutations.reshape(step_count, 1, -1) + offsets[None, :, None]


def take_rows[Tree](tree: Tree, indices: Array) -> Tree:
    """Returns the rows of each `[N, ...]` array at the flattened `indices`."""

    def take_from_array(array: Array) -> Array:
        # Flat rows are copied several times faster on a CPU.
        return array.reshape(len(array), -1)[indices.ravel()].reshape(-1, *array.shape[1:])

    return jax.tree.map(take_from_array, tree)


def split_minibatches[Tree](tree: Tree, count: int) -> Tree:
    """Returns `[N, ...]` arrays reshaped to `[count, N / count, ...]`."""
    return jax.tree.map(lambda array: jnp.reshape(array, (count, -1, *jnp.shape(array)[1:])), tree)

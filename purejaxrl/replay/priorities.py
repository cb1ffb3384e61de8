"""Proportional prioritised replay (Schaul et al., 2016, https://arxiv.org/abs/1511.05952)."""

from typing import Self

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array
from jax.typing import ArrayLike

from purejaxrl.replay.segment_tree import FANOUT, SegmentTree
from purejaxrl.type_aliases import PRNGKey

# Added to each absolute error, so that every step keeps a positive sampling probability.
PRIORITY_EPSILON = 1e-6


class SumTreePriorities(struct.PyTreeNode):
    """The sampling priority of each index of a replay buffer.

    Attributes:
        tree: A sum tree whose leaves are the priorities; 0 at indices that were never written.
        max_priority: `[]`, the maximum of all priorities so far, which starts at 1.
    """

    tree: SegmentTree
    max_priority: Array

    @classmethod
    def empty(cls, capacity: int) -> Self:
        """Returns the priorities of an empty buffer with `capacity` indices."""
        return cls(SegmentTree.full(capacity, jnp.float32(0)), jnp.float32(1))

    def insert_max_priority(self, index: Array) -> Self:
        """Assigns `max_priority` to `[B]` new steps, so that each is likely to be sampled."""
        return self._set_priorities(index, jnp.full(len(index), self.max_priority))

    def update(self, index: Array, error: Array, exponent: ArrayLike) -> Self:
        """Sets the priorities at `[B]` indices to `(|error| + PRIORITY_EPSILON) ** exponent`."""
        priority = jnp.exp(exponent * jnp.log(jnp.abs(error) + PRIORITY_EPSILON))
        updated = self._set_priorities(index, priority)
        return updated.replace(max_priority=priority.max(initial=self.max_priority))

    def sample_indices(self, key: PRNGKey, count: int) -> Array:
        """Returns `[count]` indices, sampled with replacement in proportion to their priorities."""
        # An independent random value for each level keeps float32's precision at any depth.
        random_values = jax.random.uniform(key, (len(self.tree.levels), count, 1), jnp.float32)

        def sample_child(depth: int, children: Array) -> Array:
            sums = jnp.dot(children, jnp.tri(FANOUT, dtype=jnp.float32).T, precision="highest")
            # A child with priority 0 is never selected, however the cumulative sums round.
            sums = jnp.where(children > 0, sums, 0.0)
            return jnp.argmax(sums > random_values[depth] * sums.max(axis=1, keepdims=True), axis=1)

        return self.tree.find_leaves(count, sample_child)

    def compute_importance_weights(
        self, index: Array, exponent: ArrayLike, is_stored: ArrayLike = True
    ) -> Array:
        """Computes the importance-sampling weights `(size * probability) ** -exponent`.

        Args:
            index: `[..., B]`, the sampled indices.
            exponent: The paper's beta: 0 for no correction, and 1 for a full one.
            is_stored: `bool[..., B]`, false for a step that the buffer has dropped.

        Returns:
            `[..., B]` weights, divided by their maximum over the last axis. The weight is 0 where
            `is_stored` is false.
        """
        log_priority = jnp.log(self.tree.get(index))
        min_log_priority = jnp.where(is_stored, log_priority, jnp.inf).min(axis=-1, keepdims=True)
        return jnp.where(is_stored, jnp.exp(exponent * (min_log_priority - log_priority)), 0.0)

    def _set_priorities(self, index: Array, priority: Array) -> Self:
        tree = self.tree.set(index, priority, lambda children: children.sum(axis=1))
        return self.replace(tree=tree)

"""A segment tree with a large fan-out, in which each node is a reduction of its children."""

from collections.abc import Callable
from typing import Self

import jax.numpy as jnp
from flax import struct
from jax import Array

from purejaxrl.validation import ceil_divide

# The children of a node fill one cache line, and a million leaves need five levels.
_FANOUT_BITS = 4
FANOUT = 2**_FANOUT_BITS


class SegmentTree(struct.PyTreeNode):
    """A tree whose parents are recomputed from their children, so rounding errors do not add up.

    Attributes:
        levels: One `[parent count, FANOUT, ...]` array per level, starting with the leaves.
    """

    levels: tuple[Array, ...]

    @classmethod
    def full(cls, leaf_count: int, fill_value: Array) -> Self:
        """Returns a tree with `fill_value`, the identity of its reduction, at every node."""
        levels: list[Array] = []
        node_count = leaf_count
        while not levels or node_count > 1:
            node_count = ceil_divide(node_count, FANOUT)
            levels.append(jnp.broadcast_to(fill_value, (node_count, FANOUT, *fill_value.shape)))
        return cls(tuple(levels))

    def get(self, index: Array) -> Array:
        """Returns the values of the leaves at `index`."""
        return self.levels[0][index >> _FANOUT_BITS, index & (FANOUT - 1)]

    def set(self, index: Array, values: Array, reduce_children: Callable[[Array], Array]) -> Self:
        """Sets leaves, and recomputes their ancestors.

        Args:
            index: `[B]`, the leaf indices.
            values: `[B, ...]`, the new values of the leaves.
            reduce_children: Maps `[B, FANOUT, ...]` children to their `[B, ...]` parents.

        Returns:
            The updated tree.
        """
        levels = []
        for level in self.levels:
            index, child_index = index >> _FANOUT_BITS, index & (FANOUT - 1)
            levels.append(level.at[index, child_index].set(values))
            values = reduce_children(levels[-1][index])
        return self.replace(levels=tuple(levels))

    def find_leaves(self, count: int, select_child: Callable[[int, Array], Array]) -> Array:
        """Follows `count` paths from the root to a leaf.

        Args:
            count: The number of paths.
            select_child: Maps a depth and `[count, FANOUT, ...]` children to `[count]` indices
                of the children to follow.

        Returns:
            `[count]` leaf indices.
        """
        index = jnp.zeros(count, jnp.int32)
        for depth, level in enumerate(reversed(self.levels)):
            index = index * FANOUT + jnp.int32(select_child(depth, level[index]))
        return index

"""Storage for observations and action masks as flat rows, with booleans packed into bits."""

import math
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from purejaxrl._jax.compilation import prevent_cpu_fusion
from purejaxrl.envs import View

# With fewer booleans in a row, the time that packing costs outweighs the memory that it saves.
MIN_PACKED_SIZE = 64
_BIT_MASKS = 1 << np.arange(32, dtype=np.uint32)[None, None]


class ObservationStorage(struct.PyTreeNode):
    """An array of views. `read` returns exactly the values and dtypes that were written.

    Attributes:
        data: A `View` whose leaves are `[capacity, width]`, with one flattened row per view.
        shape_dtypes: The unpacked shape and dtype of each leaf of a single view.
    """

    data: View
    shape_dtypes: tuple[jax.ShapeDtypeStruct, ...] = struct.field(pytree_node=False)

    @classmethod
    def empty(cls, template: View, capacity: int) -> Self:
        """Returns zeroed storage for `capacity` views shaped like the `[B]` views in `template`."""
        storage = jax.eval_shape(cls.from_view, template)
        return jax.tree.map(lambda rows: jnp.zeros((capacity, rows.shape[1]), rows.dtype), storage)

    @classmethod
    def from_view(cls, view: View) -> Self:
        """Returns storage that holds exactly the `[B]` views in `view`."""
        shape_dtypes = tuple(
            jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype) for leaf in jax.tree.leaves(view)
        )
        return cls(jax.tree.map(_pack_rows, view), shape_dtypes)

    def write(self, index: Array, view: View) -> Self:
        """Writes `[B]` views at `[B]` indices. A write at an out-of-bounds index is dropped."""
        data = jax.tree.map(
            lambda rows, leaf: rows.at[index].set(_pack_rows(leaf), mode="drop"), self.data, view
        )
        return self.replace(data=data)

    def read(self, index: Array) -> View:
        """Returns the views at `[B]` indices."""
        leaves, structure = jax.tree.flatten(self.data)
        unpacked_leaves = [
            _unpack_rows(rows[index], shape_dtype)
            for rows, shape_dtype in zip(leaves, self.shape_dtypes, strict=True)
        ]
        return jax.tree.unflatten(structure, unpacked_leaves)


def _pack_rows(array: Array) -> Array:
    """Flattens `[B, ...]` to `[B, width]`, and packs long boolean rows into uint32 words.

    A CPU gathers and unpacks words several times faster than the bytes of `jnp.packbits`.
    """
    rows = array.reshape(len(array), -1)
    if rows.dtype != bool or rows.shape[1] < MIN_PACKED_SIZE:
        return rows
    bits = jnp.pad(rows, [(0, 0), (0, -rows.shape[1] % 32)]).reshape(len(rows), -1, 32)
    return jnp.sum(bits * _BIT_MASKS, axis=2, dtype=jnp.uint32)


def _unpack_rows(rows: Array, shape_dtype: jax.ShapeDtypeStruct) -> Array:
    """Restores packed `[B, width]` rows to `[B, *shape_dtype.shape]` in the original dtype."""
    if rows.dtype != shape_dtype.dtype:
        # If it were fused with the reshape, this would need a division for each bit's index.
        bits = prevent_cpu_fusion(rows[..., None] & _BIT_MASKS != 0)
        rows = prevent_cpu_fusion(bits.reshape(len(rows), -1))[:, : math.prod(shape_dtype.shape)]
    return rows.reshape(len(rows), *shape_dtype.shape)

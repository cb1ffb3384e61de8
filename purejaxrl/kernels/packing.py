"""Packs the small arrays of a pytree into one int32 array, which a kernel takes as one pointer."""

import itertools
import math

import jax
import jax.numpy as jnp
from jax import Array

from purejaxrl.kernels.translation.expressions import is_key_dtype
from purejaxrl.type_aliases import PyTree

FLOAT_SCALAR = jax.ShapeDtypeStruct((), jnp.float32)


def get_row_types(tree: PyTree, batch_rank: int = 1) -> PyTree:
    """Returns the shapes and dtypes of `tree`, without each array's first `batch_rank` axes."""
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[batch_rank:], x.dtype), tree)


def count_fields(row_types: PyTree) -> int:
    """Returns the number of int32 fields that one row takes. A key takes two."""
    return sum(x.size * (2 if is_key_dtype(x.dtype) else 1) for x in jax.tree.leaves(row_types))


def pack_fields(tree: PyTree, batch_shape: tuple[int, ...] = ()) -> Array:
    """Returns `[*batch_shape, ...]` arrays as int32 `[*batch_shape, fields]`.

    A float keeps its bits, and an integer or boolean its value. An empty pytree gives one unused
    field, since a kernel cannot take an empty buffer.
    """

    def encode_array(array: Array) -> Array:
        array = jax.random.key_data(array) if is_key_dtype(array.dtype) else jnp.asarray(array)
        is_float = jnp.issubdtype(array.dtype, jnp.floating)
        encoded = array.view(jnp.int32) if is_float else array.astype(jnp.int32)
        return encoded.reshape(*batch_shape, array.size // math.prod(batch_shape))

    arrays = jax.tree.leaves(tree) or [jnp.zeros(batch_shape, jnp.int32)]
    return jnp.concatenate([encode_array(array) for array in arrays], axis=-1)


def unpack_fields(fields: Array, row_types: PyTree) -> PyTree:
    """Decodes the result of `pack_fields` as a pytree like `row_types`, with batch axes first."""
    leaves, structure = jax.tree.flatten(row_types)
    offsets = itertools.accumulate(map(count_fields, leaves), initial=0)

    def decode_array(row_type: jax.ShapeDtypeStruct, bounds: tuple[int, int]) -> Array:
        array, shape = fields[..., slice(*bounds)], (*fields.shape[:-1], *row_type.shape)
        if is_key_dtype(row_type.dtype):
            words = array.astype(jnp.uint32).reshape(*shape, 2)
            return jax.random.wrap_key_data(words, impl="threefry2x32")
        is_float = jnp.issubdtype(row_type.dtype, jnp.floating)
        return (array.view if is_float else array.astype)(row_type.dtype).reshape(shape)

    return jax.tree.unflatten(structure, map(decode_array, leaves, itertools.pairwise(offsets)))

"""The product of a boolean matrix and a kernel on a CPU, at a cost set by the true entries.

The product is a sum of the kernel's rows, and its gradient adds to those rows. The true entries are
counted on every call, and a matrix that has too many uses the dense product.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from purejaxrl._jax.linear_maps import define_matrix_product
from purejaxrl.validation import ceil_divide

# For a smaller matrix, finding the true entries costs more than it saves.
MIN_ROW_COUNT = 32
MIN_MULTIPLY_ADDS = 2**20
MIN_COLUMN_COUNT = 256
# The dense product is faster if more than this fraction of any row is true.
MAX_DENSITY = 1 / 6
# The number of kernel rows that one pass over the outputs adds.
_ROWS_PER_PASS = 4
_BITS_PER_BYTE, _BYTES_PER_WORD = 8, 4
_BITS_PER_WORD = _BITS_PER_BYTE * _BYTES_PER_WORD


class _TrueEntries(NamedTuple):
    """The true entries of a `[B, I]` matrix. `columns` is all padding unless `is_sparse`."""

    is_sparse: Array  # bool []
    max_count: Array  # int32 [], the largest number in any row
    columns: Array  # int32 [capacity, B], each row's column indices, padded with I


def should_use_sparse_product(inputs: Array, output_count: int) -> bool:
    """Returns whether the type of `[B, I]` `inputs` suits `multiply_boolean_matrix`."""
    row_count, column_count = inputs.shape
    is_large = row_count >= MIN_ROW_COUNT and column_count >= MIN_COLUMN_COUNT
    # With sharded rows, every iteration of the loops would need a collective.
    is_large &= inputs.size * output_count >= MIN_MULTIPLY_ADDS
    return inputs.dtype == bool and is_large and jax.sharding.get_abstract_mesh().empty


def _multiply(matrix: Array, kernel: Array) -> Array:
    """Returns `matrix @ kernel`, for shapes `[B, I]` and `[I, O]`."""
    entries = _find_true_entries(matrix)

    def add_kernel_rows(pass_index: Array, outputs: Array) -> Array:
        for columns in entries.columns.reshape(-1, _ROWS_PER_PASS, len(matrix))[pass_index]:
            rows = kernel.at[columns].get(mode="clip", wrap_negative_indices=False)
            outputs += jnp.where(columns[:, None] < len(kernel), rows, 0)
        return outputs

    def multiply_sparse() -> Array:
        pass_count = (entries.max_count + _ROWS_PER_PASS - 1) // _ROWS_PER_PASS
        zeros = jnp.zeros((len(matrix), kernel.shape[1]), kernel.dtype)
        return jax.lax.fori_loop(0, pass_count, add_kernel_rows, zeros)

    return jax.lax.cond(
        entries.is_sparse, multiply_sparse, lambda: matrix.astype(kernel.dtype) @ kernel
    )


def _multiply_transposed(matrix: Array, cotangent: Array) -> Array:
    """Returns `matrix.T @ cotangent`, for shapes `[B, I]` and `[B, O]`."""
    entries = _find_true_entries(matrix)

    def add_cotangent(index: Array, gradient: Array) -> Array:
        rows = gradient.at[entries.columns[index]]
        return rows.add(cotangent, mode="drop", wrap_negative_indices=False)

    def multiply_sparse() -> Array:
        zeros = jnp.zeros((matrix.shape[1], cotangent.shape[1]), cotangent.dtype)
        return jax.lax.fori_loop(0, entries.max_count, add_cotangent, zeros)

    def multiply_dense() -> Array:
        return jnp.einsum("bi,bo->io", matrix.astype(cotangent.dtype), cotangent)

    return jax.lax.cond(entries.is_sparse, multiply_sparse, multiply_dense)


multiply_boolean_matrix = define_matrix_product("boolean_matmul", _multiply, _multiply_transposed)


@jax.jit  # so that the actor, the critic and their gradients share one trace
def _find_true_entries(matrix: Array) -> _TrueEntries:
    """Returns the true entries of `matrix`, by clearing one bit of each packed row per iteration.

    XLA merges all calls on the same `matrix`, so an actor and a critic share one loop.
    """
    row_count, column_count = matrix.shape
    words = _pack_rows(matrix)
    segment_size = len(words) * _BYTES_PER_WORD
    capacity = int(column_count * MAX_DENSITY) // _ROWS_PER_PASS * _ROWS_PER_PASS
    max_count = jax.lax.population_count(words).sum(axis=0, dtype=jnp.int32).max()

    def clear_bit(index: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        words, columns = carry
        word, word_index = words[0], jnp.zeros(row_count, jnp.int32)
        for candidate_index, candidate in enumerate(words[1:], start=1):
            word = jnp.where(candidate != 0, candidate, word)
            word_index = jnp.where(candidate != 0, candidate_index, word_index)
        # The index of the lowest set bit, which `words & (words - 1)` clears.
        bit_index = jax.lax.population_count(~word & (word - 1)).astype(jnp.int32)
        byte_index, segment_index = bit_index >> 3, bit_index & 7
        start = jnp.minimum(segment_index * segment_size, column_count - segment_size)
        column = start + word_index * _BYTES_PER_WORD + byte_index
        column = jnp.where(word != 0, column, column_count)
        word_index, column = jax.lax.optimization_barrier((word_index, column))
        is_selected = jnp.arange(len(words))[:, None] == word_index[None]
        return (
            jnp.where(is_selected, words & (words - 1), words),
            jax.lax.dynamic_update_index_in_dim(columns, column, index, 0),
        )

    is_sparse = max_count <= capacity
    padding = jnp.full((capacity, row_count), column_count, jnp.int32)
    trip_count = jnp.where(is_sparse, max_count, 0)
    _, columns = jax.lax.fori_loop(0, trip_count, clear_bit, (words, padding))
    return _TrueEntries(is_sparse, max_count, columns)


def _pack_rows(matrix: Array) -> Array:
    """Returns the bits of each row of a `[B, I]` matrix, as `uint32[ceil(I / 32), B]`.

    A row is split into 8 equal segments, and bit `j` of byte `i` is entry `i` of segment `j`. The
    last segment ends with the row and has its overlap cleared, since padding would not vectorise.
    No other segment overlaps, given `I >= MIN_COLUMN_COUNT`.
    """
    row_count, column_count = matrix.shape
    segment_size = ceil_divide(column_count, _BITS_PER_WORD) * _BYTES_PER_WORD
    packed = jnp.zeros((row_count, segment_size), jnp.uint8)
    for bit_index in range(_BITS_PER_BYTE):
        start = min(bit_index * segment_size, column_count - segment_size)
        segment = matrix[:, start : start + segment_size]
        if overlap := bit_index * segment_size - start:
            segment &= np.arange(segment_size)[None] >= overlap
        packed |= segment.astype(jnp.uint8) << bit_index
    groups = jax.lax.optimization_barrier(packed).reshape(row_count, -1, _BYTES_PER_WORD)
    words = jnp.zeros(groups.shape[1::-1], jnp.uint32)
    for byte_index in range(_BYTES_PER_WORD):
        words |= groups[:, :, byte_index].T.astype(jnp.uint32) << _BITS_PER_BYTE * byte_index
    return jax.lax.optimization_barrier(words)

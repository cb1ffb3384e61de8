"""Reshapes and transposes that XLA does not fuse, which is how a CPU runs them fastest."""

import jax
from jax import Array

CACHE_LINE_ELEMENTS = 16  # of float32


def reshape_unfused(array: Array, shape: tuple[int, ...]) -> Array:
    """Returns `array.reshape(shape)`, which on a CPU is not fused with adjacent arithmetic.

    A fused reshape costs an integer division for each index.
    """
    return jax.lax.platform_dependent(
        array,
        cpu=lambda operand: _reshape_between_barriers(operand, shape),
        default=lambda operand: operand.reshape(shape),
    )


def materialize_transpose(matrix: Array) -> Array:
    """Returns a copy of `matrix.T`, moved in cache-line tiles if those divide its row count."""
    row_count, column_count = matrix.shape
    matrix = jax.lax.optimization_barrier(matrix)
    if row_count % CACHE_LINE_ELEMENTS == 0:
        tiles = matrix.reshape(-1, CACHE_LINE_ELEMENTS, column_count).swapaxes(1, 2)
        matrix = _reshape_between_barriers(tiles.ravel(), tiles.shape)
    return _reshape_between_barriers(matrix.swapaxes(0, 1).ravel(), (column_count, row_count))


def _reshape_between_barriers(array: Array, shape: tuple[int, ...]) -> Array:
    return jax.lax.optimization_barrier(jax.lax.optimization_barrier(array).reshape(shape))

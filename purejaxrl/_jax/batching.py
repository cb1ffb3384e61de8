"""Custom `vmap` rules that keep control flow cheap when its predicate is batched."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from purejaxrl.dtypes import cast_leaves, promote_shapes
from purejaxrl.type_aliases import PyTree


@jax.custom_batching.custom_vmap
def max_over_vmap_axis(bound: Array) -> Array:
    """Returns `bound`, or under `vmap` its maximum over the batch as an unbatched value.

    A loop or conditional with a batched predicate would copy its entire state at every step.
    """
    return bound


@max_over_vmap_axis.def_vmap
def _reduce_vmap_axis(axis_size: int, is_batched: list[bool], bounds: Array) -> tuple[Array, bool]:
    return max_over_vmap_axis(bounds.max(axis=0)), False


def apply_where[Result](
    condition: Array,
    function: Callable[..., Result],
    arguments: tuple[PyTree, ...],
    default: Result,
    chunk_fraction: float = 1 / 32,
) -> Result:
    """Returns `function(*arguments)` if `condition` is true, and otherwise `default`.

    Under `vmap`, `lax.cond` would evaluate `function` for the entire batch. This gives the same
    result, but evaluates only the rows where `condition` is true.

    Args:
        condition: bool `[]`.
        function: The costly computation, such as a reset. It must not close over tracers.
        arguments: The positional arguments of `function`.
        default: A pytree like the result of `function`. The dtypes of the two are promoted.
        chunk_fraction: The fraction of the batch that one loop iteration evaluates.
    """

    @jax.custom_batching.custom_vmap
    def apply_to_rows(*operands: PyTree) -> PyTree:
        return _apply_in_chunks(function, chunk_fraction, *operands)

    @apply_to_rows.def_vmap
    def merge_batch_axes(
        axis_size: int, is_batched: list[PyTree], *operands: PyTree
    ) -> tuple[PyTree, PyTree]:
        def merge_axes(has_vmap_axis: bool, array: Array) -> Array:
            array = array if has_vmap_axis else jnp.broadcast_to(array, (axis_size, *array.shape))
            return jax.lax.collapse(array, 0, 2)

        def split_axes(array: Array) -> Array:
            return array.reshape(axis_size, len(array) // axis_size, *array.shape[1:])

        results = apply_to_rows(*jax.tree.map(merge_axes, tuple(is_batched), operands))
        return jax.tree.map(split_axes, results), jax.tree.map(lambda _: True, results)

    shapes = promote_shapes(*jax.eval_shape(lambda: (function(*arguments), default)))
    default = cast_leaves(default, shapes)
    operands = jax.tree.map(lambda leaf: jnp.asarray(leaf)[None], (condition, arguments, default))
    return jax.tree.map(lambda array: array[0], apply_to_rows(*operands))


class _ChunkLoopState(NamedTuple):
    is_pending: Array  # bool [B], the rows that remain to be evaluated
    results: PyTree  # [B, ...]


def _apply_in_chunks(
    function: Callable[..., PyTree],
    chunk_fraction: float,
    mask: Array,
    arguments: tuple[PyTree, ...],
    defaults: PyTree,
) -> PyTree:
    """Returns `defaults` with each row that `mask` selects replaced by the result of `function`."""
    chunk_size = max(1, int(len(mask) * chunk_fraction))

    def apply_to_chunk(state: _ChunkLoopState) -> _ChunkLoopState:
        (indices,) = jnp.nonzero(state.is_pending, size=chunk_size, fill_value=len(mask))
        chunk = jax.tree.map(lambda array: array.at[indices].get(mode="clip"), arguments)
        updates = _ChunkLoopState(False, jax.vmap(function)(*chunk))  # type: ignore[arg-type]
        return jax.tree.map(functools.partial(_set_rows, indices), state, updates)

    state = _ChunkLoopState(mask, defaults)
    return jax.lax.while_loop(lambda state: state.is_pending.any(), apply_to_chunk, state).results


def _set_rows(indices: Array, array: Array, values: jax.typing.ArrayLike) -> Array:
    return array.at[indices].set(jnp.asarray(values, array.dtype), mode="drop")

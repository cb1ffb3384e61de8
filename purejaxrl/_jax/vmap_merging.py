"""Batching of an operation that has no batching rule, but accepts a leading batch axis."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array


def call_with_merged_vmap_axes(
    function: Callable[..., Sequence[Array]], inputs: Sequence[Array]
) -> list[Array]:
    """Calls `function` once, with the axes of all enclosing `vmap`s merged into one leading axis.

    Args:
        function: Maps `[R, ...]` arrays to `[R, ...]` arrays. `R` is 1 outside any `vmap`.
        inputs: Its arguments, without that axis.

    Returns:
        Its results, without that axis.
    """
    batched_function = jax.custom_batching.custom_vmap(function)

    @batched_function.def_vmap
    def merge_vmap_axis(
        axis_size: int, is_batched: Sequence[bool], *arrays: Array
    ) -> tuple[list[Array], list[bool]]:
        def merge_leading_axes(array: Array, has_axis: bool) -> Array:
            array = array if has_axis else jax.lax.broadcast(array, (axis_size,))
            return jax.lax.collapse(array, 0, 2)

        outputs = batched_function(*map(merge_leading_axes, arrays, is_batched))
        split_outputs = [output.reshape(axis_size, -1, *output.shape[1:]) for output in outputs]
        return split_outputs, [True] * len(outputs)

    outputs = batched_function(*(jnp.asarray(array)[None] for array in inputs))
    return [output[0] for output in outputs]

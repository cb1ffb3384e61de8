"""Dtype promotion that represents every value of an environment's states and observations."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct
from jax.typing import ArrayLike, DTypeLike

from purejaxrl.type_aliases import PyTree


def is_key(value: ArrayLike) -> bool:
    """Returns whether `value` is a typed PRNG key array."""
    return jnp.issubdtype(jax.typeof(value).dtype, jax.dtypes.prng_key)


def promote_shapes(initial: PyTree, stepped: PyTree) -> PyTree:
    """Returns the shapes of `stepped`, with dtypes that also represent the leaves of `initial`.

    A weakly typed leaf of `initial`, such as a Python 0, takes the dtype of the matching leaf of
    `stepped` if both are of the same kind.
    """
    leaves, structure = jax.tree.flatten(stepped)
    promoted = [
        ShapeDtypeStruct(leaf.shape, _promote_dtype(initial_leaf, leaf.dtype))
        for initial_leaf, leaf in zip(jax.tree.leaves(initial), leaves, strict=True)
    ]
    return jax.tree.unflatten(structure, promoted)


def cast_leaves[Tree](tree: Tree, shapes: PyTree) -> Tree:
    """Returns `tree` with the dtypes of the matching leaves of `shapes`."""
    return jax.tree.map(lambda array, shape: cast_leaf(array, shape.dtype), tree, shapes)


def cast_leaf(leaf: Array, dtype: DTypeLike) -> Array:
    """Returns `leaf` as an array of `dtype`. A PRNG key keeps its implementation."""
    return leaf if jnp.issubdtype(dtype, jax.dtypes.prng_key) else jnp.asarray(leaf, dtype)


def find_stable_shapes(
    trace_step: Callable[[PyTree], tuple[PyTree, ...]], observation: PyTree, state: PyTree
) -> tuple[PyTree, PyTree]:
    """Returns the shapes of the observation and state, with dtypes that no later step widens.

    Args:
        trace_step: Maps the shapes of a state to those of the results of gymnax 1.x's `step`.
        observation: The shapes of the initial observation.
        state: The shapes of the initial state.
    """
    observation = jax.tree.map(lambda leaf: ShapeDtypeStruct(leaf.shape, leaf.dtype), observation)
    while True:  # This terminates because dtypes only widen, and there are finitely many.
        next_observation, next_state, *_, info = trace_step(state)
        observation = promote_shapes(observation, next_observation)
        observation = promote_shapes(observation, info["final_observation"])
        next_state = promote_shapes(state, next_state)
        if _list_types(next_state) == _list_types(state):
            return observation, next_state
        state = next_state


def _list_types(shapes: PyTree) -> list[tuple[np.dtype, bool]]:
    return [(leaf.dtype, leaf.weak_type) for leaf in jax.tree.leaves(shapes)]


def _promote_dtype(initial: ShapeDtypeStruct, stepped_dtype: np.dtype) -> np.dtype:
    if initial.dtype == stepped_dtype:
        return stepped_dtype
    if initial.weak_type:
        return jnp.result_type(initial.dtype.type(0).item(), stepped_dtype)
    dtypes = initial.dtype, stepped_dtype
    promoted = jnp.result_type(*dtypes)
    integer_sizes = [dtype.itemsize for dtype in dtypes if jnp.issubdtype(dtype, jnp.integer)]
    # JAX promotes int32 with float16 to float16, which represents integers only up to 2048.
    if jnp.issubdtype(promoted, jnp.floating) and max(integer_sizes, default=0) > 1:
        return jnp.promote_types(promoted, jnp.float32)
    return promoted

"""Packs the small arrays of a loop's carry into one vector for each dtype, on a GPU.

XLA launches a kernel to write each array of a carry, and often another to copy its old value. One
kernel writes a whole packed vector, and the slices that unpack it fuse into their consumers.
"""

import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend import core

from purejaxrl._jax.compilation import is_gpu_target, iterate_equations

# A packed vector is copied in every step, whereas a separate array is updated in place.
MAX_PACKED_SIZE = 64
_PACKED_DTYPES = (jnp.float32, jnp.int32)


class PackedCarry(NamedTuple):
    """The packed vectors of a carry, and its leaves with None in place of each packed one."""

    vectors: list[Array]
    leaves: list[Array | None]


class CarryPacker[Carry]:
    """Converts carries like `template` to and from a `PackedCarry`, with no change of any value.

    It packs nothing where that would slow a loop whose body is `step_jaxpr`.
    """

    def __init__(self, template: Carry, step_jaxpr: core.Jaxpr) -> None:
        leaves, self._structure = jax.tree.flatten_with_path(template)
        self._types = [jax.typeof(leaf) for _, leaf in leaves]
        index_groups = (
            [index for index, (path, leaf) in enumerate(leaves) if _is_packable(path, leaf, dtype)]
            for dtype in (_PACKED_DTYPES if _should_pack(step_jaxpr) else ())
        )
        self._index_groups = [indices for indices in index_groups if len(indices) > 1]

    def pack(self, carry: Carry) -> PackedCarry:
        """Returns `carry` with its small arrays concatenated."""
        leaves = jax.tree.leaves(carry)
        vectors = [
            jnp.concatenate([jnp.ravel(leaves[index]) for index in indices])
            for indices in self._index_groups
        ]
        for index in itertools.chain(*self._index_groups):
            leaves[index] = None
        return PackedCarry(vectors, leaves)

    def unpack(self, packed: PackedCarry) -> Carry:
        """Returns the carry that `pack` was given."""
        leaves = list(packed.leaves)
        for vector, indices in zip(packed.vectors, self._index_groups, strict=True):
            parts = jax.lax.split(vector, [self._types[index].size for index in indices])
            for index, part in zip(indices, parts, strict=True):
                leaves[index] = part.reshape(self._types[index].shape)
        return jax.tree.unflatten(self._structure, leaves)


def _is_packable(path: tuple[object, ...], leaf: Array, dtype: type) -> bool:
    """Returns whether `leaf` is a small, strongly typed array of `dtype`.

    Only scalars are taken from a field such as `params` or `target_params`. A sliced kernel or bias
    does not fuse into its matrix multiplication, which costs another pass over the activations.
    """
    leaf_type = jax.typeof(leaf)
    is_parameter = any(getattr(entry, "name", "").endswith("params") for entry in path)
    max_size = 1 if is_parameter else MAX_PACKED_SIZE
    return leaf_type.dtype == dtype and not leaf_type.weak_type and 0 < leaf_type.size <= max_size


def _should_pack(step_jaxpr: core.Jaxpr) -> bool:
    """Returns whether the target is a GPU, and the step is neither sharded nor uses Triton.

    Under automatic sharding a vector would join sharded arrays with replicated ones. A slice cannot
    fuse into a Triton kernel, so each of its operands would take one more launch.
    """
    if not is_gpu_target() or jax.sharding.get_abstract_mesh().auto_axes:
        return False
    equations = iterate_equations(step_jaxpr)
    return all(equation.primitive.name != "triton_kernel_call" for equation in equations)

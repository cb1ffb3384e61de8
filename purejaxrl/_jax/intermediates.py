"""The sizes of the arrays that a traced program computes."""

from collections.abc import Collection

import jax

from purejaxrl._jax.compilation import iterate_equations
from purejaxrl.type_aliases import Untyped


def get_max_intermediate_bytes(
    program: jax.stages.Traced, excluded_shapes: Collection[tuple[int, ...]]
) -> int:
    """Returns the size of the largest intermediate array with a shape not in `excluded_shapes`."""
    abstract_values: list[Untyped] = [
        variable.aval
        for equation in iterate_equations(program.jaxpr.jaxpr)
        for variable in equation.outvars
    ]
    sizes = (
        value.size * value.dtype.itemsize
        for value in abstract_values
        if hasattr(value, "dtype") and value.shape not in excluded_shapes
    )
    return max(sizes, default=0)

"""Linear maps whose implementation JAX cannot differentiate, such as a loop with a traced bound.

`custom_vjp` would rule out forward mode and higher derivatives. A linear primitive has both, since
its derivative is itself and its transpose is given.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from purejaxrl.type_aliases import Untyped

type Product = Callable[[Array, Array], Array]


def define_matrix_product(name: str, multiply: Product, multiply_transposed: Product) -> Product:
    """Returns `multiply` as a primitive that supports `vmap` and every mode of differentiation.

    Args:
        name: The name of the primitive in a jaxpr.
        multiply: Computes `matrix @ operand` for a boolean `[M, N]` matrix and an `[N, K]` operand.
        multiply_transposed: Computes `matrix.T @ operand` for an `[M, K]` operand.
    """
    primitive = core.Primitive(name)

    def compute_product(matrix: Array, operand: Array, *, is_transposed: bool) -> Array:
        return (multiply_transposed if is_transposed else multiply)(matrix, operand)

    def infer_type(matrix: ShapedArray, operand: ShapedArray, *, is_transposed: bool) -> Untyped:
        return ShapedArray((matrix.shape[is_transposed], operand.shape[1]), operand.dtype)

    def differentiate_product(tangent: Array, matrix: Array, _: Array, **params: bool) -> Array:
        return primitive.bind(matrix, tangent, **params)

    def transpose_product(
        cotangent: Untyped, matrix: Array, _: Untyped, *, is_transposed: bool
    ) -> tuple[None, Array]:
        cotangent = ad.instantiate_zeros(cotangent)
        return None, primitive.bind(matrix, cotangent, is_transposed=not is_transposed)

    def batch_product(
        arrays: tuple[Array, Array], axes: tuple[int | None, int | None], **params: bool
    ) -> tuple[Array, int]:
        """Loops over the batch, since `vmap` would evaluate both branches of a conditional."""
        batched_arrays = {
            index: jnp.moveaxis(arrays[index], axis, 0)
            for index, axis in enumerate(axes)
            if axis is not None
        }

        def multiply_slices(slices: dict[int, Array]) -> Array:
            return primitive.bind(slices.get(0, arrays[0]), slices.get(1, arrays[1]), **params)

        return jax.lax.map(multiply_slices, batched_arrays), 0

    primitive.def_impl(jax.jit(compute_product, static_argnames="is_transposed"))
    primitive.def_abstract_eval(infer_type)
    mlir.register_lowering(primitive, mlir.lower_fun(compute_product, multiple_results=False))
    ad.defjvp(primitive, None, differentiate_product)
    ad.primitive_transposes[primitive] = transpose_product
    batching.primitive_batchers[primitive] = batch_product
    return lambda matrix, operand: primitive.bind(matrix, operand, is_transposed=False)

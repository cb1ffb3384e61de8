"""A dense layer that trains quickly on every platform."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from purejaxrl.networks.layers.bfloat16 import matmul_bfloat16, should_use_bfloat16
from purejaxrl.networks.layers.sparse import multiply_boolean_matrix, should_use_sparse_product
from purejaxrl.networks.layers.transpose import CACHE_LINE_ELEMENTS, materialize_transpose

# On a CPU, a matrix multiplication with a dimension this small costs less than the call to the
# matrix library. Unrolled over that dimension, it fuses with the adjacent activation.
MAX_UNROLLED_SIZE = 8
# A longer batch is cheap to transpose only if it divides into cache-line tiles.
MAX_UNTILED_TRANSPOSE_ROWS = 512
MIN_NARROWING_FAN_IN = 256


class Dense(nn.Module):
    """An equivalent of `flax.linen.Dense` for `[B, inputs]` arrays, with the same parameters."""

    features: int
    kernel_init: nn.initializers.Initializer = nn.initializers.lecun_normal()
    dtype: str = "float32"  # of the operands; the accumulator and the result are float32

    @nn.compact
    def __call__(self, inputs: Array) -> Array:
        """Returns the `[B, features]` outputs for `[B, inputs]`."""
        shape = (inputs.shape[-1], self.features)
        kernel = self.param("kernel", self.kernel_init, shape, jnp.float32)
        bias = self.param("bias", nn.initializers.zeros, (self.features,), jnp.float32)
        uses_bfloat16 = should_use_bfloat16(kernel, self.dtype)
        if not uses_bfloat16 and should_use_sparse_product(inputs, self.features):
            return jax.lax.platform_dependent(
                inputs,
                kernel,
                bias,
                cpu=lambda x, kernel, bias: multiply_boolean_matrix(x, kernel) + bias[None],
                default=lambda x, kernel, bias: apply_affine(x.astype(kernel.dtype), kernel, bias),
            )
        inputs = inputs.astype(kernel.dtype)
        if uses_bfloat16:
            return matmul_bfloat16(inputs, kernel) + bias[None]
        return jax.lax.platform_dependent(
            inputs, kernel, bias, cpu=apply_affine_on_cpu, default=apply_affine
        )


def apply_affine(inputs: Array, kernel: Array, bias: Array) -> Array:
    """Returns `inputs @ kernel + bias`, for shapes `[B, I]`, `[I, O]` and `[O]`."""
    return inputs @ kernel + bias[None]


def apply_affine_on_cpu(inputs: Array, kernel: Array, bias: Array) -> Array:
    """Returns `inputs @ kernel + bias`, as XLA's CPU backend runs and differentiates it fastest."""
    row_count, (fan_in, fan_out) = len(inputs), kernel.shape
    if fan_out <= MAX_UNROLLED_SIZE:
        return jnp.stack([inputs @ kernel[:, i] + bias[i] for i in range(fan_out)], axis=1)
    if fan_in >= max(MIN_NARROWING_FAN_IN, 2 * fan_out) and row_count >= fan_out:
        return _apply_narrowing_layer(inputs, kernel, bias)
    is_transpose_cheap = (
        row_count <= MAX_UNTILED_TRANSPOSE_ROWS or row_count % CACHE_LINE_ELEMENTS == 0
    )
    if fan_in <= MAX_UNROLLED_SIZE or (fan_in <= fan_out and is_transpose_cheap):
        return _apply_widening_layer(inputs, kernel, bias)
    return apply_affine(inputs, kernel, bias)


@jax.custom_jvp
def _apply_widening_layer(inputs: Array, kernel: Array, bias: Array) -> Array:
    if len(kernel) > MAX_UNROLLED_SIZE:
        return apply_affine(inputs, kernel, bias)
    return sum((inputs[:, i, None] * kernel[None, i] for i in range(len(kernel))), bias[None])


@_apply_widening_layer.defjvp
def _differentiate_widening_layer(
    primals: tuple[Array, ...], tangents: tuple[Array, ...]
) -> tuple[Array, Array]:
    """Transposes the inputs, since XLA's fast CPU matmul cannot contract axis 0 of both operands.

    A row of ones makes the bias's gradient a matrix multiplication too. In an unrolled layer it is
    part of the one that gives the kernel's gradient.
    """
    (inputs, kernel, _), (input_tangent, kernel_tangent, bias_tangent) = primals, tangents
    ones = jnp.ones((1, len(inputs)), inputs.dtype)
    if len(kernel) <= MAX_UNROLLED_SIZE:
        augmented_inputs = jnp.concatenate([inputs.T, ones])
        operand_pairs = [(augmented_inputs, jnp.concatenate([kernel_tangent, bias_tangent[None]]))]
    else:
        operand_pairs = [
            (materialize_transpose(inputs), kernel_tangent),
            (ones, bias_tangent[None]),
        ]
    terms = (jnp.einsum("ib,io->bo", *operands) for operands in operand_pairs)
    return _apply_widening_layer(*primals), sum(terms, input_tangent @ kernel)


_apply_narrowing_layer = jax.custom_jvp(apply_affine)


@_apply_narrowing_layer.defjvp
def _differentiate_narrowing_layer(
    primals: tuple[Array, ...], tangents: tuple[Array, ...]
) -> tuple[Array, Array]:
    """Transposes the outputs, since XLA's fast CPU matmul cannot contract axis 0 of both operands.

    The outputs are far fewer than the inputs, and so cheaper to transpose.
    """
    (inputs, kernel, _), (input_tangent, kernel_tangent, bias_tangent) = primals, tangents
    columns = jnp.einsum("oi,bi->ob", materialize_transpose(kernel_tangent), inputs)
    outputs = apply_affine(*primals)
    return outputs, apply_affine(input_tangent, kernel, bias_tangent) + materialize_transpose(
        columns
    )

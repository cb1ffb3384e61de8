"""Matrix multiplication of bfloat16 operands, with float32 accumulation, results and gradients."""

import functools
from pathlib import Path

import jax
import jax.numpy as jnp
from jax import Array

from purejaxrl._jax.compilation import get_target_device
from purejaxrl.networks.layers.transpose import materialize_transpose

# In a narrower layer, such as one on raw CartPole observations, bfloat16 loses precision and saves
# no time.
MIN_WIDTH = 32
CPU_INFO_PATH = Path("/proc/cpuinfo")


def should_use_bfloat16(kernel: Array, dtype: str) -> bool:
    """Returns whether a layer with this `[..., O]` `kernel` and `dtype` uses bfloat16 operands."""
    output_count = kernel.shape[-1]
    is_wide = min(kernel.size // output_count, output_count) >= MIN_WIDTH
    return dtype == "bfloat16" and is_wide and is_bfloat16_native()


def is_bfloat16_native() -> bool:
    """Returns whether the target device is an accelerator, or a CPU known to have AVX512-BF16.

    XLA emulates bfloat16 on a CPU without such instructions, at about half the speed of float32.
    """
    return get_target_device().platform != "cpu" or _has_cpu_flag("avx512_bf16", CPU_INFO_PATH)


@functools.cache
def _has_cpu_flag(flag: str, cpu_info_path: Path) -> bool:
    """Returns whether Linux's `cpu_info_path` lists `flag`, and False if it cannot be read."""
    try:
        return flag.encode() in cpu_info_path.read_bytes().split()
    except OSError:
        return False


@jax.custom_vjp
def matmul_bfloat16(inputs: Array, kernel: Array) -> Array:
    """Returns the float32 `[B, O]` result of `[B, I]` `inputs` times an `[I, O]` `kernel`."""
    return jax.lax.platform_dependent(inputs, kernel, cpu=_dot_on_cpu, default=_dot)


def _matmul_forward(inputs: Array, kernel: Array) -> tuple[Array, tuple[Array, Array]]:
    return matmul_bfloat16(inputs, kernel), (inputs, kernel)


def _matmul_backward(residuals: tuple[Array, Array], cotangent: Array) -> tuple[Array, Array]:
    """Rounds `cotangent` too. JAX's rule would keep it, and both multiplications, in float32."""
    return jax.lax.platform_dependent(
        *residuals, cotangent, cpu=_compute_gradients_on_cpu, default=_compute_gradients
    )


matmul_bfloat16.defvjp(_matmul_forward, _matmul_backward)


def _compute_gradients(inputs: Array, kernel: Array, cotangent: Array) -> tuple[Array, Array]:
    return _dot(cotangent, kernel.T), _dot(inputs.T, cotangent)


def _compute_gradients_on_cpu(
    inputs: Array, kernel: Array, cotangent: Array
) -> tuple[Array, Array]:
    """Copies as few elements as it can, since a CPU is slow on a transposed bfloat16 operand."""
    input_grad = _dot_on_cpu(cotangent, materialize_transpose(kernel))
    if inputs.size <= cotangent.size + kernel.size:
        return input_grad, _dot_on_cpu(materialize_transpose(inputs), cotangent)
    return input_grad, materialize_transpose(_dot_on_cpu(materialize_transpose(cotangent), inputs))


def _dot(left: Array, right: Array) -> Array:
    left, right = left.astype(jnp.bfloat16), right.astype(jnp.bfloat16)
    return jnp.dot(left, right, preferred_element_type=jnp.float32)


def _dot_on_cpu(left: Array, right: Array) -> Array:
    """Casts behind barriers, or XLA fuses the casts into the multiplication at half the speed."""
    left = jax.lax.optimization_barrier(left.astype(jnp.bfloat16))
    right = jax.lax.optimization_barrier(right.astype(jnp.bfloat16))
    return _dot(left, right)

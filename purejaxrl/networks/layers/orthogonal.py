"""Orthogonal initialisation that a GPU computes for thousands of seeds at once."""

import math
from collections.abc import Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from purejaxrl._jax.compilation import is_gpu_target
from purejaxrl.type_aliases import PRNGKey


def orthogonal(gain: float = 1.0) -> nn.initializers.Initializer:
    """Returns flax's orthogonal initialiser, or on a GPU one that gives the same weights."""

    def init(
        key: PRNGKey,
        shape: Sequence[int],
        dtype: DTypeLike | None = jnp.float32,
        out_sharding: object = None,
    ) -> Array:
        if not is_gpu_target():
            return nn.initializers.orthogonal(gain)(key, shape, dtype)
        fan_in, fan_out = math.prod(shape[:-1]), shape[-1]
        samples = jax.random.normal(key, sorted((fan_in, fan_out), reverse=True), dtype)
        basis = _orthonormalize(samples)
        return gain * (basis if fan_in >= fan_out else basis.T).reshape(shape)

    return init


@jax.default_matmul_precision("highest")
def _orthonormalize(matrix: Array) -> Array:
    """Returns the Q of a tall matrix's QR factorisation in which R's diagonal is positive.

    cuSOLVER multiplies Householder reflections out for one matrix at a time, even under `vmap`.
    Their product is also `I - V T V'` with a triangular `T`, and that takes a few batched kernels.
    """
    packed, scales = jnp.linalg.qr(matrix, mode="raw")
    identity = jnp.eye(len(matrix), len(scales), dtype=matrix.dtype)
    vectors = jnp.tril(packed.T, -1) + identity
    scaled_gram, top_rows = scales[:, None] * (vectors.T @ vectors), vectors[: len(scales)]
    coefficients = jax.scipy.linalg.solve_triangular(
        scaled_gram, scales[:, None] * top_rows.T, unit_diagonal=True
    )
    return (identity - vectors @ coefficients) * jnp.copysign(1, packed.diagonal())[None]

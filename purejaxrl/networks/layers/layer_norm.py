"""Layer normalisation that trains quickly on every platform."""

import functools
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

EPSILON = 1e-6
# A CPU sums rows several times faster as a matrix-vector multiplication than as a reduction.
_dot = functools.partial(jnp.dot, precision="highest")


class LayerNorm(nn.Module):
    """An equivalent of `flax.linen.LayerNorm` over the last axis, with the same parameters."""

    @nn.compact
    def __call__(self, inputs: Array) -> Array:
        """Returns the normalised `[..., features]` `inputs`, in the same shape."""
        size = inputs.shape[-1]
        scale = self.param("scale", nn.initializers.ones, (size,), jnp.float32)
        bias = self.param("bias", nn.initializers.zeros, (size,), jnp.float32)
        return _normalize(inputs.reshape(-1, size), scale, bias).reshape(inputs.shape)


class _Residuals(NamedTuple):
    """The values that the forward pass of `_normalize` saves for its backward pass."""

    standardized: Array
    inverse_std: Array
    scale: Array


@jax.custom_vjp
def _normalize(rows: Array, scale: Array, bias: Array) -> Array:
    return _normalize_forward(rows, scale, bias)[0]


def _normalize_forward(rows: Array, scale: Array, bias: Array) -> tuple[Array, _Residuals]:
    mean_weights = jnp.full_like(scale, 1 / len(scale))
    centered = rows - _dot(rows, mean_weights)[:, None]
    inverse_std = jax.lax.rsqrt(_dot(centered**2, mean_weights) + EPSILON)[:, None]
    standardized = centered * inverse_std
    return standardized * scale[None] + bias[None], _Residuals(standardized, inverse_std, scale)


def _normalize_backward(residuals: _Residuals, cotangent: Array) -> tuple[Array, Array, Array]:
    standardized, inverse_std, scale = residuals
    row_scale_grads, ones = cotangent * standardized, jnp.ones(len(cotangent), cotangent.dtype)
    mean_term = _dot(cotangent, scale / len(scale))[:, None]
    variance_term = _dot(row_scale_grads, scale / len(scale))[:, None]
    row_grads = inverse_std * (cotangent * scale[None] - mean_term - standardized * variance_term)
    return row_grads, _dot(ones, row_scale_grads), _dot(ones, cotangent)


_normalize.defvjp(_normalize_forward, _normalize_backward)

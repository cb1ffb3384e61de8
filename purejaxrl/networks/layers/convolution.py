"""A 2-D convolution that trains quickly on every platform."""

import functools
import itertools

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from purejaxrl.networks.layers.bfloat16 import matmul_bfloat16, should_use_bfloat16
from purejaxrl.networks.layers.transpose import reshape_unfused


class Conv(nn.Module):
    """An equivalent of `flax.linen.Conv` for square kernels, with the same parameters."""

    features: int
    kernel_size: int = 3
    stride: int = 1
    padding: str = "VALID"
    kernel_init: nn.initializers.Initializer = nn.initializers.lecun_normal()
    dtype: str = "float32"  # of the operands; the result is float32

    @nn.compact
    def __call__(self, images: Array) -> Array:
        """Returns the `[B, H', W', features]` outputs for `[B, H, W, C]` `images`."""
        window = (self.kernel_size, self.kernel_size)
        shape = (*window, images.shape[-1], self.features)
        kernel = self.param("kernel", self.kernel_init, shape, jnp.float32)
        bias = self.param("bias", nn.initializers.zeros, (self.features,), jnp.float32)
        pads = jax.lax.padtype_to_pads(images.shape[1:3], window, (self.stride,) * 2, self.padding)
        dtype = "bfloat16" if should_use_bfloat16(kernel, self.dtype) else "float32"
        outputs = jax.lax.platform_dependent(
            jnp.pad(images.astype(kernel.dtype), [(0, 0), *pads, (0, 0)]),
            kernel,
            cpu=functools.partial(convolve_patches, stride=self.stride, dtype=dtype),
            default=functools.partial(convolve_natively, stride=self.stride, dtype=dtype),
        )
        return (outputs.reshape(-1, self.features) + bias[None]).reshape(outputs.shape)


def convolve_natively(images: Array, kernel: Array, stride: int, dtype: str = "float32") -> Array:
    """Returns the unpadded convolution of `images` with `kernel`, by XLA's native operation."""
    return jax.lax.conv_general_dilated(
        images.astype(dtype),
        kernel.astype(dtype),
        (stride, stride),
        "VALID",
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
    ).astype(jnp.float32)


def convolve_patches(images: Array, kernel: Array, stride: int, dtype: str = "float32") -> Array:
    """Returns the unpadded convolution of `images` with `kernel`, as one matrix multiplication.

    This is im2col, whose gradients XLA's CPU backend computes far faster than a convolution's.
    """
    kernel_size, feature_count = kernel.shape[0], kernel.shape[-1]
    row_count, column_count = (extent - kernel_size + 1 for extent in images.shape[1:3])
    shifted_images = [
        images[:, top : top + row_count : stride, left : left + column_count : stride]
        for top, left in itertools.product(range(kernel_size), repeat=2)
    ]
    patches = jnp.concatenate(shifted_images, axis=-1)
    patch_rows = reshape_unfused(patches, (-1, patches.shape[-1]))
    matmul = matmul_bfloat16 if dtype == "bfloat16" else jnp.matmul
    outputs = matmul(patch_rows, kernel.reshape(-1, feature_count))
    return outputs.reshape(*patches.shape[:-1], feature_count)

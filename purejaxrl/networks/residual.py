"""Residual torsos for board games.

Each residual block is initialised near the identity, so no normalisation layer is needed.
"""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from purejaxrl.errors import ConfigError
from purejaxrl.networks.layers.convolution import Conv
from purejaxrl.networks.layers.dense import Dense
from purejaxrl.networks.torsos import (
    added_field,
    flatten_observations,
    resolve_added_dtype,
    resolve_dtype_name,
    set_frozen_fields,
)
from purejaxrl.type_aliases import Observation
from purejaxrl.validation import validate_int

_HE_INIT = nn.initializers.variance_scaling(2.0, "fan_in", "normal")
_BLOCK_OUTPUT_INIT = nn.initializers.variance_scaling(0.1, "fan_in", "normal")
_HEAD_CHANNELS = 8


class ResMLP(nn.Module):
    """A residual multilayer perceptron. On a CPU it is the better torso for board games.

    Attributes:
        width: The width of every layer.
        blocks: The number of residual blocks, of two dense layers each.
        dtype: The operand dtype of matrix multiplications: float32 or bfloat16. Parameters stay
            float32.

    Raises:
        ConfigError: If `width` is below 1, `blocks` is below 0, or `dtype` is unknown.
    """

    width: int = 256
    blocks: int = 2
    dtype: str = "float32"

    def __post_init__(self) -> None:
        set_frozen_fields(
            self,
            width=validate_int("width", self.width),
            blocks=validate_int("blocks", self.blocks, minimum=0),
            dtype=resolve_dtype_name(self.dtype),
        )
        super().__post_init__()

    @nn.compact
    def __call__(self, observations: Observation) -> Array:
        """Computes the features of a batch.

        Args:
            observations: A pytree of `[B, ...]` arrays.

        Returns:
            The `[B, width]` features.
        """
        features = Dense(self.width, _HE_INIT, self.dtype)(flatten_observations(observations))
        for _ in range(self.blocks):
            hidden = Dense(self.width, _HE_INIT, self.dtype)(jax.nn.relu(features))
            features += Dense(self.width, _BLOCK_OUTPUT_INIT, self.dtype)(jax.nn.relu(hidden))
        return jax.nn.relu(features)


class ResNet(nn.Module):
    """AlphaZero's residual tower of 3x3 convolutions, for an `[H, W, C]` observation.

    See Silver et al. (2017), https://arxiv.org/abs/1712.01815. It has no batch normalisation.

    Attributes:
        channels: The number of filters in every convolution of the tower.
        blocks: The number of residual blocks, of two convolutions each.
        dtype: The operand dtype of matrix multiplications: float32 or bfloat16. Parameters stay
            float32.

    Raises:
        ConfigError: If `channels` is below 1, `blocks` is below 0, or `dtype` is unknown.
    """

    channels: int = 64
    blocks: int = 4
    dtype: str = added_field("float32")

    def __post_init__(self) -> None:
        set_frozen_fields(
            self,
            channels=validate_int("channels", self.channels),
            blocks=validate_int("blocks", self.blocks, minimum=0),
            dtype=resolve_added_dtype(self),
        )
        super().__post_init__()

    @nn.compact
    def __call__(self, boards: Array) -> Array:
        """Computes the features of a batch.

        Args:
            boards: A `[B, H, W, C]` array.

        Returns:
            A `[B, 8 * H * W + 2 * channels]` array: 8 local features for each board position,
            followed by the global features.

        Raises:
            ConfigError: If `boards` is not one array of rank 4.
        """
        if getattr(boards, "ndim", None) != 4:
            shapes = jax.tree.map(lambda array: array.shape[1:], boards)
            raise ConfigError(f"torso ResNet needs one [H, W, C] observation, got {shapes}")
        make_conv = functools.partial(Conv, padding="SAME", kernel_init=_HE_INIT, dtype=self.dtype)
        features = make_conv(self.channels)(boards)
        for _ in range(self.blocks):
            hidden = make_conv(self.channels)(jax.nn.relu(features))
            output_layer = make_conv(self.channels, kernel_init=_BLOCK_OUTPUT_INIT)
            features += output_layer(jax.nn.relu(hidden))
        local_features = flatten_observations(
            jax.nn.relu(make_conv(_HEAD_CHANNELS, kernel_size=1)(jax.nn.relu(features)))
        )
        global_layer = Dense(2 * self.channels, _HE_INIT, self.dtype)
        return jnp.concatenate([local_features, jax.nn.relu(global_layer(local_features))], axis=1)

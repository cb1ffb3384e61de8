"""Torsos: flax modules that map a batch of float32 observations to `[B, features]`."""

import dataclasses
import math
from collections.abc import Callable, Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from purejaxrl.errors import ConfigError, resolve_name
from purejaxrl.networks.layers.convolution import Conv
from purejaxrl.networks.layers.dense import Dense
from purejaxrl.networks.layers.layer_norm import LayerNorm
from purejaxrl.networks.layers.orthogonal import orthogonal
from purejaxrl.networks.layers.transpose import reshape_unfused
from purejaxrl.type_aliases import Observation, Setting
from purejaxrl.validation import validate_int

DTYPES = ("float32", "bfloat16")
Activation = str | Callable[[Array], Array]

# JAX's derivative, (1 + y) * (1 - y), saves a second residual array in the forward pass.
_tanh = jax.custom_jvp(jnp.tanh)
_tanh.defjvps(lambda tangent, output, _: tangent * (1 - output * output))

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "tanh": _tanh,
    "relu": jax.nn.relu,
    "leaky_relu": jax.nn.leaky_relu,
    "elu": jax.nn.elu,
    "gelu": jax.nn.gelu,
    "silu": jax.nn.silu,
    "swish": jax.nn.silu,
}

_HIDDEN_INIT = orthogonal(math.sqrt(2))


def added_field[Value](default: Value) -> Value:
    """Declares a field that labels and saved settings omit while it equals `default`.

    A run that was saved without the field therefore still matches its configuration.
    """
    return dataclasses.field(default=default, metadata={"omit_default": True})


class MLP(nn.Module):
    """A multilayer perceptron on the flattened and concatenated arrays of an observation.

    Attributes:
        sizes: The width of each hidden layer. An empty sequence gives a linear model.
        activation: tanh, relu, leaky_relu, elu, gelu, silu or swish; in Python, also a function.
        layer_norm: Whether to apply layer normalisation before each activation.
        dtype: The operand dtype of matrix multiplications: float32 or bfloat16. Parameters stay
            float32.

    Raises:
        ConfigError: If a size is not a positive integer, or `activation` or `dtype` is unknown.
    """

    sizes: Sequence[int] = (64, 64)
    activation: Activation = "tanh"
    layer_norm: bool = False
    dtype: str = added_field("float32")

    def __post_init__(self) -> None:
        set_frozen_fields(
            self,
            sizes=_validate_sizes("sizes", self.sizes),
            activation=_validate_activation(self.activation),
            dtype=resolve_added_dtype(self),
        )
        super().__post_init__()

    @nn.compact
    def __call__(self, observations: Observation) -> Array:
        """Computes the features of a batch.

        Args:
            observations: A pytree of `[B, ...]` arrays.

        Returns:
            The `[B, sizes[-1]]` features, or the flattened observations if `sizes` is empty.
        """
        # A dense layer can skip the false entries of a boolean input.
        flatten = _concatenate_arrays if self.sizes else flatten_observations
        features = flatten(observations)
        for size in self.sizes:
            features = _apply_activation(self, Dense(size, _HIDDEN_INIT, self.dtype)(features))
        return features


class CNN(nn.Module):
    """Convolutions over each `[H, W]` or `[H, W, C]` array of an observation, then dense layers.

    Arrays of any other rank skip the convolutions, and are concatenated with their output.

    Attributes:
        channels: The number of filters in each convolution.
        sizes: The width of each dense layer.
        kernel_size: The side length of the square kernels: one for all layers, or one for each.
        stride: The stride of the convolutions: one for all layers, or one for each.
        padding: "valid" or "same".
        activation: tanh, relu, leaky_relu, elu, gelu, silu or swish; in Python, also a function.
        layer_norm: Whether to apply layer normalisation before each activation. A convolution's
            output is normalised over its channels.
        dtype: The operand dtype of matrix multiplications: float32 or bfloat16. Parameters stay
            float32.

    Raises:
        ConfigError: If a size is not a positive integer, `kernel_size` or `stride` has the wrong
            length, or `padding`, `activation` or `dtype` is unknown.
    """

    channels: Sequence[int] = (16,)
    sizes: Sequence[int] = (128,)
    kernel_size: int | Sequence[int] = 3
    stride: int | Sequence[int] = 1
    padding: str = "valid"
    activation: Activation = "relu"
    layer_norm: bool = False
    dtype: str = added_field("float32")

    def __post_init__(self) -> None:
        channels = _validate_sizes("channels", self.channels)
        set_frozen_fields(
            self,
            channels=channels,
            sizes=_validate_sizes("sizes", self.sizes),
            kernel_size=_broadcast_to_layers("kernel_size", self.kernel_size, len(channels)),
            stride=_broadcast_to_layers("stride", self.stride, len(channels)),
            padding=resolve_name("padding", self.padding, ("valid", "same")),
            activation=_validate_activation(self.activation),
            dtype=resolve_added_dtype(self),
        )
        super().__post_init__()

    @nn.compact
    def __call__(self, observations: Observation) -> Array:
        """Computes the features of a batch.

        Args:
            observations: A pytree of `[B, ...]` arrays, with at least one `[B, H, W]` or
                `[B, H, W, C]` array.

        Returns:
            The `[B, sizes[-1]]` features, or the dense layers' inputs if `sizes` is empty.

        Raises:
            ConfigError: If no array is an image, or a kernel exceeds its unpadded input.
        """
        arrays = jax.tree.leaves(observations)
        if not any(array.ndim in (3, 4) for array in arrays):
            shapes = ", ".join(str(array.shape[1:]) for array in arrays)
            raise ConfigError(f"torso CNN needs an [H, W] or [H, W, C] observation, got {shapes}")
        features = [self._convolve(array) if array.ndim in (3, 4) else array for array in arrays]
        return MLP(self.sizes, self.activation, self.layer_norm, self.dtype)(features)

    @nn.nowrap
    def _convolve(self, images: Array) -> Array:
        images = images.reshape(*images.shape[:3], -1)
        # `__post_init__` has made `kernel_size` and `stride` tuples.
        layers = zip(self.channels, self.kernel_size, self.stride, strict=True)  # type: ignore[arg-type]
        for channels, kernel_size, stride in layers:
            if self.padding == "valid" and kernel_size > min(images.shape[1:3]):
                raise ConfigError(
                    f"kernel_size {kernel_size} exceeds the image size {images.shape[1:3]}"
                )
            layer = Conv(
                channels, kernel_size, stride, self.padding.upper(), _HIDDEN_INIT, self.dtype
            )
            images = layer(images)
            pixels = _apply_activation(self, images.reshape(-1, channels))
            images = reshape_unfused(pixels, (len(images), -1)).reshape(images.shape)
        return images


def flatten_observations(observations: Observation) -> Array:
    """Returns a pytree of `[B, ...]` arrays, flattened and concatenated as `[B, features]`.

    A boolean result is cast to float32.
    """
    features = _concatenate_arrays(observations)
    return features.astype(jnp.float32) if features.dtype == bool else features


def _concatenate_arrays(observations: Observation) -> Array:
    arrays = jax.tree.leaves(observations)
    return jnp.concatenate([array.reshape(len(array), -1) for array in arrays], axis=-1)


def set_frozen_fields(module: nn.Module, **fields: object) -> None:
    """Stores canonical, hashable field values, so that equal modules reuse a compiled program."""
    for name, value in fields.items():
        object.__setattr__(module, name, value)


def resolve_dtype_name(dtype: Setting) -> str:
    """Returns the entry of `DTYPES` for a dtype's name, or for a type such as `jnp.bfloat16`."""
    return resolve_name("dtype", getattr(dtype, "__name__", dtype), DTYPES)


def resolve_added_dtype(torso: nn.Module) -> Setting:
    """Returns the name of `torso.dtype`, if that is declared with `added_field`.

    A `dtype` field that a subclass declares is returned unchanged, as its saved runs record it.
    """
    is_added_field = torso.__dataclass_fields__["dtype"].metadata.get("omit_default")
    return resolve_dtype_name(torso.dtype) if is_added_field else torso.dtype


def get_activation(torso: MLP | CNN) -> Callable[[Array], Array]:
    """Returns the function that `torso.activation` is or names."""
    return torso.activation if callable(torso.activation) else ACTIVATIONS[torso.activation]


def _validate_sizes(name: str, sizes: Setting) -> tuple[int, ...]:
    return tuple(validate_int(name, size) for size in (sizes if jnp.iterable(sizes) else [sizes]))


def _broadcast_to_layers(name: str, value: Setting, layer_count: int) -> tuple[int, ...]:
    values = _validate_sizes(name, value)
    if len(values) not in (1, layer_count):
        raise ConfigError(
            f"{name} needs one value or one for each of {layer_count} layers, got {value}"
        )
    return values if len(values) == layer_count else values * layer_count


def _validate_activation(activation: Activation) -> Activation:
    if callable(activation):
        return activation
    return resolve_name("activation", activation, ACTIVATIONS)


def _apply_activation(torso: MLP | CNN, features: Array) -> Array:
    """Applies the activation of `torso`, after layer normalisation if `torso.layer_norm`."""
    return get_activation(torso)(LayerNorm()(features) if torso.layer_norm else features)

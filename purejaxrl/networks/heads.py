"""Output layers, and the checked call of a torso that may be user-defined."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from purejaxrl.errors import ConfigError, summarize_error
from purejaxrl.networks.layers.dense import Dense
from purejaxrl.networks.layers.orthogonal import orthogonal
from purejaxrl.type_aliases import Observation


def make_head(size: int, gain: float, name: str) -> nn.Module:
    """Returns a linear layer of `size` outputs, initialised orthogonally and scaled by `gain`."""
    return Dense(size, orthogonal(gain), name=name)


def compute_torso_features(name: str, torso: nn.Module, observations: Observation) -> Array:
    """Returns the `[B, features]` output of `torso`, or raises a `ConfigError` that has `name`."""
    try:
        features = torso(observations)
    except (TypeError, AttributeError) as error:
        shapes = jax.tree.map(jnp.shape, observations)
        raise ConfigError(
            f"{name} fails on a batch of shape {shapes}: {summarize_error(error)}"
        ) from error
    if getattr(features, "ndim", None) != 2:
        actual = getattr(features, "shape", type(features).__name__)
        raise ConfigError(f"{name} must return one [batch, features] array, got {actual}")
    return features

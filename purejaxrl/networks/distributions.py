"""The action distributions of an actor-critic.

They have the methods of distrax's classes, which the tests compare them with. Importing distrax
would load TensorFlow Probability, which takes as long as JAX itself.
"""

import math
from typing import Self

import jax
import jax.numpy as jnp
from jax import Array

from purejaxrl.envs import ActionSpace, Discrete
from purejaxrl.type_aliases import PRNGKey, Untyped

_HALF_LOG_2PI = 0.5 * math.log(2 * math.pi)


class DiagonalGaussian:
    """Independent normal distributions over the last axis.

    Args:
        mean: The `[..., A]` means.
        log_std: The `[..., A]` log standard deviations.
    """

    def __init__(self, mean: Array, log_std: Array) -> None:
        self._mean, self._log_std, self._std = mean, log_std, jnp.exp(log_std)

    def mean(self) -> Array:
        """Returns the `[..., A]` mean."""
        return self._mean

    def mode(self) -> Array:
        """Returns the `[..., A]` mode, which is the mean."""
        return self._mean

    def stddev(self) -> Array:
        """Returns the `[..., A]` standard deviation."""
        return self._std

    def sample(self, *, seed: PRNGKey) -> Array:
        """Returns `[..., A]` samples."""
        return self.apply_noise(self.sample_noise(seed))

    def sample_noise(self, key: PRNGKey) -> Array:
        """Returns the standard normal noise of a sample."""
        return jax.random.normal(key, self._mean.shape, self._mean.dtype)

    def apply_noise(self, noise: Array) -> Array:
        """Returns the sample for the result of `sample_noise`."""
        return self._std * noise + self._mean

    def log_prob(self, value: Array) -> Array:
        """Returns the `[...]` log densities of `[..., A]` values."""
        standardized = (value - self._mean) / self._std
        return jnp.sum(-0.5 * jnp.square(standardized) - (_HALF_LOG_2PI + self._log_std), axis=-1)

    def entropy(self) -> Array:
        """Returns the `[...]` entropies in nats."""
        return jnp.sum(0.5 + _HALF_LOG_2PI + self._log_std, axis=-1)

    def kl_divergence(self, other: Self) -> Array:
        """Returns the `[...]` values of KL(self || other)."""
        log_ratio = self._log_std - other._log_std
        shift = (self._mean - other._mean) * jnp.exp(-other._log_std)
        # Not `expm1`, which a CPU does not vectorise.
        return jnp.sum((jnp.exp(2 * log_ratio) - 1 + shift**2) / 2 - log_ratio, axis=-1)


class FiniteCategorical:
    """A categorical distribution whose logits are finite, so that no product needs a guard.

    Args:
        logits: The `[..., A]` unnormalised log probabilities.
    """

    def __init__(self, logits: Array) -> None:
        self._raw_logits = logits
        self.logits = jax.nn.log_softmax(logits)

    @property
    def probs(self) -> Array:
        """The `[..., A]` probabilities."""
        return jax.nn.softmax(self.logits)

    def mode(self) -> Array:
        """Returns the `[...]` most probable actions."""
        return jnp.argmax(self.logits, axis=-1).astype(jnp.int32)

    def sample(self, *, seed: PRNGKey) -> Array:
        """Returns `[...]` samples."""
        return self.apply_noise(self.sample_noise(seed))

    def sample_noise(self, key: PRNGKey) -> Array:
        """Returns the Gumbel noise of a sample."""
        return jax.random.gumbel(key, self._raw_logits.shape, self._raw_logits.dtype)

    def apply_noise(self, noise: Array) -> Array:
        """Returns the sample for the result of `sample_noise`."""
        return jax.lax.argmax(noise + self._raw_logits, noise.ndim - 1, jnp.int32)

    def log_prob(self, value: Array) -> Array:
        """Returns the `[...]` log probabilities of `[...]` action indices."""
        is_selected = jax.nn.one_hot(value, self.logits.shape[-1], dtype=bool)
        return jnp.where(is_selected, self.logits, 0).sum(axis=-1)

    def entropy(self) -> Array:
        """Returns the `[...]` entropies in nats."""
        return -jnp.sum(jnp.exp(self.logits) * self.logits, axis=-1)

    def kl_divergence(self, other: Self) -> Array:
        """Returns the `[...]` values of KL(self || other)."""
        return jnp.sum(jnp.exp(self.logits) * (self.logits - other.logits), axis=-1)


def make_action_distribution(space: ActionSpace, action_outputs: Array) -> Untyped:
    """Builds the distribution over unscaled actions that an `ActorCritic` describes.

    Args:
        space: The environment's action space.
        action_outputs: `[..., A]` logits, or `[..., 2 * A]` means and log standard deviations.

    Returns:
        A `FiniteCategorical` for a `Discrete` space, and otherwise a `DiagonalGaussian`. Its
        `sample` is `apply_noise(sample_noise(key))`, so that the noise can be sampled in advance.
    """
    if isinstance(space, Discrete):
        return FiniteCategorical(action_outputs)
    return DiagonalGaussian(*jnp.split(action_outputs, 2, axis=-1))

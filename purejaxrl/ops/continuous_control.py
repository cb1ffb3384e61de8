"""The maths of the off-policy actor-critics. `B` counts examples, and actions are in [-1, 1]."""

import functools
import math
import operator
from collections.abc import Sequence

import chex
import jax
import jax.numpy as jnp
import optax
from jax import Array

from purejaxrl.type_aliases import Scalar


def smooth_actions(action: Array, noise: Array, noise_std: Scalar, limit: Scalar) -> Array:
    """Target policy smoothing (Fujimoto et al., 2018, https://arxiv.org/abs/1802.09477).

    `clip(action + clip(noise_std * noise, -limit, limit), -1, 1)`

    Args:
        action: The `[B, size]` actions.
        noise: `[B, size]` standard normal noise.
        noise_std: The standard deviation of the added noise.
        limit: The bound on its magnitude.

    Returns:
        The `[B, size]` perturbed actions.
    """
    chex.assert_equal_shape([action, noise])
    return jnp.clip(action + jnp.clip(noise_std * noise, -limit, limit), -1, 1)


def squashed_gaussian_sample(mean: Array, log_std: Array, noise: Array) -> tuple[Array, Array]:
    """The reparameterised sample `tanh(mean + exp(log_std) * noise)`.

    The density includes the Jacobian of the tanh (Haarnoja et al., 2018,
    https://arxiv.org/abs/1812.05905), and stays finite where the tanh saturates.

    Args:
        mean: The `[B, size]` means before the tanh.
        log_std: The `[B, size]` log standard deviations.
        noise: `[B, size]` standard normal noise.

    Returns:
        The `[B, size]` actions and their `[B]` log densities.
    """
    chex.assert_equal_shape([mean, log_std, noise])
    unsquashed = mean + jnp.exp(log_std) * noise
    action = jnp.tanh(unsquashed)
    log_jacobian = 2.0 * (math.log(2.0) - unsquashed - jax.nn.softplus(-2.0 * unsquashed))
    return action, jnp.sum(jax.scipy.stats.norm.logpdf(noise) - log_std - log_jacobian, axis=1)


def critic_ensemble_loss(values: Sequence[Array], target: Array) -> tuple[Array, Array]:
    """The regression of several critics on one target: the sum of `(value - target)^2 / 2`.

    Args:
        values: Each critic's `[B]` values.
        target: The `[B]` targets.

    Returns:
        The `[B]` losses, and the `[B]` absolute errors averaged over the critics.
    """
    chex.assert_equal_shape([*values, target])
    losses = functools.reduce(operator.add, [optax.l2_loss(value, target) for value in values])
    errors = functools.reduce(operator.add, [jnp.abs(value - target) for value in values])
    return losses, errors / len(values)

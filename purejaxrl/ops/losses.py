"""Per-example policy and value losses, to be minimised. `B` counts examples."""

import chex
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike


def clipped_surrogate(log_ratio: Array, advantage: Array, clip_eps: ArrayLike) -> Array:
    """Computes PPO's clipped surrogate loss.

        ratio = exp(log_ratio)
        loss = -min(ratio * advantage, clip(ratio, 1 - clip_eps, 1 + clip_eps) * advantage)

    See Schulman et al. (2017), equation 7, https://arxiv.org/abs/1707.06347.

    Args:
        log_ratio: `[B]`, the action's log-probability under the new policy minus that under the
            old policy.
        advantage: `[B]` advantage estimates.
        clip_eps: The scalar clip range of the probability ratio.

    Returns:
        `[B]` losses.
    """
    chex.assert_rank(log_ratio, 1)
    chex.assert_equal_shape([log_ratio, advantage])
    ratio = jnp.exp(log_ratio)
    clipped_ratio = jnp.clip(ratio, 1 - clip_eps, 1 + clip_eps)
    return -jnp.minimum(ratio * advantage, clipped_ratio * advantage)


def kl_penalized_surrogate(
    log_ratio: Array, advantage: Array, kl: Array, kl_coef: ArrayLike
) -> Array:
    """Computes PPO's surrogate loss with a KL penalty.

        loss = -exp(log_ratio) * advantage + kl_coef * kl

    See Schulman et al. (2017), equation 8, https://arxiv.org/abs/1707.06347.

    Args:
        log_ratio: `[B]`, the action's log-probability under the new policy minus that under the
            old policy.
        advantage: `[B]` advantage estimates.
        kl: `[B]`, the divergence `KL(old policy || new policy)`.
        kl_coef: The scalar coefficient of the penalty.

    Returns:
        `[B]` losses.
    """
    chex.assert_rank(log_ratio, 1)
    chex.assert_equal_shape([log_ratio, advantage, kl])
    return -jnp.exp(log_ratio) * advantage + kl_coef * kl


def value_loss(
    value: Array, target: Array, old_value: Array, clip_eps: ArrayLike | None = None
) -> Array:
    """Computes half the squared error of a value estimate, optionally with PPO's value clipping.

        clipped = clip(value, old_value - clip_eps, old_value + clip_eps)
        loss = 0.5 * max((value - target)^2, (clipped - target)^2)

    Value clipping is described by Engstrom et al. (2020), https://arxiv.org/abs/2005.12729.

    Args:
        value: `[B]`, the current value estimates.
        target: `[B]` value targets.
        old_value: `[B]`, the value estimates at the time of the rollout.
        clip_eps: The scalar clip range. `None` disables clipping, which leaves
            `0.5 * (value - target)^2`.

    Returns:
        `[B]` losses.
    """
    chex.assert_rank(value, 1)
    chex.assert_equal_shape([value, target, old_value])
    squared_error = jnp.square(value - target)
    if clip_eps is not None:
        clipped_value = jnp.clip(value, old_value - clip_eps, old_value + clip_eps)
        squared_error = jnp.maximum(squared_error, jnp.square(clipped_value - target))
    return 0.5 * squared_error

"""The maths of the on-policy actor-critics. `B` counts examples."""

import chex
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from purejaxrl.ops.moments import compute_mean_and_variance


def actor_critic_loss(
    log_prob: Array,
    entropy: Array,
    value: Array,
    advantage: Array,
    value_target: Array,
    value_coef: ArrayLike,
    entropy_coef: ArrayLike,
) -> tuple[Array, dict[str, Array]]:
    """The advantage actor-critic loss (Mnih et al., 2016, https://arxiv.org/abs/1602.01783).

    `-log_prob * advantage + value_coef * (value - value_target)^2 / 2 - entropy_coef * entropy`

    Args:
        log_prob: The `[B]` log probabilities of the actions taken.
        entropy: The `[B]` entropies of the policy.
        value: The critic's `[B]` values.
        advantage: The `[B]` advantage estimates.
        value_target: The critic's `[B]` targets.
        value_coef: The weight of the value loss.
        entropy_coef: The weight of the entropy bonus.

    Returns:
        The `[B]` losses, and their unweighted terms "policy_loss", "value_loss" and "entropy".
    """
    chex.assert_rank(log_prob, 1)
    chex.assert_equal_shape([log_prob, entropy, value, advantage, value_target])
    policy_loss, value_loss = -log_prob * advantage, optax.l2_loss(value, value_target)
    losses = policy_loss + value_coef * value_loss - entropy_coef * entropy
    return losses, {"policy_loss": policy_loss, "value_loss": value_loss, "entropy": entropy}


def standardize(values: Array) -> Array:
    """`(values - mean) / (std + 1e-8)`, with the statistics taken over all elements.

    Args:
        values: An array of any shape.

    Returns:
        An array of the same shape. A single element is returned unchanged.
    """
    if values.size == 1:
        return values
    mean, variance = compute_mean_and_variance(values.ravel())
    return (values - mean) / (jnp.sqrt(variance) + 1e-8)


def explained_variance(prediction: Array, target: Array) -> tuple[Array, Array]:
    """`1 - Var(target - prediction) / Var(target)`.

    Args:
        prediction: The `[B]` predictions.
        target: The `[B]` targets.

    Returns:
        That `[]` fraction, and whether it is defined. It is 0 where `target` is constant.
    """
    chex.assert_equal_shape([prediction, target])
    _, variance = compute_mean_and_variance(target)
    is_defined = variance > 0
    return jnp.where(is_defined, 1 - (target - prediction).var() / variance, 0.0), is_defined


def kl_adaptation_factor(kl: Array, kl_target: ArrayLike) -> Array:
    """The multiplier of an adaptive KL penalty's coefficient after one update.

    The rule is that of Heess et al., 2017 (https://arxiv.org/abs/1707.02286).

    Args:
        kl: The `[]` KL divergence of the update.
        kl_target: Its target.

    Returns:
        1.5 if `kl` is above twice the target, 1 / 1.5 if it is below half, and otherwise 1.
    """
    return jnp.select([kl > 2 * kl_target, kl < kl_target / 2], [1.5, 1 / 1.5], 1.0)

"""The maths of categorical return distributions. `B` counts examples, and `K` atoms."""

import chex
import jax
import jax.numpy as jnp
from jax import Array


def categorical_td_atoms(
    reward: Array, next_logits: Array, terminated: Array, discount: Array, support: Array
) -> tuple[Array, Array]:
    """The distributional Bellman backup, before its projection onto the support.

    Atom `z` moves to `reward + discount * z`, or to `reward` at a termination (Bellemare et al.,
    2017, https://arxiv.org/abs/1707.06887).

    Args:
        reward: The `[B]` rewards.
        next_logits: The `[B, K]` logits of the next action. They may be NaN where `terminated`.
        terminated: The `bool[B]` terminations.
        discount: The `[B]` discounts.
        support: The `[K]` atoms.

    Returns:
        The `[B, K]` atoms and their `[B, K]` probabilities, for `categorical_projection`.
    """
    chex.assert_equal_shape([reward, terminated, discount])
    chex.assert_shape(next_logits, (len(reward), len(support)))
    probabilities = jax.nn.softmax(jnp.where(terminated[:, None], 0.0, next_logits))
    discount = jnp.where(terminated[:, None], 0.0, discount[:, None])
    return reward[:, None] + discount * support[None], probabilities


def categorical_cross_entropy(logits: Array, target: Array) -> Array:
    """`-sum(target * log_softmax(logits))`, for targets whose rows sum to 1.

    Args:
        logits: The `[B, K]` logits.
        target: The `[B, K]` target probabilities.

    Returns:
        The `[B]` cross-entropies.
    """
    chex.assert_rank(logits, 2)
    chex.assert_equal_shape([logits, target])
    # Not `log_softmax`, whose gradient computes the exponentials again.
    shifted = logits - jax.lax.stop_gradient(logits).max(axis=1, keepdims=True)
    return jnp.log(jnp.exp(shifted).sum(axis=1)) - jnp.sum(target * shifted, axis=1)

"""Operations under a mask of legal actions. `A` counts actions.

On a CPU, `masked_argmax` and `dirichlet` are about ten times faster than JAX's equivalents.
"""

from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax import Array

from purejaxrl._jax.compilation import prevent_cpu_fusion
from purejaxrl.type_aliases import PRNGKey, Scalar


def masked_max(scores: Array, legal: Array) -> Array:
    """Computes the maximum score of the legal actions: `y = max(scores[a] for legal a)`.

    Args:
        scores: `[..., A]` scores.
        legal: `bool[..., A]`, true where an action is legal.

    Returns:
        `[..., 1]` maxima, which are `-inf` where no action is legal.
    """
    chex.assert_equal_shape([scores, legal])
    # Without the barrier, a CPU fuses the reduction and its consumers into a much slower kernel.
    return prevent_cpu_fusion(jnp.where(legal, scores, -jnp.inf).max(axis=-1))[..., None]


def masked_argmax(scores: Array, legal: Array) -> Array:
    """Finds the legal action with the maximum score: `y = argmax(scores[a] for legal a)`.

    A tie gives the lowest index. The action is legal even if scores are NaN or `-inf`.

    Args:
        scores: `[..., A]` scores.
        legal: `bool[..., A]`, true where an action is legal.

    Returns:
        `int32[...]` actions, which are `A - 1` where no action is legal.
    """
    max_score = masked_max(scores, legal)
    index = jax.lax.broadcasted_iota(jnp.float32, scores.shape, scores.ndim - 1)
    is_maximal = legal & ~(scores < max_score)
    return jnp.where(is_maximal, index, scores.shape[-1] - 1).min(axis=-1).astype(jnp.int32)


def masked_cross_entropy(logits: Array, probabilities: Array, legal: Array) -> Array:
    """Computes the cross-entropy between a target distribution and a masked softmax.

        q = softmax(logits[a] for legal a)
        loss = -sum_a probabilities[a] * log(q[a])

    This is the policy loss of AlphaZero. See Silver et al. (2017), equation 1,
    https://arxiv.org/abs/1712.01815.

    Args:
        logits: `[..., A]` logits. Those of illegal actions are ignored, and have zero gradient.
        probabilities: `[..., A]`, the target distribution, which must be 0 for illegal actions.
        legal: `bool[..., A]`, true where an action is legal.

    Returns:
        `[...]` losses.
    """
    chex.assert_equal_shape([logits, probabilities, legal])
    max_logit = masked_max(jax.lax.stop_gradient(logits), legal)
    # Illegal logits become 0 and not -inf, because `exp` is slow on infinite inputs.
    logits = jnp.where(legal, logits - max_logit, 0)
    log_normalizer = jnp.log(jnp.where(legal, jnp.exp(logits), 0).sum(axis=-1))
    return log_normalizer * probabilities.sum(axis=-1) - (probabilities * logits).sum(axis=-1)


class _RejectionState(NamedTuple):
    """The loop state of `dirichlet`."""

    key: PRNGKey
    log_gamma: Array  # [..., A], up to an additive constant; NaN until a proposal is accepted


def dirichlet(key: PRNGKey, alpha: Scalar, legal: Array) -> Array:
    """Samples from the symmetric Dirichlet distribution over the legal actions.

        y[a] = g[a] / sum(g), with g[a] ~ Gamma(alpha) for legal a, and otherwise g[a] = 0

    The gamma variates come from the rejection sampler of Marsaglia and Tsang (2000),
    https://doi.org/10.1145/358407.358414, with one loop for all entries.

    Args:
        key: A random key.
        alpha: The scalar concentration, which must be positive.
        legal: `bool[..., A]`, true where an action is legal.

    Returns:
        `[..., A]` probabilities, which are 0 for illegal actions.
    """
    boost_key, key = jax.random.split(key)
    # The paper's `d` for Gamma(alpha + 1). Multiplying by `U^(1 / alpha)` then gives Gamma(alpha).
    scale = alpha + 2 / 3

    def sample_proposals(state: _RejectionState) -> _RejectionState:
        key, normal_key, acceptance_key = jax.random.split(state.key, 3)
        normal = jax.random.normal(normal_key, legal.shape, jnp.float32)
        # A negative cube has a NaN logarithm, which the comparison below rejects.
        log_cube = 3 * jnp.log1p(normal / jnp.sqrt(9 * scale))
        log_acceptance = normal**2 / 2 + scale * (log_cube - jnp.expm1(log_cube))
        log_uniform = -jax.random.exponential(acceptance_key, legal.shape, jnp.float32)
        is_accepted = log_uniform < log_acceptance
        is_pending = jnp.isnan(state.log_gamma)
        return _RejectionState(key, jnp.where(is_pending & is_accepted, log_cube, state.log_gamma))

    # If `alpha <= 0`, no entry starts as pending, so that the loop terminates.
    initial = _RejectionState(key, jnp.where(legal & (alpha > 0), jnp.float32(jnp.nan), -jnp.inf))
    final = jax.lax.while_loop(
        lambda state: jnp.isnan(state.log_gamma).any(), sample_proposals, initial
    )
    exponential = jax.random.exponential(boost_key, legal.shape, jnp.float32)
    return jax.nn.softmax(final.log_gamma - exponential / alpha)


def select[Tree](condition: Array, on_true: Tree, on_false: Tree) -> Tree:
    """Selects between two pytrees: `y[b] = on_true[b] if condition[b] else on_false[b]`.

    Args:
        condition: `bool[B]` to select each row, or `bool[]` to select an entire pytree.
        on_true: A pytree whose leaves are `[B, ...]`, or of any shape for a scalar `condition`.
        on_false: A pytree with the same structure and shapes.

    Returns:
        A pytree with the same structure and shapes.
    """

    def select_leaf(true_leaf: Array, false_leaf: Array) -> Array:
        mask = jnp.expand_dims(condition, range(condition.ndim, jnp.ndim(true_leaf)))
        return jnp.where(mask, true_leaf, false_leaf)

    return jax.tree.map(select_leaf, on_true, on_false)

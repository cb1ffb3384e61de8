"""Indexing of action values, exploration distributions, and the categorical projection.

Axis letters: `B` counts examples, `A` actions, and `J` and `K` atoms.
"""

import chex
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from purejaxrl._jax.compilation import prevent_cpu_fusion


def at_actions(values: Array, action: Array) -> Array:
    """Selects one action's values in each row: `y[b] = values[b, action[b]]`.

    Args:
        values: `[B, A, ...]`, values for every action. Those of unselected actions do not affect
            the result, even if they are NaN or infinite.
        action: `int[B]`, from 0 to `A - 1`. The range is not checked.

    Returns:
        `[B, ...]` values.
    """
    chex.assert_rank(action, 1)
    chex.assert_equal_shape_prefix([values, action], 1)
    if values[0, 0].size > 1:
        row_index = jnp.arange(len(action)) * values.shape[1] + action
        rows = jax.lax.collapse(values, 0, 2)
        return rows.at[row_index].get(mode="promise_in_bounds", wrap_negative_indices=False)
    # For scalar values a mask is faster: it fuses, whereas the gradient of a gather is a scatter.
    is_selected = action[:, None] == jnp.arange(values.shape[1])[None]
    return jnp.where(jnp.expand_dims(is_selected, range(2, values.ndim)), values, 0).sum(axis=1)


def exploration_probabilities(
    q_values: Array, epsilon: ArrayLike, temperature: ArrayLike | None = None
) -> Array:
    """Computes the action probabilities of an epsilon-greedy or epsilon-softmax policy.

        p = epsilon * uniform + (1 - epsilon) * softmax(q_values / temperature)

    Without `temperature`, the softmax is replaced by the greedy policy, which divides its
    probability equally among tied actions. See Sutton and Barto (2018), chapter 2,
    http://incompleteideas.net/book/the-book-2nd.html.

    Args:
        q_values: `[B, A]` action values. An action whose value is `-inf` is illegal.
        epsilon: The scalar probability of a uniformly random legal action.
        temperature: The scalar softmax temperature, or `None` for the greedy policy.

    Returns:
        `[B, A]` probabilities, which are 0 for illegal actions.
    """
    chex.assert_rank(q_values, 2)
    shifted_values = q_values - q_values.max(axis=1, keepdims=True)
    preference = (
        shifted_values == 0 if temperature is None else jnp.exp(shifted_values / temperature)
    )
    uniform_policy, base_policy = (
        weights / weights.sum(axis=1, keepdims=True)
        for weights in (jnp.float32(q_values != -jnp.inf), jnp.float32(preference))
    )
    return epsilon * uniform_policy + (1 - epsilon) * base_policy


def categorical_projection(atoms: Array, probabilities: Array, support: Array) -> Array:
    """Projects categorical distributions onto an evenly spaced support, as in C51.

        z[j] = clip(atoms[j], support[0], support[-1])
        y[k] = sum_j probabilities[j] * max(0, 1 - |z[j] - support[k]| / spacing)

    Each probability is divided between the two nearest support points, which preserves the mean
    of `z`. If all support points are equal, the first receives all of the probability.
    See Bellemare et al. (2017), equation 7, https://arxiv.org/abs/1707.06887.

    Args:
        atoms: `[B, J]`, the source atoms, such as `reward + discount * support`.
        probabilities: `[B, J]`, the probability of each source atom.
        support: `[K]`, the target atoms, increasing and evenly spaced.

    Returns:
        `[B, K]` probabilities on `support`.
    """
    chex.assert_rank([atoms, support], [2, 1])
    chex.assert_equal_shape([atoms, probabilities])
    last_index, width = len(support) - 1, support[-1] - support[0]
    fractional_index = jnp.clip(
        (atoms - support[0]) * jnp.where(width == 0, 0.0, last_index / width), 0, last_index
    )
    lower_index = jnp.minimum(jnp.int32(fractional_index), last_index - 1)
    upper_mass = probabilities * (fractional_index - lower_index)
    flat_index = lower_index + len(support) * jnp.arange(len(atoms), dtype=jnp.int32)[:, None]
    # If they were fused with the flattening, these would need a division for each index.
    flat_index, lower_mass, upper_mass = prevent_cpu_fusion(
        (flat_index, probabilities - upper_mass, upper_mass)
    )
    zeros = jnp.zeros(len(atoms) * len(support), probabilities.dtype)
    lower_sums, upper_sums = (
        zeros.at[flat_index.ravel()].add(mass.ravel(), wrap_negative_indices=False)
        for mass in (lower_mass, upper_mass)
    )
    return (lower_sums + jnp.pad(upper_sums[:-1], (1, 0))).reshape(len(atoms), -1)

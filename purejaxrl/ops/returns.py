"""Returns and advantages that distinguish truncation from termination.

The array arguments of a function all have one shape, `[T]` or `[T, B]`. `next_value[t]` is the
value of the observation that step `t` led to, before any reset. It is used at a truncation and
ignored at a termination. No return includes rewards from the following episode.
"""

import chex
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from purejaxrl._jax.compilation import is_gpu_target


def discounted_sums(terms: Array, discount: Array, *, reverse: bool = True) -> Array:
    """Computes discounted cumulative sums over time.

        y[t] = terms[t] + discount[t] * y[t + 1], with y[T] = 0

    Args:
        terms: `[T]` or `[T, B]`, the terms to sum.
        discount: The discount of each step, in the shape of `terms`. A 0 ends a sum.
        reverse: If false, the recursion runs forwards in time, with `y[t - 1]` for `y[t + 1]`.

    Returns:
        The sums `y`, in the shape of `terms`.
    """
    chex.assert_rank(terms, {1, 2})
    chex.assert_equal_shape([terms, discount])

    if is_gpu_target():
        return _sum_by_doubling(terms, discount, reverse)

    def add_term(total: Array, scan_input: tuple[Array, Array]) -> tuple[Array, Array]:
        term, step_discount = scan_input
        total = term + step_discount * total
        return total, total

    initial_total = jnp.zeros_like(terms[0] * discount[0])
    _, sums = jax.lax.scan(add_term, initial_total, (terms, discount), reverse=reverse)
    return sums


def _sum_by_doubling(terms: Array, discount: Array, reverse: bool) -> Array:
    """Computes `discounted_sums` in `log2(T)` kernels, each doubling the steps in every sum."""
    sums = terms.astype(jnp.result_type(terms, discount))
    for level in range((len(terms) - 1).bit_length()):
        shift = 2**level if reverse else -(2**level)
        padding = [(-shift, shift, 0), *[(0, 0, 0)] * (terms.ndim - 1)]
        shifted_sums, shifted_discount = (
            jax.lax.pad(array, array.dtype.type(0), padding) for array in (sums, discount)
        )
        sums, discount = sums + discount * shifted_sums, discount * shifted_discount
    return sums


def td_targets(reward: Array, next_value: Array, terminated: Array, gamma: ArrayLike) -> Array:
    """Computes one-step temporal-difference targets.

        y = reward + gamma * next_value, or y = reward where terminated

    See Sutton (1988), https://doi.org/10.1007/BF00115009.

    Args:
        reward: Rewards of any shape, such as `[B]` or `[T, B]`.
        next_value: The value of the observation that each step led to, before any reset, in the
            shape of `reward`. It is ignored where `terminated`, even if it is NaN.
        terminated: Whether each step terminated its episode, in the shape of `reward`.
        gamma: The discount factor, as a scalar or in the shape of `reward`.

    Returns:
        The targets `y`, in the shape of `reward`.
    """
    chex.assert_equal_shape([reward, next_value, terminated])
    return reward + gamma * jnp.where(terminated, 0.0, next_value)


def gae(
    reward: Array,
    value: Array,
    next_value: Array,
    terminated: Array,
    truncated: Array,
    gamma: ArrayLike,
    gae_lambda: ArrayLike,
) -> Array:
    """Computes generalised advantage estimates.

        delta[t] = reward[t] + gamma * next_value[t] - value[t]
        A[t] = delta[t] + gamma * gae_lambda * A[t + 1]

    `next_value[t]` counts as 0 at a termination. `A[t + 1]` counts as 0 at a termination, at a
    truncation and at the last step. See Schulman et al. (2016), equation 16,
    https://arxiv.org/abs/1506.02438.

    Args:
        reward: `[T]` or `[T, B]` rewards. The other arrays have the same shape.
        value: The value of the observation that each step acted on.
        next_value: The value of the observation that each step led to, before any reset.
        terminated: Whether each step terminated its episode.
        truncated: Whether each step truncated its episode.
        gamma: The scalar discount factor.
        gae_lambda: The scalar trace decay, from 0 (the TD error) to 1 (Monte Carlo).

    Returns:
        The advantages `A`, in the shape of `reward`. Adding `value` gives the value targets.
    """
    chex.assert_equal_shape([reward, value, truncated])
    td_error = td_targets(reward, next_value, terminated, gamma) - value
    ended = jnp.logical_or(terminated, truncated)
    return discounted_sums(td_error, jnp.where(ended, 0.0, gamma * gae_lambda))


def lambda_returns(
    reward: Array,
    next_value: Array,
    terminated: Array,
    truncated: Array,
    gamma: ArrayLike,
    trace_decay: ArrayLike,
) -> Array:
    """Computes lambda-returns.

        G[t] = reward[t] + gamma * ((1 - trace_decay) * next_value[t] + trace_decay * G[t + 1])

    At a termination, at a truncation and at the last step, `G[t]` is the one-step target of
    `td_targets`. See Sutton and Barto (2018), chapter 12,
    http://incompleteideas.net/book/the-book-2nd.html.

    Args:
        reward: `[T]` or `[T, B]` rewards. The other arrays have the same shape.
        next_value: The value of the observation that each step led to, before any reset. The
            maximum action value gives Peng's Q(lambda).
        terminated: Whether each step terminated its episode.
        truncated: Whether each step truncated its episode.
        gamma: The scalar discount factor.
        trace_decay: The scalar lambda, from 0 (the one-step target) to 1 (Monte Carlo).

    Returns:
        The returns `G`, in the shape of `reward`.
    """
    chex.assert_equal_shape([reward, next_value, terminated, truncated])
    decay = jnp.where(_is_trace_end(terminated, truncated), 0.0, trace_decay)
    terms = td_targets(reward, (1 - decay) * next_value, terminated, gamma)
    return discounted_sums(terms, decay * gamma)


def n_step_returns(
    reward: Array, next_value: Array, terminated: Array, truncated: Array, gamma: ArrayLike, n: int
) -> Array:
    """Computes n-step bootstrapped returns.

        G[t] = sum(gamma^k * reward[t + k] for k < m) + gamma^m * next_value[t + m - 1]

    `m` is `n`, or fewer if the episode or the array ends first. `next_value` counts as 0 at a
    termination. See Sutton and Barto (2018), chapter 7,
    http://incompleteideas.net/book/the-book-2nd.html.

    Args:
        reward: `[T]` or `[T, B]` rewards. The other arrays have the same shape.
        next_value: The value of the observation that each step led to, before any reset.
        terminated: Whether each step terminated its episode.
        truncated: Whether each step truncated its episode.
        gamma: The scalar discount factor.
        n: The maximum number of rewards in a return, as a static positive integer.

    Returns:
        The returns `G`, in the shape of `reward`.
    """
    chex.assert_rank(reward, {1, 2})
    chex.assert_equal_shape([reward, truncated])
    chex.assert_scalar_positive(n)
    one_step_returns = td_targets(reward, next_value, terminated, gamma)
    is_end = _is_trace_end(terminated, truncated)

    def add_step(_: int, returns: Array) -> Array:
        return jnp.where(is_end, one_step_returns, reward + gamma * jnp.roll(returns, -1, axis=0))

    return jax.lax.fori_loop(1, min(n, len(reward)), add_step, one_step_returns)


def _is_trace_end(terminated: Array, truncated: Array) -> Array:
    """Returns whether each step is the last of its episode or of the array."""
    return jnp.logical_or(terminated, truncated).at[-1].set(True)

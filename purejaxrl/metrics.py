"""The scalar metrics that agents return, and their accumulation between log points."""

import jax.numpy as jnp
from flax import struct
from jax import Array


class Mean(struct.PyTreeNode):
    """A scalar metric that is averaged over events, such as finished episodes, not iterations.

    Attributes:
        total: The `[]` sum over this iteration's events.
        count: The `[]` number of those events. A log point with no event has the value NaN.
    """

    total: Array
    count: Array


class Total(struct.PyTreeNode):
    """A scalar metric that is summed between log points, not averaged.

    Attributes:
        amount: This iteration's `[]` term of the sum.
    """

    amount: Array


type Metrics = dict[str, Array | Mean | Total]


def add_compensated(accumulator: Array, terms: Array) -> Array:
    """Returns the `[2, ...]` compensated sum `accumulator` plus `terms`.

    `accumulator[0]` is the sum rounded to float32, and `accumulator[1]` is its rounding error.
    """
    total, error = _add_exactly(accumulator[0], terms)
    return jnp.stack(_add_exactly(total, error + accumulator[1]))


def _add_exactly(left: Array, right: Array) -> tuple[Array, Array]:
    """Returns the rounded sum and its rounding error (Knuth's TwoSum). Infinity has no error."""
    total = left + right
    rounded_right = total - left
    error = (left - (total - rounded_right)) + (right - rounded_right)
    return total, jnp.where(jnp.isfinite(total), error, 0)

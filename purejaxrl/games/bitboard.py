"""Sets of squares on an 8x8 board, as two 32-bit words so that JAX's 64-bit mode is not needed."""

from collections.abc import Iterable
from typing import Self, cast

import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

BOARD_SIZE = 8
NO_SQUARE = 64  # a square index that no bitboard contains


class Bitboard(struct.PyTreeNode):
    """A set of squares, in which bit `8 * row + column` of `high * 2**32 + low` is one square.

    Attributes:
        low: `uint32[]`, squares 0 to 31.
        high: `uint32[]`, squares 32 to 63.
    """

    low: Array
    high: Array

    @classmethod
    def from_squares(cls, squares: Iterable[int]) -> Self:
        """Returns the constant set that contains `squares`."""
        high, low = divmod(sum(1 << int(square) for square in squares), 2**32)
        # NumPy scalars, so that a module-level constant does not initialise the JAX backend.
        return cls(cast(Array, np.uint32(low)), cast(Array, np.uint32(high)))

    @classmethod
    def from_square(cls, square: Array) -> Self:
        """Returns the set that contains one traced square, or the empty set if `square >= 64`."""
        bit, word_index = jnp.uint32(1) << (square & 31).astype(jnp.uint32), square >> 5
        return cls(jnp.where(word_index == 0, bit, 0), jnp.where(word_index == 1, bit, 0))

    def __and__(self, other: Self) -> Self:
        return type(self)(self.low & other.low, self.high & other.high)

    def __or__(self, other: Self) -> Self:
        return type(self)(self.low | other.low, self.high | other.high)

    def __invert__(self) -> Self:
        return type(self)(~self.low, ~self.high)

    def shift_squares(self, offset: int) -> Self:
        """Returns the set with `offset` added to each square index, for `0 < abs(offset) < 32`."""
        if offset > 0:
            return type(self)(self.low << offset, self.high << offset | self.low >> (32 - offset))
        return type(self)(self.low >> -offset | self.high << (32 + offset), self.high >> -offset)

    def keep_if(self, condition: Array) -> Self:
        """Returns this set if `condition` is true, and otherwise the empty set."""
        return type(self)(jnp.where(condition, self.low, 0), jnp.where(condition, self.high, 0))

    def any(self) -> Array:
        """Returns whether the set is not empty."""
        return (self.low | self.high) != 0

    def count_squares(self) -> Array:
        """Returns the number of squares in the set."""
        return (jnp.bitwise_count(self.low) + jnp.bitwise_count(self.high)).astype(jnp.int32)

    def contains(self, squares: np.ndarray) -> Array:
        """Returns whether each of the constant indices in `squares` is in the set."""
        bits = np.uint32(1) << (squares % 32).astype(np.uint32)
        low_mask, high_mask = bits * (squares < 32), bits * (squares // 32 == 1)
        return (self.low & low_mask | self.high & high_mask) != 0

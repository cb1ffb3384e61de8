"""Random permutations without a sort, and the integer hash that they use."""

import jax
import jax.numpy as jnp
from jax import Array

from purejaxrl._jax.compilation import is_gpu_target
from purejaxrl.type_aliases import PRNGKey


def permutation(key: PRNGKey, size: int) -> Array:
    """Samples a random permutation by the swap-or-not shuffle.

    Each round samples a `pivot` and a `salt`, and maps every index `i` as follows:

        j = (pivot - i) mod size
        i -> j if the top bit of scramble(max(i, j) xor salt) is 1, and otherwise i -> i

    `i` and `j` compute the same bit, so each round is a bijection for any `size`. See Hoang,
    Morris and Rogaway (2012), https://arxiv.org/abs/1208.1176.

    Args:
        key: A random key.
        size: The static number of elements.

    Returns:
        `int32[size]`, the integers from 0 to `size - 1` in random order.
    """
    # A round leaves an index unchanged with probability 1/2, so 2^-round_count must be much
    # smaller than 1 / size.
    round_count = int(size).bit_length() + 14
    random_bits = jax.random.bits(key, (round_count, 2), jnp.uint32)
    pivots, salts = (random_bits[:, 0] % size).astype(jnp.int32), random_bits[:, 1]

    def apply_round(index: Array, scan_input: tuple[Array, Array]) -> tuple[Array, None]:
        pivot, salt = scan_input
        paired_index = pivot - index + jnp.where(pivot < index, size, 0)
        pair_id = jnp.maximum(index, paired_index).astype(jnp.uint32)
        return jnp.where(scramble(pair_id ^ salt) >> 31 == 1, paired_index, index), None

    identity = jnp.arange(size, dtype=jnp.int32)
    shuffled, _ = jax.lax.scan(apply_round, identity, (pivots, salts), unroll=is_gpu_target())
    return shuffled


def scramble(bits: Array) -> Array:
    """Hashes 32-bit integers with the finaliser of MurmurHash3, which is a bijection.

        h ^= h >> 16; h *= 0x85EBCA6B; h ^= h >> 13; h *= 0xC2B2AE35; h ^= h >> 16

    See `fmix32` in Appleby's reference implementation, https://github.com/aappleby/smhasher.

    Args:
        bits: A `uint32` array of any shape.

    Returns:
        The `uint32` hash of each element.
    """
    bits = (bits ^ (bits >> 16)) * jnp.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * jnp.uint32(0xC2B2AE35)
    return bits ^ (bits >> 16)

"""Translations of threefry primitives, for random numbers that cannot be sampled in advance.

A key that is part of the state, or is used inside `lax.cond`, is such a case.
"""

import functools
from collections.abc import Callable, Sequence

import jax
import numpy as np

from purejaxrl._jax.jaxpr_evaluation import is_threefry
from purejaxrl.kernels.translation.arrays import create_constants
from purejaxrl.kernels.translation.elementwise import apply_primitive, convert_dtype, map_elements
from purejaxrl.kernels.translation.expressions import (
    Elements,
    Expression,
    Key,
    UnsupportedError,
    create_array,
    create_constant,
    create_expression,
    flatten_elements,
)
from purejaxrl.type_aliases import Untyped

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_KEY_PARITY = 0x1BD11BDA


def _hash_counter(key: Key, counter: Expression) -> Key:
    """Applies 20 rounds of Threefry-2x32 (Salmon et al., 2011) to `counter` as a 64-bit value."""
    if not jax.config.jax_threefry_partitionable:
        raise UnsupportedError("jax_threefry_partitionable=False has no Triton translation")
    add, xor = (functools.partial(apply_primitive, name) for name in ("add", "xor"))
    schedule = [*key.words, xor(xor(*key.words), create_constant(_KEY_PARITY, np.uint32))]
    first, second = schedule[0], add(convert_dtype(counter, np.uint32), schedule[1])
    for group in range(1, 6):
        for bits in _ROTATIONS[(group - 1) % 2]:
            first = add(first, second)
            template = f"({{0}} << {bits}) | ({{0}} >> {32 - bits})"
            second = xor(first, create_expression(template, np.uint32, second))
        first = add(first, schedule[group % 3])
        second = add(add(second, schedule[(group + 1) % 3]), create_constant(group, np.uint32))
    return Key((first, second))


def _split_keys(keys: Elements, shape: Sequence[int]) -> Elements:
    counters = create_constants(np.arange(np.prod(shape, dtype=int)).reshape(shape), np.uint32)
    return map_elements(_hash_counter, keys.reshape(keys.shape + (1,) * len(shape)), counters)


def _sample_bits(keys: Elements, bit_width: int, shape: Sequence[int]) -> Elements:
    def combine_words(key: Key) -> Expression:
        return convert_dtype(apply_primitive("xor", *key.words), f"uint{bit_width}")

    return map_elements(combine_words, _split_keys(keys, shape))


def _wrap_key_data(words: Elements, impl: Untyped) -> Elements:
    if not is_threefry(impl):
        raise UnsupportedError(f"the {impl.name} random generator has no Triton translation")
    return create_array((Key(tuple(pair)) for pair in words.reshape(-1, 2)), words.shape[:-1])


def _seed_keys(seeds: Elements, impl: Untyped) -> Elements:
    low_words = map_elements(functools.partial(convert_dtype, new_dtype=np.uint32), seeds)
    return _wrap_key_data(
        np.stack([create_constants(np.zeros(seeds.shape), np.uint32), low_words], -1), impl
    )


# Primitive name to a function of its array operands and its parameters.
RANDOM_RULES: dict[str, Callable[..., Elements]] = {
    "random_bits": _sample_bits,
    "random_fold_in": functools.partial(map_elements, _hash_counter),
    "random_seed": _seed_keys,
    "random_split": _split_keys,
    "random_unwrap": lambda keys: create_array(flatten_elements(keys), (*keys.shape, 2)),
    "random_wrap": _wrap_key_data,
}

"""Exact replacements for the integer and boolean reductions that XLA runs slowly on a CPU.

XLA splits a reduction over more than 32 elements into padded windows, and computes `argmax` as a
reduction of pairs. Neither is vectorised, nor is a reduction over a short last axis.
Environments contain such reductions in code that this library does not control, so they are
replaced in the jaxpr.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend import core

from purejaxrl._jax.jaxpr_evaluation import get_operand_types, get_result_types

# A smaller reduction takes a few microseconds, so replacing it would only slow compilation.
MIN_OPERAND_SIZE = 2**15
# The longest axis that XLA reduces without windows.
MAX_DIRECT_LENGTH = 32
_SLICE_COUNT = 4
_MAX_COMPONENT_COUNT = 4
# Floats and 8-bit integers are reduced by a library that is already vectorised.
_SLOW_DTYPES = (bool, jnp.int16, jnp.uint16, jnp.int32, jnp.uint32)

# Each is idempotent, so the slices that it combines may overlap.
_COMBINERS: dict[str, Callable[[Array, Array], Array]] = {
    "reduce_and": jax.lax.bitwise_and,
    "reduce_or": jax.lax.bitwise_or,
    "reduce_max": jax.lax.max,
    "reduce_min": jax.lax.min,
}


def replace_slow_reductions(equations: list[core.JaxprEqn]) -> list[core.JaxprEqn]:
    """Returns `equations`, with each slow reduction replaced by a call of a faster function."""
    producers = {output: equation for equation in equations for output in equation.outvars}

    def replace_equation(equation: core.JaxprEqn) -> core.JaxprEqn:
        if function := _find_long_axis_reduction(equation):
            return _make_call(function, equation, equation)
        if equation.primitive.name in _COMBINERS and isinstance(equation.invars[0], core.Var):
            producer = producers.get(equation.invars[0])
            if producer and _is_pairwise_comparison(producer, equation.params["axes"]):
                compare = functools.partial(_compare_components, producer, equation)
                return _make_call(compare, producer, equation)
        return equation

    return list(map(replace_equation, equations))


def _make_call(
    function: Callable[..., Array], first: core.JaxprEqn, last: core.JaxprEqn
) -> core.JaxprEqn:
    """Returns an equation that computes the output of `last` from the inputs of `first`."""
    (call,) = jax.make_jaxpr(jax.jit(function))(*get_operand_types(first)).jaxpr.eqns
    return call.replace(invars=first.invars, outvars=last.outvars)


def _is_pairwise_comparison(equation: core.JaxprEqn, axes: tuple[int, ...]) -> bool:
    """Returns whether `equation` compares many pairs of short vectors, which lie along `axes`."""
    if equation.primitive.name not in ("eq", "ne", "lt", "le", "gt", "ge"):
        return False
    (result,), operands = get_result_types(equation), get_operand_types(equation)
    return (
        result.size >= MIN_OPERAND_SIZE
        and axes == (result.ndim - 1,)
        and 0 < result.shape[-1] <= _MAX_COMPONENT_COUNT
        and all(x.size < result.size and x.shape[-1:] == result.shape[-1:] for x in operands)
    )


def _compare_components(
    comparison: core.JaxprEqn, reduction: core.JaxprEqn, *arrays: Array
) -> Array:
    """Compares and reduces contiguous copies of each component, as strided reads are scalar."""
    components = jax.lax.optimization_barrier([jnp.unstack(array, axis=-1) for array in arrays])
    results = map(comparison.primitive.bind, *components)
    return functools.reduce(_COMBINERS[reduction.primitive.name], results)


def _find_long_axis_reduction(equation: core.JaxprEqn) -> Callable[[Array], Array] | None:
    """Returns a faster function with the same result as `equation`, or None if there is none."""
    name = equation.primitive.name
    if name not in (*_COMBINERS, "argmax", "argmin"):
        return None
    (operand,), axes = get_operand_types(equation), equation.params["axes"]
    if operand.size < MIN_OPERAND_SIZE or operand.dtype not in _SLOW_DTYPES:
        return None
    if all(operand.shape[axis] <= MAX_DIRECT_LENGTH for axis in axes):
        return None
    if name in _COMBINERS:
        return lambda array: equation.primitive.bind(
            _shorten_axes(_COMBINERS[name], array, axes), **equation.params
        )
    if operand.dtype != bool:
        return None
    return lambda mask: _find_first_true(mask if name == "argmax" else ~mask, *axes).astype(
        equation.params["index_dtype"]
    )


def _shorten_axes(
    combine: Callable[[Array, Array], Array], array: Array, axes: tuple[int, ...]
) -> Array:
    """Combines slices of `array` elementwise, until none of `axes` exceeds `MAX_DIRECT_LENGTH`."""
    # Fused with the producer or with the final reduction, the slices would not be vectorised.
    array = jax.lax.optimization_barrier(array)
    for axis in axes:
        while (length := array.shape[axis]) > MAX_DIRECT_LENGTH:
            size = max(MAX_DIRECT_LENGTH, (length - 1) // _SLICE_COUNT + 1)
            starts = (min(start, length - size) for start in range(0, length, size))
            slices = (jax.lax.slice_in_dim(array, i, i + size, axis=axis) for i in starts)
            array = jax.lax.optimization_barrier(functools.reduce(combine, slices))
    return array


def _find_first_true(mask: Array, axis: int) -> Array:
    """Returns the index of the first true entry along `axis`, or 0 if there is none."""
    length = mask.shape[axis]
    dtype = jnp.int16 if length <= jnp.iinfo(jnp.int16).max else jnp.int32
    indices = jnp.where(mask, jax.lax.broadcasted_iota(dtype, mask.shape, axis), dtype(length))
    first_index = _shorten_axes(jax.lax.min, indices, (axis,)).min(axis)
    return jnp.where(first_index == length, 0, first_index)

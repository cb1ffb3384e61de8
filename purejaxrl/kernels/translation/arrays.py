"""Translations of primitives that rearrange or reduce arrays of static shape."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from types import EllipsisType

import numpy as np
from jax.typing import DTypeLike
from numpy.typing import ArrayLike

from purejaxrl.kernels.translation.elementwise import (
    apply_primitive,
    convert_dtype,
    is_nan,
    map_elements,
    select,
)
from purejaxrl.kernels.translation.expressions import (
    Elements,
    Expression,
    create_array,
    create_constant,
)

type Shape = tuple[int, ...]
type Window = tuple[slice | EllipsisType, ...]  # the ellipsis keeps a 0-d selection an array


def create_constants(values: ArrayLike, dtype: DTypeLike) -> Elements:
    """Returns `values` as an array of literals in `dtype`."""
    array = np.asarray(values, dtype)
    return create_array((create_constant(value, dtype) for value in array.flat), array.shape)


def _broadcast_in_dim(
    operand: Elements, shape: Shape, broadcast_dimensions: Shape, **_: object
) -> Elements:
    sizes = dict(zip(broadcast_dimensions, operand.shape, strict=True))
    return np.broadcast_to(operand.reshape([sizes.get(i, 1) for i in range(len(shape))]), shape)


def _reshape(
    operand: Elements, new_sizes: Shape, dimensions: Shape | None, **_: object
) -> Elements:
    return operand.transpose(dimensions or range(operand.ndim)).reshape(new_sizes)


def _slice(
    operand: Elements, start_indices: Shape, limit_indices: Shape, strides: Shape | None
) -> Elements:
    window: Window = (*map(slice, start_indices, limit_indices, strides or [1] * operand.ndim), ...)
    return operand[window]


def _pad(operand: Elements, padding: Elements, padding_config: Sequence[Shape]) -> Elements:
    for axis, (low, high, interior) in enumerate(padding_config):
        size = operand.shape[axis]
        sources = {low + index * (interior + 1): index for index in range(size)}
        padded_size = low + size + max(size - 1, 0) * interior + high
        edge = np.broadcast_to(padding, (*operand.shape[:axis], 1, *operand.shape[axis + 1 :]))
        indices = np.array([sources.get(index, size) for index in range(padded_size)], int)
        operand = np.concatenate([operand, edge], axis).take(indices, axis)
    return operand


def _unstack(operand: Elements, axis: int) -> list[Elements]:
    return [part.squeeze(axis) for part in np.split(operand, operand.shape[axis], axis)]


def _reduce_axes(
    function: Callable[[list[Expression]], Expression], operand: Elements, axes: Sequence[int]
) -> Elements:
    moved = np.moveaxis(operand, axes, range(-len(axes), 0))
    shape = moved.shape[: operand.ndim - len(axes)]
    return create_array((function(list(x)) for x in moved.reshape(math.prod(shape), -1)), shape)


def _reduce(name: str, operand: Elements, axes: Sequence[int], **_: object) -> Elements:
    combine = functools.partial(apply_primitive, name)
    return _reduce_axes(functools.partial(functools.reduce, combine), operand, axes)


def _find_extremum(
    comparison: str, operand: Elements, axes: Sequence[int], index_dtype: DTypeLike
) -> Elements:
    """Returns the first extremum's index, where NaN counts as more extreme than any number."""

    def find_index(values: list[Expression]) -> Expression:
        best, best_index = values[0], create_constant(0, index_dtype)
        for index, value in enumerate(values[1:], 1):
            is_first_nan = apply_primitive("gt", is_nan(value), is_nan(best))
            is_better = apply_primitive(comparison, value, best)
            is_better = apply_primitive("or", is_better, is_first_nan)
            best = select(is_better, value, best)
            best_index = select(is_better, create_constant(index, index_dtype), best_index)
        return best_index

    return _reduce_axes(find_index, operand, axes)


def _accumulate(name: str, operand: Elements, axis: int, reverse: bool) -> Elements:
    combine = functools.partial(map_elements, functools.partial(apply_primitive, name))
    order = slice(None, None, -1 if reverse else 1)
    totals = itertools.accumulate(_unstack(operand, axis)[order], combine)
    return np.stack(list(totals)[order], axis)


def _dot_general(
    left: Elements,
    right: Elements,
    dimension_numbers: tuple[tuple[Shape, Shape], tuple[Shape, Shape]],
    preferred_element_type: DTypeLike | None,
    **_: object,
) -> Elements:
    (left_contracted, right_contracted), (left_batch, right_batch) = dimension_numbers
    dtype = preferred_element_type or left.flat[0].dtype

    def align_axes(operand: Elements, batch: Shape, contracted: Shape) -> Elements:
        free = [axis for axis in range(operand.ndim) if axis not in (*batch, *contracted)]
        converted = map_elements(functools.partial(convert_dtype, new_dtype=dtype), operand)
        return converted.transpose([*batch, *free, *contracted])

    left = align_axes(left, left_batch, left_contracted)
    right = align_axes(right, right_batch, right_contracted)
    left_end = left.ndim - len(left_contracted)
    result_rank = left_end + right.ndim - len(right_batch) - len(right_contracted)
    products = map_elements(
        functools.partial(apply_primitive, "mul"),
        np.expand_dims(left, tuple(range(left_end, result_rank))),
        np.expand_dims(right, tuple(range(len(right_batch), left_end))),
    )
    return _reduce("add", products, range(result_rank, products.ndim))


_REDUCTIONS = {"sum": "add", "prod": "mul", "max": "max", "min": "min"}

# Primitive name to a function of its array operands and its parameters.
ARRAY_RULES: dict[str, Callable[..., Elements | Sequence[Elements]]] = {
    **{
        f"cum{name}": functools.partial(_accumulate, operation)
        for name, operation in _REDUCTIONS.items()
    },
    **{
        f"reduce_{name}": functools.partial(_reduce, operation)
        for name, operation in _REDUCTIONS.items()
    },
    **{f"reduce_{name}": functools.partial(_reduce, name) for name in ("and", "or", "xor")},
    "argmax": functools.partial(_find_extremum, "gt"),
    "argmin": functools.partial(_find_extremum, "lt"),
    "broadcast_in_dim": _broadcast_in_dim,
    "concatenate": lambda *operands, dimension: np.concatenate(operands, dimension),
    "dot_general": _dot_general,
    "iota": lambda dtype, shape, dimension, **_: create_constants(
        np.indices(shape)[dimension], dtype
    ),
    "pad": _pad,
    "reshape": _reshape,
    "rev": lambda operand, dimensions: np.flip(operand, dimensions),
    "slice": _slice,
    "split": lambda operand, sizes, axis: np.split(operand, np.cumsum(sizes[:-1], dtype=int), axis),
    "squeeze": lambda operand, dimensions: operand.squeeze(dimensions),
    "stack": lambda *operands, axis: np.stack(operands, axis),
    "tile": lambda operand, reps: np.tile(operand, reps),
    "transpose": lambda operand, permutation: operand.transpose(permutation),
    "unstack": _unstack,
}

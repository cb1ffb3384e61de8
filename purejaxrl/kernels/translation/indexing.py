"""Translations of primitives with run-time indices. Each becomes a chain of selects."""

import functools
from collections.abc import Callable, Iterable, Sequence

import jax
import numpy as np
from numpy.typing import ArrayLike

from purejaxrl.kernels.translation.arrays import Window
from purejaxrl.kernels.translation.elementwise import (
    apply_primitive,
    compare_with_constant,
    convert_dtype,
    map_elements,
    select,
    select_by_index,
)
from purejaxrl.kernels.translation.expressions import Elements, Expression, create_constant

type Combine = Callable[[Expression, Expression], Expression]


def _read_window(operand: Elements, starts: Sequence[Expression], sizes: Sequence[int]) -> Elements:
    """Returns the window of `sizes` at `starts`, which are clamped so that it is in bounds."""
    for axis, (start, size) in enumerate(zip(starts, sizes, strict=True)):
        offsets = range(operand.shape[axis] - size + 1)
        windows = [operand.take(range(offset, offset + size), axis) for offset in offsets]
        operand = map_elements(select_by_index, start, *windows)
    return operand


def _write_window(
    operand: Elements, starts: Sequence[Expression], update: Elements, combine: Combine
) -> Elements:
    """Returns `operand` with `update` combined at `starts`, or unchanged if out of bounds."""
    result = operand.copy()
    offset_counts = np.subtract(operand.shape, update.shape) + 1
    is_equal = functools.partial(compare_with_constant, "eq")
    for offsets in np.ndindex(*offset_counts):
        is_target = _compute_conjunction(map(is_equal, starts, offsets))
        window: Window = (*map(slice, offsets, np.add(offsets, update.shape)), ...)
        combined = map_elements(combine, operand[window], update)
        result[window] = map_elements(select, is_target, combined, result[window])
    return result


def _compute_conjunction(conditions: Iterable[Expression]) -> Expression:
    combine = functools.partial(apply_primitive, "and")
    return functools.reduce(combine, conditions, create_constant(True, bool))


def _clamp_starts(
    starts: Sequence[Expression], shape: Sequence[int], sizes: Sequence[int]
) -> list[Expression]:
    def clamp(start: Expression, extent: int, size: int) -> Expression:
        start = apply_primitive("max", convert_dtype(start, np.int32), create_constant(0, np.int32))
        return apply_primitive("min", start, create_constant(extent - size, np.int32))

    return list(map(clamp, starts, shape, sizes))


def _get_starts(
    indices: Elements,
    batch_index: tuple[int, ...],
    rank: int,
    indexed_axes: Sequence[int],
    batching_axes: Iterable[tuple[int, int]],
) -> list[Expression]:
    """Returns the start on each operand axis, for one row of a gather's or scatter's indices."""
    starts = [create_constant(0, np.int32)] * rank
    for axis, index in zip(indexed_axes, indices[batch_index], strict=True):
        starts[axis] = convert_dtype(index, np.int32)
    for operand_axis, indices_axis in batching_axes:
        starts[operand_axis] = create_constant(batch_index[indices_axis], np.int32)
    return starts


def _gather(
    operand: Elements,
    indices: Elements,
    dimension_numbers: jax.lax.GatherDimensionNumbers,
    slice_sizes: tuple[int, ...],
    mode: jax.lax.GatherScatterMode,
    fill_value: ArrayLike,
    **_: object,
) -> Elements:
    windows = np.empty((*indices.shape[:-1], *slice_sizes), object)
    for batch_index in np.ndindex(indices.shape[:-1]):
        batching_axes = zip(
            dimension_numbers.operand_batching_dims,
            dimension_numbers.start_indices_batching_dims,
            strict=True,
        )
        starts = _get_starts(
            indices, batch_index, operand.ndim, dimension_numbers.start_index_map, batching_axes
        )
        window = _read_window(operand, starts, slice_sizes)
        if mode == jax.lax.GatherScatterMode.FILL_OR_DROP:
            clamped = _clamp_starts(starts, operand.shape, slice_sizes)
            is_in_bounds = _compute_conjunction(
                map(functools.partial(apply_primitive, "eq"), starts, clamped)
            )
            fill = create_constant(fill_value, operand.flat[0].dtype)
            window = map_elements(select, is_in_bounds, window, fill)
        windows[*batch_index, ...] = window
    batch_rank = indices.ndim - 1
    dropped_axes = (
        *dimension_numbers.collapsed_slice_dims,
        *dimension_numbers.operand_batching_dims,
    )
    windows = windows.squeeze(tuple(batch_rank + axis for axis in dropped_axes))
    return np.moveaxis(windows, range(batch_rank, windows.ndim), dimension_numbers.offset_dims)


def _scatter(
    combine: Combine,
    operand: Elements,
    indices: Elements,
    updates: Elements,
    dimension_numbers: jax.lax.ScatterDimensionNumbers,
    mode: jax.lax.GatherScatterMode,
    **_: object,
) -> Elements:
    windows = np.moveaxis(
        updates, dimension_numbers.update_window_dims, range(indices.ndim - 1, updates.ndim)
    )
    inserted_axes = (
        *dimension_numbers.inserted_window_dims,
        *dimension_numbers.operand_batching_dims,
    )
    for batch_index in np.ndindex(indices.shape[:-1]):
        batching_axes = zip(
            dimension_numbers.operand_batching_dims,
            dimension_numbers.scatter_indices_batching_dims,
            strict=True,
        )
        indexed_axes = dimension_numbers.scatter_dims_to_operand_dims
        starts = _get_starts(indices, batch_index, operand.ndim, indexed_axes, batching_axes)
        window = np.expand_dims(windows[*batch_index, ...], inserted_axes)
        if mode == jax.lax.GatherScatterMode.CLIP:
            starts = _clamp_starts(starts, operand.shape, window.shape)
        operand = _write_window(operand, starts, window, combine)
    return operand


def _dynamic_slice(operand: Elements, *starts: Elements, slice_sizes: Sequence[int]) -> Elements:
    return _read_window(operand, [start.item() for start in starts], slice_sizes)


def _dynamic_update_slice(operand: Elements, update: Elements, *starts: Elements) -> Elements:
    clamped = _clamp_starts([start.item() for start in starts], operand.shape, update.shape)
    return _write_window(operand, clamped, update, _overwrite)


def _overwrite(_: Expression, update: Expression) -> Expression:
    return update


# Primitive name to a function of its array operands and its parameters.
INDEXING_RULES: dict[str, Callable[..., Elements]] = {
    **{
        f"scatter-{name}": functools.partial(_scatter, functools.partial(apply_primitive, name))
        for name in ("add", "sub", "mul", "min", "max")
    },
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _dynamic_update_slice,
    "gather": _gather,
    "scatter": functools.partial(_scatter, _overwrite),
}

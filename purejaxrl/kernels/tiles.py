"""Triton functions that move values between memory, tiles and tuples of fields."""

import triton
import triton.language as tl


@triton.jit
def select_run(pointers: tl.tuple, ADDRESSES: tl.constexpr) -> tl.tuple:
    """Offsets a kernel's pointers to the run that this program belongs to.

    `ADDRESSES` has each pointer's offset for the first run, and its stride between runs.
    """
    run = tl.program_id(0).to(tl.int64)
    result = ()
    for i in tl.static_range(len(pointers)):
        result += (pointers[i] + ADDRESSES[i][0] + run * ADDRESSES[i][1],)
    return result


@triton.jit
def load_fields(pointer: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    """Loads `COUNT` consecutive fields from a pointer, or from each of a vector of them."""
    fields = ()
    for i in tl.static_range(COUNT):
        fields += (tl.load(pointer + i).to(tl.float32, bitcast=True),)
    return fields


@triton.jit
def store_fields(pointer: tl.tensor, fields: tl.tuple, mask: tl.tensor) -> None:
    """Stores consecutive fields at an int32 pointer, or at each of a vector of them."""
    for i in tl.static_range(len(fields)):
        tl.store(pointer + i, fields[i].to(tl.int32, bitcast=True), mask)


@triton.jit
def broadcast_fields(fields: tl.tuple, ROW_COUNT: tl.constexpr) -> tl.tuple:
    """Returns every field as a vector. A field that does not depend on the row is a scalar."""
    result = ()
    for i in tl.static_range(len(fields)):
        result += (tl.broadcast_to(fields[i], [ROW_COUNT]),)
    return result


@triton.jit
def split_columns(tile: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    """Returns the first `COUNT` columns of a tile."""
    index = tl.arange(0, tile.shape[1])[None, :]
    columns = ()
    for i in tl.static_range(COUNT):
        columns += (tl.sum(tl.where(index == i, tile, 0.0), 1),)
    return columns


@triton.jit
def join_columns(columns: tl.tuple, ROW_COUNT: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """Returns the `[ROW_COUNT, WIDTH]` tile that has these columns, and then zeros."""
    index = tl.arange(0, WIDTH)[None, :]
    tile = tl.full([ROW_COUNT, WIDTH], 0.0, tl.float32)
    for i in tl.static_range(len(columns)):
        tile = tl.where(index == i, tl.broadcast_to(columns[i], [ROW_COUNT])[:, None], tile)
    return tile


@triton.jit
def accumulate(pointer: tl.tensor, value: tl.tensor, mask: tl.tensor, is_first: tl.tensor) -> None:
    """Adds `value` to memory that only this program uses, or overwrites it if `is_first`.

    The addition is atomic only so that it need not wait for a load. The order is deterministic.
    """
    if is_first:
        tl.store(pointer, value, mask)
    else:
        tl.atomic_add(pointer, value, mask, sem="relaxed", scope="cta")

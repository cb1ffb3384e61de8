"""The update kernel: all gradient steps of a small run in one program."""

import dataclasses

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jax import Array

from purejaxrl.kernels import tuning
from purejaxrl.kernels.gradient import build_loss, sum_tiles
from purejaxrl.kernels.launch import launch_kernel
from purejaxrl.kernels.losses import TranslatedLoss
from purejaxrl.kernels.optimizer_step import build_optimizer, update_block
from purejaxrl.kernels.optimizers import TranslatedOptimizer
from purejaxrl.kernels.packing import count_fields, pack_fields, unpack_fields
from purejaxrl.kernels.parameters import ArrayLayout, ParameterLayout
from purejaxrl.kernels.tiles import load_fields, select_run, store_fields


@dataclasses.dataclass(frozen=True)
class Segments:
    """The compile-time constants for copying each parameter array to and from a vector."""

    arrays: tuple[ArrayLayout, ...]
    block_sizes: tuple[int, ...]  # the number of elements of each that are copied at a time
    count: int


def scan_gradient_steps[Carry](
    loss: TranslatedLoss,
    optimizer: TranslatedOptimizer,
    layout: ParameterLayout,
    carry: Carry,
    indices: Array,
) -> tuple[Carry, Array, Array]:
    """Takes a step from `carry` on each minibatch of the `[steps, B]` `indices`.

    The kernel packs and unpacks the carry's arrays itself, since XLA takes a launch for each shape.

    Returns:
        The last carry, the `[steps, fields]` records of the optimiser step, and the loss's
        `[steps, B]` unreduced metric.
    """
    step_count, batch_size = indices.shape
    loss_constants, carry_layout = build_loss(loss, layout, batch_size), optimizer.carry_layout
    tiling = tuning.choose_gradient_tiling(batch_size, loss_constants.max_block_size)
    optimizer_constants = build_optimizer(optimizer, layout, tiling.warp_count)
    block_sizes = tuple(
        min(tuning.get_block_size(array.size), optimizer_constants.block_size)
        for array in layout.arrays
    )
    vectors, scalars = carry_layout.split(carry)
    locations = [(vector, path) for path in layout.offsets for vector in vectors]
    captured = jnp.concatenate([optimizer.captured, loss.captured])
    records, unreduced, _, _, *arrays = launch_kernel(
        update_kernel,
        [captured, loss.features, loss.examples, indices],
        [
            jax.ShapeDtypeStruct((step_count, count_fields(optimizer.record_types)), jnp.int32),
            loss.get_unreduced_type(indices.shape),
            jax.ShapeDtypeStruct((len(vectors), layout.size), jnp.float32),
            jax.ShapeDtypeStruct((loss_constants.sum_size,), jnp.float32),
        ],
        (),
        tiling.warp_count,
        mutable_arrays=[*(vector[path] for vector, path in locations), *pack_fields(scalars)],
        merge_inputs=True,
        max_registers=tuning.MAX_REGISTERS,
        STEP_COUNT=step_count,
        TILE_ROWS=tiling.tile_rows,
        SEGMENTS=Segments(layout.arrays, block_sizes, len(block_sizes)),
        LOSS=loss_constants,
        OPTIMIZER=optimizer_constants,
    )
    for (vector, path), array in zip(locations, arrays, strict=False):
        vector[path] = array
    scalars = unpack_fields(jnp.stack(arrays[len(locations) :]), carry_layout.scalar_types)
    return carry_layout.join(vectors, scalars), records, unreduced


@triton.jit
def update_kernel(
    arrays: tl.tuple,
    captured: tl.tensor,
    features: tl.tensor,
    examples: tl.tensor,
    indices: tl.tensor,
    records: tl.tensor,
    unreduced: tl.tensor,
    vectors: tl.tensor,
    sums: tl.tensor,
    ADDRESSES: tl.constexpr,
    STEP_COUNT: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    SEGMENTS: tl.constexpr,
    LOSS: tl.constexpr,
    OPTIMIZER: tl.constexpr,
) -> None:
    """Trains one run. Threads exchange its vectors and its gradient through cached global memory.

    A barrier therefore separates each store from the loads of the same memory around it. `arrays`
    has each parameter's array of every vector, and then each field of the carry's scalars.
    """
    captured, features, examples, indices, records, unreduced, vectors, sums = select_run(
        (captured, features, examples, indices, records, unreduced, vectors, sums), ADDRESSES
    )
    loss_captured = captured + OPTIMIZER.captured_field_count
    FIRST_SCALAR: tl.constexpr = SEGMENTS.count * OPTIMIZER.vector_count
    scalars = ()
    for i in tl.static_range(tl.constexpr(OPTIMIZER.scalar_field_count)):
        scalars += load_fields(arrays[FIRST_SCALAR + i] + tl.program_id(0), 1)
    _copy_arrays(arrays, vectors, 0, True, SEGMENTS, OPTIMIZER)
    for start in range(0, OPTIMIZER.size, OPTIMIZER.block_size):
        index = start + tl.arange(0, OPTIMIZER.block_size)
        tl.store(sums + index, 0.0, index < OPTIMIZER.size)  # the padding counts in the norm
    for step in tl.range(STEP_COUNT, disable_licm=True):
        tl.debug_barrier()
        first_row = step * LOSS.batch_size
        data = (loss_captured, features, examples, indices + first_row, unreduced + first_row)
        # Unrolled without the branch, the terms would share values that then spill registers.
        for term_index in tl.range(LOSS.term_count, disable_licm=True):
            for i in tl.static_range(tl.constexpr(LOSS.term_count)):
                if term_index == i:
                    sum_tiles(vectors, sums, data, 0, TILE_ROWS, TILE_ROWS, i, LOSS)
        norm = _compute_norm(sums, OPTIMIZER)
        shared_fields = (
            load_fields(captured, OPTIMIZER.captured_field_count),
            scalars,
            (norm,) + load_fields(sums + OPTIMIZER.size, LOSS.metric_count),  # noqa: RUF005
        )
        for start in range(0, OPTIMIZER.size, OPTIMIZER.block_size):
            update_block(vectors, vectors, sums, start, shared_fields, OPTIMIZER)
        scalars, record = OPTIMIZER.update_scalars(*shared_fields)
        store_fields(records + step * len(record), record, None)
    tl.debug_barrier()
    # The compiler cannot know that this is zero. It would otherwise keep the addresses of the loads
    # from `arrays` in registers until these stores, and spill other values.
    zero = tl.program_id(1)
    for i in tl.static_range(len(scalars)):
        store_fields(arrays[FIRST_SCALAR + i] + (tl.program_id(0) + zero), (scalars[i],), None)
    _copy_arrays(arrays, vectors, zero, False, SEGMENTS, OPTIMIZER)


@triton.jit
def _copy_arrays(
    arrays: tl.tuple,
    vectors: tl.tensor,
    zero: tl.tensor,
    IS_PACKING: tl.constexpr,
    SEGMENTS: tl.constexpr,
    OPTIMIZER: tl.constexpr,
) -> None:
    """Copies this run's part of each of `arrays` into `vectors`, or back unless `IS_PACKING`."""
    for i in tl.static_range(tl.constexpr(SEGMENTS.count)):
        _copy_segment(arrays, vectors, zero, IS_PACKING, i, SEGMENTS, OPTIMIZER)


@triton.jit
def _copy_segment(
    arrays: tl.tuple,
    vectors: tl.tensor,
    zero: tl.tensor,
    IS_PACKING: tl.constexpr,
    INDEX: tl.constexpr,
    SEGMENTS: tl.constexpr,
    OPTIMIZER: tl.constexpr,
) -> None:
    """Copies one parameter's array of every vector. All loads come first, so that they overlap."""
    ARRAY: tl.constexpr = SEGMENTS.arrays[INDEX]
    BLOCK_SIZE: tl.constexpr = SEGMENTS.block_sizes[INDEX]
    VECTOR_COUNT: tl.constexpr = OPTIMIZER.vector_count
    run_offset = (tl.program_id(0) + zero).to(tl.int64) * ARRAY.size
    for start in range(0, ARRAY.size, BLOCK_SIZE):
        index = start + zero * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
        mask, packed_index = index < ARRAY.size, index
        if ARRAY.is_transposed:
            column_count = ARRAY.size // ARRAY.row_count
            packed_index = index % column_count * ARRAY.row_count + index // column_count
        values, destinations = (), ()
        for i in tl.static_range(VECTOR_COUNT):
            source = arrays[INDEX * VECTOR_COUNT + i] + (run_offset + index)
            destination = vectors + (i * OPTIMIZER.size + ARRAY.offset) + packed_index
            if not IS_PACKING:
                source, destination = destination, source
            values += (tl.load(source, mask),)
            destinations += (destination,)
        for i in tl.static_range(VECTOR_COUNT):
            tl.store(destinations[i], values[i], mask)


@triton.jit
def _compute_norm(sums: tl.tensor, OPTIMIZER: tl.constexpr) -> tl.tensor:
    squares = tl.full([OPTIMIZER.block_size], 0.0, tl.float32)
    for start in tl.static_range(
        0, tl.constexpr(OPTIMIZER.size), tl.constexpr(OPTIMIZER.block_size)
    ):
        index = start + tl.arange(0, OPTIMIZER.block_size)
        gradient = tl.load(sums + index, index < OPTIMIZER.size, 0.0)
        squares += gradient * gradient
    return tl.sqrt(tl.sum(squares))

"""The optimiser kernel: one step on all parameters in one launch."""

import dataclasses

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jax import Array

from purejaxrl.kernels import tuning
from purejaxrl.kernels.launch import TritonFunction, define_function, launch_kernel
from purejaxrl.kernels.optimizers import PackedCarry, TranslatedOptimizer
from purejaxrl.kernels.packing import count_fields
from purejaxrl.kernels.parameters import ParameterLayout
from purejaxrl.kernels.tiles import load_fields, select_run, store_fields
from purejaxrl.validation import ceil_divide


@dataclasses.dataclass(frozen=True)
class Optimizer:
    """A `TranslatedOptimizer`'s compile-time constants."""

    update_element: TritonFunction
    update_scalars: TritonFunction
    size: int  # of each vector
    vector_count: int
    scalar_field_count: int
    captured_field_count: int
    block_size: int  # the number of elements that are updated at a time


def build_optimizer(
    optimizer: TranslatedOptimizer, layout: ParameterLayout, warp_count: int
) -> Optimizer:
    """Returns the constants of `optimizer`, for programs of `warp_count` warps."""
    return Optimizer(
        update_element=define_function(optimizer.element_source),
        update_scalars=define_function(optimizer.scalar_source),
        size=layout.size,
        vector_count=optimizer.carry_layout.vector_count,
        scalar_field_count=count_fields(optimizer.carry_layout.scalar_types),
        captured_field_count=len(optimizer.captured),
        block_size=warp_count * tuning.OPTIMIZER_ELEMENTS_PER_WARP,
    )


def apply_optimizer_step(
    optimizer: TranslatedOptimizer,
    layout: ParameterLayout,
    carry: PackedCarry,
    sums: Array,
    norm: Array,
) -> tuple[PackedCarry, Array]:
    """Takes one step from a packed `carry`, given the gradient kernel's `sums` and their `norm`.

    Returns:
        The next packed carry, and the fields of the step's record.
    """
    constants = build_optimizer(optimizer, layout, tuning.OPTIMIZER_WARP_COUNT)
    record_type = jax.ShapeDtypeStruct((count_fields(optimizer.record_types),), jnp.int32)
    vectors, scalars, record = launch_kernel(
        optimizer_kernel,
        [*carry, optimizer.captured, sums, norm],
        [*(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in carry), record_type],
        (ceil_divide(layout.size, constants.block_size),),
        tuning.OPTIMIZER_WARP_COUNT,
        METRIC_COUNT=len(sums) - layout.size,
        OPTIMIZER=constants,
    )
    return PackedCarry(vectors, scalars), record


@triton.jit
def optimizer_kernel(
    vectors: tl.tensor,
    scalars: tl.tensor,
    captured: tl.tensor,
    sums: tl.tensor,
    norm: tl.tensor,
    next_vectors: tl.tensor,
    next_scalars: tl.tensor,
    record: tl.tensor,
    ADDRESSES: tl.constexpr,
    METRIC_COUNT: tl.constexpr,
    OPTIMIZER: tl.constexpr,
) -> None:
    """Updates one block of the vectors. Program 0 also stores the scalars and the record."""
    vectors, scalars, captured, sums, norm, next_vectors, next_scalars, record = select_run(
        (vectors, scalars, captured, sums, norm, next_vectors, next_scalars, record), ADDRESSES
    )
    shared_fields = (
        load_fields(captured, OPTIMIZER.captured_field_count),
        load_fields(scalars, OPTIMIZER.scalar_field_count),
        load_fields(norm, 1) + load_fields(sums + OPTIMIZER.size, METRIC_COUNT),
    )
    start = tl.program_id(1) * OPTIMIZER.block_size
    update_block(vectors, next_vectors, sums, start, shared_fields, OPTIMIZER)
    scalar_fields, record_fields = OPTIMIZER.update_scalars(*shared_fields)
    store_fields(next_scalars, scalar_fields, start == 0)
    store_fields(record, record_fields, start == 0)


@triton.jit
def update_block(
    vectors: tl.tensor,
    next_vectors: tl.tensor,
    sums: tl.tensor,
    start: tl.tensor,
    shared_fields: tl.tuple,
    OPTIMIZER: tl.constexpr,
) -> None:
    """Updates a block of each vector, from the captured, scalar and statistics `shared_fields`."""
    index = start + tl.arange(0, OPTIMIZER.block_size)
    mask = index < OPTIMIZER.size
    element = (index.to(tl.float32, bitcast=True), tl.load(sums + index, mask, 0.0))
    for i in tl.static_range(tl.constexpr(OPTIMIZER.vector_count)):
        element += (tl.load(vectors + i * OPTIMIZER.size + index, mask, 0.0),)
    values = OPTIMIZER.update_element(*shared_fields, element)[0]
    for i in tl.static_range(tl.constexpr(OPTIMIZER.vector_count)):
        tl.store(next_vectors + i * OPTIMIZER.size + index, values[i], mask)

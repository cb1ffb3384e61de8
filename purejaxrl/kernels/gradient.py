"""The gradient kernel: the forward pass, loss and backward pass of a minibatch in one launch."""

import dataclasses
import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import triton
import triton.language as tl
from jax import Array

from purejaxrl.kernels import tuning
from purejaxrl.kernels.launch import TritonFunction, define_function, launch_kernel
from purejaxrl.kernels.losses import TranslatedLoss
from purejaxrl.kernels.mlp import Network, build_network, run_backward_pass, run_forward_pass
from purejaxrl.kernels.parameters import ParameterLayout
from purejaxrl.kernels.tiles import (
    accumulate,
    join_columns,
    load_fields,
    select_run,
    split_columns,
)


@dataclasses.dataclass(frozen=True)
class Term:
    """An MLP, the translated `LossTerm` on its outputs, and the offset of that term's metrics."""

    network: Network
    differentiate: TritonFunction
    metric_offset: int


@dataclasses.dataclass(frozen=True)
class Loss:
    """A loss's compile-time constants.

    A buffer of sums holds the gradient in the parameters' layout, and then the metrics.
    """

    terms: tuple[Term, ...]
    term_count: int
    frozen_params_offsets: tuple[int, ...]  # for each forward pass that has no gradient
    frozen_pass_count: int
    features_stride: int  # between the inputs of two forward passes
    batch_size: int
    example_field_count: int
    captured_field_count: int
    extra_offset: int
    extra_count: int
    metric_count: int
    sum_block_size: int  # the padded size of the extra parameters, or of any term's metrics
    sum_size: int

    @property
    def max_block_size(self) -> int:
        """The width of the widest tile of outputs, in any MLP."""
        return max(term.network.max_block_size for term in self.terms)


def build_loss(loss: TranslatedLoss, layout: ParameterLayout, batch_size: int) -> Loss:
    """Returns the constants of `loss`, for minibatches of `batch_size` rows."""
    metric_count = len(loss.metric_names)
    metric_counts = (len(term.metric_names) for term in loss.terms)
    offsets = itertools.accumulate(metric_counts, initial=layout.size)
    terms = tuple(
        Term(build_network(layout, index), define_function(term.source), offset)
        for index, (term, offset) in enumerate(zip(loss.terms, offsets, strict=False))
    )
    return Loss(
        terms=terms,
        term_count=len(terms),
        frozen_params_offsets=tuple(index * layout.size for index in loss.frozen_vector_indices),
        frozen_pass_count=len(loss.frozen_vector_indices),
        features_stride=math.prod(loss.features.shape[1:]),
        batch_size=batch_size,
        example_field_count=loss.examples.shape[-1],
        captured_field_count=len(loss.captured),
        extra_offset=layout.extra_offset,
        extra_count=loss.extra_count,
        metric_count=metric_count,
        sum_block_size=tuning.get_block_size(max(metric_count, loss.extra_count)),
        sum_size=layout.size + tuning.get_block_size(metric_count),
    )


def compute_sums(
    loss: TranslatedLoss, layout: ParameterLayout, params: Array, indices: Array
) -> tuple[Array, Array]:
    """Differentiates the mean loss of the examples at the `[B]` `indices`.

    `params` begins with the packed parameters, and then any other sets that the loss applies.

    Returns:
        The packed gradient followed by the mean metrics, and the loss's `[B]` unreduced metric.
    """
    constants = build_loss(loss, layout, len(indices))
    tiling = tuning.choose_gradient_tiling(len(indices), constants.max_block_size)
    partial_sums, unreduced = launch_kernel(
        gradient_kernel,
        [params, loss.captured, loss.features, loss.examples, indices],
        [
            jax.ShapeDtypeStruct((tiling.program_count, constants.sum_size), jnp.float32),
            loss.get_unreduced_type(indices.shape),
        ],
        (tiling.program_count, constants.term_count),
        tiling.warp_count,
        TILE_ROWS=tiling.tile_rows,
        LOSS=constants,
    )
    is_written = np.concatenate([layout.mask, np.ones(constants.metric_count, bool)])
    # XLA adds these in a fixed order, which atomic additions from several programs would not keep.
    return jnp.where(is_written, partial_sums[:, : len(is_written)].sum(axis=0), 0.0), unreduced


@triton.jit
def gradient_kernel(
    params: tl.tensor,
    captured: tl.tensor,
    features: tl.tensor,
    examples: tl.tensor,
    indices: tl.tensor,
    partial_sums: tl.tensor,
    unreduced: tl.tensor,
    ADDRESSES: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    LOSS: tl.constexpr,
) -> None:
    """Stores the sums of one MLP (grid axis 2) over some of the tiles (grid axis 1)."""
    params, captured, features, examples, indices, partial_sums, unreduced = select_run(
        (params, captured, features, examples, indices, partial_sums, unreduced), ADDRESSES
    )
    sums = partial_sums + tl.program_id(1) * LOSS.sum_size
    data = (captured, features, examples, indices, unreduced)
    first_row, stride = tl.program_id(1) * TILE_ROWS, tl.num_programs(1) * TILE_ROWS
    for i in tl.static_range(tl.constexpr(LOSS.term_count)):
        if tl.program_id(2) == i:
            sum_tiles(params, sums, data, first_row, stride, TILE_ROWS, i, LOSS)


@triton.jit
def sum_tiles(
    params: tl.tensor,
    sums: tl.tensor,
    data: tl.tuple,
    first_row: tl.tensor,
    stride: tl.tensor,
    TILE_ROWS: tl.constexpr,
    TERM_INDEX: tl.constexpr,
    LOSS: tl.constexpr,
) -> None:
    """Stores in `sums` one MLP's gradient and metrics, over a tile in every `stride` rows."""
    # Values that are hoisted out of this loop would spill registers.
    for start in tl.range(first_row, LOSS.batch_size, stride, disable_licm=True):
        _accumulate_tile(params, sums, data, start, start == first_row, TILE_ROWS, TERM_INDEX, LOSS)
        tl.debug_barrier()  # other threads may be the next to load these sums


@triton.jit
def _accumulate_tile(
    params: tl.tensor,
    sums: tl.tensor,
    data: tl.tuple,
    start: tl.tensor,
    is_first: tl.tensor,
    TILE_ROWS: tl.constexpr,
    TERM_INDEX: tl.constexpr,
    LOSS: tl.constexpr,
) -> None:
    """Adds to `sums` the gradient and metrics of one MLP, on the minibatch's rows from `start`."""
    TERM: tl.constexpr = LOSS.terms[TERM_INDEX]
    NETWORK: tl.constexpr = TERM.network
    captured, features, examples, indices, unreduced = data
    batch_indices = start + tl.arange(0, TILE_ROWS)
    is_valid = batch_indices < LOSS.batch_size
    rows = tl.load(indices + tl.minimum(batch_indices, LOSS.batch_size - 1))
    example = load_fields(
        examples + rows.to(tl.int64) * LOSS.example_field_count, LOSS.example_field_count
    )
    frozen_outputs = _run_frozen_passes(params, features, rows, TERM_INDEX, LOSS)
    preactivations = run_forward_pass(params, features, rows, NETWORK)
    outputs = preactivations[NETWORK.depth - 1]
    output_gradient, extra_gradient, metrics, unreduced_metric = TERM.differentiate(
        load_fields(captured, LOSS.captured_field_count),
        example,
        load_fields(params + LOSS.extra_offset, LOSS.extra_count),
        frozen_outputs,
        split_columns(outputs, NETWORK.output_count),
    )
    if len(unreduced_metric) > 0:
        tl.store(unreduced + batch_indices, unreduced_metric[0], is_valid)
    _accumulate_means(sums + LOSS.extra_offset, extra_gradient, is_valid, is_first, LOSS)
    _accumulate_means(sums + TERM.metric_offset, metrics, is_valid, is_first, LOSS)
    cotangent = _join_weighted_columns(output_gradient, is_valid, outputs.shape[1], LOSS)
    run_backward_pass(params, sums, features, rows, preactivations, cotangent, is_first, NETWORK)


@triton.jit
def _run_frozen_passes(
    params: tl.tensor,
    features: tl.tensor,
    rows: tl.tensor,
    TERM_INDEX: tl.constexpr,
    LOSS: tl.constexpr,
) -> tl.tuple:
    """Returns the output columns of all forward passes that have no gradient, in order."""
    NETWORK: tl.constexpr = LOSS.terms[TERM_INDEX].network
    COUNT: tl.constexpr = LOSS.frozen_pass_count
    WIDTH: tl.constexpr = NETWORK.output_count
    outputs = ()
    for _ in tl.static_range(COUNT * WIDTH):
        outputs += (tl.full([rows.shape[0]], 0.0, tl.float32),)
    if COUNT > 0:
        # Unrolled, the passes would share values that then spill registers.
        for pass_index in tl.range(COUNT, disable_licm=True):
            params_offset = 0
            for i in tl.static_range(COUNT):
                params_offset += tl.where(pass_index == i, LOSS.frozen_params_offsets[i], 0)
            pass_features = features + tl.cast(pass_index + 1, tl.int64) * LOSS.features_stride
            layers = run_forward_pass(params + params_offset, pass_features, rows, NETWORK)
            columns = split_columns(layers[NETWORK.depth - 1], WIDTH)
            next_outputs = ()
            for i in tl.static_range(COUNT * WIDTH):
                next_outputs += (
                    tl.where(pass_index == i // WIDTH, columns[i % WIDTH], outputs[i]),
                )
            outputs = next_outputs
    return outputs


@triton.jit
def _join_weighted_columns(
    columns: tl.tuple, is_valid: tl.tensor, WIDTH: tl.constexpr, LOSS: tl.constexpr
) -> tl.tensor:
    """Returns `columns` as a tile, scaled by `1 / batch_size` and with zeros in invalid rows."""
    tile = join_columns(columns, is_valid.shape[0], WIDTH)
    return tl.where(is_valid[:, None], tile * (1 / LOSS.batch_size), 0.0)


@triton.jit
def _accumulate_means(
    pointer: tl.tensor,
    columns: tl.tuple,
    is_valid: tl.tensor,
    is_first: tl.tensor,
    LOSS: tl.constexpr,
) -> None:
    if len(columns) > 0:
        index = tl.arange(0, LOSS.sum_block_size)
        means = tl.sum(_join_weighted_columns(columns, is_valid, LOSS.sum_block_size, LOSS), 0)
        accumulate(pointer + index, means, index < len(columns), is_first)

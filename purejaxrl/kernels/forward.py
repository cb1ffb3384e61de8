"""The forward kernel: an MLP on a batch, with no hidden layer written to memory."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jax import Array

from purejaxrl._jax.liveness import find_live_inputs
from purejaxrl.kernels import tuning
from purejaxrl.kernels.launch import launch_kernel
from purejaxrl.kernels.mlp import build_network, run_forward_pass
from purejaxrl.kernels.networks import TORSO_FEATURES_MESSAGE, Application, call_with_head_outputs
from purejaxrl.kernels.packing import FLOAT_SCALAR
from purejaxrl.kernels.parameters import ParameterLayout
from purejaxrl.kernels.tiles import select_run
from purejaxrl.kernels.translation import UnsupportedError
from purejaxrl.type_aliases import Params


def call_with_forward_kernel[Result](
    function: Callable[[], Result], layout: ParameterLayout, params: Params
) -> Result:
    """Calls `function`, with one launch for each MLP of the network that it applies.

    The compiler removes a launch whose outputs are unused.

    Args:
        function: Applies the network with `params`, and returns a pytree of arrays.
        layout: The layout of `params`.
        params: The network's parameters.

    Raises:
        UnsupportedError: If the result of `function` contains or depends on a torso's features.
    """
    _check_torso_features_unused(function, layout, params)

    def compute_outputs(application: Application, features: Array) -> Array:
        network, row_count = build_network(layout, application.perceptron_index), len(features)
        tiling = tuning.choose_forward_tiling(row_count, network.max_block_size)
        return launch_kernel(
            forward_kernel,
            [layout.pack(params), features],
            [jax.ShapeDtypeStruct((row_count, network.output_count), jnp.float32)],
            (tiling.program_count,),
            tiling.warp_count,
            merge_inputs=True,
            ROW_COUNT=row_count,
            TILE_ROWS=tiling.tile_rows,
            NETWORK=network,
        )[0]

    return call_with_head_outputs(
        function, layout.perceptrons, [params], compute_outputs, placeholder=jnp.float32(0)
    )


def _check_torso_features_unused(
    function: Callable[[], object], layout: ParameterLayout, params: Params
) -> None:
    def create_zero_outputs(application: Application, features: Array) -> Array:
        output_count = layout.perceptrons[application.perceptron_index].output_count
        return jnp.zeros((len(features), output_count), jnp.float32)

    def compute_result(placeholder: Array) -> object:
        return call_with_head_outputs(
            function, layout.perceptrons, [params], create_zero_outputs, placeholder
        )

    if any(find_live_inputs(jax.make_jaxpr(compute_result)(FLOAT_SCALAR).jaxpr)):
        raise UnsupportedError(f"in the forward pass, {TORSO_FEATURES_MESSAGE}")


@triton.jit
def forward_kernel(
    params: tl.tensor,
    features: tl.tensor,
    outputs: tl.tensor,
    ADDRESSES: tl.constexpr,
    ROW_COUNT: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    NETWORK: tl.constexpr,
) -> None:
    """Stores the `[ROW_COUNT, outputs]` results of the heads, in a grid-stride loop over tiles."""
    params, features, outputs = select_run((params, features, outputs), ADDRESSES)
    for start in range(tl.program_id(1) * TILE_ROWS, ROW_COUNT, tl.num_programs(1) * TILE_ROWS):
        rows = start + tl.arange(0, TILE_ROWS)
        layers = run_forward_pass(params, features, tl.minimum(rows, ROW_COUNT - 1), NETWORK)
        tile = layers[NETWORK.depth - 1]
        columns = tl.arange(0, tile.shape[1])[None, :]
        mask = (rows[:, None] < ROW_COUNT) & (columns < NETWORK.output_count)
        tl.store(outputs + rows.to(tl.int64)[:, None] * NETWORK.output_count + columns, tile, mask)

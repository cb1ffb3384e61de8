"""The rollout kernel: every step of every environment in one launch."""

import itertools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jax import Array

from purejaxrl.kernels import tuning
from purejaxrl.kernels.launch import define_function, launch_kernel
from purejaxrl.kernels.mlp import (
    MAX_INPUT_BLOCK_SIZE,
    apply_layers,
    build_network,
    load_layers,
)
from purejaxrl.kernels.networks import (
    TORSO_FEATURES_MESSAGE,
    Application,
    allows_tf32,
    call_with_head_outputs,
)
from purejaxrl.kernels.packing import (
    FLOAT_SCALAR,
    count_fields,
    get_row_types,
    pack_fields,
    unpack_fields,
)
from purejaxrl.kernels.parameters import ParameterLayout
from purejaxrl.kernels.tiles import (
    broadcast_fields,
    join_columns,
    load_fields,
    select_run,
    split_columns,
    store_fields,
)
from purejaxrl.kernels.translation import (
    Translator,
    UnsupportedError,
    create_inputs,
    create_unsupported,
    flatten_elements,
    generate_source,
)
from purejaxrl.type_aliases import Params, PyTree

MAX_CARRY_FIELDS = 128  # each takes a register throughout the rollout
MAX_WEIGHT_BYTES = 88 * 1024  # all stay in shared memory, of which some GPUs have 99 KiB


def check_rollout_size(layout: ParameterLayout, carry: PyTree) -> None:
    """Raises `UnsupportedError` if an observation, one row of `carry` or the actor is too large."""
    input_count, field_count = layout.layers[0][0].input_count, count_fields(get_row_types(carry))
    if input_count > MAX_INPUT_BLOCK_SIZE:
        raise UnsupportedError(
            f"the observation has {input_count} features, and the limit is {MAX_INPUT_BLOCK_SIZE}"
        )
    if field_count > MAX_CARRY_FIELDS:
        raise UnsupportedError(
            f"the state has {field_count} elements, and the limit is {MAX_CARRY_FIELDS}"
        )
    weight_count = sum(
        tuning.get_block_size(layer.input_count) * tuning.get_block_size(layer.output_count)
        for layer in layout.layers[0]
    )
    # At full precision each weight is held as two TF32 numbers.
    if (weight_bytes := weight_count * (4 if allows_tf32() else 8)) > MAX_WEIGHT_BYTES:
        raise UnsupportedError(
            f"the actor's padded weights take {weight_bytes} bytes, and the limit is "
            f"{MAX_WEIGHT_BYTES}"
        )


def scan_rollout[Carry, Noise, Record](
    step: Callable[[Carry, Noise], tuple[Carry, Record]],
    carry: Carry,
    noise: Noise,
    layout: ParameterLayout,
    params: Params,
) -> tuple[Carry, Record]:
    """Computes `lax.scan(vmap(step), carry, noise)` in one launch.

    Args:
        step: One step of one environment. It applies the network once, to features that depend on
            the carry alone, and uses only the heads of the first MLP.
        carry: `[B, ...]` arrays.
        noise: `[T, B, ...]` arrays of random numbers.
        layout: The layout of `params`.
        params: The parameters of the network that `step` applies.

    Returns:
        The last carry, and the `[T, B, ...]` records.

    Raises:
        UnsupportedError: If `step` has no translation, or uses a torso's features.
    """
    step_count, env_count = jax.tree.leaves(noise)[0].shape[:2]
    network = build_network(layout, 0)
    output_types = [
        jax.ShapeDtypeStruct((1, perceptron.output_count), jnp.float32)
        for perceptron in layout.perceptrons
    ]

    def step_from_outputs(
        carry: Carry, noise: Noise, outputs: list[Array], placeholder: Array
    ) -> tuple[list[Array], Carry, Record]:
        features: list[Array] = []

        def supply_outputs(application: Application, inputs: Array) -> Array:
            if application.perceptron_index == 0:
                features.append(inputs)
            return outputs[application.perceptron_index]

        results = call_with_head_outputs(
            lambda: step(carry, noise), layout.perceptrons, [params], supply_outputs, placeholder
        )
        if len(features) != 1:
            raise UnsupportedError("the network must be applied exactly once")
        return features, *results

    carry_types, noise_types = get_row_types(carry), get_row_types(noise, 2)
    translator = Translator()
    (features, next_carry, record), (*_, record_types) = translator.translate(
        step_from_outputs,
        (carry_types, noise_types, output_types, FLOAT_SCALAR),
        (
            create_inputs("carry", carry_types),
            create_inputs("noise", noise_types),
            create_inputs("outputs", output_types),
            create_unsupported(TORSO_FEATURES_MESSAGE),
        ),
    )
    encode_source = generate_source("encode", ["captured", "carry"], [flatten_elements(features)])
    step_source = generate_source(
        "step",
        ["captured", "carry", "noise", "outputs"],
        [flatten_elements(next_carry), flatten_elements(record)],
    )
    captured = pack_fields(translator.captured_arrays)
    # Each array is updated in place, since XLA takes several launches to split a single buffer.
    carry_arrays = [pack_fields(x, (env_count,)) for x in jax.tree.leaves(carry) if x.size]
    noise_fields = pack_fields(noise, (step_count, env_count))
    tiling = tuning.choose_rollout_tiling(env_count)
    records, *carry_arrays = launch_kernel(
        rollout_kernel,
        [layout.pack(params), captured, noise_fields],
        [jax.ShapeDtypeStruct((step_count, env_count, count_fields(record_types)), jnp.int32)],
        (tiling.program_count,),
        tiling.warp_count,
        mutable_arrays=carry_arrays,
        merge_inputs=True,
        max_registers=tuning.MAX_REGISTERS,
        STEP_COUNT=step_count,
        ENV_COUNT=env_count,
        TILE_ROWS=tiling.tile_rows,
        CAPTURED_FIELDS=len(captured),
        CARRY_BOUNDS=tuple(itertools.accumulate((x.shape[1] for x in carry_arrays), initial=0)),
        NOISE_FIELDS=noise_fields.shape[-1],
        NETWORK=network,
        ENCODE=define_function(encode_source),
        STEP=define_function(step_source),
    )
    final_carry = jnp.concatenate(carry_arrays, axis=1)
    return unpack_fields(final_carry, carry_types), unpack_fields(records, record_types)


@triton.jit
def rollout_kernel(
    carry_arrays: tl.tuple,
    params: tl.tensor,
    captured: tl.tensor,
    noise: tl.tensor,
    records: tl.tensor,
    ADDRESSES: tl.constexpr,
    STEP_COUNT: tl.constexpr,
    ENV_COUNT: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    CAPTURED_FIELDS: tl.constexpr,
    CARRY_BOUNDS: tl.constexpr,
    NOISE_FIELDS: tl.constexpr,
    NETWORK: tl.constexpr,
    ENCODE: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Steps one tile of environments, with the weights and the carry kept in on-chip memory.

    Array `i` of `carry_arrays` holds the fields from `CARRY_BOUNDS[i]` to `CARRY_BOUNDS[i + 1]`.
    """
    params, captured, noise, records = select_run((params, captured, noise, records), ADDRESSES)
    FIRST_LAYER: tl.constexpr = NETWORK.layers[0]
    layers = load_layers(params, NETWORK)
    captured_fields = load_fields(captured, CAPTURED_FIELDS)
    envs = tl.program_id(1) * TILE_ROWS + tl.arange(0, TILE_ROWS)
    is_valid = envs < ENV_COUNT
    envs = tl.minimum(envs, ENV_COUNT - 1)  # a padding row repeats the last, and stores nothing
    carry = ()
    for i in tl.static_range(len(carry_arrays)):
        pointers = _index_carry(
            carry_arrays[i], envs, CARRY_BOUNDS[i + 1] - CARRY_BOUNDS[i], ENV_COUNT
        )
        carry += load_fields(pointers, CARRY_BOUNDS[i + 1] - CARRY_BOUNDS[i])
    rows = envs.to(tl.int64)
    for _ in range(STEP_COUNT):
        noise_fields = load_fields(noise + rows * NOISE_FIELDS, NOISE_FIELDS)
        features = join_columns(
            ENCODE(captured_fields, carry)[0], TILE_ROWS, FIRST_LAYER.input_block_size
        )
        outputs = split_columns(apply_layers(features, layers, NETWORK), NETWORK.output_count)
        next_carry, record = STEP(captured_fields, carry, noise_fields, outputs)
        store_fields(records + rows * len(record), record, is_valid)
        carry = broadcast_fields(next_carry, TILE_ROWS)
        rows += ENV_COUNT
    tl.debug_barrier()  # several threads load each initial value
    for i in tl.static_range(len(carry_arrays)):
        pointers = _index_carry(
            carry_arrays[i], envs, CARRY_BOUNDS[i + 1] - CARRY_BOUNDS[i], ENV_COUNT
        )
        store_fields(pointers, carry[CARRY_BOUNDS[i] : CARRY_BOUNDS[i + 1]], is_valid)


@triton.jit
def _index_carry(
    array: tl.tensor, envs: tl.tensor, FIELD_COUNT: tl.constexpr, ENV_COUNT: tl.constexpr
) -> tl.tensor:
    """Returns the pointers to this run's `envs`, in a `[runs, ENV_COUNT, FIELD_COUNT]` array."""
    return array + (tl.program_id(0).to(tl.int64) * ENV_COUNT + envs) * FIELD_COUNT

"""Turns generated source into Triton functions, and launches kernels under any `vmap`."""

import functools
import hashlib
import itertools
import linecache
import logging
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import jax_triton
import triton
import triton.language as tl
from jax import Array
from triton.language.extra import libdevice

from purejaxrl._jax.compilation import get_compute_capability
from purejaxrl._jax.vmap_merging import call_with_merged_vmap_axes
from purejaxrl.kernels import interpreter, tuning
from purejaxrl.kernels.packing import get_row_types
from purejaxrl.kernels.parameters import ALIGNMENT
from purejaxrl.type_aliases import Untyped

type TritonFunction = Untyped  # the result of `triton.jit`, whose class the interpreter changes

_PTX_VERSION = 83  # CUDA 12.3's, which has every instruction that Ampere and Hopper need
_logger = logging.getLogger(__package__)


@functools.cache
def define_function(source: str) -> TritonFunction:
    """Returns the function that `source`, a result of `generate_source`, defines."""
    digest = hashlib.sha256(source.encode()).hexdigest()[:16]
    filename = f"<translated {digest}>"
    # Triton reads a function's source through `inspect`.
    linecache.cache[filename] = (len(source), None, source.splitlines(True), filename)
    namespace = {
        "__name__": f"translated_{digest}",  # Triton identifies a function by its qualified name
        "libdevice": interpreter.libdevice if interpreter.is_enabled() else libdevice,
        "tl": tl,
        "triton": triton,
    }
    definitions: dict[str, TritonFunction] = {}
    exec(compile(source, filename, "exec"), namespace, definitions)
    return definitions.popitem()[1]


def launch_kernel(
    kernel: TritonFunction,
    inputs: Sequence[Array],
    output_types: Sequence[jax.ShapeDtypeStruct],
    grid: tuple[int, ...],
    warp_count: int,
    mutable_arrays: Sequence[Array] = (),
    merge_inputs: bool = False,
    max_registers: int | None = None,
    **constants: object,
) -> list[Array]:
    """Runs `kernel` once for all runs, however many `vmap`s enclose the call.

    Args:
        kernel: Takes a pointer for each input and then each output, `ADDRESSES` and `constants`.
            Axis 0 of its grid is the run, and `tiles.select_run` offsets the pointers to it.
        inputs: One run's arrays.
        output_types: The shapes and dtypes of one run's results.
        grid: Axes 1 and 2 of the grid.
        warp_count: The number of warps in each program.
        mutable_arrays: One run's arrays that the kernel updates in place. If there are any, its
            first argument is the tuple of their pointers, which `ADDRESSES` does not cover.
        merge_inputs: Pass small 32-bit `inputs` in one buffer, which XLA computes in one launch
            instead of one for each. It does not suit inputs that are already in memory.
        max_registers: The registers that a thread may use. By default `ptxas` may spill a few
            values in order to fit more programs on a multiprocessor.
        **constants: The kernel's `tl.constexpr` arguments.

    Returns:
        The outputs, and then the final values of `mutable_arrays`.
    """
    _logger.info("Using %s", kernel.__name__)

    def launch_runs(*arrays: Array) -> list[Array]:
        run_count = len(arrays[0])
        run_types = [
            jax.ShapeDtypeStruct((run_count, *output_type.shape), output_type.dtype)
            for output_type in output_types
        ]
        mutable_values, input_values = arrays[: len(mutable_arrays)], arrays[len(mutable_arrays) :]
        addresses = [(0, x.size) for x in inputs]
        if merge_inputs and sum(x.size for x in input_values) <= tuning.MAX_MERGED_INPUT_SIZE:
            input_values, addresses = _merge_arrays(input_values)
        addresses += [(0, x.size) for x in output_types]
        arguments = constants | {"ADDRESSES": tuple(addresses)}
        if interpreter.is_enabled():
            interpret = functools.partial(
                interpreter.run_kernel, kernel, (run_count, *grid), arguments, run_types
            )
            result_types = [*run_types, *get_row_types(mutable_values, 0)]
            return jax.pure_callback(interpret, result_types, mutable_values, input_values)
        references = tuple(map(jax.new_ref, mutable_values))
        outputs = jax_triton.triton_call(
            *([references] if references else []),
            *input_values,
            kernel=kernel,
            out_type=run_types,
            grid=(run_count, *grid),
            name=kernel.__name__,
            num_warps=warp_count,
            num_stages=1,
            backend_options=_get_backend_options() | {"maxnreg": max_registers},
            **arguments,
        )
        return [*outputs, *map(jax.freeze, references)]

    return call_with_merged_vmap_axes(launch_runs, [*mutable_arrays, *inputs])


def _merge_arrays(arrays: Sequence[Array]) -> tuple[tuple[Array, ...], list[tuple[int, int]]]:
    """Concatenates `[R, ...]` arrays, and returns the result in each one's dtype, and addresses."""
    rows = [array.reshape(len(array), -1).view(jnp.int32) for array in arrays]
    rows = [jnp.pad(row, [(0, 0), (0, -row.shape[1] % ALIGNMENT)]) for row in rows]
    merged = jnp.concatenate(rows, axis=1)
    offsets = itertools.accumulate((row.shape[1] for row in rows[:-1]), initial=0)
    addresses = [(offset, merged.shape[1]) for offset in offsets]
    return tuple(merged.view(array.dtype) for array in arrays), addresses


def _get_backend_options() -> dict[str, object]:
    """Returns Triton's compiler options, with the oldest PTX version that suits the device.

    jax-triton assembles with the first `ptxas` on `PATH`, which may be older than Triton's.
    """
    needs_newer_ptx = (get_compute_capability() or 0) >= 10
    return {"enable_fp_fusion": True, "ptx_version": None if needs_newer_ptx else _PTX_VERSION}

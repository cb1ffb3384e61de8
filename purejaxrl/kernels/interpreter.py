"""Runs kernels on NumPy arrays in Triton's interpreter, which `TRITON_INTERPRET=1` turns on.

This is for tests and debugging. The interpreter expects PyTorch tensors and has no libdevice, so
this module supplies both, through the interpreter's private interface.
"""

import dataclasses
import functools
import threading
import types
from collections.abc import Callable, Mapping, Sequence
from unittest import mock

import jax
import numpy as np
import scipy.special
import triton
import triton.language as tl
from numpy.typing import ArrayLike
from triton.runtime.interpreter import GridExecutor, InterpreterBuilder, TensorHandle

from purejaxrl.kernels.translation.elementwise import LIBDEVICE_FUNCTIONS
from purejaxrl.type_aliases import Untyped

_UNWRITTEN_BYTE = 0xFF  # NaN as a float32, so that an output that is never stored is detected
_lock = threading.Lock()  # the interpreter's state is global


@dataclasses.dataclass
class _Pointer:
    """The part of a PyTorch tensor that the interpreter reads."""

    array: np.ndarray

    @property
    def dtype(self) -> str:
        return self.array.dtype.name

    def data_ptr(self) -> int:
        return self.array.ctypes.data


def is_enabled() -> bool:
    """Returns whether kernels are interpreted, and not compiled."""
    return triton.knobs.runtime.interpret


def run_kernel(
    kernel: Untyped,
    grid: tuple[int, ...],
    constants: Mapping[str, object],
    output_types: Sequence[jax.ShapeDtypeStruct],
    mutable_arrays: Sequence[ArrayLike],
    inputs: Sequence[ArrayLike],
) -> list[np.ndarray]:
    """Runs `kernel` with the arguments and results that `launch_kernel` describes."""
    copies = [np.array(array, order="C") for array in mutable_arrays]
    outputs = [np.empty(output_type.shape, output_type.dtype) for output_type in output_types]
    for output in outputs:
        output.view(np.uint8).fill(_UNWRITTEN_BYTE)
    pointers = [_Pointer(np.ascontiguousarray(array)) for array in (*inputs, *outputs)]
    no_device_copies = mock.patch.multiple(
        GridExecutor, _init_args_hst=lambda _, *args: args, _restore_args_dev=lambda *_: None
    )
    typed_splat = mock.patch.object(InterpreterBuilder, "create_splat", _create_splat)
    with _lock, no_device_copies, typed_splat, np.errstate(all="ignore"):
        kernel[grid](*([tuple(map(_Pointer, copies))] if copies else []), *pointers, **constants)
    return outputs + copies


def _create_splat(
    _: InterpreterBuilder, block_type: tl.block_type, scalar: TensorHandle
) -> TensorHandle:
    """Broadcasts `scalar`. Triton's version gives a comparison's result its operands' dtype."""
    return TensorHandle(np.full(block_type.shape, scalar.data.flat[0]), block_type.scalar)


def _apply_to_tensors(function: Callable[..., np.ndarray], *tensors: tl.tensor) -> tl.tensor:
    values = function(*(tensor.handle.data for tensor in tensors)).astype(np.float32)
    widest = max(tensors, key=lambda tensor: len(tensor.shape))
    return tl.tensor(TensorHandle(values, tl.float32), widest.type)


def _round_away_from_zero(values: np.ndarray) -> np.ndarray:
    return np.trunc(values.astype(np.float64) + np.copysign(0.5, values))


_FUNCTIONS = {
    name: getattr(scipy.special if name.startswith("erf") else np, name)
    for name in (*LIBDEVICE_FUNCTIONS.values(), "rint")
} | {"round": _round_away_from_zero}

libdevice = types.SimpleNamespace(
    **{
        name: functools.partial(_apply_to_tensors, function)
        for name, function in _FUNCTIONS.items()
    }
)

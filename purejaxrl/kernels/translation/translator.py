"""Evaluates a jaxpr on arrays of expressions."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import cast

import jax
import numpy as np

from purejaxrl._jax.jaxpr_evaluation import (
    ArrayType,
    Equation,
    Jaxpr,
    evaluate_jaxpr,
    get_operand_types,
    get_result_types,
    split_scan_operands,
)
from purejaxrl._jax.tracing import is_traced
from purejaxrl.errors import ConfigError, summarize_error
from purejaxrl.kernels.translation.arrays import ARRAY_RULES, create_constants
from purejaxrl.kernels.translation.elementwise import (
    ELEMENTWISE_RULES,
    map_elements,
    select_by_index,
)
from purejaxrl.kernels.translation.expressions import (
    Elements,
    UnsupportedError,
    create_expression,
    create_inputs,
    create_unsupported,
    flatten_elements,
    get_triton_dtype,
    is_key_dtype,
)
from purejaxrl.kernels.translation.indexing import INDEXING_RULES
from purejaxrl.kernels.translation.random import RANDOM_RULES
from purejaxrl.type_aliases import PyTree

# Each element takes a register and each operation is unrolled, so these bound the compile time.
MAX_ARRAY_SIZE = 256
MAX_OPERATION_COUNT = 12_000

IDENTITY_PRIMITIVES = {
    "copy",
    "name",
    "optimization_barrier",
    "random_clone",
    "reshard",
    "stop_gradient",
}
# Primitive name to the parameter that holds the function that it calls.
CALL_PRIMITIVES = {
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "custom_vmap_call": "call",
    "jit": "jaxpr",
    "remat2": "jaxpr",
}
SHAPED_RULES = ARRAY_RULES | INDEXING_RULES | RANDOM_RULES
_THREEFRY_OPERATION_COUNT = 80


class Translator:
    """Translates the functions of one kernel, and collects the traced values that they close over.

    Attributes:
        captured_arrays: The closed-over values, whose fields are the input group "captured".
    """

    def __init__(self, overrides: Mapping[str, str] | None = None) -> None:
        """`overrides` maps elementwise primitives to float32 templates that replace their rules."""
        self._overrides = overrides or {}
        self.captured_arrays: list[jax.Array] = []
        self._captured_inputs: list[Elements] = []
        self._operation_count = 0
        self._is_elementwise = False

    def translate(
        self,
        function: Callable[..., PyTree],
        arg_types: Sequence[PyTree],
        args: Sequence[PyTree],
        *,
        is_elementwise: bool = False,
    ) -> tuple[PyTree, PyTree]:
        """Returns the pytree of `Elements` that `function` computes, and its shapes and dtypes.

        Args:
            function: A JAX function.
            arg_types: Its arguments, or their shapes and dtypes.
            args: The same pytrees with `Elements` for leaves.
            is_elementwise: Represent each array by a single element, of shape `()`. Only
                operations that treat all elements alike are then supported, on arrays of any size.

        Raises:
            UnsupportedError: If tracing fails or has a side effect. A result that has no
                translation raises when it is used.
        """
        traced, result_types = trace_function(function, arg_types)
        if traced.effects:
            raise UnsupportedError("a side effect, such as jax.debug.print, cannot run in a kernel")
        self._operation_count, self._is_elementwise = 0, is_elementwise
        outputs = self._evaluate_jaxpr(traced, jax.tree.leaves(args))
        return jax.tree.unflatten(jax.tree.structure(result_types), outputs), result_types

    def _evaluate_jaxpr(self, jaxpr: Jaxpr, inputs: Sequence[Elements]) -> list[Elements]:
        return evaluate_jaxpr(jaxpr, inputs, self._read_constant, self._evaluate_or_defer_error)

    def _evaluate_or_defer_error(
        self, equation: Equation, inputs: list[Elements]
    ) -> Sequence[Elements]:
        """Returns the results of `equation`, which raise when used if it has no translation."""
        try:
            return self._evaluate_equation(equation, inputs)
        except UnsupportedError as error:
            return [self._create_unsupported(error, aval) for aval in get_result_types(equation)]

    def _read_constant(self, value: jax.Array, aval: ArrayType) -> Elements:
        try:
            self._check_type(aval)
            if self._is_elementwise and aval.shape:
                raise UnsupportedError(f"a constant of shape {aval.shape} is not elementwise")
        except UnsupportedError as error:
            return self._create_unsupported(error, aval)
        if not is_traced(value) and not is_key_dtype(aval.dtype):
            return create_constants(value, aval.dtype)
        for array, inputs in zip(self.captured_arrays, self._captured_inputs, strict=True):
            if array is value:
                return inputs
        first_index = len(flatten_elements(self._captured_inputs))
        self.captured_arrays.append(value)
        self._captured_inputs.append(create_inputs("captured", aval, first_index))
        return self._captured_inputs[-1]

    def _evaluate_equation(self, equation: Equation, inputs: list[Elements]) -> Sequence[Elements]:
        name, params = equation.primitive.name, equation.params
        if name in IDENTITY_PRIMITIVES:
            return inputs
        if name in CALL_PRIMITIVES:
            return self._evaluate_jaxpr(params[CALL_PRIMITIVES[name]], inputs)
        if name == "cond":
            branches = [self._evaluate_jaxpr(branch, inputs[1:]) for branch in params["branches"]]
            return [self._select_branch(inputs[0], cases) for cases in zip(*branches, strict=True)]
        if name == "platform_index":
            platforms = enumerate(params["platforms"])
            index = next(i for i, names in platforms if names is None or "cuda" in names)
            return [create_constants(index, np.int32)]
        if name == "scan" and not self._is_elementwise:
            return self._unroll_scan(equation, inputs)

        avals = [*get_operand_types(equation), *get_result_types(equation)]
        self._check_operands(name, inputs, avals)
        if name in self._overrides:
            rule = functools.partial(create_expression, self._overrides[name], np.float32)
            return [map_elements(rule, *inputs)]
        if name in ELEMENTWISE_RULES:
            return [map_elements(functools.partial(ELEMENTWISE_RULES[name], **params), *inputs)]
        if self._is_elementwise:
            if name == "broadcast_in_dim" and not avals[0].shape:
                return inputs
            raise UnsupportedError(f"the JAX primitive {name} is not elementwise")
        if name not in SHAPED_RULES:
            raise UnsupportedError(f"the JAX primitive {name} has no Triton translation")
        outputs = SHAPED_RULES[name](*inputs, **params)
        return cast(list[Elements], outputs if equation.primitive.multiple_results else [outputs])

    def _check_operands(
        self, name: str, inputs: Sequence[Elements], avals: Sequence[ArrayType]
    ) -> None:
        """Raises an operand's error, or one for a dtype or size that is out of range."""
        for array in inputs:
            if array.size and (reason := getattr(array.flat[0], "error", None)):
                raise UnsupportedError(reason)
        for aval in avals:
            self._check_type(aval)
        if not self._is_elementwise:
            self._count_operations(_estimate_operation_count(name, avals))

    def _check_type(self, aval: ArrayType) -> None:
        if not is_key_dtype(aval.dtype):
            get_triton_dtype(aval.dtype)
        if not self._is_elementwise and not 0 < aval.size <= MAX_ARRAY_SIZE:
            raise UnsupportedError(
                f"an array of shape {aval.shape} must have 1 to {MAX_ARRAY_SIZE} elements"
            )

    def _count_operations(self, count: int) -> None:
        self._operation_count += count
        if self._operation_count > MAX_OPERATION_COUNT:
            raise UnsupportedError(
                f"the function has more than {MAX_OPERATION_COUNT} scalar operations"
            )

    def _create_unsupported(self, error: UnsupportedError, aval: ArrayType) -> Elements:
        return create_unsupported(str(error), () if self._is_elementwise else aval.shape)

    def _select_branch(self, index: Elements, results: Sequence[Elements]) -> Elements:
        if index.item().constant is not None:
            return results[index.item().constant]
        self._count_operations(results[0].size * len(results))
        return map_elements(select_by_index, index, *results)

    def _unroll_scan(self, equation: Equation, inputs: list[Elements]) -> list[Elements]:
        length, body = equation.params["length"], equation.params["jaxpr"]
        constants, carry, sequences = split_scan_operands(equation, inputs)
        carry_count = len(carry)
        order = slice(None, None, -1 if equation.params["reverse"] else 1)
        if not length:
            raise UnsupportedError("a scan of length 0 has no Triton translation")
        step_outputs = []
        for step in range(length)[order]:
            self._count_operations(1)
            slices = [sequence[step, ...] for sequence in sequences]
            outputs = self._evaluate_jaxpr(body, [*constants, *carry, *slices])
            carry = outputs[:carry_count]
            step_outputs.append(outputs[carry_count:])
        return [*carry, *map(np.stack, zip(*step_outputs[order], strict=True))]


def trace_function(
    function: Callable[..., PyTree], arg_types: Sequence[PyTree]
) -> tuple[Jaxpr, PyTree]:
    """Returns the jaxpr of `function`, and the shapes and dtypes of its results.

    Raises:
        UnsupportedError: If tracing fails. A function that works on a full batch in XLA need not
            work on the shapes that a kernel passes to it.
    """
    try:
        # `make_jaxpr` caches by function, and would miss a change to what it closes over.
        return jax.make_jaxpr(lambda *args: function(*args), return_shape=True)(*arg_types)
    except ConfigError:
        raise
    except Exception as error:
        raise UnsupportedError(
            f"tracing it row by row fails with {summarize_error(error)}"
        ) from error


def _estimate_operation_count(name: str, avals: Sequence[ArrayType]) -> int:
    """Returns the scalar operation count of an equation, from its operand and result `avals`."""
    sizes = [aval.size for aval in avals]
    if name in ("random_bits", "random_fold_in", "random_split"):
        return _THREEFRY_OPERATION_COUNT * sizes[-1]
    if name == "dot_general":
        return 2 * math.isqrt(math.prod(sizes))
    if name in INDEXING_RULES:
        return sizes[0] * avals[1].size // max(1, avals[1].ndim and avals[1].shape[-1])
    is_computed = name in ELEMENTWISE_RULES or name.startswith(("reduce_", "cum", "arg"))
    return max(sizes) if is_computed else 0

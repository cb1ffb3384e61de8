"""Evaluates the operands of the comparisons inside a function."""

from collections.abc import Callable, Iterator, Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend import core
from jax.interpreters import partial_eval

from purejaxrl.dtypes import is_key
from purejaxrl.type_aliases import PyTree, Untyped

# `rem` counts as a comparison because its result wraps at its second operand.
_COMPARISON_PRIMITIVES = {"eq", "ne", "ge", "gt", "le", "lt", "rem"}


def compute_comparison_operands(
    function: Callable[..., Array], *arguments: PyTree
) -> Iterator[Array]:
    """Returns the operands of each comparison that `function(*arguments)` depends on.

    Each item is float32 `[2, size]`. Comparisons in calls, in branches and in the first iteration
    of loops are included.
    """
    closed_jaxpr = jax.make_jaxpr(function)(*arguments)
    jaxpr, _ = partial_eval.dce_jaxpr(closed_jaxpr.jaxpr, [True], instantiate=True)
    return _iterate_operands(jaxpr, closed_jaxpr.consts, jax.tree.leaves(arguments))


def _iterate_operands(
    jaxpr: core.Jaxpr, constants: Sequence[Array], arguments: Sequence[Array]
) -> Iterator[Array]:
    equations = [
        equation
        for equation in jaxpr.eqns
        if equation.primitive.name in _COMPARISON_PRIMITIVES
        or list(core.jaxprs_in_params(equation.params))
    ]
    outputs = [atom for equation in equations for atom in equation.invars]
    debug_info = jaxpr.debug_info.with_unknown_names()
    operand_jaxpr = core.Jaxpr(
        jaxpr.constvars, jaxpr.invars, outputs, jaxpr.eqns, jaxpr.effects, debug_info
    )
    values = iter(core.jaxpr_as_fun(core.ClosedJaxpr(operand_jaxpr, constants))(*arguments))
    for equation in equations:
        operands = [next(values) for _ in equation.invars]
        if equation.primitive.name in _COMPARISON_PRIMITIVES and not is_key(operands[0]):
            yield jnp.stack(jnp.broadcast_arrays(*operands)).reshape(2, -1).astype(jnp.float32)
        for inner_jaxpr in core.jaxprs_in_params(equation.params):
            if (inner_arguments := _match_arguments(inner_jaxpr, operands)) is not None:
                yield from _iterate_operands(inner_jaxpr, (), inner_arguments)


def _match_arguments(jaxpr: Untyped, operands: list[Array]) -> list[Array] | None:
    """Returns the arguments of a call, a branch or a loop's first iteration.

    They are the trailing `operands`. The result is None if their types do not match `jaxpr`.
    """
    if jaxpr.constvars or len(jaxpr.invars) > len(operands):
        return None
    arguments = []
    trailing_operands = operands[len(operands) - len(jaxpr.invars) :]
    for variable, value in zip(jaxpr.invars, trailing_operands, strict=True):
        is_scanned = jnp.ndim(value) > variable.aval.ndim and len(value) > 0
        arguments.append(value[0] if is_scanned else value)
        actual = jax.typeof(arguments[-1])
        if (actual.shape, actual.dtype) != (variable.aval.shape, variable.aval.dtype):
            return None
    return arguments

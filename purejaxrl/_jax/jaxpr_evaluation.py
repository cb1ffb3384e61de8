"""Evaluation of a jaxpr on values that are not JAX arrays, for the Triton translator."""

from collections.abc import Callable, Sequence

from jax.core import ShapedArray
from jax.extend import core
from jax.extend.random import threefry_prng_impl

from purejaxrl.type_aliases import Untyped

type Jaxpr = core.ClosedJaxpr
type Equation = core.JaxprEqn
type ArrayType = ShapedArray  # an abstract value: a shape and a dtype


def evaluate_jaxpr[Value](
    jaxpr: Jaxpr,
    inputs: Sequence[Value],
    read_constant: Callable[[Untyped, ArrayType], Value],
    evaluate_equation: Callable[[Equation, list[Value]], Sequence[Value]],
) -> list[Value]:
    """Returns the outputs of `jaxpr` under a custom interpretation.

    Args:
        jaxpr: The program.
        inputs: A value for each of its inputs.
        read_constant: Maps a literal or a closed-over array, and its type, to a value.
        evaluate_equation: Maps an equation and its operands' values to its results' values.
    """
    values = dict(zip(jaxpr.invars, inputs, strict=True))
    for variable, constant in zip(jaxpr.constvars, jaxpr.consts, strict=True):
        values[variable] = read_constant(constant, _get_type(variable))

    def read_atom(atom: core.Var | core.Literal) -> Value:
        if isinstance(atom, core.Literal):
            return read_constant(atom.val, _get_type(atom))
        return values[atom]

    for equation in jaxpr.eqns:
        outputs = evaluate_equation(equation, list(map(read_atom, equation.invars)))
        values.update(zip(equation.outvars, outputs, strict=True))
    return list(map(read_atom, jaxpr.outvars))


def get_operand_types(equation: Equation) -> list[ArrayType]:
    """Returns the shape and dtype of each operand of `equation`."""
    return list(map(_get_type, equation.invars))


def get_result_types(equation: Equation) -> list[ArrayType]:
    """Returns the shape and dtype of each result of `equation`."""
    return list(map(_get_type, equation.outvars))


def split_scan_operands[Value](
    equation: Equation, operands: list[Value]
) -> tuple[list[Value], list[Value], list[Value]]:
    """Returns the constants, the initial carry and the scanned arrays of a `scan` equation."""
    constant_count, carry_count, _ = map(len, equation.params["ft_in"].unpack())
    carry_end = constant_count + carry_count
    return operands[:constant_count], operands[constant_count:carry_end], operands[carry_end:]


def get_trace_state() -> object:
    """Returns a value that compares equal only within the same innermost JAX transformation."""
    return core.get_opaque_trace_state()


def is_threefry(implementation: object) -> bool:
    """Returns whether the `impl` parameter of a random primitive is threefry."""
    return implementation is threefry_prng_impl


def _get_type(atom: core.Var | core.Literal) -> Untyped:
    """JAX annotates `aval` with a base class that has no shape."""
    return atom.aval

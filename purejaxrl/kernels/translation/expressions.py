"""The graph of scalar expressions that a JAX function is translated into."""

import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Iterable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from numpy.typing import ArrayLike, NDArray

from purejaxrl.errors import ConfigError
from purejaxrl.type_aliases import PyTree, Untyped

TRITON_DTYPES = {
    "bool": "tl.int1",
    "float32": "tl.float32",
    **{name: f"tl.{name}" for name in ("int8", "int16", "int32", "uint8", "uint16", "uint32")},
}

# An array of `Expression`s. In an array of PRNG keys, each element is a `Key`.
type Elements = NDArray[np.object_]


class UnsupportedError(ConfigError):
    """The kernels cannot express a function, network or dtype. The message names which."""


@contextlib.contextmanager
def prefix_unsupported_error(subject: str) -> Iterator[None]:
    """Prefixes the message of an `UnsupportedError` in this context with `subject`."""
    try:
        yield
    except UnsupportedError as error:
        raise UnsupportedError(f"in {subject}, {error}") from error


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Expression:
    """One scalar. Equal expressions are the same object, so `is` compares entire graphs."""

    template: str  # Triton source, with a `{}` field for each operand
    dtype: np.dtype
    operands: tuple["Expression", ...] = ()
    constant: np.generic | None = None  # the value, if it is known during translation
    input_group: str | None = None  # for an input, the tuple argument that holds it
    error: str | None = None  # why it has no translation; raised only if an output needs it

    def __repr__(self) -> str:
        return f"Expression({self.error or self.template}: {self.dtype})"


@dataclasses.dataclass(frozen=True)
class Key:
    """The two uint32 words of a threefry key."""

    words: tuple[Expression, ...]


type Element = Expression | Key
type _ExpressionKey = tuple[str, np.dtype, tuple[Expression, ...]]

_interned = weakref.WeakValueDictionary[_ExpressionKey, Expression]()


def create_expression(
    template: str,
    dtype: DTypeLike,
    *operands: Expression,
    constant: np.generic | None = None,
    input_group: str | None = None,
) -> Expression:
    """Returns the one expression that has this template, dtype and operands."""
    expression = Expression(template, np.dtype(dtype), operands, constant, input_group)
    return _interned.setdefault((template, expression.dtype, operands), expression)


def create_constant(value: ArrayLike, dtype: DTypeLike) -> Expression:
    """Returns the literal of the scalar `value` in `dtype`."""
    constant = np.asarray(value, dtype)[()]
    if constant.dtype.kind == "f" and (not np.isfinite(constant) or str(constant) == "-0.0"):
        bits = constant.view(np.int32)  # Triton has no literal for these
        source = f"tl.full([], {bits}, tl.int32).to(tl.float32, bitcast=True)"
    else:
        source = f"tl.full([], {constant.item()}, {get_triton_dtype(dtype)})"
    return create_expression(source, dtype, constant=constant)


def create_unsupported(reason: str, shape: tuple[int, ...] = ()) -> Elements:
    """Returns an array that raises `UnsupportedError(reason)` if an output depends on it."""
    expression = Expression("", np.dtype(np.float32), error=reason)
    return np.broadcast_to(create_array([expression], ()), shape)


def create_array(elements: Iterable[Element], shape: tuple[int, ...]) -> Elements:
    """Returns `elements`, in row-major order, as an array of `shape`."""
    return np.fromiter(elements, object).reshape(shape)


def create_inputs(group: str, tree: PyTree, first_index: int = 0) -> PyTree:
    """Returns `tree` with each element read from the next field of the tuple named `group`.

    A field is 32 bits typed as float32, in the order and encoding of `packing.pack_fields`.
    """
    next_index = first_index

    def read_field(dtype: DTypeLike) -> Expression:
        nonlocal next_index
        field = create_expression(f"{group}[{next_index}]", np.float32, input_group=group)
        next_index += 1
        if dtype == np.float32:
            return field
        return create_expression(
            f"{{}}.to(tl.int32, bitcast=True).to({get_triton_dtype(dtype)})", dtype, field
        )

    def read_element(dtype: DTypeLike) -> Element:
        if is_key_dtype(dtype):
            return Key((read_field(np.uint32), read_field(np.uint32)))
        return read_field(dtype)

    def read_array(array: jax.ShapeDtypeStruct) -> Elements:
        return create_array((read_element(array.dtype) for _ in range(array.size)), array.shape)

    return jax.tree.map(read_array, tree)


def flatten_elements(tree: PyTree) -> list[Expression]:
    """Returns the expressions of a pytree of `Elements`, with two for each key."""
    return [
        expression
        for array in jax.tree.leaves(tree)
        for element in array.flat
        for expression in (element.words if isinstance(element, Key) else (element,))
    ]


def sort_topologically(outputs: Iterable[Expression]) -> Iterator[Expression]:
    """Yields `outputs` and all that they depend on, operands first, or raises their error."""
    visited: set[Expression] = set()
    stack = [(output, False) for output in reversed(list(outputs))]
    while stack:
        expression, are_operands_visited = stack.pop()
        if expression.error:
            raise UnsupportedError(expression.error)
        if are_operands_visited:
            yield expression
        elif expression not in visited:
            visited.add(expression)
            stack += [(expression, True), *((x, False) for x in reversed(expression.operands))]


def find_inputs(tree: PyTree) -> set[Expression]:
    """Returns the input fields that a pytree of `Elements` depends on."""
    return {x for x in sort_topologically(flatten_elements(tree)) if x.input_group}


def is_key_dtype(dtype: DTypeLike) -> bool:
    """Returns whether `dtype` is that of a threefry key."""
    return dtype == _get_key_dtype()


def get_triton_dtype(dtype: DTypeLike) -> str:
    """Returns the Triton source for `dtype`."""
    name = str(dtype if jnp.issubdtype(dtype, jax.dtypes.extended) else np.dtype(dtype))
    if name not in TRITON_DTYPES:
        raise UnsupportedError(f"the dtype {name} has no Triton translation")
    return TRITON_DTYPES[name]


@functools.cache
def _get_key_dtype() -> Untyped:
    return jax.eval_shape(lambda: jax.random.key(0, impl="threefry2x32")).dtype

"""Translations of elementwise primitives. Each gives XLA's result on edge values too."""

import functools
from collections.abc import Callable
from typing import overload

import numpy as np
from jax.typing import DTypeLike

from purejaxrl.kernels.translation.expressions import (
    Element,
    Elements,
    Expression,
    Key,
    UnsupportedError,
    create_array,
    create_constant,
    create_expression,
    get_triton_dtype,
)

# Primitive name to function name, in the CUDA maths library that XLA calls as well.
LIBDEVICE_FUNCTIONS = {
    name: name
    for name in (
        "acos acosh asin asinh atan atan2 atanh cbrt cosh erfc expm1 log1p nextafter pow sinh tan "
        "tanh"
    ).split()
} | {"erf_inv": "erfinv", "rem": "fmod"}

_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_ARITHMETIC = {"add": "{} + {}", "add_any": "{} + {}", "sub": "{} - {}", "mul": "{} * {}"}
_BITWISE = {"and": "{} & {}", "or": "{} | {}", "xor": "{} ^ {}"}
_FLOAT_TEMPLATES = {
    **_ARITHMETIC,
    **{
        name: f"tl.{name}({{}})"
        for name in "abs ceil cos erf exp exp2 floor log rsqrt sin sqrt".split()
    },
    "div": "{} / {}",
    "logistic": "1 / (1 + tl.exp(-{}))",
    "max": "tl.maximum({}, {}, tl.PropagateNan.ALL)",
    "min": "tl.minimum({}, {}, tl.PropagateNan.ALL)",
    "neg": "{} * -1.0",  # Triton's unary minus subtracts from zero, which loses the sign of zero
    "sign": "tl.where({0} > 0, 1.0, tl.where({0} < 0, -1.0, {0}))",
}
_INTEGER_TEMPLATES = {
    **_ARITHMETIC,
    **_BITWISE,
    "abs": "tl.abs({})",
    "max": "tl.maximum({}, {})",
    "min": "tl.minimum({}, {})",
    "neg": "-{}",
    "sign": "({0} > 0).to({0}.dtype) - ({0} < 0).to({0}.dtype)",
}
_BOOLEAN_TEMPLATES = {**_BITWISE, "max": "{} | {}", "min": "{} & {}"}
_TEMPLATES_BY_KIND = {
    "f": _FLOAT_TEMPLATES,
    "i": _INTEGER_TEMPLATES,
    "u": _INTEGER_TEMPLATES,
    "b": _BOOLEAN_TEMPLATES,
}
# Index arithmetic on constants is evaluated here, so that a static index costs no selects.
_INTEGER_FOLDS: dict[str, np.ufunc] = {
    "add": np.add,
    "and": np.bitwise_and,
    "eq": np.equal,
    "ge": np.greater_equal,
    "le": np.less_equal,
    "lt": np.less,
    "max": np.maximum,
    "min": np.minimum,
    "sub": np.subtract,
}


def map_elements(function: Callable[..., Element], *arrays: Elements | Expression) -> Elements:
    """Applies a function of scalars to arrays or single expressions, with broadcasting."""
    broadcast = np.broadcast(*map(np.asarray, arrays))
    return create_array((function(*scalars) for scalars in broadcast), broadcast.shape)


def apply_primitive(name: str, *operands: Expression) -> Expression:
    """Applies the parameterless primitive `name` to scalars of one dtype."""
    dtype = operands[0].dtype
    if error := next((x for x in operands if x.error), None):
        return error
    if dtype.kind != "f" and name in _INTEGER_FOLDS:
        constants = [np.atleast_1d(x.constant) for x in operands if x.constant is not None]
        if len(constants) == len(operands):
            result = _INTEGER_FOLDS[name](*constants)
            return create_constant(result[0], result.dtype)
    if name in _COMPARISONS:
        return create_expression(f"{{}} {_COMPARISONS[name]} {{}}", bool, *operands)
    if dtype.kind == "f" and name in LIBDEVICE_FUNCTIONS:
        return _call_libdevice(LIBDEVICE_FUNCTIONS[name], *operands)
    if dtype.kind in "iu" and name in ("div", "rem"):
        return _divide_integers(name, *operands)
    if name not in _TEMPLATES_BY_KIND[dtype.kind]:
        raise UnsupportedError(f"the JAX primitive {name} has no Triton translation for {dtype}")
    return create_expression(_TEMPLATES_BY_KIND[dtype.kind][name], dtype, *operands)


def compare_with_constant(name: str, operand: Expression, value: float) -> Expression:
    """Applies the comparison `name` to `operand` and `value`."""
    return apply_primitive(name, operand, create_constant(value, operand.dtype))


@overload
def select(condition: Expression, on_true: Expression, on_false: Expression) -> Expression: ...
@overload
def select(condition: Expression, on_true: Element, on_false: Element) -> Element: ...
def select(condition: Expression, on_true: Element, on_false: Element) -> Element:
    """Selects between two expressions, or between two keys."""
    if condition.constant is not None or on_true is on_false:
        return on_true if condition.constant else on_false
    if isinstance(on_true, Key) and isinstance(on_false, Key):
        words = zip(on_true.words, on_false.words, strict=True)
        return Key(tuple(select(condition, *pair) for pair in words))
    for case in (on_true, on_false):
        if isinstance(case, Expression) and case.error:
            return case
    # Only an unsupported expression can be paired with a key.
    assert isinstance(on_true, Expression)
    assert isinstance(on_false, Expression)
    return create_expression("tl.where({}, {}, {})", on_true.dtype, condition, on_true, on_false)


def select_by_index(index: Expression, *cases: Element) -> Element:
    """Returns `cases[index]`, with `index` clamped to the valid range."""
    if index.dtype.kind == "b":
        return select(index, cases[-1], cases[0])
    index, result = convert_dtype(index, np.int32), cases[0]
    for case_index, case in enumerate(cases[1:], 1):
        result = select(compare_with_constant("ge", index, case_index), case, result)
    return result


def convert_dtype(operand: Expression, new_dtype: DTypeLike, **_: object) -> Expression:
    """Converts as XLA does: a float saturates at an integer's bounds, and NaN gives 0."""
    new_dtype = np.dtype(new_dtype)
    if operand.dtype == new_dtype or operand.error:
        return operand
    if operand.constant is not None and operand.dtype.kind != "f":
        return create_constant(operand.constant.astype(new_dtype), new_dtype)
    if new_dtype.kind == "b":
        return compare_with_constant("ne", operand, 0)
    result = create_expression(f"{{}}.to({get_triton_dtype(new_dtype)})", new_dtype, operand)
    if operand.dtype.kind == "f":
        bounds = np.iinfo(new_dtype)
        for comparison, bound in (("le", bounds.min), ("ge", bounds.max)):
            is_beyond = compare_with_constant(comparison, operand, bound)
            result = select(is_beyond, create_constant(bound, new_dtype), result)
        result = select(is_nan(operand), create_constant(0, new_dtype), result)
    return result


def is_nan(operand: Expression) -> Expression:
    """Returns whether `operand` is NaN."""
    return apply_primitive("ne", operand, operand)


def _call_libdevice(function: str, *operands: Expression) -> Expression:
    arguments = ", ".join(["{}"] * len(operands))
    return create_expression(f"libdevice.{function}({arguments})", np.float32, *operands)


def _bitcast(operand: Expression, new_dtype: DTypeLike) -> Expression:
    if np.dtype(new_dtype).itemsize != operand.dtype.itemsize:
        raise UnsupportedError(f"a bitcast from {operand.dtype} to {new_dtype} changes the width")
    template = f"{{}}.to({get_triton_dtype(new_dtype)}, bitcast=True)"
    return (
        operand if operand.dtype == new_dtype else create_expression(template, new_dtype, operand)
    )


def _divide_integers(name: str, dividend: Expression, divisor: Expression) -> Expression:
    """Applies "div" or "rem" with XLA's results in the two cases that LLVM leaves undefined.

    A zero divisor gives -1 or the dividend, and `INT_MIN / -1` wraps.
    """
    dtype = dividend.dtype
    is_zero = compare_with_constant("eq", divisor, 0)
    is_undefined = is_zero
    if dtype.kind == "i":
        is_minimum = compare_with_constant("eq", dividend, np.iinfo(dtype).min)
        overflows = apply_primitive("and", is_minimum, compare_with_constant("eq", divisor, -1))
        is_undefined = apply_primitive("or", is_zero, overflows)
    safe_divisor = select(is_undefined, create_constant(1, dtype), divisor)
    template = "{} // {}" if name == "div" else "{} % {}"
    result = create_expression(template, dtype, dividend, safe_divisor)
    return select(is_zero, _create_all_ones(dtype) if name == "div" else dividend, result)


def _create_all_ones(dtype: np.dtype) -> Expression:
    return create_constant(np.array(-1).astype(dtype), dtype)


def _shift(template: str, kind: str, operand: Expression, count: Expression) -> Expression:
    """Shifts `operand` as a signed (`kind` "i") or unsigned ("u") integer, by any `count`."""
    width = operand.dtype.itemsize
    count = _bitcast(count, f"u{width}")
    is_in_range = compare_with_constant("lt", count, 8 * width)
    count = select(is_in_range, count, create_constant(8 * width - 1, count.dtype))
    operands = (_bitcast(x, f"{kind}{width}") for x in (operand, count))
    result = _bitcast(create_expression(template, f"{kind}{width}", *operands), operand.dtype)
    return result if kind == "i" else select(is_in_range, result, create_constant(0, result.dtype))


def _raise_to_integer(base: Expression, y: int) -> Expression:
    """Returns `base ** y` by repeated squaring. `y` is the name of `integer_pow`'s parameter."""
    if y < 0:
        return apply_primitive("div", create_constant(1, base.dtype), _raise_to_integer(base, -y))
    if y < 2:
        return base if y else create_constant(1, base.dtype)
    root = _raise_to_integer(base, y // 2)
    square = apply_primitive("mul", root, root)
    return apply_primitive("mul", square, base) if y % 2 else square


def _multiply(
    left: Expression, right: Expression, out_dtype: DTypeLike | None = None
) -> Expression:
    dtype = out_dtype or left.dtype
    return apply_primitive("mul", convert_dtype(left, dtype), convert_dtype(right, dtype))


def _create_parameterless_rule(name: str) -> Callable[..., Expression]:
    return lambda *operands, **_: apply_primitive(name, *operands)


# Primitive name to a function of its scalar operands and its parameters.
ELEMENTWISE_RULES: dict[str, Callable[..., Element]] = {
    **{
        name: _create_parameterless_rule(name)
        for name in (*_COMPARISONS, *_FLOAT_TEMPLATES, *_INTEGER_TEMPLATES, *LIBDEVICE_FUNCTIONS)
    },
    "bitcast_convert_type": _bitcast,
    "clamp": lambda low, x, high: apply_primitive("min", apply_primitive("max", x, low), high),
    "convert_element_type": convert_dtype,
    "integer_pow": _raise_to_integer,
    "is_finite": lambda x: compare_with_constant("lt", apply_primitive("abs", x), np.inf),
    "mul": _multiply,
    "not": lambda x: apply_primitive("xor", x, _create_all_ones(x.dtype)),
    "one_minus_square": lambda x: create_expression("(1 + {0}) * (1 - {0})", x.dtype, x),
    "pow": lambda base, exponent: apply_primitive("pow", base, convert_dtype(exponent, base.dtype)),
    "round": lambda x, rounding_method: _call_libdevice("rint" if rounding_method else "round", x),
    "select_n": select_by_index,
    "shift_left": functools.partial(_shift, "{} << {}", "u"),
    "shift_right_arithmetic": functools.partial(_shift, "{} >> {}", "i"),
    "shift_right_logical": functools.partial(_shift, "{} >> {}", "u"),
    "square": lambda x: _raise_to_integer(x, 2),
}

"""Validation of numeric and boolean settings. Each error names the setting and its value."""

import dataclasses
import math
import numbers
import sys

import jax.numpy as jnp
import numpy as np

from purejaxrl._jax.tracing import is_traced
from purejaxrl.errors import ConfigError
from purejaxrl.type_aliases import Scalar, Setting


@dataclasses.dataclass(frozen=True)
class Bounds:
    """An interval of real numbers, which never includes NaN.

    Attributes:
        minimum: The inclusive lower bound.
        maximum: The inclusive upper bound.
        above: The exclusive lower bound, in place of `minimum`.
        allow_infinite: Whether an infinite value within the bounds is valid.
    """

    minimum: float = -math.inf
    maximum: float = math.inf
    above: float | None = None
    allow_infinite: bool = False

    def __contains__(self, value: float) -> bool:
        is_in_range = self.minimum <= value <= self.maximum
        is_above = self.above is None or value > self.above
        return is_in_range and is_above and (self.allow_infinite or math.isfinite(value))

    def __str__(self) -> str:
        lower = "" if self.minimum == -math.inf else f">= {self.minimum:g}"
        lower = lower if self.above is None else f"> {self.above:g}"
        upper = "" if self.maximum == math.inf else f"<= {self.maximum:g}"
        noun = "a number" if self.allow_infinite or (lower and upper) else "a finite number"
        return f"{noun} {' and '.join(filter(None, (lower, upper)))}".rstrip()


FINITE = Bounds()
NON_NEGATIVE = Bounds(minimum=0)
POSITIVE = Bounds(above=0)
PROBABILITY = Bounds(minimum=0, maximum=1)


def validate_bool(name: str, value: Setting) -> bool:
    """Returns `value` as a bool, or raises `ConfigError` for any other type."""
    if not isinstance(value, bool | np.bool_):
        raise ConfigError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def validate_int(name: str, value: Setting, minimum: int = 1, maximum: int | None = None) -> int:
    """Returns `value` as an int within inclusive bounds. An integral float such as 5e5 is valid."""
    number = _to_python_scalar(name, value)
    if not _is_real(number) or not minimum <= number < math.inf or number % 1:
        raise ConfigError(f"{name} must be an integer >= {minimum}, got {number!r}")
    if maximum is not None and number > maximum:
        raise ConfigError(f"{name} must be an integer <= {maximum}, got {number!r}")
    return int(number)


def validate_float(name: str, value: Setting, bounds: Bounds = FINITE) -> float:
    """Returns `value` as a float within `bounds`, or raises `ConfigError`."""
    number = _to_python_scalar(name, value)
    if isinstance(number, int) and abs(number) > sys.float_info.max:
        raise ConfigError(f"{name} is too large for a float")
    if not _is_real(number) or number not in bounds:
        raise ConfigError(f"{name} must be {bounds}, got {number!r}")
    return float(number)


def validate_traceable_float(name: str, value: Setting, bounds: Bounds = FINITE) -> Scalar:
    """Returns `value` as a float within `bounds`, or unchanged if it is a traced scalar."""
    if is_traced(value) and jnp.shape(value) == ():
        return value
    return validate_float(name, value, bounds)


def ceil_divide(numerator: int, denominator: int) -> int:
    """Returns `numerator / denominator`, rounded up, with no floating-point error."""
    return -(-numerator // denominator)


def _to_python_scalar(name: str, value: Setting) -> Setting:
    """Returns a `[]` array as a Python scalar, and any other value unchanged."""
    if getattr(value, "shape", None) != ():
        return value
    if is_traced(value):
        raise ConfigError(f"{name} is static, so it cannot be traced or vmapped")
    array = np.asarray(value)
    # The conversion goes through `str`, so that a float32 0.1 is recorded as 0.1.
    is_fractional = array.dtype.kind == "f" and not float(array).is_integer()
    return float(str(array)) if is_fractional else array.item()


def _is_real(value: object) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)

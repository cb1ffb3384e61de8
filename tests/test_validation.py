import math
import re

import jax
import numpy as np
import pytest

from purejaxrl import validation
from purejaxrl.errors import ConfigError
from purejaxrl.validation import FINITE, NON_NEGATIVE, POSITIVE, PROBABILITY, Bounds


def assert_error_message(message):
    return pytest.raises(ConfigError, match=f"(?m)^{re.escape(message)}$")  # JAX appends a note


@pytest.mark.parametrize(
    ("bounds", "description", "valid_values", "invalid_values"),
    [
        (FINITE, "a finite number", [-1e300, 0], [-math.inf, math.inf]),
        (NON_NEGATIVE, "a finite number >= 0", [0, 1e300], [-1e-300, math.inf]),
        (POSITIVE, "a finite number > 0", [1e-300], [0, math.inf]),
        (PROBABILITY, "a number >= 0 and <= 1", [0, 1], [-0.1, 1.1]),
        (Bounds(maximum=2.5), "a finite number <= 2.5", [2.5], [2.6, -math.inf]),
        (Bounds(above=0, allow_infinite=True), "a number > 0", [math.inf], [0, -math.inf]),
        (Bounds(allow_infinite=True), "a number", [-math.inf, math.inf], []),
    ],
)
def test_validate_float_enforces_bounds(bounds, description, valid_values, invalid_values):
    for value in valid_values:
        assert validation.validate_float("gamma", value, bounds) == value
    for value in [*invalid_values, math.nan]:
        with assert_error_message(f"gamma must be {description}, got {value}"):
            validation.validate_float("gamma", value, bounds)


@pytest.mark.parametrize(
    ("value", "expected"),
    [(2, 2.0), (np.int8(2), 2.0), (np.float32(0.1), 0.1), (jax.device_put(np.float32(0.1)), 0.1)],
)
def test_validate_float_returns_python_float(value, expected):
    actual = validation.validate_float("gamma", value)
    assert (type(actual), actual) == (float, expected)


def test_validate_float_rejects_integer_that_overflows():
    with assert_error_message("gamma is too large for a float"):
        validation.validate_float("gamma", -(10**400))


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (1, 1),
        (5e5, 500_000),
        (np.int64(3), 3),
        (np.float32(2**30), 2**30),
        (jax.device_put(4), 4),
        pytest.param(10**400, 10**400, id="beyond float range"),
    ],
)
def test_validate_int_returns_python_int(value, expected):
    actual = validation.validate_int("size", value)
    assert (type(actual), actual) == (int, expected)


@pytest.mark.parametrize("value", [0, -1, 1.5, math.inf, math.nan])
def test_validate_int_rejects_number_that_is_not_positive_integer(value):
    with assert_error_message(f"size must be an integer >= 1, got {value}"):
        validation.validate_int("size", value)


def test_validate_int_bounds_are_inclusive():
    assert [validation.validate_int("size", value, -2, 3) for value in (-2, 3)] == [-2, 3]
    with assert_error_message("size must be an integer >= -2, got -3"):
        validation.validate_int("size", -3, -2, 3)
    with assert_error_message("size must be an integer <= 3, got 4"):
        validation.validate_int("size", 4, -2, 3)


@pytest.mark.parametrize(
    "validate",
    [validation.validate_int, validation.validate_float, validation.validate_traceable_float],
)
@pytest.mark.parametrize("value", [True, np.True_, "1", None, 1j, [1], np.ones(1)])
def test_numeric_validators_reject_other_types(validate, value):
    with pytest.raises(ConfigError, match=r"^setting must be .*, got "):
        validate("setting", value)


@pytest.mark.parametrize("validate", [validation.validate_int, validation.validate_float])
def test_static_validators_reject_tracer(validate):
    with assert_error_message("setting is static, so it cannot be traced or vmapped"):
        jax.eval_shape(lambda value: validate("setting", value), 1.0)


def test_validate_traceable_float_checks_bounds_unless_scalar_is_traced():
    def validate_gamma(value):
        return validation.validate_traceable_float("gamma", value, PROBABILITY)

    assert jax.jit(validate_gamma)(2.0) == 2
    with assert_error_message("gamma must be a number >= 0 and <= 1, got 2.0"):
        validate_gamma(2.0)
    with pytest.raises(ConfigError, match="gamma must be a number"):
        jax.eval_shape(validate_gamma, np.ones(2))


def test_validate_bool_accepts_only_booleans():
    assert validation.validate_bool("sample", np.True_) is True
    assert validation.validate_bool("sample", False) is False
    for value in (0, 1.0, "true", None):
        with assert_error_message(f"sample must be True or False, got {value!r}"):
            validation.validate_bool("sample", value)


@pytest.mark.parametrize(
    ("numerator", "denominator", "expected"),
    [(0, 3, 0), (6, 3, 2), (7, 3, 3), (-7, 3, -2), (2**60 + 1, 2, 2**59 + 1)],
)
def test_ceil_divide_rounds_up_exactly(numerator, denominator, expected):
    assert validation.ceil_divide(numerator, denominator) == expected

"""Overrides an environment's parameters while keeping their types, to avoid recompilation."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from purejaxrl._jax.tracing import is_traced
from purejaxrl.envs.adapters.simulator import Simulator, get_field_values
from purejaxrl.envs.wrappers.config import WRAPPER_SETTINGS
from purejaxrl.errors import ConfigError, make_unknown_name_error
from purejaxrl.type_aliases import EnvParams, Setting
from purejaxrl.validation import validate_int


def get_non_default_params(simulator: Simulator, params: EnvParams) -> dict[str, Setting]:
    """Returns the fields of `params` that are traced or differ from `simulator.default_params`."""
    return {
        name: value
        for name, value in get_field_values(params).items()
        if is_traced(value)
        or not np.array_equal(value, getattr(simulator.default_params, name, np.nan))
    }


def override_params(
    params: EnvParams, settings: dict[str, Setting]
) -> tuple[EnvParams, dict[str, Setting]]:
    """Returns `params` with its fields in `settings` replaced, and the wrapper settings."""
    fields = {field.name: field for field in dataclasses.fields(params)}
    changes, wrapper_settings = {}, {}
    for name, value in settings.items():
        if name in fields:
            changes[name] = _cast_to_field_type(fields[name], getattr(params, name), value)
        elif name in WRAPPER_SETTINGS:
            wrapper_settings[name] = value
        else:
            valid_names = [*fields, *WRAPPER_SETTINGS]
            raise make_unknown_name_error("environment parameter", name, valid_names)
    return dataclasses.replace(params, **changes), wrapper_settings


def get_time_limit(params: EnvParams) -> int | None:
    """Returns `params.max_steps_in_episode` as a Python int, or None if it is traced."""
    limit = params.max_steps_in_episode
    if is_traced(limit):
        return None
    return validate_int("max_steps_in_episode", np.asarray(limit).item())


def _cast_to_field_type(
    field: dataclasses.Field[object], current: object, value: Setting
) -> Setting:
    """Returns `value` in the type of `current`, if that is a number or an array."""
    if is_traced(value):
        return value
    if isinstance(current, jax.Array | np.ndarray | np.generic):
        return _cast_to_array(field.name, current.dtype, value)
    if not isinstance(current, int | float):
        return value
    number = np.asarray(None if isinstance(value, list | tuple) else value)
    if number.ndim != 0 or number.dtype.kind not in "biuf" or np.isnan(number):
        raise ConfigError(f"{field.name} must be a number, got {value!r}")
    if isinstance(current, bool):
        return bool(value)
    is_int32 = float(value).is_integer() and abs(float(value)) < 2**31
    if field.type in (int, "int") and not is_int32:
        raise ConfigError(f"{field.name} must be an integer in the range of int32, got {value!r}")
    return int(value) if is_int32 and isinstance(current, int) else float(value)


def _cast_to_array(name: str, dtype: np.dtype, value: Setting) -> jax.Array:
    try:
        array = jnp.asarray(value)
    except (TypeError, ValueError) as error:
        raise ConfigError(f"{name} must be an array of numbers, got {value!r}") from error
    # A cast to an integer dtype would truncate non-integer values.
    return array.astype(dtype) if jnp.issubdtype(dtype, jnp.floating) else array

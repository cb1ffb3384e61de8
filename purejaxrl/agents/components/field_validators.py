"""The validators behind `prl.fields`. Each returns a canonical value or raises `ConfigError`."""

import dataclasses
import functools
import numbers
import operator

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from purejaxrl._jax.tracing import are_concrete, is_traced
from purejaxrl.errors import ConfigError, summarize_error
from purejaxrl.networks import Recurrent
from purejaxrl.search import get_named_player
from purejaxrl.type_aliases import Scalar, Setting
from purejaxrl.validation import Bounds, validate_float, validate_int


def validate_coefficient(name: str, value: Setting, bounds: Bounds) -> Array | np.float32:
    """Returns `value` as a float32 scalar. The bounds of a traced value cannot be checked."""
    _validate_scalar_shape(name, value)
    if is_traced(value):
        return jnp.asarray(value, jnp.float32)
    number = validate_float(name, value, bounds)
    with np.errstate(over="ignore"):
        rounded = np.float32(number)
    # Rounding may carry a value past an inclusive bound, such as 0.1, which is harmless.
    if float(rounded) not in Bounds(above=bounds.above, allow_infinite=bounds.allow_infinite):
        raise ConfigError(f"{name} must be {bounds} in float32, got {number!r}")
    return rounded


def validate_count(name: str, value: Setting, minimum: int, maximum: int) -> Array | np.int32:
    """Returns `value` as an int32 scalar. The bounds of a traced value cannot be checked."""
    if is_traced(value):
        _validate_scalar_shape(name, value)
        return jnp.asarray(value, jnp.int32)
    return np.int32(validate_int(name, value, minimum, maximum))


def validate_any_int(name: str, value: Setting) -> int:
    """Returns `value` as a static int of either sign."""
    if not validate_float(name, value).is_integer():
        raise ConfigError(f"{name} must be an integer, got {value!r}")
    return int(value)


def validate_any_float(name: str, value: Setting) -> Setting:
    """Returns a number of either sign as a float, and any array or other pytree unchanged."""
    if isinstance(value, str | numbers.Number):
        return validate_float(name, value, Bounds(allow_infinite=True))
    return value


def validate_static_value(name: str, value: Setting) -> Setting:
    """Returns `value` with its lists as tuples, so that it is hashable."""
    return _convert_lists_to_tuples(value)


def validate_order(low_name: str, low: Scalar, high_name: str, high: Scalar) -> None:
    """Raises `ConfigError` if `low` exceeds `high`, unless either is traced."""
    if are_concrete(low, high) and low > high:
        raise ConfigError(f"{low_name}={low!s} must not exceed {high_name}={high!s}")


def validate_module(name: str, value: Setting) -> nn.Module:
    """Returns `value` as a hashable flax module."""
    if not isinstance(value, nn.Module):
        raise ConfigError(f"{name} must be a flax module such as prl.MLP((64, 64)), got {value!r}")
    module = _convert_lists_to_tuples(value)
    try:
        hash(module)
    except TypeError as error:
        raise ConfigError(f"{name} must be hashable, so it cannot hold arrays or dicts") from error
    return module


def validate_recurrent_layer(name: str, value: Setting) -> Recurrent:
    """Returns `value` if it is a recurrent layer whose state has the batch axis first."""
    if not isinstance(value, Recurrent):
        raise ConfigError(f"{name} must be prl.LSTM(size), prl.GRU(size) or None, got {value!r}")
    unbatched = jax.eval_shape(value.blank)
    batched = jax.eval_shape(functools.partial(value.blank, 7))
    expected = [(7, *array.shape) for array in jax.tree.leaves(unbatched)]
    actual = [array.shape for array in jax.tree.leaves(batched)]
    if actual != expected:
        raise ConfigError(
            f"{name}.blank must put the batch axis first: blank(7) has shapes {actual}, expected "
            f"{expected}"
        )
    return value


def validate_indices(name: str, value: Setting) -> tuple[int, ...]:
    """Returns one index or several as a tuple without duplicates."""
    items = value if _is_collection(value) else [value]
    return tuple(dict.fromkeys(validate_int(name, item, minimum=0) for item in items))


def validate_player_names(name: str, value: Setting) -> tuple[str, ...]:
    """Returns None, one name or several as a tuple of fixed players' names without duplicates."""
    items = value if _is_collection(value) else filter(None, [value])
    player_names = tuple(dict.fromkeys(str(item).strip().casefold() for item in items))
    for player_name in player_names:
        get_named_player(player_name, f"entry of {name}")
    return player_names


def validate_function(name: str, value: Setting) -> Setting:
    """Returns `value` if it is callable."""
    if not callable(value):
        raise ConfigError(f"{name} must be a function, got a {type(value).__name__}")
    return value


def validate_optimizer(name: str, value: Setting) -> Setting:
    """Returns `value` if it maps a learning rate to an optax transformation."""
    expected = f"{name} must be a function from a learning rate to an optimiser, such as optax.adam"
    if not callable(value):
        raise ConfigError(f"{expected}, got a {type(value).__name__}")
    try:
        transformation = value(1.0)
    except TypeError as error:
        raise ConfigError(f"{expected}: {summarize_error(error)}") from error
    if not isinstance(transformation, optax.GradientTransformation):
        raise ConfigError(f"{expected}, but it returned a {type(transformation).__name__}")
    return value


def _validate_scalar_shape(name: str, value: Setting) -> None:
    shape = (len(value),) if isinstance(value, list | tuple) else getattr(value, "shape", ())
    if shape != ():
        raise ConfigError(f"{name} must be one number, got shape {shape}; use jax.vmap for several")


def _is_collection(value: Setting) -> bool:
    return np.iterable(value) and not isinstance(value, str)


def _convert_lists_to_tuples(value: Setting) -> Setting:
    """Does what flax does on binding a module, so that `nn.Sequential([...])` can be hashed."""
    if type(value) in (list, tuple):
        items = tuple(map(_convert_lists_to_tuples, value))
        is_unchanged = isinstance(value, tuple) and all(map(operator.is_, items, value))
        return value if is_unchanged else items
    if not isinstance(value, nn.Module):
        return value
    names = [field.name for field in dataclasses.fields(value) if field.init]
    converted = {name: _convert_lists_to_tuples(getattr(value, name)) for name in names}
    changes = {name: item for name, item in converted.items() if item is not getattr(value, name)}
    return value.clone(**changes) if changes else value

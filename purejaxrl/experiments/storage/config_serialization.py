"""Serializes settings to JSON configs, which rebuild built-in objects and detect changes in others.

The config of a string, a finite number or None is that value, and the config of a sequence is a
list. The config of any other object is a dict with these keys:

- `type`: the qualified name of the function, the class, or the instance's class.
- `fields`: the configs of its fields, or of the variables that a function captures.
- `attributes`: the configs of the attributes of an installed class's instance without fields.
- `code`: a digest of the bytecode, for user code.
- `name`: the name of a `Game`.
"""

import collections
import dataclasses
import functools
import hashlib
import json
import math
import numbers
import os
import types
from collections.abc import Callable, Mapping

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from purejaxrl.envs.adapters.gymnax import GymnaxEnv
from purejaxrl.envs.wrappers.config import unwrap_env
from purejaxrl.experiments.overrides import get_recorded_fields
from purejaxrl.experiments.storage.code_fingerprint import (
    get_bytecode_summary,
    get_captured_variables,
    get_package_name,
    get_type_name,
    is_function,
    is_library,
    strip_library_path,
    unwrap_function,
)
from purejaxrl.experiments.storage.migrations.library_names import restore_original_names
from purejaxrl.games import Game
from purejaxrl.type_aliases import JSON, Setting

type DefaultFactories = Mapping[str, Callable[[], object]]

# A larger array is stored as a digest.
_MAX_ARRAY_SIZE = 1000
_MAX_ATTRIBUTE_ARRAY_SIZE = 8
_MAX_ATTRIBUTE_DEPTH = 4
# The attributes of these packages' objects differ between processes, and affect no result.
_SERVICE_PACKAGES = ("logging", "threading", "multiprocessing", "queue", "_io", "tqdm", "wandb")
# The `__dict__` of these packages' objects holds settings.
_SETTINGS_PACKAGES = ("gymnax", "argparse", "types")


class FieldDict(dict[str, JSON]):
    """Fields by name, with a factory for the default of each field that has one."""

    def __init__(self, values: Mapping[str, object], default_factories: DefaultFactories) -> None:
        super().__init__(values)
        self.default_factories = default_factories


def serialize_config(value: object) -> JSON:
    """Returns the config of `value`, in the layout that the module docstring specifies."""
    return _serialize_value(value, ancestor_ids=(), attribute_depth=0)


def _serialize_value(
    value: object, ancestor_ids: tuple[int, ...], attribute_depth: int | None
) -> JSON:
    """Returns the config of `value`.

    Args:
        value: The value to serialize.
        ancestor_ids: The IDs of the objects that contain `value`, to detect reference cycles.
        attribute_depth: The number of `attributes` entries that contain `value`. It is None inside
            code, where attributes are omitted since an installed object may be a logger or a cache.
    """
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        max_size = _MAX_ATTRIBUTE_ARRAY_SIZE if attribute_depth else _MAX_ARRAY_SIZE
        return _serialize_array(value, max_size)
    if isinstance(value, float) and not math.isfinite(value):
        return {"type": "float", "fields": {"text": str(value)}}
    if attribute_depth and isinstance(value, str):
        return strip_library_path(value)
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, functools.partial) and not (value.args or value.keywords):
        return _serialize_value(value.func, ancestor_ids, attribute_depth)
    if id(value) in ancestor_ids:
        return "..."
    ancestor_ids = (*ancestor_ids, id(value))
    if isinstance(value, list | tuple | set | frozenset):
        items = [_serialize_value(item, ancestor_ids, attribute_depth) for item in value]
        return sorted(items, key=str) if isinstance(value, set | frozenset) else items
    return _serialize_object(value, ancestor_ids, attribute_depth)


def _serialize_object(
    value: Setting, ancestor_ids: tuple[int, ...], attribute_depth: int | None
) -> dict[str, JSON]:
    value = unwrap_function(value) if is_function(value) else value
    value, wrapper_settings = unwrap_env(value)  # stored as additional fields of the environment
    definition = value if is_function(value) or isinstance(value, type) else type(value)
    config: dict[str, JSON] = {
        "type": get_type_name(dict if definition is FieldDict else definition)
    }
    if isinstance(value, Game):
        config["name"] = value.name
    if not is_library(definition):
        code = _serialize_value(get_bytecode_summary(definition), ancestor_ids, None)
        text = json.dumps(restore_original_names(code), sort_keys=True)
        config["code"] = _compute_digest(text.encode())
    if isinstance(value, types.FunctionType):
        attribute_depth = None
    if fields := {**_get_fields(value), **wrapper_settings}:
        field_configs = {
            str(name): _serialize_value(field, ancestor_ids, attribute_depth)
            for name, field in fields.items()
        }
        config["fields"] = FieldDict(field_configs, _get_default_factories(value))
    elif (
        attribute_depth is not None
        and attribute_depth < _MAX_ATTRIBUTE_DEPTH
        and (attributes := _get_attributes(value))
    ):
        config["attributes"] = {
            name: _serialize_value(attribute, ancestor_ids, attribute_depth + 1)
            for name, attribute in attributes.items()
        }
    return config


def _serialize_array(value: np.ndarray | np.generic | jax.Array, max_size: int) -> JSON:
    if isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
        value = jax.random.key_data(value)
    array = np.asarray(value)
    if array.ndim == 0:  # through text, so that a float32 0.99 is stored as 0.99
        return serialize_config(float(str(array)) if array.dtype.kind == "f" else array.item())
    if array.size > max_size:
        digest = _compute_digest(array.tobytes())
        return {"type": "large array", "fields": {"shape": list(array.shape), "digest": digest}}
    return {
        "type": "array",
        "fields": {"dtype": str(array.dtype), "values": serialize_config(array.tolist())},
    }


def _compute_digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def _get_fields(value: object) -> Mapping[str, object]:
    """Returns the named values that define `value`, which are none for most installed objects."""
    if isinstance(value, Mapping):
        return value
    if isinstance(value, functools.partial):
        return {"function": value.func, "args": value.args, "keywords": value.keywords}
    if isinstance(value, types.MethodType):
        return {"self": value.__self__}
    if isinstance(value, types.FunctionType):
        return get_captured_variables(value)
    if isinstance(value, GymnaxEnv):
        return _get_env_fields(value)
    if isinstance(value, nn.Module):
        return get_recorded_fields(value)
    if isinstance(value, type | types.ModuleType):
        return {}
    if dataclasses.is_dataclass(value):
        return {
            field.name: getattr(value, field.name)
            for field in dataclasses.fields(value)
            if field.metadata.get("is_recorded", True)
        }
    has_settings = get_package_name(type(value)) in _SETTINGS_PACKAGES
    return getattr(value, "__dict__", {}) if has_settings or not is_library(type(value)) else {}


def _get_env_fields(env: GymnaxEnv) -> dict[str, object]:
    """Returns the arguments of `make` that rebuild `env`."""
    is_built_in = env.options is not None and is_library(type(env.simulator))
    return {
        "name": env.name,
        "options": None if env.options is None else dict(env.options),
        "simulator": None if is_built_in else env.simulator,
        "params": FieldDict(_get_fields(env.params), _get_default_factories(env.params)),
        "truncation_is_terminal": env.truncation_is_terminal,
        "log_info": env.log_info,
    }


def _get_attributes(value: object) -> Mapping[str, object]:
    """Returns the contents of an instance of an installed class."""
    is_code = is_function(value) or isinstance(value, type | types.ModuleType)
    if is_code or get_package_name(type(value)) in _SERVICE_PACKAGES:
        return {}
    if isinstance(value, os.PathLike):
        return {"path": os.fsdecode(value)}
    if isinstance(value, bytes | bytearray):
        return {"digest": _compute_digest(bytes(value))}
    if isinstance(value, range | numbers.Number):
        return {"value": repr(value)}
    if isinstance(value, collections.deque):
        return {"items": list(value)}
    if hasattr(type(value), "__array__"):  # such as a DataFrame
        array = np.asarray(value)
        if array.dtype.hasobject:
            return {"values": _compute_digest(repr(array.tolist()).encode())}
        return {"values": array}
    return getattr(value, "__dict__", {})


def _get_default_factories(value: object) -> DefaultFactories:
    """Returns a function for each field of `value` with a default, which returns that default."""
    if isinstance(value, FieldDict):
        return value.default_factories
    if isinstance(value, type) or not dataclasses.is_dataclass(value):
        return {}
    factories: dict[str, Callable[[], object]] = {}
    for field in dataclasses.fields(value):
        if field.default is not dataclasses.MISSING:
            factories[field.name] = functools.partial(getattr, field, "default")
        elif field.default_factory is not dataclasses.MISSING:
            factories[field.name] = field.default_factory
    return factories

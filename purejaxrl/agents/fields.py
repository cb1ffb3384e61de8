"""Declarations of agent fields. Each states whether the field is traced, and its valid values.

A traced field is a pytree leaf: it can be vmapped, and a new value needs no compilation. A static
field is part of the pytree's structure, so it may decide shapes and Python control flow.
"""

import dataclasses
import enum
import functools
import math
import re
from collections.abc import Callable

import flax.linen as nn
import jax
import optax
from flax import struct
from typing_extensions import Format, get_annotations

from purejaxrl.agents.components import field_validators as validators
from purejaxrl.errors import ConfigError, resolve_name
from purejaxrl.networks import Recurrent
from purejaxrl.type_aliases import Scalar, Setting, Untyped
from purejaxrl.validation import Bounds, validate_bool, validate_int

type Validator = Callable[[str, Setting], Setting]
type OptimizerFactory = Callable[[Scalar], optax.GradientTransformation]

MAX_INT32 = 2**31 - 1


def coefficient(
    default: float | None,
    minimum: float = 0.0,
    maximum: float = math.inf,
    *,
    above: float | None = None,
    allow_infinite: bool = False,
    optional: bool = False,
) -> float:
    """Declares a traced float32 scalar.

    Args:
        default: The default value. None makes the field optional.
        minimum: The inclusive lower bound. Use `-math.inf` for a value of either sign.
        maximum: The inclusive upper bound.
        above: An exclusive lower bound, in place of `minimum`.
        allow_infinite: Whether an infinite value within the bounds is valid.
        optional: Whether None is valid.

    Raises:
        ConfigError: If `minimum` is a string.
    """
    if isinstance(minimum, str):
        raise ConfigError(f"bounds are numbers, such as above=0 or maximum=1; got {minimum!r}")
    bounds = Bounds(minimum if above is None else above, maximum, above, allow_infinite)
    validator = functools.partial(validators.validate_coefficient, bounds=bounds)
    return _declare_field(default, validator, is_traced=True, is_optional=optional)


def count(default: int, minimum: int = 1) -> int:
    """Declares a traced int32 scalar.

    Args:
        default: The default value.
        minimum: The inclusive lower bound.
    """
    validator = functools.partial(validators.validate_count, minimum=minimum, maximum=MAX_INT32)
    return _declare_field(default, validator, is_traced=True)


def size(default: int, *, minimum: int = 1, maximum: int = MAX_INT32) -> int:
    """Declares a static integer.

    Args:
        default: The default value.
        minimum: The inclusive lower bound.
        maximum: The inclusive upper bound.
    """
    validator = functools.partial(validate_int, minimum=minimum, maximum=maximum)
    return _declare_field(default, validator)


def switch(default: bool) -> bool:
    """Declares a static boolean."""
    return _declare_field(default, validate_bool)


def choice(default: str, *alternatives: str) -> str:
    """Declares a static string that is `default` or one of `alternatives`, in any letter case."""
    return _declare_field(default, _make_choice_validator(default, *alternatives))


def implementation(default: str, *alternatives: str) -> str:
    """Declares a `choice` between implementations. A run directory does not record its value."""
    validator = _make_choice_validator(default, *alternatives)
    return _declare_field(default, validator, is_recorded=False)


def module(default: nn.Module | None) -> nn.Module:
    """Declares a static flax module. A `default` of None makes the field optional."""
    return _declare_field(default, validators.validate_module)


def memory() -> Recurrent | None:
    """Declares a static recurrent layer, such as `prl.LSTM(64)`, whose default is None."""
    return _declare_field(None, validators.validate_recurrent_layer)


def indices() -> tuple[int, ...]:
    """Declares a static tuple of distinct indices, empty by default. One index is valid too."""
    return _declare_field((), validators.validate_indices)


def players(*default: str) -> tuple[str, ...]:
    """Declares a static tuple of names of fixed players. One name, or None, is valid too."""
    return _declare_field(default, validators.validate_player_names)


def function[Function](default: Function, traced: bool = False) -> Function:
    """Declares a function.

    Args:
        default: The default function.
        traced: Whether the arguments that a `jax.tree_util.Partial` binds are leaves.
    """
    return _declare_field(default, validators.validate_function, is_traced=traced)


def optimizer(default: OptimizerFactory) -> OptimizerFactory:
    """Declares a static function from a learning rate to an optax transformation."""
    return _declare_field(default, validators.validate_optimizer)


def validate_fields(agent: Untyped) -> dict[str, Setting]:
    """Returns the canonical value of each field of `agent` that has a validator."""
    values = {}
    for field in dataclasses.fields(agent):
        value = getattr(agent, field.name)
        if "validator" in field.metadata and not (value is None and field.metadata["is_optional"]):
            values[field.name] = field.metadata["validator"](field.name, value)
    return values


def declare_plain_fields(cls: Untyped) -> None:
    """Replaces the plain defaults of `cls` with field declarations, before it is a dataclass.

    An inherited field keeps its kind and bounds. The kind of a new field follows from its type.

    Raises:
        ConfigError: If `cls` assigns to an inherited field without an annotation, which a dataclass
            would ignore.
    """
    inherited_fields = {field.name: field for field in dataclasses.fields(cls)}
    annotations = get_annotations(cls, format=Format.FORWARDREF)
    for name in (inherited_fields.keys() & vars(cls).keys()) - annotations.keys():
        raise ConfigError(f"{cls.__name__}.{name} needs a type annotation to change its default")
    for name, annotation in annotations.items():
        default = getattr(cls, name, dataclasses.MISSING)
        type_name = annotation.__name__ if isinstance(annotation, type) else str(annotation)
        if isinstance(default, dataclasses.Field) or "ClassVar" in type_name:
            continue
        if name in inherited_fields:
            metadata = inherited_fields[name].metadata
            setattr(cls, name, dataclasses.field(default=default, metadata=metadata))
        elif field := _infer_field(default, type_name):
            setattr(cls, name, field)


def _infer_field(default: Setting, type_name: str) -> Setting:
    """Returns the declaration for a plain default, or None to leave it an unchecked pytree leaf."""
    base_name = type_name.removesuffix(" | None")
    if validator := _PLAIN_VALIDATORS.get(base_name):
        is_traced = base_name == "float"
        return _declare_field(default, validator, is_traced, is_optional=base_name != type_name)
    if isinstance(default, nn.Module):
        return _declare_field(default, validators.validate_module, is_optional=True)
    # An integer may stand for a float, as in `scale: ArrayLike = 1`.
    is_numeric_type = re.search("float|array|scalar", type_name, re.IGNORECASE)
    static_types = (bool, str, enum.Enum) if is_numeric_type else (int, str, enum.Enum)
    leaves = jax.tree.leaves(default)
    if leaves and all(isinstance(leaf, static_types) or callable(leaf) for leaf in leaves):
        return _declare_field(default, validators.validate_static_value)
    return None


def _make_choice_validator(*names: str) -> Validator:
    return functools.partial(resolve_name, known=names)


def _declare_field(
    default: Setting,
    validator: Validator,
    is_traced: bool = False,
    is_optional: bool = False,
    is_recorded: bool = True,
) -> Setting:
    metadata = {
        "validator": validator,
        "is_optional": is_optional or default is None,
        "is_recorded": is_recorded,
    }
    return struct.field(pytree_node=is_traced, default=default, metadata=metadata)


_PLAIN_VALIDATORS: dict[str, Validator] = {
    "bool": validate_bool,
    "int": validators.validate_any_int,
    "str": validators.validate_static_value,
    "float": validators.validate_any_float,
}

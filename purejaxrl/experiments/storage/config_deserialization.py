"""Rebuilds agents and environments from configs. Only the types listed here can be built."""

import functools
from collections.abc import Callable

import numpy as np
import optax

from purejaxrl.agents import AGENTS
from purejaxrl.agents.components.policy_losses import POLICY_LOSSES
from purejaxrl.envs import Env, make
from purejaxrl.envs.adapters.gymnax import GymnaxEnv
from purejaxrl.errors import ConfigError, summarize_error
from purejaxrl.experiments.storage.code_fingerprint import get_type_name
from purejaxrl.games import Othello, PgxGame
from purejaxrl.networks import CNN, GRU, LSTM, MLP, ResMLP, ResNet
from purejaxrl.type_aliases import JSON, Setting

OPTIMIZERS: dict[str, Callable[..., optax.GradientTransformation]] = {
    name: getattr(optax, name)
    for name in ("adam", "adamw", "adabelief", "adagrad", "lion", "radam", "rmsprop", "sgd")
}


class _UnknownTypeError(Exception):
    """A config that only the user can rebuild. The argument is its type or environment name."""


def _build_env(
    name: str,
    options: dict[str, Setting] | None,
    simulator: object,
    params: dict[str, Setting],
    **settings: Setting,
) -> Env:
    if options is None:  # `make` received an environment object, not a name
        raise _UnknownTypeError(name)
    return make(name, **options, **params, **settings)


def _build_partial(
    function: Callable[..., object], args: tuple[object, ...], keywords: dict[str, object]
) -> Callable[..., object]:
    return functools.partial(function, *args, **keywords)


_FUNCTIONS = {get_type_name(x): x for x in (*OPTIMIZERS.values(), *POLICY_LOSSES.values())}
_CLASSES = *AGENTS.values(), MLP, CNN, ResMLP, ResNet, LSTM, GRU, Othello, PgxGame, dict
_BUILDERS: dict[str, Callable[..., object]] = {
    **{get_type_name(cls): cls for cls in _CLASSES},
    "float": lambda text: float(text),
    "array": lambda dtype, values: np.array(values, dtype),
    get_type_name(GymnaxEnv): _build_env,
    get_type_name(functools.partial): _build_partial,
}


def deserialize_config(config: JSON, argument_name: str) -> Setting:
    """Returns the value that `config` describes.

    Args:
        config: A result of `serialize_config`.
        argument_name: The argument of `load` that can supply the value, for error messages.

    Raises:
        ConfigError: If `config` is invalid, or contains a type that is not built in.
    """
    try:
        return _deserialize_value(config)
    except _UnknownTypeError as error:
        raise ConfigError(
            f"the saved {argument_name} uses {error}, which cannot be rebuilt from a directory; "
            f"pass it with prl.load(directory, {argument_name}=...)"
        ) from None
    except ConfigError:
        raise
    except Exception as error:  # a constructor may raise any exception for a corrupt value
        raise ConfigError(
            f"the saved {argument_name} is not valid: {summarize_error(error)}"
        ) from error


def _deserialize_value(config: JSON) -> object:
    if isinstance(config, list):
        return tuple(map(_deserialize_value, config))
    if not isinstance(config, dict):
        return config
    type_name, fields = config["type"], config.get("fields", {})
    if type_name in _FUNCTIONS:
        return _FUNCTIONS[type_name]
    if type_name not in _BUILDERS:
        raise _UnknownTypeError(type_name)
    if "simulator" in fields and fields["options"] is not None:
        fields = fields | {"simulator": None}  # it is registered with gymnax, so its name suffices
    arguments = {name: _deserialize_value(field) for name, field in fields.items()}
    return _BUILDERS[type_name](**arguments)

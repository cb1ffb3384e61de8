"""Constructs simulators by name. gymnax is imported on first use."""

import dataclasses
import functools
import inspect
import pkgutil
from collections.abc import Callable, Hashable
from types import ModuleType

import jax

from purejaxrl.envs.adapters.simulator import ConstructorOptions, Simulator
from purejaxrl.envs.adapters.suites import get_suite_factories
from purejaxrl.envs.wrappers.config import WRAPPER_SETTINGS
from purejaxrl.errors import ConfigError, make_unknown_name_error, summarize_error
from purejaxrl.lazy_imports import defer_imports
from purejaxrl.type_aliases import Setting

# These subclass gymnax's `Environment`, so each is imported only when it is constructed.
_BUILT_IN_ENVS = {
    "CliffWalking-v0": "purejaxrl.envs.tasks.cliff_walking:CliffWalking",
    "Hotelling-v0": "purejaxrl.envs.tasks.hotelling:Hotelling",
    "PrisonersDilemma-v0": "purejaxrl.envs.tasks.prisoners_dilemma:PrisonersDilemma",
}
# gymnax imports these only to render and to convert spaces. They take a second to load.
_GYMNAX_RENDERING_MODULES = {
    "matplotlib": ("pyplot", "colors"),
    "seaborn": (),
    "gymnasium": ("spaces",),
}


def list_env_names() -> list[str]:
    """Returns the names of the built-in environments and of those in gymnax's registry."""
    return list(dict.fromkeys([*_import_gymnax().registered_envs, *_BUILT_IN_ENVS]))


def get_constructor_arguments(name: str) -> dict[str, Setting]:
    """Returns the default of each constructor argument of the environment `name`."""
    return {
        parameter.name: parameter.default
        for parameter in inspect.signature(_get_factory(name)).parameters.values()
        if parameter.kind is not parameter.VAR_KEYWORD
    }


def construct_simulator(
    name: str, settings: dict[str, Setting]
) -> tuple[Simulator, ConstructorOptions | None, dict[str, Setting]]:
    """Constructs the environment `name` from those of `settings` that its constructor accepts.

    Returns:
        The simulator, the constructor's options (None if one is not hashable), and the remaining
        settings.

    Raises:
        ConfigError: If the constructor fails, or a setting is unknown.
    """
    argument_names = list(get_constructor_arguments(name))
    options = {key: _convert_to_tuples(settings[key]) for key in argument_names if key in settings}
    is_cacheable = all(isinstance(value, Hashable) for value in options.values())
    create_simulator = _create_simulator if is_cacheable else _create_simulator.__wrapped__
    try:
        simulator = create_simulator(name, **options)
    except ConfigError:
        raise
    except (AttributeError, TypeError, ValueError, OSError) as error:
        raise ConfigError(
            f"{name} cannot be built from {options}: {summarize_error(error)}"
        ) from error
    field_names = [field.name for field in dataclasses.fields(simulator.default_params)]
    valid_names = [*argument_names, *field_names, "max_steps_in_episode", *WRAPPER_SETTINGS]
    for key in settings.keys() - valid_names:
        raise make_unknown_name_error(f"{name} setting", key, valid_names)
    remaining_settings = {key: value for key, value in settings.items() if key not in options}
    return simulator, tuple(options.items()) if is_cacheable else None, remaining_settings


def _import_gymnax() -> ModuleType:
    # Deferred, because the import starts the JAX backend.
    with defer_imports("gymnax", _GYMNAX_RENDERING_MODULES):
        import gymnax

    return gymnax


def _get_factory(name: str) -> Callable[..., Simulator]:
    # gymnax's registry has priority, so that a user can register an environment under any name.
    registry = _import_gymnax().registration._registry
    factory = registry.get(name) or get_suite_factories(name).get(name)
    return factory or pkgutil.resolve_name(_BUILT_IN_ENVS[name])


def _convert_to_tuples(value: Setting) -> Setting:
    return tuple(map(_convert_to_tuples, value)) if isinstance(value, list | tuple) else value


@functools.cache  # gymnax environments compare by identity, so a second instance would recompile
def _create_simulator(name: str, **options: Setting) -> Simulator:
    with jax.ensure_compile_time_eval():
        gymnax = _import_gymnax()
        if name in gymnax.registered_envs:
            simulator, _ = gymnax.make(name, **options)
            return simulator
        return _get_factory(name)(**options)

"""The error that invalid input raises, and helpers that build its messages."""

import difflib
import importlib
from collections.abc import Iterable
from types import ModuleType


class ConfigError(ValueError):
    """An invalid name, setting or environment. It is raised before training is compiled.

    Its message is one line, which names the setting and its value.
    """

    def __str__(self) -> str:
        # The values that a message quotes, such as arrays and modules, print on several lines.
        return " ".join(super().__str__().split())


def make_unknown_name_error(kind: str, name: object, known: Iterable[str]) -> ConfigError:
    """Returns the error for a `name` that is not in `known`, which suggests the closest match."""
    known_by_casefold = {option.casefold(): option for option in known}
    query = str(name).casefold()
    matches = difflib.get_close_matches(query, known_by_casefold, n=1)
    matches = matches or [key for key in known_by_casefold if query and key.startswith(query)]
    prefix = f"unknown {kind} {name!r}"
    if matches:
        return ConfigError(f"{prefix}; did you mean {known_by_casefold[matches[0]]!r}?")
    return ConfigError(f"{prefix}; choose from {', '.join(known_by_casefold.values())}")


def resolve_name(kind: str, name: object, known: Iterable[str]) -> str:
    """Returns the entry of `known` that equals `name` in any case, or raises `ConfigError`."""
    options = list(known)
    if isinstance(name, str) and name in options:
        return name
    for option in options:
        if option.casefold() == str(name).strip().casefold():
            return option
    raise make_unknown_name_error(kind, name, options)


def summarize_error(error: Exception) -> str:
    """Returns the type and the first line of `error`, to quote in another error's message."""
    return f"{type(error).__name__}: {error}".splitlines()[0].rstrip(": ")


def import_extra(
    module: str, extra: str | None = None, pip_arguments: str | None = None
) -> ModuleType:
    """Imports an optional dependency.

    Args:
        module: The name of the module.
        extra: The extra of this package that installs it, if there is one.
        pip_arguments: The arguments of `pip install` otherwise; by default the package name.

    Raises:
        ConfigError: If a module is missing. The message has the command that installs it.
    """
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        requirement = f"'.[{extra}]' (in a clone of purejaxrl)" if extra else pip_arguments
        requirement = requirement or module.partition(".")[0]
        raise ConfigError(f"{error.name} is not installed: pip install {requirement}") from error

"""Flag declarations, with defaults from signatures and fields, and help from docstrings."""

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import docstring_parser

from purejaxrl.cli.values import parse_value
from purejaxrl.type_aliases import Setting

type Options = dict[str, Setting]  # the values of flags, by flag name


class Flag(NamedTuple):
    """One option of a command.

    Attributes:
        default: The value when the flag is absent. A boolean makes the flag a switch, which has
            the forms `--name` and `--no-name` and takes no arguments.
        help: The description that `--help` shows.
        convert: Converts the flag's arguments to its value, or raises `ConfigError`.
        metavar: The placeholder for the arguments in `--help`.
    """

    default: Setting
    help: str
    convert: Callable[[list[str]], Setting] = parse_value
    metavar: str = "VALUE"

    @property
    def is_switch(self) -> bool:
        """Whether the flag is boolean."""
        return isinstance(self.default, bool)


def build_field_flags(
    owner: type, defaults: Mapping[str, Setting], prefix: str = ""
) -> dict[str, Flag]:
    """Returns a flag for each of `defaults`, with help from the docstrings of the class `owner`.

    A subclass documents only the fields that it changes, so the first class in the method
    resolution order that documents a field provides its help.
    """
    descriptions: dict[str, str] = {}
    for base in reversed(owner.__mro__):
        descriptions |= _parse_descriptions(base.__doc__)
    return {
        prefix + name: Flag(default, descriptions.get(name, ""))
        for name, default in defaults.items()
    }


def build_parameter_flags(function: Callable[..., object], names: Iterable[str]) -> dict[str, Flag]:
    """Returns a flag for each of the parameters `names` of `function`."""
    parameters = inspect.signature(function).parameters
    descriptions = _parse_descriptions(function.__doc__)
    return {name: Flag(parameters[name].default, descriptions.get(name, "")) for name in names}


@functools.cache
def _parse_descriptions(docstring: str | None) -> Mapping[str, str]:
    """Returns the `Args:` and `Attributes:` entries of `docstring` by name, each as one line."""
    return {
        entry.arg_name: " ".join((entry.description or "").split())
        for entry in docstring_parser.parse(docstring or "").params
    }

"""Conversion of command-line text to Python values. The library validates the values."""

import ast
import contextlib
import re
import warnings

from purejaxrl.errors import ConfigError
from purejaxrl.type_aliases import Setting

_NAMED_CONSTANTS = {"none": None, "true": True, "false": False, "inf": float("inf")}
# No list has an item such as 000 or 024.
_ZERO_PADDED_GROUP = re.compile(r"(?<!\d)[1-9]\d*,\s*0\d")
# 2,500 is at least as likely to be one number as two. 64,128 is parsed as a list.
_THOUSANDS_GROUPS = re.compile(r"[-+]?[1-9],\d{3}(\.\d+)?(,[-+]?[1-9],\d{3}(\.\d+)?)*")
_LITERAL_ERRORS = ValueError, SyntaxError, TypeError, OverflowError, MemoryError, RecursionError


def parse_literal(text: str) -> Setting:
    """Returns `text` as a number, `None`, a boolean or a sequence, or else as a string.

    Raises:
        ConfigError: If a comma could be a thousands separator.
    """
    text = text.strip()
    _reject_thousands_separator(text)
    return _evaluate_literal(text)


def parse_value(args: list[str]) -> Setting:
    """Returns the arguments of a flag as one value. `64 64` and `64,64` give the same tuple."""
    if len(args) == 1:
        return parse_literal(args[0])
    items = [arg.strip().rstrip(",") for arg in args]
    for item in items:
        _reject_thousands_separator(item)
    if _ZERO_PADDED_GROUP.search(text := ",".join(items)):
        raise ConfigError(f"{' '.join(args)!r} has a leading zero; write a number without spaces")
    return _evaluate_literal(text)


def parse_text(args: list[str]) -> str:
    """Returns the single argument of a flag, such as a path, unchanged."""
    if len(args) > 1:
        raise ConfigError(f"expected one value, got {' and '.join(map(repr, args))}; quote spaces")
    return args[0]


def parse_names(args: list[str]) -> list[str]:
    """Returns the names in `args`, which may also be separated by commas."""
    return [name for arg in args for name in arg.split(",") if name]


def parse_assignments(args: list[str]) -> dict[str, Setting]:
    """Returns `NAME=VALUE` arguments as a dict, with underscores for the hyphens in each name."""
    settings: dict[str, Setting] = {}
    for arg in args:
        name, separator, text = arg.partition("=")
        name = name.strip().replace("-", "_")
        if not (name and separator and text.strip()) or name in settings:
            raise ConfigError(f"expected NAME=VALUE with each name once, got {arg!r}")
        settings[name] = parse_literal(text)
    return settings


def _evaluate_literal(text: str) -> Setting:
    with contextlib.suppress(*_LITERAL_ERRORS), warnings.catch_warnings(action="ignore"):
        return ast.literal_eval(text)
    if "," in text:
        return tuple(_evaluate_literal(item.strip()) for item in text.split(",") if item.strip())
    return _NAMED_CONSTANTS.get(text.casefold(), text)


def _reject_thousands_separator(text: str) -> None:
    if _ZERO_PADDED_GROUP.search(text) or _THOUSANDS_GROUPS.fullmatch(text):
        raise ConfigError(
            f"a comma in {text!r} could be a thousands separator; write one number as 2500 or "
            "2_500, and a list as [2,500]"
        )

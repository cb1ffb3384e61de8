"""Parsing of a command's operands and flags with `argparse`.

The parser is built at run time, because the flags of `train` depend on its operands. Every error
is a one-line `ConfigError`, where `argparse` would print the usage and exit.
"""

import argparse
import itertools
import re
from collections.abc import Iterator, Mapping
from typing import NoReturn

from purejaxrl.cli import COMMANDS, HELP_FLAGS
from purejaxrl.cli.flags import Flag, Options
from purejaxrl.errors import ConfigError, make_unknown_name_error
from purejaxrl.foreign_names import reject_foreign_name
from purejaxrl.type_aliases import Setting

# `argparse` reads an argument that starts with a hyphen as a flag, unless it is a negative number.
_FLAG_PREFIX = re.compile(r"-(?!\.?\d)")


def parse_command(
    command: str, flags: Mapping[str, Flag], args: list[str], operand_count: int
) -> tuple[list[str], Options]:
    """Returns the operands of `command`, and the value or else the default of every flag."""
    operands, flag_args = split_operands(command, args, operand_count)
    defaults = {name: flag.default for name, flag in flags.items()}
    return operands, defaults | parse_flags(command, flags, flag_args)


def split_operands(
    command: str, args: list[str], operand_count: int | None
) -> tuple[list[str], list[str]]:
    """Returns the arguments before the first flag, and the remaining arguments.

    An `operand_count` of `None` requires at least one operand. `--help` requires none.
    """
    operands = list(itertools.takewhile(lambda arg: not arg.startswith("-"), args))
    is_valid = bool(operands) if operand_count is None else len(operands) == operand_count
    if not is_valid and not is_help_requested(args):
        raise ConfigError(f"usage: {_format_usage(command)}")
    return operands, args[len(operands) :]


def parse_flags(command: str, flags: Mapping[str, Flag], args: list[str]) -> Options:
    """Returns the values of the flags in `args`, or prints help and exits if `args` request it.

    The arguments of a repeated flag are concatenated. For a switch, the last occurrence applies.

    Raises:
        ConfigError: If a flag is unknown, or its arguments are missing or invalid.
    """
    parser = _build_parser(command, flags, is_help_requested(args))
    if parser.add_help:
        parser.print_help()
        parser.exit()
    parsed, unknown_args = _parse_known_args(parser, args)
    if unknown_args:
        _reject_unknown_flag(unknown_args[0], flags)
    return {
        name: value if flags[name].is_switch else _convert_arguments(name, flags[name], value)
        for name, value in parsed.items()
    }


def find_flag_arguments(name: str, args: list[str]) -> list[list[str]]:
    """Returns the arguments of each occurrence of the flag `name`, and ignores all other flags."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument(_format_flag(name), dest=name, action="append", nargs="*", default=[])
    parsed, _ = _parse_known_args(parser, args)
    return parsed[name]


def is_help_requested(args: list[str]) -> bool:
    """Returns whether `args` contain `-h` or `--help`."""
    return not HELP_FLAGS.isdisjoint(args)


class _SwitchAction(argparse.Action):
    """Stores True for `--name` and False for `--no-name`.

    Unlike `argparse.BooleanOptionalAction`, it negates a dotted name as `--torso.no-layer-norm`,
    and its error for `--name False` shows the valid forms.
    """

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: Setting,
        option_string: str | None = None,
    ) -> None:
        positive, negative = self.option_strings
        if values:
            raise ConfigError(
                f"{option_string} takes no value, got {values[0]!r}; write {positive} or {negative}"
            )
        setattr(namespace, self.dest, option_string == positive)


def _build_parser(
    command: str, flags: Mapping[str, Flag], is_for_help: bool
) -> argparse.ArgumentParser:
    summary = COMMANDS[command].summary
    parser = argparse.ArgumentParser(
        usage=_format_usage(command),
        description=f"{summary[0].upper()}{summary[1:]}.",
        argument_default=argparse.SUPPRESS,  # An absent flag leaves the library's default.
        add_help=is_for_help,
        allow_abbrev=False,
        exit_on_error=False,
    )
    # Every flag accepts any number of arguments, so that an error about their count can name the
    # flag. In the help, `nargs="*"` would show every flag as a list.
    for name, flag in flags.items():
        if flag.is_switch:
            parser.add_argument(
                _format_flag(name),
                _format_negated_flag(name),
                dest=name,
                action=_SwitchAction,
                nargs=0 if is_for_help else "*",
                help=_format_help(flag),
            )
        else:
            parser.add_argument(
                _format_flag(name),
                dest=name,
                action="append",
                nargs=None if is_for_help else "*",
                metavar=flag.metavar,
                help=_format_help(flag),
            )
    return parser


def _parse_known_args(
    parser: argparse.ArgumentParser, args: list[str]
) -> tuple[Options, list[str]]:
    try:
        namespace, unknown_args = parser.parse_known_args(list(_normalize_args(args)))
    except argparse.ArgumentError as error:
        raise ConfigError(str(error)) from error
    return vars(namespace), unknown_args


def _normalize_args(args: list[str]) -> Iterator[str]:
    """Yields `args` with hyphens for the underscores in flag names, and `--name=value` split.

    `argparse` accepts further values after `--sweep a=1` but not after `--sweep=a=1`. A value
    that starts like a flag stays attached.
    """
    for arg in args:
        if not arg.startswith("--"):
            yield arg
            continue
        option_string, separator, value = arg.partition("=")
        option_string = option_string.replace("_", "-")
        if separator and not _FLAG_PREFIX.match(value):
            yield from (option_string, value)
        else:
            yield option_string + separator + value


def _convert_arguments(name: str, flag: Flag, occurrences: list[list[str]]) -> Setting:
    if not all(args and all(args) for args in occurrences):
        raise ConfigError(f"{_format_flag(name)} needs a value")
    try:
        return flag.convert([arg for args in occurrences for arg in args])
    except ConfigError as error:
        raise ConfigError(f"{_format_flag(name)}: {error}") from error


def _reject_unknown_flag(arg: str, flags: Mapping[str, Flag]) -> NoReturn:
    option_string = arg.partition("=")[0]
    name = option_string.lstrip("-").replace("-", "_").removeprefix("no_")
    reject_foreign_name("flag", name, flags, _format_flag)
    raise make_unknown_name_error("flag", option_string, [*map(_format_flag, flags)] or ["--help"])


def _format_usage(command: str) -> str:
    return " ".join(filter(None, ["purejaxrl", command, COMMANDS[command].operands, "[flags]"]))


def _format_flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _format_negated_flag(name: str) -> str:
    owner, dot, field = name.rpartition(".")
    return _format_flag(f"{owner}{dot}no_{field}")


def _format_help(flag: Flag) -> str:
    text = flag.help if flag.default is None else f"{flag.help} (default: {flag.default})"
    return text.replace("%", "%%")  # `argparse` applies %-formatting to help.

"""The `purejaxrl` command. A subcommand is imported on use, so that `--help` loads no JAX."""

import contextlib
import gc
import importlib
import sys
from collections.abc import Sequence
from typing import NamedTuple

from purejaxrl.errors import ConfigError, resolve_name

HELP_FLAGS = frozenset({"-h", "--help"})


class Command(NamedTuple):
    """A subcommand, which the function `run_<name>_command` of its module implements.

    Attributes:
        module: The name of the module within `purejaxrl.cli`.
        operands: The positional arguments, as the usage line shows them.
        summary: A one-line description.
    """

    module: str
    operands: str
    summary: str


COMMANDS = {
    "train": Command("train_commands", "AGENT ENV", "train seeds or a sweep, or resume them"),
    "compare": Command(
        "train_commands", "AGENT [AGENT ...]", "train several agents on several environments"
    ),
    "evaluate": Command(
        "result_commands", "DIRECTORY", "evaluate a saved run's policies on new episodes"
    ),
    "plot": Command("result_commands", "DIRECTORY", "plot a saved run's curves or its sweep"),
    "render": Command(
        "result_commands", "DIRECTORY", "render an episode or game of a saved policy"
    ),
    "arena": Command(
        "game_commands", "PLAYER PLAYER", "play a match: runs, uct, greedy, gtp:COMMAND, ..."
    ),
    "play": Command("game_commands", "PLAYER", "play a game against a saved run, in the terminal"),
    "gtp": Command("game_commands", "PLAYER", "run an Othello engine over the Go Text Protocol"),
    "list": Command("catalog", "", "list the agents, the environments and the presets"),
}


def main(argv: Sequence[str] | None = None, is_program: bool = False) -> int:
    """Runs the subcommand that `argv` names.

    Args:
        argv: The arguments after the program name. `None` reads them from `sys.argv`.
        is_program: Whether the process runs only this command, so that no code is patched.

    Returns:
        The exit status: 0 on success, 2 for invalid input, and 130 after Ctrl-C.
    """
    name, *args = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if name in HELP_FLAGS:
        print(_format_usage())
        return 0
    try:
        name = resolve_name("command", name, COMMANDS)
        module = importlib.import_module(f"purejaxrl.cli.{COMMANDS[name].module}")
        with contextlib.nullcontext() if name == "list" else _open_caches(is_program):
            getattr(module, f"run_{name}_command")(args)
    except (ConfigError, OSError) as error:
        print(f"purejaxrl: error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("purejaxrl: interrupted", file=sys.stderr)
        return 130
    return 0


def run_program() -> int:
    """Calls `main` with process-wide settings for garbage collection and standard output."""
    # Garbage collection over the libraries' objects takes 0.5 s during import, and again at exit.
    gc.set_threshold(200_000, 50, 100)
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        return main(is_program=True)
    finally:
        if "triton" not in sys.modules:  # Triton would report its uncollected objects as leaks.
            gc.freeze()


def _format_usage() -> str:
    rows = [
        f"  {f'{name} {command.operands}':<28}{command.summary}"
        for name, command in COMMANDS.items()
    ]
    example = "purejaxrl train ppo CartPole-v1 --seeds 8 --env-steps 5e5 --directory runs/a"
    footer = f"Each command has --help. For example:\n  {example}"
    return "\n\n".join(["usage: purejaxrl COMMAND ...", "\n".join(rows), footer])


def _open_caches(is_program: bool) -> contextlib.ExitStack:
    """Enables the cache of compiled programs, and if `is_program` also the one above tracing."""
    from purejaxrl._jax.persistent_cache import use_persistent_cache
    from purejaxrl.experiments.execution.trace_cache import enable_trace_cache

    stack = contextlib.ExitStack()
    stack.enter_context(use_persistent_cache())
    if is_program:
        stack.enter_context(enable_trace_cache())
    return stack

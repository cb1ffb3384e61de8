"""The `--distributed` flag, which initializes JAX's multi-process runtime."""

import jax

from purejaxrl.cli.flags import Flag
from purejaxrl.cli.parser import find_flag_arguments, is_help_requested
from purejaxrl.cli.values import parse_literal
from purejaxrl.errors import ConfigError
from purejaxrl.validation import validate_int

_EXPLICIT_SYNTAX = "HOST:PORT PROCESSES PROCESS_ID"
_SYNTAX = f"auto | {_EXPLICIT_SYNTAX}"

DISTRIBUTED_FLAG = Flag(
    None,
    "Distribute the runs over hosts that each run this command. auto detects the cluster from "
    "Slurm, MPI or the TPU pod. Otherwise pass the address of process 0, the number of processes "
    "and the zero-based index of this process.",
    convert=list,
    metavar=_SYNTAX,
)


def initialize_distributed(args: list[str]) -> None:
    """Calls `jax.distributed.initialize` if `args` contain `--distributed`.

    This must precede the parsing of the other flags. They depend on the environment, and
    constructing an environment starts the JAX backend, after which initialization fails.
    """
    if is_help_requested(args) or not (occurrences := find_flag_arguments("distributed", args)):
        return
    address: str | None
    match occurrences:
        case [[mode]] if mode.casefold() == "auto":
            address = process_count = process_index = None
        case [[address, count_text, index_text]] if ":" in address:
            process_count = validate_int("--distributed PROCESSES", parse_literal(count_text))
            process_index = validate_int(
                "--distributed PROCESS_ID", parse_literal(index_text), 0, process_count - 1
            )
        case _:
            raise ConfigError(f"pass --distributed once, as {_SYNTAX}")
    try:
        jax.distributed.initialize(address, process_count, process_index)
    except ValueError as error:
        raise ConfigError(
            f"--distributed detected no cluster ({error}); pass {_EXPLICIT_SYNTAX}"
        ) from error

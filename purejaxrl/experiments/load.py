"""`load`: opens a run directory as a `Run`."""

import functools

from purejaxrl.agents import Agent
from purejaxrl.envs import Env
from purejaxrl.errors import ConfigError, summarize_error
from purejaxrl.experiments.execution.plan import RunConfig
from purejaxrl.experiments.overrides import apply_overrides
from purejaxrl.experiments.results import Run
from purejaxrl.experiments.storage.checkpoint_cache import CheckpointCache
from purejaxrl.experiments.storage.config_deserialization import deserialize_config
from purejaxrl.experiments.storage.config_diff import diff_configs
from purejaxrl.experiments.storage.config_serialization import serialize_config
from purejaxrl.experiments.storage.migrations.fixed_settings import apply_fixed_settings
from purejaxrl.experiments.storage.run_directory import RunDirectory, StorageError
from purejaxrl.experiments.sweeps import Sweep, combine_sweep_values, parse_sweep
from purejaxrl.paths import StrPath
from purejaxrl.type_aliases import Setting
from purejaxrl.validation import validate_bool

_MAX_LISTED_CHANGES = 8


def load(
    directory: StrPath,
    *,
    agent: Agent | None = None,
    env: Env | None = None,
    sweep: Sweep = None,
    force: bool = False,
) -> Run:
    """Opens a run directory, finished or not, without executing or importing anything from it.

    Metrics and scores always load. Policies and states also need the agent and the environment,
    which are rebuilt from the saved settings if they are built in. Otherwise pass the objects that
    `run` received. Their fields must equal the saved ones, but their code may have changed.

    Args:
        directory: The `directory` argument of `run`. Any earlier release may have saved it.
        agent: The agent of the run. Required for policies and states if it contains user code.
        env: The environment of the run. Required for policies and states if it was not made from
            a name, or if it contains user code.
        sweep: The sweep of the run. Required for policies and states if it contains user code.
        force: Whether to accept an `agent`, `env` or `sweep` that differs from the saved one.

    Returns:
        The results at the last save. Checkpoints are read from the directory on demand.

    Raises:
        StorageError: If `directory` is not a run directory, has no results yet, is corrupt, or
            has a newer format.
        ConfigError: If `agent`, `env` or `sweep` differs from the saved one and `force` is False.
    """
    run_directory = RunDirectory(directory)
    run_directory.read()
    if not run_directory.has_results:
        raise StorageError(f"{run_directory.path} has no checkpoint yet")
    settings = run_directory.manifest["settings"]
    if env is not None:
        env, _ = apply_fixed_settings(env, settings["fixed_settings"])
    user_sweep_values = None
    if sweep is not None:
        _, user_sweep_values = parse_sweep(sweep, 1)
    arguments = {"agent": agent, "env": env, "sweep": user_sweep_values}
    for name, value in arguments.items():
        if value is None or validate_bool("force", force):
            continue
        # An edit to user code must not make its saved results unreadable.
        changes = diff_configs(settings[name], serialize_config(value), name, ignore_code=True)
        if listed := list(changes)[:_MAX_LISTED_CHANGES]:
            raise ConfigError(
                f"{run_directory.path} holds a different run: {'; '.join(listed)}. "
                f"Pass the {name} that prl.run received, or set force"
            )

    def resolve_argument(name: str) -> Setting:
        value = arguments[name]
        return deserialize_config(settings[name], name) if value is None else value

    @functools.cache
    def build_run_config(point_index: int) -> RunConfig:
        base_agent, base_env, sweep_values = map(resolve_argument, ("agent", "env", "sweep"))
        axes = settings["axes"]
        try:
            columns = {name: sweep_values[name] for name in axes["labels"]}
            point = combine_sweep_values(columns, axes["grid"])[point_index]
            overrides = settings["fixed_settings"] | point
            return RunConfig(*apply_overrides(base_agent, base_env, overrides))
        except (LookupError, TypeError, ValueError) as error:
            raise StorageError(
                f"the sweep saved in {run_directory.path} cannot be applied: "
                f"{summarize_error(error)}"
            ) from error

    cache = CheckpointCache(run_directory.read_checkpoint, run_directory.list_checkpoint_keys)
    table = run_directory.read_metrics_table()
    return Run(settings, table, cache, build_run_config, run_directory)

"""`run`: training of one agent over seeds and sweep points, driven from the host."""

import contextlib
import json
import math
import os
import time
import zlib
from collections.abc import Callable, Sequence

import numpy as np

from purejaxrl._jax.compilation import use_target_device
from purejaxrl._jax.persistent_cache import use_persistent_cache
from purejaxrl.agents import Agent
from purejaxrl.envs import Env
from purejaxrl.errors import ConfigError
from purejaxrl.experiments.execution.checkpoint_kinds import MILESTONE, SNAPSHOT, STATE
from purejaxrl.experiments.execution.distributed import ProcessGroup
from purejaxrl.experiments.execution.memory_estimates import estimate_result_bytes
from purejaxrl.experiments.execution.plan import RunConfig, make_plan
from purejaxrl.experiments.execution.run_options import RunOptions
from purejaxrl.experiments.execution.scheduler import count_threads, schedule_run_batches
from purejaxrl.experiments.execution.training_loop import TrainingLoop
from purejaxrl.experiments.overrides import apply_overrides
from purejaxrl.experiments.reporting.loggers import SupportsLogging, format_csv
from purejaxrl.experiments.reporting.reporter import (
    Callback,
    Reporter,
    validate_callback_and_loggers,
)
from purejaxrl.experiments.results import Run
from purejaxrl.experiments.setting_checks import require_effective_settings
from purejaxrl.experiments.storage.checkpoint_cache import CheckpointCache
from purejaxrl.experiments.storage.directory_writer import DirectoryWriter
from purejaxrl.experiments.storage.manifest import MANIFEST_NAME
from purejaxrl.experiments.storage.migrations.fixed_settings import apply_fixed_settings
from purejaxrl.experiments.storage.resume import (
    InitSource,
    load_source_states,
    read_fixed_settings,
    resume_plan,
    serialize_origin,
    serialize_plan,
)
from purejaxrl.experiments.storage.run_directory import RunDirectory
from purejaxrl.experiments.sweeps import Sweep, combine_sweep_values, parse_sweep
from purejaxrl.paths import StrPath
from purejaxrl.sharding import check_data_parallel, select_devices
from purejaxrl.type_aliases import JSON, Device
from purejaxrl.validation import Bounds, validate_bool, validate_float, validate_int

# Scoring may continue past `max_seconds` for the larger of these two durations.
MIN_SCORING_SECONDS = 10.0
SCORING_TIME_FRACTION = 0.05

_DURATION_BOUNDS = Bounds(minimum=0, allow_infinite=True)


def run(
    agent: Agent,
    env: Env,
    env_steps: float,
    *,
    seeds: int | Sequence[int] = 1,
    sweep: Sweep = None,
    directory: StrPath | None = None,
    init_from: InitSource = None,
    log_points: int = 100,
    eval_episodes: int = 128,
    eval_every: float | None = None,
    snapshot_every: float | None = None,
    episode_log: int = 0,
    target_return: float | None = None,
    max_episodes: int | None = None,
    max_seconds: float | None = None,
    callback: Callback | None = None,
    loggers: Sequence[SupportsLogging] = (),
    progress: bool = True,
    checkpoint_seconds: float = 60.0,
    extend: bool = False,
    force: bool = False,
    max_parallel: int | None = None,
    devices: Sequence[Device] | None = None,
    data_parallel: bool = False,
    allow_unused: bool = False,
) -> Run:
    """Trains an agent with each seed at each point of a sweep, using all cores and devices.

    Args:
        agent: The algorithm and its hyperparameters.
        env: An environment or a game from `make`.
        env_steps: The budget of each run, rounded down to a multiple of the steps per iteration.
        seeds: A count n, for seeds 0 to n-1, or a list of seeds.
        sweep: A grid, as lists of values by names such as learning_rate, torso.sizes or
            env.gravity; or a list of points, each a dict.
        directory: The run directory to save to. Repeating the call resumes from it.
        init_from: Another run, or its directory, whose training states to start from.
        log_points: The number of log points. Evaluation, snapshots and target_return apply only at
            log points.
        eval_episodes: The number of episodes in each evaluation. 0 disables evaluation.
        eval_every: The number of steps between evaluations, which are logged as eval_return.
        snapshot_every: The number of steps between policy snapshots.
        episode_log: The number of recent episodes per run whose return and length are kept.
        target_return: Stop a run when its return reaches this value. With eval_every, the return
            is eval_return.
        max_episodes: Stop a run when it has finished this many episodes.
        max_seconds: Pause the experiment after this many seconds. Scoring may take another 10
            seconds or 5%.
        callback: Called with the new rows of metrics at each log point. It returns true to pause
            the experiment.
        loggers: Instances of `Logger`, such as `CSVLogger`, `TensorBoardLogger` or `WandbLogger`.
        progress: Show progress on standard error.
        checkpoint_seconds: The number of seconds between saves.
        extend: Allow env_steps to exceed the budget that is saved in the directory.
        force: Resume even if the settings or code differ from those saved in the directory.
        max_parallel: The maximum number of runs in memory at once. The default is estimated from
            the available memory.
        devices: The JAX devices to use. The default is all, including those of other processes.
        data_parallel: Split each run over all devices, instead of assigning runs to devices.
        allow_unused: Accept a changed or swept setting that has no effect.

    Returns:
        The metrics, scores, policies and states of the runs. If the experiment paused, the runs
        that have not ended have the status "unfinished".

    Raises:
        ConfigError: If an argument is invalid or has no effect, if the experiment does not fit in
            memory, or if `directory` holds a different experiment.
        StorageError: If `directory` cannot be read or written.
    """
    timeout = validate_max_seconds(max_seconds)
    deadline = time.monotonic() + timeout
    checkpoint_seconds = validate_float("checkpoint_seconds", checkpoint_seconds, _DURATION_BOUNDS)
    max_parallel = None if max_parallel is None else validate_int("max_parallel", max_parallel)
    progress = validate_bool("progress", progress)
    extend = validate_bool("extend", extend)
    force = validate_bool("force", force)
    allow_unused = validate_bool("allow_unused", allow_unused)
    data_parallel = validate_bool("data_parallel", data_parallel)
    run_directory = None if directory is None else RunDirectory(directory)
    validate_callback_and_loggers(callback, loggers)
    options = RunOptions(
        log_points=log_points,
        eval_episodes=eval_episodes,
        eval_every=eval_every,
        snapshot_every=snapshot_every,
        target_return=target_return,
        max_episodes=max_episodes,
        episode_log=episode_log,
    )

    # Plan and schedule the runs. Nothing is compiled or written until this has succeeded.
    env, fixed_settings = apply_fixed_settings(env, read_fixed_settings(run_directory))
    base_config = RunConfig(agent, env)
    axes, sweep_values = parse_sweep(sweep, seeds)
    points = [fixed_settings | point for point in combine_sweep_values(sweep_values, axes.grid)]
    devices = select_devices(devices)
    with use_target_device(devices[0]):
        plan = make_plan(base_config, env_steps, axes, points, options, init_from is None)
    if data_parallel:
        for config in plan.configs:
            check_data_parallel(config.agent, devices)
    processes = ProcessGroup.from_devices(devices)
    path = None if run_directory is None else run_directory.path
    settings = serialize_plan(plan, base_config, sweep_values, serialize_origin(init_from, path))
    settings["fixed_settings"] = fixed_settings
    _require_same_arguments(processes, [settings, path is None, data_parallel, extend, force])
    with processes.propagate_errors(), use_target_device(devices[0]):
        # A saved run must be resumable even if a less strict release accepted its settings.
        is_resume = path is not None and os.path.exists(path / MANIFEST_NAME) and not force
        if not (allow_unused or is_resume):
            require_effective_settings([plan])
        result_bytes = estimate_result_bytes(plan, has_directory=path is not None)
    stages = schedule_run_batches(plan.groups, devices, max_parallel, data_parallel, result_bytes)

    def get_point_config(point_index: int) -> RunConfig:
        return RunConfig(*apply_overrides(agent, env, points[point_index]))

    with use_persistent_cache(), contextlib.ExitStack() as exit_stack:
        metrics_table, checkpoint_cache, writer = plan.init_metrics_table(), CheckpointCache(), None
        if run_directory is not None:
            writer = DirectoryWriter(run_directory, processes)
            exit_stack.callback(writer.close)
            writer.open()
            if run_directory.has_results:
                with processes.propagate_errors():
                    metrics_table, settings = resume_plan(
                        run_directory, plan, settings, extend, force
                    )
            # The manifest must exist before a logger adds a file. If the process died in between,
            # the directory would be neither empty nor a run directory.
            writer.set_metadata(settings, run_directory.manifest["logger_state"])
            checkpoint_cache = CheckpointCache(
                run_directory.read_checkpoint, run_directory.list_checkpoint_keys
            )
        results = Run(settings, metrics_table, checkpoint_cache, get_point_config, run_directory)

        local_loggers = loggers if processes.is_primary else ()
        with processes.propagate_errors():
            have_all_started = metrics_table.iterations.all()
            load_source_state = None if have_all_started else load_source_states(init_from, plan)
            show_progress = progress and processes.is_primary
            reporter = Reporter(results, exit_stack, show_progress, local_loggers, callback)
        has_loggers = processes.all_reduce_any(bool(local_loggers))
        if writer is not None and has_loggers:
            writer.set_metadata(
                settings, results.logger_state
            )  # saves the entries that `open` has set

        TrainingLoop(
            plan=plan,
            metrics_table=metrics_table,
            checkpoint_cache=checkpoint_cache,
            processes=processes,
            thread_count=count_threads(devices, data_parallel),
            load_source_state=load_source_state,
            report=reporter.report_new_rows,
            report_every_log_point=processes.all_reduce_any(callback is not None),
            expose_live_checkpoints=has_loggers,
            save=None if writer is None else _make_save_function(results, writer),
            checkpoint_seconds=checkpoint_seconds,
            deadline=deadline,
            scoring_timeout=max(MIN_SCORING_SECONDS, SCORING_TIME_FRACTION * timeout),
        ).run_stages(stages)
    for group in plan.groups:
        latest_metrics = metrics_table.compute_latest_means(np.array(group.runs))
        plan.get_config(group.runs[0]).agent.review(latest_metrics, final=True)
    return results


def validate_max_seconds(max_seconds: float | None) -> float:
    """Returns `max_seconds` as a non-negative float, which is infinite for None."""
    if max_seconds is None:
        return math.inf
    return validate_float("max_seconds", max_seconds, _DURATION_BOUNDS)


def _require_same_arguments(processes: ProcessGroup, arguments: JSON) -> None:
    """Raises `ConfigError` in every process unless all of them pass equal `arguments`."""
    checksums = processes.all_gather_json(
        zlib.crc32(json.dumps(arguments, sort_keys=True).encode())
    )
    for process_index, checksum in enumerate(checksums):
        if checksum != checksums[0]:
            raise ConfigError(
                f"processes 0 and {process_index} called run with different arguments; make the "
                "same call in each, or pass devices=jax.local_devices() to run independently"
            )


def _make_save_function(results: Run, writer: DirectoryWriter) -> Callable[[], None]:
    """Returns a function that saves `results`, and rewrites metrics.csv if it has new rows."""
    written_row_count = None

    def save_results() -> None:
        nonlocal written_row_count
        writer.save(results.metrics_table, results.checkpoint_cache)
        results.checkpoint_cache.evict_entries(STATE, SNAPSHOT, MILESTONE)
        if (row_count := results.metrics_table.is_complete.sum()) != written_row_count:
            writer.write_file("metrics.csv", format_csv(results.table()))
            written_row_count = row_count

    return save_results

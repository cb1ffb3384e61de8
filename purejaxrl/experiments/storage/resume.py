"""Resumes an experiment from its directory, or initializes it from another run (`init_from`)."""

import contextlib
import dataclasses
import os
import zlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np

from purejaxrl.errors import ConfigError
from purejaxrl.experiments.execution.plan import ExperimentPlan, RunConfig
from purejaxrl.experiments.load import load
from purejaxrl.experiments.results import Run
from purejaxrl.experiments.storage.checkpoint_cache import Arrays, CheckpointKey, restore_pytree
from purejaxrl.experiments.storage.config_diff import diff_configs
from purejaxrl.experiments.storage.config_serialization import serialize_config
from purejaxrl.experiments.storage.manifest import Settings
from purejaxrl.experiments.storage.metrics_table import UNFINISHED, MetricsTable
from purejaxrl.experiments.storage.run_directory import RunDirectory, StorageError
from purejaxrl.paths import to_local_path
from purejaxrl.type_aliases import JSON, Setting

InitSource = Run | str | os.PathLike[str] | None  # the values of `init_from`

# This exceeds the field count of every agent, but two sweeps can differ in thousands of values.
_MAX_LISTED_CHANGES = 40


def serialize_plan(
    plan: ExperimentPlan,
    base_config: RunConfig,
    sweep_values: Mapping[str, Sequence[Setting]],
    origin: Settings,
) -> Settings:
    """Returns everything that determines the results, with `origin` from `serialize_origin`."""
    return {
        "agent": serialize_config(base_config.agent),
        "env": serialize_config(base_config.env),
        "sweep": serialize_config(sweep_values),
        "axes": dataclasses.asdict(plan.axes),
        "env_steps": plan.env_steps,
        "run_options": dataclasses.asdict(plan.options),
        "forced_changes": [],
    } | origin


def serialize_origin(init_from: InitSource, directory: Path | None) -> Settings:
    """Returns the ID of `init_from`, and its path relative to `directory`.

    The contents of a source directory are not recorded, since it may be extended or deleted.
    """
    if not isinstance(init_from, Run | str | os.PathLike | None):
        raise ConfigError(f"init_from must be a Run or its directory, got {init_from!r}")
    location = source_id = None
    if isinstance(init_from, Run) and init_from.directory is None:
        checksum = zlib.crc32(init_from.metrics_table.metric_accumulators.tobytes())
        location = f"a run with checksum {checksum}"
    elif init_from is not None:
        path = init_from.directory if isinstance(init_from, Run) else init_from
        source = RunDirectory(to_local_path("init_from", path))
        with contextlib.suppress(StorageError):
            source.read()
        location, source_id = os.path.relpath(source.path, directory), source.manifest["id"]
    return {"init_from": location, "init_from_id": source_id}


def read_fixed_settings(directory: RunDirectory | None) -> dict[str, JSON]:
    """Returns the settings that a migration has added to every point of a saved sweep."""
    if directory is not None:
        # Either the directory is new, or `DirectoryWriter.open` raises the error again.
        with contextlib.suppress(StorageError):
            directory.read()
            return directory.manifest["settings"]["fixed_settings"]
    return {}


def resume_plan(
    directory: RunDirectory, plan: ExperimentPlan, settings: Settings, extend: bool, force: bool
) -> tuple[MetricsTable, Settings]:
    """Checks that `plan` can resume from `directory`.

    Args:
        directory: A directory with saved results.
        plan: The experiment to run.
        settings: The result of `serialize_plan` for `plan`.
        extend: Whether `plan.env_steps` may exceed the saved budget.
        force: Whether settings and code may differ from the saved ones.

    Returns:
        The saved metrics, extended to the budget of `plan`, and the settings to save next.

    Raises:
        ConfigError: If `plan` differs from the saved experiment in a way that is not allowed.
        StorageError: If a required file is corrupt or missing.
    """
    saved = directory.manifest["settings"]
    if _is_same_origin(saved, settings, directory.path):
        source_id = settings["init_from_id"] or saved["init_from_id"]
        saved = saved | {"init_from": settings["init_from"]}
        settings = settings | {"init_from_id": source_id}
    has_same_axes = saved["axes"] == settings["axes"]
    saved_order = list(saved["axes"]["labels"])  # this determines the run indices of a grid
    if plan.axes.grid and has_same_axes and saved_order != list(plan.axes.labels):
        raise ConfigError(
            f"{directory.path} holds this sweep in the order {', '.join(saved_order)}"
        )
    changes = _list_changes(saved, settings)
    budget_changes = list(diff_configs(saved["env_steps"], plan.env_steps, "env_steps"))
    if changes and not force:
        listed = budget_changes + changes[:_MAX_LISTED_CHANGES]
        if len(changes) > _MAX_LISTED_CHANGES:
            listed.append(f"{len(changes) - _MAX_LISTED_CHANGES} more differ")
        raise ConfigError(
            f"{directory.path} holds a different run: {'; '.join(listed)}. "
            "Choose another directory, or set force to resume with the new settings"
        )

    table, initial_table = directory.read_metrics_table(), plan.init_metrics_table()
    has_same_batches = np.array_equal(table.steps_per_iteration, initial_table.steps_per_iteration)
    has_same_episode_log = table.episodes.shape == initial_table.episodes.shape
    if not (has_same_axes and has_same_batches and has_same_episode_log):
        raise ConfigError(
            f"force cannot change the seeds, sweep, steps per iteration or episode_log of "
            f"{directory.path}; choose another directory, optionally with init_from"
        )
    table.add_metrics(plan.metric_names)
    table.awaits_score &= plan.options.eval_episodes > 0
    if budget_changes:
        is_larger = plan.env_steps > saved["env_steps"]
        if not (is_larger and extend):
            advice = "set extend to continue training" if is_larger else "it cannot decrease"
            raise ConfigError(
                f"{directory.path} holds a different run: {budget_changes[0]}; {advice}"
            )
        table = table.extend_budget(plan.env_steps, plan.options.log_points)
    directory.require_files(_list_required_checkpoints(table))

    forced_changes = saved["forced_changes"]
    if changes and ((table.status == UNFINISHED) | table.awaits_score).any():
        env_steps = int((table.iterations * table.steps_per_iteration).max())
        entry = {"env_steps": env_steps, "changes": changes[:_MAX_LISTED_CHANGES]}
        forced_changes = [*forced_changes, entry]
    elif value_changes := _list_changes(saved, settings, ignore_code=True):
        raise ConfigError(
            f"force has no effect, since every run in {directory.path} has ended: "
            f"{value_changes[0]}. Choose another directory, or extend the budget"
        )
    return table, settings | {"forced_changes": forced_changes}


def load_source_states(
    init_from: InitSource, plan: ExperimentPlan
) -> Callable[[int], Arrays] | None:
    """Returns a function from a run index to its initial state, or None without `init_from`.

    That state belongs to the run of `init_from` with the same sweep labels and seed.
    """
    if init_from is None:
        return None
    source = init_from if isinstance(init_from, Run) else load(init_from)
    if (episode_log := source.settings["run_options"]["episode_log"]) != plan.options.episode_log:
        raise ConfigError(
            f"episode_log={plan.options.episode_log} must equal episode_log={episode_log} of "
            "init_from, since the episode log is part of the state"
        )
    varied_names = [name for name, labels in source.axes.labels.items() if len(set(labels)) > 1]
    seeds = [seed if len(source.axes.seeds) > 1 else None for seed in plan.axes.seeds]
    try:
        source_runs = [
            source.axes.find_run(
                seed, {name: point[name] for name in varied_names if name in point}
            )
            for point in plan.axes.points
            for seed in seeds
        ]
    except ConfigError as error:
        raise ConfigError(f"init_from has no single match for each run: {error}") from error

    def get_initial_state(run: int) -> Arrays:
        if (arrays := source.checkpoint_cache.get("state", source_runs[run])) is None:
            raise ConfigError(
                "init_from has no training state for some of its runs; pass directory= to the "
                "prl.run call that produced it"
            )
        return arrays

    # A mismatch is reported before training starts, not when a later group is reached.
    for group in plan.groups:
        restore_pytree(group.state_template, get_initial_state(group.runs[0]), "state of init_from")
    return get_initial_state


def _is_same_origin(saved: Settings, current: Settings, directory: Path) -> bool:
    """Returns whether `init_from` is the saved source, although either directory may have moved."""
    saved_path, current_path = saved["init_from"], current["init_from"]
    if saved_path == current_path or None in (saved_path, current_path):
        return saved_path == current_path
    if saved["init_from_id"] and current["init_from_id"]:
        return saved["init_from_id"] == current["init_from_id"]
    has_moved = not os.path.exists(os.path.normpath(directory / saved_path))
    return has_moved and Path(saved_path).name == Path(current_path).name


def _list_changes(saved: Settings, current: Settings, ignore_code: bool = False) -> list[str]:
    """Returns a message for each difference between the settings, except in `env_steps`."""
    return list(diff_configs(_get_arguments(saved), _get_arguments(current), "", ignore_code))


def _get_arguments(settings: Settings) -> dict[str, JSON]:
    """Returns `settings` by the argument names of `run`, without `env_steps`."""
    configs = {name: settings[name] for name in ("agent", "env", "sweep", "init_from")}
    axes = {name: settings["axes"][name] for name in ("seeds", "grid")}
    return configs | settings["run_options"] | axes


def _list_required_checkpoints(table: MetricsTable) -> list[CheckpointKey]:
    """Returns the keys of the states left to train and of the policies left to score."""
    is_unfinished = table.status == UNFINISHED
    run_masks = {
        "state": is_unfinished & (table.iterations > 0),
        "policy": ~is_unfinished & table.awaits_score,
    }
    return [
        CheckpointKey(kind, run)
        for kind, run_mask in run_masks.items()
        for run in np.flatnonzero(run_mask).tolist()
    ]

"""Converts format 2 to format 3, which differs only in names."""

import itertools
from collections.abc import Collection, Mapping

import numpy as np

from purejaxrl.type_aliases import JSON

METRICS_FILE_PREFIX = "record"

_MANIFEST_KEYS = {"parts": "checkpoints", "record": "metrics_file"}
_SETTINGS_KEYS = {"rules": "run_options"}
_METRICS_KEYS = {
    "grid": "log_env_steps",
    "batch": "steps_per_iteration",
    "boundaries": "log_iterations",
    "names": "metric_names",
    "sums": "metric_accumulators",
    "sum_remainders": "accumulator_remainders",
    "awaits_rules": "awaits_evaluation",
}
# Each renamed pytree field, with its new name in each class that had it.
_FIELD_NAMES = {
    # Agent states and policies
    "since_sync": ("steps_since_target_update",),
    "warm_up": ("warmup_steps_remaining",),
    "bounds": ("support_bounds",),
    "recent": ("pending_steps",),
    "episodes": ("episode_counts",),
    "tables": ("self_play_state",),
    "plies": ("ply_counts",),
    "window": ("replay_buffer",),
    "spread": ("exploration_std", "temperature"),
    # Replay and history buffers
    "frames": ("observations",),
    "rows": ("data",),
    "head": ("write_index",),
    "cutoff": ("truncation_index",),
    "cutoff_owner": ("truncation_source_index",),
    "cutoff_head": ("truncation_write_index",),
    "links": ("next_index",),
    "upcoming": ("next_write_index",),
    "open_return": ("running_return",),
    "highest": ("max_priority",),
    "added": ("example_counts",),
    "side": ("player_sign",),
    "strays": ("is_random_move",),
    # Environment states
    "open_length": ("running_length",),
}


def migrate_manifest(manifest: JSON) -> JSON:
    """Returns a format 3 manifest. Each checkpoint keeps its format until a save replaces it."""
    settings = _rename_keys(manifest["settings"], _SETTINGS_KEYS)
    return migrate_manifest_keys(manifest) | {"format": 3, "settings": settings}


def migrate_manifest_keys(manifest: JSON) -> JSON:
    """Returns a manifest of any format with the top-level keys of format 3."""
    return _rename_keys(manifest, _MANIFEST_KEYS)


def migrate_metrics_keys(arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Returns the arrays of a metrics file of any format with the keys of format 3.

    The format of the manifest does not apply: a resume may rewrite `run.json` before it saves.
    """
    return _rename_keys(arrays, _METRICS_KEYS)


def match_paths(saved_paths: Collection[str], template_paths: Collection[str]) -> dict[str, str]:
    """Returns the path in format 3 for each of a checkpoint's `saved_paths`.

    A user's state may contain a library class at any path, and its fields and dict keys may have
    any name. So a name changes only where the same node of the template lacks it and has the new
    name, which the saved node must not have already. A path without a match is unchanged.
    """
    saved_nodes, template_nodes = _collect_nodes(saved_paths), _collect_nodes(template_paths)

    def match_path(path: str) -> str:
        saved_parent = parent = ""
        for name in path.split("/"):
            new_names = _FIELD_NAMES.get(name, ())
            candidates = name, *(x for x in new_names if f"{saved_parent}{x}/" not in saved_nodes)
            match = next((x for x in candidates if f"{parent}{x}/" in template_nodes), name)
            saved_parent, parent = f"{saved_parent}{name}/", f"{parent}{match}/"
        new_path = parent.removesuffix("/")
        return new_path if new_path in template_paths else path

    return {path: match_path(path) for path in saved_paths}


def _collect_nodes(paths: Collection[str]) -> set[str]:
    """Returns the path of every leaf and every ancestor of a leaf, each with a trailing slash."""
    return {
        node
        for path in paths
        for node in itertools.accumulate(f"{name}/" for name in path.split("/"))
    }


def _rename_keys[Value](
    mapping: Mapping[str, Value], new_keys: Mapping[str, str]
) -> dict[str, Value]:
    return {new_keys.get(key, key): value for key, value in mapping.items()}

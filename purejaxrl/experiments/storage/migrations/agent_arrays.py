"""Converts the arrays of an agent's state or policy from format 1 to format 2."""

from collections.abc import Iterable

import jax
import numpy as np


def migrate_agent_arrays(
    arrays: dict[str, np.ndarray], template: dict[str, jax.ShapeDtypeStruct]
) -> dict[str, np.ndarray]:
    """Returns one run's `arrays` in the layout of `template`. Both are keyed by pytree path."""
    arrays = dict(arrays)
    for prefix in find_prefixes(arrays, "bounds"):
        statistics = f"{prefix}reward_statistics"
        if f"{statistics}/extremes" in template and f"{statistics}/extremes" not in arrays:
            # A C51 run that was saved during its warm-up keeps at least its saved support.
            arrays[f"{statistics}/extremes"] = arrays[f"{prefix}bounds"]
            arrays[f"{statistics}/sums"] = np.zeros(2, np.float32)
            arrays[f"{statistics}/count"] = np.zeros((), np.float32)
    for prefix in find_prefixes(arrays, "cutoff_owner"):
        buffer = {
            path.removeprefix(prefix): array
            for path, array in arrays.items()
            if path.startswith(prefix)
        }
        if "cutoff_head" in buffer and (leaf := template.get(f"{prefix}cutoff_owner")) is not None:
            resized = _resize_truncation_storage(buffer, leaf.shape[0])
            arrays |= {prefix + path: array for path, array in resized.items()}
    return arrays


def find_prefixes(paths: Iterable[str], suffix: str) -> list[str]:
    """Returns the path of each node with the descendant `suffix`, as "" or ending in a slash.

    A user's state or policy may contain one of the library's at any path.
    """
    return [path.removesuffix(suffix) for path in paths if f"/{path}".endswith(f"/{suffix}")]


def _resize_truncation_storage(
    buffer: dict[str, np.ndarray], new_count: int
) -> dict[str, np.ndarray]:
    """Returns the changed arrays of a circular replay buffer, with `new_count` final observations.

    Format 1 could overwrite the final observation of a truncated step that it still stored. The
    buffer's size is reduced to exclude any such step, and all older steps.
    """
    truncation_indices, source_indices = buffer["cutoff"], buffer["cutoff_owner"]
    capacity, old_count = len(truncation_indices), len(source_indices)
    # The latest final observations, oldest first. One entry of the new storage stays unused.
    kept_indices = np.roll(np.arange(old_count), -buffer["cutoff_head"])[1 - new_count :]
    index_map = np.full(old_count, -1)
    index_map[kept_indices] = np.arange(len(kept_indices))

    def resize_rows(rows: np.ndarray) -> np.ndarray:
        padding = np.zeros((new_count - len(kept_indices), *rows.shape[1:]), rows.dtype)
        return np.concatenate([rows[:-old_count], rows[-old_count:][kept_indices], padding])

    step_indices, is_truncated = np.arange(capacity), truncation_indices >= 0
    new_indices = np.where(is_truncated, index_map[truncation_indices], -1)
    is_overwritten = source_indices[truncation_indices] != step_indices
    is_lost = is_truncated & (is_overwritten | (new_indices < 0))
    ages = (buffer["head"] - 1 - step_indices) % capacity
    return {path: resize_rows(buffer[path]) for path in buffer if path.startswith("frames/")} | {
        "cutoff": new_indices.astype(np.int32),
        "cutoff_owner": resize_rows(source_indices),
        "cutoff_head": np.asarray(len(kept_indices), np.int32),
        "size": np.asarray(ages[is_lost].min(initial=buffer["size"]), np.int32),
    }

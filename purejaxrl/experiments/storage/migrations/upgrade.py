"""Converts a manifest or a checkpoint of any earlier format to the current format."""

from collections.abc import Callable, Mapping
from pathlib import Path

import jax
import numpy as np

from purejaxrl.experiments.storage.migrations import format_1, format_2
from purejaxrl.experiments.storage.migrations.env_arrays import BOUND_PATHS
from purejaxrl.type_aliases import JSON


class LegacyArrays(dict[str, np.ndarray]):
    """A checkpoint in an earlier format, by pytree path. Converting it requires a template."""

    def __init__(self, arrays: Mapping[str, np.ndarray], saved_format: int) -> None:
        super().__init__(arrays)
        self.saved_format = saved_format

    def upgrade(self, template: dict[str, jax.ShapeDtypeStruct]) -> dict[str, np.ndarray]:
        """Returns the arrays in the layout of `template`, which holds PRNG keys as raw data."""
        arrays = dict(self)
        if self.saved_format == 1:
            # This step uses the paths of formats 1 and 2, in the template too.
            old_paths = {new: old for old, new in format_2.match_paths(arrays, template).items()}
            old_template = {old_paths.get(path, path): leaf for path, leaf in template.items()}
            arrays = format_1.migrate_arrays(arrays, old_template)
        new_paths = format_2.match_paths(arrays, template)
        return {new_paths[path]: array for path, array in arrays.items()}


def upgrade_manifest(manifest: JSON, directory: Path) -> JSON:
    """Returns the parsed `run.json` of `directory` in the current format."""
    if manifest["format"] == 1:
        manifest = format_1.migrate_manifest(manifest, directory)
    if manifest["format"] == 2:
        manifest = format_2.migrate_manifest(manifest)
    return manifest


def wrap_legacy_arrays(
    arrays: dict[str, np.ndarray],
    saved_format: int,
    kind: str,
    read_checkpoint: Callable[[str], dict[str, np.ndarray] | None],
) -> LegacyArrays:
    """Returns a checkpoint of an earlier format, with everything that its conversion needs.

    Args:
        arrays: The checkpoint as it was saved.
        saved_format: The format of the file that holds it.
        kind: The kind of the checkpoint.
        read_checkpoint: Returns the same run's checkpoint of another kind, or None.
    """
    if saved_format == 1 and kind == "state":
        policy = read_checkpoint("policy") or {}
        arrays = arrays | {path: policy[path] for path in BOUND_PATHS if path in policy}
    return LegacyArrays(arrays, saved_format)

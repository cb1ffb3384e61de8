"""Reads a run directory. docs/run-directory.md specifies its format."""

import contextlib
import functools
import os
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from purejaxrl.errors import ConfigError, summarize_error
from purejaxrl.experiments.storage import checkpoint_io
from purejaxrl.experiments.storage.checkpoint_cache import Arrays, CheckpointKey
from purejaxrl.experiments.storage.manifest import (
    FORMAT,
    MANIFEST_NAME,
    Manifest,
    NewerFormatError,
    list_data_names,
    make_empty_manifest,
    parse_manifest,
    read_manifest_content,
)
from purejaxrl.experiments.storage.metrics_table import MetricsTable
from purejaxrl.experiments.storage.migrations import format_1, format_2
from purejaxrl.experiments.storage.migrations.upgrade import wrap_legacy_arrays
from purejaxrl.experiments.sweeps import SweepAxes
from purejaxrl.paths import StrPath, to_local_path

METRICS_FILE_PREFIX = "metrics"


class StorageError(ConfigError):
    """Raised when a run directory cannot be read or written. Earlier saves remain intact."""


class _CheckpointLocation(NamedTuple):
    file_name: str
    row: int


class _CompleteSave(NamedTuple):
    """A save whose files all exist."""

    iteration_count: int  # summed over the runs
    manifest: Manifest


class RunDirectory:
    """The manifest of a run directory, and the metrics and checkpoints that it refers to.

    Attributes:
        path: The absolute path of the directory.
        manifest: The manifest in the current format, which is empty until `read` is called.
        manifest_content: The bytes of `run.json` at the last `read`, or None if there were none.
    """

    def __init__(self, path: StrPath) -> None:
        self.path = to_local_path("directory", path).absolute()
        self.manifest = make_empty_manifest()
        self.manifest_content: bytes | None = None
        self._locations: dict[CheckpointKey, _CheckpointLocation] = {}
        # A writer repeats `read` once it holds the lock, and usually finds the same content.
        self._parse_manifest_cached = functools.lru_cache(maxsize=1)(parse_manifest)
        self._read_file_cached = functools.lru_cache(maxsize=2)(self._read_checkpoint_file)

    @property
    def has_results(self) -> bool:
        """Whether the manifest refers to saved metrics."""
        return self.manifest["metrics_file"] is not None

    def read(self) -> None:
        """Reads the manifest, or raises `StorageError`.

        After a partial restore from a backup, `run.json` may be missing, be corrupt, or refer to
        deleted files. Then the copy inside a metrics file is used, if all of its checkpoints exist.
        """
        try:
            with self._translate_read_errors(MANIFEST_NAME):
                self.manifest_content = read_manifest_content(self.path)
                if self.manifest_content is None:
                    raise StorageError(
                        f"{self.path} is not a run directory: it has no {MANIFEST_NAME}"
                    )
                manifest = self._parse_manifest_cached(self.manifest_content, self.path)
        except StorageError as error:
            if isinstance(error.__cause__, NewerFormatError):
                raise
            if not (saves := self._list_complete_saves()):
                raise
            manifest = saves[-1].manifest
        if manifest["metrics_file"] is None or not self._has_all_files(manifest):
            manifest = self._find_later_save(manifest) or manifest
        self.set_manifest(manifest)

    def set_manifest(self, manifest: Manifest) -> None:
        """Makes later reads use the files that `manifest` refers to."""
        self.manifest = manifest
        self._locations = {
            CheckpointKey(info["kind"], run): _CheckpointLocation(file_name, row)
            for file_name, info in manifest["checkpoints"].items()
            for row, run in enumerate(info["runs"])
            if run is not None
        }

    def read_metrics_table(self) -> MetricsTable:
        """Returns the saved metrics, which load without the user's code."""
        relative_path = f"data/{self.manifest['metrics_file']}"
        with self._translate_read_errors(relative_path):
            arrays = checkpoint_io.read_arrays(self.path / relative_path)
            table = MetricsTable.from_arrays(format_2.migrate_metrics_keys(arrays))
            actual, expected = (
                len(table.steps_per_iteration),
                SweepAxes(**self.manifest["settings"]["axes"]).run_count,
            )
            if actual != expected:
                raise ValueError(f"it has {actual} runs, but {MANIFEST_NAME} has {expected}")
        return table

    def list_checkpoint_keys(self) -> list[CheckpointKey]:
        """Returns the keys of all saved checkpoints."""
        return list(self._locations)

    def read_checkpoint(self, key: CheckpointKey) -> Arrays | None:
        """Returns a saved checkpoint, or None if the manifest has none with this key."""
        if key not in self._locations:
            return None
        file_name, row = self._locations[key]
        with self._translate_read_errors(f"data/{file_name}"):
            stacked = self._read_file_cached(file_name)
            arrays = {path: np.array(array[row]) for path, array in stacked.items()}
        saved_format = self.manifest["checkpoints"][file_name]["format"]
        if saved_format == FORMAT:
            return arrays
        return wrap_legacy_arrays(
            arrays,
            saved_format,
            key.kind,
            lambda kind: self.read_checkpoint(CheckpointKey(kind, key.run)),
        )

    def require_files(self, keys: list[CheckpointKey]) -> None:
        """Raises `StorageError` unless the files that hold these checkpoints exist."""
        names = {
            self._locations[key].file_name if key in self._locations else f"{key.kind}-*"
            for key in keys
        }
        if missing := sorted(name for name in names if not (self.path / "data" / name).exists()):
            advice = "restore from a backup"
            if self._list_complete_saves():
                advice += f", or delete data/{self.manifest['metrics_file']} to use an older save"
            raise StorageError(
                f"cannot resume {self.path}: data/ lacks {', '.join(missing)}; {advice}"
            )

    def clear_cache(self) -> None:
        """Frees the memory of the checkpoint files that were read last."""
        self._read_file_cached.cache_clear()

    def _read_checkpoint_file(self, file_name: str) -> Arrays:
        info, file_path = self.manifest["checkpoints"][file_name], self.path / "data" / file_name
        if info["format"] == 1:
            return format_1.read_checkpoint(file_path, info)
        arrays = checkpoint_io.read_arrays(file_path)
        for path, array in arrays.items():
            if array.dtype.kind == "V":  # a .npy header cannot represent bfloat16
                arrays[path] = array.view(info["arrays"][path].partition("[")[0])
        return arrays

    def _has_all_files(self, manifest: Manifest) -> bool:
        return all((self.path / "data" / name).exists() for name in list_data_names(manifest))

    def _find_later_save(self, manifest: Manifest) -> Manifest | None:
        """Returns the same run's latest complete save, unless `manifest` has more iterations."""
        iteration_count = 0
        if manifest["metrics_file"] is not None:
            with contextlib.suppress(StorageError), self._translate_read_errors(MANIFEST_NAME):
                arrays = checkpoint_io.read_arrays(self.path / "data" / manifest["metrics_file"])
                iteration_count = int(arrays["iterations"].sum())
        for save in reversed(self._list_complete_saves()):
            is_same_run = manifest["id"] in (None, save.manifest["id"])
            if is_same_run and save.iteration_count >= iteration_count:
                return save.manifest
        return None

    def _list_complete_saves(self) -> list[_CompleteSave]:
        """Returns the complete saves that the metrics files describe, by iteration count."""
        saves = []
        for prefix in (format_2.METRICS_FILE_PREFIX, METRICS_FILE_PREFIX):
            for path in self.path.glob(f"data/{prefix}-*.npz"):
                with contextlib.suppress(StorageError), self._translate_read_errors(path.name):
                    arrays = checkpoint_io.read_arrays(path)
                    manifest = parse_manifest(arrays["manifest"].item(), self.path)
                    if self._has_all_files(manifest):
                        saves.append(_CompleteSave(int(arrays["iterations"].sum()), manifest))
        return sorted(saves, key=lambda save: save.iteration_count)

    @contextlib.contextmanager
    def _translate_read_errors(self, relative_path: str) -> Iterator[None]:
        """Converts any exception to a `StorageError` that names the file."""
        try:
            yield
        except StorageError:
            raise
        except NewerFormatError as error:
            raise StorageError(
                f"{self.path} has format {error}, and this purejaxrl reads up to format {FORMAT}; "
                "upgrade purejaxrl"
            ) from error
        except Exception as error:  # a parser may raise any exception for a corrupt file
            path = self.path / relative_path
            is_present = os.path.exists(path)
            cause = "is corrupt" if is_present else "is missing; a later save may have replaced it"
            raise StorageError(f"{path} {cause} ({summarize_error(error)[:200]})") from error

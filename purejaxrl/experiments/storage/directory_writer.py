"""Writes a run directory.

Files under `data/` are immutable. A save writes new ones, replaces `run.json` atomically, and only
then deletes the files that only the previous `run.json` referred to. In a distributed job, each
process writes the states of its runs, and the primary process writes everything else.
"""

import contextlib
import os
import shutil
import uuid
from collections.abc import Callable, Hashable, Iterator
from importlib import metadata
from pathlib import Path

import numpy as np

from purejaxrl.errors import summarize_error
from purejaxrl.experiments.execution.distributed import ProcessGroup
from purejaxrl.experiments.storage import checkpoint_io
from purejaxrl.experiments.storage.checkpoint_cache import (
    CheckpointCache,
    CheckpointKey,
    format_dtype_shape,
)
from purejaxrl.experiments.storage.directory_lock import LOCK_NAME, DirectoryLock
from purejaxrl.experiments.storage.manifest import (
    FORMAT,
    MANIFEST_NAME,
    CheckpointFileInfo,
    Manifest,
    SaveIdentity,
    Settings,
    encode_manifest,
    get_save_identity,
    list_data_names,
    parse_save_identity,
    read_manifest_content,
)
from purejaxrl.experiments.storage.metrics_table import UNFINISHED, MetricsTable
from purejaxrl.experiments.storage.run_directory import (
    METRICS_FILE_PREFIX,
    RunDirectory,
    StorageError,
)

type CheckpointFiles = dict[str, CheckpointFileInfo]  # by file name

_RECORDED_PACKAGES = ("purejaxrl", "jax", "jaxlib", "flax", "optax", "gymnax")
_STAGING_NAME = ".purejaxrl-staging"  # holds the files of a save until all are complete
# A directory with no other entries counts as empty.
_IGNORED_NAMES = {LOCK_NAME, _STAGING_NAME, f".{MANIFEST_NAME}", ".DS_Store"}


class DirectoryWriter:
    """The only writer of a run directory or an empty directory, between `open` and `close`.

    Every process of `processes` must call the same methods in the same order.
    """

    def __init__(self, directory: RunDirectory, processes: ProcessGroup) -> None:
        self.directory, self._processes = directory, processes
        self._lock = DirectoryLock(directory.path)
        # The identity of `run.json` when this job last read or wrote it.
        self._save_identity: SaveIdentity | bytes | None = None

    @property
    def path(self) -> Path:
        """The current path of the directory."""
        return self.directory.path

    def open(self) -> None:
        """Acquires the lock, and then reads the manifest if there is one."""
        self._run_on_primary(self._acquire_lock)
        with self._processes.propagate_errors(), self._translate_write_errors():
            if (self.path / MANIFEST_NAME).is_file() or (self.path / "data").exists():
                self.directory.read()
                self._save_identity = parse_save_identity(self.directory.manifest_content)
        local_view = [(self.path / LOCK_NAME).exists(), self.directory.manifest["metrics_file"]]
        views = self._processes.all_gather_json(local_view)
        if any(view != views[0] for view in views):
            raise StorageError(f"{self.path} must be on a file system that all hosts share")

    def close(self) -> None:
        """Releases the lock."""
        self._lock.release()
        self.directory.clear_cache()

    def set_metadata(self, settings: Settings, logger_state: dict[str, str]) -> None:
        """Sets the `settings` and `logger_state` that later saves write.

        It writes `run.json` immediately if the directory is new, if the manifest was recovered
        from a metrics file, or if `logger_state` has changed.
        """
        saved = self.directory.manifest
        local_id = saved["id"] or uuid.uuid4().hex
        run_id, logger_state = self._processes.all_gather_json([local_id, dict(logger_state)])[0]
        updated: Manifest = saved | {"id": run_id, "logger_state": logger_state}
        self._next_manifest: Manifest = updated | {
            "format": FORMAT,
            "versions": {name: metadata.version(name) for name in _RECORDED_PACKAGES},
            "settings": settings,
            "sweep_names": list(settings["axes"]["labels"]),
        }
        is_new = not self.directory.has_results and saved != self._next_manifest
        was_recovered = self._save_identity != get_save_identity(saved)
        if is_new or was_recovered or logger_state != saved["logger_state"]:
            with self._open_staging_directory():
                # Saved results keep the settings that produced them until the next save.
                self._commit(updated if self.directory.has_results else self._next_manifest, [])

    def save(self, table: MetricsTable, cache: CheckpointCache) -> None:
        """Writes `table` and the unsaved checkpoints of `cache`, and deletes what they replace."""
        self.directory.clear_cache()
        old_manifest = self.directory.manifest
        with self._open_staging_directory():
            local_files = {}
            with self._processes.propagate_errors(), self._translate_write_errors():
                for keys in _group_unsaved_keys(cache, table):
                    file_name = _make_file_name(keys[0].kind)
                    local_files[file_name] = self._stage_checkpoints(file_name, keys, cache)
            gathered = self._processes.all_gather_json(
                [_make_file_name(METRICS_FILE_PREFIX), local_files]
            )
            metrics_file, _ = gathered[0]
            new_files = {name: info for _, files in gathered for name, info in files.items()}
            kept_files = _drop_replaced_checkpoints(old_manifest["checkpoints"], new_files)
            manifest: Manifest = self._next_manifest | {
                "metrics_file": metrics_file,
                "checkpoints": kept_files | new_files,
            }
            arrays = table.to_arrays() | {"manifest": np.array(encode_manifest(manifest))}
            metrics_path = self.path / _STAGING_NAME / metrics_file
            self._run_on_primary(lambda: checkpoint_io.write_arrays(metrics_path, arrays))
            self._commit(manifest, [*new_files, metrics_file])
        cache.unsaved_keys.clear()
        replaced_names = list_data_names(old_manifest) - list_data_names(manifest)
        self._run_on_primary(lambda: self._delete_data(replaced_names))

    def write_file(self, name: str, text: str) -> None:
        """Atomically replaces the file `name` at the top level of the directory."""
        content = text.encode(errors="backslashreplace")
        with self._open_staging_directory():
            self._run_on_primary(lambda: self._publish_file(name, content, []))

    def _acquire_lock(self) -> None:
        """Creates the directory if necessary, locks it, and deletes an interrupted save's files."""
        if not self.path.is_dir():
            self.path.mkdir(parents=True, exist_ok=True)
            with contextlib.suppress(PermissionError):  # the parent need not be readable
                checkpoint_io.sync_directory(self.path.parent)
        is_known_run = "settings" in self.directory.manifest
        if not is_known_run and {entry.name for entry in self.path.iterdir()} - _IGNORED_NAMES:
            self.directory.read()  # raises before the lock file is added to an unrelated directory
        self._lock.acquire()
        shutil.rmtree(self.path / _STAGING_NAME, ignore_errors=True)

    def _locate_directory(self) -> Path:
        """Returns the path of this job's directory, or raises if another job has saved to it."""
        locked_path = self._lock.find_directory()
        if locked_path and _read_save_identity(locked_path) in (None, self._save_identity):
            return locked_path
        if _read_save_identity(self.path) == self._save_identity:  # a copy has replaced it
            return self.path
        raise StorageError(
            f"cannot save to {self.path}: it was deleted, overwritten or moved to another file "
            "system during this job; resume from the directory that has the last save"
        )

    @contextlib.contextmanager
    def _open_staging_directory(self) -> Iterator[None]:
        """Follows any rename of the directory, and provides an empty `_STAGING_NAME` in it."""
        new_path = None
        with self._processes.propagate_errors(), self._translate_write_errors():
            if self._processes.is_primary:
                path = self._locate_directory()
                (path / _STAGING_NAME).mkdir(exist_ok=True)
                new_path = None if path == self.path else str(path)
        self.directory.path = Path(self._processes.all_gather_json(new_path)[0] or self.path)
        try:
            yield
        finally:
            if self._processes.is_primary:  # unsynchronized, since the others may have exited
                shutil.rmtree(self.path / _STAGING_NAME, ignore_errors=True)

    def _stage_checkpoints(
        self, file_name: str, keys: list[CheckpointKey], cache: CheckpointCache
    ) -> CheckpointFileInfo:
        """Stacks the checkpoints with these keys in one staged file, and returns its entry."""
        checkpoints = [cache.items[key] for key in keys]
        arrays = {path: np.stack([row[path] for row in checkpoints]) for path in checkpoints[0]}
        checkpoint_io.write_arrays(self.path / _STAGING_NAME / file_name, arrays)
        return CheckpointFileInfo(
            format=FORMAT,
            kind=keys[0].kind,
            runs=[key.run for key in keys],
            arrays={path: format_dtype_shape(array) for path, array in arrays.items()},
        )

    def _commit(self, manifest: Manifest, staged_names: list[str]) -> None:
        """Publishes the staged files and `manifest`, which completes a save."""
        self._run_on_primary(
            lambda: self._publish_file(MANIFEST_NAME, encode_manifest(manifest), staged_names)
        )
        self._save_identity = get_save_identity(manifest)
        self.directory.set_manifest(manifest)

    def _publish_file(self, name: str, content: bytes, staged_names: list[str]) -> None:
        """Moves `staged_names` into `data/`, syncs them, and then replaces the file `name`."""
        staging_directory, data_directory = self.path / _STAGING_NAME, self.path / "data"
        checkpoint_io.write_file(staging_directory / name, lambda file: file.write(content))
        if staged_names:
            data_directory.mkdir(exist_ok=True)
            for staged_name in staged_names:
                os.replace(staging_directory / staged_name, data_directory / staged_name)
            checkpoint_io.sync_directory(data_directory)
            checkpoint_io.sync_directory(self.path)
        os.replace(staging_directory / name, self.path / name)
        checkpoint_io.sync_directory(self.path)

    def _delete_data(self, names: set[str]) -> None:
        for path in (self.path / "data" / name for name in sorted(names)):
            if path.is_dir() and not path.is_symlink():  # a checkpoint in format 1
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)

    def _run_on_primary(self, write: Callable[[], None]) -> None:
        """Calls `write` on the primary process, while the other processes wait."""
        with self._processes.propagate_errors(), self._translate_write_errors():
            if self._processes.is_primary:
                write()

    @contextlib.contextmanager
    def _translate_write_errors(self) -> Iterator[None]:
        """Converts an `OSError` to a `StorageError` that names the directory."""
        try:
            yield
        except OSError as error:
            cause = os.strerror(error.errno) if error.errno else summarize_error(error)
            raise StorageError(
                f"cannot save to {self.path}: {cause}; the previous save is intact"
            ) from error


def _read_save_identity(directory: Path) -> SaveIdentity | bytes | None:
    return parse_save_identity(read_manifest_content(directory))


def _drop_replaced_checkpoints(
    files: CheckpointFiles, new_files: CheckpointFiles
) -> CheckpointFiles:
    """Returns `files` without the rows that `new_files` replace, and without emptied files."""
    replaced = {(info["kind"], run) for info in new_files.values() for run in info["runs"]}
    kept_files: CheckpointFiles = {}
    for name, info in files.items():
        runs = [None if (info["kind"], run) in replaced else run for run in info["runs"]]
        if any(run is not None for run in runs):
            kept_files[name] = info | {"runs": runs}
    return kept_files


def _group_unsaved_keys(cache: CheckpointCache, table: MetricsTable) -> list[list[CheckpointKey]]:
    """Returns the keys of the unsaved checkpoints, in groups that can be stacked in one file."""
    groups: dict[Hashable, list[CheckpointKey]] = {}
    for key in sorted(cache.unsaved_keys):
        layout = tuple((path, array.shape, array.dtype) for path, array in cache.items[key].items())
        # The final state of an ended run is never replaced, so a file that it shared with
        # unfinished runs would keep their outdated states on the disk.
        has_ended = table.status[key.run] != UNFINISHED
        groups.setdefault((key.kind, layout, has_ended), []).append(key)
    return list(groups.values())


def _make_file_name(prefix: str) -> str:
    return f"{prefix}-{uuid.uuid4().hex[:12]}.npz"

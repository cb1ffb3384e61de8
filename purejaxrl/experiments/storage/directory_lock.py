"""The lock that limits a run directory to one writer, and locates the directory after a rename."""

import contextlib
import os
from pathlib import Path

import filelock
import psutil

from purejaxrl.experiments.storage.run_directory import StorageError

LOCK_NAME = ".lock"


class DirectoryLock:
    """An exclusive lock on the file `LOCK_NAME` in a directory."""

    def __init__(self, directory: Path) -> None:
        self._path = directory / LOCK_NAME
        self._stack = contextlib.ExitStack()

    def acquire(self) -> None:
        """Acquires the lock, or raises `StorageError` if another process holds it."""
        try:
            self._stack.enter_context(filelock.FileLock(self._path, blocking=False))
        except filelock.Timeout:
            raise StorageError(
                f"another process is writing to {self._path.parent}; if none is, delete "
                f"{self._path}, which a killed job leaves on a file system without flock"
            ) from None
        self._file = self._stack.enter_context(self._path.open("rb"))

    def release(self) -> None:
        """Releases the lock, if it is held."""
        self._stack.close()

    def find_directory(self) -> Path | None:
        """Returns the directory that contains the locked file, or None if that was deleted."""
        if not self._is_locked_file(self._path):
            open_paths = (Path(file.path) for file in psutil.Process().open_files())
            if (path := next(filter(self._is_locked_file, open_paths), None)) is None:
                return None
            self._path = path
        return self._path.parent

    def _is_locked_file(self, path: Path) -> bool:
        if path.name != LOCK_NAME or not os.path.exists(path):
            return False
        return os.path.samestat(path.stat(), os.fstat(self._file.fileno()))

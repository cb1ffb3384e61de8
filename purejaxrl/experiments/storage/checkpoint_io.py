"""File writes that survive a crash or a power loss, and `.npz` archives of named arrays."""

import errno
import os
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import IO

import numpy as np


def write_file(path: Path, write: Callable[[IO[bytes]], object]) -> None:
    """Calls `write` with the file opened at `path`, and flushes the contents to the disk."""
    with open(path, "wb") as file:
        write(file)
        file.flush()
        os.fsync(file.fileno())


def sync_directory(path: Path) -> None:
    """Flushes the entries of the directory `path` to the disk, if the file system supports it."""
    if os.name != "posix":
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
    finally:
        os.close(descriptor)


def write_arrays(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    """Writes an `.npz` file with Zstandard, which is ten times faster than NumPy's compression."""

    def write_archive(file: IO[bytes]) -> None:
        with zipfile.ZipFile(file, "w", zipfile.ZIP_ZSTANDARD, compresslevel=1) as archive:
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array, allow_pickle=False)

    write_file(path, write_archive)


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    """Reads an `.npz` file. A CRC-32 mismatch or a pickled object raises an exception."""
    with open(path, "rb") as file:
        return dict(np.load(file, allow_pickle=False))

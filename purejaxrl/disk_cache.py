"""A directory of cache entries that returns only what this user wrote on this kind of CPU.

An entry holds machine code, so each is authenticated with a secret that is kept outside the
directory. An entry that is damaged, renamed or written by anyone else counts as missing.
"""

import contextlib
import functools
import hmac
import os
import platform
import re
import secrets
import tempfile
from pathlib import Path

MAX_CACHE_BYTES = 2**30
_DIGEST, _DIGEST_SIZE = "sha256", 32


class DiskCache:
    """Byte strings by key. A failure to read or write an entry is a cache miss, not an error.

    Args:
        directory: The directory of the entries, which is created on the first write.
        secret: The key that authenticates them.
    """

    def __init__(self, directory: Path, secret: bytes) -> None:
        self._directory = directory
        self._secret = secret
        self._has_new_entries = False

    def get(self, key: str) -> bytes | None:
        """Returns the value that `put` stored for `key`, or None."""
        path = self._get_path(key)
        try:
            content = path.read_bytes()
        except OSError:
            return None
        signature, value = content[:_DIGEST_SIZE], content[_DIGEST_SIZE:]
        if not hmac.compare_digest(signature, self._sign(path, value)):
            return None
        with contextlib.suppress(OSError):
            os.utime(path)  # for `evict_old_entries`
        return value

    def put(self, key: str, value: bytes) -> None:
        """Stores `value` for `key`, in place of any earlier entry."""
        path, self._has_new_entries = self._get_path(key), True
        with contextlib.suppress(OSError):
            _write_private_file(path, self._sign(path, value) + value)

    def evict_old_entries(self) -> None:
        """Deletes the least recently used files until they total `MAX_CACHE_BYTES` or less."""
        if not self._has_new_entries:
            return
        with contextlib.suppress(OSError):  # another process may be evicting too
            files = {path: path.stat() for path in self._directory.iterdir() if path.is_file()}
            total_bytes = 0
            for path in sorted(files, key=lambda path: files[path].st_mtime_ns, reverse=True):
                total_bytes += files[path].st_size
                if total_bytes > MAX_CACHE_BYTES:
                    path.unlink()

    def _get_path(self, key: str) -> Path:
        name = hmac.digest(self._secret, f"{_describe_cpu()}\n{key}".encode(), _DIGEST).hex()
        return self._directory / name

    def _sign(self, path: Path, value: bytes) -> bytes:
        return hmac.digest(self._secret, b"\0" + path.name.encode() + value, _DIGEST)


def open_disk_cache(parent_directory: str | None) -> DiskCache | None:
    """Returns the cache under `parent_directory`, by default the user's cache directory.

    It returns None if the user's secret can be neither read nor created.
    """
    try:
        parent = Path(parent_directory or _get_user_directory("XDG_CACHE_HOME", ".cache"))
        return DiskCache(parent / "purejaxrl", _load_secret())
    except (OSError, RuntimeError):  # `Path.home` raises the second if there is no home directory
        return None


def _load_secret() -> bytes:
    path = _get_user_directory("XDG_STATE_HOME", ".local/state") / "purejaxrl" / "cache-secret"
    with contextlib.suppress(FileNotFoundError):
        status = path.stat()
        is_private = os.name == "nt" or (
            status.st_uid == os.getuid() and not status.st_mode & 0o077
        )
        if is_private and status.st_size == _DIGEST_SIZE:
            return path.read_bytes()
    _write_private_file(path, secret := secrets.token_bytes(_DIGEST_SIZE))
    return secret


def _get_user_directory(variable: str, default: str) -> Path:
    return Path(os.environ.get(variable) or Path.home() / default)


def _write_private_file(path: Path, content: bytes) -> None:
    """Replaces `path` atomically with a file that only its owner can read."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=path.parent, delete_on_close=False) as file:
        file.write(content)
        file.close()
        os.replace(file.name, path)


@functools.cache
def _describe_cpu() -> str:
    """Returns the architecture and the instruction sets, which compiled code depends on."""
    path = Path("/proc/cpuinfo")
    features = path.exists() and re.search(r"(?m)^(flags|Features)\s*:.*", path.read_text())
    return f"{platform.machine()} {features[0] if features else platform.processor()}"

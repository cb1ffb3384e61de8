"""A cache above tracing, keyed by a config and by the code that is installed.

The key cannot see code that was patched in memory. So only the `purejaxrl` program enables this
cache: its process runs nothing but installed modules, on agents and environments that it built.
"""

import contextlib
import contextvars
import hashlib
import json
import os
import re
import sys
import sysconfig
from collections.abc import Callable, Iterator
from pathlib import Path

import jax

import purejaxrl
from purejaxrl._jax.compilation import get_target_device
from purejaxrl._jax.persistent_cache import get_active_cache
from purejaxrl.disk_cache import DiskCache
from purejaxrl.experiments.storage.config_serialization import serialize_config
from purejaxrl.type_aliases import JSON, PyTree

_VARIABLE_PREFIXES = ("JAX", "XLA", "PJRT", "FLAX", "TRITON", "MUJOCO")

# Holds the digest of the installed code, once it is computed. It is None if the cache is off.
_code_digests = contextvars.ContextVar[list[str] | None]("code_digests", default=None)


class CacheEntry:
    """The entry for a value that depends only on `config`, on `details` and on the code."""

    def __init__(self, config: PyTree, *details: object) -> None:
        self._cache: DiskCache | None = None
        code_digests = _code_digests.get()
        if code_digests is None or get_target_device().platform != "cpu" or jax.process_count() > 1:
            return
        if not code_digests:
            code_digests.append(_compute_code_digest())
        # A serialised config omits the fields that a run directory does not record.
        structure = jax.tree.structure(config)
        parts = code_digests, jax.config.values, serialize_config(config), structure, details
        self._cache, self._key = get_active_cache(), re.sub(r" at 0x[0-9a-f]+", "", repr(parts))

    @property
    def is_enabled(self) -> bool:
        """Whether `write` stores anything."""
        return self._cache is not None

    def read(self) -> bytes | None:
        """Returns the stored value, or None."""
        return self._cache.get(self._key) if self._cache else None

    def write(self, value: bytes) -> None:
        """Stores `value`."""
        if self._cache:
            self._cache.put(self._key, value)


def compute_cached(name: str, config: PyTree, compute: Callable[[], JSON]) -> JSON:
    """Returns `compute()`, a JSON value that depends only on `name` and `config`."""
    entry = CacheEntry(config, name)
    if (stored := entry.read()) is not None:
        return json.loads(stored)
    value = compute()
    entry.write(json.dumps(value).encode())
    return value


@contextlib.contextmanager
def enable_trace_cache() -> Iterator[None]:
    """Enables the cache within the block, which must be inside `use_persistent_cache`."""
    token = _code_digests.set([])
    try:
        yield
    finally:
        _code_digests.reset(token)


def _compute_code_digest() -> str:
    """Returns a digest of the size and timestamps of each source file.

    A tool can restore the modification time after an edit, but not the status change time.
    Installing any package changes its parent directory, which covers modules not yet imported.
    """
    paths = {vars(module).get("__file__") for module in list(sys.modules.values()) if module}
    paths |= set(map(str, Path(purejaxrl.__file__).parent.rglob("*.py")))
    paths |= {sysconfig.get_path("purelib"), sysconfig.get_path("platlib")}
    statuses = {path: os.stat(path) for path in paths if path and os.path.exists(path)}
    files = sorted(
        (path, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        for path, status in statuses.items()
    )
    variables = sorted(
        item for item in os.environ.items() if item[0].startswith(_VARIABLE_PREFIXES)
    )
    return hashlib.sha256(repr((sys.version, files, variables)).encode()).hexdigest()

"""Validation of the paths that users pass."""

import os
import re
from pathlib import Path

from purejaxrl.errors import ConfigError

StrPath = str | os.PathLike[str]

# It matches one slash, since `Path("gs://bucket")` drops the second. A scheme must have two or more
# letters, so that a Windows drive does not match.
_URL_PATTERN = re.compile(r"\s*[a-z][a-z0-9+.-]+:/", re.IGNORECASE)


def to_local_path(name: str, value: object) -> Path:
    """Returns the argument `name` as a path with `~` expanded. A URL raises `ConfigError`."""
    path_text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(path_text, str) or not path_text or "\0" in path_text:
        raise ConfigError(f"{name} must be a path, got {value!r}")
    if _URL_PATTERN.match(path_text):
        raise ConfigError(
            f"{name} must be a local path, got the URL {path_text}; mount the storage, or copy the "
            "files afterwards"
        )
    return Path(os.path.expanduser(path_text))

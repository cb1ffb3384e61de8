import os
import shutil

import pytest

from purejaxrl import disk_cache
from purejaxrl.disk_cache import open_disk_cache


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "càche"))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    cache = open_disk_cache(None)
    cache.put("key", b"value")
    return cache


@pytest.fixture
def entry_path(cache, tmp_path):
    (path,) = (tmp_path / "càche" / "purejaxrl").iterdir()
    return path


def test_entry_is_found_by_later_process(cache):
    assert (open_disk_cache(None).get("key"), cache.get("other")) == (b"value", None)


def test_damaged_entry_is_missing_until_replaced(cache, entry_path):
    content = entry_path.read_bytes()
    for index in range(len(content)):
        flipped = content[:index] + bytes([content[index] ^ 1]) + content[index + 1 :]
        for damaged in (content[:index], flipped):
            entry_path.write_bytes(damaged)
            assert cache.get("key") is None
    cache.put("key", b"new")
    assert cache.get("key") == b"new"


def test_entry_copied_to_another_key_is_missing(cache, entry_path):
    cache.put("other", b"other value")
    (other_path,) = set(entry_path.parent.iterdir()) - {entry_path}
    shutil.copy(entry_path, other_path)
    assert cache.get("other") is None


def test_entry_of_another_user_is_missing(cache, entry_path, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "other-state"))
    open_disk_cache(None).put("key", b"other value")
    (other_path,) = set(entry_path.parent.iterdir()) - {entry_path}
    other_path.replace(entry_path)
    assert cache.get("key") is None


def test_entry_for_another_cpu_is_missing(cache, monkeypatch):
    monkeypatch.setattr(disk_cache, "_describe_cpu", lambda: "other")
    assert cache.get("key") is None


def test_secret_that_others_can_read_is_replaced(cache, tmp_path):
    path = tmp_path / "state" / "purejaxrl" / "cache-secret"
    path.chmod(0o644)
    assert open_disk_cache(None).get("key") is None
    assert path.stat().st_mode & 0o777 == 0o600


def test_unusable_directories_raise_no_error(cache, entry_path, monkeypatch):
    unwritable = open_disk_cache(str(entry_path))  # a file cannot be a parent directory
    unwritable.put("key", b"value")
    unwritable.evict_old_entries()
    assert unwritable.get("key") is None
    monkeypatch.setenv("XDG_STATE_HOME", str(entry_path))
    assert open_disk_cache(None) is None


def test_eviction_keeps_most_recently_used_entries(cache, entry_path, monkeypatch):
    monkeypatch.setattr(disk_cache, "MAX_CACHE_BYTES", 2 * entry_path.stat().st_size)
    cache.put("unused", b"value")
    for path in entry_path.parent.iterdir():
        os.utime(path, (1, 1))
    cache.get("key")
    cache.put("newest", b"value")
    cache.evict_old_entries()
    assert [cache.get(key) for key in ("key", "unused", "newest")] == [b"value", None, b"value"]

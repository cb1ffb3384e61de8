import os
import types

import pytest

from purejaxrl.experiments.execution import resource_limits

CGROUP_V2_FILES = {
    "membership": "0::/job/step\n",
    "job/memory.max": "3000\n",
    "job/step/memory.max": "max\n",
    "job/cpu.max": "max 100000\n",
    "job/step/cpu.max": "250000 100000\n",
}
# In a container the root of the mount is the container's cgroup, regardless of the membership.
CGROUP_V1_FILES = {
    "membership": "4:memory:/docker/a\n3:cpu,cpuacct:/docker/a\n1:name=systemd:/\n",
    "memory/memory.limit_in_bytes": "3000\n",
    "cpu/cpu.cfs_quota_us": "250000\n",
    "cpu/cpu.cfs_period_us": "100000\n",
}
UNLIMITED_FILES = CGROUP_V1_FILES | {
    "memory/memory.limit_in_bytes": str(2**63),
    "cpu/cpu.cfs_quota_us": "-1",
}


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (CGROUP_V2_FILES, (3000, 3)),
        (CGROUP_V1_FILES, (3000, 3)),
        (UNLIMITED_FILES, (9000, 64)),
        ({}, (9000, 64)),
    ],
)
def test_resource_limits_respect_cgroups(files, expected, tmp_path, monkeypatch):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(resource_limits, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(resource_limits, "CGROUP_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr("psutil.virtual_memory", lambda: types.SimpleNamespace(total=9000))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    assert (resource_limits.get_memory_limit(), resource_limits.get_core_count()) == expected

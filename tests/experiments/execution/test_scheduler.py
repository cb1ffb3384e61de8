import os
import subprocess
import sys
import types
from pathlib import Path

import jax
import numpy as np
import pytest
from helpers.toy import NOISY_AGENT, assert_same_run, pause_at, run_toy_agent

import purejaxrl as prl
from purejaxrl._jax.compilation import get_mmap_usage_fraction
from purejaxrl.experiments.execution import run_batch, scheduler, training_loop
from purejaxrl.experiments.execution.plan import CompilationGroup
from purejaxrl.experiments.execution.scheduler import has_spare_memory, schedule_run_batches

THREE_DEVICE_SCRIPT = """
import sys
import conftest  # for faster compilation
from helpers.toy import NOISY_AGENT, pause_at, run_toy_agent
from purejaxrl.experiments.execution.run_batch import RunBatch

init_state, device_counts = RunBatch.init_state, []

def init_state_and_count_devices(batch, load_source_state):
    init_state(batch, load_source_state)
    device_counts.append(len(batch.state.level.devices()))

RunBatch.init_state = init_state_and_count_devices
run_toy_agent(NOISY_AGENT, seeds=5, directory=sys.argv[1], callback=pause_at(56))
assert set(device_counts) == {3}, device_counts
"""


def make_accelerators(device_count, bytes_limit, bytes_in_use=0):
    stats = {"bytes_limit": bytes_limit, "bytes_in_use": bytes_in_use}
    device = types.SimpleNamespace(platform="gpu", process_index=0, memory_stats=lambda: stats)
    return [device] * device_count


def make_group(run_count, state_bytes):
    runs = list(range(run_count))
    return CompilationGroup(runs, None, None, None, [], state_bytes, max_intermediate_bytes=0)


def test_run_resumes_on_device_count_that_does_not_divide_runs(tmp_path):
    run_toy_agent(NOISY_AGENT, seeds=5, directory=tmp_path, callback=pause_at(24))
    subprocess.run(
        [sys.executable, "-c", THREE_DEVICE_SCRIPT, tmp_path],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"JAX_NUM_CPU_DEVICES": "3", "JAX_PLATFORMS": "cpu"},
        check=True,
        timeout=200,
    )
    assert prl.load(tmp_path).env_steps.values.tolist() == [56] * 5
    resumed = run_toy_agent(NOISY_AGENT, seeds=5, directory=tmp_path)
    uninterrupted = run_toy_agent(NOISY_AGENT, seeds=5)
    np.testing.assert_allclose(resumed.metrics.rate, uninterrupted.metrics.rate, 1e-6)


def test_has_spare_memory_requires_nearly_empty_accelerators():
    assert has_spare_memory(make_accelerators(2, 800, bytes_in_use=100))
    one_busy = make_accelerators(1, 800) + make_accelerators(1, 800, bytes_in_use=101)
    assert not has_spare_memory(one_busy)
    assert not has_spare_memory(jax.devices("cpu"))


def test_lazy_checkpoints_match_eager_ones_and_free_device_memory(monkeypatch, tmp_path):
    def run_eight_seeds(is_lazy, **options):
        monkeypatch.setattr(run_batch, "has_spare_memory", lambda _: is_lazy)
        return run_toy_agent(NOISY_AGENT, seeds=8, **options)

    eager, lazy = run_eight_seeds(is_lazy=False), run_eight_seeds(is_lazy=True)
    arrays = lazy.checkpoint_cache.items["state", 0]._arrays
    assert isinstance(arrays["level"], jax.Array)
    assert_same_run(lazy, eager)
    assert not any(isinstance(array, jax.Array) for array in arrays.values())
    run_eight_seeds(is_lazy=True, directory=tmp_path)
    assert_same_run(prl.load(tmp_path), eager)


@pytest.mark.parametrize(
    ("run_count", "device_count", "max_parallel", "stage_sizes", "row_count"),
    [
        (10, 4, None, [10], 12),
        (2, 4, None, [2], 2),
        (50, 2, None, [25, 25], 26),
        (7, 1, 3, [3, 3, 1], 3),
    ],
)
def test_schedule_fits_stages_in_accelerator_memory(
    run_count, device_count, max_parallel, stage_sizes, row_count
):
    # 20 runs fit on each device: 60% of 1000 bytes, at three copies of a 10-byte state per run.
    devices = make_accelerators(device_count, 1000)
    stages = schedule_run_batches([make_group(run_count, 10)], devices, max_parallel)
    batches = [batch for (batch,) in stages]
    assert [len(batch.runs) for batch in batches] == stage_sizes
    assert {batch.sharding.row_count for batch in batches} == {row_count}
    assert [run for batch in batches for run in batch.runs] == list(range(run_count))


@pytest.mark.parametrize(
    ("run_count", "expected_width"),
    [(3, 1), (6, 3), (7, 1), (8, 4), (10, 5), (12, 4), (16, 8), (30, 5), (32, 8)],
)
def test_schedule_selects_lowest_cost_cpu_batch_width(run_count, expected_width, monkeypatch):
    monkeypatch.setattr(scheduler, "count_threads", lambda _: 2)
    (stage,) = schedule_run_batches([make_group(run_count, 10)], jax.devices("cpu")[:1], None)
    assert {batch.sharding.rows_per_device for batch in stage} == {expected_width}


def test_schedule_rejects_run_larger_than_device_memory():
    with pytest.raises(prl.ConfigError, match=r"estimated 10\.0 GiB, and the device has 8\.0 GiB"):
        schedule_run_batches([make_group(1, 10 * 2**30)], make_accelerators(4, 8 * 2**30), None)


# This test clears the compiled programs that the others share, so it comes last.
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux limits the number of memory maps")
def test_run_evicts_compiled_programs_between_stages(monkeypatch):
    usage_before_eviction, usage_after_eviction, stage_sizes = [], [], []

    def evict_and_record_usage():
        usage_before_eviction.append(get_mmap_usage_fraction())
        jax.clear_caches()
        usage_after_eviction.append(get_mmap_usage_fraction())
        stage_sizes.append(set())

    def record_sizes(rows):
        stage_sizes[-1].update(rows.index.get_level_values("num_envs"))

    monkeypatch.setattr(training_loop, "MAX_PROGRAMS", 2)
    monkeypatch.setattr(training_loop, "evict_compilation_cache", evict_and_record_usage)
    run = run_toy_agent(env_steps=48, sweep={"num_envs": [1, 3, 4]}, callback=record_sizes)
    assert run.scores.values.ravel().tolist() == [48, 16, 12]
    assert run.state(num_envs=1).level == 12
    assert stage_sizes == [{1, 3}, {4}]
    # The second eviction frees most of the memory maps that the first stage created.
    created = usage_before_eviction[1] - usage_after_eviction[0]
    freed = usage_before_eviction[1] - usage_after_eviction[1]
    assert freed > created / 2 > 0

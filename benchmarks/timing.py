"""Paired timing of several implementations, and measurement of peak memory."""

import concurrent.futures
import multiprocessing
import os
import re
import resource
import statistics
import time
from pathlib import Path

import jax
import jax.numpy as jnp

ROUND_COUNT = 5
# Without preallocation, a benchmark can start a subprocess on the same GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# `prl.run` would otherwise load its programs from disk, and the compile times would be wrong.
jax.config.update("jax_enable_compilation_cache", False)


def measure_wall_time(function):
    """Returns the wall-clock seconds of `function()`, and its result."""
    start_time = time.perf_counter()
    result = function()
    return time.perf_counter() - start_time, result


def measure_cpu_time(function):
    """Returns the CPU seconds of `function()`, which system load barely affects, and its result."""
    start_time = time.process_time()
    result = function()
    return time.process_time() - start_time, result


def compare_throughput(implementations, is_compiled=False):
    """Times the implementations in round-robin order, for `ROUND_COUNT` rounds.

    Args:
        implementations: Functions by name. Each returns the number of steps that it executed.
        is_compiled: Whether each has already been called. If so, no compile time is measured.

    Returns:
        A result row with `per_second` (median throughput) and `compile_seconds`, by name. With two
        or more implementations, it also has the median `ratio` of the first one's throughput to
        the second's, and its `ratio_range`.
    """
    first_call_seconds = {}
    if not is_compiled:
        for name, function in implementations.items():
            first_call_seconds[name], _ = measure_wall_time(function)
    durations = {name: [] for name in implementations}
    throughputs = {name: [] for name in implementations}
    for _ in range(ROUND_COUNT):
        for name, function in implementations.items():
            seconds, step_count = measure_wall_time(function)
            durations[name].append(seconds)
            throughputs[name].append(step_count / seconds)
    row = {}
    if len(implementations) > 1:
        ratios = [first / second for first, second, *_ in zip(*throughputs.values(), strict=True)]
        row = {"ratio": statistics.median(ratios), "ratio_range": [min(ratios), max(ratios)]}
    return row | {
        "per_second": {name: statistics.median(values) for name, values in throughputs.items()},
        "compile_seconds": {
            name: seconds - statistics.median(durations[name])
            for name, seconds in first_call_seconds.items()
        },
    }


def call_in_subprocess(function, *args):
    """Returns `function(*args)` from a new process, and that process's peak memory in MiB."""
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, context) as pool:
        return pool.submit(_call_with_peak_memory, function, *args).result()


def _call_with_peak_memory(function, *args):
    return function(*args), get_peak_memory_mib()


def get_peak_memory_mib():
    """Returns this process's peak memory use on its device, in MiB."""
    if stats := jax.devices()[0].memory_stats():
        return stats["peak_bytes_in_use"] / 2**20
    status_path = Path("/proc/self/status")  # on Linux, getrusage includes the parent's peak
    if status_path.exists():
        return int(re.search(r"VmHWM:\s*(\d+)", status_path.read_text())[1]) / 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def measure_matmul_throughput():
    """Returns the FLOP/s of a large float32 matrix multiplication, on all cores."""
    size, repeat_count = 1024 if jax.default_backend() == "cpu" else 8192, 20
    matrix = jnp.full((size, size), 1 / size)

    @jax.jit
    def compute_power(base):
        return jax.lax.fori_loop(0, repeat_count, lambda _, power: power @ base, base)

    seconds = min(
        measure_wall_time(lambda: compute_power(matrix).block_until_ready())[0] for _ in range(4)
    )
    return 2 * size**3 * repeat_count / seconds

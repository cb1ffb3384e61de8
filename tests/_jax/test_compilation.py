import os
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers.probes import assert_close, record_compilations, use_target_platform
from helpers.toy import ENV, ToyAgent, ToyPolicy, run_toy_agent

import purejaxrl as prl
from purejaxrl import ops
from purejaxrl._jax import compilation
from purejaxrl._jax.rng_hoisting import scan_with_hoisted_rng

KEY = jax.random.key(0)
POLICY = ToyPolicy(ENV.observation_space, ENV.action_space, jnp.float32(0))
# Each `size` gives another program.
PURE_FUNCTIONS = {
    "train": lambda size: prl.train(ToyAgent(), ENV, KEY, 80, log_points=size),
    "evaluate": lambda size: prl.evaluate(POLICY, ENV, KEY, size),
    "rollout": lambda size: prl.rollout(POLICY, ENV, KEY, size),
}

requires_cpu = pytest.mark.skipif(jax.default_backend() != "cpu", reason="requires the CPU backend")


def apply_layers(inputs, kernel):
    return jax.lax.fori_loop(0, 3, lambda _, hidden: jnp.tanh(hidden @ kernel), inputs)


def count_compilations(function, *args):
    with record_compilations() as program_names:
        function(*args)
    return len(program_names)


@pytest.fixture
def low_on_memory_maps(monkeypatch):
    """Reports that the memory maps are used up, to a library that keeps one program."""
    monkeypatch.setattr(compilation, "get_mmap_usage_fraction", lambda: 1.0)
    monkeypatch.setattr(compilation, "MAX_PROGRAMS", 1)
    compilation._library_programs.trace_count = (
        compilation._library_programs.checked_trace_count
    ) = 0
    compilation._evict_once_per_second.cache_clear()


@pytest.mark.parametrize(("row_count", "expected"), [(1, True), (512, True), (513, False)])
def test_is_small_program_uses_largest_nested_matrix_multiplication(row_count, expected):
    jaxpr = jax.make_jaxpr(apply_layers)(np.ones((row_count, 64)), np.ones((64, 64))).jaxpr
    assert compilation.is_small_program(jaxpr) is expected


@pytest.mark.parametrize(("point_count", "expected"), [(512, True), (513, False)])
def test_is_small_program_counts_pairwise_comparisons(point_count, expected):
    def apply_and_compare(kernel, points):
        return kernel @ kernel, points[:, None] == points[None]

    jaxpr = jax.make_jaxpr(apply_and_compare)(np.ones((4, 4)), np.ones(point_count)).jaxpr
    assert compilation.is_small_program(jaxpr) is expected


def test_is_small_program_is_false_without_network():
    assert not compilation.is_small_program(jax.make_jaxpr(jnp.tanh)(1.0).jaxpr)


@pytest.mark.shipped
@requires_cpu
def test_shipped_mode_has_no_test_options():
    assert not jax.config.read("jax_disable_most_optimizations")
    assert jax.config.jax_default_matmul_precision is None
    assert not os.environ.get("XLA_FLAGS")
    assert compilation.get_compiler_options("cpu")["xla_backend_optimization_level"] == 2


@pytest.mark.shipped
def test_gpu_loop_unrolling_preserves_results():
    def compute_results():
        inputs = jax.random.uniform(KEY, (2, 37, 3))
        keys = jax.random.split(jax.random.key(1), 19)
        random_walk = scan_with_hoisted_rng(
            lambda position, key: (position + jax.random.uniform(key), position), 0.0, keys
        )
        sums = [
            ops.discounted_sums(*inputs[:, :length], reverse=reverse)
            for length in (1, 32, 37)
            for reverse in (True, False)
        ]
        return ops.permutation(keys[0], 100), sums, random_walk

    def lower_for(platform):
        with use_target_platform(platform):
            return jax.jit(lambda: compute_results()).lower()  # a new function is traced again

    gpu_program, cpu_program = lower_for("gpu"), lower_for("cpu")
    assert len(gpu_program.as_text()) > len(cpu_program.as_text())
    assert_close(gpu_program.compile()(), cpu_program.compile()(), 1e-6)


@pytest.mark.parametrize(("platform", "expected"), [("cpu", True), ("gpu", False), ("tpu", False)])
def test_cpu_workarounds_follow_target_device(platform, expected):
    with use_target_platform(platform):
        jaxpr = jax.make_jaxpr(lambda values: ops.masked_max(values, values > 0))(jnp.ones(3))
    assert ("optimization_barrier" in str(jaxpr)) is expected
    assert ("xla_cpu" in str(compilation.get_compiler_options(platform))) is expected


def test_jit_with_cpu_options_targets_device_of_committed_arguments():
    platforms = []

    def record_platform(value):
        platforms.append(compilation.get_target_device().platform)
        return value

    committed_value = jax.device_put(0.0, jax.devices("cpu")[0])
    with use_target_platform("gpu"):
        for value in (committed_value, 0):
            compilation.jit_with_cpu_options(record_platform)(value)
    assert platforms == ["cpu", "gpu"]


@pytest.mark.parametrize("function", PURE_FUNCTIONS.values(), ids=PURE_FUNCTIONS)
def test_pure_function_evicts_library_programs_only(function, low_on_memory_maps):
    user_traces = []
    user_function = jax.jit(user_traces.append)
    user_function(0)
    function(7)
    assert count_compilations(function, 7) == 0  # up to MAX_PROGRAMS programs are kept
    function(9)
    assert count_compilations(function, 7) == 1
    assert count_compilations(user_function, 0) == 0
    assert len(user_traces) == 1


@requires_cpu
@pytest.mark.skipif(sys.platform != "linux", reason="requires /proc/self/maps")
@pytest.mark.parametrize("jit", [compilation.jit_with_cpu_options, compilation.jit_with_eviction])
def test_eviction_releases_memory_maps_only_above_threshold(jit, monkeypatch):
    monkeypatch.setattr(compilation, "_library_programs", compilation._ProgramRegistry())
    function = jit(lambda values: jnp.sin(values).sum())
    arguments = [np.zeros(size, np.float32) for size in range(2, compilation.MAX_PROGRAMS + 4)]
    monkeypatch.setattr(compilation, "MAX_MMAP_USAGE_FRACTION", 1.0)
    for argument in arguments[:-1]:
        function(argument)
    assert count_compilations(function, arguments[0]) == 0
    function(arguments[-1])

    usage_before = compilation.get_mmap_usage_fraction()
    monkeypatch.setattr(compilation, "MAX_MMAP_USAGE_FRACTION", 0.0)
    function(arguments[0])
    assert compilation.get_mmap_usage_fraction() < usage_before


def test_run_clears_all_caches_if_memory_maps_run_low(low_on_memory_maps, monkeypatch):
    calls = []
    monkeypatch.setattr(jax, "clear_caches", lambda: calls.append("clear_caches"))
    run_toy_agent()
    assert calls

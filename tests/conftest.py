"""JAX configuration for the tests, which run in one of two compilation modes.

By default programs compile with the options that users get. `PUREJAXRL_TEST_FAST_COMPILE=1` turns
most optimisations off, since the tests' programs take far longer to compile than to run. XLA
miscompiles some programs in that mode, so it must not run the tests that are marked `shipped`.

XLA reads its flags once, so a process has a single mode. A script that a test starts gets the same
mode by importing this module.
"""

import gc
import os
import tempfile
from pathlib import Path
from unittest import mock

import jax
import pytest

from purejaxrl._jax import compilation

IS_FAST_COMPILE = os.environ.get("PUREJAXRL_TEST_FAST_COMPILE") == "1"
# Every test at or below these paths is marked `shipped`.
SHIPPED_PATHS = [
    Path(__file__).parent / path
    for path in ("ops", "networks", "replay", "agents/test_contract.py")
]


def start_backend():
    """Starts JAX's backend. Subprocesses do not inherit the variables that it sets."""
    # One thread takes 15% less CPU time, and the other cores belong to other test processes.
    variables = {"PJRT_NPROC": "1"}
    if IS_FAST_COMPILE:
        # XLA's older fusion emitters take half the time. Do not add
        # `xla_cpu_parallel_codegen_split_count=1`: with these options it miscompiles Othello.
        emitter_flag = "--xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters=true"
        variables["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} {emitter_flag}"
    with mock.patch.dict(os.environ, variables):
        jax.jit(lambda: 0)()


jax.config.update("jax_numpy_rank_promotion", "raise")
# These two shorten tracing, and do not affect the compiled code.
jax.config.update("jax_traceback_in_locations_limit", 0)
gc.set_threshold(200_000, 50, 100)
# The first test process would otherwise allocate most of a GPU's memory.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

start_backend()
# No test finds another's programs, and neither it nor its subprocesses write to the home directory.
jax.config.update("jax_enable_compilation_cache", False)
USER_DIRECTORY = tempfile.TemporaryDirectory()
os.environ |= dict.fromkeys(("XDG_CACHE_HOME", "XDG_STATE_HOME"), USER_DIRECTORY.name)
if IS_FAST_COMPILE and jax.default_backend() == "cpu":
    jax.config.update("jax_disable_most_optimizations", True)
    # The library's LLVM optimisation level would override the level that this flag sets.
    compilation.CPU_COMPILER_OPTIONS["xla_backend_optimization_level"] = 0
if IS_FAST_COMPILE or jax.default_backend() != "cpu":
    # By default a GPU, and the Triton kernels, round matrix multiplications to three digits.
    jax.config.update("jax_default_matmul_precision", "highest")
if jax.default_backend() == "cpu":
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported


def pytest_itemcollected(item):
    if any(item.path.is_relative_to(path) for path in SHIPPED_PATHS):
        item.add_marker(pytest.mark.shipped)


def pytest_runtest_setup(item):
    # A failure, since a skip or a deselection could leave the test running in neither mode.
    if IS_FAST_COMPILE and item.get_closest_marker("shipped"):
        pytest.fail("unset PUREJAXRL_TEST_FAST_COMPILE for this test, or pass -m 'not shipped'")


@pytest.fixture(autouse=True, scope="module")
def evict_programs_between_modules():
    """Evicts early, so that the library does not evict in a test that counts compilations."""
    if compilation.get_mmap_usage_fraction() > compilation.MAX_MMAP_USAGE_FRACTION / 2:
        jax.clear_caches()

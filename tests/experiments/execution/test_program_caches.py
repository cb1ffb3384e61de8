"""The caches of compiled programs. `jax.clear_caches` stands for a new process."""

import collections
import contextlib
import os
import sys
import types

import jax
import jax.numpy as jnp
import pytest
from helpers.toy import assert_same_run

import purejaxrl as prl
from purejaxrl import cli
from purejaxrl._jax.persistent_cache import get_active_cache
from purejaxrl.experiments.execution import trace_cache

AGENT, ENV_NAME, ENV_STEPS = prl.QLearning(), "CliffWalking-v0", 320


@pytest.fixture(autouse=True)
def enable_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    jax.config.update("jax_enable_compilation_cache", True)
    yield
    jax.config.update("jax_enable_compilation_cache", False)


@contextlib.contextmanager
def count_events():
    """Counts the cache hits and misses, and the lowerings of the training program."""
    counts = collections.Counter()

    def count_event(event, **details):
        counts[event.rpartition("/")[2]] += 1

    def count_lowering(event, duration, fun_name="", **details):
        counts["lowerings"] += "mlir" in event and "continue_training" in fun_name

    jax.clear_caches()
    jax.monitoring.register_event_listener(count_event)
    jax.monitoring.register_event_duration_secs_listener(count_lowering)
    yield counts
    jax.monitoring.unregister_event_listener(count_event)
    jax.monitoring.unregister_event_duration_listener(count_lowering)


def run_agent(agent=AGENT):
    with count_events() as counts:
        run = prl.run(agent, prl.make(ENV_NAME), ENV_STEPS, eval_episodes=0, progress=False)
    return run, counts


def run_program(directory, *flags):
    args = f"train qlearning {ENV_NAME} --env-steps {ENV_STEPS} --eval-episodes 0 --no-progress"
    with count_events() as counts:
        assert cli.main([*args.split(), "--directory", directory, *flags], is_program=True) == 0
    return prl.load(directory), counts


def test_run_loads_programs_unless_code_is_patched(monkeypatch):
    first, first_counts = run_agent()
    second, second_counts = run_agent()
    assert first_counts["cache_misses"] >= 3
    assert (second_counts["cache_misses"], get_active_cache()) == (0, None)
    assert_same_run(first, second)

    monkeypatch.setattr(prl.QLearning, "compute_targets", lambda *args: args[-1].reward * 0)
    patched, _ = run_agent()
    assert first.policy().table.any()
    assert not patched.policy().table.any()


def test_disabled_cache_writes_nothing(tmp_path):
    jax.config.update("jax_enable_compilation_cache", False)
    prl.run(AGENT, prl.make(ENV_NAME), ENV_STEPS, eval_episodes=0, progress=False)
    assert not list(tmp_path.iterdir())


def test_program_skips_lowering_until_code_or_settings_change(monkeypatch):
    monkeypatch.setattr(trace_cache, "_compute_code_digest", lambda: "old")
    expected, _ = run_program("compiled")
    # The next entries are made from programs that JAX has loaded, and not compiled.
    monkeypatch.setattr(trace_cache, "_compute_code_digest", lambda: "new")
    _, counts = run_program("lowered")
    assert (counts["lowerings"], counts["cache_misses"]) == (1, 0)
    actual, counts = run_program("loaded")
    assert counts["lowerings"] == 0
    assert_same_run(actual, expected)
    _, counts = run_program("changed", "--exploration-decay", "geometric")
    assert counts["lowerings"] == 1


def test_code_digest_follows_source_files_and_xla_flags(tmp_path, monkeypatch):
    path = tmp_path / "source.py"
    path.write_text("")
    monkeypatch.setattr(jnp, "__file__", str(path))
    digests = [trace_cache._compute_code_digest(), trace_cache._compute_code_digest()]
    os.utime(path, (1, 1))
    digests.append(trace_cache._compute_code_digest())
    monkeypatch.setenv("XLA_FLAGS", "--other")
    digests.append(trace_cache._compute_code_digest())
    assert digests[0] == digests[1]
    assert len(set(digests)) == 3


def test_run_accepts_state_whose_dtype_changes_in_first_iteration():
    class WeakState(prl.AgentState):
        total: jax.Array = 0

    class CountingAgent(prl.Agent):
        steps_per_iteration = 1

        def init(self, env, key):
            return WeakState(key=key)

        def step(self, env, state):
            state = state.replace(iteration=state.iteration + 1, total=state.total + 0.5)
            return state, {"total": state.total}

        def policy(self, env, state):
            return prl.Policy(env.observation_space, env.action_space)

    run = prl.run(CountingAgent(), prl.make(ENV_NAME), 3, eval_episodes=0, progress=False)
    assert run.metrics["total"].values.tolist() == [[0.5, 1, 1.5]]


def test_code_digest_detects_edit_that_preserves_size_and_modification_time(tmp_path, monkeypatch):
    path, module = tmp_path / "edited.py", types.ModuleType("edited")
    module.__file__ = str(path)
    monkeypatch.setitem(sys.modules, "edited", module)

    def write_and_compute_digest(source):
        path.write_text(source)
        os.utime(path, (1, 1))
        return trace_cache._compute_code_digest()

    original_digest = write_and_compute_digest("gamma = 0.9")
    assert trace_cache._compute_code_digest() == original_digest
    assert write_and_compute_digest("gamma = 0.8") != original_digest

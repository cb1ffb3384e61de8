"""Compares one iteration of an agent's fused kernels with its XLA path."""

import functools

import jax
import jax.numpy as jnp
import optax

import purejaxrl as prl
from helpers.probes import assert_close, compute_relative_error

TOLERANCE = 1e-4
# Adam's default epsilon turns a gradient's rounding error into a full step where it is near zero.
ADAM = functools.partial(optax.adam, eps=1e-4)


def make_short_episode_env(name):
    return prl.make(name, max_steps_in_episode=5)


def run_iteration(agent, env, state, key, update_batch=None):
    """Returns the results of `collect`, and of `update` on `update_batch` or on the new batch."""
    collect_key, update_key = jax.random.split(key)
    collected_state, batch, episode_metrics = agent.collect(env, state, collect_key)
    update_batch = batch if update_batch is None else update_batch
    next_state, metrics = agent.update(env, collected_state, update_batch, update_key)
    optimizer_arrays = [leaf for leaf in jax.tree.leaves(next_state.optimizer_state) if leaf.ndim]
    return {
        "batch": batch,
        "episode metrics": episode_metrics,
        "parameter change": optax.tree.sub(next_state.params, state.params),
        "optimizer state": optimizer_arrays,
        "state": next_state,
        "metrics": metrics,
    }


def run_both_paths(agent, env, key):
    """Returns one iteration's results under "triton" and "xla". Both update on the same batch."""
    agent = agent.validate(env)
    initial_state = agent.init(env, key).replace(iteration=jnp.int32(2), horizon=jnp.int32(4))

    def step_in_xla(state, key):
        results = run_iteration(agent.replace(kernels="xla"), env, state, key)
        return results["state"], (state, key, results)

    # The first of these two iterations makes the biases and the optimiser's moments non-zero. They
    # share one loop body, so that it compiles once.
    _, history = jax.lax.scan(step_in_xla, initial_state, jax.random.split(key))
    state, key, expected = jax.tree.map(lambda array: array[1], history)
    actual = run_iteration(agent.replace(kernels="triton"), env, state, key, expected["batch"])
    return actual, expected


def assert_paths_match(actual, expected):
    assert_close(actual, expected, TOLERANCE)
    for name in ("batch", "parameter change", "optimizer state"):
        if jax.tree.leaves(expected[name]):
            assert compute_relative_error(actual[name], expected[name]) < TOLERANCE, name

"""Eager execution inside a traced function."""

import contextlib

import jax


def suspend_tracing() -> contextlib.AbstractContextManager[None]:
    """Returns a context in which JAX operations return concrete arrays, even under `jit`.

    The operations must not use a tracer of the enclosing trace.
    """
    return jax.core.eval_context()

"""Predicates that tell whether and how a value is traced."""

import jax

from purejaxrl.type_aliases import PyTree


def is_traced(value: object) -> bool:
    """Returns whether `value` itself is a tracer."""
    return isinstance(value, jax.core.Tracer)


def are_concrete(*trees: PyTree) -> bool:
    """Returns whether no leaf of `trees` is traced, so that Python can read their values."""
    return not any(map(is_traced, jax.tree.leaves(trees)))


def is_vmapped(value: object) -> bool:
    """Returns whether the innermost transformation that traces `value` is a `vmap`."""
    return type(value).__name__ == "BatchTracer"  # JAX does not export the class

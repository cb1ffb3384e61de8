"""Traverses a chain of gymnax wrappers, in which each layer holds the next as `_env`."""

import functools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
from jax import Array

from purejaxrl.envs.adapters.simulator import Simulator
from purejaxrl.keys import make_key
from purejaxrl.type_aliases import EnvParams, EnvState, PyTree, Untyped


def list_layers(simulator: object) -> Iterator[Untyped]:
    """Yields the wrappers of `simulator`, outermost first, and then the unwrapped environment."""
    while simulator is not None:
        yield simulator
        simulator = getattr(simulator, "__dict__", {}).get("_env")


def replace_layer(simulator: Simulator, layer: Simulator, replacement: Simulator) -> Simulator:
    """Returns `replacement` inside copies of the wrappers that `simulator` has around `layer`."""
    if simulator is layer:
        return replacement
    return copy_layer(simulator, _env=replace_layer(vars(simulator)["_env"], layer, replacement))


def copy_layer(layer: Simulator, **changes: Simulator) -> Simulator:
    """Returns a shallow copy of `layer` with the attributes in `changes` replaced.

    Layers compare by identity, so equal calls return the same copy, which compiles once.
    """
    attribute_ids = tuple((name, id(value)) for name, value in vars(layer).items())
    return _build_copy(layer, attribute_ids, **changes)


def get_legal_actions(simulator: Simulator, state: EnvState, params: EnvParams) -> Array | None:
    """Returns the action mask of `state`, or None if `simulator` has no `legal_actions`.

    A gymnax wrapper forwards that method without unwrapping its state, so this unwraps it.
    """
    if not hasattr(simulator, "legal_actions"):
        return None
    for layer in list_layers(simulator):
        if hasattr(type(layer), "legal_actions") or "legal_actions" in vars(layer):
            layer_state = state if layer is simulator else _find_layer_state(layer, state, params)
            return jnp.asarray(layer.legal_actions(layer_state, params))
    return jnp.asarray(simulator.legal_actions(state, params))


@functools.lru_cache(maxsize=256)
def _build_copy(
    layer: Simulator, attribute_ids: tuple[tuple[str, int], ...], /, **changes: Simulator
) -> Simulator:
    """Copies `layer`. `attribute_ids` is a cache key, so that a mutated layer is copied again."""
    copy = object.__new__(type(layer))  # `copy.copy` recurses infinitely in gymnax's wrappers
    vars(copy).update(vars(layer) | changes)
    return copy


def _find_layer_state(layer: Simulator, state: EnvState, params: EnvParams) -> EnvState:
    """Returns the subtree of `state` that is the state of `layer`. Not every wrapper nests it."""
    _, template = jax.eval_shape(lambda: layer.reset(make_key(0), params))
    structure: object = jax.tree.structure(template)

    def has_layer_structure(subtree: PyTree) -> bool:
        return structure == jax.tree.structure(subtree)

    return next(filter(has_layer_structure, jax.tree.leaves(state, has_layer_structure)), state)

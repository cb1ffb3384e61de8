"""Recomputes the parameters that depend on others, but that gymnax stores as constants."""

import dataclasses
import re
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from purejaxrl._jax.tracing import is_traced
from purejaxrl.envs.adapters.simulator import Simulator
from purejaxrl.type_aliases import EnvParams, Scalar, Untyped

# For each environment, its derived fields as functions of the simulator and its parameters.
_FORMULAS: dict[str, dict[str, Callable[[Untyped, EnvParams], Scalar]]] = {
    "CartPole-v1": {
        "total_mass": lambda env, params: params.masscart + params.masspole,
        "polemass_length": lambda env, params: params.masspole * params.length,
    },
    "Catch-bsuite": {"max_steps_in_episode": lambda env, params: env.rows - 1},
    "DiscountingChain-bsuite": {
        "max_steps_in_episode": lambda env, params: jnp.max(jnp.asarray(params.reward_timestep))
    },
    "MemoryChain-bsuite": {"max_steps_in_episode": lambda env, params: params.memory_length + 1},
    "UmbrellaChain-bsuite": {"max_steps_in_episode": lambda env, params: params.chain_length},
}


def find_derived_fields(
    name: str, simulator: Simulator, params: EnvParams, from_make: bool
) -> dict[str, bool | Array]:
    """Returns, for each derived field, whether the user left it unset. A flag may be traced.

    An unset field equals its derived value if `params` is a result of `make` (`from_make`), and
    otherwise its default.
    """
    # Another package may reuse the name of a gymnax environment, with different parameters.
    module_names = (base.__module__ for base in type(params).__mro__)
    if not any(re.match(r"gymnax\.environments\.\w+\.", module) for module in module_names):
        return {}
    is_unset: dict[str, bool | Array] = {}
    for field in _FORMULAS.get(name, ()):
        actual, expected = getattr(params, field), getattr(simulator.default_params, field)
        if from_make:
            expected = _compute_field(name, simulator, params, field)
        if is_traced(actual):
            is_unset[field] = jnp.isclose(actual, expected)
        else:
            is_unset[field] = not is_traced(expected) and bool(np.isclose(actual, expected))
    return is_unset


def derive_fields(
    name: str, simulator: Simulator, params: EnvParams, is_unset: Mapping[str, bool | Array]
) -> EnvParams:
    """Returns `params` with each unset field computed from the other parameters."""
    changes: dict[str, Scalar] = {}
    for field, condition in is_unset.items():
        value = _compute_field(name, simulator, params, field)
        if is_traced(condition):
            changes[field] = jnp.where(condition, value, getattr(params, field))
        elif condition:
            changes[field] = value
    return dataclasses.replace(params, **changes)


def _compute_field(name: str, simulator: Simulator, params: EnvParams, field: str) -> Scalar:
    with jax.ensure_compile_time_eval():
        value = _FORMULAS[name][field](simulator, params)
    if field != "max_steps_in_episode":
        return value
    # The formula gives the task's horizon, which can raise the default limit but never lowers it.
    default = simulator.default_params.max_steps_in_episode
    return jnp.maximum(value, default) if is_traced(value) else max(int(value), default)

"""Chooses a time limit for gymnax 0.x code that declares none."""

import dataclasses
import functools
import types

import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from purejaxrl._jax.tracing import is_traced
from purejaxrl.envs.adapters.gymnax import GymnaxEnv
from purejaxrl.envs.adapters.gymnax_legacy.horizon import find_horizon
from purejaxrl.envs.adapters.gymnax_legacy.random_episodes import (
    MAX_RANDOM_STEPS,
    collect_random_episodes,
)
from purejaxrl.envs.adapters.gymnax_legacy.transition import StepDataflow, StepMethod
from purejaxrl.envs.adapters.simulator import (
    UNREACHABLE_LIMIT,
    Simulator,
    get_field_values,
    replace_limit,
)
from purejaxrl.errors import ConfigError
from purejaxrl.type_aliases import EnvParams, Untyped

DEFAULT_LIMIT = 10_000
_CANDIDATE_LIMITS = (*(10**exponent for exponent in range(4, 10)), UNREACHABLE_LIMIT)
_LIMIT_FIELD = "max_steps_in_episode"


@struct.dataclass
class _EmptyParams:
    """The parameters of an environment that declares none."""


def add_limit_field(params: EnvParams) -> EnvParams:
    """Returns `params` with a `max_steps_in_episode`, through a subclass if it lacks the field."""
    params = _EmptyParams() if params is None else params
    if not dataclasses.is_dataclass(params) or isinstance(params, type):
        raise ConfigError(
            f"params must be a gymnax EnvParams or another dataclass, got a {type(params).__name__}"
        )
    values = get_field_values(params)
    if _LIMIT_FIELD not in values:
        return _build_subclass(type(params))(**values)
    return replace_limit(params, DEFAULT_LIMIT) if values[_LIMIT_FIELD] is None else params


def has_added_limit(params: EnvParams) -> bool:
    """Returns whether `add_limit_field` gave `params` its `max_steps_in_episode`."""
    return any(field.metadata.get("is_added") for field in dataclasses.fields(params))


@functools.cache  # a new class would be a new pytree structure, which recompiles
def _build_subclass(base: Untyped) -> type:
    limit = dataclasses.field(default=DEFAULT_LIMIT, kw_only=True, metadata={"is_added": True})
    members = {
        "__annotations__": {_LIMIT_FIELD: int},
        _LIMIT_FIELD: limit,
        "__module__": base.__module__,
    }
    subclass = types.new_class(
        base.__name__, (base,), exec_body=lambda namespace: namespace.update(members)
    )
    if issubclass(base, struct.PyTreeNode):  # which registers each of its subclasses
        return subclass
    return struct.dataclass(subclass, frozen=base.__dataclass_params__.frozen)


def is_limit_inherited(params: EnvParams) -> bool:
    """Returns whether `max_steps_in_episode` is the 1 that gymnax's `EnvParams` defaults to."""
    defining_class = next((cls for cls in type(params).__mro__ if _LIMIT_FIELD in vars(cls)), None)
    is_gymnax_default = (
        getattr(defining_class, "__module__", "") == "gymnax.environments.environment"
    )
    limit = params.max_steps_in_episode
    return is_gymnax_default and not is_traced(limit) and bool(limit == 1)


def has_chosen_limit(params: EnvParams, env: GymnaxEnv) -> bool:
    """Returns whether `params` still holds a `max_steps_in_episode` that `make` chose for `env`."""
    limit = params.max_steps_in_episode
    is_unchanged = limit is env.max_steps or (not is_traced(limit) and limit == env.time_limit)
    return env.is_limit_chosen and bool(is_unchanged)


def choose_limit(
    env: Simulator, method: StepMethod, dataflow: StepDataflow, params: EnvParams
) -> int | Array:
    """Returns a `max_steps_in_episode` that lets the environment end its episodes itself.

    It is traced if the environment's horizon is.

    Raises:
        ConfigError: If its episodes do not end, or its results depend on the limit.
    """
    message = f"{type(env).__name__} declares no {_LIMIT_FIELD}; pass one to prl.make, since"
    if any(dataflow.reads_limit(name) for name in ("done", "observation", "reward", "state")):
        raise ConfigError(f"{message} its step reads that parameter")
    if not dataflow.can_end():
        raise ConfigError(f"{message} its episodes never end")
    horizon = find_horizon(env, method, params)
    if isinstance(env_limit := getattr(env, _LIMIT_FIELD, None), int):
        minimum = 2 * env_limit  # The environment applies it, and may count steps differently.
    elif not is_traced(horizon) and horizon >= MAX_RANDOM_STEPS:
        minimum = MAX_RANDOM_STEPS
    else:
        episodes = collect_random_episodes(env, method, params)
        if not episodes.ended.all():
            raise ConfigError(
                f"{message} a random policy does not end an episode in {MAX_RANDOM_STEPS:,} steps"
            )
        minimum = DEFAULT_LIMIT if episodes.length.max() <= DEFAULT_LIMIT else MAX_RANDOM_STEPS
    return _round_up_limit(minimum, horizon)


def _round_up_limit(minimum: int, horizon: float | Array) -> int | Array:
    """Returns `minimum` if it exceeds `horizon`, and otherwise the next of `_CANDIDATE_LIMITS`.

    Each distinct limit compiles separately, so there are few candidates.
    """
    limits = np.array([minimum, *(limit for limit in _CANDIDATE_LIMITS if limit > minimum)])
    # The margin covers the rounding of a float counter, and a comparison before the increment.
    index = (limits[:-1] < 1.001 * horizon + 2).sum()
    return jnp.asarray(limits)[index] if is_traced(index) else int(limits[index])

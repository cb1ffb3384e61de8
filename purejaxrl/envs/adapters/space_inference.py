"""Infers and validates an environment's spaces, by tracing its first step."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from purejaxrl._jax.tracing import is_traced
from purejaxrl.dtypes import find_stable_shapes
from purejaxrl.envs.adapters.simulator import Info, Simulator
from purejaxrl.envs.adapters.wrapper_chain import get_legal_actions, list_layers
from purejaxrl.envs.spaces import ActionSpace, Box, Discrete, ObservationLeaf, ObservationSpace
from purejaxrl.errors import ConfigError, summarize_error
from purejaxrl.keys import make_key
from purejaxrl.type_aliases import EnvParams, EnvState, Observation, PyTree, Untyped
from purejaxrl.validation import validate_int

# The wrappers in this module do not change the values of an observation.
_GYMNAX_WRAPPER_MODULE = "gymnax.wrappers.purerl"


class FirstStepShapes(NamedTuple):
    """The traced shapes of a reset and one step, which may differ from the declared spaces."""

    observation: Observation  # from `reset`
    legal_actions: jax.Array | None  # of the initial state
    step_results: tuple[PyTree, ...]


def infer_action_space(simulator: Simulator, params: EnvParams) -> ActionSpace:
    """Returns the simulator's declared action space as a `Discrete` or a `Box`."""
    try:
        space = simulator.action_space(params)
    except NotImplementedError as error:
        raise ConfigError("the environment must define action_space(params)") from error
    if _is_space(space, "Discrete"):
        return Discrete(validate_int("action_space's size", int(space.n)), _get_start(space))
    if _is_space(space, "Box") and jnp.issubdtype(space.dtype, jnp.floating):
        return _convert_box(space)
    raise ConfigError(f"action_space must be Discrete or a Box of floats, got {space!r}")


def infer_observation_space(
    simulator: Simulator, params: EnvParams, observation: Observation
) -> ObservationSpace:
    """Returns the space of a traced `observation`, with the Discrete leaves that are declared."""
    *wrapper_modules, env_module = (type(layer).__module__ for layer in list_layers(simulator))
    is_minatar = env_module.startswith("gymnax.environments.minatar")
    is_binary = is_minatar and set(wrapper_modules) <= {_GYMNAX_WRAPPER_MODULE}
    paths_and_arrays, structure = jax.tree.flatten_with_path(observation)
    leaves = []
    for path, array in paths_and_arrays:
        space = get_declared_space(simulator, params, path)
        leaf = ObservationLeaf(array.shape, np.dtype(bool) if is_binary else array.dtype)
        if _is_space(space, "Discrete"):
            leaf = dataclasses.replace(leaf, categories=int(space.n), start=_get_start(space))
        leaves.append(leaf)
    return ObservationSpace(structure, tuple(leaves))


def get_declared_space(
    simulator: Simulator, params: EnvParams, path: tuple[object, ...]
) -> Untyped:
    """Returns the gymnax space of the observation's leaf at `path`, or None if it is undeclared."""
    try:
        space = simulator.observation_space(params)
    except (AttributeError, NotImplementedError):
        return None
    for entry in path:
        children = getattr(space, "spaces", {})
        items = children.items() if isinstance(children, Mapping) else enumerate(children)
        children = {str(name): child for name, child in items}
        space = children.get(jax.tree_util.keystr((entry,), simple=True))
    return space


@contextlib.contextmanager
def report_trace_errors() -> Iterator[None]:
    """Converts an exception from tracing the environment's code to a `ConfigError`."""
    try:
        yield
    except ConfigError:
        raise
    except Exception as error:
        raise ConfigError(
            "the environment's reset, step or legal_actions fails under jit: "
            + summarize_error(error)
        ) from error


def trace_first_step(
    simulator: Simulator, params: EnvParams, action_space: ActionSpace
) -> FirstStepShapes:
    """Returns the shapes of a reset and one step, with `params` traced as they are in training."""

    def take_first_step(params: EnvParams) -> FirstStepShapes:
        key = make_key(0)
        observation, state = simulator.reset(key, params)
        results = simulator.step(key, state, action_space.zero(), params)
        return FirstStepShapes(observation, get_legal_actions(simulator, state, params), results)

    with report_trace_errors():
        return jax.eval_shape(take_first_step, params)


def trace_stable_shapes(
    simulator: Simulator, params: EnvParams, action_space: ActionSpace
) -> tuple[Observation, EnvState]:
    """Returns the shapes of the observation and state, with dtypes that no step widens."""
    key, action = make_key(0), action_space.zero()

    def trace_step(state: EnvState) -> tuple[PyTree, ...]:
        return jax.eval_shape(lambda *args: simulator.step(*args), key, state, action, params)

    with report_trace_errors():
        observation, state = jax.eval_shape(lambda *args: simulator.reset(*args), key, params)
        return find_stable_shapes(trace_step, observation, state)


def validate_step(shapes: FirstStepShapes, action_space: ActionSpace) -> Info:
    """Returns the shapes of `info`, or raises `ConfigError` if `shapes` violate the contract."""
    observation, mask, results = shapes
    if len(results) != 6 or "final_observation" not in results[-1]:
        raise ConfigError(
            "step must return (obs, state, reward, terminated, truncated, info) with "
            f"info['final_observation'], as in gymnax 1.x; it returned {len(results)} values"
        )
    _, _, *scalars, info = results
    for name, scalar in zip(("reward", "terminated", "truncated"), scalars, strict=True):
        if scalar.size != 1:
            raise ConfigError(f"step's {name} must be a scalar, got shape {scalar.shape}")
    if jax.tree.map(jnp.shape, info["final_observation"]) != jax.tree.map(jnp.shape, observation):
        raise ConfigError("info['final_observation'] must have the shapes of reset's observation")
    if mask is not None and not isinstance(action_space, Discrete):
        raise ConfigError("legal_actions needs a Discrete action_space")
    if mask is not None and (mask.shape != (action_space.size,) or mask.dtype != bool):
        raise ConfigError(
            f"legal_actions must return bool[{action_space.size}], "
            f"got {mask.dtype}{list(mask.shape)}"
        )
    return info


def _is_space(space: object, class_name: str) -> bool:
    """Compares class names, because gymnax 0.x code often includes a copy of the space classes."""
    return any(base.__name__ == class_name for base in type(space).__mro__)


def _get_start(space: object) -> int:
    """Returns the smallest value of a Discrete space, which in Gymnasium can differ from 0."""
    return int(getattr(space, "start", 0))


def _convert_box(space: Untyped) -> Box:
    shape = tuple(int(size) for size in np.ravel(space.shape))
    try:
        low = jnp.full(shape, space.low, jnp.float32).ravel()
        high = jnp.full(shape, space.high, jnp.float32).ravel()
    except ValueError as error:
        raise ConfigError(
            f"action_space has bounds that do not broadcast to its shape {shape}"
        ) from error
    is_ordered = jnp.all(low <= high)
    if not is_traced(is_ordered) and not is_ordered:
        raise ConfigError(f"action_space has a low bound above its high bound: {space!r}")
    return Box(low, high, shape)

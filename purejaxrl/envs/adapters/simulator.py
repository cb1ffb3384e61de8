"""The interface of a simulator: an environment in gymnax's style, which `GymnaxEnv` adapts."""

import dataclasses
from typing import NamedTuple, Protocol

from jax import Array

from purejaxrl.type_aliases import (
    EnvParams,
    EnvState,
    Observation,
    PRNGKey,
    PyTree,
    Setting,
    Untyped,
)

type ConstructorOptions = tuple[tuple[str, Setting], ...]  # hashable keyword arguments
type Info = dict[str, PyTree]
# The results of gymnax 1.x's `step`: observation, state, reward, terminated, truncated and info.
type StepResult = tuple[Observation, EnvState, Array, Array, Array, Info]

# A time limit that no episode reaches. An environment can add to it without overflowing int32.
UNREACHABLE_LIMIT = 2**30


class Simulator(Protocol):
    """The members that every gymnax-style environment has. Optional ones are read by `getattr`."""

    def __hash__(self) -> int:
        """Returns a hash, since a simulator is a static argument of `jit`."""

    @property
    def default_params(self) -> EnvParams:
        """A dataclass of the default parameters."""

    def reset(self, key: PRNGKey, params: EnvParams, /) -> tuple[Observation, EnvState]:
        """Returns the initial observation and state."""

    def step(
        self, key: PRNGKey, state: EnvState, action: Array, params: EnvParams, /
    ) -> tuple[PyTree, ...]:
        """Returns a `StepResult` in gymnax 1.x, or the fields of a `Transition` in gymnax 0.x."""

    def action_space(self, params: EnvParams, /) -> Untyped:
        """Returns a gymnax or Gymnasium space."""

    def observation_space(self, params: EnvParams, /) -> Untyped:
        """Returns a gymnax or Gymnasium space."""


class Transition(NamedTuple):
    """The results of a step with a single `done` flag, as in `step_env` and gymnax 0.x's `step`."""

    observation: Observation
    state: EnvState
    reward: Array
    done: Array  # bool []
    info: Info


def get_field_values(params: EnvParams) -> dict[str, PyTree]:
    """Returns the fields of the dataclass `params` by name, without copying them."""
    return {field.name: getattr(params, field.name) for field in dataclasses.fields(params)}


def replace_limit(params: EnvParams, limit: int | Array = UNREACHABLE_LIMIT) -> EnvParams:
    """Returns `params` with `max_steps_in_episode` set to `limit`."""
    return dataclasses.replace(params, max_steps_in_episode=limit)

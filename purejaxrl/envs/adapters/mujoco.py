"""The adapter for Brax and MuJoCo Playground, whose tasks have the same interface."""

import contextlib
import dataclasses
from collections.abc import Mapping
from typing import Self

import jax
from gymnax.environments import environment, spaces
from jax import Array

from purejaxrl.envs.adapters.auto_reset import AutoResetAdapter
from purejaxrl.envs.adapters.simulator import Transition
from purejaxrl.errors import ConfigError
from purejaxrl.type_aliases import EnvParams, EnvState, Observation, PRNGKey, Untyped
from purejaxrl.validation import validate_bool

_BRAX_EPISODE_LENGTH = 1000


@dataclasses.dataclass(frozen=True)
class MujocoAdapter(AutoResetAdapter):
    """A Brax or Playground task without its suite's wrappers, which reset to one fixed state.

    Attributes:
        task: The unwrapped environment.
        episode_length: The default time limit.
        use_privileged_state: Whether observations include `privileged_state`, the values that a
            real robot cannot measure. It is not recorded, because the saved shapes determine it.
    """

    task: Untyped
    episode_length: int
    use_privileged_state: bool = dataclasses.field(default=False, metadata={"is_recorded": False})

    @classmethod
    def from_task(cls, task: Untyped, use_privileged_state: bool = False) -> Self:
        """Returns an adapter with the time limit of Playground's config, or else Brax's default."""
        if task.unwrapped is not task:
            raise ConfigError("env must be a Brax or Playground environment without wrappers")
        if _get_engine(task) == "warp":
            raise ConfigError(
                f"{type(task).__name__} uses Playground's Warp engine, whose state is shared by "
                "the entire batch, so one environment cannot reset; load it with "
                "config_overrides={'impl': 'jax'}"
            )
        episode_length = _get_config(task).get("episode_length", _BRAX_EPISODE_LENGTH)
        use_privileged_state = validate_bool("use_privileged_state", use_privileged_state)
        return cls(task, episode_length, use_privileged_state)

    @property
    def name(self) -> str:
        """The name of the task's class."""
        return type(self.task).__name__

    @property
    def default_params(self) -> environment.EnvParams:
        """The parameters, which consist of the time limit."""
        return environment.EnvParams(self.episode_length)

    @property
    def default_wrappers(self) -> dict[str, int]:
        """The `action_repeat` of Playground's config, which Playground's wrappers would apply."""
        return {"action_repeat": _get_config(self.task).get("action_repeat", 1)}

    def action_space(self, params: EnvParams) -> spaces.Box:
        """Returns the action space, which is [-1, 1] for each component in both suites."""
        return spaces.Box(-1.0, 1.0, (self.task.action_size,))

    def reset_task(self, key: PRNGKey, params: EnvParams) -> tuple[Observation, EnvState]:
        """Returns the task's initial observation and state."""
        with self._set_precision():
            state = self.task.reset(key)
        return self._filter_observation(state.obs), state

    def step_task(
        self, key: PRNGKey, state: EnvState, action: Array, params: EnvParams
    ) -> Transition:
        """Takes one step, and returns the task's `metrics` as `info`."""
        with self._set_precision():
            state = self.task.step(state, action)
        observation = self._filter_observation(state.obs)
        return Transition(observation, state, state.reward, state.done != 0, dict(state.metrics))

    def _filter_observation(self, observation: Observation) -> Observation:
        if self.use_privileged_state or not isinstance(observation, Mapping):
            return observation
        return {name: value for name, value in observation.items() if name != "privileged_state"}

    def _set_precision(self) -> contextlib.AbstractContextManager[None]:
        """Returns a context with float32 matrix multiplications if the task is Playground's.

        Its physics needs them, and GPUs and TPUs default to a lower precision.
        """
        if _get_engine(self.task) is None:
            return contextlib.nullcontext()
        return jax.default_matmul_precision("highest")


def _get_config(task: Untyped) -> Mapping[str, int]:
    """Returns the config of a Playground task, or an empty mapping for a Brax task."""
    return getattr(task, "_config", {})


def _get_engine(task: Untyped) -> str | None:
    """Returns the MJX implementation of a Playground task, such as "jax", or None for Brax."""
    model = getattr(task, "mjx_model", None)
    return None if model is None else model.impl.value

"""Craftax and Craftax-Classic. Every episode generates a new world."""

import dataclasses
import functools
from collections.abc import Callable

import jax
from gymnax.environments import spaces
from jax import Array

from purejaxrl.envs.adapters.auto_reset import AutoResetAdapter
from purejaxrl.envs.adapters.simulator import UNREACHABLE_LIMIT, Transition
from purejaxrl.errors import import_extra
from purejaxrl.type_aliases import EnvParams, EnvState, Observation, PRNGKey

_TASK_NAMES = {
    "symbolic": "Craftax-Symbolic-v1",
    "pixels": "Craftax-Pixels-v1",
    "classic-symbolic": "Craftax-Classic-Symbolic-v1",
    "classic-pixels": "Craftax-Classic-Pixels-v1",
}


def get_factories() -> dict[str, Callable[..., "Craftax"]]:
    """Returns the factory of each task, both by its short name and by its name in Craftax."""
    names = _TASK_NAMES | {name: name for name in _TASK_NAMES.values()}
    return {alias: functools.partial(Craftax, name) for alias, name in names.items()}


class Craftax(AutoResetAdapter):
    """A Craftax task, whose parameter `max_timesteps` is renamed to `max_steps_in_episode`."""

    reset_fraction = 1 / 128  # Episodes are long, and a reset costs as much as dozens of steps.

    def __init__(self, name: str, /) -> None:
        # Craftax requires pygame for its interactive player only. It has no Python 3.14 build.
        module = import_extra("craftax.craftax_env", None, "--no-deps craftax imageio")
        self.task = module.make_craftax_env_from_name(name, auto_reset=False)
        values = dataclasses.asdict(self.task.default_params)
        values["max_steps_in_episode"] = values.pop("max_timesteps")
        params_class = dataclasses.make_dataclass("CraftaxParams", values, frozen=True)
        package = "craftax_classic" if "Classic" in name else "craftax"
        achievements = import_extra(f"craftax.{package}.constants").Achievement
        info_names = [f"Achievements/{achievement.name.lower()}" for achievement in achievements]
        self.episode_info = ("score", *info_names)
        self.default_params = jax.tree_util.register_dataclass(params_class)(**values)

    def action_space(self, params: EnvParams) -> spaces.Discrete:
        """Returns the action space. Every action is always legal."""
        return spaces.Discrete(self.task.num_actions)

    def reset_task(self, key: PRNGKey, params: EnvParams) -> tuple[Observation, EnvState]:
        """Generates a world, and returns its initial observation and state."""
        return self.task.reset_env(key, self._to_task_params(params))

    def step_task(
        self, key: PRNGKey, state: EnvState, action: Array, params: EnvParams
    ) -> Transition:
        """Takes one step. Craftax's `done` includes the time limit, so it is recomputed."""
        task_params = self._to_task_params(params)
        observation, state, reward, _, info = self.task.step_env(key, state, action, task_params)
        unlimited_params = task_params.replace(max_timesteps=UNREACHABLE_LIMIT)
        terminated = self.task.is_terminal(state, unlimited_params)
        return Transition(observation, state, reward, terminated, info)

    def _to_task_params(self, params: EnvParams) -> EnvParams:
        values = dict(vars(params))
        values["max_timesteps"] = values.pop("max_steps_in_episode")
        return self.task.default_params.replace(**values)

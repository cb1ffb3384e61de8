"""The base classes of wrappers and of their states."""

import dataclasses

from flax import struct
from jax import Array

from purejaxrl.envs.base import Env, TimeStep, View
from purejaxrl.type_aliases import EnvState, PRNGKey, Setting, Untyped


class WrapperState(struct.PyTreeNode):
    """The base class of wrapper states."""

    inner: EnvState  # the state of the wrapped environment


@dataclasses.dataclass(frozen=True)
class Wrapper(Env):
    """An environment that delegates to `env` every member that a subclass does not override."""

    env: Env

    def __getattr__(self, name: str) -> Untyped:
        return getattr(object.__getattribute__(self, "env"), name)

    @property
    def episode_info(self) -> tuple[str, ...]:  # type: ignore[override]
        """The entries of `info` to average over episodes."""
        return self.env.episode_info

    @property
    def settings(self) -> dict[str, Setting]:
        """The arguments of `make` that add this wrapper, which are its fields other than `env`."""
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)[1:]}

    @property
    def max_steps(self) -> Array | int:
        """The time limit of the wrapped environment, which may be traced."""
        return self.env.max_steps

    def reset(self, key: PRNGKey) -> tuple[EnvState, View]:
        """Returns the initial state and view of the wrapped environment."""
        return self.env.reset(key)

    def step(self, key: PRNGKey, state: EnvState, action: Array) -> tuple[EnvState, TimeStep]:
        """Returns the next state and time step of the wrapped environment."""
        return self.env.step(key, state, action)

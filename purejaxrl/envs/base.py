"""The environment interface, and the types that it returns to agents."""

import abc
import dataclasses

from flax import struct
from jax import Array

from purejaxrl.envs.spaces import ActionSpace, ObservationSpace
from purejaxrl.errors import ConfigError
from purejaxrl.games import Game
from purejaxrl.type_aliases import EnvState, Observation, PRNGKey, RecurrentState, Untyped


def static_field() -> Untyped:
    """Returns a dataclass field that is part of the pytree's structure instead of a leaf."""
    return dataclasses.field(metadata={"static": True})


class View(struct.PyTreeNode):
    """The input of a policy: an observation, with its action mask and recurrent hidden state.

    Attributes:
        observation: A pytree of arrays, in the dtypes of the observation space.
        legal_actions: bool `[A]`, true for each legal action, or None if there is no mask.
        memory: A recurrent policy's hidden state from before this observation. Environments
            leave it None.
    """

    observation: Observation
    legal_actions: Array | None = None
    memory: RecurrentState = None


class TimeStep(struct.PyTreeNode):
    """The result of one action. At most one of `terminated` and `truncated` is true.

    Attributes:
        view: The next input of the policy. At the end of an episode it is the first view of the
            next episode.
        final_view: The view from before any reset. Bootstrap from it, unless `terminated`.
        reward: float32 `[]`.
        terminated: bool `[]`, whether the episode reached a terminal state.
        truncated: bool `[]`, whether the time limit ended the episode.
        info: The scalars to log, by name.
    """

    view: View
    final_view: View
    reward: Array
    terminated: Array
    truncated: Array
    info: dict[str, Array]

    @property
    def ended(self) -> Array:
        """Whether the episode terminated or was truncated, as bool `[]`."""
        return self.terminated | self.truncated


class Env(abc.ABC):
    """One unbatched environment that resets automatically. Create one with `prl.make`.

    It is a pytree whose leaves are its parameters, so it can be passed to `jit` and `vmap`.

    Attributes:
        name: The environment's name, such as "CartPole-v1".
        observation_space: The structure, shapes and dtypes of an observation.
        action_space: A `Discrete` or a `Box`.
        time_limit: The maximum episode length in agent steps, as a Python int that can be used
            in a shape. It is None if `make` received the limit as a tracer.
        truncation_is_terminal: Whether reaching the time limit is reported as a termination.
        episode_info: The entries of `TimeStep.info` to average over episodes instead of steps.
    """

    name: str
    observation_space: ObservationSpace
    action_space: ActionSpace
    time_limit: int | None
    truncation_is_terminal: bool
    episode_info: tuple[str, ...] = ()

    @property
    @abc.abstractmethod
    def max_steps(self) -> Array | int:
        """The maximum episode length in agent steps. Unlike `time_limit`, it may be traced."""

    @abc.abstractmethod
    def reset(self, key: PRNGKey) -> tuple[EnvState, View]:
        """Starts an episode.

        Args:
            key: A PRNG key.

        Returns:
            The initial state and the initial view.
        """

    @abc.abstractmethod
    def step(self, key: PRNGKey, state: EnvState, action: Array) -> tuple[EnvState, TimeStep]:
        """Takes one action, and resets if the episode ends.

        Args:
            key: A PRNG key.
            state: The state from `reset` or from the previous `step`.
            action: An action in the environment's units, as `action_space.scale` returns it:
                int32 `[]` for a `Discrete`, or floats of `action_space.shape` for a `Box`.

        Returns:
            The next state and the `TimeStep`.
        """


def validate_env(env: object) -> None:
    """Raises `ConfigError` unless `env` is an `Env`, which a name or a gymnax object is not."""
    if isinstance(env, Game):
        raise ConfigError(f"{env.name} is a two-player game; only AlphaZero and arena take those")
    if not isinstance(env, Env):
        raise ConfigError(f"env must come from prl.make(...), got a {type(env).__name__}")

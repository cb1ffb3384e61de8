"""A pool of scripted opponents, from which a repeated game samples one per episode."""

import dataclasses
import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from purejaxrl.envs.adapters.gymnax import GymnaxEnv
from purejaxrl.envs.base import Env, validate_env
from purejaxrl.envs.wrappers.config import unwrap_env
from purejaxrl.errors import ConfigError, make_unknown_name_error, summarize_error
from purejaxrl.type_aliases import PRNGKey, PyTree


class OpponentInput(NamedTuple):
    """The first argument of an opponent function. In the first round, every field is zero.

    Attributes:
        round: int32 `[]`, the number of completed rounds.
        own: The opponent's previous move, as both players observed it.
        other: The learner's previous move, as both players observed it.
        memory: int32 `[]`, the state that the opponent returned in the previous round.
    """

    round: Array
    own: Array
    other: Array
    memory: Array


type OpponentOutput = tuple[ArrayLike | Sequence[ArrayLike], ArrayLike]  # move and next memory
# The second argument is the parameters in the prisoner's dilemma, and a key in Hotelling's game.
type Opponent = Callable[[OpponentInput, PyTree], OpponentOutput]
type OpponentsSetting = str | Opponent | list[str | Opponent] | tuple[str | Opponent, ...]


@dataclasses.dataclass(frozen=True)
class OpponentPool:
    """Opponents by index. One that is listed twice is sampled twice as often.

    Attributes:
        names: The name of each opponent.
        rules: The function of each opponent.
    """

    names: tuple[str, ...]
    rules: tuple[Opponent, ...]

    @classmethod
    def from_setting(cls, opponents: OpponentsSetting, registry: Mapping[str, Opponent]) -> Self:
        """Returns the pool of `opponents`: a name in `registry`, a function, or a list of those."""
        entries = opponents if isinstance(opponents, list | tuple) else [opponents]
        if not entries or not all(isinstance(entry, str) or callable(entry) for entry in entries):
            raise ConfigError(f"opponents must be a list of names or functions, got {opponents!r}")
        names, rules = zip(*(_resolve_opponent(entry, registry) for entry in entries), strict=True)
        return cls(names, rules)

    def sample_index(self, key: PRNGKey) -> Array:
        """Returns the int32 `[]` index of a uniformly sampled opponent."""
        if len(self.rules) == 1:
            return jnp.int32(0)
        return (jax.random.uniform(key, dtype=jnp.float32) * len(self.rules)).astype(jnp.int32)

    def compute_move(
        self, index: Array | int, inputs: OpponentInput, context: PyTree
    ) -> tuple[Array, Array]:
        """Returns the float32 move and int32 next memory of `rules[index](inputs, context)`."""
        # Under `vmap` a switch would evaluate every rule too, and each has only a few operations.
        outputs = (self._call_rule(rule, inputs, context) for rule in self.rules)
        moves, memories = zip(*outputs, strict=True)
        index = jnp.int32(index)
        return jax.lax.select_n(index, *moves), jax.lax.select_n(index, *memories)

    def _call_rule(
        self, rule: Opponent, inputs: OpponentInput, context: PyTree
    ) -> tuple[Array, Array]:
        try:
            move, memory = rule(inputs, context)
            move = jnp.asarray(move, jnp.float32).reshape(inputs.own.shape)
            memory = jnp.asarray(memory).reshape(())
            if jnp.issubdtype(memory.dtype, jnp.floating):
                raise TypeError("the memory must be an integer")
        except Exception as error:
            raise ConfigError(
                f"opponents: {self.names[self.rules.index(rule)]} must take two arguments and "
                f"return (move of shape {inputs.own.shape}, memory) under jit: "
                + summarize_error(error)
            ) from error
        return move, memory.astype(jnp.int32)


def get_unwrapped_game(env: Env, game_class: type) -> GymnaxEnv:
    """Returns `env` without its wrappers, or raises `ConfigError` if it is not a `game_class`."""
    validate_env(env)
    unwrapped, _ = unwrap_env(env)
    if not isinstance(getattr(unwrapped, "simulator", None), game_class):
        raise ConfigError(f"env must be {game_class().name}, got {env.name}")
    return unwrapped


def _resolve_opponent(
    opponent: str | Opponent, registry: Mapping[str, Opponent]
) -> tuple[str, Opponent]:
    if callable(opponent):
        return getattr(opponent, "__name__", type(opponent).__name__), opponent
    for name, rule in registry.items():
        if _normalize_name(name) == _normalize_name(opponent):
            return name, rule
    raise make_unknown_name_error("opponent", opponent, registry)


def _normalize_name(name: str) -> str:
    return re.sub(r"[\s_-]", "", name).casefold()

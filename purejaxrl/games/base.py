"""The interface of two-player games. `A` counts actions, and a board is `H` by `W` cells."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from purejaxrl.errors import ConfigError, summarize_error
from purejaxrl.type_aliases import EnvState


class Symmetries(NamedTuple):
    """The `S` symmetries of a game, as permutations. The first must be the identity.

    Under symmetry `s`, entry `i` of the result is entry `permutation[s, i]` of the input.

    Attributes:
        cells: `int[S, H * W]`, permutations of the cells of an `[H, W, ...]` observation.
        actions: `int[S, A]`, the corresponding permutations of the actions.
    """

    cells: np.ndarray
    actions: np.ndarray

    def transform_observations(self, observations: Array, symmetry_index: Array) -> Array:
        """Applies one symmetry to each observation.

        Args:
            observations: `[B, H, W, ...]` observations.
            symmetry_index: `int[B]`, from 0 to `S - 1`.

        Returns:
            The `[B, H, W, ...]` transformed observations.
        """
        cells = observations.reshape(len(observations), self.cells.shape[1], -1)
        source_index = jnp.asarray(self.cells)[symmetry_index][..., None]
        cells = jnp.take_along_axis(cells, source_index, 1, mode="promise_in_bounds")
        return cells.reshape(observations.shape)

    def transform_actions(self, values: Array, symmetry_index: Array) -> Array:
        """Applies one symmetry to each row of per-action values.

        Args:
            values: `[B, A]` values, such as probabilities or an action mask.
            symmetry_index: `int[B]`, from 0 to `S - 1`.

        Returns:
            The `[B, A]` transformed values.
        """
        source_index = jnp.asarray(self.actions)[symmetry_index]
        return jnp.take_along_axis(values, source_index, 1, mode="promise_in_bounds")


class Game(struct.PyTreeNode, kw_only=True):
    """A deterministic zero-sum game of perfect information between players 0 and 1.

    A subclass implements `max_plies`, `start`, `legal_actions`, `step`, `mover`, `ended`, `result`
    and `observe`. Each method takes a single state, which is any pytree of arrays; use `jax.vmap`
    for a batch. A pass is an action, and a player may move twice in a row. Fields are traced, so
    one that sets a shape needs `flax.struct.field(pytree_node=False)`.

    Attributes:
        opponent: The opponent in evaluation: random, greedy, uct, or uct:SIMULATIONS.
    """

    opponent: str = struct.field(pytree_node=False, default="uct")

    @property
    def name(self) -> str:
        """The name used in titles and to look up presets. The default is the class name."""
        return type(self).__name__

    @property
    def num_actions(self) -> int:
        """The number of actions, `A`. An action is an int32 scalar from 0 to `A - 1`."""
        return jax.eval_shape(lambda: self.legal_actions(self.start())).shape[0]

    @property
    def max_plies(self) -> int:
        """An upper bound on the length of a game, in plies (single moves, including passes)."""
        raise NotImplementedError

    def start(self) -> EnvState:
        """Returns the initial state."""
        raise NotImplementedError

    def legal_actions(self, state: EnvState) -> Array:
        """Computes the action mask.

        Args:
            state: A game state.

        Returns:
            `bool[A]`, true where an action is legal. At least one is true until the game ends.
        """
        raise NotImplementedError

    def step(self, state: EnvState, action: Array) -> EnvState:
        """Plays one move.

        It may also be called with an illegal action, or after the end of the game. That result is
        discarded.

        Args:
            state: A game state.
            action: `int32[]`, the action of the player to move.

        Returns:
            The next state.
        """
        raise NotImplementedError

    def mover(self, state: EnvState) -> Array:
        """Identifies the player to move.

        Args:
            state: A game state.

        Returns:
            `int[]`, 0 or 1.
        """
        raise NotImplementedError

    def ended(self, state: EnvState) -> Array:
        """Tests for the end of the game.

        Args:
            state: A game state.

        Returns:
            `bool[]`, true if `state` is terminal.
        """
        raise NotImplementedError

    def result(self, state: EnvState) -> Array:
        """Computes the result of a game that has ended.

        Args:
            state: A game state. The result is ignored unless it is terminal.

        Returns:
            `[]`, 1 if player 0 won, 0 for a draw, and -1 if player 1 won.
        """
        raise NotImplementedError

    def observe(self, state: EnvState) -> Array:
        """Computes the network's input.

        Args:
            state: A game state.

        Returns:
            One array that describes the position from the perspective of the player to move.
        """
        raise NotImplementedError

    def margin(self, state: EnvState) -> Array:
        """Computes player 0's lead, which is the greedy player's heuristic.

        Args:
            state: A game state.

        Returns:
            `[]`, by default `result` for a terminal state and 0 for any other.
        """
        return jnp.where(self.ended(state), self.result(state), 0)

    def symmetries(self) -> Symmetries | None:
        """Returns the symmetries to use for data augmentation. The default is `None`."""
        return None

    def board(self, state: EnvState) -> Array:
        """Computes the board for rendering.

        Args:
            state: A game state.

        Returns:
            `int[H, W]`, 1 for a piece of player 0, -1 for one of player 1, and 0 for an empty cell.

        Raises:
            ConfigError: If the game does not implement this method.
        """
        raise ConfigError(f"{self.name} cannot be rendered, because it does not implement board()")

    def action_names(self) -> list[str]:
        """Returns the `A` names for displaying and typing moves. The default is their indices."""
        return [str(action) for action in range(self.num_actions)]

    def starts(self, count: int) -> EnvState:
        """Creates a batch of initial states.

        Args:
            count: The batch size.

        Returns:
            The result of `start`, with a leading axis of size `count` on every leaf.
        """
        return jax.vmap(self.start, axis_size=count)()

    def side(self, state: EnvState) -> Array:
        """Computes the sign that converts a value for player 0 to a value for the player to move.

        Args:
            state: A game state.

        Returns:
            `float32[]`, 1 if player 0 is to move, and -1 if player 1 is.
        """
        return (1 - 2 * self.mover(state)).astype(jnp.float32)


def validate_game(game: object, caller_name: str) -> None:
    """Raises `ConfigError`, naming `caller_name`, unless `game` is a `Game` that can be traced."""
    if not isinstance(game, Game):
        actual = f"the single-agent {game.name}" if hasattr(game, "name") else repr(game)
        raise ConfigError(f"{caller_name} needs a two-player game such as othello, not {actual}")
    try:
        _call_required_members.eval_shape(game)
    except ConfigError:
        raise
    except Exception as error:
        raise ConfigError(
            f"{game.name} fails under jit: {summarize_error(error)}. A field that sets a shape or "
            "max_plies needs flax.struct.field(pytree_node=False)"
        ) from error


@jax.jit  # never compiled; `jit` only caches the trace
def _call_required_members(game: Game) -> list[Array]:
    """Plays one ply, and calls every other required member of `game` on the resulting state."""
    state = game.step(game.start(), jnp.int32(0))
    methods = game.legal_actions, game.mover, game.ended, game.result, game.observe
    return [jnp.zeros(game.max_plies), *(method(state) for method in methods)]


def get_square_names(size: int) -> list[str]:
    """Returns the names of the squares of a `size` by `size` board in row-major order: a1, b1..."""
    return [f"{'abcdefgh'[column]}{row + 1}" for row in range(size) for column in range(size)]

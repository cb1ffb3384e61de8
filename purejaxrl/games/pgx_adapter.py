"""An adapter from pgx's two-player games of perfect information to the `Game` interface."""

import functools
import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from purejaxrl.errors import import_extra, resolve_name
from purejaxrl.games.base import Game, Symmetries, get_square_names
from purejaxrl.type_aliases import EnvState, Untyped

# The supported games, each with its maximum length under pgx's rules.
PGX_MAX_PLIES = {
    "animal_shogi": 256,
    "chess": 512,
    "connect_four": 42,
    "gardner_chess": 256,
    "go_9x9": 162,
    "go_19x19": 722,
    "hex": 122,
    "othello": 122,
    "shogi": 512,
    "tic_tac_toe": 9,
}
# The games that can be rendered, because their observation is one plane of pieces per player.
_RENDERABLE_ACTION_NAMES = {
    "connect_four": list("abcdefg"),
    "othello": [*get_square_names(8), "pass"],
    "tic_tac_toe": get_square_names(3),
}


class PgxGame(Game, kw_only=True):
    """A game from pgx. Its states are pgx's states, and player 0 always moves first.

    Attributes:
        id: The name of the game in pgx.
        opponent: The opponent in evaluation: random, greedy, uct, or uct:SIMULATIONS.

    Raises:
        ConfigError: If `id` is not a supported game, or pgx is not installed.
    """

    id: str = struct.field(pytree_node=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "id", resolve_name("two-player pgx game", self.id, PGX_MAX_PLIES))
        _load_game(self.id)

    @property
    def name(self) -> str:
        """The name that `prl.make` takes, such as pgx/connect_four."""
        return f"pgx/{self.id}"

    @property
    def max_plies(self) -> int:
        """The maximum length of a game under pgx's rules."""
        return PGX_MAX_PLIES[self.id]

    def start(self) -> EnvState:
        """Returns the initial state."""
        return jax.tree.map(jnp.asarray, _load_game(self.id).initial_state)

    def legal_actions(self, state: EnvState) -> Array:
        """Returns the `bool[A]` mask of legal actions."""
        return state.legal_action_mask

    def step(self, state: EnvState, action: Array) -> EnvState:
        """Returns the state after the legal `action`."""
        return _load_game(self.id).env.step(state, jnp.asarray(action, jnp.int32))

    def mover(self, state: EnvState) -> Array:
        """Returns the player to move, 0 or 1."""
        return state.current_player

    def ended(self, state: EnvState) -> Array:
        """Returns whether pgx has terminated or truncated the game."""
        return state.terminated | state.truncated

    def result(self, state: EnvState) -> Array:
        """Returns player 0's reward for the last move."""
        return state.rewards[0]

    def observe(self, state: EnvState) -> Array:
        """Returns pgx's observation for the player to move."""
        return state.observation

    def board(self, state: EnvState) -> Array:
        """Returns the `int[H, W]` board, or raises `ConfigError` if the game is not renderable."""
        if self.id not in _RENDERABLE_ACTION_NAMES:
            return super().board(state)
        mover_pieces, opponent_pieces = jnp.moveaxis(state.observation.astype(jnp.int32), -1, 0)
        return (mover_pieces - opponent_pieces) * (1 - 2 * state.current_player)

    def action_names(self) -> list[str]:
        """Returns column or square names for a renderable game, and otherwise action indices."""
        return _RENDERABLE_ACTION_NAMES.get(self.id) or super().action_names()

    def symmetries(self) -> Symmetries | None:
        """Returns the left-right reflection for Connect Four, and `None` for the other games."""
        if self.id != "connect_four":
            return None
        grid, columns = np.arange(42, dtype=np.int32).reshape(6, 7), np.arange(7, dtype=np.int32)
        cells = np.array([grid.ravel(), grid[:, ::-1].ravel()])
        return Symmetries(cells, np.array([columns, columns[::-1]]))


class _LoadedGame(NamedTuple):
    env: Untyped
    initial_state: EnvState


@functools.cache
def _load_game(game_id: str) -> _LoadedGame:
    """Returns pgx's environment, and an initial state in which player 0 is to move."""
    with jax.ensure_compile_time_eval():
        env = import_extra("pgx", "pgx").make(game_id)
        # pgx samples the first player, so this tries seeds until that is player 0.
        states = map(jax.jit(env.init), map(jax.random.key, itertools.count()))
        initial_state = next(state for state in states if state.current_player == 0)
        return _LoadedGame(env, jax.device_get(initial_state))

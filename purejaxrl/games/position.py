"""A single game state with a Python interface, for interactive play, GTP and rendering."""

import dataclasses
import functools
from collections.abc import Iterable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from purejaxrl.errors import ConfigError
from purejaxrl.games.base import Game
from purejaxrl.type_aliases import EnvState, Setting

COLOURS = ("black", "white")  # indexed by player


class _StateSummary(NamedTuple):
    ended: Array
    mover: Array
    margin: Array
    action_mask: Array


@dataclasses.dataclass(frozen=True)
class Position:
    """A game state and its move history. It validates moves, so it cannot be traced.

    Attributes:
        game: The game.
        state: The current state.
        moves: The actions that led to `state`.
    """

    game: Game
    state: EnvState
    moves: tuple[int, ...] = ()

    @classmethod
    def start(cls, game: Game) -> Self:
        """Returns the initial position of `game`."""
        return cls(game, game.start())

    @classmethod
    def replay(cls, game: Game, moves: Iterable[Setting]) -> list[Self]:
        """Plays a sequence of moves from the initial position.

        Args:
            game: The game.
            moves: Action indices or action names. An index of -1 is padding, and is skipped.

        Returns:
            The initial position, followed by the position after each move.

        Raises:
            ConfigError: If a move is unknown or illegal.
        """
        positions = [cls.start(game)]
        for move in moves:
            if isinstance(move, str) or move != -1:
                positions.append(positions[-1].apply_move(move))
        return positions

    @functools.cached_property
    def _summary(self) -> _StateSummary:
        return jax.device_get(_summarize_state(self.game, self.state))

    @property
    def ended(self) -> bool:
        """Whether the game is over."""
        return bool(self._summary.ended)

    @property
    def mover(self) -> int:
        """The player to move, 0 or 1."""
        return int(self._summary.mover)

    @property
    def margin(self) -> float:
        """Player 0's lead, as `Game.margin` defines it."""
        return float(self._summary.margin)

    @property
    def legal_actions(self) -> list[int]:
        """The legal actions in increasing order, or an empty list if the game is over."""
        return [] if self.ended else np.flatnonzero(self._summary.action_mask).tolist()

    @property
    def must_pass(self) -> bool:
        """Whether the only legal action is to pass."""
        return [self.game.action_names()[action] for action in self.legal_actions] == ["pass"]

    def parse_move(self, move: Setting) -> int:
        """Converts a legal move to its action index.

        Args:
            move: An action index, or an action name in any letter case.

        Returns:
            The action index.

        Raises:
            ConfigError: If `move` is unknown or illegal. The message lists the legal moves.
        """
        names = self.game.action_names()
        if isinstance(move, str):
            casefolded_names = [name.casefold() for name in names]
            move_name = move.strip().casefold()
            action = casefolded_names.index(move_name) if move_name in casefolded_names else -1
        else:
            is_integer = np.ndim(move) == 0 and np.asarray(move).dtype.kind in "iu"
            action = int(move) if is_integer else -1
        if action in self.legal_actions:
            return action
        is_in_range = 0 <= action < len(names)
        reason = f"{names[action]} is illegal" if is_in_range else f"{move!r} is not a move"
        legal_names = ", ".join(names[legal_action] for legal_action in self.legal_actions)
        hint = f"choose from {legal_names}" if self.legal_actions else "the game is over"
        raise ConfigError(f"{reason}; {hint}")

    def apply_move(self, move: Setting) -> Self:
        """Returns the position after an action index or name; raises `ConfigError` if illegal."""
        action = self.parse_move(move)
        next_state = _step_game(self.game, self.state, action)
        return type(self)(self.game, next_state, (*self.moves, action))

    def get_board_and_moves(self) -> tuple[np.ndarray, dict[tuple[int, int], int]]:
        """Returns the `[H, W]` board, and a map from (row, column) to the move that fills it."""
        board, next_boards = jax.device_get(_compute_boards(self.game, self.state))
        is_filled = (board == 0) & (next_boards[self.legal_actions] != 0)
        return board, {
            (int(row), int(column)): self.legal_actions[legal_index]
            for legal_index, row, column in np.argwhere(is_filled)
        }

    def format_status(self) -> str:
        """Returns a line with each colour's piece count, and the player to move or the result."""
        board, _ = self.get_board_and_moves()
        counts = f"black {(board > 0).sum()}, white {(board < 0).sum()}"
        if not self.ended:
            return f"{counts}; {COLOURS[self.mover]} to move"
        result = float(self.game.result(self.state))
        return f"{counts}; {COLOURS[result < 0]} wins" if result else f"{counts}; a draw"


@jax.jit
def _summarize_state(game: Game, state: EnvState) -> _StateSummary:
    return _StateSummary(
        game.ended(state), game.mover(state), game.margin(state), game.legal_actions(state)
    )


@jax.jit
def _step_game(game: Game, state: EnvState, action: Array) -> EnvState:
    return game.step(state, action)


@jax.jit
def _compute_boards(game: Game, state: EnvState) -> tuple[Array, Array]:
    """Returns the `[H, W]` board, and the `[A, H, W]` boards after each action."""
    actions = jnp.arange(game.num_actions, dtype=jnp.int32)
    return game.board(state), jax.vmap(lambda action: game.board(game.step(state, action)))(actions)

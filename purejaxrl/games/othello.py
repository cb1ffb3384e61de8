"""Othello on bitboards. A smaller board occupies the top left corner of the 8x8 bitboard."""

import functools
import operator

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from purejaxrl.errors import ConfigError
from purejaxrl.games.base import Game, Symmetries, get_square_names
from purejaxrl.games.bitboard import BOARD_SIZE, NO_SQUARE, Bitboard
from purejaxrl.validation import validate_bool, validate_int

# The offsets of the square index in the eight directions.
_DIRECTIONS = tuple(
    sign * offset for offset in (1, BOARD_SIZE - 1, BOARD_SIZE, BOARD_SIZE + 1) for sign in (1, -1)
)
# A disc in the first or last column can be flanked only vertically. Masking those columns in the
# other directions prevents a line from wrapping round to the next row.
_INNER_COLUMNS = Bitboard.from_squares(
    square for square in range(BOARD_SIZE**2) if 0 < square % BOARD_SIZE < BOARD_SIZE - 1
)


class OthelloState(struct.PyTreeNode):
    """An Othello position, from the perspective of the player to move.

    Attributes:
        own: The discs of the player to move.
        other: The discs of the opponent.
        moves: The squares on which the player to move can place a disc.
        replies: The squares on which the opponent could place a disc in this position.
        mover: `int32[]`, the player to move: 0 for black, and 1 for white.
    """

    own: Bitboard
    other: Bitboard
    moves: Bitboard
    replies: Bitboard
    mover: Array


class Othello(Game, kw_only=True):
    """Othello on a 4x4, 6x6 or 8x8 board. Black is player 0.

    Action `size * row + column` places a disc, with a1 at the top left. Action `size**2` passes.

    Attributes:
        size: The side length of the board: 4, 6 or 8.
        show_moves: Whether the observation includes each player's legal moves as two more planes.
        opponent: The opponent in evaluation: random, greedy, uct, or uct:SIMULATIONS.

    Raises:
        ConfigError: If `size` or `show_moves` is invalid.
    """

    size: int = struct.field(pytree_node=False, default=8)
    show_moves: bool = struct.field(pytree_node=False, default=True)

    def __post_init__(self) -> None:
        if (size := validate_int("size", self.size)) not in (4, 6, 8):
            raise ConfigError(f"Othello's size must be 4, 6 or 8, got {size}")
        object.__setattr__(self, "size", size)
        validate_bool("show_moves", self.show_moves)

    @property
    def name(self) -> str:
        """The name that `prl.make` takes: othello, othello-6x6 or othello-4x4."""
        return "othello" if self.size == BOARD_SIZE else f"othello-{self.size}x{self.size}"

    @property
    def num_actions(self) -> int:
        """The number of actions: one for each square, and one to pass."""
        return self.size**2 + 1

    @property
    def max_plies(self) -> int:
        """Twice the number of initially empty squares, as at most one pass precedes each disc."""
        return 2 * (self.size**2 - 4)

    def start(self) -> OthelloState:
        """Returns the standard initial position, in which black has d5 and e4 on an 8x8 board."""
        top_left = (self.size // 2 - 1) * (BOARD_SIZE + 1)  # of the four central squares
        black = Bitboard.from_squares([top_left + 1, top_left + BOARD_SIZE])
        white = Bitboard.from_squares([top_left, top_left + BOARD_SIZE + 1])
        with jax.ensure_compile_time_eval():
            return self._build_state(black, white, jnp.int32(0))

    def legal_actions(self, state: OthelloState) -> Array:
        """Returns the `bool[A]` mask. A pass is legal if no square is, including after the end."""
        squares = np.append(self._squares, NO_SQUARE)
        return state.moves.contains(squares) | (squares == NO_SQUARE) & ~state.moves.any()

    @jax.jit  # caches the trace, which has about a thousand operations
    def step(self, state: OthelloState, action: Array) -> OthelloState:
        """Returns the state after the legal `action`."""
        action = jnp.asarray(action, jnp.int32)
        new_disc = Bitboard.from_square(action + action // self.size * (BOARD_SIZE - self.size))
        gained_discs = new_disc = new_disc.keep_if(action < self.size**2)
        for line, direction in zip(_find_lines(new_disc, state.other), _DIRECTIONS, strict=True):
            is_flanked = (line.shift_squares(direction) & state.own).any()
            gained_discs |= line.keep_if(is_flanked)
        # The players exchange roles in the next state.
        mover_discs, opponent_discs = jax.lax.optimization_barrier(
            (state.other & ~gained_discs, state.own | gained_discs)
        )
        return self._build_state(mover_discs, opponent_discs, 1 - state.mover)

    def mover(self, state: OthelloState) -> Array:
        """Returns 0 if black is to move, and 1 if white is."""
        return state.mover

    def ended(self, state: OthelloState) -> Array:
        """Returns whether neither player can place a disc."""
        return ~(state.moves | state.replies).any()

    def result(self, state: OthelloState) -> Array:
        """Returns 1 if black has more discs, -1 if white has more, and 0 for a draw."""
        return jnp.sign(self.margin(state)).astype(jnp.float32)

    def margin(self, state: OthelloState) -> Array:
        """Returns the number of black discs minus the number of white discs."""
        return (state.own.count_squares() - state.other.count_squares()) * (1 - 2 * state.mover)

    def observe(self, state: OthelloState) -> Array:
        """Computes the observation of the player to move.

        Args:
            state: A game state.

        Returns:
            `bool[size, size, C]` planes: the discs of the player to move, those of the opponent,
            and with `show_moves` the legal moves of each, in the same order.
        """
        planes = [state.own, state.other]
        if self.show_moves:
            planes += [state.moves, state.replies]
        # The planes are interleaved in a flat array, because a short last axis does not vectorise.
        squares = np.repeat(self._squares, len(planes))
        plane_indices = np.tile(np.arange(len(planes)), self.size**2)
        flat_planes = (
            plane.contains(np.where(plane_indices == plane_index, squares, NO_SQUARE))
            for plane_index, plane in enumerate(planes)
        )
        return functools.reduce(operator.or_, flat_planes).reshape(self.size, self.size, -1)

    def board(self, state: OthelloState) -> Array:
        """Returns `int[size, size]`: 1 for a black disc, -1 for a white disc, and 0 for none."""
        discs = state.own.contains(self._squares).astype(jnp.int32)
        discs -= state.other.contains(self._squares)
        return (discs * (1 - 2 * state.mover)).reshape(self.size, self.size)

    def symmetries(self) -> Symmetries:
        """Returns the eight rotations and reflections. Each maps the pass action to itself."""
        grid = np.arange(self.size**2, dtype=np.int32).reshape(self.size, self.size)
        cells = np.array(
            [np.rot90(board, turns).ravel() for board in (grid, grid.T) for turns in range(4)]
        )
        return Symmetries(cells, np.pad(cells, [(0, 0), (0, 1)], constant_values=self.size**2))

    def action_names(self) -> list[str]:
        """Returns the square names a1, b1 and so on, followed by "pass"."""
        return [*get_square_names(self.size), "pass"]

    @property
    def _squares(self) -> np.ndarray:
        """The bitboard index of each square of this board, in action order."""
        grid = np.arange(BOARD_SIZE**2).reshape(BOARD_SIZE, BOARD_SIZE)
        return grid[: self.size, : self.size].ravel()

    def _build_state(
        self, mover_discs: Bitboard, opponent_discs: Bitboard, mover: Array
    ) -> OthelloState:
        """Returns the state with these discs, including the legal moves of both players."""
        empty_squares = ~(mover_discs | opponent_discs) & Bitboard.from_squares(self._squares)
        state = OthelloState(
            own=mover_discs,
            other=opponent_discs,
            moves=_find_flanking_squares(mover_discs, opponent_discs) & empty_squares,
            replies=_find_flanking_squares(opponent_discs, mover_discs) & empty_squares,
            mover=mover,
        )
        return jax.lax.optimization_barrier(state)


def _find_lines(origins: Bitboard, discs: Bitboard) -> list[Bitboard]:
    """Returns, for each direction, the contiguous lines of `discs` that start next to `origins`."""
    lines = []
    for direction in _DIRECTIONS:
        flankable = discs if abs(direction) == BOARD_SIZE else discs & _INNER_COLUMNS
        pairs = flankable & flankable.shift_squares(direction)
        line = flankable & origins.shift_squares(direction)
        line |= flankable & line.shift_squares(direction)
        for _ in range(2):  # two more discs each time, up to the maximum length of six
            line |= pairs & line.shift_squares(2 * direction)
        lines.append(line)
    return lines


def _find_flanking_squares(player_discs: Bitboard, opponent_discs: Bitboard) -> Bitboard:
    """Returns the squares, empty or not, from which a player would flank `opponent_discs`."""
    lines = _find_lines(player_discs, opponent_discs)
    return functools.reduce(operator.or_, map(Bitboard.shift_squares, lines, _DIRECTIONS))

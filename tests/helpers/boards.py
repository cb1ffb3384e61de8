"""A reference Othello in plain Python, and a small game in which a player can move twice in a row.

A reference board is a tuple of rows. A colour, and a disc of that colour, is 1 for black and -1
for white.
"""

import functools
import random

import jax
import jax.numpy as jnp
import numpy as np

import purejaxrl as prl
from purejaxrl.games import Position

OTHELLO_4X4 = prl.make("othello", size=4)
DIRECTIONS = [(dy, dx) for dy in (-1, 0, 1) for dx in (-1, 0, 1) if dy or dx]


def find_flips(board, colour, move_row, move_column):
    """Returns the cells whose discs a move by `colour` would flip."""
    if board[move_row][move_column]:
        return []
    flips = []
    for row_step, column_step in DIRECTIONS:
        line, row, column = [], move_row + row_step, move_column + column_step
        while 0 <= row < len(board) and 0 <= column < len(board) and board[row][column]:
            if board[row][column] == colour:
                flips += line
                break
            line.append((row, column))
            row, column = row + row_step, column + column_step
    return flips


def list_successors(board, colour):
    """Returns the next board for each legal action of `colour`; empty if the game has ended."""
    size, successors = len(board), {}
    for move_row, move_column in np.ndindex(size, size):
        if flips := find_flips(board, colour, move_row, move_column):
            rows = [list(row) for row in board]
            for row, column in [(move_row, move_column), *flips]:
                rows[row][column] = colour
            successors[size * move_row + move_column] = tuple(map(tuple, rows))
    if not successors and any(find_flips(board, -colour, *cell) for cell in np.ndindex(size, size)):
        return {size**2: board}
    return successors


@functools.cache
def solve_position(board, colour):
    """Returns the minimax result for `colour`, which is to move."""
    if not (successors := list_successors(board, colour)):
        return int(np.sign(np.sum(board))) * colour
    return max(-solve_position(successor, -colour) for successor in successors.values())


def to_plain_board(position):
    """Returns the reference board of a `Position`, and the colour to move."""
    board, _ = position.get_board_and_moves()
    return tuple(map(tuple, board.tolist())), 1 - 2 * position.mover


def play_random_game(game, seed):
    """Returns every position of a game of uniformly random moves."""
    rng, positions = random.Random(seed), [Position.start(game)]
    while not positions[-1].ended:
        positions.append(positions[-1].apply_move(rng.choice(positions[-1].legal_actions)))
    return positions


def find_game_with_pass(game):
    """Returns the positions of a game with a forced pass, and the index of the first such pass."""
    for seed in range(200):
        positions = play_random_game(game, seed)
        for ply, position in enumerate(positions):
            if position.must_pass:
                return positions, ply
    raise AssertionError(f"none of 200 random games of {game.name} has a pass")


def stack_positions(positions):
    """Returns the states of `positions` as one batch."""
    states = [position.state for position in positions]
    return jax.tree.map(lambda *leaves: np.stack(leaves), *states)


class Sticks(prl.Game):
    """Players take one to three of nine sticks, and whoever takes the last stick wins.

    A player who takes two sticks moves again.
    """

    @property
    def max_plies(self):
        return 9

    def start(self):
        return {"left": jnp.int32(9), "mover": jnp.int32(0), "last_mover": jnp.int32(0)}

    def legal_actions(self, state):
        return jnp.arange(3) < state["left"]

    def step(self, state, action):
        mover = jnp.where(action == 1, state["mover"], 1 - state["mover"])
        return {"left": state["left"] - action - 1, "mover": mover, "last_mover": state["mover"]}

    def mover(self, state):
        return state["mover"]

    def ended(self, state):
        return state["left"] <= 0

    def result(self, state):
        return 1 - 2 * state["last_mover"]

    def observe(self, state):
        return jnp.arange(10) == state["left"]

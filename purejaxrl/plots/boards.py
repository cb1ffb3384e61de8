"""Figures and GIFs of a two-player game, optionally annotated with a policy's search results."""

import math
from collections.abc import Iterable
from pathlib import Path

import jax
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Circle, Rectangle

from purejaxrl.games import Game, Position, validate_game
from purejaxrl.paths import StrPath
from purejaxrl.plots import formats
from purejaxrl.plots.animation import MAX_FPS, write_gif
from purejaxrl.plots.charts import escape_math_text, make_figure
from purejaxrl.policies.tree_search import GamePolicy
from purejaxrl.validation import validate_int

MAX_PANELS = 12
MAX_COLUMNS = 4


def plot_game(game: Game, moves: Iterable[int | str], policy: GamePolicy | None = None) -> Figure:
    """Plots up to 12 evenly spaced positions of a game, with a ring on the move played next.

    Args:
        game: The game, which must implement `board`.
        moves: The actions or their names, such as a row of `ArenaResult.moves`, in which -1 is
            padding. One string of space-separated names is also valid.
        policy: An AlphaZero policy. Each position then shows the value of its search, and the
            probability of each legal move as a percentage.

    Returns:
        A figure with one panel per position.

    Raises:
        ConfigError: If `game` is not a game, a move is illegal, or `policy` plays another game.
    """
    positions = _replay_game(game, moves, policy)
    plies = np.unique(np.linspace(0, len(positions) - 1, MAX_PANELS).round().astype(int))
    column_count, row_count = min(len(plies), MAX_COLUMNS), math.ceil(len(plies) / MAX_COLUMNS)
    figure = make_figure(3.2 * column_count, 3.8 * row_count)
    for panel_number, ply in enumerate(plies, start=1):
        axes = figure.add_subplot(row_count, column_count, panel_number)
        _draw_position(axes, positions, ply, policy)
    return figure


def save_game(
    game: Game,
    moves: Iterable[int | str],
    path: StrPath,
    policy: GamePolicy | None = None,
    fps: int = 1,
) -> Path:
    """Saves a game as an animation of every position, or as the figure of `plot_game`.

    Args:
        game: The game, which must implement `board`.
        moves: The actions or their names, as for `plot_game`.
        path: The output file: `.gif` for the animation, or `.png`, `.pdf` or `.svg` for the
            figure. Missing directories are created.
        policy: An AlphaZero policy whose search annotates each position.
        fps: Frames per second of the animation, from 1 to 50.

    Returns:
        The path of the saved file.

    Raises:
        ConfigError: If `path` or `fps` is invalid, `game` is not a game, a move is illegal, or
            `policy` plays another game.
    """
    path = formats.validate_figure_path(path, ".gif")
    fps = validate_int("fps", fps, maximum=MAX_FPS)
    if path.suffix.lower() != ".gif":
        formats.save_figure(plot_game(game, moves, policy), path)
        return path
    positions = _replay_game(game, moves, policy)
    figure = Figure((3.4, 3.7), dpi=130)
    axes = figure.add_axes((0.08, 0.07, 0.88, 0.8))

    def render_frame(ply: int) -> list[Figure]:
        axes.clear()
        _draw_position(axes, positions, ply, policy)
        return [figure]

    return write_gif(path, map(render_frame, range(len(positions))), fps)


def _replay_game(
    game: Game, moves: Iterable[int | str], policy: GamePolicy | None
) -> list[Position]:
    validate_game(game, "a figure of a game")
    if policy is not None:
        policy.validate_game(game)
    return Position.replay(game, moves.split() if isinstance(moves, str) else moves)


def _draw_position(
    axes: Axes, positions: list[Position], ply: int, policy: GamePolicy | None
) -> None:
    position = positions[ply]
    board, legal_moves = position.get_board_and_moves()
    next_action = positions[ply + 1].moves[-1] if ply + 1 < len(positions) else None
    search_result = None
    if policy is not None and not position.ended:
        search_result = jax.device_get(policy.search(position.state))
    _draw_board(axes, board)
    for (row, column), action in legal_moves.items():
        if search_result is None:
            axes.add_patch(Circle((column, row), 0.07, color="gold"))
        else:
            _draw_probability(axes, row, column, float(search_result.probabilities[action]))
        if action == next_action:
            axes.add_patch(Circle((column, row), 0.42, fill=False, color="crimson", linewidth=1.6))
    value_text = "" if search_result is None else f", value {search_result.value:+.2f}"
    move_text = "" if next_action is None else f": {position.game.action_names()[next_action]}"
    heading = "the end" if position.ended else f"move {ply + 1}{move_text}{value_text}"
    axes.set_title(escape_math_text(f"{heading}\n{position.format_status()}"), size=9)


def _draw_probability(axes: Axes, row: int, column: int, probability: float) -> None:
    corner = column - 0.5, row - 0.5
    axes.add_patch(Rectangle(corner, 1, 1, color="gold", alpha=probability**0.5, linewidth=0))
    color = "black" if probability > 0.2 else "white"
    percentage = f"{100 * probability:.0f}"
    axes.text(column, row, percentage, ha="center", va="center", size=8, color=color)


def _draw_board(axes: Axes, board: np.ndarray) -> None:
    height, width = board.shape
    axes.set(xlim=(-0.5, width - 0.5), ylim=(height - 0.5, -0.5), aspect=1, facecolor="#2e7d4f")
    axes.set_xticks(range(width), [chr(ord("a") + column) for column in range(width)], size=8)
    axes.set_yticks(range(height), [str(row + 1) for row in range(height)], size=8)
    axes.tick_params(length=0)
    axes.hlines(np.arange(height) - 0.5, -0.5, width - 0.5, color="#1b4d30", linewidth=0.6)
    axes.vlines(np.arange(width) - 0.5, -0.5, height - 0.5, color="#1b4d30", linewidth=0.6)
    for row, column in np.argwhere(board).tolist():
        color = "#151515" if board[row, column] > 0 else "#f5f5f5"
        axes.add_patch(Circle((column, row), 0.4, color=color))

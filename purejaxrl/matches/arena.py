"""A match between any two players, and its result."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax import Array
from tqdm import tqdm

from purejaxrl.errors import ConfigError
from purejaxrl.games import Game
from purejaxrl.matches.player_adapters import (
    MAX_SEED,
    RESIGNED,
    AnyPlayer,
    MoveFunction,
    open_player,
    resolve_game,
    to_player,
)
from purejaxrl.matches.ratings import compute_elo, compute_score_interval
from purejaxrl.search import Match
from purejaxrl.type_aliases import PRNGKey
from purejaxrl.validation import validate_int

MAX_GAMES = 100_000


@dataclasses.dataclass(frozen=True, repr=False)
class ArenaResult:
    """The result of `G` games for player `a`, who plays black in the games with even indices.

    Attributes:
        game: The game that was played.
        points: `[G]` points: 1 for a win, 0.5 for a draw and 0 for a loss.
        margins: `[G]` final leads over player `b`. In Othello this is the disc difference.
        moves: `[G, max_plies]` actions of both players, padded with -1.
    """

    game: Game
    points: np.ndarray
    margins: np.ndarray
    moves: np.ndarray

    def __repr__(self) -> str:
        low, high = self.interval
        return (
            f"{self.wins} wins, {self.draws} draws, {self.losses} losses: {self.score:.1%} of the "
            f"points (95% interval {low:.1%} to {high:.1%}), Elo {self.elo:+.0f}"
        )

    @property
    def wins(self) -> int:
        """The number of games that player `a` won."""
        return int((self.points == 1).sum())

    @property
    def draws(self) -> int:
        """The number of drawn games."""
        return int((self.points == 0.5).sum())

    @property
    def losses(self) -> int:
        """The number of games that player `a` lost."""
        return int((self.points == 0).sum())

    @property
    def score(self) -> float:
        """The fraction of the points that player `a` won, from 0 to 1."""
        return float(self.points.mean())

    @property
    def interval(self) -> tuple[float, float]:
        """The lower and upper bounds of the 95% Wilson interval of `score`."""
        return compute_score_interval(self.score, len(self.points))

    @property
    def elo(self) -> float:
        """The Elo rating of `a` minus that of `b`, as `score` implies, clipped to about ±800."""
        return float(compute_elo(self.score))


def arena(
    a: AnyPlayer | str,
    b: AnyPlayer | str,
    game: Game | str | None = None,
    *,
    games: int = 100,
    opening_plies: int | None = None,
    seed: int = 0,
    progress: bool = False,
) -> ArenaResult:
    """Plays a match in which each random opening is played twice, with the colours swapped.

    Args:
        a: The player whose result is returned. It is an AlphaZero policy; the name `"random"`,
            `"greedy"`, `"uct"` or `"uct:SIMULATIONS"`; a `GTPEngine`; or a function from
            `(game, state, key)` to an action, the name of an action, or `"resign"`.
        b: The opponent, in any of the same forms.
        game: A game or its name. Defaults to the game of the first player that is a policy.
        games: The number of games.
        opening_plies: The number of random moves that start each game. Defaults to 4, or to fewer
            in a very short game.
        seed: The random seed of the openings and the players.
        progress: Whether to show a progress bar on standard error.

    Returns:
        The points, margins and moves of every game, from the perspective of `a`.

    Raises:
        ConfigError: If an argument is invalid, or a game exceeds its `max_plies`.
        MatchError: If an engine or a function makes an illegal move, or an engine fails.
    """
    game = resolve_game("arena", game, a, b)
    players = {"a": to_player(a, game), "b": to_player(b, game)}
    games = validate_int("games", games, maximum=MAX_GAMES)
    if opening_plies is not None:
        opening_plies = validate_int("opening_plies", opening_plies, 0, game.max_plies)
    seed = validate_int("seed", seed, 0, MAX_SEED)
    opening_key, play_key = jax.random.split(jax.random.key(seed))
    with contextlib.ExitStack() as stack:
        move_functions = [
            stack.enter_context(open_player(player, game, f"player {name} ({_get_name(player)})"))
            for name, player in players.items()
        ]
        progress_bar = stack.enter_context(
            tqdm(unit=" moves", leave=False, disable=not progress or None)
        )
        match = _open_match(game, opening_key, games, opening_plies)
        return _play_match(game, match, move_functions, play_key, progress_bar.update)


def _play_match(
    game: Game,
    match: Match,
    move_functions: Sequence[MoveFunction],
    key: PRNGKey,
    report_move_count: Callable[[int], object],
) -> ArenaResult:
    # The points of player `a` in the games that ended by resignation, and NaN in the others.
    resignation_points = np.full(len(match.plies), np.nan)
    for turn_index in itertools.count():
        turn_masks = np.array(_compute_turn_masks(match, game)) & np.isnan(resignation_points)
        if not turn_masks.any():
            break
        player_index = turn_index % 2
        is_to_move = turn_masks[player_index]
        if not is_to_move.any():
            continue
        turn_key = jax.random.fold_in(key, turn_index)
        actions = np.asarray(move_functions[player_index](match, is_to_move, turn_key))
        # Player `a` has index 0, so it scores 0 if it resigns, and 1 if player `b` does.
        resignation_points[is_to_move & (actions == RESIGNED)] = player_index
        match = _apply_moves(match, game, actions, is_to_move & (actions != RESIGNED))
        report_move_count(int(is_to_move.sum()))
    points, margins = jax.device_get(_compute_points_and_margins(match, game))
    points = np.where(np.isnan(resignation_points), points, resignation_points)
    if np.isnan(points).any():
        raise ConfigError(f"a game of {game.name} did not end within max_plies={game.max_plies}")
    return ArenaResult(game, points, margins, np.asarray(match.moves))


_open_match = jax.jit(Match.start, static_argnums=(2, 3))
_apply_moves = jax.jit(Match.apply_move)


@jax.jit
def _compute_turn_masks(match: Match, game: Game) -> list[Array]:
    """Returns for each player a `bool[G]` mask of the games where it is to move."""
    return [match.is_player_to_move(game, player_index) for player_index in (0, 1)]


@jax.jit
def _compute_points_and_margins(match: Match, game: Game) -> tuple[Array, Array]:
    return match.compute_points(game), match.to_player_a_perspective(
        jax.vmap(game.margin)(match.states)
    )


def _get_name(player: AnyPlayer) -> str:
    return getattr(player, "__name__", "") or getattr(player, "name", type(player).__name__)

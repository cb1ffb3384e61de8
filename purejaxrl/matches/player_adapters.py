"""Adapters that give compiled players, GTP engines and Python functions one interface."""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator

import jax
import numpy as np
from jax import Array

from purejaxrl._jax.compilation import jit_with_cpu_options
from purejaxrl.errors import ConfigError
from purejaxrl.games import Game, Position, make_game, validate_game
from purejaxrl.matches.gtp_client import RESIGN, GTPEngine, MatchError
from purejaxrl.search import Match, Player, get_named_player
from purejaxrl.type_aliases import EnvState, PRNGKey

type Move = int | np.integer | Array | str  # an action, the name of an action, or "resign"
type PlayerFunction = Callable[[Game, EnvState, PRNGKey], Move]
type AnyPlayer = Player | GTPEngine | PlayerFunction
# Maps a match, a `bool[G]` mask of the games where this player is to move, and a key to `[G]`
# actions, with `RESIGNED` where the player resigns.
type MoveFunction = Callable[[Match, np.ndarray, PRNGKey], Array | np.ndarray]

RESIGNED = -1
MAX_SEED = 2**31 - 1


def resolve_game(caller: str, game: Game | str | None, *players: AnyPlayer | str) -> Game:
    """Returns `game` as a `Game`, or for `None` the game of the first policy in `players`."""
    if game is None:
        game = next((player.game for player in players if hasattr(player, "game")), None)
    if game is None:
        raise ConfigError(f'{caller} requires game, such as "othello", unless a player is a policy')
    game = make_game(game) if isinstance(game, str) else game
    validate_game(game, caller)
    return game


def to_player(player: AnyPlayer | str, game: Game) -> AnyPlayer:
    """Returns `player`, or the built-in player that it names, after checking it against `game`."""
    player = get_named_player(player, "player") if isinstance(player, str) else player
    if isinstance(player, Player | GTPEngine):
        player.validate_game(game)
    elif not callable(player):
        raise ConfigError(
            "a player must be an AlphaZero policy, a name such as uct, a GTPEngine or a function, "
            f"got {type(player).__name__}"
        )
    return player


@contextlib.contextmanager
def open_player(player: AnyPlayer, game: Game, label: str) -> Iterator[MoveFunction]:
    """Yields the move function of `player`, whose errors start with `label`.

    The process of a `GTPEngine` runs until the context exits.
    """
    if isinstance(player, Player):
        yield lambda match, _, key: _compute_moves(player, game, match.states, key)
    elif isinstance(player, GTPEngine):
        with player.connect(game) as request_move:
            yield functools.partial(
                _collect_moves, lambda position, _: request_move(position), game, label
            )
    else:
        yield functools.partial(
            _collect_moves, lambda position, key: player(game, position.state, key), game, label
        )


def find_best_move(player: Player, position: Position, key: PRNGKey) -> int:
    """Returns the action of a compiled player in one position."""
    states = jax.tree.map(lambda array: np.asarray(array)[None], position.state)
    return int(_compute_moves(player, position.game, states, key)[0])


@jit_with_cpu_options
def _compute_moves(player: Player, game: Game, states: EnvState, key: PRNGKey) -> Array:
    return player.select_moves(game, states, key)


def _collect_moves(
    select_move: Callable[[Position, PRNGKey], Move],
    game: Game,
    label: str,
    match: Match,
    is_to_move: np.ndarray,
    key: PRNGKey,
) -> np.ndarray:
    """Calls `select_move` for each game in `is_to_move`, and returns validated `[G]` actions."""
    match, actions = jax.device_get(match), np.zeros(len(is_to_move), np.int32)
    for index in np.flatnonzero(is_to_move):
        state = jax.device_put(jax.tree.map(operator.itemgetter(index), match.states))
        past_actions = match.moves[index, : match.plies[index]].tolist()
        position = Position(game, state, tuple(past_actions))
        move = select_move(position, jax.random.fold_in(key, index))
        try:
            is_resignation = isinstance(move, str) and move.casefold() == RESIGN
            actions[index] = RESIGNED if is_resignation else position.parse_move(move)
        except ConfigError as error:
            history = " ".join(game.action_names()[action] for action in past_actions) or "no moves"
            raise MatchError(f"{label}, in game {index + 1} after {history}: {error}") from error
    return actions

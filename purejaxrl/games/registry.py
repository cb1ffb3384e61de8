"""Construction of two-player games by name."""

import dataclasses
import re

from purejaxrl.errors import make_unknown_name_error
from purejaxrl.games.base import Game
from purejaxrl.games.othello import Othello
from purejaxrl.games.pgx_adapter import PGX_MAX_PLIES, PgxGame
from purejaxrl.type_aliases import Setting

_OTHELLO_PATTERN = re.compile(r"othello(?:-(\d+)x\1)?")
_PGX_PREFIX = "pgx/"


def list_game_names() -> list[str]:
    """Returns the names of all built-in games."""
    othello_names = [Othello(size=size).name for size in (8, 6, 4)]
    return othello_names + [_PGX_PREFIX + game_id for game_id in PGX_MAX_PLIES]


def is_game(value: object) -> bool:
    """Returns whether `value` is a `Game`, or a string in the format of a game's name."""
    if not isinstance(value, str):
        return isinstance(value, Game)
    name = value.strip().casefold()
    return name.startswith(_PGX_PREFIX) or bool(_OTHELLO_PATTERN.fullmatch(name))


def make_game(game: Game | str, /, **settings: Setting) -> Game:
    """Creates a game.

    Args:
        game: A game's name in any letter case, or a game to copy.
        **settings: New values for the game's fields.

    Returns:
        The game with `settings` applied.

    Raises:
        ConfigError: If the name or a setting is unknown, or a value is invalid.
    """
    if isinstance(game, str):
        name = game.strip().casefold()
        if not is_game(name):
            raise make_unknown_name_error("two-player game", game, list_game_names())
        if othello_match := _OTHELLO_PATTERN.fullmatch(name):
            game = Othello(size=int(othello_match[1] or 8))
        else:
            game = PgxGame(id=name.removeprefix(_PGX_PREFIX))
    field_names = [field.name for field in dataclasses.fields(game)]
    for setting in settings:
        if setting not in field_names:
            raise make_unknown_name_error(f"{game.name} setting", setting, field_names)
    return game.replace(**settings)

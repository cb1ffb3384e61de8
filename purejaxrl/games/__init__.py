"""Two-player board games."""

from purejaxrl.games.base import Game, Symmetries, validate_game
from purejaxrl.games.othello import Othello
from purejaxrl.games.pgx_adapter import PgxGame
from purejaxrl.games.position import COLOURS, Position
from purejaxrl.games.registry import is_game, list_game_names, make_game

__all__ = [
    "COLOURS",
    "Game",
    "Othello",
    "PgxGame",
    "Position",
    "Symmetries",
    "is_game",
    "list_game_names",
    "make_game",
    "validate_game",
]

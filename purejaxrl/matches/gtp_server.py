"""A server that exposes a player as an Othello engine over the Go Text Protocol, version 2."""

import inspect
import re
from collections.abc import Iterable, Iterator
from importlib import metadata

import jax

from purejaxrl.errors import ConfigError
from purejaxrl.games import COLOURS, Game, Othello, Position
from purejaxrl.matches.player_adapters import find_best_move
from purejaxrl.matches.terminal import format_board
from purejaxrl.search import Player

# A comment, a byte order mark, and the control characters that the protocol discards.
_IGNORED_PATTERN = re.compile(r"#.*|[\ufeff\x00-\x08\x0b-\x1f\x7f]", re.DOTALL)


class _GTPCommandError(Exception):
    """A command failed and left the position unchanged. The message is the response text."""


def serve_gtp(player: Player, game: Game, lines: Iterable[str], seed: int = 0) -> Iterator[str]:
    """Yields the response to each command in `lines`, up to and including `quit`."""
    if not isinstance(game, Othello):
        raise ConfigError(f"gtp supports only Othello, got {game.name}")
    handler = _CommandHandler(player, game, seed)
    for line in lines:
        if not (tokens := _IGNORED_PATTERN.sub("", line).casefold().split()):
            continue
        command_id = tokens.pop(0) if tokens[0].isascii() and tokens[0].isdecimal() else ""
        name, *args = tokens or [""]
        try:
            yield f"={command_id} {_dispatch_command(handler, name, args) or ''}\n\n"
        except _GTPCommandError as error:
            yield f"?{command_id} {error}\n\n"
        if name == "quit":
            return


def _dispatch_command(handler: "_CommandHandler", name: str, args: list[str]) -> str | None:
    if name not in _COMMAND_NAMES:
        raise _GTPCommandError("unknown command")
    method = getattr(handler, name)
    try:
        inspect.signature(method).bind(*args)
    except TypeError:
        raise _GTPCommandError("syntax error") from None
    return method(*args)


class _CommandHandler:
    """The state of a game. Each public method implements the GTP command of the same name."""

    def __init__(self, player: Player, game: Othello, seed: int) -> None:
        self._player, self._game, self._key = player, game, jax.random.key(seed)
        self._history = [Position.start(game)]

    def protocol_version(self) -> str:
        return "2"

    def name(self) -> str:
        return "purejaxrl"

    def version(self) -> str:
        return metadata.version("purejaxrl")

    def known_command(self, name: str) -> str:
        return str(name in _COMMAND_NAMES).lower()

    def list_commands(self) -> str:
        return "\n".join(_COMMAND_NAMES)

    def list_games(self) -> str:
        return "Othello"

    def set_game(self, *name_tokens: str) -> None:
        if name_tokens != ("othello",):
            raise _GTPCommandError("unsupported game")

    def boardsize(self, size: str) -> None:
        if size != str(self._game.size):
            raise _GTPCommandError("unacceptable size" if size.isdecimal() else "syntax error")
        self.clear_board()

    def clear_board(self) -> None:
        del self._history[1:]

    def play(self, colour: str, move: str) -> None:
        if move not in self._game.action_names():
            raise _GTPCommandError("syntax error")
        position = self._get_position_to_move(colour)
        try:
            is_pass_after_end = position.ended and move == "pass"
            self._history.append(position if is_pass_after_end else position.apply_move(move))
        except ConfigError:
            raise _GTPCommandError("illegal move") from None

    def genmove(self, colour: str) -> str:
        move = self.reg_genmove(colour)
        self.play(colour, move.casefold())
        return move

    def reg_genmove(self, colour: str) -> str:
        position = self._get_position_to_move(colour)
        if position.ended or position.must_pass:
            return "pass"
        self._key, key = jax.random.split(self._key)
        return self._game.action_names()[find_best_move(self._player, position, key)].upper()

    def undo(self) -> None:
        if len(self._history) == 1:
            raise _GTPCommandError("cannot undo")
        self._history.pop()

    def showboard(self) -> str:
        return "\n" + format_board(self._history[-1]).plain

    def final_score(self) -> str:
        if not (position := self._history[-1]).ended:
            raise _GTPCommandError("cannot score")
        return f"{'BW'[position.margin < 0]}+{abs(position.margin):g}" if position.margin else "0"

    def _ignore_command(self, *_: str) -> None:
        """Does nothing: Othello has no komi, and a move takes a fixed number of simulations."""

    quit = komi = time_settings = time_left = _ignore_command

    def _get_position_to_move(self, colour: str) -> Position:
        """Returns the position with `colour` to move, after any implied pass of the opponent."""
        matches_colour = [colour in (name, name[0]) for name in COLOURS]
        if not any(matches_colour):
            raise _GTPCommandError("syntax error")
        position = self._history[-1]
        if position.ended or matches_colour[position.mover]:
            return position
        if not position.must_pass:
            raise _GTPCommandError("illegal move")
        return position.apply_move("pass")


_COMMAND_NAMES = [name for name in vars(_CommandHandler) if not name.startswith("_")]

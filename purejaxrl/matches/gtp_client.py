"""A client for an Othello engine that runs as a subprocess and uses the Go Text Protocol (GTP)."""

import contextlib
import dataclasses
import itertools
import os
import queue
import re
import shlex
import subprocess
import threading
import time
from collections.abc import Callable, Iterator, Sequence

import psutil

from purejaxrl.errors import ConfigError
from purejaxrl.games import COLOURS, Game, Othello, Position
from purejaxrl.paths import StrPath
from purejaxrl.validation import Bounds, validate_float

RESIGN = "resign"
_MAX_LINE_BYTES = 4096
_MAX_QUEUED_LINES = 1024
_QUIT_TIMEOUT_SECONDS = 0.5
# An engine echoes no ids if it writes nothing for this long after a response without the id.
_ID_TIMEOUT_SECONDS = 0.5
_FIRST_COMMAND_ID = 1001  # A startup banner is unlikely to begin with this number.
_RESPONSE_PATTERN = re.compile(r"(?P<status>[=?])(?P<id>\d*)(?![=?])\s*(?P<text>.*)", re.DOTALL)


class MatchError(ConfigError):
    """An engine or function made an illegal move, or an engine failed, exited or timed out."""


@dataclasses.dataclass(frozen=True)
class GTPEngine:
    """An external Othello engine that uses the Go Text Protocol, as a player for `arena`.

    Attributes:
        command: The program and its arguments, as a sequence or as one string with shell quoting.
            It is run without a shell.
        timeout: The timeout of each response in seconds. The first includes the engine's startup.

    Raises:
        ConfigError: If `command` is empty or malformed, or `timeout` is out of range.
    """

    command: StrPath | Sequence[StrPath]
    timeout: float = 120.0

    def __post_init__(self) -> None:
        validate_float("timeout", self.timeout, Bounds(1e-3, 1e6))
        if not self.argv:
            raise ConfigError("the GTP engine's command is empty")

    @property
    def argv(self) -> list[str]:
        """The program and its arguments, with `~` expanded."""
        command = self.command
        try:
            args = shlex.split(command) if isinstance(command, str) else command
        except ValueError as error:
            raise ConfigError(f"cannot parse command {command!r}: {error}") from error
        args = [args] if isinstance(args, os.PathLike) else args
        try:
            return [os.path.expanduser(str(arg)) for arg in args]
        except (TypeError, ValueError) as error:
            raise ConfigError(f"command must be a string or a list, got {command!r}") from error

    @property
    def name(self) -> str:
        """The command as one string, which identifies the engine in error messages."""
        return shlex.join(self.argv)

    def validate_game(self, game: Game) -> None:
        """Checks that the engine can play a game.

        Args:
            game: The game of the match.

        Raises:
            ConfigError: If `game` is not Othello.
        """
        _require_othello(game)

    @contextlib.contextmanager
    def connect(self, game: Game) -> Iterator[Callable[[Position], str]]:
        """Runs the engine's process for the duration of the context.

        Args:
            game: The Othello game, which sets the board size.

        Yields:
            A function from a position to the name of the engine's move, or to `"resign"`.

        Raises:
            ConfigError: If `game` is not Othello.
            MatchError: If the engine cannot start, rejects a command, exits or times out.
        """
        size_command = f"boardsize {_require_othello(game).size}"
        with contextlib.closing(_Connection(self)) as connection:
            connection.synchronize(size_command)
            connection.execute(size_command)
            yield connection.request_move


def _require_othello(game: Game) -> Othello:
    if not isinstance(game, Othello):
        raise ConfigError(f"a GTP engine supports only Othello, got {game.name}")
    return game


class _Connection:
    """The process of an engine, and the exchange of commands and responses over its pipes."""

    def __init__(self, engine: GTPEngine) -> None:
        self._engine = engine
        try:
            self._process = psutil.Popen(
                engine.argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0
            )
        except (OSError, ValueError) as error:
            reason = getattr(error, "strerror", error)
            raise MatchError(f"cannot start {engine.name}: {reason}") from error
        self._command_ids = map(str, itertools.count(_FIRST_COMMAND_ID))
        self._echoes_ids = True
        # A reader thread is the portable way to read from a pipe with a timeout.
        self._line_queue: queue.Queue[bytes] = queue.Queue(maxsize=_MAX_QUEUED_LINES)
        self._next_line: bytes | None = None
        threading.Thread(target=self._enqueue_lines, daemon=True).start()

    def request_move(self, position: Position) -> str:
        """Returns the name of the engine's move in `position`.

        Each request replays the game from the start, so one process serves all games of a match.
        """
        if position.must_pass:
            return "pass"
        action_names = position.game.action_names()
        self.execute("clear_board")
        for ply, action in enumerate(position.moves):
            move = action_names[action]
            # Some engines require an explicit pass. Others pass automatically, and reject one.
            self.execute(f"play {COLOURS[ply % 2]} {move}", allow_failure=move == "pass")
        return self.execute(f"genmove {COLOURS[position.mover]}")

    def synchronize(self, command: str) -> None:
        """Sends `command`, and discards any startup banner up to the response with its id.

        The protocol requires that id. If the engine omits or rejects it, later commands have none.
        """
        deadline = time.monotonic() + self._engine.timeout
        expected_id, has_response = self._send_command(command), False
        while True:
            if has_response and not self._wait_for_line(_ID_TIMEOUT_SECONDS):
                self._echoes_ids = False
                return
            if response := _RESPONSE_PATTERN.match(self._read_line(command, deadline)):
                has_response = True
                if response["id"] == expected_id:
                    return self._skip_response(command, deadline)

    def execute(self, command: str, allow_failure: bool = False) -> str:
        """Sends `command`, and returns the text on the first line of its response."""
        deadline = time.monotonic() + self._engine.timeout
        expected_id, response = self._send_command(command), None
        while not response or response["id"] != expected_id:  # Other lines are log output.
            response = _RESPONSE_PATTERN.match(self._read_line(command, deadline))
        self._skip_response(command, deadline)
        if response["status"] == "?" and not allow_failure:
            raise MatchError(f"{self._engine.name} rejected {command!r}: {response['text']}")
        return response["text"]

    def close(self) -> None:
        """Sends `quit`, and kills the process and its descendants if they do not exit in time."""
        with contextlib.suppress(psutil.Error):
            processes = [self._process, *self._process.children(recursive=True)]
            with contextlib.suppress(OSError), self._process.stdin as pipe:
                pipe.write(b"quit\n")
            _, running_processes = psutil.wait_procs(processes, _QUIT_TIMEOUT_SECONDS)
            for process in running_processes:
                with contextlib.suppress(psutil.Error):
                    process.kill()
            self._process.wait()

    def _send_command(self, command: str) -> str:
        """Writes `command`, and returns the id of its response, which is empty without ids."""
        command_id = next(self._command_ids) if self._echoes_ids else ""
        with contextlib.suppress(OSError):  # If the engine has exited, the next read reports it.
            self._process.stdin.write(f"{command_id} {command}\n".lstrip().encode())
        return command_id

    def _skip_response(self, command: str, deadline: float) -> None:
        """Reads up to the empty line that ends a response."""
        while self._read_line(command, deadline):
            pass

    def _wait_for_line(self, timeout: float) -> bool:
        """Returns whether a line, or the end of the output, arrives within `timeout` seconds."""
        with contextlib.suppress(queue.Empty):
            if self._next_line is None:
                self._next_line = self._line_queue.get(timeout=timeout)
        return self._next_line is not None

    def _read_line(self, command: str, deadline: float) -> str:
        name, timeout = self._engine.name, self._engine.timeout
        remaining_seconds = deadline - time.monotonic()
        if remaining_seconds <= 0 or not self._wait_for_line(remaining_seconds):
            raise MatchError(f"{name} did not respond to {command!r} within timeout={timeout:g} s")
        line, self._next_line = self._next_line, None
        if not line:
            raise MatchError(f"{name} exited before responding to {command!r}")
        return line.decode(errors="replace").strip()

    def _enqueue_lines(self) -> None:
        """Copies the engine's output to the queue, and ends it with an empty byte string."""
        with self._process.stdout as pipe, contextlib.suppress(queue.Full):
            for line in iter(lambda: pipe.readline(_MAX_LINE_BYTES), b""):
                self._line_queue.put(line, timeout=self._engine.timeout)
            self._line_queue.put(b"", timeout=self._engine.timeout)

"""An interactive game between the user and a compiled player."""

from collections.abc import Callable, Iterable

import jax
from rich.console import Console
from rich.text import Text

from purejaxrl.errors import ConfigError, resolve_name
from purejaxrl.games import COLOURS, Game, Position
from purejaxrl.matches.player_adapters import MAX_SEED, find_best_move, resolve_game, to_player
from purejaxrl.search import Player
from purejaxrl.validation import validate_int

# The text and style of each kind of cell. The text differs too, for terminals without colour.
_PIECE_CELLS = {
    1: (" X ", "bold bright_white on black"),
    -1: (" O ", "bold black on bright_white"),
}
_EMPTY_CELL = (" . ", "grey70 on dark_green")
_LEGAL_CELL = (" * ", "bold bright_yellow on dark_green")


def format_board(position: Position) -> Text:
    """Returns the board with its legal moves marked, followed by a status line."""
    board, legal_moves = position.get_board_and_moves()
    header = "".join(f" {chr(ord('a') + column)} " for column in range(board.shape[1]))
    text = Text(f"   {header}\n")
    for row, pieces in enumerate(board):
        text.append(f"{row + 1:>2} ")
        for column, piece in enumerate(pieces):
            unoccupied_cell = _LEGAL_CELL if (row, column) in legal_moves else _EMPTY_CELL
            text.append(*_PIECE_CELLS.get(piece, unoccupied_cell))
        text.append("\n")
    return text.append(position.format_status())


def play(
    player: Player | str,
    game: Game | str | None = None,
    *,
    colour: str = "black",
    moves: Iterable[str] | None = None,
    seed: int = 0,
) -> Position:
    """Plays one interactive game against a player, in a terminal or a notebook.

    Each prompt accepts the name of a move, `undo` or `quit`. A forced pass is automatic.

    Args:
        player: The opponent: an AlphaZero policy, or the name `"random"`, `"greedy"`, `"uct"` or
            `"uct:SIMULATIONS"`.
        game: A game or its name. Defaults to the game of the policy.
        colour: The user's colour: `"black"`, which moves first, or `"white"`.
        moves: Inputs that replace those from the keyboard, as an iterable or as one
            space-separated string. The game stops when they are exhausted.
        seed: The random seed of the opponent.

    Returns:
        The position at which the game ended or was stopped. `plot_game` accepts its `moves`.

    Raises:
        ConfigError: If an argument is invalid, or `player` is an engine or a function.
    """
    user_index = COLOURS.index(resolve_name("colour", colour, COLOURS))
    game = resolve_game("play", game, player)
    opponent = to_player(player, game)
    if not isinstance(opponent, Player):
        raise ConfigError(
            "player must be an AlphaZero policy or a built-in player such as uct, "
            f"got {type(opponent).__name__}"
        )
    read_input = input if moves is None else _make_scripted_input(moves)
    key = jax.random.key(validate_int("seed", seed, 0, MAX_SEED))
    console = Console(markup=False, highlight=False, force_jupyter=False)
    position = Position.start(game)
    undo_stack: list[Position] = []
    console.print(
        f"You are {COLOURS[user_index]} ({'XO'[user_index]}). Type a move marked *, undo or quit.\n"
    )
    while not position.ended:
        colour_to_move = COLOURS[position.mover].capitalize()
        if position.must_pass:
            console.print(f"{colour_to_move} has no move, and passes.")
            position = position.apply_move("pass")
        elif position.mover != user_index:
            move_key = jax.random.fold_in(key, len(position.moves))
            action = find_best_move(opponent, position, move_key)
            console.print(f"{colour_to_move} plays {game.action_names()[action]}.")
            position = position.apply_move(action)
        else:
            next_position = _prompt_for_move(console, read_input, position, undo_stack)
            if next_position is None:
                return position
            position = next_position
    console.print(format_board(position))
    return position


def _make_scripted_input(moves: Iterable[str]) -> Callable[[str], str]:
    """Returns a replacement for `input` that echoes and returns each of `moves`, then `quit`."""
    entries = iter(moves.split() if isinstance(moves, str) else moves)

    def read_input(prompt: str) -> str:
        entry = str(next(entries, "quit"))
        print(prompt + entry)
        return entry

    return read_input


def _prompt_for_move(
    console: Console,
    read_input: Callable[[str], str],
    position: Position,
    undo_stack: list[Position],
) -> Position | None:
    """Returns the position after the user's move or undo, or `None` if the user quits."""
    console.print(format_board(position))
    legal_names = " ".join(
        position.game.action_names()[action] for action in position.legal_actions
    )
    while True:
        try:
            entry = read_input(f"Your move ({legal_names}): ").strip()
        except EOFError:
            return None
        if entry.casefold() in ("quit", "exit", "q"):
            return None
        if entry.casefold() == "undo":
            if undo_stack:
                return undo_stack.pop()
            console.print("There is no move to undo.")
            continue
        try:
            next_position = position.apply_move(entry)
        except ConfigError as error:
            console.print(str(error))
        else:
            undo_stack.append(position)
            return next_position

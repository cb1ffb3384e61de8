"""The `arena`, `play` and `gtp` commands."""

import os
import re
import runpy
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

from purejaxrl import plots
from purejaxrl.cli.figure_output import build_figure_flag
from purejaxrl.cli.flags import Flag, Options, build_parameter_flags
from purejaxrl.cli.parser import parse_command
from purejaxrl.cli.policy_selection import (
    KEY_FLAGS,
    POLICY_FLAGS,
    get_key_seed,
    select_policy_and_env,
)
from purejaxrl.cli.values import parse_assignments, parse_literal, parse_text
from purejaxrl.envs import make
from purejaxrl.errors import ConfigError, resolve_name
from purejaxrl.experiments.load import load
from purejaxrl.games import Game, validate_game
from purejaxrl.matches.arena import arena
from purejaxrl.matches.gtp_client import GTPEngine
from purejaxrl.matches.gtp_server import serve_gtp
from purejaxrl.matches.player_adapters import AnyPlayer, PlayerFunction, to_player
from purejaxrl.matches.terminal import play
from purejaxrl.policies.tree_search import GamePolicy
from purejaxrl.search import Player
from purejaxrl.search.players import PLAYER_NAMES

_SAVED_POLICY_FLAGS = POLICY_FLAGS | {
    "simulations": Flag(400, "The simulations per move of a saved policy. 0 disables search.")
}
_COMMON_FLAGS = {
    **_SAVED_POLICY_FLAGS,
    **KEY_FLAGS,
    "game": Flag(
        None, "The game. Defaults to a saved policy's game, or else othello.", parse_text, "NAME"
    ),
}


def run_arena_command(args: list[str]) -> None:
    """Plays a match, and prints the result of the first player."""
    flags = {
        **build_parameter_flags(arena, ["games", "opening_plies"]),
        "output": build_figure_flag("Save the first game as .gif, .png, .pdf or .svg.", ".gif"),
        "timeout": Flag(GTPEngine.timeout, "The timeout of each GTP response, in seconds."),
        **_COMMON_FLAGS,
    }
    specs, options = parse_command("arena", flags, args, operand_count=2)
    game, players = _load_game_and_players(specs, options)
    result = arena(
        players[0],
        players[1],
        game,
        games=options["games"],
        opening_plies=options["opening_plies"],
        seed=get_key_seed(options),
        progress=True,
    )
    print(f"{specs[0]} against {specs[1]}\n{result}")
    _save_game(game, result.moves[0], players, options["output"])


def run_play_command(args: list[str]) -> None:
    """Plays one game between the user and a player, in the terminal."""
    flags = {
        "colour": Flag("black", "Your colour: black (moves first) or white.", parse_text, "COLOUR"),
        "output": build_figure_flag("Save the game as .gif, .png, .pdf or .svg.", ".gif"),
        **_COMMON_FLAGS,
    }
    (spec,), options = parse_command("play", flags, args, operand_count=1)
    game, player = _load_game_and_compiled_player(spec, options)
    position = play(player, game, colour=options["colour"], seed=get_key_seed(options))
    _save_game(game, position.moves, [player], options["output"])


def run_gtp_command(args: list[str]) -> None:
    """Responds to the Go Text Protocol commands on standard input."""
    (spec,), options = parse_command("gtp", _COMMON_FLAGS, args, operand_count=1)
    game, player = _load_game_and_compiled_player(spec, options)
    lines = (line.decode(errors="replace") for line in sys.stdin.buffer)
    for response in serve_gtp(player, game, lines, get_key_seed(options)):
        print(response, end="", flush=True)


def _load_game_and_players(specs: list[str], options: Options) -> tuple[Game, list[AnyPlayer]]:
    players = [_load_player(spec, options) for spec in specs]
    policy = _find_policy(players)
    for name, flag in _SAVED_POLICY_FLAGS.items():
        if policy is None and options[name] != flag.default:
            raise ConfigError(
                f"--{name} applies only to a saved run; --key seeds the games, and uct:N sets the "
                "simulations of UCT"
            )
    game = make(options["game"] or ("othello" if policy is None else policy.game))
    validate_game(game, "this command")
    return game, [to_player(player, game) for player in players]


def _load_game_and_compiled_player(spec: str, options: Options) -> tuple[Game, Player]:
    game, (player,) = _load_game_and_players([spec], options)
    if not isinstance(player, Player):
        raise ConfigError(f"player {spec!r} is an engine or a function, so it requires arena")
    return game, player


def _load_player(spec: str, options: Options) -> AnyPlayer | str:
    """Returns the player that `spec` describes, or `spec` itself for a built-in player.

    The syntax is `DIRECTORY[:SIMULATIONS][@NAME=VALUE,...]`, the name of a built-in player,
    `gtp:COMMAND` or `FILE.py:FUNCTION`.
    """
    prefix, _, after_prefix = spec.partition(":")
    before_suffix, _, suffix = spec.rpartition(":")
    if os.path.isdir(os.path.expanduser(spec)):
        policy, env = select_policy_and_env(load(spec), options)
        if not isinstance(policy, GamePolicy):
            raise ConfigError(
                f"player {spec!r} must be a run on a two-player game, got a run on {env.name}"
            )
        return policy.with_simulations(options["simulations"])
    if prefix.casefold() == "gtp":
        return GTPEngine(after_prefix, options.get("timeout", GTPEngine.timeout))
    if before_suffix.endswith(".py"):
        return _load_player_function(before_suffix, suffix)
    if prefix.strip().casefold() in PLAYER_NAMES:
        return spec
    if selection := re.fullmatch(r"(?P<spec>.+)@(?P<assignments>[^@]+=[^@]+)", spec):
        point = parse_assignments(selection["assignments"].split(","))
        overrides: Options = {
            name: point.pop(name) for name in ("seed", "best", "snapshot") if name in point
        }
        overrides["at"] = (options["at"] or {}) | point
        return _load_player(selection["spec"], options | overrides)
    if before_suffix and re.fullmatch(r"[\d.e]+", suffix):
        return _load_player(before_suffix, options | {"simulations": parse_literal(suffix)})
    raise ConfigError(
        f"player {spec!r} is not a run directory, {', '.join(PLAYER_NAMES)}, gtp:COMMAND or "
        "FILE.py:FUNCTION"
    )


def _load_player_function(filename: str, function_name: str) -> PlayerFunction:
    path = Path(os.path.expanduser(filename))
    if not os.path.isfile(path):
        raise ConfigError(f"player file {filename!r} does not exist")
    sys.path.append(str(path.absolute().parent))  # The file may import its sibling modules.
    namespace = runpy.run_path(str(path))
    return namespace[resolve_name(f"function of {filename}", function_name, namespace)]


def _find_policy(players: Sequence[AnyPlayer | str]) -> GamePolicy | None:
    return next((player for player in players if isinstance(player, GamePolicy)), None)


def _save_game(
    game: Game, moves: Iterable[int], players: Sequence[AnyPlayer], path: Path | None
) -> None:
    if path:
        print(f"Saved {plots.save_game(game, moves, path, _find_policy(players))}")

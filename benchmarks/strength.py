"""Trains AlphaZero's presets from scratch and plays matches. It needs Debian's `grhino` package.

Runs are saved under `runs/`. An existing run is reused, together with its saved match results.
"""

from pathlib import Path

from result_writer import load_local_rows
from timing import measure_wall_time

import purejaxrl as prl


def build_grhino_engine(level):
    return prl.GTPEngine(f"/usr/games/gtp-rhino -l {level} -b 0", timeout=600)


# By game and label: the opponent, and the number of games in the match.
OPPONENTS = {
    "othello": {
        "GRhino 3": (build_grhino_engine(3), 100),
        "GRhino 4": (build_grhino_engine(4), 40),
        "greedy": ("greedy", 100),
    },
    "othello-6x6": {"uct:1000": ("uct:1000", 100)},
    "pgx/connect_four": {"uct:1000": ("uct:1000", 100)},
}


def measure_strength(game_name):
    previous_row = load_local_rows("strength").get(game_name, {})
    directory = Path("runs", game_name.replace("/", "-"))
    is_new_run = not directory.exists()
    seconds, run = measure_wall_time(
        lambda: prl.run(*prl.preset("alphazero", game_name), directory=directory)
    )
    points = run.table().filter(like="points/").dropna()
    row = {
        "seconds": seconds if is_new_run else previous_row.get("seconds"),
        "games": int(run.metrics["episodes"].sum()),
        "points_without_search": {name: points[name].iloc[[0, -1]].tolist() for name in points},
    }
    for label, (opponent, game_count) in OPPONENTS[game_name].items():
        if label in previous_row and not is_new_run:
            row[label] = previous_row[label]
            continue
        result = prl.arena(run.policy().with_simulations(400), opponent, games=game_count)
        print(f"{game_name} against {label}: {result}", flush=True)
        row[label] = {
            name: getattr(result, name) for name in ("wins", "draws", "losses", "score", "interval")
        }
    return row


ROWS = {game_name: (measure_strength, game_name) for game_name in OPPONENTS}

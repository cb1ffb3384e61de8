"""The `evaluate`, `plot` and `render` commands."""

from pathlib import Path

from purejaxrl import plots
from purejaxrl.cli.figure_output import build_figure_flag, save_and_report_figure
from purejaxrl.cli.flags import Flag, Options
from purejaxrl.cli.parser import parse_command
from purejaxrl.cli.policy_selection import (
    KEY_FLAGS,
    POLICY_FLAGS,
    get_key_seed,
    select_policy_and_env,
    select_sweep_point,
)
from purejaxrl.cli.values import parse_text
from purejaxrl.errors import ConfigError
from purejaxrl.evaluation import evaluate, rollout
from purejaxrl.experiments.load import load
from purejaxrl.experiments.results import Run
from purejaxrl.experiments.storage.metrics_table import DIVERGED
from purejaxrl.games import Game
from purejaxrl.keys import make_key
from purejaxrl.lazy_imports import pd
from purejaxrl.matches.arena import arena
from purejaxrl.paths import to_local_path
from purejaxrl.policies.tree_search import GamePolicy

_ROLLOUT_FLAGS = {
    **POLICY_FLAGS,
    **KEY_FLAGS,
    "sample": Flag(False, "Sample actions, instead of acting greedily."),
}
_EVALUATE_FLAGS = {"episodes": Flag(128, "The number of episodes per policy."), **_ROLLOUT_FLAGS}
_PLOT_FLAGS = {
    "metric": Flag(
        None, "The metric. Defaults to episode_return, or to elo for a game.", parse_text, "NAME"
    ),
    "smoothing": Flag(1, "The number of log points in the moving average."),
    "sweep": Flag(False, "Plot the final scores over the sweep, instead of curves."),
    "values": Flag(False, "Plot a policy's values and actions on its grid, instead of curves."),
    "dilemma": Flag(False, "Plot the behaviour of a prisoner's dilemma agent, instead of curves."),
    "output": build_figure_flag("A .png, .pdf or .svg file."),
    **POLICY_FLAGS,
}
_RENDER_FLAGS = {
    "output": Flag(None, "A .gif file; for a game, also .png, .pdf or .svg.", parse_text, "PATH"),
    "fps": Flag(None, "Frames per second. Defaults to 25, or to 1 for a game."),
    "max_steps": Flag(5000, "The maximum number of steps to render."),
    **_ROLLOUT_FLAGS,
}


def run_evaluate_command(args: list[str]) -> None:
    """Prints statistics of the returns of every policy that matches the flags."""
    run, options = _load_run("evaluate", _EVALUATE_FLAGS, args)
    seeds = run.axes.seeds if options["seed"] is None else [options["seed"]]
    key = make_key(get_key_seed(options))
    rows = []
    for index in run.axes.find_points(select_sweep_point(run, options)):
        point = run.axes.points[index] if run.axes.grid else {"point": index}
        env = run.setup(**point).env
        for seed in seeds:
            row = point | {
                "seed": seed,
                "status": run.metrics_table.status[run.axes.find_run(seed, point)],
            }
            if row["status"] != DIVERGED:
                policy = run.policy(
                    seed, best=options["best"], snapshot=options["snapshot"], **point
                )
                returns = evaluate(policy, env, key, options["episodes"], sample=options["sample"])
                for statistic in ("mean", "std", "min", "max"):
                    row[statistic] = float(getattr(returns, statistic)())
            rows.append(row)
    print(pd.DataFrame(rows).to_string(index=False, float_format="{:.5g}".format))


def run_plot_command(args: list[str]) -> None:
    """Saves a figure of a run, by default in the run directory."""
    run, options = _load_run("plot", _PLOT_FLAGS, args)
    _validate_plot_options(options)
    if options["values"]:
        policy, env = select_policy_and_env(run, options)
        if isinstance(env, Game):
            raise ConfigError(f"--values does not apply to a game, got a run on {env.name}")
        figure, name = plots.plot_values(policy, env), "values"
    elif options["dilemma"]:
        selection = {name: options[name] for name in ("seed", "best", "snapshot")}
        figure, name = run.plot_dilemma(**selection, **select_sweep_point(run, options)), "dilemma"
    elif options["sweep"]:
        figure, name = run.plot_sweep(), "sweep"
    else:
        name = options["metric"] or run.main_metric
        figure = run.plot(name, smoothing=options["smoothing"])
    save_and_report_figure(figure, _get_output_path(run, options, f"{name.replace('/', '-')}.png"))


def run_render_command(args: list[str]) -> None:
    """Saves an animation of one episode or game, by default in the run directory."""
    run, options = _load_run("render", _RENDER_FLAGS, args)
    policy, env = select_policy_and_env(run, options)
    seed = get_key_seed(options)
    fps_option = {} if options["fps"] is None else {"fps": options["fps"]}
    if isinstance(env, Game):
        if options["sample"]:
            raise ConfigError("--sample does not apply to a game; --key changes the opening")
        assert isinstance(policy, GamePolicy)
        moves = arena(policy, env.opponent, games=1, seed=seed).moves[0]
        path = _get_output_path(run, options, "game.gif")
        print(f"Saved {plots.save_game(env, moves, path, policy, **fps_option)}")
    else:
        episodes = rollout(
            policy, env, make_key(seed), sample=options["sample"], max_steps=options["max_steps"]
        )
        path = _get_output_path(run, options, "episode.gif")
        print(f"Saved {plots.save_gif(episodes, env, path, policy=policy, **fps_option)}")


def _load_run(command: str, flags: dict[str, Flag], args: list[str]) -> tuple[Run, Options]:
    (directory,), options = parse_command(command, flags, args, operand_count=1)
    return load(directory), options


def _validate_plot_options(options: Options) -> None:
    figure_flags = [f"--{name}" for name in ("values", "sweep", "dilemma") if options[name]]
    if len(figure_flags) > 1:
        raise ConfigError(f"{' and '.join(figure_flags)} are mutually exclusive")
    for name, flag in POLICY_FLAGS.items():
        if options[name] != flag.default and not (options["values"] or options["dilemma"]):
            raise ConfigError(f"--{name} selects a policy, so it requires --values or --dilemma")


def _get_output_path(run: Run, options: Options, default_filename: str) -> Path:
    path = options["output"] or Path(str(run.directory), default_filename)
    return to_local_path("--output", path)

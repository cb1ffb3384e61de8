"""The `train` and `compare` commands."""

from collections.abc import Callable

import jax

from purejaxrl import training
from purejaxrl.agents import AGENTS, Agent
from purejaxrl.cli import agent_options
from purejaxrl.cli.distributed import DISTRIBUTED_FLAG, initialize_distributed
from purejaxrl.cli.figure_output import build_figure_flag, save_and_report_figure
from purejaxrl.cli.flags import Flag, Options, build_parameter_flags
from purejaxrl.cli.parser import parse_flags, split_operands
from purejaxrl.cli.values import parse_assignments, parse_names, parse_text
from purejaxrl.envs import Env, make
from purejaxrl.errors import ConfigError, resolve_name
from purejaxrl.experiments.compare import compare
from purejaxrl.experiments.overrides import apply_overrides
from purejaxrl.experiments.reporting.loggers import (
    CSVLogger,
    Logger,
    TensorBoardLogger,
    WandbLogger,
)
from purejaxrl.experiments.results import Run
from purejaxrl.experiments.run import run
from purejaxrl.experiments.storage.metrics_table import DIVERGED, UNFINISHED
from purejaxrl.presets import PRESETS, preset

DEFAULT_ENV_STEPS = 500_000

# The parameters of `run` that are flags of both commands.
_RUN_PARAMETERS = (
    "seeds log_points eval_episodes eval_every snapshot_every episode_log target_return "
    "max_episodes max_seconds progress checkpoint_seconds extend force max_parallel "
    "data_parallel allow_unused"
).split()
_COMMON_FLAGS = {
    "env_steps": Flag(
        DEFAULT_ENV_STEPS,
        "The environment steps of each run, rounded down to an integer number of iterations.",
    ),
    **build_parameter_flags(run, _RUN_PARAMETERS),
    "distributed": DISTRIBUTED_FLAG,
    "directory": Flag(
        None, "The output directory. Repeating the command resumes from it.", parse_text, "PATH"
    ),
    "plot": build_figure_flag("Save a figure of the results as .png, .pdf or .svg."),
}
_TRAIN_FLAGS = {
    **_COMMON_FLAGS,
    "sweep": Flag(
        None,
        "A grid of settings, as in learning_rate=1e-4,3e-4 env.gravity=9.8,12.",
        parse_assignments,
        "NAME=A,B ...",
    ),
    "accelerator": Flag(False, "Start from the larger preset, for a GPU or TPU."),
    "init_from": Flag(None, "A run directory with the initial states.", parse_text, "PATH"),
    "csv": Flag(None, "Write the metrics to this CSV file.", parse_text, "PATH"),
    "tensorboard": Flag(None, "Write TensorBoard logs to this directory.", parse_text, "PATH"),
    "wandb": Flag(None, "Log to this Weights & Biases project.", parse_text, "PROJECT"),
}
_COMPARE_FLAGS = {
    "envs": Flag(
        None,
        'The environments. Each AGENT may include settings, as in "ppo policy_loss=kl".',
        parse_names,
        "ENV ...",
    ),
    **_COMMON_FLAGS,
    "seeds": _COMMON_FLAGS["seeds"]._replace(default=8),
}
_LOGGER_FACTORIES: dict[str, Callable[[str], Logger]] = {
    "csv": CSVLogger,
    "tensorboard": TensorBoardLogger,
    "wandb": lambda project: WandbLogger(project=project),
}


def run_train_command(args: list[str]) -> None:
    """Trains an agent, starting from its preset for the environment or else from its defaults."""
    initialize_distributed(args)
    operands, flag_args = split_operands("train", args, operand_count=2)
    # Only `--help` is valid without operands. It then shows the flags of a default pair.
    agent_name = resolve_name("agent", operands[0] if operands else "ppo", AGENTS)
    default_env_name = "othello" if AGENTS[agent_name].plays_games else "CartPole-v1"
    env = make(operands[1] if len(operands) > 1 else default_env_name)
    agent, env_steps = _get_preset_or_defaults(agent_name, env)
    training.validate_agent_and_env(agent, env)

    setting_flags = agent_options.build_agent_flags(agent) | agent_options.build_env_flags(env)
    flags = _TRAIN_FLAGS | setting_flags
    flags["env_steps"] = flags["env_steps"]._replace(default=env_steps)
    options = parse_flags("train", flags, flag_args)
    options.pop("distributed", None)
    overrides = {name: options.pop(name) for name in setting_flags if name in options}

    # A setting such as the board size changes the environment's name, and so the preset.
    env_overrides = {name: value for name, value in overrides.items() if name.startswith("env.")}
    _, env = apply_overrides(agent, env, env_overrides)
    agent, env_steps = _get_preset_or_defaults(agent_name, env)
    if options.pop("accelerator", False):
        agent, _, env_steps = preset(agent_name, env.name, accelerator=True)
    if "sweep" in options:
        options["sweep"] = agent_options.resolve_sweep(agent, options["sweep"])
    agent, env = _apply_named_overrides(agent, env, overrides)

    plot_path = options.pop("plot", None)
    env_steps = options.pop("env_steps", env_steps)
    loggers = [
        make_logger(options.pop(name))
        for name, make_logger in _LOGGER_FACTORIES.items()
        if name in options
    ]
    result = run(agent, env, env_steps, loggers=loggers, **options)
    if jax.process_index() != 0:  # Only the primary process reports.
        return
    _print_scores(result)
    if plot_path:
        save_and_report_figure(result.plot(), plot_path)


def run_compare_command(args: list[str]) -> None:
    """Compares agents, each a name followed by any overrides, as in `"ppo policy_loss=kl"`."""
    initialize_distributed(args)
    specs, flag_args = split_operands("compare", args, operand_count=None)
    options = parse_flags("compare", _COMPARE_FLAGS, flag_args)
    options.pop("distributed", None)
    if not options.get("envs"):
        raise ConfigError("compare requires --envs, as in --envs CartPole-v1 Acrobot-v1")
    envs = [make(name) for name in options.pop("envs")]
    agents: dict[str, Agent] = {}
    for spec in specs:
        if spec in agents:
            raise ConfigError(f"agent {spec!r} is listed more than once")
        agents[spec] = _build_agent(spec, envs[0])

    plot_path = options.pop("plot", None)
    env_steps = options.pop("env_steps", DEFAULT_ENV_STEPS)
    study = compare(agents, envs, env_steps, **options)
    if jax.process_index() != 0:  # Only the primary process reports.
        return
    print(study)
    if study.finished and len(agents) > 1:
        print(study.improvement().to_string(float_format="{:.3f}".format))
    if study.finished and plot_path:
        save_and_report_figure(study.plot(), plot_path)


def _get_preset_or_defaults(agent_name: str, env: Env) -> tuple[Agent, int]:
    """Returns an agent and its budget in environment steps."""
    return PRESETS.get(agent_name, {}).get(env.name, (AGENTS[agent_name](), DEFAULT_ENV_STEPS))


def _build_agent(spec: str, env: Env) -> Agent:
    """Returns the agent that `spec`, of the form `NAME [FIELD=VALUE ...]`, describes."""
    agent_name, *assignments = spec.split() or [""]
    overrides = parse_assignments(assignments)
    if any(name.startswith("env.") for name in overrides):
        raise ConfigError(f"agent {spec!r} cannot override a setting of the environment")
    agent_class = AGENTS[resolve_name("agent", agent_name, AGENTS)]
    agent, _ = _apply_named_overrides(agent_class(), env, overrides)
    return agent


def _apply_named_overrides(agent: Agent, env: Env, overrides: Options) -> tuple[Agent, Env]:
    """Applies `overrides`, in which a name such as `cnn` or `adam` stands for an object."""
    return apply_overrides(agent, env, agent_options.resolve_settings(agent, overrides))


def _print_scores(result: Run) -> None:
    summary, seed_count = result.compute_summary_columns(), len(result.axes.seeds)
    if result.axes.labels:
        print(result)
    else:
        score, low, high = (summary[name][0] for name in ("score", "low", "high"))
        interval = f" (95% interval {low:.5g} to {high:.5g}, {seed_count} seeds)"
        print(f"{result.title}: score {score:.5g}{interval if seed_count > 1 else ''}")
    for status in (DIVERGED, UNFINISHED):
        if run_count := summary[status].sum():
            print(f"{status.capitalize()}: {run_count} of {result.axes.run_count} runs")
    if result.directory:
        print(f"Saved {result.directory}")

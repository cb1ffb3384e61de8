"""`compare`: training of several agents on several environments with the same seeds."""

import dataclasses
import inspect
import itertools
import math
import time
import urllib.parse
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np

from purejaxrl._jax.compilation import evict_compilation_cache
from purejaxrl.agents import Agent
from purejaxrl.envs import Env, make
from purejaxrl.errors import ConfigError, make_unknown_name_error, resolve_name
from purejaxrl.evaluation import evaluate
from purejaxrl.experiments.execution.plan import RunConfig, make_plan
from purejaxrl.experiments.execution.run_options import RunOptions
from purejaxrl.experiments.results import Run
from purejaxrl.experiments.run import run, validate_max_seconds
from purejaxrl.experiments.setting_checks import require_effective_settings
from purejaxrl.experiments.storage.manifest import MANIFEST_NAME
from purejaxrl.experiments.study import Study
from purejaxrl.experiments.sweeps import parse_sweep
from purejaxrl.games import Game
from purejaxrl.keys import make_key
from purejaxrl.paths import StrPath, to_local_path
from purejaxrl.policies.uniform_random import RandomPolicy
from purejaxrl.search import RandomPlayer
from purejaxrl.type_aliases import Setting, Untyped
from purejaxrl.validation import Bounds, validate_bool, validate_float


def compare(
    agents: Mapping[str, Agent],
    envs: Sequence[str | Env] | Mapping[str, str | Env],
    env_steps: float | Mapping[str, float],
    *,
    seeds: int | Sequence[int] = 8,
    directory: StrPath | None = None,
    bounds: Mapping[str, tuple[float, float]] | None = None,
    max_seconds: float | None = None,
    **options: Setting,
) -> Study:
    """Trains every agent on every environment with the same seeds.

    Args:
        agents: The agents, by display name.
        envs: A list of environment names or results of `make`, or a dict of them by display name.
        env_steps: The budget of each run, or a dict of budgets by environment name.
        seeds: A count n, for seeds 0 to n-1, or a list of seeds.
        directory: The parent of one run directory for each agent and environment. Repeating the
            call resumes from them.
        bounds: By environment name, the scores that are normalized to 0 and 1. The default is the
            lowest and the highest score among all runs and a uniformly random policy.
        max_seconds: Pause the study after this many seconds.
        **options: Other arguments of `run`, except `sweep` and `loggers`.

    Returns:
        The `Run` of each agent and environment, with statistics over them.

    Raises:
        ConfigError: If an argument is invalid, or a setting has no effect in any environment. All
            pairs of an agent and an environment are validated before the first is trained.
        StorageError: If a run directory cannot be read or written.
    """
    named_envs = _make_named_envs(envs)
    if not isinstance(agents, Mapping) or not agents:
        raise ConfigError('agents must be a dict such as {"clip": prl.PPO()}')
    if options.get("sweep") or options.get("loggers") or options.get("eval_episodes") == 0:
        raise ConfigError("compare takes no sweep or loggers, and requires eval_episodes >= 1")
    deadline = time.monotonic() + validate_max_seconds(max_seconds)
    budgets = env_steps if isinstance(env_steps, Mapping) else dict.fromkeys(named_envs, env_steps)
    budgets = _resolve_env_names(budgets, named_envs)
    bounds = _resolve_env_names(bounds or {}, named_envs)
    for env_name in named_envs:
        if env_name not in budgets:
            raise ConfigError(f"env_steps has no budget for {env_name}")
    for env_name, score_bounds in bounds.items():
        _validate_score_bounds(f"bounds[{env_name!r}]", score_bounds)
    root = None if directory is None else to_local_path("directory", directory)
    _validate_pairs(agents, named_envs, budgets, options, root)

    runs: dict[str, dict[str, Run]] = {agent_name: {} for agent_name in agents}
    for agent_name, env_name in itertools.product(agents, named_envs):
        run_directory = None
        if root is not None:
            run_directory = root / _escape_name(agent_name) / _escape_name(env_name)
        # Unused settings were checked over all environments together.
        options |= {"max_seconds": max(0, deadline - time.monotonic()), "allow_unused": True}
        runs[agent_name][env_name] = run(
            agents[agent_name],
            named_envs[env_name],
            budgets[env_name],
            seeds=seeds,
            directory=run_directory,
            **options,
        )
    for env_name, env in named_envs.items():
        if env_name not in bounds:
            env_runs = (runs_by_env[env_name] for runs_by_env in runs.values())
            bounds[env_name] = _compute_default_bounds(env, env_runs)
    return Study(runs, {env_name: bounds[env_name] for env_name in named_envs})


def _make_named_envs(envs: Setting) -> dict[str, Env]:
    """Returns the `envs` argument of `compare` as environments by display name."""
    specs = [envs] if isinstance(envs, str | Env | Game) else envs
    if not np.iterable(specs):
        raise ConfigError(f"envs must be a list or a dict of environments, got {envs!r}")
    instances: list[Untyped] = [
        spec if isinstance(spec, Env | Game) else make(spec)
        for spec in (specs.values() if isinstance(specs, Mapping) else specs)
    ]
    names = list(specs) if isinstance(specs, Mapping) else [env.name for env in instances]
    if not names or len(set(names)) < len(names):
        raise ConfigError(f"envs must have different names, got {names}; name them in a dict")
    if not all(isinstance(name, str) for name in names):
        raise ConfigError(f"the names in envs must be strings, got {names}")
    return dict(zip(names, instances, strict=True))


def _resolve_env_names[Value](
    values: Mapping[str, Value], envs: Mapping[str, Env]
) -> dict[str, Value]:
    """Returns `values` with each key spelled as in `envs`."""
    return {
        resolve_name("environment of this study", name, envs): value
        for name, value in values.items()
    }


def _validate_score_bounds(name: str, score_bounds: Setting) -> None:
    if np.shape(score_bounds) == (2,):
        low, high = (
            validate_float(name, bound, Bounds(allow_infinite=True)) for bound in score_bounds
        )
        if low < high:
            return
    raise ConfigError(f"{name} must be (low, high) with low < high, got {score_bounds}")


def _validate_pairs(
    agents: Mapping[str, Agent],
    envs: Mapping[str, Env],
    budgets: Mapping[str, float],
    options: Mapping[str, Setting],
    directory: Path | None,
) -> None:
    """Raises `ConfigError` for an invalid pair, or a setting that no environment is affected by."""
    parameter_names = inspect.signature(run).parameters
    for name in options:
        if name not in parameter_names:
            raise make_unknown_name_error("argument", name, parameter_names)
    option_names = {field.name for field in dataclasses.fields(RunOptions)}
    run_options = RunOptions(**{name: options[name] for name in option_names & options.keys()})
    allow_unused = validate_bool("allow_unused", options.get("allow_unused", False))
    from_scratch = options.get("init_from") is None
    axes, _ = parse_sweep(None, 1)
    for agent_name, agent in agents.items():
        plans = [
            make_plan(RunConfig(agent, env), budgets[name], axes, [{}], run_options, from_scratch)
            for name, env in envs.items()
        ]
        is_resume = directory is not None and any(
            (directory / _escape_name(agent_name)).glob(f"*/{MANIFEST_NAME}")
        )
        if not (allow_unused or is_resume):
            require_effective_settings(plans)


def _compute_default_bounds(env: Env, runs: Iterable[Run]) -> tuple[float, float]:
    """Returns the lowest and the highest finite score of `runs` and of a random policy."""
    evict_compilation_cache()  # each environment compiles another evaluation
    is_game = isinstance(env, Game)
    policy = RandomPlayer() if is_game else RandomPolicy(env.observation_space, env.action_space)
    scores = [float(evaluate(policy, env, make_key(0), sample=True).mean())]
    scores += [float(score) for results in runs for score in results.scores.values]
    finite_scores = [score for score in scores if math.isfinite(score)] or [math.nan]
    return min(finite_scores), max(finite_scores)


def _escape_name(name: str) -> str:
    """Returns `name` as a single path component, which is different for different names."""
    escaped = urllib.parse.quote(str(name), safe="=,()+ ")
    return "%2E" + escaped[1:] if escaped.startswith(".") else escaped

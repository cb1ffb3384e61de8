"""Validation of an experiment, and grouping of the runs that can share a compiled program."""

import dataclasses
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np

from purejaxrl import training
from purejaxrl._jax.compilation import is_small_program
from purejaxrl._jax.intermediates import get_max_intermediate_bytes
from purejaxrl.agents import Agent
from purejaxrl.envs import Env
from purejaxrl.errors import ConfigError
from purejaxrl.evaluation import advance_evaluation, init_evaluation
from purejaxrl.experiments.execution.episode_log import (
    LoggingEnv,
    find_episode_log,
    unwrap_logging_env,
)
from purejaxrl.experiments.execution.run_options import RunOptions
from purejaxrl.experiments.execution.trace_cache import compute_cached
from purejaxrl.experiments.overrides import apply_overrides
from purejaxrl.experiments.storage.metrics_table import MetricsTable
from purejaxrl.experiments.sweeps import SweepAxes
from purejaxrl.keys import make_key
from purejaxrl.policies.base import Policy
from purejaxrl.type_aliases import JSON, PyTree, Setting
from purejaxrl.validation import ceil_divide


class RunConfig(NamedTuple):
    """The agent and the environment at one point of a sweep."""

    agent: Agent
    env: Env


@dataclasses.dataclass
class CompilationGroup:
    """Runs that differ only in their seeds and traced hyperparameters.

    Attributes:
        runs: The indices of the runs.
        state_template: The shapes and dtypes of one run's training state.
        policy_template: The shapes and dtypes of one run's policy.
        evaluation_template: The same for one run's evaluation state, or None without evaluation.
        metric_names: The sorted names of the metrics that the agent reports.
        state_bytes: The size of one run's training state.
        max_intermediate_bytes: The size of the largest other array in an iteration.
        evaluation_bytes: The estimated memory of one run's evaluation.
        has_small_kernels: Whether the kernels are too short for intra-op parallelism on a CPU.
    """

    runs: list[int]
    state_template: PyTree
    policy_template: PyTree
    evaluation_template: PyTree
    metric_names: list[str]
    state_bytes: int
    max_intermediate_bytes: int
    evaluation_bytes: int = 0
    has_small_kernels: bool = False


@dataclasses.dataclass
class ExperimentPlan:
    """Everything that determines the results of an experiment.

    Attributes:
        axes: The sweep points and seeds.
        user_configs: The validated agent and environment of each sweep point.
        configs: The result of `prepare_run_config` for each sweep point.
        groups: A partition of the runs by compiled program.
        env_steps: The budget of each run.
        options: The options for logging, evaluation and early stopping.
    """

    axes: SweepAxes
    user_configs: list[RunConfig]
    configs: list[RunConfig]
    groups: list[CompilationGroup]
    env_steps: int
    options: RunOptions

    def get_config(self, run_index: int) -> RunConfig:
        """Returns the agent and the environment that a run trains with."""
        return self.configs[self.axes.get_point_index(run_index)]

    @property
    def metric_names(self) -> list[str]:
        """The sorted names of the metrics that at least one run reports."""
        return sorted({name for group in self.groups for name in group.metric_names})

    def init_metrics_table(self) -> MetricsTable:
        """Returns the metrics table of runs that have not started."""
        steps_per_iteration = [config.agent.steps_per_iteration for config in self.configs]
        return MetricsTable.create(
            np.repeat(np.array(steps_per_iteration, np.int64), len(self.axes.seeds)),
            self.metric_names,
            self.env_steps,
            self.options.log_points,
            self.options.episode_log,
        )


def make_plan(
    base_config: RunConfig,
    env_steps: float,
    axes: SweepAxes,
    point_overrides: Sequence[Mapping[str, Setting]],
    options: RunOptions,
    from_scratch: bool,
) -> ExperimentPlan:
    """Validates and groups the points of a sweep. This traces programs but compiles none."""
    training.validate_agent_and_env(*base_config)
    if base_config.agent.plays_games:
        _validate_game_options(options)
    user_configs, configs, seed_count = [], [], len(axes.seeds)
    runs_by_signature: dict[Hashable, list[int]] = {}
    for point_index, overrides in enumerate(point_overrides):
        agent, env = apply_overrides(*base_config, overrides)
        agent, _ = training.plan_iterations(agent, env, env_steps, 1, from_scratch)
        user_configs.append(RunConfig(agent, env))
        configs.append(prepare_run_config(agent, env, options.episode_log))
        leaves, structure = jax.tree.flatten(configs[-1])
        signature = structure, tuple((leaf.shape, leaf.dtype) for leaf in leaves)
        runs = range(point_index * seed_count, (point_index + 1) * seed_count)
        runs_by_signature.setdefault(signature, []).extend(runs)
    groups = [
        _trace_group(configs[axes.get_point_index(runs[0])], runs, options)
        for runs in runs_by_signature.values()
    ]
    return ExperimentPlan(axes, user_configs, configs, groups, int(env_steps), options)


def prepare_run_config(agent: Agent, env: Env, episode_log: int) -> RunConfig:
    """Returns a validated config whose leaves are NumPy arrays, so that configs can be stacked."""
    agent = agent.validate(env)
    if episode_log:
        env = LoggingEnv(env, ceil_divide(episode_log, getattr(agent, "num_envs", 1)))
    return jax.tree.map(
        lambda leaf: np.asarray(leaf, jax.dtypes.result_type(leaf)), RunConfig(agent, env)
    )


def count_bytes(tree: PyTree) -> int:
    """Returns the total size of a pytree of arrays or `ShapeDtypeStruct`s."""
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def _validate_game_options(options: RunOptions) -> None:
    if options.episode_log:
        raise ConfigError("episode_log is for single-agent environments, not games")
    if options.target_return is not None and not options.eval_every:
        raise ConfigError(
            "in a game, target_return needs eval_every, because self-play returns do not measure "
            "playing strength"
        )


def _trace_group(config: RunConfig, runs: list[int], options: RunOptions) -> CompilationGroup:
    state, policy = training.trace_initialization(*config).out_info
    if options.episode_log:
        find_episode_log(state)  # raises if the state has none
    env, evaluation = unwrap_logging_env(config.env), None
    if options.eval_episodes:
        key = jax.eval_shape(make_key, 0)
        evaluation = init_evaluation.eval_shape(policy, env, key, options.eval_episodes)

    def summarize_programs() -> JSON:
        _, program = training.trace_programs(*config)
        _, metrics = program.out_info
        return {
            "metric_names": sorted(metrics),
            "max_intermediate_bytes": get_max_intermediate_bytes(program, _get_shapes(state)),
            "evaluation_bytes": _estimate_evaluation_bytes(policy, env, evaluation),
            "has_small_kernels": is_small_program(program.jaxpr.jaxpr),
        }

    summary = compute_cached(f"summary {options.eval_episodes}", config, summarize_programs)
    return CompilationGroup(
        runs, state, policy, evaluation, state_bytes=count_bytes(state), **summary
    )


def _estimate_evaluation_bytes(policy: Policy, env: Env, state: PyTree) -> int:
    if state is None:
        return 0
    program = advance_evaluation.trace(policy, env, state, np.int32(0), np.int32(0), np.True_)
    return 2 * count_bytes(state) + 3 * get_max_intermediate_bytes(program, _get_shapes(policy))


def _get_shapes(tree: PyTree) -> set[tuple[int, ...]]:
    return {leaf.shape for leaf in jax.tree.leaves(tree)}

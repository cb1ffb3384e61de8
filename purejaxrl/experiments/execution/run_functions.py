"""The pure functions of a single run, which `jit_over_runs` maps over a batch of runs.

Each takes an argument that all runs share, then the run's `RunConfig`, then per-run arguments.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array
from jax.typing import ArrayLike

from purejaxrl import training
from purejaxrl.agents import AgentState
from purejaxrl.evaluation import advance_evaluation, init_evaluation
from purejaxrl.experiments.execution.episode_log import unwrap_logging_env
from purejaxrl.experiments.execution.plan import RunConfig
from purejaxrl.keys import make_key
from purejaxrl.policies.base import Policy
from purejaxrl.type_aliases import PyTree

# `init_training_state` uses streams 0 and 1 of a seed's key.
_EVALUATION_STREAM = 2


class EvaluationOptions(struct.PyTreeNode):
    """Selects the episodes of an evaluation."""

    episode_count: int = struct.field(pytree_node=False)
    evaluation_index: ArrayLike  # 0 for the final score, and otherwise the log index plus 1


class TrainingOutput(NamedTuple):
    """The result of a chunk of training iterations."""

    state: AgentState
    accumulator: Array  # [2, metrics, 2], the compensated metric sums
    is_finite: Array  # bool [], whether all arrays of the policy are finite


class EvaluationOutput(NamedTuple):
    """The result of a chunk of evaluation steps."""

    state: PyTree
    is_running: Array  # bool [], whether an episode has not ended
    mean_return: Array  # [], valid once `is_running` is false


def start_training(
    iteration_count: Array, config: RunConfig, seed: Array, source_state: AgentState | None
) -> AgentState:
    """Returns the initial state of a run, which continues from `source_state` if there is one."""
    return training.init_training_state(*config, make_key(seed), iteration_count, source_state)


def resume_training(iteration_count: Array, config: RunConfig, state: AgentState) -> AgentState:
    """Returns a saved state with its horizon updated, which changes only for an extended run."""
    return state.replace(horizon=state.iteration + iteration_count)


def continue_training(
    iteration_count: Array, config: RunConfig, state: AgentState, accumulator: Array
) -> TrainingOutput:
    """Trains for `iteration_count` iterations and adds their metrics to `accumulator`."""
    state, accumulator = training.run_iterations(*config, state, iteration_count, accumulator)
    # The bounds of the action space may be infinite in a valid policy.
    leaves = jax.tree.leaves(get_policy(None, config, state).replace(action_space=None))
    is_finite = jnp.array([jnp.isfinite(leaf).all() for leaf in leaves], bool).all()
    return TrainingOutput(state, accumulator, is_finite)


def get_policy(_: None, config: RunConfig, state: AgentState) -> Policy:
    """Returns the policy of `state`."""
    return config.agent.policy(config.env, state)


def count_milestones(_: None, config: RunConfig, state: AgentState) -> Array:
    """Returns the number of milestones that `state` has reached."""
    return config.agent.count_milestones(state)


def start_evaluation(
    options: EvaluationOptions, config: RunConfig, seed: Array, policy: Policy
) -> PyTree:
    """Returns the initial state of an evaluation, with keys independent of those of training."""
    stream_key = jax.random.fold_in(make_key(seed), _EVALUATION_STREAM)
    key = jax.random.fold_in(stream_key, options.evaluation_index)
    return init_evaluation(policy, unwrap_logging_env(config.env), key, options.episode_count)


def continue_evaluation(
    step_range: Array, config: RunConfig, policy: Policy, state: PyTree, is_active: Array
) -> EvaluationOutput:
    """Takes the greedy steps from index `step_range[0]` up to `step_range[1]`."""
    env = unwrap_logging_env(config.env)
    state, is_running = advance_evaluation(policy, env, state, *step_range, is_active)
    return EvaluationOutput(state, is_running, state.get_returns(env).mean())

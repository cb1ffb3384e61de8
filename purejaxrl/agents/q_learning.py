"""Tabular Q-learning."""

import math
from typing import Self

import jax
import jax.numpy as jnp
from jax import Array

from purejaxrl import ops
from purejaxrl.agents import fields
from purejaxrl.agents.base import Agent, AgentState
from purejaxrl.agents.components import build_component
from purejaxrl.agents.components.exploration import QExploration, collect_q_rollout
from purejaxrl.agents.components.rollout import Actors
from purejaxrl.envs import Env
from purejaxrl.envs.trajectory import Trajectory, flatten_time, validate_batch
from purejaxrl.errors import ConfigError
from purejaxrl.metrics import Metrics
from purejaxrl.policies.q_value import TablePolicy, list_radices
from purejaxrl.type_aliases import PRNGKey

MAX_CELLS = 2**27
_MAX_VISIT_COUNT = 2**30  # so that adding a batch cannot overflow int32


class QLearningState(AgentState, kw_only=True):
    """The training state of `QLearning`."""

    table: Array  # [S, A], the action values
    visits: Array  # [S, A], the updates of each cell
    actors: Actors


class QLearning(Agent[QLearningState, TablePolicy, Env], kw_only=True):
    """Tabular Q-learning, for observations that are `Discrete` or boolean.

    Attributes:
        num_envs: The number of parallel environments.
        num_steps: The steps that each environment takes in one iteration.
        gamma: The discount factor.
        learning_rate: The learning rate at a cell's first visit.
        learning_rate_decay: At a cell's nth visit the learning rate is divided by n to this power.
        initial_value: The initial value of every cell. An optimistic one drives exploration.
        exploration: "epsilon" for epsilon-greedy, or "softmax" over the action values.
        epsilon_start: The initial probability of a random action.
        epsilon_end: The final probability of a random action.
        temperature: The initial temperature of softmax exploration.
        temperature_end: The final temperature. None keeps it constant.
        exploration_decay: The schedule of epsilon or the temperature: "linear" or "geometric".
        exploration_fraction: The fraction of the budget that this schedule spans.

    References:
        Watkins and Dayan, 1992, https://doi.org/10.1007/BF00992698
    """

    num_envs: int = fields.size(16)
    num_steps: int = fields.size(1)
    gamma: float = fields.coefficient(0.99, maximum=1)
    learning_rate: float = fields.coefficient(1.0, maximum=1)
    learning_rate_decay: float = fields.coefficient(0.6, maximum=1)
    initial_value: float = fields.coefficient(0.0, minimum=-math.inf)

    exploration: str = fields.choice("epsilon", "softmax")
    epsilon_start: float = fields.coefficient(1.0, maximum=1)
    epsilon_end: float = fields.coefficient(0.05, maximum=1)
    temperature: float = fields.coefficient(1.0, above=0)
    temperature_end: float | None = fields.coefficient(None, above=0)
    exploration_decay: str = fields.choice("linear", "geometric")
    exploration_fraction: float = fields.coefficient(0.2, maximum=1)

    @property
    def steps_per_iteration(self) -> int:
        """The steps of all environments in one iteration."""
        return self.num_envs * self.num_steps

    def validate(self, env: Env) -> Self:
        """Returns this agent with canonical field values, or raises `ConfigError`."""
        agent, space = super().validate(env), env.observation_space
        build_component(QExploration, agent).validate(env, type(self).__name__)
        if not all(leaf.categories or leaf.dtype == bool for leaf in space.leaves):
            raise ConfigError(
                f"QLearning needs a Discrete or boolean observation_space, and {env.name} has "
                f"{space}; DQN takes any"
            )
        bit_count = sum(map(math.log2, [*list_radices(space), env.action_space.size]))
        if bit_count > math.log2(MAX_CELLS):
            raise ConfigError(
                f"{env.name}'s observation_space needs a table of 2^{bit_count:.0f} cells, and "
                f"QLearning's limit is {MAX_CELLS:,}; DQN takes any"
            )
        return agent

    def policy(self, env: Env, state: QLearningState) -> TablePolicy:
        """Returns the policy with the table and the exploration rates of `state`."""
        rates = build_component(QExploration, self).compute_rates(state.progress)
        return TablePolicy(
            observation_space=env.observation_space,
            action_space=env.action_space,
            epsilon=rates.epsilon,
            temperature=rates.temperature,
            table=state.table,
        )

    def init(self, env: Env, key: PRNGKey) -> QLearningState:
        """Returns the initial training state."""
        run_key, env_key = jax.random.split(key)
        shape = math.prod(list_radices(env.observation_space)), env.action_space.size
        return QLearningState(
            key=run_key,
            table=jnp.full(shape, self.initial_value, jnp.float32),
            visits=jnp.zeros(shape, jnp.int32),
            actors=Actors.start(env, env_key, self.num_envs),
        )

    def collect(
        self, env: Env, state: QLearningState, key: PRNGKey
    ) -> tuple[QLearningState, Trajectory, Metrics]:
        """Explores for `[num_steps, num_envs]` steps."""
        policy = self.policy(env, state)
        actors, batch, metrics = collect_q_rollout(env, policy, state.actors, key, self.num_steps)
        return state.replace(actors=actors), batch, metrics

    def compute_targets(self, env: Env, state: QLearningState, batch: Trajectory) -> Array:
        """Computes `reward + gamma * max Q(next observation, .)`.

        Args:
            env: The environment.
            state: The state before the update.
            batch: `[T, B]` steps.

        Returns:
            The `[T, B]` TD targets.
        """
        steps = flatten_time(batch)
        next_value = self.policy(env, state).compute_q_values(steps.final_view).max(axis=1)
        targets = ops.td_targets(steps.reward, next_value, steps.terminated, self.gamma)
        return targets.reshape(batch.reward.shape)

    def update(
        self, env: Env, state: QLearningState, batch: Trajectory, key: PRNGKey
    ) -> tuple[QLearningState, Metrics]:
        """Moves each cell towards the mean of its targets in `[T, B]` steps, and never past it."""
        batch = validate_batch(batch, env)
        steps, targets = flatten_time((batch, self.compute_targets(env, state, batch)))
        cell = self.policy(env, state).compute_row_indices(steps.view.observation), steps.action
        q_value = state.table[cell]
        td_error = targets - q_value

        previous_visits, visits = state.visits[cell], state.visits.at[cell].add(1)
        batch_visits = visits[cell] - previous_visits
        decay = jnp.float32(previous_visits + 1) ** -self.learning_rate_decay
        learning_rate = self.learning_rate * decay
        # A cell's step sizes sum to at most 1. A learning rate of 1 / n gives the exact mean.
        step_size = learning_rate / (1 + (batch_visits - 1) * learning_rate)
        state = state.replace(
            table=state.table.at[cell].add(step_size * td_error),
            visits=visits.at[cell].min(_MAX_VISIT_COUNT),
        )
        return state, {
            "loss": jnp.mean(td_error**2) / 2,
            "mean_q": q_value.mean(),
            "learning_rate": learning_rate.mean(),
        }

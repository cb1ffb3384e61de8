"""The interface between an algorithm and the functions that train it."""

import dataclasses
from collections.abc import Mapping
from typing import ClassVar, Generic, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from typing_extensions import TypeVar

from purejaxrl.agents.fields import declare_plain_fields, validate_fields
from purejaxrl.errors import make_unknown_name_error
from purejaxrl.foreign_names import reject_foreign_name
from purejaxrl.metrics import Metrics
from purejaxrl.policies.base import Policy
from purejaxrl.type_aliases import Params, PRNGKey, PyTree, Setting, Untyped

MAX_ITERATIONS = 2**31 - 1


class AgentState(struct.PyTreeNode, kw_only=True):
    """The base class of every agent's training state, which holds arrays only.

    Attributes:
        key: The run's root key. It never changes; each iteration folds its index into it.
        iteration: The `[]` number of finished iterations.
        horizon: The `[]` number of iterations in the budget.
    """

    key: PRNGKey
    iteration: Array = struct.field(default_factory=lambda: jnp.int32(0))
    horizon: Array = struct.field(default_factory=lambda: jnp.int32(MAX_ITERATIONS))

    @property
    def progress(self) -> Array:
        """The `[]` fraction of the budget that is spent, which schedules follow."""
        return jnp.minimum(self.iteration / self.horizon, 1.0).astype(jnp.float32)


State = TypeVar("State", bound=AgentState, default=Untyped)
PolicyType = TypeVar("PolicyType", bound=Policy, default=Untyped)
Environment = TypeVar("Environment", default=Untyped)  # `Env`, or `Game`


class Agent(struct.PyTreeNode, Generic[State, PolicyType, Environment]):
    """The base class of every algorithm: a frozen pytree of hyperparameters.

    A subclass defines `steps_per_iteration`, `init`, `collect`, `update` and `policy`. It declares
    its hyperparameters as fields. A plain `float` or array field is traced, one with a `bool`,
    `int` or `str` default is static, and `prl.fields` adds bounds. A plain default for an inherited
    field keeps that field's kind and bounds.

    Raises:
        ConfigError: If a keyword argument is not a field. The message names the nearest one.
    """

    plays_games: ClassVar[bool] = False  # whether `env` is a two-player `Game`

    def __init_subclass__(cls, **options: bool) -> None:
        declare_plain_fields(cls)
        super().__init_subclass__(**options)

    def __new__(cls, *args: Setting, **settings: Setting) -> Self:
        """Rejects an unknown field here, since the generated `__init__` suggests no other name."""
        kind, field_names = f"{cls.__name__} field", cls.__dataclass_fields__
        for name in settings:
            if name not in field_names:
                reject_foreign_name(kind, name, field_names)
                raise make_unknown_name_error(kind, name, field_names)
        return super().__new__(cls)

    @property
    def steps_per_iteration(self) -> int:
        """The environment steps in one iteration, summed over all parallel environments."""
        raise NotImplementedError

    def init(self, env: Environment, key: PRNGKey) -> State:
        """Creates the initial training state.

        Args:
            env: The environment, from `prl.make`.
            key: The seed of the whole run.

        Returns:
            An instance of a subclass of `AgentState`.
        """
        raise NotImplementedError

    def collect(
        self, env: Environment, state: State, key: PRNGKey
    ) -> tuple[State, PyTree, Metrics]:
        """Takes `steps_per_iteration` environment steps.

        Args:
            env: The environment.
            state: The training state.
            key: This iteration's key for collection.

        Returns:
            The next state, the batch for `update`, and the episodes' scalar metrics.
        """
        raise NotImplementedError

    def update(
        self, env: Environment, state: State, batch: PyTree, key: PRNGKey
    ) -> tuple[State, Metrics]:
        """Learns from one batch.

        Args:
            env: The environment.
            state: The training state.
            batch: What `collect` returned. The built-in single-player agents also accept a
                `[T, B]` `prl.Trajectory` whose size divides into their minibatches.
            key: This iteration's key for the update.

        Returns:
            The next state, and scalar metrics: arrays, `prl.Mean` or `prl.Total`.

        Raises:
            ConfigError: If the shapes of `batch` do not match `env` or the agent.
        """
        raise NotImplementedError

    def policy(self, env: Environment, state: State) -> PolicyType:
        """Extracts the policy, which is evaluated and saved.

        Args:
            env: The environment.
            state: The training state.

        Returns:
            A policy that acts on raw observations, with any normalisation statistics frozen.
        """
        raise NotImplementedError

    def step(self, env: Environment, state: State) -> tuple[State, Metrics]:
        """Runs one iteration: `collect`, and then `update`.

        Args:
            env: The environment.
            state: The training state.

        Returns:
            The next state, and the metrics of both stages.
        """
        collect_key, update_key = jax.random.split(jax.random.fold_in(state.key, state.iteration))
        state, batch, episode_metrics = self.collect(env, state, collect_key)
        state, update_metrics = self.update(env, state, batch, update_key)
        return state.replace(iteration=state.iteration + 1), episode_metrics | update_metrics

    def build_policy(self, env: Environment, state: State, params: Params) -> PolicyType:
        """Builds the policy that applies exactly `params`, for rollouts, targets and losses.

        Args:
            env: The environment.
            state: A training state that has the fields `params` and `optimizer_state`.
            params: The parameters, such as `state.params` or `state.target_params`.

        Returns:
            The result of `policy`, without a schedule-free optimiser's evaluation weights.
        """
        return self.policy(env, state.replace(params=params, optimizer_state=None))

    # The remaining members are optional.

    def validate(self, env: Environment) -> Self:
        """Checks the fields against their bounds, each other and `env`, before any compilation.

        Returns:
            This agent with canonical field values, so that `1` and `1.0` share a compilation.

        Raises:
            ConfigError: If a field is invalid. The message names it.
        """
        return dataclasses.replace(self, **validate_fields(self))

    def list_inapplicable_fields(self, env: Environment) -> tuple[str, ...]:
        """Returns the fields that have no effect given the others, where tracing cannot show it."""
        return ()

    def check_budget(self, env_steps: int) -> None:
        """Raises `ConfigError` if a new run of `env_steps` steps would end before it learns."""

    def review(self, metrics: Mapping[str, np.ndarray], final: bool) -> None:
        """Inspects metrics on the host during `prl.run`. It may raise or warn.

        Args:
            metrics: The latest value of each metric, as `[runs]` arrays.
            final: Whether those runs have finished.
        """

    @property
    def milestone_period(self) -> int | None:
        """The iterations between calls to `count_milestones` by `prl.run`, or None for no calls."""
        return None

    def count_milestones(self, state: State) -> Array:
        """Returns a `[]` count. `prl.run` saves the policy whenever it has increased.

        It may change only in iterations that are multiples of `milestone_period`.
        """
        raise NotImplementedError

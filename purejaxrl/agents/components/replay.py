"""Experience replay for the off-policy agents: storage, sampling, the warm-up and priorities."""

import dataclasses
from collections.abc import Callable
from typing import Protocol, Self

import jax
import jax.numpy as jnp
import optax
from jax import Array

from purejaxrl._jax.compilation import compute_if
from purejaxrl.agents.components.losses import LossResult, average_metrics, validate_loss
from purejaxrl.agents.components.normalization import ObservationMoments, update_observation_stats
from purejaxrl.envs import Box, Env, View
from purejaxrl.envs.trajectory import Trajectory, validate_batch
from purejaxrl.errors import ConfigError
from purejaxrl.metrics import Mean, Metrics, Total
from purejaxrl.replay import (
    BestEpisodeReplayBuffer,
    CircularReplayBuffer,
    ReplayBuffer,
    SumTreePriorities,
    Transitions,
    get_truncation_interval,
)
from purejaxrl.type_aliases import Params, PRNGKey, PyTree, Scalar

MAX_STEPS = 2**29  # in the buffer or the warm-up, so that int32 counts them and their observations
# The state fields that a gradient step may change. Only these pass through loops and conditionals,
# because under `vmap` either would copy the replay buffer.
LEARNED_FIELDS = ("params", "optimizer_state", "target_params", "steps_since_target_update")


class ReplayState(Protocol):
    """The state fields that an agent needs in order to use `Replay`."""

    params: Params
    optimizer_state: optax.OptState
    observation_moments: ObservationMoments
    target_params: Params
    steps_since_target_update: Array
    warmup_steps_remaining: Array
    replay: ReplayBuffer
    priorities: SumTreePriorities | None

    @property
    def progress(self) -> Array:
        """The fraction of the budget that is spent."""

    def replace(self, **changes: PyTree) -> Self:
        """Returns a copy with some fields changed."""


@dataclasses.dataclass(frozen=True)
class Replay:
    """The replay fields of an agent, and the operations that they configure."""

    num_envs: int
    num_steps: int
    gamma: Scalar
    buffer_size: int
    batch_size: int
    learning_starts: int
    num_updates: int
    n_step: int
    prioritized: bool
    priority_exponent: Scalar
    importance_exponent: Scalar
    keep_best_episodes: bool
    accumulate_batches: int = 1

    def validate(self, env: Env) -> None:
        """Raises `ConfigError` if `buffer_size` is too small for the other fields."""
        required_sizes = {
            "batch_size": self.batch_size,
            "one insert, num_envs * num_steps": self.num_envs * self.num_steps,
            "one n-step transition per environment, num_envs * n_step": self.num_envs * self.n_step,
        }
        if self.keep_best_episodes:
            if env.time_limit is None:
                raise ConfigError("keep_best_episodes needs a time limit that is not traced")
            name = "the episodes in progress that keep_best_episodes holds, num_envs * time limit"
            required_sizes[name] = self.num_envs * env.time_limit
        for name, size in required_sizes.items():
            if self.buffer_size < size:
                raise ConfigError(f"buffer_size={self.buffer_size} is less than {name} = {size}")

    def check_budget(self, env_steps: int) -> None:
        """Raises `ConfigError` if a run of `env_steps` steps would end within the warm-up."""
        if self.learning_starts > env_steps:
            raise ConfigError(
                f"learning_starts={self.learning_starts} is more than the {env_steps} steps that "
                "env_steps allows"
            )

    def init_buffer(self, env: Env, views: View) -> ReplayBuffer:
        """Returns an empty buffer for environments with these `[B]` views."""
        views, space = views.replace(memory=None), env.action_space
        action = jnp.zeros(space.size, jnp.float32) if isinstance(space, Box) else space.zero()
        if self.keep_best_episodes:
            return BestEpisodeReplayBuffer.empty(views, action, self.buffer_size)
        interval = get_truncation_interval(env)
        return CircularReplayBuffer.empty(views, action, self.buffer_size, interval)

    def init_priorities(self) -> SumTreePriorities | None:
        """Returns the priorities of an empty buffer, or None for uniform sampling."""
        return SumTreePriorities.empty(self.buffer_size) if self.prioritized else None

    def store[State: ReplayState](
        self, env: Env, state: State, steps: Trajectory
    ) -> tuple[State, Metrics]:
        """Adds `[T, B]` steps to the buffer and the observation statistics, and counts them."""
        steps = steps.replace(
            view=steps.view.replace(memory=None), final_view=steps.final_view.replace(memory=None)
        )
        buffer, indices = state.replay.add(steps)
        state = update_observation_stats(env, state, steps).replace(
            replay=buffer,
            priorities=state.priorities and state.priorities.insert_max_priority(indices),
            warmup_steps_remaining=jnp.maximum(state.warmup_steps_remaining - len(indices), 0),
        )
        return state, {"buffer_fill": buffer.size / buffer.capacity}

    def sample(self, state: ReplayState, key: PRNGKey) -> Transitions:
        """Returns the transitions for all gradient steps of one iteration."""
        count = self.num_updates * self.accumulate_batches * self.batch_size
        indices = (state.priorities or state.replay).sample_indices(key, count)
        batch = state.replay.get_n_step_transitions(indices, self.n_step, self.gamma)
        if state.priorities is None:
            return batch
        exponent = self.importance_exponent + state.progress * (1 - self.importance_exponent)
        indices = indices.reshape(self.num_updates, -1)
        is_stored = state.replay.is_stored(indices)
        weight = state.priorities.compute_importance_weights(indices, exponent, is_stored)
        return batch.replace(weight=weight.ravel())

    def prepare_batch[State: ReplayState](
        self, env: Env, state: State, batch: Transitions | Trajectory
    ) -> tuple[State, Transitions]:
        """Returns the argument of `update` as transitions. A user's trajectory ends the warm-up."""
        if not isinstance(batch, Transitions):
            batch = validate_batch(batch, env)
            state = update_observation_stats(env, state, batch)
            state = state.replace(warmup_steps_remaining=jnp.int32(0))
            batch = Transitions.from_trajectory(batch, self.gamma)
        if len(batch.reward) % (part_count := self.num_updates * self.accumulate_batches):
            name = "num_updates" + (" * accumulate_batches" if self.accumulate_batches > 1 else "")
            raise ConfigError(
                f"{name} = {part_count} must divide the batch of {len(batch.reward)} transitions"
            )
        return state, batch

    def learn_after_warmup[State: ReplayState](
        self,
        learn: Callable[[State], tuple[State, Metrics]],
        state: State,
        batch: Transitions,
        learned_fields: tuple[str, ...] = LEARNED_FIELDS,
    ) -> tuple[State, Metrics]:
        """Calls `learn` if the warm-up is over, and updates the priorities of `batch`.

        Args:
            learn: Maps `state` to the next one and the metrics of all gradient steps. They include
                "td_error" for each transition, and "target_syncs" for each step.
            state: The state before learning.
            batch: The transitions that `learn` uses.
            learned_fields: The state fields that `learn` may change.

        Returns:
            The next state and scalar metrics.
        """

        @jax.jit
        def learn_and_reduce() -> tuple[dict[str, PyTree], PyTree]:
            next_state, step_metrics = learn(state)
            metrics: dict[str, PyTree] = dict(step_metrics)
            errors = jnp.where(batch.weight > 0, metrics.pop("td_error").ravel(), 0.0)
            sync_count = metrics.pop("target_syncs").sum()
            means = jax.tree.map(jnp.mean, metrics)
            return _get_fields(next_state, learned_fields), (errors, means, sync_count)

        is_ready = state.warmup_steps_remaining == 0
        zeros = jax.tree.map(jnp.zeros_like, learn_and_reduce.eval_shape()[1])
        skipped_result = _get_fields(state, learned_fields), zeros
        fields, (errors, means, sync_count) = compute_if(is_ready, learn_and_reduce, skipped_result)
        priorities = state.priorities
        if priorities is not None and batch.index is not None:
            # In the warm-up, an exponent of 0 leaves every priority at its initial value of 1.
            priorities = priorities.update(batch.index, errors, self.priority_exponent * is_ready)
        metrics: Metrics = {
            name: value if isinstance(value, Mean) else Mean(value, is_ready)
            for name, value in means.items()
        }
        metrics["target_syncs"] = Total(sync_count)
        return state.replace(**fields, priorities=priorities), metrics


def scan_updates[State: ReplayState, Minibatch](
    take_step: Callable[[State, Minibatch], tuple[State, Metrics]],
    state: State,
    minibatches: Minibatch,
) -> tuple[State, Metrics]:
    """Scans `take_step` over `[steps, ...]` `minibatches`. It may change only `LEARNED_FIELDS`."""

    def scan_step(fields: dict[str, PyTree], minibatch: Minibatch) -> tuple[PyTree, Metrics]:
        next_state, metrics = take_step(state.replace(**fields), minibatch)
        return _get_fields(next_state, LEARNED_FIELDS), metrics

    fields, metrics = jax.lax.scan(scan_step, _get_fields(state, LEARNED_FIELDS), minibatches)
    return state.replace(**fields), metrics


def weight_td_losses(result: LossResult, batch: Transitions, name: str = "loss") -> LossResult:
    """Returns the `[B]` importance-weighted losses, and the metrics with them under `name`.

    The `[B]` metric "td_error" sets the priorities. It defaults to the unweighted losses.
    """
    losses, metrics = validate_loss(result, len(batch.reward))
    td_error = metrics.get("td_error", losses)
    if jnp.shape(td_error) != losses.shape:
        raise ConfigError(
            f"the metric td_error must have shape {losses.shape}, got {jnp.shape(td_error)}"
        )
    weighted_losses = batch.weight * losses
    return weighted_losses, metrics | {name: weighted_losses, "td_error": td_error}


def average_td_losses(
    result: LossResult, batch: Transitions, name: str = "loss"
) -> tuple[Array, dict[str, Array]]:
    """Returns the means of the results of `weight_td_losses`, except that of "td_error"."""
    _, metrics = weight_td_losses(result, batch, name)
    td_error = metrics.pop("td_error")
    means = average_metrics(metrics)
    return means[name], means | {"td_error": td_error}


def _get_fields(state: ReplayState, names: tuple[str, ...]) -> dict[str, PyTree]:
    return {name: getattr(state, name) for name in names}

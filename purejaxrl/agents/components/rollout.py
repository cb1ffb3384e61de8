"""Collecting rollouts from a batch of environments, and the values of their next states."""

import functools
from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from purejaxrl._jax.compilation import is_gpu_target
from purejaxrl._jax.rng_hoisting import scan_with_hoisted_rng
from purejaxrl.envs import Env, TimeStep, View
from purejaxrl.envs.trajectory import Trajectory, flatten_time
from purejaxrl.metrics import Mean, Metrics
from purejaxrl.ops import select
from purejaxrl.sharding import EnvShardedState, replicate_tree, split
from purejaxrl.type_aliases import EnvState, PRNGKey, PyTree, RecurrentState

# Maps `[B]` views and a key to actions, extras and, for a recurrent policy, the next hidden state.
type ActFunction = Callable[
    [View, PRNGKey], tuple[Array, PyTree] | tuple[Array, PyTree, RecurrentState]
]


class RolloutCarry(NamedTuple):
    """What one step of a rollout passes to the next."""

    env_state: EnvState
    view: View


class RolloutRecord(NamedTuple):
    """What a rollout stores of each step."""

    transition: Trajectory
    info: dict[str, Array]


class Actors(struct.PyTreeNode, EnvShardedState):
    """The rollout state of `B` parallel environments, each partway through an episode.

    Attributes:
        env_state: The `[B, ...]` states of the environments.
        view: The `[B, ...]` observations, action masks and hidden states for the next step.
        episode_return: The `[B]` undiscounted returns of the episodes in progress.
        episode_length: The `[B]` lengths of those episodes.
    """

    env_state: EnvState
    view: View
    episode_return: Array
    episode_length: Array

    @classmethod
    def start(cls, env: Env, key: PRNGKey, num_envs: int, memory: RecurrentState = None) -> Self:
        """Resets a batch of environments.

        Args:
            env: The environment.
            key: The key for the resets.
            num_envs: The batch size `B`.
            memory: The `[B, ...]` initial hidden state of a recurrent policy.

        Returns:
            The rollout state at the start of `B` episodes.
        """
        zeros = jnp.zeros(num_envs, jnp.float32)
        env_state, view = jax.vmap(env.reset)(jax.random.split(key, num_envs))
        return cls(env_state, view.replace(memory=memory), zeros, zeros)

    def play(
        self,
        env: Env,
        act: ActFunction,
        key: PRNGKey,
        num_steps: int,
        initial_memory: RecurrentState = None,
        reset_memory: str = "episode",
    ) -> tuple[Self, Trajectory, Metrics]:
        """Collects a rollout. An environment whose episode ends is reset in the same step.

        Args:
            env: The environment.
            act: Maps `[B]` views and a key to `[B, ...]` actions and extras. A recurrent policy
                also returns its next hidden state.
            key: The key for the actions and the environments.
            num_steps: The rollout length `T`.
            initial_memory: The hidden state after a reset, with no batch axis. Zeros by default.
            reset_memory: "episode" resets the hidden state at the end of each episode. "segment"
                also resets it before the first step.

        Returns:
            The next rollout state, the `[T, B]` trajectory, and the episodes' metrics.
        """

        def take_step(carry: RolloutCarry, key: PRNGKey) -> tuple[RolloutCarry, RolloutRecord]:
            env_state, view = split(carry)
            action_key, env_keys = self.split_step_key(key)
            step_envs = functools.partial(jax.vmap(env.step), env_keys, env_state)
            outputs = act(view, action_key)
            return apply_actions(env, step_envs, view, *outputs, initial_memory=initial_memory)

        view = self.view
        if reset_memory == "segment":
            view = view.replace(memory=_broadcast_initial_memory(initial_memory, view.memory))
        keys = jax.random.split(key, num_steps)
        carry, records = scan_with_hoisted_rng(take_step, RolloutCarry(self.env_state, view), keys)
        return self.finish_rollout(env, carry, records)

    def split_step_key(self, key: PRNGKey) -> tuple[PRNGKey, PRNGKey]:
        """Returns one step's key for the actions, and its `[B]` keys for the environments."""
        keys = jax.random.split(key, len(self.episode_return) + 1)
        return keys[0], keys[1:]

    def finish_rollout(
        self, env: Env, carry: RolloutCarry, records: RolloutRecord
    ) -> tuple[Self, Trajectory, Metrics]:
        """Returns the result of `play`, given the last carry and the `[T, B]` records."""
        trajectory = records.transition
        reward, ended = trajectory.reward, trajectory.ended
        running_return, returns = _sum_episodes(self.episode_return, reward, ended)
        running_length, lengths = _sum_episodes(self.episode_length, jnp.ones_like(reward), ended)
        metrics: Metrics = {"episode_return": returns, "episode_length": lengths}
        for name, values in records.info.items():
            episode_mean = Mean(jnp.where(ended, values, 0.0).sum(), ended.sum())
            metrics[f"info/{name}"] = episode_mean if name in env.episode_info else values.mean()
        actors = type(self)(carry.env_state, carry.view, running_return, running_length)
        # Replicated once here, or each minibatch would fetch its rows from every device.
        return actors, replicate_tree(trajectory), metrics


def apply_actions(
    env: Env,
    step_envs: Callable[[Array], tuple[EnvState, TimeStep]],
    view: View,
    action: Array,
    extras: PyTree,
    memory: RecurrentState = None,
    *,
    initial_memory: RecurrentState = None,
) -> tuple[RolloutCarry, RolloutRecord]:
    """Takes one step with a policy's `[B]` actions, which `step_envs` receives once scaled."""
    env_state, time_step = step_envs(jax.vmap(env.action_space.scale)(action))
    transition = Trajectory(
        view=view,
        action=action,
        reward=time_step.reward,
        terminated=time_step.terminated,
        truncated=time_step.truncated,
        final_view=time_step.final_view.replace(memory=memory),
        extras=extras,
    )
    memory = select(time_step.ended, _broadcast_initial_memory(initial_memory, memory), memory)
    carry = RolloutCarry(env_state, time_step.view.replace(memory=memory))
    return carry, RolloutRecord(transition, time_step.info)


def is_in_finished_episode(ended: Array) -> Array:
    """Returns whether each of `[T, B]` steps belongs to an episode that ends within them."""
    time = jnp.arange(len(ended))[:, None]
    return time <= jnp.where(ended, time, -1).max(axis=0, keepdims=True)


class _BootstrapCarry(NamedTuple):
    is_pending: Array
    next_value: Array


def compute_next_values(
    compute_values: Callable[[View], Array], trajectory: Trajectory, value: Array
) -> Array:
    """Returns the `[T, B]` values of the final views, given those of the views.

    The result is arbitrary at terminations. Nearly every entry is the next step's value. Only
    truncations and the last step need `compute_values`, so it runs on one such step of each
    environment at a time until none is left. On a GPU each test of that loop would wait for the
    host, so there it runs on every step.
    """
    needs_evaluation = trajectory.truncated.at[-1].set(True)
    shifted_value = jnp.roll(value, -1, 0)
    if is_gpu_target():
        final_value = compute_values(flatten_time(trajectory.final_view)).reshape(value.shape)
        return jnp.where(needs_evaluation, final_value, shifted_value)
    time, env_index = jnp.arange(value.shape[0])[:, None], jnp.arange(value.shape[1])

    def evaluate_earliest(carry: _BootstrapCarry) -> _BootstrapCarry:
        earliest = carry.is_pending.argmax(axis=0)
        views = jax.tree.map(lambda array: array[earliest, env_index], trajectory.final_view)
        is_evaluated = carry.is_pending & (time == earliest[None])
        return _BootstrapCarry(
            carry.is_pending & ~is_evaluated,
            jnp.where(is_evaluated, compute_values(views)[None], carry.next_value),
        )

    initial = _BootstrapCarry(needs_evaluation, shifted_value)
    final = jax.lax.while_loop(lambda carry: carry.is_pending.any(), evaluate_earliest, initial)
    return final.next_value


def _broadcast_initial_memory(
    initial_memory: RecurrentState, memory: RecurrentState
) -> RecurrentState:
    """Returns `initial_memory`, or zeros if that is None, in the `[B, ...]` shapes of `memory`."""
    if initial_memory is None:
        return jax.tree.map(jnp.zeros_like, memory)
    return jax.tree.map(jnp.full_like, memory, initial_memory)


def _sum_episodes(running_sum: Array, terms: Array, ended: Array) -> tuple[Array, Mean]:
    """Returns the `[B]` sums of `[T, B]` terms over open episodes, and the mean over the others."""
    is_finished = is_in_finished_episode(ended)
    terms = terms.at[0].add(running_sum)
    running_sum = jnp.where(is_finished, 0.0, terms).sum(axis=0)
    return running_sum, Mean(jnp.where(is_finished, terms, 0.0).sum(), ended.sum())

"""Running statistics of observations and of discounted rewards."""

from typing import Protocol, Self

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from purejaxrl.envs import Env
from purejaxrl.envs.trajectory import Trajectory, flatten_time
from purejaxrl.ops import Moments, discounted_sums
from purejaxrl.type_aliases import Observation, PyTree, Scalar

type ObservationMoments = PyTree  # `Moments` for each array of an encoded observation, or None


class RewardScaler(struct.PyTreeNode):
    """The running magnitude of the discounted sum of past rewards."""

    discounted_sum: Array  # [B]
    moments: Moments

    @property
    def scale(self) -> Array:
        """The divisor of rewards: a root mean square, since a standard deviation can be zero."""
        return jnp.sqrt(self.moments.variance + self.moments.mean**2 + 1e-12)

    def update(self, batch: Trajectory, gamma: Scalar) -> Self:
        """Returns the scaler with the rewards of `batch` included."""
        discount = jnp.where(batch.ended, 0.0, gamma)
        # A user's batch of another width does not continue the agent's episodes.
        is_continuation = batch.reward.shape[1:] == self.discounted_sum.shape
        reward = batch.reward.at[0].add(self.discounted_sum) if is_continuation else batch.reward
        sums = discounted_sums(reward, jnp.roll(discount, 1, axis=0), reverse=False)
        last_sum = discount[-1] * sums[-1] if is_continuation else self.discounted_sum
        return type(self)(last_sum, self.moments.update(sums.ravel()))


class _HasObservationMoments(Protocol):
    observation_moments: ObservationMoments

    def replace(self, **changes: PyTree) -> Self: ...


class _HasRewardScaler(Protocol):
    reward_scaler: RewardScaler | None

    def replace(self, **changes: PyTree) -> Self: ...


def make_example_inputs(env: Env) -> Observation:
    """Returns a batch of one zero observation, encoded as a network receives it."""
    return env.observation_space.encode(env.observation_space.zeros(1))


def init_observation_moments(env: Env, is_enabled: bool) -> ObservationMoments:
    """Returns the moments of no observations, or None unless `is_enabled`."""
    if not is_enabled:
        return None
    return jax.tree.map(lambda array: Moments.start(array.shape[1:]), make_example_inputs(env))


def init_reward_scaler(num_envs: int, is_enabled: bool) -> RewardScaler | None:
    """Returns a scaler whose scale is 1, or None unless `is_enabled`."""
    return RewardScaler(jnp.zeros(num_envs, jnp.float32), Moments.start()) if is_enabled else None


def update_observation_stats[State: _HasObservationMoments](
    env: Env, state: State, batch: Trajectory
) -> State:
    """Returns `state` with `batch` merged into its `observation_moments`, if it has any."""
    if state.observation_moments is None:
        return state
    inputs = env.observation_space.encode(flatten_time(batch.view.observation))
    moments = jax.tree.map(lambda array, old: old.update(array), inputs, state.observation_moments)
    return state.replace(observation_moments=moments)


def update_reward_scale[State: _HasRewardScaler](
    state: State, batch: Trajectory, gamma: Scalar
) -> State:
    """Returns `state` with `batch` merged into its `reward_scaler`, if it has one."""
    if state.reward_scaler is None:
        return state
    return state.replace(reward_scaler=state.reward_scaler.update(batch, gamma))

"""The network, policy and advantage estimates of PPO, A2C, A3C and Reinforce."""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple, Protocol

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from purejaxrl import ops
from purejaxrl.agents.components.losses import LossInputs, LossResult, validate_loss
from purejaxrl.agents.components.normalization import (
    ObservationMoments,
    RewardScaler,
    make_example_inputs,
)
from purejaxrl.agents.components.rollout import compute_next_values
from purejaxrl.envs import Box, Env, View
from purejaxrl.envs.trajectory import Trajectory
from purejaxrl.errors import ConfigError
from purejaxrl.networks import ActorCritic, ActorCriticOutputs, Recurrent, init_params
from purejaxrl.policies.actor_critic import ActorCriticPolicy
from purejaxrl.type_aliases import Params, PRNGKey, Scalar


class RolloutOutputs(NamedTuple):
    """The network's outputs before an update: the `extras` of a batch during that update.

    Attributes:
        action_outputs: The parameters of the action distribution.
        value: The critic's values, in units of the reward scale.
        log_prob: The log probabilities of the actions taken. Only PPO sets it.
    """

    action_outputs: Array
    value: Array
    log_prob: Array | None = None


class AdvantageTargets(NamedTuple):
    """The targets of an actor and its critic, in units of the reward scale.

    Attributes:
        advantage: The weight of each action's log probability.
        value: The regression target of the critic.
    """

    advantage: Array
    value: Array


type ActorCriticInputs = LossInputs[Trajectory, ActorCriticOutputs, AdvantageTargets]


class _HasStatistics(Protocol):
    observation_moments: ObservationMoments
    reward_scaler: RewardScaler | None


@dataclasses.dataclass(frozen=True)
class ActorCriticConfig:
    """The fields that describe an `ActorCritic` network."""

    torso: nn.Module
    critic_torso: nn.Module | None
    shared_torso: bool
    memory: Recurrent | None
    state_dependent_std: bool

    def validate(self) -> None:
        """Raises `ConfigError` if the fields conflict."""
        if self.shared_torso and self.critic_torso is not None:
            raise ConfigError("critic_torso cannot be set together with shared_torso")

    def list_inapplicable_fields(self, env: Env) -> tuple[str, ...]:
        """Returns the static fields that have no effect on this network."""
        names = ("reset_memory",) if self.memory is None else ()
        return names + (() if isinstance(env.action_space, Box) else ("state_dependent_std",))

    def build_network(self, env: Env) -> ActorCritic:
        """Returns the network for the action space of `env`."""
        critic_torso = critic_memory = None
        if not self.shared_torso:
            # Copies, because flax shares the parameters of a module that is passed twice.
            critic_torso = self.torso if self.critic_torso is None else self.critic_torso
            critic_torso = critic_torso.copy(parent=None)
            critic_memory = None if self.memory is None else self.memory.copy(parent=None)
        return ActorCritic(
            torso=self.torso,
            critic_torso=critic_torso,
            action_size=env.action_space.size,
            continuous=isinstance(env.action_space, Box),
            state_dependent_std=self.state_dependent_std,
            memory=self.memory,
            critic_memory=critic_memory,
        )


def init_actor_critic_params(env: Env, network: ActorCritic, key: PRNGKey) -> Params:
    """Returns the initial parameters of `network` for the observations of `env`."""
    memory = network.init_recurrent_state(1)
    return init_params(network, key, make_example_inputs(env), None, memory)


def build_actor_critic_policy(
    env: Env, network: ActorCritic, params: Params, state: _HasStatistics
) -> ActorCriticPolicy:
    """Returns the policy with `params` and the normalisation statistics of `state`."""
    return ActorCriticPolicy(
        observation_space=env.observation_space,
        action_space=env.action_space,
        network=network,
        params=params,
        observation_moments=state.observation_moments,
        value_scale=state.reward_scaler.scale if state.reward_scaler else jnp.float32(1),
    )


def attach_outputs(
    batch: Trajectory, action_outputs: Array, value: Array, log_prob: Array | None = None
) -> Trajectory:
    """Returns the `[T, B]` `batch` with `[T * B]` outputs as its constant `RolloutOutputs`."""
    extras = jax.lax.stop_gradient(RolloutOutputs(action_outputs, value, log_prob))
    shape = batch.reward.shape
    return batch.replace(extras=jax.tree.map(lambda x: x.reshape(*shape, *x.shape[1:]), extras))


def estimate_advantages(
    policy: ActorCriticPolicy,
    batch: Trajectory,
    gamma: Scalar,
    gae_lambda: Scalar,
    compute_values: Callable[[View], Array] | None = None,
) -> AdvantageTargets:
    """Returns `[T, B]` generalised advantage estimates for a batch with `RolloutOutputs`.

    `compute_values` gives the bootstrap values, and by default applies the critic of `policy`.
    """
    value = batch.extras.value
    compute_values = compute_values or (lambda views: policy.forward(views).value)
    advantage = ops.gae(
        batch.reward / policy.value_scale,
        value,
        compute_next_values(compute_values, batch, value),
        batch.terminated,
        batch.truncated,
        gamma,
        gae_lambda,
    )
    return AdvantageTargets(advantage, value + advantage)


def reshape_step_losses(
    result: LossResult, shape: tuple[int, ...], weight: Array | None = None
) -> tuple[Array, dict[str, Array]]:
    """Returns the mean of `[T * B]` losses, and the metrics and "loss" with the shape `[T, B]`.

    Each is first multiplied by the `[T * B]` `weight`, if there is one.
    """
    losses, metrics = validate_loss(result, math.prod(shape))
    step_metrics = {}
    for name, values in (metrics | {"loss": losses}).items():
        values = jnp.broadcast_to(jnp.float32(values), losses.shape)
        step_metrics[name] = (values if weight is None else weight * values).reshape(shape)
    return step_metrics["loss"].mean(), step_metrics

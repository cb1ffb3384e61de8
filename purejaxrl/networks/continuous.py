"""The actor and the critic of DDPG, TD3 and SAC. Actions are flat, and scaled to [-1, 1]."""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from purejaxrl.networks.heads import compute_torso_features, make_head
from purejaxrl.networks.torsos import MLP
from purejaxrl.type_aliases import Observation

LOG_STD_RANGE = (-5.0, 2.0)
_MAX_FUSION_LAYER_WIDTH = 256


class ActorOutputs(NamedTuple):
    """The outputs of `Actor` for `B` observations.

    Attributes:
        mean: The `[B, action size]` mean action before the tanh.
        log_std: Its log standard deviation, or None for a deterministic actor.
        features: The `[B, F]` input of the heads.
    """

    mean: Array
    log_std: Array | None
    features: Array


class CriticOutputs(NamedTuple):
    """The outputs of `Critic` for `B` observations and actions.

    Attributes:
        value: The `[B]` action values.
        features: The `[B, F]` input of the value head.
    """

    value: Array
    features: Array


class Actor(nn.Module):
    """A deterministic or Gaussian policy, before its tanh.

    Attributes:
        torso: The hidden layers.
        action_size: The number of action dimensions.
        stochastic: Whether there is a head for the standard deviation.
    """

    torso: nn.Module
    action_size: int
    stochastic: bool

    @nn.compact
    def __call__(self, observations: Observation) -> ActorOutputs:
        """Applies the network to `[B, ...]` encoded observations."""
        features = compute_torso_features("torso", self.torso, observations)
        mean = make_head(self.action_size, 0.01, "mean_head")(features)
        if not self.stochastic:
            return ActorOutputs(mean, None, features)
        # Softly bounded, and initially about -0.7, where the squashed action is nearly uniform.
        low, high = LOG_STD_RANGE
        unbounded = make_head(self.action_size, 0.01, "std_head")(features)
        log_std = low + (high - low) / 2 * (1 + jnp.tanh(unbounded + 0.25))
        return ActorOutputs(mean, log_std, features)


class Critic(nn.Module):
    """An action-value function.

    Actions are concatenated to a flat observation before the torso, and to the features of any
    other observation after it.

    Attributes:
        torso: The hidden layers.
    """

    torso: nn.Module

    @nn.compact
    def __call__(self, observations: Observation, actions: Array) -> CriticOutputs:
        """Applies the network to `[B, ...]` encoded observations and `[B, size]` actions."""
        if isinstance(observations, jax.Array) and observations.ndim == 2:
            inputs = jnp.concatenate([observations, actions], axis=1)
            features = compute_torso_features("critic_torso", self.torso, inputs)
        else:
            features = compute_torso_features("critic_torso", self.torso, observations)
            width = min(max(features.shape[1], 32), _MAX_FUSION_LAYER_WIDTH)
            features = MLP((width,), "relu")((features, actions))
        return CriticOutputs(make_head(1, 0.1, "value_head")(features)[:, 0], features)


class ActorAndCritic(NamedTuple):
    """The two networks of an agent. Every critic has the same architecture."""

    actor: Actor
    critic: Critic

"""Policy and value heads on one or two torsos."""

from typing import NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from purejaxrl.networks.heads import compute_torso_features, make_head
from purejaxrl.networks.recurrent import Recurrent, apply_recurrent_layer
from purejaxrl.networks.torsos import MLP
from purejaxrl.type_aliases import Observation, Params, RecurrentState

# Finite, so that the entropy, the KL divergence and their gradients have no 0 * inf.
_ILLEGAL_LOGIT = -1e9
# A soft bound on both sides, so that an outlier cannot give a standard deviation of 0 or infinity.
_MAX_LOG_STD = 5.0


class ActorCriticOutputs(NamedTuple):
    """The outputs of `ActorCritic` for `B` observations.

    Attributes:
        action_outputs: `[B, A]` masked logits, or `[B, 2 * A]` means and log standard deviations.
        value: The critic's `[B]` values.
        memory: The next hidden state, or None.
        features: The `[B, F]` input of the policy head.
        critic_features: The `[B, F]` input of the value head.
    """

    action_outputs: Array
    value: Array
    memory: RecurrentState
    features: Array
    critic_features: Array


class ActorCritic(nn.Module):
    """A policy and a value function. XLA removes the computation of any unused output.

    Attributes:
        torso: The actor's hidden layers.
        critic_torso: The critic's hidden layers, or None to share the actor's.
        action_size: The number of discrete actions, or of action dimensions.
        continuous: Whether the policy is Gaussian, and not categorical.
        state_dependent_std: Whether a head computes the Gaussian's standard deviation.
        memory: A recurrent layer after `torso`.
        critic_memory: A recurrent layer after `critic_torso`.
        has_critic: If false, there is no value head and every value is 0.
    """

    torso: nn.Module
    critic_torso: nn.Module | None
    action_size: int
    continuous: bool
    state_dependent_std: bool = False
    memory: Recurrent | None = None
    critic_memory: Recurrent | None = None
    has_critic: bool = True

    @staticmethod
    def label_params(params: Params) -> dict[str, str]:
        """Labels each top-level key "actor" or "critic". A shared torso belongs to the actor."""
        critic_names = ("critic_torso", "critic_memory", "value_head")
        return {name: "critic" if name in critic_names else "actor" for name in params}

    @nn.nowrap
    def accepts_booleans(self) -> bool:
        """Returns whether boolean observations need no encoding. A user's module gets float32."""
        if type(self) is not ActorCritic:
            return False
        return type(self.torso) is MLP and type(self.critic_torso or self.torso) is MLP

    @nn.nowrap
    def init_recurrent_state(self, *batch_shape: int) -> RecurrentState:
        """Returns the actor's and the critic's initial hidden states, or None without `memory`."""
        layers = self.memory, self.critic_memory
        return self.memory and tuple(layer and layer.blank(*batch_shape) for layer in layers)

    @nn.compact
    def __call__(
        self,
        observations: Observation,
        legal_actions: Array | None,
        memory: RecurrentState = None,
        ended: Array | None = None,
    ) -> ActorCriticOutputs:
        """Applies the network.

        Args:
            observations: `[B, ...]` encoded observations, or booleans if `accepts_booleans()`.
            legal_actions: A `bool[B, A]` mask, or None.
            memory: The hidden state.
            ended: `bool[T, B']` episode ends, if the rows are `[T * B']` consecutive steps.
        """
        actor_state, critic_state = memory or (None, None)
        features = compute_torso_features("torso", self.torso, observations)
        features, actor_state = apply_recurrent_layer(self.memory, features, actor_state, ended)
        critic_features, value = features, jnp.zeros(len(features), jnp.float32)
        if self.critic_torso is not None:
            critic_features = compute_torso_features(
                "critic_torso", self.critic_torso, observations
            )
            critic_features, critic_state = apply_recurrent_layer(
                self.critic_memory, critic_features, critic_state, ended
            )
        if self.has_critic:
            value = make_head(1, 1.0, "value_head")(critic_features)[:, 0]

        # A small gain starts the policy near uniform, or centred within the bounds.
        outputs = make_head(self.action_size, 0.01, "policy_head")(features)
        if self.continuous:
            outputs = jnp.concatenate([outputs, self._compute_log_std(features)], axis=-1)
        if legal_actions is not None:
            outputs = jnp.where(legal_actions, outputs, _ILLEGAL_LOGIT)
        memory = self.memory and (actor_state, critic_state)
        return ActorCriticOutputs(outputs, value, memory, features, critic_features)

    @nn.nowrap
    def _compute_log_std(self, features: Array) -> Array:
        if self.state_dependent_std:
            unbounded = make_head(self.action_size, 0.01, "std_head")(features)
            return _MAX_LOG_STD * jnp.tanh(unbounded / _MAX_LOG_STD)
        log_std = self.param("log_std", nn.initializers.zeros, (self.action_size,), jnp.float32)
        return jnp.broadcast_to(log_std, (len(features), self.action_size))

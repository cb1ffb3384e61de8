"""The network that guides a tree search."""

from typing import NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from purejaxrl.networks.heads import compute_torso_features
from purejaxrl.networks.layers.dense import Dense


class PolicyValueOutputs(NamedTuple):
    """The outputs of `PolicyValue` for `B` positions.

    Attributes:
        action_outputs: The `[B, A]` unmasked logits.
        value: The `[B]` values in [-1, 1], for the player to move.
        features: The `[B, F]` input of the head.
    """

    action_outputs: Array
    value: Array
    features: Array


class PolicyValue(nn.Module):
    """Move logits and a value, from one head on a torso.

    Attributes:
        torso: The hidden layers.
        num_actions: The number of actions.
    """

    torso: nn.Module
    num_actions: int

    @nn.compact
    def __call__(self, observations: Array) -> PolicyValueOutputs:
        """Applies the network to `[B, ...]` observations."""
        features = compute_torso_features("torso", self.torso, observations.astype(jnp.float32))
        initializer = nn.initializers.variance_scaling(0.01, "fan_in", "normal")
        dtype = "bfloat16" if getattr(self.torso, "dtype", None) == "bfloat16" else "float32"
        outputs = Dense(self.num_actions + 1, initializer, dtype, name="head")(features)
        return PolicyValueOutputs(outputs[:, :-1], jnp.tanh(outputs[:, -1]), features)

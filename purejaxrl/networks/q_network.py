"""Action values, or the logits of return distributions, on a torso."""

from typing import NamedTuple

import flax.linen as nn
from jax import Array

from purejaxrl.networks.heads import compute_torso_features, make_head
from purejaxrl.networks.recurrent import Recurrent, apply_recurrent_layer
from purejaxrl.type_aliases import Observation, RecurrentState


class QOutputs(NamedTuple):
    """The outputs of `QNetwork` for `B` observations.

    Attributes:
        action_outputs: `[B, A, width]`, unmasked: each action's value, or its atoms' logits.
        memory: The next hidden state, or None.
        features: The `[B, F]` input of the heads.
    """

    action_outputs: Array
    memory: RecurrentState
    features: Array


class QNetwork(nn.Module):
    """A network with outputs for each discrete action.

    Attributes:
        torso: The hidden layers.
        num_actions: The number of actions.
        width: The outputs for each action: 1 for a value, or the number of atoms.
        dueling: Whether the outputs are a state value plus centred advantages (Wang et al., 2016).
        memory: A recurrent layer after `torso`.
    """

    torso: nn.Module
    num_actions: int
    width: int = 1
    dueling: bool = False
    memory: Recurrent | None = None

    @nn.nowrap
    def init_recurrent_state(self, *batch_shape: int) -> RecurrentState:
        """Returns the initial hidden state, or None without `memory`."""
        return self.memory and self.memory.blank(*batch_shape)

    @nn.compact
    def __call__(
        self, observations: Observation, memory: RecurrentState = None, ended: Array | None = None
    ) -> QOutputs:
        """Applies the network.

        Args:
            observations: `[B, ...]` encoded observations.
            memory: The hidden state.
            ended: `bool[T, B']` episode ends, if the rows are `[T * B']` consecutive steps.
        """
        features = compute_torso_features("torso", self.torso, observations)
        features, memory = apply_recurrent_layer(self.memory, features, memory, ended)
        # A small gain, so that the maximum over actions does not bootstrap from initial noise.
        outputs = make_head(self.num_actions * self.width, 0.1, "action_head")(features)
        outputs = outputs.reshape(-1, self.num_actions, self.width)
        if self.dueling:
            value = make_head(self.width, 0.1, "value_head")(features)
            outputs += value[:, None] - outputs.mean(axis=1, keepdims=True)
        return QOutputs(outputs, memory, features)

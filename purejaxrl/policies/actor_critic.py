"""The policy of PPO, A2C, A3C and Reinforce."""

from typing import NamedTuple, cast

import jax
from flax import struct
from jax import Array

from purejaxrl.envs import ActionSpace, Discrete, View
from purejaxrl.errors import ConfigError
from purejaxrl.networks import ActorCritic, ActorCriticOutputs, make_action_distribution
from purejaxrl.policies.base import Policy, encode_observations, make_single_view
from purejaxrl.sharding import split
from purejaxrl.type_aliases import Observation, Params, PRNGKey, PyTree, RecurrentState


class Gaussian(NamedTuple):
    """A distribution over `Box` actions, in the environment's units and before clipping.

    Attributes:
        mean: The mean, in the shape of an action.
        std: The standard deviation, in the same shape.
    """

    mean: Array
    std: Array


class ActorCriticPolicy(Policy):
    """A categorical or Gaussian policy, and its value function.

    Attributes:
        network: The actor and the critic.
        params: Their parameters.
        observation_moments: `ops.Moments` for each array of an observation, or None.
        value_scale: The `[]` raw return for each unit of the critic's output.
    """

    network: ActorCritic = struct.field(pytree_node=False)
    params: Params
    observation_moments: PyTree
    value_scale: Array

    def initial_memory(self) -> RecurrentState:
        """Returns the hidden state at the start of an episode, or None if there is none."""
        return self.network.init_recurrent_state()

    def forward(self, views: View, ended: Array | None = None) -> ActorCriticOutputs:
        """Applies the network to a batch.

        Args:
            views: `[B]` views of raw observations.
            ended: `bool[T, B']` episode ends, if the views are `[T * B']` consecutive steps. The
                hidden state is then recomputed from that of the first step.
        """
        space, moments = self.observation_space, self.observation_moments
        is_boolean = moments is None and space.is_encoding_boolean_cast(views.observation)
        if is_boolean and ActorCritic.accepts_booleans(self.network):
            inputs = split(views.observation)  # so that the first layer can skip false entries
        else:
            inputs = encode_observations(space, moments, views.observation)
        variables = {"params": self.params}
        outputs = self.network.apply(variables, inputs, views.legal_actions, views.memory, ended)
        return cast(ActorCriticOutputs, outputs)

    def sample_actions(self, views: View, key: PRNGKey) -> tuple[Array, Array, RecurrentState]:
        """Returns `[B]` unscaled actions, their distributions' parameters and the hidden state."""
        outputs = self.forward(views)
        distribution = make_action_distribution(self.action_space, outputs.action_outputs)
        return distribution.sample(seed=key), outputs.action_outputs, outputs.memory

    @jax.jit
    def act(
        self,
        observation: Observation,
        *,
        memory: RecurrentState = None,
        key: PRNGKey | None = None,
        legal_actions: Array | None = None,
    ) -> tuple[Array, RecurrentState]:
        """Implements `Policy.act`. The greedy action is the mode of the distribution."""
        outputs = self._forward_single(observation, memory, legal_actions)
        distribution = make_action_distribution(self.action_space, outputs.action_outputs)
        action = distribution.mode() if key is None else distribution.sample(seed=key)
        return self.action_space.clip_action(self.action_space.scale(action)), outputs.memory

    @jax.jit
    def value(
        self,
        observation: Observation,
        *,
        memory: RecurrentState = None,
        legal_actions: Array | None = None,
    ) -> Array:
        """Estimates the discounted return. The arguments are those of `act`.

        Returns:
            The `[]` value in raw reward units.

        Raises:
            ConfigError: If the policy was trained without a critic.
        """
        if not self.network.has_critic:
            raise ConfigError("this policy has no value function; it was trained with no baseline")
        return self._forward_single(observation, memory, legal_actions).value * self.value_scale

    @jax.jit
    def distribution(
        self,
        observation: Observation,
        *,
        memory: RecurrentState = None,
        legal_actions: Array | None = None,
    ) -> Array | Gaussian:
        """Describes the action distribution. The arguments are those of `act`.

        Returns:
            The `[A]` probabilities of discrete actions, or the `Gaussian` over `Box` actions.
        """
        outputs = self._forward_single(observation, memory, legal_actions)
        return describe_distribution(self.action_space, outputs.action_outputs)

    def _forward_single(
        self, observation: Observation, memory: RecurrentState, legal_actions: Array | None
    ) -> ActorCriticOutputs:
        view = make_single_view(self, self.value_scale, observation, memory, legal_actions)
        return jax.tree.map(lambda array: array[0], self.forward(view))


def describe_distribution(space: ActionSpace, action_outputs: Array) -> Array | Gaussian:
    """Returns one distribution as probabilities, or as a Gaussian in the environment's units."""
    distribution = make_action_distribution(space, action_outputs)
    if isinstance(space, Discrete):
        return distribution.probs
    _, radius = space.get_center_and_radius()
    std = (distribution.stddev() * radius).reshape(space.shape)
    return Gaussian(space.scale(distribution.mean()), std)

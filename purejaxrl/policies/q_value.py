"""Policies that select discrete actions by their values."""

import math
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from purejaxrl import ops
from purejaxrl._jax.compilation import prevent_cpu_fusion
from purejaxrl.envs import ObservationSpace, View
from purejaxrl.envs.spaces import ObservationLeaf
from purejaxrl.networks import QNetwork, QOutputs
from purejaxrl.policies.base import Policy, encode_observations, make_single_view
from purejaxrl.type_aliases import Observation, Params, PRNGKey, PyTree, RecurrentState


class QPolicy(Policy):
    """The base class of policies that are greedy in action values, or explore around them.

    Attributes:
        epsilon: The `[]` probability of a random action, at that point of training.
        temperature: The `[]` temperature of softmax exploration, or None for epsilon-greedy.
    """

    epsilon: Array
    temperature: Array | None

    def compute_unmasked_q_values(self, views: View) -> tuple[Array, RecurrentState]:
        """Returns the `[B, A]` values of `[B]` views, and the next hidden state."""
        raise NotImplementedError

    def compute_q_values(self, views: View) -> Array:
        """Returns the `[B, A]` values of `[B]` views, with minus infinity for illegal actions."""
        return self._compute_masked_q_values(views)[0]

    def compute_exploration_logits(self, q_values: Array) -> Array:
        """Returns the `[B, A]` log probabilities of exploring actions, given masked `q_values`."""
        return jnp.log(ops.exploration_probabilities(q_values, self.epsilon, self.temperature))

    def sample_actions(self, views: View, key: PRNGKey) -> tuple[Array, Array, RecurrentState]:
        """Returns `[B]` exploring actions, the `[B]` maximum values and the next hidden state."""
        q_values, memory = self._compute_masked_q_values(views)
        action = jnp.int32(jax.random.categorical(key, self.compute_exploration_logits(q_values)))
        return action, q_values.max(axis=1), memory

    @jax.jit
    def act(
        self,
        observation: Observation,
        *,
        memory: RecurrentState = None,
        key: PRNGKey | None = None,
        legal_actions: Array | None = None,
    ) -> tuple[Array, RecurrentState]:
        """Implements `Policy.act`. Ties go to the first action, or with `key` to a random one."""
        view = make_single_view(self, self.epsilon, observation, memory, legal_actions)
        if key is None:
            q_values, memory = self._compute_masked_q_values(view)
            action = q_values.argmax(axis=1)
        else:
            action, _, memory = self.sample_actions(view, key)
        action = self.action_space.clip_action(self.action_space.scale(action))
        return jax.tree.map(lambda array: array[0], (action, memory))

    @jax.jit
    def q_values(
        self,
        observation: Observation,
        *,
        memory: RecurrentState = None,
        legal_actions: Array | None = None,
    ) -> Array:
        """Estimates each action's discounted return. The arguments are those of `act`.

        Returns:
            The `[A]` values, with minus infinity for illegal actions.
        """
        view = make_single_view(self, self.epsilon, observation, memory, legal_actions)
        return self.compute_q_values(view)[0]

    @jax.jit
    def value(
        self,
        observation: Observation,
        *,
        memory: RecurrentState = None,
        legal_actions: Array | None = None,
    ) -> Array:
        """Returns the `[]` maximum of `q_values`. The arguments are those of `act`."""
        return self.q_values(observation, memory=memory, legal_actions=legal_actions).max()

    @jax.jit
    def distribution(
        self,
        observation: Observation,
        *,
        memory: RecurrentState = None,
        legal_actions: Array | None = None,
    ) -> Array:
        """Returns the `[A]` probabilities with which `act` samples when it has a key."""
        q_values = self.q_values(observation, memory=memory, legal_actions=legal_actions)
        return ops.exploration_probabilities(q_values[None], self.epsilon, self.temperature)[0]

    def _compute_masked_q_values(self, views: View) -> tuple[Array, RecurrentState]:
        q_values, memory = self.compute_unmasked_q_values(views)
        return mask_illegal_actions(q_values, views), memory


class TablePolicy(QPolicy):
    """Action values from a table.

    Attributes:
        table: The `[S, A]` values, with a row for each possible observation.
    """

    table: Array

    def compute_row_indices(self, observations: Observation) -> Array:
        """Returns the rows of `[B]` observations, whose elements are mixed-radix digits."""
        arrays = jax.tree.leaves(self.observation_space.map(ObservationLeaf.to_index, observations))
        digits = jnp.concatenate([array.reshape(len(array), -1) for array in arrays], axis=1)
        radices = list_radices(self.observation_space)
        return jnp.ravel_multi_index(list(digits.T), radices, mode="clip")

    def compute_unmasked_q_values(self, views: View) -> tuple[Array, None]:
        """Returns the `[B, A]` values of `[B]` views. There is no hidden state."""
        return self.table[self.compute_row_indices(views.observation)], None


class QNetworkPolicy(QPolicy):
    """Action values from a network.

    Attributes:
        network: The Q-network.
        params: Its parameters.
        observation_moments: `ops.Moments` for each array of an observation, or None.
    """

    network: QNetwork = struct.field(pytree_node=False)
    params: Params
    observation_moments: PyTree

    def initial_memory(self) -> RecurrentState:
        """Returns the hidden state at the start of an episode, or None if there is none."""
        return self.network.init_recurrent_state()

    def forward(self, views: View, ended: Array | None = None) -> QOutputs:
        """Applies the network to a batch.

        Args:
            views: `[B]` views of raw observations.
            ended: `bool[T, B']` episode ends, if the views are `[T * B']` consecutive steps.
        """
        inputs = encode_observations(
            self.observation_space, self.observation_moments, views.observation
        )
        outputs = self.network.apply({"params": self.params}, inputs, views.memory, ended)
        return cast(QOutputs, outputs)

    def compute_expectation(self, action_outputs: Array) -> Array:
        """Returns the `[...]` values that the network's `[..., width]` outputs represent."""
        return action_outputs[..., 0]

    def compute_unmasked_q_values(self, views: View) -> tuple[Array, RecurrentState]:
        """Returns the `[B, A]` values of `[B]` views, and the next hidden state."""
        outputs = self.forward(views)
        return self.compute_expectation(outputs.action_outputs), outputs.memory


class ReturnDistribution(NamedTuple):
    """The distribution of the discounted return after each action.

    Attributes:
        support: The `[K]` atoms.
        probabilities: The `[A, K]` probabilities of the atoms.
    """

    support: Array
    probabilities: Array


class CategoricalQPolicy(QNetworkPolicy):
    """Action values that are the means of categorical return distributions.

    Attributes:
        support: The `[K]` atoms.
    """

    support: Array

    def compute_expectation(self, action_outputs: Array) -> Array:
        """Returns the `[...]` means of the distributions with `[..., K]` logits."""
        logits = action_outputs.reshape(-1, action_outputs.shape[-1])
        if action_outputs.ndim > 2:  # a CPU takes twice as long if this fuses with the last layer
            logits = prevent_cpu_fusion(logits)
        weights = jnp.exp(logits - logits.max(axis=-1, keepdims=True))
        # An accelerator's default precision would round away the differences between actions.
        weighted_sums = jnp.dot(weights, self.support, precision="highest")
        return (weighted_sums / weights.sum(axis=-1)).reshape(action_outputs.shape[:-1])

    @jax.jit
    def return_distribution(
        self, observation: Observation, *, memory: RecurrentState = None
    ) -> ReturnDistribution:
        """Returns each action's distribution of returns. The arguments are those of `act`."""
        outputs = self.forward(make_single_view(self, self.epsilon, observation, memory))
        return ReturnDistribution(self.support, jax.nn.softmax(outputs.action_outputs[0]))


def mask_illegal_actions(q_values: Array, views: View) -> Array:
    """Returns `[B, A]` values with minus infinity for the actions that `views` do not allow."""
    mask = views.legal_actions
    return q_values if mask is None else jnp.where(mask, q_values, -jnp.inf)


def list_radices(space: ObservationSpace) -> list[int]:
    """Returns the number of possible values of each element of a discrete observation."""
    return [leaf.categories or 2 for leaf in space.leaves for _ in range(math.prod(leaf.shape))]

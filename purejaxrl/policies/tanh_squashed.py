"""The policies of DDPG, TD3 and SAC, whose actions pass through a tanh."""

import functools
from typing import cast

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from purejaxrl import ops
from purejaxrl.envs import Box, View
from purejaxrl.errors import ConfigError
from purejaxrl.networks import Actor, ActorOutputs, Critic, CriticOutputs
from purejaxrl.policies.base import Policy, encode_observations, make_single_view
from purejaxrl.type_aliases import Observation, Params, PRNGKey, PyTree, RecurrentState

# A Gaussian policy's `value` averages over this many fixed samples, so that it needs no key.
VALUE_SAMPLE_COUNT = 256


class TanhSquashedPolicy(Policy):
    """The base class of policies with an actor and action-value critics.

    The methods on batches take the result of `encode_views`, and actions scaled to [-1, 1].

    Attributes:
        actor: The actor network.
        critic: The network of each critic.
        params: A dict with "actor", and a tuple of "critics".
        observation_moments: `ops.Moments` for each array of an observation, or None.
    """

    actor: Actor = struct.field(pytree_node=False)
    critic: Critic = struct.field(pytree_node=False)
    params: Params
    observation_moments: PyTree

    def encode_views(self, views: View) -> Observation:
        """Returns the `[B, ...]` inputs of the networks for `[B]` views."""
        return encode_observations(
            self.observation_space, self.observation_moments, views.observation
        )

    def forward_actor(self, inputs: Observation) -> ActorOutputs:
        """Returns the actor's outputs for `[B, ...]` inputs."""
        return cast(ActorOutputs, self.actor.apply({"params": self.params["actor"]}, inputs))

    def forward_critics(self, inputs: Observation, actions: Array) -> tuple[CriticOutputs, ...]:
        """Returns each critic's outputs for `[B, ...]` inputs and `[B, size]` actions."""
        return tuple(
            cast(CriticOutputs, self.critic.apply({"params": params}, inputs, actions))
            for params in self.params["critics"]
        )

    def compute_min_q_value(self, inputs: Observation, actions: Array) -> Array:
        """Returns the `[B]` minimum of the critics' values."""
        values = [outputs.value for outputs in self.forward_critics(inputs, actions)]
        return functools.reduce(jnp.minimum, values)

    def explore(self, outputs: ActorOutputs, noise: Array) -> Array:
        """Returns the `[B, size]` exploring actions for standard normal `noise`."""
        raise NotImplementedError

    @jax.jit
    def act(
        self,
        observation: Observation,
        *,
        memory: RecurrentState = None,
        key: PRNGKey | None = None,
        legal_actions: Array | None = None,
    ) -> tuple[Array, RecurrentState]:
        """Implements `Policy.act`. The greedy action is the tanh of the actor's mean."""
        space = self.action_space
        outputs = self.forward_actor(self._encode_single(observation, legal_actions))
        if key is None:
            action = jnp.tanh(outputs.mean)
        else:
            action = self.explore(outputs, jax.random.normal(key, (1, space.size), jnp.float32))
        return space.clip_action(space.scale(action[0])), None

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
            The `[]` value by the minimum of the critics. SAC's includes its entropy bonus.
        """
        return self._compute_state_value(self._encode_single(observation, legal_actions))

    @jax.jit
    def q_value(self, observation: Observation, action: Array) -> Array:
        """Estimates the discounted return after an action.

        Args:
            observation: One raw observation.
            action: One action, in the environment's units.

        Returns:
            The `[]` minimum of the critics' values.

        Raises:
            ConfigError: If `action` does not have the size of the action space.
        """
        center, radius = cast(Box, self.action_space).get_center_and_radius()
        action = jnp.asarray(action)
        if action.size != len(center):
            raise ConfigError(f"action {action.shape} does not fit {self.action_space}")
        unscaled = jnp.where(radius > 0, (action.ravel() - center) / radius, 0)
        return self.compute_min_q_value(self._encode_single(observation, None), unscaled[None])[0]

    @property
    def _scalar_leaf(self) -> Array:
        raise NotImplementedError

    def _compute_state_value(self, inputs: Observation) -> Array:
        """Returns the `[]` value of a batch of one input."""
        raise NotImplementedError

    def _encode_single(self, observation: Observation, legal_actions: Array | None) -> Observation:
        view = make_single_view(self, self._scalar_leaf, observation, None, legal_actions)
        return self.encode_views(view)


class DeterministicPolicy(TanhSquashedPolicy):
    """The policy of DDPG and TD3, which explores by adding Gaussian noise after the tanh.

    Attributes:
        exploration_std: The `[]` standard deviation of that noise.
    """

    exploration_std: Array

    def explore(self, outputs: ActorOutputs, noise: Array) -> Array:
        """Returns the `[B, size]` exploring actions for standard normal `noise`."""
        return jnp.clip(jnp.tanh(outputs.mean) + self.exploration_std * noise, -1, 1)

    @property
    def _scalar_leaf(self) -> Array:
        return self.exploration_std

    def _compute_state_value(self, inputs: Observation) -> Array:
        return self.compute_min_q_value(inputs, jnp.tanh(self.forward_actor(inputs).mean))[0]


class SquashedGaussianPolicy(TanhSquashedPolicy):
    """The policy of SAC: a Gaussian before the tanh.

    Attributes:
        temperature: The `[]` entropy coefficient.
    """

    temperature: Array

    def sample(self, outputs: ActorOutputs, noise: Array) -> tuple[Array, Array]:
        """Returns the `[B, size]` actions for standard normal `noise`, and their log densities."""
        return ops.squashed_gaussian_sample(outputs.mean, cast(Array, outputs.log_std), noise)

    def explore(self, outputs: ActorOutputs, noise: Array) -> Array:
        """Returns the `[B, size]` exploring actions for standard normal `noise`."""
        return self.sample(outputs, noise)[0]

    @property
    def _scalar_leaf(self) -> Array:
        return self.temperature

    def _compute_state_value(self, inputs: Observation) -> Array:
        shape = VALUE_SAMPLE_COUNT // 2, self.action_space.size
        noise = jax.random.normal(jax.random.key(0), shape, jnp.float32)
        inputs = jax.tree.map(lambda array: jnp.repeat(array, VALUE_SAMPLE_COUNT, axis=0), inputs)
        actions, log_prob = self.sample(
            self.forward_actor(inputs), jnp.concatenate([noise, -noise])
        )
        return jnp.mean(self.compute_min_q_value(inputs, actions) - self.temperature * log_prob)

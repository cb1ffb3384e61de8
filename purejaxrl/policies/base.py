"""The interface of every policy."""

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from purejaxrl.envs import ActionSpace, Discrete, ObservationSpace, View
from purejaxrl.errors import ConfigError
from purejaxrl.sharding import split
from purejaxrl.type_aliases import Observation, PRNGKey, PyTree, RecurrentState


class Policy(struct.PyTreeNode):
    """The base class of every policy: a pytree with all that is needed to act.

    `act`, `value` and `distribution` take one raw observation. Use `jax.vmap` for a batch.

    Attributes:
        observation_space: The space of the environment's observations.
        action_space: The space of its actions.
    """

    observation_space: ObservationSpace = struct.field(pytree_node=False)
    action_space: ActionSpace

    def initial_memory(self) -> RecurrentState:
        """Returns the hidden state at the start of an episode, or None if there is none."""
        return None

    def act(
        self,
        observation: Observation,
        *,
        memory: RecurrentState = None,
        key: PRNGKey | None = None,
        legal_actions: Array | None = None,
    ) -> tuple[Array, RecurrentState]:
        """Selects an action.

        Args:
            observation: One raw observation.
            memory: The hidden state that the previous call returned, or None at the start of an
                episode.
            key: A key to sample the action as in training. Without one, the action is greedy.
            legal_actions: A `bool[A]` mask, which is true for the legal discrete actions.

        Returns:
            The action in the environment's units, as an int32 scalar or in the shape of the `Box`,
            and the next hidden state.

        Raises:
            ConfigError: If an argument has the wrong shape, or the policy is a stack of several.
        """
        raise NotImplementedError


def make_single_view(
    policy: Policy,
    scalar_leaf: Array,
    observation: Observation,
    memory: RecurrentState = None,
    legal_actions: Array | None = None,
) -> View:
    """Validates the arguments of `Policy.act`, and returns them as a batch of one view.

    `scalar_leaf` is a leaf of `policy` that is a scalar unless the policy is a stack of several.
    """
    reject_stacked_policy(scalar_leaf)
    if legal_actions is not None:
        legal_actions, space = jnp.asarray(legal_actions, bool)[None], policy.action_space
        if not isinstance(space, Discrete) or legal_actions.shape != (1, space.size):
            raise ConfigError(f"legal_actions {legal_actions.shape[1:]} does not fit {space}")
    initial_memory = policy.initial_memory()
    memory = initial_memory if memory is None or initial_memory is None else memory
    if jax.tree.map(jnp.shape, memory) != jax.tree.map(jnp.shape, initial_memory):
        raise ConfigError("memory must be what this policy's act returned, or None to start")
    memory = jax.tree.map(lambda array: array[None], memory)
    return View(policy.observation_space.to_batch_of_one(observation), legal_actions, memory)


def reject_stacked_policy(scalar_leaf: Array) -> None:
    """Raises `ConfigError` if a policy's scalar leaf has the axes of a stack of policies."""
    if stack_shape := jnp.shape(scalar_leaf):
        raise ConfigError(f"policy holds {stack_shape} policies; use jax.vmap, or index its arrays")


def encode_observations(
    space: ObservationSpace, moments: PyTree, observations: Observation
) -> Observation:
    """Returns a batch of raw observations encoded, and standardised unless `moments` is None."""
    inputs = space.encode(split(observations))
    if moments is None:
        return inputs
    return jax.tree.map(lambda array, moments: moments.standardize(array), inputs, moments)

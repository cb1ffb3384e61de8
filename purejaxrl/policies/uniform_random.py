"""The uniformly random policy, which is the baseline of normalised scores."""

from jax import Array

from purejaxrl.envs.spaces import sample_random_action
from purejaxrl.keys import to_typed_key
from purejaxrl.policies.base import Policy
from purejaxrl.type_aliases import Observation, PRNGKey, RecurrentState


class RandomPolicy(Policy):
    """A policy that is uniform over the legal actions, or between the action bounds."""

    def act(
        self,
        observation: Observation,
        *,
        memory: RecurrentState = None,
        key: PRNGKey | None = None,
        legal_actions: Array | None = None,
    ) -> tuple[Array, RecurrentState]:
        """Returns a random action and the unchanged `memory`. `key` is required."""
        action = sample_random_action(self.action_space, to_typed_key(key), legal_actions)
        return self.action_space.scale(action), memory

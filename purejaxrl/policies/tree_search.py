"""AlphaZero's policy: a network, and the tree search that it guides."""

from typing import Self, cast

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from purejaxrl import ops
from purejaxrl.envs import ObservationSpace
from purejaxrl.envs.spaces import ObservationLeaf
from purejaxrl.errors import ConfigError
from purejaxrl.games import Game
from purejaxrl.networks import PolicyValue, PolicyValueOutputs
from purejaxrl.policies.base import Policy, make_single_view, reject_stacked_policy
from purejaxrl.search import MAX_SIMULATIONS, ActionSelectionRule, Player, SearchResult, search
from purejaxrl.sharding import split
from purejaxrl.type_aliases import EnvState, Observation, Params, PRNGKey, RecurrentState
from purejaxrl.validation import validate_int


class GamePolicy(Policy, Player):
    """A policy for a two-player game.

    `act`, `value` and `distribution` use the network alone. `search` and matches use tree search.

    Attributes:
        game: The game.
        network: The policy and value network.
        params: Its parameters.
        rule: The search's action-selection rule.
        simulations: The simulations in each search.
    """

    game: Game
    network: PolicyValue = struct.field(pytree_node=False)
    params: Params
    rule: ActionSelectionRule
    simulations: int = struct.field(pytree_node=False)

    def with_simulations(self, simulations: int) -> Self:
        """Returns this policy with `simulations` for each move; 0 uses the network alone.

        Raises:
            ConfigError: If `simulations` is not an integer within the search's limit.
        """
        simulations = validate_int("simulations", simulations, 0, MAX_SIMULATIONS)
        return self.replace(simulations=simulations)

    def forward(self, observations: Array) -> PolicyValueOutputs:
        """Applies the network to `[B, ...]` observations."""
        outputs = self.network.apply({"params": self.params}, split(observations))
        return cast(PolicyValueOutputs, outputs)

    def search_batch(self, states: EnvState, key: PRNGKey | None = None) -> SearchResult:
        """Searches `[B]` game states. A `key` adds noise at the roots, as in training."""

        def evaluate_states(states: EnvState, _: PRNGKey) -> tuple[Array, Array]:
            outputs = self.forward(jax.vmap(self.game.observe)(states))
            return outputs.action_outputs, outputs.value

        return search(self.game, states, evaluate_states, self.rule, self.simulations, key)

    @jax.jit
    def search(self, game_state: EnvState, key: PRNGKey | None = None) -> SearchResult:
        """Searches one position.

        Args:
            game_state: One state of the game.
            key: A key for noise at the root, as in training.

        Returns:
            The best `action`, the `[A]` `probabilities` of the moves, and the root's `value`.

        Raises:
            ConfigError: If `game_state` is not one state, or the policy is a stack of several.
        """
        reject_stacked_policy(self._scalar_leaf)
        template = jax.eval_shape(self.game.start)
        if jax.tree.map(jnp.shape, game_state) != jax.tree.map(jnp.shape, template):
            raise ConfigError(f"search takes one state of {self.game.name}; vmap for a batch")
        states = jax.tree.map(lambda array: array[None], game_state)
        return jax.tree.map(lambda array: array[0], self.search_batch(states, key))

    def select_moves(self, game: Game, states: EnvState, key: PRNGKey) -> Array:
        """Returns the best action in each of `[B]` states, searched without noise."""
        return self.search_batch(states).action

    def sample_moves(self, game: Game, states: EnvState, key: PRNGKey) -> Array:
        """Returns `[B]` actions sampled from the search's probabilities."""
        return sample_actions(key, self.search_batch(states).probabilities)

    @jax.jit
    def act(
        self,
        observation: Observation,
        *,
        memory: RecurrentState = None,
        key: PRNGKey | None = None,
        legal_actions: Array | None = None,
    ) -> tuple[Array, RecurrentState]:
        """Implements `Policy.act` with the network alone. `legal_actions` is required."""
        probabilities = self.distribution(observation, legal_actions=legal_actions)
        if key is None:
            return ops.masked_argmax(probabilities, probabilities > 0), None
        return sample_actions(key, probabilities), None

    @jax.jit
    def value(
        self,
        observation: Observation,
        *,
        memory: RecurrentState = None,
        legal_actions: Array | None = None,
    ) -> Array:
        """Returns the network's `[]` expected result in [-1, 1], for the player to move."""
        view = make_single_view(self, self._scalar_leaf, observation, None, legal_actions)
        return self.forward(view.observation).value[0]

    @jax.jit
    def distribution(
        self,
        observation: Observation,
        *,
        memory: RecurrentState = None,
        legal_actions: Array | None = None,
    ) -> Array:
        """Returns the network's `[A]` move probabilities. The arguments are those of `act`.

        Raises:
            ConfigError: If `legal_actions` is None.
        """
        if legal_actions is None:
            raise ConfigError("a game's policy needs legal_actions=game.legal_actions(state)")
        view = make_single_view(self, self._scalar_leaf, observation, None, legal_actions)
        logits = self.forward(view.observation).action_outputs
        return jax.nn.softmax(logits, where=view.legal_actions)[0]

    def validate_game(self, game: Game) -> None:
        """Raises `ConfigError` unless this is one policy, and it was trained on `game`."""
        reject_stacked_policy(self._scalar_leaf)
        if len({jax.tree.structure(x.replace(opponent="")) for x in (self.game, game)}) > 1:
            raise ConfigError(f"this policy plays {self.game}, not {game}")

    @property
    def _scalar_leaf(self) -> Array:
        return jax.tree.leaves(self.rule)[0]


def infer_game_observation_space(game: Game) -> ObservationSpace:
    """Returns the space of the observations of `game`."""
    observation = jax.eval_shape(lambda: game.observe(game.start()))
    leaf = ObservationLeaf(observation.shape, observation.dtype)
    return ObservationSpace(jax.tree.structure(observation), (leaf,))


def sample_actions(key: PRNGKey, probabilities: Array) -> Array:
    """Returns an action for each `[..., A]` distribution, and never one with probability 0."""
    scores = jnp.log(probabilities) + jax.random.gumbel(key, probabilities.shape, jnp.float32)
    return ops.masked_argmax(scores, probabilities > 0)

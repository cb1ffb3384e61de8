"""The interface of a traceable player, and the baseline players: random, greedy and UCT."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from purejaxrl import ops
from purejaxrl._jax.batching import max_over_vmap_axis
from purejaxrl.errors import ConfigError, resolve_name
from purejaxrl.games import Game
from purejaxrl.search.action_selection import UCT
from purejaxrl.search.mcts import MAX_SIMULATIONS, search
from purejaxrl.type_aliases import EnvState, PRNGKey, Setting
from purejaxrl.validation import validate_int


class Player(struct.PyTreeNode):
    """The base class of players: pytrees that select moves in a batch of games under `jax.jit`."""

    def select_moves(self, game: Game, states: EnvState, key: PRNGKey) -> Array:
        """Selects a move in each game.

        Args:
            game: The game.
            states: `[B]` game states.
            key: A random key.

        Returns:
            `[B]` legal actions. The action for a game that has ended is arbitrary.
        """
        raise NotImplementedError

    def sample_moves(self, game: Game, states: EnvState, key: PRNGKey) -> Array:
        """Samples a move in each game from the player's action probabilities.

        The default, for a player without probabilities, selects moves as usual.

        Args:
            game: The game.
            states: `[B]` game states.
            key: A random key.

        Returns:
            `[B]` legal actions. The action for a game that has ended is arbitrary.
        """
        return self.select_moves(game, states, key)

    def validate_game(self, game: Game) -> None:
        """Checks that the player supports a game. The default accepts every game.

        Args:
            game: The game.

        Raises:
            ConfigError: If the player cannot play `game`.
        """


class RandomPlayer(Player):
    """A player that selects uniformly among the legal actions."""

    def select_moves(self, game: Game, states: EnvState, key: PRNGKey) -> Array:
        """Returns a uniformly random legal action for each of `[B]` states."""
        return _sample_uniform_action(key, jax.vmap(game.legal_actions)(states))


class GreedyPlayer(Player):
    """A player that maximises its `Game.margin` after one move, and breaks ties at random."""

    def select_moves(self, game: Game, states: EnvState, key: PRNGKey) -> Array:
        """Returns the legal action with the best resulting margin for each of `[B]` states."""

        def compute_margins(state: EnvState) -> Array:
            actions = jnp.arange(game.num_actions, dtype=jnp.int32)
            compute_margin = jax.vmap(lambda action: game.margin(game.step(state, action)))
            return game.side(state) * compute_margin(actions)

        legal = jax.vmap(game.legal_actions)(states)
        margins = jax.vmap(compute_margins)(states)
        return _sample_uniform_action(key, legal & (margins == ops.masked_max(margins, legal)))


class UCTPlayer(Player):
    """A player that searches with the `UCT` rule, and values each leaf by one random playout.

    Attributes:
        simulations: The number of simulations per move.
    """

    simulations: int = struct.field(pytree_node=False, default=100)

    def select_moves(self, game: Game, states: EnvState, key: PRNGKey) -> Array:
        """Returns the most visited root action of a search from each of `[B]` states."""

        def evaluate(states: EnvState, node_number: Array) -> tuple[Array, Array]:
            player_sign = jax.vmap(game.side)(states)
            node_key = jax.random.fold_in(key, node_number)
            seeds = jax.random.bits(node_key, player_sign.shape, jnp.uint32)
            logits = _hash_to_uniform(~seeds, game.num_actions)
            return logits, player_sign * _run_random_playouts(game, states, seeds)

        return search(game, states, evaluate, UCT(), self.simulations).action


_PLAYER_CLASSES = {"random": RandomPlayer, "greedy": GreedyPlayer, "uct": UCTPlayer}
PLAYER_NAMES = tuple(_PLAYER_CLASSES)


def get_named_player(name: Setting, setting: str = "opponent") -> Player:
    """Creates a baseline player from its name.

    Args:
        name: `"random"`, `"greedy"`, `"uct"`, or `"uct:N"` for `N` simulations, in any letter case.
        setting: The name of the caller's argument, for error messages.

    Returns:
        The player.

    Raises:
        ConfigError: If `name` is unknown, or its simulation count is invalid.
    """
    player_name, separator, count_text = str(name).partition(":")
    player_class = _PLAYER_CLASSES[resolve_name(setting, player_name, _PLAYER_CLASSES)]
    if not separator:
        return player_class()
    try:
        simulations = validate_int("simulations", float(count_text), maximum=MAX_SIMULATIONS)
        return player_class(simulations=simulations)
    except (TypeError, ValueError) as error:
        raise ConfigError(
            f"{setting} {name!r} must be random, greedy, uct, or uct:N for 1 to "
            f"{MAX_SIMULATIONS} simulations"
        ) from error


def _sample_uniform_action(key: PRNGKey, mask: Array) -> Array:
    """Returns `[B]` actions, each sampled uniformly from the true entries of a `[B, A]` mask."""
    return ops.masked_argmax(jax.random.uniform(key, mask.shape, jnp.float32), mask)


class _PlayoutState(NamedTuple):
    states: EnvState  # [B]
    seeds: Array  # uint32 [B]
    ply_count: Array  # []


def _run_random_playouts(game: Game, states: EnvState, seeds: Array) -> Array:
    """Plays random moves from `[B]` states until the games end. Returns player 0's results."""

    def is_running(playout: _PlayoutState) -> Array:
        is_unfinished = ~jax.vmap(game.ended)(playout.states).all()
        return max_over_vmap_axis(is_unfinished & (playout.ply_count < game.max_plies))

    def play_ply(playout: _PlayoutState) -> _PlayoutState:
        states, seeds, ply_count = playout
        scores = _hash_to_uniform(seeds, game.num_actions)
        action = ops.masked_argmax(scores, jax.vmap(game.legal_actions)(states))
        ended = jax.vmap(game.ended)(states)
        states = ops.select(ended, states, jax.vmap(game.step)(states, action))
        return _PlayoutState(states, ops.scramble(seeds + 1), ply_count + 1)

    final = jax.lax.while_loop(is_running, play_ply, _PlayoutState(states, seeds, jnp.int32(0)))
    return jax.vmap(game.result)(final.states)


def _hash_to_uniform(seeds: Array, count: int) -> Array:
    """Hashes `[B]` seeds to `[B, count]` values in [0, 1). `jax.random` costs more than a move."""
    salts = jnp.arange(count, dtype=jnp.uint32) * jnp.uint32(0x9E3779B9)
    return (ops.scramble(seeds[:, None] + salts[None]) >> 8).astype(jnp.int32) * jnp.float32(2**-24)

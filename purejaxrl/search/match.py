"""A batch of `G` games between two players, `a` and `b`. A ply is one move by one player."""

from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from purejaxrl import ops
from purejaxrl._jax.batching import max_over_vmap_axis
from purejaxrl.games import Game
from purejaxrl.search.players import RandomPlayer
from purejaxrl.type_aliases import EnvState, PRNGKey
from purejaxrl.validation import ceil_divide

# Maps a game, `[G]` states and a random key to `[G]` actions, like the methods of `Player`.
type MoveSelector = Callable[[Game, EnvState, PRNGKey], Array]

DEFAULT_OPENING_PLIES = 4


class Match(struct.PyTreeNode):
    """The state of `G` games between players `a` and `b`.

    Games `2i` and `2i + 1` have the same opening. Player `a` is the game's player 0 in the games
    with even indices, and its player 1 in the others.

    Attributes:
        states: `[G]` game states.
        moves: `[G, max_plies]`, the actions so far, padded with -1.
        plies: `[G]`, the number of actions so far.
    """

    states: EnvState
    moves: Array
    plies: Array

    @classmethod
    def start(cls, game: Game, key: PRNGKey, games: int, opening_plies: int | None = None) -> Self:
        """Starts a match with uniformly random openings.

        Args:
            game: The game.
            key: The random key for the openings.
            games: The number of games, `G`.
            opening_plies: The length of each opening. The default is
                `min(4, game.max_plies // 8)`.

        Returns:
            The match after the openings.
        """
        if opening_plies is None:
            opening_plies = min(DEFAULT_OPENING_PLIES, game.max_plies // 8)
        pair_count = ceil_divide(games, 2)

        def play_random_ply(match: Self, key: PRNGKey) -> tuple[Self, None]:
            action = RandomPlayer().select_moves(game, match.states, key)
            return match.apply_move(game, action, match.is_running(game)), None

        moves = jnp.full((pair_count, game.max_plies), -1, jnp.int32)
        match = cls(game.starts(pair_count), moves, jnp.zeros(pair_count, jnp.int32))
        match, _ = jax.lax.scan(play_random_ply, match, jax.random.split(key, opening_plies))
        return jax.tree.map(lambda array: jnp.repeat(array, 2, axis=0)[:games], match)

    def is_running(self, game: Game) -> Array:
        """Finds the games that are in progress.

        Args:
            game: The game.

        Returns:
            `bool[G]`, true where a game has neither ended nor reached `game.max_plies`.
        """
        return ~jax.vmap(game.ended)(self.states) & (self.plies < game.max_plies)

    def is_player_to_move(self, game: Game, player_index: int | Array) -> Array:
        """Finds the games in which it is one player's turn.

        Args:
            game: The game.
            player_index: 0 for player `a`, or 1 for player `b`.

        Returns:
            `bool[G]`, true where a game is in progress and that player is to move.
        """
        colour_index = (jnp.arange(len(self.plies)) + player_index) % 2
        return self.is_running(game) & (jax.vmap(game.mover)(self.states) == colour_index)

    def apply_move(self, game: Game, action: Array, is_active: Array) -> Self:
        """Plays one move in some of the games.

        Args:
            game: The game.
            action: `[G]` actions, which must be legal where `is_active` is true.
            is_active: `bool[G]`, the games in which to move. The others are unchanged.

        Returns:
            The updated match.
        """
        is_current_ply = jnp.arange(game.max_plies)[None] == self.plies[:, None]
        moves = jnp.where(is_current_ply, action[:, None].astype(jnp.int32), self.moves)
        updated = type(self)(jax.vmap(game.step)(self.states, action), moves, self.plies + 1)
        return ops.select(is_active, updated, self)

    def play_turn(
        self, game: Game, a: MoveSelector, b: MoveSelector, key: PRNGKey, turn_index: Array
    ) -> Self:
        """Lets one player move in every game in which it is that player's turn.

        Args:
            game: The game.
            a: Player `a`, as a function from `(game, states, key)` to `[G]` actions.
            b: Player `b`, as a function with the same signature.
            key: The match's random key, into which `turn_index` is folded.
            turn_index: `[]`, even for a turn of player `a`, and odd for one of player `b`.

        Returns:
            The updated match.
        """
        key, player_index = jax.random.fold_in(key, turn_index), turn_index % 2
        action = jax.lax.cond(
            player_index, lambda: b(game, self.states, key), lambda: a(game, self.states, key)
        )
        return self.apply_move(game, action, self.is_player_to_move(game, player_index))

    def to_player_a_perspective(self, values: Array) -> Array:
        """Converts zero-sum values from the perspective of player 0 to that of player `a`.

        Args:
            values: `[G]` results or margins for player 0.

        Returns:
            `[G]` values, negated in the games with odd indices.
        """
        return jnp.where(jnp.arange(len(values)) % 2 == 0, values, -values)

    def compute_points(self, game: Game) -> Array:
        """Computes the points of player `a`.

        Args:
            game: The game.

        Returns:
            `[G]` points: 1 for a win, 0.5 for a draw, 0 for a loss, and NaN for a game that has
            not ended.
        """
        results = self.to_player_a_perspective(
            jax.vmap(game.result)(self.states).astype(jnp.float32)
        )
        return jnp.where(jax.vmap(game.ended)(self.states), (1 + results) / 2, jnp.nan)


class _MatchLoopState(NamedTuple):
    match: Match
    turn_index: Array


def play_match(game: Game, a: MoveSelector, b: MoveSelector, key: PRNGKey, games: int) -> Array:
    """Plays a match in one traceable loop. Each random opening is played with both colours.

    Args:
        game: The game.
        a: The first player, as a function from `(game, states, key)` to `[games]` actions.
        b: The second player, as a function with the same signature.
        key: The random key for the openings and the players.
        games: The static number of games.

    Returns:
        `[games]` points of player `a`: 1 for a win, 0.5 for a draw, 0 for a loss, and NaN for a
        game that did not end within `game.max_plies`.
    """
    opening_key, play_key = jax.random.split(key)

    def is_running(state: _MatchLoopState) -> Array:
        return max_over_vmap_axis(state.match.is_running(game).any())

    def play_turn(state: _MatchLoopState) -> _MatchLoopState:
        match = state.match.play_turn(game, a, b, play_key, state.turn_index)
        return _MatchLoopState(match, state.turn_index + 1)

    initial = _MatchLoopState(Match.start(game, opening_key, games), jnp.int32(0))
    return jax.lax.while_loop(is_running, play_turn, initial).match.compute_points(game)

"""Self-play: one policy moving for both players in a batch of games."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from purejaxrl.envs import View
from purejaxrl.games import Game
from purejaxrl.metrics import Mean, Metrics
from purejaxrl.ops import select
from purejaxrl.policies.tree_search import GamePolicy, sample_actions
from purejaxrl.replay.observation_storage import ObservationStorage
from purejaxrl.replay.self_play_buffer import SelfPlayTrajectory
from purejaxrl.sharding import EnvShardedState, map_shards, replicate_tree
from purejaxrl.type_aliases import EnvState, PRNGKey, Scalar


class SelfPlayState(struct.PyTreeNode, EnvShardedState):
    """`B` games in progress."""

    states: EnvState  # [B]
    ply_counts: Array  # [B], the plies played in each game

    @classmethod
    def create(cls, game: Game, game_count: int) -> Self:
        """Returns `game_count` games in the initial position."""
        return cls(game.starts(game_count), jnp.zeros(game_count, jnp.int32))


class _PlyRecord(NamedTuple):
    ply: SelfPlayTrajectory
    game_length: Array  # 0 unless the ply ended its game


@jax.jit(static_argnames="num_steps")  # cached, since `AlphaZero.init` also traces it for shapes
def collect_self_play(
    games: SelfPlayState,
    policy: GamePolicy,
    key: PRNGKey,
    num_steps: int,
    sampled_plies: int | Array,
    random_fraction: Scalar,
) -> tuple[SelfPlayState, SelfPlayTrajectory, Metrics]:
    """Plays `num_steps` plies of each game, and restarts those that end.

    A game's first `sampled_plies` moves are sampled from the search's probabilities, except for
    `random_fraction` of them, which are uniform over the legal moves.
    """
    game = policy.game

    def play_ply(games: SelfPlayState, key: PRNGKey) -> tuple[SelfPlayState, _PlyRecord]:
        noise_key, move_key, random_key = jax.random.split(key, 3)
        search_result = map_shards(policy.search_batch, games.states, noise_key)
        legal_actions = jax.vmap(game.legal_actions)(games.states)
        is_opening = games.ply_counts < sampled_plies
        uniform = jax.random.uniform(random_key, is_opening.shape, jnp.float32)
        is_random_move = is_opening & (uniform < random_fraction)
        weights = jnp.where(is_random_move[:, None], legal_actions, search_result.probabilities)
        action = jnp.where(is_opening, sample_actions(move_key, weights), search_result.action)

        next_games = SelfPlayState(jax.vmap(game.step)(games.states, action), games.ply_counts + 1)
        is_terminal = jax.vmap(game.ended)(next_games.states)
        # A game that exceeds its declared `max_plies` gets a NaN result, so the run diverges.
        is_too_long = ~is_terminal & (next_games.ply_counts >= game.max_plies)
        result = jnp.where(is_too_long, jnp.nan, jax.vmap(game.result)(next_games.states))
        ended = is_terminal | is_too_long
        views = View(jax.vmap(game.observe)(games.states), legal_actions)
        record = SelfPlayTrajectory(
            observations=ObservationStorage.from_view(views),
            probabilities=search_result.probabilities.astype(jnp.float16),
            player_sign=jax.vmap(game.side)(games.states),
            search_value=search_result.value,
            is_random_move=is_random_move,
            ended=ended,
            result=jnp.where(ended, result, 0).astype(jnp.float32),
        )
        new_games = SelfPlayState.create(game, len(ended))
        return select(ended, new_games, next_games), _PlyRecord(
            record, next_games.ply_counts * ended
        )

    games, records = jax.lax.scan(play_ply, games, jax.random.split(key, num_steps))
    trajectory, lengths = records
    game_count = trajectory.ended.sum()
    metrics: Metrics = {
        "episode_return": Mean(trajectory.result.sum(), game_count),
        "episode_length": Mean(lengths.sum(), game_count),
        "draw_share": Mean((trajectory.ended & (trajectory.result == 0)).sum(), game_count),
    }
    return games, replicate_tree(trajectory), metrics

"""Matches that AlphaZero plays while it trains: gating, and rating against fixed players."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array

from purejaxrl._jax.batching import max_over_vmap_axis
from purejaxrl.metrics import Mean, Metrics, Total
from purejaxrl.policies.tree_search import GamePolicy
from purejaxrl.search import get_named_player, play_match
from purejaxrl.type_aliases import PRNGKey, Scalar


def play_gating_match(
    candidate: GamePolicy,
    best: GamePolicy,
    key: PRNGKey,
    game_count: int,
    threshold: Scalar,
    should_play: Array,
) -> tuple[Array, Metrics]:
    """Returns whether `candidate` won `threshold` of the decisive games, and the match's counts.

    Unless `should_play`, no match is played and the result is false.
    """
    play = functools.partial(
        play_match, best.game, candidate.select_moves, best.select_moves, key, game_count
    )
    points = _compute_if_any(should_play, play, game_count)
    wins, draws, losses = ((should_play & (points == value)).sum() for value in (1, 0.5, 0))
    is_accepted = (wins > 0) & (wins >= threshold * (wins + losses) * (1 - 1e-6))
    counts = {"wins": wins, "draws": draws, "losses": losses}
    counts |= {"accepted": is_accepted, "rejected": should_play & ~is_accepted}
    return is_accepted, {f"gate/{name}": Total(jnp.float32(n)) for name, n in counts.items()}


def play_rating_matches(
    policy: GamePolicy, opponents: Sequence[str], key: PRNGKey, game_count: int, should_play: Array
) -> Metrics:
    """Returns the fraction of the points that `policy` scores against each named opponent."""
    if not opponents:
        return {}
    opponent_moves = [get_named_player(name).select_moves for name in opponents]

    def play_opponent(index: Array) -> Array:
        select_moves = functools.partial(jax.lax.switch, index, opponent_moves)
        return play_match(policy.game, policy.select_moves, select_moves, key, game_count).mean()

    def play_all() -> Array:
        return jax.lax.map(play_opponent, jnp.arange(len(opponents)))

    scores = _compute_if_any(should_play, play_all, len(opponents))
    return {
        f"points/{name}": make_conditional_mean(should_play, score)
        for name, score in zip(opponents, scores, strict=True)
    }


def make_conditional_mean(condition: Array, value: Array) -> Mean:
    """Returns a metric that counts `value` only if `condition`."""
    return Mean(jnp.where(condition, value, 0), jnp.float32(condition))


def _compute_if_any(condition: Array, compute: Callable[[], Array], size: int) -> Array:
    """Returns `compute()`, or `[size]` zeros if `condition` is false for a whole `vmap` batch."""
    is_needed = max_over_vmap_axis(condition)
    return jax.lax.cond(is_needed, compute, lambda: jnp.zeros(size, jnp.float32))

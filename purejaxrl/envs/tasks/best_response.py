"""Best responses to the opponents of the repeated games. Importing this imports gymnax."""

import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from purejaxrl.envs.base import Env
from purejaxrl.envs.tasks import hotelling
from purejaxrl.envs.tasks.opponents import OpponentInput, OpponentPool, get_unwrapped_game
from purejaxrl.envs.tasks.prisoners_dilemma import DilemmaParams, PrisonersDilemma
from purejaxrl.errors import ConfigError
from purejaxrl.keys import make_key
from purejaxrl.validation import ceil_divide

_MAX_MEMORY_COUNT = 4096  # distinct values of an opponent's memory in one round
_MEMORY_BATCH_SIZE = 64  # fixed, so that an opponent compiles for one shape
_MOVE_PAIRS = np.array(list(itertools.product(range(2), repeat=2)), np.int32)  # learner, opponent
_GRID_SIZE = 201  # prices and locations, 0.005 apart
_PRICE_OFFSET = 1e-4  # The best price is often just below one that ties.


class Profits(NamedTuple):
    """Mean profits per round, with each round weighted by the probability of reaching it.

    Attributes:
        round_by_round: The profit of choosing the best offer in each round.
        constant: The profit of the best constant offer.
        constant_action: The price and location of the best constant offer.
    """

    round_by_round: float
    constant: float
    constant_action: tuple[float, float]


def best_reply_total(env: Env) -> float:
    """Computes the expected total payoff of the best response in a prisoner's dilemma.

    It uses backward induction over the opponent's memory and the last observed pair of moves.

    Args:
        env: A `PrisonersDilemma-v0` environment. Its wrappers and `reward` setting are ignored.

    Returns:
        The exact expected sum of payoffs. For a pool it is the mean over the opponents, which is
        an upper bound for a learner that has to identify its opponent.

    Raises:
        ConfigError: If `env` is another environment, or if an opponent's memory can have more
            than 4096 distinct values in one round.
    """
    unwrapped = get_unwrapped_game(env, PrisonersDilemma)
    game, params = unwrapped.simulator, unwrapped.params
    round_count = int(params.max_steps_in_episode)
    if params.continuation == 1:
        round_count = min(round_count, game.rounds)
    totals = [
        _compute_best_total(game.pool, opponent_index, params, round_count)
        for opponent_index in range(len(game.pool.rules))
    ]
    return float(np.mean(totals))


def best_profits(env: Env) -> Profits:
    """Computes the best profits in Hotelling's game, by grid search over offers 0.005 apart.

    Args:
        env: A `Hotelling-v0` environment with built-in opponents only.

    Returns:
        The mean profits per round, which are comparable with the metric `info/profit`.

    Raises:
        ConfigError: If `env` is another environment, or has a custom opponent.
    """
    unwrapped = get_unwrapped_game(env, hotelling.Hotelling)
    pool, params = unwrapped.simulator.pool, unwrapped.params
    if not all(rule in hotelling.OPPONENTS.values() for rule in pool.rules):
        raise ConfigError("best_profits needs built-in opponents, which ignore the learner")

    def compute_rival_offer(opponent_index: Array, time: Array) -> Array:
        inputs = OpponentInput(time, jnp.zeros(2), jnp.zeros(2), jnp.int32(0))
        offer, _ = pool.compute_move(opponent_index, inputs, make_key(0))
        return offer

    rounds = np.arange(params.max_steps_in_episode, dtype=np.int32)
    opponent_indices, times = map(np.ravel, np.meshgrid(range(len(pool.rules)), rounds))
    rival_offers = jax.jit(jax.vmap(compute_rival_offer))(opponent_indices, times)
    rival_offers, offer_indices = np.unique(rival_offers, axis=0, return_inverse=True)
    weights = np.bincount(offer_indices.ravel(), float(params.continuation) ** times)

    locations = np.linspace(0, 1, _GRID_SIZE)
    prices = np.maximum(locations - _PRICE_OFFSET, 0)
    offers = np.stack(np.meshgrid(prices, locations), -1).reshape(-1, 2)
    compute_demands = jax.jit(jax.vmap(hotelling.compute_demand, (0, None, None)))
    profits = np.stack(
        [
            offers[:, 0] * np.asarray(compute_demands(offers, rival_offer, params))
            for rival_offer in rival_offers
        ]
    )
    constant_profits = np.average(profits, axis=0, weights=weights)
    price, location = offers[constant_profits.argmax()].tolist()
    round_by_round = np.average(profits.max(axis=1), weights=weights)
    return Profits(float(round_by_round), float(constant_profits.max()), (price, location))


def _compute_best_total(
    pool: OpponentPool, opponent_index: int, params: DilemmaParams, round_count: int
) -> float:
    """Returns the expected total payoff of the best response to one opponent.

    In the `einsum` subscripts, `m` is the opponent's memory, `s` and `n` are the last and next
    observed pairs of moves, and `a` and `b` are the learner's and the opponent's actual moves.
    """

    @jax.jit
    def compute_moves(time: Array, memories: Array) -> tuple[Array, Array]:
        def compute_move(memory: Array, move_pair: Array) -> tuple[Array, Array]:
            inputs = OpponentInput(time, own=move_pair[1], other=move_pair[0], memory=memory)
            return pool.compute_move(opponent_index, inputs, params)

        compute_all = jax.vmap(jax.vmap(compute_move, (None, 0)), (0, None))
        return compute_all(memories, jnp.asarray(_MOVE_PAIRS))

    # The forward pass enumerates the memory values that are reachable in each round.
    memories, transitions = np.zeros(1, np.int32), []
    for time in range(round_count):
        if (memory_count := len(memories)) > _MAX_MEMORY_COUNT:
            raise ConfigError(
                f"opponents: {pool.names[opponent_index]} has more than {_MAX_MEMORY_COUNT} "
                "distinct memory values in one round"
            )
        batch_count = ceil_divide(memory_count, _MEMORY_BATCH_SIZE)
        batches = np.resize(memories, (batch_count, _MEMORY_BATCH_SIZE))
        outputs = zip(*(compute_moves(np.int32(time), batch) for batch in batches), strict=True)
        defect_probs, next_memories = (np.concatenate(arrays)[:memory_count] for arrays in outputs)
        memories, next_indices = np.unique(next_memories, return_inverse=True)
        transitions.append((np.clip(defect_probs, 0, 1), next_indices.reshape(next_memories.shape)))

    observed_defect_probs = np.asarray(params.get_observed_defect_probs(jnp.arange(2)), np.float64)
    # The probability of each observed move, as [actual, observed].
    move_probs = np.stack([1 - observed_defect_probs, observed_defect_probs], axis=1)
    pair_probs = np.einsum("ax,by->abxy", move_probs, move_probs).reshape(2, 2, len(_MOVE_PAIRS))
    payoffs = np.asarray(params.payoffs, float)
    values = np.zeros((len(memories), len(_MOVE_PAIRS)))
    for defect_probs, next_indices in reversed(transitions):
        next_values = np.einsum("abn,msn->msab", pair_probs, values[next_indices])
        returns = payoffs + float(params.continuation) * next_values
        action_values = np.einsum("msab,bms->msa", returns, [1 - defect_probs, defect_probs])
        values = action_values.max(axis=-1)
    return float(values[0, 0])

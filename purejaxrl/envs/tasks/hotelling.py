"""Hotelling's game of price and location, repeated. Importing this imports gymnax."""

import jax
import jax.numpy as jnp
from flax import struct
from gymnax.environments import environment, spaces
from jax import Array

from purejaxrl.envs.tasks.opponents import (
    Opponent,
    OpponentInput,
    OpponentOutput,
    OpponentPool,
    OpponentsSetting,
)
from purejaxrl.type_aliases import EnvParams, PRNGKey, Scalar
from purejaxrl.validation import NON_NEGATIVE, PROBABILITY, Bounds, validate_traceable_float

_TIE_TOLERANCE = 1e-6  # so that rounding does not assign all of one side's customers to a firm
_SALESMAN_STEPS = 20  # the number of rounds in which the travelling salesman crosses the line


def _travelling_salesman(inputs: OpponentInput, key: PRNGKey) -> OpponentOutput:
    # The position is an integer, so that rounding cannot change the round in which it wraps.
    steps = jnp.where(inputs.round == 0, 0, (inputs.round - 1) % _SALESMAN_STEPS + 1)
    return (0.5, steps / _SALESMAN_STEPS), 0


def _fixed_firm(inputs: OpponentInput, key: PRNGKey) -> OpponentOutput:
    return (1.0, 0.5), 0


OPPONENTS: dict[str, Opponent] = {
    "travelling-salesman": _travelling_salesman,
    "fixed-firm": _fixed_firm,
}


@struct.dataclass
class HotellingState(environment.EnvState):
    """The state of `Hotelling`. An offer is a price and a location."""

    opponent: Array  # int32 [], the opponent's index in the pool
    memory: Array  # int32 [], the opponent's memory
    recent: Array  # float32 [2, 2, 2]: round (newest first), firm (learner first), offer
    opponent_total: Array  # float32 [2], the sum of the opponent's offers


@struct.dataclass
class HotellingParams(environment.EnvParams):
    """The parameters of `Hotelling`.

    Attributes:
        max_steps_in_episode: The number of rounds after which a game is truncated.
        continuation: The probability of another round.
        valuation: The value of the good to a customer.
        travel_cost: A customer's cost per unit of distance.
    """

    max_steps_in_episode: int = 400
    continuation: float = 0.985
    valuation: float = 1.0
    travel_cost: float = 1.0


def compute_demand(offer: Array, rival_offer: Array, params: HotellingParams) -> Array:
    """Returns the fraction of customers who buy from the firm that makes `offer`.

    Args:
        offer: `[2]`, the firm's price and location.
        rival_offer: `[2]`, the other firm's price and location.
        params: The game's parameters.
    """
    price, rival_price = offer[0], rival_offer[0]
    # The line is mirrored if necessary, so that the firm is to the left of its rival.
    location, rival_location = (
        jnp.where(offer[1] > rival_offer[1], 1 - firm_offer[1], firm_offer[1])
        for firm_offer in (offer, rival_offer)
    )
    max_distance = jnp.maximum(params.valuation - price, 0) / params.travel_cost
    price_advantage = (rival_price - price) / params.travel_cost  # in units of distance
    distance = rival_location - location

    def measure_buyers(left: Scalar, right: Scalar) -> Array:
        """Returns the length of the part of `[left, right]` within `max_distance` of the firm."""
        end = jnp.minimum(right, location + max_distance)
        start = jnp.maximum(left, location - max_distance)
        return jnp.maximum(end - start, 0)

    def compute_fraction(advantage: Array) -> Array:
        return jnp.where(jnp.abs(advantage) <= _TIE_TOLERANCE, 0.5, advantage > 0)

    # All customers to one side of both firms prefer the same firm. Between the firms, the
    # preference changes at `boundary`.
    boundary = jnp.minimum(location + (distance + price_advantage) / 2, rival_location)
    left_demand = compute_fraction(price_advantage + distance) * measure_buyers(0, location)
    right_demand = compute_fraction(price_advantage - distance) * measure_buyers(rival_location, 1)
    return left_demand + right_demand + measure_buyers(location, boundary)


class Hotelling(environment.Environment):
    """Choose a price and a location on a line of customers, against a firm sampled from a pool.

    Args:
        opponents: Names or functions: travelling-salesman, fixed-firm.
    """

    default_log_info = ("profit", "price", "served")

    def __init__(self, opponents: OpponentsSetting = "travelling-salesman") -> None:
        self.pool = OpponentPool.from_setting(opponents, OPPONENTS)

    @property
    def name(self) -> str:
        """The name to pass to `make`."""
        return "Hotelling-v0"

    @property
    def default_params(self) -> HotellingParams:
        """The default parameters, with about 67 rounds per game."""
        return HotellingParams()

    @property
    def num_actions(self) -> int:
        """The number of action components: a price and a location."""
        return 2

    def check_params(self, params: HotellingParams) -> None:
        """Raises `ConfigError` if a parameter is out of range."""
        validate_traceable_float("continuation", params.continuation, PROBABILITY)
        validate_traceable_float("valuation", params.valuation, NON_NEGATIVE)
        validate_traceable_float("travel_cost", params.travel_cost, Bounds(above=1e-30))

    def reset_env(self, key: PRNGKey, params: HotellingParams) -> tuple[Array, HotellingState]:
        """Samples an opponent, and returns the initial observation and state."""
        state = HotellingState(
            time=jnp.int32(0),
            opponent=self.pool.sample_index(key),
            memory=jnp.int32(0),
            recent=jnp.zeros((2, 2, 2), jnp.float32),
            opponent_total=jnp.zeros(2, jnp.float32),
        )
        return self.get_obs(state), state

    def step_env(
        self, key: PRNGKey, state: HotellingState, action: Array, params: HotellingParams
    ) -> tuple[Array, HotellingState, Array, Array, dict[str, Array]]:
        """Runs one round, in which both firms choose their offers simultaneously."""
        inputs = OpponentInput(state.time, state.recent[0, 1], state.recent[0, 0], state.memory)
        opponent_key, termination_key = jax.random.split(key)
        rival_offer, memory = self.pool.compute_move(state.opponent, inputs, opponent_key)
        offers = jnp.clip(jnp.stack([action, rival_offer], dtype=jnp.float32), 0, 1)
        demand = compute_demand(offers[0], offers[1], params)
        profit = offers[0, 0] * demand
        state = state.replace(
            time=state.time + 1,
            memory=memory,
            recent=jnp.stack([offers, state.recent[0]]),
            opponent_total=state.opponent_total + offers[1],
        )
        terminated = jax.random.uniform(termination_key) >= params.continuation
        info = {"profit": profit, "price": offers[0, 0], "location": offers[0, 1], "served": demand}
        return self.get_obs(state), state, profit, terminated, info

    def get_obs(
        self, state: HotellingState, params: EnvParams = None, key: PRNGKey | None = None
    ) -> Array:
        """Returns a first-round flag, the last two rounds, and the opponent's mean offer."""
        mean_offer = state.opponent_total / jnp.maximum(state.time, 1)
        is_first_round = jnp.reshape(state.time == 0, 1)
        return jnp.concatenate(
            [is_first_round, state.recent.ravel(), mean_offer], dtype=jnp.float32
        )

    def action_space(self, params: HotellingParams | None = None) -> spaces.Box:
        """Returns the space of `[price, location]`, both in [0, 1]."""
        return spaces.Box(0.0, 1.0, (2,), jnp.float32)

    def observation_space(self, params: HotellingParams | None = None) -> spaces.Box:
        """Returns the observation space. Rounds before the start of the game are zeros."""
        return spaces.Box(0.0, 1.0, (11,), jnp.float32)

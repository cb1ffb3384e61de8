"""The iterated prisoner's dilemma, with noise. Importing this imports gymnax."""

import jax
import jax.numpy as jnp
from flax import struct
from gymnax.environments import environment, spaces
from jax import Array

from purejaxrl.envs.tasks.dilemma_opponents import COOPERATE, DEFECT, OPPONENTS
from purejaxrl.envs.tasks.opponents import OpponentInput, OpponentPool, OpponentsSetting
from purejaxrl.errors import ConfigError, resolve_name
from purejaxrl.type_aliases import EnvParams, PRNGKey
from purejaxrl.validation import PROBABILITY, validate_int, validate_traceable_float

OUTCOMES = ("CC", "CD", "DC", "DD")  # the learner's move, then the opponent's
_MAX_ROUNDS = 2**24  # the largest count that float32 represents exactly


@struct.dataclass
class DilemmaState(environment.EnvState):
    """The state of `PrisonersDilemma`.

    A round is three values: the learner's observed move, the opponent's observed move, and the
    learner's actual move.
    """

    opponent: Array  # int32 [], the opponent's index in the pool
    memory: Array  # int32 [], the opponent's memory
    recent: Array  # float32 [window, 3], newest first: 1 for C, -1 for D, 0 before the first round
    defections: Array  # float32 [3], the count of D in each of a round's three values
    total: Array  # float32 [], the sum of the learner's payoffs


@struct.dataclass
class DilemmaParams(environment.EnvParams):
    """The parameters of `PrisonersDilemma`.

    Attributes:
        max_steps_in_episode: The number of rounds after which a game is truncated. The default
            is rounds.
        payoff_cc: The learner's payoff when both cooperate.
        payoff_cd: The learner's payoff when it cooperates and the opponent defects.
        payoff_dc: The learner's payoff when it defects and the opponent cooperates.
        payoff_dd: The learner's payoff when both defect.
        noise: The probability that a cooperation is observed as a defection.
        defection_noise: The probability that a defection is observed as a cooperation.
        continuation: The probability of another round. At 1 the length is fixed.
        generosity: The probability that generous tit-for-tat forgives a defection.
        tolerance: Net-nice cooperates while its count of cooperations exceeds the learner's by at
            most this.
    """

    max_steps_in_episode: int = 60
    payoff_cc: float = 1.0
    payoff_cd: float = -1.0
    payoff_dc: float = 2.0
    payoff_dd: float = 0.0
    noise: float = 0.15
    defection_noise: float = 0.0
    continuation: float = 1.0
    generosity: float = 0.1
    tolerance: int = 0

    @property
    def payoffs(self) -> Array:
        """The learner's `[2, 2]` payoffs, by its move and then the opponent's."""
        rows = [[self.payoff_cc, self.payoff_cd], [self.payoff_dc, self.payoff_dd]]
        return jnp.array(rows, jnp.float32)

    def get_observed_defect_probs(self, moves: Array) -> Array:
        """Returns the probability that each of the actual `moves` is observed as a defection."""
        return jnp.where(moves == DEFECT, 1 - self.defection_noise, self.noise)


class PrisonersDilemma(environment.Environment):
    """Cooperate (0) or defect (1), in each round, against an opponent sampled from a pool.

    Args:
        opponents: Names or functions: always-cooperate, always-defect, random, tit-for-tat,
            generous-tit-for-tat, grim-trigger, pavlov, contrite-tit-for-tat, net-nice.
        rounds: The length of a game, or the maximum of a random length.
        observation: recent for the last rounds, summary for the last two and the rates of
            defection, or history for all. Each ends with the round number.
        window: The number of rounds that the recent observation contains.
        reward: round for each round's payoff, or mean for the mean payoff in the last round.
    """

    default_log_info = (*OUTCOMES, "payoff", "opening", "opening_C")

    def __init__(
        self,
        opponents: OpponentsSetting = "tit-for-tat",
        rounds: int = 60,
        observation: str = "recent",
        window: int = 1,
        reward: str = "round",
    ) -> None:
        self.pool = OpponentPool.from_setting(opponents, OPPONENTS)
        self.rounds = validate_int("rounds", rounds, maximum=_MAX_ROUNDS)
        window = validate_int("window", window, maximum=_MAX_ROUNDS)
        window_sizes = {"recent": window, "summary": 2, "history": self.rounds}
        self.observation = resolve_name("observation", observation, window_sizes)
        if window != 1 and self.observation != "recent":
            raise ConfigError(f"window={window} needs observation='recent', not {observation!r}")
        self.window = window_sizes[self.observation]
        self.reward = resolve_name("reward", reward, ("round", "mean"))

    @property
    def name(self) -> str:
        """The name to pass to `make`."""
        return "PrisonersDilemma-v0"

    @property
    def default_params(self) -> DilemmaParams:
        """The default parameters, with a time limit of `rounds`."""
        return DilemmaParams(max_steps_in_episode=self.rounds)

    @property
    def num_actions(self) -> int:
        """The number of actions: cooperate and defect."""
        return 2

    def check_params(self, params: DilemmaParams) -> None:
        """Raises `ConfigError` if a parameter is out of range."""
        for name in ("noise", "defection_noise", "continuation", "generosity"):
            validate_traceable_float(name, getattr(params, name), PROBABILITY)
        for name in ("payoff_cc", "payoff_cd", "payoff_dc", "payoff_dd"):
            validate_traceable_float(name, getattr(params, name))

    def reset_env(self, key: PRNGKey, params: DilemmaParams) -> tuple[Array, DilemmaState]:
        """Samples an opponent, and returns the initial observation and state."""
        state = DilemmaState(
            time=jnp.int32(0),
            opponent=self.pool.sample_index(key),
            memory=jnp.int32(0),
            recent=jnp.zeros((self.window, 3), jnp.float32),
            defections=jnp.zeros(3, jnp.float32),
            total=jnp.float32(0),
        )
        return self.get_obs(state, params), state

    def step_env(
        self, key: PRNGKey, state: DilemmaState, action: Array, params: DilemmaParams
    ) -> tuple[Array, DilemmaState, Array, Array, dict[str, Array]]:
        """Runs one round. Payoffs use the actual moves; both players observe the same noise."""
        uniforms = jax.random.uniform(key, (4,), jnp.float32)
        last_learner_move, last_opponent_move, _ = (state.recent[0] < 0).astype(jnp.int32)
        defect_prob, memory = self.pool.compute_move(
            state.opponent,
            OpponentInput(state.time, last_opponent_move, last_learner_move, state.memory),
            params,
        )
        moves = jnp.stack([action == DEFECT, uniforms[0] < defect_prob]).astype(jnp.int32)
        observed_moves = uniforms[1:3] < params.get_observed_defect_probs(moves)
        defected = jnp.append(observed_moves, moves[0]).astype(jnp.float32)
        outcome_index, is_first_round = 2 * moves[0] + moves[1], state.time == 0
        payoff = jax.lax.select_n(outcome_index, *params.payoffs.ravel())
        state = state.replace(
            time=state.time + 1,
            memory=memory,
            recent=jnp.concatenate([1 - 2 * defected[None], state.recent[:-1]]),
            defections=state.defections + defected,
            total=state.total + payoff,
        )
        terminated = jnp.where(
            params.continuation == 1, state.time >= self.rounds, uniforms[3] >= params.continuation
        )
        reward = payoff
        if self.reward == "mean":
            # The time limit also gives the game's only reward, so it must not be bootstrapped.
            terminated |= self.is_truncated(state, params)
            reward = jnp.where(terminated, state.total / state.time, 0.0)
        info = {name: outcome_index == index for index, name in enumerate(OUTCOMES)} | {
            "payoff": payoff,
            "opening": is_first_round,
            "opening_C": is_first_round & (moves[0] == COOPERATE),
            "opponent": state.opponent,
            "move": moves[0],
            "opponent_move": moves[1],
            "seen_move": observed_moves[0],
            "seen_opponent_move": observed_moves[1],
        }
        return self.get_obs(state, params), state, reward, terminated, info

    def get_obs(
        self, state: DilemmaState, params: EnvParams = None, key: PRNGKey | None = None
    ) -> Array:
        """Returns the recent rounds, any defection rates, and the elapsed fraction of `rounds`."""
        parts = [state.recent.ravel()]
        if self.observation == "summary":
            parts.append(state.defections / jnp.maximum(state.time, 1))
        progress = jnp.where(params.continuation == 1, state.time / self.rounds, 0.0)
        return jnp.concatenate([*parts, progress[None]], dtype=jnp.float32)

    def action_space(self, params: DilemmaParams | None = None) -> spaces.Discrete:
        """Returns the space of the actions cooperate (0) and defect (1)."""
        return spaces.Discrete(self.num_actions)

    def observation_space(self, params: DilemmaParams | None = None) -> spaces.Box:
        """Returns the space of 3 values per round, 3 rates in a summary, and the progress."""
        size = 3 * self.window + 3 * (self.observation == "summary") + 1
        return spaces.Box(-1.0, 1.0, (size,), jnp.float32)

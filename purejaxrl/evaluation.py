"""Complete episodes under a fixed policy: their returns (`evaluate`) or their steps (`rollout`).

`init_evaluation` and `advance_evaluation` let a caller run an evaluation a few steps at a time.
"""

import functools
from typing import NamedTuple, Protocol, Self, cast

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array
from jax.typing import ArrayLike

from purejaxrl._jax.batching import max_over_vmap_axis
from purejaxrl._jax.compilation import call_per_shard, jit_with_eviction
from purejaxrl.envs import Env, View
from purejaxrl.envs.base import validate_env
from purejaxrl.errors import ConfigError
from purejaxrl.games import Game
from purejaxrl.keys import to_typed_key
from purejaxrl.policies.base import Policy
from purejaxrl.search import Match, Player, get_named_player
from purejaxrl.type_aliases import EnvState, Observation, PRNGKey, RecurrentState
from purejaxrl.validation import validate_bool, validate_int

MAX_STEPS = MAX_EPISODES = 2**31 - 1


class Episodes(struct.PyTreeNode):
    """`E` episodes from their first step, as arrays that are padded to `T` steps.

    Attributes:
        env_state: The `[T, E, ...]` environment states before each action.
        observation: The `[T, E, ...]` observations that the policy acted on.
        legal_actions: The `bool[T, E, A]` action masks, or None if the environment has none.
        action: The `[T, E, ...]` actions, in the environment's units.
        reward: The `[T, E]` rewards, which are 0 in the padding.
        next_observation: The `[T, E, ...]` observations after each action, before any reset.
        terminated: `bool[T, E]`, true at the step that reached a terminal state.
        truncated: `bool[T, E]`, true at the step that reached the time limit.
        valid: `bool[T, E]`, false in the padding.
    """

    env_state: EnvState
    observation: Observation
    legal_actions: Array | None
    action: Array
    reward: Array
    next_observation: Observation
    terminated: Array
    truncated: Array
    valid: Array

    @property
    def returns(self) -> Array:
        """The `[E]` undiscounted sums of the rewards."""
        return self.reward.sum(axis=0)

    @property
    def lengths(self) -> Array:
        """The `[E]` numbers of steps in each episode."""
        return self.valid.sum(axis=0)


def evaluate(
    policy: Policy | Player,
    env: Env | Game,
    key: PRNGKey,
    episodes: int = 128,
    *,
    sample: bool = False,
) -> Array:
    """Computes a policy's returns on independent, complete episodes.

    This is a pure function, so it works under `jit`, `vmap` and `shard_map`.

    Args:
        policy: The policy of a training result. In a game it may be any `prl.search.Player`.
        env: An environment or a game from `make`.
        key: One random key.
        episodes: The number of episodes, which is static.
        sample: Whether to sample actions from the policy. By default they are greedy.

    Returns:
        The `[episodes]` undiscounted, unnormalised returns, with NaN for an episode that exceeds
        the time limit. In a game they are the points (1, 0.5 or 0) against the game's `opponent`,
        with colours alternating.

    Raises:
        ConfigError: If an argument is invalid, or the policy's spaces differ from those of `env`.
    """
    if isinstance(env, Game) and isinstance(policy, Player):
        policy.validate_game(env)
    else:
        check_policy(policy, env)
    episodes = validate_int("episodes", episodes, maximum=MAX_EPISODES)
    sample = validate_bool("sample", sample)
    compute_returns = functools.partial(_evaluate, episodes=episodes, sample=sample)
    return call_per_shard(compute_returns, policy, env, to_typed_key(key))


def rollout(
    policy: Policy,
    env: Env,
    key: PRNGKey,
    episodes: int = 1,
    *,
    sample: bool = False,
    max_steps: int | None = None,
) -> Episodes:
    """Records every step of the episodes that `evaluate` scores for the same arguments.

    This is a pure function, so it works under `jit`, `vmap` and `shard_map`.

    Args:
        policy: The policy of a training result.
        env: An environment from `make`, whose time limit is not traced.
        key: One random key.
        episodes: The number of episodes, which is static.
        sample: Whether to sample actions from the policy. By default they are greedy.
        max_steps: The most steps to record, for a time limit too long to fit in memory.

    Returns:
        `[T, episodes, ...]` arrays, where `T` is the smaller of the time limit and `max_steps`.
        `valid` is false after the end of an episode.

    Raises:
        ConfigError: If an argument is invalid, or the policy's spaces differ from those of `env`.
    """
    check_policy(policy, env)
    if env.time_limit is None:
        raise ConfigError("rollout needs a max_steps_in_episode that is not traced")
    max_steps = validate_int("max_steps", env.time_limit if max_steps is None else max_steps)
    record_episodes = functools.partial(
        _rollout,
        episodes=validate_int("episodes", episodes),
        sample=validate_bool("sample", sample),
        step_count=min(env.time_limit, max_steps),
    )
    return call_per_shard(record_episodes, policy, env, to_typed_key(key))


def check_policy(policy: object, env: Env | Game) -> None:
    """Raises `ConfigError` unless `policy` can act in the single-agent environment `env`."""
    validate_env(env)
    assert isinstance(env, Env)
    if not isinstance(policy, Policy):
        raise ConfigError(f"policy must be a result's policy, got a {type(policy).__name__}")
    policy_spaces = f"{policy.observation_space} -> {policy.action_space}"
    env_spaces = f"{env.observation_space} -> {env.action_space}"
    if policy_spaces != env_spaces:
        raise ConfigError(f"policy maps {policy_spaces}, but {env.name} needs {env_spaces}")


class _EpisodeState(NamedTuple):
    """The state that one episode carries from a step to the next."""

    env_state: EnvState
    view: View
    recurrent_state: RecurrentState


class EvaluationState(struct.PyTreeNode):
    """The state of `E` environments that each run one episode.

    Attributes:
        key: The key that each step's index is folded into.
        step_index: The `[]` number of steps taken.
        is_running: `bool[E]`, true for the episodes that have not ended.
        episode_states: The `[E, ...]` states of the episodes.
    """

    key: PRNGKey
    step_index: Array
    is_running: Array
    episode_states: _EpisodeState

    @classmethod
    def init(cls, policy: Policy, env: Env, key: PRNGKey, episodes: int) -> Self:
        """Returns the state before the first step."""

        def reset_episode(key: PRNGKey) -> _EpisodeState:
            return _EpisodeState(*env.reset(key), policy.initial_memory())

        reset_key, step_key = jax.random.split(key)
        episode_states = jax.vmap(reset_episode)(jax.random.split(reset_key, episodes))
        return cls(step_key, jnp.int32(0), jnp.ones(episodes, bool), episode_states)

    def step(self, policy: Policy, env: Env, sample: bool) -> tuple[Self, Episodes]:
        """Returns the state after one step of every episode, and that step as `[E, ...]` arrays."""

        def step_episode(
            key: PRNGKey, is_running: Array, state: _EpisodeState
        ) -> tuple[_EpisodeState, Episodes]:
            action_key, env_key = jax.random.split(key)
            action, recurrent_state = policy.act(
                state.view.observation,
                memory=state.recurrent_state,
                key=action_key if sample else None,
                legal_actions=state.view.legal_actions,
            )
            next_env_state, time_step = env.step(env_key, state.env_state, action)
            return _EpisodeState(next_env_state, time_step.view, recurrent_state), Episodes(
                env_state=state.env_state,
                observation=state.view.observation,
                legal_actions=state.view.legal_actions,
                action=action,
                reward=jnp.where(is_running, time_step.reward, 0.0),
                next_observation=time_step.final_view.observation,
                terminated=is_running & time_step.terminated,
                truncated=is_running & time_step.truncated,
                valid=is_running,
            )

        keys = jax.random.split(jax.random.fold_in(self.key, self.step_index), len(self.is_running))
        states, transitions = jax.vmap(step_episode)(keys, self.is_running, self.episode_states)
        next_state = self.replace(
            is_running=self.is_running & ~(transitions.terminated | transitions.truncated),
            step_index=self.step_index + 1,
            episode_states=states,
        )
        return next_state, transitions


class EpisodeEvaluation(struct.PyTreeNode):
    """An evaluation on `E` episodes of an environment.

    Attributes:
        state: The state of the episodes.
        returns: The `[E]` sums of the rewards so far.
    """

    state: EvaluationState
    returns: Array

    def is_running(self, env: Env, step_index: Array) -> Array:
        """Returns whether any episode continues, within the time limit."""
        return (step_index < env.max_steps) & self.state.is_running.any()

    def step(self, policy: Policy, env: Env, sample: bool, step_index: Array) -> Self:
        """Returns the evaluation after one step of every episode."""
        state, transitions = self.state.step(policy, env, sample)
        return self.replace(state=state, returns=self.returns + transitions.reward)

    def get_returns(self, env: Env) -> Array:
        """Returns the `[E]` returns, with NaN for an episode that has not ended."""
        return jnp.where(self.state.is_running, jnp.nan, self.returns)


class MatchEvaluation(struct.PyTreeNode):
    """An evaluation on `E` games against the game's `opponent`.

    Attributes:
        match: The state of the games.
        key: The key that each turn's index is folded into.
    """

    match: Match
    key: PRNGKey

    def is_running(self, game: Game, step_index: Array) -> Array:
        """Returns whether any game continues."""
        return self.match.is_running(game).any()

    def step(self, player: Player, game: Game, sample: bool, step_index: Array) -> Self:
        """Returns the evaluation after one turn of every game."""
        select_moves = player.sample_moves if sample else player.select_moves
        select_opponent_moves = get_named_player(game.opponent).select_moves
        return self.replace(
            match=self.match.play_turn(
                game, select_moves, select_opponent_moves, self.key, step_index
            )
        )

    def get_returns(self, game: Game) -> Array:
        """Returns the player's `[E]` points."""
        return self.match.compute_points(game)


class Evaluation[PolicyType, EnvType](Protocol):
    """The interface of `EpisodeEvaluation` and `MatchEvaluation`."""

    def is_running(self, env: EnvType, step_index: Array, /) -> Array:
        """Returns whether any episode continues."""

    def step(self, policy: PolicyType, env: EnvType, sample: bool, step_index: Array, /) -> Self:
        """Returns the evaluation after one step of every episode."""

    def get_returns(self, env: EnvType, /) -> Array:
        """Returns the `[E]` returns."""


type _Carry[PolicyType, EnvType] = tuple[Evaluation[PolicyType, EnvType], Array]  # and a step index


@jax.jit(static_argnames="episodes")
def init_evaluation(
    policy: Policy | Player, env: Env | Game, key: PRNGKey, episodes: int
) -> EpisodeEvaluation | MatchEvaluation:
    """Returns an evaluation before its first step."""
    if isinstance(env, Game):
        opening_key, turn_key = jax.random.split(key)
        return MatchEvaluation(Match.start(env, opening_key, episodes), turn_key)
    state = EvaluationState.init(cast(Policy, policy), env, key, episodes)
    return EpisodeEvaluation(state, jnp.zeros(episodes, jnp.float32))


@jax.jit(static_argnames="sample")
def advance_evaluation[PolicyType, EnvType](
    policy: PolicyType,
    env: EnvType,
    evaluation: Evaluation[PolicyType, EnvType],
    start: ArrayLike,
    stop: ArrayLike,
    is_active: Array | bool,
    sample: bool = False,
) -> tuple[Evaluation[PolicyType, EnvType], Array]:
    """Returns the evaluation after the steps from index `start` to `stop`, and whether more remain.

    Under `vmap`, the loop does not wait for the batch members whose `is_active` is false.
    """

    def is_running(evaluation: Evaluation[PolicyType, EnvType], step_index: Array) -> Array:
        return is_active & evaluation.is_running(env, step_index)

    def should_continue(carry: _Carry[PolicyType, EnvType]) -> Array:
        evaluation, step_index = carry
        return (step_index < stop) & max_over_vmap_axis(is_running(evaluation, step_index))

    def run_step(carry: _Carry[PolicyType, EnvType]) -> _Carry[PolicyType, EnvType]:
        evaluation, step_index = carry
        return evaluation.step(policy, env, sample, step_index), step_index + 1

    initial_carry = evaluation, jnp.int32(start)
    evaluation, step_index = jax.lax.while_loop(should_continue, run_step, initial_carry)
    return evaluation, is_running(evaluation, step_index)


@functools.partial(jit_with_eviction, static_argnames=("episodes", "sample"))
def _evaluate(
    policy: Policy | Player, env: Env | Game, key: PRNGKey, episodes: int, sample: bool
) -> Array:
    evaluation = init_evaluation(policy, env, key, episodes)
    evaluation, _ = advance_evaluation(policy, env, evaluation, 0, MAX_STEPS, True, sample)
    return evaluation.get_returns(env)


@functools.partial(jit_with_eviction, static_argnames=("episodes", "sample", "step_count"))
def _rollout(
    policy: Policy, env: Env, key: PRNGKey, episodes: int, sample: bool, step_count: int
) -> Episodes:
    initial_state = EvaluationState.init(policy, env, key, episodes)
    _, transitions = jax.lax.scan(
        lambda state, _: state.step(policy, env, sample), initial_state, length=step_count
    )
    return transitions

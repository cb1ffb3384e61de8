"""Runs random episodes of gymnax 0.x code, for the cases that dataflow analysis cannot decide."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from purejaxrl._jax.eager import suspend_tracing
from purejaxrl._jax.tracing import are_concrete
from purejaxrl.dtypes import cast_leaves, find_stable_shapes, is_key
from purejaxrl.envs.adapters.gymnax_legacy.transition import StepMethod, take_step
from purejaxrl.envs.adapters.simulator import Simulator, Transition, get_field_values, replace_limit
from purejaxrl.envs.adapters.space_inference import infer_action_space
from purejaxrl.envs.adapters.wrapper_chain import get_legal_actions
from purejaxrl.envs.spaces import ActionSpace, sample_random_action
from purejaxrl.errors import ConfigError
from purejaxrl.keys import make_key
from purejaxrl.type_aliases import EnvParams, EnvState, PRNGKey, PyTree

MAX_RANDOM_STEPS = 100_000
_EPISODE_COUNT = 8


class RandomEpisodes(NamedTuple):
    """`E` episodes. Each state is flattened to a vector of `S` values."""

    length: Array  # [E]
    ended: Array  # bool [E]; false after `max_steps` steps without `done`
    ended_again: Array  # bool [E], `done` on the step after the last
    observes_limit: Array  # bool [E], an observation changed with the time limit
    time_counts_steps: Array  # bool [E], `state.time` was the step count until `done`
    initial: Array  # [E, S], from `reset`
    first: Array  # [E, S], from the first step
    penultimate: Array  # [E, S], the input of the last step
    last: Array  # [E, S], from the last step
    after_last: Array  # [E, S], from the step after the last
    is_linear: Array  # bool [E, S], every step before the last added the same amount

    def restores_state(self, include_random: bool) -> bool:
        """Returns whether `done` comes with the initial value of every element of the state.

        Unless `include_random`, the elements that `reset` samples are ignored.
        """
        is_restored = (self.last == self.initial)[self.ended].all(axis=0)
        is_random = (self.initial != self.initial[:1]).any(axis=0)
        return bool((is_restored if include_random else is_restored | is_random).all())

    def restarts_counter(self) -> bool:
        """Returns whether a step counter restarts with `done`, and none restarts a step later."""
        episode_mask = np.asarray(self.ended & (self.length > 1))
        if not (self.length[episode_mask] > 2).any() or self.ended_again[episode_mask].all():
            return False
        initial, first, penultimate, last, after_last = (
            np.asarray(states)[episode_mask]
            for states in (self.initial, self.first, self.penultimate, self.last, self.after_last)
        )
        increment = first - initial
        is_uniform = (increment != 0) & _is_close(increment, increment[:1])
        is_counter = (self.is_linear[episode_mask] & is_uniform).all(axis=0)
        is_random = (initial != initial[:1]).any(axis=0)

        def find_restarts(before: np.ndarray, after: np.ndarray) -> np.ndarray:
            jumps = (after != before) & ~_is_close(after - before, increment)
            return is_counter & np.where(is_random, jumps.any(axis=0), jumps.all(axis=0))

        restarts_on_done = find_restarts(penultimate, last) & (
            is_random | (last == initial).all(axis=0)
        )
        restarts_late = find_restarts(last, after_last) & ~restarts_on_done
        return bool(restarts_on_done.any() and not restarts_late.any())


def collect_random_episodes(
    env: Simulator,
    method: StepMethod,
    params: EnvParams,
    compare_limits: bool = False,
    max_steps: int = MAX_RANDOM_STEPS,
) -> RandomEpisodes:
    """Runs a random policy until `done`, eagerly even under `jit`.

    Traced parameters are replaced by their defaults. With `compare_limits`, each step is repeated
    with the time limit disabled, to compute `observes_limit`.
    """
    with suspend_tracing():
        params = replace_tracers(env, params)
        space = infer_action_space(env, params)
        episodes = _collect_episodes(env, method, compare_limits, space, params, max_steps)
        return jax.device_get(episodes)


def sample_action(
    env: Simulator, space: ActionSpace, key: PRNGKey, state: EnvState, params: EnvParams
) -> Array:
    """Returns a random legal action, in the environment's units."""
    action = sample_random_action(space, key, get_legal_actions(env, state, params))
    return space.clip_action(space.scale(action))


def replace_tracers(env: Simulator, params: EnvParams) -> EnvParams:
    """Returns `params` with the default value in place of each traced field."""
    changes, defaults = {}, getattr(env, "default_params", None)
    for name, value in get_field_values(params).items():
        if not are_concrete(value):
            if not hasattr(defaults, name):
                raise ConfigError(
                    f"params.{name} is traced and default_params has no value for it; make needs "
                    "one to find when this gymnax 0.x environment ends its episodes and resets"
                )
            changes[name] = getattr(defaults, name)
    return dataclasses.replace(params, **changes)


class _EpisodeCarry(NamedTuple):
    state: EnvState
    episode: RandomEpisodes  # without the `E` axis
    is_finished: Array  # bool [], whether the step after the last has been taken


@jax.jit(static_argnums=(0, 1, 2))
def _collect_episodes(
    env: Simulator,
    method: StepMethod,
    compare_limits: bool,
    space: ActionSpace,
    params: EnvParams,
    max_steps: int,
) -> RandomEpisodes:
    def take_random_step(key: PRNGKey, state: EnvState) -> tuple[Transition, Array]:
        """Returns the transition, and whether its observation depends on the time limit."""
        action_key, step_key = jax.random.split(key)
        action = sample_action(env, space, action_key, state, params)
        step = functools.partial(take_step, env, method, step_key, state, action)
        result = step(params)._replace(info={})
        if not compare_limits:
            return result, jnp.bool(False)
        unlimited = step(replace_limit(params))
        is_equal = jnp.allclose(
            _flatten_tree(result.observation), _flatten_tree(unlimited.observation), equal_nan=True
        )
        return result, ~is_equal & ~result.done

    def trace_step(state: EnvState) -> tuple[PyTree, ...]:
        result, _ = jax.eval_shape(take_random_step, make_key(0), state)
        return result.observation, result.state, {"final_observation": result.observation}

    def collect_episode(key: PRNGKey) -> RandomEpisodes:
        reset_key, steps_key = jax.random.split(key)
        observation, initial_state = env.reset(reset_key, params)
        initial_shapes = jax.eval_shape(lambda: (observation, initial_state))
        _, state_shapes = find_stable_shapes(trace_step, *initial_shapes)
        initial, false = _flatten_tree(initial_state), jnp.bool(False)

        def record_step(carry: _EpisodeCarry) -> _EpisodeCarry:
            episode = carry.episode
            step_key = jax.random.fold_in(steps_key, episode.length)
            result, observes_limit = take_random_step(step_key, carry.state)
            values = _flatten_tree(result.state)
            first = jnp.where(episode.length == 0, values, episode.first)
            is_linear = _is_close(values - episode.last, first - initial)
            is_step_count = _is_time_equal(result.state, episode.length + 1)
            ongoing = episode._replace(
                length=episode.length + 1,
                ended=result.done,
                observes_limit=episode.observes_limit | observes_limit,
                time_counts_steps=episode.time_counts_steps & (is_step_count | result.done),
                first=first,
                penultimate=episode.last,
                last=values,
                is_linear=episode.is_linear & (is_linear | result.done),
            )
            finished = episode._replace(ended_again=result.done, after_last=values)
            is_finished = episode.ended | (episode.length == max_steps)
            episode = jax.tree.map(functools.partial(jnp.where, is_finished), finished, ongoing)
            return _EpisodeCarry(cast_leaves(result.state, state_shapes), episode, is_finished)

        time_starts_at_zero = _is_time_equal(initial_state, 0)
        episode = RandomEpisodes(
            length=jnp.int32(0),
            ended=false,
            ended_again=false,
            observes_limit=false,
            time_counts_steps=time_starts_at_zero,
            initial=initial,
            first=initial,
            penultimate=initial,
            last=initial,
            after_last=initial,
            is_linear=jnp.ones(initial.shape, bool),
        )
        carry = _EpisodeCarry(cast_leaves(initial_state, state_shapes), episode, false)
        return jax.lax.while_loop(lambda carry: ~carry.is_finished, record_step, carry).episode

    return jax.vmap(collect_episode)(jax.random.split(make_key(0), _EPISODE_COUNT))


def _is_time_equal(state: EnvState, step_count: int | Array) -> Array:
    time = _flatten_tree(getattr(state, "time", None))
    return time[0] == step_count if time.size == 1 else jnp.bool(False)


def _is_close[Values: (Array, np.ndarray)](increment: Values, expected: Values) -> Values:
    """Returns whether `increment` is within 10% of `expected`, since a float counter rounds."""
    return abs(increment - expected) <= 0.1 * abs(expected)


def _flatten_tree(tree: PyTree) -> Array:
    """Returns the leaves of `tree`, except for PRNG keys, as one float32 vector."""
    arrays = map(jnp.asarray, jax.tree.leaves(tree))
    vectors = [array.ravel() for array in arrays if not is_key(array)]
    return jnp.concatenate([jnp.zeros(0), *vectors], dtype=jnp.float32)

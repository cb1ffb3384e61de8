"""Adapts a gymnax 0.x environment, whose single `done` flag includes the time limit."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
import optax
from jax import Array

from purejaxrl._jax.batching import apply_where
from purejaxrl.envs.adapters.auto_reset import TimedState, derive_reset_key
from purejaxrl.envs.adapters.episode_info import LEGACY_DONE_KEY
from purejaxrl.envs.adapters.gymnax import FINAL_MASK_KEY
from purejaxrl.envs.adapters.gymnax_legacy.transition import StepDataflow, take_step
from purejaxrl.envs.adapters.simulator import Simulator, StepResult, replace_limit
from purejaxrl.envs.adapters.wrapper_chain import get_legal_actions
from purejaxrl.type_aliases import EnvParams, EnvState, Observation, PRNGKey, Untyped


class _ResolvedStep(NamedTuple):
    """A step with `done` resolved into two flags, and the observation and mask before the reset."""

    observation: Observation
    state: TimedState
    terminated: Array
    truncated: Array
    final_observation: Observation
    final_mask: Array | None


@dataclasses.dataclass(frozen=True)
class FiveValueEnv:
    """Gives gymnax 1.x's interface to an environment whose `done` includes the time limit.

    Near the time limit it repeats the step with the limit disabled. That distinguishes termination
    from truncation, and recovers the final observation that the reset discards. `make` applies it
    to any environment whose `step` returns five values. It also accepts one that returns six.

    Attributes:
        _env: The gymnax environment. Only its `reset` and `step` advance the state.
        observes_limit: Whether the observation or mask depends on the limit. If so, the final one
            is computed with the actual limit and the reset disabled. `make` sets this.
    """

    _env: Simulator
    observes_limit: bool = dataclasses.field(default=False, metadata={"is_recorded": False})

    reports_final_mask = True

    def __getattr__(self, name: str) -> Untyped:
        return getattr(object.__getattribute__(self, "_env"), name)

    def reset(self, key: PRNGKey, params: EnvParams) -> tuple[Observation, TimedState]:
        """Starts an episode.

        Args:
            key: A PRNG key.
            params: The environment's parameters.

        Returns:
            The initial observation, and the initial state with a step counter.
        """
        observation, state = self._env.reset(key, params)
        return observation, TimedState(state, jnp.int32(0))

    def step(self, key: PRNGKey, state: TimedState, action: Array, params: EnvParams) -> StepResult:
        """Takes one step, and resets if the episode ends.

        Args:
            key: A PRNG key.
            state: The state from `reset` or from the previous `step`.
            action: An action in the environment's units.
            params: The environment's parameters, which include `max_steps_in_episode`.

        Returns:
            `(observation, state, reward, terminated, truncated, info)`, with the observation from
            before any reset at the time limit in `info["final_observation"]`.
        """
        arguments = key, state.env_state, action, params
        observation, inner_state, reward, done, info = take_step(self._env, "step", *arguments)
        next_state = TimedState(inner_state, jnp.where(done, 0, state.time + 1))
        mask = get_legal_actions(self._env, inner_state, params)
        default = _ResolvedStep(observation, next_state, done, jnp.bool(False), observation, mask)
        # The step counter of gymnax 0.x code is often off by one, in either direction.
        is_near_limit = state.time + 1 + done >= params.max_steps_in_episode
        result = apply_where(is_near_limit, self._step_at_limit, arguments, default)
        info |= {
            "final_observation": result.final_observation,
            FINAL_MASK_KEY: result.final_mask,
            LEGACY_DONE_KEY: done,
        }
        return result.observation, result.state, reward, result.terminated, result.truncated, info

    def _step_at_limit(
        self, key: PRNGKey, state: EnvState, action: Array, params: EnvParams
    ) -> _ResolvedStep:
        result = take_step(self._env, "step", key, state, action, params)
        unlimited = take_step(self._env, "step", key, state, action, replace_limit(params))
        if self.observes_limit:
            dataflow = StepDataflow(self._env, "step", key, state, action, params)
            final_view = dataflow.compute_final_view()
        else:
            unlimited_mask = get_legal_actions(self._env, unlimited.state, params)
            final_view = unlimited.observation, unlimited_mask
        mask = get_legal_actions(self._env, result.state, params)
        final_view = optax.tree.where(result.done, final_view, (result.observation, mask))
        terminated = result.done & unlimited.done
        # The environment has reset only if it returned `done`.
        adapter_reset = self.reset(derive_reset_key(key), params)
        env_reset = result.observation, TimedState(result.state, jnp.int32(0))
        observation, next_state = optax.tree.where(result.done, env_reset, adapter_reset)
        return _ResolvedStep(observation, next_state, terminated, ~terminated, *final_view)

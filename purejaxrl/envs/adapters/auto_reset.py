"""Adds a time limit, automatic resets and final observations to an environment that lacks them."""

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from purejaxrl._jax.batching import apply_where
from purejaxrl.envs.adapters.simulator import StepResult, Transition
from purejaxrl.keys import make_key
from purejaxrl.type_aliases import EnvParams, EnvState, Observation, PRNGKey, Untyped

# A `fold_in` index far above those of the keys that a step splits from the same key.
_RESET_KEY_INDEX = 2**30


class TimedState(struct.PyTreeNode):
    """Another library's environment state, with a step counter."""

    env_state: EnvState
    time: Array  # int32 [], the number of steps in this episode

    def __getattr__(self, name: str) -> Untyped:
        """Forwards to `env_state`, for a user's wrapper that reads the fields of that state."""
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(object.__getattribute__(self, "env_state"), name)


class AutoResetAdapter:
    """Implements gymnax 1.x's `reset` and `step` from a subclass's `reset_task` and `step_task`.

    Under `vmap`, a reset is computed only for the environments whose episode ends.
    """

    reset_fraction = 1 / 16  # of the batch, which one loop iteration resets

    def reset_task(self, key: PRNGKey, params: EnvParams) -> tuple[Observation, EnvState]:
        """Returns the task's initial observation and state."""
        raise NotImplementedError

    def step_task(
        self, key: PRNGKey, state: EnvState, action: Array, params: EnvParams
    ) -> Transition:
        """Returns one step of the task, without a reset. Its `done` excludes the time limit."""
        raise NotImplementedError

    def observation_space(self, params: EnvParams) -> Untyped:
        """Returns an unbounded gymnax `Box`, or a `Dict` of them."""
        from gymnax.environments import spaces  # deferred, because it starts the JAX backend

        shapes, _ = jax.eval_shape(self.reset, make_key(0), params)
        boxes = jax.tree.map(
            lambda leaf: spaces.Box(-jnp.inf, jnp.inf, leaf.shape, leaf.dtype), shapes
        )
        return spaces.Dict(boxes) if isinstance(boxes, dict) else boxes

    @jax.jit(static_argnums=0)  # for the tracing cache: a physics engine takes seconds to trace
    def reset(self, key: PRNGKey, params: EnvParams) -> tuple[Observation, TimedState]:
        """Returns the initial observation and state."""
        observation, state = self.reset_task(key, params)
        return observation, TimedState(state, jnp.int32(0))

    @jax.jit(static_argnums=0)
    def step(self, key: PRNGKey, state: TimedState, action: Array, params: EnvParams) -> StepResult:
        """Takes one step, and resets if the episode ends."""
        final_observation, inner_state, reward, terminated, info = self.step_task(
            key, state.env_state, action, params
        )
        state = TimedState(inner_state, state.time + 1)
        truncated = state.time >= params.max_steps_in_episode
        observation, state = apply_where(
            terminated | truncated,
            self._reset_after_step,
            (key, params),
            default=(final_observation, state),
            chunk_fraction=self.reset_fraction,
        )
        info = info | {"final_observation": final_observation}
        return observation, state, reward, terminated, truncated, info

    def _reset_after_step(
        self, step_key: PRNGKey, params: EnvParams
    ) -> tuple[Observation, TimedState]:
        return self.reset(derive_reset_key(step_key), params)


def derive_reset_key(step_key: PRNGKey) -> PRNGKey:
    """Returns the key of the reset that follows the step with `step_key`."""
    return jax.random.fold_in(step_key, _RESET_KEY_INDEX)

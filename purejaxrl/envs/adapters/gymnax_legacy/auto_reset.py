"""Adapts gymnax 0.x code whose step does not reset to the interface of gymnax 1.x."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array

from purejaxrl.dtypes import cast_leaves, promote_shapes
from purejaxrl.envs.adapters.auto_reset import TimedState
from purejaxrl.envs.adapters.episode_info import LEGACY_DONE_KEY
from purejaxrl.envs.adapters.gymnax_legacy.transition import StepMethod, take_step
from purejaxrl.envs.adapters.simulator import Simulator, StepResult, Transition, replace_limit
from purejaxrl.type_aliases import EnvParams, EnvState, Observation, PRNGKey, PyTree, Untyped


@dataclasses.dataclass(frozen=True)
class AutoResetEnv:
    """Applies the time limit, and resets in the step that ends an episode.

    Attributes:
        method: `step_env` of a gymnax subclass, or a `step` that resets one step late or never.
        adds_step_counter: Whether to count steps in a `TimedState`, instead of in `state.time`.
        done_reads_limit: Whether the environment's `done` may include the time limit.
    """

    _env: Simulator
    method: StepMethod
    adds_step_counter: bool
    done_reads_limit: bool

    def __getattr__(self, name: str) -> Untyped:
        return getattr(object.__getattribute__(self, "_env"), name)

    def reset(self, key: PRNGKey, params: EnvParams) -> tuple[Observation, EnvState]:
        """Returns the initial observation and state."""
        observation, state = self._env.reset(key, params)
        return observation, self._add_step_counter(state, jnp.int32(0))

    @jax.jit(static_argnums=0)
    def step(self, key: PRNGKey, state: EnvState, action: Array, params: EnvParams) -> StepResult:
        """Takes one step, and resets if the episode ends. It splits `key` as gymnax does."""
        step_key, reset_key = jax.random.split(key)
        arguments = step_key, state.env_state if self.adds_step_counter else state, action
        result = take_step(self._env, self.method, *arguments, params)
        time = state.time + 1 if self.adds_step_counter else result.state.time
        terminated = result.done & ~_is_reported_truncation(result)
        if self.done_reads_limit:
            unlimited = take_step(self._env, self.method, *arguments, replace_limit(params))
            terminated &= unlimited.done | ~_is_near_limit(state.time + 1, params)
        truncated = (result.done & ~terminated) | (time >= params.max_steps_in_episode)

        reset = getattr(self._env, "reset_env" if self.method == "step_env" else "reset")
        initial_observation, initial_state = reset(reset_key, params)
        observation, state = _select_promoted(
            terminated | truncated,
            (initial_observation, self._add_step_counter(initial_state, jnp.int32(0))),
            (result.observation, self._add_step_counter(result.state, time)),
        )
        info = result.info | {"terminated": terminated, "truncated": truncated}
        info |= {"final_observation": result.observation, LEGACY_DONE_KEY: result.done}
        return observation, state, result.reward, terminated, truncated, info

    def _add_step_counter(self, state: EnvState, time: Array) -> EnvState:
        return TimedState(state, time) if self.adds_step_counter else state


def _is_near_limit(time: Array, params: EnvParams) -> Array:
    """Returns whether `done` after `time` steps may be the time limit, counted one step early."""
    return time + 1 >= params.max_steps_in_episode


def _is_reported_truncation(result: Transition) -> Array:
    """Returns whether `info`, or a Navix time step in the state, reports `done` as a truncation."""
    if jnp.size(result.info.get("truncated", jnp.zeros(0))) == 1:
        truncated, terminated = (
            jnp.asarray(result.info.get(name, False), bool).reshape(())
            for name in ("truncated", "terminated")
        )
        return truncated & ~terminated
    nodes = filter(_is_navix_time_step, jax.tree.leaves(result.state, _is_navix_time_step))
    return next((node.is_truncation() for node in nodes), jnp.bool(False))


def _is_navix_time_step(node: PyTree) -> bool:
    return hasattr(node, "is_truncation")


def _select_promoted[Tree](ended: Array, initial: Tree, stepped: Tree) -> Tree:
    """Returns `initial` if `ended`, or else `stepped`, in promoted dtypes.

    Unlike `jnp.where`, this raises an error if their shapes differ.
    """
    shapes = promote_shapes(*jax.eval_shape(lambda: (initial, stepped)))
    initial, stepped = cast_leaves(initial, shapes), cast_leaves(stepped, shapes)
    return jax.tree.map(lambda *leaves: jax.lax.select(ended, *leaves), initial, stepped)

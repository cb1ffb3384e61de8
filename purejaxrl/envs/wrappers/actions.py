"""Wrappers that change the actions that an environment receives."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from purejaxrl.envs.base import TimeStep, View, static_field
from purejaxrl.envs.spaces import ActionSpace, Discrete
from purejaxrl.envs.wrappers.base import Wrapper, WrapperState
from purejaxrl.ops import select
from purejaxrl.type_aliases import EnvState, PRNGKey, Scalar
from purejaxrl.validation import ceil_divide

# A `fold_in` index far above those of the keys that the environment splits from the same key.
_STICKY_KEY_INDEX = 2**31 - 1


class StickyState(WrapperState):
    """The state of `StickyActions`."""

    action: Array  # the action that the environment last received
    may_stick: Array  # bool [], false at the start of an episode and if `action` became illegal


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class StickyActions(Wrapper):
    """Repeats the previous action, instead of the agent's, with probability `sticky_actions`.

    See Machado et al. (2018), https://arxiv.org/abs/1709.06009.
    """

    sticky_actions: Scalar

    def reset(self, key: PRNGKey) -> tuple[StickyState, View]:
        """Returns the initial state and view. The first action of an episode is never replaced."""
        inner, view = self.env.reset(key)
        space = self.action_space
        return StickyState(inner, space.clip_action(space.zero()), jnp.zeros((), bool)), view

    def step(self, key: PRNGKey, state: StickyState, action: Array) -> tuple[StickyState, TimeStep]:
        """Takes `action` or the previous action."""
        # `key` is passed on unchanged, so a probability of 0 reproduces the unwrapped episodes.
        sticky_key = jax.random.fold_in(key, _STICKY_KEY_INDEX)
        is_sticky = (jax.random.uniform(sticky_key) < self.sticky_actions) & state.may_stick
        action = jnp.where(is_sticky, state.action, self.action_space.clip_action(action))
        inner, time_step = self.env.step(key, state.inner, action)
        may_stick = _can_repeat(self.action_space, action, time_step)
        return StickyState(inner, action, may_stick), time_step


class RepeatState(WrapperState):
    """The state of `ActionRepeat`."""

    time: Array  # int32 [], the number of agent steps in this episode


class _RepeatCarry(NamedTuple):
    is_active: Array  # bool [], whether the action is still being repeated
    inner: EnvState
    time_step: TimeStep  # of the last active step, with the sum of the rewards


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ActionRepeat(Wrapper):
    """Takes each action `action_repeat` times, or until the episode ends or it becomes illegal."""

    action_repeat: int = static_field()

    @property
    def time_limit(self) -> int | None:  # type: ignore[override]
        """The time limit in agent steps, the last of which may have fewer repeats."""
        limit = self.env.time_limit
        return None if limit is None else ceil_divide(limit, self.action_repeat)

    @property
    def max_steps(self) -> Array | int:
        """The time limit in agent steps, which may be traced."""
        return ceil_divide(self.env.max_steps, self.action_repeat)  # type: ignore[arg-type]

    def reset(self, key: PRNGKey) -> tuple[RepeatState, View]:
        """Returns the initial state and view."""
        inner, view = self.env.reset(key)
        return RepeatState(inner, jnp.int32(0)), view

    def step(self, key: PRNGKey, state: RepeatState, action: Array) -> tuple[RepeatState, TimeStep]:
        """Returns the state and time step of the last repeat, with the sum of the rewards."""

        def repeat_action(carry: _RepeatCarry, key: PRNGKey) -> tuple[_RepeatCarry, None]:
            inner, time_step = self.env.step(key, carry.inner, action)
            time_step = time_step.replace(reward=carry.time_step.reward + time_step.reward)
            selected = select(carry.is_active, (inner, time_step), (carry.inner, carry.time_step))
            is_active = carry.is_active & _can_repeat(self.action_space, action, time_step)
            return _RepeatCarry(is_active, *selected), None

        keys = jax.random.split(key, self.action_repeat + 1)
        _, time_step_shapes = jax.eval_shape(self.env.step, key, state.inner, action)
        zero_time_step = jax.tree.map(jnp.zeros_like, time_step_shapes)
        carry = _RepeatCarry(jnp.ones((), bool), state.inner, zero_time_step)
        (_, inner, time_step), _ = jax.lax.scan(repeat_action, carry, keys[1:])
        if time_step.view.legal_actions is not None:
            inner, time_step = self._enforce_time_limit(keys[0], state.time + 1, inner, time_step)
        return RepeatState(inner, jnp.where(time_step.ended, 0, state.time + 1)), time_step

    def _enforce_time_limit(
        self, key: PRNGKey, time: Array, inner: EnvState, time_step: TimeStep
    ) -> tuple[EnvState, TimeStep]:
        """Ends the episode once `time` reaches `max_steps`.

        If a mask stopped repeats early, the wrapped environment has not reached its limit by then.
        """
        is_at_limit = (time >= self.max_steps) & ~time_step.ended
        initial_state, initial_view = self.env.reset(key)
        flag_name = "terminated" if self.truncation_is_terminal else "truncated"
        last_step = time_step.replace(view=initial_view, **{flag_name: is_at_limit})
        return select(is_at_limit, (initial_state, last_step), (inner, time_step))


def _can_repeat(space: ActionSpace, action: Array, time_step: TimeStep) -> Array:
    """Returns whether the episode continues after `time_step`, with `action` still legal."""
    mask = time_step.view.legal_actions
    if mask is None or not isinstance(space, Discrete):
        return ~time_step.ended
    return ~time_step.ended & mask[action - space.start]

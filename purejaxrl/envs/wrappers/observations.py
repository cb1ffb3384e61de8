"""Wrappers that change observations: frame differences, frame stacks and pixel scaling."""

import abc
import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from purejaxrl.envs.base import TimeStep, View, static_field
from purejaxrl.envs.spaces import ObservationLeaf, ObservationSpace
from purejaxrl.envs.wrappers.base import Wrapper, WrapperState
from purejaxrl.ops import select
from purejaxrl.type_aliases import EnvState, Observation, PRNGKey


class FrameHistory(WrapperState):
    """The state of a wrapper whose observations depend on earlier frames."""

    frames: Observation  # [history_length, ...], oldest first; the last is the current frame


class _FrameHistoryWrapper(Wrapper):
    """Computes each observation from the latest frames, padded with the episode's first frame."""

    @property
    @abc.abstractmethod
    def _history_length(self) -> int:
        """The number of steps between the oldest and the newest frame of an observation."""

    @abc.abstractmethod
    def _transform_leaf(self, leaf: ObservationLeaf) -> ObservationLeaf:
        """Returns the wrapper's output specification for a `leaf` of the wrapped environment."""

    @abc.abstractmethod
    def _combine_frames(self, leaf: ObservationLeaf, frames: Array) -> Array:
        """Returns an array that matches `leaf`, from `[history_length + 1, ...]` frames."""

    @property
    def observation_space(self) -> ObservationSpace:  # type: ignore[override]
        return self.env.observation_space.transform_leaves(self._transform_leaf)

    def reset(self, key: PRNGKey) -> tuple[FrameHistory, View]:
        inner, view = self.env.reset(key)
        frames = self._repeat_frame(view)
        return _build_history(inner, frames), self._build_view(view, frames)

    def step(
        self, key: PRNGKey, state: FrameHistory, action: Array
    ) -> tuple[FrameHistory, TimeStep]:
        inner, time_step = self.env.step(key, state.inner, action)
        final_frames = jax.tree.map(
            lambda history, frame: jnp.concatenate([history, frame[None]]),
            state.frames,
            time_step.final_view.observation,
        )
        frames = select(time_step.ended, self._repeat_frame(time_step.view), final_frames)
        return _build_history(inner, frames), time_step.replace(
            view=self._build_view(time_step.view, frames),
            final_view=self._build_view(time_step.final_view, final_frames),
        )

    def _repeat_frame(self, view: View) -> Observation:
        sizes = (self._history_length + 1,)
        return jax.tree.map(lambda frame: jax.lax.broadcast(frame, sizes), view.observation)

    def _build_view(self, view: View, frames: Observation) -> View:
        return view.replace(observation=self.observation_space.map(self._combine_frames, frames))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class FrameDifference(_FrameHistoryWrapper):
    """Subtracts the previous frame from each frame. Discrete leaves are unchanged."""

    frame_difference: bool = static_field()

    @property
    def _history_length(self) -> int:
        return 1

    def _transform_leaf(self, leaf: ObservationLeaf) -> ObservationLeaf:
        if leaf.categories:
            return leaf
        return dataclasses.replace(leaf, dtype=_get_difference_dtype(leaf.dtype))

    def _combine_frames(self, leaf: ObservationLeaf, frames: Array) -> Array:
        previous, current = frames.astype(leaf.dtype)
        return current if leaf.categories else current - previous


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class FrameStack(_FrameHistoryWrapper):
    """Concatenates evenly spaced frames, oldest first, along their channel or last axis."""

    frame_stack: int = static_field()
    frame_spacing: int = static_field()

    @property
    def _history_length(self) -> int:
        return (self.frame_stack - 1) * self.frame_spacing

    def _transform_leaf(self, leaf: ObservationLeaf) -> ObservationLeaf:
        # An [H, W] image and a scalar have no channel axis, so one is added.
        leading_shape = leaf.shape if len(leaf.shape) == 2 else leaf.shape[:-1]
        channel_count = math.prod(leaf.shape[len(leading_shape) :])
        return dataclasses.replace(leaf, shape=(*leading_shape, channel_count * self.frame_stack))

    def _combine_frames(self, leaf: ObservationLeaf, frames: Array) -> Array:
        frames = frames[:: self.frame_spacing].reshape(self.frame_stack, *leaf.shape[:-1], -1)
        return jnp.concatenate(list(frames), axis=-1)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PixelScale(Wrapper):
    """Divides images by `pixel_scale` in `encode`, so that they are stored in their dtype."""

    pixel_scale: float = static_field()

    @property
    def observation_space(self) -> ObservationSpace:  # type: ignore[override]
        """The wrapped environment's space, with `scale` set on each image."""
        return self.env.observation_space.transform_leaves(self._transform_leaf)

    def _transform_leaf(self, leaf: ObservationLeaf) -> ObservationLeaf:
        return dataclasses.replace(leaf, scale=self.pixel_scale) if leaf.is_image else leaf


def strip_wrapper_state(state: EnvState, observation: Observation) -> tuple[EnvState, Observation]:
    """Returns the unwrapped environment's `[T, ...]` states and observations."""
    while isinstance(state, WrapperState):
        if isinstance(state, FrameHistory):
            observation = jax.tree.map(lambda frames: frames[:, -1], state.frames)
        state = state.inner
    return state, observation


def _build_history(inner: EnvState, frames: Observation) -> FrameHistory:
    return FrameHistory(inner, jax.tree.map(lambda array: array[1:], frames))


def _get_difference_dtype(dtype: np.dtype) -> np.dtype:
    """Returns the smallest dtype for a difference of `dtype` values, up to JAX's default width."""
    if dtype == np.bool_:
        return np.dtype(np.int8)
    if jnp.issubdtype(dtype, jnp.integer):
        return jax.dtypes.canonicalize_dtype(f"int{min(16 * dtype.itemsize, 64)}")
    return dtype

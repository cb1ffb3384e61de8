"""Consecutive steps of a batch of environments."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from purejaxrl._jax.tracing import is_traced
from purejaxrl.envs.base import Env, View
from purejaxrl.envs.spaces import Discrete
from purejaxrl.errors import ConfigError
from purejaxrl.type_aliases import PyTree, RecurrentState


class Trajectory(struct.PyTreeNode):
    """`T` consecutive steps of `B` environments. An episode may end at any step.

    Attributes:
        view: `[T, B, ...]`, the input of the policy at each step.
        action: int32 `[T, B]` indices from 0 for a `Discrete` space, or float32 `[T, B, size]`
            samples for a `Box`, before scaling and clipping.
        reward: float32 `[T, B]`, not normalized.
        terminated: bool `[T, B]`, whether the step reached a terminal state.
        truncated: bool `[T, B]`, whether the time limit ended the episode.
        final_view: `[T, B, ...]`, the view after each step and before any reset.
        extras: `[T, B, ...]` values that the agent recorded while acting, or None.
    """

    view: View
    action: Array
    reward: Array
    terminated: Array
    truncated: Array
    final_view: View
    extras: PyTree = None

    @property
    def ended(self) -> Array:
        """Whether each step terminated or truncated an episode, as bool `[T, B]`."""
        return self.terminated | self.truncated


def validate_batch(
    batch: object,
    env: Env,
    memory: RecurrentState = None,
    extras: tuple[DTypeLike, tuple[int, ...]] | None = None,
) -> Trajectory:
    """Returns a user's `batch` as JAX arrays in the dtypes that `Trajectory` documents.

    Args:
        batch: The value to validate.
        env: The environment whose spaces `batch` must match.
        memory: A recurrent agent's `[B, ...]` hidden state, which each view must match.
        extras: The dtype and shape of one step's `extras`, for an agent that reads them.

    Raises:
        ConfigError: If a field has the wrong shape or values. The message names the field.
    """
    if not isinstance(batch, Trajectory):
        raise ConfigError(f"batch must be a prl.Trajectory, got a {type(batch).__name__}")
    batch_shape, space = jnp.shape(batch.reward), env.action_space
    if len(batch_shape) != 2:
        raise ConfigError(f"batch.reward must have shape [T, B], got {batch_shape}")

    def validate_array(
        name: str, values: ArrayLike, dtype: DTypeLike, shape: tuple[int, ...] = ()
    ) -> Array:
        array = jnp.asarray(values, dtype)
        if array.shape != batch_shape + shape:
            raise ConfigError(f"batch.{name} has shape {array.shape}, not {batch_shape + shape}")
        return array

    def validate_view(name: str, view: View) -> View:
        observation = env.observation_space.map(
            lambda leaf, values: validate_array(
                f"{name}.observation", values, leaf.dtype, leaf.shape
            ),
            view.observation,
        )
        mask = view.legal_actions
        if mask is not None:
            mask = validate_array(f"{name}.legal_actions", mask, bool, (space.size,))
        expected = jax.tree.map(lambda array: batch_shape + array.shape[1:], memory)
        if memory is not None and jax.tree.map(jnp.shape, view.memory) != expected:
            raise ConfigError(
                f"batch.{name}.memory must be this agent's hidden state, with shapes {expected}"
            )
        return View(observation, mask, None if memory is None else view.memory)

    if extras is not None and batch.extras is not None:
        actual = getattr(batch.extras, "dtype", None), getattr(batch.extras, "shape", ())[2:]
        if actual != extras:
            raise ConfigError("batch.extras are not this agent's; pass batch.replace(extras=None)")
    is_discrete = isinstance(space, Discrete)
    is_concrete = not is_traced(batch.action)
    if is_discrete and is_concrete and not np.isin(batch.action, range(space.size)).all():
        raise ConfigError(f"batch.action must lie in Discrete({space.size}), as an index from 0")
    action_dtype, action_shape = (jnp.int32, ()) if is_discrete else (jnp.float32, (space.size,))
    return batch.replace(
        view=validate_view("view", batch.view),
        action=validate_array("action", batch.action, action_dtype, action_shape),
        reward=validate_array("reward", batch.reward, jnp.float32),
        terminated=validate_array("terminated", batch.terminated, bool),
        truncated=validate_array("truncated", batch.truncated, bool),
        final_view=validate_view("final_view", batch.final_view),
    )


def flatten_time[Tree](tree: Tree) -> Tree:
    """Returns `tree` with each `[T, B, ...]` array reshaped to `[T * B, ...]`."""
    return jax.tree.map(lambda array: array.reshape(-1, *array.shape[2:]), tree)

"""Action spaces and observation spaces."""

import dataclasses
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jax.typing import ArrayLike

from purejaxrl.errors import ConfigError
from purejaxrl.type_aliases import Observation, PRNGKey, PyTree, Untyped

# gymnax represents a missing bound by the largest float as well as by infinity.
_UNBOUNDED_THRESHOLD = 1e30


class Discrete(struct.PyTreeNode):
    """A space of consecutive int32 actions. Policies and masks index them from 0.

    Attributes:
        size: The number of actions.
        start: The smallest action, in the environment's units.
    """

    size: int = struct.field(pytree_node=False)
    start: int = struct.field(pytree_node=False, default=0)

    def __str__(self) -> str:
        return format_discrete(self.size, self.start)

    def zero(self) -> Array:
        """Returns the action with index 0, as an int32 `[]` template for tracing."""
        return jnp.full((), self.start, jnp.int32)

    def scale(self, action: Array) -> Array:
        """Converts a policy's action to the environment's units.

        Args:
            action: An index from 0.

        Returns:
            `action + start`.
        """
        return action + self.start if self.start else action

    def clip_action(self, action: Array) -> Array:
        """Casts an action to the environment's dtype. Unlike `Box`, this keeps its value.

        Args:
            action: An action in the environment's units.

        Returns:
            `action` as int32.
        """
        return jnp.asarray(action, jnp.int32)


class Box(struct.PyTreeNode):
    """A space of real actions. A policy's action is a flat vector with its bounds at -1 and 1.

    Attributes:
        low: `[size]`, the lower bounds.
        high: `[size]`, the upper bounds.
        shape: The shape of an action in the environment's units.
    """

    low: Array
    high: Array
    shape: tuple[int, ...] = struct.field(pytree_node=False)

    def __str__(self) -> str:
        return f"Box{self.shape}"

    @property
    def size(self) -> int:
        """The number of components of one action."""
        return math.prod(self.shape)

    def zero(self) -> Array:
        """Returns float zeros of `shape`, as a template for tracing."""
        return jnp.zeros(self.shape, float)

    @property
    def bounded(self) -> Array:
        """Whether each component has both a lower and an upper bound, as bool `[size]`."""
        with jax.ensure_compile_time_eval():  # so that constant bounds can be checked under `jit`
            return (self.low > -_UNBOUNDED_THRESHOLD) & (self.high < _UNBOUNDED_THRESHOLD)

    def get_center_and_radius(self) -> tuple[Array, Array]:
        """Returns the midpoint and the half-width of each component, both `[size]`.

        A component that lacks a bound has radius 1, and is centred on its valid value nearest 0.
        """
        is_bounded = self.bounded
        low, high = jnp.where(is_bounded, self.low, -1.0), jnp.where(is_bounded, self.high, 1.0)
        center = jnp.where(is_bounded, (high + low) / 2, jnp.clip(0.0, self.low, self.high))
        return center, (high - low) / 2

    def scale(self, action: Array) -> Array:
        """Converts a policy's action to the environment's units, without clipping.

        Args:
            action: `[size]`, with the bounds at -1 and 1.

        Returns:
            `center + radius * action`, reshaped to `shape`.
        """
        center, radius = self.get_center_and_radius()
        return (center + radius * action).reshape(self.shape)

    def clip_action(self, action: Array) -> Array:
        """Clips an action to the bounds.

        Args:
            action: `size` values in the environment's units.

        Returns:
            An array of `shape` in JAX's default float dtype, which is that of a gymnax state
            under `jax_enable_x64` too.
        """
        return jnp.clip(jnp.ravel(action), self.low, self.high).reshape(self.shape).astype(float)


ActionSpace = Discrete | Box


def format_discrete(size: int, start: int) -> str:
    """Returns the text of a Discrete space, which includes `start` unless it is 0."""
    return f"Discrete({size}, start={start})" if start else f"Discrete({size})"


def sample_random_action(
    space: ActionSpace, key: PRNGKey, legal_actions: Array | None = None
) -> Array:
    """Returns a uniformly sampled legal action in the policy's units, before `space.scale`."""
    noise = jax.random.uniform(key, (space.size,), jnp.float32)
    if isinstance(space, Discrete):
        return jnp.int32(jnp.argmax(noise if legal_actions is None else noise + legal_actions))
    return 2 * noise - 1


@dataclasses.dataclass(frozen=True)
class ObservationLeaf:
    """The specification of one array of an observation.

    Attributes:
        shape: Its shape, without a batch axis.
        dtype: The dtype that it is stored in.
        categories: The size of its space if that is Discrete, and otherwise None.
        scale: The divisor that `encode` applies.
        start: The smallest value of a Discrete space.
    """

    shape: tuple[int, ...]
    dtype: np.dtype
    categories: int | None = None
    scale: float = 1.0
    start: int = 0

    @property
    def is_image(self) -> bool:
        """Whether the array is `[H, W]` or `[H, W, C]`, and not Discrete."""
        return self.categories is None and len(self.shape) in (2, 3)

    def to_index(self, values: Array) -> Array:
        """Returns Discrete or boolean `values` as int32 indices from 0."""
        indices = jnp.asarray(values, jnp.int32)
        return indices - self.start if self.start else indices

    def encode(self, batch: Array) -> Array:
        """Converts stored values to a network's input.

        Args:
            batch: `[B, *shape]`.

        Returns:
            float32 `batch / scale`, or the one-hot encoding of a Discrete leaf.
        """
        if self.categories is None:
            values = batch.astype(jnp.float32)
            return values if self.scale == 1 else values / self.scale
        one_hot = jax.nn.one_hot(self.to_index(batch), self.categories, dtype=jnp.float32)
        # The encodings of stacked indices are concatenated, or a torso would treat them as images.
        return jax.lax.collapse(one_hot, one_hot.ndim - 2) if len(self.shape) in (1, 3) else one_hot


@dataclasses.dataclass(frozen=True)
class ObservationSpace:
    """The pytree structure, shapes and storage dtypes of an observation.

    Attributes:
        structure: The observation's `PyTreeDef`.
        leaves: The specification of each array, in the order of `jax.tree.leaves`.
    """

    structure: Untyped
    leaves: tuple[ObservationLeaf, ...]

    def __str__(self) -> str:
        descriptions = [
            format_discrete(leaf.categories, leaf.start) if leaf.categories else leaf.shape
            for leaf in self.leaves
        ]
        return str(self.structure.unflatten(descriptions))

    def map(self, function: Callable[..., PyTree], *observations: Observation) -> PyTree:
        """Maps a function over the leaves of the space.

        Args:
            function: Takes an `ObservationLeaf` and the matching array of each observation.
            *observations: Pytrees with the structure of the space.

        Returns:
            The results of `function`, in the structure of the space.
        """
        return jax.tree.map(function, self.structure.unflatten(self.leaves), *observations)

    def transform_leaves(
        self, transform: Callable[[ObservationLeaf], ObservationLeaf]
    ) -> "ObservationSpace":
        """Returns a space of the same structure, with `transform` applied to each leaf."""
        return ObservationSpace(self.structure, tuple(map(transform, self.leaves)))

    def zeros(self, batch_size: int) -> Observation:
        """Creates a batch of zero observations, for example to initialize a network.

        Args:
            batch_size: The size of the leading axis.

        Returns:
            A pytree of `[batch_size, *leaf.shape]` zeros in the storage dtypes.
        """
        return self.map(lambda leaf: jnp.zeros((batch_size, *leaf.shape), leaf.dtype))

    def cast(self, observation: Observation) -> Observation:
        """Returns `observation` with each array in its storage dtype."""
        return self.map(lambda leaf, array: jnp.asarray(array, leaf.dtype), observation)

    def encode(self, batch: Observation) -> Observation:
        """Converts a batch of observations to a network's input.

        Args:
            batch: A pytree of `[B, *leaf.shape]` arrays.

        Returns:
            The same pytree in float32, with images scaled and Discrete leaves one-hot encoded.
        """
        return self.map(ObservationLeaf.encode, batch)

    def is_encoding_boolean_cast(self, batch: Observation) -> bool:
        """Checks whether `encode` would do nothing but cast booleans to float32.

        Args:
            batch: A pytree of `[B, *leaf.shape]` arrays.

        Returns:
            Whether every array is boolean, and is neither scaled nor one-hot encoded.
        """
        is_cast = self.map(
            lambda leaf, array: array.dtype == bool and leaf.categories is None and leaf.scale == 1,
            batch,
        )
        return jax.tree.all(is_cast)

    def to_batch_of_one(self, observation: Observation) -> Observation:
        """Validates one observation and adds a batch axis.

        Args:
            observation: A pytree of `[*leaf.shape]` arrays.

        Returns:
            A pytree of `[1, *leaf.shape]` arrays.

        Raises:
            ConfigError: If the structure or a shape does not match the space.
        """
        try:
            return self.map(_add_batch_axis, observation)
        except (TypeError, ValueError) as error:
            shapes = jax.tree.map(jnp.shape, observation)
            raise ConfigError(
                f"observation must be one observation shaped {self}, got {shapes}; "
                "use jax.vmap for a batch"
            ) from error


def _add_batch_axis(leaf: ObservationLeaf, values: ArrayLike) -> Array:
    array = jnp.asarray(values)
    if array.shape != leaf.shape:
        raise ValueError(f"expected shape {leaf.shape}, got {array.shape}")
    return jnp.stack([array])

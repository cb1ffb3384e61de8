"""The flat float32 vector in which kernels read parameters and write gradients."""

import dataclasses
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util
from jax import Array

from purejaxrl.kernels.networks import Perceptron
from purejaxrl.kernels.translation import UnsupportedError
from purejaxrl.type_aliases import Params

type ParameterPath = tuple[str, ...]

ALIGNMENT = 16  # elements; an aligned array is loaded in vectors


@dataclasses.dataclass(frozen=True)
class LayerLayout:
    """The offsets and strides of a dense layer and its normalisation in the vector, in elements."""

    input_count: int
    output_count: int
    kernel_offset: int
    input_stride: int
    output_stride: int
    bias_offset: int
    has_layer_norm: bool = False
    norm_scale_offset: int = 0
    norm_bias_offset: int = 0


@dataclasses.dataclass(frozen=True)
class ArrayLayout:
    """The location of an array in the vector. A transposed one is a `[row_count, _]` matrix."""

    offset: int
    size: int
    row_count: int
    is_transposed: bool


class ParameterLayout:
    """Assigns offsets to each MLP's layers in order, and then to the remaining parameters.

    A head's kernel is stored transposed, so that the heads of one MLP form a single matrix.

    Attributes:
        perceptrons: The network's MLPs.
        layers: For each MLP, its hidden layers and then its heads as one layer.
        offsets: The offset of each array, in increasing order.
        extra_paths: The arrays outside the MLPs, such as a Gaussian's `log_std`. They are adjacent.
        extra_offset: The offset of the first of those arrays.
        extra_count: Their total number of elements.
        size: The length of the vector.

    Raises:
        UnsupportedError: If `params` is not nested dicts of non-empty float32 arrays.
    """

    def __init__(self, params: Params, perceptrons: Sequence[Perceptron]) -> None:
        self.perceptrons = perceptrons
        self._shapes = _get_shapes(params)
        self._transposed_paths = {
            (name, "kernel") for perceptron in perceptrons for name, _ in perceptron.heads
        }
        self.offsets: dict[ParameterPath, int] = {}
        self.size = 0
        self.layers = [self._allocate_layers(perceptron) for perceptron in perceptrons]
        self.extra_paths = sorted(self._shapes.keys() - self.offsets.keys())
        self.extra_offset = self._allocate_arrays(self.extra_paths)
        self.extra_count = sum(math.prod(self._shapes[path]) for path in self.extra_paths)

    @property
    def mask(self) -> np.ndarray:
        """`bool[size]`: false for the padding between arrays."""
        mask = np.zeros(self.size, bool)
        for path, offset in self.offsets.items():
            mask[offset : offset + math.prod(self._shapes[path])] = True
        return mask

    @property
    def arrays(self) -> tuple[ArrayLayout, ...]:
        """The location of each array, in the order of `offsets`."""
        return tuple(
            ArrayLayout(
                offset=offset,
                size=math.prod(self._shapes[path]),
                row_count=math.prod(self._shapes[path][:-1]),
                is_transposed=path in self._transposed_paths,
            )
            for path, offset in self.offsets.items()
        )

    def pack(self, tree: Params) -> Array:
        """Returns `tree`, which has the structure of the parameters, as one `[size]` vector."""
        arrays = traverse_util.flatten_dict(tree)
        ends = [*self.offsets.values(), self.size][1:]
        segments = []
        for (path, offset), end in zip(self.offsets.items(), ends, strict=True):
            array = arrays[path].T if path in self._transposed_paths else arrays[path]
            segments.append(jnp.pad(array.ravel(), (0, end - offset - array.size)))
        return jnp.concatenate(segments)

    def unpack(self, vector: Array) -> Params:
        """Returns the parameter pytree that `pack` maps to `vector`."""
        arrays = {}
        for path, offset in self.offsets.items():
            shape = self._shapes[path]
            values = vector[offset : offset + math.prod(shape)]
            is_transposed = path in self._transposed_paths
            arrays[path] = values.reshape(shape[::-1]).T if is_transposed else values.reshape(shape)
        return traverse_util.unflatten_dict(arrays)

    def _allocate_layers(self, perceptron: Perceptron) -> tuple[LayerLayout, ...]:
        layers = []
        for index, size in enumerate(perceptron.hidden_sizes):
            layer_path = (perceptron.torso, f"Dense_{index}")
            kernel_offset = self._allocate_arrays([(*layer_path, "kernel")])
            bias_offset = self._allocate_arrays([(*layer_path, "bias")])
            input_count = self._shapes[*layer_path, "kernel"][0]
            layer = LayerLayout(input_count, size, kernel_offset, size, 1, bias_offset)
            if perceptron.layer_norm:
                norm_path = (perceptron.torso, f"LayerNorm_{index}")
                layer = dataclasses.replace(
                    layer,
                    has_layer_norm=True,
                    norm_scale_offset=self._allocate_arrays([(*norm_path, "scale")]),
                    norm_bias_offset=self._allocate_arrays([(*norm_path, "bias")]),
                )
            layers.append(layer)
        kernel_paths = [(name, "kernel") for name, _ in perceptron.heads]
        kernel_offset = self._allocate_arrays(kernel_paths)
        bias_offset = self._allocate_arrays([(name, "bias") for name, _ in perceptron.heads])
        input_count, output_count = self._shapes[kernel_paths[0]][0], perceptron.output_count
        head = LayerLayout(input_count, output_count, kernel_offset, 1, input_count, bias_offset)
        return *layers, head

    def _allocate_arrays(self, paths: Sequence[ParameterPath]) -> int:
        """Appends adjacent arrays, and returns the offset of the first."""
        start = self.size
        for path in paths:
            self.offsets[path] = self.size
            self.size += math.prod(self._shapes[path])
        self.size += -self.size % ALIGNMENT
        return start


def _get_shapes(params: Params) -> dict[ParameterPath, tuple[int, ...]]:
    """Returns the shape of each array, after checking that `unpack` can restore `params`."""

    def is_leaf(node: object) -> bool:
        is_nested_dict = type(node) is dict and {type(key) for key in node} == {str}
        return not is_nested_dict

    for key_path, leaf in jax.tree.leaves_with_path(params, is_leaf):
        name = f"params{jax.tree_util.keystr(key_path)}"
        if not isinstance(leaf, Array | np.ndarray):
            raise UnsupportedError(
                f"{name} is a {type(leaf).__name__}, and must be an array or a non-empty dict with "
                "string keys"
            )
        if leaf.dtype != jnp.float32 or not leaf.size:
            raise UnsupportedError(
                f"{name} has dtype {leaf.dtype} and shape {leaf.shape}, and must be a non-empty "
                "float32 array"
            )
    return {path: array.shape for path, array in traverse_util.flatten_dict(params).items()}

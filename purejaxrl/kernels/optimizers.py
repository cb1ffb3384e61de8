"""Translates an optimiser step into a function of one element of the flat parameter vector."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import traverse_util
from jax import Array

from purejaxrl.kernels.packing import FLOAT_SCALAR, get_row_types, pack_fields, unpack_fields
from purejaxrl.kernels.parameters import ParameterLayout, ParameterPath
from purejaxrl.kernels.translation import (
    Expression,
    Translator,
    UnsupportedError,
    create_inputs,
    flatten_elements,
    generate_source,
)
from purejaxrl.kernels.translation.elementwise import compare_with_constant, select
from purejaxrl.kernels.translation.expressions import Elements
from purejaxrl.type_aliases import Params, PyTree

# Maps a carry, a gradient, its norm and a minibatch's metrics to the next carry and some scalars
# to record. The carry's first leaves are the parameters.
type OptimizerStep[Carry, Record] = Callable[
    [Carry, Params, Array, dict[str, Array]], tuple[Carry, Record]
]


class PackedCarry(NamedTuple):
    """An optimiser's carry, as the buffers that a kernel takes."""

    vectors: Array  # float32 [vector_count, layout.size]
    scalars: Array  # int32 [fields]


class _LeafLocation(NamedTuple):
    """The vector that holds a leaf of the carry, and the path of that leaf's parameter."""

    vector_index: int
    path: ParameterPath


class CarryLayout:
    """Divides an optimiser's carry into parameter-sized vectors and scalars.

    A vector has one array for each parameter array, as Adam's first moment does. Vector 0 holds the
    parameters themselves.

    Attributes:
        vector_count: The number of vectors.
        scalar_types: The shapes and dtypes of the carry's other leaves, such as a step count.
    """

    def __init__(self, carry: PyTree, layout: ParameterLayout, params: Params) -> None:
        self._layout = layout
        leaves, self._structure = jax.tree.flatten_with_path(carry)
        shapes = {path: array.shape for path, array in traverse_util.flatten_dict(params).items()}
        counts = dict.fromkeys(shapes, 0)
        self._locations: list[_LeafLocation | None] = []  # None for a scalar
        for key_path, leaf in leaves:
            keys = tuple(getattr(key, "key", None) for key in key_path)
            # One path may end with another, as ("auxiliary", "log_std") does with ("log_std",).
            suffixes = (path for path in shapes if keys[-len(path) :] == path)
            path = max(suffixes, key=len, default=None)
            if path and (leaf.shape, leaf.dtype) == (shapes[path], jnp.float32):
                self._locations.append(_LeafLocation(counts[path], path))
                counts[path] += 1
            elif leaf.shape == ():
                self._locations.append(None)
            else:
                raise UnsupportedError(
                    f"the optimizer state has a {leaf.dtype} array of shape {leaf.shape}, which is "
                    "neither a scalar nor a float32 array in a parameter's shape"
                )
        if len(set(counts.values())) > 1:
            raise UnsupportedError("the optimizer has more state for some parameters than others")
        self.vector_count = max(counts.values())
        self.scalar_types = get_row_types(self.split(carry)[1], 0)

    def split(self, carry: PyTree) -> tuple[list[dict[ParameterPath, PyTree]], list[PyTree]]:
        """Returns each vector's leaves by their parameters' paths, and the scalar leaves."""
        vectors: list[dict[ParameterPath, PyTree]] = [{} for _ in range(self.vector_count)]
        scalars = []
        for location, leaf in zip(self._locations, jax.tree.leaves(carry), strict=True):
            if location is None:
                scalars.append(leaf)
            else:
                vectors[location.vector_index][location.path] = leaf
        return vectors, scalars

    def join[Leaf](
        self, vectors: Sequence[dict[ParameterPath, Leaf]], scalars: Sequence[Leaf]
    ) -> PyTree:
        """Returns the carry that `split` divides into `vectors` and `scalars`."""
        remaining_scalars = iter(scalars)
        leaves = (
            next(remaining_scalars)
            if location is None
            else vectors[location.vector_index][location.path]
            for location in self._locations
        )
        return jax.tree.unflatten(self._structure, leaves)

    def pack(self, carry: PyTree) -> PackedCarry:
        """Returns `carry` as two buffers."""
        vectors, scalars = self.split(carry)
        rows = [self._layout.pack(traverse_util.unflatten_dict(arrays)) for arrays in vectors]
        return PackedCarry(jnp.stack(rows), pack_fields(scalars))

    def unpack(self, packed: PackedCarry) -> PyTree:
        """Returns the carry that `pack` maps to `packed`."""
        vectors = [traverse_util.flatten_dict(self._layout.unpack(row)) for row in packed.vectors]
        return self.join(vectors, unpack_fields(packed.scalars, self.scalar_types))


@dataclasses.dataclass(frozen=True)
class TranslatedOptimizer:
    """An optimiser step, as inputs of the optimiser and update kernels.

    Attributes:
        carry_layout: The layout of the carry in a kernel's buffers.
        element_source: A function of the groups `captured`, `scalars`, `statistics` (the gradient's
            norm and the metrics) and `element` (an index, its gradient and its value in each
            vector). It returns the next value in each vector.
        scalar_source: A function of `captured`, `scalars` and `statistics`. It returns the next
            scalars, and the record.
        record_types: The shapes and dtypes of the record.
        captured: The int32 fields of the traced values that the step closes over.
    """

    carry_layout: CarryLayout
    element_source: str
    scalar_source: str
    record_types: PyTree
    captured: Array


def translate_optimizer[Carry, Record](
    step: OptimizerStep[Carry, Record],
    carry: Carry,
    layout: ParameterLayout,
    params: Params,
    metric_names: Sequence[str],
) -> TranslatedOptimizer:
    """Translates `step` for a carry with the shapes and dtypes of `carry`.

    Raises:
        UnsupportedError: If `step` is not elementwise, as with a norm for each layer.
    """
    carry_layout = CarryLayout(carry, layout, params)
    index, gradient, *vector_values = create_inputs(
        "element",
        [jax.ShapeDtypeStruct((), jnp.int32), *[FLOAT_SCALAR] * (1 + carry_layout.vector_count)],
    )
    norm, *metrics = create_inputs("statistics", [FLOAT_SCALAR] * (1 + len(metric_names)))
    carry_inputs = carry_layout.join(
        [dict.fromkeys(layout.offsets, value) for value in vector_values],
        create_inputs("scalars", carry_layout.scalar_types),
    )
    translator = Translator()
    (next_carry, record), (_, record_types) = translator.translate(
        step,
        (carry, params, FLOAT_SCALAR, dict.fromkeys(metric_names, FLOAT_SCALAR)),
        (
            carry_inputs,
            jax.tree.map(lambda _: gradient, params),
            norm,
            dict(zip(metric_names, metrics, strict=True)),
        ),
        is_elementwise=True,
    )
    vectors, scalars = carry_layout.split(next_carry)

    def merge_arrays(vector: dict[ParameterPath, Elements]) -> Expression:
        """Returns one expression for all arrays. Those with the same rule need no select."""
        paths = iter(layout.offsets)
        merged = previous = vector[next(paths)].item()
        for path in paths:
            if (current := vector[path].item()) is not previous:
                is_past_offset = compare_with_constant("ge", index.item(), layout.offsets[path])
                merged, previous = select(is_past_offset, current, merged), current
        return merged

    groups = ["captured", "scalars", "statistics"]
    return TranslatedOptimizer(
        carry_layout=carry_layout,
        element_source=generate_source(
            "update_element", [*groups, "element"], [[merge_arrays(vector) for vector in vectors]]
        ),
        scalar_source=generate_source(
            "update_scalars", groups, [flatten_elements(scalars), flatten_elements(record)]
        ),
        record_types=record_types,
        captured=pack_fields(translator.captured_arrays),
    )

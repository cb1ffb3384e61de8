"""Traces a loss as a function of its MLPs' outputs, and checks that a kernel can evaluate it."""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util
from jax import Array

from purejaxrl._jax.compilation import iterate_equations
from purejaxrl._jax.jaxpr_evaluation import Equation, get_result_types
from purejaxrl._jax.liveness import find_live_inputs
from purejaxrl.kernels.networks import TORSO_FEATURES_MESSAGE, Application, call_with_head_outputs
from purejaxrl.kernels.packing import FLOAT_SCALAR, get_row_types
from purejaxrl.kernels.parameters import ParameterLayout
from purejaxrl.kernels.translation import (
    Translator,
    UnsupportedError,
    create_inputs,
    create_unsupported,
    find_inputs,
)
from purejaxrl.kernels.translation.expressions import Elements
from purejaxrl.kernels.translation.translator import MAX_ARRAY_SIZE, trace_function
from purejaxrl.type_aliases import Params, PyTree

# Maps the differentiated parameters, the optimiser's carry and `[B]` examples to `[B]` losses, and
# to metrics that are `[B]` or scalar. It may use the carry only to apply the network with one of
# `get_param_sets(carry)`. Such a forward pass is "frozen": it has no gradient.
type ExampleLoss[Carry, Examples] = Callable[
    [Params, Carry, Examples], tuple[Array, dict[str, Array]]
]

MAX_FROZEN_PASS_COUNT = 4  # the outputs of each stay in registers
_PROBE_ROW_COUNT = 1009  # too large to be the size of any other axis that translates
_CARRY_MESSAGE = (
    "the parameters, optimizer state or step count of the training state are read, other than to "
    "apply the network"
)


def get_param_sets(carry: tuple[PyTree, ...]) -> list[Params]:
    """Returns the leading items of `carry` that have the structure of the parameters, item 0."""
    structure: object = jax.tree.structure(carry[0])
    return list(itertools.takewhile(lambda item: structure == jax.tree.structure(item), carry))


class _SymbolicRow(NamedTuple):
    """The expressions of one row of a minibatch."""

    example_arrays: list[Elements]
    outputs: list[Elements]  # of each MLP, and then of each frozen pass


class LossTracer[Carry: tuple[PyTree, ...], Examples]:
    """Traces a loss as a function of the MLPs' outputs and the parameters outside them.

    Attributes:
        translator: Holds the traced values that the loss closes over.
        features: The `[1 + frozen passes, N, inputs]` inputs of the MLPs and of each frozen pass.
        frozen_vector_indices: For each frozen pass, its index into `get_param_sets(carry)`.
        outputs: The inputs that stand for the outputs of each MLP, and then of each frozen pass.

    Raises:
        UnsupportedError: If the loss applies the network in a way that a kernel cannot.
    """

    def __init__(
        self,
        compute_losses: ExampleLoss[Carry, Examples],
        layout: ParameterLayout,
        carry: Carry,
        examples: Examples,
        part_count: int,
    ) -> None:
        self.translator = Translator()
        self._compute_losses, self._layout = compute_losses, layout
        self._carry_types = get_row_types(carry, 0)
        self._row_types, self._structure = jax.tree.flatten(get_row_types(examples))
        flat_param_types = traverse_util.flatten_dict(self._carry_types[0])
        self._extra_types = [flat_param_types[path] for path in layout.extra_paths]
        self._applications: list[Application] = []
        self.features = self._compute_network_inputs(carry, examples, part_count)
        self.frozen_vector_indices = [
            params_index - 1 for _, params_index in self._applications if params_index
        ]
        output_types = [
            jax.ShapeDtypeStruct((perceptron.output_count,), jnp.float32)
            for perceptron in layout.perceptrons
        ]
        frozen_types = output_types[:1] * len(self.frozen_vector_indices)
        self._output_types = output_types + frozen_types
        self.outputs = [
            *(create_inputs(f"outputs{index}", x) for index, x in enumerate(output_types)),
            *create_inputs("frozen", frozen_types),
        ]

    def check_index_independence(self) -> None:
        """Raises `UnsupportedError` if the loss depends on a row's index or on the batch size."""
        small, large = (
            trace_function(self._compute_from_outputs, self._get_arg_types(row_count))[0]
            for row_count in (2, _PROBE_ROW_COUNT)
        )
        iota_sizes = {
            equation.params["shape"][equation.params["dimension"]]
            for equation in iterate_equations(large)
            if equation.primitive.name == "iota"
        }
        uses_indices = _PROBE_ROW_COUNT in iota_sizes.union(*map(np.shape, large.consts))
        pairs = itertools.zip_longest(iterate_equations(small), iterate_equations(large))
        if uses_indices or not all(itertools.starmap(_is_same_operation, pairs)):
            raise UnsupportedError(
                "an example's result depends on its index, or on the size of its minibatch"
            )

    def find_example_arrays(self) -> list[bool]:
        """Returns which arrays of an example the loss reads, after checking that it is per-example.

        A kernel evaluates one row at a time. That is correct only if a row's results, at either
        index of a batch of two, are the same expressions as in a batch of one.
        """
        is_small = [row_type.size * 2 <= MAX_ARRAY_SIZE for row_type in self._row_types]
        row = _SymbolicRow(self._create_example("example", is_small), self.outputs)
        other_row = _SymbolicRow(
            self._create_example("other", is_small), create_inputs("others", self._output_types)
        )

        def translate_results(*rows: _SymbolicRow) -> dict[str, Elements]:
            losses, metrics = self._translate(self._compute_from_outputs, rows)
            return {"the loss": losses, **metrics}

        expected = translate_results(row)
        inputs = find_inputs(list(expected.values()))
        for index, rows in enumerate([(row, other_row), (other_row, row)]):
            for name, actual in translate_results(*rows).items():
                if actual[index] is not expected[name][0]:
                    raise UnsupportedError(
                        f"{name} of one example depends on the rest of its minibatch"
                    )
        return [
            is_included and not inputs.isdisjoint(find_inputs(array))
            for array, is_included in zip(row.example_arrays, is_small, strict=True)
        ]

    def translate_gradient(
        self, is_read: list[bool]
    ) -> tuple[list[Elements], list[Elements], dict[str, Elements]]:
        """Returns one example's gradients for the extra parameters and the outputs, and metrics."""

        def compute_loss(*args: PyTree) -> tuple[Array, dict[str, Array]]:
            losses, metrics = self._compute_from_outputs(*args)
            return losses[0], metrics

        row = _SymbolicRow(self._create_example("example", is_read), self.outputs)
        compute_gradients = jax.grad(compute_loss, argnums=(0, 1), has_aux=True)
        (extra_gradients, output_gradients), metrics = self._translate(compute_gradients, [row])
        return extra_gradients, output_gradients[: len(self._layout.perceptrons)], metrics

    def find_perceptron(self, description: str, results: PyTree) -> int:
        """Returns the index of the one MLP whose outputs `results` depend on, or 0 for none."""
        inputs = find_inputs(results)
        indices = [
            index
            for index, outputs in enumerate(self.outputs[: len(self._layout.perceptrons)])
            if not inputs.isdisjoint(outputs.flat)
        ]
        if len(indices) > 1:
            raise UnsupportedError(f"{description} depends on both the actor and the critic")
        return max(indices, default=0)

    def _compute_network_inputs(self, carry: Carry, examples: Examples, part_count: int) -> Array:
        """Returns `features`, which is computed once for all gradient steps and has no gradient."""

        def compute_part(params: Params, carry: Carry, output: Array, part: Examples) -> Array:
            inputs: list[Array] = []
            self._applications.clear()

            def record_inputs(application: Application, features: Array) -> Array:
                self._applications.append(application)
                if application.params_index:
                    inputs.append(features)
                elif not application.perceptron_index:  # all MLPs have the same input
                    inputs.insert(0, features)
                output_count = self._layout.perceptrons[application.perceptron_index].output_count
                return jnp.full((len(features), output_count), output)

            self._call_loss(params, carry, part, record_inputs, placeholder=output)
            self._check_applications()
            return jnp.stack(inputs)

        parts = jax.tree.map(
            lambda x: x.reshape(part_count, len(x) // part_count, *x.shape[1:]), examples
        )

        @jax.jit  # gives each parameter set its own tracers, and shares one trace between two calls
        def compute_parts(params: Params, carry: Carry, output: Array) -> Array:
            inputs = jax.vmap(compute_part, (None, None, None, 0), 1)(params, carry, output, parts)
            return jax.lax.collapse(inputs, 1, 3)

        arg_types = self._carry_types[0], self._carry_types, FLOAT_SCALAR
        if any(find_live_inputs(trace_function(compute_parts, arg_types)[0].jaxpr)):
            raise UnsupportedError("the input of the network depends on a parameter")
        return compute_parts(carry[0], carry, jnp.float32(0))

    def _check_applications(self) -> None:
        perceptron_count = len(self._layout.perceptrons)
        frozen_count = sum(params_index > 0 for _, params_index in self._applications)
        if len(self._applications) - frozen_count != perceptron_count:
            raise UnsupportedError(
                "the network must be applied exactly once with the differentiated parameters"
            )
        if frozen_count > (limit := MAX_FROZEN_PASS_COUNT if perceptron_count == 1 else 0):
            raise UnsupportedError(
                f"the state's parameters are applied {frozen_count} times, and the limit is {limit}"
            )

    def _call_loss(
        self,
        params: Params,
        carry: Carry,
        examples: Examples,
        compute_outputs: Callable[[Application, Array], Array],
        placeholder: Array,
    ) -> tuple[Array, dict[str, Array]]:
        row_count = len(jax.tree.leaves(examples)[0])

        def check_and_compute_outputs(application: Application, features: Array) -> Array:
            if len(features) != row_count:
                raise UnsupportedError("the input of the network must have one row per example")
            return compute_outputs(application, features)

        return call_with_head_outputs(
            lambda: self._compute_losses(params, carry, examples),
            self._layout.perceptrons,
            [params, *get_param_sets(carry)],
            check_and_compute_outputs,
            placeholder,
        )

    def _compute_from_outputs(
        self,
        extras: list[Array],
        outputs: list[Array],
        example_arrays: list[Array],
        params: Params,
        carry: Carry,
        placeholder: Array,
    ) -> tuple[Array, dict[str, Array]]:
        replacements = dict(zip(self._layout.extra_paths, extras, strict=True))
        params = traverse_util.unflatten_dict(traverse_util.flatten_dict(params) | replacements)
        examples = jax.tree.unflatten(self._structure, example_arrays)
        frozen_outputs = iter(jax.lax.stop_gradient(outputs[len(self._layout.perceptrons) :]))
        applications = []

        def supply_outputs(application: Application, _: Array) -> Array:
            applications.append(application)
            is_frozen = application.params_index > 0
            return next(frozen_outputs) if is_frozen else outputs[application.perceptron_index]

        losses, metrics = self._call_loss(params, carry, examples, supply_outputs, placeholder)
        if applications != self._applications:
            raise UnsupportedError("the network's applications depend on the size of the minibatch")

        def compute_row_means(name: str, values: Array) -> Array:
            if jnp.shape(values)[:1] not in ((), losses.shape):
                raise UnsupportedError(f"the metric {name} is neither per-example nor a scalar")
            values = jnp.asarray(values, jnp.float32)
            row_means = values.mean(axis=range(1, values.ndim)) if values.ndim > 1 else values
            return jnp.broadcast_to(row_means, losses.shape)

        return losses, {name: compute_row_means(name, values) for name, values in metrics.items()}

    def _create_example(self, group: str, is_included: list[bool]) -> list[Elements]:
        included_types = list(itertools.compress(self._row_types, is_included))
        inputs = iter(create_inputs(group, included_types))
        return [
            next(inputs)
            if is_input
            else create_unsupported(
                f"an array of shape {row_type.shape} is read from each example", row_type.shape
            )
            for row_type, is_input in zip(self._row_types, is_included, strict=True)
        ]

    def _get_arg_types(self, row_count: int) -> tuple[PyTree, ...]:
        """Returns the shapes and dtypes that `_compute_from_outputs` takes for `row_count` rows."""
        output_types, example_types = jax.tree.map(
            lambda row_type: jax.ShapeDtypeStruct((row_count, *row_type.shape), row_type.dtype),
            (self._output_types, self._row_types),
        )
        constant_types = self._carry_types[0], self._carry_types, FLOAT_SCALAR
        return self._extra_types, output_types, example_types, *constant_types

    def _translate(self, function: Callable[..., PyTree], rows: Sequence[_SymbolicRow]) -> PyTree:
        """Translates `function`, which takes the arguments of `_compute_from_outputs`."""
        params = _create_unreadable(self._carry_types[0], "the weights of an MLP are read")
        carry = _create_unreadable(self._carry_types, _CARRY_MESSAGE)
        batch = jax.tree.map(lambda *arrays: np.stack(arrays), *rows)
        extras = create_inputs("extras", self._extra_types)
        placeholder = create_unsupported(TORSO_FEATURES_MESSAGE)
        args = extras, batch.outputs, batch.example_arrays, params, carry, placeholder
        return self.translator.translate(function, self._get_arg_types(len(rows)), args)[0]


def _create_unreadable(types: PyTree, reason: str) -> PyTree:
    return jax.tree.map(lambda array: create_unsupported(reason, array.shape), types)


def _is_same_operation(small: Equation | None, large: Equation | None) -> bool:
    """Returns whether equations for 2 and `_PROBE_ROW_COUNT` rows differ only in that count."""
    if small is None or large is None or small.primitive is not large.primitive:
        return False
    type_pairs = zip(get_result_types(small), get_result_types(large), strict=False)
    return all(
        large_type.size in (small_type.size, small_type.size * _PROBE_ROW_COUNT / 2)
        for small_type, large_type in type_pairs
    )

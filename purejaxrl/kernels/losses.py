"""Translates a per-example loss into its gradient with respect to each MLP's outputs."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
from jax import Array

from purejaxrl.kernels.loss_tracing import ExampleLoss, LossTracer
from purejaxrl.kernels.packing import pack_fields
from purejaxrl.kernels.parameters import ParameterLayout
from purejaxrl.kernels.translation import UnsupportedError, flatten_elements, generate_source
from purejaxrl.kernels.translation.expressions import Elements
from purejaxrl.type_aliases import PyTree

# The gradient of each parameter outside the MLPs takes a register in each row of a tile.
MAX_EXTRA_PARAMETER_COUNT = 128


@dataclasses.dataclass(frozen=True)
class LossTerm:
    """The part of a loss that depends on one MLP.

    Attributes:
        source: A function of the groups `captured`, `example`, `extras`, `frozen` and `outputs`.
            It returns the gradient with respect to `outputs`, that with respect to `extras`, the
            metrics to average, and the unreduced metric if this term has it.
        metric_names: The names of the metrics to average.
    """

    source: str
    metric_names: tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class TranslatedLoss:
    """A loss and its data, as inputs of the gradient and update kernels.

    Attributes:
        terms: One term for each MLP.
        features: The float32 `[1 + frozen passes, N, inputs]` inputs of the MLPs, and then of each
            forward pass that has no gradient.
        frozen_vector_indices: The parameter set of each of those passes.
        examples: The int32 `[N, fields]` of the examples' arrays that the loss reads.
        captured: The int32 fields of the traced values that the loss closes over.
        extra_count: The number of parameters outside the MLPs.
        has_unreduced_metric: Whether the kernels store one metric for each example.
    """

    terms: tuple[LossTerm, ...]
    features: Array
    frozen_vector_indices: tuple[int, ...]
    examples: Array
    captured: Array
    extra_count: int
    has_unreduced_metric: bool

    @property
    def metric_names(self) -> list[str]:
        """The metrics of all terms, in the order in which the kernels store them."""
        return [name for term in self.terms for name in term.metric_names]

    def get_unreduced_type(self, shape: tuple[int, ...]) -> jax.ShapeDtypeStruct:
        """Returns the type of the unreduced metric. A kernel cannot take an empty buffer."""
        return jax.ShapeDtypeStruct(shape if self.has_unreduced_metric else (1,), jnp.float32)


def translate_loss[Carry: tuple[PyTree, ...], Examples](
    compute_losses: ExampleLoss[Carry, Examples],
    layout: ParameterLayout,
    carry: Carry,
    examples: Examples,
    unreduced_name: str | None,
    part_count: int,
) -> TranslatedLoss:
    """Translates `compute_losses`, and packs the `[N, ...]` `examples` that it is applied to.

    The arguments are those of `scan_minibatches`.

    Raises:
        UnsupportedError: If the loss has no translation, couples examples, couples MLPs, uses a
            torso's features, or has parameters whose gradient a kernel cannot compute.
    """
    tracer = LossTracer(compute_losses, layout, carry, examples, part_count)
    tracer.check_index_independence()
    is_read = tracer.find_example_arrays()
    if layout.extra_count > MAX_EXTRA_PARAMETER_COUNT:
        names = sorted({path[0] for path in layout.extra_paths})
        raise UnsupportedError(
            f"the parameters {names} outside the MLPs have {layout.extra_count} elements, and the "
            f"limit is {MAX_EXTRA_PARAMETER_COUNT}"
        )
    extra_gradients, output_gradients, metrics = tracer.translate_gradient(is_read)

    # Each result is computed after the forward pass of the one MLP that it depends on.
    term_metrics: list[dict[str, Elements]] = [{} for _ in layout.perceptrons]
    for name, metric in metrics.items():
        term_metrics[tracer.find_perceptron(f"the metric {name}", metric)][name] = metric
    extras_index = tracer.find_perceptron("a parameter's gradient", extra_gradients)
    terms = []
    for index, gradient in enumerate(output_gradients):
        tracer.find_perceptron("the gradient", (gradient, tracer.outputs[index]))
        averaged = {name: x for name, x in term_metrics[index].items() if name != unreduced_name}
        groups = (
            gradient,
            extra_gradients if index == extras_index else (),
            [*averaged.values()],
            [x for name, x in term_metrics[index].items() if name == unreduced_name],
        )
        source = generate_source(
            "differentiate_loss",
            ["captured", "example", "extras", "frozen", f"outputs{index}"],
            [flatten_elements(group) for group in groups],
        )
        terms.append(LossTerm(source, tuple(averaged)))

    example_arrays = list(itertools.compress(jax.tree.leaves(examples), is_read))
    return TranslatedLoss(
        terms=tuple(terms),
        features=tracer.features,
        frozen_vector_indices=tuple(tracer.frozen_vector_indices),
        examples=pack_fields(example_arrays, (tracer.features.shape[1],)),
        captured=pack_fields(tracer.translator.captured_arrays),
        extra_count=layout.extra_count,
        has_unreduced_metric=unreduced_name is not None,
    )

"""An update's gradient steps, through as few launches as the run and its optimiser allow."""

import logging
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from purejaxrl.kernels import tuning
from purejaxrl.kernels.gradient import compute_sums
from purejaxrl.kernels.loss_tracing import ExampleLoss, get_param_sets
from purejaxrl.kernels.losses import translate_loss
from purejaxrl.kernels.optimizer_step import apply_optimizer_step
from purejaxrl.kernels.optimizers import OptimizerStep, PackedCarry, translate_optimizer
from purejaxrl.kernels.packing import unpack_fields
from purejaxrl.kernels.parameters import ParameterLayout
from purejaxrl.kernels.translation import UnsupportedError, prefix_unsupported_error
from purejaxrl.kernels.update import scan_gradient_steps
from purejaxrl.type_aliases import PyTree

_logger = logging.getLogger(__package__)


class TrainingResult[Carry, Record](NamedTuple):
    """The last carry, the `[steps]` records, and the `[steps, B]` unreduced metric, if any."""

    carry: Carry
    records: Record
    unreduced_metric: Array | None


def scan_minibatches[Examples, Carry: tuple[PyTree, ...], Record](
    compute_losses: ExampleLoss[Carry, Examples],
    step: OptimizerStep[Carry, Record],
    carry: Carry,
    examples: Examples,
    indices: Array,
    layout: ParameterLayout,
    unreduced_name: str | None = None,
    part_count: int = 1,
) -> TrainingResult[Carry, Record]:
    """Takes one gradient step on each minibatch.

    Args:
        compute_losses: The loss, whose mean over a minibatch is minimised.
        step: The optimiser step.
        carry: The initial carry of `step`. Item 0 is the parameters, and any other sets of
            parameters that the loss applies, such as a target network's, directly follow it.
        examples: `[N, ...]` arrays.
        indices: Each minibatch's examples, as int32 `[steps, B]`.
        layout: The layout of the parameters.
        unreduced_name: A metric to return for each example. `step` receives the others' means.
        part_count: The network's inputs are computed separately for this many equal parts of
            `examples`.

    Raises:
        UnsupportedError: If the loss has no translation, or uses a torso's features. An optimiser
            that has no translation runs in XLA.
    """
    with prefix_unsupported_error("the loss"):
        loss = translate_loss(compute_losses, layout, carry, examples, unreduced_name, part_count)

    def compute_statistics(vectors: Array, indices: Array) -> tuple[Array, Array, Array]:
        sums, unreduced = compute_sums(loss, layout, vectors, indices)
        return sums, jnp.linalg.norm(sums[: layout.size]), unreduced

    def step_in_xla(carry: Carry, indices: Array) -> tuple[Carry, tuple[Record, Array]]:
        vectors = jnp.stack([layout.pack(params) for params in get_param_sets(carry)])
        sums, norm, unreduced = compute_statistics(vectors, indices)
        metrics = dict(zip(loss.metric_names, sums[layout.size :], strict=True))
        carry, record = step(carry, layout.unpack(sums), norm, metrics)
        return carry, (record, unreduced)

    try:
        optimizer = translate_optimizer(step, carry, layout, carry[0], loss.metric_names)
    except UnsupportedError as error:
        _logger.info("The optimizer runs in XLA: %s", error)
        carry, outputs = jax.lax.scan(step_in_xla, carry, indices)
        records, unreduced = outputs
        return TrainingResult(carry, records, unreduced if unreduced_name else None)

    def step_in_kernel(
        packed: PackedCarry, indices: Array
    ) -> tuple[PackedCarry, tuple[Array, Array]]:
        sums, norm, unreduced = compute_statistics(packed.vectors, indices)
        packed, record = apply_optimizer_step(optimizer, layout, packed, sums, norm)
        return packed, (record, unreduced)

    if tuning.is_small_run(indices.shape[1], layout.size):
        carry, fields, unreduced = scan_gradient_steps(loss, optimizer, layout, carry, indices)
    else:
        packed = optimizer.carry_layout.pack(carry)
        # Two steps per iteration alternate between two buffers, so XLA need not copy the carry.
        packed, (fields, unreduced) = jax.lax.scan(step_in_kernel, packed, indices, unroll=2)
        carry = optimizer.carry_layout.unpack(packed)
    records = unpack_fields(fields, optimizer.record_types)
    return TrainingResult(carry, records, unreduced if unreduced_name else None)

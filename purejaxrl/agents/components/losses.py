"""The argument and the result of the agents' loss methods."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array

from purejaxrl.errors import ConfigError
from purejaxrl.type_aliases import Params

# The `[B]` losses to minimise, and metrics that are `[B]` or scalar.
type LossResult = tuple[Array, dict[str, Array]]


@dataclasses.dataclass(frozen=True)
class LossInputs[Batch, Outputs, Targets]:
    """A minibatch of `B` examples, as `compute_loss` receives it.

    `compute_loss(env, state, inputs)` returns `[B]` losses, whose mean is minimised, and a dict of
    `[B]` or scalar metrics, whose means are logged. Gradients flow through `params` and `outputs`
    only; `state.params` is a constant.

    Attributes:
        params: The parameters, including any that an override of `init_params` added.
        batch: The `[B]` examples, with `view`, `action`, `reward`, `terminated` and `final_view`,
            which holds the next observation. AlphaZero's are `prl.Examples`.
        outputs: The network's outputs for `batch.view`: those of all actions, and `features`, the
            `[B, F]` input of its output layer.
        targets: What `compute_targets` returned for these examples.
    """

    params: Params
    batch: Batch
    outputs: Outputs
    targets: Targets


def validate_loss(result: LossResult, batch_size: int) -> LossResult:
    """Returns `result` if it has `[batch_size]` losses and a flat dict of metrics."""
    if not isinstance(result, tuple) or len(result) != 2:
        raise ConfigError(
            f"a loss method must return (losses, metrics), got a {type(result).__name__}"
        )
    losses, metrics = result
    if jnp.shape(losses) != (batch_size,):
        raise ConfigError(
            f"a loss method must return one loss per example, with shape {(batch_size,)}; "
            f"got shape {jnp.shape(losses)}"
        )
    if not isinstance(metrics, dict) or not jax.tree_util.all_leaves(metrics.values()):
        raise ConfigError("a loss method must return its metrics as a flat dict of arrays")
    return losses, metrics


def get_required_metric(metrics: dict[str, Array], name: str, field_name: str) -> Array:
    """Returns a metric that the field `field_name` reads, or raises `ConfigError` if absent."""
    if name not in metrics:
        raise ConfigError(f"{field_name} needs the loss method to return the metric {name!r}")
    return metrics[name]


def average_metrics(metrics: dict[str, Array]) -> dict[str, Array]:
    """Returns the float32 mean of each metric."""
    return {name: jnp.mean(values, dtype=jnp.float32) for name, values in metrics.items()}

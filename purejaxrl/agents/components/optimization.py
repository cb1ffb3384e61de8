"""Gradient steps: learning-rate annealing, clipping, accumulation and the minibatch loop."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple, Protocol, Self

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.flatten_util import ravel_pytree

from purejaxrl.agents.components.losses import LossResult, average_metrics
from purejaxrl.agents.components.minibatches import split_minibatches
from purejaxrl.networks import ActorCritic
from purejaxrl.type_aliases import Params, PyTree, Scalar

# Arrays up to this size are concatenated for one reduction. Copying a larger one costs more.
MAX_CONCATENATED_SIZE = 16_384

type GradientStep[Carry, Record] = Callable[
    [Carry, Params, Array, dict[str, Array]], tuple[Carry, Record]
]


class Learner(NamedTuple):
    """The arrays that a gradient step changes."""

    params: Params
    optimizer_state: optax.OptState


class _HasParams(Protocol):
    @property
    def params(self) -> Params: ...


class _LearnerState(Protocol):
    params: Params
    optimizer_state: optax.OptState

    def replace(self, **changes: PyTree) -> Self: ...


@dataclasses.dataclass(frozen=True)
class Optimizer:
    """An optax transformation at one point of the learning-rate schedule, after gradient clipping.

    With `critic_learning_rate`, the critic's parameters of an `ActorCritic` use that rate.
    """

    optimizer: Callable[[Scalar], optax.GradientTransformation]
    learning_rate: Scalar
    anneal_learning_rate: bool
    max_grad_norm: Scalar | None
    critic_learning_rate: Scalar | None = None
    progress: Scalar = 0.0
    current_learning_rate: Array = dataclasses.field(init=False)
    transformation: optax.GradientTransformation = dataclasses.field(init=False)

    def __post_init__(self) -> None:
        # Computed here, so that the schedule stays outside any loop of gradient steps.
        factor = 1 - self.progress if self.anneal_learning_rate else 1.0
        learning_rate = jnp.asarray(self.learning_rate * factor)
        transformation = self.optimizer(learning_rate)
        if self.critic_learning_rate is not None:
            critic = self.optimizer(jnp.asarray(self.critic_learning_rate * factor))
            transformations = {"actor": transformation, "critic": critic}
            transformation = optax.partition(transformations, ActorCritic.label_params)
        object.__setattr__(self, "current_learning_rate", learning_rate)
        object.__setattr__(self, "transformation", transformation)

    def split_actor_and_critic(self) -> tuple[Self, Self]:
        """Returns separate optimisers for an actor and for its critics."""
        actor = dataclasses.replace(self, critic_learning_rate=None)
        if self.critic_learning_rate is None:
            return actor, actor
        return actor, dataclasses.replace(actor, learning_rate=self.critic_learning_rate)

    def init(self, params: Params) -> optax.OptState:
        """Returns the initial optimiser state."""
        return self.transformation.init(params)

    def apply_gradients(self, learner: Learner, grads: Params, grad_norm: Array) -> Learner:
        """Returns `learner` after one step on `grads`, whose global norm is `grad_norm`."""
        if self.max_grad_norm is not None:
            grads = optax.tree.scale(jnp.minimum(1, self.max_grad_norm / grad_norm), grads)
        optimizer_state = self._refresh_hyperparams(learner)
        updates, optimizer_state = self.transformation.update(
            grads, optimizer_state, learner.params
        )
        return Learner(optax.apply_updates(learner.params, updates), optimizer_state)

    def update_state[State: _LearnerState](
        self, state: State, grads: Params, grad_norm: Array | None = None
    ) -> tuple[State, Array]:
        """Returns an agent's state after one step on `grads`, and their norm before clipping."""
        grad_norm = compute_global_norm(grads) if grad_norm is None else grad_norm
        learner = Learner(state.params, state.optimizer_state)
        params, optimizer_state = self.apply_gradients(learner, grads, grad_norm)
        return state.replace(params=params, optimizer_state=optimizer_state), grad_norm

    def step(
        self, learner: Learner, grads: Params, grad_norm: Array, metrics: dict[str, Array]
    ) -> tuple[Learner, dict[str, Array]]:
        """The `GradientStep` that applies every gradient, and adds its norm to `metrics`."""
        return self.apply_gradients(learner, grads, grad_norm), metrics | {"grad_norm": grad_norm}

    def replace_params(self, learner: Learner, params: Params) -> Learner:
        """Returns `learner` with `params`, also in any copy that the optimiser state holds.

        A schedule-free optimiser holds such a copy. Moments and step counts do not change.
        """
        optimizer_state = jax.tree.map(
            lambda before, after, current: jnp.where(before == after, current, after),
            self.init(learner.params),
            self.init(params),
            learner.optimizer_state,
        )
        return Learner(params, optimizer_state)

    def _refresh_hyperparams(self, learner: Learner) -> optax.OptState:
        """Sets the learning rate that `optax.inject_hyperparams` would keep at its first value."""

        def has_hyperparams(node: PyTree) -> bool:
            return hasattr(node, "hyperparams")

        def refresh_node(old: PyTree, new: PyTree) -> PyTree:
            return old._replace(hyperparams=new.hyperparams) if has_hyperparams(old) else old

        state = learner.optimizer_state
        if not any(map(has_hyperparams, jax.tree.leaves(state, has_hyperparams))):
            return state
        return jax.tree.map(refresh_node, state, self.init(learner.params), is_leaf=has_hyperparams)


def compute_global_norm(grads: Params) -> Array:
    """Returns the L2 norm of all arrays together."""
    arrays = jax.tree.leaves(grads)
    small_arrays = [array for array in arrays if array.size <= MAX_CONCATENATED_SIZE]
    large_arrays = [array for array in arrays if array.size > MAX_CONCATENATED_SIZE]
    return optax.tree.norm([ravel_pytree(small_arrays)[0], *large_arrays])


def scan_minibatches[Carry: _HasParams, Minibatch, Record](
    compute_losses: Callable[[Params, Minibatch], LossResult],
    step: GradientStep[Carry, Record],
    carry: Carry,
    minibatches: Minibatch,
) -> tuple[Carry, Record]:
    """Takes one gradient step on the mean loss of each minibatch.

    Args:
        compute_losses: Maps parameters and a minibatch to `[B]` losses and metrics.
        step: Maps the carry, the gradients, their norm and the mean metrics to the next carry and
            a record. `Optimizer.step` is the usual one.
        carry: The first carry.
        minibatches: `[steps, ...]` arrays.

    Returns:
        The last carry, and the `[steps]` records.
    """

    def compute_mean_loss(params: Params, minibatch: Minibatch) -> tuple[Array, dict[str, Array]]:
        losses, metrics = compute_losses(params, minibatch)
        return losses.mean(), average_metrics(metrics)

    def take_step(carry: Carry, minibatch: Minibatch) -> tuple[Carry, Record]:
        grads, metrics = jax.grad(compute_mean_loss, has_aux=True)(carry.params, minibatch)
        return step(carry, grads, compute_global_norm(grads), metrics)

    return jax.lax.scan(take_step, carry, minibatches)


def accumulate_gradients[Batch](
    compute_mean_loss: Callable[[Params, Batch], tuple[Array, dict[str, Array]]],
    params: Params,
    batch: Batch,
    part_count: int,
) -> tuple[Params, dict[str, Array]]:
    """Returns the mean gradient over `part_count` parts of `batch`, and each part's metrics."""

    def compute_loss_term(params: Params, part: Batch) -> tuple[Array, dict[str, Array]]:
        loss, metrics = compute_mean_loss(params, part)
        return loss / part_count, metrics

    def add_gradient(total: Params, part: Batch) -> tuple[Params, dict[str, Array]]:
        grads, metrics = jax.grad(compute_loss_term, has_aux=True)(params, part)
        return optax.tree.add(total, grads), metrics

    parts = split_minibatches(batch, part_count)
    return jax.lax.scan(add_gradient, optax.tree.zeros_like(params), parts)

"""Refits a categorical Q-network's output layer when its support changes.

Axis letters: N observations, F features with a constant 1 last, A actions, K atoms.
"""

import operator
from typing import Protocol, Self

import jax
import jax.numpy as jnp
import optax
from jax import Array

from purejaxrl import ops
from purejaxrl._jax.batching import max_over_vmap_axis
from purejaxrl.agents.components.normalization import ObservationMoments
from purejaxrl.agents.components.optimization import Learner, Optimizer
from purejaxrl.agents.components.support.bounds import SupportConfig
from purejaxrl.envs import Env
from purejaxrl.networks import QNetwork
from purejaxrl.policies.base import encode_observations
from purejaxrl.replay import Transitions
from purejaxrl.type_aliases import Observation, Params, PyTree

# The total probability that is spread over all atoms, so that new ones have finite logits.
PROBABILITY_FLOOR = 1e-5
CORRECTION_STEPS = 8
# The corrections ignore errors in probabilities that are far below this.
_NEGLIGIBLE_PROBABILITY = 1e-3
# The ridge penalty of the corrections, relative to the features' mean square.
_RIDGE_COEF = 1e-2
# The most observations on which the network is refitted. Their Gram matrix must count as small in
# `is_small_program`, or a small agent would lose its single-threaded kernels.
MAX_TRANSFER_BATCH_SIZE = 128


class _TransferState(Protocol):
    params: Params
    optimizer_state: optax.OptState
    target_params: Params
    observation_moments: ObservationMoments
    support_bounds: Array

    def replace(self, **changes: PyTree) -> Self: ...


def transfer_state[State: _TransferState](
    env: Env,
    network: QNetwork,
    optimizer: Optimizer,
    config: SupportConfig,
    state: State,
    bounds: Array,
    batch: Transitions,
) -> State:
    """Returns `state` with the support `bounds`, and both networks refitted if that is a change."""
    has_changed = (bounds != state.support_bounds).any()
    unchanged = Learner(state.params, state.optimizer_state), state.target_params

    def refit_networks() -> tuple[Learner, Params]:
        count = min(config.batch_size, MAX_TRANSFER_BATCH_SIZE)
        observations = jax.tree.map(lambda array: array[:count], batch.view.observation)
        inputs = encode_observations(env.observation_space, state.observation_moments, observations)
        supports = config.build_support(state.support_bounds), config.build_support(bounds)
        copies = [params for params in (state.params, state.target_params) if params is not None]
        # A loop, so that the transfer is compiled once.
        stacked = jax.lax.map(
            lambda params: transfer_params(network, params, inputs, *supports),
            jax.tree.map(lambda *arrays: jnp.stack(arrays), *copies),
        )
        params, target_params = (jax.tree.map(operator.itemgetter(i), stacked) for i in (0, -1))
        learner = optimizer.replace_params(Learner(state.params, state.optimizer_state), params)
        refitted = learner, None if state.target_params is None else target_params
        return optax.tree.where(has_changed, refitted, unchanged)

    # Under `vmap` the transfer is still skipped, unless some member of the batch needs it.
    is_needed = max_over_vmap_axis(has_changed)
    learner, target_params = jax.lax.cond(is_needed, refit_networks, lambda: unchanged)
    return state.replace(**learner._asdict(), target_params=target_params, support_bounds=bounds)


def transfer_params(
    network: QNetwork, params: Params, inputs: Observation, old_support: Array, new_support: Array
) -> Params:
    """Returns parameters whose distributions on `new_support` match those on `old_support`.

    Only the heads change. The match is closest for observations like the `[N, ...]` `inputs`.
    """
    features: PyTree = network.torso.apply({"params": params.get("torso", {})}, inputs)
    features = jnp.pad(features.astype(jnp.float32), [(0, 0), (0, 1)], constant_values=1)
    weights = _join_head(params["action_head"], network.width)
    if network.dueling:
        value_weights = _join_head(params["value_head"], network.width)
        weights += value_weights - weights.mean(axis=1, keepdims=True)

    weights = _refit_weights(weights, features, old_support, new_support)
    heads = {"action_head": _split_head(weights)}
    if network.dueling:
        heads["value_head"] = _split_head(weights.mean(axis=1))
    return params | heads


@jax.default_matmul_precision("highest")
def _refit_weights(
    weights: Array, features: Array, old_support: Array, new_support: Array
) -> Array:
    """Returns `[F, A, K]` weights that approximate the projections of the old distributions."""

    def compute_probabilities(weights: Array) -> Array:
        return jax.nn.softmax(jnp.einsum("nf,fak->nak", features, weights))

    atom_count = len(old_support)
    atoms = jnp.broadcast_to(old_support, (atom_count, atom_count))
    identity = jnp.eye(atom_count, dtype=jnp.float32)
    projection = ops.categorical_projection(atoms, identity, new_support)
    projection += PROBABILITY_FLOOR / atom_count
    probabilities = compute_probabilities(weights)
    targets = probabilities @ projection

    gram = features @ features.T
    ridge = _RIDGE_COEF * jnp.trace(gram) / features.shape[1]
    pseudo_inverse = jnp.linalg.solve(gram + ridge * jnp.eye(len(gram), dtype=gram.dtype), features)

    def correct_weights(_: int, weights: Array) -> Array:
        """One ridge regression of the errors in the log probabilities on the features."""
        actual = compute_probabilities(weights)
        errors = jnp.log((targets + _NEGLIGIBLE_PROBABILITY) / (actual + _NEGLIGIBLE_PROBABILITY))
        return weights + jnp.einsum("nf,nak->fak", pseudo_inverse, errors)

    weights = _linearize_projection(weights, projection, probabilities.mean(axis=0))
    return jax.lax.fori_loop(0, CORRECTION_STEPS, correct_weights, weights)


def _linearize_projection(weights: Array, projection: Array, reference: Array) -> Array:
    """Returns the weights of `log(exp(logits) @ projection)`, to first order in the logits.

    The expansion is at the `[A, K]` probabilities `reference`. It applies to every observation,
    including those that the corrections do not see.
    """
    reference += PROBABILITY_FLOOR / reference.shape[1]
    projected = reference @ projection
    jacobian = reference[:, :, None] * projection[None] / projected[:, None]
    offsets = jnp.log(projected) - jnp.einsum("ak,akj->aj", jnp.log(reference), jacobian)
    return jnp.einsum("fak,akj->faj", weights, jacobian).at[-1].add(offsets)


def _join_head(head: dict[str, Array], atom_count: int) -> Array:
    """Returns a dense layer's kernel and bias as `[F, A, K]` weights."""
    weights = jnp.concatenate([head["kernel"], head["bias"][None]])
    return weights.reshape(len(weights), -1, atom_count)


def _split_head(weights: Array) -> dict[str, Array]:
    """Inverts `_join_head`."""
    weights = weights.reshape(len(weights), -1)
    return {"kernel": weights[:-1], "bias": weights[-1]}

"""The evaluation weights of schedule-free optimisers (Defazio et al., 2024).

Such an optimiser takes gradients at the parameters, but its result is an average of its iterates,
which follows from the parameters and its state.
"""

import jax
import optax
from jax.flatten_util import ravel_pytree

from purejaxrl.type_aliases import Params, PyTree


def compute_evaluation_params(params: Params, optimizer_state: optax.OptState) -> Params:
    """Returns `params`, with the evaluation weights for any that a schedule-free optimiser trains.

    That optimiser may be nested in others, such as `optax.chain` and `optax.partition`.
    """
    nodes = jax.tree.leaves(optimizer_state, is_leaf=_is_schedule_free)
    for state in filter(_is_schedule_free, nodes):
        params = _convert_params(params, state)
    return params


def _is_schedule_free(node: object) -> bool:
    return isinstance(node, optax.contrib.ScheduleFreeState)


def _is_masked(node: object) -> bool:
    return isinstance(node, optax.MaskedNode)


def _convert_params(params: Params, state: optax.contrib.ScheduleFreeState) -> Params:
    def convert_array(iterate: PyTree, array: PyTree) -> PyTree:
        if _is_masked(iterate):  # another optimiser trains this array
            return array
        return optax.contrib.schedule_free_eval_params(state._replace(z=iterate), array)

    if jax.tree_util.all_leaves([state.z]):  # within `optax.flatten`
        vector, unflatten = ravel_pytree(params)
        return unflatten(convert_array(state.z, vector))
    return jax.tree.map(convert_array, state.z, params, is_leaf=_is_masked)

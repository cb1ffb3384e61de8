"""Target networks: their update schedule, and Q-learning's bootstrap from them."""

from typing import Protocol, Self

import jax.numpy as jnp
import optax
from jax import Array

from purejaxrl import ops
from purejaxrl.envs import View
from purejaxrl.policies.q_value import QNetworkPolicy, mask_illegal_actions
from purejaxrl.type_aliases import Params, PyTree, Scalar


class _TargetState(Protocol):
    target_params: Params
    steps_since_target_update: Array

    def replace(self, **changes: PyTree) -> Self: ...


def is_target_update_step(state: _TargetState, period: int | Array) -> Array:
    """Returns whether the target network is updated after the current gradient step."""
    return state.steps_since_target_update + 1 >= period


def update_target_params[State: _TargetState](
    state: State, online_params: Params, period: int | Array, tau: Scalar
) -> tuple[State, Array]:
    """Counts a gradient step, and takes a Polyak step of size `tau` once in each `period`.

    Returns:
        The state, and whether its target network was updated. It never is if there is none.
    """
    if state.target_params is None:
        return state, jnp.bool(False)
    should_update = is_target_update_step(state, period)
    step_size = tau * should_update
    return state.replace(
        target_params=optax.incremental_update(online_params, state.target_params, step_size),
        steps_since_target_update=jnp.where(should_update, 0, state.steps_since_target_update + 1),
    ), should_update


def compute_greedy_target_outputs(
    online: QNetworkPolicy, target_params: Params | None, views: View, double: bool
) -> Array:
    """Returns the target network's `[B, width]` outputs for the best legal action in each view.

    With `double`, the online network selects that action (van Hasselt et al., 2016). Without
    `target_params`, the online network is its own target.
    """
    target = online if target_params is None else online.replace(params=target_params)
    action_outputs = target.forward(views).action_outputs
    if double and target_params is not None:
        q_values = online.compute_q_values(views)
    else:
        q_values = mask_illegal_actions(target.compute_expectation(action_outputs), views)
    return ops.at_actions(action_outputs, q_values.argmax(axis=1))

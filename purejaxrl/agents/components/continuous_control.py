"""The actor, the critics and their optimisers, for DDPG, TD3 and SAC.

`params` is a dict of groups: "actor", "critics" (a tuple), and SAC's "log_temperature". A group
that a subclass adds is trained with the critics. `optimizer_state` has the same keys.
"""

import dataclasses
import operator
from collections.abc import Callable
from typing import Protocol, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from purejaxrl._jax.batching import max_over_vmap_axis
from purejaxrl._jax.compilation import compute_if
from purejaxrl._jax.tracing import are_concrete
from purejaxrl.agents.components.losses import (
    LossInputs,
    LossResult,
    average_metrics,
    validate_loss,
)
from purejaxrl.agents.components.normalization import make_example_inputs
from purejaxrl.agents.components.optimization import Learner, Optimizer, compute_global_norm
from purejaxrl.agents.components.replay import average_td_losses
from purejaxrl.agents.components.schedule_free import compute_evaluation_params
from purejaxrl.envs import Box, Env
from purejaxrl.errors import ConfigError
from purejaxrl.metrics import Mean, Metrics
from purejaxrl.networks import ActorAndCritic, ActorOutputs, CriticOutputs, init_params
from purejaxrl.policies.tanh_squashed import TanhSquashedPolicy
from purejaxrl.replay import Transitions
from purejaxrl.type_aliases import Params, PRNGKey, PyTree


class NoisyTransitions(Transitions, kw_only=True):
    """Transitions with standard normal noise, which is sampled before the loop of gradient steps.

    Attributes:
        next_action_noise: The `[B, action size]` noise for the actions in the targets.
        action_noise: The `[B, action size]` noise for the actions in SAC's actor loss.
    """

    next_action_noise: Array
    action_noise: Array

    @classmethod
    def create(cls, batch: Transitions, noise: Array) -> Self:
        """Returns `batch` with one gradient step's part of the result of `sample_update_noise`."""
        return cls(**vars(batch), next_action_noise=noise[0], action_noise=noise[-1])


type CriticInputs = LossInputs[NoisyTransitions, tuple[CriticOutputs, ...], Array]
type ActorInputs = LossInputs[NoisyTransitions, ActorOutputs, Array]


class _GroupState(Protocol):
    params: Params
    optimizer_state: PyTree

    def replace(self, **changes: PyTree) -> Self: ...


def validate_bounded_actions(env: Env, agent_name: str) -> None:
    """Raises `ConfigError` unless the action space of `env` is a bounded `Box`."""
    space = env.action_space
    if not isinstance(space, Box):
        raise ConfigError(f"{agent_name} needs a Box action_space, and {env.name} has {space}")
    if are_concrete(space.low, space.high) and not (is_bounded := np.array(space.bounded)).all():
        raise ConfigError(
            f"{agent_name} needs a bounded action_space, and {env.name}'s is unbounded in "
            f"dimensions {np.flatnonzero(~is_bounded).tolist()}"
        )


def init_actor_and_critic_params(
    env: Env, networks: ActorAndCritic, num_critics: int, key: PRNGKey
) -> dict[str, Params]:
    """Returns the initial groups "actor" and "critics"."""
    inputs, actions = make_example_inputs(env), jnp.zeros((1, env.action_space.size), jnp.float32)
    keys = jax.random.split(key, 1 + num_critics)
    critics = jax.vmap(lambda key: init_params(networks.critic, key, inputs, actions))(keys[1:])
    return {
        "actor": init_params(networks.actor, keys[0], inputs),
        # Unstacked, since a CPU runs two small matrix multiplications faster than a batch of two.
        "critics": tuple(jax.tree.map(operator.itemgetter(i), critics) for i in range(num_critics)),
    }


def sample_update_noise(
    env: Env, key: PRNGKey, batch: Transitions, num_updates: int, sample_count: int
) -> Array:
    """Returns `[num_updates, sample_count, minibatch size, action size]` standard normal noise.

    It is sampled outside the loop of gradient steps, where it can be hoisted.
    """
    shape = num_updates, sample_count, len(batch.reward) // num_updates, env.action_space.size
    return jax.random.normal(key, shape, jnp.float32)


def update_actor_if[State: _GroupState](
    condition: Array, update_actor: Callable[[State], tuple[State, dict[str, Array]]], state: State
) -> tuple[State, Metrics]:
    """Calls `update_actor` if `condition`. Its metrics count only in that case.

    Under `vmap` the step is still skipped, unless some member of the batch needs it.
    """

    def get_actor(state: State) -> Learner:
        return Learner(state.params["actor"], state.optimizer_state["actor"])

    @jax.jit
    def compute_step() -> tuple[Learner, dict[str, Array]]:
        updated, metrics = update_actor(state)
        result = get_actor(updated), metrics
        skipped_result = get_actor(state), jax.tree.map(jnp.zeros_like, metrics)
        return optax.tree.where(condition, result, skipped_result)

    skipped_result = get_actor(state), jax.tree.map(jnp.zeros_like, compute_step.eval_shape()[1])
    actor, metrics = compute_if(max_over_vmap_axis(condition), compute_step, skipped_result)
    return state.replace(
        params=state.params | {"actor": actor.params},
        optimizer_state=state.optimizer_state | {"actor": actor.optimizer_state},
    ), {name: Mean(value, jnp.float32(condition)) for name, value in metrics.items()}


def compute_evaluation_groups(state: _GroupState) -> dict[str, Params]:
    """Returns the evaluation parameters of each group."""
    optimizer_states = state.optimizer_state or {}
    return {
        name: compute_evaluation_params(params, optimizer_states.get(name))
        for name, params in state.params.items()
    }


@dataclasses.dataclass(frozen=True)
class GroupOptimizer:
    """An optimiser with a separate state for each group of parameters."""

    actor: Optimizer
    critic: Optimizer
    temperature: Optimizer

    @classmethod
    def create(cls, optimizer: Optimizer) -> Self:
        """Returns the optimisers of all groups, with the settings of `optimizer`."""
        actor, critic = optimizer.split_actor_and_critic()
        # The user's optimiser might decay the temperature as a weight, or accept only matrices.
        return cls(actor, critic, dataclasses.replace(actor, optimizer=optax.adam))

    def init(self, params: Params) -> dict[str, optax.OptState]:
        """Returns the initial optimiser state of each group."""
        return {name: self._get_optimizer(name).init(group) for name, group in params.items()}

    def update_critics[State: _GroupState](
        self,
        compute_loss: Callable[[CriticInputs], LossResult],
        state: State,
        policy: TanhSquashedPolicy,
        batch: NoisyTransitions,
        targets: Array,
    ) -> tuple[State, dict[str, Array]]:
        """Takes one step on the importance-weighted `compute_loss`, for the critics' groups.

        `policy` supplies the networks and the observation statistics, and `state` the parameters.
        """

        def compute_mean_loss(params: Params) -> tuple[Array, dict[str, Array]]:
            inputs = policy.encode_views(batch.view)
            outputs = policy.replace(params=params).forward_critics(inputs, batch.action)
            result = compute_loss(LossInputs(params, batch, outputs, targets))
            return average_td_losses(result, batch, "critic_loss")

        group_names = [name for name in state.params if name not in ("actor", "log_temperature")]
        state, metrics, grad_norm = self.minimize(compute_mean_loss, state, group_names)
        return state, metrics | {"grad_norm": grad_norm}

    def update_actor[State: _GroupState](
        self,
        compute_loss: Callable[[ActorInputs], LossResult],
        state: State,
        policy: TanhSquashedPolicy,
        batch: NoisyTransitions,
        targets: Array,
    ) -> tuple[State, dict[str, Array]]:
        """Takes one step on the mean of `compute_loss`, for the group "actor"."""

        def compute_mean_loss(params: Params) -> tuple[Array, dict[str, Array]]:
            outputs = policy.replace(params=params).forward_actor(policy.encode_views(batch.view))
            result = compute_loss(LossInputs(params, batch, outputs, targets))
            losses, metrics = validate_loss(result, len(batch.reward))
            return losses.mean(), average_metrics(metrics | {"actor_loss": losses})

        state, metrics, _ = self.minimize(compute_mean_loss, state, ["actor"])
        return state, metrics

    def minimize[State: _GroupState](
        self,
        compute_mean_loss: Callable[[Params], tuple[Array, dict[str, Array]]],
        state: State,
        group_names: list[str],
    ) -> tuple[State, dict[str, Array], Array]:
        """Takes one gradient step on some groups, with the others held constant.

        Returns:
            The next state, the metrics of `compute_mean_loss`, and the gradient's norm.
        """
        groups = {name: state.params[name] for name in group_names}
        compute_gradient = jax.grad(lambda x: compute_mean_loss(state.params | x), has_aux=True)
        grads, metrics = compute_gradient(groups)
        grad_norm = compute_global_norm(grads)
        params, optimizer_state = dict(state.params), dict(state.optimizer_state)
        for name in group_names:
            learner = Learner(params[name], optimizer_state[name])
            learner = self._get_optimizer(name).apply_gradients(learner, grads[name], grad_norm)
            params[name], optimizer_state[name] = learner
        return state.replace(params=params, optimizer_state=optimizer_state), metrics, grad_norm

    def _get_optimizer(self, group_name: str) -> Optimizer:
        optimizers = {"actor": self.actor, "log_temperature": self.temperature}
        return optimizers.get(group_name, self.critic)

"""REINFORCE: the policy gradient of complete episodes."""

from typing import Self, cast

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax import Array

from purejaxrl import ops
from purejaxrl.agents import fields
from purejaxrl.agents.base import Agent, AgentState
from purejaxrl.agents.components import actor_critic, build_component, normalization
from purejaxrl.agents.components.actor_critic import (
    ActorCriticConfig,
    ActorCriticInputs,
    AdvantageTargets,
)
from purejaxrl.agents.components.losses import LossInputs, LossResult, average_metrics
from purejaxrl.agents.components.optimization import Learner, Optimizer, compute_global_norm
from purejaxrl.agents.components.rollout import Actors, is_in_finished_episode
from purejaxrl.agents.components.schedule_free import compute_evaluation_params
from purejaxrl.envs import Env
from purejaxrl.envs.trajectory import Trajectory, flatten_time, validate_batch
from purejaxrl.errors import ConfigError
from purejaxrl.metrics import Mean, Metrics
from purejaxrl.networks import MLP, ActorCritic, Recurrent, make_action_distribution
from purejaxrl.policies.actor_critic import ActorCriticPolicy
from purejaxrl.type_aliases import Params, PRNGKey


class ReinforceState(AgentState, kw_only=True):
    """The training state of `Reinforce`."""

    params: Params
    optimizer_state: optax.OptState
    actors: Actors
    observation_moments: normalization.ObservationMoments
    reward_scaler: normalization.RewardScaler | None
    pending_steps: Trajectory  # [time limit, B], which covers every episode in progress


class Reinforce(Agent[ReinforceState, ActorCriticPolicy, Env], kw_only=True):
    """The policy gradient of Monte Carlo returns, with or without a learnt baseline.

    It learns from complete episodes, so `reset_memory` must be "episode".

    Attributes:
        num_envs: The number of parallel environments.
        num_steps: The steps that each environment takes in one iteration.
        gamma: The discount factor.
        baseline: Learn a value function and subtract it from the returns.
        value_coef: The weight of the value loss, which is half the squared error.
        entropy_coef: The weight of the entropy bonus.
        learning_rate: The optimiser's learning rate.
        critic_learning_rate: The critic's learning rate. None uses `learning_rate`.
        anneal_learning_rate: Decay every learning rate linearly to zero over the budget.
        max_grad_norm: The limit on the global norm of a gradient. None disables clipping.
        optimizer: A function from a learning rate to an optax transformation.
        torso: The hidden layers of the network that selects actions.
        critic_torso: The critic's hidden layers. None uses a second network like `torso`.
        shared_torso: Put both heads on `torso`, and on one recurrent layer.
        memory: A recurrent layer after each torso: an LSTM or a GRU.
        reset_memory: Reset the hidden state after each "episode", or also each "segment" of
            `num_steps`.
        state_dependent_std: Compute a Gaussian's standard deviation from the observation.
        normalize_observations: Standardise observations by their running mean and variance.
        normalize_rewards: Divide rewards by the running magnitude of their discounted sum.

    References:
        Williams, 1992, https://doi.org/10.1007/BF00992696
    """

    num_envs: int = fields.size(8)
    num_steps: int = fields.size(256)
    gamma: float = fields.coefficient(0.99, maximum=1)
    baseline: bool = fields.switch(True)
    value_coef: float = fields.coefficient(0.5)
    entropy_coef: float = fields.coefficient(0.01)

    learning_rate: float = fields.coefficient(3e-3)
    critic_learning_rate: float | None = fields.coefficient(None)
    anneal_learning_rate: bool = fields.switch(False)
    max_grad_norm: float | None = fields.coefficient(
        0.5, above=0, allow_infinite=True, optional=True
    )
    optimizer: fields.OptimizerFactory = fields.optimizer(optax.adam)

    torso: nn.Module = fields.module(MLP())
    critic_torso: nn.Module | None = fields.module(None)
    shared_torso: bool = fields.switch(False)
    memory: Recurrent | None = fields.memory()
    reset_memory: str = fields.choice("episode", "segment")
    state_dependent_std: bool = fields.switch(False)
    normalize_observations: bool = fields.switch(False)
    normalize_rewards: bool = fields.switch(True)

    @property
    def steps_per_iteration(self) -> int:
        """The steps of all environments in one iteration."""
        return self.num_envs * self.num_steps

    def validate(self, env: Env) -> Self:
        """Returns this agent with canonical field values, or raises `ConfigError`."""
        agent = super().validate(env)
        build_component(ActorCriticConfig, agent).validate()
        if env.time_limit is None:
            raise ConfigError("Reinforce needs a max_steps_in_episode that is not traced")
        if agent.reset_memory != "episode":
            raise ConfigError(
                "Reinforce learns from complete episodes, so reset_memory must be 'episode'"
            )
        return agent

    def list_inapplicable_fields(self, env: Env) -> tuple[str, ...]:
        """Returns the static fields that have no effect given the others."""
        names = build_component(ActorCriticConfig, self).list_inapplicable_fields(env)
        return names + (() if self.baseline else ("critic_torso", "shared_torso"))

    def build_network(self, env: Env) -> ActorCritic:
        """Returns the actor for the action space of `env`, and with `baseline` a critic."""
        network = build_component(ActorCriticConfig, self).build_network(env)
        if self.baseline:
            return network
        return network.clone(has_critic=False, critic_torso=None, critic_memory=None)

    def init_params(self, env: Env, key: PRNGKey) -> Params:
        """Returns the initial parameters. An override may add keys, which are trained too."""
        return actor_critic.init_actor_critic_params(env, self.build_network(env), key)

    def policy(self, env: Env, state: ReinforceState) -> ActorCriticPolicy:
        """Returns the policy with the parameters and the normalisation statistics of `state`."""
        params = compute_evaluation_params(state.params, state.optimizer_state)
        return actor_critic.build_actor_critic_policy(env, self.build_network(env), params, state)

    def init(self, env: Env, key: PRNGKey) -> ReinforceState:
        """Returns the initial training state, whose pending steps count as finished episodes."""
        run_key, params_key, env_key = jax.random.split(key, 3)
        params = self.init_params(env, params_key)
        memory = self.build_network(env).init_recurrent_state(self.num_envs)
        state = ReinforceState(
            key=run_key,
            params=params,
            optimizer_state=build_component(Optimizer, self).init(params),
            actors=Actors.start(env, env_key, self.num_envs, memory),
            observation_moments=normalization.init_observation_moments(
                env, self.normalize_observations
            ),
            reward_scaler=normalization.init_reward_scaler(self.num_envs, self.normalize_rewards),
            pending_steps=cast(Trajectory, None),
        )
        example = jax.eval_shape(lambda: self._collect_rollout(env, state, key)[1])
        steps = jax.tree.map(
            lambda array: jnp.zeros((env.time_limit, *array.shape[1:]), array.dtype),
            example.replace(extras=None),
        )
        return state.replace(pending_steps=steps.replace(terminated=~steps.terminated))

    def collect(
        self, env: Env, state: ReinforceState, key: PRNGKey
    ) -> tuple[ReinforceState, Trajectory, Metrics]:
        """Samples `[num_steps, num_envs]` steps, and prepends the pending ones.

        The batch's `extras` are false for the steps that an earlier update has used.
        """
        actors, new_steps, metrics = self._collect_rollout(env, state, key)
        is_unused = ~is_in_finished_episode(state.pending_steps.ended)
        batch = jax.tree.map(
            lambda *arrays: jnp.concatenate(arrays),
            state.pending_steps.replace(extras=is_unused),
            new_steps.replace(extras=jnp.ones_like(new_steps.ended)),
        )
        pending_steps = jax.tree.map(lambda x: x[self.num_steps :], batch.replace(extras=None))
        return state.replace(actors=actors, pending_steps=pending_steps), batch, metrics

    def compute_targets(
        self, env: Env, state: ReinforceState, batch: Trajectory
    ) -> AdvantageTargets:
        """Computes the returns minus the baseline, which also bootstraps a truncated episode.

        Args:
            env: The environment.
            state: The state before the update.
            batch: `[T, B]` steps, with the critic's values in `batch.extras.value`.

        Returns:
            The `[T, B]` advantages and value targets.
        """
        policy = self.build_policy(env, state, state.params)
        targets = actor_critic.estimate_advantages(policy, batch, self.gamma, gae_lambda=1.0)
        return targets if self.baseline else targets._replace(value=batch.extras.value)

    def compute_loss(
        self, env: Env, state: ReinforceState, inputs: ActorCriticInputs
    ) -> LossResult:
        """Computes the policy-gradient loss, the value loss and the entropy bonus.

        Args:
            env: The environment.
            state: The training state.
            inputs: The parameters, `B` examples, the network's outputs and the targets.

        Returns:
            The `[B]` losses, and metrics that are `[B]` or scalar.
        """
        distribution = make_action_distribution(env.action_space, inputs.outputs.action_outputs)
        return ops.actor_critic_loss(
            log_prob=distribution.log_prob(inputs.batch.action),
            entropy=distribution.entropy(),
            value=inputs.outputs.value,
            advantage=inputs.targets.advantage,
            value_target=inputs.targets.value,
            value_coef=self.value_coef,
            entropy_coef=self.entropy_coef,
        )

    def update(
        self, env: Env, state: ReinforceState, batch: Trajectory, key: PRNGKey
    ) -> tuple[ReinforceState, Metrics]:
        """Takes one gradient step on those of `[T, B]` steps whose episodes end within them."""
        batch = validate_batch(batch, env, state.actors.view.memory, (bool, ()))
        is_usable, new_steps = is_in_finished_episode(batch.ended), batch
        if batch.extras is not None:
            is_usable &= batch.extras
            new_steps = jax.tree.map(lambda array: array[-self.num_steps :], batch)
        state = normalization.update_reward_scale(state, new_steps, self.gamma)
        optimizer = build_component(Optimizer, self, progress=state.progress)
        step_count = is_usable.sum()
        weight = is_usable.ravel() * (is_usable.size / jnp.maximum(step_count, 1))

        def compute_mean_loss(params: Params) -> tuple[Array, dict[str, Array]]:
            steps = flatten_time(batch)
            outputs = self.build_policy(env, state, params).forward(steps.view, batch.ended)
            valued_batch = actor_critic.attach_outputs(batch, outputs.action_outputs, outputs.value)
            targets = flatten_time(self.compute_targets(env, state, valued_batch))
            result = self.compute_loss(env, state, LossInputs(params, steps, outputs, targets))
            return actor_critic.reshape_step_losses(result, batch.reward.shape, weight)

        grads, step_metrics = jax.grad(compute_mean_loss, has_aux=True)(state.params)
        learner, grad_norm = (
            Learner(state.params, state.optimizer_state),
            compute_global_norm(grads),
        )
        updated, means = optimizer.step(learner, grads, grad_norm, average_metrics(step_metrics))
        # Momentum would change the parameters even for a gradient of zero.
        learner = optax.tree.where(step_count > 0, updated, learner)
        state = state.replace(params=learner.params, optimizer_state=learner.optimizer_state)
        metrics: Metrics = {name: Mean(value, step_count > 0) for name, value in means.items()}
        metrics["learning_rate"] = optimizer.current_learning_rate
        return normalization.update_observation_stats(env, state, new_steps), metrics

    def _collect_rollout(
        self, env: Env, state: ReinforceState, key: PRNGKey
    ) -> tuple[Actors, Trajectory, Metrics]:
        policy = self.build_policy(env, state, state.params)
        act, initial_memory = policy.sample_actions, policy.initial_memory()
        return state.actors.play(env, act, key, self.num_steps, initial_memory)

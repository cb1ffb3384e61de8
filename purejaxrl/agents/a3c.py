"""The asynchronous advantage actor-critic, with gradients that arrive in round-robin order."""

import functools
from typing import Self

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
from purejaxrl.agents.components.exploration import WorkerExploration
from purejaxrl.agents.components.losses import LossInputs, LossResult, average_metrics
from purejaxrl.agents.components.optimization import Optimizer, compute_global_norm
from purejaxrl.agents.components.rollout import Actors
from purejaxrl.agents.components.schedule_free import compute_evaluation_params
from purejaxrl.agents.components.worker_history import HistoryBuffer, WorkerHistory
from purejaxrl.envs import Env, View
from purejaxrl.envs.trajectory import Trajectory, flatten_time, validate_batch
from purejaxrl.errors import ConfigError
from purejaxrl.metrics import Metrics
from purejaxrl.networks import (
    MLP,
    ActorCritic,
    ActorCriticOutputs,
    Recurrent,
    make_action_distribution,
)
from purejaxrl.policies.actor_critic import ActorCriticPolicy
from purejaxrl.type_aliases import Params, PRNGKey, RecurrentState


class A3CState(AgentState, kw_only=True):
    """The training state of `A3C`, in which `params` are the master's."""

    params: Params
    optimizer_state: optax.OptState
    actors: Actors
    observation_moments: normalization.ObservationMoments
    reward_scaler: normalization.RewardScaler | None
    episode_counts: Array  # [B], the episodes that each worker has finished
    recorded_steps: HistoryBuffer | None = None  # [record_steps, recorded workers, ...]
    recorded_losses: HistoryBuffer | None = None  # the same, with a row for each iteration
    worker_params: Params  # [B, ...], the master's parameters after each worker's last gradient


class A3C(Agent[A3CState, ActorCriticPolicy, Env], kw_only=True):
    """The advantage actor-critic with stale gradients, which a master applies one at a time.

    Each environment is a worker, with its own copy of the parameters.

    Attributes:
        num_envs: The number of parallel environments.
        num_steps: The steps that each environment takes in one iteration.
        gamma: The discount factor.
        gae_lambda: The trace decay of the advantage estimate. 1 gives n-step returns.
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
        exploring_workers: The indices of the environments that take epsilon-random actions.
        epsilon_start: The initial probability of a random action.
        epsilon_decay: The factor applied to that probability after each of a worker's episodes.
        epsilon_end: The final probability of a random action.
        recorded_workers: The indices of the environments whose steps and losses are kept.
        record_steps: The number of latest steps that is kept for each recorded worker.

    References:
        Mnih et al., 2016, https://arxiv.org/abs/1602.01783
    """

    num_envs: int = fields.size(16)
    num_steps: int = fields.size(20)
    gamma: float = fields.coefficient(0.99, maximum=1)
    gae_lambda: float = fields.coefficient(0.95, maximum=1)
    value_coef: float = fields.coefficient(0.5)
    entropy_coef: float = fields.coefficient(0.01)

    learning_rate: float = fields.coefficient(3e-4)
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

    exploring_workers: tuple[int, ...] = fields.indices()
    epsilon_start: float = fields.coefficient(0.5, maximum=1)
    epsilon_decay: float = fields.coefficient(0.99, maximum=1)
    epsilon_end: float = fields.coefficient(0.01, maximum=1)
    recorded_workers: tuple[int, ...] = fields.indices()
    record_steps: int = fields.size(10_000, maximum=2**30)

    @property
    def steps_per_iteration(self) -> int:
        """The steps of all environments in one iteration."""
        return self.num_envs * self.num_steps

    def validate(self, env: Env) -> Self:
        """Returns this agent with canonical field values, or raises `ConfigError`."""
        agent = super().validate(env)
        build_component(ActorCriticConfig, agent).validate()
        build_component(WorkerExploration, agent).validate()
        build_component(WorkerHistory, agent).validate()
        return agent

    def list_inapplicable_fields(self, env: Env) -> tuple[str, ...]:
        """Returns the static fields that have no effect given the others."""
        names = build_component(ActorCriticConfig, self).list_inapplicable_fields(env)
        return names + build_component(WorkerHistory, self).list_inapplicable_fields()

    def build_network(self, env: Env) -> ActorCritic:
        """Returns the actor and the critic for the action space of `env`."""
        return build_component(ActorCriticConfig, self).build_network(env)

    def init_params(self, env: Env, key: PRNGKey) -> Params:
        """Returns the initial parameters. An override may add keys, which are trained too."""
        return actor_critic.init_actor_critic_params(env, self.build_network(env), key)

    def policy(self, env: Env, state: A3CState) -> ActorCriticPolicy:
        """Returns the policy with the parameters and the normalisation statistics of `state`."""
        params = compute_evaluation_params(state.params, state.optimizer_state)
        return actor_critic.build_actor_critic_policy(env, self.build_network(env), params, state)

    def init(self, env: Env, key: PRNGKey) -> A3CState:
        """Returns the initial training state, in which every worker has the master's parameters."""
        run_key, params_key, env_key = jax.random.split(key, 3)
        params = self.init_params(env, params_key)
        memory = self.build_network(env).init_recurrent_state(self.num_envs)
        state = A3CState(
            key=run_key,
            params=params,
            optimizer_state=build_component(Optimizer, self).init(params),
            actors=Actors.start(env, env_key, self.num_envs, memory),
            observation_moments=normalization.init_observation_moments(
                env, self.normalize_observations
            ),
            reward_scaler=normalization.init_reward_scaler(self.num_envs, self.normalize_rewards),
            episode_counts=jnp.zeros(self.num_envs, jnp.int32),
            worker_params=jax.tree.map(lambda x: jax.lax.broadcast(x, [self.num_envs]), params),
        )
        if not self.recorded_workers:
            return state
        example = jax.eval_shape(lambda: self.collect(env, state, key)[1])
        return build_component(WorkerHistory, self).allocate(env, state, example)

    def collect(
        self, env: Env, state: A3CState, key: PRNGKey
    ) -> tuple[A3CState, Trajectory, Metrics]:
        """Samples `[num_steps, num_envs]` steps, each worker with its own parameters."""
        policy = self.build_policy(env, state, state.params)
        exploration = build_component(WorkerExploration, self)

        def forward_worker(params: Params, view: View) -> ActorCriticOutputs:
            outputs = policy.replace(params=params).forward(jax.tree.map(lambda x: x[None], view))
            return jax.tree.map(lambda x: x[0], outputs)

        def act(views: View, key: PRNGKey) -> tuple[Array, Array, RecurrentState]:
            outputs = jax.vmap(forward_worker)(state.worker_params, views)
            return exploration.sample_actions(env, outputs, views, state.episode_counts, key)

        actors, batch, metrics = state.actors.play(
            env, act, key, self.num_steps, policy.initial_memory(), self.reset_memory
        )
        metrics |= exploration.compute_metrics(state.episode_counts)
        state = build_component(WorkerHistory, self).add_rollout(env, state, batch)
        return state.replace(actors=actors), batch, metrics

    def compute_targets(self, env: Env, state: A3CState, batch: Trajectory) -> AdvantageTargets:
        """Computes generalised advantage estimates for one worker.

        Args:
            env: The environment.
            state: The state before the update, with the worker's parameters as `params`.
            batch: The worker's `[T, 1]` steps, with its critic's values in `batch.extras.value`.

        Returns:
            The `[T, 1]` advantages and value targets.
        """
        policy = self.build_policy(env, state, state.params)
        return actor_critic.estimate_advantages(policy, batch, self.gamma, self.gae_lambda)

    def compute_loss(self, env: Env, state: A3CState, inputs: ActorCriticInputs) -> LossResult:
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
        self, env: Env, state: A3CState, batch: Trajectory, key: PRNGKey
    ) -> tuple[A3CState, Metrics]:
        """Applies the gradient of each column of `[T, num_envs]` steps, in the workers' order."""
        batch = validate_batch(batch, env, state.actors.view.memory)
        if (column_count := batch.reward.shape[1]) != self.num_envs:
            raise ConfigError(
                f"batch has {column_count} columns, and num_envs={self.num_envs} workers"
            )
        state = normalization.update_reward_scale(state, batch, self.gamma)
        optimizer = build_component(Optimizer, self, progress=state.progress)

        def compute_mean_loss(params: Params, batch: Trajectory) -> tuple[Array, dict[str, Array]]:
            worker_state = state.replace(params=jax.lax.stop_gradient(params))
            steps = flatten_time(batch)
            outputs = self.build_policy(env, state, params).forward(steps.view, batch.ended)
            valued_batch = actor_critic.attach_outputs(batch, outputs.action_outputs, outputs.value)
            targets = flatten_time(self.compute_targets(env, worker_state, valued_batch))
            inputs = LossInputs(params, steps, outputs, targets)
            result = self.compute_loss(env, worker_state, inputs)
            return actor_critic.reshape_step_losses(result, batch.reward.shape)

        def apply_gradient(
            state: A3CState, arrival: tuple[Array, Params, Array]
        ) -> tuple[A3CState, None]:
            worker_index, grads, grad_norm = arrival
            state, _ = optimizer.update_state(state, grads, grad_norm)
            # In place, since stacking the scan's outputs would allocate and fill a second copy.
            store = functools.partial(
                jax.lax.dynamic_update_index_in_dim, index=worker_index, axis=0
            )
            worker_params = jax.tree.map(store, state.worker_params, state.params)
            return state.replace(worker_params=worker_params), None

        compute_gradients = jax.vmap(jax.grad(compute_mean_loss, has_aux=True), (0, 1), (0, 1))
        columns = jax.tree.map(lambda array: array[:, :, None], batch)
        grads, step_metrics = compute_gradients(state.worker_params, columns)
        # With the norms computed before the loop, each step reads its gradient once and in place.
        grad_norms = jax.vmap(compute_global_norm)(grads)
        arrivals = jnp.arange(self.num_envs), grads, grad_norms
        state, _ = jax.lax.scan(apply_gradient, state, arrivals)

        step_metrics = {name: values[..., 0] for name, values in step_metrics.items()}
        state = build_component(WorkerHistory, self).add_losses(state, step_metrics)
        return normalization.update_observation_stats(env, state, batch), {
            **average_metrics(step_metrics),
            "grad_norm": grad_norms.mean(),
            "learning_rate": optimizer.current_learning_rate,
        }

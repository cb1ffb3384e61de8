"""The synchronous advantage actor-critic."""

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
    RolloutOutputs,
)
from purejaxrl.agents.components.exploration import WorkerExploration
from purejaxrl.agents.components.kernel_stages import KernelStages, TargetFunction
from purejaxrl.agents.components.losses import LossInputs, LossResult, average_metrics
from purejaxrl.agents.components.optimization import Learner, Optimizer
from purejaxrl.agents.components.rollout import Actors
from purejaxrl.agents.components.schedule_free import compute_evaluation_params
from purejaxrl.agents.components.worker_history import HistoryBuffer, WorkerHistory
from purejaxrl.envs import Env, View
from purejaxrl.envs.trajectory import Trajectory, flatten_time, validate_batch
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


class A2CState(AgentState, kw_only=True):
    """The training state of `A2C`."""

    params: Params
    optimizer_state: optax.OptState
    actors: Actors
    observation_moments: normalization.ObservationMoments
    reward_scaler: normalization.RewardScaler | None
    episode_counts: Array  # [B], the episodes that each worker has finished
    recorded_steps: HistoryBuffer | None = None  # [record_steps, recorded workers, ...]
    recorded_losses: HistoryBuffer | None = None  # the same, with a row for each iteration


class A2C(Agent[A2CState, ActorCriticPolicy, Env], kw_only=True):
    """The advantage actor-critic, with one gradient step on all environments' rollouts.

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
        kernels: "triton" for fused GPU kernels, "xla" for none, or "auto" for those verified to be
            correct and faster on this kind of device. A saved run does not record it.

    References:
        Mnih et al., 2016, https://arxiv.org/abs/1602.01783
    """

    num_envs: int = fields.size(16)
    num_steps: int = fields.size(10)
    gamma: float = fields.coefficient(0.99, maximum=1)
    gae_lambda: float = fields.coefficient(0.95, maximum=1)
    value_coef: float = fields.coefficient(0.5)
    entropy_coef: float = fields.coefficient(0.01)

    learning_rate: float = fields.coefficient(1e-3)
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
    kernels: str = fields.implementation("auto", "xla", "triton")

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

    def policy(self, env: Env, state: A2CState) -> ActorCriticPolicy:
        """Returns the policy with the parameters and the normalisation statistics of `state`."""
        params = compute_evaluation_params(state.params, state.optimizer_state)
        return actor_critic.build_actor_critic_policy(env, self.build_network(env), params, state)

    def init(self, env: Env, key: PRNGKey) -> A2CState:
        """Returns the initial training state."""
        run_key, params_key, env_key = jax.random.split(key, 3)
        params = self.init_params(env, params_key)
        memory = self.build_network(env).init_recurrent_state(self.num_envs)
        state = A2CState(
            key=run_key,
            params=params,
            optimizer_state=build_component(Optimizer, self).init(params),
            actors=Actors.start(env, env_key, self.num_envs, memory),
            observation_moments=normalization.init_observation_moments(
                env, self.normalize_observations
            ),
            reward_scaler=normalization.init_reward_scaler(self.num_envs, self.normalize_rewards),
            episode_counts=jnp.zeros(self.num_envs, jnp.int32),
        )
        if not self.recorded_workers:
            return state
        example = jax.eval_shape(lambda: self.collect(env, state, key)[1])
        return build_component(WorkerHistory, self).allocate(env, state, example)

    def collect(
        self, env: Env, state: A2CState, key: PRNGKey
    ) -> tuple[A2CState, Trajectory, Metrics]:
        """Samples `[num_steps, num_envs]` steps, whose `extras` are the policy's outputs."""
        policy = self.build_policy(env, state, state.params)
        exploration = build_component(WorkerExploration, self)

        def act(views: View, key: PRNGKey) -> tuple[Array, Array, RecurrentState]:
            outputs = policy.forward(views)
            return exploration.sample_actions(env, outputs, views, state.episode_counts, key)

        # The rollout kernel samples from the policy alone.
        stages = KernelStages("xla" if self.exploring_workers else self.kernels, policy)
        actors, batch, metrics = stages.collect_rollout(
            env, state.actors, key, self.num_steps, self.reset_memory, act
        )
        metrics |= exploration.compute_metrics(state.episode_counts)
        state = build_component(WorkerHistory, self).add_rollout(env, state, batch)
        return state.replace(actors=actors), batch, metrics

    def compute_targets(self, env: Env, state: A2CState, batch: Trajectory) -> AdvantageTargets:
        """Computes generalised advantage estimates.

        Args:
            env: The environment.
            state: The state before the update.
            batch: `[T, B]` steps, with the critic's values in `batch.extras.value`.

        Returns:
            The `[T, B]` advantages and value targets.
        """
        stages = KernelStages(self.kernels, self.build_policy(env, state, state.params))
        return actor_critic.estimate_advantages(
            stages.policy, batch, self.gamma, self.gae_lambda, lambda x: stages.forward(x).value
        )

    def compute_loss(self, env: Env, state: A2CState, inputs: ActorCriticInputs) -> LossResult:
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
        self, env: Env, state: A2CState, batch: Trajectory, key: PRNGKey
    ) -> tuple[A2CState, Metrics]:
        """Takes one gradient step on `[T, B]` steps, which count as the current policy's."""
        batch = validate_batch(batch, env, state.actors.view.memory)
        state = normalization.update_reward_scale(state, batch, self.gamma)
        optimizer = build_component(Optimizer, self, progress=state.progress)

        def estimate_targets(outputs: ActorCriticOutputs | RolloutOutputs) -> AdvantageTargets:
            valued_batch = actor_critic.attach_outputs(batch, outputs.action_outputs, outputs.value)
            return flatten_time(self.compute_targets(env, state, valued_batch))

        def compute_losses(
            params: Params, steps: Trajectory, get_targets: TargetFunction[AdvantageTargets]
        ) -> LossResult:
            ended = None if steps.view.memory is None else batch.ended
            outputs = self.build_policy(env, state, params).forward(steps.view, ended)
            inputs = LossInputs(params, steps, outputs, get_targets(outputs))
            return self.compute_loss(env, state, inputs)

        stages = KernelStages(self.kernels, self.build_policy(env, state, state.params))
        learner = Learner(state.params, state.optimizer_state)
        learner, grad_norm, step_metrics = stages.learn_from_rollout(
            compute_losses, estimate_targets, optimizer, learner, batch
        )
        state = state.replace(params=learner.params, optimizer_state=learner.optimizer_state)
        state = build_component(WorkerHistory, self).add_losses(state, step_metrics)
        return normalization.update_observation_stats(env, state, batch), {
            **average_metrics(step_metrics),
            "grad_norm": grad_norm,
            "learning_rate": optimizer.current_learning_rate,
        }

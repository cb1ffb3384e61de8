"""Parallelised Q-networks."""

from typing import Self

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax import Array

from purejaxrl import ops
from purejaxrl.agents import fields
from purejaxrl.agents.base import Agent, AgentState
from purejaxrl.agents.components import build_component, normalization
from purejaxrl.agents.components.exploration import QExploration, get_exploration_metrics
from purejaxrl.agents.components.kernel_stages import KernelStages
from purejaxrl.agents.components.losses import (
    LossInputs,
    LossResult,
    average_metrics,
    validate_loss,
)
from purejaxrl.agents.components.minibatches import MinibatchSampler
from purejaxrl.agents.components.optimization import Learner, Optimizer
from purejaxrl.agents.components.rollout import Actors, compute_next_values
from purejaxrl.agents.components.schedule_free import compute_evaluation_params
from purejaxrl.envs import Env, View
from purejaxrl.envs.trajectory import Trajectory, flatten_time, validate_batch
from purejaxrl.metrics import Metrics
from purejaxrl.networks import CNN, MLP, QNetwork, QOutputs, Recurrent, init_params
from purejaxrl.policies.q_value import QNetworkPolicy
from purejaxrl.type_aliases import Params, PRNGKey


class PQNState(AgentState, kw_only=True):
    """The training state of `PQN`."""

    params: Params
    optimizer_state: optax.OptState
    actors: Actors
    observation_moments: normalization.ObservationMoments


class PQN(Agent[PQNState, QNetworkPolicy, Env], kw_only=True):
    """Q(lambda) with layer normalisation, and no replay buffer or target network.

    Attributes:
        num_envs: The number of parallel environments.
        num_steps: The steps that each environment takes in one iteration.
        num_epochs: The passes over each rollout.
        num_minibatches: The gradient steps in each pass. 1 gives full-batch updates.
        gamma: The discount factor.
        q_lambda: The trace decay of the return. 0 gives one-step targets.
        exploration: "epsilon" for epsilon-greedy, or "softmax" over the action values.
        epsilon_start: The initial probability of a random action.
        epsilon_end: The final probability of a random action.
        temperature: The initial temperature of softmax exploration.
        temperature_end: The final temperature. None keeps it constant.
        exploration_decay: The schedule of epsilon or the temperature: "linear" or "geometric".
        exploration_fraction: The fraction of the budget that this schedule spans.
        learning_rate: The optimiser's learning rate.
        anneal_learning_rate: Decay every learning rate linearly to zero over the budget.
        max_grad_norm: The limit on the global norm of a gradient. None disables clipping.
        optimizer: A function from a learning rate to an optax transformation.
        torso: The hidden layers of the network that selects actions.
        layer_norm: Normalise each layer of an MLP or CNN. Any other torso is unchanged.
        dueling: Learn the state value and the advantages with separate heads.
        memory: A recurrent layer after each torso: an LSTM or a GRU.
        reset_memory: Reset the hidden state after each "episode", or also each "segment" of
            `num_steps`.
        normalize_observations: Standardise observations by their running mean and variance.
        kernels: "triton" for fused GPU kernels, "xla" for none, or "auto" for those verified to be
            correct and faster on this kind of device. A saved run does not record it.

    References:
        Gallici et al., 2025, https://arxiv.org/abs/2407.04811
    """

    num_envs: int = fields.size(32)
    num_steps: int = fields.size(32)
    num_epochs: int = fields.size(4)
    num_minibatches: int = fields.size(8)
    gamma: float = fields.coefficient(0.99, maximum=1)
    q_lambda: float = fields.coefficient(0.65, maximum=1)

    exploration: str = fields.choice("epsilon", "softmax")
    epsilon_start: float = fields.coefficient(1.0, maximum=1)
    epsilon_end: float = fields.coefficient(0.05, maximum=1)
    temperature: float = fields.coefficient(1.0, above=0)
    temperature_end: float | None = fields.coefficient(None, above=0)
    exploration_decay: str = fields.choice("linear", "geometric")
    exploration_fraction: float = fields.coefficient(0.2, maximum=1)

    learning_rate: float = fields.coefficient(1e-3)
    anneal_learning_rate: bool = fields.switch(False)
    max_grad_norm: float | None = fields.coefficient(
        10.0, above=0, allow_infinite=True, optional=True
    )
    optimizer: fields.OptimizerFactory = fields.optimizer(optax.adam)

    torso: nn.Module = fields.module(MLP(activation="relu"))
    layer_norm: bool = fields.switch(True)
    dueling: bool = fields.switch(False)
    memory: Recurrent | None = fields.memory()
    reset_memory: str = fields.choice("episode", "segment")
    normalize_observations: bool = fields.switch(False)
    kernels: str = fields.implementation("auto", "xla", "triton")

    @property
    def steps_per_iteration(self) -> int:
        """The steps of all environments in one iteration."""
        return self.num_envs * self.num_steps

    def validate(self, env: Env) -> Self:
        """Returns this agent with canonical field values, or raises `ConfigError`."""
        agent = super().validate(env)
        build_component(QExploration, agent).validate(env, type(self).__name__)
        build_component(MinibatchSampler, agent).validate(agent.num_steps, agent.num_envs)
        return agent

    def list_inapplicable_fields(self, env: Env) -> tuple[str, ...]:
        """Returns the static fields that have no effect given the others."""
        return ("reset_memory",) if self.memory is None else ()

    def build_network(self, env: Env) -> QNetwork:
        """Returns the Q-network for the action space of `env`."""
        torso = self.torso
        if self.layer_norm and isinstance(torso, MLP | CNN):
            torso = torso.clone(layer_norm=True)
        return QNetwork(torso, env.action_space.size, dueling=self.dueling, memory=self.memory)

    def init_params(self, env: Env, key: PRNGKey) -> Params:
        """Returns the initial parameters. An override may add keys, which are trained too."""
        network, inputs = self.build_network(env), normalization.make_example_inputs(env)
        return init_params(network, key, inputs, network.init_recurrent_state(1))

    def policy(self, env: Env, state: PQNState) -> QNetworkPolicy:
        """Returns the policy with the parameters, statistics and exploration rates of `state`."""
        params = compute_evaluation_params(state.params, state.optimizer_state)
        rates = build_component(QExploration, self).compute_rates(state.progress)
        return QNetworkPolicy(
            observation_space=env.observation_space,
            action_space=env.action_space,
            epsilon=rates.epsilon,
            temperature=rates.temperature,
            network=self.build_network(env),
            params=params,
            observation_moments=state.observation_moments,
        )

    def init(self, env: Env, key: PRNGKey) -> PQNState:
        """Returns the initial training state."""
        run_key, params_key, env_key = jax.random.split(key, 3)
        params = self.init_params(env, params_key)
        memory = self.build_network(env).init_recurrent_state(self.num_envs)
        return PQNState(
            key=run_key,
            params=params,
            optimizer_state=build_component(Optimizer, self).init(params),
            actors=Actors.start(env, env_key, self.num_envs, memory),
            observation_moments=normalization.init_observation_moments(
                env, self.normalize_observations
            ),
        )

    def collect(
        self, env: Env, state: PQNState, key: PRNGKey
    ) -> tuple[PQNState, Trajectory, Metrics]:
        """Explores for `[num_steps, num_envs]` steps, whose `extras` are the maximum Q-values."""
        policy = self.build_policy(env, state, state.params)
        actors, batch, metrics = KernelStages(self.kernels, policy).collect_rollout(
            env, state.actors, key, self.num_steps, self.reset_memory
        )
        return state.replace(actors=actors), batch, metrics | get_exploration_metrics(policy)

    def compute_targets(self, env: Env, state: PQNState, batch: Trajectory) -> Array:
        """Computes lambda-returns that bootstrap from the maximum Q-value, once for each rollout.

        Args:
            env: The environment.
            state: The state before the update.
            batch: `[T, B]` steps. Their `extras`, if any, are the maximum Q-values of the views.

        Returns:
            The `[T, B]` targets.
        """
        stages = KernelStages(self.kernels, self.build_policy(env, state, state.params))

        def compute_max_values(views: View) -> Array:
            return stages.apply_network(lambda: stages.policy.compute_q_values(views)).max(axis=1)

        if batch.extras is None:
            next_value = jax.lax.map(compute_max_values, batch.final_view)
        else:
            next_value = compute_next_values(compute_max_values, batch, batch.extras)
        return ops.lambda_returns(
            batch.reward, next_value, batch.terminated, batch.truncated, self.gamma, self.q_lambda
        )

    def compute_loss(
        self, env: Env, state: PQNState, inputs: LossInputs[Trajectory, QOutputs, Array]
    ) -> LossResult:
        """Computes half the squared error of the Q-value of each action taken.

        Args:
            env: The environment.
            state: The training state.
            inputs: The parameters, `B` examples, the network's outputs and the targets.

        Returns:
            The `[B]` losses, and metrics that are `[B]` or scalar.
        """
        q_value = ops.at_actions(inputs.outputs.action_outputs[..., 0], inputs.batch.action)
        return optax.l2_loss(q_value, inputs.targets), {"mean_q": q_value}

    def update(
        self, env: Env, state: PQNState, batch: Trajectory, key: PRNGKey
    ) -> tuple[PQNState, Metrics]:
        """Takes `num_epochs * num_minibatches` gradient steps on `[T, B]` steps."""
        batch = validate_batch(batch, env, state.actors.view.memory, (jnp.float32, ()))
        examples = flatten_time((batch, self.compute_targets(env, state, batch)))
        indices = build_component(MinibatchSampler, self).sample_indices(key, batch.reward.shape)
        optimizer = build_component(Optimizer, self, progress=state.progress)

        def compute_losses(params: Params, minibatch: tuple[Trajectory, Array]) -> LossResult:
            steps, targets = minibatch
            ended = steps.ended.reshape(len(batch.reward), -1) if self.memory else None
            outputs = self.build_policy(env, state, params).forward(steps.view, ended)
            result = self.compute_loss(env, state, LossInputs(params, steps, outputs, targets))
            losses, metrics = validate_loss(result, len(steps.reward))
            return losses, metrics | {"loss": losses}

        stages = KernelStages(self.kernels, self.build_policy(env, state, state.params))
        learner = Learner(state.params, state.optimizer_state)
        learner, history = stages.scan_minibatches(
            compute_losses, optimizer.step, learner, examples, indices
        )
        state = state.replace(params=learner.params, optimizer_state=learner.optimizer_state)
        # Last, so that the loss normalises each observation as the targets did.
        state = normalization.update_observation_stats(env, state, batch)
        return state, {**average_metrics(history), "learning_rate": optimizer.current_learning_rate}

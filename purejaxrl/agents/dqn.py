"""Deep Q-networks."""

from typing import Self

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax import Array

from purejaxrl import ops
from purejaxrl.agents import fields
from purejaxrl.agents.base import Agent, AgentState
from purejaxrl.agents.components import build_component, normalization, target_network
from purejaxrl.agents.components.exploration import QExploration, get_exploration_metrics
from purejaxrl.agents.components.kernel_stages import KernelStages
from purejaxrl.agents.components.losses import LossInputs, LossResult
from purejaxrl.agents.components.minibatches import split_minibatches
from purejaxrl.agents.components.optimization import Optimizer, accumulate_gradients
from purejaxrl.agents.components.replay import MAX_STEPS, Replay, average_td_losses, scan_updates
from purejaxrl.agents.components.rollout import Actors
from purejaxrl.agents.components.schedule_free import compute_evaluation_params
from purejaxrl.envs import Env
from purejaxrl.envs.trajectory import Trajectory
from purejaxrl.metrics import Metrics
from purejaxrl.networks import MLP, QNetwork, QOutputs, init_params
from purejaxrl.policies.q_value import QNetworkPolicy
from purejaxrl.replay import ReplayBuffer, SumTreePriorities, Transitions
from purejaxrl.type_aliases import Params, PRNGKey


class DQNState(AgentState, kw_only=True):
    """The training state of `DQN`. `target_params` is None without a target network."""

    params: Params
    optimizer_state: optax.OptState
    actors: Actors
    observation_moments: normalization.ObservationMoments
    target_params: Params
    steps_since_target_update: Array  # [], in gradient steps
    warmup_steps_remaining: Array  # [], the random steps to take before learning
    replay: ReplayBuffer
    priorities: SumTreePriorities | None


class DQN(Agent[DQNState, QNetworkPolicy, Env], kw_only=True):
    """Deep Q-learning from replay, optionally double, dueling, n-step and prioritised.

    Attributes:
        num_envs: The number of parallel environments.
        num_steps: The steps that each environment takes in one iteration.
        gamma: The discount factor.
        loss: "squared" for half the squared TD error, or "huber".
        huber_delta: The TD error beyond which the Huber loss is linear.
        double: Select the next action with the online network, as in double DQN.
        target_network: Bootstrap from a target network.
        target_period: The gradient steps between target updates.
        target_tau: The Polyak step size of a target update. 1 copies the online network.
        exploration: "epsilon" for epsilon-greedy, or "softmax" over the action values.
        epsilon_start: The initial probability of a random action.
        epsilon_end: The final probability of a random action.
        temperature: The initial temperature of softmax exploration.
        temperature_end: The final temperature. None keeps it constant.
        exploration_decay: The schedule of epsilon or the temperature: "linear" or "geometric".
        exploration_fraction: The fraction of the budget that this schedule spans.
        buffer_size: The capacity of the replay buffer, in steps.
        batch_size: The examples in one minibatch.
        learning_starts: The random steps to take before the first gradient step.
        num_updates: The gradient steps in one iteration.
        n_step: The number of rewards to sum before bootstrapping.
        prioritized: Sample transitions by their TD errors, with importance weights.
        priority_exponent: The exponent that turns a TD error into a priority.
        importance_exponent: The initial exponent of the importance weights. It rises linearly to 1.
        keep_best_episodes: When the buffer is full, evict the episode with the lowest return.
        accumulate_batches: The minibatches whose gradients one step averages.
        learning_rate: The optimiser's learning rate.
        anneal_learning_rate: Decay every learning rate linearly to zero over the budget.
        max_grad_norm: The limit on the global norm of a gradient. None disables clipping.
        optimizer: A function from a learning rate to an optax transformation.
        torso: The hidden layers of the network that selects actions.
        dueling: Learn the state value and the advantages with separate heads.
        normalize_observations: Standardise observations by their running mean and variance.
        kernels: "triton" for fused GPU kernels, "xla" for none, or "auto" for those verified to be
            correct and faster on this kind of device. A saved run does not record it.

    References:
        Mnih et al., 2015, https://doi.org/10.1038/nature14236
    """

    num_envs: int = fields.size(8)
    num_steps: int = fields.size(1)
    gamma: float = fields.coefficient(0.99, maximum=1)
    loss: str = fields.choice("squared", "huber")
    huber_delta: float = fields.coefficient(1.0, above=0)
    double: bool = fields.switch(True)
    target_network: bool = fields.switch(True)
    target_period: int = fields.count(100)
    target_tau: float = fields.coefficient(1.0, above=0, maximum=1)

    exploration: str = fields.choice("epsilon", "softmax")
    epsilon_start: float = fields.coefficient(1.0, maximum=1)
    epsilon_end: float = fields.coefficient(0.05, maximum=1)
    temperature: float = fields.coefficient(1.0, above=0)
    temperature_end: float | None = fields.coefficient(None, above=0)
    exploration_decay: str = fields.choice("linear", "geometric")
    exploration_fraction: float = fields.coefficient(0.2, maximum=1)

    buffer_size: int = fields.size(100_000, maximum=MAX_STEPS)
    batch_size: int = fields.size(128)
    learning_starts: int = fields.size(2000, minimum=0, maximum=MAX_STEPS)
    num_updates: int = fields.size(1)
    n_step: int = fields.size(1)
    prioritized: bool = fields.switch(False)
    priority_exponent: float = fields.coefficient(0.6, maximum=1)
    importance_exponent: float = fields.coefficient(0.4, maximum=1)
    keep_best_episodes: bool = fields.switch(False)
    accumulate_batches: int = fields.size(1)

    learning_rate: float = fields.coefficient(1e-3)
    anneal_learning_rate: bool = fields.switch(False)
    max_grad_norm: float | None = fields.coefficient(
        10.0, above=0, allow_infinite=True, optional=True
    )
    optimizer: fields.OptimizerFactory = fields.optimizer(optax.adam)

    torso: nn.Module = fields.module(MLP(activation="relu"))
    dueling: bool = fields.switch(False)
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
        build_component(Replay, agent).validate(env)
        return agent

    def check_budget(self, env_steps: int) -> None:
        """Raises `ConfigError` if a new run would end within the warm-up."""
        build_component(Replay, self).check_budget(env_steps)

    def build_network(self, env: Env) -> QNetwork:
        """Returns the Q-network for the action space of `env`."""
        return QNetwork(self.torso, env.action_space.size, dueling=self.dueling)

    def init_params(self, env: Env, key: PRNGKey) -> Params:
        """Returns the initial parameters. An override may add keys, which are trained too."""
        return init_params(self.build_network(env), key, normalization.make_example_inputs(env))

    def policy(self, env: Env, state: DQNState) -> QNetworkPolicy:
        """Returns the policy with the parameters, statistics and exploration rates of `state`."""
        params = compute_evaluation_params(state.params, state.optimizer_state)
        is_warmup = state.warmup_steps_remaining > 0
        rates = build_component(QExploration, self).compute_rates(state.progress, is_warmup)
        return QNetworkPolicy(
            observation_space=env.observation_space,
            action_space=env.action_space,
            epsilon=rates.epsilon,
            temperature=rates.temperature,
            network=self.build_network(env),
            params=params,
            observation_moments=state.observation_moments,
        )

    def init(self, env: Env, key: PRNGKey) -> DQNState:
        """Returns the initial training state, with an empty replay buffer."""
        run_key, params_key, env_key = jax.random.split(key, 3)
        params = self.init_params(env, params_key)
        actors, replay = Actors.start(env, env_key, self.num_envs), build_component(Replay, self)
        return DQNState(
            key=run_key,
            params=params,
            optimizer_state=build_component(Optimizer, self).init(params),
            actors=actors,
            observation_moments=normalization.init_observation_moments(
                env, self.normalize_observations
            ),
            target_params=params if self.target_network else None,
            steps_since_target_update=jnp.int32(0),
            warmup_steps_remaining=jnp.int32(self.learning_starts),
            replay=replay.init_buffer(env, actors.view),
            priorities=replay.init_priorities(),
        )

    def collect(
        self, env: Env, state: DQNState, key: PRNGKey
    ) -> tuple[DQNState, Transitions, Metrics]:
        """Explores, stores the steps, and samples the minibatches of this iteration."""
        rollout_key, sample_key = jax.random.split(key)
        policy, replay = self.build_policy(env, state, state.params), build_component(Replay, self)
        actors, steps, metrics = KernelStages(self.kernels, policy).collect_rollout(
            env, state.actors, rollout_key, self.num_steps
        )
        metrics |= get_exploration_metrics(policy)
        state, replay_metrics = replay.store(env, state.replace(actors=actors), steps)
        return state, replay.sample(state, sample_key), metrics | replay_metrics

    def compute_targets(self, env: Env, state: DQNState, batch: Transitions) -> Array:
        """Computes `reward + discount * Q_target(next observation, best next action)`.

        Args:
            env: The environment.
            state: The state before the gradient step.
            batch: `[B]` n-step transitions.

        Returns:
            The `[B]` TD targets.
        """
        online = self.build_policy(env, state, state.params)
        next_outputs = target_network.compute_greedy_target_outputs(
            online, state.target_params, batch.final_view, self.double
        )
        return ops.td_targets(batch.reward, next_outputs[:, 0], batch.terminated, batch.discount)

    def compute_loss(
        self, env: Env, state: DQNState, inputs: LossInputs[Transitions, QOutputs, Array]
    ) -> LossResult:
        """Computes the squared or Huber loss of the TD error.

        Args:
            env: The environment.
            state: The training state.
            inputs: The parameters, `B` transitions, the network's outputs and the targets.

        Returns:
            The `[B]` losses before importance weighting, and metrics that are `[B]` or scalar. The
            metric "td_error" sets the replay priorities and is not logged.
        """
        q_value = ops.at_actions(inputs.outputs.action_outputs, inputs.batch.action)[:, 0]
        td_error = q_value - inputs.targets
        metrics = {"td_error": td_error, "mean_q": q_value}
        if self.loss == "huber":
            return optax.huber_loss(td_error, delta=self.huber_delta), metrics
        return optax.l2_loss(td_error), metrics

    def update(
        self, env: Env, state: DQNState, batch: Transitions | Trajectory, key: PRNGKey
    ) -> tuple[DQNState, Metrics]:
        """Takes `num_updates` gradient steps on equal parts of `batch`, after the warm-up.

        Passing a `Trajectory` ends the warm-up.
        """
        replay = build_component(Replay, self)
        state, batch = replay.prepare_batch(env, state, batch)
        optimizer = build_component(Optimizer, self, progress=state.progress)

        def compute_losses(state: DQNState, params: Params, minibatch: Transitions) -> LossResult:
            targets = self.compute_targets(env, state, minibatch)
            outputs = self.build_policy(env, state, params).forward(minibatch.view)
            return self.compute_loss(env, state, LossInputs(params, minibatch, outputs, targets))

        def apply_gradients(
            state: DQNState, grads: Params, grad_norm: Array | None, metrics: dict[str, Array]
        ) -> tuple[DQNState, Metrics]:
            state, grad_norm = optimizer.update_state(state, grads, grad_norm)
            state, is_synced = target_network.update_target_params(
                state, state.params, self.target_period, self.target_tau
            )
            return state, {**metrics, "grad_norm": grad_norm, "target_syncs": is_synced}

        def take_step(state: DQNState, minibatch: Transitions) -> tuple[DQNState, Metrics]:
            grads, metrics = accumulate_gradients(
                lambda params, part: average_td_losses(compute_losses(state, params, part), part),
                state.params,
                minibatch,
                self.accumulate_batches,
            )
            return apply_gradients(state, grads, None, metrics)

        def learn(state: DQNState) -> tuple[DQNState, Metrics]:
            return scan_updates(take_step, state, split_minibatches(batch, self.num_updates))

        stages = KernelStages(self.kernels, self.build_policy(env, state, state.params))
        state, metrics = stages.learn_from_replay(
            replay, compute_losses, apply_gradients, learn, state, batch
        )
        return state, metrics | {"learning_rate": optimizer.current_learning_rate}

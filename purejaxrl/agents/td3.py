"""Twin delayed DDPG, and DDPG as a special case of it."""

import functools
from typing import Self

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax import Array

from purejaxrl import ops
from purejaxrl._jax.tracing import are_concrete
from purejaxrl.agents import fields
from purejaxrl.agents.base import Agent, AgentState
from purejaxrl.agents.components import (
    build_component,
    continuous_control,
    normalization,
    target_network,
)
from purejaxrl.agents.components.continuous_control import (
    ActorInputs,
    CriticInputs,
    GroupOptimizer,
    NoisyTransitions,
)
from purejaxrl.agents.components.exploration import collect_noisy_rollout
from purejaxrl.agents.components.losses import LossResult
from purejaxrl.agents.components.minibatches import split_minibatches
from purejaxrl.agents.components.optimization import Optimizer
from purejaxrl.agents.components.replay import MAX_STEPS, Replay, scan_updates
from purejaxrl.agents.components.rollout import Actors
from purejaxrl.envs import Env
from purejaxrl.envs.trajectory import Trajectory
from purejaxrl.metrics import Metrics
from purejaxrl.networks import MLP, Actor, ActorAndCritic, Critic
from purejaxrl.policies.tanh_squashed import DeterministicPolicy
from purejaxrl.replay import ReplayBuffer, SumTreePriorities, Transitions
from purejaxrl.type_aliases import Params, PRNGKey


class TD3State(AgentState, kw_only=True):
    """The training state of `TD3` and `DDPG`. `params` has the keys "actor" and "critics"."""

    params: Params
    optimizer_state: optax.OptState
    actors: Actors
    observation_moments: normalization.ObservationMoments
    target_params: Params
    steps_since_target_update: Array  # [], in gradient steps
    warmup_steps_remaining: Array  # [], the random steps to take before learning
    replay: ReplayBuffer
    priorities: SumTreePriorities | None


class TD3(Agent[TD3State, DeterministicPolicy, Env], kw_only=True):
    """Twin delayed DDPG: a deterministic actor, two critics and smoothed targets.

    Attributes:
        num_envs: The number of parallel environments.
        num_steps: The steps that each environment takes in one iteration.
        gamma: The discount factor.
        num_critics: The number of critics. The targets use their minimum.
        target_noise: The standard deviation of the noise on the action in a target.
        target_noise_clip: The bound on the magnitude of that noise.
        policy_delay: The critic steps for each actor step and target update.
        target_tau: The Polyak step size of a target update. 1 copies the online network.
        exploration_noise: The standard deviation of the noise on actions scaled to [-1, 1].
        noise_correlation: The correlation of the exploration noise between consecutive steps.
        buffer_size: The capacity of the replay buffer, in steps.
        batch_size: The examples in one minibatch.
        learning_starts: The random steps to take before the first gradient step.
        num_updates: The gradient steps in one iteration.
        n_step: The number of rewards to sum before bootstrapping.
        prioritized: Sample transitions by their TD errors, with importance weights.
        priority_exponent: The exponent that turns a TD error into a priority.
        importance_exponent: The initial exponent of the importance weights. It rises linearly to 1.
        keep_best_episodes: When the buffer is full, evict the episode with the lowest return.
        learning_rate: The optimiser's learning rate.
        critic_learning_rate: The critic's learning rate. None uses `learning_rate`.
        anneal_learning_rate: Decay every learning rate linearly to zero over the budget.
        max_grad_norm: The limit on the global norm of a gradient. None disables clipping.
        optimizer: A function from a learning rate to an optax transformation.
        torso: The hidden layers of the network that selects actions.
        critic_torso: The critic's hidden layers. None uses a second network like `torso`.
        normalize_observations: Standardise observations by their running mean and variance.

    References:
        Fujimoto et al., 2018, https://arxiv.org/abs/1802.09477
    """

    num_envs: int = fields.size(4)
    num_steps: int = fields.size(1)
    gamma: float = fields.coefficient(0.99, maximum=1)
    num_critics: int = fields.size(2, maximum=32)
    target_noise: float = fields.coefficient(0.2)
    target_noise_clip: float = fields.coefficient(0.5)
    policy_delay: int = fields.count(2)
    target_tau: float = fields.coefficient(0.01, above=0, maximum=1)
    exploration_noise: float = fields.coefficient(0.2)
    noise_correlation: float = fields.coefficient(0.0, maximum=1)

    buffer_size: int = fields.size(100_000, maximum=MAX_STEPS)
    batch_size: int = fields.size(128)
    learning_starts: int = fields.size(1000, minimum=0, maximum=MAX_STEPS)
    num_updates: int = fields.size(1)
    n_step: int = fields.size(1)
    prioritized: bool = fields.switch(False)
    priority_exponent: float = fields.coefficient(0.6, maximum=1)
    importance_exponent: float = fields.coefficient(0.4, maximum=1)
    keep_best_episodes: bool = fields.switch(False)

    learning_rate: float = fields.coefficient(1e-3)
    critic_learning_rate: float | None = fields.coefficient(None)
    anneal_learning_rate: bool = fields.switch(False)
    max_grad_norm: float | None = fields.coefficient(None, above=0, allow_infinite=True)
    optimizer: fields.OptimizerFactory = fields.optimizer(optax.adam)

    torso: nn.Module = fields.module(MLP(activation="relu"))
    critic_torso: nn.Module | None = fields.module(None)
    normalize_observations: bool = fields.switch(False)

    @property
    def steps_per_iteration(self) -> int:
        """The steps of all environments in one iteration."""
        return self.num_envs * self.num_steps

    def validate(self, env: Env) -> Self:
        """Returns this agent with canonical field values, or raises `ConfigError`."""
        continuous_control.validate_bounded_actions(env, type(self).__name__)
        agent = super().validate(env)
        build_component(Replay, agent).validate(env)
        return agent

    def check_budget(self, env_steps: int) -> None:
        """Raises `ConfigError` if a new run would end within the warm-up."""
        build_component(Replay, self).check_budget(env_steps)

    def list_inapplicable_fields(self, env: Env) -> tuple[str, ...]:
        """Returns the fields that have no effect given the others."""
        has_no_noise = are_concrete(self.target_noise) and self.target_noise == 0
        return ("target_noise_clip",) if has_no_noise else ()

    def build_network(self, env: Env) -> ActorAndCritic:
        """Returns the actor, and the network of each critic."""
        actor = Actor(self.torso, env.action_space.size, stochastic=False)
        return ActorAndCritic(actor, Critic(self.critic_torso or self.torso))

    def init_params(self, env: Env, key: PRNGKey) -> Params:
        """Returns the initial parameters. Keys that an override adds train with the critics."""
        networks = self.build_network(env)
        return continuous_control.init_actor_and_critic_params(env, networks, self.num_critics, key)

    def policy(self, env: Env, state: TD3State) -> DeterministicPolicy:
        """Returns the policy with the parameters and the normalisation statistics of `state`."""
        params = continuous_control.compute_evaluation_groups(state)
        networks = self.build_network(env)
        return DeterministicPolicy(
            observation_space=env.observation_space,
            action_space=env.action_space,
            actor=networks.actor,
            critic=networks.critic,
            params={"actor": params["actor"], "critics": params["critics"]},
            observation_moments=state.observation_moments,
            exploration_std=jnp.asarray(self.exploration_noise, jnp.float32),
        )

    def init(self, env: Env, key: PRNGKey) -> TD3State:
        """Returns the initial training state, with an empty replay buffer."""
        run_key, params_key, env_key = jax.random.split(key, 3)
        params, replay = self.init_params(env, params_key), build_component(Replay, self)
        noise = jnp.zeros((self.num_envs, env.action_space.size), jnp.float32)
        actors = Actors.start(env, env_key, self.num_envs, memory=noise)
        return TD3State(
            key=run_key,
            params=params,
            optimizer_state=GroupOptimizer.create(build_component(Optimizer, self)).init(params),
            actors=actors,
            observation_moments=normalization.init_observation_moments(
                env, self.normalize_observations
            ),
            target_params=params,
            steps_since_target_update=jnp.int32(0),
            warmup_steps_remaining=jnp.int32(self.learning_starts),
            replay=replay.init_buffer(env, actors.view),
            priorities=replay.init_priorities(),
        )

    def collect(
        self, env: Env, state: TD3State, key: PRNGKey
    ) -> tuple[TD3State, Transitions, Metrics]:
        """Explores, stores the steps, and samples the minibatches of this iteration."""
        rollout_key, sample_key = jax.random.split(key)
        policy, replay = self.build_policy(env, state, state.params), build_component(Replay, self)
        is_warmup = state.warmup_steps_remaining > 0
        actors, steps, metrics = collect_noisy_rollout(
            env,
            policy,
            state.actors,
            rollout_key,
            self.num_steps,
            self.noise_correlation,
            is_warmup,
        )
        state, replay_metrics = replay.store(env, state.replace(actors=actors), steps)
        return state, replay.sample(state, sample_key), metrics | replay_metrics

    def compute_targets(self, env: Env, state: TD3State, batch: NoisyTransitions) -> Array:
        """Computes `reward + discount * min Q_target(next observation, smoothed target action)`.

        Args:
            env: The environment.
            state: The state before the gradient step.
            batch: `[B]` n-step transitions, with noise for the next actions.

        Returns:
            The `[B]` TD targets.
        """
        target = self.build_policy(env, state, state.target_params)
        next_inputs = target.encode_views(batch.final_view)
        next_action = ops.smooth_actions(
            jnp.tanh(target.forward_actor(next_inputs).mean),
            batch.next_action_noise,
            self.target_noise,
            self.target_noise_clip,
        )
        next_value = target.compute_min_q_value(next_inputs, next_action)
        return ops.td_targets(batch.reward, next_value, batch.terminated, batch.discount)

    def compute_critic_loss(self, env: Env, state: TD3State, inputs: CriticInputs) -> LossResult:
        """Computes half the squared TD error, summed over the critics.

        Args:
            env: The environment.
            state: The state before the gradient step.
            inputs: The parameters, `B` transitions, each critic's outputs and the targets.

        Returns:
            The `[B]` losses before importance weighting, and metrics that are `[B]` or scalar. The
            metric "td_error" sets the replay priorities and is not logged.
        """
        values = [outputs.value for outputs in inputs.outputs]
        losses, td_error = ops.critic_ensemble_loss(values, inputs.targets)
        return losses, {"td_error": td_error, "mean_q": values[0]}

    def compute_actor_loss(self, env: Env, state: TD3State, inputs: ActorInputs) -> LossResult:
        """Computes the negated value of the actor's action, by the first critic.

        Args:
            env: The environment.
            state: The state after the critics' step.
            inputs: The parameters, `B` transitions, the actor's outputs and the critics' targets.

        Returns:
            The `[B]` losses, and metrics that are `[B]` or scalar.
        """
        policy, action = self.build_policy(env, state, state.params), jnp.tanh(inputs.outputs.mean)
        critics = policy.forward_critics(policy.encode_views(inputs.batch.view), action)
        return -critics[0].value, {}

    def update(
        self, env: Env, state: TD3State, batch: Transitions | Trajectory, key: PRNGKey
    ) -> tuple[TD3State, Metrics]:
        """Takes `num_updates` gradient steps on equal parts of `batch`, after the warm-up.

        Passing a `Trajectory` ends the warm-up.
        """
        replay = build_component(Replay, self)
        state, batch = replay.prepare_batch(env, state, batch)
        optimizer = GroupOptimizer.create(build_component(Optimizer, self, progress=state.progress))
        policy = self.build_policy(env, state, state.params)
        minibatches = split_minibatches(batch, self.num_updates)
        noise = continuous_control.sample_update_noise(env, key, batch, self.num_updates, 1)

        def take_step(
            state: TD3State, scan_input: tuple[Transitions, Array]
        ) -> tuple[TD3State, Metrics]:
            minibatch = NoisyTransitions.create(*scan_input)
            targets = self.compute_targets(env, state, minibatch)
            critic_loss = functools.partial(self.compute_critic_loss, env, state)
            state, critic_metrics = optimizer.update_critics(
                critic_loss, state, policy, minibatch, targets
            )
            actor_loss = functools.partial(self.compute_actor_loss, env, state)
            state, actor_metrics = continuous_control.update_actor_if(
                target_network.is_target_update_step(state, self.policy_delay),
                lambda state: optimizer.update_actor(actor_loss, state, policy, minibatch, targets),
                state,
            )
            state, is_synced = target_network.update_target_params(
                state, state.params, self.policy_delay, self.target_tau
            )
            return state, {**critic_metrics, **actor_metrics, "target_syncs": is_synced}

        def learn(state: TD3State) -> tuple[TD3State, Metrics]:
            return scan_updates(take_step, state, (minibatches, noise))

        state, metrics = replay.learn_after_warmup(learn, state, batch)
        return state, metrics | {"learning_rate": optimizer.actor.current_learning_rate}


class DDPG(TD3, kw_only=True):
    """Deep deterministic policy gradient: `TD3` with one critic, no smoothing and no delay.

    References:
        Lillicrap et al., 2016, https://arxiv.org/abs/1509.02971
    """

    num_critics: int = 1
    target_noise: float = 0.0
    policy_delay: int = 1

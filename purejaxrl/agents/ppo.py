"""Proximal policy optimisation."""

from typing import NamedTuple, Self, cast

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.tree_util import Partial

from purejaxrl import ops
from purejaxrl.agents import fields
from purejaxrl.agents.base import Agent, AgentState
from purejaxrl.agents.components import actor_critic, build_component, normalization
from purejaxrl.agents.components.actor_critic import (
    ActorCriticConfig,
    ActorCriticInputs,
    AdvantageTargets,
)
from purejaxrl.agents.components.kernel_stages import KernelStages
from purejaxrl.agents.components.losses import (
    LossInputs,
    LossResult,
    get_required_metric,
    validate_loss,
)
from purejaxrl.agents.components.minibatches import MinibatchSampler
from purejaxrl.agents.components.optimization import Learner, Optimizer
from purejaxrl.agents.components.policy_losses import (
    POLICY_LOSSES,
    LossTerms,
    PolicyLoss,
    apply_policy_loss,
    clipped_loss,
)
from purejaxrl.agents.components.rollout import Actors
from purejaxrl.agents.components.schedule_free import compute_evaluation_params
from purejaxrl.envs import Box, Env, View
from purejaxrl.envs.trajectory import Trajectory, flatten_time, validate_batch
from purejaxrl.errors import resolve_name
from purejaxrl.metrics import Mean, Metrics
from purejaxrl.networks import MLP, ActorCritic, Recurrent, make_action_distribution
from purejaxrl.policies.actor_critic import ActorCriticPolicy
from purejaxrl.type_aliases import Params, PRNGKey

KL_SCALE_BOUNDS = (1e-4, 1e2)


class PPOState(AgentState, kw_only=True):
    """The training state of `PPO`."""

    params: Params
    optimizer_state: optax.OptState
    actors: Actors
    observation_moments: normalization.ObservationMoments
    reward_scaler: normalization.RewardScaler | None
    kl_scale: Array  # [], the KL penalty's current coefficient divided by `kl_coef`


class _UpdateCarry(NamedTuple):
    params: Params
    optimizer_state: optax.OptState
    is_active: Array  # false once `max_kl` has been exceeded


class PPO(Agent[PPOState, ActorCriticPolicy, Env], kw_only=True):
    """Proximal policy optimisation, for `Discrete` and `Box` actions.

    Attributes:
        num_envs: The number of parallel environments.
        num_steps: The steps that each environment takes in one iteration.
        num_epochs: The passes over each rollout.
        num_minibatches: The gradient steps in each pass. 1 gives full-batch updates.
        gamma: The discount factor.
        gae_lambda: The trace decay of the advantage estimate. 1 gives n-step returns.
        normalize_advantages: Standardise the advantages over each rollout.
        policy_loss: "clip", "kl" for the adaptive penalty, or a function of `LossTerms`.
        clip_eps: The clip range of the probability ratio.
        kl_coef: The initial coefficient of the KL penalty.
        kl_target: The KL divergence per update that the penalty's coefficient adapts to.
        max_kl: Skip the rest of an update once a minibatch's KL divergence exceeds this.
        value_coef: The weight of the value loss, which is half the squared error.
        value_clip_eps: The clip range of the value loss. None disables value clipping.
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
        kernels: "triton" for fused GPU kernels, "xla" for none, or "auto" for those verified to be
            correct and faster on this kind of device. A saved run does not record it.

    References:
        Schulman et al., 2017, https://arxiv.org/abs/1707.06347
    """

    num_envs: int = fields.size(16)
    num_steps: int = fields.size(64)
    num_epochs: int = fields.size(4)
    num_minibatches: int = fields.size(4)
    gamma: float = fields.coefficient(0.99, maximum=1)
    gae_lambda: float = fields.coefficient(0.95, maximum=1)
    normalize_advantages: bool = fields.switch(True)

    policy_loss: str | PolicyLoss = fields.function(clipped_loss, traced=True)
    clip_eps: float = fields.coefficient(0.2, above=0, allow_infinite=True)
    kl_coef: float = fields.coefficient(1.0)
    kl_target: float = fields.coefficient(0.01, above=0, allow_infinite=True)
    max_kl: float | None = fields.coefficient(None, above=0, allow_infinite=True)
    value_coef: float = fields.coefficient(0.5)
    value_clip_eps: float | None = fields.coefficient(None, above=0, allow_infinite=True)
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
    normalize_rewards: bool = fields.switch(False)
    kernels: str = fields.implementation("auto", "xla", "triton")

    @property
    def steps_per_iteration(self) -> int:
        """The steps of all environments in one iteration."""
        return self.num_envs * self.num_steps

    def __post_init__(self) -> None:
        loss = self.policy_loss
        if isinstance(loss, str):
            loss = POLICY_LOSSES[resolve_name("policy_loss", loss, POLICY_LOSSES)]
        if callable(loss) and jax.tree_util.all_leaves([loss]):
            loss = Partial(loss)  # a bare function is not a valid leaf
        object.__setattr__(self, "policy_loss", loss)

    def validate(self, env: Env) -> Self:
        """Returns this agent with canonical field values, or raises `ConfigError`."""
        agent = super().validate(env)
        build_component(ActorCriticConfig, agent).validate()
        build_component(MinibatchSampler, agent).validate(agent.num_steps, agent.num_envs)
        return agent

    def list_inapplicable_fields(self, env: Env) -> tuple[str, ...]:
        """Returns the static fields that have no effect given the others."""
        return build_component(ActorCriticConfig, self).list_inapplicable_fields(env)

    def build_network(self, env: Env) -> ActorCritic:
        """Returns the actor and the critic for the action space of `env`."""
        return build_component(ActorCriticConfig, self).build_network(env)

    def init_params(self, env: Env, key: PRNGKey) -> Params:
        """Returns the initial parameters. An override may add keys, which are trained too."""
        return actor_critic.init_actor_critic_params(env, self.build_network(env), key)

    def policy(self, env: Env, state: PPOState) -> ActorCriticPolicy:
        """Returns the policy with the parameters and the normalisation statistics of `state`."""
        params = compute_evaluation_params(state.params, state.optimizer_state)
        return actor_critic.build_actor_critic_policy(env, self.build_network(env), params, state)

    def init(self, env: Env, key: PRNGKey) -> PPOState:
        """Returns the initial training state."""
        run_key, params_key, env_key = jax.random.split(key, 3)
        params = self.init_params(env, params_key)
        memory = self.build_network(env).init_recurrent_state(self.num_envs)
        return PPOState(
            key=run_key,
            params=params,
            optimizer_state=build_component(Optimizer, self).init(params),
            actors=Actors.start(env, env_key, self.num_envs, memory),
            observation_moments=normalization.init_observation_moments(
                env, self.normalize_observations
            ),
            reward_scaler=normalization.init_reward_scaler(self.num_envs, self.normalize_rewards),
            kl_scale=jnp.float32(1),
        )

    def collect(
        self, env: Env, state: PPOState, key: PRNGKey
    ) -> tuple[PPOState, Trajectory, Metrics]:
        """Samples `[num_steps, num_envs]` steps, whose `extras` are the policy's outputs."""
        stages = KernelStages(self.kernels, self.build_policy(env, state, state.params))
        actors, batch, metrics = stages.collect_rollout(
            env, state.actors, key, self.num_steps, self.reset_memory
        )
        return state.replace(actors=actors), batch, metrics

    def compute_targets(self, env: Env, state: PPOState, batch: Trajectory) -> AdvantageTargets:
        """Computes generalised advantage estimates, once for each rollout.

        Args:
            env: The environment.
            state: The state before the update.
            batch: `[T, B]` steps, with the critic's values in `batch.extras.value`.

        Returns:
            The `[T, B]` advantages and value targets.
        """
        stages = KernelStages(self.kernels, self.build_policy(env, state, state.params))

        def compute_values(views: View) -> Array:
            is_full_batch = len(jax.tree.leaves(views)[0]) == batch.reward.size
            return stages.forward(views, self.num_minibatches if is_full_batch else 1).value

        advantage, value = actor_critic.estimate_advantages(
            stages.policy, batch, self.gamma, self.gae_lambda, compute_values
        )
        return AdvantageTargets(
            ops.standardize(advantage) if self.normalize_advantages else advantage, value
        )

    def compute_loss(self, env: Env, state: PPOState, inputs: ActorCriticInputs) -> LossResult:
        """Computes the surrogate loss, the value loss and the entropy bonus.

        Args:
            env: The environment.
            state: The state before the update.
            inputs: The parameters, `B` steps, the network's outputs and the targets.
                `inputs.batch.extras` has the old policy's `action_outputs`, `value` and `log_prob`.

        Returns:
            The `[B]` losses, and metrics that are `[B]` or scalar. `max_kl` reads the metric "kl".
        """
        old, targets = inputs.batch.extras, inputs.targets
        old_distribution = make_action_distribution(env.action_space, old.action_outputs)
        distribution = make_action_distribution(env.action_space, inputs.outputs.action_outputs)
        log_prob = distribution.log_prob(inputs.batch.action)
        terms = LossTerms(
            log_prob=log_prob,
            log_ratio=log_prob - old.log_prob,
            kl=old_distribution.kl_divergence(distribution),
            entropy=distribution.entropy(),
            advantage=targets.advantage,
            clip_eps=jnp.asarray(self.clip_eps),
            kl_coef=self.kl_coef * state.kl_scale,
            progress=state.progress,
        )
        policy_loss, extras = apply_policy_loss(cast(PolicyLoss, self.policy_loss), terms)
        value_loss = ops.value_loss(
            inputs.outputs.value, targets.value, old.value, self.value_clip_eps
        )
        losses = policy_loss + self.value_coef * value_loss - self.entropy_coef * terms.entropy
        return losses, extras | {
            "policy_loss": policy_loss,
            "value_loss": value_loss,
            "entropy": terms.entropy,
            "kl": terms.kl,
            "clip_fraction": jnp.abs(jnp.exp(terms.log_ratio) - 1) > self.clip_eps,
        }

    def update(
        self, env: Env, state: PPOState, batch: Trajectory, key: PRNGKey
    ) -> tuple[PPOState, Metrics]:
        """Learns from `[T, B]` steps. Without `extras`, they count as the current policy's."""
        width = env.action_space.size * (2 if isinstance(env.action_space, Box) else 1)
        batch = validate_batch(batch, env, state.actors.view.memory, (jnp.float32, (width,)))
        indices = build_component(MinibatchSampler, self).sample_indices(key, batch.reward.shape)
        state = normalization.update_reward_scale(state, batch, self.gamma)

        old_outputs, old_value, _ = self._forward_rollout(env, state, batch)
        old_outputs = old_outputs if batch.extras is None else flatten_time(batch.extras)
        old_distribution = make_action_distribution(env.action_space, old_outputs)
        old_log_prob = old_distribution.log_prob(flatten_time(batch.action))
        batch = actor_critic.attach_outputs(batch, old_outputs, old_value, old_log_prob)
        targets = self.compute_targets(env, state, batch)
        state, metrics = self._optimize(env, state, batch, targets, indices)
        metrics["explained_variance"] = Mean(
            *ops.explained_variance(old_value, targets.value.ravel())
        )

        if getattr(self.policy_loss, "func", None) is not clipped_loss:
            new_outputs = self._forward_rollout(env, state, batch).action_outputs
            new_distribution = make_action_distribution(env.action_space, new_outputs)
            kl = old_distribution.kl_divergence(new_distribution).mean()
            metrics |= {"kl_coef": self.kl_coef * state.kl_scale, "final_kl": kl}
            kl_scale = state.kl_scale * ops.kl_adaptation_factor(kl, self.kl_target)
            state = state.replace(kl_scale=jnp.clip(kl_scale, *KL_SCALE_BOUNDS))
        # Last, so that the loss normalises each observation as the acting policy did.
        return normalization.update_observation_stats(env, state, batch), metrics

    def _optimize(
        self,
        env: Env,
        state: PPOState,
        batch: Trajectory,
        targets: AdvantageTargets,
        indices: Array,
    ) -> tuple[PPOState, Metrics]:
        """Takes one gradient step on each minibatch of `indices`."""
        optimizer = build_component(Optimizer, self, progress=state.progress)

        def compute_losses(
            params: Params, examples: tuple[Trajectory, AdvantageTargets]
        ) -> LossResult:
            steps, targets = examples
            ended = steps.ended.reshape(len(batch.reward), -1) if self.memory else None
            outputs = self.build_policy(env, state, params).forward(steps.view, ended)
            result = self.compute_loss(env, state, LossInputs(params, steps, outputs, targets))
            return validate_loss(result, len(steps.reward))

        def take_step(
            carry: _UpdateCarry, grads: Params, grad_norm: Array, metrics: dict[str, Array]
        ) -> tuple[_UpdateCarry, tuple[dict[str, Array], Array]]:
            learner, is_active = Learner(carry.params, carry.optimizer_state), carry.is_active
            updated, metrics = optimizer.step(learner, grads, grad_norm, metrics)
            if self.max_kl is not None:
                is_active &= get_required_metric(metrics, "kl", "max_kl") <= self.max_kl
                updated = optax.tree.where(is_active, updated, learner)
            return _UpdateCarry(*updated, is_active), (metrics, carry.is_active)

        stages = KernelStages(self.kernels, self.build_policy(env, state, state.params))
        carry = _UpdateCarry(state.params, state.optimizer_state, jnp.bool(True))
        carry, (history, was_active) = stages.scan_minibatches(
            compute_losses, take_step, carry, flatten_time((batch, targets)), indices
        )
        metrics: Metrics = {name: values.mean(where=was_active) for name, values in history.items()}
        metrics["learning_rate"] = optimizer.current_learning_rate
        return state.replace(params=carry.params, optimizer_state=carry.optimizer_state), metrics

    def _forward_rollout(
        self, env: Env, state: PPOState, batch: Trajectory
    ) -> actor_critic.RolloutOutputs:
        """Returns the `[T * B]` outputs, with no more memory for activations than in training."""
        policy, views = self.build_policy(env, state, state.params), flatten_time(batch.view)
        if self.memory is None:
            return KernelStages(self.kernels, policy).forward(views, self.num_minibatches)
        outputs = policy.forward(views, batch.ended)
        return actor_critic.RolloutOutputs(outputs.action_outputs, outputs.value)

"""Exploration schedules, and rollouts that follow them."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from purejaxrl._jax.tracing import are_concrete
from purejaxrl.agents.components.field_validators import validate_order
from purejaxrl.agents.components.rollout import Actors
from purejaxrl.envs import Discrete, Env, View
from purejaxrl.envs.spaces import sample_random_action
from purejaxrl.envs.trajectory import Trajectory
from purejaxrl.errors import ConfigError
from purejaxrl.metrics import Metrics
from purejaxrl.networks import ActorCriticOutputs, make_action_distribution
from purejaxrl.policies.q_value import QPolicy
from purejaxrl.policies.tanh_squashed import TanhSquashedPolicy
from purejaxrl.type_aliases import PRNGKey, RecurrentState, Scalar


class ExplorationRates(NamedTuple):
    """The `[]` probability of a random action, and the softmax temperature if there is one."""

    epsilon: Array
    temperature: Array | None


@dataclasses.dataclass(frozen=True)
class QExploration:
    """The schedule of epsilon-greedy or softmax exploration over action values."""

    exploration: str
    epsilon_start: Scalar
    epsilon_end: Scalar
    temperature: Scalar
    temperature_end: Scalar | None
    exploration_decay: str
    exploration_fraction: Scalar

    def validate(self, env: Env, agent_name: str) -> None:
        """Raises `ConfigError` unless actions are discrete and the schedule is valid."""
        if not isinstance(env.action_space, Discrete):
            raise ConfigError(
                f"{agent_name} needs a Discrete action_space, and {env.name} has {env.action_space}"
            )
        start, end = self.epsilon_start, self.epsilon_end
        validate_order("epsilon_end", end, "epsilon_start", start)
        is_geometric = self.exploration == "epsilon" and self.exploration_decay == "geometric"
        if is_geometric and are_concrete(start, end) and end == 0 < start:
            raise ConfigError("epsilon_end must be above 0 for a geometric exploration_decay")

    def compute_rates(self, progress: Array, is_warmup: Array | None = None) -> ExplorationRates:
        """Returns the rates at a fraction of the budget. In the warm-up every action is random."""
        if self.exploration == "epsilon":
            epsilon = self._interpolate(self.epsilon_start, self.epsilon_end, progress)
            temperature = None
        else:
            end = self.temperature if self.temperature_end is None else self.temperature_end
            epsilon = jnp.float32(0)
            temperature = self._interpolate(self.temperature, end, progress)
        epsilon = epsilon if is_warmup is None else jnp.where(is_warmup, 1.0, epsilon)
        return ExplorationRates(epsilon, temperature)

    def _interpolate(self, start: Scalar, end: Scalar, progress: Array) -> Array:
        fraction = progress / self.exploration_fraction
        if self.exploration_decay == "linear":
            return jnp.where(fraction < 1, start + fraction * (end - start), end)
        is_decaying = (fraction < 1) & (start != end)
        return jnp.where(is_decaying, start * jnp.divide(end, start) ** fraction, end)


def collect_q_rollout(
    env: Env,
    policy: QPolicy,
    actors: Actors,
    key: PRNGKey,
    num_steps: int,
    reset_memory: str = "episode",
) -> tuple[Actors, Trajectory, Metrics]:
    """Explores with `policy`. The trajectory's `extras` are the `[T, B]` maximum action values."""
    actors, batch, metrics = actors.play(
        env, policy.sample_actions, key, num_steps, policy.initial_memory(), reset_memory
    )
    return actors, batch, metrics | get_exploration_metrics(policy)


def get_exploration_metrics(policy: QPolicy) -> Metrics:
    """Returns the epsilon of `policy`, and its temperature if it has one."""
    metrics: Metrics = {"epsilon": policy.epsilon}
    if policy.temperature is not None:
        metrics["temperature"] = policy.temperature
    return metrics


def collect_noisy_rollout(
    env: Env,
    policy: TanhSquashedPolicy,
    actors: Actors,
    key: PRNGKey,
    num_steps: int,
    noise_correlation: Scalar,
    is_warmup: Array,
) -> tuple[Actors, Trajectory, Metrics]:
    """Explores with AR(1) Gaussian noise, whose last value is the hidden state of `actors`.

    In the warm-up the actions are that noise alone, mapped to a uniform distribution.
    """

    def act(views: View, key: PRNGKey) -> tuple[Array, None, Array]:
        innovation = jax.random.normal(key, views.memory.shape, jnp.float32)
        noise = noise_correlation * views.memory + jnp.sqrt(1 - noise_correlation**2) * innovation
        noise = jnp.where(views.memory == 0, innovation, noise)  # at the start of an episode
        uniform_action = jax.lax.erf(noise * 0.5**0.5)
        action = policy.explore(policy.forward_actor(policy.encode_views(views)), noise)
        return jnp.where(is_warmup, uniform_action, action), None, noise

    return actors.play(env, act, key, num_steps)


@dataclasses.dataclass(frozen=True)
class WorkerExploration:
    """Epsilon-random actions for some workers of A2C or A3C, with a decay for each episode."""

    num_envs: int
    exploring_workers: tuple[int, ...]
    epsilon_start: Scalar
    epsilon_decay: Scalar
    epsilon_end: Scalar

    def validate(self) -> None:
        """Raises `ConfigError` unless the workers exist and epsilon does not increase."""
        validate_worker_indices("exploring_workers", self.exploring_workers, self.num_envs)
        validate_order("epsilon_end", self.epsilon_end, "epsilon_start", self.epsilon_start)

    def sample_actions(
        self,
        env: Env,
        outputs: ActorCriticOutputs,
        views: View,
        episode_counts: Array,
        key: PRNGKey,
    ) -> tuple[Array, Array, RecurrentState]:
        """Like `ActorCriticPolicy.sample_actions`, but each is random with probability epsilon."""
        distribution = make_action_distribution(env.action_space, outputs.action_outputs)
        if not self.exploring_workers:
            return distribution.sample(seed=key), outputs.action_outputs, outputs.memory
        policy_key, epsilon_key, random_key = jax.random.split(key, 3)
        is_random = jax.random.bernoulli(epsilon_key, self._compute_epsilon(episode_counts))
        random_keys = jax.random.split(random_key, len(is_random))
        sample_random = jax.vmap(sample_random_action, (None, 0, 0))
        random_action = sample_random(env.action_space, random_keys, views.legal_actions)
        action = jax.vmap(jnp.where)(is_random, random_action, distribution.sample(seed=policy_key))
        return action, outputs.action_outputs, outputs.memory

    def compute_metrics(self, episode_counts: Array) -> Metrics:
        """Returns the mean epsilon of the exploring workers, if there are any."""
        if not self.exploring_workers:
            return {}
        epsilon = self._compute_epsilon(episode_counts)
        return {"epsilon": epsilon[np.array(self.exploring_workers)].mean()}

    def _compute_epsilon(self, episode_counts: Array) -> Array:
        decayed = self.epsilon_start * self.epsilon_decay ** jnp.float32(episode_counts)
        is_exploring = np.isin(np.arange(self.num_envs), self.exploring_workers)
        return jnp.where(is_exploring, jnp.maximum(decayed, self.epsilon_end), 0.0)


def validate_worker_indices(name: str, indices: tuple[int, ...], num_envs: int) -> None:
    """Raises `ConfigError` if the field `name` has an index of `num_envs` or more."""
    if (max_index := max(indices, default=0)) >= num_envs:
        raise ConfigError(
            f"{name} names worker {max_index}, but num_envs={num_envs} gives workers 0 to "
            f"{num_envs - 1}"
        )

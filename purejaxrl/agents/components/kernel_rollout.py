"""A rollout through the rollout kernel, with the random numbers and results of `Actors.play`."""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from purejaxrl import kernels
from purejaxrl._jax.rng_hoisting import PartitionedStep
from purejaxrl.agents.components.rollout import Actors, RolloutCarry, RolloutRecord, apply_actions
from purejaxrl.envs import Env, TimeStep, View
from purejaxrl.envs.trajectory import Trajectory
from purejaxrl.kernels.packing import get_row_types
from purejaxrl.kernels.translation import prefix_unsupported_error
from purejaxrl.metrics import Metrics
from purejaxrl.networks import make_action_distribution
from purejaxrl.networks.distributions import DiagonalGaussian, FiniteCategorical
from purejaxrl.policies.actor_critic import ActorCriticPolicy
from purejaxrl.policies.q_value import QNetworkPolicy, QPolicy, mask_illegal_actions
from purejaxrl.type_aliases import EnvState, PRNGKey

type _Noise = tuple[Array, list[Array]]  # for the actions, and for the environments


def collect_in_kernel(
    policy: ActorCriticPolicy | QNetworkPolicy,
    env: Env,
    actors: Actors,
    key: PRNGKey,
    num_steps: int,
    layout: kernels.ParameterLayout,
) -> tuple[Actors, Trajectory, Metrics]:
    """XLA samples the same random numbers as `actors.play`, and the kernel does the rest.

    Raises:
        UnsupportedError: If the policy or the environment has no translation.
    """
    carry = RolloutCarry(actors.env_state, actors.view)
    if type(policy).sample_actions not in (
        ActorCriticPolicy.sample_actions,
        QPolicy.sample_actions,
    ):
        raise kernels.UnsupportedError(f"{type(policy).__name__} overrides sample_actions")
    with prefix_unsupported_error(f"the environment {env.name}"):
        kernels.check_rollout_size(layout, carry)
    input_types = get_row_types(actors.env_state), get_row_types(env.action_space.zero(), 0)
    env_step = PartitionedStep(lambda inputs, key: env.step(key, *inputs), input_types, key)

    def sample_noise(key: PRNGKey) -> _Noise:
        action_key, env_keys = actors.split_step_key(key)
        # Only the shape of the outputs is used, so the compiler removes this forward pass.
        distribution, _ = _compute_distribution(policy, env, actors.view)
        action_noise = distribution.sample_noise(action_key)
        return action_noise, jax.vmap(env_step.compute_hoisted_values)(env_keys)

    def step_one_env(carry: RolloutCarry, noise: _Noise) -> tuple[RolloutCarry, RolloutRecord]:
        carry, (action_noise, env_noise) = jax.tree.map(lambda x: x[None], (carry, noise))

        def step_envs(action: Array) -> tuple[EnvState, TimeStep]:
            return jax.vmap(env_step.compute_result)((carry.env_state, action), env_noise)

        distribution, extras = _compute_distribution(policy, env, carry.view)
        action = distribution.apply_noise(action_noise)
        results = apply_actions(env, step_envs, carry.view, action, extras)
        return jax.tree.map(functools.partial(jnp.squeeze, axis=0), results)

    noise = jax.vmap(sample_noise)(jax.random.split(key, num_steps))
    with prefix_unsupported_error(f"the environment {env.name}"):
        results = kernels.scan_rollout(step_one_env, carry, noise, layout, policy.params)
    return actors.finish_rollout(env, *results)


def _compute_distribution(
    policy: ActorCriticPolicy | QNetworkPolicy, env: Env, views: View
) -> tuple[FiniteCategorical | DiagonalGaussian, Array]:
    """Returns the distribution that `policy.sample_actions` samples from, and its extras."""
    if isinstance(policy, QNetworkPolicy):
        q_values = mask_illegal_actions(policy.compute_unmasked_q_values(views)[0], views)
        return FiniteCategorical(policy.compute_exploration_logits(q_values)), q_values.max(axis=1)
    action_outputs = policy.forward(views).action_outputs
    return make_action_distribution(env.action_space, action_outputs), action_outputs

"""The advantage actor-critic gradient from rlax, as a reference for A2C, A3C and Reinforce."""

import jax
import jax.numpy as jnp
import optax
import rlax

import purejaxrl as prl

GAMMA, LEARNING_RATE, VALUE_COEF, ENTROPY_COEF = 0.9, 0.1, 0.5, 0.01
SETTINGS = {
    "num_envs": 3,
    "num_steps": 5,
    "gamma": GAMMA,
    "learning_rate": LEARNING_RATE,
    "torso": prl.MLP((4,)),
    "normalize_rewards": False,
}
SGD_SETTINGS = SETTINGS | {"optimizer": optax.sgd, "max_grad_norm": None}


@jax.jit
def compute_outputs(policy, params, views):
    """Returns the `[T, B, A]` logits and the `[T, B]` values."""
    outputs = jax.vmap(policy.replace(params=params).forward)(views)
    return outputs.action_outputs, outputs.value


def compute_lambda_returns(batch, next_value, gae_lambda):
    returns = batch.reward + GAMMA * ~batch.terminated * next_value
    for time in reversed(range(len(returns) - 1)):
        correction = GAMMA * gae_lambda * (returns[time + 1] - next_value[time])
        returns = returns.at[time].add(~batch.ended[time] * correction)
    return returns


@jax.jit
def compute_reference_gradient(policy, params, batch, gae_lambda):
    """Returns the gradient for `[T, B]` consecutive steps, such as those that `collect` returns."""
    _, next_value = compute_outputs(policy, params, batch.final_view)
    target = compute_lambda_returns(batch, next_value, gae_lambda)
    advantage = target - compute_outputs(policy, params, batch.view)[1]

    def compute_loss(params):
        logits, value = compute_outputs(policy, params, batch.view)
        weight = jnp.ones_like(value)
        policy_loss = jax.vmap(rlax.policy_gradient_loss, 1)(
            logits, batch.action, advantage, weight
        )
        entropy_loss = jax.vmap(rlax.entropy_loss, 1)(logits, weight)
        value_loss = jnp.mean((value - target) ** 2) / 2
        return policy_loss.mean() + ENTROPY_COEF * entropy_loss.mean() + VALUE_COEF * value_loss

    return jax.grad(compute_loss)(params)

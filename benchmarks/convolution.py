"""Gradient steps of `prl.CNN`, and of the same network built on `lax.conv`."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

import purejaxrl as prl

BATCH_SIZE, IMAGE_SIZE, CHANNEL_COUNT, FILTER_COUNT, HIDDEN_SIZE = 128, 10, 4, 16, 128
_FEATURE_COUNT = (IMAGE_SIZE - 2) ** 2 * FILTER_COUNT
# Besides its forward pass, the convolution has one gradient and the dense layer has two.
FLOPS_PER_STEP = 2 * BATCH_SIZE * _FEATURE_COUNT * (2 * 9 * CHANNEL_COUNT + 3 * HIDDEN_SIZE)


class ReferenceCNN(nn.Module):
    """The architecture of `prl.CNN`, built from flax layers."""

    @nn.compact
    def __call__(self, images):
        features = nn.relu(nn.Conv(FILTER_COUNT, (3, 3), padding="VALID")(images))
        return nn.relu(nn.Dense(HIDDEN_SIZE)(features.reshape(len(images), -1)))


def build_gradient_job(network, step_count):
    """Returns a job that takes `step_count` Adam steps, cycling through eight batches."""
    shape = (8, BATCH_SIZE, IMAGE_SIZE, IMAGE_SIZE, CHANNEL_COUNT)
    batches = jax.random.bernoulli(jax.random.key(0), 0.1, shape).astype(jnp.float32)
    initial_params, optimizer = network.init(jax.random.key(1), batches[0]), optax.adam(3e-4)

    def compute_loss(params, images):
        return jnp.mean((network.apply(params, images) - 1) ** 2)

    @jax.jit
    def train(params, batches):
        def update_params(index, carry):
            params, optimizer_state = carry
            grads = jax.grad(compute_loss)(params, batches[index % len(batches)])
            updates, optimizer_state = optimizer.update(grads, optimizer_state)
            return optax.apply_updates(params, updates), optimizer_state

        carry = params, optimizer.init(params)
        params, _ = jax.lax.fori_loop(0, step_count, update_params, carry)
        return params

    def run_job():
        jax.block_until_ready(train(initial_params, batches))
        return step_count

    return run_job


def build_implementations():
    return {
        "ours": build_gradient_job(prl.CNN((FILTER_COUNT,), (HIDDEN_SIZE,)), 400),
        "lax.conv": build_gradient_job(ReferenceCNN(), 100),
    }

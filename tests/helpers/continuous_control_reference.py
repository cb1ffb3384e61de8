"""The networks and the critics' step in plain JAX, as a reference for DDPG, TD3 and SAC."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import purejaxrl as prl
from helpers import probes
from helpers.agent_methods import apply_sgd_step, init_state, perturb_params

ENV = probes.BOX_CHOICE
BATCH_SIZE, GAMMA, LEARNING_RATE, TARGET_TAU = 32, 0.8, 0.1, 0.25
SETTINGS = {"torso": prl.MLP((8,)), "buffer_size": 512, "learning_starts": 0, "gamma": GAMMA}
SGD_SETTINGS = SETTINGS | {
    "optimizer": optax.sgd,
    "learning_rate": LEARNING_RATE,
    "target_tau": TARGET_TAU,
}


def init_perturbed_state(agent):
    """Returns a state in which no two networks have the same parameters."""
    return perturb_params(init_state(agent, ENV), std=0.3)


def make_transitions():
    random = np.random.default_rng(1)

    def sample_uniform(*shape):
        return np.float32(random.uniform(-1, 1, (BATCH_SIZE, *shape)))

    return prl.Transitions(
        view=prl.View(sample_uniform(2)),
        action=sample_uniform(2),
        reward=sample_uniform(),
        discount=np.full(BATCH_SIZE, GAMMA, np.float32),
        terminated=sample_uniform() > 0.5,
        final_view=prl.View(sample_uniform(2)),
        weight=np.ones(BATCH_SIZE, np.float32),
    )


def apply_dense(params, inputs):
    return inputs @ params["kernel"] + params["bias"][None]


def apply_network(params, inputs, head="mean_head"):
    return apply_dense(params[head], jnp.tanh(apply_dense(params["torso"]["Dense_0"], inputs)))


def apply_critic(params, observation, action):
    return apply_network(params, jnp.concatenate([observation, action], 1), "value_head")[:, 0]


def compute_min_q_value(critics, observation, action):
    return jnp.stack([apply_critic(params, observation, action) for params in critics]).min(axis=0)


def take_sgd_step(compute_loss, params):
    return apply_sgd_step(params, jax.grad(compute_loss)(params), LEARNING_RATE)


def update_critics(critics, batch, next_value):
    """Returns each critic's parameters after one step towards the one-step TD target."""
    target = batch.reward + GAMMA * ~batch.terminated * next_value

    def compute_loss(params):
        q_value = apply_critic(params, batch.view.observation, batch.action)
        return jnp.mean((q_value - target) ** 2) / 2

    return tuple(take_sgd_step(compute_loss, params) for params in critics)

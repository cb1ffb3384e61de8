"""On a GPU or TPU, only a network's layers may use the default matmul precision."""

import jax
import jax.numpy as jnp
import pytest
from helpers import probes

import purejaxrl as prl
from purejaxrl._jax.compilation import iterate_equations
from purejaxrl.networks.layers import dense

KEY = jax.random.key(0)
SMALL = {"torso": prl.MLP((4,)), "num_envs": 4, "num_steps": 2}


def apply_layer_without_matmul(inputs, kernel, bias):
    return jnp.sum(inputs[:, :, None] * kernel[None], axis=1) + bias[None]


@pytest.mark.parametrize(
    "agent",
    [prl.C51(**SMALL, prioritized=True), prl.PQN(**SMALL), prl.PPO(**SMALL, kernels="xla")],
    ids=["c51", "pqn", "ppo"],
)
def test_matmuls_outside_layers_use_highest_precision(agent, monkeypatch):
    for name in ("apply_affine", "apply_affine_on_cpu"):
        monkeypatch.setattr(dense, name, apply_layer_without_matmul)
    env = probes.MASKED
    agent = agent.validate(env)
    with jax.default_matmul_precision("bfloat16"), probes.use_target_platform("gpu"):
        program = jax.make_jaxpr(agent.step)(env, jax.eval_shape(agent.init, env, KEY))
    precisions = {
        precision
        for equation in iterate_equations(program.jaxpr)
        if equation.primitive.name == "dot_general"
        for precision in equation.params["precision"]
    }
    assert precisions == (set() if isinstance(agent, prl.PPO) else {jax.lax.Precision.HIGHEST})

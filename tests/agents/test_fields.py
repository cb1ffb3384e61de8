import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import probes
from helpers.probes import assert_config_error

import purejaxrl as prl

ENV = probes.CONSTANT_REWARD


class TorsoWithTable(nn.Module):
    table: object


INVALID_SETTINGS = [
    ("gamma", 1.01, "gamma must be a number >= 0 and <= 1, got 1.01"),
    ("gamma", float("nan"), "gamma must be a number"),
    ("gamma", None, "gamma must be a number"),
    ("gamma", "0.9", "gamma must be a number"),
    ("gamma", np.ones((3, 3)), "gamma must be one number.*vmap"),
    ("gamma", [0.9, [0.99]], "gamma must be one number.*vmap"),
    ("learning_rate", -1e-3, "learning_rate must be a finite number >= 0"),
    ("learning_rate", float("inf"), "learning_rate"),
    ("learning_rate", optax.linear_schedule(1, 0, 10), "learning_rate must be a finite number"),
    ("learning_rat", 1e-3, "did you mean 'learning_rate'"),
    ("clip_eps", 0, "clip_eps must be a number > 0"),
    ("max_kl", -1, "max_kl"),
    ("num_envs", 0, "num_envs must be an integer >= 1"),
    ("num_steps", 2.5, "num_steps"),
    ("num_epochs", True, "num_epochs"),
    ("num_minibatches", 3, "num_minibatches=3 must divide the batch of 1024"),
    ("shared_torso", "no", "shared_torso must be True or False"),
    ("shared_torso", np.ones((3, 3), bool), "shared_torso"),
    ("torso", (64, 64), "torso must be a flax module"),
    ("torso", prl.MLP, "torso must be a flax module"),
    ("torso", TorsoWithTable({}), "torso must be hashable"),
    ("optimizer", optax.adam(1e-3), "optimizer must be a function from a learning rate"),
    ("optimizer", optax.identity, "optimizer must be a function from a learning rate"),
    ("optimizer", abs, "optimizer.*returned a float"),
    ("policy_loss", "clipp", "did you mean 'clip'"),
    ("policy_loss", 3, "policy_loss must be a function"),
    ("policy_loss", lambda terms: terms.kl.mean(), r"policy_loss must return shape \[B\]"),
    ("policy_loss", lambda terms: (terms.kl, terms.kl), "policy_loss must return its extras"),
]


@pytest.mark.parametrize(
    ("field", "value", "message"), INVALID_SETTINGS, ids=[row[0] for row in INVALID_SETTINGS]
)
def test_train_rejects_invalid_field_before_compilation(field, value, message):
    with assert_config_error(message):
        prl.train(prl.PPO(**{field: value}), ENV, jax.random.key(0), 2048)


def test_shared_torso_conflicts_with_critic_torso():
    with assert_config_error("critic_torso.*shared_torso"):
        prl.PPO(shared_torso=True, critic_torso=prl.MLP()).validate(ENV)


def test_static_field_rejects_traced_value():
    with assert_config_error("num_envs is static"):
        jax.vmap(lambda size: prl.PPO(num_envs=size).validate(ENV))(np.arange(2))


def test_validate_canonicalizes_equal_settings():
    agent = prl.PPO(gamma=1, num_envs=8.0, torso=prl.MLP([4]), policy_loss="KL")
    equal_agent = prl.PPO(
        gamma=jnp.float32(1),
        num_envs=jnp.int32(8),
        torso=prl.MLP(4, "Tanh"),
        policy_loss=prl.kl_penalty_loss,
    )
    assert jax.tree.flatten(agent.validate(ENV)) == jax.tree.flatten(equal_agent.validate(ENV))
    assert {type(leaf) for leaf in jax.tree.leaves(agent.validate(ENV))} == {np.float32}

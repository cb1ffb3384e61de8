import jax
import numpy as np
import optax
import pytest
from helpers import probes
from helpers.agent_methods import infer_state_shapes
from helpers.probes import assert_close

import purejaxrl as prl
from purejaxrl.agents import AGENTS
from purejaxrl.agents.components.schedule_free import compute_evaluation_params

KEY = jax.random.key(0)
SGD = optax.contrib.schedule_free_sgd


@pytest.mark.shipped
@pytest.mark.parametrize(
    ("optimizer", "expected_bias"),
    [
        (SGD(1.0), -2),
        (optax.chain(optax.clip(5.0), SGD(1.0)), -2),
        (optax.flatten(SGD(1.0)), -2),
        (optax.partition({0: SGD(1.0), 1: optax.sgd(1.0)}, {"kernel": 0, "bias": 1}), -3),
    ],
    ids=["plain", "chain", "flatten", "partition"],
)
def test_evaluation_params_are_mean_of_iterates(optimizer, expected_bias):
    @jax.jit
    def take_three_steps(params):
        state = optimizer.init(params)
        for _ in range(3):  # the iterates are -1, -2 and -3
            updates, state = optimizer.update(optax.tree.ones_like(params), state, params)
            params = optax.apply_updates(params, updates)
        return compute_evaluation_params(params, state)

    actual = take_three_steps({"kernel": np.zeros(2), "bias": np.zeros(1)})
    assert_close(actual, {"kernel": np.full(2, -2.0), "bias": np.full(1, expected_bias)})


def create_agent(name):
    """Returns a small schedule-free agent, its environment and a state's shapes."""
    agent = AGENTS[name](optimizer=SGD, torso=prl.MLP(()), num_envs=4, num_steps=2)
    env = probes.BOX_CHOICE if name in ("ddpg", "td3", "sac") else probes.DISCRETE_CHOICE
    env = prl.make("othello-4x4") if agent.plays_games else env
    agent = agent.validate(env)
    return agent, env, infer_state_shapes(agent, env)


def fill_state(shapes):
    """Returns a state with parameters of 1, iterates of 3 and b1=0.5: evaluation weights of -1."""

    def fill_array(path, shape):
        name = jax.tree_util.keystr(path)
        value = 0.5 if name.endswith(".b1") else 3 if ".z" in name else 1
        return KEY if name == ".key" else np.full(shape.shape, value, shape.dtype)

    return jax.tree.map_with_path(fill_array, shapes)


@pytest.mark.parametrize("name", sorted(AGENTS.keys() - {"qlearning"}))
def test_policy_has_evaluation_weights(name):
    agent, env, shapes = create_agent(name)
    arrays = jax.tree.leaves(agent.policy(env, fill_state(shapes)).params)
    assert {float(value) for array in arrays for value in np.ravel(array)} == {-1}


@pytest.mark.parametrize("name", ["ppo", "a3c", "reinforce", "pqn", "c51", "sac"])
def test_training_does_not_use_evaluation_weights(name, monkeypatch):
    def raise_assertion_error(*_):
        raise AssertionError("a training step computed the evaluation weights")

    agent, env, shapes = create_agent(name)
    monkeypatch.setattr(optax.contrib, "schedule_free_eval_params", raise_assertion_error)
    state, _ = jax.eval_shape(agent.step, env, shapes)
    with pytest.raises(AssertionError, match="computed the evaluation weights"):
        jax.eval_shape(agent.policy, env, state)

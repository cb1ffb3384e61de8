import jax
import numpy as np
import pytest
from helpers import probes
from helpers.agent_methods import infer_state_shapes
from helpers.probes import assert_config_error, make_observation
from numpy.testing import assert_allclose
from scipy import stats

import purejaxrl as prl

KEYS = jax.random.split(jax.random.key(0), 4000)
OBSERVATION = {"cue": 1, "grid": np.eye(2, dtype=np.uint8)}


def make_constant_policy(env, outputs, **params):
    """Returns a policy whose logits or mean are `outputs` for every observation."""
    agent = prl.PPO(torso=prl.MLP(()))
    shapes = infer_state_shapes(agent, env)
    zero_params = jax.tree.map(lambda array: np.zeros(array.shape, np.float32), shapes.params)
    zero_params["policy_head"]["bias"] = np.float32(outputs)
    return agent.policy(env, shapes.replace(params=zero_params | params))


@pytest.fixture(scope="module")
def categorical_policy():
    return make_constant_policy(probes.MASKED, np.log([0.2, 0.5, 0.3]))


@pytest.fixture(scope="module")
def gaussian_policy():
    return make_constant_policy(
        probes.BOX_CHOICE, [0.25, 3], log_std=np.log(np.float32([0.1, 0.2]))
    )


@pytest.mark.parametrize(
    ("mask", "expected"), [(None, [0.2, 0.5, 0.3]), (np.array([1, 0, 1], bool), [0.4, 0, 0.6])]
)
def test_act_returns_mode_or_sample_of_categorical(categorical_policy, mask, expected):
    action, memory = categorical_policy.act(OBSERVATION, legal_actions=mask)
    assert (action, action.dtype, memory) == (np.argmax(expected), np.int32, None)
    assert_allclose(
        categorical_policy.distribution(OBSERVATION, legal_actions=mask), expected, rtol=1e-5
    )
    samples = jax.vmap(
        lambda key: categorical_policy.act(OBSERVATION, key=key, legal_actions=mask)[0]
    )(KEYS)
    assert_allclose(np.bincount(samples) / len(KEYS), expected, rtol=0.1)


def test_act_scales_and_clips_box_actions(gaussian_policy):
    assert_allclose(gaussian_policy.act(make_observation())[0], [2.5, 1])
    assert_allclose(
        gaussian_policy.distribution(make_observation()), [[2.5, 3], [0.2, 0.2]], rtol=1e-6
    )
    samples = np.asarray(
        jax.vmap(lambda key: gaussian_policy.act(make_observation(), key=key)[0])(KEYS)
    )
    assert stats.kstest(samples[:, 0], stats.norm(2.5, 0.2).cdf).pvalue > 1e-3
    assert (samples[:, 1] == 1).all()


def test_act_accepts_list_observation(gaussian_policy):
    assert_allclose(gaussian_policy.act([1, 0.0])[0], [2.5, 1])


@pytest.mark.parametrize("observation", [np.zeros((5, 2)), np.zeros(3), {"x": np.zeros(2)}, None])
def test_act_rejects_observation_with_wrong_shape(gaussian_policy, observation):
    with assert_config_error(r"observation must be one observation shaped \(2,\)"):
        gaussian_policy.act(observation)


def test_stacked_policies_require_vmap(gaussian_policy):
    stacked_policy = jax.tree.map(lambda array: np.stack([array] * 2), gaussian_policy)
    assert_allclose(
        jax.vmap(lambda policy: policy.act(make_observation())[0])(stacked_policy), [[2.5, 1]] * 2
    )
    with assert_config_error(r"policy holds \(2,\) policies; use jax.vmap"):
        stacked_policy.act(make_observation())


def test_policy_rejects_mask_with_wrong_shape(categorical_policy, gaussian_policy):
    with assert_config_error("legal_actions"):
        categorical_policy.act(OBSERVATION, legal_actions=np.ones(2, bool))
    with assert_config_error("legal_actions"):
        gaussian_policy.value(make_observation(), legal_actions=np.ones(2, bool))

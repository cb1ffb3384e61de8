import contextlib

import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnax.environments import spaces
from helpers import probes
from helpers.probes import assert_config_error
from numpy.testing import assert_allclose

import purejaxrl as prl
from purejaxrl.envs import list_env_names

KEY = jax.random.key(0)
# MNISTBandit downloads its data set.
ENV_NAMES = [name for name in list_env_names() if name != "MNISTBandit-bsuite"]


@pytest.mark.parametrize("name", ENV_NAMES)
def test_make_gives_stable_types_for_every_env(name):
    def get_types(tree):
        return jax.tree.map(lambda leaf: (leaf.shape, leaf.dtype, leaf.weak_type), tree)

    promotes_rank = name == "Swimmer-misc"  # in gymnax's code
    with jax.numpy_rank_promotion("allow") if promotes_rank else contextlib.nullcontext():
        env = prl.make(name)
        state, view = jax.eval_shape(type(env).reset, env, KEY)
        next_state, time_step = jax.eval_shape(
            type(env).step, env, KEY, state, env.action_space.zero()
        )
    assert get_types((next_state, time_step.view, time_step.final_view)) == get_types(
        (state, view, view)
    )
    (leaf,) = env.observation_space.leaves
    assert (view.observation.shape, view.observation.dtype) == (leaf.shape, leaf.dtype)
    assert (leaf.dtype == bool) == name.endswith("MinAtar")
    assert (time_step.reward.shape, time_step.reward.dtype) == ((), np.float32)
    assert env.time_limit == env.params.max_steps_in_episode


def test_box_action_dtype_follows_x64_mode():
    with jax.enable_x64():
        env = prl.make("Pendulum-v1")
        state, _ = jax.eval_shape(env.reset, KEY)
        next_state, _ = jax.eval_shape(env.step, KEY, state, np.zeros(1, np.float32))
    assert next_state.last_u.dtype == np.float64


def test_make_settings_change_only_leaves():
    default, changed = prl.make("CartPole-v1"), prl.make("cartpole-V1", gravity=12)
    assert jax.tree.structure(default) == jax.tree.structure(changed)
    assert (changed.params.gravity, type(changed.params.gravity)) == (12, float)


def test_make_keeps_dtype_of_array_parameter():
    torques = prl.make("Acrobot-v1", available_torque=[-2, 0, 2]).params.available_torque
    assert (torques.tolist(), torques.dtype) == ([-2, 0, 2], np.float32)


def test_action_bounds_follow_traced_parameter():
    envs = jax.vmap(lambda torque: prl.make("Pendulum-v1", max_torque=torque))(np.float32([1, 3]))
    assert_allclose(envs.action_space.high, [[1], [3]])


def test_make_keeps_params_when_constructor_argument_changes():
    env = prl.make(prl.make("DeepSea-bsuite", size=4, unscaled_move_cost=0.5), size=6)
    assert env.observation_space.leaves[0].shape == (6, 6)
    assert (env.time_limit, env.params.unscaled_move_cost) == (6, 0.5)


@pytest.mark.parametrize(
    ("name", "setting", "expected"),
    [
        ("CartPole-v1", None, False),
        ("CartPole-v1", True, True),
        ("BernoulliBandit-misc", None, True),
        ("BernoulliBandit-misc", False, False),
    ],
)
def test_truncation_is_terminal_defaults_to_finite_horizon_envs(name, setting, expected):
    env = prl.make(name, truncation_is_terminal=setting)
    assert env.truncation_is_terminal == prl.make(env).truncation_is_terminal == expected


def test_encode_one_hot_encodes_discrete_observation():
    space = prl.make("FrozenLake-misc").observation_space
    assert_allclose(space.encode(np.array([0, 5])), np.eye(16)[[0, 5]])


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        ("CartPole", {}, "did you mean 'CartPole-v1'"),
        ("zzz", {}, "unknown environment 'zzz'; choose from CartPole-v1, "),
        ("CartPole-v1", {"gravit": 1}, "did you mean 'gravity'"),
        ("CartPole-v1", {"gravity": "high"}, "gravity must be a number"),
        ("CartPole-v1", {"gravity": [1, [2]]}, "gravity must be a number"),
        ("CartPole-v1", {"gravity": np.nan}, "gravity must be a number"),
        ("CartPole-v1", {"max_steps_in_episode": 0}, "max_steps_in_episode must be an integer"),
        ("CartPole-v1", {"max_steps_in_episode": 2.5}, "max_steps_in_episode must be an integer"),
        ("CartPole-v1", {"params": {"gravity": 1}}, "params must be a gymnax EnvParams"),
        ("CartPole-v1", {"truncation_is_terminal": "no"}, "truncation_is_terminal must be True"),
        ("CartPole-v1", {"log_info": "discont"}, "did you mean 'discount'"),
        ("CartPole-v1", {"log_info": "final_observation"}, "log_info entry .* must be a scalar"),
        ("Acrobot-v1", {"available_torque": "x"}, "available_torque must be an array"),
        ("Pendulum-v1", {"max_torque": -1}, "action_space has a low bound above"),
        ("FrozenLake-misc", {"map_name": "9x9"}, "cannot be built from .*map_name"),
        (probes.PROBE, {"lenght": 1}, "did you mean 'length'"),
        (probes.Probe, {}, "env must be a name or an instance"),
        (gymnax.make("Acrobot-v1"), {}, "env must be a name or an instance"),
    ],
)
def test_make_rejects_invalid_arguments(env, settings, message):
    with assert_config_error(message):
        prl.make(env, **settings)


@pytest.mark.parametrize(
    "space",
    [
        spaces.Dict({"move": spaces.Discrete(2)}),
        spaces.Box(0, 3, (2,), jnp.int32),
        spaces.Box(np.zeros(3), np.ones(3), (2,)),
        spaces.Discrete(0),
    ],
)
def test_make_rejects_unsupported_action_space(space):
    env = probes.Probe()
    env.action_space = lambda params: space
    with assert_config_error("action_space"):
        prl.make(env)

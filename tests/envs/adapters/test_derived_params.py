import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers.probes import collect_steps
from numpy.testing import assert_allclose, assert_array_equal

import purejaxrl as prl


@pytest.mark.parametrize(
    ("name", "settings", "length"),
    [
        ("MemoryChain-bsuite", {"memory_length": 1200}, 1201),
        ("UmbrellaChain-bsuite", {"chain_length": 150}, 150),
        ("DiscountingChain-bsuite", {"reward_timestep": [120, 3, 10, 30, 100]}, 120),
    ],
)
def test_derived_limit_reaches_final_reward(name, settings, length):
    env = prl.make(name, **settings)
    steps = collect_steps(env, length)
    assert env.time_limit == length
    assert_array_equal(np.flatnonzero(steps.terminated), [length - 1])
    assert abs(steps.reward[-1]) >= 1


def test_derived_limit_follows_chain_length_unless_specified():
    env = prl.make("UmbrellaChain-bsuite", chain_length=150)
    assert prl.make(env, chain_length=200, n_distractor=1).time_limit == 200
    assert prl.make("Catch-bsuite", rows=1003).time_limit == 1002
    assert prl.make(env, chain_length=20).time_limit == 100
    assert prl.make(prl.make(env, max_steps_in_episode=100), chain_length=200).time_limit == 100
    simulator, params = gymnax.make("UmbrellaChain-bsuite")
    assert prl.make(simulator, params.replace(chain_length=150)).time_limit == 150
    envs = jax.vmap(lambda length: prl.make(env, chain_length=length))(jnp.array([20, 300]))
    assert_array_equal(envs.max_steps, [100, 300])


def test_meta_maze_terminates_at_horizon():
    steps = collect_steps(prl.make("MetaMaze-misc", max_steps_in_episode=2), 2)
    assert_array_equal([steps.terminated, steps.truncated], [[False, True], [False, False]])


def test_cartpole_derives_total_mass_and_polemass_length_unless_specified():
    env = prl.make("CartPole-v1", masscart=2.0, length=2.0)
    assert_allclose([env.params.total_mass, env.params.polemass_length], [2.1, 0.2])
    assert prl.make(prl.make(env, total_mass=5.0), masscart=3.0).params.total_mass == 5
    traced = jax.jit(lambda env, mass: prl.make(env, masspole=mass).params)(env, 1.0)
    assert_allclose([traced.total_mass, traced.polemass_length], [3, 2])

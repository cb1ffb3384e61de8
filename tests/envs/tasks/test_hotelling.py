import jax
import numpy as np
import pytest
from helpers.probes import assert_config_error
from numpy.testing import assert_allclose

import purejaxrl as prl
from purejaxrl.envs.tasks.hotelling import HotellingParams, compute_demand

NAME = "Hotelling-v0"
compute_demands = jax.jit(jax.vmap(compute_demand, (0, 0, None)))


@jax.jit
def run_actions(env, actions):
    def step(state, inputs):
        key, action = inputs
        return env.step(key, state, action)

    key = jax.random.key(0)
    state, view = env.reset(key)
    _, steps = jax.lax.scan(step, state, (jax.random.split(key, len(actions)), actions))
    return view.observation, steps


def collect_rollout(env, actions):
    """Returns the initial observation and the stacked time steps of `actions`."""
    return jax.device_get(run_actions(env, np.array(actions, np.float32)))


def test_compute_demand_matches_worked_examples():
    # Each row is a price, a location, the rival's price and location, and the expected profit.
    table = np.array(
        [
            [0.5, 0.5, 1.0, 0.5, 0.5],
            [0.5, 0.25, 0.5, 0.75, 0.25],
            [0.5, 0.5, 0.5, 0.5, 0.25],
            [0.5, 0.5, 0.5, 0.0, 0.375],
            [0.4, 0.0, 0.5, 0.0, 0.24],
            [0.6, 0.0, 0.5, 0.0, 0.0],
        ]
    )
    profits = table[:, 0] * compute_demands(table[:, :2], table[:, 2:4], HotellingParams())
    assert_allclose(profits, table[:, 4], atol=1e-6)


@pytest.mark.parametrize(("valuation", "cost"), [(1.0, 1.0), (0.7, 2.0), (3.0, 0.5)])
def test_compute_demand_matches_customer_count(valuation, cost):
    offers = np.random.default_rng(0).random((2, 600, 2))
    offers[:, :400] = offers[:, :400].round(1)  # so that all customers on one side tie
    customers = (np.arange(2000) + 0.5) / 2000
    gain, rival_gain = valuation - offers[..., :1] - cost * np.abs(customers - offers[..., 1:])
    purchase_probs = (gain >= 0) * np.where(
        np.abs(gain - rival_gain) < 1e-9, 0.5, gain > rival_gain
    )
    params = HotellingParams(valuation=valuation, travel_cost=cost)
    assert_allclose(compute_demands(*offers, params), purchase_probs.mean(axis=1), atol=1e-3)


def test_hotelling_episode_against_travelling_salesman():
    env = prl.make(NAME, continuation=1, max_steps_in_episode=23)
    initial_observation, steps = collect_rollout(env, [[0.5, 0.5], [0.4, 0.0]] + [[2.0, -1.0]] * 21)
    observations = steps.final_view.observation
    assert initial_observation.tolist() == steps.view.observation[-1].tolist() == [1] + [0] * 10
    assert_allclose(
        observations[1], [0, 0.4, 0, 0.5, 0.05, 0.5, 0.5, 0.5, 0, 0.5, 0.025], atol=1e-6
    )
    assert_allclose(
        observations[-4:, 1:5],
        [[1, 0, 0.5, location] for location in (0.95, 1, 0.05, 0.1)],
        atol=1e-6,
    )
    assert_allclose(steps.reward[:3], [0.375, 0.24, 0], atol=1e-6)
    assert (steps.terminated.any(), np.flatnonzero(steps.truncated).tolist()) == (False, [22])


def test_hotelling_samples_custom_opponent_and_random_length():
    def copy_learner(inputs, key):
        return inputs.other, 0

    env = prl.make(NAME, opponents=["Fixed Firm", copy_learner], continuation=0.75)
    initial_observation, steps = collect_rollout(env, [[0.5, 0.5]] * 4000)
    assert steps.terminated.mean() == pytest.approx(0.25, abs=0.02)
    is_first_round = np.append(initial_observation[0], steps.view.observation[:-1, 0]) == 1
    assert set(steps.reward[~is_first_round]) == {0.5, 0.25}
    assert (steps.reward[is_first_round] == 0.5).mean() == pytest.approx(0.5, abs=0.05)
    with assert_config_error("needs built-in opponents"):
        prl.best_profits(env)


def test_best_profits_match_rollout():
    profits = prl.best_profits(prl.make(NAME))
    assert profits[:2] == pytest.approx((0.40, 0.325), abs=0.005)
    _, steps = collect_rollout(prl.make(NAME, continuation=1), [profits.constant_action] * 400)
    assert np.average(steps.reward, weights=0.985 ** np.arange(400)) == pytest.approx(
        profits.constant
    )
    fixed_firm_profits = prl.best_profits(prl.make(NAME, opponents="fixed-firm"))
    assert (*fixed_firm_profits[:2], *fixed_firm_profits.constant_action) == pytest.approx(
        (0.5,) * 4, abs=0.005
    )


@pytest.mark.parametrize(
    ("name", "value"), [("continuation", 1.1), ("travel_cost", 0), ("valuation", -1)]
)
def test_hotelling_rejects_invalid_params(name, value):
    with assert_config_error(f"{name} must be a (finite )?number"):
        prl.make(NAME, **{name: value})

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import rlax
from helpers import probes
from helpers.agent_methods import (
    apply_sgd_step,
    index_tree,
    init_state,
    perturb_params,
    update_state,
)
from helpers.probes import assert_close, make_observation
from numpy.testing import assert_allclose

import purejaxrl as prl
from purejaxrl.agents.components import build_component
from purejaxrl.agents.components.support.bounds import SupportConfig
from purejaxrl.envs.trajectory import flatten_time

ENV, BATCH = probes.MASKED, probes.make_masked_batch(2, 12)
ADAPTIVE = prl.C51(
    num_envs=16,
    num_steps=4,
    learning_starts=640,
    buffer_size=20_000,
    torso=prl.MLP((16,)),
    gamma=0.75,
    learning_rate=0.02,
    num_atoms=13,
)
FIXED = ADAPTIVE.replace(v_min=-3.0, v_max=3.0, target_period=5, anneal_learning_rate=True)
SUPPORT = np.linspace(-3, 3, 13, dtype=np.float32)


def run_agent(agent, env, **options):
    return prl.run(agent, env, 20_000, log_points=4, eval_episodes=0, progress=False, **options)


@jax.jit
def compute_reference_update(agent, state, steps):
    """Returns the loss, and the parameters after one step."""
    policy = agent.policy(ENV, state)

    def compute_logits(params, views):
        return policy.replace(params=params).forward(views).action_outputs

    def compute_loss(params):
        selector_params = state.params if agent.double else state.target_params
        next_q_values = jax.nn.softmax(compute_logits(selector_params, steps.final_view)) @ SUPPORT
        return jax.vmap(rlax.categorical_double_q_learning, (None, 0, 0, 0, 0, None, 0, 0))(
            jnp.asarray(SUPPORT),
            compute_logits(params, steps.view),
            steps.action,
            steps.reward,
            agent.gamma * ~steps.terminated,
            jnp.asarray(SUPPORT),
            compute_logits(state.target_params, steps.final_view),
            jnp.where(steps.final_view.legal_actions, next_q_values, -1e9),
        ).mean()

    with jax.numpy_rank_promotion("allow"):
        loss, grads = jax.value_and_grad(compute_loss)(state.params)
    return loss, apply_sgd_step(state.params, grads, agent.learning_rate)


@pytest.mark.shipped
@pytest.mark.parametrize("double", [True, False])
def test_c51_update_matches_rlax(double):
    agent = FIXED.replace(torso=prl.MLP(()), optimizer=optax.sgd)
    state = perturb_params(init_state(agent, ENV))
    agent = agent.replace(double=double).validate(ENV)
    expected_loss, expected_params = compute_reference_update(agent, state, flatten_time(BATCH))
    state, metrics = update_state(agent, ENV, state, BATCH)
    assert_allclose(metrics["loss"].total, expected_loss, rtol=1e-5)
    assert_close(state.params, expected_params)


@pytest.mark.filterwarnings("error:C51")
def test_c51_learns_bimodal_return_distribution():
    # The second reward is 0 with probability 0.25 and otherwise -2, so the return is 0 or -1.5.
    policy = run_agent(FIXED, prl.make(probes.PROBE, later=-2.0, lucky=2.0, length=2)).policy()
    support, probabilities = probes.to_numpy(policy.return_distribution(make_observation()))
    expected = 0.75 * np.isclose(support, -1.5) + 0.25 * np.isclose(support, 0, atol=1e-6)
    assert_allclose(probabilities, [expected] * 2, atol=0.04)
    assert_allclose(policy.q_values(make_observation()), probabilities @ support, atol=1e-5)


def test_fixed_bounds_are_stored_in_state():
    state = run_agent(FIXED, probes.OBSERVED_REWARD).state()
    assert_allclose(ADAPTIVE.policy(probes.OBSERVED_REWARD, state).support, SUPPORT, atol=1e-6)


def test_run_warns_of_rare_reward_outside_support():
    env = prl.make(probes.PROBE, lucky=9.0, length=20, max_steps_in_episode=20)
    with pytest.warns(UserWarning, match="100% of the mass lies above v_max=3"):
        run_agent(FIXED, env)


def test_run_logs_and_warns_of_clipped_mass():
    env = prl.make(probes.PROBE, first=1.0, lucky=9.0)
    with pytest.warns(UserWarning, match=r"2\d% of the mass lies above v_max=3"):
        metrics = run_agent(FIXED, env).metrics
    assert_allclose(metrics["clipped_above"], 0.25, atol=0.03)
    assert_allclose(metrics["clipped_below"], 0)


@jax.jit
def observe_rewards(agent, state, steps):
    return build_component(SupportConfig, agent).observe_rewards(ENV, state, steps)


@pytest.mark.parametrize(
    ("rewards", "terminated", "gamma", "expected_bounds"),
    [
        ([1, 1, 1, 1], [0, 0, 0, 1], 0.75, [0, 4]),
        ([-1, 3, -1, 3], [0, 0, 0, 0], 0.75, [-2, 6]),
        ([0.5, -3, 0.5, -3], [0, 1, 0, 1], 0.75, [-3, 2]),
        ([0, 0, 0, 8], [0, 0, 0, 0], 0.5, [0, 8]),
        ([1, 1, 1, 1], [0, 0, 0, 0], 1.0, [0, 4]),
        ([0, 0, 0, 0], [0, 0, 0, 1], 0.75, [0, 0]),
    ],
    ids=["constant", "both-signs", "terminal", "rare", "undiscounted", "no-reward"],
)
def test_warmup_estimates_support_from_rewards(rewards, terminated, gamma, expected_bounds):
    agent = ADAPTIVE.replace(gamma=gamma)
    state = init_state(agent, ENV)
    batch = probes.make_masked_batch(4, 1).replace(
        reward=np.float32(rewards)[:, None], terminated=np.bool_(terminated)[:, None]
    )
    for time in range(4):
        state = observe_rewards(agent, state, index_tree(batch, [time]))
    assert_allclose(agent.policy(ENV, state).support, np.linspace(*expected_bounds, 13), atol=1e-6)


def test_update_on_user_trajectory_sets_support_and_ends_warmup():
    state, _ = update_state(ADAPTIVE, ENV, init_state(ADAPTIVE, ENV), BATCH)
    assert state.support_bounds[1] >= BATCH.reward.max()
    state, _ = update_state(ADAPTIVE, ENV, state, BATCH.replace(reward=9 * BATCH.reward))
    assert state.support_bounds[1] >= 9 * BATCH.reward.max()
    assert ADAPTIVE.replace(epsilon_start=0.5).policy(ENV, state).epsilon == 0.5


@pytest.mark.parametrize(
    ("first_params", "second_params", "expected"),
    [
        ({}, {"cued": 5.0}, [5, -5]),
        ({"cued": 0.1}, {"cued": 5.0}, [5, -5]),
        ({"first": -0.01}, {"first": 2.0, "later": 2.0, "length": 1000}, [8, 8]),
    ],
    ids=["no-reward", "larger-reward", "repeated-reward"],
)
@pytest.mark.filterwarnings("error:C51")
def test_adaptive_support_widens_for_rewards_after_warmup(first_params, second_params, expected):
    agent = ADAPTIVE.replace(target_period=5, buffer_size=2000)
    first_run = run_agent(agent, prl.make(probes.PROBE, **first_params))
    assert np.isfinite(first_run.metrics["loss"]).all()
    policy = run_agent(agent, prl.make(probes.PROBE, **second_params), init_from=first_run).policy()
    assert_allclose([policy.value(make_observation(sign)) for sign in (1, -1)], expected, rtol=0.05)


def test_changed_bounds_preserve_q_values_of_both_networks():
    agent = FIXED.replace(torso=prl.MLP(()), dueling=True, learning_rate=0.0)
    state = perturb_params(init_state(agent, ENV), std=0.5)
    state = state.replace(warmup_steps_remaining=np.int32(0))

    @jax.jit
    def compute_q_values(state):
        policy, views = agent.policy(ENV, state), flatten_time(BATCH.view)
        target = policy.replace(params=state.target_params)
        return jnp.stack([x.compute_unmasked_q_values(views)[0] for x in (policy, target)])

    expected = np.asarray(compute_q_values(state))
    assert expected.std() > 0.5
    for v_min, v_max in [(-3.0, 6.0), (-20.0, 3.0), (-300.0, 500.0)]:
        next_state, _ = update_state(agent.replace(v_min=v_min, v_max=v_max), ENV, state, BATCH)
        assert_allclose(next_state.support_bounds, [v_min, v_max])
        # Without a transfer, the error would be at least 1.
        assert np.abs(np.asarray(compute_q_values(next_state)) - expected).mean() < 0.15

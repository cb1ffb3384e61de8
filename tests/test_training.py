import jax
import numpy as np
import pytest
from helpers import probes
from helpers.probes import assert_config_error
from numpy.testing import assert_allclose, assert_array_equal

import purejaxrl as prl
from purejaxrl import training

KEY = jax.random.key(0)
ENV = prl.make(probes.PROBE, first=10, later=1, length=5, max_steps_in_episode=20, log_info="time")
PPO = prl.PPO(
    num_envs=2,
    num_steps=2,
    num_minibatches=1,
    learning_rate=0.01,
    anneal_learning_rate=True,
    normalize_observations=True,
    torso=prl.MLP(()),
)


class CounterAgent(prl.Agent):
    """A custom agent of 10 steps per iteration, which only reports its iteration and progress."""

    @property
    def steps_per_iteration(self):
        return 10

    def init(self, env, key):
        return prl.AgentState(key=key)

    def collect(self, env, state, key):
        return state, None, {"random_value": jax.random.uniform(key)}

    def update(self, env, state, batch, key):
        is_odd = state.iteration % 2
        return state, {
            "iteration": state.iteration,
            "odd_iteration": prl.Mean(is_odd * state.iteration, is_odd),
            "iteration_sum": prl.Total(state.iteration),
            "progress": state.progress,
        }

    def policy(self, env, state):
        return prl.Policy(env.observation_space, env.action_space)


def train_counter(env_steps, key=KEY, **options):
    return prl.train(CounterAgent(), ENV, key, env_steps, **options)


@pytest.fixture(scope="module")
def ppo_result():
    return prl.train(PPO, ENV, KEY, 20)


@pytest.mark.parametrize(
    ("env_steps", "log_points", "expected_steps", "expected_iterations"),
    [
        (10, 100, [10], [0]),
        (39, 100, [10, 20, 30], [0, 1, 2]),
        (7e1, 3, [20, 40, 70], [0.5, 2.5, 5]),
        (np.int64(105), 1, [100], [4.5]),
    ],
)
def test_train_rounds_budget_down_and_averages_between_log_points(
    env_steps, log_points, expected_steps, expected_iterations
):
    result = train_counter(env_steps, log_points=log_points)
    assert result.env_steps == 10 * int(result.state.iteration) == expected_steps[-1]
    assert_allclose(result.metrics["env_steps"], expected_steps)
    assert_allclose(result.metrics["iteration"], expected_iterations)


def test_train_averages_mean_over_events_and_sums_total():
    metrics = train_counter(100, log_points=1).metrics
    assert_allclose(metrics["odd_iteration"], [5])
    assert_allclose(metrics["iteration_sum"], [45])


def test_plan_iterations_accepts_budget_above_int32_range():
    _, iteration_counts = training.plan_iterations(prl.PPO(), ENV, 2**40 + 1, 100)
    assert iteration_counts.sum(dtype=np.int64) * 1024 == 2**40


def test_train_program_is_independent_of_budget():
    def format_program(env_steps):
        return str(jax.make_jaxpr(lambda: train_counter(env_steps, log_points=3).metrics)())

    assert format_program(10**9) == format_program(30)


def test_resumed_training_has_new_horizon_and_random_stream_of_its_key():
    uninterrupted, first_half = train_counter(60).metrics, train_counter(30)
    same_key = train_counter(30, state=first_half.state).metrics
    other_key = train_counter(30, jax.random.key(1), state=first_half.state).metrics
    assert_allclose(first_half.metrics["progress"], np.arange(3) / 3, rtol=1e-6)
    assert_allclose(same_key["progress"], np.arange(3, 6) / 6, rtol=1e-6)
    assert_array_equal(same_key["random_value"], np.asarray(uninterrupted["random_value"])[3:])
    assert len(np.union1d(uninterrupted["random_value"], other_key["random_value"])) == 9


def test_train_treats_legacy_key_as_typed_key():
    legacy, typed = train_counter(30, jax.random.PRNGKey(0)), train_counter(30)
    assert_array_equal(legacy.metrics["random_value"], typed.metrics["random_value"])


def test_episode_metrics_are_nan_at_log_point_without_finished_episode(ppo_result):
    assert_array_equal(ppo_result.metrics["episodes"], [0, 0, 2, 0, 2])
    assert_array_equal(ppo_result.metrics["episode_return"], [np.nan, np.nan, 14, np.nan, 14])
    assert_array_equal(ppo_result.metrics["episode_length"], [np.nan, np.nan, 5, np.nan, 5])


def test_train_logs_info_entries_and_annealed_learning_rate(ppo_result):
    metrics = ppo_result.metrics
    assert_allclose(metrics["info/time"], [1.5, 3.5, 3, 2.5, 4.5])
    assert_allclose(metrics["learning_rate"], [0.01, 0.008, 0.006, 0.004, 0.002], rtol=1e-5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"env_steps": 3}, "env_steps=3 is less than one iteration of 4 steps"),
        ({"env_steps": 10.5}, "env_steps must be an integer >= 1, got 10.5"),
        ({"env_steps": np.inf}, "env_steps must be an integer >= 1, got inf"),
        ({"env_steps": 10**400}, "env_steps must be an integer <= "),
        ({"log_points": 0}, "log_points must be an integer >= 1, got 0"),
        ({"key": 0}, "key must be one key"),
        ({"key": jax.random.split(KEY)}, "key must be one key"),
        ({"env": "CartPole-v1"}, r"env must .* prl\.make"),
        ({"agent": prl.PPO}, "agent must be an instance"),
        ({"agent": probes.BOX_CHOICE.action_space}, "agent must be an instance"),
        ({"state": "runs/a"}, "state must be an earlier result's state"),
    ],
)
def test_train_rejects_invalid_argument(arguments, message):
    with assert_config_error(message):
        prl.train(**{"agent": PPO, "env": ENV, "key": KEY, "env_steps": 20} | arguments)


def test_train_rejects_traced_budget():
    with assert_config_error("env_steps is static"):
        jax.jit(lambda env_steps: prl.train(PPO, ENV, KEY, env_steps))(20)


@pytest.mark.parametrize(
    ("changes", "field_name"),
    [
        ({"num_envs": 4}, "actors"),
        ({"torso": prl.MLP((3,))}, "params"),
        ({"normalize_observations": False}, "observation_moments"),
    ],
)
def test_train_rejects_state_of_other_settings(ppo_result, changes, field_name):
    agent = PPO.replace(**changes)
    with assert_config_error(f"state does not fit.*state.{field_name}"):
        # `allow_unused` skips the trace of an iteration, which this check does not need.
        prl.train(agent, ENV, KEY, 80, state=ppo_result.state, allow_unused=True)

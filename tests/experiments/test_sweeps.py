import functools

import numpy as np
import optax
import pytest
from helpers.probes import record_compilations
from helpers.toy import ENV, TINY_PPO, run_toy_agent

import purejaxrl as prl
from purejaxrl.experiments.execution import run_functions
from purejaxrl.experiments.overrides import apply_overrides
from purejaxrl.experiments.sweeps import format_label


def test_grid_sweep_has_one_axis_per_setting():
    run = run_toy_agent(
        seeds=[4, 2], sweep={"rate": np.float32([0.1, 2]), "env.reward_scale": [1, 3, 5]}
    )
    assert run.scores.dims == ("rate", "env.reward_scale", "seed")
    assert run.scores.sel({"rate": 0.1, "env.reward_scale": 3, "seed": 2}) == pytest.approx(12)
    np.testing.assert_allclose(run.scores[..., 0], np.outer([4, 80], [1, 3, 5]), 1e-6)
    assert run.metrics["metric/rate"].sel(rate=2).mean() == 2
    assert run.policy(2, rate=0.1, **{"env.reward_scale": 5}).level == pytest.approx(1)
    assert run.setup(rate=2, **{"env.reward_scale": 5}).env.params.reward_scale == 5


def test_point_list_sweep_has_single_axis():
    run = run_toy_agent(
        sweep=[{"rate": 1, "env.reward_scale": 2}, {"env.reward_scale": 3, "rate": 2}]
    )
    assert run.scores.dims == ("point", "seed")
    assert run.scores["env.reward_scale"].values.tolist() == [2, 3]
    assert run.scores.values.tolist() == [[80], [240]]
    assert run.policy(point=1).level == run.policy(rate=2).level == 20


def test_static_sweep_compiles_once_per_value_and_aligns_log_points():
    sweep = {"num_envs": [5, 7], "rate": [1, 2]}
    with record_compilations() as program_names:
        run = run_toy_agent(env_steps=100, sweep=sweep, eval_episodes=0)
    assert run.metrics.env_steps.values.tolist() == [33, 66, 100]
    assert run.metrics.true_env_steps[:, 0, 0].values.tolist() == [[20, 60, 100], [28, 56, 84]]
    assert program_names.count(f"jit({run_functions.continue_training.__name__})") == 2


@pytest.mark.parametrize(
    ("point", "message"),
    [
        ({}, "choose one point"),
        ({"rate": 3}, r"no sweep point matches rate=3; the swept values are \[1, 2\]"),
        ({"rte": 1}, "did you mean 'rate'"),
        ({"rate": 1, "seed": 9}, "seed must be one of"),
    ],
)
def test_policy_rejects_invalid_run_selection(point, message):
    with pytest.raises(prl.ConfigError, match=message):
        run_toy_agent(sweep={"rate": [1, 2]}).policy(**point)


def test_apply_overrides_sets_torso_fields_and_constructor_arguments():
    agent, _ = apply_overrides(
        TINY_PPO, ENV, {"torso.activation": "ReLU", "torso": prl.MLP((8, 8))}
    )
    assert agent.torso == prl.MLP((8, 8), "relu")
    _, env = apply_overrides(TINY_PPO, prl.make("Catch-bsuite", rows=6), {"env.columns": 3})
    assert env.observation_space.leaves[0].shape == (6, 3)


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (prl.MLP([32]), "MLP((32,), tanh)"),
        (functools.partial(optax.sgd, momentum=0.9), "sgd(momentum=0.9)"),
        (None, "None"),
        ([8, 8], "(8, 8)"),
    ],
)
def test_format_label_describes_value(value, expected):
    assert format_label(value) == expected

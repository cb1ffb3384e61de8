import types
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy
from helpers.probes import record_compilations
from helpers.toy import (
    ENV,
    NOISY_AGENT,
    TINY_PPO,
    ToyAgent,
    ToyEnv,
    assert_same_run,
    pause_at,
    run_toy_agent,
)

import purejaxrl as prl
from purejaxrl.experiments.execution import batch_programs, training_loop


def test_run_metrics_and_scores_match_closed_form():
    run = run_toy_agent(env_steps=83, seeds=2, log_points=5)
    assert run.metrics.episode_return.dims == ("seed", "env_steps")
    # Two iterations per log point, at levels 0 and 1, then 2 and 3, ..., for four steps each.
    assert run.metrics.episode_return.values.tolist() == [[2, 10, 18, 26, 34]] * 2
    assert run.metrics.episodes.values.tolist() == [[4] * 5] * 2
    assert run.metrics.env_steps.values.tolist() == [16, 33, 49, 66, 83]
    assert run.metrics.true_env_steps.values.tolist() == [[16, 32, 48, 64, 80]] * 2
    assert run.scores.values.tolist() == [40, 40]
    assert run.env_steps.values.tolist() == [80, 80]
    assert run.status.values.tolist() == ["finished"] * 2
    assert run.policy(seed=1).act(np.zeros(1))[0] == 10


def test_run_seed_matches_train_with_same_key():
    env = prl.make("CartPole-v1")
    run = prl.run(TINY_PPO, env, 320, seeds=[7, 3], log_points=4, eval_episodes=0, progress=False)
    result = prl.train(TINY_PPO, env, jax.random.key(3), 320, log_points=4)
    for name in ("episode_return", "value_loss", "kl"):
        np.testing.assert_allclose(run.metrics[name].sel(seed=3), result.metrics[name], 1e-3, 1e-8)
    observation = np.ones(4)
    actual, expected = run.policy(3).value(observation), result.policy.value(observation)
    np.testing.assert_allclose(actual, expected, 1e-4)


def test_run_seed_independent_of_other_runs(monkeypatch):
    monkeypatch.setattr("purejaxrl.experiments.execution.scheduler.count_threads", lambda _: 2)
    single = run_toy_agent(NOISY_AGENT, seeds=[5]).metrics.rate.sel(seed=5)
    batched = run_toy_agent(NOISY_AGENT, seeds=9, sweep={"env.reward_scale": [1, 2]}).metrics.rate
    np.testing.assert_allclose(batched.sel(seed=5), [single, single], 1e-6)
    assert len(np.unique(batched[0, :, 0])) == 9


def test_run_reuses_programs_for_new_coefficients_seeds_and_budget():
    run_toy_agent(seeds=2)
    sweep = {"rate": [2, 3], "env.reward_scale": [0.5]}
    with record_compilations() as program_names:
        run = run_toy_agent(ToyAgent(noise=1), env_steps=800, seeds=[4], sweep=sweep, log_points=7)
    assert program_names == []
    assert run.status.values.ravel().tolist() == ["finished"] * 2


def test_run_results_independent_of_chunk_size(monkeypatch):
    options = {"env_steps": 800, "seeds": 2, "log_points": 3}
    expected = run_toy_agent(NOISY_AGENT, **options)
    monkeypatch.setattr(training_loop, "ROUND_SECONDS", 0.002)
    assert_same_run(expected, run_toy_agent(NOISY_AGENT, **options))


def test_run_reports_divergence_without_affecting_other_runs():
    run = run_toy_agent(seeds=4, sweep={"rate": [1.0, 2e38]})
    assert run.diverged.values.tolist() == [[False] * 4, [True] * 4]
    np.testing.assert_array_equal(run.scores, [[40] * 4, [np.nan] * 4])
    assert run.summary().diverged.tolist() == [0, 4]
    assert run.summary().score.tolist() == [40, 0]  # the lowest return that was logged


class NanRewardEnv(ToyEnv):
    """The reward is NaN at level 10, which only the final policy reaches."""

    def step_env(self, key, state, action, params):
        observation, state, reward, *rest = super().step_env(key, state, action, params)
        return observation, state, jnp.where(action[0] == 10, jnp.nan, reward - 1), *rest


def test_nan_score_imputed_equally_in_run_and_study():
    agents = {"nan": ToyAgent(), "finite": ToyAgent(rate=0.5)}
    study = prl.compare(agents, {"env": prl.make(NanRewardEnv())}, 80, seeds=2, progress=False)
    run = study.runs["nan"]["env"]
    assert run.status.values.tolist() == ["diverged"] * 2
    assert np.isnan(run.scores).all()
    min_return = study.runs["finite"]["env"].divergence_score
    assert min_return == pytest.approx(-4, abs=0.4)  # level 0's return, or a random policy's
    assert run.imputed_scores.mean("seed") == run.summary().score.item() == min_return
    assert study.summary().env.tolist() == [min_return, 16]
    assert study.summary().diverged.tolist() == [run.summary().diverged.item(), 0] == [2, 0]


def test_run_results_independent_of_default_prng_impl(monkeypatch, tmp_path):
    monkeypatch.setattr("purejaxrl.experiments.execution.scheduler.count_threads", lambda _: 1)
    expected = run_toy_agent(NOISY_AGENT, seeds=4)
    with jax.default_prng_impl("rbg"):
        run_toy_agent(NOISY_AGENT, seeds=4, directory=tmp_path, callback=pause_at(24))
        assert_same_run(run_toy_agent(NOISY_AGENT, seeds=4, directory=tmp_path), expected)
        level = prl.train(NOISY_AGENT, ENV, jax.random.PRNGKey(3), 80).policy.level
    assert level == pytest.approx(expected.policy(3).level)


def test_summary_matches_student_t_interval():
    run = run_toy_agent(NOISY_AGENT, seeds=5)
    expected = scipy.stats.ttest_1samp(run.scores.values, 0).confidence_interval()
    assert run.summary()[["low", "high"]].values[0] == pytest.approx(expected)


def test_target_return_stops_runs_individually():
    run = run_toy_agent(seeds=4, sweep={"rate": [1, 2, 0.1]}, target_return=15)
    assert run.status[:, 0].values.tolist() == ["target_return", "target_return", "finished"]
    assert run.env_steps[:, 0].values.tolist() == [40, 24, 80]
    assert run.scores[:2, 0].values.tolist() == [20, 24]
    np.testing.assert_array_equal(run.metrics.episode_return[1, 0, :4], [0, 8, 16, np.nan])


@pytest.mark.parametrize("budget", [80, 1e9])
def test_max_episodes_stops_run_regardless_of_budget(budget):
    run = run_toy_agent(env_steps=budget, max_episodes=7)
    assert (run.status.item(), run.env_steps.item()) == ("max_episodes", 32)
    assert run.metrics.episodes.sum() == 8


@pytest.mark.parametrize(
    ("options", "steps"), [({"callback": pause_at(24)}, 24), ({"max_seconds": 0}, 8)]
)
def test_paused_run_is_scored_on_current_policy(options, steps):
    run = run_toy_agent(**options)
    assert (run.status.item(), run.env_steps.item()) == ("unfinished", steps)
    assert run.scores.item() == steps / 2


def test_paused_run_is_scored_on_its_latest_policy_without_a_save(monkeypatch):
    monkeypatch.setattr("purejaxrl.experiments.execution.scheduler.count_threads", lambda _: 1)
    monkeypatch.setattr(training_loop, "MAX_SAVE_TIME_FRACTION", -1)
    run = run_toy_agent(sweep={"rate": [0.25, 0.5, 2, 4]}, target_return=15, callback=pause_at(40))
    assert run.scores.values.ravel().tolist() == [5, 10, 24, 32]


def test_periodic_evaluation_keeps_best_policy_and_snapshots():
    run = run_toy_agent(ToyAgent(peak=6), eval_every=16, snapshot_every=30)
    returns = run.metrics.eval_return[0].dropna("env_steps")
    assert returns.env_steps.values.tolist() == [16, 32, 48, 64, 80]
    assert returns.values.tolist() == [8, 16, 24, 16, 8]
    assert (run.policy().level, run.policy(best=True).level) == (2, 6)
    assert run.snapshots == [32, 64]
    assert run.policy(snapshot=30).level == 4


def test_evaluation_and_episode_log_do_not_affect_training():
    monitored = run_toy_agent(NOISY_AGENT, eval_every=8, episode_log=3)
    np.testing.assert_array_equal(monitored.metrics.rate, run_toy_agent(NOISY_AGENT).metrics.rate)


def test_episode_log_keeps_latest_episodes():
    run = run_toy_agent(episode_log=3)
    assert run.episodes.columns.tolist() == ["env_steps", "env", "return", "length"]
    assert run.episodes.values.tolist() == [[72, 1, 32, 4], [80, 0, 36, 4], [80, 1, 36, 4]]
    continued = prl.train(ToyAgent(), ENV, jax.random.key(0), 8, state=run.state())
    assert continued.policy.level == 11


def test_run_results_independent_of_max_parallel():
    options = {"seeds": 3, "sweep": {"rate": [1, 2]}}
    staged = run_toy_agent(NOISY_AGENT, max_parallel=2, **options)
    assert staged.metrics.identical(run_toy_agent(NOISY_AGENT, **options).metrics)
    with pytest.raises(prl.ConfigError, match=r"no training state.*Pass directory="):
        staged.state(rate=1)


class MilestoneAgent(ToyAgent):
    """Reaches a milestone at the end of every second `milestone_period`."""

    milestone_period = 2

    def count_milestones(self, state):
        return state.iteration // 4


def test_run_keeps_policy_when_milestone_count_increases():
    run = run_toy_agent(MilestoneAgent(), log_points=1, eval_episodes=0)
    levels = {env_steps: policy.level for env_steps, policy in run.accepted().items()}
    assert levels == {0: 0, 32: 4, 64: 8}


def test_init_from_matches_points_and_seeds():
    first = run_toy_agent(sweep={"rate": [1, 3]})
    second = run_toy_agent(
        init_from=first, seeds=2, sweep={"rate": [3, 1], "env.reward_scale": [2]}
    )
    assert second.scores.values.ravel().tolist() == [480, 480, 160, 160]
    with pytest.raises(prl.ConfigError, match="choose one point of the sweep by rate"):
        run_toy_agent(init_from=first)
    with pytest.raises(prl.ConfigError, match="init_from does not fit"):
        run_toy_agent(ToyAgent(num_envs=3), init_from=first, sweep={"rate": [1]})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"env_steps": 7}, "env_steps=7 is less than one iteration"),
        ({"seeds": 0}, "seeds must be an integer >= 1"),
        ({"seeds": [1, 1]}, "without duplicates"),
        ({"seeds": 1e9}, "seeds must be an integer <= 100000"),
        ({"sweep": {"rte": [1]}}, "did you mean 'rate'"),
        ({"sweep": {"env.max_steps_in_episod": [1]}}, "did you mean 'max_steps_in_episode'"),
        ({"sweep": {"rate": [1, -1]}}, "rate must be .*, got -1"),
        ({"sweep": {"rate": 1}}, "must be a list of values"),
        ({"sweep": {"rate": [1, 1.0]}}, "has duplicate values"),
        ({"sweep": {"rate": range(1000), "peak": range(1000)}}, "the limit is 100000"),
        ({"sweep": [{"rate": 1}, {"peak": 1}]}, "same names"),
        ({"eval_every": 8, "eval_episodes": 0}, "eval_every=8 requires eval_episodes"),
        ({"target_return": "high"}, "target_return must be a number"),
        ({"devices": "cpu"}, "devices must be"),
        ({"seeds": jax.random.split(jax.random.key(0))}, "not PRNG keys"),
        ({"loggers": ["csv"]}, "loggers must be a list"),
        ({"loggers": [prl.Logger]}, "loggers must be a list"),
        ({"agent": ToyAgent(num_envs=2**28), "env_steps": 2**32}, "GiB.*lower num_envs"),
        ({"agent": ToyAgent(num_envs=1e9), "env_steps": 1e12}, "an iteration has 4000000000 steps"),
        ({"agent": ToyAgent(num_envs=1e30)}, "num_envs must be an integer <="),
        ({"sweep": {"env.frame_stack": [1e9]}}, "frame_stack must be an integer <="),
        ({"checkpoint_seconds": 10**400}, "too large for a float"),
        ({"eval_episodes": 1e9}, "GiB.*lower eval_episodes"),
        ({"eval_episodes": 1e10}, "eval_episodes must be an integer <="),
        ({"episode_log": 1e9}, "GiB.*lower episode_log"),
        ({"seeds": 1e4, "log_points": 1e5, "env_steps": 1e6}, "GiB.*lower log_points"),
        ({"eval_every": 81}, "eval_every=81 has no effect"),
        ({"snapshot_every": 1e6}, "snapshot_every=1000000 has no effect"),
        ({"progress": "False"}, "progress must be True or False"),
    ],
)
def test_run_rejects_invalid_input_before_compiling_or_writing(
    options, message, tmp_path, monkeypatch
):
    monkeypatch.setattr("psutil.virtual_memory", lambda: types.SimpleNamespace(total=2**33))
    # A log of compilations would miss a program that an earlier test has compiled.
    monkeypatch.setattr(batch_programs, "jit_over_runs", mock.Mock(side_effect=AssertionError))
    with pytest.raises(prl.ConfigError, match=message) as raised:
        run_toy_agent(directory=tmp_path / "run", **options)
    assert "\n" not in str(raised.value)
    assert not (tmp_path / "run").exists()

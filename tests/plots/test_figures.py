import io

import jax
import numpy as np
import pytest
from helpers.toy import ToyAgent, run_toy_agent
from PIL import Image

import purejaxrl as prl
from purejaxrl import plots
from purejaxrl.policies.uniform_random import RandomPolicy


def test_plot_shows_mean_over_seeds_and_applies_smoothing():
    run = run_toy_agent(ToyAgent(noise=1), seeds=3, sweep={"rate": [1, 2]})
    (axes,) = run.plot().axes
    returns = run.metrics.episode_return.sel(rate=2).mean("seed").values
    np.testing.assert_allclose(axes.lines[1].get_xydata().T, [run.metrics.env_steps, returns], 1e-6)
    assert [text.get_text() for text in axes.get_legend().texts] == ["rate=1", "rate=2"]
    assert len(axes.collections) == 2
    smoothed_returns = run.plot("Episode_Return", smoothing=3).axes[0].lines[1].get_ydata()
    np.testing.assert_allclose(
        smoothed_returns[1:-1], np.convolve(returns, np.ones(3) / 3, "valid"), 1e-6
    )


def test_plot_sweep_uses_heat_map_for_grid_and_intervals_for_one_axis():
    heat_map = run_toy_agent(sweep={"rate": [1, 2], "env.reward_scale": [1, 2, 3]}).plot_sweep()
    assert heat_map.axes[0].images[0].get_array().tolist() == [[40, 80, 120], [80, 160, 240]]
    intervals = run_toy_agent(sweep={"rate": [1, 2]}).plot_sweep()
    assert intervals.axes[0].collections[1].get_offsets()[:, 0].tolist() == [40, 80]


def test_plot_curves_escapes_math_text_in_labels():
    band = plots.Band(*np.ones((4, 2)))
    figure = plots.plot_curves({"title": {r"_$\nonsense{$": band}}, "metric")
    figure.savefig(io.BytesIO())
    assert figure.axes[0].get_legend().texts[0].get_text() == r"_\$\nonsense{\$"


@pytest.mark.parametrize(
    "name", ["CartPole-v1", "Pendulum-v1", "Breakout-MinAtar", "FourRooms-misc", "Reacher-misc"]
)
def test_save_gif_writes_one_frame_per_step(name, tmp_path):
    env = prl.make(name, max_steps_in_episode=4)
    policy = RandomPolicy(env.observation_space, env.action_space)
    with jax.numpy_rank_promotion("allow"):
        episodes = prl.rollout(policy, env, jax.random.key(0), sample=True)
    with Image.open(prl.save_gif(episodes, env, tmp_path / "new" / "é.GIF")) as gif:
        assert gif.n_frames == 4


def test_curves_have_distinct_labels_for_close_values():
    run = run_toy_agent(sweep={"rate": [0.99995, 0.99999, 1.0]})
    assert list(run.compute_curves()) == ["rate=0.99995", "rate=0.99999", "rate=1.0"]

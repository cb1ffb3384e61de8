import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers.probes import assert_config_error
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

import purejaxrl as prl
from purejaxrl import plots

AGENT = prl.PPO(num_envs=2, num_steps=8, num_epochs=1, num_minibatches=2, torso=prl.MLP((4,)))


class AlternatingPolicy(prl.Policy):
    """Alternates between C and D, using only its recurrent state."""

    def initial_memory(self):
        return jnp.int32(0)

    def act(self, observation, *, memory=None, key=None, legal_actions=None):
        return memory, 1 - memory


def get_axes_by_title(figure):
    return {axes.get_title() or axes.get_ylabel(): axes for axes in figure.axes}


def test_plot_dilemma_shows_moves_and_metrics_of_scripted_policy():
    # Every C is seen as D, so tit-for-tat defects from the second round on.
    env = prl.make("PrisonersDilemma-v0", rounds=4, noise=1, frame_stack=2)
    logged = {"info/opening": [0.2, 0, 0.4], "info/opening_C": [0.1, 0, 0.1], "loss": [3, 2, 1]}
    metrics = {name: np.array(values, float) for name, values in logged.items()}
    policy = AlternatingPolicy(env.observation_space, env.action_space)
    axes_by_title = get_axes_by_title(
        plots.plot_dilemma(policy, env, np.array([10, 20, 30]), metrics, "scripted")
    )
    (cooperation_line,) = axes_by_title["Probability of cooperating, by opponent"].lines
    assert cooperation_line.get_ydata().tolist() == [1, 0, 1, 0]
    game_axes = axes_by_title["One game against tit-for-tat"]
    assert_array_equal(
        game_axes.collections[0].get_array(), [[0, 1, 0, 1], [1] * 4, [0, 1, 1, 1], [1] * 4]
    )
    assert game_axes.lines[0].get_xydata().tolist() == [[1, 1], [3, 1], [1, 3]]
    assert_allclose(axes_by_title["Opening move"].lines[0].get_xydata(), [[10, 0.5], [30, 0.25]])
    assert axes_by_title["Losses"].lines[0].get_ydata().tolist() == [3, 2, 1]
    assert axes_by_title["Mean payoff per round"].texts[0].get_text() == "not logged"


def test_dilemma_view_plots_current_policy_without_affecting_training(monkeypatch, tmp_path):
    # The settings equal those in tests/cli/test_commands.py, so that compiled programs are reused.
    env = prl.make("PrisonersDilemma-v0", opponents=["Tit for_tat", "PAVLOV"], rounds=5)
    plotted_params, plot_dilemma = [], plots.plot_dilemma

    def record_params_and_plot(policy, *args):
        plotted_params.append(policy.params)
        # Only the final figure is checked, so the first is left empty to save time.
        return plot_dilemma(policy, *args) if len(plotted_params) == 2 else Figure()

    monkeypatch.setattr(plots, "plot_dilemma", record_params_and_plot)
    view = prl.DilemmaView(seed=1, path=tmp_path / "new" / "live.png", seconds=0)
    options = {"seeds": 2, "eval_episodes": 0, "progress": False, "callback": lambda rows: False}
    run_with_view = prl.run(AGENT, env, 32, loggers=[view], **options)
    reference_run = prl.run(AGENT, env, 32, snapshot_every=16, **options)
    assert run_with_view.metrics.equals(reference_run.metrics)
    expected = [reference_run.policy(1, snapshot=16).params, reference_run.policy(1).params]
    jax.tree.map(assert_array_equal, plotted_params, expected)
    assert Image.open(view.path).format == "PNG"

    metrics = run_with_view.metrics.sel(seed=1)
    payoff = metrics["info/CC"] - metrics["info/CD"] + 2 * metrics["info/DC"]
    assert_allclose(
        get_axes_by_title(view.figure)["Mean payoff per round"].lines[0].get_ydata(), payoff
    )
    assert "value\nloss" in get_axes_by_title(view.figure)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("CartPole-v1", {}, "must be PrisonersDilemma-v0"),
        ("PrisonersDilemma-v0", {"seed": 3}, "seed must be one of"),
        ("PrisonersDilemma-v0", {"path": "live.doc"}, "must end in .png"),
    ],
)
def test_dilemma_view_rejects_invalid_configuration(name, options, message):
    with assert_config_error(message):
        prl.run(AGENT, prl.make(name), 32, loggers=[prl.DilemmaView(**options)])

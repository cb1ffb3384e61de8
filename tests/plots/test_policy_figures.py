import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers.probes import MASKED, assert_config_error
from matplotlib.colors import same_color
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

import purejaxrl as prl
from purejaxrl.plots import histograms
from purejaxrl.policies.uniform_random import RandomPolicy

KEY = jax.random.key(0)


class CellIndexPolicy(prl.Policy):
    """Returns the cell index as the value, and the index modulo 4 as the action."""

    def act(self, observation, **_):
        return observation % 4, None

    def value(self, observation):
        return 1.0 * observation


class FixedDistributionPolicy(prl.Policy):
    """Selects the last legal action. The cue rotates the rows of its return distributions."""

    def act(self, observation, *, legal_actions, **_):
        return jnp.argmax(jnp.arange(3) * legal_actions), None

    def return_distribution(self, observation):
        rows = jnp.array([[0.5, 0.5, 0.0], [0.0, 0.5, 0.5], [0.25, 0.5, 0.25]])
        return jnp.array([-2.0, 0.0, 2.0]), jnp.roll(rows, observation["cue"], axis=0)


def make_policy(policy_class, env):
    return policy_class(env.observation_space, env.action_space)


UP, RIGHT, DOWN, LEFT = (0, -1), (1, 0), (0, 1), (-1, 0)  # as x and y, with y pointing down


@pytest.mark.parametrize(
    ("name", "moves", "tile_labels"),
    [
        ("CliffWalking-v0", [UP, RIGHT, DOWN, LEFT], dict.fromkeys(range(37, 47), "cliff")),
        ("FrozenLake-misc", [LEFT, DOWN, RIGHT, UP], dict.fromkeys([5, 7, 11, 12], "hole")),
    ],
)
def test_plot_values_aligns_values_and_arrows_with_cells(name, moves, tile_labels):
    env = prl.make(name)
    axes = prl.plot_values(make_policy(CellIndexPolicy, env), env).axes[0]
    values, (arrows,) = axes.images[0].get_array(), axes.collections
    tile_labels = tile_labels | {values.size - 1: "goal"}
    cells = [cell for cell in range(values.size) if cell not in tile_labels]
    assert values.compressed().tolist() == np.flatnonzero(~values.mask).tolist() == cells
    assert (np.round(arrows.XY) @ [1, values.shape[1]]).tolist() == cells
    assert list(zip(arrows.U, arrows.V, strict=True)) == [moves[cell % 4] for cell in cells]
    assert axes.yaxis_inverted()
    texts_by_cell = {
        np.dot(text.get_position(), [1, values.shape[1]]): text.get_text() for text in axes.texts
    }
    assert tile_labels.items() <= texts_by_cell.items()


@pytest.mark.parametrize(
    ("policy_class", "name", "settings", "message"),
    [
        (CellIndexPolicy, "CartPole-v1", {}, "FrozenLake-misc, got CartPole-v1"),
        (CellIndexPolicy, "CliffWalking-v0", {"frame_stack": 2}, "does not support frame_stack"),
        (RandomPolicy, "CliffWalking-v0", {}, "policy must have a value method"),
    ],
)
def test_plot_values_requires_grid_and_value_function(policy_class, name, settings, message):
    env = prl.make(name, **settings)
    with assert_config_error(message):
        prl.plot_values(make_policy(policy_class, env), env)


def test_histograms_highlight_selected_and_illegal_actions(tmp_path):
    policy, axes = make_policy(FixedDistributionPolicy, MASKED), Figure().add_subplot()
    episodes = prl.rollout(policy, MASKED, KEY)
    steps = jax.tree.map(lambda array: np.asarray(array)[:, 0], episodes)
    render_step = histograms.make_histogram_renderer(axes, policy, steps)
    render_step(steps.observation["cue"].tolist().index(2))
    labels = [label.get_text() for label in axes.get_yticklabels()]
    assert labels == ["0: mean 1", "1: mean 0", "2: illegal"]
    colors = [histograms.LEGAL_COLOR, histograms.SELECTED_COLOR, histograms.ILLEGAL_COLOR]
    assert same_color([row.get_facecolor() for row in axes.patches], colors)
    tops, edges, baseline = axes.patches[1].get_data()
    assert_allclose((tops - baseline) / (tops - baseline).sum(), [0.25, 0.5, 0.25], 1e-5)
    assert_array_equal(edges, [-3, -1, 1, 3])

    with Image.open(prl.save_gif(episodes, MASKED, tmp_path / "a.gif", policy=policy)) as gif:
        assert (gif.n_frames, gif.width > 2 * gif.height) == (4, True)


@pytest.mark.parametrize("name", ["Breakout-MinAtar", "Catch-bsuite"])  # Catch has `render`.
def test_save_gif_ignores_frame_stack_and_frame_difference(name, tmp_path):
    def render_gif_bytes(env):
        with jax.numpy_rank_promotion("allow"):
            episodes = prl.rollout(make_policy(RandomPolicy, env), env, KEY, sample=True)
        return prl.save_gif(episodes, env, tmp_path / "a.gif").read_bytes()

    # The time limit equals that in test_figures.py, so that the compiled rollout is reused.
    env = prl.make(name, max_steps_in_episode=4)
    wrapped_env = prl.make(env, frame_difference=True, frame_stack=2, sticky_actions=0)
    assert render_gif_bytes(wrapped_env) == render_gif_bytes(env)

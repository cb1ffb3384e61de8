"""Rendering of an episode as a GIF."""

from collections.abc import Callable, Iterable
from pathlib import Path

import jax
import matplotlib
import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image

from purejaxrl.envs import Env
from purejaxrl.envs.wrappers.observations import strip_wrapper_state
from purejaxrl.errors import ConfigError
from purejaxrl.evaluation import Episodes, check_policy
from purejaxrl.paths import StrPath, to_local_path
from purejaxrl.plots.episode_renderers import StepRenderer, select_renderer
from purejaxrl.plots.histograms import DistributionalPolicy, make_histogram_renderer
from purejaxrl.policies.base import Policy
from purejaxrl.type_aliases import EnvState, Untyped
from purejaxrl.validation import validate_int

MAX_FRAMES = 250
MAX_FPS = 50

type _FigureRenderer = Callable[[int], Figure]  # returns the figure for a step index


def save_gif(
    episodes: Episodes,
    env: Env,
    path: StrPath,
    *,
    policy: Policy | None = None,
    episode: int = 0,
    fps: int = 25,
) -> Path:
    """Saves one episode of a `rollout` as a GIF.

    An environment with gymnax's `render(state, params)` is rendered by that method. Otherwise a
    classic control task is rendered as its mechanism, a grid world as its map, an image
    observation as a grid of pixels, and any other observation as a bar chart. Observations appear
    as they were before frame stacking and differencing. An episode of more than 250 steps is
    subsampled evenly.

    Args:
        episodes: The `[T, E, ...]` result of `rollout`.
        env: The environment of the rollout.
        path: The output file, which must end in `.gif`. Missing directories are created.
        policy: The policy of the rollout. If it has a `return_distribution` method, as a C51
            policy does, each frame also shows a histogram of returns for each action.
        episode: The index of the episode, from 0 to `E - 1`.
        fps: Frames per second, from 1 to 50.

    Returns:
        The path of the saved file.

    Raises:
        ConfigError: If `path`, `episode` or `fps` is invalid, or `policy` does not match `env`.
    """
    path = to_local_path("path", path)
    if path.suffix.lower() != ".gif":
        raise ConfigError(f"path must end in .gif, got {path.name!r}")
    episode = validate_int("episode", episode, minimum=0, maximum=episodes.valid.shape[1] - 1)
    fps = validate_int("fps", fps, maximum=MAX_FPS)
    if policy is not None:
        check_policy(policy, env)
    length = int(episodes.lengths[episode])
    steps = jax.tree.map(lambda array: array[:length, episode], jax.device_get(episodes))
    returns = np.cumsum(steps.reward)
    render_env = _make_env_figure_renderer(env, steps)
    render_histograms = None
    if isinstance(policy, DistributionalPolicy):
        render_histograms = _make_histogram_figure_renderer(policy, steps)

    def render_frame(step_index: int) -> list[Figure]:
        figure = render_env(step_index)
        figure.suptitle(f"step {step_index + 1}, return {returns[step_index]:.4g}")
        return [figure] if render_histograms is None else [figure, render_histograms(step_index)]

    step_indices = np.linspace(0, length - 1, min(length, MAX_FRAMES)).round().astype(int)
    return write_gif(path, map(render_frame, step_indices), fps)


def write_gif(path: Path, frames: Iterable[list[Figure]], fps: int) -> Path:
    """Saves a GIF in which each frame shows a list of figures side by side, and returns `path`.

    Each frame is rasterized before the next is requested, so `frames` may reuse its figures.
    """
    first_image, *other_images = (
        _rasterize_figures(figures).quantize(method=Image.Quantize.FASTOCTREE) for figures in frames
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    first_image.save(path, save_all=True, append_images=other_images, duration=1000 / fps, loop=0)
    return path


def _make_env_figure_renderer(env: Env, steps: Episodes) -> _FigureRenderer:
    states, observations = strip_wrapper_state(steps.env_state, steps.observation)
    if hasattr(getattr(env, "simulator", None), "render"):
        return lambda step_index: _render_with_simulator(
            env, jax.tree.map(lambda array: array[step_index], states)
        )
    figure = Figure((4, 3.4), dpi=90)
    return _bind_figure(figure, select_renderer(env, figure.add_subplot(), observations))


def _make_histogram_figure_renderer(
    policy: DistributionalPolicy, steps: Episodes
) -> _FigureRenderer:
    height = max(3.4, 0.9 + 0.2 * policy.action_space.size)
    figure = Figure((4.6, height), dpi=90)
    # Fixed margins keep the axes in one position while the labels change between frames.
    figure.subplots_adjust(left=0.3, right=0.96, bottom=0.55 / height, top=1 - 0.35 / height)
    return _bind_figure(figure, make_histogram_renderer(figure.add_subplot(), policy, steps))


def _bind_figure(figure: Figure, render_step: StepRenderer) -> _FigureRenderer:
    """Returns a function that calls `render_step`, which updates `figure`, and returns `figure`."""

    def render_figure(step_index: int) -> Figure:
        render_step(step_index)
        return figure

    return render_figure


def _rasterize_figures(figures: list[Figure]) -> Image.Image:
    """Returns one image with `figures` side by side.

    They are joined as pixels, because a simulator's `render` method creates a separate figure.
    """
    images = []
    for figure in figures:
        canvas = FigureCanvasAgg(figure)
        canvas.draw()
        images.append(Image.fromarray(np.asarray(canvas.buffer_rgba())))
    x_offset, height = 0, max(image.height for image in images)
    joined_image = Image.new("RGB", (sum(image.width for image in images), height), "white")
    for image in images:
        joined_image.paste(image, (x_offset, (height - image.height) // 2))
        x_offset += image.width
    return joined_image


def _render_with_simulator(env: Untyped, state: EnvState) -> Figure:
    """Calls gymnax's `render`. `env` is a gymnax adapter, or a wrapper that forwards to one."""
    import matplotlib.pyplot as pyplot

    with matplotlib.rc_context({"interactive": False, "figure.dpi": 70}):
        figure, _ = env.simulator.render(getattr(state, "env_state", state), env.params)
    pyplot.close(figure)
    return figure

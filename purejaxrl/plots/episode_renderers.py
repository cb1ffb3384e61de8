"""Renderers that show an episode on matplotlib axes, given its `[T, ...]` observations."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.patches import Rectangle

from purejaxrl.envs import Env
from purejaxrl.envs.tasks.grids import CLIFF, GOAL, HOLE, START, Grid, get_grid
from purejaxrl.type_aliases import Observation

type StepRenderer = Callable[[int], None]  # updates its axes to show the step with this index

# The label and colour of each tile from which no agent acts.
_LABELLED_TILES = {HOLE: ("hole", "0.25"), CLIFF: ("cliff", "0.25"), GOAL: ("goal", "tab:red")}


def select_renderer(env: Env, axes: Axes, observations: Observation) -> StepRenderer:
    """Returns the most specific renderer that supports `env` and its `[T, ...]` observations."""
    arrays = [np.asarray(array, float) for array in jax.tree.leaves(observations)]
    mechanism = _MECHANISMS.get(env.name)
    if mechanism and [array.shape[1:] for array in arrays] == [mechanism.observation_shape]:
        axes.set_axis_off()
        axes.set_aspect("equal")
        return mechanism.make_renderer(axes, arrays[0])
    if grid := get_grid(env):
        return _make_grid_world_renderer(axes, grid, arrays[0])
    for array in arrays:
        if array.ndim in (3, 4) and min(array.shape[1:3]) > 1:
            return _make_image_renderer(axes, array.reshape(*array.shape[:3], -1))
    flat_arrays = [array.reshape(len(array), -1) for array in arrays]
    return _make_bar_renderer(axes, np.concatenate(flat_arrays, axis=1))


def draw_map(axes: Axes, grid: Grid) -> np.ndarray:
    """Draws a grid world, and returns a `[rows, columns]` mask of its holes, cliff and goal."""
    row_count, column_count = grid.tiles.shape
    axes.set(xlim=(-0.5, column_count - 0.5), ylim=(row_count - 0.5, -0.5), aspect="equal")
    axes.set_axis_off()
    axes.apply_aspect()
    cell_width_points = 72 * axes.bbox.width / axes.figure.dpi / column_count
    font_size = min(10, cell_width_points / 2.6)  # A label must fit within its cell.
    for (row, column), tile in np.ndenumerate(grid.tiles):
        label, color = _LABELLED_TILES.get(tile, ("", "none"))
        corner = column - 0.5, row - 0.5
        axes.add_patch(Rectangle(corner, 1, 1, facecolor=color, edgecolor="0.6", clip_on=False))
        if label:
            axes.text(column, row, label, ha="center", va="center", color="white", size=font_size)
        if tile == START:
            box = {"facecolor": "white", "linewidth": 0, "pad": font_size / 10}
            axes.text(column - 0.42, row - 0.42, "S", va="top", size=0.8 * font_size, bbox=box)
    return np.isin(grid.tiles, list(_LABELLED_TILES))


def _make_grid_world_renderer(axes: Axes, grid: Grid, cell_indices: np.ndarray) -> StepRenderer:
    draw_map(axes, grid)
    rows, columns = np.divmod(cell_indices, grid.tiles.shape[1])
    (marker,) = axes.plot([], [], "o", markersize=12, zorder=4)
    return lambda step_index: marker.set_data([columns[step_index]], [rows[step_index]])


def _make_linkage_renderer(axes: Axes, joints: np.ndarray) -> StepRenderer:
    """Returns a renderer of rods that connect `[T, J]` joints, given as complex coordinates."""
    (line,) = axes.plot([], [], "o-", linewidth=5, markersize=8, markerfacecolor="black")
    return lambda step_index: line.set_data(joints[step_index].real, joints[step_index].imag)


def _make_cart_pole_renderer(axes: Axes, observations: np.ndarray) -> StepRenderer:
    axes.set(xlim=(-2.7, 2.7), ylim=(-0.8, 1.8))
    axes.plot([-2.4, 2.4], [-0.18, -0.18], color="gray")
    (cart,) = axes.plot([], [], color="black", linewidth=14, solid_capstyle="butt")
    positions, angles = observations[:, 0], observations[:, 2]
    tips = positions + 1j * np.exp(-1j * angles)
    render_pole = _make_linkage_renderer(axes, np.stack([positions, tips], axis=1))

    def render_step(step_index: int) -> None:
        cart.set_data([positions[step_index] - 0.3, positions[step_index] + 0.3], [0, 0])
        render_pole(step_index)

    return render_step


def _make_pendulum_renderer(axes: Axes, observations: np.ndarray) -> StepRenderer:
    axes.set(xlim=(-1.2, 1.2), ylim=(-1.2, 1.2))
    tips = 1j * (observations[:, 0] + 1j * observations[:, 1])
    return _make_linkage_renderer(axes, np.stack([np.zeros_like(tips), tips], axis=1))


def _make_acrobot_renderer(axes: Axes, observations: np.ndarray) -> StepRenderer:
    axes.set(xlim=(-2.2, 2.2), ylim=(-2.2, 2.2))
    axes.axhline(1, color="gray", linestyle="--")
    elbows = -1j * (observations[:, 0] + 1j * observations[:, 1])
    tips = elbows + elbows * (observations[:, 2] + 1j * observations[:, 3])
    return _make_linkage_renderer(axes, np.stack([np.zeros_like(tips), elbows, tips], axis=1))


def _make_mountain_car_renderer(axes: Axes, observations: np.ndarray) -> StepRenderer:
    track = np.linspace(-1.2, 0.6, 100)
    axes.plot(track, 0.45 * np.sin(3 * track), color="gray")
    axes.margins(0.1)
    positions = observations[:, :1]
    return _make_linkage_renderer(axes, positions + 1j * (0.45 * np.sin(3 * positions) + 0.04))


def _make_image_renderer(axes: Axes, images: np.ndarray) -> StepRenderer:
    """Returns a renderer of `[T, H, W, C]` images, with one colour per channel."""
    axes.set_axis_off()
    colors = np.array([to_rgb(f"C{channel % 10}") for channel in range(images.shape[-1])])
    scale = np.abs(images).max() or 1.0
    artist = axes.imshow(np.zeros((*images.shape[1:3], 3)), interpolation="nearest")

    def render_step(step_index: int) -> None:
        artist.set_data(np.clip(np.abs(images[step_index]) / scale @ colors, 0, 1))

    return render_step


def _make_bar_renderer(axes: Axes, values: np.ndarray) -> StepRenderer:
    """Returns a renderer of `[T, D]` values as a bar chart."""
    low, high = min(0, values.min()), max(0, values.max())
    axes.set(xlabel="observation", ylim=(low - 0.05, high + 0.05), xticks=[])
    bars = axes.stairs(values[0], fill=True)
    return lambda step_index: bars.set_data(values[step_index])


class _Mechanism(NamedTuple):
    """The renderer of a classic control task, and the observation shape that it requires."""

    make_renderer: Callable[[Axes, np.ndarray], StepRenderer]
    observation_shape: tuple[int, ...]


_MECHANISMS = {
    "CartPole-v1": _Mechanism(_make_cart_pole_renderer, (4,)),
    "Pendulum-v1": _Mechanism(_make_pendulum_renderer, (3,)),
    "Acrobot-v1": _Mechanism(_make_acrobot_renderer, (6,)),
    "MountainCar-v0": _Mechanism(_make_mountain_car_renderer, (2,)),
    "MountainCarContinuous-v0": _Mechanism(_make_mountain_car_renderer, (2,)),
}

"""A figure of a policy's values and greedy actions on the map of a grid world."""

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.figure import Figure

from purejaxrl.envs import Env
from purejaxrl.envs.tasks.grids import GRIDS, Grid, get_grid
from purejaxrl.errors import ConfigError
from purejaxrl.evaluation import check_policy
from purejaxrl.plots.charts import make_panels
from purejaxrl.plots.episode_renderers import draw_map
from purejaxrl.policies.base import Policy

_CELL_SIZE_INCHES = 0.75


def plot_values(policy: Policy, env: Env) -> Figure:
    """Plots the value of each cell as a colour and a number, with an arrow for its greedy action.

    Args:
        policy: A policy with a `value` method, from any agent that learns a value function.
        env: `CliffWalking-v0` or `FrozenLake-misc`, without frame stacking.

    Returns:
        A figure of the map. Holes, the cliff and the goal show a label in place of a value.

    Raises:
        ConfigError: If `env` is unsupported, or `policy` has no values or does not match `env`.
    """
    check_policy(policy, env)
    grid = _require_grid(env)
    if not hasattr(policy, "value"):
        raise ConfigError(f"policy must have a value method, got {type(policy).__name__}")
    cell_indices = jnp.arange(grid.tiles.size, dtype=env.observation_space.leaves[0].dtype)
    values = np.asarray(jax.vmap(policy.value)(cell_indices)).reshape(grid.tiles.shape)
    flat_actions, _ = jax.vmap(policy.act)(cell_indices)
    actions = np.asarray(flat_actions).reshape(grid.tiles.shape)

    height, width = _CELL_SIZE_INCHES * np.array(grid.tiles.shape)
    figure, (axes,) = make_panels(1, width + 1.4, height + 0.6)
    axes.set_title(f"Values and greedy actions on {env.name}", fontsize="medium")
    # No agent acts from a labelled cell, so its value is untrained and would skew the colour scale.
    is_labelled = draw_map(axes, grid)
    image = axes.imshow(np.ma.array(values, mask=is_labelled))
    rows, columns = np.nonzero(~is_labelled)
    colors = np.where(np.asarray(image.norm(values[~is_labelled])) < 0.6, "white", "black")
    for row, column, color in zip(rows, columns, colors, strict=True):
        text = f"{values[row, column]:.3g}"
        axes.text(
            float(column), row + 0.3, text, ha="center", va="center", color=color, fontsize="small"
        )
    row_offsets, column_offsets = np.array(grid.moves)[actions[~is_labelled]].T
    axes.quiver(
        columns,
        rows - 0.12,
        column_offsets,
        row_offsets,
        color=colors,
        scale=2.2,
        width=0.05,
        angles="xy",
        scale_units="xy",
        units="xy",
        pivot="middle",
    )
    figure.colorbar(image, label="value", fraction=0.25 / (width + 1.4), pad=0.02, aspect=14)
    return figure


def _require_grid(env: Env) -> Grid:
    if (grid := get_grid(env)) is None:
        raise ConfigError(f"plot_values requires env to be {' or '.join(GRIDS)}, got {env.name}")
    if env.observation_space.leaves[0].shape:
        raise ConfigError(f"plot_values does not support frame_stack on {env.name}")
    return grid

"""The maps of the environments whose observation is the row-major index of a grid cell."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from purejaxrl.envs.base import Env
from purejaxrl.envs.wrappers.config import unwrap_env
from purejaxrl.type_aliases import Untyped

START, FLOOR, HOLE, CLIFF, GOAL = "SFHCG"
_UP, _RIGHT, _DOWN, _LEFT = (-1, 0), (0, 1), (1, 0), (0, -1)


class Grid(NamedTuple):
    """The tiles of a grid, and the displacement of each action."""

    tiles: np.ndarray  # [rows, columns] letters
    moves: tuple[tuple[int, int], ...]  # for each action, the change of row and of column


CLIFF_WALKING = Grid(
    np.array([[FLOOR] * 12] * 3 + [[START, *[CLIFF] * 10, GOAL]]), (_UP, _RIGHT, _DOWN, _LEFT)
)


def _get_frozen_lake_grid(simulator: Untyped) -> Grid:
    letters = np.array([START, FLOOR, HOLE, GOAL])  # in the order of gymnax's codes
    return Grid(letters[np.asarray(simulator.desc)], (_LEFT, _DOWN, _RIGHT, _UP))


GRIDS: dict[str, Callable[[Untyped], Grid]] = {
    "CliffWalking-v0": lambda simulator: CLIFF_WALKING,
    "FrozenLake-misc": _get_frozen_lake_grid,
}


def get_grid(env: Env) -> Grid | None:
    """Returns the grid of `env`, or None if it has none or its observation is not a cell index."""
    unwrapped, _ = unwrap_env(env)
    if unwrapped.name not in GRIDS:
        return None
    grid = GRIDS[unwrapped.name](unwrapped.simulator)
    leaf_spaces = [(leaf.shape, leaf.categories) for leaf in unwrapped.observation_space.leaves]
    return grid if leaf_spaces == [((), grid.tiles.size)] else None

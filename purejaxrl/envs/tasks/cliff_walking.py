"""Cliff walking, from Sutton and Barto's example 6.6. Importing this imports gymnax."""

import jax.numpy as jnp
import numpy as np
from flax import struct
from gymnax.environments import environment, spaces
from jax import Array

from purejaxrl.envs.tasks.grids import CLIFF, CLIFF_WALKING, GOAL, START
from purejaxrl.type_aliases import EnvParams, PRNGKey

_TILES = CLIFF_WALKING.tiles
_START_CELL = np.flatnonzero(_TILES == START).item()


@struct.dataclass
class CliffState(environment.EnvState):
    """The state of `CliffWalking`."""

    cell: Array  # int32 [], row * 12 + column


@struct.dataclass
class CliffParams(environment.EnvParams):
    """The parameters of `CliffWalking`.

    Attributes:
        max_steps_in_episode: The number of steps after which an episode is truncated.
    """

    max_steps_in_episode: int = 200


class CliffWalking(environment.Environment):
    """Cross a 4 x 12 grid, from one end of the cliff along its bottom row to the other.

    The actions are up, right, down and left. A step gives reward -1. A step onto the cliff gives
    -100 and moves the agent to the start, without ending the episode. The optimal return is -13.
    """

    @property
    def name(self) -> str:
        """The name to pass to `make`."""
        return "CliffWalking-v0"

    @property
    def default_params(self) -> CliffParams:
        """The default parameters, with a time limit of 200 steps."""
        return CliffParams()

    @property
    def num_actions(self) -> int:
        """The number of actions, one per direction."""
        return len(CLIFF_WALKING.moves)

    def reset_env(self, key: PRNGKey, params: CliffParams) -> tuple[Array, CliffState]:
        """Returns the observation and state of the start cell."""
        state = CliffState(time=jnp.int32(0), cell=jnp.int32(_START_CELL))
        return self.get_obs(state), state

    def step_env(
        self, key: PRNGKey, state: CliffState, action: Array, params: CliffParams
    ) -> tuple[Array, CliffState, Array, Array, dict[str, Array]]:
        """Moves the agent by one cell. A move off the grid leaves its position unchanged."""
        position = jnp.stack(jnp.unravel_index(state.cell, _TILES.shape))
        row, column = position + jnp.asarray(CLIFF_WALKING.moves)[action]
        cell = jnp.ravel_multi_index((row, column), _TILES.shape, mode="clip").astype(jnp.int32)
        is_cliff = jnp.asarray(_TILES.ravel() == CLIFF)[cell]
        state = CliffState(time=state.time + 1, cell=jnp.where(is_cliff, _START_CELL, cell))
        reward = jnp.where(is_cliff, -100.0, -1.0)
        info = {"fell": is_cliff}
        return self.get_obs(state), state, reward, self.is_terminated(state, params), info

    def is_terminated(self, state: CliffState, params: CliffParams) -> Array:
        """Returns whether the agent is at the goal."""
        return jnp.asarray(_TILES.ravel() == GOAL)[state.cell]

    def get_obs(
        self, state: CliffState, params: EnvParams = None, key: PRNGKey | None = None
    ) -> Array:
        """Returns the index of the agent's cell."""
        return state.cell

    def action_space(self, params: CliffParams | None = None) -> spaces.Discrete:
        """Returns the space of the actions up, right, down and left."""
        return spaces.Discrete(self.num_actions)

    def observation_space(self, params: CliffParams | None = None) -> spaces.Discrete:
        """Returns the space of cell indices, in row-major order."""
        return spaces.Discrete(_TILES.size)

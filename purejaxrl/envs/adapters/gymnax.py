"""Adapts a gymnax environment to the `Env` interface."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from purejaxrl._jax.dataflow import Dataflow
from purejaxrl.dtypes import cast_leaf
from purejaxrl.envs.adapters.simulator import ConstructorOptions, Simulator, replace_limit
from purejaxrl.envs.adapters.wrapper_chain import get_legal_actions
from purejaxrl.envs.base import Env, TimeStep, View, static_field
from purejaxrl.envs.spaces import ActionSpace, ObservationSpace
from purejaxrl.type_aliases import EnvParams, EnvState, Observation, PRNGKey, PyTree, Untyped

# The key under which an adapter adds the action mask from before any reset to `info`.
FINAL_MASK_KEY = "final_legal_actions"


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class GymnaxEnv(Env):
    """A gymnax environment with its parameters. Create one with `prl.make`.

    `Env` documents the attributes that are not listed here.

    Attributes:
        params: The simulator's parameters, whose fields are pytree leaves.
        simulator: The gymnax environment, with any gymnax wrappers.
        adapted: `simulator` inside any adapters for gymnax 0.x code. It is the one that steps.
        options: The constructor's arguments if the simulator was created by name, or else None.
        state_dtypes: The dtype of each leaf of the state.
        is_limit_chosen: Whether `make` chose the time limit, because the simulator declares none.
        log_info: The entries of the simulator's `info` that `TimeStep.info` contains.
    """

    params: EnvParams
    action_space: ActionSpace
    simulator: Untyped = static_field()  # a `Simulator`, whose other attributes callers read too
    adapted: Simulator = static_field()
    name: str = static_field()
    options: ConstructorOptions | None = static_field()
    observation_space: ObservationSpace = static_field()
    state_dtypes: tuple[np.dtype, ...] = static_field()
    time_limit: int | None = static_field()
    is_limit_chosen: bool = static_field()
    truncation_is_terminal: bool = static_field()
    log_info: tuple[str, ...] = static_field()
    episode_info: tuple[str, ...] = static_field()

    def __repr__(self) -> str:
        return f"Env({self.name}: {self.observation_space} -> {self.action_space}, {self.params})"

    @property
    def max_steps(self) -> Array | int:
        """`params.max_steps_in_episode`, which may be traced."""
        return self.params.max_steps_in_episode

    def reset(self, key: PRNGKey) -> tuple[EnvState, View]:
        """Returns the initial state and view. See `Env.reset`."""
        observation, state = self.adapted.reset(key, self.params)
        return self._cast_state_dtypes(state), self._build_view(observation, state)

    def step(self, key: PRNGKey, state: EnvState, action: Array) -> tuple[EnvState, TimeStep]:
        """Takes one action, and resets if the episode ends. See `Env.step`."""
        action = self.action_space.clip_action(action)
        observation, next_state, reward, terminated, truncated, info = self.adapted.step(
            key, state, action, self.params
        )
        terminated, truncated = _to_scalar(terminated, bool), _to_scalar(truncated, bool)
        # This reads the class, because a wrapper around such an adapter may define another mask.
        if getattr(type(self.adapted), "reports_final_mask", False):
            final_mask = info[FINAL_MASK_KEY]
        else:
            final_mask = self._compute_final_mask(key, state, action)
        if self.truncation_is_terminal:
            terminated |= truncated
        return self._cast_state_dtypes(next_state), TimeStep(
            view=self._build_view(observation, next_state),
            final_view=View(self.observation_space.cast(info["final_observation"]), final_mask),
            reward=_to_scalar(reward, jnp.float32),
            terminated=terminated,
            truncated=truncated & ~terminated,
            info={name: _to_scalar(info[name], jnp.float32) for name in self.log_info},
        )

    def _compute_final_mask(self, key: PRNGKey, state: EnvState, action: Array) -> Array | None:
        """Returns the action mask of the last state of a truncated episode, which gymnax discards.

        The step is repeated without the reset. The compiler merges the common subexpressions.
        """
        if not hasattr(self.adapted, "legal_actions"):
            return None

        def step(
            key: PRNGKey, state: EnvState, action: Array, params: EnvParams
        ) -> dict[str, PyTree]:
            _, state, _, _, truncated, _ = self.adapted.step(key, state, action, params)
            return {"truncated": truncated, "mask": get_legal_actions(self.adapted, state, params)}

        arguments = key, state, action, self.params
        dataflow = Dataflow(step, *arguments)
        if dataflow.depends_on("mask", dataflow.find_disjuncts("truncated")):
            return dataflow.evaluate_with_false_flag("truncated", "mask", *arguments)
        return step(key, state, action, replace_limit(self.params))["mask"]

    def _build_view(self, observation: Observation, state: EnvState) -> View:
        mask = get_legal_actions(self.adapted, state, self.params)
        return View(self.observation_space.cast(observation), mask)

    def _cast_state_dtypes(self, state: EnvState) -> EnvState:
        """Returns `state` in `state_dtypes`.

        The first step would make gymnax's weak types strong, so every loop would be traced twice.
        """
        leaves, structure = jax.tree.flatten(state)
        return jax.tree.unflatten(structure, map(cast_leaf, leaves, self.state_dtypes))


def _to_scalar(value: ArrayLike, dtype: DTypeLike) -> Array:
    return jnp.asarray(value, dtype).reshape(())

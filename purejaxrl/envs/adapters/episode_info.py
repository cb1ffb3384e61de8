"""Finds the entries of `info` that are defined only at the end of an episode."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

from purejaxrl._jax.dataflow import Constant, Dataflow
from purejaxrl.envs.adapters.simulator import Simulator
from purejaxrl.keys import make_key
from purejaxrl.type_aliases import EnvParams, EnvState, PRNGKey, PyTree

# The key under which an adapter adds the `done` flag of gymnax 0.x code to `info`.
LEGACY_DONE_KEY = "legacy_done"
# gymnax's `LogWrapper` repeats these on every step of the next episode.
_LOG_WRAPPER_ENTRIES = "returned_episode_returns", "returned_episode_lengths"


def find_episode_info(
    simulator: Simulator, state: EnvState, action: Array, params: EnvParams, names: Sequence[str]
) -> tuple[str, ...]:
    """Returns those of `names` that describe an episode instead of a step.

    They are the entries that `simulator.episode_info` lists, and those that `step` sets to 0 or
    NaN unless the episode ends.
    """
    if not names:
        return ()

    def step(key: PRNGKey, state: EnvState, action: Array, params: EnvParams) -> dict[str, PyTree]:
        *_, terminated, truncated, info = simulator.step(key, state, action, params)
        flags = terminated, truncated, info.get(LEGACY_DONE_KEY)
        return {"ended": flags} | {f"info/{name}": jnp.asarray(info[name]) for name in names}

    dataflow = Dataflow(step, make_key(0), state, action, params)
    output_names = [f"info/{name}" for name in names]
    constants = dataflow.fold_constants(output_names)
    mid_episode_values = dataflow.fold_constants(output_names, false_flag="ended")
    declared_names = *_LOG_WRAPPER_ENTRIES, *getattr(simulator, "episode_info", ())
    return tuple(
        name
        for name, constant, mid_episode in zip(names, constants, mid_episode_values, strict=True)
        if name in declared_names or (constant is None and _is_zero_or_nan(mid_episode))
    )


def _is_zero_or_nan(value: Constant | None) -> bool:
    return value is not None and not np.nan_to_num(np.asarray(value, float)).any()

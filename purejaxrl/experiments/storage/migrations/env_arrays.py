"""Converts the arrays that depend on the environment from format 1 to format 2."""

import re

import jax
import jax.numpy as jnp
import numpy as np

from purejaxrl.envs import Box
from purejaxrl.experiments.storage.migrations.agent_arrays import find_prefixes

# A policy holds these. A state has them only as input to `migrate_env_arrays`.
BOUND_PATHS = "action_space/low", "action_space/high"
_ENV_PATH_PATTERN = re.compile(r"\b(env_state|observation|frames)\b")
# These are relative to an actor-critic agent's state or policy.
_POLICY_BIAS_PATH = "params/policy_head/bias"
_UNSCALED_ACTION_PATHS = _POLICY_BIAS_PATH, f"worker_{_POLICY_BIAS_PATH}", "recent/action"


def migrate_env_arrays(
    arrays: dict[str, np.ndarray], template: dict[str, jax.ShapeDtypeStruct]
) -> dict[str, np.ndarray]:
    """Returns one run's `arrays` in the layout of `template`. Both are keyed by pytree path."""
    arrays = arrays | _widen_dtypes(arrays, template) | _recenter_actions(arrays)
    return {path: x for path, x in arrays.items() if path in template or path not in BOUND_PATHS}


def _widen_dtypes(
    arrays: dict[str, np.ndarray], template: dict[str, jax.ShapeDtypeStruct]
) -> dict[str, np.ndarray]:
    """Returns the environment states and observations whose dtype `template` promotes.

    Format 1 took their dtypes from a single step, and those may be too narrow.
    """
    widened = {}
    for path in filter(_ENV_PATH_PATTERN.search, arrays.keys() & template.keys()):
        saved, expected = arrays[path].dtype, template[path].dtype
        if saved != expected and jnp.promote_types(saved, expected) == expected:
            widened[path] = arrays[path].astype(expected)
    return widened


def _recenter_actions(arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Returns the unscaled actions, and the biases that produce them, relative to the Box's center.

    Format 1 centered a Box with one finite bound on 0, even if 0 is outside it.
    """
    if not all(path in arrays for path in BOUND_PATHS):
        return {}
    low, high = (jnp.asarray(arrays[path]) for path in BOUND_PATHS)
    space = Box(low, high, low.shape)
    center, _ = space.get_center_and_radius()
    shift = np.where(space.bounded, 0, center)
    # A state has a horizon and a policy has bounds. An optimizer's moments have neither.
    prefixes = [*find_prefixes(arrays, "horizon"), *find_prefixes(arrays, BOUND_PATHS[0])]
    return {
        prefix + path: arrays[prefix + path] - shift
        for prefix in prefixes
        for path in _UNSCALED_ACTION_PATHS
        if prefix + path in arrays and prefix + _POLICY_BIAS_PATH in arrays
    }

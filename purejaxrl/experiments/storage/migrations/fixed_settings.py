"""Environment settings that a saved run keeps, although `make` has other defaults for them."""

import numpy as np

from purejaxrl.envs import Env, make
from purejaxrl.envs.adapters.derived_params import find_derived_fields
from purejaxrl.envs.adapters.gymnax import GymnaxEnv
from purejaxrl.envs.wrappers.config import unwrap_env
from purejaxrl.type_aliases import JSON


def apply_fixed_settings(env: Env, fixed_settings: dict[str, JSON]) -> tuple[Env, dict[str, JSON]]:
    """Returns `env` with a saved run's `fixed_settings`, and the settings that were applied.

    A setting that the user has set to another value is skipped, so the difference is reported.
    """
    base_env, _ = unwrap_env(env)
    if not fixed_settings or not isinstance(base_env, GymnaxEnv):
        return env, {}
    params = base_env.params
    has_default = find_derived_fields(base_env.name, base_env.simulator, params, from_make=True)
    has_default["truncation_is_terminal"] = base_env.truncation_is_terminal
    values = {}
    for name, value in fixed_settings.items():
        field = name.removeprefix("env.")
        if has_default.get(field) or np.array_equal(getattr(params, field, np.nan), value):
            values[field] = value
    return make(env, **values), {f"env.{field}": value for field, value in values.items()}

"""MuJoCo Playground's control suite, whose models are included in the package."""

import functools
from collections.abc import Callable
from types import ModuleType

from purejaxrl.envs.adapters.mujoco import MujocoAdapter
from purejaxrl.errors import import_extra


def get_factories() -> dict[str, Callable[..., MujocoAdapter]]:
    """Returns the factory of each task, by its name in Playground."""
    suite = import_extra("mujoco_playground", "playground").dm_control_suite
    return {name: functools.partial(_create_adapter, suite, name) for name in suite.ALL_ENVS}


def _create_adapter(suite: ModuleType, name: str) -> MujocoAdapter:
    # The default engine, Warp, has state for the entire batch, which one reset cannot replace.
    return MujocoAdapter.from_task(suite.load(name, config_overrides={"impl": "jax"}))

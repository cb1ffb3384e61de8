"""Brax's tasks. Each accepts the arguments of its constructor, such as `backend`."""

import functools
from collections.abc import Callable

from purejaxrl.envs.adapters.mujoco import MujocoAdapter
from purejaxrl.errors import import_extra
from purejaxrl.type_aliases import Setting, Untyped


def get_factories() -> dict[str, Callable[..., MujocoAdapter]]:
    """Returns the factory of each task, by its name in Brax."""
    task_classes = import_extra("brax.envs", "brax")._envs
    return {name: _make_factory(task_class) for name, task_class in task_classes.items()}


def _make_factory(task_class: Untyped) -> Callable[..., MujocoAdapter]:
    @functools.wraps(task_class, updated=())  # `make` reads the valid settings from the signature
    def create_adapter(**options: Setting) -> MujocoAdapter:
        return MujocoAdapter.from_task(task_class(**options))

    return create_adapter

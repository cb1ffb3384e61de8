"""Single-agent environments: the `Env` interface, its spaces, and `make`."""

from purejaxrl.envs.base import Env, TimeStep, View
from purejaxrl.envs.checker import check_env
from purejaxrl.envs.constructors import list_env_names
from purejaxrl.envs.registry import make
from purejaxrl.envs.spaces import ActionSpace, Box, Discrete, ObservationSpace

__all__ = [
    "ActionSpace",
    "Box",
    "Discrete",
    "Env",
    "ObservationSpace",
    "TimeStep",
    "View",
    "check_env",
    "list_env_names",
    "make",
]
